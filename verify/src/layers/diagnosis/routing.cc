// A token's output is a weighted sum of its experts' results. Every expert is run on a bad token,
// and least squares gives the weight that each really had. That shows a misrouted token, a dropped
// one, a wrong weight and a wrong factor alike.
#include <fmt/format.h>

#include <Eigen/QR>
#include <climits>
#include <map>
#include <utility>

#include "layers/diagnosis/inquiry.h"
#include "rules/trace.h"
#include "spread.h"
#include "text.h"

namespace fpemu::layers {
namespace {

// What became of one slot of one token.
struct Slot {
  int64_t pair = 0;
  int64_t expert = -1;
  double weight = 0;
};

// Weights agree if they differ by less than this share. Requantizing leaves about a fifth of it.
constexpr double kSameWeight = 0.02;

bool AreSame(double x, double y) { return std::abs(x - y) <= kSameWeight * std::abs(y); }

// None unless a weighted sum of as many experts as the token has slots gives its output.
std::optional<std::vector<Slot>> SolveToken(const Inquiry& inquiry, int64_t token) {
  constexpr double kFits = 0.06;  // of the output's RMS
  const ops::Experts& right = inquiry.layer().experts.value();
  ops::Layer each = inquiry.layer();
  ops::Experts& experts = each.experts.value();
  const std::vector<int64_t> copies(right.count, token);
  each.x = ops::OperandOfLines({{"a", each.x}}, copies).at("a");
  if (each.x_scales) each.x_scales = ops::OperandOfLines({{"a", *each.x_scales}}, copies).at("a");
  experts.slots = 1;
  experts.ids = Indices(right.count);
  experts.weights.assign(right.count, 1);
  const Range columns = {
      0, std::min(each.columns, std::max<int64_t>(256, CeilDiv(8 * right.count, 128) * 128))};
  const ops::Piece piece = {experts.ids, columns};
  const Settings settings = inquiry.ArithmeticFor(each);
  const ops::Lines lines = ops::RunStages({each, settings, piece, inquiry.engine()});
  const Eigen::MatrixXd results =
      Eigen::MatrixXf::Map(lines.values.data(), columns.count, right.count).cast<double>();
  const ops::Coded coded = inquiry.Got({{token}, columns});
  Eigen::VectorXd got(columns.count);
  for (int64_t i = 0; i < columns.count; ++i) got[i] = coded.At(i);
  if (!results.allFinite() || !got.allFinite()) return std::nullopt;

  // The experts are chosen one by one, each as the one that agrees best with what is left.
  std::vector<int64_t> chosen;
  Eigen::VectorXd weights;
  Eigen::VectorXd left = got;
  while (std::ssize(chosen) < right.slots + 1 && left.norm() > kFits / 8 * got.norm()) {
    Eigen::Index next = 0;
    const double agreement = ((results.transpose() * left).array().abs() /
                              (results.colwise().norm().transpose().array() + 1e-300))
                                 .maxCoeff(&next);
    // Chance gives an agreement of 1 / sqrt(columns), and the best of all experts about three times
    // that.
    if (agreement < 5 * left.norm() / std::sqrt(static_cast<double>(columns.count))) break;
    chosen.push_back(next);
    const Eigen::MatrixXd own = results(Eigen::all, chosen);
    weights = own.householderQr().solve(got);
    left = got - own * weights;
  }
  if (left.norm() > kFits * got.norm() || std::ssize(chosen) > right.slots) return std::nullopt;
  std::vector<Slot> slots;
  for (int64_t pair = token * right.slots; pair < (token + 1) * right.slots; ++pair)
    slots.push_back({pair});
  // Where the experts are the right ones, each has its own slot, whatever its weight.
  std::vector<double> solved(weights.begin(), weights.end());
  const std::span own_ids = std::span(right.ids).subspan(token * right.slots, right.slots);
  const bool all_own = std::ranges::all_of(
      chosen, [&](int64_t expert) { return std::ranges::count(own_ids, expert) > 0; });
  // Each expert takes the free slot that suits it best: first by weight and id, then by either.
  while (!chosen.empty()) {
    std::tuple<int, double, size_t, Slot*> best = {INT_MAX, 0, 0, nullptr};
    for (size_t i = 0; i < chosen.size(); ++i) {
      for (Slot& slot : slots) {
        const double weight = right.weights[slot.pair];
        const int misfit = (all_own || AreSame(solved[i], weight) ? 0 : 2) +
                           (right.ids[slot.pair] == chosen[i] ? 0 : 1);
        if (slot.expert < 0)
          best = std::min(best, {misfit, std::abs(solved[i] - weight), i, &slot});
      }
    }
    const auto i = static_cast<int64_t>(std::get<2>(best));
    Slot& slot = *std::get<3>(best);
    slot = {slot.pair, chosen[i], solved[i]};
    chosen.erase(chosen.begin() + i);
    solved.erase(solved.begin() + i);
  }
  return slots;
}

class RoutingRules {
 public:
  RoutingRules(const Inquiry& inquiry, std::vector<Slot> slots, bool complete)
      : inquiry_(inquiry),
        experts_(inquiry.layer().experts.value()),
        slots_(std::move(slots)),
        complete_(complete) {}

