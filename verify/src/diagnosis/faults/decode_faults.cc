// scale-decode and value-table: the right bytes, given other values.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "diagnosis/fault.h"

namespace fpemu::diagnosis {
namespace {

struct Misdecoding {
  FloatFormat format;
  double (*value)(uint32_t code, double right);
  std::string text;  // with {} for the operand
  std::string fix;
  bool common = false;
};

double WithLeadingOne(uint32_t code) { return std::ldexp(8 + (code & 7), -10); }
double AsInteger(uint32_t code, double /*right*/) { return code; }
double Inverted(uint32_t /*code*/, double right) { return 1 / right; }

std::vector<Misdecoding> ScaleMisdecodings() {
  const std::string subnormals = "The bytes 1 to 7 are worth byte * 2^-9, and byte 0 is zero.";
  const std::string e8m0 =
      "Every byte e below 255 is worth 2^(e - 127), byte 0 included; 255 is NaN.";
  const std::string as_integers = "{}'s scale bytes are converted as integers, not decoded.";
  const std::string inverted = "The kernel divides by {}'s scales.";
  return {
      {kUE4M3, [](uint32_t c, double v) { return (c & 0x7F) < 8 ? 0 : v; },
       "{}'s subnormal scales (bytes 1 to 7) are flushed to zero.", subnormals, true},
      {kUE4M3,
       [](uint32_t c, double v) { return (c & 0x7F) < 8 && v != 0 ? WithLeadingOne(c) : v; },
       "{}'s subnormal scales (bytes 1 to 7) are given a leading one.", subnormals, true},
      {kUE4M3, [](uint32_t c, double v) { return (c & 0x7F) < 8 ? WithLeadingOne(c) : v; },
       "{}'s scale bytes 0 to 7 are given a leading one, so zero is not zero.", subnormals},
      {kUE4M3, [](uint32_t c, double) { return Decode(kE4M3, c); },
       "Bit 7 of {}'s scales is read as a sign, but the matrix unit ignores it.",
       "Keep bit 7 clear, or mask it off."},
      {kUE4M3, [](uint32_t c, double) { return Decode(kE4M3Fnuz, c); },
       "{}'s scales are read as e4m3fnuz, which halves them.",
       "NVFP4 scales are OCP e4m3, with a bias of 7."},
      {kUE4M3, [](uint32_t c, double) { return Decode(kE5M2, c); }, "{}'s scales are read as e5m2.",
       "NVFP4 scales are e4m3."},
      {kUE4M3, [](uint32_t c, double v) { return (c & 0x7F) == 0x7F ? 480 : v; },
       "{}'s NaN scales are read as 480.",
       "The bytes 0x7F and 0xFF are NaN: mend the quantizer that made them."},
      {kUE4M3, [](uint32_t c, double v) { return (c & 0x7F) == 0x7F ? 0 : v; },
       "{}'s NaN scales are read as zero.",
       "The bytes 0x7F and 0xFF are NaN: mend the quantizer that made them."},
      {kE8M0, [](uint32_t c, double v) { return c == 0 ? 0 : v; },
       "{}'s scale byte 0 is read as zero, not as 2^-127.", e8m0, true},
      {kE8M0,
       [](uint32_t c, double v) { return c == 255 ? std::numeric_limits<double>::infinity() : v; },
       "{}'s scale byte 255 is read as infinity, not as NaN.", e8m0},
      {kE8M0, [](uint32_t, double v) { return Decode(kF16, Encode(kF16, v)); },
       "{}'s scales pass through f16, which loses those below 2^-24 and above 2^15.",
       "Widen e8m0 scales to bf16 or f32.", true},
      {kE8M0, [](uint32_t, double v) { return v < 0x1p-14 ? 0 : v; },
       "{}'s scales below 2^-14 are flushed to zero, as in f16 without subnormals.",
       "Widen e8m0 scales to bf16 or f32."},
      {kUE4M3, AsInteger, as_integers, "View the bytes as e4m3 before converting them."},
      {kE8M0, AsInteger, as_integers, e8m0},
      {kUE4M3, Inverted, inverted, "Multiply each block by its scale."},
      {kE8M0, Inverted, inverted, "Multiply each block by its scale."},
      {kUE4M3, [](uint32_t, double) { return 1.0; }, "{}'s scales are not applied at all.",
       "Multiply each block by its scale.", true},
      {kE8M0, [](uint32_t, double) { return 1.0; }, "{}'s scales are not applied at all.",
       "Multiply each block by its scale.", true},
  };
}

std::vector<Misdecoding> ElementMisdecodings() {
  const std::string fix =
      "The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6: codes 0 and 1 are subnormal.";
  return {
      {kE2M1,
       [](uint32_t c, double v) {
         return (c & 7) < 2 ? std::copysign(0.5 + 0.25 * (c & 1), v) : v;
       },
       "In {}, the codes for 0 and 0.5 are decoded as normal numbers, 0.5 and 0.75.", fix, true},
      {kE2M1, [](uint32_t c, double v) { return (c & 7) == 1 ? 1.5 * v : v; },
       "In {}, the code for 0.5 is decoded as a normal number, 0.75.", fix},
      {kE2M1, [](uint32_t c, double v) { return (c & 7) == 1 ? 0 : v; },
       "In {}, the code for 0.5 is flushed to zero.", fix},
      {kE2M1, [](uint32_t, double v) { return std::abs(v); }, "In {}, the sign bit is ignored.",
       "Bit 3 of each code is its sign.", true},
      {kE2M1, [](uint32_t c, double) { return c < 8 ? c : c - 16.0; },
       "In {}, the codes are read as 4-bit integers in two's complement.", fix},
  };
}

void AddTables(const Model& model, bool scales, Faults& faults) {
  for (const Misdecoding& wrong : scales ? ScaleMisdecodings() : ElementMisdecodings()) {
    std::vector<double> table(scales ? 256 : 16);
    for (uint32_t code = 0; code < table.size(); ++code)
      table[code] = wrong.value(code, Decode(wrong.format, code));
    for (const Target& target : Targets(model)) {
      const auto applies = [&](size_t operand) {
        const BlockFormat& format = model.operands[operand]->format;
        return (scales ? format.scale : format.element) == wrong.format;
      };
      if (target.title.size() == 2 || !std::ranges::all_of(target.operands, applies)) continue;
      faults.push_back({ForOperands(model, target, scales ? "sf" : "",
                                    {.id = scales ? "scale-decode" : "value-table",
                                     .text = wrong.text,
                                     .fix = wrong.fix}),
                        scales ? kScaleValues : kElementValues,
                        [=](Model& changed) {
                          for (const size_t operand : target.operands)
                            (scales ? changed.Edit(operand).scale_values
                                    : changed.Edit(operand).element_values) = table;
                        },
                        wrong.common && target.title != "A and B"});
    }
  }
}

// The same bytes under another format of the same size.
void AddFormats(const Model& model, Faults& faults) {
  for (const Target& target : Targets(model)) {
    const BlockFormat own = model.operands[target.operands[0]]->format;
    if (target.title.size() == 2 || model.operands[target.operands.back()]->format != own) continue;
    for (const BlockFormat& other : kBlockFormats) {
      const bool same_size = other.block == own.block && other.item_bytes() == own.item_bytes() &&
                             other.elements_per_item() == own.elements_per_item();
      if (other == own || !same_size) continue;
      const bool scales = other.element == own.element;
      Fault fault = {
          ForOperands(model, target, scales ? "sf" : "",
                      {.id = scales ? "scale-decode" : "value-table",
                       .text = fmt::format("{{}} is {}, but the kernel reads it as {}.", own.name,
                                           other.name),
                       .fix = fmt::format("Use the instruction or conversion for {}.", own.name)}),
          scales ? kScaleValues : kElementValues, [=](Model& changed) {
            for (const size_t operand : target.operands) changed.Edit(operand).format = other;
          }};
      for (const size_t operand : target.operands)
        fault.redescription[operand == 0 ? "a_format" : "b_format"] = other.name;
      faults.push_back(fault);
    }
  }
}

}  // namespace

void AddDecodeFaults(const Model& model, Faults& faults) {
  AddTables(model, true, faults);
  AddTables(model, false, faults);
  AddFormats(model, faults);
}

}  // namespace fpemu::diagnosis
