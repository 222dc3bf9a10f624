// A small FP4 kernel in plain loops, with a place to plant each kind of bug. It shares nothing with
// the diagnosis: its decoders and layouts are written out here.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "fpemu/emu/generate.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::testing {

inline int RoundUp(int x, int to) { return (x + to - 1) / to * to; }

// A layout by its closed form.
struct Tiling {
  std::string name;
  int row_multiple;
  int column_multiple;
  int (*offset)(int r, int c, int padded_columns);

  int Size(int rows, int columns) const {
    return RoundUp(rows, row_multiple) * RoundUp(columns, column_multiple);
  }
  int At(int r, int c, int columns) const {
    return offset(r, c, RoundUp(columns, column_multiple));
  }
};

inline const Tiling kLinear = {"linear", 1, 1, [](int r, int c, int p) { return r * p + c; }};
inline const Tiling kBlocked = {"blocked_128x4", 128, 4, [](int r, int c, int p) {
                                  return r / 128 * 128 * p + c / 4 * 512 + r % 32 * 16 +
                                         r / 32 % 4 * 4 + c % 4;
                                }};
inline const Tiling kEightByFour = {"flashinfer_8x4", 8, 4, [](int r, int c, int p) {
                                      return r / 8 * 8 * p + c / 4 * 32 + r % 8 * 4 + c % 4;
                                    }};
inline const Tiling kAiterScale = {"aiter_scale", 256, 8, [](int r, int c, int p) {
                                     return r / 32 * 32 * p + c / 8 * 256 + c % 4 * 64 +
                                            r % 16 * 4 + c / 4 % 2 * 2 + r / 16 % 2;
                                   }};
inline const Tiling kAiterData = {"aiter_data_16x16", 16, 32, [](int r, int c, int p) {
                                    return r / 16 * 16 * p + c / 16 * 256 + r % 16 * 16 + c % 16;
                                  }};

// A batch of byte matrices in memory.
struct Buffer {
  int rows = 0;
  int columns = 0;
  const Tiling* stored = &kLinear;
  std::vector<uint8_t> bytes;
  // Where the kernel looks, within the whole buffer. What lies beyond it is garbage.
  std::function<int(int batch, int r, int c)> address;

  int size() const { return stored->Size(rows, columns); }
  uint8_t& At(int batch, int r, int c) { return bytes[batch * size() + stored->At(r, c, columns)]; }
  uint8_t Read(int batch, int r, int c) const {
    const size_t offset =
        address ? address(batch, r, c) : batch * size() + stored->At(r, c, columns);
    return offset < bytes.size() ? bytes[offset] : 0x30 + offset % 13;
  }
};

struct Side {
  Buffer data;
  Buffer scales;
  std::function<int(int k)> element = [](int k) { return k; };
  std::function<int(int k)> scale_position = [](int k) { return k; };
  std::function<double(int code, double value)> element_value = [](int, double value) {
    return value;
  };
  std::function<double(int code, double value)> scale_value = [](int, double value) {
    return value;
  };
};

struct Kernel {
  int batch = 1;
  int m = 0;
  int n = 0;
  int k = 0;
  bool nvfp4 = true;
  std::string profile = "gaussian";
  FloatFormat out = kF32;
  std::vector<Side> sides;  // A, B, and for a dual GEMM B2
  std::string recipe;       // if A is quantized on the way: what the case says...
  std::string used_recipe;  // ...and what the kernel does
  Tensor source;
  std::vector<float> alpha;  // none, one, or one for each column
  float alpha1 = 0;          // with alpha2, unless zero
  float alpha2 = 0;
  bool oai = false;  // the case's activation

  // Honest ways to miss the exact sum: a factor folded into A and taken out at the end, and
  // additions that truncate.
  float folded = 1;
  bool truncates = false;

