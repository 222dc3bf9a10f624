#include "layers/diagnose.h"

#include <fmt/core.h>

#include "fpemu/formats/error.h"
#include "judge/comparison.h"
#include "layers/faults.h"
#include "layers/rounding.h"
#include "layers/search.h"
#include "text.h"

namespace fpemu::layers {
namespace {

class LayerDiagnoser {
 public:
  LayerDiagnoser(const Case& input, const Resolver& resolve, Hearing& hearing, Engine& engine,
                 const Progress& progress)
      : input_(input),
        resolve_(resolve),
        layer_(resolve(input)),
        hearing_(hearing),
        report_(hearing.report),
        engine_(engine),
        progress_(progress),
        bad_rows_(hearing.BadRows()),
        sample_(SamplePiece(layer_, bad_rows_,
                            report_.drift.worst.empty() ? 0 : report_.drift.worst[0].at.column)) {}

  void Run() {
    if (!hearing_.passes() && FindUnwritten()) return;
    if (TryFaults(FaultsOf(input_, layer_)) || hearing_.passes()) return;
    if (layer_.experts && layer_.stages.front().name == "dispatch" &&
        layer_.stages.back().name == "combine" && FindMisrouting()) {
      return;
    }
    AddFindings();
  }

 private:
  // Of a changed case on some rows, under the arithmetic that came nearest to the kernel.
  double CostOf(const Case& changed, const ops::Piece& piece) const {
    try {
      const ops::Layer layer = resolve_(changed);
      Settings settings = hearing_.arithmetic;
      for (const auto& [name, value] : input_.settings.values()) settings.Erase(AnyKey(name));
      settings.Update(layer.settings);
      for (const AnyKey found : std::initializer_list<AnyKey>{key::kOutRecipe, key::kUnit}) {
        if (hearing_.arithmetic.Has(found))
          settings.Set(found, hearing_.arithmetic.values().at(std::string(found.name)));
      }
      Trials trials(layer, engine_);
      trials.Add(piece);
      return trials.Try(settings).cost;
    } catch (const Error&) {
      return HUGE_VAL;  // the fault does not suit these tensors
    }
  }

  // The hearing of a changed case, if that passes beyond doubt.
  std::optional<Hearing> Passing(const Case& changed) const {
    Hearing own = Hear(resolve_(changed), engine_, progress_);
    const bool passes = own.passes() && own.doubt.empty() && !own.lenient;
    return passes ? std::optional(std::move(own)) : std::nullopt;
  }

  std::string Proof(const Hearing& own) const {
    return own.report.verdict == Verdict::kBitExact
               ? fmt::format(" That reproduces all {} outputs.", Grouped(report_.outputs))
               : fmt::format(" With that, all {} outputs pass.", Grouped(report_.outputs));
  }

  bool TryFaults(const std::vector<Fault>& faults) {
    constexpr size_t kMostHearings = 4;
    const auto applied = [&](const Fault& fault) {
      Case changed = input_;
      fault.apply(changed);
      return changed;
    };
    const double before = CostOf(input_, sample_);
    std::vector<std::pair<double, const Fault*>> nearer;
    for (const Fault& fault : faults) {
      const double cost = CostOf(applied(fault), sample_);
      if (cost < 0.97 * before) nearer.emplace_back(cost, &fault);
    }
    std::ranges::stable_sort(nearer, {}, &std::pair<double, const Fault*>::first);
    nearer.resize(std::min(nearer.size(), kMostHearings));

    std::optional<Hearing> best;
    Cause cause;
    bool lossy = false;
    for (const auto& [cost, fault] : nearer) {
      std::optional<Hearing> own = Passing(applied(*fault));
      if (!own) continue;
      if (best && own->report.bit_equal == best->report.bit_equal && fault->cause.id != cause.id) {
        cause.alternatives.push_back(fault->cause.id);
        cause.text += " These inputs cannot tell it from this: " + fault->cause.text;
      }
      if (best && own->report.bit_equal <= best->report.bit_equal) continue;
      best = std::move(own);
      cause = fault->cause;
      cause.text += Proof(*best);
      lossy = fault->loses_precision;
    }
    if (!best) return false;
    // A step that mends a handful of outputs may do so by chance.
    constexpr int64_t kFewestMended = 8;
    const int64_t mended = best->report.bit_equal - report_.bit_equal;
    cause.confirmed = mended >= kFewestMended || best->report.verdict == Verdict::kBitExact;
    cause.confirmed &= report_.outputs - report_.bit_equal >= kFewestMended;
    if (hearing_.passes() && !cause.confirmed) return false;
    if (cause.id == "expert-index" && bad_rows_.size() == 1) {
      cause.alternatives.emplace_back("routing");
      cause.text += " But one bad token cannot tell it from a token sent to the wrong expert.";
    }
    report_.causes = {cause};
    report_.verdict = lossy ? Verdict::kLossy : Verdict::kWrong;
    if (hearing_.lenient && report_.out_of_bound == 0)
      report_.bound.objection = "the errors are small, but they are exactly those of a fault";
    if (!lossy) return true;
    report_.arithmetic = best->report.arithmetic;
    report_.layer = best->report.layer;
    report_.bit_equal = best->report.bit_equal;
    return true;
  }

