// Prepared: what a kernel does to its inputs before the matrix unit sees them.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/reference.h"
#include "fpemu/emu/row_reader.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/parallel.h"

namespace fpemu {
namespace {

using RowFactor = std::function<float(int64_t batch, int64_t row)>;

// Each value of the operand, with its block scale, times its row's factor in f32, then rounded.
Operand RoundedOperand(Operand operand, int64_t batches, int64_t rows, int64_t k,
                       const Preparation& preparation, const RowFactor& factor) {
  // A tf32 operand still has the low bits that decide how it rounds.
  if (operand.format.element == kTf32) operand.format = Unscaled(kF32);
  const RowReader reader(operand, {operand.format}, k);
  const int fraction_bits = reader.reading().fraction_bits();
  const FloatFormat format = preparation.operand_format.value();
  const NewTensor codes(DTypeOf(format), {batches, rows, k});
  const int bytes = codes.tensor.item_bytes();
  ParallelFor(batches * rows, [&](int64_t line, int /*thread*/) {
    const double times = RoundTo(preparation.share_format, factor(line / rows, line % rows));
    uint8_t* to = codes.data + line * k * bytes;
    const std::vector<Unpacked> row = reader.Read(line / rows, line % rows);
    const std::vector<float> scales = reader.FloatScalesOf(line / rows, line % rows);
    for (int64_t i = 0; i < k; ++i) {
      const double scale = scales.empty() ? times : times * scales[i];
      const auto value = static_cast<float>(ValueOf(row[i], fraction_bits) * scale);
      StoreItem(to, bytes, Encode(format, value, preparation.operand_rounding));
      to += bytes;
    }
  });
  return {Unscaled(format), {codes.tensor, RowMajor(rows, k)}};
}

// An alpha as a factor for each row of A times a factor for each row of B.
class AlphaShares {
 public:
  // `first` is the alpha whose change from row to row A takes on.
  AlphaShares(const std::optional<Matrix>& first, std::optional<float> a_multiplier)
      : first_(first), a_multiplier_(a_multiplier) {}

  float OfA(int64_t batch, int64_t row) const {
    const double top = At(first_, batch, 0, 0);
    const bool only_by_row = first_ && first_->placement.row.modes[0].stride != 0 &&
                             first_->placement.column.modes[0].stride == 0;
    const double own = At(first_, batch, row, 0);
    const double in_row_0 = a_multiplier_ ? *a_multiplier_ : only_by_row ? top : 1;
    return static_cast<float>(own == top ? in_row_0 : own / top * in_row_0);
  }

  float OfB(const std::optional<Matrix>& alpha, int64_t batch, int64_t column) const {
    return static_cast<float>(At(alpha, batch, 0, column) / OfA(batch, 0));
  }

  bool MakeUp(const std::optional<Matrix>& alpha, const Problem& problem) const {
    const bool by_both = alpha && alpha->placement.column.modes[0].stride != 0 &&
                         alpha->placement.row.modes[0].stride != 0;
    for (int64_t line = 0; line < problem.batch * problem.m; ++line) {
      const int64_t batch = line / problem.m;
      const double of_a = OfA(batch, line % problem.m);
      for (int64_t column = 0; column < (by_both ? problem.n : 1); ++column) {
        const double whole = At(alpha, batch, line % problem.m, column);
        if (!(std::abs(of_a * OfB(alpha, batch, column) - whole) <= 0x1p-20 * std::abs(whole)))
          return false;
      }
    }
    return true;
  }

 private:
  static double At(const std::optional<Matrix>& alpha, int64_t batch, int64_t row, int64_t column) {
    return alpha ? std::bit_cast<float>(alpha->At(batch, row, column)) : 1;
  }

