// Judges the codes, given what is known of the scales.
#include <fmt/core.h>

#include <algorithm>

#include "fpemu/formats/parallel.h"
#include "quantizer/diagnosis/verdicts.h"
#include "text.h"

namespace fpemu::quantizer {
namespace {

using rules::Direction;
using rules::kBatch;
using rules::kColumn;
using rules::kRow;

// Statistics look at about half as many bytes as this.
constexpr int64_t kSampled = int64_t{1} << 18;

class CodeJudge {
 public:
  CodeJudge(const Dump& dump, const Verdicts& scales)
      : dump_(dump), site_(dump.code_site()), scales_(scales) {
    for (int64_t block = 0; block < dump.blocks(); ++block) {
      const double scale =
          scales.factor ? dump.StoredScale(block) : dump.right_scales().values[block];
      divisors_.push_back(scale * dump.Global(dump.RowsOf(block).first));
    }
    scaled_.resize(dump.rows() * dump.columns());
    ParallelFor(dump.rows(), [&](int64_t row, int /*thread*/) {
      for (int64_t first = 0, width = dump.ColumnsOf(0).count; first < dump.columns();
           first += width) {
        const double divisor = divisors_[dump.BlockOf(row, first)];
        for (int64_t column = first; column < std::min(first + width, dump.columns()); ++column)
          scaled_[row * dump.columns() + column] =
              static_cast<float>(dump.X(row, column) / divisor);
      }
    });
  }

  bool AreRight() const {
    for (int64_t row = 0; row < dump_.rows(); ++row) {
      for (int64_t column = 0; column < dump_.columns(); column += dump_.per_byte()) {
        if (!std::isnormal(divisors_[dump_.BlockOf(row, column)]) ||
            !Fits(row, column, dump_.AddressOf(row, column)))
          return false;
      }
    }
    return true;
  }

  Verdicts Run() {
    const std::string& name = dump_.subject().codes_name;
    std::vector<char> bad(site_.items());
    std::vector<char> bad_blocks(dump_.blocks());
    std::array<int64_t, 256> contents = {};  // of the bad bytes
    int64_t count = 0;
    // Under the right scales, the recipe also says which way ties and zeros go.
    const bool in_bits = scales_.right && dump_.subject().slack == 0;
    for (int64_t row = 0, number = 0; row < dump_.rows(); ++row) {
      for (int64_t column = 0; column < dump_.columns(); column += dump_.per_byte(), ++number) {
        const int64_t address = dump_.AddressOf(row, column);
        if (dump_.HasRightByte(row, column) || (!in_bits && Fits(row, column, address))) continue;
        const int64_t block = dump_.BlockOf(row, column);
        if (!std::isfinite(dump_.Largest(block))) continue;
        bad[number] = bad_blocks[block] = 1;
        ++count;
        ++contents[dump_.ByteAt(address)];
      }
    }
    if (count == 0) return {.right = true};
    const rules::Zone zone = ZoneAround(site_, bad);
    const std::string where = Where(zone, site_);
    const std::optional<std::string> by_size = SizeOfBadBlocks(dump_, bad_blocks);
    const auto blank = static_cast<uint8_t>(std::ranges::max_element(contents) - contents.begin());
    const int64_t others = count - contents[blank];
    const bool filled = contents[blank] >= kFewestBlank && !by_size && IsFilled(zone, bad, blank);
    if (filled && others == 0) return Blank(blank, where);

    CodeEvidence evidence = {dump_, divisors_};
    const rules::Zone blocks = ZoneAround(dump_.scale_site(), bad_blocks);
    for (int64_t block = 0; block < dump_.blocks(); ++block) {
      if (blocks.Has(dump_.scale_site().Item(block)) && std::isfinite(dump_.Largest(block)))
        evidence.blocks.push_back(block);
    }
    std::optional<Verdicts> divided = FitDivisors(evidence, scales_.factor.value_or(1));
    if (!divided || (!divided->right && divided->causes.empty())) {
      std::optional<Cause> rounded = FitRounding(evidence);
      if (std::optional<Verdicts> moved = rounded || divided ? std::nullopt : Moved())
        return *moved;
      if (!rounded && !filled && !AreUnrelated(zone)) rounded = FitAnyRounding(evidence);
      if (rounded) divided = {{*rounded}};
    }
    if (divided && (divided->right || !divided->causes.empty())) {
      for (Cause& cause : divided->causes) {
        if (blocks.bits() > 0 && cause.id != "scale-layout")
          cause.text += fmt::format(" That is so only{}.", Where(blocks, dump_.scale_site()));
      }
      return *divided;
    }
    if (by_size) {
      const std::string what =
          others == 0 ? fmt::format("the wrong codes are all {:g}", dump_.CodeAt(FirstBad(bad), 0))
                      : "codes are wrong";
      return {{{"recipe", name, others == 0, fmt::format("{}, {}.", *by_size, what),
                "Check what the scale's inverse is there: guard against a division by zero, an "
                "overflow and a flushed subnormal."}}};
    }
    if (divided) return *divided;
    if (filled && 4 * others < count)
      return {{Unwritten(
          name, false,
          fmt::format("{} of the {} wrong bytes of codes{} are {:#04x}, as if never written.",
                      Grouped(count - others), Grouped(count), where, blank))}};
    if (zone.bits() > 0 && AreUnrelated(zone))
      return {{Unwritten(
          name, false,
          fmt::format(
              "The codes{} are unrelated to their elements, as a buffer's old contents would be.",
              where))}};
    return {
        {},
        {{"codes", fmt::format("{} of {} bytes of codes are wrong{}, by no rule that was found.",
                               Grouped(count), Grouped(site_.items()), where)}}};
  }

