#include "checkpoint/write/weight_coder.h"

#include <algorithm>

#include "checkpoint/weight_views.h"
#include "checkpoint/write/loader_limits.h"
#include "checkpoint/write/rescale.h"
#include "fpemu/formats/block_quantizer.h"

namespace fpemu::checkpoint {
namespace {

int64_t ValuesIn(const std::optional<GlobalScale>& scale) {
  return scale ? std::max<int64_t>(std::ssize(scale->per_matrix), 1) : 0;
}

// ggml reads the byte of a NaN as a number, and other libraries as NaN.
void RefuseNanScales(const Quantized& part, const std::string& name) {
  const auto nan = static_cast<uint8_t>(NanCode(part.format.scale));
  if (std::ranges::count_if(part.scales.bytes(), [nan](uint8_t b) { return (b & nan) == nan; }) > 0)
    Fail("{} has NaN scales, which ggml and other libraries read as different values", name);
}

}  // namespace

WeightWriter WeightCoder::PartsFor(const Weight& weight, const Shape& shape,
                                   const BlockFormat& format,
                                   const std::optional<GlobalScale>& global,
                                   const Target& target) const {
  WeightWriter::Globals globals{global ? global->form : GlobalForm::kNone, ValuesIn(global)};
  if (const Convention* to = options_.convention) {
    const bool required = format.scale == kUE4M3 && !writer_.kind().gguf;
    globals = {to->form, std::max<int64_t>(ValuesIn(global), required ? 1 : 0),
               ValuesIn(target.input_global)};
  }
  if (target.transposed && std::max(globals.weight, globals.input) > 1)
    Fail("it has a global scale for each expert, where ModelOpt's stacks have one for all");
  return {options_, weight.name, shape, format, globals, target.transposed};
}

std::optional<GlobalScale> WeightCoder::Converted(const std::optional<GlobalScale>& global,
                                                  const std::string& name) {
  if (!global || options_.convention == nullptr) return global;
  double change = 0;
  const GlobalScale converted = InForm(*global, options_.convention->form, change);
  if (change > 0) tally_.rounded_globals.push_back(name);
  tally_.global_change = std::max(tally_.global_change, change);
  return converted;
}

// The largest of `measure` over the parts of the weights that share this one's global scale.
double WeightCoder::OverGroup(const Weight& weight, std::map<std::string, double>& known,
                              const std::function<double(const Weight&)>& measure) const {
  const auto group = fused_.find(FusedName(weight.name));
  const std::string& key = group != fused_.end() ? group->first : weight.name;
  if (known.contains(key)) return known[key];
  double largest = 0;
  for (const Weight* member : group != fused_.end() ? group->second : std::vector{&weight}) {
    ForEachPart(*member, [&](const Weight& part) { largest = std::max(largest, measure(part)); });
  }
  return known[key] = largest;
}

void WeightCoder::PlanRepack(const Weight& weight, const Target& target) {
  if (target.single_level && weight.global && weight.global->Multiplier() != 1) {
    FailForLoader("transformers skips the global scale of an expert, and would load other values");
  }
  ++tally_.repacked;
  const auto global = Converted(weight.global, weight.name);
  const WeightWriter parts = PartsFor(weight, weight.shape, weight.format.value(), global, target);
  const bool changes_reader = (weight.decoder == Decoder::kGgml) != writer_.kind().gguf;
  writer_.Add(weight.data.name, parts.headings(), [=, &weight](files::TensorWriter& file) {
    const auto write = [&](const Weight& part) {
      const Quantized quantized = LoadQuantized(part);
      if (changes_reader) RefuseNanScales(quantized, weight.name);
      parts.Append(file, quantized);
    };
    ForEachPart(weight, write, parts.rows_of_part());
    parts.WriteGlobals(file, global, target.input_global);
  });
}

bool WeightCoder::PlanRescale(const Weight& weight, const BlockFormat& format,
                              const Target& target) {
  if (!weight.format || weight.format->element != kE2M1 || weight.shape.back() % format.block != 0)
    return false;
  std::optional<GlobalScale> global;
  if (format == kNvfp4) {
    const auto largest = [](const Weight& part) {
      const bool fp4 = part.format && part.format->element == kE2M1;
      return fp4 ? LargestScaleInUse(LoadQuantized(part)) : 0;
    };
    global = {target.single_level ? 1 : MultiplierFor(OverGroup(weight, largest_scales_, largest))};
  }
  const float multiplier = global ? global->stored : 1;
  const bool changes_reader = (weight.decoder == Decoder::kGgml) != writer_.kind().gguf;
  bool exact = true;
  ForEachPart(weight, [&](const Weight& part) {
    const Quantized old = LoadQuantized(part);
    if (changes_reader) RefuseNanScales(old, weight.name);
    exact = exact && ExactScales(old, format, multiplier);
  });
  if (!exact) return false;
  ++tally_.rescaled;
  global = Converted(global, weight.name);
  const WeightWriter parts = PartsFor(weight, weight.shape, format, global, target);
  writer_.Add(weight.data.name, parts.headings(), [=, &weight](files::TensorWriter& file) {
    const auto write = [&](const Weight& part) {
      const Quantized old = LoadQuantized(part);
      parts.Append(file, {format, old.codes, ExactScales(old, format, multiplier).value()});
    };
    ForEachPart(weight, write, parts.rows_of_part());
    parts.WriteGlobals(file, global, target.input_global);
  });
  return true;
}

// With no global scale to lift them, the block scales of small weights sink among e4m3's
// subnormals. The first rows show how much that costs.
void WeightCoder::CheckSingleLevel(const Weight& weight, const Recipe& recipe,
                                   const QuantizeOptions& scale) {
  constexpr int64_t kSampleRows = 64;
  constexpr double kMostGrowth = 1.5;
  if (options_.scale.amax || options_.scale.global)
    FailForLoader("transformers skips the global scale of an expert, so none can be chosen");
  const Tensor sample = Contiguous(
      LoadValues(RowsOf(WithoutLayouts(weight), 0, std::min(kSampleRows, weight.shape[0]))));
  const auto error = [&](const QuantizeOptions& how) {
    ErrorSums sums;
    sums.Add(sample, Dequantize(Quantize(sample, recipe, how)));
    return sums.rms();
  };
  // Values that happen to be exact under one scale must not make any other look bad.
  constexpr double kNegligible = 0.01;
  const double growth = error(scale) / std::max(error({}), kNegligible);
  if (growth > kMostGrowth) {
    FailForLoader(fmt::format(
        "transformers skips the global scale of an expert, and without one this weight's error "
        "is {:.1f} times as large. The recipe mxfp4 needs no global scale",
        growth));
  }
  tally_.single_level.push_back(weight.name);
  tally_.single_level_growth = std::max(tally_.single_level_growth, growth);
}

void WeightCoder::PlanQuantize(const Weight& weight, const Recipe& recipe, const Target& target) {
  Shape shape = weight.shape;
  if (recipe.nv.hadamard && shape.size() >= 2) std::swap(shape.end()[-2], shape.back());
  QuantizeOptions scale = options_.scale;
  if (target.single_level && recipe.nv.form != GlobalForm::kNone) {
    scale = {.global = recipe.nv.form == GlobalForm::kAmax ? recipe.nv.range : 1};
    CheckSingleLevel(weight, recipe, scale);
  }
  tally_.recipes.emplace(recipe.name);
  const auto any_global = BlockQuantizer(recipe, kF32, 1).global();
  const WeightWriter parts = PartsFor(weight, shape, recipe.format, any_global, target);
  if (options_.convention == nullptr) parts.Record(writer_.metadata(), recipe);
  writer_.Add(weight.data.name, parts.headings(),
              [=, this, &weight, &recipe](files::TensorWriter& file) {
                const auto global = WriteQuantized(weight, recipe, scale, parts, file);
                parts.WriteGlobals(file, Converted(global, weight.name), target.input_global);
              });
}

std::optional<GlobalScale> WeightCoder::WriteQuantized(const Weight& weight, const Recipe& recipe,
                                                       QuantizeOptions scale,
                                                       const WeightWriter& parts,
                                                       files::TensorWriter& file) {
  if (recipe.nv.form != GlobalForm::kNone && !recipe.nv.hadamard && !scale.amax && !scale.global) {
    scale.amax =
        OverGroup(weight, amaxes_, [](const Weight& part) { return FiniteAmax(LoadValues(part)); });
  }
  std::optional<GlobalScale> global;
  int64_t nonfinite = 0;
  const auto write = [&](const Weight& part) {
    const Tensor values = LoadValues(part);
    const Quantized quantized = Quantize(values, recipe, scale);
    parts.Append(file, quantized);
    global = quantized.global;
    nonfinite += quantized.nonfinite_blocks;
    if (weight.scheme) tally_.requantizing.Add(values, Dequantize(quantized));
  };
  if (parts.rows_of_part() != 0 ||
      (parts.takes_parts() && !recipe.nv.hadamard && recipe.nv.tile_rows == 1)) {
    ForEachPart(weight, write, parts.rows_of_part());
  } else {
    write(weight);
  }
  if (nonfinite > 0)
    tally_.nonfinite.push_back(fmt::format("{} ({})", weight.name, Counted(nonfinite, "block")));
  return global;
}

}  // namespace fpemu::checkpoint
