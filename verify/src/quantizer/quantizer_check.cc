#include "fpemu/verify/quantizer_check.h"

#include <algorithm>

#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "quantizer/diagnosis/diagnose.h"
#include "quantizer/float_scale_check.h"
#include "quantizer/recipe_attempt.h"
#include "text.h"

namespace fpemu {
namespace {

constexpr size_t kExamples = 4;

const Tensor& Needed(const Case& input, const std::string& name) {
  if (!input.tensors.contains(name)) {
    Fail(
        "checking a quantizer needs the source \"x\" and the kernel's \"x_codes\" and \"x_scale\", "
        "but there is no \"{}\". Supply it with {}.",
        name, advice::Tensor(name));
  }
  return input.tensors.at(name);
}

quantizer::GivenScale GivenIn(const Case& input, const Tensor& x) {
  for (const GlobalForm form : {GlobalForm::kMultiplier, GlobalForm::kDivisor, GlobalForm::kAmax}) {
    const auto found = input.tensors.find(std::string("x") + GlobalSuffix(form));
    if (found == input.tensors.end()) continue;
    const int64_t count = found->second.items();
    const int64_t rows = x.items() / x.shape.back();
    if (count != 1 && count != rows && (x.rank() < 3 || count != x.shape[0])) {
      Fail("\"{}\" must be one number, or one for each of the {} rows{}, not {}.", found->first,
           rows, x.rank() < 3 ? "" : fmt::format(" or {} matrices", x.shape[0]),
           Describe(found->second));
    }
    const std::vector<double> values = Values(found->second);
    return {form, {values.begin(), values.end()}};
  }
  const std::optional<float> amax = input.settings.Get(key::kAAmax);
  return amax ? quantizer::GivenScale{GlobalForm::kAmax, {*amax}} : quantizer::GivenScale();
}

// A kernel may pad its rows of codes to a multiple of 32, 64, 128 or 256 elements. This is `x` with
// zeros up to that length.
Tensor PaddedAsCodes(const Tensor& x, const Tensor& codes) {
  const int64_t length = x.shape.back();
  if (codes.rank() != x.rank() || codes.item_bytes() != 1 || codes.items() == 0 ||
      codes.items() / codes.shape.back() != x.items() / length || codes.shape.back() == length) {
    return x;
  }
  const bool packed = codes.dtype == DType::kF4 || codes.shape.back() < length;
  Shape shape = x.shape;
  shape.back() = codes.shape.back() * (packed ? 2 : 1);
  if (std::ranges::none_of(std::array{32, 64, 128, 256}, [&](int multiple) {
        return shape.back() == CeilDiv(length, multiple) * multiple;
      })) {
    return x;
  }
  const NewTensor padded(x.dtype, shape);
  const int64_t bytes = x.item_bytes();
  for (int64_t row = 0; shape != x.shape && row < x.items() / length; ++row)
    std::memcpy(padded.data + row * shape.back() * bytes, x.data + row * length * bytes,
                length * bytes);
  return shape == x.shape ? x : padded.tensor;
}

class Checker {
 public:
  Checker(const Case& input, const Tensor& x, const Progress& progress)
      : input_(input),
        progress_(progress),
        codes_(Needed(input, "x_codes")),
        scales_(Needed(input, "x_scale")),
        x_(PaddedAsCodes(x, codes_)),
        length_(x.shape.back()),
        given_(GivenIn(input, x)) {
    for (const Recipe* recipe : AllRecipes()) Consider(*recipe);
  }

  bool has_candidates() const { return !candidates_.empty(); }

  [[noreturn]] void FailNothingFits() const {
    Fail(
        "no recipe and layout{} turns \"x\", {}, into \"x_codes\", {}, and \"x_scale\", {}. For "
        "rows of K elements, FP4 codes take K / 2 bytes; NVFP4 has K / 16 e4m3 scales and MX "
        "formats K / 32 e8m0 scales, plus any padding of their layout. FP8 has an f32 scale for "
        "each 1 x 128, each 128 x 128, each row or the tensor.",
        given_.form != GlobalForm::kNone || !input_.settings.values().empty()
            ? " that suits the settings and the global scale"
            : "",
        Describe(input_.tensors.at("x")), Describe(codes_), Describe(scales_));
  }

