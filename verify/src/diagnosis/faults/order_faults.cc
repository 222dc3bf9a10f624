// nibble-order: the kernel takes the elements of packed bytes in another order.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "diagnosis/fault.h"

namespace fpemu::diagnosis {
namespace {

struct Order {
  std::vector<int> elements;
  std::string text;
  bool common = false;
};

std::vector<Order> Orders(int64_t depth) {
  std::vector<Order> orders = {{{1, 0}, "takes the high nibble of each byte first", true}};
  for (const int size : {32, 16, 8}) {
    Order halves = {
        {},
        fmt::format("takes byte j of each {} to hold elements j and j + {}, as GGUF does", size / 2,
                    size / 2),
        size == 32};
    Order inverse = {
        {},
        fmt::format(
            "packs elements j and j + {} of each {} into one byte, and reads them as neighbours",
            size / 2, size)};
    for (int k = 0; k < size; ++k) {
      halves.elements.push_back(k % (size / 2) * 2 + k / (size / 2));
      inverse.elements.push_back(k / 2 + k % 2 * (size / 2));
    }
    orders.push_back(halves);
    orders.push_back(inverse);
  }
  // As when the two nibbles are concatenated rather than interleaved.
  for (const int size : std::set{64, 128, static_cast<int>(depth)}) {
    if (size <= 32 || depth % size != 0) continue;
    Order& order = orders.emplace_back(Order{
        {}, fmt::format("puts the low nibbles of each {} elements before the high ones", size)});
    for (int k = 0; k < size; ++k) order.elements.push_back(k % (size / 2) * 2 + k / (size / 2));
  }
  orders.push_back(
      {{7, 6, 5, 4, 3, 2, 1, 0}, "takes the nibbles of each 32-bit word from the top down"});
  orders.push_back(
      {{6, 7, 4, 5, 2, 3, 0, 1}, "takes the bytes of each 32-bit word from the top down"});
  orders.push_back({{0, -1}, "ignores the high nibble of every byte", true});
  orders.push_back({{-1, 1}, "ignores the low nibble of every byte", true});
  return orders;
}

// A byte holds one element of each of two neighbouring rows.
RowSource PackedAcrossRows(const RowSource& source, int64_t rows, int64_t columns) {
  return [=](int64_t batch, int64_t row, std::span<uint32_t> items) {
    std::vector<uint32_t> both(2 * columns);
    bool inside = (row | 1) < rows;
    for (int64_t i = 0; i < 2 && inside; ++i)
      inside = source(batch, row / 2 * 2 + i, std::span(both).subspan(i * columns, columns));
    const auto nibble = [&](size_t k) {
      return k < both.size() ? both[k] >> (row % 2 * 4) & 15 : 0;
    };
    for (size_t i = 0; i < items.size(); ++i) items[i] = nibble(2 * i) | nibble(2 * i + 1) << 4;
    return inside;
  };
}

}  // namespace

void AddOrderFaults(const Model& model, Faults& faults) {
  const auto packed = [&](size_t operand) {
    return model.operands[operand]->format.element == kE2M1;
  };
  // A reordering of A gives the same products as its inverse in B, so only the source values could
  // say which is wrong. An A that the kernel packs itself has no order of its own.
  const bool open = packed(0) && packed(1) && model.operands[0]->stored_codes.in_memory;
  const std::string fix =
      "Element 2i is the low nibble of byte i, and element 2i + 1 the high one.";
  for (const Target& target : Targets(model)) {
    if (!std::ranges::all_of(target.operands, packed)) continue;
    const bool both = target.title == "A and B";
    for (const Order& order : Orders(model.problem.k)) {
      // An order that stays within a block keeps each element under its scale. In both operands it
      // changes nothing, and in A alone it looks like the inverse order in B, so both are skipped.
      const bool in_block = std::ssize(order.elements) <= model.operands[1]->format.block;
      if (in_block && (both || (target.title == "A" && packed(1)))) continue;
      Fault fault = {ForOperands(model, target, "",
                                 {.id = "nibble-order",
                                  .text = fmt::format("In {{}}, the kernel {}.", order.text),
                                  .fix = fix}),
                     kPairing,
                     [target, order](Model& changed) {
                       for (const size_t operand : target.operands)
                         changed.Edit(operand).order = order.elements;
                     },
                     order.common && target.title.size() == 1};
      const bool drops = std::ranges::count(order.elements, -1) > 0;
      if (open && target.title == "B" && drops) {
        fault.causes[0].operand.reset();
        fault.causes[0].text = fmt::format("The kernel {}.", order.text);
      } else if (open && target.title == "B" && in_block) {
        fault.causes[0].operand.reset();
        fault.causes[0].text = fmt::format(
            "A and B disagree on the order of elements: in one of them, the kernel {}. A product "
            "cannot tell which.",
            order.text);
      }
      faults.push_back(fault);
    }
    if (both) continue;
    faults.push_back(
        {ForOperands(model, target, "",
                     {.id = "nibble-order",
                      .text = "The kernel takes {} to be packed across pairs of rows, not along K.",
                      .fix = fix}),
         kPairing, [target](Model& changed) {
           for (const size_t index : target.operands) {
             OperandModel& operand = changed.Edit(index);
             operand.codes = PackedAcrossRows(operand.codes, operand.stored_codes.rows(),
                                              operand.stored_codes.columns());
           }
         }});
  }
}

}  // namespace fpemu::diagnosis
