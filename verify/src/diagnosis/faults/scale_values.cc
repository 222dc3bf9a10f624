// scale-decode: the values that the kernel gave the scales, read out of its output. Also what
// kernels do to float scales.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "diagnosis/distance.h"
#include "diagnosis/regression.h"

namespace fpemu::diagnosis {
namespace {

Fault TableFault(const Model& model, const Target& target, const std::vector<double>& table,
                 const std::string& text, const std::string& fix) {
  return {ForOperands(model, target, "sf", {.id = "scale-decode", .text = text, .fix = fix}),
          kScaleValues, [=](Model& changed) {
            for (const size_t operand : target.operands) changed.Edit(operand).scale_values = table;
          }};
}

// With all scales at one, the output is off by the one value that they all have in the kernel.
void FitConstant(const Fitting& fitting, const Target& target, Faults& faults) {
  const OperandModel& operand = *fitting.model.operands[target.operands[0]];
  const FloatFormat& format = operand.format.scale;
  const auto constant = [&](uint32_t byte) {
    uint32_t first = 0;
    operand.stored_scales.Load(0, first);
    Fault fault = TableFault(
        fitting.model, target, std::vector(256, Decode(format, byte)),
        fmt::format(
            "All of {{}}'s scales reach the kernel as byte {} ({:.4g}){}. Its arithmetic is right.",
            byte, Decode(format, byte),
            byte == 0       ? ", as after a numeric cast or from a buffer that nothing filled"
            : byte == first ? ", which is the first of them"
                            : ""),
        "Check the buffer that the kernel gets, and its strides. Copy scales as bytes, with view "
        "and not with a cast.");
    if (byte == 0 || byte != first || operand.stored_scales.columns() == 1) return fault;
    // An index that stays at zero is likelier than a decoding that gives just that scale.
    for (Cause& cause : fault.causes)
      cause.alternatives = {std::exchange(cause.id, "scale-layout")};
    fault.map = operand.stored_scales.MapOfRow(0, 0, 0, [](int64_t) { return 0; });
    return fault;
  };
  Model ones = fitting.model;
  constant(Encode(format, 1)).apply(ones);
  const double gain = fitting.grid.Corner(4, 4).Predict(ones).gain;
  if (gain > 0 && std::isfinite(gain) && Encode(format, gain) != Encode(format, 1))
    faults.push_back(constant(Encode(format, gain, Rounding::kNearestEven, Overflow::kSaturate)));
}

// One factor for each scale byte that the grid meets.
void FitTable(const Fitting& fitting, size_t index, const Target& target, Faults& faults) {
  constexpr double kFits = 0.1;  // the largest residual of a fit that is believed
  constexpr size_t kMostShown = 6;
  const Model& model = fitting.model;
  const Grid& grid = fitting.grid;
  const OperandModel& operand = *model.operands[index];
  const Eigen::MatrixXd sums = BlockSums(grid, model, operand.format.block)[0];
  std::map<uint32_t, Eigen::RowVectorXd> by_byte;
  std::map<uint32_t, std::set<std::pair<int64_t, int64_t>>>
      places;  // the rows and blocks of a byte
  for (int64_t cell = 0; cell < grid.size(); ++cell) {
    bool known = true;
    const Position at = grid.At(cell);
    const std::vector<uint32_t> bytes =
        model.ScaleCodes(operand, at.batch, index == 0 ? at.row : at.column, known);
    for (Eigen::Index block = 0; block < sums.rows(); ++block) {
      places[bytes[block]].emplace(index == 0 ? at.row : at.column, block);
      by_byte.try_emplace(bytes[block], Eigen::RowVectorXd::Zero(grid.size()))
          .first->second[cell] += sums(block, cell);
    }
  }
  Eigen::MatrixXd features(by_byte.size(), grid.size());
  for (Eigen::Index row = 0; const auto& [byte, feature] : by_byte) features.row(row++) = feature;
  const Regression fit = Regress(grid, model, fitting.prediction, {features});
  if (fit.residual > kFits) return;
  std::vector<double> table = operand.ScaleValues();
  std::vector<std::string> changes;
  size_t places_changed = 0;
  for (Eigen::Index row = 0; const auto& [byte, feature] : by_byte) {
    const double factor = 1 + fit.coefficients[row];
    const double error = 5 * fit.errors[row++];
    if (std::abs(factor - 1) <= error) continue;
    // What a kernel decodes has no more digits than a scale of NVFP4.
    const double step = std::ldexp(1.0, std::ilogb(table[byte] * factor) - kE4M3.mantissa_bits);
    const double used =
        std::abs(factor) <= error ? 0 : std::round(table[byte] * factor / step) * step;
    if (used != table[byte]) places_changed += places[byte].size();
    if (used != table[byte] && changes.size() < kMostShown)
      changes.push_back(fmt::format("{:#04x} as {:g}, not {:g}", byte, used, table[byte]));
    table[byte] = used;
  }
  // A few scales with other values are no way of decoding.
  constexpr size_t kFewestPlaces = 6;
  if (places_changed < kFewestPlaces) return;
  faults.push_back(TableFault(
      model, target, table,
      fmt::format("Of {{}}'s scales, the kernel decodes the byte {}{}.", fmt::join(changes, "; "),
                  changes.size() == kMostShown ? "; and so on" : ""),
      fmt::format("Decode them as {}.", operand.format.scale.name)));
  faults.back().bits = kFittedBits;
}

struct FloatScaleSlip {
  void (*change)(std::span<uint32_t> scales);  // the bits of one row's
  const char* text;
  const char* fix;
};

template <uint32_t kAdded, uint32_t kKept>
void Rounded(std::span<uint32_t> scales) {
  for (uint32_t& bits : scales) bits = (bits + kAdded) & kKept;
}

// Shifts put four exponents into one word, which works only if their mantissas are zero.
void PackedUnmasked(std::span<uint32_t> scales) {
  for (size_t first = 0; first < scales.size(); first += 4) {
    const std::span four = scales.subspan(first, std::min<size_t>(4, scales.size() - first));
    uint32_t word = 0;
    for (size_t i = 0; i < four.size(); ++i)
      word |= static_cast<uint32_t>(uint64_t{four[i]} << 8 * i >> 23);
    for (size_t i = 0; i < four.size(); ++i)
      four[i] = std::bit_cast<uint32_t>(static_cast<float>(Decode(kE8M0, word >> 8 * i & 255)));
  }
}

constexpr const char* kUsePowers =
    "This kernel takes e8m0 scales. Quantize with scales that are powers of two (use_ue8m0), and "
    "requantize the weights likewise.";
constexpr FloatScaleSlip kFloatScaleSlips[] = {
    {[](std::span<uint32_t> x) { std::ranges::fill(x, std::bit_cast<uint32_t>(1.0F)); },
     "{}'s scales are not applied at all.", "Multiply each block by its scale."},
    {[](std::span<uint32_t> x) {
       for (uint32_t& bits : x) bits = std::bit_cast<uint32_t>(1 / std::bit_cast<float>(bits));
     },
     "The kernel divides by {}'s scales.", "Multiply each block by its scale."},
    {Rounded<0, 0xFF800000>,
     "The kernel keeps only the exponents of {}'s scales, which are not powers of two.",
     kUsePowers},
    {Rounded<0x7FFFFF, 0xFF800000>,
     "The kernel rounds {}'s scales up to powers of two, under codes that were made for the "
     "unrounded ones.",
     kUsePowers},
    {Rounded<0x400000, 0xFF800000>, "The kernel rounds {}'s scales to the nearest powers of two.",
     kUsePowers},
    {PackedUnmasked,
     "{}'s scales are not powers of two, but the kernel packs their exponents four to a word, and "
     "each mantissa spills into its neighbours.",
     kUsePowers},
};

}  // namespace

void FitScaleValues(const Fitting& fitting, Faults& faults) {
  for (const Target& target : ScaledTargets(fitting.model)) {
    const size_t index = target.operands[0];
    if (target.title.size() != 1 || !fitting.model.operands[index]->format.scaled()) continue;
    FitConstant(fitting, target, faults);
    if (!fitting.model.problem.dual()) FitTable(fitting, index, target, faults);
  }
}

void AddFloatScaleFaults(const Model& model, Faults& faults) {
  for (const Target& target : Targets(model)) {
    const auto has_floats = [&](size_t operand) {
      return model.operands[operand]->float_block != 0;
    };
    if (target.title.size() == 2 || !std::ranges::all_of(target.operands, has_floats)) continue;
    for (const FloatScaleSlip& slip : kFloatScaleSlips) {
      const auto apply = [target, change = slip.change](Model& changed) {
        for (const size_t operand : target.operands) {
          RowSource& scales = changed.Edit(operand).scales;
          scales = [right = scales, change](int64_t batch, int64_t row, std::span<uint32_t> items) {
            const bool inside = right(batch, row, items);
            change(items);
            return inside;
          };
        }
      };
      faults.push_back({ForOperands(model, target, "sf",
                                    {.id = "scale-decode", .text = slip.text, .fix = slip.fix}),
                        kScaleValues, apply,
                        target.title.size() == 1 && slip.change != PackedUnmasked});
    }
  }
}

}  // namespace fpemu::diagnosis
