// SuspectLosses: losses whose bits no dump determines, recognised by the pattern of their errors.
#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include "fpemu/emu/host_steps.h"
#include "judge/loss/losses.h"
#include "judge/loss/narrow_paths.h"
#include "judge/rounding/observed.h"

namespace fpemu::judge {
namespace {

// In standard deviations. The best of 10^4 candidates reaches it by chance in one case of 10^5.
constexpr double kPatternBeyondChance = 6;

class Patterns {
 public:
  explicit Patterns(const Specimen& specimen)
      : specimen_(specimen), problem_(specimen.problem()), per_gain_(PerGain(specimen)) {
    // Against the right output after its cast, since the cast's own error follows the partials'
    // too.
    for (const Cell& cell : specimen.cells()) {
      const uint32_t right = Finish(specimen.bound().epilogue(), cell.inputs);
      const double error = (specimen.Got(cell) - Decode(problem_.out_format, right)) / cell.scale;
      errors_.push_back(std::isfinite(error) ? error : 0);
    }
    const ByCell rest = WithoutGain(errors_);
    for (size_t i = 0; i < rest.size(); ++i) errors_[i] = errors_[i] == 0 ? 0 : rest[i];
  }

  // Whether the errors are about as large as a few roundings to this format make them.
  bool HasSizeOf(const FloatFormat& format) const {
    const double size = MeanSize(errors_) / HalfUlp(format);
    return size > (HasShortPartials() && format == problem_.out_format ? 0 : 0.01) && size < 4;
  }

  // A step strikes all outputs alike, and a fault often one row or one column.
  bool LieInOneLine() const {
    constexpr int64_t kFewest = 6;
    const ByCell excess = Observed(specimen_).Excess();
    const int64_t bad = Observed(specimen_).Misses();
    for (const int64_t Position::*axis : {&Position::row, &Position::column}) {
      const std::vector<std::vector<size_t>> lines = specimen_.Lines(axis);
      int64_t most = 0;
      for (const std::vector<size_t>& line : lines)
        most =
            std::max(most, std::ranges::count_if(line, [&](size_t i) { return excess[i] != 0; }));
      if (std::ssize(lines) >= kFewest && most >= kFewest && 4 * most > 3 * bad) return true;
    }
    return false;
  }

  // 16-bit partial sums scatter the outputs. Where a small factor accounts for most of the outputs
  // that are off, the kernel has more likely lost some products of one sign.
  bool AreMostlyAFactor() const {
    constexpr int64_t kFewest = 16;
    const Observed observed(specimen_);
    const int64_t all = observed.Misses();
    return all >= kFewest && all > 2 * std::min(observed.MissesAfter(per_gain_),
                                                observed.MissesAfter(PerGainOfUp(specimen_)));
  }

  // A pattern needs many cells, it drowns where most products have one sign, and partial sums that
  // are not rounded leave none.
  bool CouldHide() const {
    return specimen_.size() < 1500 || MeanSize(per_gain_) > 0.75 || HasShortPartials();
  }

  // Rounding each partial leaves an error that does not depend on the order of the additions.
  std::optional<NarrowPath> RoundedPartials(const FloatFormat& format,
                                            const Settings& settings) const {
    constexpr int64_t kMostPartials = 64;
    RunningSums sums(specimen_);
    Epilogue unrounded = specimen_.bound().epilogue();
    if (unrounded.intermediates) unrounded.intermediates = Intermediates{};
    double best = kPatternBeyondChance;
    std::optional<NarrowPath> found;
    ByCell predicted(errors_.size());
    for (NarrowPath narrow : NarrowPaths(problem_, settings)) {
      if (narrow.path.partial != format || narrow.path.total != format ||
          narrow.path.Accumulators(problem_.k) > kMostPartials) {
        continue;
      }
      narrow.path.total = kF32;
      for (size_t i = 0; i < predicted.size(); ++i) {
        const Cell& cell = specimen_.cells()[i];
        const double error = (Combine(unrounded, sums.Follow(narrow, i)) - cell.value) / cell.scale;
        predicted[i] = std::isfinite(error) ? error : 0;
      }
      const double agreement = Agreement(WithoutGain(predicted));
      if (agreement <= best) continue;
      best = agreement;
      narrow.path.total = format;
      found = narrow;
    }
    return found;
  }

