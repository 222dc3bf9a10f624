// Algorithm G on the tensor cores of older GPUs. The 16 products of a group share their scales, so
// their sum has at most 20 bits, and any matrix unit gives it exactly.
#include "engine/tile_kernel.cuh"
#include "rows.cuh"

namespace fpemu::cuda {
namespace {

constexpr int kGroups = kUsualStep / kGroupSize;

// In moderate rows, every term and every accumulator is a multiple of 2^-82 and below 2^110. So
// E_min, subnormals and overflow play no part.
constexpr int kLowestLead = -90;
constexpr int kGridBits = 35;

// One step for one output. Exponents stay where an f32 has them, so that a power of two costs one
// subtraction; the sum of the bits below them is too small to carry that far.
__device__ float AlignedStep(float c, const float (&terms)[kGroups], const uint4& a,
                             const uint4& b) {
  constexpr int kOne = 127 << 23;
  constexpr int kField = 0xFF << 23;
  int lead = max((__float_as_int(c) & kField) - kOne, kLowestLead * (1 << 23));
#pragma unroll
  for (int g = 0; g < kGroups; ++g) {
    // Spelled out, because the compiler takes seven instructions where two will do.
    asm("{ .reg .pred live; .reg .b32 x;\n"
        "and.b32 x, %1, %3; setp.ne.b32 live, x, 0; add.s32 x, %2, %3; @live max.s32 %0, %0, x; }"
        : "+r"(lead)
        : "r"(Word(a, g) & 0xFFFF), "r"(Word(a, g)), "r"(Word(b, g)));
  }
  const int grid = (lead & ~0x7FFFFF) - (kGridBits << 23);
  const float to_grid = __int_as_float(kOne - grid);
  long long sum = __float2ll_rz(c * to_grid);
#pragma unroll
  for (const float term : terms) sum += __float2ll_rz(term * to_grid);
  return __ll2float_rz(sum) * __int_as_float(kOne + grid);
}

class Aligned {
 public:
  static constexpr int kBlocks = 2;
  static constexpr bool kTakesUnproven = true;
  static constexpr bool kWgmma = false;

  __device__ Aligned(const TileJob& job, const Lane& lane, uint32_t /*wanted*/)
      : job_(job), lane_(lane) {
#pragma unroll 4
    for (int i = 0; i < kLaneOutputs; ++i) {
      const RowSize a = job.a.sizes[lane.LineOfA(job, i)];
      const RowSize b = job.b.sizes[lane.LineOfB(job, i)];
      if (!a.is_moderate() || !b.is_moderate()) hopeless |= 1U << i;
      if (a.has_nan || b.has_nan) nans_ |= 1U << i;
    }
  }

  __device__ void Begin(int /*segment*/) {
#pragma unroll
    for (float& sum : sums_) sum = 0;
  }

  __device__ void Add(const Stage& stage, int index) {
    const auto groups = [&](const WideOperand& from, int64_t line) {
      return __ldg(reinterpret_cast<const uint4*>(from.groups) + line * (from.pitch / kStageBytes) +
                   index);
    };
    const uint4 of_a[] = {groups(job_.a, lane_.LineOfA(job_, 0)),
                          groups(job_.a, lane_.LineOfA(job_, 2))};
    stage.ForEachFragment<true>([&](int f, auto multiply) {
      const uint4 of_b[] = {groups(job_.b, lane_.LineOfB(job_, 4 * f)),
                            groups(job_.b, lane_.LineOfB(job_, 4 * f + 1))};
      float4 by_group[kGroups] = {};
#pragma unroll
      for (int g = 0; g < kGroups; ++g) multiply(by_group[g], g);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float terms[] = {Part(by_group[0], i), Part(by_group[1], i), Part(by_group[2], i),
                               Part(by_group[3], i)};
        sums_[4 * f + i] = AlignedStep(sums_[4 * f + i], terms, of_a[i / 2], of_b[i % 2]);
      }
    });
  }

  __device__ void End(int /*segment*/, float (&partials)[kLaneOutputs]) const {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i)
      partials[i] = (nans_ >> i & 1) != 0 ? __uint_as_float(0x7FFFFFFF) : sums_[i];
  }

  uint32_t hopeless = 0;

 private:
  const TileJob& job_;
  Lane lane_;
  uint32_t nans_ = 0;  // outputs with a NaN scale, which integers do not carry
  float sums_[kLaneOutputs];
};

}  // namespace

void AlignedSums(const TileJob& job, cudaStream_t stream) { LaunchTiles<Aligned>(job, stream); }

}  // namespace fpemu::cuda
