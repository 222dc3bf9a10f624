// The order of the searches for a fault. One fault is likelier than two, and a simple one than an
// intricate one, so each search runs only if those before it explain nothing.
#include "diagnosis/diagnose.h"

#include <algorithm>
#include <cmath>

#include "diagnosis/inquiry.h"
#include "diagnosis/recovery/recovery.h"

namespace fpemu::diagnosis {
namespace {

constexpr int64_t kCells = 256;
constexpr int64_t kAnchors = 64;
// Of the bad outputs, the witnesses and the scene's grid each take at most this share. The rest
// can confirm a fault.
constexpr int64_t kBadPerUsed = 3;

// Bad outputs from all over. The first rows and columns are among them, as a stride that is too
// long leaves only those within the tensor.
std::vector<Position> WitnessesIn(const Inquiry& inquiry) {
  // Each has its own rows to decode.
  const int64_t spread = std::clamp<int64_t>((int64_t{1} << 19) / inquiry.base().depth, 12, 48);
  constexpr size_t kFirstLines = 6;
  const Scene& scene = inquiry.scene();
  const int64_t most = std::max<int64_t>(1, inquiry.geometry().count() / kBadPerUsed);
  std::vector<Position> all = scene.comparison.Pick(judge::kOutOfBound, std::min(spread, most));
  const Position& first = inquiry.geometry().first();
  const std::vector<int64_t>& rows = inquiry.geometry().rows();
  const std::vector<int64_t>& columns = inquiry.geometry().columns();
  for (size_t i = 0; i < 2 * kFirstLines && std::ssize(all) < most; ++i) {
    const Position at = {first.batch, rows[i / 2 % rows.size()],
                         columns[i % kFirstLines % columns.size()]};
    if ((scene.comparison.MarksAt(at) & judge::kOutOfBound) != 0 &&
        std::ranges::count(all, at) == 0)
      all.push_back(at);
  }
  Append(*scene.used, all);
  return all;
}

// Blocks of K that each count a whole number of times.
Faults WeightFaults(const Scene& scene) {
  constexpr double kWhole = 0.1;  // the distance from a whole number that the fit may leave
  const std::optional<Finding> finding = FindBlockWeights(scene);
  if (!finding) return {};
  const auto block = static_cast<int64_t>(finding->data.at("block")[0]);
  std::vector<float> weights;
  for (const double weight : finding->data.at("weights")) {
    if (std::abs(weight - std::round(weight)) > kWhole) return {};
    weights.insert(weights.end(), block / kGranule, static_cast<float>(std::round(weight)));
  }
  Fault fault = {{{.id = "k-range",
                   .text = finding->text,
                   .fix = "Check the K loop's bounds and step, and which stage of the pipeline "
                          "each step reads."}},
                 kDepth,
                 [weights](Model& changed) { changed.weights = weights; }};
  fault.bits = kFittedBits;
  fault.doubt = DoubtOfWeights(scene.model);
  return {fault};
}

class Detective {
 public:
  Detective(Inquiry& inquiry, const Siblings& siblings)
      : inquiry_(inquiry),
        thorough_(siblings.thorough),
        earlier_(siblings.cause),
        scene_(inquiry.scene()),
        anchors_(scene_.comparison.Pick(judge::kOutOfBound, kAnchors)),
        bench_(inquiry.NewBench(anchors_, {}, scene_.comparison.marks(), kCells)),
        witnesses_(inquiry.base(), inquiry.bound(), WitnessesIn(inquiry)) {
    const Problem& problem = inquiry.base().problem;
    const int64_t area = std::ssize(scene_.rows) * std::ssize(scene_.columns);
    if (area * std::ssize(inquiry.geometry().batches()) == problem.outputs()) return;
    const Grid grid =
        scene_.Square(std::clamp<int64_t>(inquiry.geometry().count() / kBadPerUsed, 1, kCells));
    scene_.Use(grid);
    inside_.emplace(grid, inquiry.base(), Hypothesis(), scene_.comparison.marks());
  }

  Diagnosis Run() {
    // Together, these keep a search that finds nothing well under a second on two cores.
    // A long K makes every other search dearer, so these two then get half.
    constexpr int64_t kLongK = 2048;
    const int64_t work_on_slips = (inquiry_.base().depth > kLongK ? 120 : 240) * kMillisecond;
    constexpr int64_t kWorkOnConfining = 30 * kMillisecond;
    inquiry_.Announce("trying known faults");
    if (earlier_) TryEarlierCause(*earlier_, work_on_slips / 4);
    if (found_) return Conclude();
    const std::vector<FaultRef> slips =
        Share(SiftSlips(witnesses_, AlongK::kAll, thorough_ ? work_on_slips : work_on_slips / 4));
    Try([&](const Bench& bench) {
      // A slip that the catalogue has too goes first, since it comes with its map.
      std::vector<FaultRef> faults = slips;
      Append(faults, inquiry_.SimpleFaults(bench));
      return faults;
    });
    RetryWhereRefuted();
    // A fault with a region may be a part of one of these.
    if (!found_ || found_->region) {
      Try([&](const Bench& bench) {
        std::vector<FaultRef> faults =
            Fitted(bench, {FitFusedScales, FitValueTable, FitScaleValues});
        Append(faults, inquiry_.Unwritten());
        return faults;
      });
    }
    if (found_ || (!thorough_ && inquiry_.doubtful())) return Conclude();
    if (!thorough_) {
      Diagnosis diagnosis;
      Investigate(scene_, inquiry_.geometry(), diagnosis);
      return diagnosis;
    }

    inquiry_.Announce("recovering what the kernel read");
    Diagnosis diagnosis = TraceOutputs(scene_).value_or(Diagnosis());
    if (std::ranges::any_of(diagnosis.causes, &Cause::confirmed)) return diagnosis;
    Faults faults = SiftSlips(witnesses_, AlongK::kSomePart, work_on_slips);
    Append(faults, ConfineAlongK(witnesses_, inquiry_.catalogue(), kWorkOnConfining));
    TryThese(faults);
    if (!found_) Try([](const Bench& bench) { return Fitted(bench, {FitHalfBlockShift}); });
    if (!found_) TryThese(WeightFaults(scene_));
    if (!found_) TryThese(Recover(scene_, witnesses_));
    std::optional<ScaleTrace> traced;
    for (const Lookup& lookup : Lookups(inquiry_.base())) {
      if (!found_ && !traced) traced = TraceScales(scene_, lookup);
    }
    if (traced) TryThese({traced->fault});
    std::optional<Hypothesis> partial;
    if (!found_ && !IsBlank()) found_ = FindPair(inquiry_, bench_, partial);
    if (!found_ && traced) return traced->diagnosis;
    if (found_ || (inquiry_.doubtful() && diagnosis.causes.empty())) return Conclude();

    if (std::optional<Cause> overflow = SuspectOffsetOverflow(inquiry_.geometry(), inquiry_.base()))
      diagnosis.causes.push_back(*overflow);
    if (diagnosis.causes.empty()) AddPartial(partial, diagnosis);
    if (diagnosis.causes.empty()) AddNearestRule(scene_, witnesses_, diagnosis);
    Investigate(scene_, inquiry_.geometry(), diagnosis);
    return diagnosis;
  }

