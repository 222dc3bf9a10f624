// Quantizes whole tensors: with SIMD where that is proven to give the scalar definition's bits.
#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <memory>
#include <set>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/parallel.h"
#include "fpemu/formats/recipe.h"
#include "quantize/float_scales.h"
#include "simd/simd.h"

namespace fpemu {
namespace {

using simd::kChunk;  // stays in a thread's first cache between the passes

constexpr int kMagnitudes = 1 << 15;  // of a 16-bit format
constexpr int64_t kElementsWorthTable = 1 << 16;
constexpr int64_t kElementsWorthThread = 8 * kChunk;

void CheckDType(const Tensor& x) {
  if (x.dtype != DType::kF32 && x.dtype != DType::kBf16 && x.dtype != DType::kF16) {
    Fail("only F32, BF16 and F16 can be quantized, not {}", Describe(x));
  }
}

float ValueOfBits(DType dtype, uint32_t bits) {
  float value = 0;
  WidenToFloat(dtype, reinterpret_cast<const uint8_t*>(&bits), 1, &value);
  return value;
}

// What simd::Encoding adds to y so that the sum has the sign that the rule asks for.
float SignBias(const Recipe& recipe, const FloatFormat& input) {
  switch (recipe.element.sign) {
    case SignRule::kKeep:
      return -0.0F;
    case SignRule::kNegative:
      return 0;
    case SignRule::kNegativeInInput:
      return static_cast<float>(Decode(input, 1) / 2);
    case SignRule::kNotPositive:
      return -FLT_TRUE_MIN;
    case SignRule::kNoNegativeZero:
      break;
  }
  return static_cast<float>(Decode(recipe.format.element, 1) / 2);
}

// The bits of the largest magnitude of each tile, repeated for each of its blocks.
std::vector<uint32_t> TileMaxima(const Tensor& x, int block, int tile_rows) {
  const int bytes = x.item_bytes();
  const uint32_t magnitude = SignBit(*Info(x.dtype).format) - 1;
  std::vector<uint32_t> maxima(x.items() / block);
  if (maxima.empty()) return maxima;
  const int64_t columns = x.shape.back() / block;
  const int64_t rows = x.rank() > 1 ? x.shape.end()[-2] : 1;
  const int64_t tiles = (rows + tile_rows - 1) / tile_rows;
  const auto measure = [&](int64_t tile) {
    const int64_t height = std::min<int64_t>(tile_rows, rows - tile % tiles * tile_rows);
    const int64_t first = (tile / tiles * rows + tile % tiles * tile_rows) * columns;
    uint32_t* const own = &maxima[first];
    const uint8_t* const items = x.data + first * block * bytes;
    const int64_t count = height * columns * block;
    const int64_t fast = simd::HasSimd() ? count - count % simd::kElementsAtOnce : 0;
    simd::BlockMaxima(x.dtype, items, fast, block, own);
    for (int64_t i = fast; i < count; ++i) {
      own[i / block] = std::max(own[i / block], LoadItem(items + i * bytes, bytes) & magnitude);
    }
    for (int64_t row = 1; row < height; ++row) {
      for (int64_t c = 0; c < columns; ++c) own[c] = std::max(own[c], own[row * columns + c]);
    }
    for (int64_t row = 1; row < height; ++row) std::copy_n(own, columns, own + row * columns);
  };
  const int64_t grain = 1 + kElementsWorthThread / (tile_rows * x.shape.back());
  ParallelRuns(std::ssize(maxima) / columns / rows * tiles, grain,
               [&](int64_t first, int64_t end, int /*thread*/) {
                 for (int64_t tile = first; tile < end; ++tile) measure(tile);
               });
  return maxima;
}

// Saves a pass over the tensor where its maxima are known already.
float AmaxFrom(const std::vector<uint32_t>& maxima, const Tensor& x) {
  const float amax = maxima.empty() ? NAN : ValueOfBits(x.dtype, std::ranges::max(maxima));
  return std::isfinite(amax) ? amax : FiniteAmax(x);
}

// One thread's share of a tensor.
class ChunkQuantizer {
 public:
  ChunkQuantizer(const BlockQuantizer& quantizer, const Tensor& x,
                 const std::vector<uint32_t>& tile_maxima, uint8_t* codes, uint8_t* scales)
      : quantizer_(quantizer),
        recipe_(quantizer.recipe()),
        x_(x),
        tile_maxima_(tile_maxima),
        codes_(codes),
        scales_(scales),
        encoding_{recipe_.format.element, recipe_.format.block, recipe_.nv.divides,
                  recipe_.element.tie, SignBias(recipe_, quantizer.input())},
        // Only an f32 element can be the one number that `adds_half` treats differently.
        uses_simd_(simd::HasSimd() && !(recipe_.element.adds_half && x.dtype == DType::kF32)) {
    if (uses_simd_ && x.item_bytes() == 2 && x.items() >= kElementsWorthTable) {
      known_.resize(kMagnitudes * (recipe_.nv.four_over_six == FourOverSix::kNo ? 1 : 2));
    }
  }