 private:
  // Whether the byte at an address is right for the elements from `column` on.
  bool Fits(int64_t row, int64_t column, int64_t address) const {
    return FitsElement(row, column, address, 0) &&
           (dump_.per_byte() == 1 || FitsElement(row, column + 1, address, 1));
  }
  bool FitsElement(int64_t row, int64_t column, int64_t address, int place) const {
    const float y = scaled_[row * dump_.columns() + column];
    return !std::isfinite(y) || dump_.SpanAt(address, place).Has(y);
  }
  // The address of the byte that has an element, by the element's number.
  int64_t ByteOf(int64_t element) const {
    return is_linear_ ? element / 2
                      : dump_.AddressOf(element / dump_.columns(), element % dump_.columns());
  }
  int64_t RowOf(const rules::Index& item) const {
    return item[kBatch] * site_.size()[kRow] + item[kRow];
  }
  int64_t FirstBad(const std::vector<char>& bad) const {
    return site_.Address(site_.Item(std::ranges::find(bad, 1) - bad.begin()));
  }

  // Whether the bad bytes lie in runs of one value. Otherwise that value is a code like any other.
  bool IsFilled(const rules::Zone& zone, const std::vector<char>& bad, uint8_t blank) const {
    int64_t neighbours = 0;
    int64_t alike = 0;
    for (int64_t number = 0; number + 1 < site_.items();
         number += 1 + site_.items() / kSampled * 2) {
      const rules::Index next = site_.Item(number + 1);
      if (bad[number] == 0 || !zone.Has(next)) continue;
      ++neighbours;
      alike += dump_.ByteAt(site_.Address(next)) == blank ? 1 : 0;
    }
    return 4 * alike >= 3 * neighbours;
  }

  Verdicts Blank(uint8_t byte, const std::string& where) const {
    const std::string what = byte == 0 ? "zero" : fmt::format("the byte {:#04x}", byte);
    Cause cause = Unwritten(dump_.subject().codes_name, true,
                            fmt::format("Every code{} is {}, as if never written.", where, what));
    if (!where.empty()) return {{cause}};
    cause.alternatives = {dump_.Global(0) != 1 && !scales_.right ? "global-scale" : "recipe"};
    cause.text +=
        " A conversion that gives nothing else, or a factor that is far off, would look the same.";
    cause.fix += " If they are written, check the conversion's operands.";
    return {{cause}};
  }

  // Signs agree by chance half of the time.
  bool AreUnrelated(const rules::Zone& zone) const {
    double agree = 0;
    double count = 0;
    for (int64_t number = 0; number < site_.items(); number += 1 + site_.items() / kSampled * 2) {
      const rules::Index item = site_.Item(number);
      const double both = dump_.CodeAt(site_.Address(item), 0) *
                          dump_.X(RowOf(item), item[kColumn] * dump_.per_byte());
      if (!zone.Has(item) || both == 0 || std::isnan(both)) continue;
      ++count;
      agree += both > 0 ? 1 : -1;
    }
    return count >= 32 && agree < 0.1 * count + 3 * std::sqrt(count);
  }

