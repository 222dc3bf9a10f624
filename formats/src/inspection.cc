#include "fpemu/formats/inspection.h"

#include <array>
#include <cmath>

#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "recorded.h"

namespace fpemu {
namespace {

using Histogram = std::array<int64_t, 256>;

class Inspector {
 public:
  explicit Inspector(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {
    for (const std::string& problem : checkpoint.problems)
      defects_.push_back({"broken-weight", problem});
  }

  std::vector<Defect> Take() { return std::move(defects_); }

  void Check(const Weight& weight) {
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
    CheckConfig(weight);
  }

 private:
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
    const bool is_ours = checkpoint_.metadata.contains(kRecipeKey + weight.data.name);
    CheckGlobal(weight, "global scale", weight.global, 6 * largest,
                is_ours ? INFINITY : kNvfp4Range);
    constexpr double kLargestActivation = 1e5;
    CheckGlobal(weight, "activations' global scale", weight.input_global, kNvfp4Range,
                kLargestActivation);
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
          "get "
          "one scale: quantize them with a shared amax.",
          member == &Weight::global ? "" : "activations' ", own->stored, other->stored, first.name);
    }
  }

  void CheckConfig(const Weight& weight) {
    const std::string& declared = checkpoint_.config.quant_method;
    if (declared.empty() || weight.convention == nullptr || mismatch_reported_) return;
    const std::string found = CanonicalName(weight.convention->quant_method);
    if (declared.starts_with(found)) return;
    mismatch_reported_ = true;
    Add("config-mismatch", weight,
        "it is stored as {} does, but config.json has the quant_method {}.",
        weight.convention->name, declared);
  }

  const Checkpoint& checkpoint_;
  std::vector<Defect> defects_;
  std::map<std::string, const Weight*> first_fused_;
  bool mismatch_reported_ = false;
};

}  // namespace

std::vector<Defect> Inspect(const Checkpoint& checkpoint, const Progress& progress) {
  const FloatEnvironment environment;
  Inspector inspector(checkpoint);
  const std::vector<Weight>& weights = checkpoint.weights;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (progress)
      progress("reading scales", static_cast<double>(i) / static_cast<double>(weights.size()));
    if (weights[i].format) inspector.Check(weights[i]);
  }
  return inspector.Take();
}

}  // namespace fpemu