  // What bugs change.
  int depth = 0;
  bool zero_data_past_k = false;
  std::function<double(int k)> weight = [](int) { return 1.0; };
  std::function<std::pair<int, int>(int branch, int row, bool scales)> row_of =
      [](int branch, int row, bool) { return std::pair(branch, row); };
  std::function<float(float alpha, int which, int column)> alpha_used = [](float alpha, int, int) {
    return alpha;
  };
  bool clamps = true;
  bool shifts = true;
  bool slopes = true;
  int slice = 0;
  FloatFormat partial = kF32;
  FloatFormat total = kF32;
  Rounding cast = Rounding::kNearestEven;
  std::function<float(int batch, int r, int c, float value)> store =
      [](int, int, int, float value) { return value; };

  bool dual() const { return sides.size() == 3; }
  int block() const { return nvfp4 ? 16 : 32; }

  // Fills the buffers, whose layouts are chosen already.
  void Fill(uint64_t seed) {
    Settings settings(Metadata{{"b_format", nvfp4 ? "nvfp4" : "mxfp4"}});
    if (!recipe.empty()) settings.Set("a_recipe", recipe);
    const Case made = Generate({batch, m, n, k, profile, seed, dual(), settings});
    source = made.tensors.at("a");
    for (size_t i = 0; i < sides.size(); ++i) {
      const std::string name = NameOf(i);
      const bool quantizes = i == 0 && !recipe.empty();
      const Quantized own = quantizes ? Quantize(source, FindRecipe(used_recipe)) : Quantized{};
      Lay(quantizes ? own.codes : made.tensors.at(name), i == 0 ? m : n, k / 2, sides[i].data);
      Lay(quantizes ? own.scales : made.tensors.at("sf" + name), i == 0 ? m : n, k / block(),
          sides[i].scales);
    }
    depth = k;
  }

  // The case, without `out`. Call it before a bug rewrites the kernel's own copy of a buffer.
  Case Inputs() const {
    Case input;
    for (size_t i = recipe.empty() ? 0 : 1; i < sides.size(); ++i) {
      const std::string side = i == 0 ? "a" : "b";
      input.tensors[NameOf(i)] = Stored(sides[i].data, DType::kU8);
      input.tensors["sf" + NameOf(i)] =
          Stored(sides[i].scales, nvfp4 ? DType::kE4M3 : DType::kE8M0);
      input.settings.Set(side + "_layout", sides[i].data.stored->name)
          .Set("sf" + side + "_layout", sides[i].scales.stored->name);
      input.settings.Set(side + "_format", nvfp4 ? "nvfp4" : "mxfp4");
    }
    if (!recipe.empty()) {
      input.tensors["a"] = source;
      input.settings.Set("a_recipe", recipe);
    }
    if (!alpha.empty())
      input.tensors["alpha"] = CopyTensor(DType::kF32, {std::ssize(alpha)}, alpha);
    if (alpha1 != 0) input.tensors["alpha1"] = CopyTensor(DType::kF32, {}, std::vector{alpha1});
    if (alpha1 != 0) input.tensors["alpha2"] = CopyTensor(DType::kF32, {}, std::vector{alpha2});
    if (oai) input.settings.Set("activation", "swiglu_oai");
    return input;
  }

  Tensor Run() const {
    const NewTensor result(DTypeOf(out), {batch, m, n});
    for (int l = 0; l < batch; ++l) {
      std::vector<std::vector<std::vector<float>>> rows(sides.size());
      for (size_t i = 0; i < sides.size(); ++i) {
        for (int r = 0; r < (i == 0 ? m : n); ++r)
          rows[i].push_back(Row(static_cast<int>(i), l, r));
      }
      for (int i = 0; i < m * n; ++i) {
        const int c = i % n;
        float value = Sum(rows[0][i / n], rows[1][c]);
        if (dual()) {
          value =
              Gated(alpha_used(alpha1 == 0 ? 1 : alpha1, 1, c) * value,
                    alpha_used(alpha1 == 0 ? 1 : alpha2, 2, c) * Sum(rows[0][i / n], rows[2][c]));
        }
        value = store(l, i / n, c,
                      alpha_used(alpha.empty() ? 1 : alpha[c % alpha.size()], 0, c) * value);
        const int bytes = CodeBits(out) / 8;
        StoreItem(
            result.data + (l * m * n + i) * bytes, bytes,
            Encode(out, value, cast,
                   cast == Rounding::kTowardZero && std::isfinite(value) ? Overflow::kSaturate
                                                                         : Overflow::kToSpecial));
      }
    }
    return result.tensor;
  }

