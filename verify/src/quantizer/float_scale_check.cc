#include "quantizer/float_scale_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "fpemu/formats/advice.h"
#include "fpemu/formats/block_quantizer.h"
#include "fpemu/ops/coded.h"
#include "fpemu/verify/verify.h"
#include "layers/ranges.h"
#include "quantizer/stochastic.h"

namespace fpemu::quantizer {
namespace {

// One recipe's codes and scales, beside the kernel's in the layout that suits it best. A block is
// one row's part of a tile.
class FloatAttempt {
 public:
  static std::optional<FloatAttempt> Of(const Case& input, const Tensor& x, const Recipe& recipe) {
    const Tensor& codes = input.tensors.at("x_codes");
    const DType dtype = recipe.floats.integers ? DType::kI8 : DType::kE4M3;
    if ((codes.dtype != dtype && codes.dtype != DType::kU8) || codes.items() != x.items() ||
        codes.shape.back() != x.shape.back()) {
      return std::nullopt;
    }
    FloatAttempt attempt(x, Contiguous(codes), recipe);
    const Layout* declared = input.settings.Get(key::kSfaLayout);
    for (const Layout& layout : Layouts()) {
      if (declared != nullptr ? declared != &layout : layout.use == LayoutUse::kData) continue;
      const std::optional<Tensor> scales = ops::LinearScales(input.tensors.at("x_scale"), recipe,
                                                             layout, ScalesShape(recipe, x.shape));
      if (scales) attempt.readings_.emplace_back(layout.name, Values(*scales));
    }
    if (attempt.readings_.empty()) return std::nullopt;
    QuantizeOptions options;
    if (recipe.floats.rows == kWhole) options.amax = input.settings.Get(key::kAAmax);
    if (recipe.floats.given) {
      options.global = attempt.readings_[0].second[0];
      if (!(*options.global > 0 && std::isfinite(*options.global))) return std::nullopt;
    }
    attempt.Compare(Quantize(x, recipe, options));
    return attempt;
  }

  const Recipe& recipe() const { return *recipe_; }
  int64_t blocks() const { return x_.items() / columns_ * across_; }
  const std::vector<int64_t>& unequal() const { return unequal_; }
  int64_t open() const { return open_; }

  std::vector<std::string> ScaleLayouts() const {
    std::vector<std::string> names;
    for (const auto& [name, scales] : readings_) {
      if (std::memcmp(scales.data(), got().data(), scales.size() * sizeof(double)) == 0)
        names.emplace_back(name);
    }
    return names;
  }

  // A formula with its operations in another order moves a scale by an ulp or two. Under a block of
  // zeros, any scale gives the same values.
  bool HasNearScale(int64_t block) const {
    const double scale = got()[ScaleIndex(block)];
    const double right = expected_scales_[ScaleIndex(block)];
    return std::abs(scale - right) <= 0x1p-22 * right ||
           (std::isfinite(scale) && LargestMagnitude(Source(block)) == 0);
  }

  // Whether each code is the nearest one under the kernel's own scale, but for near-ties.
  bool IsNear(int64_t block) const {
    if (recipe_->floats.integers || !HasNearScale(block)) return false;
    const double scale = got()[ScaleIndex(block)];
    const uint8_t* code = codes_.data + First(block);
    return std::ranges::all_of(Source(block), [&](float x) {
      const auto [low, high] = layers::StoredRange(kE4M3, scale, x, x);
      const double value = scale * Decode(kE4M3, *code++);
      return low <= value && value <= high;
    });
  }

  void AddTo(StochasticTest& test) const {
    for (int64_t block = 0; block < blocks(); ++block) {
      const uint8_t* code = codes_.data + First(block);
      for (const float x : Source(block)) test.Add(x / got()[ScaleIndex(block)], *code++);
    }
  }

