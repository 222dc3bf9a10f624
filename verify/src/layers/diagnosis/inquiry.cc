#include "layers/diagnosis/inquiry.h"

#include <fmt/core.h>

#include <algorithm>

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
  if ((cause.id == "gate-up" && tensor.empty()) || cause.id == "activation") return "gate";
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

int64_t Inquiry::WorkOf(int64_t rows) const {
  constexpr int64_t kToResolve = 200'000;
  constexpr int64_t kPerOutput = 40;
  // With few rows, the cost lies in unpacking the weights, about a nanosecond each.
  const int64_t copies =
      layer_.experts ? std::min(rows, CeilDiv(layer_.experts->count, layer_.experts->slots)) : 1;
  return kToResolve + layer_.work * copies + kPerOutput * rows * layer_.columns;
}

int64_t Inquiry::Affordable(int64_t milliseconds, int64_t rows) const {
  return std::max(milliseconds * 1'000'000, WorkOf(layer_.rows)) / WorkOf(rows);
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

// The first product reads all of a token's experts, and most faults leave it as it is.
ops::Layer Inquiry::SampledWith(const Fault& fault) const {
  ops::Layer layer = LayerWith(fault);
  const auto stage = std::ranges::find(layer.stages, "first product", &ops::Stage::name);
  if (stage == layer.stages.end()) return layer;
  const ops::Experts& own = layer.experts.value();
  const ops::Experts& right = layer_.experts.value();
  const auto view = [](const auto& entry) {
    return std::tie(entry.first, entry.second.data, entry.second.strides);
  };
  if (own.ids != right.ids || own.first.settings.values() != right.first.settings.values() ||
      !std::ranges::equal(own.first.stacks, right.first.stacks, {}, view, view)) {
    return layer;
  }
  stage->run = [this, run = stage->run](const ops::Context& context, const ops::Lines& tokens) {
    const std::pair key(context.piece.rows, HashOf(tokens));
    if (const std::scoped_lock lock(mutex_); first_products_.contains(key))
      return first_products_.at(key);
    ops::Lines lines = run(context, tokens);
    const std::scoped_lock lock(mutex_);
    return first_products_[key] = std::move(lines);
  };
  return layer;
}

double Inquiry::CostOf(const Fault& fault, const ops::Piece& piece, Engine& engine) const {
  try {
    const ops::Layer layer = SampledWith(fault);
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

bool Inquiry::TryFaults(const std::vector<Fault>& faults, bool fitted) {
  constexpr size_t kMostHearings = 3;
  constexpr double kNearer = 0.97;
  // A rival comes about as near on the sample. Others are not worth a hearing once a fault holds.
  constexpr double kAsNear = 1.02;
  if (faults.empty()) return false;
  std::vector<std::pair<double, const Fault*>> nearer;
  nearer.reserve(faults.size());
  // Another recipe or a rounding more moves outputs by less than this.
  constexpr double kGross = 0.5;
  const bool gross = !hearing_.passes() && !IsWithin({}, kGross);
  for (const Fault& fault : faults) {
    if (!gross || (fault.cause.id != "recipe" && !fault.loses_precision))
      nearer.emplace_back(0, &fault);
  }
  const auto keep_nearest = [&](const ops::Piece& piece, size_t most) {
    const double before = CostOf({}, piece, engine_);
    ParallelFor(std::ssize(nearer), [&](int64_t i, int /*thread*/) {
      nearer[i].first = CostOf(*nearer[i].second, piece, *MakeCpuEngine());
    });
    std::erase_if(nearer, [&](const auto& x) { return !(x.first < kNearer * before); });
    std::ranges::stable_sort(nearer, {}, &std::pair<double, const Fault*>::first);
    nearer.resize(std::min(nearer.size(), most));
  };
  constexpr int64_t kMilliseconds = 200;
  if (layer_.experts && !layer_.couples_rows &&
      std::ssize(faults) > Affordable(kMilliseconds, std::ssize(sample_.rows)))
    keep_nearest({{sample_.rows.back()}, sample_.columns}, 2 * kMostHearings);
  keep_nearest(sample_, kMostHearings);

  std::optional<Held> best;
  std::vector<const Fault*> rivals;
  for (const auto& [cost, fault] : nearer) {
    if (best && cost > kAsNear * nearer.front().first &&
        best->hearing.report.verdict == Verdict::kBitExact)
      break;
    if (best && fault->cause.id == best->fault->cause.id && cost == nearer.front().first &&
        fault->cause.operand == best->fault->cause.operand)
      continue;
    // Any honest arithmetic is within this share of any other, even through a quantizer.
    constexpr double kClose = 0.12;
    if (!hearing_.passes() && !IsWithin(*fault, kClose)) continue;
    std::optional<Held> own = Hold(*fault);
    if (!own) continue;
    const int64_t equal = own->hearing.report.bit_equal;
    if (best && equal == best->hearing.report.bit_equal) rivals.push_back(fault);
    if (best && equal <= best->hearing.report.bit_equal) continue;
    best = std::move(own);
    rivals.clear();
  }
  return best && Conclude(*best, fitted, rivals);
}

bool Inquiry::AreAlike() const {
  constexpr double kMostly = 0.7;
  const ops::Coded got = Got(sample_);
  double of_means = 0;
  double squares = 0;
  for (int64_t first = 0; first < got.size(); first += got.columns) {
    double sum = 0;
    for (int64_t i = first; i < first + got.columns; ++i) {
      const double value = std::isfinite(got.At(i)) ? got.At(i) : 0;
      sum += value;
      squares += value * value;
    }
    of_means += sum * sum / static_cast<double>(got.columns);
  }
  return of_means > kMostly * squares;
}

bool Inquiry::IsWithin(const Fault& fault, double share) const {
  const ops::Coded got = Got(sample_);
  const ops::Layer layer = SampledWith(fault);
  const ops::Coded emulated = Emulated(layer, sample_);
  double errors = 0;
  double squares = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    if (!std::isfinite(got.At(i) + emulated.At(i))) continue;
    errors += std::pow(got.At(i) - emulated.At(i), 2);
    squares += std::pow(got.At(i), 2);
  }
  return errors <= share * share * squares;
}

bool Inquiry::Conclude(const Held& best, bool fitted, const std::vector<const Fault*>& rivals) {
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
  if ((fitted || !best.region.empty()) && AreAlike()) {
    cause.confirmed = false;
    cause.text += kAlikeDoubt;
  }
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