 private:
  // On the whole output, and then inside the region of the bad outputs.
  void Try(const std::function<std::vector<FaultRef>(const Bench&)>& faults_for) {
    for (const Bench* bench : {&bench_, inside_ ? &*inside_ : nullptr}) {
      if (bench == nullptr || (found_ && !found_->region)) return;
      std::vector<FaultRef> faults = faults_for(*bench);
      std::erase_if(faults,
                    [&](const FaultRef& fault) { return found_ && fault->bits >= found_->Bits(); });
      const bool few = faults.size() < kAnchors;
      std::optional<Explanation> found = inquiry_.Settle(*bench, bench->Try(faults, few));
      if (found && (!found_ || found->Bits() < found_->Bits())) found_ = std::move(found);
    }
  }

  // The groups of a kernel share its fault, as a rule.
  void TryEarlierCause(const Cause& earlier, int64_t work) {
    const bool is_slip = earlier.id == "scale-layout" || earlier.id == "data-layout";
    std::vector<FaultRef> faults;
    if (is_slip) faults = Share(SiftSlips(witnesses_, AlongK::kAll, work, earlier.operand));
    Append(faults, inquiry_.SimpleFaults(bench_));
    std::erase_if(faults, [&](const FaultRef& fault) { return fault->causes[0].id != earlier.id; });
    found_ = inquiry_.Settle(bench_, bench_.Try(faults, false));
    if (found_ && found_->region) found_.reset();
  }

  void TryThese(const Faults& faults) {
    Try([shared = Share(faults)](const Bench&) { return shared; });
  }

  // A fault that fitted the grid and failed elsewhere shows where the grid was blind.
  void RetryWhereRefuted() {
    if (found_ || inquiry_.refuted().empty()) return;
    std::vector<Position> anchors = inquiry_.refuted().front().outcome.anchors;
    Append(anchors, anchors_);
    std::ranges::sort(anchors);
    const Bench bench = inquiry_.NewBench(anchors, {}, scene_.comparison.marks(), kCells);
    found_ = inquiry_.Settle(bench, bench.Try(inquiry_.SimpleFaults(bench), false));
  }

  // Whether one fault accounts for outputs that say too little to confirm any.
  bool IsBlank() const { return inquiry_.doubtful() && !inquiry_.doubtful()->outcome.informative; }

  void AddPartial(std::optional<Hypothesis> partial, Diagnosis& diagnosis) {
    const std::vector<FaultRef>& unwritten = inquiry_.Unwritten();
    if (!partial && !unwritten.empty() && unwritten[0]->provable) partial = {unwritten};
    if (!partial || partial->Ids().front().empty()) return;
    AddPartialFault(*partial->faults[0], inquiry_.Emulate(*partial), inquiry_.geometry().count(),
                    diagnosis);
  }

  Diagnosis Conclude() const {
    const Explanation& found = found_ ? *found_ : inquiry_.doubtful().value();
    Diagnosis diagnosis = DiagnosisOf(inquiry_.base(), inquiry_.bound(), found);
    if (!found_ && !found.outcome.informative && found.hypothesis.faults[0]->aspects != kWriting)
      Investigate(scene_, inquiry_.geometry(), diagnosis);
    return diagnosis;
  }

  Inquiry& inquiry_;
  bool thorough_;
  const std::optional<Cause>& earlier_;
  const Scene& scene_;
  std::vector<Position> anchors_;
  const Bench bench_;
  Witnesses witnesses_;
  std::optional<const Bench> inside_;  // none if the bad outputs lie all over
  std::optional<Explanation> found_;
};

}  // namespace

Diagnosis Diagnose(const Case& input, const Siblings& siblings, judge::Comparison& comparison,
                   double widest_rate, Engine& engine, const Progress& progress) {
  // No output is bad if an input file changed between two passes, which the caller then reports.
  if (comparison.Pick(judge::kOutOfBound, 1).empty()) return {};
  Inquiry inquiry(input, siblings, comparison, widest_rate, engine, progress);
  return Detective(inquiry, siblings).Run();
}

}  // namespace fpemu::diagnosis
