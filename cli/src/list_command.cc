#include <fmt/format.h>

#include <algorithm>

#include "command.h"
#include "fpemu/emu/generate.h"
#include "fpemu/emu/like.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/recipe.h"
#include "fpemu/gpu/device.h"
#include "fpemu/ops/operation.h"

namespace fpemu::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

Table FormatTable() {
  Table table = {{"format", "element", "largest", "scale", "stored as"}};
  for (const BlockFormat& format : kBlockFormats) {
    const bool packed = format.elements_per_item() == 2;
    table.push_back(
        {std::string(format.name), std::string(format.element.name),
         fmt::format("{:g}", MaxFinite(format.element)),
         format.scaled() ? fmt::format("{} per {}", format.scale.name, format.block) : "none",
         packed ? "F4, or U8 with two to a byte"
                : std::string(Info(DTypeOf(format.element)).name)});
  }
  return table;
}

Table RecipeTable() {
  Table table = {{"recipe", "format", ""}};
  for (const Recipe* recipe : AllRecipes()) {
    table.push_back({std::string(recipe->name),
                     std::string(recipe->floats.integers ? "int8" : recipe->format.name),
                     std::string(recipe->summary)});
  }
  return table;
}

Table OperationTable() {
  Table table;
  for (const ops::Operation& operation : ops::Operations()) {
    table.push_back({Name(operation.op), std::string(operation.summary)});
    std::vector<std::string_view> stages;
    for (const ops::Stage& stage : operation.stages) stages.push_back(stage.name);
    table.push_back({"", fmt::format("  stages: {}", fmt::join(stages, ", "))});
  }
  return table;
}

Table LayoutTable() {
  Table table = {{"layout", "for", ""}};
  for (const Layout& layout : Layouts()) {
    const char* use = layout.use == LayoutUse::kAny    ? "both"
                      : layout.use == LayoutUse::kData ? "data"
                                                       : "scales";
    table.push_back({std::string(layout.name), use, std::string(layout.summary)});
  }
  return table;
}

Table UnitTable() {
  constexpr std::string_view kAlgorithms[] = {"", "", "T", "G", "H", "R", "R8", "W", "X4", "X8"};
  Table table;
  for (const Unit& unit : Units()) {
    const std::string aliases =
        unit.aliases.empty() ? "" : fmt::format(" (also {})", fmt::join(unit.aliases, ", "));
    table.push_back({std::string(unit.name), std::string(unit.summary) + aliases});
    for (const Instruction& row : unit.instructions) {
      if (row.inputs == Inputs::kAny) continue;
      table.push_back({"", fmt::format("  {:<14} {:<2} L={:<2} F={:<2}  {}", Name(row.inputs),
                                       kAlgorithms[static_cast<int>(row.algorithm)], row.step,
                                       row.grid_bits, Explain(row.evidence))});
    }
  }
  return table;
}

Table DeviceTable() {
  Table table;
  for (const DeviceInfo& device : ListDevices()) table.push_back({device.name, device.description});
  return table;
}

Table ProfileTable() {
  Table table;
  for (const Profile& profile : Profiles())
    table.push_back({std::string(profile.name), std::string(profile.summary)});
  return table;
}

Table PresetTable() {
  Table table;
  for (const Preset& preset : Presets())
    table.push_back({std::string(preset.name), std::string(preset.summary)});
  return table;
}

struct Subject {
  std::string_view name;
  Table (*make)();
};

constexpr Subject kSubjects[] = {{"formats", FormatTable}, {"recipes", RecipeTable},
                                 {"layouts", LayoutTable}, {"units", UnitTable},
                                 {"devices", DeviceTable}, {"profiles", ProfileTable},
                                 {"presets", PresetTable}, {"operations", OperationTable}};

int RunList(const Arguments& arguments) {
  const Table table = FindByName(kSubjects, "subject", arguments.Get("subject").value()).make();
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : table) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += fmt::format("{:<{}}  ", row[i], widths[i]);
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
  return kPassed;
}

}  // namespace

Command ListCommand() {
  return {"list",
          "Show what fpemu knows",
          {{"subject", "SUBJECT", ListNames(NamesOf(kSubjects)), /*required=*/true}},
          RunList};
}

}  // namespace fpemu::cli
