// fuzz and probe, which call back into Python.
#include <algorithm>

#include "binding.h"
#include "fpemu/gpu/device.h"
#include "fpemu/verify/fuzz.h"
#include "fpemu/verify/layout_probe.h"

namespace fpemu::python {
namespace {

using Sizes = FuzzOptions::Sizes;

// `takes` says which of "b1", "alpha" and "residual" the kernel has among its arguments.
CallableKernel KernelOf(nb::handle call, const Metadata& settings,
                        const std::vector<std::string>& takes) {
  const auto adapted = [call](const KernelCall& arguments) {
    const InPython python;
    const auto [outputs, fault] = nb::cast<std::pair<std::vector<Tensor>, std::string>>(
        python.Call(call, nb::make_tuple(KernelCall(arguments))));
    // Copies, which can be freed without the GIL.
    KernelReply reply = {.fault = fault};
    for (const Tensor& out : outputs)
      reply.outputs.push_back(CopyTensor(out.dtype, out.shape, Contiguous(out).bytes()));
    return reply;
  };
  const auto has = [&](const char* role) { return std::ranges::count(takes, role) > 0; };
  return {adapted, Settings(settings), has("b1"), has("alpha"), has("residual")};
}

using Failure = std::tuple<std::string, TensorMap, Metadata, bool>;

std::tuple<std::map<std::string, int>, int, int, std::optional<Failure>> FuzzKernel(
    const nb::callable& call, const Metadata& settings, const std::vector<std::string>& takes,
    const std::string& device, FuzzOptions options, const std::string& required) {
  options.required = ParseVerdict(required);
  options.progress = Interruptible();
  const FuzzResult result = Fuzz(KernelOf(call, settings, takes), *MakeEngine(device), options);
  std::map<std::string, int> verdicts;
  for (const auto& [verdict, count] : result.verdicts) verdicts.emplace(Name(verdict), count);
  std::optional<Failure> failure;
  if (const auto& found = result.failure)
    failure = {found->text, found->input.tensors, found->input.settings.values(), found->judged};
  return {verdicts, result.unstable, result.inconclusive, failure};
}

std::vector<ProbedLayout> ProbeKernel(const nb::callable& call, const Metadata& settings,
                                      const std::vector<std::string>& takes,
                                      const std::optional<Sizes>& sizes) {
  return ProbeLayouts(KernelOf(call, settings, takes), sizes);
}

std::vector<std::pair<int64_t, int64_t>> Pairs(const std::vector<Mode>& modes) {
  std::vector<std::pair<int64_t, int64_t>> pairs;
  pairs.reserve(modes.size());
  for (const Mode& mode : modes) pairs.emplace_back(mode.shape, mode.stride);
  return pairs;
}

}  // namespace

void BindCallables(nb::module_& module) {
  nb::class_<KernelArgument>(module, "Argument")
      .def_ro("role", &KernelArgument::role)
      .def_ro("path", &KernelArgument::path)
      .def_ro("is_output", &KernelArgument::is_output)
      .def_ro("spare", &KernelArgument::spare)
      .def_ro("tensor", &KernelArgument::tensor);
  nb::class_<KernelCall>(module, "Call")
      .def_ro("arguments", &KernelCall::arguments)
      .def_ro("sizes", &KernelCall::sizes)
      .def_ro("poisoned", &KernelCall::poisoned);
  nb::class_<FuzzOptions>(module, "FuzzOptions")
      .def(nb::init<>())
      .def_rw("trials", &FuzzOptions::trials)
      .def_rw("repeats", &FuzzOptions::repeats)
      .def_rw("seed", &FuzzOptions::seed)
      .def_rw("largest", &FuzzOptions::largest)
      .def_rw("multiples", &FuzzOptions::multiples)
      .def_rw("shapes", &FuzzOptions::shapes)
      .def_rw("poison", &FuzzOptions::poison);
  nb::class_<ProbedLayout>(module, "ProbedLayout")
      .def_ro("role", &ProbedLayout::role)
      .def_ro("columns", &ProbedLayout::columns)
      .def_ro("offsets", &ProbedLayout::offsets)
      .def_ro("names", &ProbedLayout::names)
      .def_prop_ro("modes",
                   [](const ProbedLayout& self) {
                     return std::pair(Pairs(self.row_modes), Pairs(self.column_modes));
                   })
      .def_prop_ro("text", [](const ProbedLayout& self) { return ToText(self); });
  module.def("fuzz", FuzzKernel, Work());
  module.def("probe", ProbeKernel, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), Work());
}

}  // namespace fpemu::python
