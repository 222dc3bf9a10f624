// Slips in how a layer finds the items of its tensors. Each is the same case with one tensor
// gathered by a rule (rules/rule.h). The experts are that tensor's batches.
#include <fmt/core.h>

#include <algorithm>

#include "fpemu/formats/error.h"
#include "fpemu/formats/parallel.h"
#include "layers/diagnosis/inquiry.h"
#include "layers/search.h"
#include "rules/trace.h"
#include "spread.h"
#include "text.h"

namespace fpemu::layers {
namespace {

using rules::kBatch;
using rules::kColumn;
using rules::kRow;
using SiteRef = std::shared_ptr<const rules::Site>;

struct Held {
  std::string name;
  Tensor memory;
  SiteRef site;
};

// One tensor, or data and scales that move together by whole rows, and the site of their rules.
struct Target {
  std::vector<Held> tensors;
  SiteRef site;
  double bits = 0;  // the cost of suspecting it, as in rules/rule.h
  bool has_gate_and_up = false;
};

std::optional<Held> HeldOf(const Inquiry& inquiry, const std::string& name) {
  const Case& input = inquiry.input();
  const ops::Layer& layer = inquiry.layer();
  if (!input.tensors.contains(name) || input.tensors.at(name).items() < 2) return std::nullopt;
  const Tensor memory = Contiguous(input.tensors.at(name));
  const bool scales = name.starts_with("sf");
  const bool of_a = name == "a" || name == "sfa" || name == "sfx";
  const bool by_expert = layer.experts && name != "x" && name != "sfx" && name != "topk_weights";
  const bool operand = scales || name == "a" || name == "b" || name == "w1" || name == "w2";
  const Layout& layout = operand ? input.settings.LayoutOf(LayoutKey(scales ? (of_a ? "sfa" : "sfb")
                                                                     : of_a ? "a"
                                                                            : "b"))
                                 : FindLayout("linear");
  const int64_t batches = by_expert                             ? layer.experts->count
                          : layer.product && memory.rank() == 3 ? memory.shape[0]
                                                                : 1;
  const int64_t each = memory.items() / batches;
  rules::Index size = {batches, each, 1};
  if (memory.rank() > (by_expert ? 2 : 1))
    size = {batches, each / memory.shape.back(), memory.shape.back()};
  if (layout.name != "linear") {
    const Problem& product = !layer.experts        ? layer.product.value()
                             : name.ends_with('2') ? layer.experts->second.sample
                                                   : layer.experts->first.sample;
    const BlockFormat& format = (of_a ? product.a : product.branches[0].b).format;
    if (layout.moves_bits || (scales && !format.scaled())) return std::nullopt;
    size = {batches,
            name == "sfx" ? layer.x.shape[0]
            : of_a        ? product.m
                          : product.n,
            product.k / (scales ? format.block : format.elements_per_item())};
  }
  if (size[kRow] == 0 || !Fits(layout, size[kRow], size[kColumn])) return std::nullopt;
  const bool bytes = memory.item_bytes() == 1;
  rules::Site site(size, layout,
                   !operand  ? LayoutUse::kAny
                   : !scales ? (bytes ? LayoutUse::kData : LayoutUse::kAny)
                   : bytes   ? LayoutUse::kScales
                             : LayoutUse::kFloatScales);
  if (site.end != memory.items() || PlaceSixDimensionalView(memory)) return std::nullopt;
  site.nouns = {by_expert ? "expert" : "batch",
                size[kColumn] == 1            ? "entry"
                : layer.experts && !by_expert ? "token"
                                              : "row",
                scales                   ? "block"
                : name == "topk_weights" ? "slot"
                : bytes                  ? "byte"
                                         : "element"};
  site.unit = size[kColumn] == 1 ? "" : bytes ? "bytes" : "elements";
  return Held{name, memory, std::make_shared<const rules::Site>(std::move(site))};
}

std::vector<Target> Targets(const Inquiry& inquiry) {
  std::vector<Target> targets;
  for (const char* name : {"sfw1",
                           "sfw2",
                           "sfx",
                           "sfa",
                           "sfb",
                           "w1",
                           "w2",
                           "a",
                           "b",
                           "x",
                           "alpha1",
                           "alpha2",
                           "x_global_scale",
                           "h_global_scale",
                           "bias1",
                           "bias2",
                           "bias",
                           "topk_weights",
                           "weight",
                           "residual"}) {
    if (const std::optional<Held> held = HeldOf(inquiry, name))
      targets.push_back({{*held}, held->site, held->name.starts_with("sf") ? 0.0 : 1.0});
  }
  for (const std::string name : {"w1", "w2", "b"}) {
    const std::optional<Held> data = HeldOf(inquiry, name);
    const std::optional<Held> scales = HeldOf(inquiry, "sf" + name);
    if (!data || !scales) continue;
    rules::Site rows({data->site->size()[kBatch], data->site->size()[kRow], 1},
                     FindLayout("linear"), LayoutUse::kAny);
    rows.nouns = data->site->nouns;
    rows.unit = "";
    targets.push_back({{*data, *scales}, std::make_shared<const rules::Site>(std::move(rows))});
  }
  for (Target& target : targets) {
    const std::string& name = target.tensors[0].name;
    target.has_gate_and_up = name.ends_with('1') ||
                             (name.ends_with('b') && inquiry.input().settings.Has(key::kGateOrder));
  }
  return targets;
}

// Some rows of some matrices of a target.
struct Part {
  std::vector<int64_t> batches;
  std::vector<int64_t> rows;
};

// Only `part` is filled. The matrices in `struck` follow the rule. What lies outside the tensor
// becomes zero.
Tensor Gathered(const Held& held, const Target& target, const rules::Rule& rule, const Part& part,
                const std::vector<int64_t>& struck) {
  const rules::Site& site = *held.site;
  const NewTensor copy(held.memory.dtype, held.memory.shape);
  const int bytes = held.memory.item_bytes();
  const int64_t tile =
      CeilDiv(target.site->size()[kRow], site.size()[kRow]);  // rows under one scale
  std::vector<int64_t> addresses(site.size()[kColumn]);
  std::vector<int64_t> homes(addresses.size());
  for (const int64_t batch : part.batches) {
    const bool follows = std::ranges::binary_search(struck, batch);
    for (const int64_t row : part.rows) {
      if (row >= site.size()[kRow]) break;
      site.Addresses({batch, row, 0}, homes);
      rules::Index source = {batch, row, 0};
      if (follows && target.site != held.site) {
        const int64_t line = rule.Address({batch, row * tile, 0});
        if (!target.site->Holds(line)) continue;
        source = target.site->Item(line);
        source[kRow] /= tile;
      }
      site.Addresses(source, addresses);
      if (follows && target.site == held.site) rule.locate(source, addresses);
      for (int64_t column = 0; column < std::ssize(addresses); ++column) {
        if (!site.Holds(addresses[column])) continue;
        StoreItem(copy.data + homes[column] * bytes, bytes,
                  LoadItem(held.memory.data + addresses[column] * bytes, bytes));
      }
    }
  }
  return copy.tensor;
}

std::string IdOf(const Target& target, const rules::Rule& rule,
                 const std::vector<rules::Move>& moves) {
  const std::string& name = target.tensors[0].name;
  const rules::Site& site = *target.site;
  const auto all_move = [&](const auto& expected) {
    return std::ranges::all_of(moves, [&](const rules::Move& move) {
      return expected(move.item, site.ItemAt(move.address));
    });
  };
  if (site.nouns[kBatch] == "expert" &&
      all_move([](const rules::Index& to, const rules::Index& from) {
        return to[kRow] == from[kRow] && to[kColumn] == from[kColumn];
      })) {
    return "expert-index";
  }
  if (rule.mixes_halves && target.has_gate_and_up) return "gate-up";
  if (name == "topk_weights") return "router-weights";
  if (name == "weight") return "norm-weight";
  return name.starts_with("sf")     ? "scale-layout"
         : name.starts_with("bias") ? "bias"
                                    : "data-layout";
}

Fault SlipFault(const Target& target, const rules::Rule& rule, const std::vector<int64_t>& struck,
                const Part& part) {
  return {.apply = [=](Case& input) {
    for (const Held& held : target.tensors)
      input.tensors[held.name] = Gathered(held, target, rule, part, struck);
  }};
}

Fault Described(const Target& target, const rules::Rule& rule, const std::vector<int64_t>& struck) {
  constexpr int64_t kProbes = 256;
  const rules::Site& site = *target.site;
  std::vector<rules::Move> moves;
  for (const int64_t number : Spread(Indices(std::min(site.items(), int64_t{1} << 20)), kProbes)) {
    const rules::Index item = site.Item(number * std::max<int64_t>(1, site.items() >> 20));
    const int64_t address = rule.Address(item);
    if (address != site.Address(item) && site.Holds(address) &&
        std::ranges::binary_search(struck, item[kBatch]))
      moves.push_back({item, address});
  }
  const std::string& name = target.tensors[0].name;
  Fault fault =
      SlipFault(target, rule, struck, {Indices(site.size()[kBatch]), Indices(site.size()[kRow])});
  fault.cause = {
      IdOf(target, rule, moves), name, false,
      fmt::format("In \"{}\"{}, {}{}.", name,
                  target.tensors.size() > 1 ? " and its scales alike" : "", rule.words("takes"),
                  std::ssize(struck) < site.size()[kBatch]
                      ? ", but only for the experts " + Runs(struck)
                      : ""),
      rule.Fix()};
  if (!moves.empty()) fault.map = MapFinding(name, site, rules::Direction::kReads, moves);
  return fault;
}

// What a piece needs of the target.
Part PartFor(const Inquiry& inquiry, const Target& target, const ops::Piece& piece) {
  const rules::Site& site = *target.site;
  const std::string& name = target.tensors[0].name;
  Part part = {Indices(site.size()[kBatch]), Indices(site.size()[kRow])};
  const bool by_row = name == "x" || name == "residual" || name == "a" || name == "sfa" ||
                      name == "sfx" || name == "topk_weights";
  if (by_row && site.size()[kBatch] == 1 && site.size()[kRow] == inquiry.layer().rows)
    part.rows = piece.rows;
  if (site.nouns[kBatch] != "expert" || piece.rows.size() > 1) return part;
  const ops::Experts& experts = inquiry.layer().experts.value();
  const std::span ids =
      std::span(experts.ids).subspan(piece.rows[0] * experts.slots, experts.slots);
  std::erase_if(part.batches, [&](int64_t expert) { return std::ranges::count(ids, expert) == 0; });
  return part;
}

// The errors of a row, with which a fault in one of its experts shows more plainly than in its
// cost.
double SquaredError(const Inquiry& inquiry, const Fault& fault, const ops::Piece& piece,
                    const ops::Coded& got) {
  try {
    const ops::Layer layer = inquiry.LayerWith(fault);
    const Settings settings = inquiry.ArithmeticFor(layer);
    const std::unique_ptr<Engine> engine = MakeCpuEngine();
    const ops::Context context = {layer, settings, piece, *engine};
    const ops::Coded emulated = Encoded(context, RunStages(context));
    double sum = 0;
    for (int64_t i = 0; i < got.size(); ++i)
      sum += std::isfinite(got.At(i)) ? std::pow(got.At(i) - emulated.At(i), 2) : 0;
    return std::isnan(sum) ? HUGE_VAL : sum;
  } catch (const Error&) {
    return HUGE_VAL;
  }
}

}  // namespace

std::vector<Fault> SiftIndexSlips(const Inquiry& inquiry) {
  constexpr int64_t kMilliseconds = 600;
  constexpr double kMuchNearer = 0.1;  // of the squared error
  constexpr size_t kMostFound = 8;
  constexpr int64_t kRows = 3;
  struct Candidate {
    const Target* target;
    const rules::Rule* rule;
    double bits;
    double error = 0;
  };
  const ops::Layer& layer = inquiry.layer();
  // A late row has moved furthest under a wrong stride.
  const ops::Piece piece = {layer.couples_rows ? inquiry.sample().rows
                            : layer.experts    ? std::vector{inquiry.sample().rows.back()}
                                               : Spread(inquiry.sample().rows, kRows),
                            inquiry.sample().columns};
  const std::vector<Target> targets = Targets(inquiry);
  std::vector<rules::Rules> slips(targets.size());
  std::vector<Candidate> candidates;
  const std::vector<int64_t>& suspects = inquiry.bad_experts();
  for (size_t i = 0; i < targets.size(); ++i) {
    const Target& target = targets[i];
    slips[i] = rules::Slips(*target.site);
    for (const rules::Rule& rule : slips[i])
      candidates.push_back({&target, &rule, target.bits + rule.bits});
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::bits);
  constexpr int64_t kWorkPerItem = 4;
  const int64_t each = inquiry.WorkOf(std::ssize(piece.rows));
  int64_t work = inquiry.Affordable(kMilliseconds, std::ssize(piece.rows)) * each;
  std::erase_if(candidates, [&](const Candidate& x) {
    if (work < 0) return true;
    const Part part = PartFor(inquiry, *x.target, piece);
    int64_t own = each;
    for (const Held& held : x.target->tensors)
      own += kWorkPerItem * std::ssize(part.batches) * std::ssize(part.rows) *
             held.site->size()[kColumn];
    return (work -= own) < 0;
  });
  const ops::Coded got = inquiry.Got(piece);
  // A row may have experts that the fault spares, so it is tried on the bad experts only.
  const auto struck_in = [&](const Target& target, bool confined) {
    return confined && target.site->nouns[kBatch] == "expert" && !suspects.empty()
               ? suspects
               : Indices(target.site->size()[kBatch]);
  };
  ParallelFor(std::ssize(candidates), [&](int64_t i, int /*thread*/) {
    Candidate& x = candidates[i];
    x.error = SquaredError(inquiry,
                           SlipFault(*x.target, *x.rule, struck_in(*x.target, true),
                                     PartFor(inquiry, *x.target, piece)),
                           piece, got);
  });
  const double before = SquaredError(inquiry, {}, piece, got);
  std::vector<Fault> faults;
  std::vector<Fault> confined;
  for (const Candidate& x : candidates) {
    if (!(x.error < kMuchNearer * before) || faults.size() == kMostFound) continue;
    faults.push_back(Described(*x.target, *x.rule, struck_in(*x.target, false)));
    if (struck_in(*x.target, true) != struck_in(*x.target, false))
      confined.push_back(Described(*x.target, *x.rule, suspects));
  }
  faults.insert(faults.end(), confined.begin(), confined.end());
  return faults;
}

std::vector<Fault> RecoverExpertSources(const Inquiry& inquiry) {
  constexpr int64_t kMilliseconds = 200;
  constexpr double kNearer = 0.9;  // the row's other experts may still be wrong
  const ops::Layer& layer = inquiry.layer();
  if (!layer.experts || inquiry.bad_experts().empty()) return {};
  const ops::Experts& experts = *layer.experts;
  std::vector<Target> targets = Targets(inquiry);
  std::erase_if(targets,
                [](const Target& target) { return target.site->nouns[kBatch] != "expert"; });
  int64_t trials = inquiry.Affordable(kMilliseconds, 1);
  // The expert whose tensor brings a token of `expert` nearest, and the share of the error left.
  const auto source_of = [&](const Target& target, std::vector<int64_t> sources, int64_t expert) {
    int64_t pair = -1;  // the one with the largest weight
    for (int64_t i = 0; i < std::ssize(experts.ids); ++i) {
      if (experts.ids[i] == expert && (pair < 0 || experts.weights[i] > experts.weights[pair]))
        pair = i;
    }
    const ops::Piece piece = {{pair / experts.slots}, inquiry.sample().columns};
    const ops::Coded got = inquiry.Got(piece);
    std::vector<double> errors(experts.count, HUGE_VAL);
    if ((trials -= experts.count) < 0) return std::pair(expert, 1.0);
    ParallelFor(experts.count, [&](int64_t source, int /*thread*/) {
      std::vector<int64_t> own = sources;
      own[expert] = source;
      errors[source] =
          SquaredError(inquiry,
                       SlipFault(target, rules::TableRule(*target.site, kBatch, own),
                                 Indices(experts.count), PartFor(inquiry, target, piece)),
                       piece, got);
    });
    const auto best = std::ranges::min_element(errors);
    const double left = *best / errors[sources[expert]];
    return left < kNearer ? std::pair(best - errors.begin(), left) : std::pair(expert, 1.0);
  };
  const Target* likeliest = nullptr;
  double least = kNearer;
  for (const Target& target : targets) {
    const double left =
        source_of(target, Indices(experts.count), inquiry.bad_experts().back()).second;
    if (left < least) std::tie(likeliest, least) = std::pair(&target, left);
  }
  if (likeliest == nullptr) return {};
  trials = inquiry.Affordable(kMilliseconds, 1);
  std::vector<int64_t> sources = Indices(experts.count);
  // The second round sees each expert with the others mended.
  for (int round = 0; round < 2; ++round) {
    for (const int64_t expert : inquiry.bad_experts()) {
      if (const auto [source, left] = source_of(*likeliest, sources, expert); left < 1)
        sources[expert] = source;
    }
  }
  return {Described(*likeliest, rules::TableRule(*likeliest->site, kBatch, sources),
                    Indices(experts.count))};
}

}  // namespace fpemu::layers
