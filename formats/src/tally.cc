#include "tally.h"

#include <algorithm>
#include <cmath>

#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

void AddLine(std::vector<std::string>& lines, std::string_view text,
             const std::vector<std::string>& names) {
  if (!names.empty()) lines.push_back(fmt::format("{}: {}", text, FirstNames(names)));
}

std::string Done(const Tally& tally, const Convention* to) {
  const std::string with =
      " with " + ListNames({tally.recipes.begin(), tally.recipes.end()}, "and");
  std::vector<std::string> parts;
  const auto add = [&](std::string_view verb, size_t count, std::string_view noun,
                       std::string_view how) {
    if (count > 0) parts.push_back(fmt::format("{} {}{}", verb, Counted(count, noun), how));
  };
  add("quantized", tally.quantized.size(), to != nullptr ? "weight" : "tensor", with);
  add("repacked", tally.repacked, "weight", "");
  add("rescaled", tally.rescaled, "weight", " exactly");
  add("requantized", tally.requantized.size(), "weight", with);
  add("copied", tally.copied, "other tensor", "");
  return (to != nullptr ? std::string(to->name) + ": " : "") + ListNames(parts, "and");
}

std::vector<std::string> Losses(const Tally& tally, const Checkpoint& source, const Convention& to,
                                OutputKind kind) {
  std::vector<std::string> lines;
  const double error = std::sqrt(tally.squared_error / std::max(tally.squared_values, 1e-300));
  AddLine(lines, fmt::format("requantizing changed the values by {:.1f}% (RMS)", 100 * error),
          tally.requantized);
  AddLine(
      lines,
      fmt::format("the global scale became a {} and was rounded to f32, by at most {:.1e} of its "
                  "value, so dequantized values can differ in their last bits",
                  FormName(to.form), tally.global_change),
      tally.rounded_globals);
  if (tally.input_change > 0) {
    lines.push_back(
        fmt::format("the activations' global scales were inverted and rounded to f32, by "
                    "at most {:.1e} of their values",
                    tally.input_change));
  }
  AddLine(lines, "the activations' global scale was dropped, since MXFP4 has none",
          tally.input_scale_dropped);
  AddLine(lines, "the output does not say that activations are quantized too", tally.weights_only);
  AddLine(lines, "copied, but in another scheme that the new configuration does not describe",
          OtherSchemes(source));
  if (tally.nan_scales > 0) {
    lines.push_back(
        fmt::format("{} kept, but ggml reads that byte as a number and other libraries as NaN",
                    Counted(tally.nan_scales, "NaN scale")));
  }
  if (!tally.undecoded.empty()) lines.push_back(UndecodedMessage(tally.undecoded));
  if (source.config.fp8_kv_cache && (kind != OutputKind::kFolder || to.nvfp4_recipe.empty())) {
    lines.emplace_back("the output does not say that the KV cache is FP8");
  }
  return lines;
}

}  // namespace

void Tally::AddError(const Tensor& before, const Tensor& after) {
  const auto* old_values = reinterpret_cast<const float*>(before.data);
  const auto* new_values = reinterpret_cast<const float*>(after.data);
  for (int64_t i = 0, count = before.items(); i < count; ++i) {
    const double error = double{new_values[i]} - old_values[i];
    if (!std::isfinite(error)) continue;
    squared_error += error * error;
    squared_values += double{old_values[i]} * old_values[i];
  }
}

void Tally::CountNanScales(const Quantized& part) {
  const auto nan = static_cast<uint8_t>(NanCode(part.format.scale));
  nan_scales +=
      std::ranges::count_if(part.scales.bytes(), [nan](uint8_t b) { return (b & nan) == nan; });
}

Outcome Tally::Report(const Checkpoint& source, const Convention* to, OutputKind kind,
                      bool reports_losses) const {
  Outcome outcome{Done(*this, to)};
  std::vector<std::string>& warnings = outcome.warnings;
  AddLine(warnings, "NaN or infinity in the input", nonfinite);
  AddLine(warnings, "left in floats, since blocks do not divide the rows", indivisible);
  if (to == nullptr) {
    if (!undecoded.empty()) warnings.push_back(UndecodedMessage(undecoded));
    return outcome;
  }
  if ((source.kind == "GGUF") != (kind == OutputKind::kGguf)) {
    warnings.emplace_back(
        "only tensors were carried over, under their old names: fpemu does not "
        "map a model's architecture or tokenizer to or from GGUF");
  }
  const std::vector<std::string> losses = Losses(*this, source, *to, kind);
  if (reports_losses) {
    outcome.losses = losses;
  } else {
    warnings.insert(warnings.end(), losses.begin(), losses.end());
  }
  return outcome;
}

}  // namespace fpemu
