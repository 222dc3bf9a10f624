// True sums, held in doubles. They give the unit `exact`, and any unit wherever its alignment cuts
// nothing. RowSize in jobs.h explains spreads and quanta.
#include <cuda_fp16.h>

#include "engine/tile_kernel.cuh"

namespace fpemu::cuda {
namespace {

__device__ double Widened(Storage storage, uint32_t pair, int half) {
  const uint32_t code = half == 0 ? pair & 0xFFFF : pair >> 16;
  return storage == Storage::kF16 ? __half2float(__ushort_as_half(code))
                                  : __uint_as_float(code << 16);
}

// ---- Rounding a sum that doubles may not hold

// x + y, rounded once to f32. Of the two doubles around a true sum, the odd one is never a tie.
__device__ uint32_t RoundedSum(double x, double y) {
  const double down = __dadd_rd(x, y);
  return __float_as_uint(
      static_cast<float>((__double2loint(down) & 1) != 0 ? down : __dadd_ru(x, y)));
}

// The f32 that base + rest rounds to for each rest from `low` to `high`, or else kUnproven.
__device__ uint32_t RoundedIfClear(double base, double low, double high) {
  const uint32_t code = RoundedSum(base, low);
  return code == RoundedSum(base, high) ? code : kUnproven;
}

// The whole warp sums one output again. Each product is split into a multiple of a coarse grid and
// a rest. The multiples add up exactly, and the rests are so small that their errors hardly ever
// matter.
__device__ uint32_t SumInTwoParts(const TileJob& job, int64_t line_of_a, int64_t line_of_b,
                                  int segment, float acc) {
  const RowSize& a = job.a.sizes[line_of_a];
  const RowSize& b = job.b.sizes[line_of_b];
  const double bound = double{a.norm} * b.norm;
  if (!(bound < 0x1p300)) return kUnproven;
  const double grid = PowerOfTwo((__double2hiint(bound) >> 20) - 1023 - 49);
  const double rounder = 0x1.8p52 * grid;
  const int positions = job.order.segment_positions;
  const auto words = [&](const WideOperand& from, int64_t line) {
    return reinterpret_cast<const uint4*>(from.values + line * from.pitch) +
           segment * (positions / 8);
  };
  double multiples = 0;
  double rests = 0;
#pragma unroll 4
  for (int i = threadIdx.x % 32; i < positions / 8; i += 32) {
    const uint4 x = words(job.a, line_of_a)[i];
    const uint4 y = words(job.b, line_of_b)[i];
    const uint2 pairs[] = {{x.x, y.x}, {x.y, y.y}, {x.z, y.z}, {x.w, y.w}};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const double product = Widened(job.a.storage, pairs[j / 2].x, j % 2) *
                             Widened(job.b.storage, pairs[j / 2].y, j % 2);
      const double multiple = product + rounder - rounder;
      multiples += multiple;
      rests += product - multiple;
    }
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    multiples += __shfl_xor_sync(~0U, multiples, distance);
    rests += __shfl_xor_sync(~0U, rests, distance);
  }
  const double most_rests = positions * grid;
  const double error =
      most_rests < 0x1p53 * a.quantum * b.quantum ? 0 : positions * 0x1p-52 * most_rests;
  return RoundedIfClear(multiples, __dadd_rd(__dadd_rd(rests, -error), acc),
                        __dadd_ru(__dadd_ru(rests, error), acc));
}

// The bits of acc + sum for a lane's output number i, or kUnproven. All lanes call this together.
__device__ __noinline__ uint32_t Settle(const TileJob& job, Lane lane, int i, int segment,
                                        double sum, bool wanted) {
  const int64_t line_of_a = lane.LineOfA(job, i);
  const int64_t line_of_b = lane.LineOfB(job, i);
  const RowSize& a = job.a.sizes[line_of_a];
  const RowSize& b = job.b.sizes[line_of_b];
  const float acc = StartsFromAcc(job, segment) ? lane.Acc(job, i) : 0;
  // Each addition errs by at most 2^-52 of a partial sum, however the tensor core rounds.
  const double error = fminf(a.norm, b.norm) == 0 || __fmul_ru(a.spread, b.spread) < 0x1p53F
                           ? 0
                           : job.order.segment_positions * 0x1p-52 * a.norm * b.norm;
  uint32_t code = error == 0 ? RoundedSum(acc, sum)
                             : RoundedIfClear(acc, __dadd_rd(sum, -error), __dadd_ru(sum, error));
  if (!isfinite(sum + acc))
    code = isnan(sum + acc) ? 0x7FFFFFFF : __float_as_uint(static_cast<float>(sum + acc));
  for (uint32_t doubts = __ballot_sync(~0U, wanted && code == kUnproven); doubts != 0;
       doubts &= doubts - 1) {
    const int owner = __ffs(doubts) - 1;
    const uint32_t again =
        SumInTwoParts(job, __shfl_sync(~0U, line_of_a, owner), __shfl_sync(~0U, line_of_b, owner),
                      segment, __shfl_sync(~0U, acc, owner));
    if (threadIdx.x % 32 == owner) code = again;
  }
  return code;
}

// ---- The methods

class TrueSums {
 public:
  static constexpr int kBlocks = 2;
  static constexpr bool kTakesUnproven = false;
  static constexpr bool kWgmma = false;

