// The functions that the driver supplies to a kernel: printf, and the report of an assertion.
// Their operands are the addresses of their arguments, and then that of any result.
#include <fmt/printf.h>

#include "machine/memory.h"

namespace fpemu::sim {
namespace {

uint64_t NumberAt(const Memory& memory, uint64_t address, int64_t size = 8) {
  uint64_t number = 0;
  memory.Read(address, size, &number);
  return number;
}

std::string TextAt(const Memory& memory, uint64_t address) {
  std::string text;
  while (const auto c = static_cast<char>(NumberAt(memory, address++, 1))) text += c;
  return text;
}

// The values lie one after another from `values` on, each at a multiple of its size.
class Printer {
 public:
  Printer(const Memory& memory, uint64_t values) : memory_(memory), values_(values) {}

  std::string Format(std::string_view format) {
    std::string text;
    while (true) {
      const size_t start = format.find('%');
      const size_t end = format.find_first_not_of("0123456789.*#+- hlzjt", start + 1);
      if (start == std::string_view::npos || end == std::string_view::npos) return text += format;
      text += format.substr(0, start);
      text += Convert(std::string(format.substr(start, end + 1 - start)));
      format.remove_prefix(end + 1);
    }
  }

  int64_t count() const { return count_; }

 private:
  uint64_t Next(int64_t size) {
    ++count_;
    values_ = ((values_ + size - 1) & -size) + size;
    return NumberAt(memory_, values_ - size, size);
  }

  // `field` is as in "%-8.3f".
  std::string Convert(std::string field) {
    for (size_t star = 0; (star = field.find('*')) != std::string::npos;)
      field.replace(star, 1, std::to_string(Signed(Next(4), 32)));
    const auto is_one_of = [&](std::string_view letters) {
      return field.find_first_of(letters) != std::string::npos;
    };
    try {
      if (field.back() == '%') return "%";
      if (field.back() == 's') return fmt::sprintf(field, TextAt(memory_, Next(8)));
      if (field.back() == 'p') return fmt::format("{:#x}", Next(8));
      if (is_one_of("aAeEfFgG")) return fmt::sprintf(field, std::bit_cast<double>(Next(8)));
      if (is_one_of("lzjt")) return fmt::sprintf(field, static_cast<int64_t>(Next(8)));
      return fmt::sprintf(field, static_cast<int32_t>(Next(4)));
    } catch (const fmt::format_error&) {
      Fail("printf has no field \"{}\"", field);
    }
  }

  const Memory& memory_;
  uint64_t values_;
  int64_t count_ = 0;
};

Operation Print(Decoder& d) {
  d.program().runs_in_order = true;
  return [format = d.In(0), values = d.In(1), result = d.In(2)](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) {
      const Memory memory(warp, lane);
      Printer printer(memory, NumberAt(memory, warp[values][lane]));
      warp.cluster().Print(printer.Format(TextAt(memory, NumberAt(memory, warp[format][lane]))));
      const int64_t count = printer.count();
      memory.Write(warp[result][lane], 4, &count);
    });
  };
}

Operation FailAssertion(Decoder& d) {
  return [message = d.In(0)](Warp& warp, Lanes lanes) {
    const int lane = std::countr_zero(lanes);
    const Memory memory(warp, lane);
    warp.Fail(
        "assertion",
        "the kernel's assertion is false: " + TextAt(memory, NumberAt(memory, warp[message][lane])),
        lane);
  };
}

constexpr Row kCallRows[] = {{"call printf", Print, true},
                             {"failed assertion", FailAssertion, true}};

}  // namespace

std::span<const Row> CallRows() { return kCallRows; }

}  // namespace fpemu::sim
