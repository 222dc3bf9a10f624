// The last steps of a MoE layer may all be in 16 bits, and atomics take them in any order. So a
// token's errors may be as large as that gives, but must show none of the patterns of a fault.
#include <fmt/core.h>

#include <unordered_set>

#include "judge/rounding/rounding.h"
#include "layers/choices.h"
#include "layers/flips.h"

namespace fpemu::layers {
namespace {

// The variance of a rounding to nearest, over the square of its largest relative error.
constexpr double kRoundingVariance = 0.19;

// One token's outputs, beside the terms that the best arithmetic adds up for them.
class Token {
 public:
  // `sums` are the ranges of the second GEMM's results, if its errors may matter.
  Token(const Evidence& evidence, int64_t row, const ops::Coded& got, const Ranges* sums)
      : got_(got), first_(row * got.columns), values_(evidence.trace.back()[row]) {
    const ops::Layer& layer = evidence.context.layer;
    const ops::Experts& experts = layer.experts.value();
    const ops::Lines& by_slot = evidence.trace.end()[-2];
    std::vector<int64_t> lines;
    for (int64_t slot = 0; slot < experts.slots; ++slot) {
      if (experts.ids[evidence.context.piece.rows[row] * experts.slots + slot] < 0) continue;
      lines.push_back(row * experts.slots + slot);
      terms_.emplace_back(RouterWeight(evidence.context, RouterIn::kOutput, lines.back()),
                          by_slot[lines.back()]);
    }
    const double half_ulp = layer.half ? judge::HalfUlp(*layer.half) : 4 * judge::HalfUlp(kF32);
    const auto additions = static_cast<double>(std::max<size_t>(terms_.size(), 1) - 1);
    outputs_.resize(got.columns);
    for (int64_t n = 0; n < got.columns; ++n) {
      double squares = 0;
      double largest = 0;
      double of_sums = 0;
      for (size_t i = 0; i < terms_.size(); ++i) {
        const double weight = terms_[i].first;
        const double term = weight * terms_[i].second[n];
        squares += term * term;
        largest = std::max(largest, std::abs(term));
        if (sums != nullptr)
          of_sums += std::pow(weight * (sums->high[lines[i]][n] - sums->low[lines[i]][n]), 2);
      }
      const double total = values_[n];
      Output& own = outputs_[n];
      own.reproduced = got.SameAt(evidence.emulated, first_ + n);
      own.error = got.At(first_ + n) - total;
      own.cast = StepAt(got.element, got.codes[first_ + n]) / 2;
      // Each term may be rounded twice, and each running total once. A range is 10 deviations wide.
      own.variance = kRoundingVariance * half_ulp * half_ulp *
                         (2 * squares + additions * std::max(squares, total * total)) +
                     of_sums / 100 + own.cast * own.cast / 3;
      own.room = 4 * half_ulp * largest + std::sqrt(of_sums);
    }
  }

  struct Result {
    std::vector<int64_t> bad;  // columns
    std::string objection;
    double hidden_fault = 0;

    bool passes() const { return bad.empty() && objection.empty(); }
  };

  // After `change` has been taken away, which is what flipped codes explain. `lean` is the gain
  // that the sums may have.
  Result Judge(const std::vector<float>& change, double lean) const {
    constexpr double kMostDeviations = 7;
    constexpr double kTellingDeviations = 3;
    double squares = 0;
    double count = 0;
    std::vector<GainFit> by_slot(terms_.size());
    ForEachTelling(change, [&](int64_t n, double error) {
      const Output& own = outputs_[n];
      squares += std::min(std::pow(Excess(own, error), 2) / own.variance, 9.0);
      ++count;
      for (size_t i = 0; i < terms_.size(); ++i)
        by_slot[i].Add(error, terms_[i].first * terms_[i].second[n], own.variance);
    });
    const double level = std::sqrt(squares / std::max(count, 1.0));
    const bool too_noisy = level > 1 + 3 / std::sqrt(count + 1);

    Result result;
    for (int64_t n = 0; n < std::ssize(outputs_); ++n) {
      const Output& own = outputs_[n];
      const double deviation = std::sqrt(own.variance);
      const double limit = too_noisy ? kTellingDeviations / 2 * deviation
                                     : own.room + kMostDeviations * level * deviation;
      if (std::isfinite(limit))
        result.hidden_fault = std::max(result.hidden_fault, limit + own.cast);
      const double error = own.error - (change.empty() ? 0 : change[n]);
      if (!(own.reproduced && change.empty()) && !(Excess(own, error) <= limit) &&
          !(own.reproduced && !std::isfinite(error))) {
        result.bad.push_back(n);
      }
    }
    if (too_noisy && result.bad.empty()) result.objection = "its errors are too large on average";
    for (size_t i = 0; i < by_slot.size() && result.passes(); ++i) {
      if (by_slot[i].Exceeds(lean))
        result.objection =
            fmt::format("one of its experts counts {:.4g} times", 1 + by_slot[i].gain());
    }
    return result;
  }

