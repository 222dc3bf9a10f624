#include "diagnosis/recovery/witnesses.h"

#include <algorithm>
#include <cmath>

#include "fpemu/emu/reference.h"

#include "fpemu/formats/parallel.h"

namespace fpemu::diagnosis {
namespace {

Eigen::Map<const Eigen::ArrayXd> AsArray(const std::vector<double>& values) {
  return {values.data(), std::ssize(values)};
}

const std::vector<double>& ValuesOfItems(const Model& model, const Lookup& lookup) {
  static const std::vector<double> floats;
  const OperandModel& operand = *model.operands[lookup.target.operands[0]];
  if (lookup.part == Lookup::Part::kFactor) return floats;
  return lookup.part == Lookup::Part::kData ? operand.ElementValues() : operand.ScaleValues();
}

// Running totals of some changes, and of how many are unknown, so that any stretch takes two reads.
class RunningChanges {
 public:
  void Set(const Changes& changes) {
    totals_.resize(changes.rows() + 1);
    for (Eigen::Index i = 0; i < changes.rows(); ++i) {
      const Total& before = totals_[i];
      totals_[i + 1] =
          std::isfinite(changes(i, 0) + changes(i, 1))
              ? Total{before.first + changes(i, 0), before.second + changes(i, 1), before.unknown}
              : Total{before.first, before.second, before.unknown + 1};
    }
  }

  struct Total {
    double first = 0;
    double second = 0;
    int64_t unknown = 0;
  };

  bool Misses(const rules::Stretch& range, double wanted, double room) const {
    const Total& low = totals_[range.first];
    const Total& high = totals_[range.end];
    return std::abs(high.first - low.first - wanted) > room && high.unknown == low.unknown;
  }

  Total Over(const rules::Stretch& stretch) const {
    const int64_t size = std::ssize(totals_) - 1;
    Total total;
    for (int64_t start = 0; start + stretch.first < size;
         start += stretch.period != 0 ? stretch.period : size) {
      const Total& low = totals_[start + stretch.first];
      const Total& high = totals_[start + std::min(stretch.end, size - start)];
      total = {total.first + high.first - low.first, total.second + high.second - low.second,
               total.unknown + high.unknown - low.unknown};
    }
    return total;
  }

