#include "diagnosis/stored.h"

#include <fmt/core.h>

#include <algorithm>

#include "fpemu/formats/parallel.h"
#include "rules/trace.h"

namespace fpemu::diagnosis {
namespace {

using rules::kBatch;
using rules::kColumn;
using rules::kRow;

// A view with other strides, laid out as the kernel has it.
Tensor LaidOut(const Matrix& matrix, const rules::Site& site, bool has_padding) {
  const NewTensor memory(matrix.tensor.dtype, {site.end});
  const int bytes = matrix.tensor.item_bytes();
  const auto extent = [&](rules::Dim dim, const Multiple& multiple) {
    return has_padding ? Padded(multiple, site.size()[dim]) : site.size()[dim];
  };
  const int64_t rows = extent(kRow, site.layout().rows);
  std::vector<int64_t> columns(extent(kColumn, site.layout().columns));
  for (int64_t c = 0; c < std::ssize(columns); ++c) columns[c] = matrix.placement.column.Offset(c);
  ParallelFor(site.size()[kBatch] * rows, [&](int64_t line, int /*thread*/) {
    const auto [batch, row] = std::div(line, rows);
    const uint8_t* from = matrix.tensor.data + matrix.placement.Offset(batch, row, 0) * bytes;
    for (int64_t c = 0; c < std::ssize(columns); ++c) {
      StoreItem(memory.data + site.Address({batch, row, c}) * bytes, bytes,
                LoadItem(from + columns[c] * bytes, bytes));
    }
  });
  return memory.tensor;
}

// A group's rows of A or of B, as its output shows them.
int64_t RowsIn(const Case& group, bool of_a) {
  const auto out = group.tensors.find("out");
  if (out == group.tensors.end() || out->second.rank() != 2) return 0;
  return out->second.shape[of_a ? 0 : 1];
}

}  // namespace

Stored::Stored(std::string name, const Matrix& matrix, rules::Site site, bool has_padding,
               const Siblings& siblings)
    : name_(std::move(name)), item_bytes_(matrix.tensor.item_bytes()) {
  const Placement& right = site.placement();
  const Placement& actual = matrix.placement;
  const bool direct = has_padding && right.row == actual.row && right.column == actual.column &&
                      (site.size()[kBatch] == 1 || actual.batch_stride == right.batch_stride);
  const Tensor memory = direct ? matrix.tensor : LaidOut(matrix, site, has_padding);
  owner_ = memory.owner;
  own_ = {0, static_cast<uint64_t>(site.end), memory.data};
  if (!siblings.groups.empty()) AddSiblings(siblings, site);
  site_ = std::make_shared<const rules::Site>(std::move(site));
}

// The groups' tensors are parts of one stack, or else are taken to lie end to end.
void Stored::AddSiblings(const Siblings& siblings, rules::Site& site) {
  const auto stack = siblings.whole->tensors.find(name_);
  const bool stacked = stack != siblings.whole->tensors.end() && stack->second.is_contiguous();
  const uint8_t* own = nullptr;
  std::vector<Segment> parts;
  for (const Case& group : siblings.groups) {
    const auto found = group.tensors.find(name_);
    if (found == group.tensors.end() || !found->second.is_contiguous() ||
        found->second.item_bytes() != item_bytes_) {
      return;
    }
    const int64_t start = parts.empty() ? 0 : parts.back().start + parts.back().items;
    if (parts.size() == siblings.own) own = found->second.data;
    parts.push_back({start, static_cast<uint64_t>(found->second.items()), found->second.data});
  }
  if (parts[siblings.own].items != own_.items) return;
  const bool are_views =
      stacked && std::ranges::all_of(parts, [&](const Segment& part) {
        return part.items == 0 || (stack->second.data <= part.data &&
                                   part.data < stack->second.data + stack->second.byte_count());
      });
  const int64_t origin =
      are_views ? (own - stack->second.data) / item_bytes_ : parts[siblings.own].start;
  for (Segment& part : parts)
    part.start = are_views ? (part.data - own) / item_bytes_ : part.start - origin;
  others_ = are_views ? std::vector<Segment>{{-origin, static_cast<uint64_t>(stack->second.items()),
                                              stack->second.data}}
                      : parts;
  site.first = -origin;
  site.end = others_.back().start + static_cast<int64_t>(others_.back().items);

  int64_t rows_before = 0;
  for (size_t group = 0; group < parts.size(); ++group) {
    if (group < siblings.own) rows_before += RowsIn(siblings.groups[group], name_.ends_with('a'));
    if (parts[group].start != 0 && parts[group].items > 0)
      site.landmarks.push_back(
          {parts[group].start, fmt::format("the kernel reads those of group {}", group)});
  }
  const int64_t columns = site.size()[kColumn];
  for (const int64_t length : {Padded(site.layout().columns, columns), columns}) {
    if (rows_before * length == origin) continue;
    site.landmarks.insert(
        site.landmarks.begin(),
        {rows_before * length - origin,
         fmt::format("the stride from one group to the next leaves out the padding: the groups "
                     "before this one are taken to fill {} rows of {}",
                     rows_before, length)});
  }
}

bool Stored::LoadElsewhere(int64_t address, uint32_t& item) const {
  item = 0;
  if (!site_->Holds(address)) return address == rules::kZeroPadding;
  const Segment& segment = *(std::ranges::upper_bound(others_, address, {}, &Segment::start) - 1);
  item = LoadItem(segment.data + (address - segment.start) * item_bytes_, item_bytes_);
  return true;
}

bool Stored::SharesAddresses(const rules::Site& other) const {
  return &other == site_.get() ||
         (other.layout().name == site_->layout().name &&
          other.Address({0, 1, 1}) == site_->Address({0, 1, 1}) &&
          (other.size()[kRow] == rows() || other.layout().digits.starts_with('r')));
}

void Stored::Follow(const rules::Rule& rule, int64_t batch, int64_t row, int64_t first_column,
                    std::span<int64_t> addresses) const {
  rules::Index start = StartOf(batch, row);
  start[kColumn] = first_column;
  rule.locate(start, addresses);
  if (!SharesAddresses(*rule.site)) {
    for (int64_t& address : addresses)
      address =
          rule.site->Holds(address) ? site_->Address(rule.site->ItemAt(address)) : rules::kNowhere;
    return;
  }
  const int64_t shift =
      start[kBatch] * (site_->placement().batch_stride - rule.site->placement().batch_stride);
  for (size_t i = 0; shift != 0 && i < addresses.size(); ++i) addresses[i] += shift;
}

bool Stored::Load(std::span<const int64_t> addresses, std::span<uint32_t> items) const {
  bool inside = true;
  if (item_bytes_ == 1) {
    const Segment own = own_;
    for (size_t i = 0; i < items.size(); ++i) {
      if (static_cast<uint64_t>(addresses[i]) < own.items) {
        items[i] = own.data[addresses[i]];
      } else {
        inside &= LoadElsewhere(addresses[i], items[i]);
      }
    }
    return inside;
  }
  for (size_t i = 0; i < items.size(); ++i) inside &= Load(addresses[i], items[i]);
  return inside;
}

RowSource Stored::Read(Locate locate) const {
  return [own = std::make_shared<const Stored>(*this), locate = std::move(locate)](
             int64_t batch, int64_t row, std::span<uint32_t> items) {
    std::vector<int64_t> addresses(items.size());
    locate(batch, row, addresses);
    return own->Load(addresses, items);
  };
}

RowSource Stored::ReadRightly() const {
  RowSource any = Read([own = *this](int64_t batch, int64_t row, std::span<int64_t> addresses) {
    own.site_->Addresses(own.StartOf(batch, row), addresses);
  });
  const Axis& columns = site_->placement().column;
  if (item_bytes_ != 1 || columns.rank != 1 || columns.Offset(1) != 1) return any;
  return [own = *this, any](int64_t batch, int64_t row, std::span<uint32_t> items) {
    const int64_t start = own.site_->Address(own.StartOf(batch, row));
    if (start + items.size() > own.own_.items) return any(batch, row, items);
    std::copy_n(own.own_.data + start, items.size(), items.begin());
    return true;
  };
}

Finding Stored::MapOfRow(int64_t batch, int64_t row, int64_t first,
                         const std::function<int64_t(int64_t column)>& source) const {
  std::vector<rules::Move> moves;
  rules::Index item = StartOf(batch, row);
  for (int64_t column = first; column < columns() && moves.size() < rules::kMostMapped; ++column) {
    rules::Index other = item;
    item[rules::kColumn] = column;
    other[rules::kColumn] = source(column);
    if (other != item && other[rules::kColumn] >= 0 && other[rules::kColumn] < columns())
      moves.push_back({item, site()->Address(other)});
  }
  return MapFinding(name(), *site(), rules::Direction::kReads, moves);
}

}  // namespace fpemu::diagnosis
