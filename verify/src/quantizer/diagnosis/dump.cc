#include "quantizer/diagnosis/dump.h"

#include <fmt/core.h>

#include <algorithm>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/error.h"
#include "text.h"

namespace fpemu::quantizer {
namespace {

using rules::kColumn;
using rules::kRow;
using SiteRef = std::shared_ptr<const rules::Site>;

// Formulas with their operations in another order differ by this much.
constexpr double kFewUlps = 0x1p-21;

// Each way in which `held` items can be a tensor of `shape`.
std::vector<rules::Site> SitesFor(const Shape& shape, int64_t held, LayoutUse use,
                                  const Layout* declared) {
  const int64_t columns = shape.back();
  const int64_t lines = ItemCount(shape) / columns;
  const int64_t rows = shape.size() > 2 ? shape.end()[-2] : lines;
  std::vector<rules::Site> sites;
  for (const Layout& layout : Layouts()) {
    if (layout.moves_bits ||
        (declared ? &layout != declared : layout.use != use && layout.use != LayoutUse::kAny))
      continue;
    // A batch is laid out matrix by matrix, or as one tall matrix.
    for (const int64_t height : rows == lines ? Shape{rows} : Shape{rows, lines}) {
      if (Fits(layout, height, columns) &&
          ItemCount(StoredShape(layout, {lines / height, height, columns})) == held)
        sites.emplace_back(rules::Index{lines / height, height, columns}, layout, use);
    }
  }
  return sites;
}

std::vector<double> ScaleValues(const Tensor& stored, const Recipe& recipe) {
  if (!Info(stored.dtype).is_integer && stored.item_bytes() > 1) return Values(stored);
  const bool is_view = stored.item_bytes() == 1 && PlaceSixDimensionalView(stored);
  const Tensor bytes = Contiguous(is_view ? BlockedBytesOfView(stored) : stored);
  std::vector<double> values;
  for (const uint8_t byte : bytes.bytes())
    values.push_back(Decode(recipe.has_float_scales() ? kE8M0 : recipe.format.scale, byte));
  return values;
}

}  // namespace

struct SiteChoice {
  SiteRef site;
  double share = 0;
  bool plain = false;  // the bytes single this site out
};

namespace {

// The site under which `agrees(number, address)` holds for most items of a sample.
template <typename Agrees>
SiteChoice BestSite(std::vector<rules::Site> sites, const Agrees& agrees) {
  constexpr int64_t kSampled = 2048;
  constexpr double kNearlyAll = 0.9;
  SiteChoice best;
  for (rules::Site& site : sites) {
    const int64_t count = std::min(kSampled, site.items());
    double share = 0;
    for (int64_t i = 0; i < count; ++i) {
      const auto number = count == site.items()
                              ? i
                              : static_cast<int64_t>((i * 0x9E3779B97F4A7C15 >> 8) % site.items());
      share += agrees(number, site.Address(site.Item(number))) ? 1 : 0;
    }
    share /= static_cast<double>(count);
    // A fault can make a part of the bytes look like a rare layout.
    if (best.site && share < kNearlyAll && !rules::IsCommon(site.layout())) continue;
    // The plainer layouts come first, and keep their place unless chance cannot explain the lead.
    if (!best.site || share > best.share + 2.5 / std::sqrt(count) || (share == 1 && best.share < 1))
      best = {std::make_shared<const rules::Site>(std::move(site)), share};
  }
  best.plain = best.share >= kNearlyAll;
  return best;
}

// How much of the right scales' histogram the stored ones have, wherever they lie.
double Overlap(std::vector<double> right, std::vector<double> stored) {
  constexpr size_t kMostSorted = 1 << 13;
  const size_t step = 1 + stored.size() / kMostSorted;
  for (std::vector<double>* values : {&right, &stored}) {
    for (size_t i = 0; i * step < values->size(); ++i) (*values)[i] = (*values)[i * step];
    values->resize(CeilDiv(values->size(), step));
    std::erase_if(*values, [](double x) { return std::isnan(x); });
    std::ranges::sort(*values);
  }
  std::vector<double> both;
  std::ranges::set_intersection(right, stored, std::back_inserter(both));
  return static_cast<double>(both.size()) / static_cast<double>(right.size() + 1);
}

}  // namespace

struct Dump::Trial {
  const Recipe* recipe;
  Quantized quantized;
  RightScales right;
  std::vector<double> stored;
  SiteChoice scales;
  SiteChoice codes;
  double score = 0;
};

Dump::Dump(const Subject& subject)
    : subject_(&subject),
      x_(subject.x.items()),
      columns_(subject.x.shape.back()),
      codes_(Contiguous(subject.codes)) {
  WidenToFloat(subject.x.dtype, Contiguous(subject.x).data, subject.x.items(), x_.data());
}

std::optional<Dump::Trial> Dump::Try(const Recipe& recipe) const {
  const Subject& subject = *subject_;
  Trial trial = {&recipe};
  try {
    trial.quantized = subject.quantize(recipe, 1);
  } catch (const Error&) {
    return std::nullopt;  // the recipe does not take the case's global scale
  }
  trial.right.values = Values(trial.quantized.scales);
  const auto scales_at = [&](double gain) {
    return subject.slack == 0 ? trial.right.values : Values(subject.quantize(recipe, gain).scales);
  };
  const std::vector<double> low = scales_at(1 - subject.slack);
  const std::vector<double> high = scales_at(1 + subject.slack);
  for (size_t i = 0; i < low.size(); ++i)
    trial.right.spans.push_back({low[i] * (1 - kFewUlps), high[i] * (1 + kFewUlps)});
  trial.stored = ScaleValues(subject.scales, recipe);

  const Shape shape = ScalesShape(recipe, subject.x.shape);
  const LayoutUse use = recipe.has_float_scales() ? LayoutUse::kFloatScales : LayoutUse::kScales;
  std::vector<rules::Site> sites =
      SitesFor(shape, std::ssize(trial.stored), use, subject.scale_layout);
  // TransformerEngine pads linear scales to whole tiles.
  if (const Shape& held = subject.scales.shape;
      sites.empty() && held.size() == 2 && subject.scales.item_bytes() == 1 &&
      held[0] * shape.back() >= ItemCount(shape) && held[1] >= shape.back()) {
    sites.emplace_back(rules::Index{1, ItemCount(shape) / shape.back(), shape.back()},
                       rules::Index{0, held[1], 1}, use);
  }
  for (rules::Site& site : sites) {
    site.nouns = {"batch", recipe.floats.rows > 1 ? "row tile" : "row", "block"};
    if (subject.scales.item_bytes() > 1 && !Info(subject.scales.dtype).is_integer)
      site.unit = "scales";
  }
  trial.scales = BestSite(sites, [&](int64_t number, int64_t address) {
    return trial.right.Allows(number, trial.stored[address]);
  });
  // A scale's size shows where it belongs, also if its value follows no recipe.
  if (trial.scales.site && !trial.scales.plain) {
    const auto count = std::ssize(trial.right.values);
    for (const rules::Site& site : sites) {
      const auto stored = [&](int64_t i) { return trial.stored[site.Address(site.Item(i))]; };
      double in_order = 0;
      double out_of_order = 0;
      for (int64_t i = 1; i < count; i += 1 + count / 4096) {
        const double both =
            (trial.right.values[i] - trial.right.values[i / 2]) * (stored(i) - stored(i / 2));
        in_order += both > 0 ? 1 : 0;
        out_of_order += both < 0 ? 1 : 0;
      }
      constexpr double kFewestInOrder = 24;
      if (in_order < kFewestInOrder || out_of_order * kFewestInOrder > in_order) continue;
      if (site.placement() != trial.scales.site->placement())
        trial.scales = {std::make_shared<const rules::Site>(site)};
      trial.scales.plain = true;
      break;
    }
  }

  const Tensor& right = trial.quantized.codes;
  sites = SitesFor(CodesShape(recipe.format, subject.x.shape), codes_.byte_count(),
                   LayoutUse::kData, subject.data_layout);
  for (rules::Site& site : sites)
    site.nouns[kColumn] = recipe.format.element == kE2M1 ? "byte" : "element";
  // Signs do not depend on the scales.
  const uint32_t sign = recipe.floats.integers ? 0x80 : SignBit(recipe.format.element);
  trial.codes = BestSite(sites, [&](int64_t number, int64_t address) {
    return ((codes_.data[address] ^ right.data[number]) & sign) == 0 &&
           (codes_.data[address] != 0 || right.data[number] == 0);
  });
  if (!trial.scales.site || !trial.codes.site) return std::nullopt;
  trial.codes.share = BestSite({*trial.codes.site}, [&](int64_t number, int64_t address) {
                        return codes_.data[address] == right.data[number];
                      }).share;
  // SiteChoice in all of one part says more than much agreement in both.
  trial.score = trial.scales.share + trial.codes.share + (trial.scales.share == 1 ? 2 : 0) +
                (trial.codes.share == 1 ? 2 : 0) + (trial.scales.plain ? 1 : 0) +
                (trial.scales.share == 1 ? 1 : Overlap(trial.right.values, trial.stored));
  return trial;
}

std::optional<Dump> Dump::Of(const Subject& subject) {
  Dump dump(subject);
  std::optional<Trial> best;
  const auto is_declared = [&](const Recipe& recipe) {
    return subject.recipe == nullptr || subject.recipe->Admits(recipe);
  };
  for (const Recipe* recipe : subject.candidates) {
    std::optional<Trial> trial = dump.Try(*recipe);
    if (!trial) continue;
    const auto all_of = [](const rules::Site& site, const auto& agrees) {
      for (int64_t number = 0; number < site.items(); ++number) {
        if (!agrees(number, site.Address(site.Item(number)))) return false;
      }
      return true;
    };
    if (trial->scales.share == 1 &&
        all_of(*trial->scales.site, [&](int64_t number, int64_t address) {
          return trial->right.Allows(number, trial->stored[address]);
        })) {
      dump.with_scales_.push_back(recipe);
      if (trial->codes.share == 1 &&
          all_of(*trial->codes.site, [&](int64_t number, int64_t address) {
            return dump.codes_.data[address] == trial->quantized.codes.data[number];
          })) {
        dump.with_bytes_.push_back(recipe);
      }
    }
    if (is_declared(*recipe) && (!best || trial->score > best->score)) best = std::move(trial);
  }
  if (!best) return std::nullopt;
  dump.Adopt(std::move(*best));
  return dump;
}

void Dump::Adopt(Trial trial) {
  recipe_ = trial.recipe;
  right_ = std::move(trial.right);
  scales_ = std::move(trial.stored);
  scale_site_ = trial.scales.site;
  code_site_ = trial.codes.site;
  right_codes_ = trial.quantized.codes;
  if (trial.scales.plain) plain_scale_layout = &scale_site_->layout();
  if (trial.codes.plain) plain_data_layout = &code_site_->layout();
  per_byte_ = recipe_->format.elements_per_item();
  const bool floats = recipe_->has_float_scales();
  tile_rows_ = floats ? recipe_->floats.rows : 1;
  tile_columns_ =
      std::min<int64_t>(floats ? recipe_->floats.columns : recipe_->format.block, columns_);
  const GlobalScale global = trial.quantized.global.value_or(GlobalScale());
  for (const float stored : global.AllStored())
    globals_.push_back(GlobalScale{stored, global.form, global.range}.Multiplier());

  for (uint32_t code = 0; code < (per_byte() == 2 ? 16U : 256U); ++code) {
    values_.push_back(recipe_->floats.integers ? static_cast<int8_t>(code)
                                               : Decode(element(), code));
    if (values_.back() >= 0 && std::isfinite(values_.back())) sizes_.push_back(values_.back());
  }
  std::ranges::sort(sizes_);
  sizes_.erase(std::unique(sizes_.begin(), sizes_.end()), sizes_.end());
  for (const double value : values_) spans_.push_back(RoundedFrom(value));
  largest_.resize(blocks());
  for (int64_t row = 0; row < rows(); ++row) {
    for (int64_t first = 0; first < columns_; first += tile_columns_) {
      double& largest = largest_[BlockOf(row, first)];
      const double own = LargestMagnitude(
          std::span(x_).subspan(row * columns_ + first, std::min(tile_columns_, columns_ - first)));
      if (!std::isnan(largest)) largest = std::isnan(own) ? own : std::max(largest, own);
    }
  }
}

const FloatFormat& Dump::scale_format() const {
  return recipe_->has_float_scales() ? recipe_->floats.scale : recipe_->format.scale;
}

Range Dump::RowsOf(int64_t block) const {
  if (tile_rows_ == kWhole) return {0, rows()};
  const int64_t height = subject_->x.rank() > 1 ? subject_->x.shape.end()[-2] : 1;
  const auto [matrix, tile] =
      std::div(block / CeilDiv(columns_, tile_columns_), CeilDiv(height, tile_rows_));
  return {matrix * height + tile * tile_rows_, std::min(tile_rows_, height - tile * tile_rows_)};
}

Range Dump::ColumnsOf(int64_t block) const {
  const int64_t first = block % CeilDiv(columns_, tile_columns_) * tile_columns_;
  return {first, std::min(tile_columns_, columns_ - first)};
}

int64_t Dump::BlockOf(int64_t row, int64_t column) const {
  if (tile_rows_ == kWhole) return 0;
  const int64_t height = subject_->x.rank() > 1 ? subject_->x.shape.end()[-2] : 1;
  const int64_t tile = tile_rows_ == 1
                           ? row
                           : row / height * CeilDiv(height, tile_rows_) + row % height / tile_rows_;
  return tile * CeilDiv(columns_, tile_columns_) + column / tile_columns_;
}

int64_t Dump::AddressOf(int64_t row, int64_t column) const {
  const int64_t height = code_site_->size()[kRow];
  const int64_t byte = per_byte() == 2 ? column / 2 : column;
  return code_site_->Address(row < height ? rules::Index{0, row, byte}
                                          : rules::Index{row / height, row % height, byte});
}

bool Dump::HasRightByte(int64_t row, int64_t column) const {
  return codes_.data[AddressOf(row, column)] ==
         right_codes_.data[(row * columns_ + column) >> (per_byte_ - 1)];
}

Span Dump::RoundedFrom(double code) const {
  if (!std::isfinite(code)) return {HUGE_VAL, -HUGE_VAL};
  const auto at = std::ranges::lower_bound(sizes_, std::abs(code));
  const double room = subject_->slack + kFewUlps;
  const double high = at + 1 >= sizes_.end() ? HUGE_VAL : (at[0] + at[1]) / 2 * (1 + room);
  if (code == 0) return {-high, high};
  const double low = (at[-1] + std::abs(code)) / 2 * (1 - room);
  return code > 0 ? Span{low, high} : Span{-high, -low};
}

double Dump::Nearest(double y, Rounding rounding) const {
  if (!recipe_->floats.integers)
    return Decode(element(), Encode(element(), y, rounding, Overflow::kSaturate));
  // In this binade, f16 holds just the integers.
  constexpr double kIntegers = 1024;
  return std::copysign(
      std::min(Decode(kF16, Encode(kF16, std::abs(y) + kIntegers, rounding)) - kIntegers,
               sizes_.back()),
      y);
}

std::pair<double, int64_t> MostCommon(const std::vector<Span>& spans) {
  std::vector<std::pair<double, int>> ends;  // a start sorts before an end at the same number
  for (const Span& span : spans) {
    if (span.low <= span.high) ends.insert(ends.end(), {{span.low, -1}, {span.high, 1}});
  }
  std::ranges::sort(ends);
  std::pair<double, int64_t> best = {NAN, 0};
  int64_t open = 0;
  for (size_t i = 0; i + 1 < ends.size(); ++i) {
    open -= ends[i].second;
    if (open <= best.second) continue;
    const double low = ends[i].first;
    const double high = ends[i + 1].first;
    best = {std::isinf(high) ? low : low <= 0 ? high : std::sqrt(low * high), open};
  }
  return best;
}

std::optional<std::string> SizeOfBadBlocks(const Dump& dump, const std::vector<char>& bad) {
  Span sizes = {HUGE_VAL, 0};
  int64_t count = 0;
  for (int64_t block = 0; block < dump.blocks(); ++block) {
    if (bad[block] == 0) continue;
    sizes = {std::min(sizes.low, dump.Largest(block)), std::max(sizes.high, dump.Largest(block))};
    ++count;
  }
  int64_t below = 0;
  int64_t above = 0;
  for (int64_t block = 0; block < dump.blocks(); ++block) {
    below += dump.Largest(block) <= sizes.high ? 1 : 0;
    above += dump.Largest(block) >= sizes.low ? 1 : 0;
  }
  // Chance puts one bad block at an end of the range too often, unless that is a block of zeros.
  constexpr int64_t kFewestGood = 8;
  if (dump.blocks() - count < kFewestGood || (count == 1 && sizes.high > 0 && dump.blocks() < 1024))
    return std::nullopt;
  const std::string blocks = fmt::format("In just the {} blocks", Grouped(count));
  if (below == count && sizes.high == 0) return blocks + " of zeros";
  if (2 * std::min(below, above) > dump.blocks()) return std::nullopt;
  // Near the limit, a fault leaves some blocks as they should be.
  if (below <= count + count / 2)
    return fmt::format("{} whose largest magnitude is at most {:.3g}", blocks, sizes.high);
  if (above <= count + count / 2)
    return fmt::format("{} whose largest magnitude is at least {:.3g}", blocks, sizes.low);
  return std::nullopt;
}

}  // namespace fpemu::quantizer
