// The jobs on checkpoints. Each takes paths, and gives back what the command line would print.
#include "checkpoints.h"

#include "fpemu/formats/checkpoint/conversion.h"
#include "fpemu/formats/checkpoint/inspection.h"
#include "fpemu/verify/checkpoint_drift.h"

namespace fpemu::python {
namespace {

using Names = std::vector<std::string>;

template <typename Job>
auto Converting(Job job) {
  return [job](const std::string& source, const std::string& output,
               const ConversionOptions& options) {
    return job(OpenCheckpoint(source), output, options, Interruptible());
  };
}

void BindConversionOptions(nb::module_& module) {
  using Options = ConversionOptions;
  nb::class_<Options>(module, "ConversionOptions")
      .def(nb::init<>())
      .def("choose_recipe", &Options::ChooseRecipe)
      .def("choose_convention",
           [](Options& self, std::string_view name) { self.convention = &FindConvention(name); })
      .def("choose_layouts",
           [](Options& self, std::string_view scales, std::string_view data) {
             self.scale_layout = FindLayoutFor(scales, LayoutUse::kScales);
             self.data_layout = FindLayoutFor(data, LayoutUse::kData);
           })
      .def(
          "choose_scale",
          [](Options& self, std::optional<float> amax, std::optional<float> stored) {
            self.scale = {amax, stored};
          },
          nb::arg().none(), nb::arg().none())
      .def_rw("requantize", &Options::requantize)
      .def_rw("exclude", &Options::exclude)
      .def_rw("include", &Options::include)
      .def_rw("drop", &Options::drop)
      .def_rw("other_loader", &Options::other_loader)
      .def_rw("dry_run", &Options::dry_run);
}

}  // namespace

void BindCheckpoints(nb::module_& module) {
  BindConversionOptions(module);
  nb::class_<Outcome>(module, "Outcome")
      .def_ro("lossless", &Outcome::lossless)
      .def_ro("losses", &Outcome::losses)
      .def_ro("notes", &Outcome::notes)
      .def_ro("warnings", &Outcome::warnings)
      .def_ro("quantized", &Outcome::quantized)
      .def_ro("left", &Outcome::left)
      .def("text", [](const Outcome& self, const std::string& output) {
        return OutcomeText(self, output);
      });
  module.def("quantize_checkpoint", Converting(QuantizeCheckpoint), Work());
  module.def("convert_checkpoint", Converting(ConvertCheckpoint), Work());
  module.def(
      "dequantize_checkpoint",
      [](const std::string& source, const std::string& output, const std::string& dtype,
         const Names& drop) {
        return DequantizeCheckpoint(OpenCheckpoint(source), output, FindValuesDType(dtype),
                                    Interruptible(), drop);
      },
      Work());
  module.def(
      "inspect",
      [](const std::string& source) {
        const Checkpoint checkpoint = OpenCheckpoint(source);
        const std::vector<Defect> defects = Inspect(checkpoint, Interruptible());
        return std::pair(InspectionJson(checkpoint, defects), InspectionText(checkpoint, defects));
      },
      Work());
  module.def(
      "drift",
      [](const std::string& source, const std::optional<std::string>& other, const Names& recipes) {
        const CheckpointDrift drift = MeasureDrift(source, other, recipes, Interruptible());
        return std::tuple(ToJson(drift), ToText(drift), ToHtmlFragment(drift));
      },
      nb::arg(), nb::arg().none(), nb::arg(), Work());
}

}  // namespace fpemu::python
