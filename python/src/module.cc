#include "binding.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/input_files.h"

namespace fpemu::python {

Case CaseFrom(const TensorMap& tensors, const Metadata& settings) {
  return ApplyLike({tensors, Settings(settings)});
}

}  // namespace fpemu::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace fpemu::python;
  // Tracebacks that a test runner keeps hold tensors until the very end.
  nb::set_leak_warnings(false);
  StopWorkAtExit();
  UsePythonWording();
  // A truncated file must raise an exception, and `load` hands out copies in any case.
  fpemu::StopMappingInputs();
  module.attr("version") = FPEMU_VERSION;
  const nb::exception<fpemu::Error> error(module, "Error", PyExc_ValueError);
  BindTensors(module);
  BindCases(module);
  BindCuda(module);
  BindCallables(module);
  BindSimulator(module);
}