  void Quantize(int64_t first, int64_t count) {
    const int block = recipe_.format.block;
    const int64_t fast = uses_simd_ ? count - count % simd::kElementsAtOnce : 0;
    if (fast > 0) QuantizeWithSimd(first, fast);
    for (int64_t i = first + fast; i < first + count; i += block) QuantizeBlock(i / block);
  }

  int64_t nonfinite_blocks() const { return nonfinite_blocks_; }

 private:
  enum class State : uint8_t { kUnknown, kOrdinary, kMayGiveNan };
  struct Scale {
    float factor = 0;
    uint8_t byte = 0;
    State state = State::kUnknown;
  };

  Scale ScaleFor(uint32_t maximum, bool for_four) const {
    const float a = ValueOfBits(x_.dtype, maximum);
    const auto [byte, factor] = for_four ? quantizer_.ScaleForFour(a) : quantizer_.Scale(a);
    const bool ordinary = std::isfinite(a) && (encoding_.divides ? factor > 0 : factor <= FLT_MAX);
    return {factor, byte, ordinary ? State::kOrdinary : State::kMayGiveNan};
  }

  // Notes in `redo_` the blocks for which the result is not valid.
  void EncodeBlocks(const uint8_t* items, int64_t count, bool for_four, uint8_t* codes,
                    uint8_t* scales) {
    Scale* const known = known_.empty() ? nullptr : &known_[for_four ? kMagnitudes : 0];
    for (int64_t i = 0, blocks = count / encoding_.block; i < blocks; ++i) {
      Scale scale = known != nullptr ? known[maxima_[i]] : Scale();
      if (scale.state != State::kOrdinary) {
        scale = ScaleFor(maxima_[i], for_four);
        if (known != nullptr) known[maxima_[i]] = scale;
        if (scale.state != State::kOrdinary) redo_.insert(i);
      }
      factors_[i] = scale.factor;
      scales[i] = scale.byte;
    }
    simd::EncodeElements(encoding_, x_.dtype, items, count, factors_.data(), codes);
  }

  void TakeFoursWhereBetter(const uint8_t* items, int64_t count, uint8_t* codes, uint8_t* scales) {
    std::array<uint8_t, kChunk / 2> four_codes;
    std::array<uint8_t, kChunk / 16> four_scales;
    std::array<float, kChunk> x;
    EncodeBlocks(items, count, true, four_codes.data(), four_scales.data());
    WidenToFloat(x_.dtype, items, count, x.data());
    for (int64_t i = 0; i < count / 16; ++i) {
      const auto error = [&](const uint8_t* packed, uint8_t scale) {
        std::array<uint8_t, 16> plain;
        for (int j = 0; j < 16; ++j) plain[j] = packed[8 * i + j / 2] >> j % 2 * 4 & 15;
        return quantizer_.Error({&x[16 * i], 16}, scale, plain.data());
      };
      if (error(four_codes.data(), four_scales[i]) < error(codes, scales[i])) {
        std::copy_n(&four_codes[8 * i], 8, codes + 8 * i);
        scales[i] = four_scales[i];
      }
    }
  }

  void QuantizeWithSimd(int64_t first, int64_t count) {
    const int64_t first_block = first / encoding_.block;
    const uint8_t* items = x_.data + first * x_.item_bytes();
    uint8_t* codes = codes_ + first / recipe_.format.elements_per_item();
    if (tile_maxima_.empty()) {
      simd::BlockMaxima(x_.dtype, items, count, encoding_.block, maxima_.data());
    } else {
      std::copy_n(&tile_maxima_[first_block], count / encoding_.block, maxima_.begin());
    }
    EncodeBlocks(items, count, false, codes, scales_ + first_block);
    if (recipe_.nv.four_over_six != FourOverSix::kNo) {
      TakeFoursWhereBetter(items, count, codes, scales_ + first_block);
    }
    for (const int64_t block : redo_) QuantizeBlock(first_block + block);
    redo_.clear();
  }