  std::vector<Fault> Run() {
    if (std::ranges::any_of(
            slots_, [&](const Slot& slot) { return slot.expert != experts_.ids[slot.pair]; })) {
      AddExpertMap();
      AddMovedIds();
      AddMisroutedTokens();
    } else {
      AddExpertFactors();
      AddMovedWeights();
      AddOtherWeights();
    }
    return faults_;
  }

 private:
  void Add(const Cause& cause, const std::vector<int64_t>& ids, const std::vector<float>& weights) {
    faults_.push_back({.cause = cause, .alter = [=](ops::Layer& layer) {
                         layer.experts.value().ids = ids;
                         layer.experts->weights = weights;
                       }});
  }

  // The same expert always goes to the same other one. Experts of other ranks are told by their
  // global id.
  void AddExpertMap() {
    const std::vector<double> global = Values(inquiry_.input().tensors.at("topk_ids"));
    // Slots of nearly equal weight may have changed places, so each expert goes by its majority.
    std::map<int64_t, std::map<int64_t, size_t>> votes;
    for (const Slot& slot : slots_) ++votes[static_cast<int64_t>(global[slot.pair])][slot.expert];
    std::map<int64_t, int64_t> sources;
    size_t agreeing = 0;
    for (const auto& [id, own] : votes) {
      const auto most =
          std::ranges::max_element(own, {}, [](const auto& vote) { return vote.second; });
      sources[id] = most->first;
      agreeing += most->second;
    }
    if (4 * agreeing < 3 * slots_.size() || slots_.size() < 2 * sources.size()) return;
    std::vector<int64_t> ids = experts_.ids;
    std::map<int64_t, std::string> moves;
    for (size_t pair = 0; pair < ids.size(); ++pair) {
      const auto id = static_cast<int64_t>(global[pair]);
      if (!sources.contains(id) || sources.at(id) == ids[pair]) continue;
      ids[pair] = sources.at(id);
      moves[id] = ids[pair] < 0 ? fmt::format("those of expert {} are dropped", id)
                                : fmt::format("those of expert {} get the weights at index {}", id,
                                              ids[pair]);
    }
    constexpr size_t kMostShown = 8;
    if (moves.empty()) return;
    std::vector<std::string> shown;
    shown.reserve(moves.size());
    for (const auto& [id, text] : moves)
      shown.push_back(shown.size() < kMostShown ? text : "and so on");
    shown.resize(std::min(shown.size(), kMostShown + 1));
    Add({"expert-index",
         "topk_ids",
         false,
         fmt::format("Whole experts are confused. Of the tokens, {}.", fmt::join(shown, "; ")),
         "Check the map from global to local expert ids, and the order in which the experts were "
         "loaded.",
         {},
         {"routing"}},
        ids, experts_.weights);
  }

