#include "judge/rounding/families.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "fpemu/emu/host_steps.h"
#include "fpemu/emu/random.h"
#include "fpemu/emu/reference.h"
#include "fpemu/formats/parallel.h"
#include "judge/candidates.h"

namespace fpemu::judge {
namespace {

// K in pieces of whole blocks. Order 0 runs forwards, 1 backwards and 2 from the middle on; the
// next three are shuffled. Later ones are in turn shuffled and begun at some tile, as the later
// parts of a split are.
std::vector<Range> OrderOfK(const Problem& problem, int order) {
  int64_t piece = std::max({problem.a.format.block, problem.branches.front().b.format.block, 8});
  for (const Operand* operand :
       {&problem.a, &problem.branches.front().b, &problem.branches.back().b}) {
    if (operand->float_scales) piece = std::max(piece, operand->float_scales->block);
  }
  std::vector<Range> pieces;
  for (int64_t first = 0; first + piece <= problem.k; first += piece)
    pieces.push_back({first, piece});
  if (order == 1) std::ranges::reverse(pieces);
  if (order == 2)
    std::rotate(pieces.begin(), pieces.begin() + std::ssize(pieces) / 2, pieces.end());
  Random random(0, order);
  const bool rotates = order >= 6 && order % 2 == 0 && pieces.size() > 1;
  if (rotates) {
    const size_t tile = std::max<int64_t>(1, 32 / piece);
    const auto first = static_cast<int64_t>(random.Next() % pieces.size() / tile * tile);
    std::rotate(pieces.begin(), pieces.begin() + first, pieces.end());
  }
  for (size_t i = pieces.size(); order > 2 && !rotates && i > 1; --i)
    std::swap(pieces[i - 1], pieces[random.Next() % i]);
  if (problem.k % piece != 0) pieces.push_back({problem.k / piece * piece, problem.k % piece});
  return pieces;
}

// A number between 1 and 2 with no pattern in its bits.
float ArbitraryFactor(int order) { return static_cast<float>(1 + Random(1, order).Uniform()); }

// One f32 addition for each product, as in SGEMM.
class PlainSums {
 public:
  // With `folds`, a factor goes into the products and comes out of the sum again, as a per-tensor
  // scale does in a kernel that dequantizes first. Sums that would be exact are then not.
  PlainSums(bool truncates, bool folds) : truncates_(truncates), folds_(folds) {}

  std::vector<SumErrors> operator()(const Specimen& specimen, int count) const {
    std::vector<std::vector<Range>> orders(count);
    for (int order = 0; order < count; ++order) orders[order] = OrderOfK(specimen.problem(), order);
    std::vector<SumErrors> errors(count, SumErrors(specimen.size()));
    ParallelFor((specimen.size() + kLanes - 1) / kLanes, [&](int64_t group, int /*thread*/) {
      for (size_t branch = 0; branch < specimen.problem().branches.size(); ++branch)
        RunGroup(specimen, group * kLanes, branch, orders, errors);
    });
    return errors;
  }

 private:
  // Cells that are summed side by side, which the compiler turns into vectors.
  static constexpr int64_t kLanes = 8;
  using Lanes = std::array<double, kLanes>;

  void RunGroup(const Specimen& specimen, int64_t first, size_t branch,
                const std::vector<std::vector<Range>>& orders,
                std::vector<SumErrors>& errors) const {
    const int64_t cells = std::min(kLanes, specimen.size() - first);
    std::vector<Lanes> products(specimen.problem().k);
    Lanes units = {};
    Lanes starts = {};
    for (int64_t lane = 0; lane < cells; ++lane) {
      const Cell& cell = specimen.cells()[first + lane];
      const ScaledRow& a = specimen.RowOfA(cell);
      const ScaledRow& b = specimen.RowOfB(cell, branch);
      for (size_t k = 0; k < products.size(); ++k)
        products[k][lane] = double{a.values()[k]} * b.values()[k];
      units[lane] = a.unit * b.unit;
      starts[lane] = AccAt(specimen.problem(), specimen.PositionOf(cell)) / units[lane];
    }
    Lanes exact = starts;
    for (const Lanes& product : products) {
      for (int64_t lane = 0; lane < kLanes; ++lane) exact[lane] += product[lane];
    }
    for (size_t order = 0; order < orders.size(); ++order) {
      const double factor = folds_ ? ArbitraryFactor(static_cast<int>(order)) : 1;
      const Lanes sums = Sum(products, starts, factor, orders[order]);
      for (int64_t lane = 0; lane < cells; ++lane)
        errors[order][first + lane][branch] = (sums[lane] / factor - exact[lane]) * units[lane];
    }
  }

