// A rule is a kernel's wrong index arithmetic: the address that each item gets, and words for it.
// The same rules serve for what a kernel reads and for what it writes, in any operation.
//
// Each rule has a cost in bits: about the logarithm of how many rules are as likely or likelier.
// The cheapest rule that fits is the one reported, and its evidence must exceed that cost.
#pragma once

#include <bit>
#include <cmath>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "rules/site.h"

namespace fpemu::rules {

// The evidence that a rule needs beyond its cost. Chance supplies that once in 2^16 times.
inline constexpr double kSpareBits = 16;

struct Rule {
  enum class Kind : uint8_t { kLayout, kExtraShuffle, kStride, kOffset, kIndex, kOverflow };
  // The verb is "takes" for an item that is read, and "goes to" for one that is written.
  using Words = std::function<std::string(std::string_view verb)>;

  const Site* site = nullptr;  // must outlive the rule
  Kind kind = Kind::kIndex;
  double bits = 0;
  // Gives the addresses of a run of items along a row.
  std::function<void(const Index& first, std::span<int64_t> addresses)> locate;
  Words words;                     // a clause, such as "row r takes row r xor 8"
  const Layout* layout = nullptr;  // for kLayout and kExtraShuffle, if the layout has a name
  bool mixes_halves = false;       // as happens between gate and up

  int64_t Address(const Index& index) const {
    int64_t address = 0;
    locate(index, {&address, 1});
    return address;
  }
  std::string Fix() const;
};

using Rules = std::vector<Rule>;

// The rule that gives each item the address `address_of(index)`.
template <typename AddressOf>
Rule AddressRule(const Site& site, Rule::Kind kind, double bits, AddressOf address_of,
                 Rule::Words words) {
  return {&site, kind, bits,
          [address_of](Index index, std::span<int64_t> addresses) {
            for (int64_t& address : addresses) {
              address = address_of(index);
              ++index[kColumn];
            }
          },
          std::move(words)};
}

// The rule that gives each item the right address of another, whose index `edit` makes.
template <typename Edit>
Rule IndexRule(const Site& site, double bits, Edit edit, Rule::Words words) {
  const auto address_of = [&site, edit](Index index) {
    edit(index);
    return site.Address(index);
  };
  return AddressRule(site, Rule::Kind::kIndex, bits, address_of, std::move(words));
}

// The same for an edit that neither reads nor changes the column, and so is made once for a row.
template <typename Edit>
Rule RowRule(const Site& site, double bits, Edit edit, Rule::Words words) {
  return {&site, Rule::Kind::kIndex, bits,
          [&site, edit](Index index, std::span<int64_t> addresses) {
            edit(index);
            site.Addresses(index, addresses);
          },
          std::move(words)};
}

// What it costs to name a whole number. Small numbers and multiples of powers of two are cheap.
inline double BitsOf(int64_t number) {
  const auto size = static_cast<uint64_t>(std::abs(number));
  if (size == 0) return 0;
  const int zeros = std::countr_zero(size);
  return 1.5 * std::log2(static_cast<double>(size >> zeros)) + std::log2(1.0 + zeros);
}

// Whether many kernels use the layout.
bool IsCommon(const Layout& layout);

// The mistakes that libraries invite: another named layout, a shuffle too many, and padding that is
// forgotten or assumed.
Rules UsualSlips(const Site& site);
// Those, and every other single slip in a stride, an offset or an index. The cheapest come first.
Rules Slips(const Site& site);

void AddAddressSlips(const Site& site, Rules& rules);
void AddIndexSlips(const Site& site, Rules& rules);
void AddPaddingSlips(const Site& site, Rules& rules);
// The offsets and strides under which `item` is `distance` from where it belongs.
Rules RulesThatMove(const Site& site, const Index& item, int64_t distance);

// The rule that gives index i along `dim` the item of index `sources[i]`, and repeats from there.
// For example, {1, 0} exchanges neighbours. The words give the shortest period and any known name.
Rule TableRule(const Site& site, Dim dim, std::vector<int64_t> sources);
// Those words for a table alone, along an axis of `size`.
std::string TableWords(std::string_view noun, std::string_view verb, std::vector<int64_t> sources,
                       int64_t size);
std::vector<int64_t> ShortestPeriod(std::vector<int64_t> sources);
void AddNamedShuffles(const Site& site, Rules& rules);
// Within each `period`, index `ways * i + j` gets the item of index `j * period / ways + i`.
std::string InterleavingWords(std::string_view noun, std::string_view verb, int64_t period,
                              int64_t ways);

// Whether the item's value is found at the address.
using Match = std::function<bool(const Index& item, int64_t address)>;

// Items that tell the stride of each bit: the first rows, and some after each power of two.
std::vector<Index> ItemsForStrides(const Site& site);
// Solves for the stride of each bit of each index, which describes any layout of whole tiles.
// `items` are those that `match` knows about.
std::optional<Rule> SolveStrides(const Site& site, std::span<const Index> items,
                                 const Match& match);

}  // namespace fpemu::rules