  // The same for parts of any lengths. From each end of K in turn, the next part is the stretch
  // whose rounding agrees best with the errors, for as long as one agrees beyond chance.
  bool HasRoundedParts(const FloatFormat& format, bool scaled) const {
    // Twice the logarithm of the odds against chance, for one part and for all.
    constexpr double kOddsOfAPart = 4;
    constexpr double kOddsOfAPattern = 30;
    constexpr int64_t kMostStretches = 128;
    const int64_t end = problem_.k / RunningSums::kResolution;
    const int64_t tile = problem_.k > 32 * kMostStretches ? 8 : 4;
    const int64_t tiles = (end + tile - 1) / tile;
    RunningSums sums(specimen_);
    const auto odds = [&](int64_t from, int64_t to) {
      const double agreement =
          Agreement(ErrorsOfPart(sums, format, scaled, std::min(from, to) * tile,
                                 std::min(std::max(from, to) * tile, end)));
      return std::copysign(agreement * agreement, agreement) - 2 * std::log(tiles);
    };
    double total = 0;
    for (const int64_t direction : {1, -1}) {
      for (int64_t from = direction > 0 ? 0 : tiles; total < kOddsOfAPattern;) {
        std::pair<double, int64_t> best = {0, from};
        for (int64_t to = from + direction; to >= 0 && to <= tiles; to += direction) {
          // The whole of K is no split.
          if (std::abs(to - from) < tiles) best = std::max(best, {odds(from, to), to});
        }
        if (best.first < kOddsOfAPart) break;
        total += best.first;
        from = best.second;
      }
    }
    return total >= kOddsOfAPattern;
  }

  // Where two 16-bit numbers nearly cancel, their sum has fewer bits than its format. So small
  // outputs end in a zero bit far more often than half the time, however K was split.
  bool SmallOutputsLackBits() const {
    double small = 0;
    double surplus = 0;
    for (const Cell& cell : specimen_.cells()) {
      if (std::abs(specimen_.Got(cell)) > cell.scale / 20 || specimen_.Got(cell) == 0) continue;
      ++small;
      surplus += static_cast<double>(Finish(specimen_.bound().epilogue(), cell.inputs) & 1) -
                 (cell.code & 1);
    }
    return surplus > 5 * std::sqrt(small / 2);
  }

  // FP4 and FP8 values have few different significands, and a factor rounds all values with the
  // same significand by the same share. Some factor must then predict the errors.
  bool FollowsRoundedValues(const FloatFormat& format, bool of_a) const {
    const ByCell errors = WithoutLineGains(errors_);
    const std::vector<ValueClass> classes = ValueClasses(of_a, errors);
    const auto share_of = [&](const ValueClass& own, double factor) {
      const auto value = static_cast<float>(factor * own.significand);
      return RoundTo(format, value) / value - 1.0;
    };
    const int trials = 8 << format.mantissa_bits;
    std::pair<double, double> best = {0, 1};  // the agreement, and the factor that has it
    for (int trial = 0; trial < trials && !classes.empty(); ++trial) {
      const double factor = 1 + (trial + 0.37) / trials;
      double agreement = 0;
      double variance = 0;
      for (const ValueClass& own : classes) {
        const double share = share_of(own, factor);
        agreement += share * own.agreement;
        variance += share * share * own.variance;
      }
      if (variance > 0) best = std::max(best, {agreement / std::sqrt(variance), factor});
    }
    if (best.first <= kPatternBeyondChance) return false;
    // A fault can lean the same way as the prediction. The step itself gives errors of just the
    // predicted size, and accounts for a good part of all the error.
    ByCell predicted(errors.size());
    for (const ValueClass& own : classes)
      predicted = Plus(predicted, share_of(own, best.second), own.sums);
    const double slope = Projection(errors, predicted);
    return slope > 0.6 && slope < 1.6 && slope * Projection(predicted, errors) > 0.05;
  }

