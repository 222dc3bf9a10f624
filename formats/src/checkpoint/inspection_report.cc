#include <algorithm>
#include <set>

#include "checkpoint/architecture.h"
#include "files/json.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/checkpoint/inspection.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "wording.h"

namespace fpemu {
namespace {

constexpr size_t kLongList = 40;
constexpr size_t kDefectsOfAKind = 8;

// Text from a file, on one line and with no commands to the terminal.
std::string Printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
  return text;
}

std::string Remarks(const Weight& weight, bool with_values) {
  std::string text;
  if (weight.global) {
    text = fmt::format("  global {}", FormName(weight.global->form));
    if (!weight.global->per_matrix.empty()) {
      text += " for each expert";
    } else if (with_values) {
      text += fmt::format(" {}", weight.global->stored);
    }
  }
  if (weight.activations) text += "  activations " + Describe(*weight.activations);
  if (weight.transforms) text += weight.transforms->up ? "  SVDQuant" : "  AWQ";
  if (weight.data.layout != nullptr) text += fmt::format("  codes in {}", weight.data.layout->name);
  if (weight.scales && weight.scales->layout != nullptr) {
    text += fmt::format("  scales in {}", weight.scales->layout->name);
  }
  return text;
}

// A long list shows each layer of a model once.
std::string WeightTable(const std::vector<Weight>& weights) {
  const bool folds = weights.size() > kLongList;
  std::map<std::pair<std::string, std::string>, int> rows;
  size_t width = 0;
  for (const Weight& weight : weights) {
    const std::string name =
        Printable(folds ? checkpoint::WithoutNumbers(weight.name) : weight.name);
    const std::string what = weight.type == "F4" ? Describe(weight.data.tensor)
                                                 : weight.type + " " + ToString(weight.shape);
    ++rows[{name, what + Remarks(weight, !folds)}];
    width = std::clamp<size_t>(name.size(), width, 80);
  }
  std::string text;
  for (const auto& [row, count] : rows) {
    text += fmt::format("  {:{}}  {}{}\n", row.first, width, row.second,
                        count > 1 ? fmt::format("  ({} of them)", count) : "");
  }
  return text;
}

std::vector<std::string> ConventionNames(const Checkpoint& checkpoint) {
  std::set<std::string> names;
  for (const Weight& weight : checkpoint.weights) {
    if (weight.scheme && weight.convention != nullptr) names.emplace(weight.convention->name);
  }
  return {names.begin(), names.end()};
}

}  // namespace

std::string InspectionText(const Checkpoint& checkpoint, const std::vector<Defect>& defects) {
  const FloatEnvironment environment;
  std::map<std::string, size_t> formats;
  size_t plain = 0;
  for (const Weight& weight : checkpoint.weights) ++(weight.scheme ? formats[weight.type] : plain);
  std::vector<std::string> contents;
  contents.reserve(formats.size() + 1);
  for (const auto& [name, count] : formats) contents.push_back(Counted(count, name + " weight"));
  if (plain > 0 || formats.empty())
    contents.push_back(Counted(plain, formats.empty() ? "tensor" : "other tensor"));
  std::string text = fmt::format("{}: {}", checkpoint.path.string(), checkpoint.kind);
  if (checkpoint.files.size() > 1) text += fmt::format(" in {} shards", checkpoint.files.size());
  if (const auto names = ConventionNames(checkpoint); !names.empty()) {
    text += fmt::format(", {} convention", ListNames(names, "and"));
  }
  text += fmt::format(", {}\n{}", ListNames(contents, "and"), WeightTable(checkpoint.weights));

  if (checkpoint.kv_cache) text += fmt::format("KV cache: {}\n", Describe(*checkpoint.kv_cache));
  if (!checkpoint.metadata.empty()) text += "metadata:\n";
  size_t shown = 0;
  for (const auto& [key, value] : checkpoint.metadata) {
    if (++shown > kLongList) break;
    text += fmt::format("  {:.100} = {:.100}\n", Printable(key), Printable(value));
  }
  if (shown > kLongList)
    text += fmt::format("  and {} more\n", checkpoint.metadata.size() - kLongList);

  const std::vector<std::string> unchecked = NotChecked(checkpoint);
  if (!unchecked.empty()) text += "not checked, since fpemu does not understand it:\n";
  for (size_t i = 0; i < std::min(unchecked.size(), kLongList); ++i)
    text += fmt::format("  {}\n", Printable(unchecked[i]));
  if (unchecked.size() > kLongList)
    text +=
        fmt::format("  and {} more; {} lists all\n", unchecked.size() - kLongList, advice::Json());

  text += !defects.empty()    ? Counted(defects.size(), "problem") + ":\n"
          : unchecked.empty() ? "no problems found\n"
                              : "the rest is in order\n";
  std::map<std::string, size_t> of_kind;
  for (const Defect& defect : defects) {
    if (++of_kind[defect.id] > kDefectsOfAKind) continue;
    text += fmt::format("  [{}] {}\n", defect.id, Printable(defect.text));
  }
  for (const auto& [id, count] : of_kind) {
    if (count <= kDefectsOfAKind) continue;
    text += fmt::format("  [{}] and {} more; {} lists all\n", id, count - kDefectsOfAKind,
                        advice::Json());
  }
  return text;
}

std::string InspectionJson(const Checkpoint& checkpoint, const std::vector<Defect>& defects) {
  const FloatEnvironment environment;
  files::Json json = {{"schema", 1},
                      {"kind", checkpoint.kind},
                      {"conventions", ConventionNames(checkpoint)},
                      {"metadata", checkpoint.metadata},
                      {"weights", files::Json::array()},
                      {"findings", files::Json::array()},
                      {"not_checked", NotChecked(checkpoint)},
                      {"kv_cache", checkpoint.kv_cache ? files::Json(Describe(*checkpoint.kv_cache))
                                                       : files::Json()}};
  for (const Weight& weight : checkpoint.weights) {
    files::Json entry = {{"name", weight.name},
                         {"type", weight.type},
                         {"shape", weight.shape},
                         {"tensors", weight.stored_names}};
    if (const std::optional<GlobalScale>& global = weight.global) {
      entry["global_scale"] = {{"form", FormName(global->form)}, {"values", global->AllStored()}};
    }
    if (weight.activations) entry["activations"] = Describe(*weight.activations);
    json["weights"].push_back(entry);
  }
  for (const Defect& defect : defects)
    json["findings"].push_back({{"id", defect.id}, {"text", defect.text}});
  return files::FormatJson(json);
}

}  // namespace fpemu