  void QuantizeBlock(int64_t index) {
    const int block = encoding_.block;
    std::array<float, kLargestBlock> values{};
    std::array<uint8_t, kLargestBlock> codes{};
    WidenToFloat(x_.dtype, x_.data + index * block * x_.item_bytes(), block, values.data());
    const std::span<const float> x(values.data(), block);
    float a = LargestMagnitude(x);
    nonfinite_blocks_ += std::isfinite(a) ? 0 : 1;
    if (!tile_maxima_.empty()) a = ValueOfBits(x_.dtype, tile_maxima_[index]);
    scales_[index] = quantizer_.Quantize(x, a, codes.data());
    if (recipe_.format.elements_per_item() == 1) {
      std::copy_n(codes.begin(), block, codes_ + index * block);
      return;
    }
    for (int i = 0; i < block; i += 2)
      codes_[(index * block + i) / 2] = codes[i] | codes[i + 1] << 4;
  }

  const BlockQuantizer& quantizer_;
  const Recipe& recipe_;
  const Tensor& x_;
  const std::vector<uint32_t>& tile_maxima_;
  uint8_t* codes_;
  uint8_t* scales_;
  simd::Encoding encoding_;
  bool uses_simd_;
  std::vector<Scale> known_;  // by the bits of a 16-bit maximum, of which a tensor has few
  std::array<uint32_t, kChunk / 16> maxima_{};
  std::array<float, kChunk / 16 + simd::kFactorSlack> factors_{};
  std::set<int64_t> redo_;
  int64_t nonfinite_blocks_ = 0;
};

void CheckOption(const char* name, const std::optional<float>& value) {
  if (value && !(*value >= 0 && std::isfinite(*value))) {
    Fail("the {} must be finite and not negative, not {}", name, *value);
  }
}

// Each index of the first dimension under its own global scale.
Quantized QuantizeEach(const Tensor& x, const Recipe& recipe, const std::vector<float>& globals) {
  if (x.rank() < 2 || x.shape[0] != std::ssize(globals) || recipe.nv.hadamard ||
      (x.rank() == 2 && recipe.nv.tile_rows > 1)) {
    Fail("{} global scales do not fit {} under {}", globals.size(), Describe(x), recipe.name);
  }
  const NewTensor codes(CodesDType(recipe.format), CodesShape(recipe.format, x.shape));
  const NewTensor scales(DTypeOf(recipe.format.scale), ScalesShape(recipe.format, x.shape));
  Quantized all = {recipe.format, codes.tensor, scales.tensor};
  for (int64_t i = 0; i < x.shape[0]; ++i) {
    const Quantized one = Quantize(Narrow(x, 0, i, 1), recipe, {.global = globals[i]});
    std::ranges::copy(one.codes.bytes(), codes.data + i * one.codes.byte_count());
    std::ranges::copy(one.scales.bytes(), scales.data + i * one.scales.byte_count());
    all.nonfinite_blocks += one.nonfinite_blocks;
    all.global = one.global;
  }
  if (all.global) all.global->per_matrix = globals;
  return all;
}

}  // namespace

float FiniteAmax(const Tensor& source) {
  CheckDType(source);
  const Tensor x = Contiguous(source);
  const FloatFormat& format = *Info(x.dtype).format;
  const int bytes = x.item_bytes();
  const int64_t count = x.items();
  const int64_t chunks = simd::HasSimd() ? count / kChunk : 0;
  std::vector<uint32_t> by_thread(ThreadCount());
  ParallelRuns(chunks * kChunk, kElementsWorthThread, [&](int64_t first, int64_t end, int thread) {
    uint32_t own = by_thread[thread];
    for (int64_t i = first; i < end; i += kChunk)
      own = std::max(own, simd::FiniteMaximum(x.dtype, x.data + i * bytes, kChunk));
    by_thread[thread] = own;
  });
  uint32_t largest = std::ranges::max(by_thread);
  for (int64_t i = chunks * kChunk; i < count; ++i) {
    const uint32_t size = LoadItem(x.data + i * bytes, bytes) & (SignBit(format) - 1);
    if (size <= MaxFiniteCode(format)) largest = std::max(largest, size);
  }
  return ValueOfBits(x.dtype, largest);
}

Shape Quantized::shape() const {
  Shape shape = codes.shape;
  if (!shape.empty()) shape.back() *= format.elements_per_item();
  return shape;
}

Quantized Quantize(const Tensor& source, const Recipe& recipe, const QuantizeOptions& options) {
  CheckDType(source);
  CheckOption("amax", options.amax);
  CheckOption("global scale", options.global);
  const Tensor x = recipe.nv.hadamard ? HadamardTransform(source) : Contiguous(source);
  const FloatEnvironment environment;
  if (recipe.has_float_scales()) return QuantizeUnderFloatScales(x, recipe, options);
  const BlockFormat& format = recipe.format;
  if (x.rank() == 0 || x.shape.back() % format.block != 0) {
    Fail("{} needs a last dimension that is a multiple of {}, not {}. Pad it with zeros.",
         recipe.name, format.block, Describe(x));
  }
  if (!options.globals.empty()) return QuantizeEach(x, recipe, options.globals);
  const bool needs_amax = recipe.nv.form != GlobalForm::kNone && !options.amax && !options.global;
  std::vector<uint32_t> tile_maxima;
  if (recipe.nv.tile_rows > 1) tile_maxima = TileMaxima(x, format.block, recipe.nv.tile_rows);
  const BlockQuantizer quantizer(recipe, *Info(x.dtype).format,
                                 needs_amax ? AmaxFrom(tile_maxima, x) : options.amax.value_or(0),
                                 options.global);
  const NewTensor codes(CodesDType(format), CodesShape(format, x.shape));
  const NewTensor scales(DTypeOf(format.scale), ScalesShape(format, x.shape));

  std::vector<std::unique_ptr<ChunkQuantizer>> workers(ThreadCount());
  ParallelRuns(x.items(), kElementsWorthThread, [&](int64_t first, int64_t end, int thread) {
    std::unique_ptr<ChunkQuantizer>& worker = workers[thread];
    if (!worker)
      worker = std::make_unique<ChunkQuantizer>(quantizer, x, tile_maxima, codes.data, scales.data);
    for (int64_t i = first; i < end; i += kChunk) worker->Quantize(i, std::min(kChunk, end - i));
  });
  int64_t nonfinite = 0;
  for (const auto& worker : workers) nonfinite += worker ? worker->nonfinite_blocks() : 0;
  return {format, codes.tensor, scales.tensor, quantizer.global(), nonfinite};
}

DType CodesDType(const BlockFormat& format) {
  return format.element == kE2M1 ? DType::kU8 : DTypeOf(format.element);
}

Shape CodesShape(const BlockFormat& format, Shape shape) {
  shape.back() /= format.elements_per_item();
  return shape;
}

Shape ScalesShape(const BlockFormat& format, Shape shape) {
  shape.back() /= format.block;
  return shape;
}

Tensor HadamardTransform(const Tensor& source) {
  constexpr int kSize = 16;
  constexpr std::string_view kSigns = "+++-+------+-+--";
  CheckDType(source);
  if (source.rank() < 2 || source.shape.end()[-2] % kSize != 0) {
    Fail("the Hadamard transform needs a matrix with a multiple of 16 rows, not {}",
         Describe(source));
  }
  const Tensor x = Contiguous(Transposed(source));
  const FloatFormat& format = *Info(x.dtype).format;
  const int bytes = x.item_bytes();
  const NewTensor result(x.dtype, x.shape);
  ParallelRuns(x.items(), kElementsWorthThread, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t first = begin; first < end; first += kSize) {
      std::array<float, kSize> v{};
      WidenToFloat(x.dtype, x.data + first * bytes, kSize, v.data());
      std::array<double, kSize> w{};
      for (int i = 0; i < kSize; ++i) w[i] = (kSigns[i] == '+' ? 0.25 : -0.25) * v[i];
      for (int bit = 1; bit < kSize; bit *= 2) {
        for (int i = 0; i < kSize; ++i) {
          if ((i & bit) != 0) continue;
          const double sum = w[i] + w[i | bit];
          w[i | bit] = w[i] - w[i | bit];
          w[i] = sum;
        }
      }
      // A matrix product starts from +0, so its sums are never -0.
      for (int i = 0; i < kSize; ++i) {
        const auto sum = static_cast<float>(w[i] + 0.0);
        StoreItem(result.data + (first + i) * bytes, bytes,
                  x.dtype == DType::kBf16 ? Encode(kBf16, sum) : Encode(format, sum));
      }
    }
  });
  return result.tensor;
}

}  // namespace fpemu