  // Whether every bad output holds the same zero or NaN.
  bool FindUnwritten() {
    constexpr int64_t kFewest = 8;
    if (report_.out_of_bound < kFewest) return false;
    const ops::Piece piece = {bad_rows_, {0, layer_.columns}};
    const ops::Coded got = ops::Written::Read(layer_, hearing_.arithmetic).value().Of(piece);
    int64_t zeros = 0;
    int64_t nans = 0;
    for (int64_t i = 0; i < got.size(); ++i) {
      const int64_t at = bad_rows_[i / got.columns] * got.columns + i % got.columns;
      if ((hearing_.marks[at] & judge::kOutOfBound) == 0) continue;
      zeros += got.At(i) == 0 ? 1 : 0;
      nans += std::isnan(got.At(i)) ? 1 : 0;
    }
    if (std::max(zeros, nans) < report_.out_of_bound) return false;
    // Where every row is blank, a factor that flushes or overflows would look the same.
    report_.causes.push_back(
        {"unwritten", layer_.output.name, std::ssize(bad_rows_) < layer_.rows,
         fmt::format("Every bad output is {}, in the rows {}: nothing was written there.",
                     zeros > 0 ? "zero" : "NaN", Runs(bad_rows_)),
         "Check the grid and the masks at those rows."});
    return report_.causes.back().confirmed;
  }

  // For a few bad tokens: the slot whose expert is missing, and the expert that stands in for it.
  bool FindMisrouting() {
    constexpr size_t kMostTokens = 4;
    if (bad_rows_.empty() || bad_rows_.size() > kMostTokens || layer_.couples_rows) return false;
    const ops::Experts& experts = layer_.experts.value();
    std::vector<int64_t> ids = experts.ids;
    Case changed = input_;
    changed.tensors.erase("expert_map");
    changed.settings.Erase(key::kFirstExpert);
    const auto cost_with = [&](int64_t pair, int64_t id) {
      ids[pair] = id;
      changed.tensors["topk_ids"] =
          CopyTensor(DType::kI64, input_.tensors.at("topk_ids").shape, ids);
      return CostOf(changed, SamplePiece(layer_, {pair / experts.slots}));
    };

    std::string text;
    for (const int64_t token : bad_rows_) {
      std::tuple<double, int64_t, int64_t> best = {HUGE_VAL, 0, -1};  // the cost, the pair, the id
      for (int64_t pair = token * experts.slots; pair < (token + 1) * experts.slots; ++pair) {
        best = std::min(best, {cost_with(pair, -1), pair, -1});
        ids[pair] = experts.ids[pair];
      }
      const int64_t pair = std::get<1>(best);
      for (int64_t id = 0; id < experts.count; ++id)
        best = std::min(best, {cost_with(pair, id), pair, id});
      const int64_t id = std::get<2>(best);
      if (id == experts.ids[pair]) return false;
      cost_with(pair, id);
      text += id < 0
                  ? fmt::format("Token {} never reaches its expert {}. ", token, experts.ids[pair])
                  : fmt::format("Token {} goes to expert {} in place of {}. ", token, id,
                                experts.ids[pair]);
    }
    const std::optional<Hearing> own = Passing(changed);
    if (!own) return false;
    report_.causes = {{"routing", "topk_ids", true, text + Proof(*own).substr(1),
                       "Check how tokens are sorted by expert, and the padding between experts."}};
    return true;
  }

  void AddFindings() {
    if (bad_rows_.empty()) return;
    if (std::ssize(bad_rows_) < layer_.rows) {
      report_.findings.push_back({.id = "rows",
                                  .text = fmt::format("Only the rows {} are bad.", Runs(bad_rows_)),
                                  .data = {{"rows", {bad_rows_.begin(), bad_rows_.end()}}}});
    }
    if (layer_.experts) AddCommonExperts();

    const ops::Context context = {layer_, hearing_.arithmetic, sample_, engine_};
    const ops::Coded emulated = Encoded(context, RunStages(context));
    const ops::Coded got = ops::Written::Read(layer_, hearing_.arithmetic).value().Of(sample_);
    double errors = 0;
    double products = 0;
    double squares = 0;
    for (int64_t i = 0; i < got.size(); ++i) {
      const double error = got.At(i) - emulated.At(i);
      if (!std::isfinite(error)) continue;
      errors += error * error;
      products += error * emulated.At(i);
      squares += emulated.At(i) * emulated.At(i);
    }
    const double residual = std::sqrt(std::max(0.0, 1 - products * products / squares / errors));
    if (!(residual < 0.5)) return;
    const double gain = 1 + products / squares;
    report_.findings.push_back(
        {"gain",
         fmt::format("The bad rows are about {:.4g} times the right ones.", gain),
         residual,
         {{"gain", {gain}}}});
  }

  // An expert that all the bad tokens use, and no good one.
  void AddCommonExperts() {
    const ops::Experts& experts = layer_.experts.value();
    for (int64_t expert = 0; expert < experts.count && bad_rows_.size() > 1; ++expert) {
      std::vector<int64_t> users;
      for (int64_t pair = 0; pair < std::ssize(experts.ids); ++pair) {
        if (experts.ids[pair] == expert) users.push_back(pair / experts.slots);
      }
      if (users != bad_rows_ || std::ssize(users) == layer_.rows) continue;
      report_.findings.push_back(
          {.id = "expert",
           .text = fmt::format("The bad tokens are exactly those that go to expert {}.", expert),
           .data = {{"expert", {static_cast<double>(expert)}}}});
    }
  }

  const Case& input_;
  const Resolver& resolve_;
  ops::Layer layer_;
  const Hearing& hearing_;
  Report& report_;
  Engine& engine_;
  const Progress& progress_;
  std::vector<int64_t> bad_rows_;
  ops::Piece sample_;
};

}  // namespace

void Diagnose(const Case& input, const Resolver& resolve, Hearing& hearing, Engine& engine,
              const Progress& progress) {
  LayerDiagnoser(input, resolve, hearing, engine, progress).Run();
}

}  // namespace fpemu::layers
