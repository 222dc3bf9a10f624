#include "rules/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "fpemu/formats/names.h"
#include "spread.h"
#include "text.h"

namespace fpemu::rules {
namespace {

// A multiplier under which i -> i * step % count visits every number once, in no regular order.
int64_t ScatteringStep(int64_t count) {
  auto step = static_cast<int64_t>(0.6180339887 * static_cast<double>(count));
  while (std::gcd(step, count) != 1) ++step;
  return step;
}

using BitsAt = std::function<uint64_t(int64_t address)>;

class Tracer {
 public:
  // `bits_at` is empty for items that are read.
  Tracer(const Site& site, const Match& match, BitsAt bits_at)
      : site_(site), match_(match), bits_at_(std::move(bits_at)) {
    constexpr size_t kSampled = 384;
    const int64_t count = site.items();
    const int64_t step = ScatteringStep(count);
    for (int64_t i = 0, number = 0; i < count && strays_.size() < kSampled; ++i) {
      number = (number + step) % count;
      const Index item = site.Item(number);
      if (!match(item, site.Address(item))) strays_.push_back(item);
    }
    // How often an item matches what belongs to some other item.
    constexpr int64_t kDraws = 2048;
    std::map<uint64_t, size_t> contents;
    for (size_t i = 0; bits_at_ && i < strays_.size(); ++i)
      ++contents[bits_at_(site.Address(strays_[i]))];
    for (const auto& [bits, times] : contents) {
      if (2 * times > strays_.size()) blank_ = bits;
    }
    std::vector<int64_t> filled;  // addresses that are not blank
    for (int64_t i = 0; i < std::min(count, kDraws * kDraws) && std::ssize(filled) < kDraws; ++i) {
      if (const int64_t address = site.Address(site.Item(i * step % count)); !IsBlank(address))
        filled.push_back(address);
    }
    double matches = 1;
    for (int64_t i = 0; i < kDraws && !strays_.empty() && !filled.empty(); ++i)
      matches += Finds(strays_[(i + i / filled.size()) % strays_.size()], filled[i % filled.size()])
                     ? 1
                     : 0;
    chance_ = matches / (kDraws + 2);
  }

  std::optional<Trace> Run() {
    constexpr size_t kFewestStrays = 4;
    if (strays_.size() < kFewestStrays) return std::nullopt;
    Consider(Slips(site_));
    for (const auto recover : {&Tracer::RecoveredTables, &Tracer::RecoveredAddresses}) {
      // A rule that loses most items may be a part of one that finds them.
      if (best_ && best_->unexplained == 0 && (!blank_ ? 8 : 1) * best_->lost < site_.items())
        break;
      Consider((this->*recover)());
    }
    return best_;
  }

 private:
  bool writes() const { return static_cast<bool>(bits_at_); }
  bool IsBlank(int64_t address) const { return blank_ && bits_at_(address) == blank_; }
  bool Finds(const Index& item, int64_t address) const {
    return site_.Holds(address) && match_(item, address);
  }

  // How unlikely it is, in bits, that chance finds as many of the first strays as the rule does.
  double Score(const Rule& rule, size_t count) const {
    double found = 0;
    double inside = 0;
    for (const Index& item : std::span(strays_).first(std::min(count, strays_.size()))) {
      const int64_t address = rule.Address(item);
      if (!site_.Holds(address) || address == site_.Address(item)) continue;
      ++inside;
      found += match_(item, address) ? 1 : 0;
    }
    if (found <= chance_ * inside) return 0;
    const double missed = inside - found;
    return found * std::log2(found / inside / chance_) +
           (missed > 0 ? missed * std::log2(missed / inside / (1 - chance_)) : 0);
  }