  // The slip in reading a matrix of tokens x slots that fits every solved slot.
  template <typename Fits>
  void AddSlip(const Cause& cause, const Fits& fits,
               const std::function<void(int64_t pair, int64_t source, std::vector<int64_t>& ids,
                                        std::vector<float>& weights)>& move) {
    constexpr size_t kFewestSlots = 8;
    rules::Site site({1, std::ssize(experts_.ids) / experts_.slots, experts_.slots},
                     FindLayout("linear"), LayoutUse::kAny);
    site.nouns = {"batch", "token", "slot"};
    site.unit = "entries";
    for (const rules::Rule& rule : slots_.size() < kFewestSlots ? rules::Rules() : Slips(site)) {
      size_t inside = 0;
      const bool fits_all = std::ranges::all_of(slots_, [&](const Slot& slot) {
        const int64_t source = rule.Address(site.Item(slot.pair));
        inside += site.Holds(source) ? 1 : 0;
        return !site.Holds(source) || fits(slot, source);
      });
      if (!fits_all || 4 * inside < 3 * slots_.size()) continue;
      std::vector<int64_t> ids = experts_.ids;
      std::vector<float> weights = experts_.weights;
      for (int64_t pair = 0; pair < site.items(); ++pair) {
        if (const int64_t source = rule.Address(site.Item(pair)); site.Holds(source))
          move(pair, source, ids, weights);
      }
      // What the kernel found outside the tensor is known only from the fit.
      for (const Slot& slot : slots_) {
        if (site.Holds(rule.Address(site.Item(slot.pair)))) continue;
        ids[slot.pair] = slot.expert;
        weights[slot.pair] = static_cast<float>(slot.weight);
      }
      Cause own = cause;
      own.text = fmt::format("In \"{}\", {}.", cause.operand.value(), rule.words("takes"));
      return Add(own, ids, weights);
    }
  }

  void AddMovedIds() {
    AddSlip(
        {"routing", "topk_ids", false, "", kCheckSorting},
        [&](const Slot& slot, int64_t source) {
          const auto token =
              std::ranges::find(slots_, slot.pair / experts_.slots * experts_.slots, &Slot::pair);
          return std::any_of(token, token + experts_.slots,
                             [&](const Slot& x) { return x.expert == experts_.ids[source]; });
        },
        [&](int64_t pair, int64_t source, std::vector<int64_t>& ids, std::vector<float>&) {
          ids[pair] = experts_.ids[source];
        });
  }

  void AddMovedWeights() {
    AddSlip(
        {"router-weights", "topk_weights", false, "",
         "Index the weights as the ids are, also after sorting the tokens by expert."},
        [&](const Slot& slot, int64_t source) {
          return slot.expert < 0 || AreSame(slot.weight, experts_.weights[source]);
        },
        [&](int64_t pair, int64_t source, std::vector<int64_t>&, std::vector<float>& weights) {
          weights[pair] = experts_.weights[source];
        });
  }

  void AddMisroutedTokens() {
    constexpr int kMostShown = 4;
    if (!complete_) return;
    std::vector<int64_t> ids = experts_.ids;
    std::vector<float> weights = experts_.weights;
    std::string text;
    int count = 0;
    for (const Slot& slot : slots_) {
      const int64_t right = std::exchange(ids[slot.pair], slot.expert);
      const int64_t token = slot.pair / experts_.slots;
      if (slot.expert >= 0 && !AreSame(slot.weight, weights[slot.pair]))
        weights[slot.pair] = static_cast<float>(slot.weight);
      if (slot.expert == right || count++ >= kMostShown) continue;
      text += slot.expert < 0 ? fmt::format(" Token {} never reaches its expert {}.", token, right)
                              : fmt::format(" Token {} goes to expert {} in place of {}.", token,
                                            slot.expert, right);
    }
    if (count > kMostShown) text += fmt::format(" So it is with {} more.", count - kMostShown);
    Add({"routing", "topk_ids", false, text.substr(1), kCheckSorting}, ids, weights);
  }