 private:
  // Partial sums of MXFP4 have so few bits that f16 may hold nearly all of them exactly. So may
  // bf16, where a partial sum has only a block or two.
  bool HasShortPartials() const {
    return problem_.a.format == kMxfp4 && (problem_.out_format == kF16 || problem_.k <= 1024);
  }

  // The products whose factor from one operand, times its row's alpha, has this significand.
  struct ValueClass {
    double significand = 1;
    ByCell sums;           // in scales
    double agreement = 0;  // of their sums with the errors
    double variance = 0;   // of that agreement, by chance
  };

  // What rounding one part's sum does to each output. `first` and `end` index RunningSums::Of.
  ByCell ErrorsOfPart(RunningSums& sums, const FloatFormat& format, bool scaled, int64_t first,
                      int64_t end) const {
    const size_t branch = problem_.branches.size() - 1;
    ByCell errors(errors_.size());
    for (size_t i = 0; i < errors.size(); ++i) {
      const Cell& cell = specimen_.cells()[i];
      const std::vector<double>& running = sums.Of(branch, i);
      const float alpha = scaled ? cell.inputs.*AlphaOf(problem_, branch) : 1;
      const float part = alpha * static_cast<float>(running[end] - running[first]);
      const double error = (RoundTo(format, part) - part) / alpha * cell.slopes[branch];
      errors[i] = std::isfinite(error) ? error : 0;
    }
    return errors;
  }

  ByCell WithoutGain(const ByCell& errors) const {
    return Plus(errors, -Projection(errors, per_gain_), per_gain_);
  }

  // A fault in one row, one column or one branch of a gate gives all its outputs the same gain.
  // Those outputs are then one piece of evidence and not many, so each such gain is taken out.
  ByCell WithoutLineGains(ByCell values) const {
    constexpr size_t kShortestLine = 8;
    values = WithoutGain(values);
    if (problem_.dual()) {
      const ByCell of_up = WithoutGain(PerGainOfUp(specimen_));
      values = Plus(values, -Projection(values, of_up), of_up);
    }
    for (const int64_t Position::*axis : {&Position::row, &Position::column}) {
      for (const std::vector<size_t>& cells : specimen_.Lines(axis)) {
        double along = 0;
        double squares = 0;
        for (const size_t i : cells) {
          along += values[i] * per_gain_[i];
          squares += per_gain_[i] * per_gain_[i];
        }
        if (cells.size() < kShortestLine || squares == 0) continue;
        for (const size_t i : cells) values[i] -= along / squares * per_gain_[i];
      }
    }
    return values;
  }

  // In standard deviations of chance. The root tames outliers.
  double Agreement(const ByCell& predicted) const {
    double sum = 0;
    double squares = 0;
    for (size_t i = 0; i < errors_.size(); ++i) {
      const double product = predicted[i] * errors_[i];
      sum += std::copysign(std::sqrt(std::abs(product)), product);
      squares += std::abs(product);
    }
    return squares > 0 ? sum / std::sqrt(squares) : 0;
  }

  // Of the last branch, whose errors reach the output unbent by the activation.
  std::vector<ValueClass> ValueClasses(bool of_a, const ByCell& errors) const {
    // A block scale's three bits of mantissa times an element's three fit in seven.
    constexpr int kClasses = 128;
    const size_t branch = problem_.branches.size() - 1;
    if ((of_a ? problem_.a : problem_.branches[branch].b).format.item_bytes() > 1) return {};
    const auto alpha = [&](const Position& at) {
      return EpilogueInputsAt(problem_, at.batch, at.row, at.column).*AlphaOf(problem_, branch);
    };
    // By the row's share of alpha and the class, each cell's sum of such products, in scales.
    std::map<std::pair<float, int>, ByCell> sums;
    for (size_t i = 0; i < errors_.size(); ++i) {
      const Cell& cell = specimen_.cells()[i];
      const ScaledRow& a = specimen_.RowOfA(cell);
      const ScaledRow& b = specimen_.RowOfB(cell, branch);
      std::array<double, kClasses> by_class = {};
      for (int64_t k = 0; k < problem_.k; ++k) {
        const auto bits = std::bit_cast<uint32_t>((of_a ? a : b).values()[k]);
        by_class[bits >> 16 & (kClasses - 1)] += a.values()[k] * b.values()[k];
      }
      Position at = specimen_.PositionOf(cell);
      (of_a ? at.column : at.row) = 0;
      const float share = std::abs(alpha(at) / alpha({}));
      for (int c = 0; c < kClasses && std::isnormal(share); ++c) {
        if (by_class[c] == 0) continue;
        ByCell& own = sums.try_emplace({share, c}, errors_.size()).first->second;
        own[i] = by_class[c] * a.unit * b.unit * cell.slopes[branch];
      }
    }
    std::vector<ValueClass> classes;
    for (const auto& [key, sum] : sums) {
      int exponent = 0;
      ValueClass& own = classes.emplace_back();
      own.significand =
          std::frexp(key.first, &exponent) * (1 + static_cast<double>(key.second) / kClasses);
      own.sums = WithoutLineGains(sum);
      for (size_t i = 0; i < errors.size(); ++i) {
        own.agreement += own.sums[i] * errors[i];
        own.variance += std::pow(own.sums[i] * errors[i], 2);
      }
    }
    return classes;
  }

