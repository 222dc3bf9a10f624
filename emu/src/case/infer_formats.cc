#include "case/infer_formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "case/float_scales.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"

namespace fpemu::cases {
namespace {

// An integer tensor holds raw codes, perhaps several to an item.
bool CanHold(const Tensor& tensor, const FloatFormat& format) {
  if (Info(tensor.dtype).is_integer) return tensor.item_bytes() >= (CodeBits(format) + 7) / 8;
  return tensor.dtype == DTypeOf(format);
}

bool CanBe(const Case& input, const std::vector<std::string>& names, const BlockFormat& format) {
  return std::ranges::all_of(names, [&](const std::string& name) {
    const auto scales = input.tensors.find("sf" + name);
    if (format.scaled() != (scales != input.tensors.end())) return false;
    return CanHold(input.tensors.at(name), format.element) &&
           (!format.scaled() || CanHold(scales->second, format.scale));
  });
}

// Says why the operand cannot have the declared format or, with none declared, any format.
[[noreturn]] void FailFormat(const Case& input, const std::vector<std::string>& names) {
  const Key<BlockFormat> setting = FormatKey(names.front());
  const std::optional<BlockFormat> declared = input.settings.Get(setting);
  const BlockFormat format = declared.value_or(BlockFormat{});
  for (const std::string& name : names) {
    const Tensor& data = input.tensors.at(name);
    const auto scales = input.tensors.find("sf" + name);
    const bool has_scales = scales != input.tensors.end();
    const std::string given = fmt::format("\"{}\" is {}", name, Describe(data));
    const std::string add_scales = "add them as " + advice::Tensor("sf" + name);
    const bool floats = data.item_bytes() > 1 && Info(data.dtype).format;
    if (declared && !CanHold(data, format.element)) {
      Fail("{}, but {} is stored as {} or as integers.{}", given, format.name,
           Info(DTypeOf(format.element)).name,
           floats && format.scaled() && name == "a"
               ? fmt::format(
                     " If the kernel quantizes A, say how with {} (see `fpemu list recipes`).",
                     advice::Option(key::kARecipe))
               : fmt::format(" Check {}.", advice::Option(setting)));
    }
    const bool twin_has_scales =
        names.size() > 1 && (input.tensors.contains("sfb1") || input.tensors.contains("sfb2"));
    if (!has_scales && (format.scaled() || data.dtype == DType::kF4 || twin_has_scales)) {
      Fail("{}, but its block scales \"sf{}\" are missing: {}.", given, name, add_scales);
    }
    if (!has_scales && !declared && Info(data.dtype).is_integer) {
      Fail(
          "{}, and there is no \"sf{}\". If it is FP4 or MX data, it needs its block scales: {}. "
          "If it holds the raw codes of {}, say which with {}.",
          given, name, add_scales,
          data.item_bytes() == 1   ? "e4m3, e5m2 or their fnuz forms"
          : data.item_bytes() == 2 ? "f16 or bf16"
                                   : "f32 or tf32",
          advice::Option(setting));
    }
    if (has_scales && (floats || (declared && !format.scaled()))) {
      Fail(
          "{}, a format with no block scales, but there is an \"sf{}\". Remove it, or give the "
          "quantized codes as \"{}\".",
          given, name, name);
    }
    if (has_scales && !CanBe(input, {name}, format)) {
      Fail(
          "{} and \"sf{}\" is {}, which is not {}. FP4 data is U8 or F4; NVFP4 has F8_E4M3 scales, "
          "the MX formats F8_E8M0, and U8 does for both. F32 scales go with FP8 data, and "
          "FP4's scale for a whole tensor belongs in \"alpha\".",
          given, name, Describe(scales->second), declared ? declared->name : "a block format");
    }
  }
  Fail("\"{}\" is {}, which no format matches; `fpemu list formats` shows them.{}", names.back(),
       Describe(input.tensors.at(names.back())),
       names.size() > 1 ? " b1 and b2 must be alike." : "");
}

std::vector<BlockFormat> Candidates(const Case& input, const std::vector<std::string>& names) {
  const std::optional<BlockFormat> declared = input.settings.Get(FormatKey(names.front()));
  const bool raw = Info(input.tensors.at(names.front()).dtype).is_integer;
  std::vector<BlockFormat> formats;
  for (const BlockFormat& format : kBlockFormats) {
    const bool implied = format.scaled() || (!raw && format.element != kTf32);
    if ((declared ? format == *declared : implied) && CanBe(input, names, format))
      formats.push_back(format);
  }
  if (formats.empty()) FailFormat(input, names);
  return formats;
}

struct Attempt {
  std::vector<std::pair<Formats, Sizes>> fits;
  std::optional<Misfit> nearest;  // of the formats that got furthest
};

Attempt Try(const Case& input) {
  Attempt attempt;
  const std::vector<BlockFormat> a_formats = Candidates(input, {"a"});
  const std::vector<BlockFormat> b_formats = Candidates(input, BranchNames(input));
  for (const BlockFormat& a : a_formats) {
    for (const BlockFormat& b : b_formats) {
      try {
        attempt.fits.emplace_back(Formats{a, b}, Fit(input, {a, b}));
      } catch (const Misfit& misfit) {
        if (!attempt.nearest || misfit.accepted > attempt.nearest->accepted)
          attempt.nearest = misfit;
      }
    }
  }
  return attempt;
}

// Single changes of a setting under which the tensor that did not fit does.
std::string Remedies(const Case& input, const Misfit& misfit) {
  constexpr size_t kMostValues = 4;
  std::vector<std::string> remedies;
  const auto offer = [&](AnyKey setting, const std::vector<std::string>& values,
                         bool all_must_fit) {
    std::vector<std::string> helpful;
    for (const std::string& value : values) {
      try {
        Case changed = input;
        changed.settings.Set(setting, value);
        const Attempt attempt = Try(changed);
        const bool further = attempt.nearest && attempt.nearest->accepted > misfit.accepted;
        if (!attempt.fits.empty() || (further && !all_must_fit)) helpful.push_back(value);
      } catch (const Error&) {
        // Not a value for this setting, or for these dtypes.
      }
    }
    const bool many = helpful.size() > kMostValues;
    if (many) helpful.resize(kMostValues - 1);
    if (!helpful.empty())
      remedies.push_back(advice::Choices(setting, helpful) +
                         (many ? ", or another in `fpemu list layouts`" : ""));
  };
  offer(key::kBatchAxis, {"first", "last"}, false);
  if (remedies.empty() && !misfit.operand.empty()) {
    // Any number of rows fills some tiled layout of data, so that is no evidence for one.
    const bool scales = misfit.operand.starts_with("sf");
    offer(LayoutKey(misfit.operand),
          scales ? NamesOf(Layouts()) : std::vector<std::string>{"linear", "transposed"}, false);
  }
  if (remedies.empty()) {
    offer(key::kBLayout, {"transposed"}, true);
    for (const AnyKey& setting : {key::kAFormat, key::kBFormat}) {
      if (input.settings.Has(setting)) offer(setting, NamesOf(kBlockFormats), false);
    }
  }
  if (const auto out = input.tensors.find("out");
      out != input.tensors.end() && out->second.rank() > 0) {
    offer(key::kN,
          {out->second.rank() == 1 ? "1"
                                   : std::to_string(BatchFirst(input, out->second).shape.back())},
          true);
  }
  if (remedies.empty()) return " Check that these are the tensors of one call, and whole.";
  return fmt::format(" It would fit with {}.", fmt::join(remedies, ", or with "));
}

std::pair<Formats, Sizes> InferPlainFormats(const Case& input) {
  const Attempt attempt = Try(input);
  if (attempt.fits.empty()) {
    const Misfit& misfit = attempt.nearest.value();
    Fail("{}{}", misfit.what(), Remedies(input, misfit));
  }
  // Where one operand leaves a choice, it is taken to be like the other.
  std::vector<std::pair<Formats, Sizes>> alike = attempt.fits;
  std::erase_if(alike, [](const auto& fit) { return fit.first.a != fit.first.b; });
  const auto& fits = alike.empty() ? attempt.fits : alike;
  if (fits.size() == 1) return fits.front();
  const bool a_is_open = fits.front().first.a != fits.back().first.a;
  std::vector<std::string> names;
  for (const auto& [formats, sizes] : fits) {
    const std::string name((a_is_open ? formats.a : formats.b).name);
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  const std::string data = a_is_open ? "a" : BranchNames(input).front();
  Fail("\"{}\" is {} and \"sf{}\" is {}, which could be {}. Say which with {}.", data,
       Describe(input.tensors.at(data)), data, Describe(input.tensors.at("sf" + data)),
       ListNames(names), advice::Option(FormatKey(data)));
}

}  // namespace

std::pair<Formats, Sizes> InferFormats(const Case& input) {
  const auto fit = InferPlainFormats(WithoutFloatScales(input));
  CheckFloatScales(input, fit.second);
  return fit;
}

}  // namespace fpemu::cases