  std::vector<const Rule*> Leading(const Rules& rules) const {
    // Each round looks at more strays, and keeps fewer rules.
    constexpr std::pair<size_t, size_t> kRounds[] = {{40, 128}, {SIZE_MAX, 10}};
    constexpr double kLeastScore = 14;  // which the best of thousands seldom has by chance
    std::vector<std::pair<double, const Rule*>> scored;
    scored.reserve(rules.size());
    for (const Rule& rule : rules) scored.emplace_back(0, &rule);
    for (const auto& [strays, kept] : kRounds) {
      for (auto& [score, rule] : scored) score = Score(*rule, strays);
      std::ranges::stable_sort(scored, std::greater(),
                               [](const auto& x) { return std::pair(x.first, -x.second->bits); });
      scored.resize(std::min(scored.size(), kept));
    }
    std::vector<const Rule*> leading;
    for (const auto& [score, rule] : scored) {
      if (score >= kLeastScore) leading.push_back(rule);
    }
    // Where items pile up on a few addresses, a sample finds hardly any. Most places are blank
    // then, and the right rule sends items to none of those.
    constexpr size_t kMostPiling = 4;
    const size_t most = leading.size() + kMostPiling;
    for (size_t i = 0; blank_ && i < rules.size() && leading.size() < most; ++i) {
      size_t inside = 0;
      const bool avoids_blanks = std::ranges::none_of(strays_, [&](const Index& item) {
        const int64_t address = rules[i].Address(item);
        inside += site_.Holds(address) ? 1 : 0;
        return site_.Holds(address) && IsBlank(address) && !match_(item, address);
      });
      if (avoids_blanks && 2 * inside > strays_.size()) leading.push_back(&rules[i]);
    }
    return leading;
  }

  void Consider(const Rules& rules) {
    // A trial reads every item several times.
    constexpr int64_t kItemsOfAllTrials = int64_t{1} << 22;
    trials_ = std::max<int64_t>(2, kItemsOfAllTrials / site_.items());
    for (const Rule* rule : Leading(rules)) {
      const bool settled = best_ && best_->unexplained == 0;
      if (trials_ <= 0) break;
      if (settled && best_->lost == 0 && best_->bits() <= rule->bits) continue;
      Trace trace = Try(*rule, {});
      if (trace.unexplained > 0 && (!settled || best_->zone.bits() > 0)) {
        if (const Zone zone = ZoneOf(*rule); zone.bits() > 0) {
          if (Trace confined = Refined(Try(*rule, zone)); confined.Beats(trace))
            trace = std::move(confined);
        }
      }
      constexpr double kBitsPerUnexplained = 16;
      if (!trace.moves.empty() &&
          trace.evidence >= trace.bits() + kSpareBits +
                                kBitsPerUnexplained * static_cast<double>(trace.unexplained) &&
          (!best_ || trace.Beats(*best_))) {
        best_ = std::move(trace);
      }
    }
  }

  // Items that were overwritten, or match by chance, blur a zone's edges. They lie at round
  // numbers.
  Trace Refined(Trace trace) {
    constexpr int64_t kRoundest = 64;
    for (const Dim dim : kDims) {
      for (int64_t Stretch::*edge : {&Stretch::first, &Stretch::end}) {
        const Stretch start = trace.zone.along[dim];
        const int64_t size = start.period != 0 ? start.period : site_.size()[dim];
        std::set<int64_t> tried = {start.*edge};
        for (int64_t round = 2; round <= kRoundest && !start.whole(); round *= 2) {
          const int64_t at = std::min(
              (start.*edge + round / 2 - (edge == &Stretch::first ? 1 : 0)) / round * round, size);
          if (trace.unexplained == 0 || trials_ <= 0 || 4 * trace.unexplained > trace.evidence)
            return trace;
          if (!tried.insert(at).second) continue;
          Zone zone = trace.zone;
          zone.along[dim].*edge = at;
          if (zone.along[dim].first == 0 && zone.along[dim].end == size) zone.along[dim] = {};
          if (Trace other = Try(trace.rule, zone); other.unexplained < trace.unexplained)
            trace = std::move(other);
        }
      }
    }
    return trace;
  }

  template <typename Visit>
  void ForEachItem(const Rule& rule, const Zone& zone, const Visit& visit) const {
    std::vector<int64_t> addresses(site_.size()[kColumn]);
    for (int64_t number = 0; number < site_.items(); number += std::ssize(addresses)) {
      Index item = site_.Item(number);
      rule.locate(item, addresses);
      for (const int64_t address : addresses) {
        const int64_t home = site_.Address(item);
        visit(item, zone.Has(item) ? address : home, home);
        ++item[kColumn];
      }
    }
  }