  void AddTo(GainFit& gain, GainFit& offset, const std::vector<float>& change) const {
    ForEachTelling(change, [&](int64_t n, double error) {
      gain.Add(error, values_[n], outputs_[n].variance);
      offset.Add(error / std::sqrt(outputs_[n].variance), 1, 1);
    });
  }

  std::vector<float> Explained(Flips& flips, int64_t row, double lean) const {
    // Inverse variances, kept within the range of f32.
    double typical = 0;
    for (const Output& own : outputs_) typical += Tells(own) ? own.variance : 0;
    typical /= static_cast<double>(outputs_.size());
    std::vector<float> errors;
    std::vector<float> weights;
    for (const Output& own : outputs_) {
      errors.push_back(Tells(own) ? static_cast<float>(own.error) : 0);
      weights.push_back(Tells(own) ? static_cast<float>(typical / (own.variance + typical / 64))
                                   : 0);
    }
    return flips.Explain(row, errors, weights, [&](const std::vector<float>& change) {
      return Judge(change, lean).passes();
    });
  }

 private:
  struct Output {
    bool reproduced = false;
    double error = 0;
    double cast = 0;  // the part of the error that the last cast may have made
    double variance = 0;
    double room = 0;  // what roundings of the terms that fell the other way may add
  };

  static bool Tells(const Output& own) { return std::isfinite(own.error + own.variance); }
  static double Excess(const Output& own, double error) {
    return std::isnan(error) ? error : std::max(std::abs(error) - own.cast, 0.0);
  }

  // Equal outputs err alike, so only the first of them counts.
  template <typename Visit>
  void ForEachTelling(const std::vector<float>& change, const Visit& visit) const {
    for (int64_t n = 0; n < std::ssize(outputs_); ++n) {
      const bool repeats = n > 0 && values_[n] == values_[n - 1] &&
                           got_.codes[first_ + n] == got_.codes[first_ + n - 1] &&
                           !terms_.empty() && terms_[0].second[n] == terms_[0].second[n - 1];
      if (Tells(outputs_[n]) && !repeats)
        visit(n, outputs_[n].error - (change.empty() ? 0 : change[n]));
    }
  }

  const ops::Coded& got_;
  int64_t first_;
  std::span<const float> values_;
  std::vector<std::pair<double, std::span<const float>>>
      terms_;  // a weight, and what it multiplies
  std::vector<Output> outputs_;
};

class ExpertJudge {
 public:
  explicit ExpertJudge(const Evidence& evidence)
      : evidence_(evidence),
        ruling_{std::vector<bool>(evidence.got.size()),
                "that of the experts' weighted sum in 16-bit steps, in any order"},
        gained_(WithProvenGain(evidence)) {
    ruling_.proves = false;
  }

  Ruling Run() {
    std::vector<int64_t> left = JudgeWithoutFlips();
    if (IsLarge(evidence_.context.layer) &&
        std::ranges::any_of(left, [&](int64_t row) { return IsFarOff(row); }))
      return ruling_;
    for (size_t tier = 0; !left.empty() && (tier == 0 || tier < tiers_.size()); ++tier)
      left = JudgeWithFlips(left, tier);
    if (!left.empty() || !ruling_.passes()) return ruling_;
    if (gain_.Exceeds(lean_)) {
      ruling_.objection = fmt::format(
          "the outputs are {:.4g} times those of the nearest arithmetic", 1 + gain_.gain());
    } else if (offset_.Exceeds(lean_ > 0 ? 0.5 : 0.05)) {
      ruling_.objection =
          fmt::format("the outputs are too {} on average", offset_.gain() > 0 ? "high" : "low");
    }
    return ruling_;
  }

 private:
  // More tokens than this that fail in a row are no accident of the tier.
  static constexpr size_t kHopeless = 4;

  // No flipped codes move a token by half its size, and in a large layer they are costly to try.
  bool IsFarOff(int64_t row) const {
    double errors = 0;
    double terms = 0;
    const int64_t columns = evidence_.got.columns;
    const int64_t slots = evidence_.context.layer.experts.value().slots;
    for (int64_t n = 0; n < columns; ++n) {
      errors += std::pow(evidence_.got.At(row * columns + n) - evidence_.trace.back()[row][n], 2);
      for (int64_t line = row * slots; line < (row + 1) * slots; ++line)
        terms += std::pow(RouterWeight(evidence_.context, RouterIn::kOutput, line) *
                              evidence_.trace.end()[-2][line][n],
                          2);
    }
    return 4 * errors > terms;
  }

  void Note(int64_t row, const Token::Result& result) {
    const int64_t columns = evidence_.got.columns;
    std::fill_n(ruling_.bad.begin() + row * columns, columns, !result.objection.empty());
    for (const int64_t n : result.bad) ruling_.bad[row * columns + n] = true;
    if (result.passes()) ruling_.hidden_fault = std::max(ruling_.hidden_fault, result.hidden_fault);
  }

