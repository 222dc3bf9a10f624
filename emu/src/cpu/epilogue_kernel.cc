// The epilogue on vectors, operation for operation as epilogue.h has it.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/epilogue_kernel.cc"
#include <hwy/foreach_target.h>

#include "cpu/kernel.h"
#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace fpemu::cpu::HWY_NAMESPACE {
namespace {

#if FPEMU_HAS_SIMD

HWY_INLINE Floats ExpLanes(Floats x) {
  // exp(x) is already zero at -104 and infinite at 89, so x is clamped to that range. A NaN becomes
  // 89, but still reaches the result through the numerator in GateLanes.
  x = IfThenElse(x < Set(kFloat, 89), IfThenElse(x < Set(kFloat, -104), Set(kFloat, -104), x),
                 Set(kFloat, 89));
  const auto half = [&](int i) HWY_ATTR {
    const Doubles wide = Widen(x, i);
    const Doubles n = Floor(wide * Set(kDouble, kLog2E) + Set(kDouble, 200.5)) - Set(kDouble, 200);
    const Doubles r = (wide - n * Set(kDouble, kLn2High)) - n * Set(kDouble, kLn2Low);
    const Doubles s = r * r;
    Doubles even = Set(kDouble, InverseFactorial(12));
    Doubles odd = Set(kDouble, InverseFactorial(13));
#pragma GCC unroll 5
    for (int power = 10; power >= 2; power -= 2) {
      even = Set(kDouble, InverseFactorial(power)) + s * even;
      odd = Set(kDouble, InverseFactorial(power + 1)) + s * odd;
    }
    const auto scale = hn::ShiftLeft<52>(BitCast(kI64, n + Set(kDouble, 0x1p52 + 1023)));
    return (Set(kDouble, 1) + (r + s * (even + r * odd))) * BitCast(kDouble, scale);
  };
  return Narrow(half(0), half(1));
}

HWY_INLINE Floats GateLanes(const Activation& activation, Floats gate, Floats up) {
  const Floats limit = Set(kFloat, activation.limit);
  gate = IfThenElse(gate > limit, limit, gate);
  up = IfThenElse(up > limit, limit, IfThenElse(up < Neg(limit), Neg(limit), up));
  if (activation.shift != 0) up = up + Set(kFloat, activation.shift);
  return gate / (Set(kFloat, 1) + ExpLanes(Neg(Set(kFloat, activation.slope) * gate))) * up;
}

HWY_INLINE Ints CastLanes(const FloatFormat& format, Rounding rounding, Floats value) {
  const Ints bits = BitCast(kI32, value);
  const Ints magnitude = BitCast(kI32, Abs(value));
  const Ints infinity = Set(kI32, 0x7F800000);
  const int dropped = 23 - format.mantissa_bits;
  Ints code = bits;
  if (dropped > 0) {
    const bool nearest = rounding == Rounding::kNearestEven;
    code = magnitude - Set(kI32, (127 - format.bias) << 23);
    if (nearest)
      code = code + Set(kI32, (1 << (dropped - 1)) - 1) +
             And(ShiftRightSame(code, dropped), Set(kI32, 1));
    code = ShiftRightSame(code, dropped);
    if (format == kF16) {
      const Floats units = Abs(value) * Set(kFloat, 0x1p24F);
      code = IfThenElse(RebindMask(kI32, units < Set(kFloat, 1024)),
                        CutToInts(nearest ? hn::Round(units) : units), code);
    }
    const Ints overflow = Set(kI32, static_cast<int32_t>(OverflowCode(format, false)));
    code = IfThenElse(magnitude < infinity, Min(code, nearest ? overflow : overflow - Set(kI32, 1)),
                      overflow);
    code = Or(code, And(hn::ShiftRight<16>(bits), Set(kI32, 0x8000)));
  }
  return IfThenElse(magnitude > infinity, Set(kI32, static_cast<int32_t>(NanCode(format))), code);
}

void FinishLanes(const Epilogue& given, const EpilogueLine& line, int64_t count, uint32_t* codes) {
  const Epilogue epilogue = given;  // so that stores cannot alias it
  for (int64_t i = 0; i < count; i += kLanes) {
    const auto load = [&](const float* values) HWY_ATTR { return Load(kFloat, values + i); };
    Floats value = load(line.sum);
    if (epilogue.dual)
      value = GateLanes(epilogue.activation, load(line.alpha1) * value,
                        load(line.alpha2) * load(line.sum2));
    value = epilogue.fused ? Fused(load(line.alpha), value, load(line.bias))
                           : load(line.alpha) * value + load(line.bias);
    Store(BitCast(kU32, CastLanes(epilogue.output, epilogue.rounding, value)), kU32, codes + i);
  }
}
#else
void FinishLanes(const Epilogue& epilogue, const EpilogueLine& line, int64_t count,
                 uint32_t* codes) {
  for (int64_t i = 0; i < count; ++i) {
    codes[i] = Finish(epilogue, {line.sum[i], line.sum2[i], line.alpha1[i], line.alpha2[i],
                                 line.alpha[i], line.bias[i]});
  }
}
#endif

void PromoteLanes(const Promotion& given, const float* partials, float scale_a,
                  const float* scales_b, int64_t count, float* totals) {
  const Promotion promotion = given;  // so that stores cannot alias it
  int64_t i = 0;
#if FPEMU_HAS_SIMD
  for (const Floats a = Set(kFloat, scale_a); i + kLanes <= count; i += kLanes) {
    const Floats b = LoadU(kFloat, scales_b + i);
    const Floats total = LoadU(kFloat, totals + i);
    Floats partial = LoadU(kFloat, partials + i);
    Floats last = a * b;
    if (promotion.order != ScaleOrder::kProduct) {
      partial = partial * (promotion.order == ScaleOrder::kAFirst ? a : b);
      last = promotion.order == ScaleOrder::kAFirst ? b : a;
    }
    StoreU(promotion.fused ? Fused(partial, last, total) : partial * last + total, kFloat,
           totals + i);
  }
#endif
  for (; i < count; ++i) totals[i] = promotion.Add(totals[i], partials[i], scale_a, scales_b[i]);
}

}  // namespace
}  // namespace fpemu::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace fpemu::cpu {

HWY_EXPORT(FinishLanes);
HWY_EXPORT(PromoteLanes);

void PromoteLine(const Promotion& promotion, const float* partials, float scale_a,
                 const float* scales_b, int64_t count, float* totals) {
  HWY_DYNAMIC_DISPATCH(PromoteLanes)(promotion, partials, scale_a, scales_b, count, totals);
}

void FinishLine(const Epilogue& epilogue, const EpilogueLine& line, int64_t count,
                uint32_t* codes) {
  HWY_DYNAMIC_DISPATCH(FinishLanes)(epilogue, line, count, codes);
}

}  // namespace fpemu::cpu
#endif
