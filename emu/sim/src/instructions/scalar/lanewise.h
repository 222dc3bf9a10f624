// Instructions in which each thread turns its own operands into one result.
#pragma once

#include <array>
#include <cmath>
#include <utility>

#include "machine/warp.h"

namespace fpemu::sim {

inline float AsFloat(uint64_t word) { return std::bit_cast<float>(static_cast<uint32_t>(word)); }
// A card has one NaN.
inline uint64_t BitsOf(float value) {
  return std::isnan(value) ? NanCode(kF32) : std::bit_cast<uint32_t>(value);
}

// Compilers pack defined and undefined parts into one register, and use only the former later. So
// an instruction that packs bits is undefined only if all its operands are. Any other is if one is.
enum class Spreads : uint8_t { kFromAny, kFromAll };

inline Taint TaintOf(const Warp& warp, std::span<const Slot> slots,
                     Spreads spreads = Spreads::kFromAny) {
  Taint taint = warp.TaintOf(slots.front());
  for (const Slot slot : slots.subspan(1)) {
    const Taint own = warp.TaintOf(slot);
    taint =
        spreads == Spreads::kFromAny ? taint | own : Taint{taint.lanes & own.lanes, taint.origin};
  }
  return taint;
}

// Loops over lanes are several times faster with AVX2, so they are compiled for it too.
template <typename Run>
Operation Vectorized(Run run) {
#ifdef __x86_64__
  struct WithAvx2 {
    [[gnu::target("avx2,fma,bmi2"), gnu::flatten]] void operator()(Warp& warp, Lanes lanes) const {
      run(warp, lanes);
    }
    Run run;
  };
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2"))
    return WithAvx2{run};
#endif
  return run;
}

template <size_t N, typename Compute>
Operation Lanewise(Slot out, const std::array<Slot, N>& ins, Compute compute,
                   Spreads spreads = Spreads::kFromAny) {
  return Vectorized([=](Warp& warp, Lanes lanes) {
    warp.Define(out, lanes, TaintOf(warp, ins, spreads));
    [&]<size_t... I>(std::index_sequence<I...>) {
      const std::array<const uint64_t*, N> in = {warp[ins[I]]...};
      std::array<uint64_t, kWarpSize> results;
      for (int lane = 0; lane < kWarpSize; ++lane) results[lane] = compute(in[I][lane]...);
      warp.Store(out, lanes, results);
    }
    (std::make_index_sequence<N>());
  });
}

// For the usual form: the result first, and then N operands.
template <size_t N, typename Compute>
Operation Lanewise(const Decoder& d, const Type* type, Compute compute,
                   Spreads spreads = Spreads::kFromAny) {
  if (d.operands() != N + 1) d.Refuse("it has the wrong number of operands");
  std::array<Slot, N> ins;
  for (size_t i = 0; i < N; ++i) ins[i] = d.In(i + 1, type);
  return Lanewise(d.Out(), ins, compute, spreads);
}

// `compute` gets each element of a packed pair in turn, in the low bits of its arguments.
template <typename Compute>
auto OnBothHalves(int bits, Compute compute) {
  return [=](auto... words) -> uint64_t {
    return Low(compute(words...), bits) | static_cast<uint64_t>(compute(words >> bits...)) << bits;
  };
}

// One copy of the loop for all the instructions that are rare or slow anyway.
using Slowly = std::function<uint64_t(uint64_t, uint64_t, uint64_t)>;
// The instruction has from 1 to 3 operands, and the arguments beyond those repeat the first.
Operation Elementwise(const Decoder& d, const Type& type, const Slowly& compute, size_t operands);

// Of `setp` and `set`, for any type.
Operation DecodeComparison(Decoder& d);
Operation DecodeConversion(Decoder& d);

}  // namespace fpemu::sim
