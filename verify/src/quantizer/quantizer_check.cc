#include "fpemu/verify/quantizer_check.h"

#include <algorithm>

#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "quantizer/recipe_attempt.h"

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

quantizer::GivenScale GivenIn(const Case& input) {
  for (const GlobalForm form : {GlobalForm::kMultiplier, GlobalForm::kDivisor, GlobalForm::kAmax}) {
    const auto found = input.tensors.find(std::string("x") + GlobalSuffix(form));
    if (found == input.tensors.end()) continue;
    if (found->second.items() != 1)
      Fail("\"{}\" must be one number, not {}.", found->first, Describe(found->second));
    return {form, static_cast<float>(Values(found->second)[0])};
  }
  const std::optional<float> amax = input.settings.Get(key::kAAmax);
  return amax ? quantizer::GivenScale{GlobalForm::kAmax, *amax} : quantizer::GivenScale();
}

class Checker {
 public:
  Checker(const Case& input, const Progress& progress)
      : input_(input),
        progress_(progress),
        x_(Contiguous(Needed(input, "x"))),
        codes_(Needed(input, "x_codes")),
        scales_(Needed(input, "x_scale")),
        given_(GivenIn(input)) {
    if ((x_.dtype != DType::kF32 && x_.dtype != DType::kBf16 && x_.dtype != DType::kF16) ||
        x_.rank() == 0) {
      Fail("\"x\" is {}, but the source of a quantizer is an array of F32, BF16 or F16.",
           Describe(x_));
    }
    if (FiniteAmax(x_) == 0)
      Fail("\"x\" has no finite element but zero, which tells nothing about a quantizer.");
    for (const Recipe& recipe : Recipes()) Consider({recipe, recipe.name});
    for (const GpuVariant& variant : GpuVariants()) Consider(variant);
    if (candidates_.empty()) FailNothingFits();
  }

  QuantizerReport Run() {
    std::vector<Result> results;
    for (const GpuVariant& candidate : candidates_) {
      if (progress_)
        progress_("trying recipes",
                  static_cast<double>(results.size()) / static_cast<double>(candidates_.size()));
      results.push_back(Judge(candidate));
    }
    const Result& best = *std::ranges::min_element(results, {}, &Result::rank);
    const Recipe& recipe = best.candidate->recipe;
    const quantizer::RecipeAttempt attempt = Try(*best.candidate);
    QuantizerReport report{.format = std::string(recipe.format.name),
                           .closest = std::string(recipe.name),
                           .data_layouts = Guesses(recipe).data.Names(attempt.data_reading),
                           .scale_layouts = Guesses(recipe).scales.Names(attempt.scale_reading),
                           .blocks = attempt.blocks()};
    std::vector<int64_t> differing;
    for (int64_t block = 0; block < report.blocks; ++block) {
      const quantizer::BlockState state = attempt.StateOf(block);
      report.open_blocks += state == quantizer::BlockState::kOpen ? 1 : 0;
      report.near_tie_blocks += state == quantizer::BlockState::kNearTie ? 1 : 0;
      if (state == quantizer::BlockState::kDiffers) differing.push_back(block);
    }
    report.nan_padding = std::ranges::count_if(
        Guesses(recipe).scales.PaddingAlongK(attempt.scale_reading),
        [&](uint8_t byte) { return Unpack(recipe.format.scale, byte).kind == Kind::kNan; });
    if (!best.matches) {
      Explain(attempt, recipe, differing, report);
      return report;
    }
    report.verdict = report.near_tie_blocks == 0 ? Verdict::kBitExact : Verdict::kRounding;
    if (report.nan_padding > 0) report.verdict = Verdict::kWrong;
    for (const Result& result : results) {
      // A variant adds nothing where a library's own code matches.
      if (result.matches && result.near_ties == best.near_ties &&
          result.is_variant() == best.is_variant()) {
        report.recipes.emplace_back(result.candidate->recipe.name);
      }
    }
    if (best.is_variant()) {
      report.notes.push_back(fmt::format(
          "{} is {}: a variant of {} that fpemu knows from its source, not from running it.",
          recipe.name, recipe.summary, best.candidate->of));
    }
    return report;
  }

 private:
  struct Result {
    const GpuVariant* candidate;
    bool matches = true;
    bool near_ties = false;
    int64_t unequal = 0;
    int64_t unlike = 0;  // also when zeros have no sign and nibbles no order

