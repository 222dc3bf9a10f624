#include "diagnosis/recovery/moves.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "diagnosis/grid.h"
#include "rules/trace.h"

namespace fpemu::diagnosis {
namespace {

using rules::kBatch;
using rules::kColumn;
using rules::kRow;
using Part = Lookup::Part;
using Moves = std::set<rules::Move>;

uint32_t ItemAt(const Stored& stored, int64_t address) {
  uint32_t item = 0;
  stored.Load(address, item);
  return item;
}

// Padding is all alike, and many rules lead into it.
bool IsPadding(const rules::Site& site, int64_t address) {
  const int64_t size = site.size()[kBatch] * site.placement().batch_stride;
  const rules::Index source = site.ItemAt((address % size + size) % size);
  return source[kRow] >= site.size()[kRow] || source[kColumn] >= site.size()[kColumn];
}

// How much it tells that the kernel used just the items to which the moves lead.
double Surprise(const Stored& stored, const Moves& moves) {
  constexpr int64_t kDraws = 512;  // which also caps an item's bits, as outputs resolve about 9
  const rules::Site& site = *stored.site();
  std::map<uint32_t, double> counts;
  for (uint64_t draw = 0; draw < kDraws; ++draw) {
    const auto number = static_cast<int64_t>((draw * 0x9E3779B97F4A7C15 >> 16) % site.items());
    ++counts[ItemAt(stored, site.Address(site.Item(number)))];
  }
  double bits = 0;
  for (const rules::Move& move : moves) {
    if (!IsPadding(site, move.address))
      bits += std::log2((kDraws + 1) / (counts[ItemAt(stored, move.address)] + 1));
  }
  return bits;
}

// Whether some block that moves with its scales finds other scales than its own.
bool ChangesScales(const Stored& scales, const rules::Site& blocks, const Moves& moves) {
  const int64_t per_block = std::max<int64_t>(1, scales.columns() / blocks.size()[kColumn]);
  const auto scale = [&](const rules::Index& block, int64_t i) {
    rules::Index item = scales.StartOf(block[kBatch], block[kRow]);
    item[kColumn] = block[kColumn] * per_block + i;
    return ItemAt(scales, scales.site()->Address(item));
  };
  return std::ranges::any_of(moves, [&](const rules::Move& move) {
    for (int64_t i = 0; i < per_block; ++i) {
      if (scale(move.item, i) != scale(blocks.Item(move.address), i)) return true;
    }
    return false;
  });
}

// A sample of the items of one operand that a rule moves, in the rows behind the bad outputs.
struct Moved {
  Moves moves;
  Moves seen;           // of the rows that stay within the tensor
  double evidence = 0;  // in bits
};

Moved MovedIn(const Model& model, const Lookup& lookup, size_t operand, const rules::Rule& rule,
              const rules::Stretch& along_k, std::span<const Position> bad) {
  constexpr double kBitsPerBlock = 32;  // whole blocks of data are never alike by chance
  const Stored& stored = lookup.StoredIn(model, operand);
  const rules::Site& site = lookup.SiteIn(model, operand);
  std::set<rules::Index> rows;
  for (const Position& at : bad) rows.insert({at.batch, operand == 0 ? at.row : at.column, 0});
  Moved found;
  std::vector<int64_t> addresses(site.size()[kColumn]);
  for (const auto& [batch, row, unused] : rows) {
    lookup.Locate(model, operand, rule, batch, row, 0, addresses);
    rules::Index item = stored.StartOf(batch, row);
    std::vector<int64_t> moved;
    bool inside = true;
    for (; item[kColumn] < std::ssize(addresses); ++item[kColumn]) {
      if (!along_k.Has(item[kColumn] * lookup.span)) continue;
      const int64_t address = addresses[item[kColumn]];
      inside &= site.Holds(address);
      if (site.Holds(address) &&
          (address != site.Address(item) || lookup.part == Part::kStaleScales))
        moved.push_back(item[kColumn]);
    }
    for (const int64_t column : Spread(moved, rules::kMostMapped)) {
      const rules::Move move = {{item[kBatch], item[kRow], column}, addresses[column]};
      found.moves.insert(move);
      if (inside) found.seen.insert(move);
    }
  }
  found.evidence = lookup.moves_both() ? kBitsPerBlock * static_cast<double>(found.moves.size())
                                       : Surprise(stored, found.moves);
  return found;
}

// Whether the rule puts the values of every row in the same other order, each under its own scale.
bool IsOneOrder(const Model& model, const Lookup& lookup, const rules::Rule& rule,
                const rules::Stretch& along_k, std::span<const rules::Move> moves) {
  if (lookup.part != Part::kData && lookup.part != Part::kBlocks) return false;
  const rules::Site& site = *lookup.site;
  const int64_t block =
      lookup.moves_both() ? 0 : model.operands[lookup.target.operands[0]]->scale_block();
  std::vector<int64_t> sources = Indices(site.size()[kColumn]);
  for (int64_t& source : sources) {
    const int64_t own = source;
    const int64_t address = rule.Address({0, 0, own});
    if (along_k.Has(own * lookup.span))
      source = site.Holds(address) ? site.ItemAt(address)[kColumn] : -1;
    if (source < 0 || (block != 0 && own * lookup.span / block != source * lookup.span / block))
      return false;
  }
  return std::ranges::all_of(moves,
                             [&](const rules::Move& move) {
                               return move.address ==
                                      site.Address({move.item[kBatch], move.item[kRow],
                                                    sources[move.item[kColumn]]});
                             }) &&
         std::set(sources.begin(), sources.end()).size() == sources.size();
}

// Scales that lag or lead by a block or two from some k on are what a shard's boundary causes.
bool IsShiftedTail(const Lookup& lookup, const rules::Stretch& along_k,
                   std::span<const rules::Move> moves, int64_t k) {
  constexpr int64_t kFarthest = 2;
  if (lookup.part != Part::kScales || along_k.period != 0 || along_k.first == 0 || along_k.end < k)
    return false;
  const rules::Site& site = *lookup.site;
  // A row's last blocks may run on, wrap around or stay, so they have no say.
  const rules::Index first = moves.front().item;
  for (int64_t shift = -kFarthest; shift <= kFarthest; ++shift) {
    const auto follows = [&](const rules::Move& move) {
      const int64_t source = move.item[kColumn] + shift;
      return (source >= site.size()[kColumn] && move.item != first) ||
             move.address == site.Address({move.item[kBatch], move.item[kRow], source});
    };
    // A lag from the second tile on is that of a pipeline.
    if (std::ranges::all_of(moves, follows)) return along_k.first != -shift * lookup.span;
  }
  return false;
}

// A rule that moves nothing in most of its stretch has borrowed a cheap one, such as "the tail".
bool FillsItsStretch(const Lookup& lookup, const rules::Stretch& along_k, const Moves& moves,
                     int64_t k) {
  const auto [low, high] =
      std::ranges::minmax(moves, {}, [](const rules::Move& move) { return move.item[kColumn]; });
  return along_k.whole() || along_k.period != 0 ||
         2 * (high.item[kColumn] - low.item[kColumn] + 1) * lookup.span >=
             std::min(along_k.end, k) - along_k.first;
}

void AddSample(const Model& model, const Lookup& lookup, const rules::Rule& rule,
               const rules::Stretch& along_k, const Moves& moves, Fault& fault) {
  const size_t operand = lookup.target.operands.back();
  const std::vector<rules::Move> all(moves.begin(), moves.end());
  std::vector<rules::Move> sample;
  for (const int64_t i : Spread(Indices(std::ssize(all)), rules::kMostMapped))
    sample.push_back(all[i]);
  const std::string prefix = lookup.part == Part::kRows     ? "rows of "
                             : lookup.part == Part::kBlocks ? "blocks of "
                                                            : "";
  fault.map = rules::MapFinding(prefix + lookup.StoredIn(model, operand).name(),
                                lookup.SiteIn(model, operand), rules::Direction::kReads, sample);
  if (lookup.part == Part::kRows) fault.map->id = "misplaced";
  fault.symmetric =
      lookup.target.title.size() == 1 && IsOneOrder(model, lookup, rule, along_k, all);
  if (!IsShiftedTail(lookup, along_k, sample, model.problem.k)) return;
  for (Cause& cause : fault.causes) {
    cause.alternatives = {std::exchange(cause.id, "shard-boundary")};
    cause.fix =
        "Cut K at multiples of the block size, and offset the scales by the same number of blocks.";
  }
}

}  // namespace

double GuessedShare(const rules::Rule& rule, const rules::Site& site,
                    std::span<const rules::Move> moves) {
  if (rule.layout != nullptr || moves.empty()) return 0;
  const auto blind = std::ranges::count_if(
      moves, [&](const rules::Move& move) { return IsPadding(site, move.address); });
  return static_cast<double>(blind) / static_cast<double>(moves.size());
}

bool AddMap(const Model& model, const Lookup& lookup, const rules::Rule& rule,
            const rules::Stretch& along_k, std::span<const Position> bad, Fault& fault) {
  constexpr double kUnlikelyBits = 8;
  const size_t operand = lookup.target.operands.back();
  auto [moves, seen, evidence] = MovedIn(model, lookup, operand, rule, along_k, bad);
  // A rule for both A and B must show in A too. Where A finds only the zeros of its padding, the
  // outputs say nothing of what B found.
  if (operand != 0 && lookup.target.operands[0] == 0) {
    if (lookup.part == Part::kData && !along_k.whole())
      fault.doubt = " But data that moves alike in A and B may only lose or repeat products.";
    const Moved in_a = MovedIn(model, lookup, 0, rule, along_k, bad);
    if (!in_a.moves.empty() && in_a.evidence < rules::kSpareBits)
      evidence = std::min(evidence, in_a.evidence);
  }
  const bool guess = GuessedShare(rule, lookup.SiteIn(model, operand),
                                  std::vector(moves.begin(), moves.end())) >= kMostlyGuessed;
  if (evidence < (guess ? 2 : 1) * (fault.bits + rules::kSpareBits / 2)) {
    fault.doubt =
        " But so few items move that the rule may fit by chance. Use more rows, or scales that "
        "vary more.";
  }
  if (moves.empty() || evidence < fault.bits - lookup.bits) return false;
  const Stored& scales = model.operands[operand]->stored_scales;
  if (lookup.part == Part::kBlocks && scales.site() && lookup.StoredIn(model, operand).in_memory &&
      !ChangesScales(scales, *lookup.site, moves)) {
    fault.doubt = " But those blocks have equal scales, so perhaps only the values move.";
    fault.bits += kUnlikelyBits;
  }
  if (!FillsItsStretch(lookup, along_k, moves, model.problem.k)) fault.bits += kUnlikelyBits;
  AddSample(model, lookup, rule, along_k, seen.empty() ? moves : seen, fault);
  return true;
}

}  // namespace fpemu::diagnosis
