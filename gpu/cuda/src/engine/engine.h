#pragma once

#include <memory>

#include "fpemu/emu/engine.h"

namespace fpemu::cuda {

std::unique_ptr<Engine> MakeCudaEngine(int index);

}  // namespace fpemu::cuda
