// Faults that leave the output correct up to some row: the row's offset overflows, or the kernel
// forgets to add the first row of the tile.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "diagnosis/fault.h"
#include "judge/comparison.h"

namespace fpemu::diagnosis {
namespace {

constexpr std::string_view kFix =
    "Compute offsets in 64 bits: cast before multiplying the row by its stride.";

// The first batch and row of A, and of B, that takes part in a bad output.
std::array<std::pair<int64_t, int64_t>, 2> FirstBadRows(const judge::Comparison& comparison) {
  std::array<std::pair<int64_t, int64_t>, 2> first = {{{INT64_MAX, 0}, {INT64_MAX, 0}}};
  const std::span<const uint8_t> marks = comparison.marks();
  const int64_t n = comparison.problem().n;
  for (int64_t start = 0; start < std::ssize(marks); start += n) {
    const auto line = marks.subspan(start, n);
    const auto bad =
        std::ranges::find_if(line, [](uint8_t mark) { return (mark & judge::kOutOfBound) != 0; });
    if (bad == line.end()) continue;
    const Position at = comparison.PositionOf(start + (bad - line.begin()));
    first[0] = std::min(first[0], {at.batch, at.row});
    first[1] = std::min(first[1], {at.batch, at.column});
  }
  return first;
}

// The power of two that the row's offsets are the first to reach; 0 if there is none.
int64_t Crossed(const Placement& placement, std::pair<int64_t, int64_t> line, int64_t columns) {
  const auto [batch, row] = line;
  const int64_t limit = std::bit_floor<uint64_t>(placement.Offset(batch, row, columns - 1));
  const int64_t start = placement.Offset(batch, row, 0);
  // The row before may have crossed it by too little to matter.
  return (batch > 0 || row > 0) && start - limit < columns ? limit : 0;
}

Fault FirstTileFault(const Model& model, const Target& target, bool scales, int64_t tile) {
  const std::string text =
      fmt::format("Every tile of {0} rows of {{}} gets the {1} of its first {0} rows.", tile,
                  scales ? "scales" : "data");
  return {ForOperands(model, target, scales ? "sf" : "",
                      {.id = scales ? "scale-layout" : "data-layout",
                       .text = text,
                       .fix = "Add the tile's first row to the row index."}),
          target.Aspects(scales ? kScalesOfA : kCodesOfA), [=](Model& changed) {
            for (const size_t index : target.operands) {
              RowSource& source = scales ? changed.Edit(index).scales : changed.Edit(index).codes;
              source = [right = source, tile](int64_t batch, int64_t row,
                                              std::span<uint32_t> items) {
                return right(batch, row % tile, items);
              };
            }
          }};
}

}  // namespace

void AddRowOffsetFaults(const judge::Comparison& comparison, const Model& model, Faults& faults) {
  constexpr int64_t kSmallest = 1 << 10;
  const auto first = FirstBadRows(comparison);
  for (const Target& target : Targets(model)) {
    if (target.title.size() != 1) continue;
    const auto line = first[target.title == "A" ? 0 : 1];
    for (const bool scales : {false, true}) {
      const auto stored = [=](const OperandModel& operand) -> const Stored& {
        return scales ? operand.stored_scales : operand.stored_codes;
      };
      const Stored& held = stored(*model.operands[target.operands[0]]);
      if (held.layout == nullptr) continue;
      const Placement placement = Place(*held.layout, held.rows, held.columns);
      const size_t start = faults.size();
      const int64_t crossed = Crossed(placement, line, held.columns);
      // With a second fault present the first bad row says nothing, so the largest power of two
      // within the tensor is always tried too.
      const int64_t largest = std::bit_floor<uint64_t>(placement.batch_stride * held.batches - 1);
      for (const int64_t wrap : std::set{crossed, largest}) {
        if (wrap < kSmallest) continue;
        const std::string text = fmt::format("The offset into {{}}'s {} wraps at 2^{} bytes.",
                                             scales ? "scales" : "data",
                                             BitWidth(wrap * held.matrix.tensor.item_bytes()) - 1);
        faults.push_back(
            {ForOperands(model, target, scales ? "sf" : "",
                         {.id = "offset-overflow", .text = text, .fix = std::string(kFix)}),
             target.Aspects(scales ? kScalesOfA : kCodesOfA), [=](Model& changed) {
               for (const size_t index : target.operands) {
                 OperandModel& operand = changed.Edit(index);
                 (scales ? operand.scales : operand.codes) =
                     stored(operand).Read(*stored(operand).layout, placement, wrap);
               }
             }});
      }
      const auto [batch, tile] = line;
      if (batch > 0 || tile == 0 || tile > 256 || tile % 16 != 0) continue;
      // If both faults fit, a forgotten tile offset is likelier than an overflow and goes first,
      // unless the overflow is that of a 16-bit integer.
      const bool is_short = crossed == 1 << 15 || crossed == 1 << 16;
      faults.insert(is_short ? faults.end() : faults.begin() + static_cast<int64_t>(start),
                    FirstTileFault(model, target, scales, tile));
    }
  }
}

std::optional<Cause> SuspectOffsetOverflow(const judge::Comparison& comparison,
                                           const Model& model) {
  const Problem& problem = comparison.problem();
  const auto first = FirstBadRows(comparison);
  struct Indexed {
    std::string name;
    Placement placement;
    int64_t columns;
    size_t side;
  };
  std::vector<Indexed> tensors = {{"out", RowMajor(problem.m, problem.n), problem.n, 0}};
  for (const size_t side : {0, 1}) {
    const Stored& data = model.operands[side]->stored_codes;
    tensors.push_back({data.name, RowMajor(data.rows, data.columns), data.columns, side});
  }
  for (const Indexed& tensor : tensors) {
    // In elements or in bytes, that is 2^31 or 2^32.
    if (Crossed(tensor.placement, first[tensor.side], tensor.columns) < int64_t{1} << 29) continue;
    return Cause{
        .id = "offset-overflow",
        .operand = tensor.name,
        .text = fmt::format("All is right up to row {} of \"{}\", where its offset leaves 32 bits.",
                            first[tensor.side].second, tensor.name),
        .fix = std::string(kFix)};
  }
  return std::nullopt;
}

}  // namespace fpemu::diagnosis
