#include "binding.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/input_files.h"

namespace fpemu::python {

Settings SettingsFrom(const Metadata& values) {
  Settings settings;
  for (const auto& [name, value] : values) settings.Set(name, value);
  return settings;
}

Case CaseFrom(const TensorMap& tensors, const Metadata& settings) {
  return ApplyLike({tensors, SettingsFrom(settings)});
}

}  // namespace fpemu::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace fpemu::python;
  // Tracebacks that a test runner keeps hold tensors until the very end.
  nb::set_leak_warnings(false);
  StopWorkAtExit();
  // A truncated file must raise an exception, and `load` hands out copies in any case.
  fpemu::StopMappingInputs();
  module.attr("version") = FPEMU_VERSION;
  const nb::exception<fpemu::Error> error(module, "Error", PyExc_ValueError);
  BindTensors(module);
  BindCases(module);
  BindCuda(module);
  BindCallables(module);
}