  // Each item votes for the rule if it is at the rule's address, and against if it is at its own.
  Zone ZoneOf(const Rule& rule) const {
    std::vector<int8_t> votes;
    votes.reserve(site_.items());
    ForEachItem(rule, {}, [&](const Index& item, int64_t address, int64_t home) {
      const bool at_home = match_(item, home);
      const bool left = !at_home && IsBlank(home) && address != home;
      votes.push_back(
          static_cast<int8_t>((left || Finds(item, address) ? 1 : 0) - (at_home ? 1 : 0)));
    });
    // The votes against would drown a small zone, so the first pass counts them less.
    constexpr double kBitsPerVote = 4;
    Zone zone;
    for (const double against : {chance_, 1.0, 1.0}) {
      for (const Dim dim : {kRow, kColumn, kBatch}) {
        zone.along[dim] = {};
        std::vector<double> gains(site_.size()[dim]);
        std::vector<char> columns(site_.size()[kColumn]);
        for (int64_t column = 0; column < std::ssize(columns); ++column)
          columns[column] = zone.along[kColumn].Has(column) ? 1 : 0;
        for (int64_t number = 0; number < site_.items(); number += std::ssize(columns)) {
          Index item = site_.Item(number);
          if (!zone.along[kBatch].Has(item[kBatch]) || !zone.along[kRow].Has(item[kRow])) continue;
          for (; item[kColumn] < std::ssize(columns); ++item[kColumn]) {
            const int vote = votes[number + item[kColumn]] * columns[item[kColumn]];
            gains[item[dim]] += kBitsPerVote * (vote < 0 ? -against : vote);
          }
        }
        zone.along[dim] = BestStretch(gains);
      }
    }
    return zone;
  }

  Trace Try(const Rule& rule, const Zone& zone) {
    struct Place {
      uint16_t writers = 0;
      bool holds_one = false;  // of its writers
      bool holds_own = false;  // the item that belongs there, so that it is no evidence
    };
    --trials_;
    std::vector<Place> places(writes() ? site_.end - site_.first : 0);
    int64_t strays_found = 0;
    std::vector<char> finds;
    finds.reserve(site_.items());
    ForEachItem(rule, zone, [&](const Index& item, int64_t address, int64_t home) {
      const bool found = Finds(item, address);
      finds.push_back(found ? 1 : 0);
      const bool at_home = address == home ? found : match_(item, home);
      if (found && !at_home) ++strays_found;
      if (writes()) places[home - site_.first].holds_own = at_home;
      if (!writes() || !site_.Holds(address)) return;
      Place& place = places[address - site_.first];
      place.writers += place.writers < UINT16_MAX ? 1 : 0;
      place.holds_one |= found;
    });
    Trace trace = {rule, writes() ? Direction::kWrites : Direction::kReads, zone};
    int64_t found = 0;
    int64_t stayed = 0;   // lost items that are at home all the same
    int64_t written = 0;  // places that the rule leaves alone, but that are not blank
    const char* find = finds.data();
    ForEachItem(rule, zone, [&](const Index& item, int64_t address, int64_t home) {
      if (writes() && places[home - site_.first].writers == 0 && !IsBlank(home)) ++written;
      if (*find++ != 0) {
        found += address != home ? 1 : 0;
      } else if (!site_.Holds(address) || (writes() && places[address - site_.first].holds_one)) {
        ++trace.lost;
        stayed += address != home && match_(item, home) ? 1 : 0;
      } else {
        ++trace.unexplained;
      }
    });
    if (!writes()) trace.evidence = -static_cast<double>(strays_found) * std::log2(chance_);
    const double alone = -std::log2(chance_);
    for (const Place& place : places) {
      if (place.holds_one && !place.holds_own)
        trace.evidence +=
            place.writers == 1 ? alone : -std::log2(1 - std::pow(1 - chance_, place.writers));
    }
    const double by_chance = chance_ * static_cast<double>(trace.lost);
    if (static_cast<double>(stayed) > by_chance + 5 * std::sqrt(by_chance) + 4)
      trace.unexplained += stayed;
    // A buffer may hold anything beforehand, but a rule must not rest mostly on that.
    if (written > 2 * found) trace.unexplained += written;
    constexpr double kOftenAlike = 0.25;
    trace.loose = writes() && chance_ > kOftenAlike && trace.lost > 0 && zone.bits() > 0;
    constexpr size_t kMostMoves = 32;
    // Where a lost item went is only inferred, so those are listed only if no other is.
    for (const bool seen : {true, false}) {
      for (const Index& item : trace.moves.empty() ? strays_ : std::vector<Index>()) {
        const int64_t address = rule.Address(item);
        if (zone.Has(item) && site_.Holds(address) && address != site_.Address(item) &&
            (!seen ||
             (match_(item, address) && !(writes() && places[address - site_.first].holds_own))) &&
            trace.moves.size() < kMostMoves)
          trace.moves.push_back({item, address});
      }
    }
    return trace;
  }

