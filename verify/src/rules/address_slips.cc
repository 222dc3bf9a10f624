// Slips in what turns indices into an address: a stride, the start, or the width of the integer.
#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "fpemu/formats/float_format.h"
#include "rules/rule.h"

namespace fpemu::rules {
namespace {

constexpr double kPaddingBits = 6;
constexpr double kLandmarkBits = 5;
constexpr double kStrideBits = 9;
constexpr double kOffsetBits = 9;
constexpr double kInnerStrideBits = 12;
constexpr double kOverflowBits = 10;
constexpr double kAddressExchangeBits = 15;

// The digit (index / step) % size, with its right stride. A size of 0 takes whatever is left.
struct Counter {
  Dim dim;
  int64_t step;
  int64_t size;
  int64_t stride;

  int64_t Of(const Index& index) const {
    const int64_t digit = (step & (step - 1)) == 0 ? index[dim] >> std::countr_zero<uint64_t>(step)
                                                   : index[dim] / step;
    return size == 0 ? digit : digit % size;
  }
};

// The digits of the layout itself.
std::vector<Counter> OwnCounters(const Site& site) {
  std::vector<Counter> counters;
  if (site.size()[kBatch] > 1) counters.push_back({kBatch, 1, 0, site.placement().batch_stride});
  for (const Digit& digit : site.digits()) {
    const Dim dim = digit.of_row ? kRow : kColumn;
    if (digit.step < site.size()[dim])
      counters.push_back({dim, digit.step, digit.size_text == "*" ? 0 : digit.size, digit.stride});
  }
  return counters;
}

// The digits that count a kernel's own tiles, whose sizes are powers of two.
std::vector<Counter> TileCounters(const Site& site) {
  std::vector<Counter> counters;
  for (const Counter& own : OwnCounters(site)) {
    for (int64_t times = 2; own.size == 0 && own.step * times < site.size()[own.dim]; times *= 2)
      counters.push_back({own.dim, own.step * times, 0, own.stride * times});
  }
  return counters;
}

// The length that a stride implies for a row, for a column or for a matrix.
std::string ImpliedLength(const Site& site, const Counter& counter, int64_t stride) {
  const Dim across = counter.dim == kRow ? kColumn : kRow;
  const int64_t size = site.size()[across];
  const int64_t padded = Padded(across == kRow ? site.layout().rows : site.layout().columns, size);
  if (counter.size != 0 || stride <= 0 || counter.stride % padded != 0) return "";
  const int64_t per_unit = counter.stride / padded;
  if (counter.dim == kBatch && stride == size * site.size()[kColumn])
    return ", which leaves out the padding";
  if (stride % per_unit != 0 || (counter.dim != kBatch && per_unit != counter.step)) return "";
  const int64_t length = stride / per_unit;
  if (length != size && per_unit == 1)
    return length % 4 == 0 && length > size ? ", as if padded" : "";
  return fmt::format(": that is for {} {}{} where the buffer has {}{}", length,
                     Plural(site.nouns[across]), across == kColumn ? " a row" : "", padded,
                     length == size ? ", so it leaves out the padding" : "");
}

Rule StrideRule(const Site& site, const Counter& counter, int64_t stride, double bits) {
  const int64_t change = stride - counter.stride;
  return {
      &site, Rule::Kind::kStride, bits,
      [&site, counter, change](Index index, std::span<int64_t> addresses) {
        site.Addresses(index, addresses, counter.dim == kColumn ? 0 : counter.Of(index) * change);
        for (size_t i = 0; counter.dim == kColumn && i < addresses.size(); ++i, ++index[kColumn])
          addresses[i] += counter.Of(index) * change;
      },
      [&site, counter, stride](auto) {
        const std::string_view noun = site.nouns[counter.dim];
        return fmt::format(
            "{}the stride from one {} to the next is {} {}, not {}{}",
            counter.size == 0
                ? ""
                : fmt::format("within each {} {}, ", counter.step * counter.size, Plural(noun)),
            counter.step == 1 ? std::string(noun)
                              : fmt::format("group of {} {}", counter.step, Plural(noun)),
            stride, site.unit, counter.stride, ImpliedLength(site, counter, stride));
      }};
}

Rule OffsetRule(const Site& site, int64_t offset, double bits, const std::string& meaning = "") {
  return {&site, Rule::Kind::kOffset, bits,
          [&site, offset](const Index& first, std::span<int64_t> addresses) {
            site.Addresses(first, addresses, offset);
          },
          [&site, offset, meaning](auto) {
            return fmt::format("{}{}every address is {} {} too {}", meaning,
                               meaning.empty() ? "" : ", so ", std::abs(offset), site.unit,
                               offset < 0 ? "low" : "high");
          }};
}

// Candidates for a number, each at the lowest cost at which it was offered.
class Amounts {
 public:
  void Offer(int64_t amount, double bits) {
    double& own = bits_.try_emplace(amount, bits).first->second;
    own = std::min(own, bits);
  }

  // Up to `most` units either side of `centre`, and then powers of two of them up to `limit`.
  void OfferAround(int64_t centre, int64_t unit, int64_t most, int64_t limit) {
    for (int64_t times = 1; times * unit < limit; times = times < most ? times + 1 : 2 * times) {
      for (const int64_t sign : {1, -1}) Offer(centre + sign * times * unit, 1 + BitsOf(times));
    }
  }

  const std::map<int64_t, double>& all() const { return bits_; }

