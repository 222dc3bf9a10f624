#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "fpemu/sim/program_run.h"

namespace fpemu::sim {
namespace {

int64_t TotalOf(const ProgramRun::Counts& counts) {
  int64_t total = 0;
  for (const auto& [name, count] : counts) total += count;
  return total;
}

// "3 kernel launches (gemm, quantize)", with the most frequent names.
std::string Counted(const ProgramRun::Counts& counts, std::string_view one, std::string_view many) {
  constexpr size_t kMostNames = 4;
  std::vector<std::string> names;
  for (const auto& [name, count] : counts) names.push_back(name);
  std::ranges::stable_sort(names, std::greater(),
                           [&](const std::string& own) { return counts.at(own); });
  if (names.size() > kMostNames) {
    names.resize(kMostNames);
    names.back() = "...";
  }
  const int64_t total = TotalOf(counts);
  return fmt::format("{} {}{}", total, total == 1 ? one : many,
                     total == 0 ? "" : fmt::format(" ({})", fmt::join(names, ", ")));
}

// What a reader should know before trusting the results.
std::vector<std::string> NotesOn(const ProgramRun& run) {
  std::vector<std::string> notes;
  if (FindCard(run.card).capability == 0) {
    notes.emplace_back(
        "Nothing is simulated for this card. Its products are the exact sum, rounded once, and not "
        "the card's bits.");
  } else if (!run.emulated.empty()) {
    notes.emplace_back(
        "An emulated call runs no kernel. It adds along K in order, with the card's matrix unit.");
  }
  if (run.used_tcgen05)
    notes.emplace_back(
        "The model of tcgen05 rests on agreement with compilers, and has met no card.");
  return notes;
}

}  // namespace

int StatusOf(const ProgramRun& run) {
  return !run.faults.empty() ? 1 : !run.refusals.empty() ? 2 : run.program_status;
}

std::string ToText(const ProgramRun& run) {
  std::string text;
  for (const Fault& fault : run.faults) text += ToText(fault) + "\n";
  for (const auto& [refusal, count] : run.refusals) text += fmt::format("fpemu: {}\n", refusal);
  for (const auto& [rejection, count] : run.rejections)
    text += fmt::format("fpemu: as on a card, {}\n", rejection);
  text += fmt::format(
      "fpemu on {}: {}\n  simulated:  {}\n  emulated:   {}\n  on the CPU: {}\n", run.card,
      !run.faults.empty()
          ? fmt::format("{} fault{}", run.faults.size(), run.faults.size() == 1 ? "" : "s")
      : !run.refusals.empty() ? "incomplete"
      : run.program_status != 0
          ? fmt::format("no fault found, but the program's status is {}", run.program_status)
          : "no fault found",
      Counted(run.simulated, "kernel launch", "kernel launches"),
      Counted(run.emulated, "library call", "library calls"),
      Counted(run.on_cpu, "PyTorch operator", "PyTorch operators"));
  for (const std::string& note : NotesOn(run)) text += fmt::format("  {}\n", note);
  return text;
}

std::string ToJson(const ProgramRun& run) {
  using Json = nlohmann::ordered_json;
  Json faults = Json::array();
  for (const Fault& own : run.faults) {
    faults.push_back({{"id", own.id},
                      {"text", own.text},
                      {"file", own.file},
                      {"line", own.line},
                      {"block", own.block},
                      {"thread", own.thread}});
  }
  const Json all = {{"schema", 1},
                    {"card", run.card},
                    {"status", StatusOf(run)},
                    {"program_status", run.program_status},
                    {"simulated", run.simulated},
                    {"emulated", run.emulated},
                    {"on_cpu", run.on_cpu},
                    {"instructions", run.instructions},
                    {"faults", faults},
                    {"refusals", run.refusals},
                    {"rejections", run.rejections},
                    {"notes", NotesOn(run)}};
  return all.dump(2) + "\n";
}

}  // namespace fpemu::sim