  __device__ TrueSums(const TileJob& job, const Lane& lane, uint32_t wanted, bool in_groups)
      : job_(job), lane_(lane), wanted_(wanted) {
    const bool is_exact = job.datapath.algorithm == Algorithm::kExact;
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      const RowSize a = job.a.sizes[lane.LineOfA(job, i)];
      const RowSize b = job.b.sizes[lane.LineOfB(job, i)];
      const float spread = __fmul_ru(a.spread, b.spread);
      const bool fits = is_exact && !in_groups ? !a.is_rounded && !b.is_rounded
                                               : a.is_moderate() && b.is_moderate();
      const bool provable = fits && (is_exact || spread < job.most_spread);
      hopeless |= provable ? 0 : 1U << i;
      may_round_ |= spread < 0x1p53F ? 0 : 1U << i;
      largest_bound_ = fmaxf(largest_bound_, __fmul_ru(a.norm, b.norm));
      whole_steps_ &= !provable || __fmul_ru(a.step_spread, b.step_spread) < 0x1p24F;
      finite_columns_ &= !b.has_nan && !b.has_infinity;
    }
    finite_columns_ = __all_sync(~0U, finite_columns_);
    whole_steps_ = __all_sync(~0U, whole_steps_);
  }

  __device__ void Begin(int /*segment*/) {
#pragma unroll
    for (double& sum : sums_) sum = 0;
  }

  __device__ void End(int segment, float (&partials)[kLaneOutputs]) {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) partials[i] = static_cast<float>(sums_[i]);
    uint32_t open = wanted_ & ~hopeless;
    if (!StartsFromAcc(job_, segment)) open &= may_round_ == 0 ? 0 : may_round_ & Doubtful();
    const uint32_t open_in_warp = __reduce_or_sync(~0U, open);
    if (open_in_warp == 0) return;
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      if ((open_in_warp >> i & 1) == 0) continue;
      const bool is_open = (open >> i & 1) != 0;
      const uint32_t code = Settle(job_, lane_, i, segment, sums_[i], is_open);
      if (is_open) partials[i] = __uint_as_float(code);
      if (is_open && code == kUnproven) hopeless |= 1U << i;
    }
  }

  uint32_t hopeless = 0;

 protected:
  // The outputs that the error of the lane's largest rows could move to another f32.
  __device__ uint32_t Doubtful() const {
    // A partial sum is at most one between two stages, plus the sizes of a stage's products.
    const double between = fmin(largest_sum_, double{largest_bound_});
    const double error =
        0x1p-52 * (job_.order.segment_positions * between + kStageBytes * double{largest_bound_});
    uint32_t doubtful = 0;
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      const auto low = static_cast<float>(__dadd_rd(sums_[i], -error));
      const auto high = static_cast<float>(__dadd_ru(sums_[i], error));
      doubtful |= __float_as_uint(low) == __float_as_uint(high) && low == high ? 0 : 1U << i;
    }
    return doubtful;
  }

  const TileJob& job_;
  Lane lane_;
  uint32_t wanted_;
  uint32_t may_round_ = 0;      // outputs whose sums doubles may not hold
  bool whole_steps_ = true;     // f32 holds the sum of each 64 products, for all the warp's outputs
  bool finite_columns_ = true;  // of all the warp's outputs
  float largest_bound_ = 0;
  double largest_sum_ = std::numeric_limits<double>::infinity();  // between two stages
  double sums_[kLaneOutputs];
};

// For FP4. The 16 products of a group share their scales, so their sum has at most 20 bits, and any
// matrix unit gives it exactly.
struct InGroups : TrueSums {
  __device__ InGroups(const TileJob& job, const Lane& lane, uint32_t wanted)
      : TrueSums(job, lane, wanted, true) {}