  std::optional<Verdicts> Moved() const {
    const std::string& name = dump_.subject().codes_name;
    const int per_byte = dump_.per_byte();
    const rules::Match written = [&](const rules::Index& item, int64_t address) {
      return Fits(RowOf(item), item[kColumn] * per_byte, address);
    };
    const std::optional<rules::Trace> bytes =
        Traced(site_, written, [&](int64_t address) { return dump_.ByteAt(address); });
    if (bytes && (bytes->unexplained == 0 || per_byte == 1))
      return Misplaced("data-layout", name, per_byte == 1 ? "codes" : "bytes of codes", *bytes);
    if (per_byte == 1) return std::nullopt;
    rules::Site elements({1, dump_.rows(), dump_.columns()}, FindLayout("linear"), LayoutUse::kAny);
    elements.nouns[kColumn] = "element";
    elements.unit = "nibbles";
    const std::optional<rules::Trace> nibbles = FindWrites(
        elements,
        [&](const rules::Index& item, int64_t address) {
          return FitsElement(item[kRow], item[kColumn], ByteOf(address),
                             static_cast<int>(address & 1));
        },
        [&](int64_t address) {
          return std::bit_cast<uint64_t>(
              dump_.CodeAt(ByteOf(address), static_cast<int>(address & 1)));
        });
    const auto splits_bytes = [&](const rules::Move& move) {
      rules::Index other = move.item;
      other[kColumn] ^= 1;
      return nibbles->rule.Address(other) - move.address != other[kColumn] - move.item[kColumn] ||
             (move.address ^ move.item[kColumn]) % 2 != 0;
    };
    if (nibbles && (!bytes || nibbles->unexplained == 0) &&
        std::ranges::any_of(nibbles->moves, splits_bytes)) {
      Verdicts verdicts = Misplaced("nibble-order", name, "codes", *nibbles);
      if (nibbles->rule.Address({0, 0, 0}) == 1 && nibbles->rule.Address({0, 0, 3}) == 2)
        verdicts.causes[0].text = "The nibbles are swapped: " + nibbles->Words("codes");
      verdicts.causes[0].fix =
          "Element 2i is the low nibble of byte i, and element 2i + 1 the high one.";
      return verdicts;
    }
    return bytes ? std::optional(Misplaced("data-layout", name, "bytes of codes", *bytes))
                 : std::nullopt;
  }

  const Dump& dump_;
  const rules::Site& site_;
  const Verdicts& scales_;
  bool is_linear_ = site_.layout().name == "linear";
  std::vector<double> divisors_;  // by block
  std::vector<float> scaled_;     // by element
};

}  // namespace

Verdicts JudgeCodes(const Dump& dump, const Verdicts& scales) {
  return CodeJudge(dump, scales).Run();
}

bool CodesAreRight(const Dump& dump, const Verdicts& scales) {
  return CodeJudge(dump, scales).AreRight();
}

std::optional<Verdicts> MisreadSource(const Dump& dump) {
  const Tensor& x = dump.subject().x;
  const rules::Index size = {1, dump.rows(), dump.columns()};
  const bool is_view = x.rank() == 2 && !x.is_contiguous() &&
                       rules::Site::Admits(size, {0, x.strides[0], x.strides[1]});
  rules::Site site = is_view ? rules::Site(size, {0, x.strides[0], x.strides[1]}, LayoutUse::kAny)
                             : rules::Site(size, FindLayout("linear"), LayoutUse::kAny);
  site.nouns[kColumn] = "element";
  site.unit = "elements";
  const Tensor memory = is_view ? x : Contiguous(x);
  const int bytes = x.item_bytes();
  const std::optional<rules::Trace> trace =
      FindReads(site, [&](const rules::Index& item, int64_t address) {
        const double code = dump.Code(item[kRow], item[kColumn]);
        const uint32_t bits = LoadItem(memory.data + address * bytes, bytes);
        return code == 0 || (code < 0) == (bits >> (8 * bytes - 1) != 0);
      });
  if (!trace || trace->unexplained > 0) return std::nullopt;
  return Verdicts{
      {{"data-layout", dump.subject().slack == 0 ? "x" : dump.subject().codes_name, true,
        "Codes and scales alike are those of other elements: " + trace->Words("elements"),
        trace->rule.Fix()}},
      {MapFinding("x", site, Direction::kReads, trace->moves)}};
}

}  // namespace fpemu::quantizer