  QuantizerReport Run() {
    std::vector<Result> results;
    for (const Recipe* candidate : candidates_) {
      if (progress_)
        progress_("trying recipes",
                  static_cast<double>(results.size()) / static_cast<double>(candidates_.size()));
      results.push_back(Judge(*candidate));
    }
    const Result& best = *std::ranges::min_element(results, {}, &Result::rank);
    QuantizerReport report = ReportOn(best);
    for (const Result& result : results) {
      // A GPU form adds nothing where a library's own definition matches.
      if (result.matches && result.is_form() == best.is_form())
        report.recipes.emplace_back(result.recipe->name);
    }
    if (best.matches && input_.settings.Get(key::kCodeRounding) != CodeRounding::kStochastic)
      return report;
    const Result& scaled = *std::ranges::min_element(results, {}, [](const Result& result) {
      return std::pair(!result.has_scales, result.rank());
    });
    if (!scaled.has_scales || report.nan_padding > 0) return report;
    quantizer::StochasticTest test(scaled.recipe->format.element);
    Try(*scaled.recipe).AddTo(test);
    QuantizerReport at_random = ReportOn(scaled);
    test.Conclude(input_.settings, at_random);
    return at_random.verdict != Verdict::kWrong || input_.settings.Has(key::kCodeRounding)
               ? at_random
               : report;
  }

  void Diagnose(QuantizerReport& report) {
    if (report.nan_padding > 0) {
      report.causes.push_back({"padding", "x_scale", true,
                               fmt::format("{} scales in the padding along K are NaN. A GEMM reads "
                                           "them, and NaN times zero is NaN.",
                                           Grouped(report.nan_padding)),
                               "Write zeros there."});
    }
    const bool at_random = input_.settings.Get(key::kCodeRounding) == CodeRounding::kStochastic;
    if (!report.recipes.empty() || FindAnyRecipe(report.closest).nv.hadamard) return;
    quantizer::Diagnosis found = quantizer::Diagnose(AsSubject());
    if (found.closest == nullptr) return;
    if (has_candidates() && !at_random && found.closest->name != report.closest &&
        std::ranges::count(candidates_, found.closest) > 0) {
      const std::vector<Cause> causes = report.causes;
      report = ReportOn(Judge(*found.closest));
      report.causes = causes;
    }
    if (!has_candidates()) report.closest = found.closest->name;
    const auto keep_plain = [](const Layout* plain, const Layout* declared,
                               std::vector<std::string>& names) {
      if (declared != nullptr ||
          (plain != nullptr && names.size() == 1 && names[0].starts_with(plain->name)))
        return;
      names.clear();
      if (plain != nullptr) names.emplace_back(plain->name);
    };
    keep_plain(found.data_layout, input_.settings.Get(key::kALayout), report.data_layouts);
    keep_plain(found.scale_layout, input_.settings.Get(key::kSfaLayout), report.scale_layouts);
    report.causes.insert(report.causes.begin(), found.causes.begin(), found.causes.end());
    report.findings = std::move(found.findings);
  }

 private:
  quantizer::Subject AsSubject() const {
    const Tensor& given = input_.tensors.at("x");
    quantizer::Subject subject = {"x_codes",
                                  "x_scale",
                                  given.shape == x_.shape ? given : x_,
                                  codes_,
                                  scales_,
                                  input_.settings.Get(key::kARecipe),
                                  input_.settings.Get(key::kALayout),
                                  input_.settings.Get(key::kSfaLayout),
                                  key::kARecipe.name,
                                  key::kSfaLayout.name,
                                  given_.form != GlobalForm::kNone};
    for (const Recipe* recipe : AllRecipes()) {
      const bool is_static = recipe->floats.given;
      if (recipe->has_float_scales() == has_candidates() || recipe->nv.hadamard ||
          (is_static && (subject.recipe == nullptr || !subject.recipe->floats.given))) {
        continue;
      }
      if (has_candidates() ? Suits(*recipe)
                           : recipe->floats.integers == (codes_.dtype == DType::kI8))
        subject.candidates.push_back(recipe);
    }
    subject.quantize = [this](const Recipe& recipe, double /*gain*/) {
      if (recipe.floats.given) return Quantize(x_, recipe, {.global = Values(scales_).at(0)});
      return recipe.has_float_scales() && recipe.floats.rows != kWhole
                 ? Quantize(x_, recipe)
                 : given_.QuantizeBy(recipe, x_);
    };
    return subject;
  }

