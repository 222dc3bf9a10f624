#include "layers/search.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "judge/candidates.h"

namespace fpemu::layers {
namespace {

constexpr int64_t kTile = 128;
constexpr int64_t kSampleColumns = 2 * kTile;

int64_t SampleRows(const ops::Layer& layer) {
  constexpr int64_t kElements = 1 << 14;
  constexpr int64_t kProducts = 1 << 23;
  if (layer.couples_rows) return layer.rows;
  // A GEMM's cost lies in reading B, so a few rows cost little more than one.
  const int64_t wanted = layer.experts   ? std::clamp<int64_t>(kProducts / layer.work, 1, 24)
                         : layer.product ? 16
                                         : std::max<int64_t>(kElements / layer.work, 2);
  return std::min(wanted, layer.rows);
}

Settings With(Settings settings, const Option& option) {
  option(settings);
  return settings;
}

}  // namespace

ops::Piece SamplePiece(const ops::Layer& layer, std::vector<int64_t> rows, int64_t column) {
  const int64_t count = SampleRows(layer);
  if (rows.empty() || layer.couples_rows) {
    rows.resize(count);
    // One from each stretch, at an irregular place in it, so that no layout can hide from them.
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = layer.rows * i / count;
      rows[i] = first + (37 * (i + 1)) % (layer.rows * (i + 1) / count - first);
    }
  }
  rows.resize(std::min(std::ssize(rows), count));
  std::ranges::sort(rows);
  if (!layer.splits_columns) return {rows, {0, layer.columns}};
  const int64_t first = std::clamp<int64_t>(layer.columns - kTile - 1, 0, column) / kTile * kTile;
  return {rows, {first, std::min(kSampleColumns, layer.columns - first)}};
}

Search::Search(const ops::Layer& layer, Engine& engine)
    : layer_(layer),
      trials_(layer, engine),
      choices_(ChoicesOf(layer)),
      products_(ProductChoice(layer, engine.card())),
      best_(FirstGuess(layer, engine.card())) {
  trials_.Add(SamplePiece(layer));
  Descend();
}

void Search::Refute(const std::vector<int64_t>& rows, int64_t column) {
  trials_.Add(SamplePiece(layer_, rows, column));
  Descend();
}

// A 13-bit sum and a rounding point each flip so many of the intermediate's codes that neither
// shows while the other is wrong. So each such unit is tried with all the points.
bool Search::TryShortSums() {
  const Problem product = ops::SampleProduct(layer_).value();
  // By k_slice, and the newest unit first.
  std::map<std::pair<int64_t, int64_t>, Option> options;
  for (const Option& option : products_) {
    const Arithmetic arithmetic = ArithmeticOf(ops::ProductArithmetic(With(best_, option)));
    const std::optional<Plan> plan = TryPlan(product, arithmetic);
    if (plan && judge::HasShortSums(plan->datapath))
      options.try_emplace({arithmetic.path.k_slice, Units().data() - arithmetic.unit}, option);
  }
  bool improved = false;
  for (const auto& [order, option] : options) {
    if (promising() || !Improve(IntermediateChoice(layer_, {option}))) continue;
    improved = true;
    for (const Choice& choice : choices_) Improve(choice);
  }
  return improved;
}

bool Search::Widen() {
  constexpr double kBitsOfANearMiss = 20;  // an error of 6% of its row's size
  if (!layer_.experts || IsLarge(layer_) ||
      score_.cost > kBitsOfANearMiss * static_cast<double>(score_.outputs) ||
      !Improve(IntermediateChoice(layer_, products_))) {
    return false;
  }
  Descend();
  return true;
}

void Search::Descend() {
  constexpr int kMostRounds = 4;
  score_ = trials_.Try(best_);
  bool improved = true;
  for (int round = 0; round < kMostRounds && improved; ++round) {
    improved = false;
    for (const Choice& choice : choices_) improved |= Improve(choice);
    improved |= ImproveProducts();
  }
}

bool Search::Adopt(const Settings& settings) {
  const Score score = trials_.Try(settings, score_.cost);
  if (!score.Beats(score_)) return false;
  best_ = settings;
  score_ = score;
  return true;
}

bool Search::Improve(const Choice& choice) {
  bool improved = false;
  for (size_t i = 0; i < choice.size() && score_.cost > 0; ++i) {
    const Settings settings = With(best_, choice[i]);
    // Another form of the tokens' quantizer would have changed many outputs, and is costly to try.
    if (!IsLarge(layer_) || !promising() || settings.Get(key::kXRecipe) == best_.Get(key::kXRecipe))
      improved |= Adopt(settings);
  }
  return improved;
}

// Trying an arithmetic on a large MoE layer's first product reads all of a token's experts. So the
// second product, of which the sample needs few columns, picks the ones that are worth that.
bool Search::ImproveProducts() {
  constexpr size_t kMostTries = 3;
  if (!layer_.experts || !IsLarge(layer_)) return Improve(products_);
  constexpr double kBitsOfAFault = 22;  // an error of a quarter of its row's size
  if (score_.cost > kBitsOfAFault * static_cast<double>(score_.outputs)) return false;
  if (!promising() && !std::exchange(tried_short_sums_, true) && TryShortSums()) return true;
  if (score_.cost == 0) return false;
  std::vector<std::pair<double, Settings>> screened;
  for (const Option& option : products_) {
    const Settings settings = With(best_, option);
    const Score score = trials_.Try(settings, HUGE_VAL, &best_);
    if (settings.values() != best_.values() &&
        (score.Beats(score_) || (promising() && score.cost <= score_.cost))) {
      screened.emplace_back(score.cost, settings);
    }
  }
  // Most kernels fuse a promotion's last multiplication with its addition.
  std::ranges::stable_sort(screened, {}, [](const auto& x) {
    return std::pair(x.first, x.second.Get(key::kEpilogue) == EpilogueForm::kSeparate);
  });
  bool improved = false;
  for (size_t i = 0; i < std::min(screened.size(), kMostTries) && score_.cost > 0; ++i)
    improved |= Adopt(screened[i].second);
  return improved;
}

}  // namespace fpemu::layers
