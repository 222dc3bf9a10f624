#include "layers/diagnosis/inquiry.h"

#include <fmt/core.h>

#include "fpemu/formats/error.h"
#include "fpemu/formats/parallel.h"
#include "layers/search.h"
#include "spread.h"
#include "text.h"

namespace fpemu::layers {
namespace {

std::vector<int64_t> BadExperts(const ops::Layer& layer, const std::vector<int64_t>& bad_rows) {
  if (!layer.experts) return {};
  const ops::Experts& experts = *layer.experts;
  std::vector<int64_t> bad = Indices(experts.count);
  std::erase_if(bad, [&](int64_t expert) {
    bool used = false;
    for (int64_t pair = 0; pair < std::ssize(experts.ids); ++pair) {
      if (experts.ids[pair] != expert) continue;
      if (!std::ranges::binary_search(bad_rows, pair / experts.slots)) return true;
      used = true;
    }
    return !used;
  });
  return bad;
}

}  // namespace

std::string StageOf(const ops::Layer& layer, const Cause& cause) {
  const std::string tensor = cause.operand.value_or("");
  if (!cause.stage.empty()) return cause.stage;
  if (cause.id == "gate-up" || cause.id == "activation") return "gate";
  if (tensor.starts_with("out") || cause.id.ends_with("-rounding"))
    return layer.output.quantized ? "quantize" : "store";
  if (layer.norm) return "rmsnorm";
  if (!layer.experts) return layer.product ? "product" : "gate";
  if (tensor.ends_with('1')) return "first product";
  if (tensor.ends_with('2')) return "second product";
  if (tensor.starts_with("h_")) return "requantize";
  return tensor == "topk_weights" || tensor.empty()
             ? (cause.id == "recipe" ? "dispatch" : "combine")
             : "dispatch";
}

Inquiry::Inquiry(const Case& input, const Resolver& resolve, Hearing& hearing, Engine& engine,
                 const Progress& progress)
    : input_(input),
      resolve_(resolve),
      layer_(resolve(input)),
      hearing_(hearing),
      engine_(engine),
      progress_(progress),
      bad_rows_(hearing.BadRows()),
      bad_experts_(BadExperts(layer_, bad_rows_)) {
  constexpr int64_t kTokens = 4;  // each has its own experts to read
  const std::vector<WorstOutput>& worst = hearing.report.drift.worst;
  sample_ = SamplePiece(layer_, Spread(bad_rows_, layer_.experts ? kTokens : 16),
                        worst.empty() ? 0 : worst[0].at.column);
}

int64_t Inquiry::Affordable(int64_t milliseconds, int64_t rows) const {
  constexpr int64_t kNanosecondsEach = 300'000;  // to resolve a case and start its stages
  // With few rows, the cost lies in unpacking the weights, about half a nanosecond each.
  const int64_t weights = layer_.work * (layer_.experts ? rows : 1);
  return milliseconds * 1'000'000 / (kNanosecondsEach + weights / 2 + 20 * rows * layer_.columns);
}

ops::Layer Inquiry::LayerWith(const Fault& fault) const {
  Case changed = input_;
  if (fault.apply) fault.apply(changed);
  ops::Layer layer = resolve_(changed);
  if (fault.alter) fault.alter(layer);
  return layer;
}

Settings Inquiry::ArithmeticFor(const ops::Layer& layer) const {
  Settings settings = hearing_.arithmetic;
  for (const auto& [name, value] : input_.settings.values()) settings.Erase(AnyKey(name));
  // With a fault in the output, the search may have moved the router's weights to make up for it.
  if (!hearing_.passes() && layer.stages.front().name == "dispatch") settings.Erase(key::kRouterIn);
  settings.Update(layer.settings);
  for (const AnyKey found : std::initializer_list<AnyKey>{key::kOutRecipe, key::kUnit}) {
    if (hearing_.arithmetic.Has(found))
      settings.Set(found, hearing_.arithmetic.values().at(std::string(found.name)));
  }
  return settings;
}

double Inquiry::CostOf(const Fault& fault, const ops::Piece& piece, Engine& engine) const {
  try {
    const ops::Layer layer = LayerWith(fault);
    Trials trials(layer, engine);
    trials.Add(piece);
    return trials.Try(ArithmeticFor(layer)).cost;
  } catch (const Error&) {
    return HUGE_VAL;
  }
}

ops::Coded Inquiry::Got(const ops::Piece& piece) const {
  return ops::Written::Read(layer_, hearing_.arithmetic).value().Of(piece);
}

ops::Coded Inquiry::Emulated(const ops::Layer& layer, const ops::Piece& piece) const {
  const Settings settings = ArithmeticFor(layer);
  const ops::Context context = {layer, settings, piece, engine_};
  return Encoded(context, RunStages(context));
}

// The fault must pass beyond doubt: everywhere, or in all the bad rows and in no others.
std::optional<Inquiry::Held> Inquiry::Hold(const Fault& fault) {
  if (hearings_left_-- <= 0) return std::nullopt;
  if (progress_) progress_("emulating a fault", 0);
  Held held = {&fault, Hear(LayerWith(fault), engine_, progress_)};
  const Hearing& own = held.hearing;
  if (own.passes())
    return own.doubt.empty() && !own.lenient ? std::optional(std::move(held)) : std::nullopt;
  const std::vector<int64_t> spoiled = own.BadRows();
  const auto is_bad = [&](int64_t row) { return std::ranges::binary_search(bad_rows_, row); };
  if (spoiled.empty() || bad_rows_.empty() || std::ranges::any_of(spoiled, is_bad) ||
      fault.loses_precision)
    return std::nullopt;
  held.region = fmt::format(" It strikes only in the rows {}.", Runs(bad_rows_));
  return held;
}

bool Inquiry::TryFaults(const std::vector<Fault>& faults) {
  constexpr size_t kMostHearings = 3;
  constexpr double kNearer = 0.97;
  // A rival comes about as near on the sample. Others are not worth a hearing once a fault holds.
  constexpr double kAsNear = 1.02;
  if (faults.empty()) return false;
  const double before = CostOf({}, sample_, engine_);
  std::vector<std::pair<double, const Fault*>> nearer(faults.size());
  ParallelFor(std::ssize(faults), [&](int64_t i, int /*thread*/) {
    nearer[i] = {CostOf(faults[i], sample_, *MakeCpuEngine()), &faults[i]};
  });
  std::erase_if(nearer, [&](const auto& x) { return !(x.first < kNearer * before); });
  std::ranges::stable_sort(nearer, {}, &std::pair<double, const Fault*>::first);
  nearer.resize(std::min(nearer.size(), kMostHearings));

  std::optional<Held> best;
  std::vector<const Fault*> rivals;
  for (const auto& [cost, fault] : nearer) {
    if (best && cost > kAsNear * nearer.front().first &&
        best->hearing.report.verdict == Verdict::kBitExact)
      break;
    if (best && fault->cause.id == best->fault->cause.id && cost == nearer.front().first &&
        fault->cause.operand == best->fault->cause.operand)
      continue;
    if (!hearing_.passes() && !IsClose(*fault)) continue;
    std::optional<Held> own = Hold(*fault);
    if (!own) continue;
    const int64_t equal = own->hearing.report.bit_equal;
    if (best && equal == best->hearing.report.bit_equal) rivals.push_back(fault);
    if (best && equal <= best->hearing.report.bit_equal) continue;
    best = std::move(own);
    rivals.clear();
  }
  return best && Conclude(*best, rivals);
}

// Any honest arithmetic is within a few percent of any other, even through a quantizer.
bool Inquiry::IsClose(const Fault& fault) const {
  constexpr double kClose = 0.12;
  const ops::Coded got = Got(sample_);
  const ops::Coded emulated = Emulated(LayerWith(fault), sample_);
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    if (!std::isfinite(got.At(i) + emulated.At(i))) continue;
    errors += std::pow(got.At(i) - emulated.At(i), 2);
    squares += std::pow(got.At(i), 2);
  }
  return errors <= kClose * kClose * squares;
}