  std::optional<Matrix> first_;
  std::optional<float> a_multiplier_;
};

// The alpha that multiplies each branch's sum.
std::vector<std::optional<Matrix>> AlphasOfSums(const Problem& problem) {
  if (!problem.dual()) return {problem.alpha};
  return {problem.branches[0].alpha, problem.branches[1].alpha};
}

bool AlphasFactorize(const Problem& problem) {
  const std::vector<std::optional<Matrix>> alphas = AlphasOfSums(problem);
  const AlphaShares shares(alphas.front(), std::nullopt);
  return std::ranges::all_of(alphas,
                             [&](const auto& alpha) { return shares.MakeUp(alpha, problem); });
}

void RoundOperands(Problem& problem, const Preparation& preparation) {
  std::vector<std::optional<Matrix>> alphas(problem.branches.size());
  if (preparation.folds_alpha) {
    if (!AlphasFactorize(problem)) {
      Fail(
          "alpha_in is operands, but alpha is not a factor for each row of A times a factor for "
          "each row of B");
    }
    alphas = AlphasOfSums(problem);
    problem.scale_a = problem.scale_b = std::nullopt;
    for (Branch& branch : problem.branches) (problem.dual() ? branch.alpha : problem.alpha).reset();
  }
  const AlphaShares shares(alphas.front(), preparation.a_multiplier);
  problem.a = RoundedOperand(problem.a, problem.batch, problem.m, problem.k, preparation,
                             [&](int64_t batch, int64_t row) { return shares.OfA(batch, row); });
  for (size_t i = 0; i < alphas.size(); ++i) {
    Operand& b = problem.branches[i].b;
    b = RoundedOperand(
        b, problem.batch, problem.n, problem.k, preparation,
        [&](int64_t batch, int64_t row) { return shares.OfB(alphas[i], batch, row); });
  }
}

// alpha * acc + bias becomes the bias.
void MoveAccToBias(Problem& problem) {
  const NewTensor addends(DType::kF32, {problem.batch, problem.m, problem.n});
  ParallelFor(problem.batch * problem.m, [&](int64_t line, int /*thread*/) {
    for (Position at = {line / problem.m, line % problem.m}; at.column < problem.n; ++at.column) {
      const EpilogueInputs in = EpilogueInputsAt(problem, at.batch, at.row, at.column);
      addends.as<float>()[line * problem.n + at.column] = in.alpha * AccAt(problem, at) + in.bias;
    }
  });
  problem.bias = Matrix{addends.tensor, RowMajor(problem.m, problem.n)};
  problem.acc.reset();
}

// With each float scale repeated as e8m0 scales. None unless that loses nothing.
std::optional<Operand> UnderMxScales(const Operand& operand, int64_t batches, int64_t rows,
                                     int64_t k) {
  const BlockFormat format = MxFormatOf(operand.format);
  if (format.scale != kE8M0 || k % format.block != 0) return std::nullopt;
  if (operand.format.scaled()) return operand;
  const int64_t blocks = k / format.block;
  const NewTensor scales(DType::kE8M0, {batches, rows, blocks});
  for (int64_t i = 0; i < scales.tensor.items(); ++i) {
    const int64_t line = i / blocks;
    const float scale = operand.float_scales ? operand.float_scales->At(line / rows, line % rows,
                                                                        i % blocks * format.block)
                                             : 1;
    scales.data[i] = Encode(kE8M0, scale);
    if (!std::isnan(scale) && Decode(kE8M0, scales.data[i]) != scale) return std::nullopt;
  }
  return Operand{format, operand.codes, {scales.tensor, RowMajor(rows, blocks)}};
}

std::optional<Problem> WithScalesInUnit(Problem problem) {
  const auto convert = [&](Operand& operand, int64_t rows) {
    const std::optional<Operand> mx = UnderMxScales(operand, problem.batch, rows, problem.k);
    if (mx) operand = *mx;
    return mx.has_value();
  };
  bool possible = convert(problem.a, problem.m);
  for (Branch& branch : problem.branches) possible = possible && convert(branch.b, problem.n);
  return possible ? std::optional(problem) : std::nullopt;
}

}  // namespace

BlockFormat MxFormatOf(const BlockFormat& format) {
  if (format == Unscaled(kE4M3)) return kMxfp8E4M3;
  return format == Unscaled(kE5M2) ? kMxfp8E5M2 : format;
}

bool CanScaleInUnit(const Problem& problem) {
  return FloatScaleBlock(problem) != 0 && WithScalesInUnit(problem);
}

bool CanFoldAlpha(const Problem& problem) {
  return AlphasOfSums(problem).back().has_value() && AlphasFactorize(problem);
}

Problem Prepared(const Problem& problem, const Preparation& preparation) {
  const FloatEnvironment environment;
  Problem prepared = problem;
  if (problem.acc && (preparation.adds_acc_last || preparation.folds_alpha))
    MoveAccToBias(prepared);
  if (preparation.operand_format) RoundOperands(prepared, preparation);
  if (!preparation.scales_in_unit || FloatScaleBlock(prepared) == 0) return prepared;
  if (const std::optional<Problem> mx = WithScalesInUnit(prepared)) return *mx;
  Fail(
      "scale_order is unit, but a matrix unit takes only powers of two as scales, for e4m3 or e5m2 "
      "and a K that is a multiple of 32");
}

}  // namespace fpemu
