#include <chrono>

#include "binding.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/error.h"

namespace fpemu::python {
namespace {

// Taking the GIL can mean waiting for another thread, so it is done only now and then.
void CheckSignals() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point next;
  if (Clock::now() < next) return;
  const nb::gil_scoped_acquire gil;
  next = Clock::now() + std::chrono::milliseconds(50);
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace

Working::Working() : before_(SetPoll(CheckSignals)) {}

Progress Interruptible() {
  return [](std::string_view /*stage*/, double /*done*/) { CheckSignals(); };
}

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
  module.attr("version") = FPEMU_VERSION;
  const nb::exception<fpemu::Error> error(module, "Error", PyExc_ValueError);
  BindTensors(module);
  BindCases(module);
  BindCuda(module);
  BindCallables(module);
}
