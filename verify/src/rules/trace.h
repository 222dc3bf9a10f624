// Finds the rule by which items have moved, where each item can be seen: in an output, or in a
// quantizer's codes and scales.
#pragma once

#include "fpemu/verify/report.h"
#include "rules/rule.h"
#include "rules/stretch.h"

namespace fpemu::rules {

// The items to which a rule applies.
struct Zone {
  std::array<Stretch, 3> along;

  bool Has(const Index& i) const {
    return along[kBatch].Has(i[kBatch]) && along[kRow].Has(i[kRow]) &&
           along[kColumn].Has(i[kColumn]);
  }
  double bits() const { return along[kBatch].bits + along[kRow].bits + along[kColumn].bits; }
  // "rows 0-63 and columns 8-15 modulo 16"; empty for all items.
  std::string Words(const Site& site) const;
};

// The simplest zone that has all the items that `bad` marks, by their numbers. There must be some.
Zone ZoneAround(const Site& site, const std::vector<char>& bad);

// Whether the kernel writes each item to the rule's address, or fills each place from there.
// Items that are written may overwrite each other.
enum class Direction : uint8_t { kWrites, kReads };

struct Move {
  Index item;
  int64_t address = 0;

  auto operator<=>(const Move&) const = default;
};

struct Trace {
  Rule rule;
  Direction direction = Direction::kWrites;
  Zone zone;
  int64_t unexplained = 0;  // items that are not where the rule puts them
  int64_t lost = 0;         // items that the rule overwrites, or takes out of the buffer
  double evidence = 0;      // in bits
  // Few kinds of item, some of them lost, and a zone: other rules would fit as well.
  bool loose = false;
  std::vector<Move> moves;  // a sample

  double bits() const { return rule.bits + zone.bits(); }
  bool Beats(const Trace& other) const;
  // For example: "In rows 0-63, row i goes to row i xor 8. That accounts for all 512 scales."
  // `items` is their plural noun.
  std::string Words(std::string_view items) const;
};

// The rule is chosen on a sample of the items that are not where they belong, and then held to all
// items. None unless the rule explains nearly all, with more evidence than chance could give.
std::optional<Trace> FindReads(const Site& site, const Match& match);
// `bits_at` gives the contents of an address, which show whether the kernel wrote anything there.
std::optional<Trace> FindWrites(const Site& site, const Match& match,
                                const std::function<uint64_t(int64_t address)>& bits_at);

// The most moves that are sampled for a map.
inline constexpr size_t kMostMapped = 48;

// The finding `map`. Its data lists each move's batch, row and column, and under the tensor's name
// the address that the kernel used.
Finding MapFinding(const std::string& tensor, const Site& site, Direction direction,
                   std::span<const Move> moves);

}  // namespace fpemu::rules