  __device__ void Add(const Stage& stage, int index) {
    if (whole_steps_) {
      AddRuns<4>(stage);
    } else {
      AddRuns<1>(stage);
    }
    // A step of 96 takes two stages.
    if (!job_.cuts || (job_.order.step > kUsualStep && index % 2 == 0)) return;
#pragma unroll
    for (double& sum : sums_)
      sum = __hiloint2double(__double2hiint(sum), __double2loint(sum) & 0xE0000000);
  }

  template <int Groups>
  __device__ void AddRuns(const Stage& stage) {
    stage.ForEachFragment<true>([&](int f, auto multiply) {
#pragma unroll
      for (int first = 0; first < 4; first += Groups) {
        float4 run = {};
#pragma unroll
        for (int j = first; j < first + Groups; ++j) multiply(run, j);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums_[4 * f + i] += Part(run, i);
      }
    });
  }
};

// For any operands that 16 bits hold. The order of a true sum does not matter, so each lane takes
// whichever four of 16 positions ldmatrix gives it.
struct InDoubles : TrueSums {
  __device__ InDoubles(const TileJob& job, const Lane& lane, uint32_t wanted)
      : TrueSums(job, lane, wanted, false) {}

  // Converting takes as long as multiplying. So a finite B's fields are only shifted to where a
  // double has them, which divides it by 2^896 for bf16 and by 2^1008 for f16. A is multiplied by
  // the first of these powers, and the sums by what is left. No product comes near a double's
  // limits.
  __device__ void Add(const Stage& stage, int /*index*/) {
    const bool is_f16 = job_.b.storage == Storage::kF16;
    const int shift = is_f16 ? 6 : 3;
    const int fields = is_f16 ? 0x81FFFC00 : 0x8FFFE000;
    if (finite_columns_) {
      AddWith(stage, 0x1p896, [&](uint32_t pair, int half) {
        return __hiloint2double(static_cast<int>(half == 0 ? pair << 16 : pair) >> shift & fields,
                                0);
      });
    } else {
      AddWith(stage, 1,
              [&](uint32_t pair, int half) { return Widened(job_.b.storage, pair, half); });
    }
    // The upper words of finite doubles are ordered as floats with their bits are.
#pragma unroll
    for (const double sum : sums_)
      largest_word_ = fmaxf(largest_word_, fabsf(__int_as_float(__double2hiint(sum))));
  }

  __device__ void End(int segment, float (&partials)[kLaneOutputs]) {
    largest_sum_ = __hiloint2double(__float_as_int(largest_word_) + 1, 0);
    if (finite_columns_ && job_.b.storage == Storage::kF16) {
      largest_sum_ *= 0x1p112;
#pragma unroll
      for (double& sum : sums_) sum *= 0x1p112;
    }
    TrueSums::End(segment, partials);
  }

  template <typename OfB>
  __device__ void AddWith(const Stage& stage, double factor, OfB of_b) {
#pragma unroll 1
    for (int h = 0; h < 2; ++h) {
      uint4 columns[kLaneOutputs / 4];
#pragma unroll
      for (int f = 0; f < kLaneOutputs / 4; ++f) columns[f] = stage.OfB(f, h);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint4 rows = stage.OfA(2 * h + j);
        double upper[4];
        double lower[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          upper[i] = factor * Widened(job_.a.storage, i < 2 ? rows.x : rows.z, i % 2);
          lower[i] = factor * Widened(job_.a.storage, i < 2 ? rows.y : rows.w, i % 2);
        }
#pragma unroll
        for (int f = 0; f < kLaneOutputs / 4; ++f) {
          const uint32_t first = j == 0 ? columns[f].x : columns[f].z;
          const uint32_t second = j == 0 ? columns[f].y : columns[f].w;
          Multiply(sums_ + 4 * f, upper, lower,
                   {of_b(first, 0), of_b(first, 1), of_b(second, 0), of_b(second, 1)});
        }
      }
    }
  }

  __device__ static void Multiply(double* d, const double (&upper)[4], const double (&lower)[4],
                                  const double (&column)[4]) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, "
        "{%4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(upper[0]), "d"(lower[0]), "d"(upper[1]), "d"(lower[1]), "d"(upper[2]), "d"(lower[2]),
          "d"(upper[3]), "d"(lower[3]), "d"(column[0]), "d"(column[1]), "d"(column[2]),
          "d"(column[3]));
#else
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
          : "d"(i % 2 == 0 ? upper[i / 2] : lower[i / 2]), "d"(column[i / 2]));
    }
#endif
  }

  float largest_word_ = 0;
};

}  // namespace

void ProvenSums(const TileJob& job, bool in_groups, cudaStream_t stream) {
  (in_groups ? LaunchTiles<InGroups> : LaunchTiles<InDoubles>)(job, stream);
}

}  // namespace fpemu::cuda
