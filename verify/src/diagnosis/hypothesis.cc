#include "diagnosis/hypothesis.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "fpemu/formats/parallel.h"

namespace fpemu::diagnosis {
namespace {

std::vector<Scored> Collect(const std::vector<std::optional<Scored>>& results) {
  std::vector<Scored> scored;
  for (const std::optional<Scored>& result : results) {
    if (result) scored.push_back(*result);
  }
  return scored;
}

}  // namespace

std::vector<FaultRef> Share(const Faults& faults) {
  std::vector<FaultRef> shared;
  shared.reserve(faults.size());
  for (const Fault& fault : faults) shared.push_back(std::make_shared<Fault>(fault));
  return shared;
}

bool Hypothesis::Admits(const Fault& fault) const {
  return std::ranges::none_of(
      faults, [&](const FaultRef& own) { return (own->aspects & fault.aspects) != 0; });
}

Hypothesis Hypothesis::With(const FaultRef& fault) const {
  Hypothesis more = *this;
  more.faults.push_back(fault);
  std::ranges::stable_sort(more.faults, {}, &Fault::aspects);
  return more;
}

Model Hypothesis::Apply(Model model) const {
  for (const FaultRef& fault : faults) fault->apply(model);
  return model;
}

bool Hypothesis::OnlyLosesPrecision() const {
  return std::ranges::all_of(faults, [](const FaultRef& fault) { return fault->LosesPrecision(); });
}

std::vector<std::string> Hypothesis::Ids() const {
  std::vector<std::string> ids;
  for (const FaultRef& fault : faults) {
    for (const Cause& cause : fault->causes) {
      if (std::ranges::count(ids, cause.id) == 0) ids.push_back(cause.id);
    }
  }
  std::ranges::sort(ids);
  return ids;
}

double Hypothesis::Bits() const {
  double bits = 0;
  for (const FaultRef& fault : faults) bits += fault->bits;
  return bits;
}

Bench::Bench(Grid grid, const Model& base, Hypothesis start, std::span<const uint8_t> marks)
    : grid_(std::move(grid)), base_(base), start_(std::move(start)), model_(start_.Apply(base)) {
  grid_.Pin(base_);
  if (!start_.faults.empty()) grid_.Pin(model_);
  prediction_ = grid_.Predict(model_);
  const Problem& problem = grid_.problem();
  for (int64_t cell = 0; cell < grid_.size(); ++cell) {
    const Position at = grid_.At(cell);
    const bool bad = marks.empty()
                         ? prediction_.hit[cell] == 0
                         : (marks[(at.batch * problem.m + at.row) * problem.n + at.column] &
                            judge::kOutOfBound) != 0;
    suspects_.push_back(bad ? 1 : 0);
  }
}

// Faults apply in the order of their aspects. If the new fault comes last, it is applied to the
// starting model, whose operands are already decoded.
Model Bench::ModelOf(const FaultRef& fault) const {
  const Hypothesis both = start_.With(fault);
  return both.faults.back() == fault ? Hypothesis{{fault}}.Apply(model_) : both.Apply(base_);
}

Scored Bench::Score(const Hypothesis& hypothesis, const Model& model, const Fault& added) const {
  const Prediction prediction = grid_.Predict(model);
  // Predict does not model 16-bit partial sums, so its misses mean nothing for such a model.
  // FitPrecision has already matched that fault to the bits of single outputs.
  const bool narrow = model.arithmetic.path != base_.arithmetic.path;
  if (added.LosesPrecision() || narrow)
    return {hypothesis, narrow ? 0 : prediction.misses, prediction.distance,
            added.LosesPrecision() ? 1.0 : 0.0};
  // A cell with unknown inputs is normally no miss. But if under a tenth of the cells are known,
  // that would let any fault pass, so then every cell that differs counts.
  if (10 * std::ranges::count(prediction.known, 1) < grid_.size() &&
      prediction.hits < grid_.size()) {
    return {hypothesis, grid_.size() - prediction.hits, prediction.distance, 0};
  }
  int64_t suspects = 0;
  int64_t mended = 0;
  for (int64_t cell = 0; cell < grid_.size(); ++cell) {
    if (suspects_[cell] == 0 || (prediction.hit[cell] == 0 && prediction.known[cell] == 0))
      continue;
    ++suspects;
    // The grid's tolerance is wider than the bound, so a fault must also come nearer.
    const double before = std::abs(grid_.got()[cell] - prediction_.values[cell]);
    const double after = std::abs(grid_.got()[cell] - prediction.values[cell]);
    mended +=
        prediction.hit[cell] != 0 && (prediction_.hit[cell] == 0 || after < 0.7 * before) ? 1 : 0;
  }

  return {hypothesis, prediction.misses, prediction.distance,
          suspects == 0 ? 0 : static_cast<double>(mended) / suspects};
}

std::vector<Position> Bench::Suspects() const {
  constexpr int64_t kMost = 48;
  std::vector<int64_t> cells = Indices(grid_.size());
  std::erase_if(cells, [&](int64_t cell) { return suspects_[cell] == 0; });
  std::vector<Position> suspects;
  for (const int64_t cell : Spread(cells, kMost)) suspects.push_back(grid_.At(cell));
  return suspects;
}

std::vector<FaultRef> Bench::Nearest(std::vector<FaultRef> faults) const {
  constexpr int64_t kElementsToDecode = int64_t{1} << 23;  // about 25 ms of one core
  const int64_t lines =
      std::ssize(grid_.rows()) + std::ssize(grid_.columns()) * std::ssize(model_.problem.branches);
  const int64_t most = std::max<int64_t>(4, kElementsToDecode / lines / model_.depth);
  if (std::ssize(faults) <= most) return faults;
  Grid corner = grid_.Corner(4, 4);
  corner.Pin(model_);
  // The commoner faults keep their place where K is too long for all.
  std::ranges::stable_sort(faults, {}, [](const FaultRef& fault) {
    return std::pair(fault->is_rule() && !fault->common, fault->bits);
  });
  faults.resize(
      std::min<size_t>(faults.size(), std::max(most, kElementsToDecode / 4 / model_.depth)));
  std::vector<std::pair<double, FaultRef>> ranked(faults.size());
  ParallelFor(std::ssize(faults), [&](int64_t i, int /*thread*/) {
    ranked[i] = {start_.Admits(*faults[i]) ? corner.Predict(ModelOf(faults[i])).distance : HUGE_VAL,
                 faults[i]};
  });
  std::ranges::stable_sort(ranked, {}, &std::pair<double, FaultRef>::first);
  faults.clear();
  for (const auto& [distance, fault] : std::span(ranked).first(most)) faults.push_back(fault);
  return faults;
}

std::vector<Scored> Bench::Try(const std::vector<FaultRef>& faults, bool all) const {
  Grid corner = grid_.Corner(2, 2);
  corner.Pin(model_);
  Grid wider = grid_.Corner(4, 4);
  wider.Pin(model_);
  const Prediction before = corner.Predict(model_);
  std::vector<std::optional<Scored>> results(faults.size());
  ParallelFor(std::ssize(faults), [&](int64_t i, int /*thread*/) {
    if (!start_.Admits(*faults[i])) return;
    const Model model = ModelOf(faults[i]);
    if (!all && !faults[i]->LosesPrecision()) {
      const Prediction look = corner.Predict(model);
      if (look.misses > (before.misses > 1 ? 1 : 0)) return;
      // A layout that leads out of the tensor gets a second look, where it must give some output.
      if (look.hits == 0 && faults[i]->is_rule() && !faults[i]->map &&
          wider.Predict(model).hits == 0)
        return;
    }
    results[i] = Score(start_.With(faults[i]), model, *faults[i]);
  });
  return Collect(results);
}

std::vector<Scored> Bench::TryPairs(const std::vector<FaultRef>& faults) const {
  const int64_t most = (int64_t{1} << 22) / base_.depth;
  std::vector<Hypothesis> pairs;
  for (size_t i = 0; i < faults.size(); ++i) {
    const Hypothesis first = {{faults[i]}};
    for (size_t j = i + 1; j < faults.size() && std::ssize(pairs) < most; ++j) {
      if (first.Admits(*faults[j])) pairs.push_back(first.With(faults[j]));
    }
  }
  const Grid one = grid_.Corner(1, 1);
  const Grid few = grid_.Corner(3, 3);
  std::vector<std::optional<Scored>> results(pairs.size());
  ParallelFor(std::ssize(pairs), [&](int64_t i, int /*thread*/) {
    const Model model = pairs[i].Apply(base_);
    if (one.Predict(model).misses > 0) return;
    const Prediction look = few.Predict(model);
    if (look.misses <= 1 && look.hits > 0) results[i] = Score(pairs[i], model, *pairs[i].faults[0]);
  });
  return Collect(results);
}

}  // namespace fpemu::diagnosis
