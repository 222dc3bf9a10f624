// Seeded runs over every class of fault. FPEMU_FAULT_CASES sets how many cases each test tries.
#include <fmt/core.h>

#include <cstdlib>
#include <map>

#include "bugs.h"
#include "fpemu/verify/verify.h"
#include "testing.h"

namespace fpemu {
namespace {

using testing::Bug;

int Cases(int usually) {
  const char* text = std::getenv("FPEMU_FAULT_CASES");
  return text == nullptr ? usually : std::atoi(text);
}

// By far more than rounding: over 2% of the largest output.
bool DiffersPlainly(const Tensor& x, const Tensor& y) {
  const std::vector<double> a = Values(x);
  const std::vector<double> b = Values(y);
  double largest = 0;
  double difference = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::isnan(a[i]) != std::isnan(b[i])) return true;
    largest = std::max(largest, std::abs(b[i]));
    difference = std::max(difference, std::abs(a[i] - b[i]));
  }
  return difference > 0.02 * largest;
}

struct Tally {
  int cases = 0;
  int harmless = 0;  // the outputs stay within the bound
  int missed = 0;    // passed, though plainly changed
  int named = 0;
  int confirmed = 0;
  int false_confirmed = 0;

  double Named() const { return static_cast<double>(named) / (cases - harmless); }
};

void Try(const std::vector<const Bug*>& bugs, uint64_t seed,
         std::initializer_list<Tally*> tallies) {
  Tensor right;
  const Case input = testing::RunWithBugs(bugs, seed, &right);
  const Report report = Verify(input, *MakeCpuEngine());
  const auto stands_for = [](const Cause& cause, const Bug* bug) {
    return cause.id == bug->id || std::ranges::count(cause.alternatives, bug->id) > 0;
  };
  const bool named = std::ranges::all_of(bugs, [&](const Bug* bug) {
    return std::ranges::any_of(report.causes,
                               [&](const Cause& cause) { return stands_for(cause, bug); });
  });
  const bool falsely = std::ranges::any_of(report.causes, [&](const Cause& cause) {
    return cause.confirmed &&
           std::ranges::none_of(bugs, [&](const Bug* bug) { return stands_for(cause, bug); });
  });
  const bool unseen = report.Passes() && !named;
  const bool missed = unseen && DiffersPlainly(input.tensors.at("out"), right);
  for (Tally* tally : tallies) {
    ++tally->cases;
    tally->harmless += unseen && !missed;
    tally->missed += missed;
    tally->named += named;
    tally->confirmed += named && std::ranges::all_of(report.causes, &Cause::confirmed);
    tally->false_confirmed += falsely;
  }
  if (falsely || missed || (!named && !unseen && std::getenv("FPEMU_FAULT_LOG") != nullptr)) {
    fmt::print("{} seed {}: {} + {}, {}x{}x{}x{} {} {}\n{}", falsely ? "FALSE" : "UNNAMED", seed,
               bugs.front()->id, bugs.back()->id, report.batch, report.m, report.n, report.k,
               report.b_format, report.out_format.name, ToText(report));
  }
}

void Print(const std::string& name, const Tally& tally) {
  fmt::print(
      "{:<16} {:>5} cases, {:>3} within the bound, {} missed, {:>5.1f}% named, {:>5.1f}% "
      "confirmed, {} falsely\n",
      name, tally.cases, tally.harmless, tally.missed, 100 * tally.Named(),
      100.0 * tally.confirmed / (tally.cases - tally.harmless), tally.false_confirmed);
}

TEST_CASE("single faults are named") {
  const std::vector<Bug> bugs = testing::AllBugs();
  std::map<std::string, Tally> by_id;
  Tally all;
  for (int i = 0; i < Cases(168); ++i)
    Try({&bugs[i % bugs.size()]}, i, {&all, &by_id[bugs[i % bugs.size()].id]});
  for (const auto& entry : by_id) {
    Print(entry.first, entry.second);
    if (entry.second.cases >= 8) CHECK_MESSAGE(entry.second.Named() > 0.5, entry.first);
  }
  Print("all", all);
  CHECK(by_id.size() == 21);
  CHECK(all.Named() >= 0.95);
  CHECK(all.missed == 0);
  CHECK(all.false_confirmed == 0);
}

TEST_CASE("pairs of faults are named") {
  const std::vector<Bug> bugs = testing::AllBugs();
  testing::Dice dice(7);
  Tally all;
  for (uint64_t seed = 100000; all.cases < Cases(80); ++seed) {
    const Bug* first = &bugs[dice.Below(static_cast<int>(bugs.size()))];
    const Bug* second = &bugs[dice.Below(static_cast<int>(bugs.size()))];
    // Padding needs a K that preshuffled data cannot have.
    const bool clash = first->id + second->id == "paddingdata-layout" ||
                       first->id + second->id == "data-layoutpadding";
    if (first->group != second->group && !clash) Try({first, second}, seed, {&all});
  }
  Print("pairs", all);
  CHECK(all.Named() >= 0.8);
  CHECK(all.missed == 0);
  CHECK(all.false_confirmed == 0);
}

TEST_CASE("no cause is named in a correct kernel") {
  std::map<std::string_view, int> verdicts;
  for (int i = 0; i < Cases(150); ++i) {
    const Report report = Verify(testing::RunWithBugs({}, 200000 + i), *MakeCpuEngine());
    CHECK_MESSAGE((report.Passes() && report.causes.empty() && report.findings.empty()), i, ": ",
                  ToText(report));
    ++verdicts[Name(report.verdict)];
  }
  for (const auto& [verdict, count] : verdicts) fmt::print("{}: {}\n", verdict, count);
}

}  // namespace
}  // namespace fpemu