  // Where each whole row, or whole column, is to be found.
  Rules RecoveredTables() const {
    constexpr int64_t kMostPairs = int64_t{1} << 22;
    constexpr int64_t kAcross = 48;
    Rules rules;
    for (const Dim dim : {kRow, kColumn}) {
      const Dim across = dim == kRow ? kColumn : kRow;
      const int64_t size = site_.size()[dim];
      const int64_t count = std::min(kAcross, site_.size()[across]);
      const auto lies_at = [&](int64_t line, int64_t place) {
        Index item = strays_.front();
        for (int64_t i = 0; i < count && place < size; ++i) {
          item[across] = i * site_.size()[across] / count;
          Index there = item;
          item[dim] = line;
          there[dim] = place;
          if (!match_(item, site_.Address(there))) return false;
        }
        return place < size;
      };
      // Nearby places come first.
      const int64_t reach = std::min<int64_t>(std::bit_ceil<uint64_t>(size), kMostPairs / size);
      std::vector<int64_t> table;
      for (int64_t line = 0; line == std::ssize(table) && line < size; ++line) {
        int64_t flip = 0;
        while (flip < reach && !lies_at(line, line ^ flip)) ++flip;
        if (flip < reach) table.push_back(line ^ flip);
      }
      if (std::ssize(table) == size &&
          (!writes() || std::ranges::is_permutation(table, Indices(size))))
        rules.push_back(TableRule(site_, dim, table));
    }
    return rules;
  }

  // Any offset or stride, from where a run of strays turns up, and any layout.
  Rules RecoveredAddresses() const {
    constexpr int64_t kReach = int64_t{1} << 16;
    constexpr int64_t kLongestRun = 24;
    constexpr size_t kRuns = 8;
    constexpr size_t kMostRules = 4096;
    Rules rules;
    // Long enough to be rare, and no longer, so that it survives where other items overwrite some.
    constexpr double kBitsOfARun = 14;
    const int64_t run = std::min({kLongestRun, site_.size()[kColumn],
                                  1 + static_cast<int64_t>(kBitsOfARun / -std::log2(chance_))});
    for (Index first :
         std::span(strays_).first(site_.unit.empty() ? 0 : std::min(kRuns, strays_.size()))) {
      first[kColumn] = std::min(first[kColumn], site_.size()[kColumn] - run);
      const int64_t home = site_.Address(first);
      for (int64_t distance = std::max(-kReach, site_.first - home);
           distance < std::min(kReach, site_.end - home) && rules.size() < kMostRules; ++distance) {
        Index item = first;
        while (item[kColumn] < first[kColumn] + run && Finds(item, site_.Address(item) + distance))
          ++item[kColumn];
        if (item[kColumn] == first[kColumn] + run)
          std::ranges::move(RulesThatMove(site_, first, distance), std::back_inserter(rules));
      }
    }
    if (std::optional<Rule> rule = SolveStrides(site_, ItemsForStrides(site_), match_))
      rules.push_back(*rule);
    return rules;
  }