  // The same factor for all of an expert's tokens.
  void AddExpertFactors() {
    std::map<int64_t, std::vector<double>> ratios;
    for (const Slot& slot : slots_) {
      if (slot.expert >= 0)
        ratios[slot.expert].push_back(slot.weight / experts_.weights[slot.pair]);
    }
    std::vector<float> weights = experts_.weights;
    std::vector<std::string> parts;
    for (auto& [expert, own] : ratios) {
      std::ranges::sort(own);
      const double ratio = own[own.size() / 2];
      if (!AreSame(own.front(), ratio) || !AreSame(own.back(), ratio)) return;
      if (AreSame(ratio, 1)) continue;
      parts.push_back(fmt::format("{:.3g} for expert {}", ratio, expert));
      for (size_t pair = 0; pair < weights.size(); ++pair)
        weights[pair] *= experts_.ids[pair] == expert ? static_cast<float>(ratio) : 1;
    }
    constexpr size_t kMostShown = 8;
    if (parts.empty() || slots_.size() < 2 * ratios.size()) return;
    parts.resize(std::min(parts.size(), kMostShown));
    Add({.id = "global-scale",
         .text = fmt::format("Each expert's result is off by a factor of its own: {}.",
                             fmt::join(parts, ", ")),
         .fix = "Check each expert's alpha: it must hold the inverse of both global scales, the "
                "weight's and the activation's.",
         .alternatives = {"fused-scale", "expert-index"},
         .stage = "second product"},
        experts_.ids, weights);
  }

  void AddOtherWeights() {
    constexpr size_t kMostShown = 3;
    std::vector<float> weights = experts_.weights;
    std::vector<std::string> shown;
    for (const Slot& slot : slots_) {
      if (slot.expert < 0 || AreSame(slot.weight, weights[slot.pair])) continue;
      if (shown.size() < kMostShown)
        shown.push_back(fmt::format("{:.3g} for {:.3g} in token {}", slot.weight,
                                    weights[slot.pair], slot.pair / experts_.slots));
      weights[slot.pair] = static_cast<float>(slot.weight);
    }
    if (!complete_ || shown.empty() || !faults_.empty()) return;
    Add({"router-weights", "topk_weights", false,
         fmt::format(
             "The experts' results are right, but are added with other weights, such as {}.",
             fmt::join(shown, ", ")),
         "Multiply each expert's result by its own token's weight, once."},
        experts_.ids, weights);
  }

  static constexpr const char* kCheckSorting =
      "Check how tokens are sorted by expert, and the padding between experts.";

  const Inquiry& inquiry_;
  const ops::Experts& experts_;
  std::vector<Slot> slots_;  // all those of the solved tokens, in order
  bool complete_;            // every bad token is solved
  std::vector<Fault> faults_;
};

}  // namespace

std::vector<Fault> RecoverRouting(const Inquiry& inquiry) {
  constexpr int64_t kMilliseconds = 200;
  constexpr int64_t kFewestTokens = 4;  // cost about as much as a passing check
  const ops::Layer& layer = inquiry.layer();
  if (!layer.experts || layer.couples_rows || layer.stages.front().name != "dispatch" ||
      layer.stages.back().name != "combine" ||
      layer.settings.Get(key::kRouterIn).value_or(RouterIn::kOutput) != RouterIn::kOutput) {
    return {};
  }
  const std::vector<int64_t> tokens = Spread(
      inquiry.bad_rows(),
      std::max(kFewestTokens, inquiry.Affordable(kMilliseconds, CeilDiv(layer.experts->count,
                                                                        layer.experts->slots))));
  std::vector<Slot> slots;
  for (const int64_t token : tokens) {
    const std::optional<std::vector<Slot>> own = SolveToken(inquiry, token);
    if (!own) return {};
    slots.insert(slots.end(), own->begin(), own->end());
  }
  inquiry.report().findings.push_back(
      {"stage",
       "Each bad token is a weighted sum of right results of experts, so the fault lies in the "
       "routing, the weights or a factor."});
  return RoutingRules(inquiry, slots, tokens.size() == inquiry.bad_rows().size()).Run();
}

}  // namespace fpemu::layers