  UnexplainedBlock Example(int64_t block) const {
    const std::vector<float> x = Source(block);
    const auto bits = [&](const std::vector<double>& scales) {
      return static_cast<int>(Encode(recipe_->floats.scale, scales[ScaleIndex(block)]));
    };
    const auto codes = [&](const Tensor& all) {
      return std::vector<int>(all.data + First(block), all.data + First(block) + x.size());
    };
    return {block / across_, block % across_,       x, bits(got()), bits(expected_scales_),
            codes(codes_),   codes(expected_codes_)};
  }

 private:
  FloatAttempt(const Tensor& x, Tensor codes, const Recipe& recipe)
      : recipe_(&recipe),
        x_(x),
        codes_(std::move(codes)),
        columns_(x.shape.back()),
        width_(std::min(recipe.floats.columns, columns_)),
        across_(CeilDiv(columns_, width_)) {}

  const std::vector<double>& got() const { return readings_.front().second; }
  int64_t First(int64_t block) const {
    return block / across_ * columns_ + block % across_ * width_;
  }
  int64_t Length(int64_t block) const {
    return std::min(width_, columns_ - block % across_ * width_);
  }

  int64_t ScaleIndex(int64_t block) const {
    const int64_t height = recipe_->floats.rows;
    if (height == kWhole) return 0;
    const int64_t rows = x_.rank() > 1 ? x_.shape.end()[-2] : 1;
    const int64_t line = block / across_;
    return (line / rows * CeilDiv(rows, height) + line % rows / height) * across_ + block % across_;
  }

  std::vector<float> Source(int64_t block) const {
    std::vector<float> x(Length(block));
    WidenToFloat(x_.dtype, x_.data + First(block) * x_.item_bytes(), Length(block), x.data());
    return x;
  }

  void Compare(const Quantized& expected) {
    expected_codes_ = expected.codes;
    expected_scales_ = Values(expected.scales);
    std::ranges::stable_sort(readings_, std::greater(), [&](const auto& reading) {
      int64_t near = 0;
      for (size_t i = 0; i < expected_scales_.size(); ++i)
        near += std::abs(reading.second[i] / expected_scales_[i] - 1) < 0.001 ? 1 : 0;
      return near;
    });
    for (int64_t block = 0; block < blocks(); ++block) {
      const int64_t i = ScaleIndex(block);
      if (got()[i] == expected_scales_[i] &&
          std::memcmp(codes_.data + First(block), expected_codes_.data + First(block),
                      Length(block)) == 0) {
        continue;
      }
      // Libraries leave a block with a NaN or an infinity undefined.
      if (std::isfinite(expected_scales_[i] + LargestMagnitude(Source(block)))) {
        unequal_.push_back(block);
      } else {
        ++open_;
      }
    }
  }