  const Site& site_;
  const Match& match_;
  BitsAt bits_at_;
  std::optional<uint64_t> blank_;  // what most strays' own places hold, if they hold the same
  std::vector<Index> strays_;      // a sample of the items that are not where they belong
  double chance_ = 0;
  int64_t trials_ = 0;  // that are left
  std::optional<Trace> best_;
};

}  // namespace

std::string Zone::Words(const Site& site) const {
  std::vector<std::string> parts;
  for (const Dim dim : kDims) {
    if (!along[dim].whole())
      parts.push_back(along[dim].Words(site.nouns[dim], Plural(site.nouns[dim]), site.size()[dim]));
  }
  return parts.empty() ? "" : ListNames(parts, "and");
}

Zone ZoneAround(const Site& site, const std::vector<char>& bad) {
  constexpr double kDecisive = 100;
  std::array<std::vector<double>, 3> counts;
  for (const Dim dim : kDims) counts[dim].resize(site.size()[dim]);
  for (int64_t number = 0; number < site.items(); number += site.size()[kColumn]) {
    for (Index item = site.Item(number); item[kColumn] < site.size()[kColumn]; ++item[kColumn]) {
      for (const Dim dim : kDims) counts[dim][item[dim]] += bad[number + item[kColumn]];
    }
  }
  Zone zone;
  for (const Dim dim : kDims) {
    std::vector<double>& gains = counts[dim];
    // An index with no bad item says little where the others have only one or two.
    const double usual =
        std::accumulate(gains.begin(), gains.end(), 0.0) /
        static_cast<double>(std::ranges::count_if(gains, [](double x) { return x > 0; }));
    for (double& gain : gains)
      gain = gain > 0 ? kDecisive * kDecisive : -std::min(usual, kDecisive);
    zone.along[dim] = BestStretch(gains);
  }
  return zone;
}

std::string Trace::Words(std::string_view items) const {
  const std::string where = zone.Words(*rule.site);
  const std::string count = Grouped(rule.site->items());
  std::string text =
      fmt::format("{}{}{}. ", rule.words(direction == Direction::kWrites ? "goes to" : "takes"),
                  where.empty() ? "" : ", but only in ", where);
  if (unexplained > 0)
    return text +
           fmt::format("That leaves {} of {} {} unexplained.", Grouped(unexplained), count, items);
  text += fmt::format("That accounts for all {} {}", count, items);
  if (lost == 0) return text + ".";
  return text +
         fmt::format(", of which {} are {}outside the buffer. Where those went is inferred.{}",
                     Grouped(lost), direction == Direction::kWrites ? "overwritten or " : "",
                     loose ? " The values are much alike, so other rules may fit too." : "");
}

bool Trace::Beats(const Trace& other) const {
  // Chance adds to the evidence too, so a small lead in it does not outweigh a simpler rule.
  constexpr double kClearlyMore = 1.1;
  if (unexplained != other.unexplained) return unexplained < other.unexplained;
  if (evidence > kClearlyMore * other.evidence || other.evidence > kClearlyMore * evidence)
    return evidence > other.evidence;
  return bits() < other.bits();
}

std::optional<Trace> FindReads(const Site& site, const Match& match) {
  return Tracer(site, match, {}).Run();
}

std::optional<Trace> FindWrites(const Site& site, const Match& match, const BitsAt& bits_at) {
  return Tracer(site, match, bits_at).Run();
}

Finding MapFinding(const std::string& tensor, const Site& site, Direction direction,
                   std::span<const Move> moves) {
  constexpr size_t kShown = 3;
  Finding finding = {.id = "map"};
  std::vector<std::string> shown;
  for (const auto& [item, address] : moves) {
    for (const auto& [name, number] : {std::pair<std::string, int64_t>("batches", item[kBatch]),
                                       {"rows", item[kRow]},
                                       {"columns", item[kColumn]},
                                       {tensor, address}}) {
      finding.data[name].push_back(static_cast<double>(number));
    }
    if (shown.size() == kShown) continue;
    const bool own = address >= 0 && address < site.size()[kBatch] * site.placement().batch_stride;
    shown.push_back(fmt::format(
        "{} {} {}", site.Name(item), direction == Direction::kWrites ? "goes to" : "takes",
        own ? site.Name(site.ItemAt(address)) : fmt::format("offset {}", address)));
  }
  finding.text =
      fmt::format("In \"{}\", by {}{}: {}.", tensor, site.nouns[kRow],
                  site.size()[kColumn] > 1 ? fmt::format(" and {}", site.nouns[kColumn]) : "",
                  fmt::join(shown, ", "));
  return finding;
}

}  // namespace fpemu::rules