 private:
  std::string NameOf(size_t side) const {
    return side == 0 ? "a" : dual() ? "b" + std::to_string(side) : "b";
  }

  void Lay(const Tensor& matrix, int rows, int columns, Buffer& buffer) const {
    buffer.rows = rows;
    buffer.columns = columns;
    buffer.bytes.assign(batch * buffer.size(), 0);
    for (int i = 0; i < batch * rows * columns; ++i)
      buffer.At(i / columns / rows, i / columns % rows, i % columns) = matrix.data[i];
  }

  Tensor Stored(const Buffer& buffer, DType dtype) const {
    return CopyTensor(dtype,
                      buffer.stored == &kLinear ? Shape{batch, buffer.rows, buffer.columns}
                                                : Shape{batch * buffer.size()},
                      buffer.bytes);
  }

  std::vector<float> Row(int side, int l, int r) const {
    static constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const auto [data_side, data_row] = side == 0 ? std::pair(-1, r) : row_of(side - 1, r, false);
    const auto [scale_side, scale_row] = side == 0 ? std::pair(-1, r) : row_of(side - 1, r, true);
    const Side& own = sides[side];
    std::vector<float> values(depth);
    for (int i = 0; i < depth; ++i) {
      const int at = own.element(i);
      const int code =
          i >= k && zero_data_past_k
              ? 0
              : sides[data_side + 1].data.Read(l, data_row, at / 2) >> (at % 2 * 4) & 15;
      const int byte =
          sides[scale_side + 1].scales.Read(l, scale_row, own.scale_position(i) / block());
      const int low = byte & 127;
      double scale = !nvfp4    ? std::ldexp(1, byte - 127)
                     : low < 8 ? std::ldexp(low, -9)
                               : std::ldexp(8 + low % 8, low / 8 - 10);
      if (nvfp4 ? low == 127 : byte == 255) scale = std::nan("");
      const double value =
          own.element_value(code, code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8]) *
          own.scale_value(byte, scale);
      values[i] = static_cast<float>(side == 0 ? value * weight(i) * folded : value);
    }
    return values;
  }

  // Eight interleaved f32 accumulators: a correct order that is none of fpemu's.
  float Sum(const std::vector<float>& a, const std::vector<float>& b) const {
    float sum = 0;
    const int length = slice == 0 ? depth : slice;
    for (int first = 0; first < depth; first += length) {
      float lanes[8] = {};
      for (int i = first; i < std::min(depth, first + length); i += 8) {
        for (int j = 0; j < 8; ++j) {
          const auto bits = std::bit_cast<uint64_t>(lanes[j] + double{a[i + j]} * b[i + j]);
          lanes[j] = static_cast<float>(std::bit_cast<double>(truncates ? bits >> 29 << 29 : bits));
        }
      }
      float part = 0;
      for (const float lane : lanes) part += lane;
      part /= folded;
      sum = static_cast<float>(Decode(
          total, Encode(total, sum + static_cast<float>(Decode(partial, Encode(partial, part))))));
    }
    return sum;
  }

  float Gated(float gate, float up) const {
    if (oai && clamps && !std::isnan(gate) && !std::isnan(up)) {
      gate = std::min(gate, 7.0F);
      up = std::clamp(up, -7.0F, 7.0F);
    }
    return gate / (1 + std::exp(-(oai && slopes ? 1.702F : 1) * gate)) *
           (oai && shifts ? up + 1 : up);
  }
};

}  // namespace fpemu::testing
