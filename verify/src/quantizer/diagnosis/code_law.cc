// Recovers how a kernel makes its codes: what it divides the elements by, and how it rounds.
#include <fmt/format.h>

#include <algorithm>

#include "fpemu/formats/names.h"
#include "quantizer/diagnosis/verdicts.h"
#include "spread.h"

namespace fpemu::quantizer {
namespace {

template <typename Visit>
void ForEachElement(const Dump& dump, int64_t block, const Visit& visit) {
  const Range rows = dump.RowsOf(block);
  const Range columns = dump.ColumnsOf(block);
  for (int64_t row = rows.first; row < rows.end(); ++row) {
    for (int64_t column = columns.first; column < columns.end(); ++column)
      visit(dump.X(row, column), dump.Code(row, column));
  }
}

// The divisors under which every code of the block is the nearest to its element.
Span DivisorsOf(const Dump& dump, int64_t block) {
  Span all = {0, HUGE_VAL};
  ForEachElement(dump, block, [&](double x, double code) {
    const Span y = dump.RoundedFrom(std::signbit(x) ? -code : code);
    if (!(y.high > 0)) all.high = -1;
    if (y.high > 0) all.low = std::max(all.low, std::abs(x) / y.high);
    if (y.low > 0) all.high = std::min(all.high, std::abs(x) / y.low);
  });
  return all;
}

std::string Times(double factor) {
  return std::abs(factor - 1) < 0.01 ? "" : fmt::format(", times {:.4g}", factor);
}

// Scaled elements that lie side by side and get the same wrong code.
struct Run {
  Span y;
  double code = 0;
};

bool SameValue(double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); }

std::vector<std::pair<double, double>> ScaledWithCodes(const CodeEvidence& evidence) {
  constexpr int64_t kMostElements = int64_t{1} << 18;
  const Dump& dump = evidence.dump;
  std::vector<std::pair<double, double>> pairs;  // the scaled element and its code
  for (const int64_t block : Spread(
           evidence.blocks,
           std::max<int64_t>(1, kMostElements / dump.RowsOf(0).count / dump.ColumnsOf(0).count))) {
    ForEachElement(dump, block, [&](double x, double code) {
      if (std::isfinite(x / evidence.divisors[block]))
        pairs.emplace_back(x / evidence.divisors[block], code);
    });
  }
  return pairs;
}

Cause RoundingCause(const Dump& dump) {
  return {"recipe", dump.subject().codes_name, true, "",
          "Round to the nearest code, with ties to even, and saturate at the largest."};
}

}  // namespace

