// Settings, presets, verify and emulate.
#include <functional>

#include "binding.h"
#include "fpemu/emu/generate.h"
#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/names.h"
#include "fpemu/gpu/device.h"
#include "fpemu/verify/groups.h"
#include "fpemu/verify/html.h"

namespace fpemu::python {
namespace {

// A report in its three forms.
struct Shown {
  std::string json;
  std::string text;
  std::function<std::string()> html;
  std::vector<Shown> groups;
};

Shown Show(const Report& report) {
  return {ToJson(report), ToText(report), [report] { return ToHtmlFragment(report); }};
}

Shown Judge(const TensorMap& tensors, const Metadata& settings, const std::string& device,
            bool drift) {
  const Case input = CaseFrom(tensors, settings);
  const std::unique_ptr<Engine> engine = MakeEngine(device);
  const VerifyOptions options = {.study_drift = drift, .progress = Interruptible()};
  if (!IsGrouped(input)) return Show(Verify(input, *engine, options));
  const GroupedReport report = VerifyGroups(input, *engine, options);
  Shown shown = {ToJson(report), ToText(report), [report] { return ToHtmlFragment(report); }};
  for (const auto& [number, group] : report.groups) shown.groups.push_back(Show(group));
  return shown;
}

TensorMap EmulateAll(const TensorMap& tensors, const Metadata& settings,
                     const std::string& device) {
  const std::unique_ptr<Engine> engine = MakeEngine(device);
  return ComputeOutputs(CaseFrom(tensors, settings), [&](const Case& input) {
    return Emulate(Resolve(input), ArithmeticOf(input), *engine, Interruptible());
  });
}

std::pair<TensorMap, Metadata> GenerateCase(const std::array<int64_t, 4>& sizes,
                                            const std::string& profile, uint64_t seed, bool dual,
                                            const Metadata& settings) {
  const auto [m, n, k, batch] = sizes;
  const Case input = Generate({batch, m, n, k, profile, seed, dual, SettingsFrom(settings)});
  MakePlan(Resolve(input), ArithmeticOf(input));  // refuses settings that contradict each other
  return {input.tensors, input.settings.values()};
}

}  // namespace

void BindCases(nb::module_& module) {
  module.def("setting_names", [] { return NamesOf(SettingTable()); });
  module.def("checked", [](const Metadata& values) { return SettingsFrom(values).values(); });
  module.def("spelled_out",
             [](const Metadata& values) { return SpelledOut(SettingsFrom(values)).values(); });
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
    return UnusedTensors(input);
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
      .def("roles_of", RolesOf);
  module.def("preset", FindPreset, nb::rv_policy::reference);
  module.def("preset_names", [] { return NamesOf(Presets()); });

  nb::class_<Shown>(module, "Report")
      .def_ro("json", &Shown::json)
      .def_ro("text", &Shown::text)
      .def_ro("groups", &Shown::groups)
      .def("html", [](const Shown& self) { return self.html(); });
  module.def("verify", Judge, Work());
  module.def("emulate", EmulateAll, Work());
  module.def("generate", GenerateCase, Work());
}

}  // namespace fpemu::python