  void Accept(const Token& token, int64_t row, const std::vector<float>& change) {
    const ops::Coded& got = evidence_.got;
    const std::string_view bytes(reinterpret_cast<const char*>(&got.codes[row * got.columns]),
                                 got.columns * sizeof(uint32_t));
    // Equal tokens err alike.
    if (accepted_.insert(bytes).second) token.AddTo(gain_, offset_, change);
  }

  // Returns the rows that fail.
  std::vector<int64_t> JudgeWithoutFlips() {
    std::vector<int64_t> left;
    for (int64_t row = 0; row < std::ssize(evidence_.context.piece.rows); ++row) {
      const Token token(evidence_, row, evidence_.got, nullptr);
      const Token::Result result = token.Judge({}, 0);
      Note(row, result);
      if (!result.passes()) {
        left.push_back(row);
        continue;
      }
      Accept(token, row, {});
      ruling_.proves =
          ruling_.proves || !Token(evidence_, row, gained_, nullptr).Judge({}, 0).passes();
    }
    return left;
  }

  // The ranges cost several emulations, so a few tokens first show whether the tier can help.
  std::vector<int64_t> JudgeWithFlips(const std::vector<int64_t>& rows, size_t tier) {
    if (rows.size() <= kHopeless || evidence_.context.layer.couples_rows)
      return JudgeSome(rows, tier);
    std::vector<int64_t> left = JudgeSome({rows.begin(), rows.begin() + kHopeless}, tier);
    std::vector<int64_t> others = {rows.begin() + kHopeless, rows.end()};
    if (left.size() < kHopeless) others = JudgeSome(others, tier);
    left.insert(left.end(), others.begin(), others.end());
    return left;
  }

  std::vector<int64_t> JudgeSome(const std::vector<int64_t>& rows, size_t index) {
    const ops::Context& whole = evidence_.context;
    const ops::Layer& layer = whole.layer;
    ops::Piece piece = whole.piece;
    if (!layer.couples_rows) {
      piece.rows.clear();
      for (const int64_t row : rows) piece.rows.push_back(whole.piece.rows[row]);
    }
    const ops::Context context = {layer, whole.settings, piece, whole.engine};
    const std::vector<ops::Lines> trace = TraceStages(context);
    const ops::Coded emulated = Encoded(context, trace.back());
    const ops::Coded got = ops::Written::Read(layer, whole.settings).value().Of(piece);
    const Evidence some = {context, trace, emulated, got};
    if (tiers_.empty()) {
      last_tiers_ = TiersOf(ProductOfPiece(whole, evidence_.trace, true), layer.settings);
      tiers_ = layer.stages.front().name == "dispatch"
                   ? TiersOf(ProductOfPiece(whole, evidence_.trace, false), layer.settings)
                   : last_tiers_;
    }
    const Tier& tier = tiers_[index];
    const Tier& last =
        last_tiers_[index + 1 == tiers_.size() ? last_tiers_.size() - 1
                                               : std::min(index, last_tiers_.size() - 1)];
    // A gate multiplies a gain on its sums by up to three. f32 sums may lean by their own rate.
    const double lean = 1.5 * (3 * tier.lean + last.lean) + last.rate * (index == 0 ? 1 : 0);
    const Ranges sums = ExpertRanges(context, layer.experts.value().second, trace.end()[-3], last);
    const ops::Coded gained = WithProvenGain(some);
    Flips flips(some, tier, columns_);

    std::vector<int64_t> left;
    for (size_t i = 0; i < rows.size(); ++i) {
      const int64_t own = layer.couples_rows ? rows[i] : static_cast<int64_t>(i);
      const Token token(some, own, got, &sums);
      const std::vector<float> change = token.Explained(flips, own, lean);
      const Token::Result result = token.Judge(change, lean);
      Note(rows[i], result);
      if (!result.passes()) {
        left.push_back(rows[i]);
        continue;
      }
      Accept(token, rows[i], change);
      lean_ = std::max(lean_, lean);
      ruling_.bound =
          fmt::format("that of {}, with the codes that such sums could flip", tier.name);
      if (ruling_.proves) continue;
      const Token larger(some, own, gained, &sums);
      ruling_.proves = !larger.Judge(larger.Explained(flips, own, lean), lean).passes();
    }
    return left;
  }

  const Evidence& evidence_;
  Ruling ruling_;
  ops::Coded gained_;
  std::vector<Tier> tiers_;       // of the first GEMM
  std::vector<Tier> last_tiers_;  // of the second
  Flips::Columns columns_;
  std::unordered_set<std::string_view> accepted_;
  GainFit gain_;
  GainFit offset_;
  double lean_ = 0;
};

}  // namespace

Ruling JudgeExperts(const Evidence& evidence) { return ExpertJudge(evidence).Run(); }

}  // namespace fpemu::layers
