#include "fpemu/formats/checkpoint/inspection.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/conventions.h"
#include "checkpoint/recorded.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "wording.h"

namespace fpemu {
namespace {

using Histogram = std::array<int64_t, 256>;

// The bits of a NaN, without its sign, are those above `infinity`.
template <typename Bits>
int64_t CountAbove(std::span<const uint8_t> bytes, Bits infinity) {
  int64_t count = 0;
  const auto size = static_cast<int64_t>(bytes.size() / sizeof(Bits));
#pragma omp parallel for simd reduction(+ : count) if (parallel : size > 1 << 20)
  for (int64_t i = 0; i < size; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + i * sizeof(Bits), sizeof(Bits));
    count += static_cast<Bits>(bits << 1) > static_cast<Bits>(infinity << 1) ? 1 : 0;
  }
  return count;
}

int64_t CountNans(const Tensor& tensor) {
  const Tensor flat = Contiguous(tensor);
  switch (tensor.dtype) {
    case DType::kE4M3:
      return CountAbove<uint8_t>(flat.bytes(), 0x7E);
    case DType::kE5M2:
      return CountAbove<uint8_t>(flat.bytes(), 0x7C);
    case DType::kE4M3Fnuz:
    case DType::kE5M2Fnuz:
      return std::ranges::count(flat.bytes(), 0x80);
    case DType::kF16:
      return CountAbove<uint16_t>(flat.bytes(), 0x7C00);
    case DType::kBf16:
      return CountAbove<uint16_t>(flat.bytes(), 0x7F80);
    case DType::kF32:
      return CountAbove<uint32_t>(flat.bytes(), 0x7F800000);
    case DType::kF64:
      return CountAbove<uint64_t>(flat.bytes(), 0x7FF0000000000000);
    default:
      return 0;
  }
}

class Inspector {
 public:
  explicit Inspector(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {
    for (const std::string& problem : checkpoint.problems)
      defects_.push_back({"broken-weight", problem});
    defects_.insert(defects_.end(), checkpoint.mismatches.begin(), checkpoint.mismatches.end());
  }

  std::vector<Defect> Take() { return std::move(defects_); }

  void Check(const Weight& weight) {
    // A lone tensor of single bytes may be scales whose padding is rightly NaN.
    if (weight.scheme || weight.data.tensor.item_bytes() > 1 || checkpoint_.is_model())
      CheckValues(weight, "values", weight.data.tensor);
    if (const Transforms* transforms = weight.transforms.get()) {
      for (const auto& tensor : {transforms->smoothing, transforms->down, transforms->up}) {
        if (tensor) CheckValues(weight, "factors of AWQ or SVDQuant", *tensor);
      }
    }
    if (weight.input_scale) CheckFloatScales(weight, "input scale", *weight.input_scale);
    if (weight.format) {
      CheckBlocks(weight);
    } else if (weight.scales) {
      CheckFloatScales(weight, "scale", weight.scales->tensor);
    } else if (weight.convention != nullptr && HasValues(weight)) {
      ForEachPart(weight,
                  [&](const Weight& part) { CheckValues(weight, "values", LoadValues(part)); });
    }
  }

 private:
  void CheckValues(const Weight& weight, std::string_view what, const Tensor& tensor) {
    if (weight.format && weight.format->element == kE2M1 && &tensor == &weight.data.tensor) return;
    const int64_t nans = CountNans(tensor);
    if (nans > 0) Add("nan-value", weight, "{} of {} {} are NaN.", nans, tensor.items(), what);
  }

  void CheckFloatScales(const Weight& weight, std::string_view what, const Tensor& scales) {
    for (const double scale : Values(scales)) {
      if (scale >= 0 && std::isfinite(scale)) continue;
      return Add(scale < 0 ? "negative-scale" : "nan-scale", weight, "its {} has the value {}.",
                 what, scale);
    }
  }

  void CheckBlocks(const Weight& weight) {
    Histogram counts{};
    ForEachPart(weight, [&](const Weight& part) {
      const Tensor scales = LoadQuantized(part).scales;
      for (const uint8_t byte : scales.bytes()) ++counts[byte];
    });
    const int64_t blocks = ItemCount(weight.shape) / weight.format->block;
    if (weight.format->scale == kE8M0) {
      CheckMxScales(weight, counts, blocks);
    } else {
      CheckNvScales(weight, counts, blocks);
    }
  }

  template <typename... Args>
  void Add(const char* id, const Weight& weight, fmt::format_string<Args...> text, Args&&... args) {
    defects_.push_back({id, weight.name + ": " + fmt::format(text, std::forward<Args>(args)...)});
  }

  void CheckNans(const Weight& weight, int64_t nans, int64_t blocks) {
    if (nans == 0) return;
    Add("nan-scale", weight,
        "{} of {} block scales are NaN. The source had a NaN or was all zeros: quantize it again.",
        nans, blocks);
  }

  void CheckMxScales(const Weight& weight, const Histogram& counts, int64_t blocks) {
    CheckNans(weight, counts[255], blocks);
    if (const int64_t top = counts[253] + counts[254]; top > 0) {
      Add("saturated-scale", weight,
          "{} of {} block scales are saturated at 2^126 or 2^127, where values overflow f32. The "
          "source probably had an infinity.",
          top, blocks);
    }
  }

  void CheckNvScales(const Weight& weight, Histogram counts, int64_t blocks) {
    int64_t negative = 0;
    double largest = 0;
    for (int byte = 0; byte < 0x7F; ++byte) {
      negative += byte > 0 ? counts[byte + 0x80] : 0;
      counts[byte] += counts[byte + 0x80];
      if (counts[byte] > 0) largest = Decode(kUE4M3, byte);
    }
    CheckNans(weight, counts[0x7F] + counts[0xFF], blocks);
    if (negative > 0) {
      Add("negative-scale", weight,
          "{} of {} block scales have the sign bit set, which matrix units ignore and libraries do "
          "not.",
          negative, blocks);
    }
    // The block with the amax rightly gets 448, and so do its close rivals. Clipping shows as a
    // pile there, far higher than at 416, the next scale down.
    const int64_t top = counts[0x7E];
    if (top >= 8 && top * 100 >= blocks &&
        top > 2 * counts[0x7D] + 4 * std::lround(std::sqrt(top))) {
      Add("saturated-scale", weight,
          "{} of {} block scales are saturated at 448, so large values were probably clipped. "
          "Quantize with a larger amax.",
          top, blocks);
    }
    // As a multiplier, the right scale is amax / 2688, and the wrong one its reciprocal.
    const bool is_ours = checkpoint_.metadata.contains(checkpoint::kRecipeKey + weight.data.name);
    CheckGlobal(weight, "global scale", weight.global, 6 * largest,
                is_ours ? INFINITY : kNvfp4Range);
    constexpr double kLargestActivation = 1e5;
    CheckGlobal(weight, "activations' global scale", weight.input_global, kNvfp4Range,
                kLargestActivation);
    // The loaders of the other conventions keep each layer apart.
    if (checkpoint::Is(weight.convention, "modelopt") ||
        checkpoint::Is(weight.convention, "compressed-tensors"))
      CheckFused(weight);
  }

  void CheckGlobal(const Weight& weight, std::string_view what,
                   const std::optional<GlobalScale>& global, double reach, double plausible) {
    if (!global) return;
    for (const float stored : global->AllStored()) {
      const double multiplier = GlobalScale{stored, global->form, global->range}.Multiplier();
      if (!(multiplier > 0 && std::isfinite(multiplier))) {
        return Add("bad-global-scale", weight, "its {} is {}, not a positive number.", what,
                   stored);
      }
      if (multiplier > 1 && reach * multiplier > plausible) {
        return Add(
            "inverted-global-scale", weight,
            "its {}, {:.6g}, looks upside down: as a {} it makes values of up to {:.3g}, and "
            "its reciprocal would make {:.3g}. Store the reciprocal.",
            what, stored, FormName(global->form), reach * multiplier, reach / multiplier);
      }
    }
  }

  void CheckFused(const Weight& weight) {
    const Weight& first = *first_fused_.emplace(FusedName(weight.name), &weight).first->second;
    for (const auto member : {&Weight::global, &Weight::input_global}) {
      const std::optional<GlobalScale>& own = weight.*member;
      const std::optional<GlobalScale>& other = first.*member;
      if (&first == &weight || !own || !other) continue;
      if (own->AllStored() == other->AllStored()) continue;
      Add("fused-scale", weight,
          "its {}global scale, {}, differs from {} of {}. These layers are fused when served and "
          "get one scale: quantize them with a shared amax.",
          member == &Weight::global ? "" : "activations' ", own->stored, other->stored, first.name);
    }
  }

  const Checkpoint& checkpoint_;
  std::vector<Defect> defects_;
  std::map<std::string, const Weight*> first_fused_;
};

}  // namespace

std::vector<Defect> Inspect(const Checkpoint& checkpoint, const Progress& progress) {
  const FloatEnvironment environment;
  Inspector inspector(checkpoint);
  const std::vector<Weight>& weights = checkpoint.weights;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (progress)
      progress("reading tensors", static_cast<double>(i) / static_cast<double>(weights.size()));
    inspector.Check(weights[i]);
  }
  return inspector.Take();
}

std::vector<std::string> NotChecked(const Checkpoint& checkpoint) {
  std::vector<std::string> lines;
  for (const Unknown& unknown : checkpoint.unknowns) {
    const size_t count = unknown.tensors.size();
    lines.push_back(unknown.text +
                    (count > 1 ? fmt::format(", and {} more of the kind", count - 1) : ""));
  }
  for (const auto& [name, reason] : checkpoint.unreadable)
    lines.push_back(fmt::format("{}: {}", name, reason));
  std::map<std::string, std::vector<std::string>> undecoded;
  for (const Weight& weight : checkpoint.weights) {
    if (weight.convention != nullptr && !HasValues(weight))
      undecoded[weight.type].push_back(weight.name);
  }
  for (const auto& [type, names] : undecoded)
    lines.push_back(fmt::format("{}, in {}, which fpemu does not decode", FirstNames(names), type));
  return lines;
}

}  // namespace fpemu