 private:
  std::map<int64_t, double> bits_;
};

// What a stride may be off by multiples of: an item, a finer stride, or the change that one more
// row or column would make.
std::set<int64_t> UnitsOf(const Site& site, const Counter& counter) {
  std::set<int64_t> units = {1};
  for (const Counter& own : OwnCounters(site)) {
    if (own.stride < counter.stride) units.insert(own.stride);
  }
  for (const int64_t length : {Padded(site.layout().rows, site.size()[kRow]),
                               Padded(site.layout().columns, site.size()[kColumn])}) {
    if (counter.stride % length == 0) units.insert(counter.stride / length);
  }
  return units;
}

void AddStrides(const Site& site, const Counter& counter, int64_t most, double bits, Rules& rules) {
  Amounts strides;
  strides.Offer(0, 0);
  for (const int64_t times : {2, 3, 4, 8}) {
    strides.Offer(counter.stride * times, BitsOf(times));
    if (counter.stride % times == 0) strides.Offer(counter.stride / times, BitsOf(times));
  }
  // The stride of another digit, or the other size of the matrix.
  for (const Counter& other : OwnCounters(site)) strides.Offer(other.stride, 3);
  strides.Offer(counter.step * site.size()[counter.dim == kRow ? kRow : kColumn], 3);
  constexpr int64_t kRoomAboveSmallStrides = 32;
  for (const int64_t unit : UnitsOf(site, counter))
    strides.OfferAround(counter.stride, unit, most, counter.stride + kRoomAboveSmallStrides);
  for (const auto& [stride, own_bits] : strides.all()) {
    if (stride >= 0 && stride != counter.stride)
      rules.push_back(StrideRule(site, counter, stride, bits + own_bits));
  }
}

void AddOffsets(const Site& site, Rules& rules) {
  Amounts offsets;
  offsets.OfferAround(0, 1, 256, site.end - site.first);
  // Along a plain axis, whole strides are shifts of an index, which have better words.
  for (const Counter& counter : OwnCounters(site)) {
    if (site.layout().use != LayoutUse::kAny)
      offsets.OfferAround(0, counter.stride, 16, site.end - site.first);
  }
  for (const auto& [offset, bits] : offsets.all())
    rules.push_back(OffsetRule(site, offset, kOffsetBits + bits));
}

void AddAddressBits(const Site& site, Rules& rules) {
  constexpr int kNarrowest = 10;  // a narrower wrap is a lost bit of an index, not an overflow
  const int width = BitWidth(site.end - 1);
  for (int high = 1; high < width; ++high) {
    if (high >= kNarrowest) {
      rules.push_back(AddressRule(
          site, Rule::Kind::kOverflow, high >= 15 ? kPaddingBits : kOverflowBits,
          [&site, high](const Index& i) { return site.Address(i) & ((int64_t{1} << high) - 1); },
          [&site, high](auto) {
            return fmt::format("the offset wraps at 2^{} {}", high, site.unit);
          }));
    }
    for (int low = 0; low < high; ++low) {
      const auto exchanged = [&site, low, high](const Index& i) {
        const int64_t address = site.Address(i);
        const int64_t differ = (address >> low ^ address >> high) & 1;
        return address ^ differ << low ^ differ << high;
      };
      rules.push_back(
          AddressRule(site, Rule::Kind::kIndex, kAddressExchangeBits, exchanged, [=](auto) {
            return fmt::format("bits {} and {} of the address are exchanged", low, high);
          }));
    }
  }
}

}  // namespace

void AddPaddingSlips(const Site& site, Rules& rules) {
  for (const Landmark& landmark : site.landmarks)
    rules.push_back(OffsetRule(site, landmark.offset, kLandmarkBits, landmark.words));
  const int64_t rows = site.size()[kRow];
  const int64_t columns = site.size()[kColumn];
  for (const Counter& counter : OwnCounters(site)) {
    const bool by_columns = counter.dim == kRow;
    const Multiple own = by_columns ? site.layout().columns : site.layout().rows;
    const int64_t size = by_columns ? columns : rows;
    const int64_t padded = Padded(own, size);
    if (counter.size != 0 || counter.stride % padded != 0) continue;
    std::set<int64_t> strides;
    for (const int64_t length :
         {size, size / own.of * own.of, Padded({4}, size), Padded({8}, size), Padded({16}, size)}) {
      if (length > 0) strides.insert(counter.stride / padded * length);
    }
    if (counter.dim == kBatch) strides.insert({rows * columns, 0});
    strides.erase(counter.stride);
    for (const int64_t stride : strides)
      rules.push_back(StrideRule(site, counter, stride, kPaddingBits));
  }
}

void AddAddressSlips(const Site& site, Rules& rules) {
  for (const Counter& counter : OwnCounters(site))
    AddStrides(site, counter, counter.size == 0 ? 32 : 8, kStrideBits, rules);
  for (const Counter& counter : TileCounters(site))
    AddStrides(site, counter, 2, kInnerStrideBits, rules);
  AddOffsets(site, rules);
  AddAddressBits(site, rules);
}

Rules RulesThatMove(const Site& site, const Index& item, int64_t distance) {
  Rules rules = {OffsetRule(site, distance, kOffsetBits + BitsOf(distance))};
  for (const bool inner : {false, true}) {
    for (const Counter& counter : inner ? TileCounters(site) : OwnCounters(site)) {
      const int64_t digit = counter.Of(item);
      if (digit == 0 || distance % digit != 0) continue;
      rules.push_back(
          StrideRule(site, counter, counter.stride + distance / digit,
                     (inner ? kInnerStrideBits : kStrideBits) + 1 + BitsOf(distance / digit)));
    }
  }
  return rules;
}

}  // namespace fpemu::rules