  // Doubles whose low 29 bits are dropped after each addition, so that no sum leaves the range.
  Lanes Sum(const std::vector<Lanes>& products, Lanes sums, double factor,
            const std::vector<Range>& order) const {
    constexpr uint64_t kDropped = (uint64_t{1} << 29) - 1;
    const uint64_t nudge = truncates_ ? 0 : kDropped / 2;
    const uint64_t to_even = truncates_ ? 0 : 1;
    for (double& sum : sums) sum *= factor;
    for (const Range& piece : order) {
      for (int64_t k = piece.first; k < piece.end(); ++k) {
        for (int64_t lane = 0; lane < kLanes; ++lane) {
          const auto bits = std::bit_cast<uint64_t>(sums[lane] + factor * products[k][lane]);
          sums[lane] = std::bit_cast<double>((bits + nudge + (bits >> 29 & to_even)) & ~kDropped);
        }
      }
    }
    return sums;
  }

  bool truncates_;
  bool folds_;
};

// A's share of alpha, for an order. Each operand stays near the size of real data.
float ShareOfA(const Specimen& specimen, int order) {
  const Problem& problem = specimen.problem();
  const float alpha = EpilogueInputsAt(problem, 0, 0, 0).*AlphaOf(problem, 0);
  return ArbitraryFactor(order) *
         (problem.a.format.item_bytes() > 1 ? 1 : std::sqrt(std::abs(alpha)));
}

// An arithmetic of the emulator, on operands whose K is rearranged.
Family Emulated(Family::Kind kind, const Arithmetic& arithmetic) {
  const auto run = [arithmetic](const Specimen& specimen, int count) {
    const std::unique_ptr<Engine> engine = MakeCpuEngine();
    std::vector<SumErrors> errors(count, SumErrors(specimen.size()));
    for (int order = 0; order < count; ++order) {
      const Problem problem = AlongK(specimen.problem(), OrderOfK(specimen.problem(), order));
      Arithmetic own = arithmetic;
      if (own.preparation.folds_alpha) own.preparation.a_multiplier = ShareOfA(specimen, order);
      for (size_t branch = 0; branch < problem.branches.size(); ++branch) {
        const std::vector<double> sums = BareSums(problem, branch, own, *engine);
        for (int64_t i = 0; i < specimen.size(); ++i) {
          const Cell& cell = specimen.cells()[i];
          errors[order][i][branch] = sums[cell.index] - cell.sums()[branch];
        }
      }
    }
    return errors;
  };
  Family family = {kind, Describe(arithmetic) + ", in any order", run};
  family.is_unit = arithmetic.unit != &Units().front();
  const Path& path = arithmetic.path;
  for (const FloatFormat& format : {arithmetic.accumulator, path.partial, path.total,
                                    arithmetic.preparation.operand_format.value_or(kF32)}) {
    if (format != kF32) family.half_ulp = std::max(family.half_ulp, HalfUlp(format));
  }
  return family;
}

bool IsNarrow(const Path& path) { return path.partial != kF32 || path.total != kF32; }

// The slices of K that stand for all that the case leaves open, those with small errors first.
std::vector<Path> PathsToMeasure(const Problem& problem, const Settings& settings,
                                 const Path& declared, const std::optional<Arithmetic>& nearest) {
  if (settings.Has(key::kKSlice)) return {declared};
  std::vector<Path> paths;
  if (nearest) paths.push_back(nearest->path);
  const auto part = [&](int64_t parts) { return (problem.k + 32 * parts - 1) / (32 * parts) * 32; };
  // Narrow partials err more the more there are; a unit's own errors grow with a slice's length.
  const std::vector<int64_t> lengths =
      IsNarrow(declared) ? std::vector<int64_t>{0, part(2), part(8), part(32)}
                         : std::vector<int64_t>{kPromotion, std::max(kPromotion, part(4)), 0};
  for (const int64_t length : lengths) {
    Path path = declared;
    path.k_slice = length < problem.k ? length : 0;
    if (std::ranges::count(paths, path) == 0) paths.push_back(path);
  }
  return paths;
}

// Each datapath that the case allows, on one slice and with f32 between the slices.
std::vector<Candidate> UnitsToMeasure(const Problem& problem, Settings settings,
                                      const Arithmetic& declared) {
  const Arithmetic bare = {declared.unit, declared.widen_to, declared.accumulator};
  if (!TryPlan(problem, bare)) return {};
  std::vector<Candidate> units = UnitCandidates(
      problem,
      settings.Set(key::kEpilogue, EpilogueForm::kFma).Set(key::kScaleOrder, ScaleOrder::kProduct),
      bare);
  // An undeclared widening to f16 may lose scales. Where it does not, it adds nothing to bf16.
  std::erase_if(units, [&](const Candidate& unit) {
    return !declared.widen_to && unit.plan.widened_to == kF16 &&
           (problem.a.format.scale == kE8M0 || problem.branches.front().b.format.scale == kE8M0);
  });
  return units;
}

}  // namespace

std::vector<Family> HonestFamilies(const Specimen& specimen, const Settings& settings,
                                   const Arithmetic& declared,
                                   const std::optional<Arithmetic>& nearest) {
  using enum Family::Kind;
  const Problem& problem = specimen.problem();
  // On constant inputs a folded factor makes errors that all point one way, large enough to hide a
  // lost product. So there it is allowed for only if the case has a factor to fold.
  const bool folds = HasAlpha(problem) || !specimen.has_few_sums();
  const std::string rounding = "f32 additions that round to nearest, in any order";
  std::vector<Family> families = {{kNearest, rounding},
                                  {kNearest, rounding, PlainSums(false, folds), /*orders=*/6}};
  if (declared.preparation.folds_alpha) {
    families.push_back(Emulated(kDeclared, {.preparation = declared.preparation}));
    return families;
  }
  const std::vector<Candidate> units = UnitsToMeasure(problem, settings, declared);
  if (!settings.Has(key::kUnit) || units.empty()) {
    families.push_back(
        {kTruncating, "f32 additions that truncate, in any order", PlainSums(true, folds)});
  }
  std::vector<Family> coarse;
  const std::vector<Path> paths = PathsToMeasure(problem, settings, declared.path, nearest);
  const auto on_paths = [&](Family::Kind kind, const Arithmetic& unit) {
    for (const Path& path : paths) {
      Arithmetic arithmetic = unit;
      arithmetic.path = path;
      arithmetic.scales_slices = declared.scales_slices;
      if (declared.scales_slices) arithmetic.alpha_format = declared.alpha_format;
      if (!TryPlan(problem, arithmetic)) continue;
      coarse.push_back(Emulated(kind, arithmetic));
      if (path.total != kF32) coarse.back().roundings = path.Accumulators(problem.k);
    }
  };
  if (IsNarrow(declared.path)) on_paths(kDeclared, {});
  for (const Candidate& unit : units) {
    const Datapath& datapath = unit.plan.datapath;
    if (datapath.accumulator != kF32 || (declared.widen_to == kF16 && unit.plan.widened_to)) {
      on_paths(kDeclared, unit.arithmetic());
    } else if (HasShortSums(datapath)) {
      on_paths(IsNarrow(declared.path) ? kDeclared : kShortSums, unit.arithmetic());
    } else if (datapath.algorithm != Algorithm::kExact && datapath.algorithm != Algorithm::kFp32) {
      families.push_back(Emulated(kTruncating, unit.arithmetic()));
    }
  }
  for (Family& family : coarse)
    family.is_declared_unit = family.is_unit && settings.Has(key::kUnit);
  families.insert(families.end(), coarse.begin(), coarse.end());
  return families;
}

}  // namespace fpemu::judge