std::optional<Verdicts> FitDivisors(const CodeEvidence& evidence, double factor) {
  constexpr double kTight = 1.5;  // a span of divisors wider than this says little
  constexpr int64_t kFewestTight = 8;
  constexpr double kSame = 0.02;
  const Dump& dump = evidence.dump;
  std::vector<Span> used(dump.blocks(), {0, HUGE_VAL});
  int64_t tight = 0;
  for (const int64_t block : evidence.blocks) {
    used[block] = DivisorsOf(dump, block);
    if (!(used[block].low <= used[block].high)) return std::nullopt;
    tight += used[block].high < kTight * used[block].low ? 1 : 0;
  }
  // The one number by which a candidate must be multiplied to give every block's divisor.
  const auto ratio_to =
      [&](const std::function<double(int64_t block)>& candidate) -> std::optional<double> {
    std::vector<Span> spans;
    for (const int64_t block : evidence.blocks) {
      const double own = candidate(block);
      if (std::isnormal(own) && dump.Largest(block) > 0)
        spans.push_back({used[block].low / own, used[block].high / own});
    }
    const auto [ratio, count] = MostCommon(spans);
    return count > 0 && count == std::ssize(spans) ? std::optional(ratio) : std::nullopt;
  };
  const auto global = [&](int64_t block) { return dump.Global(dump.RowsOf(block).first); };
  const auto found = [&](const char* id, const std::string& text, const std::string& fix) {
    const bool confirmed = tight >= std::min(kFewestTight, dump.blocks());
    return Verdicts{{{id, dump.subject().codes_name, confirmed, text, fix}}};
  };
  const std::string divide = "Divide each element by its block's scale as it is stored.";
  if (const auto ratio = ratio_to([&](int64_t block) { return evidence.divisors[block]; })) {
    // Under another global scale, right codes have the inverse of the scales' factor.
    if (factor != 1 && std::abs(*ratio * factor - 1) < kSame) return Verdicts{.right = true};
    // On 16-bit elements, another rule for ties gives the same codes as a gain of 0.2% does.
    const bool stored_scales_fit = std::ranges::all_of(evidence.blocks, [&](int64_t block) {
      return dump.Largest(block) == 0 || used[block].Has(evidence.divisors[block]);
    });
    if (stored_scales_fit || std::abs(*ratio - 1) < kSame / 100) return std::nullopt;
    const auto is = [&](double other) {
      return global(0) != 1 && std::abs(*ratio / other - 1) < kSame;
    };
    const std::string text =
        is(1 / global(0))
            ? "The codes are divided by the block's scale alone, without the global scale."
        : is(1 / global(0) / global(0)) ? "The codes get the global scale upside down."
        : tight == 0
            ? "The codes are all but zero or saturated, as under a divisor that is far off."
            : fmt::format("The codes are divided by {:.4g} times the scale that is stored.",
                          *ratio);
    Verdicts verdicts = found(global(0) != 1 ? "global-scale" : "recipe", text, divide);
    verdicts.is_a_gain = true;
    return verdicts;
  }
  if (const auto ratio = ratio_to([&](int64_t block) { return dump.Largest(block); })) {
    return found("recipe",
                 fmt::format("The codes follow the unrounded scale, the block's largest magnitude "
                             "over {:.3g}, and not "
                             "the scale that is stored.",
                             1 / *ratio),
                 divide);
  }
  if (const auto ratio = ratio_to([](int64_t) { return 1.0; })) {
    return found(
        "recipe",
        std::abs(*ratio - 1) < kSame
            ? std::string("The elements are not scaled at all.")
            : fmt::format("All elements are divided by {:.4g}, whatever their block's scale.",
                          *ratio),
        divide);
  }
  if (const auto ratio = ratio_to(
          [&](int64_t block) { return global(block) * global(block) / evidence.divisors[block]; }))
    return found("recipe",
                 fmt::format("The elements are multiplied by their scale{}, not divided by it.",
                             Times(1 / *ratio)),
                 divide);
  const rules::Site& site = dump.scale_site();
  const rules::Match match = [&](const rules::Index& item, int64_t address) {
    const int64_t block = site.Number(item);
    return used[block].Has(dump.ScaleAt(address) * global(block));
  };
  if (const auto trace = FindReads(site, match); trace && trace->unexplained == 0) {
    return found("scale-layout",
                 "The codes are divided by the scales of other blocks: " + trace->Words("blocks"),
                 "Check which thread's scale each element gets.");
  }
  if (tight < kFewestTight) return std::nullopt;
  const int64_t block = evidence.blocks.front();
  return Verdicts{
      {},
      {{"codes",
        fmt::format(
            "Each block's codes are rightly rounded, but under another divisor than its scale. "
            "That of block {} lies between {:.4g} and {:.4g}, and its scale gives {:.4g}.",
            site.Name(site.Item(block)), used[block].low, used[block].high,
            evidence.divisors[block])}}};
}

