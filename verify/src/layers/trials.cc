#include "layers/trials.h"

#include <algorithm>
#include <cmath>

namespace fpemu::layers {
namespace {

Metadata ValuesOf(const Settings& settings, const std::vector<AnyKey>& keys) {
  Metadata own;
  for (const AnyKey key : keys) {
    if (settings.Has(key)) own.insert(*settings.values().find(std::string(key.name)));
  }
  return own;
}

Metadata SettingsOfStage(const ops::Stage& stage, const Settings& settings) {
  Settings own = stage.multiplies ? ops::ProductArithmetic(settings) : Settings();
  Points points = settings.Get(key::kRoundAt).value_or(Points());
  // A quantizer may round in the type that its input has.
  std::erase_if(points, [&](Point point) {
    return !stage.points.contains(point) && (point != Point::kResult || stage.name != "requantize");
  });
  Metadata values = ValuesOf(settings, stage.keys);
  values.merge(Metadata(own.Set(key::kRoundAt, points).values()));
  return values;
}

}  // namespace

size_t HashOf(const ops::Lines& lines) {
  const auto of_bytes = [](const void* data, size_t size) {
    return std::hash<std::string_view>()({static_cast<const char*>(data), size});
  };
  size_t hash = of_bytes(lines.values.data(), lines.values.size() * sizeof(float));
  for (const auto& [name, tensor] : lines.operand)
    hash = 31 * hash + of_bytes(tensor.data, tensor.byte_count());
  return hash;
}

Score ScoreOf(const ops::Coded& emulated, const ops::Coded& got) {
  Score score = {.outputs = got.size()};
  for (int64_t first = 0; first < got.size(); first += got.columns) {
    double size = 0;
    for (int64_t i = first; i < first + got.columns; ++i) {
      if (const double value = std::abs(got.At(i)); std::isfinite(value)) size += value;
    }
    size = size > 0 ? size / static_cast<double>(got.columns) : 1;
    const int64_t before = score.misses;
    for (int64_t i = first; i < first + got.columns; ++i) {
      if (got.SameAt(emulated, i)) continue;
      ++score.misses;
      const double error = std::abs(got.At(i) - emulated.At(i)) / size;
      score.cost += 24 + std::log2(std::isnan(error) ? 4 : std::clamp(error, 0x1p-23, 4.0));
    }
    score.has_exact_row |= score.misses == before && emulated.At(first) != 0;
  }
  return score;
}

Score Trials::TryPiece(size_t piece, const Settings& settings, const Settings* first) {
  constexpr int64_t kMostKeptValues = int64_t{1} << 25;
  if (kept_values_ > kMostKeptValues) {
    kept_.clear();
    kept_values_ = 0;
  }
  auto values = std::make_shared<const Kept>();
  for (size_t i = 0; i < layer_.stages.size(); ++i) {
    const ops::Stage& stage = layer_.stages[i];
    const Settings& own = first != nullptr && stage.name == "first product" ? *first : settings;
    std::shared_ptr<const Kept>& next =
        kept_[{piece, i, values->hash, SettingsOfStage(stage, own)}];
    if (!next) {
      ops::Lines lines = stage.run({layer_, own, pieces_[piece], engine_}, values->lines);
      kept_values_ += std::ssize(lines.values);
      const size_t hash = HashOf(lines);
      next = std::make_shared<const Kept>(Kept{std::move(lines), hash});
    }
    values = next;
  }

  const Metadata reading = ValuesOf(settings, {key::kOutRecipe, key::kOutScaleLayout});
  if (!readings_.contains(reading))
    readings_.emplace(reading, ops::Written::Read(layer_, settings));
  const std::optional<ops::Written>& written = readings_.at(reading);
  if (!written) return {HUGE_VAL};
  const Key key = {piece, layer_.stages.size(), values->hash, reading};
  if (!scores_.contains(key)) {
    scores_[key] = ScoreOf(ops::Encoded({layer_, settings, pieces_[piece], engine_}, values->lines),
                           written->Of(pieces_[piece]));
  }
  return scores_.at(key);
}

Score Trials::Try(const Settings& settings, double enough, const Settings* first) {
  Score total;
  for (size_t piece = 0; piece < pieces_.size() && total.cost < enough; ++piece) {
    const Score own = TryPiece(piece, settings, first);
    total = {total.cost + own.cost, total.misses + own.misses, total.outputs + own.outputs,
             total.has_exact_row || own.has_exact_row};
  }
  return total;
}

}  // namespace fpemu::layers