  struct Result {
    const Recipe* recipe;
    bool matches = true;
    bool has_scales = true;  // whatever its codes are
    int64_t unequal = 0;
    int64_t unlike = 0;  // also when zeros have no sign and nibbles no order

    bool is_form() const { return !recipe->of.empty(); }
    std::tuple<bool, bool, int64_t, int64_t> rank() const {
      return {!matches, matches && is_form(), unlike, unequal};
    }
  };

  struct BothGuesses {
    quantizer::LayoutGuess data;
    quantizer::LayoutGuess scales;
  };

  QuantizerReport ReportOn(const Result& result) {
    const Recipe& recipe = *result.recipe;
    const quantizer::RecipeAttempt attempt = Try(recipe);
    QuantizerReport report{.format = std::string(recipe.format.name),
                           .closest = std::string(recipe.name),
                           .data_layouts = Guesses(recipe).data.Names(attempt.data_reading),
                           .scale_layouts = Guesses(recipe).scales.Names(attempt.scale_reading),
                           .blocks = attempt.blocks()};
    std::vector<int64_t> differing;
    for (int64_t block = 0; block < report.blocks; ++block) {
      const quantizer::BlockState state = attempt.StateOf(block);
      report.open_blocks += state == quantizer::BlockState::kOpen ? 1 : 0;
      if (state == quantizer::BlockState::kDiffers) differing.push_back(block);
    }
    report.nan_padding = std::ranges::count_if(
        Guesses(recipe).scales.PaddingAlongK(attempt.scale_reading),
        [&](uint8_t byte) { return Unpack(recipe.format.scale, byte).kind == Kind::kNan; });
    if (!result.matches) {
      Explain(attempt, recipe, differing, report);
      return report;
    }
    report.verdict = report.nan_padding > 0 ? Verdict::kWrong : Verdict::kBitExact;
    if (result.is_form()) {
      report.notes.push_back(fmt::format(
          "{} is {}: a variant of {} that fpemu knows from its source, not from running it.",
          recipe.name, recipe.summary, recipe.of));
    }
    return report;
  }

  BothGuesses& Guesses(const Recipe& recipe) {
    const Shape shape = recipe.nv.hadamard ? Transposed(x_).shape : x_.shape;
    const std::pair key(CodesShape(recipe.format, shape), ScalesShape(recipe.format, shape));
    if (!guesses_.contains(key)) {
      guesses_.emplace(
          key,
          BothGuesses{
              {codes_, key.first, LayoutUse::kData, input_.settings.Get(key::kALayout)},
              {scales_, key.second, LayoutUse::kScales, input_.settings.Get(key::kSfaLayout)}});
    }
    return guesses_.at(key);
  }

  bool Suits(const Recipe& recipe) const {
    const auto holds = [](const Tensor& tensor, const FloatFormat& format) {
      return Info(tensor.dtype).is_integer || tensor.dtype == DTypeOf(format);
    };
    const int along = recipe.nv.hadamard ? x_.rank() - 2 : x_.rank() - 1;
    return !recipe.has_float_scales() && along >= 0 && x_.shape[along] % recipe.format.block == 0 &&
           given_.Suits(recipe) && holds(codes_, recipe.format.element) &&
           holds(scales_, recipe.format.scale);
  }

  void Consider(const Recipe& recipe) {
    const Recipe* declared = input_.settings.Get(key::kARecipe);
    if (!Suits(recipe) || (declared != nullptr && !declared->Admits(recipe))) return;
    if (Guesses(recipe).data.possible() && Guesses(recipe).scales.possible())
      candidates_.push_back(&recipe);
  }

