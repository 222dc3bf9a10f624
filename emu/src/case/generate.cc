#include "fpemu/emu/generate.h"

#include <algorithm>
#include <cmath>

#include "fpemu/emu/like.h"
#include "fpemu/emu/random.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/parallel.h"
#include "fpemu/formats/recipe.h"

namespace fpemu {
namespace {

constexpr Profile kProfiles[] = {
    {"gaussian", "standard normal values, quantized in the usual way"},
    {"outliers", "the same with 1% of the values 100 times larger"},
    {"positive", "magnitudes of normal values, so that truncation errors add up"},
    {"faint",
     "gaussian, with a third of the rows so small that their scales are subnormal in e4m3 or f16"},
    {"leaderboard", "the inputs of GPU MODE's problem for this operation"},
    {"adversarial",
     "random codes under widely spread scales, with zeros and cancellation; all finite"},
    {"specials", "adversarial over the whole range, with rare NaNs and infinities"},
};

// One row, one code to an entry.
struct Row {
  std::vector<uint32_t> codes;
  std::vector<uint32_t> scales;
};

void FillRealistic(const BlockFormat& format, std::string_view profile, Random& random, Row& row) {
  std::vector<float> values(row.codes.size());
  const bool faint = profile == "faint" && random.Below(3) == 0;
  for (float& value : values) {
    value = static_cast<float>(random.Normal());
    if (faint) value *= format.scale == kE8M0 ? 0x1p-22F : 0x1p-5F;
    if (profile == "positive") value = std::abs(value);
    if (profile == "outliers" && random.Below(100) == 0) value *= 100;
  }
  if (format == kNvfp4 || format == kMxfp4) {
    const Quantized quantized = Quantize(CopyTensor(DType::kF32, {1, std::ssize(values)}, values),
                                         FindRecipe(format == kMxfp4 ? "mx_aiter_even"
                                                    : faint          ? "nv_triton"
                                                                     : "nv_torchao_single"));
    for (size_t i = 0; i < values.size(); ++i)
      row.codes[i] = quantized.codes.data[i / 2] >> (i % 2 * 4) & 15;
    std::copy_n(quantized.scales.data, row.scales.size(), row.scales.begin());
    return;
  }
  // The other MX formats by the OCP rule.
  for (size_t block = 0; block < row.scales.size(); ++block) {
    const std::span<float> part = std::span(values).subspan(block * format.block, format.block);
    const float largest = std::abs(std::ranges::max(part, {}, [](float x) { return std::abs(x); }));
    const int exponent =
        largest == 0 ? 0 : std::ilogb(largest) - std::ilogb(MaxFinite(format.element));
    row.scales[block] = exponent + kE8M0.bias;
    for (float& value : part) value = std::ldexp(value, -exponent);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    row.codes[i] = Encode(format.element, values[i], Rounding::kNearestEven, Overflow::kSaturate);
  }
}

void FillLeaderboard(const BlockFormat& format, const GenerateOptions& options, Random& random,
                     Row& row) {
  const bool gemv = options.n == 1 && !options.dual;
  if (format == Unscaled(kF16)) {
    for (uint32_t& code : row.codes) code = Encode(kF16, random.Uniform(), Rounding::kTowardZero);
  } else if (format == kNvfp4) {
    for (size_t i = 0; i < row.codes.size(); ++i) {
      row.codes[i] = random.Below(16) & (options.dual ? 0xB : !gemv ? 0xF : i % 2 == 0 ? 0x3 : 0);
    }
    for (uint32_t& scale : row.scales)
      scale = Encode(kE4M3, options.dual ? random.Uniform() : random.Below(gemv ? 3 : 4));
  } else {
    FillRealistic(format, "gaussian", random, row);
  }
}

// Draws codes whose exponents lie in a band that is chosen for each row.
class Band {
 public:
  Band(const FloatFormat& format, bool whole_range, Random& random)
      : format_(format), whole_range_(whole_range) {
    constexpr int kTame = 20;  // keeps products and sums within f32
    const int fields = 1 << format.exponent_bits;
    const int low = whole_range ? 0 : std::max(0, format.bias - kTame);
    const int high = whole_range ? fields : std::min(fields, format.bias + kTame);
    width_ = random.Below(3) == 0 ? high - low : std::min(high - low, 1 + random.Below(12));
    first_ = low + random.Below(high - low - width_ + 1);
  }

