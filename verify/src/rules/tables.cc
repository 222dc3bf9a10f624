// Rules that come as a table along one axis: recovered from a kernel's output, or a known shuffle.
#include <fmt/format.h>

#include <algorithm>

#include "fpemu/formats/float_format.h"
#include "fpemu/formats/names.h"
#include "rules/rule.h"

namespace fpemu::rules {
namespace {

using Table = std::vector<int64_t>;

constexpr double kNamedShuffleBits = 6;
constexpr double kTableBits = 16;

// For each bit of the index, the bit of the source that it becomes; empty if bits do not move
// whole.
std::vector<int> MovedBits(const Table& sources) {
  if (!std::has_single_bit(sources.size()) || sources[0] != 0) return {};
  std::vector<int> bits;
  for (int64_t i = 1; i < std::ssize(sources); ++i) {
    const int64_t lowest = i & -i;
    if (i == lowest && !std::has_single_bit<uint64_t>(sources[i])) return {};
    if (i == lowest) bits.push_back(BitWidth(sources[i]) - 1);
    if (sources[i] != sources[lowest] + sources[i - lowest]) return {};
  }
  return bits;
}

Rule RuleOf(const Site& site, Dim dim, const Table& sources, double bits, const std::string& name) {
  const auto edit = [=](Index& index) {
    const int64_t place = index[dim] % std::ssize(sources);
    index[dim] += sources[place] - place;
  };
  return IndexRule(site, bits, edit, [=, &site](std::string_view verb) {
    return TableWords(site.nouns[dim], verb, sources, site.size()[dim]) + name;
  });
}

// The row of memory at which a layout that only shuffles rows puts each row.
Table ShuffleOf(std::string_view name, int64_t rows) {
  const Axis axis = Place(FindLayout(name), rows, 1).row;
  Table places(rows);
  for (int64_t row = 0; row < rows; ++row) places[row] = axis.Offset(row);
  return places;
}

void AddShuffle(const Site& site, const Table& places, const std::string& name, Rules& rules) {
  Table inverse(places.size());
  for (int64_t row = 0; row < std::ssize(places); ++row) inverse[places[row]] = row;
  rules.push_back(RuleOf(site, kRow, ShortestPeriod(places), kNamedShuffleBits,
                         fmt::format(". That undoes {}", name)));
  rules.push_back(RuleOf(site, kRow, ShortestPeriod(inverse), kNamedShuffleBits,
                         fmt::format(". That is {}", name)));
}

}  // namespace

Table ShortestPeriod(Table sources) {
  for (int64_t period = 1; period < std::ssize(sources); ++period) {
    if (std::ssize(sources) % period == 0 &&
        std::equal(sources.begin() + period, sources.end(), sources.begin(),
                   [=](int64_t later, int64_t earlier) { return later == earlier + period; })) {
      sources.resize(period);
    }
  }
  return sources;
}

std::string InterleavingWords(std::string_view noun, std::string_view verb, int64_t period,
                              int64_t ways) {
  const int64_t share = period / ways;
  if (ways == 2) {
    return fmt::format("within each {0}, {1} 2i {2} i and {1} 2i + 1 {2} {3} + i", period, noun,
                       verb, share);
  }
  if (share == 2) {
    return fmt::format("within each {0}, {1} i {2} 2i and {1} {3} + i {2} 2i + 1", period, noun,
                       verb, ways);
  }
  return fmt::format("within each {}, {} {}i + j {} {}j + i", period, noun, ways, verb, share);
}

std::string TableWords(std::string_view noun, std::string_view verb, std::vector<int64_t> sources,
                       int64_t size) {
  constexpr size_t kMostShown = 12;
  sources = ShortestPeriod(std::move(sources));
  const auto period = std::ssize(sources);
  for (int64_t ways = 2; ways < period; ++ways) {
    int64_t i = 0;
    while (period % ways == 0 && i < period && sources[i] == i % ways * (period / ways) + i / ways)
      ++i;
    if (i == period) return InterleavingWords(noun, verb, period, ways);
  }
  const std::string within = period < size ? fmt::format("within each {}, ", period) : "";
  if (const std::vector<int> bits = MovedBits(sources); !bits.empty()) {
    return fmt::format("{0}{1} i {2} the {1} that has bits 0 to {3} of i as its bits {4}", within,
                       noun, verb, bits.size() - 1, fmt::join(bits, ", "));
  }
  std::vector<std::string> moves;
  size_t moved = 0;
  for (int64_t i = 0; i < period; ++i) {
    if (sources[i] != i && moved++ < kMostShown)
      moves.push_back(fmt::format("{} {} {}", i, verb, sources[i]));
  }
  if (moved > kMostShown) moves.push_back(fmt::format("so on for {} more", moved - kMostShown));
  return fmt::format("{}{} {}", within, noun, ListNames(moves, "and"));
}

Rule TableRule(const Site& site, Dim dim, std::vector<int64_t> sources) {
  sources = ShortestPeriod(std::move(sources));
  const double entry = std::log2(static_cast<double>(sources.size()));
  double entries = 0;
  for (int64_t i = 0; i < std::ssize(sources); ++i) entries += sources[i] != i ? 1 : 0;
  if (const std::vector<int> bits = MovedBits(sources); !bits.empty()) entries = 2;
  return RuleOf(site, dim, sources, kTableBits + entries * entry, "");
}

void AddNamedShuffles(const Site& site, Rules& rules) {
  const int64_t rows = site.size()[kRow];
  if (rows % 2 != 0) return;
  const Table halves = ShuffleOf("gate_up_rows", rows);
  AddShuffle(site, halves, "gate_up_rows, the interleaving of gate and up", rules);
  rules.push_back(RowRule(
      site, kNamedShuffleBits - 1, [rows](Index& i) { i[kRow] = (i[kRow] + rows / 2) % rows; },
      [&site](auto) {
        return fmt::format("the two halves of the {} are exchanged", Plural(site.nouns[kRow]));
      }));
  for (Rule& rule : std::span(rules).last(3)) rule.mixes_halves = true;
  for (const std::string_view name : {"trtllm_data_32", "trtllm_data_16"}) {
    if (!Fits(FindLayout(name), rows, 1)) continue;
    const Table places = ShuffleOf(name, rows);
    const std::string title =
        fmt::format("the shuffle {}, FlashInfer's and TensorRT-LLM's shuffle_matrix_a", name);
    AddShuffle(site, places, title, rules);
    Table both = halves;
    for (int64_t& place : both) place = places[place];
    AddShuffle(site, both, title + ", after reorder_rows_for_gated_act_gemm", rules);
  }
}

}  // namespace fpemu::rules
