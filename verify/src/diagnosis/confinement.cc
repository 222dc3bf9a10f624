// Finds the region to which a fault is confined. The bad outputs show only where the fault struck
// hard. So the fault is also tried on good rows, columns and batches: those that it would spoil lie
// outside the region, and the others may lie inside.
#include <algorithm>

#include "diagnosis/inquiry.h"
#include "fpemu/formats/names.h"
#include "text.h"

namespace fpemu::diagnosis {
namespace {

// The gains of BestStretch: decisive, or just enough that no boundary moves across the index.
constexpr double kDecisive = 100;
constexpr double kUntested = -0.001;

class RegionFinder {
 public:
  RegionFinder(const Scene& scene, const Model& faulty) : scene_(scene), faulty_(faulty) {}

  std::vector<double> Gains(rules::Dim dim, int64_t size, const std::vector<int64_t>& bad) const {
    constexpr int64_t kElementsToDecode = int64_t{1} << 18;
    constexpr int64_t kAcross = 4;
    constexpr int64_t kMostBatches = 8;
    std::vector<double> gains(size, kUntested);
    for (const int64_t index : bad) gains[index] = kDecisive;
    std::vector<int64_t> good = Indices(size);
    std::erase_if(good, [&](int64_t index) { return gains[index] > 0; });
    good = Spread(good, dim == rules::kBatch
                            ? kMostBatches
                            : std::max<int64_t>(16, kElementsToDecode / faulty_.depth));
    if (good.empty()) return gains;
    const std::vector<int64_t> rows = Spread(scene_.rows, kAcross);
    const std::vector<int64_t> columns = Spread(scene_.columns, kAcross);
    for (const int64_t index : good) gains[index] = 0;
    for (const int64_t batch : dim == rules::kBatch ? good : std::vector{scene_.batch}) {
      for (const Position& at :
           Spoiled(batch, dim == rules::kRow ? good : rows, dim == rules::kColumn ? good : columns))
        gains[rules::Index{at.batch, at.row, at.column}[dim]] = -kDecisive;
    }
    return gains;
  }

  std::vector<Position> Spoiled(int64_t batch, const std::vector<int64_t>& rows,
                                const std::vector<int64_t>& columns) const {
    const Grid grid(scene_.comparison.problem(), scene_.bound, batch, rows, columns);
    const Prediction prediction = grid.Predict(faulty_);
    std::vector<Position> spoiled;
    for (int64_t cell = 0; cell < grid.size(); ++cell) {
      if (prediction.hit[cell] == 0) spoiled.push_back(grid.At(cell));
    }
    return spoiled;
  }

 private:
  const Scene& scene_;
  const Model& faulty_;
};

}  // namespace

std::optional<Confinement> Confine(const Scene& scene, const Geometry& geometry,
                                   const Model& faulty) {
  constexpr int64_t kGoodOutputs = 24;  // that show whether the region is more than rows x columns
  constexpr double kIrregularBits = 24;
  const Problem& problem = scene.comparison.problem();
  const RegionFinder finder(scene, faulty);
  const std::array<int64_t, 3> sizes = {problem.batch, problem.m, problem.n};
  const std::array bad = {&geometry.batches(), &geometry.rows(), &geometry.columns()};
  const std::array<std::string_view, 3> nouns = {"batch", "row", "column"};
  std::array<rules::Stretch, 3> stretches;
  std::vector<std::string> parts;
  Confinement region;
  for (const rules::Dim dim : rules::kDims) {
    const std::vector<double> gains = finder.Gains(dim, sizes[dim], *bad[dim]);
    if (std::ranges::min(gains) > -kDecisive) continue;
    const rules::Stretch& stretch = stretches[dim] = rules::BestStretch(gains);
    const bool exact = std::ranges::none_of(Indices(sizes[dim]), [&](int64_t i) {
      return gains[i] == (stretch.Has(i) ? -kDecisive : kDecisive);
    });
    const std::string many = rules::Plural(nouns[dim]);
    parts.push_back(exact ? stretch.Words(nouns[dim], many, sizes[dim])
                          : many + " " + Runs(*bad[dim]));
    region.bits += exact ? stretch.bits : kIrregularBits;
  }
  for (const Position& at : scene.comparison.Pick(judge::kOutOfBound, kGoodOutputs, false)) {
    if (stretches[rules::kBatch].Has(at.batch) && stretches[rules::kRow].Has(at.row) &&
        stretches[rules::kColumn].Has(at.column) && !geometry.Surrounds(at) &&
        (geometry.is_tiled() || parts.empty()) &&
        !finder.Spoiled(at.batch, {at.row}, {at.column}).empty()) {
      return Confinement{geometry.Describe(), kIrregularBits};
    }
  }
  if (parts.empty()) return std::nullopt;
  region.words = ListNames(parts, "and");
  return region;
}

}  // namespace fpemu::diagnosis