  uint32_t Draw(Random& random) const {
    const uint32_t field = first_ + random.Below(width_);
    const auto bits = static_cast<uint32_t>(random.Next());
    const int low_bits = format_.mantissa_bits + format_.padding_bits;
    // A ue4m3 byte has a top bit that hardware ignores.
    const uint32_t top = whole_range_ && format_ == kUE4M3 ? 0x80 : SignBit(format_);
    const uint32_t code = field << low_bits | (bits & (top | ((1U << low_bits) - 1)));
    return Unpack(format_, code).kind == Kind::kFinite ? code : MaxFiniteCode(format_);
  }

 private:
  FloatFormat format_;
  bool whole_range_;
  int first_ = 0;
  int width_ = 1;
};

void FillAdversarial(const BlockFormat& format, bool is_a, bool specials, Random& random,
                     Row& row) {
  const bool whole_range = specials && random.Below(2) == 0;
  const Band elements(format.element, whole_range || format.item_bytes() == 1, random);
  for (uint32_t& code : row.codes) code = elements.Draw(random);
  if (format.scaled()) {
    const Band scales(format.scale, whole_range, random);
    for (uint32_t& scale : row.scales) scale = scales.Draw(random);
  }
  const uint32_t sign =
      format.element.specials == Specials::kNanAtNegativeZero ? 0 : SignBit(format.element);
  for (size_t first = 0; first + kGroupSize <= row.codes.size(); first += kGroupSize) {
    const std::span<uint32_t> group = std::span(row.codes).subspan(first, kGroupSize);
    if (first / kGroupSize % 3 == 1) {
      // Neighbours are equal in B and opposite in A, so these products cancel in every output.
      for (int i = 0; i < kGroupSize; i += 2) group[i + 1] = group[i] ^ (is_a ? sign : 0);
    } else if (random.Below(4) == 0) {
      const int keep = random.Below(2 * kGroupSize);
      for (int i = 0; i < kGroupSize; ++i) group[i] &= i == keep ? ~0U : sign;
    }
  }
  if (!specials || random.Below(8) != 0) return;
  if (format.scaled() && (format.element.specials == Specials::kNone || random.Below(2) == 0)) {
    row.scales[random.Next() % row.scales.size()] = NanCode(format.scale);
  } else {
    row.codes[random.Next() % row.codes.size()] =
        random.Below(3) == 0 ? NanCode(format.element)
                             : OverflowCode(format.element, random.Below(2) == 0);
  }
}

Tensor Arrange(const Tensor& matrices, const GenerateOptions& options, const std::string& name) {
  Tensor tensor = matrices;
  if (options.batch == 1)
    tensor = Reinterpret(tensor, tensor.dtype, {tensor.shape[1], tensor.shape[2]});
  const Layout& layout = options.settings.LayoutOf(LayoutKey(name));
  if (layout.name != "linear") tensor = ToLayout(tensor, layout);
  const bool last = options.settings.Get(key::kBatchAxis) == BatchAxis::kLast && tensor.rank() == 3;
  return last ? Contiguous(Permute(tensor, {1, 2, 0})) : tensor;
}

// Within two binades, as real ones are. GPU MODE's are standard normal, so half are negative.
Tensor FloatScalesFor(const GenerateOptions& options, const std::string& name, Scaling scaling) {
  constexpr int64_t kBlock = 128;
  const int64_t rows = name == "sfa" ? options.m : options.n;
  const Shape shape = {options.batch,
                       scaling == Scaling::kTensor ? 1
                       : scaling == Scaling::kTile ? CeilDiv(rows, kBlock)
                                                   : rows,
                       scaling >= Scaling::kBlock ? CeilDiv(options.k, kBlock) : 1};
  const bool powers = options.settings.LayoutOf(LayoutKey(name)).name == "packed_ue8m0";
  const NewTensor scales(powers ? DType::kE8M0 : DType::kF32, shape);
  Random random(~options.seed, name == "sfa" ? 0 : name == "sfb2" ? 2 : 1);
  for (int64_t i = 0; i < scales.tensor.items(); ++i) {
    double scale = 0.25 + 0.75 * random.Uniform();
    if (options.profile == "leaderboard") scale = random.Normal();
    if (options.profile == "adversarial" || options.profile == "specials")
      scale = std::ldexp(random.Below(2) == 0 ? scale : -scale, random.Below(17) - 12);
    StoreItem(scales.data + i * scales.tensor.item_bytes(), scales.tensor.item_bytes(),
              Encode(powers ? kE8M0 : kF32, scale));
  }
  return Arrange(scales.tensor, options, name);
}

void AddOperand(const GenerateOptions& options, const std::string& name, const BlockFormat& format,
                Case& result) {
  const int64_t k = options.k;
  if (format.scaled() && k % format.block != 0) {
    Fail("{} needs a K that is a multiple of {}, not {}.", format.name, format.block, k);
  }
  const bool is_a = name == "a";
  const int64_t rows = is_a ? options.m : options.n;
  const int64_t items = k / format.elements_per_item();
  const int64_t blocks = format.scaled() ? k / format.block : 0;
  const int bytes = format.item_bytes();
  const bool fp4 = format.element == kE2M1;
  const NewTensor codes(fp4 ? DType::kU8 : DTypeOf(format.element), {options.batch, rows, items});
  const NewTensor scales(DTypeOf(format.scale), {options.batch, rows, blocks});
  const std::string_view profile = FindByName(kProfiles, "profile", options.profile).name;
  const uint64_t stream = is_a ? 0 : name == "b2" ? 2 : 1;
  ParallelFor(options.batch * rows, [&](int64_t r, int /*thread*/) {
    Random random(options.seed, r * 3 + stream);
    Row row = {std::vector<uint32_t>(k), std::vector<uint32_t>(blocks)};
    if (profile == "leaderboard") {
      FillLeaderboard(format, options, random, row);
    } else if (profile == "adversarial" || profile == "specials") {
      FillAdversarial(format, is_a, profile == "specials", random, row);
    } else {
      FillRealistic(format, profile, random, row);
    }
    for (int64_t i = 0; i < items; ++i) {
      StoreItem(codes.data + (r * items + i) * bytes, bytes,
                fp4 ? row.codes[2 * i] | row.codes[2 * i + 1] << 4 : row.codes[i]);
    }
    std::ranges::copy(row.scales, scales.data + r * blocks);
  });
  result.tensors[name] = Arrange(codes.tensor, options, name);
  if (format.scaled()) result.tensors["sf" + name] = Arrange(scales.tensor, options, "sf" + name);
  if (const auto scaling = options.settings.Get(is_a ? key::kAScaling : key::kBScaling))
    result.tensors["sf" + name] = FloatScalesFor(options, "sf" + name, *scaling);
}

}  // namespace

std::span<const Profile> Profiles() { return kProfiles; }

Case Generate(const GenerateOptions& options) {
  const FloatEnvironment environment;
  if (const Preset* like = options.settings.Get(key::kLike)) {
    GenerateOptions plain = options;
    plain.dual |= like->Takes("b1");
    plain.settings = SpelledOut(options.settings);
    if (!options.settings.Has(key::kOutDtype)) plain.settings.Erase(key::kOutDtype);
    return Generate(plain);
  }
  if (std::min({options.batch, options.m, options.n, options.k}) < 1)
    Fail("every size must be at least 1");
  const Settings& settings = options.settings;
  const Recipe* recipe = settings.Get(key::kARecipe);
  const bool fp8 = settings.Has(key::kAScaling) || settings.Has(key::kBScaling);
  BlockFormat b = settings.Get(key::kAFormat).value_or(fp8 ? Unscaled(kE4M3) : kNvfp4);
  if (recipe) b = recipe->floats.integers ? kMxfp4 : recipe->format;
  b = settings.Get(key::kBFormat).value_or(b);
  const BlockFormat a = settings.Get(key::kAFormat).value_or(recipe ? Unscaled(kBf16) : b);
  Case result = {{}, settings};
  result.settings.Set(key::kAFormat, a).Set(key::kBFormat, b);
  AddOperand(options, "a", recipe && a.scaled() ? Unscaled(kBf16) : a, result);
  for (const std::string& name :
       options.dual ? std::vector<std::string>{"b1", "b2"} : std::vector<std::string>{"b"}) {
    AddOperand(options, name, b, result);
  }
  return result;
}

}  // namespace fpemu
