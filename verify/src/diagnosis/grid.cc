#include "diagnosis/grid.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "fpemu/emu/reference.h"

namespace fpemu::diagnosis {
namespace {

void AddOnce(std::vector<int64_t>& indices, int64_t index) {
  if (std::ranges::count(indices, index) == 0) indices.push_back(index);
}

// Adds indices from all over [0, size) until there are `count`. The last index comes first, since
// faults often show only at a ragged edge.
void FillUp(std::vector<int64_t>& indices, int64_t count, int64_t size) {
  for (int64_t i = 0; std::ssize(indices) < count && i < 8 * count; ++i) {
    AddOnce(indices, size - 1 - static_cast<int64_t>(std::fmod(0.6180339887 * i, 1) * size));
  }
}

// Eigen's general product first packs both operands, which costs more than a few dot products do.
Eigen::ArrayXd Products(const Eigen::MatrixXd& a, const Eigen::MatrixXd& b) {
  constexpr Eigen::Index kFewRows = 8;
  if (std::min(a.cols(), b.cols()) > kFewRows) return (a.transpose() * b).reshaped();
  return a.transpose().lazyProduct(b).eval().reshaped();
}

double RelativeError(double got, double value) {
  if (got == value || (std::isnan(got) && std::isnan(value))) return 0;
  const double error = std::abs(got - value) / (std::abs(got) + std::abs(value));
  return std::isnan(error) ? 1 : error;
}

}  // namespace

double ValueWith(const Epilogue& epilogue, EpilogueInputs inputs, double sum, double sum2) {
  if (!epilogue.dual && !epilogue.activates)
    return RoundTo(epilogue.alpha, inputs.alpha) * sum + inputs.bias;
  inputs.sum = static_cast<float>(sum);
  inputs.sum2 = static_cast<float>(sum2);
  return Combine(epilogue, inputs);
}

Grid::Grid(const Problem& problem, const judge::Bound& bound, int64_t batch,
           std::vector<int64_t> rows, std::vector<int64_t> columns)
    : problem_(problem),
      bound_(bound),
      batch_(batch),
      rows_(std::move(rows)),
      columns_(std::move(columns)),
      got_(rows_.size() * columns_.size()) {
  for (int64_t cell = 0; cell < size(); ++cell) {
    codes_.push_back(problem.out ? judge::OutputAt(problem, At(cell)) : 0);
    got_[cell] = fpemu::Decode(problem.out_format, codes_.back());
  }
}

Grid Grid::Around(const Problem& problem, const judge::Bound& bound,
                  std::span<const Position> anchors, int64_t cells) {
  // Prefer a late batch: a wrong batch stride leaves the first batch correct.
  const int64_t batch = anchors.empty() ? 0 : anchors[anchors.size() * 2 / 3].batch;
  std::vector<Position> here;
  std::ranges::copy_if(anchors, std::back_inserter(here),
                       [&](const Position& at) { return at.batch == batch; });
  cells = std::clamp<int64_t>(problem.outputs() / 2, 1, cells);
  const auto side = static_cast<int64_t>(std::sqrt(cells));
  const int64_t most = std::clamp<int64_t>((int64_t{1} << 18) / problem.k, 4, 4 * side);
  const int64_t n = std::min({problem.n, most, cells / std::min(problem.m, side)});
  const int64_t m = std::min({problem.m, most, cells / n});
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;
  // Every other anchor is left out, for confirming. At least a quarter of the rows and columns are
  // chosen without regard to the anchors.
  for (size_t i = 0; 2 * i < here.size(); ++i) {
    const Position& at = here[(here.size() - 1) / 2 * 2 - 2 * (i * 13 % ((here.size() + 1) / 2))];
    if (std::ssize(rows) < m - m / 4) AddOnce(rows, at.row);
    if (std::ssize(columns) < n - n / 4) AddOnce(columns, at.column);
  }
  FillUp(rows, m, problem.m);
  FillUp(columns, n, problem.n);
  return {problem, bound, batch, rows, columns};
}

Grid Grid::Corner(int64_t rows, int64_t columns) const {
  const auto first = [](const std::vector<int64_t>& all, int64_t count) {
    return std::vector(all.begin(), all.begin() + std::min(count, std::ssize(all)));
  };
  // Where one side is short, the other makes up for it.
  const std::vector<int64_t> kept =
      first(columns_, std::max(columns, rows * columns / std::ssize(rows_)));
  return {problem_, bound_, batch_, first(rows_, rows * columns / std::ssize(kept)), kept};
}

Position Grid::At(int64_t cell) const {
  return {batch_, rows_[cell % rows_.size()], columns_[cell / rows_.size()]};
}

void Grid::Pin(const Model& model) {
  // The first model pinned is the case without faults, which is always needed again, so it stays.
  if (pinned_.size() > model.operands.size())
    pinned_.erase(pinned_.begin() + std::ssize(model.operands), pinned_.end());
  for (size_t operand = 0; operand < model.operands.size(); ++operand)
    pinned_.push_back({model, operand, Decode(model, operand)});
}

std::shared_ptr<const DecodedRows> Grid::Decode(const Model& model, size_t operand) const {
  for (const Pinned& pinned : pinned_) {
    const Model& other = pinned.model;
    if (pinned.operand == operand && other.operands[operand] == model.operands[operand] &&
        other.depth == model.depth && other.masks_data == model.masks_data &&
        (operand > 0 || other.weights == model.weights)) {
      return pinned.rows;
    }
  }
  const std::vector<int64_t>& lines = operand == 0 ? rows_ : columns_;
  const auto decoded = std::make_shared<DecodedRows>();
  decoded->values.resize(model.depth, std::ssize(lines));
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::span values(decoded->values.col(static_cast<Eigen::Index>(i)).data(), model.depth);
    decoded->known.push_back(model.Values(operand, batch_, lines[i], values) ? 1 : 0);
  }
  decoded->norms = decoded->values.colwise().norm();
  return decoded;
}

