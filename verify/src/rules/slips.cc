// The list of slips, and those of them that are whole layouts.
#include <fmt/core.h>

#include <algorithm>
#include <memory>

#include "rules/rule.h"

namespace fpemu::rules {
namespace {

constexpr double kCommonLayoutBits = 4;
constexpr double kRareLayoutBits = 8;
constexpr double kUnnamedLayoutBits = 13;
constexpr double kVariantBits = 2;

double LayoutBits(const Layout& layout) {
  return IsCommon(layout) ? kCommonLayoutBits : kRareLayoutBits;
}

std::string Titled(const Layout& layout) {
  return layout.use == LayoutUse::kAny ? std::string(layout.name)
                                       : fmt::format("{} ({})", layout.name, layout.summary);
}

void AddLayout(const Site& site, const std::shared_ptr<const Site>& other, Rules& rules) {
  const Layout* layout = &other->layout();
  const auto add = [&](int64_t batch_stride, double bits) {
    const auto address_of = [other, batch_stride](const Index& i) {
      return i[kBatch] * batch_stride + other->Address({0, i[kRow], i[kColumn]});
    };
    rules.push_back(AddressRule(site, Rule::Kind::kLayout, bits, address_of, [&site, layout](auto) {
      return fmt::format("the layout is {}, but the kernel takes it for {}", site.layout().name,
                         Titled(*layout));
    }));
    rules.back().layout = layout;
  };
  add(other->placement().batch_stride, LayoutBits(*layout));
  // The kernel may know the true distance between batches.
  if (site.size()[kBatch] > 1 && other->placement().batch_stride != site.placement().batch_stride)
    add(site.placement().batch_stride, LayoutBits(*layout) + kVariantBits);
}

// The buffer that the kernel gets is in the layout of `held`, and `read` gives offsets into it.
void AddThrough(const Site& site, const std::shared_ptr<const Site>& held, const Placement& read,
                double bits, const std::string& words, Rules& rules) {
  const auto address_of = [&site, held, read](const Index& i) {
    const int64_t offset = read.Offset(i[kBatch], i[kRow], i[kColumn]);
    if (!held->Holds(offset)) return kNowhere;
    const Index item = held->ItemAt(offset);
    const bool padding = item[kRow] >= site.size()[kRow] || item[kColumn] >= site.size()[kColumn];
    return padding && &held->layout() != &site.layout() ? kZeroPadding : site.Address(item);
  };
  rules.push_back(AddressRule(site, Rule::Kind::kExtraShuffle, bits, address_of,
                              [words](auto) { return words; }));
  rules.back().layout = &held->layout();
}

void AddExtraShuffle(const Site& site, const std::shared_ptr<const Site>& held, Rules& rules) {
  const Layout& layout = held->layout();
  const int64_t rows = site.size()[kRow];
  const int64_t columns = site.size()[kColumn];
  const double bits = LayoutBits(layout) + kVariantBits;
  if (layout.name == "linear") {
    if (site.layout().use == LayoutUse::kAny) return;
    AddThrough(site, held, site.placement(), bits,
               fmt::format("the {} permutation is undone twice", site.layout().name), rules);
    return;
  }
  if (site.layout().name != "linear" && &layout != &site.layout()) return;
  const std::string words =
      layout.name == "transposed"
          ? "the buffer is column-major, as that of a transposed view is, but the kernel takes it "
            "for row-major"
          : fmt::format("the permutation {} is applied once too often", Titled(layout));
  const Placement padded = RowMajor(Padded(layout.rows, rows), Padded(layout.columns, columns));
  AddThrough(site, held, padded, bits, words, rules);
  Placement unpadded = RowMajor(rows, columns);
  unpadded.batch_stride = padded.batch_stride;
  if (unpadded.row.modes[0].stride != padded.row.modes[0].stride)
    AddThrough(site, held, unpadded, bits + kVariantBits, words, rules);
}

// Tiles that lie one after the other. The flags say which index runs fastest.
Rule TiledRule(const Site& site, int64_t height, int64_t width, bool tiles_down, bool items_down) {
  const int64_t down = CeilDiv(site.size()[kRow], height);
  const int64_t across = CeilDiv(site.size()[kColumn], width);
  const int64_t tile = height * width;
  const Placement placement = {
      {{Mode{height, items_down ? 1 : width}, {down, tiles_down ? tile : tile * across}}, 2},
      {{Mode{width, items_down ? height : 1}, {across, tiles_down ? tile * down : tile}}, 2},
      tile * down * across};
  return AddressRule(
      site, Rule::Kind::kLayout, kUnnamedLayoutBits,
      [placement](const Index& i) { return placement.Offset(i[kBatch], i[kRow], i[kColumn]); },
      [=, &site](auto) {
        return fmt::format(
            "the layout is {}, but the kernel takes it for {}-major tiles of {} {} x {} {}, in "
            "{}-major order",
            site.layout().name, items_down ? "column" : "row", height, Plural(site.nouns[kRow]),
            width, Plural(site.nouns[kColumn]), tiles_down ? "column" : "row");
      });
}

void AddTilings(const Site& site, Rules& rules) {
  constexpr int64_t kLargestTile = 256;
  for (int64_t height = 2; height <= std::min(kLargestTile, site.size()[kRow]); height *= 2) {
    for (int64_t width = 2; width <= std::min(kLargestTile, site.size()[kColumn]); width *= 2) {
      for (const int order : {0, 1, 2, 3})
        rules.push_back(TiledRule(site, height, width, order / 2 != 0, order % 2 != 0));
    }
  }
}

}  // namespace

bool IsCommon(const Layout& layout) {
  return layout.name == "linear" || layout.name == "transposed" || layout.name == "blocked_128x4" ||
         layout.name == "aiter_scale" || layout.name == "aiter_data_16x16" ||
         layout.name == "tma_aligned";
}

std::string Rule::Fix() const {
  switch (kind) {
    case Kind::kLayout:
      return layout == nullptr
                 ? "Give the buffer and the kernel the same layout."
                 : fmt::format(
                       "Store them as {} (`fpemu relayout` does), or have the kernel index them as "
                       "{}.",
                       layout->name, site->layout().name);
    case Kind::kExtraShuffle:
      return layout->name == "transposed"
                 ? "Make the tensor contiguous, or pass its strides to the kernel."
                 : "Remove the extra shuffle. A reload or a second wrapper often adds one.";
    case Kind::kStride:
      return "Take that stride from the buffer itself, padding included.";
    case Kind::kOffset:
      return "Check the pointer that the kernel gets, and what the kernel adds to it.";
    case Kind::kOverflow:
      return "Compute offsets in 64 bits: cast before multiplying the row by its stride.";
    case Kind::kIndex:
      break;
  }
  return "Correct that index, or order the tensor as the kernel expects it.";
}

Rules UsualSlips(const Site& site) {
  Rules rules;
  if (site.unit.empty()) return rules;
  for (const Layout& layout : Layouts()) {
    if ((layout.use != LayoutUse::kAny && layout.use != site.use()) || layout.moves_bits ||
        !Fits(layout, site.size()[kRow], site.size()[kColumn])) {
      continue;
    }
    const auto other = std::make_shared<const Site>(site.size(), layout, site.use());
    if (site.is_view() && layout.name == "linear") {
      rules.push_back(AddressRule(
          site, Rule::Kind::kStride, kCommonLayoutBits,
          [other](const Index& i) { return other->Address(i); },
          [&site](auto) {
            return fmt::format(
                "the strides are {} and {}, but the kernel takes the tensor for contiguous",
                site.Address({0, 1, 0}), site.Address({0, 0, 1}));
          }));
    }
    if (site.is_view()) continue;
    if (&layout != &site.layout()) AddLayout(site, other, rules);
    AddExtraShuffle(site, other, rules);
  }
  AddPaddingSlips(site, rules);
  std::ranges::stable_sort(rules, {}, &Rule::bits);
  return rules;
}

Rules Slips(const Site& site) {
  Rules rules = UsualSlips(site);
  AddNamedShuffles(site, rules);
  AddIndexSlips(site, rules);
  if (!site.unit.empty()) {
    AddAddressSlips(site, rules);
    AddTilings(site, rules);
  }
  std::ranges::stable_sort(rules, {}, &Rule::bits);
  return rules;
}

}  // namespace fpemu::rules
