// Settings, presets, verify, audit and emulate.
#include <algorithm>

#include "binding.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/names.h"
#include "fpemu/gpu/device.h"
#include "fpemu/ops/emulate.h"
#include "fpemu/verify/audit.h"
#include "fpemu/verify/check.h"

namespace fpemu::python {
namespace {

Result Judge(const TensorMap& tensors, const Metadata& settings, const std::string& device,
             bool drift) {
  return Check(CaseFrom(tensors, settings), *MakeEngine(device),
               {.study_drift = drift, .progress = Interruptible(), .defer = true});
}

const Result& Completed(Result& result) {
  result.Complete();
  return result;
}

// Each group as a result of its own.
std::vector<Result> GroupsOf(const Result& result) {
  std::vector<Result> groups;
  for (const Part& part : result.parts) {
    if (part.group) groups.push_back({result.op, {{result.op, part.report}}});
  }
  return groups;
}

// The report as JSON and as text, and the better inputs if there are any.
std::tuple<std::string, std::string, std::optional<std::pair<TensorMap, Metadata>>> AuditTest(
    const TensorMap& tensors, const Metadata& settings, const std::string& device,
    std::optional<double> rtol, std::optional<double> atol, std::optional<double> cosine) {
  const Case input = CaseFrom(tensors, settings);
  const AuditReport report =
      Audit(input, ToleranceOf(rtol, atol, cosine), *MakeEngine(device), Interruptible());
  if (!report.better_inputs) return {ToJson(report), ToText(report), std::nullopt};
  const Case better = BetterInputs(input, *report.better_inputs);
  return {ToJson(report), ToText(report), std::pair(better.tensors, better.settings.values())};
}

TensorMap EmulateAll(const TensorMap& tensors, const Metadata& settings,
                     const std::string& device) {
  return ops::Emulate(CaseFrom(tensors, settings), *MakeEngine(device), Interruptible()).outputs;
}

std::pair<TensorMap, Metadata> GenerateCase(const std::array<int64_t, 6>& sizes,
                                            const std::string& profile, uint64_t seed, bool dual,
                                            bool residual, const Metadata& settings) {
  const auto [m, n, k, batch, experts, topk] = sizes;
  const Case input = ops::Generate(
      {batch, m, n, k, profile, seed, dual, Settings(settings), experts, topk, residual});
  return {input.tensors, input.settings.values()};
}

}  // namespace

void BindCases(nb::module_& module) {
  module.def("setting_names", [] { return NamesOf(SettingTable()); });
  module.def("checked", [](const Metadata& values) { return Settings(values).values(); });
  module.def("spelled_out",
             [](const Metadata& values) { return SpelledOut(Settings(values)).values(); });
  module.def("verdict_to_require", [](std::string_view name) { return Name(ParseVerdict(name)); });
  module.def("devices", [] {
    std::vector<std::string> names;
    for (const DeviceInfo& device : ListDevices()) {
      if (device.available) names.push_back(device.name);
    }
    return names;
  });
  module.def("unused", [](const std::vector<std::string>& roles) {
    Case input;
    for (const std::string& role : roles) input.tensors[role] = {};
    std::vector<std::string> unused = UnusedTensors(input);
    std::erase_if(unused, [](const std::string& role) {
      const auto takes = [&](const ops::Operation& operation) { return operation.Takes(role); };
      return role == "offsets" || role == "group_ids" || role == "counts" ||
             role == "sfa_offsets" || std::ranges::any_of(ops::Operations(), takes);
    });
    return unused;
  });

  nb::class_<Preset>(module, "Preset")
      .def_ro("name", &Preset::name)
      .def_ro("one_tuple", &Preset::one_tuple)
      .def_prop_ro("grouped", &Preset::grouped)
      .def_prop_ro("roles",
                   [](const Preset& self) {
                     std::vector<std::string_view> roles;
                     roles.reserve(self.arguments.size());
                     for (const PresetArgument& argument : self.arguments)
                       roles.push_back(argument.role);
                     return roles;
                   })
      .def_prop_ro("paths",
                   [](const Preset& self) {
                     std::vector<std::string> paths(self.arguments.size());
                     for (size_t i = 0; i < paths.size(); ++i) paths[i] = self.PathOf(i, 0);
                     return paths;
                   })
      .def("roles_of", RolesOf);
  module.def("preset", FindPreset, nb::rv_policy::reference);
  module.def("preset_names", [] { return NamesOf(Presets()); });

  nb::class_<Result>(module, "Result")
      .def_prop_ro("verdict", [](const Result& self) { return Name(self.verdict()); })
      .def_prop_ro("warnings", &Result::warnings)
      .def_prop_ro("json", [](Result& self) { return ToJson(Completed(self)); })
      .def_prop_ro("text", [](Result& self) { return ToText(Completed(self)); })
      .def_prop_ro("page", [](Result& self) { return ToHtml(Completed(self)); })
      .def_prop_ro("fragment", [](Result& self) { return ToHtmlFragment(Completed(self)); })
      .def_prop_ro("groups", GroupsOf);
  module.def("audit", AuditTest, Work());
  module.def("verify", Judge, Work());
  module.def("emulate", EmulateAll, Work());
  module.def("generate", GenerateCase, Work());
}

}  // namespace fpemu::python