bool Inquiry::Conclude(const Held& best, const std::vector<const Fault*>& rivals) {
  // A step that mends a handful of outputs may do so by chance.
  constexpr int64_t kFewestMended = 8;
  Report& report = hearing_.report;
  const Report& mended = best.hearing.report;
  Cause cause = best.fault->cause;
  cause.stage = StageOf(layer_, cause);
  cause.text += best.region + fmt::format(mended.verdict == Verdict::kBitExact
                                              ? fmt::runtime(" That reproduces all {} outputs.")
                                              : fmt::runtime(" With that, all {} outputs pass."),
                                          Grouped(report.outputs));
  for (const Fault* rival : rivals) {
    if (rival->cause.id != cause.id) cause.alternatives.push_back(rival->cause.id);
    cause.text += " These inputs cannot tell it from this: " + rival->cause.text;
    if (rival->cause.fix != cause.fix)
      cause.fix += fmt::format(" For {}: {}", rival->cause.id, rival->cause.fix);
  }
  cause.confirmed = mended.bit_equal - report.bit_equal >= kFewestMended ||
                    mended.verdict == Verdict::kBitExact ||
                    (!best.fault->loses_precision && report.out_of_bound >= kFewestMended);
  cause.confirmed &= report.outputs - report.bit_equal >= kFewestMended;
  if (hearing_.passes() && !cause.confirmed) return false;
  if (!best.region.empty()) cause.settings = {};
  if (cause.id == "expert-index" && bad_rows_.size() == 1) {
    cause.alternatives.emplace_back("routing");
    cause.text += " But one bad token cannot tell it from a token sent to the wrong expert.";
    cause.telling = {"gaussian", 16 * layer_.experts.value().count, report.k, report.n};
    cause.fix += " More tokens would tell them apart.";
  }
  report.causes = {cause};
  report.findings.clear();
  if (best.fault->map) report.findings = {*best.fault->map};
  report.verdict = best.fault->loses_precision ? Verdict::kLossy : Verdict::kWrong;
  if (hearing_.lenient && report.out_of_bound == 0)
    report.bound.objection = "the errors are small, but they are exactly those of a fault";
  if (!best.fault->loses_precision) return true;
  report.arithmetic = mended.arithmetic;
  report.layer = mended.layer;
  report.bit_equal = mended.bit_equal;
  return true;
}

}  // namespace fpemu::layers
