#include "diagnosis/findings/findings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "text.h"

namespace fpemu::diagnosis {
namespace {

constexpr int64_t kMostValues = int64_t{1} << 21;  // in one decoded operand

std::vector<double> FirstFew(const std::vector<int64_t>& indices) {
  return {indices.begin(), indices.begin() + std::min<int64_t>(std::ssize(indices), 4096)};
}

std::optional<Finding> FindNonFinite(const judge::Comparison& comparison) {
  const Problem& problem = comparison.problem();
  std::vector<uint8_t> marks(problem.outputs());
  int64_t nans = 0;
  int64_t i = 0;
  const uint32_t infinity = OverflowCode(problem.out_format, false);
  for (int64_t line = 0; line < problem.batch * problem.m; ++line) {
    for (Position at = comparison.PositionOf(i); at.column < problem.n; ++at.column, ++i) {
      if ((comparison.marks()[i] & judge::kOutOfBound) == 0) continue;
      const uint32_t magnitude = judge::OutputAt(problem, at) & (SignBit(problem.out_format) - 1);
      marks[i] = magnitude >= infinity ? judge::kOutOfBound : 0;
      nans += magnitude > infinity ? 1 : 0;
    }
  }
  const Geometry geometry(problem, marks);
  if (geometry.count() == 0) return std::nullopt;
  return Finding{
      "non-finite",
      fmt::format("{} NaN and {} infinite outputs that the inputs do not explain lie in "
                  "{}. Scales read from outside a tensor, or from unfilled padding, often do this.",
                  Grouped(nans), Grouped(geometry.count() - nans), geometry.Describe())};
}

// The output's 16 bits, read in the other format of that size.
std::optional<Finding> FindOtherFormat(const Scene& scene) {
  const FloatFormat& stated = scene.comparison.problem().out_format;
  if (stated == kF32) return std::nullopt;
  const FloatFormat& other = stated == kF16 ? kBf16 : kF16;
  const Grid grid = scene.Square(256);
  const Prediction prediction = grid.Predict(scene.model);
  const int64_t near = std::ranges::count_if(Indices(grid.size()), [&](int64_t cell) {
    const double right = prediction.values[cell];
    return prediction.hit[cell] == 0 &&
           std::abs(Decode(other, grid.code(cell)) - right) < 0.01 * std::abs(right);
  });
  if (near < std::max<int64_t>(4, grid.size() * 3 / 4)) return std::nullopt;
  return Finding{
      "out-format",
      fmt::format("Their bits are right as {0}: the kernel stores {0} into an output of {1}.",
                  other.name, stated.name)};
}

// Errors all over the output that are no larger than lost precision makes them.
std::optional<Finding> FindNoise(const judge::Comparison& comparison, const Geometry& geometry) {
  const Problem& problem = comparison.problem();
  const Drift& drift = comparison.drift();
  const double share = drift.rms_error / drift.rms_exact;
  if (!(share < 0.01) || drift.max_error > 20 * drift.rms_error ||
      20 * geometry.count() < problem.outputs() ||
      2 * std::ssize(geometry.rows()) * std::ssize(geometry.columns()) < problem.m * problem.n) {
    return std::nullopt;
  }
  return Finding{
      "noise",
      fmt::format("The errors are small: their RMS is {} of the output's. That is the size of "
                  "lost precision, but no 16-bit step that fpemu knows gives them.",
                  Percent(share)),
      std::nullopt,
      {{"share", {share}}}};
}

// Whether the bad outputs have nothing to do with the right ones.
bool AreUnrelated(const Scene& scene) {
  const Grid grid = scene.Square(256);
  const Prediction prediction = grid.Predict(scene.model);
  std::vector<int64_t> cells = Indices(grid.size());
  std::erase_if(cells, [&](int64_t cell) {
    return prediction.usable[cell] == 0 || prediction.hit[cell] != 0;
  });
  if (cells.size() < 8) return false;
  const Eigen::ArrayXd got = grid.got()(cells) - grid.got()(cells).mean();
  const Eigen::ArrayXd right = prediction.values(cells) - prediction.values(cells).mean();
  return std::abs((got * right).sum()) < std::min(0.6, 3 / std::sqrt(cells.size())) *
                                             std::sqrt(got.square().sum() * right.square().sum());
}

// Kernels for Blackwell take float scales to be powers of two.
std::optional<Finding> FindPowersOfTwo(const Model& model) {
  const auto has_powers = [&](size_t operand) {
    const Stored& scales = model.operands[operand]->stored_scales;
    uint32_t all = 0;
    for (int64_t i = 0; i < scales.site()->items(); ++i) {
      uint32_t bits = 0;
      scales.Load(scales.site()->Address(scales.site()->Item(i)), bits);
      all |= bits;
    }
    return all << (32 - kF32.mantissa_bits) == 0;
  };
  if (model.operands[0]->float_block == 0 || model.operands[1]->float_block == 0 ||
      has_powers(0) == has_powers(1))
    return std::nullopt;
  return Finding{
      "scales",
      fmt::format("Only {} has scales that are not powers of two. A kernel that takes e8m0 "
                  "scales needs powers of two in both operands.",
                  has_powers(0) ? "B" : "A")};
}

// Several fits may each explain a part of the error, and would then contradict each other. The
// simplest that explains nearly all is given, or else the best.
void AddBestFit(const Scene& scene, std::vector<Finding>& findings) {
  constexpr double kNearlyAll = 0.1;
  // Wrong scales in one row also look like wrong block weights, and are the more specific finding.
  const bool one_line = (scene.rows.size() == 1 || scene.columns.size() == 1) &&
                        scene.model.problem.m > 1 && scene.model.problem.n > 1;
  std::optional<Finding> best;
  for (const auto find : {FindOtherFormat, FindGain, one_line ? FindUsedScales : FindBlockWeights,
                          FindBadSlice, one_line ? FindBlockWeights : FindUsedScales}) {
    const std::optional<Finding> finding = find(scene);
    if (finding && (!best || finding->residual < best->residual)) best = finding;
    if (best && best->residual.value_or(0) < kNearlyAll) break;
  }
  if (!best) return;
  if (best->residual)
    best->text +=
        fmt::format(" That leaves {} of the error unexplained.", Percent(*best->residual));
  findings.push_back(*best);
}

}  // namespace

Grid Scene::Take(int64_t row_count, int64_t column_count) const {
  const int64_t most = std::max<int64_t>(4, kMostValues / model.depth);
  Grid grid(comparison.problem(), bound, batch, Spread(rows, std::min(row_count, most)),
            Spread(columns, std::min(column_count, most)));
  grid.Pin(model);
  return grid;
}

Grid Scene::Square(int64_t cells) const {
  const int64_t height =
      std::min(std::ssize(rows), static_cast<int64_t>(std::ceil(std::sqrt(cells))));
  const int64_t width = std::min(std::ssize(columns), (cells + height - 1) / height);
  return Take((cells + width - 1) / width, width);
}

void Scene::Use(const Grid& grid) const {
  for (int64_t cell = 0; cell < grid.size(); ++cell) used->push_back(grid.At(cell));
}

Scene SceneOf(judge::Comparison& comparison, const Model& model, const judge::Bound& bound,
              const Geometry& geometry, std::vector<Position>& used) {
  const Position centre = comparison.Pick(judge::kOutOfBound, 1).front();
  Scene scene = {comparison,         model, bound, centre.batch, geometry.rows(),
                 geometry.columns(), &used};
  const auto is_good = [&](const Position& at) {
    return (comparison.MarksAt(at) & judge::kOutOfBound) == 0;
  };
  // If the bad outputs are sparse, keep the rows that are bad in one's column and the columns that
  // are bad in its row.
  const bool sparse = 2 * geometry.count() < std::ssize(geometry.batches()) *
                                                 std::ssize(scene.rows) * std::ssize(scene.columns);
  std::erase_if(scene.rows, [&](int64_t r) {
    const Position at = {centre.batch, r, centre.column};
    return sparse ? is_good(at) : !geometry.Surrounds(at);
  });
  std::erase_if(scene.columns, [&](int64_t c) {
    const Position at = {centre.batch, centre.row, c};
    return sparse ? is_good(at) : !geometry.Surrounds(at);
  });
  return scene;
}

void Investigate(const Scene& scene, const Geometry& geometry, Diagnosis& diagnosis) {
  const judge::Comparison& comparison = scene.comparison;
  const Problem& problem = comparison.problem();
  std::vector<Finding> findings;
  findings.push_back({"region",
                      fmt::format("The bad outputs lie in {}.", geometry.Describe()),
                      std::nullopt,
                      {{"batches", FirstFew(geometry.batches())},
                       {"rows", FirstFew(geometry.rows())},
                       {"columns", FirstFew(geometry.columns())}}});
  for (const std::optional<Finding>& finding :
       {FindNonFinite(comparison), FindPowersOfTwo(scene.model)}) {
    if (finding) findings.push_back(*finding);
  }
  const size_t located = findings.size();
  if (diagnosis.findings.empty() || diagnosis.findings[0].id != "misplaced")
    AddBestFit(scene, findings);
  if (findings.size() == located) {
    if (const std::optional<Finding> noise = FindNoise(comparison, geometry))
      findings.push_back(*noise);
  }
  const bool fitted = findings.size() > located || !diagnosis.findings.empty();
  diagnosis.findings.insert(diagnosis.findings.begin(), findings.begin(), findings.end());

  if (!fitted && diagnosis.causes.empty() && geometry.blocky() &&
      2 * geometry.count() <= problem.outputs() && AreUnrelated(scene)) {
    diagnosis.causes.push_back(
        {.id = "unwritten",
         .operand = "out",
         .text = fmt::format("The values in {} are unrelated to the right ones, as a buffer's old "
                             "contents would be.",
                             geometry.Describe()),
         .fix = "Fill the output with NaN before the kernel runs, and verify again."});
  }
}

}  // namespace fpemu::diagnosis
