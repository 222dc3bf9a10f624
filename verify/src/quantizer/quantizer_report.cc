#include <fmt/format.h>

#include <algorithm>

#include "fpemu/formats/names.h"
#include "fpemu/verify/quantizer_check.h"
#include "text.h"

namespace fpemu {
namespace {

std::string LayoutNames(const std::vector<std::string>& names) {
  if (names.empty()) return "in no layout that the bytes single out";
  if (names.size() == 1) return names[0];
  return fmt::format("{} (here the same as {})", names[0],
                     ListNames({names.begin() + 1, names.end()}, "and"));
}

std::string ExampleText(const UnexplainedBlock& example, const QuantizerReport& report) {
  const int digits = report.format.find("fp4") != std::string::npos ? 1 : 2;
  const auto line = [&](std::string_view who, int scale, const std::vector<int>& codes) {
    std::string text = fmt::format("    {:8}  scale {:02X}  codes", who, scale);
    for (const int code : std::span(codes).first(std::min<size_t>(codes.size(), 32)))
      text += fmt::format(" {:0{}X}", code, digits);
    return text + "\n";
  };
  std::string text = fmt::format("  row {}, block {}\n", example.row, example.block) +
                     line("kernel", example.scale, example.codes) +
                     line("expected", example.expected_scale, example.expected_codes);
  if (example.scale != example.expected_scale) {
    float largest = 0;
    for (const float x : example.x) largest = std::max(largest, std::abs(x));
    return text + fmt::format("    the largest magnitude is {}\n", largest);
  }
  const auto first =
      std::ranges::mismatch(example.codes, example.expected_codes).in1 - example.codes.begin();
  return text + fmt::format("    the first difference is element {}, which is {}\n", first,
                            example.x[first]);
}

}  // namespace

std::string ToText(const QuantizerReport& report) {
  std::string text = fmt::format("{}: ", Name(report.verdict));
  const std::string blocks = fmt::format("{} blocks of {}", Grouped(report.blocks), report.format);
  if (report.nan_padding > 0)
    text += fmt::format("{} scales in the padding along K are NaN.\n  Apart from that, ",
                        Grouped(report.nan_padding));
  if (report.recipes.empty()) {
    text += fmt::format(
        "no recipe reproduces the kernel's bytes\n  closest  {}, which differs in {} of {}\n",
        report.closest, Grouped(report.differing_blocks), blocks);
  } else {
    text += fmt::format("{} {} reproduced by {}{}\n",
                        report.open_blocks + report.near_tie_blocks == 0 ? "all" : "the",
                        blocks + " are", ListNames(report.recipes, "and"),
                        report.near_tie_blocks == 0 ? "" : ", but for their rounding");
  }
  text += fmt::format("  codes    {}\n  scales   {}\n", LayoutNames(report.data_layouts),
                      LayoutNames(report.scale_layouts));
  if (report.open_blocks > 0) {
    text += fmt::format(
        "{} blocks were passed over: the library leaves their bytes undefined (NaN, infinity or "
        "the ends of the range).\n",
        Grouped(report.open_blocks));
  }
  for (const std::string& note : report.notes) text += note + "\n";
  text += CauseLines(report.causes, report.findings);
  if (report.examples.empty() || std::ranges::any_of(report.causes, &Cause::confirmed)) return text;
  text += report.unexplained_blocks > 0
              ? fmt::format("Blocks that no recipe explains: {}. The first:\n",
                            Grouped(report.unexplained_blocks))
              : "Some recipe explains each block, but none explains all. The first that differ:\n";
  for (const UnexplainedBlock& example : report.examples) text += ExampleText(example, report);
  return text;
}

}  // namespace fpemu