 private:
  std::vector<Total> totals_;
};

}  // namespace

Eigen::ArrayXd SumsOfRuns(const Eigen::ArrayXd& values, int64_t run) {
  if (run == 1) return values;
  Eigen::ArrayXd sums(CeilDiv(values.size(), run));
  for (Eigen::Index i = 0; i < sums.size(); ++i)
    sums[i] = values.segment(i * run, std::min(run, values.size() - i * run)).sum();
  return sums;
}

Witnesses::Witnesses(const Model& model, const judge::Bound& bound, std::span<const Position> bad)
    : model_(model), epilogue_(model.epilogue()) {
  const judge::Bound own = bound.With(epilogue_, model.slack);
  const FloatFormat& format = model.problem.out_format;
  std::map<rules::Index, std::shared_ptr<const ModelRow>> rows;
  const auto index_of = [](size_t operand, const Position& at) {
    return rules::Index{static_cast<int64_t>(operand), at.batch, operand == 0 ? at.row : at.column};
  };
  for (const Position& at : bad) {
    for (size_t operand = 0; operand < model.operands.size(); ++operand)
      rows[index_of(operand, at)];
  }
  ParallelFor(std::ssize(rows), [&](int64_t i, int /*thread*/) {
    auto& [index, row] = *std::next(rows.begin(), i);
    row = std::make_shared<const ModelRow>(model.Row(index[0], index[1], index[2]));
  });
  for (const Position& at : bad) {
    Witness witness = {.at = at, .inputs = model.InputsAt(at)};
    witness.inputs.alpha = RoundTo(epilogue_.alpha, witness.inputs.alpha);
    witness.got = Decode(format, judge::OutputAt(model.problem, at));
    judge::PerBranch errors = {};
    for (size_t operand = 0; operand < model.operands.size(); ++operand) {
      const std::shared_ptr<const ModelRow>& kept = witness.rows[operand] =
          rows.at(index_of(operand, at));
      if (operand == 0) continue;
      const Eigen::ArrayXd products = AsArray(witness.rows[0]->values) * AsArray(kept->values);
      const double acc = operand == 1 ? AccAt(model.problem, at) : 0;
      const double sum = witness.sums[operand - 1] = products.sum() + acc;
      // The faulty sum may be far larger than the right one.
      const double faulty = linear() ? std::abs(witness.got / witness.inputs.alpha) : 0;
      errors[operand - 1] = own.SumError(judge::TypicalTotal(
          sum, acc,
          {.spread = std::sqrt(products.square().sum()) + faulty, .walk = std::abs(sum)}));
    }
    const judge::Estimate right = own.Smooth(witness.inputs, witness.sums, errors);
    // A whole unit in the last place also covers a cast that truncates.
    witness.tolerance = right.error + 2 * judge::HalfUlp(format) * std::abs(witness.got) +
                        Decode(format, 1U << format.padding_bits);
    // Any small change of the sum mends an output that is only just wrong.
    constexpr double kTellingError = 3;  // times the tolerance
    const double error = std::abs(witness.got - right.value) / witness.tolerance;
    witness.bits = std::log2(std::max(1.0, error / kTellingError));
    if (std::isfinite(error + witness.tolerance)) all_.push_back(std::move(witness));
  }
  // Rounded, so that the order of `bad` decides among the many that tell about as much.
  std::ranges::stable_sort(all_, std::greater(),
                           [](const Witness& x) { return std::floor(x.bits / 2); });
}

std::optional<rules::Stretch> Witnesses::Sift(
    std::span<const rules::Stretch> stretches,
    const std::function<bool(size_t witness, Changes& changes)>& changes, int64_t& work) const {
  constexpr int64_t kWorkPerStretch = 8;
  constexpr int64_t kActivationCost = 6;
  // A candidate that reads outside the dump cannot be refuted there, so it must soon explain
  // others.
  constexpr int kMostExcuses = 4;
  struct Alive {
    const rules::Stretch* stretch;
    double bits = 0;
    int excuses = 0;
  };
  std::vector<Alive> alive;
  Changes own;
  RunningChanges running;
  bool first = true;
  for (size_t i = 0; i < all_.size() && (first || !alive.empty()); ++i) {
    if (!changes(i, own)) continue;
    running.Set(own);
    work += kWorkPerStretch * std::ssize(alive) * (linear() ? 1 : kActivationCost);
    const auto survives = [&](Alive& x) {
      const RunningChanges::Total total = running.Over(*x.stretch);
      if (total.unknown > 0) return ++x.excuses <= kMostExcuses + x.bits;
      x.bits += all_[i].bits;
      return Accepts(all_[i], total.first, total.second);
    };
    if (std::exchange(first, false)) {
      // Nearly all of the work is here, so a plain range gets a quick test first.
      const double wanted =
          (all_[i].got - all_[i].inputs.bias) / all_[i].inputs.alpha - all_[i].sums[0];
      const double room =
          linear() ? 2 * std::abs(all_[i].tolerance / all_[i].inputs.alpha) : HUGE_VAL;
      for (const rules::Stretch& stretch : stretches) {
        if (stretch.period == 0 && !stretch.whole() && running.Misses(stretch, wanted, room))
          continue;
        if (Alive x = {&stretch}; survives(x)) alive.push_back(x);
      }
      work += std::ssize(stretches) * (linear() ? 2 : kWorkPerStretch * kActivationCost);
      continue;
    }
    size_t kept = 0;
    for (Alive& x : alive) {
      if (survives(x)) alive[kept++] = x;
    }
    alive.resize(kept);
  }
  const auto proven =
      std::ranges::find_if(alive, [](const Alive& x) { return x.bits >= rules::kSpareBits; });
  return proven == alive.end() ? std::nullopt : std::optional(*proven->stretch);
}

Misreader::Misreader(const Witnesses& witnesses, const Lookup& lookup, int64_t cell,
                     std::shared_ptr<Rows> rows)
    : witnesses_(witnesses),
      model_(witnesses.model()),
      lookup_(lookup),
      cell_(cell),
      term_(lookup.part == Lookup::Part::kData || lookup.moves_both() ? 1 : lookup.span),
      values_(ValuesOfItems(model_, lookup)),
      terms_(witnesses.all().size()),
      rows_(std::move(rows)),
      addresses_(lookup.site->size()[rules::kColumn]) {}

const Misreader::Terms& Misreader::TermsOf(size_t index) {
  std::optional<Terms>& terms = terms_[index];
  if (terms) return *terms;
  const Witnesses::Witness& witness = witnesses_.all()[index];
  const int64_t k = model_.problem.k;
  // What the lookup leaves as it is of an operand's values.
  const auto rest = [&](size_t operand) -> Eigen::ArrayXd {
    const ModelRow& row = *witness.rows[operand];
    const bool struck = std::ranges::count(lookup_.target.operands, operand) > 0;
    if (struck && lookup_.moves_both()) return Eigen::ArrayXd::Ones(k);
    if (struck && lookup_.part == Lookup::Part::kData) return AsArray(row.scales).head(k);
    return AsArray(struck && lookup_.part == Lookup::Part::kScales ? row.elements : row.values)
        .head(k);
  };
  terms.emplace();
  for (size_t branch = 0; branch + 1 < model_.operands.size(); ++branch) {
    terms->weights[branch] = SumsOfRuns(rest(0) * rest(branch + 1), term_);
    terms->right[branch] = SumsOfRuns(
        (AsArray(witness.rows[0]->values) * AsArray(witness.rows[branch + 1]->values)).head(k),
        cell_);
  }
  if (lookup_.part != Lookup::Part::kFactor) return *terms;
  const Factor& factor = model_.factors[lookup_.factor];
  uint32_t bits = 0;
  factor.stored.Load(lookup_.site->Address(factor.stored.StartOf(
                         witness.at.batch, factor.of_a ? witness.at.row : witness.at.column)),
                     bits);
  const double right = std::bit_cast<float>(bits);
  terms->weights[0][0] = factor.is_bias ? 1.0 / witness.inputs.alpha : witness.sums[0] / right;
  terms->right[0][0] = terms->weights[0][0] * right;
  return *terms;
}

void Misreader::Fetch(size_t operand, Eigen::ArrayXd& found) {
  const int64_t width = lookup_.span / term_;
  found.resize(std::ssize(addresses_) * width);
  double* to = found.data();
  if (!lookup_.moves_both()) {
    const Stored& stored = lookup_.StoredIn(model_, operand);
    items_.resize(addresses_.size());
    const bool inside = stored.Load(addresses_, items_);
    const double* values = values_.data();
    if (width == 2) {
      for (const uint32_t item : items_) {
        *to++ = values[item & 15];
        *to++ = values[item >> 4];
      }
    } else {
      std::ranges::transform(items_, to, [&](uint32_t item) { return ValueOf(values_, item); });
    }
    for (Eigen::Index i = 0; !inside && i < std::ssize(addresses_); ++i) {
      if (!stored.site()->Holds(addresses_[i]) && addresses_[i] != rules::kZeroPadding)
        found[i * width] = NAN;
    }
    return;
  }
  const rules::Site& site = *lookup_.site;
  const float* row = nullptr;
  int64_t held = -1;
  for (const int64_t address : addresses_) {
    if (!site.Holds(address)) {
      to = std::fill_n(to, width, NAN);
      continue;
    }
    const auto [line, block] = std::div(address, std::ssize(addresses_));
    if (line != std::exchange(held, line)) {
      std::vector<float>& kept = (*rows_)[{operand, line}];
      if (kept.empty()) {
        const rules::Index from = site.Item(address);
        std::vector<double> values(model_.depth);
        model_.Values(operand, from[rules::kBatch], from[rules::kRow], values);
        work_ += kWorkPerElement * model_.depth;
        kept.assign(values.begin(), values.end());
      }
      row = kept.data();
    }
    to = std::copy_n(row + block * width, width, to);
  }
}

const Eigen::ArrayXd* Misreader::Find(const rules::Rule& rule, size_t operand, int64_t batch,
                                      int64_t row) {
  constexpr int64_t kWorkPerCall = 150;
  constexpr int64_t kWorkPerAddress = 2;
  work_ += kWorkPerCall;
  const rules::Site& site = lookup_.SiteIn(model_, operand);
  // Two addresses show whether most of the row is outside the dump.
  const auto is_outside = [&](int64_t column) {
    int64_t address = 0;
    lookup_.Locate(model_, operand, rule, batch, row, column, {&address, 1});
    return !site.Holds(address) && address != rules::kZeroPadding;
  };
  if (is_outside(std::ssize(addresses_) / 4) && is_outside(std::ssize(addresses_) * 3 / 4))
    return nullptr;
  lookup_.Locate(model_, operand, rule, batch, row, 0, addresses_);
  Fetch(operand, found_[operand]);
  work_ += kWorkPerAddress * std::ssize(addresses_) + found_[operand].size() / 2;
  return &found_[operand];
}

std::optional<std::vector<int64_t>> Misreader::Slide(int64_t reach) {
  const rules::Site& site = *lookup_.site;
  const Axis& columns = site.placement().column;
  if (lookup_.part != Lookup::Part::kData || !witnesses_.linear() || columns.rank != 1 ||
      columns.Offset(1) != 1)
    return std::nullopt;
  const Witnesses::Witness& witness = witnesses_.all().front();
  const size_t operand = lookup_.target.operands[0];
  const Stored& stored = lookup_.StoredIn(model_, operand);
  const int64_t home = site.Address(
      stored.StartOf(witness.at.batch, operand == 0 ? witness.at.row : witness.at.column));
  const int64_t first = std::max(site.first, home - reach);
  const int64_t end = std::min(site.end, home + reach + std::ssize(addresses_));
  Eigen::VectorXf memory((end - first) * lookup_.span);
  for (int64_t i = 0; i < memory.size(); ++i) {
    uint32_t item = 0;
    stored.Load(first + i / lookup_.span, item);
    memory[i] = static_cast<float>(ValueOf(values_, item >> 4 * (i % lookup_.span)));
  }
  const Terms& terms = TermsOf(0);
  const Eigen::VectorXf weights = terms.weights[0].cast<float>();
  std::vector<int64_t> distances;
  for (int64_t start = first; start + std::ssize(addresses_) <= end; ++start) {
    const double sum = weights.dot(memory.segment((start - first) * lookup_.span, weights.size()));
    if (witnesses_.Accepts(witness, sum - terms.right[0][0], 0)) distances.push_back(start - home);
  }
  std::ranges::stable_sort(distances, {}, [](int64_t distance) { return std::abs(distance); });
  return distances;
}

bool Misreader::operator()(const rules::Rule& rule, size_t index, Changes& changes) {
  const Position& at = witnesses_.all()[index].at;
  std::array<bool, 3> struck = {};
  for (const size_t operand : lookup_.target.operands) {
    if (Find(rule, operand, at.batch, operand == 0 ? at.row : at.column) == nullptr) return false;
    struck[operand] = true;
  }
  const Terms& terms = TermsOf(index);
  changes.setZero(terms.right[0].size(), 2);
  for (size_t branch = 0; branch + 1 < model_.operands.size(); ++branch) {
    if (!struck[0] && !struck[branch + 1]) continue;
    if (changes.rows() == 1 && !(struck[0] && struck[branch + 1])) {
      changes(0, static_cast<Eigen::Index>(branch)) =
          terms.weights[branch].matrix().dot(found_[struck[0] ? 0 : branch + 1].matrix()) -
          terms.right[branch][0];
      continue;
    }
    products_ = terms.weights[branch] * found_[struck[0] ? 0 : branch + 1];
    if (struck[0] && struck[branch + 1]) products_ *= found_[branch + 1];
    changes.col(static_cast<Eigen::Index>(branch)) =
        SumsOfRuns(products_, CeilDiv(cell_, term_)) - terms.right[branch];
  }
  return true;
}

}  // namespace fpemu::diagnosis