  quantizer::RecipeAttempt Try(const Recipe& recipe) {
    quantizer::RecipeAttempt attempt(recipe, x_, length_, given_);
    BothGuesses& guesses = Guesses(recipe);
    attempt.ReadKernel(guesses.data, guesses.scales);
    return attempt;
  }

  Result Judge(const Recipe& recipe) {
    const quantizer::RecipeAttempt attempt = Try(recipe);
    Result result{&recipe, true, recipe.nv.four_over_six == FourOverSix::kNo};
    int64_t open = 0;
    for (int64_t block = 0, blocks = attempt.blocks(); block < blocks; ++block) {
      if (attempt.IsEqual(block)) continue;
      ++result.unequal;
      result.unlike +=
          attempt.HasSameValues(block, false) || attempt.HasSameValues(block, true) ? 0 : 1;
      result.has_scales = result.has_scales && attempt.HasRightScale(block);
      if (!result.matches) continue;
      const quantizer::BlockState state = attempt.StateOf(block);
      open += state == quantizer::BlockState::kOpen ? 1 : 0;
      result.matches = state != quantizer::BlockState::kDiffers;
    }
    // A recipe that leaves every block open explains nothing.
    result.matches &= open < attempt.blocks();
    return result;
  }

  void Explain(const quantizer::RecipeAttempt& closest, const Recipe& recipe,
               const std::vector<int64_t>& differing, QuantizerReport& report) {
    if (differing.empty())
      Fail("{} leaves the bytes of every block of \"x\" undefined. Use ordinary numbers.",
           recipe.name);
    std::vector<int64_t> unexplained = differing;
    for (const Recipe* candidate : candidates_) {
      if (&Guesses(*candidate) != &Guesses(recipe) || unexplained.empty()) continue;
      const quantizer::RecipeAttempt other = Try(*candidate);
      if (other.data_reading != closest.data_reading ||
          other.scale_reading != closest.scale_reading)
        continue;
      std::erase_if(unexplained, [&](int64_t block) { return other.IsEqual(block); });
    }
    report.differing_blocks = std::ssize(differing);
    report.unexplained_blocks = std::ssize(unexplained);
    const std::vector<int64_t>& shown = unexplained.empty() ? differing : unexplained;
    for (size_t i = 0; i < std::min(shown.size(), kExamples); ++i)
      report.examples.push_back(closest.Example(shown[i]));
  }

  const Case& input_;
  const Progress& progress_;
  Tensor codes_;
  Tensor scales_;
  Tensor x_;
  int64_t length_;
  quantizer::GivenScale given_;
  std::vector<const Recipe*> candidates_;
  std::map<std::pair<Shape, Shape>, BothGuesses> guesses_;
};

}  // namespace

QuantizerReport CheckQuantizer(const Case& input, const Progress& progress, bool diagnose) {
  const FloatEnvironment environment;
  for (const auto& [name, value] : input.settings.values()) {
    if (name.starts_with("activation"))
      Fail("a quantizer's check takes no {}. Give the activation's result as \"x\".", name);
  }
  if (input.tensors.contains("out")) {
    Fail(
        "the case has both a quantizer's codes and a product's \"out\", which would go unchecked. "
        "Name the tensors of each in a call of its own.");
  }
  input.settings.RequireSuitFor(Op::kQuantize);
  const Tensor x = Contiguous(Needed(input, "x"));
  if ((x.dtype != DType::kF32 && x.dtype != DType::kBf16 && x.dtype != DType::kF16) ||
      x.rank() == 0) {
    Fail("\"x\" is {}, but the source of a quantizer is an array of F32, BF16 or F16.",
         Describe(x));
  }
  if (FiniteAmax(x) == 0)
    Fail("\"x\" has no finite element but zero, which tells nothing about a quantizer.");
  Checker checker(input, x, progress);
  std::optional<QuantizerReport> report =
      checker.has_candidates() ? checker.Run() : quantizer::CheckFloatScales(input, x, progress);
  if (!report) checker.FailNothingFits();
  if (report->verdict == Verdict::kWrong && diagnose) checker.Diagnose(*report);
  return *report;
}

}  // namespace fpemu
