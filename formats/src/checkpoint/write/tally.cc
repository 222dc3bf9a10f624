#include "checkpoint/write/tally.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/architecture.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/block_quantizer.h"

namespace fpemu::checkpoint {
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

// A line for each weight, or in a long list one for the same layer of all blocks. Those with fewer
// than `least` elements in all are passed over.
std::vector<std::string> Listed(const std::vector<Tally::Left>& weights, int64_t least) {
  constexpr size_t kShortList = 40;
  std::map<std::pair<std::string, std::string>, std::vector<const Weight*>> rows;
  for (const Tally::Left& entry : weights) {
    const Weight& weight = *entry.weight;
    const std::string rest =
        ToString(weight.shape) + (entry.reason.empty() ? "" : ": " + entry.reason);
    rows[{WithoutNumbers(weight.name), rest}].push_back(&weight);
  }
  std::erase_if(rows, [&](const auto& row) {
    return ItemCount(row.second[0]->shape) * std::ssize(row.second) < least;
  });
  size_t count = 0;
  for (const auto& [row, members] : rows) count += members.size();
  std::vector<std::string> lines;
  for (const auto& [row, members] : rows) {
    if (count > kShortList && members.size() > 1) {
      lines.push_back(fmt::format("{} {} ({} of them)", row.first, row.second, members.size()));
      continue;
    }
    for (const Weight* weight : members) lines.push_back(weight->name + " " + row.second);
  }
  return lines;
}

// A tensor is large with a million elements, or with a hundredth of the model's.
int64_t LargeFor(const Checkpoint& source) {
  int64_t elements = 0;
  for (const Weight& weight : source.weights) elements += ItemCount(weight.shape);
  return std::min<int64_t>(elements / 100, 1'000'000);
}

}  // namespace

void ErrorSums::Add(const Tensor& before, const Tensor& after) {
  std::vector<float> old_values(before.items());
  std::vector<float> new_values(before.items());
  WidenToFloat(before.dtype, before.data, before.items(), old_values.data());
  WidenToFloat(after.dtype, after.data, after.items(), new_values.data());
  for (size_t i = 0; i < old_values.size(); ++i) {
    const double error = double{new_values[i]} - old_values[i];
    if (!std::isfinite(error)) continue;
    squared_error += error * error;
    squared_values += double{old_values[i]} * old_values[i];
  }
}

double ErrorSums::rms() const {
  return std::sqrt(squared_error / std::max(squared_values, 1e-300));
}

void Tally::Report(const Checkpoint& source, const ConversionOptions& options,
                   Outcome& outcome) const {
  const Convention* to = options.convention;
  outcome.done = (options.dry_run ? "dry run, nothing written: " : "") + Done(*this, to);
  AddLine(outcome.warnings, "NaN or infinity in the input", nonfinite);
  AddLine(outcome.warnings, "left in floats, since blocks do not divide the rows", indivisible);
  AddLine(outcome.warnings,
          "left in floats, though servers such as vLLM fuse that layer with a quantized one",
          half_fused);
  outcome.left = Listed(left, options.dry_run ? 0 : LargeFor(source));
  if (options.dry_run) {
    std::vector<Left> taken;
    taken.reserve(quantized.size());
    for (const Weight* weight : quantized) taken.push_back({weight});
    outcome.quantized = Listed(taken, 0);
  }

  std::vector<std::string>& losses = outcome.losses ? *outcome.losses : outcome.warnings;
  AddLine(losses,
          options.dry_run ? std::string("requantizing changes the values")
                          : fmt::format("requantizing changed the values by {:.1f}% (RMS)",
                                        100 * requantizing.rms()),
          requantized);
  AddLine(losses, "activations are no longer quantized", activations_dropped);
  AddLine(losses, "activations are now quantized to MXFP4", activations_changed);
  if (to == nullptr) return;

  AddLine(outcome.notes,
          fmt::format("the global scale became a {} and was rounded to f32, by at most {:.1e} of "
                      "its value, so dequantized values can differ in their last bits",
                      FormName(to->form), global_change),
          rounded_globals);
  if (input_change > 0) {
    outcome.notes.push_back(fmt::format(
        "the activations' global scales were inverted and rounded to f32, by at most {:.1e} of "
        "their values",
        input_change));
  }
  AddLine(outcome.notes,
          fmt::format("transformers skips the global scales of experts, so these have the scale 1, "
                      "and up to {:.2f} times the error that {} would give",
                      single_level_growth, advice::Switch("other_loader")),
          single_level);
}

}  // namespace fpemu::checkpoint

namespace fpemu {

std::string OutcomeText(const Outcome& outcome, const std::filesystem::path& output) {
  std::string text = (output.empty() ? "" : output.string() + ": ") + outcome.done + "\n";
  const auto list = [&](std::string_view title, const std::vector<std::string>& lines) {
    if (!lines.empty()) text += fmt::format("{}:\n", title);
    for (const std::string& line : lines) text += fmt::format("  {}\n", line);
  };
  list("to be quantized", outcome.quantized);
  list("left in floats", outcome.left);
  if (outcome.losses) list("lost, as the options allow", *outcome.losses);
  if (outcome.lossless) text += "lossless: the output is the same model\n";
  for (const std::string& note : outcome.notes) text += fmt::format("note: {}\n", note);
  return text;
}

}  // namespace fpemu