std::optional<Cause> FitRounding(const CodeEvidence& evidence) {
  const Dump& dump = evidence.dump;
  const double slack = dump.subject().slack;
  const std::vector<std::pair<double, double>> pairs = ScaledWithCodes(evidence);
  Cause cause = RoundingCause(dump);
  const auto follows = [&](const std::function<double(double y)>& round, double room) {
    return std::ranges::all_of(pairs, [&](const auto& pair) {
      return SameValue(round(pair.first * (1 - room)), pair.second) ||
             SameValue(round(pair.first * (1 + room)), pair.second);
    });
  };
  const auto by = [&](Rounding positive, Rounding negative) {
    return [=, &dump](double y) { return dump.Nearest(y, y < 0 ? negative : positive); };
  };
  using enum Rounding;
  const double room = slack + 0x1p-21;
  const std::tuple<std::function<double(double)>, double, const char*> known[] = {
      {by(kNearestEven, kNearestEven), 0,
       "The codes differ only in the signs of zeros, so their values are the same."},
      {by(kNearestAway, kNearestAway), 0,
       "Ties between two codes go away from zero, not to the even code."},
      {by(kNearestTowardZero, kNearestTowardZero), 0,
       "Ties between two codes go toward zero, not to the even code."},
      {by(kNearestAway, kNearestTowardZero), 0,
       "Ties between two codes go upward, not to the even code."},
      {by(kNearestEven, kNearestEven), room,
       "The codes differ only at ties and within a few ulps of them, as with another order of the "
       "same formula."},
      {by(kTowardZero, kTowardZero), room, "The codes are truncated toward zero."},
      {by(kAwayFromZero, kAwayFromZero), room, "The codes are rounded away from zero."},
      {by(kTowardZero, kAwayFromZero), room, "The codes are rounded down."},
      {by(kAwayFromZero, kTowardZero), room, "The codes are rounded up."},
      {[&](double y) { return std::abs(dump.Nearest(y)); }, room, "The codes lose their signs."},
      {[&](double y) { return -dump.Nearest(y); }, room, "The codes have the opposite signs."},
      {by(kNearestEven, kNearestEven), slack + 0x1p-7,
       "The scaled element is rounded to 16 bits before it is rounded to a code."}};
  for (const FloatFormat& other : {kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz}) {
    const auto in_other = [&](double y) {
      return Decode(dump.element(), Encode(other, y, kNearestEven, Overflow::kSaturate));
    };
    if (CodeBits(dump.element()) != 8 || other == dump.element() || !follows(in_other, room))
      continue;
    cause.text = fmt::format("The codes are {}, not {}.", other.name, dump.element().name);
    cause.fix =
        fmt::format("Convert to {}, or give the tensor its true dtype.", dump.element().name);
    return cause;
  }
  for (const auto& [round, own_room, text] : known) {
    if (!follows(round, own_room)) continue;
    cause.text = text;
    return cause;
  }
  return std::nullopt;
}

// Any function of the scaled element shows as runs, where other faults leave noise.
std::optional<Cause> FitAnyRounding(const CodeEvidence& evidence) {
  const Dump& dump = evidence.dump;
  std::vector<std::pair<double, double>> pairs = ScaledWithCodes(evidence);
  constexpr size_t kMostShown = 5;
  constexpr int64_t kElementsPerChange = 16;
  std::ranges::stable_sort(pairs, {}, &std::pair<double, double>::first);
  std::vector<Run> runs;
  int64_t wrong = 0;
  bool in_run = false;
  for (const auto& [y, code] : pairs) {
    const bool right = dump.RoundedFrom(code).Has(y);
    const bool goes_on = !right && in_run && SameValue(runs.back().code, code);
    wrong += right ? 0 : 1;
    if (goes_on) runs.back().y.high = y;
    if (!right && !goes_on) runs.push_back({{y, y}, code});
    in_run = !right;
  }
  // Beyond the largest code, even one wrong element is no accident.
  const bool only_beyond = std::ranges::all_of(runs, [&](const Run& run) {
    return std::min(std::abs(run.y.low), std::abs(run.y.high)) > dump.Nearest(HUGE_VAL);
  });
  if (runs.empty() ||
      (!only_beyond &&
       std::ssize(runs) * (dump.subject().slack > 0 ? 4 : kElementsPerChange) > wrong))
    return std::nullopt;
  // Values that an earlier stage has moved a little cross every threshold.
  constexpr size_t kMostRunsWithSlack = 8;
  if (dump.subject().slack > 0 && runs.size() > kMostRunsWithSlack) return std::nullopt;
  // One code in run after run is a blank, between the elements that it happens to suit.
  if (std::ranges::count(runs, runs[runs.size() / 2].code, &Run::code) > 4 && !only_beyond)
    return std::nullopt;
  std::ranges::stable_sort(runs, std::greater(), [](const Run& run) {
    return std::pair(run.y.high > 0, run.y.high - run.y.low);
  });
  std::vector<std::string> parts;
  for (const Run& run : std::span(runs).first(std::min(runs.size(), kMostShown)))
    parts.push_back(fmt::format("{:.4g} to {:.4g} become {:g}", run.y.low, run.y.high, run.code));
  if (runs.size() > kMostShown)
    parts.push_back(fmt::format("so on for {} more ranges", runs.size() - kMostShown));
  Cause cause = RoundingCause(dump);
  cause.text =
      fmt::format("{}: scaled elements from {}.",
                  only_beyond ? "The cast does not saturate" : "The kernel rounds in its own way",
                  ListNames(parts, "and"));
  return cause;
}

}  // namespace fpemu::quantizer