    bool is_variant() const { return candidate->of != candidate->recipe.name; }
    std::tuple<bool, bool, bool, int64_t, int64_t> rank() const {
      return {!matches, matches && near_ties, matches && is_variant(), unlike, unequal};
    }
  };

  struct BothGuesses {
    quantizer::LayoutGuess data;
    quantizer::LayoutGuess scales;
  };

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

  void Consider(const GpuVariant& candidate) {
    const Recipe& recipe = candidate.recipe;
    const auto holds = [](const Tensor& tensor, const FloatFormat& format) {
      return Info(tensor.dtype).is_integer || tensor.dtype == DTypeOf(format);
    };
    const int along = recipe.nv.hadamard ? x_.rank() - 2 : x_.rank() - 1;
    const Recipe* declared = input_.settings.Get(key::kARecipe);
    if (along < 0 || x_.shape[along] % recipe.format.block != 0 || !given_.Suits(recipe) ||
        !holds(codes_, recipe.format.element) || !holds(scales_, recipe.format.scale) ||
        (declared != nullptr && declared->name != candidate.of)) {
      return;
    }
    if (Guesses(recipe).data.possible() && Guesses(recipe).scales.possible())
      candidates_.push_back(candidate);
  }

  [[noreturn]] void FailNothingFits() const {
    Fail(
        "no recipe and layout{} turns \"x\", {}, into \"x_codes\", {}, and \"x_scale\", {}. For "
        "rows of K elements, FP4 codes take K / 2 bytes; NVFP4 has K / 16 e4m3 scales and MX "
        "formats K / 32 e8m0 scales, plus any padding of their layout.",
        given_.form != GlobalForm::kNone || !input_.settings.values().empty()
            ? " that suits the settings and the global scale"
            : "",
        Describe(x_), Describe(codes_), Describe(scales_));
  }

  quantizer::RecipeAttempt Try(const GpuVariant& candidate) {
    quantizer::RecipeAttempt attempt(candidate, x_, given_);
    BothGuesses& guesses = Guesses(candidate.recipe);
    attempt.ReadKernel(guesses.data, guesses.scales);
    return attempt;
  }

  Result Judge(const GpuVariant& candidate) {
    const quantizer::RecipeAttempt attempt = Try(candidate);
    Result result{&candidate};
    int64_t open = 0;
    for (int64_t block = 0, blocks = attempt.blocks(); block < blocks; ++block) {
      if (attempt.IsEqual(block)) continue;
      ++result.unequal;
      result.unlike +=
          attempt.HasSameValues(block, false) || attempt.HasSameValues(block, true) ? 0 : 1;
      if (!result.matches) continue;
      const quantizer::BlockState state = attempt.StateOf(block);
      open += state == quantizer::BlockState::kOpen ? 1 : 0;
      result.near_ties |= state == quantizer::BlockState::kNearTie;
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
    for (const GpuVariant& candidate : candidates_) {
      if (&Guesses(candidate.recipe) != &Guesses(recipe) || unexplained.empty()) continue;
      const quantizer::RecipeAttempt other = Try(candidate);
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
    const auto all_same = [&](bool swapped) {
      return std::ranges::all_of(
          differing, [&](int64_t block) { return closest.HasSameValues(block, swapped); });
    };
    if (all_same(false)) {
      report.notes.emplace_back(
          "Only the signs of zeros differ (codes 0 and 8), so the values are the same.");
    } else if (all_same(true)) {
      report.notes.emplace_back(
          "The nibbles are swapped: element 2i belongs in the low nibble of byte i.");
    } else if (given_.form == GlobalForm::kNone && recipe.format == kNvfp4 &&
               2 * report.differing_blocks > report.blocks) {
      report.notes.emplace_back(
          "The global scale was taken from x. If the kernel was given one, supply it as "
          "x_scale_2 (a multiplier), x_global_scale (a divisor) or x_amax.");
    }
  }

  const Case& input_;
  const Progress& progress_;
  Tensor x_;
  Tensor codes_;
  Tensor scales_;
  quantizer::GivenScale given_;
  std::vector<GpuVariant> candidates_;
  std::map<std::pair<Shape, Shape>, BothGuesses> guesses_;
};

}  // namespace

bool IsQuantizerCase(const Case& input) {
  const auto has = [&](const char* name) { return input.tensors.contains(name); };
  return (has("x_codes") || has("x_scale")) && !has("a") && !has("b");
}

QuantizerReport CheckQuantizer(const Case& input, const Progress& progress) {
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
  return Checker(input, progress).Run();
}

}  // namespace fpemu