  const Specimen& specimen_;
  const Problem& problem_;
  ByCell per_gain_;
  ByCell errors_;
};

// Partial sums in `format`, added up in it. Atomics add into the output, so alpha has been applied
// by then.
NarrowPath AnySplit(const Problem& problem, const Settings& settings, const FloatFormat& format) {
  return {{.partial = format, .total = format}, HasAlpha(problem) && !settings.Has(key::kAlphaIn)};
}

Settings AlphaInOperands(const FloatFormat& format) {
  return Settings().Set(key::kOperandDtype, format).Set(key::kAlphaIn, AlphaIn::kOperands);
}

}  // namespace

std::vector<Loss> SuspectLosses(const Specimen& specimen, const Settings& settings) {
  using enum Loss::Proof;
  const Problem& problem = specimen.problem();
  const bool may_fold =
      CanFoldAlpha(problem) && !settings.Has(key::kOperandDtype) && !settings.Has(key::kAlphaIn);
  std::vector<Loss> losses;
  if (problem.out_format != kF32 && !settings.Has(key::kTotalDtype) &&
      specimen.equal_sums_scatter()) {
    losses.push_back({AnySplit(problem, settings, problem.out_format).Steps(), kPlausible});
  }
  if (specimen.has_few_sums()) {
    // All products round alike, which looks like a small factor.
    for (const FloatFormat& format : {kF16, kBf16}) {
      if (may_fold) losses.push_back({AlphaInOperands(format), kPlausible});
    }
    return losses;
  }
  const Patterns patterns(specimen);
  if (patterns.LieInOneLine()) return losses;
  const Arithmetic declared = ArithmeticOf(settings);
  for (const FloatFormat& format : {kBf16, kF16}) {
    if (!patterns.HasSizeOf(format)) continue;
    if (declared.path.total == kF32 && (problem.out_format == format || problem.dual()) &&
        !patterns.AreMostlyAFactor()) {
      const NarrowPath any_split = AnySplit(problem, settings, format);
      if (const std::optional<NarrowPath> narrow = patterns.RoundedPartials(format, settings)) {
        losses.push_back({narrow->Steps(), kPattern});
      } else if (patterns.SmallOutputsLackBits()) {
        losses.push_back({any_split.Steps(), kPattern});
      } else if (patterns.HasRoundedParts(format, any_split.scales_slices)) {
        losses.push_back(
            {NarrowPath{{.partial = format}, any_split.scales_slices}.Steps(), kPattern});
        losses.push_back({any_split.Steps(), kPattern});
      } else if (patterns.CouldHide()) {
        losses.push_back({any_split.Steps(), kPlausible});
      }
    }
    if (!may_fold) continue;
    const Settings folded = AlphaInOperands(format);
    if (patterns.FollowsRoundedValues(format, false) ||
        patterns.FollowsRoundedValues(format, true)) {
      losses.push_back({folded, kPattern});
    } else if (patterns.CouldHide()) {
      losses.push_back({folded, kPlausible});
    }
  }
  std::ranges::stable_sort(losses, std::greater(), &Loss::proof);
  return losses;
}

}  // namespace fpemu::judge
