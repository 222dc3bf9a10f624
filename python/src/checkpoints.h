#pragma once

#include "binding.h"

namespace fpemu::python {

void BindCheckpoints(nb::module_& module);

}  // namespace fpemu::python