  const Recipe* recipe_;
  Tensor x_;
  Tensor codes_;
  int64_t columns_;
  int64_t width_;
  int64_t across_;
  std::vector<std::pair<std::string_view, std::vector<double>>> readings_;  // the best first
  Tensor expected_codes_;
  std::vector<double> expected_scales_;
  std::vector<int64_t> unequal_;
  int64_t open_ = 0;
};

// The blocks that differ by more than the last bits of a formula explain.
std::vector<int64_t> FarBlocks(const FloatAttempt& attempt, size_t enough) {
  std::vector<int64_t> far;
  for (size_t i = 0; i < attempt.unequal().size() && far.size() < enough; ++i) {
    if (!attempt.IsNear(attempt.unequal()[i])) far.push_back(attempt.unequal()[i]);
  }
  return far;
}

QuantizerReport ReportOn(const Case& input, const std::vector<FloatAttempt>& attempts) {
  constexpr size_t kExamples = 4;
  const FloatAttempt& best = *std::ranges::min_element(attempts, {}, [](const FloatAttempt& x) {
    return std::pair(!FarBlocks(x, 1).empty(), x.unequal().size());
  });
  if (best.open() == best.blocks())
    Fail("{} leaves every block of \"x\" undefined. Use ordinary numbers.", best.recipe().name);
  const std::vector<int64_t> far = FarBlocks(best, best.unequal().size());
  QuantizerReport report = {.format = best.recipe().floats.integers ? "int8" : "e4m3",
                            .closest = std::string(best.recipe().name),
                            .data_layouts = {"linear"},
                            .scale_layouts = best.ScaleLayouts(),
                            .blocks = best.blocks(),
                            .open_blocks = best.open(),
                            .near_tie_blocks = std::ssize(best.unequal()) - std::ssize(far),
                            .differing_blocks = std::ssize(far),
                            .unexplained_blocks = std::ssize(far)};
  for (size_t i = 0; i < std::min(far.size(), kExamples); ++i)
    report.examples.push_back(best.Example(far[i]));
  if (far.empty()) {
    report.verdict = best.unequal().empty() ? Verdict::kBitExact : Verdict::kRounding;
    for (const FloatAttempt& attempt : attempts) {
      if (&attempt == &best || attempt.unequal().empty())
        report.recipes.emplace_back(attempt.recipe().name);
    }
  }
  if (report.verdict == Verdict::kRounding) {
    report.notes.push_back(
        fmt::format("In {} blocks the last bits of the scale or a near-tie differ, as with another "
                    "order of the "
                    "same formula.",
                    report.near_tie_blocks));
  }

  if (report.Passes() && input.settings.Get(key::kCodeRounding) != CodeRounding::kStochastic)
    return report;
  for (const FloatAttempt& attempt : attempts) {
    const auto has_scale = [&](int64_t block) { return attempt.HasNearScale(block); };
    if (attempt.recipe().floats.integers || !std::ranges::all_of(attempt.unequal(), has_scale))
      continue;
    StochasticTest test(kE4M3);
    attempt.AddTo(test);
    report.closest = attempt.recipe().name;
    report.scale_layouts = attempt.ScaleLayouts();
    test.Conclude(input.settings, report);
    break;
  }
  return report;
}

}  // namespace

std::optional<QuantizerReport> CheckFloatScales(const Case& input, const Tensor& x,
                                                const Progress& progress) {
  const Recipe* declared = input.settings.Get(key::kARecipe);
  std::vector<FloatAttempt> attempts;
  std::vector<FloatAttempt> with_given_scale;
  for (const Recipe* recipe : AllRecipes()) {
    if (!recipe->has_float_scales() || (declared != nullptr && !declared->Admits(*recipe)))
      continue;
    if (progress) progress("trying recipes", 0);
    if (std::optional<FloatAttempt> attempt = FloatAttempt::Of(input, x, *recipe))
      (recipe->floats.given && declared == nullptr ? with_given_scale : attempts)
          .push_back(*attempt);
  }
  if (attempts.empty()) return std::nullopt;
  for (const char* name : {"x_global_scale", "x_scale_2", "x_amax"}) {
    if (input.tensors.contains(name))
      Fail("\"{}\" is NVFP4's global scale, which FP8 under float scales has not. Remove it.",
           name);
  }
  if (input.settings.LayoutOf(key::kALayout).name != "linear")
    Fail("under float scales, \"x_codes\" must be in the linear layout.");
  QuantizerReport report = ReportOn(input, attempts);
  if (report.verdict == Verdict::kWrong && !with_given_scale.empty() &&
      ReportOn(input, with_given_scale).Passes()) {
    throw Inconclusive(fmt::format(
        "this case cannot tell a right kernel from a wrong one: the codes are right for "
        "\"x_scale\", "
        "but that is not the largest magnitude over 448. Add {} if the kernel was given its scale, "
        "or {} if it computes it.",
        advice::Option(key::kARecipe, "fp8_static"),
        advice::Option(key::kARecipe, report.closest)));
  }
  return report;
}

}  // namespace fpemu::quantizer