Prediction Grid::Predict(const Model& model) const {
  const Epilogue epilogue = model.epilogue();
  const judge::Bound bound = bound_.With(epilogue, model.slack);
  const std::shared_ptr<const DecodedRows> a = Decode(model, 0);
  std::array<std::shared_ptr<const DecodedRows>, 2> b = {Decode(model, 1)};
  b[1] = epilogue.dual ? Decode(model, 2) : b[0];
  Prediction p;
  for (size_t i = 0; i < 2; ++i) {
    p.sums[i] = i == 1 && !epilogue.dual ? p.sums[0] : Products(a->values, b[i]->values);
  }
  p.values.resize(size());
  p.spread.resize(size());
  const double per_product = 1 / std::sqrt(model.depth);
  for (int64_t cell = 0; cell < size(); ++cell) {
    const Position at = At(cell);
    const int64_t r = cell % std::ssize(rows_);
    const int64_t c = cell / std::ssize(rows_);
    const float acc = AccAt(model.problem, at);
    p.sums[0][cell] += acc;
    EpilogueInputs& inputs = p.inputs.emplace_back(model.InputsAt(at));
    inputs.sum = static_cast<float>(p.sums[0][cell]);
    inputs.sum2 = static_cast<float>(p.sums[1][cell]);
    p.values[cell] = Combine(epilogue, inputs);
    p.spread[cell] = a->norms[r] * b[0]->norms[c] * per_product;
    // Norms only estimate the spread. A fault that passes here is still held to the real bound.
    const auto error = [&](size_t i) {
      return bound.SumError(
          judge::TypicalTotal(p.sums[i][cell], acc,
                              {.spread = a->norms[r] * b[i]->norms[c] * per_product,
                               .walk = std::abs(p.sums[i][cell])}));
    };
    const bool unwritten = model.unwritten && model.unwritten(at);
    const bool known = a->known[r] != 0 && b[0]->known[c] != 0 && b[1]->known[c] != 0;
    const bool hit = unwritten ||
                     SameOutput(epilogue.output, Finish(epilogue, inputs), codes_[cell]) ||
                     bound.Outputs(inputs, {error(0), error(1)}).Contains(got_[cell]);
    p.hit.push_back(hit ? 1 : 0);
    p.known.push_back(known ? 1 : 0);
    p.usable.push_back(
        !unwritten && known && std::isfinite(got_[cell]) && std::isfinite(p.values[cell]) ? 1 : 0);
    p.hits += hit ? 1 : 0;
    p.misses += !hit && known ? 1 : 0;
  }
  Score(p);
  return p;
}

void Grid::Score(Prediction& p) const {
  std::vector<double> ratios;
  for (int64_t cell = 0; cell < size(); ++cell) {
    const double product = p.values[cell] - p.inputs[cell].bias;
    if (p.usable[cell] != 0 && product != 0)
      ratios.push_back((got_[cell] - p.inputs[cell].bias) / product);
  }
  if (!ratios.empty()) {
    std::ranges::nth_element(ratios, ratios.begin() + std::ssize(ratios) / 2);
    p.gain = ratios[ratios.size() / 2];
  }
  const auto distance = [&](double gain) {
    constexpr double kFloor = 1e-4;
    double total = 0;
    for (int64_t cell = 0; cell < size(); ++cell) {
      const double bias = p.inputs[cell].bias;
      const bool agrees = gain == 1 && p.hit[cell] != 0;
      total += std::log(
          kFloor + (agrees ? 0 : RelativeError(got_[cell], gain * (p.values[cell] - bias) + bias)));
    }
    return total / static_cast<double>(size());
  };
  p.distance = p.gain == 0 ? distance(1) : std::min(distance(1), distance(p.gain) + 0.02);
}

Eigen::MatrixXd Grid::RunningSums(const Model& model, size_t branch, int64_t granule) const {
  const std::shared_ptr<const DecodedRows> a = Decode(model, 0);
  const std::shared_ptr<const DecodedRows> b = Decode(model, branch + 1);
  const int64_t granules = (model.depth + granule - 1) / granule;
  Eigen::MatrixXd sums(granules + 1, size());
  for (int64_t cell = 0; cell < size(); ++cell) {
    const double* x = a->values.col(cell % std::ssize(rows_)).data();
    const double* y = b->values.col(cell / std::ssize(rows_)).data();
    sums(0, cell) = AccAt(model.problem, At(cell));
    for (int64_t g = 0; g < granules; ++g) {
      const int64_t first = g * granule;
      sums(g + 1, cell) =
          sums(g, cell) +
          std::inner_product(x + first, x + std::min(first + granule, model.depth), y + first, 0.0);
    }
  }
  return sums;
}

}  // namespace fpemu::diagnosis
