#include "diagnosis/recovery/lookup.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "diagnosis/recovery/moves.h"

namespace fpemu::diagnosis {
namespace {

using rules::kBatch;
using rules::kColumn;
using rules::kRow;
using Part = Lookup::Part;

// The elements that move as one when data and scales move together.
int64_t MovingBlock(const OperandModel& operand, int64_t k) {
  constexpr int64_t kUnscaledBlock = 32;
  const int64_t block = operand.format.scaled()    ? operand.format.block
                        : operand.float_block != 0 ? operand.float_block
                                                   : kUnscaledBlock;
  return k % block == 0 ? block : k;
}

std::shared_ptr<const rules::Site> SiteOfBlocks(const Model& model, size_t operand, int64_t span) {
  const Stored& data = model.operands[operand]->stored_codes;
  rules::Site site({data.batches(), data.rows(), model.problem.k / span}, FindLayout("linear"),
                   LayoutUse::kAny);
  site.unit = "";
  // A row of B is a column of the output.
  site.nouns = {"batch", operand > 0 && span == model.problem.k ? "column" : "row", "block"};
  return std::make_shared<const rules::Site>(std::move(site));
}

// The addresses in `stored` of the blocks that a rule for data and scales together picks.
Stored::Locate LocateBlocks(const Stored& stored, const Lookup& lookup, const rules::Rule& rule,
                            const rules::Stretch& along_k) {
  return [=](int64_t batch, int64_t row, std::span<int64_t> addresses) {
    const rules::Site& blocks = *lookup.site;
    std::vector<int64_t> sources(blocks.size()[kColumn]);
    rule.locate({blocks.size()[kBatch] == 1 ? 0 : batch, row, 0}, sources);
    const int64_t per_block = std::max<int64_t>(1, stored.columns() / std::ssize(sources));
    for (int64_t block = 0, i = 0; i < std::ssize(addresses); ++block) {
      const bool moves = block < std::ssize(sources) && along_k.Has(block * lookup.span);
      const bool known = !moves || blocks.Holds(sources[block]);
      const rules::Index from =
          moves && known ? blocks.Item(sources[block]) : rules::Index{batch, row, block};
      rules::Index item = stored.StartOf(from[kBatch], from[kRow]);
      item[kColumn] = from[kColumn] * per_block;
      for (int64_t j = 0; j < per_block && i < std::ssize(addresses); ++j, ++i, ++item[kColumn])
        addresses[i] = known ? stored.site()->Address(item) : rules::kNowhere;
    }
  };
}

Stored::Locate LocateItems(const Stored& stored, int64_t span, const rules::Rule& rule,
                           const rules::Stretch& along_k) {
  return [=](int64_t batch, int64_t row, std::span<int64_t> addresses) {
    stored.Follow(rule, batch, row, 0, addresses);
    rules::Index item = stored.StartOf(batch, row);
    for (; !along_k.whole() && item[kColumn] < std::ssize(addresses); ++item[kColumn]) {
      if (!along_k.Has(item[kColumn] * span))
        addresses[item[kColumn]] = stored.site()->Address(item);
    }
  };
}

void MisreadFactor(Model& model, const Lookup& lookup, const rules::Rule& rule) {
  const Factor& factor = model.factors[lookup.factor];
  model.Adjust([factor, rule](const Position& at, EpilogueInputs& inputs) {
    const rules::Index item = factor.stored.StartOf(at.batch, factor.of_a ? at.row : at.column);
    const auto value = [&](int64_t address) {
      uint32_t bits = 0;
      factor.stored.Load(address, bits);
      return std::bit_cast<float>(bits);
    };
    const float used = value(rule.Address(item));
    if (factor.is_bias) inputs.bias = used;
    if (!factor.is_bias) inputs.alpha *= used / value(factor.stored.site()->Address(item));
  });
  model.slack += 0x1p-22;  // for the quotient's roundings
}

void Misread(Model& model, const Lookup& lookup, const rules::Rule& rule,
             const rules::Stretch& along_k) {
  if (lookup.part == Part::kFactor) return MisreadFactor(model, lookup, rule);
  for (const size_t index : lookup.target.operands) {
    OperandModel& operand = model.Edit(index);
    const Stored& data = operand.stored_codes;
    const Stored& scales = operand.stored_scales;
    if (lookup.moves_both()) {
      operand.codes = data.Read(LocateBlocks(data, lookup, rule, along_k));
      if (scales.site()) operand.scales = scales.Read(LocateBlocks(scales, lookup, rule, along_k));
    } else if (lookup.part == Part::kData) {
      operand.codes = data.Read(LocateItems(data, lookup.span, rule, along_k));
    } else {
      (lookup.part == Part::kScales ? operand.scales : operand.stale_scales) =
          scales.Read(LocateItems(scales, lookup.span, rule, along_k));
    }
  }
}

Cause CauseOf(const Model& model, const Lookup& lookup, const rules::Rule& rule,
              const std::string& where) {
  using Kind = rules::Rule::Kind;
  const bool data = lookup.part == Part::kData || lookup.moves_both();
  Cause cause = {.id = rule.kind == Kind::kOverflow ? "offset-overflow"
                       : data                       ? "data-layout"
                                                    : "scale-layout",
                 .fix = rule.Fix()};
  const bool of_a = lookup.target.operands[0] == 0;
  if (rule.mixes_halves && !of_a) cause.alternatives = {"gate-up"};
  const std::string_view noun = data ? "values" : "scales";
  if (lookup.part == Part::kRows) {
    const std::string_view lines = of_a ? "rows" : "columns";
    cause.text = fmt::format(
        "Whole {0} of the output are moved: {1}{2}. Either the kernel takes the rows of {{}} in "
        "that order, data and scales alike, or it stores the {0} so.",
        lines, rule.words("holds"), where);
  } else if (lookup.part == Part::kStaleScales) {
    cause.text =
        fmt::format("Each scale of {{}} is also multiplied by another of its scales: {}{}.",
                    rule.words("also carries"), where);
    cause.fix =
        "Overwrite the scale for each tile. An earlier one stays in a register, or in the data.";
  } else if (lookup.part == Part::kFactor) {
    const Factor& factor = model.factors[lookup.factor];
    cause.text = fmt::format("In \"{}\", {}.", factor.stored.name(), rule.words("takes"));
    if (factor.is_bias) cause.id = "bias";
  } else if (rule.kind == Kind::kLayout && rule.layout != nullptr) {
    constexpr double kNeedsNoIntroduction = 6;
    cause.text = fmt::format(
        "{{}}'s {} are {}, but the kernel reads them as {}{}{}.", noun, rule.site->layout().name,
        rule.layout->name,
        rule.bits <= kNeedsNoIntroduction ? "" : fmt::format(" ({})", rule.layout->summary), where);
  } else {
    cause.text = fmt::format("In {{}}'s {}{}, {}{}.", noun,
                             lookup.part == Part::kBlocks
                                 ? fmt::format(" and scales alike, by blocks of {}", lookup.span)
                                 : "",
                             rule.words("takes"), where);
  }
  return cause;
}

}  // namespace

const Stored& Lookup::StoredIn(const Model& model, size_t operand) const {
  if (part == Part::kFactor) return model.factors[factor].stored;
  const OperandModel& own = *model.operands[operand];
  return part == Part::kScales || part == Part::kStaleScales ? own.stored_scales : own.stored_codes;
}

const rules::Site& Lookup::SiteIn(const Model& model, size_t operand) const {
  return moves_both() ? *site : *StoredIn(model, operand).site();
}

void Lookup::Locate(const Model& model, size_t operand, const rules::Rule& rule, int64_t batch,
                    int64_t row, int64_t first_column, std::span<int64_t> addresses) const {
  if (!moves_both())
    return StoredIn(model, operand).Follow(rule, batch, row, first_column, addresses);
  rule.locate({site->size()[kBatch] == 1 ? 0 : batch, row, first_column}, addresses);
}

std::optional<Lookup> LookupOf(const Model& model, Part part, const Target& target) {
  // Whole rows are the simplest way to say what they explain, and a stale scale is rare.
  constexpr double kBits[] = {4, 4, 10, 3, 6};
  constexpr double kOneBranchBits = 1;
  constexpr double kBothOperandsBits = 1;
  Lookup lookup = {.part = part, .target = target, .bits = kBits[static_cast<size_t>(part)]};
  const bool both = target.operands.front() == 0 && target.operands.size() > 1;
  if (both && part != Part::kData && part != Part::kScales) return std::nullopt;
  lookup.bits += both ? kBothOperandsBits : target.title.size() == 2 ? kOneBranchBits : 0;
  const size_t lead = std::ranges::max(target.operands, {}, [&](size_t operand) {
    const Stored& own = lookup.StoredIn(model, operand);
    return own.site() ? own.rows() : 0;
  });
  const OperandModel& operand = *model.operands[lead];
  const Stored& stored = lookup.StoredIn(model, lead);
  for (const size_t other : target.operands) {
    const Stored& own = lookup.StoredIn(model, other);
    const BlockFormat& own_format = model.operands[other]->format;
    if (!stored.site() || !own.site() || (!own.in_memory && !lookup.moves_both()) ||
        own.columns() != stored.columns() ||
        (part != Part::kScales && !own.SharesAddresses(*stored.site())) ||
        (part == Part::kScales ? own_format.scale != operand.format.scale
                               : own_format != operand.format)) {
      return std::nullopt;
    }
  }
  const int64_t k = model.problem.k;
  lookup.span = part == Part::kData     ? operand.format.elements_per_item()
                : part == Part::kRows   ? k
                : part == Part::kBlocks ? MovingBlock(operand, k)
                                        : operand.scale_block();
  // With no scales, the data's own lookup covers the blocks.
  if (part == Part::kBlocks &&
      (lookup.span == k || (!operand.stored_scales.site() && stored.in_memory)))
    return std::nullopt;
  lookup.site = lookup.moves_both() ? SiteOfBlocks(model, lead, lookup.span) : stored.site();
  return lookup;
}

std::vector<Lookup> Lookups(const Model& model) {
  std::vector<Lookup> lookups;
  for (const Part part :
       {Part::kData, Part::kBlocks, Part::kRows, Part::kScales, Part::kStaleScales}) {
    for (const Target& target : Targets(model)) {
      if (std::optional<Lookup> lookup = LookupOf(model, part, target)) lookups.push_back(*lookup);
    }
  }
  for (size_t i = 0; i < model.factors.size(); ++i) {
    constexpr double kFactorBits = 4;
    const Factor& factor = model.factors[i];
    lookups.push_back({Part::kFactor,
                       {{factor.of_a ? 0U : 1U}, factor.of_a ? "A" : "B"},
                       factor.stored.site(),
                       model.problem.k,
                       kFactorBits,
                       i});
  }
  return lookups;
}

Fault RuleFault(const Model& model, const Lookup& lookup, const rules::Rule& rule,
                const rules::Stretch& along_k) {
  const Target& target = lookup.target;
  const bool data = lookup.part == Part::kData || lookup.moves_both();
  const std::string where =
      along_k.whole() ? "" : ", but only for " + along_k.Words("k =", "k =", model.problem.k);
  Fault fault = {ForOperands(model, target, data ? "" : "sf", CauseOf(model, lookup, rule, where)),
                 (data ? target.Aspects(kCodesOfA) : 0) |
                     (lookup.part != Part::kData ? target.Aspects(kScalesOfA) : 0),
                 [=](Model& changed) { Misread(changed, lookup, rule, along_k); }};
  fault.bits = lookup.bits + rule.bits + along_k.bits;
  fault.add_map = [=](const Model& base, std::span<const Position> bad, Fault& own) {
    AddMap(base, lookup, rule, along_k, bad, own);
  };
  if (lookup.part == Part::kFactor) {
    fault.causes[0].operand = model.factors[lookup.factor].stored.name();
    fault.aspects = model.factors[lookup.factor].is_bias ? kAddends : kGain;
  }
  if (rule.kind != rules::Rule::Kind::kLayout || rule.layout == nullptr || !along_k.whole() ||
      target.title.size() == 2 || (lookup.part != Part::kData && lookup.part != Part::kScales)) {
    return fault;
  }
  for (const size_t operand : target.operands) {
    const std::string& name = lookup.StoredIn(model, operand).name();
    // No setting overrides the 6-D view.
    if (!PlaceSixDimensionalView(model.input->tensors.at(name)))
      fault.redescription[std::string(LayoutKey(name).name)] = rule.layout->name;
  }
  return fault;
}

}  // namespace fpemu::diagnosis
