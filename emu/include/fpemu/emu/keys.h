// A typed key for each setting, so that the compiler catches a misspelt name or a wrong type.
// docs/cases.md says what each setting means.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/emu/epilogue.h"
#include "fpemu/formats/block_format.h"

namespace fpemu {

struct Layout;
struct Preset;
struct Recipe;
struct Unit;

enum class Op : uint8_t { kGemm, kQuantize, kGate, kRmsNorm, kMoe };
enum class ActivationKind : uint8_t {
  kSilu,
  kSiluClamped,
  kSwigluOai,
  kGelu,
  kGeluTanh,
  kRelu,
  kReluSquared,
};
enum class Scaling : uint8_t { kTensor, kRow, kBlock, kTile };
enum class CodeRounding : uint8_t { kNearest, kStochastic };
enum class RouterIn : uint8_t { kOutput, kIntermediate, kProduct, kInput };
enum class SumOrder : uint8_t { kSlots, kSlotsFused, kExperts, kExpertsFused };
enum class NormOrder : uint8_t { kRootFirst, kWeightFirst };
enum class NormTree : uint8_t { kPairsThenInOrder, kHalves, kHalvesThenInOrder, kPairs };
enum class NormRoot : uint8_t { kExact, kRsqrt, kFusedRsqrt, kQuotient };

// Gate and up take turns along a row, in runs of this length; 0 for two halves.
struct GateOrder {
  bool up_first = false;
  int64_t run = 0;

  // Where element i of `count` gates, or of as many ups, lies.
  constexpr int64_t Place(bool up, int64_t i, int64_t count) const {
    const int64_t length = run == 0 ? count : run;
    return i / length * 2 * length + (up == up_first ? 0 : length) + i % length;
  }
  bool operator==(const GateOrder&) const = default;
};

// The values of an operation that a kernel may round to the case's 16-bit type.
enum class Point : uint8_t {
  kProduct,
  kExponential,
  kSigmoid,
  kActivation,
  kResidual,
  kReloaded,
  kSquares,
  kMean,
  kRoot,
  kNormalized,
  kResult,
  kRouter,
  kExpert,
  kWeighted,
  kTotal,
};
using Points = std::set<Point>;

enum class BatchAxis : uint8_t { kFirst, kLast };
enum class EpilogueForm : uint8_t { kFma, kSeparate };
enum class AccIn : uint8_t { kSum, kEpilogue };
enum class AlphaIn : uint8_t { kEpilogue, kSlices, kOperands };

// A setting, whatever its type.
struct AnyKey {
  constexpr explicit AnyKey(std::string_view name) : name(name) {}
  constexpr operator std::string_view() const { return name; }

  std::string_view name;
};

template <typename Value>
struct Key : AnyKey {
  using AnyKey::AnyKey;
};

namespace key {

// What the tensors are, and what is computed from them.
inline constexpr Key<Op> kOp("op");
inline constexpr Key<const Preset*> kLike("like");
inline constexpr Key<BlockFormat> kAFormat("a_format");
inline constexpr Key<BlockFormat> kBFormat("b_format");
inline constexpr Key<const Layout*> kALayout("a_layout");
inline constexpr Key<const Layout*> kBLayout("b_layout");
inline constexpr Key<const Layout*> kSfaLayout("sfa_layout");
inline constexpr Key<const Layout*> kSfbLayout("sfb_layout");
inline constexpr Key<const Recipe*> kARecipe("a_recipe");
inline constexpr Key<float> kAAmax("a_amax");
inline constexpr Key<ActivationKind> kActivation("activation");
inline constexpr Key<float> kActivationLimit("activation_limit");
inline constexpr Key<float> kActivationSlope("activation_slope");
inline constexpr Key<BatchAxis> kBatchAxis("batch_axis");
inline constexpr Key<int64_t> kN("n");
inline constexpr Key<int64_t> kK("k");
inline constexpr Key<Scaling> kAScaling("a_scaling");
inline constexpr Key<Scaling> kBScaling("b_scaling");
inline constexpr Key<int64_t> kGroupAlignment("group_alignment");
inline constexpr Key<GateOrder> kGateOrder("gate_order");
inline constexpr Key<float> kWeightOffset("weight_offset");
inline constexpr Key<int64_t> kFirstExpert("first_expert");
inline constexpr Key<FloatFormat> kOutDtype("out_dtype");
inline constexpr Key<const Recipe*> kOutRecipe("out_recipe");
inline constexpr Key<const Layout*> kOutScaleLayout("out_scale_layout");
inline constexpr Key<CodeRounding> kCodeRounding("code_rounding");

// How the kernel computes. For the counts along K, 0 is "none".
inline constexpr Key<const Unit*> kUnit("unit");
inline constexpr Key<FloatFormat> kWidenTo("widen_to");
inline constexpr Key<FloatFormat> kAccDtype("acc_dtype");
inline constexpr Key<int64_t> kKSlice("k_slice");
inline constexpr Key<int64_t> kKWays("k_ways");
inline constexpr Key<int64_t> kKWidth("k_width");
inline constexpr Key<int64_t> kKResidue("k_residue");
inline constexpr Key<FloatFormat> kPartialDtype("partial_dtype");
inline constexpr Key<FloatFormat> kTotalDtype("total_dtype");
inline constexpr Key<EpilogueForm> kEpilogue("epilogue");
inline constexpr Key<AccIn> kAccIn("acc_in");
inline constexpr Key<FloatFormat> kOperandDtype("operand_dtype");
inline constexpr Key<Rounding> kOperandRounding("operand_rounding");
inline constexpr Key<AlphaIn> kAlphaIn("alpha_in");
inline constexpr Key<float> kAMultiplier("a_multiplier");
inline constexpr Key<FloatFormat> kAlphaDtype("alpha_dtype");
inline constexpr Key<FloatFormat> kSumDtype("sum_dtype");
inline constexpr Key<FloatFormat> kProductDtype("product_dtype");
inline constexpr Key<FloatFormat> kGateDtype("gate_dtype");
inline constexpr Key<FloatFormat> kUpDtype("up_dtype");
inline constexpr Key<FloatFormat> kSigmoidDtype("sigmoid_dtype");
inline constexpr Key<FloatFormat> kActivationDtype("activation_dtype");
inline constexpr Key<Rounding> kOutRounding("out_rounding");
inline constexpr Key<std::vector<std::string>> kAllowedSteps("allowed_steps");
inline constexpr Key<ScaleOrder> kScaleOrder("scale_order");
inline constexpr Key<ActivationForm> kActivationForm("activation_form");
inline constexpr Key<Points> kRoundAt("round_at");
inline constexpr Key<const Recipe*> kXRecipe("x_recipe");
inline constexpr Key<const Recipe*> kHRecipe("h_recipe");
inline constexpr Key<RouterIn> kRouterIn("router_in");
inline constexpr Key<SumOrder> kSumOrder("sum_order");
inline constexpr Key<NormOrder> kNormOrder("norm_order");
inline constexpr Key<int64_t> kNormThreads("norm_threads");
inline constexpr Key<int64_t> kNormVector("norm_vector");
inline constexpr Key<NormTree> kNormTree("norm_tree");
inline constexpr Key<NormRoot> kNormRoot("norm_root");

}  // namespace key

// The key that describes an operand's tensor: "a", "b", "b1" or "b2", or their scales "sfa" and so
// on.
constexpr Key<BlockFormat> FormatKey(std::string_view tensor) {
  return tensor.ends_with('a') ? key::kAFormat : key::kBFormat;
}
constexpr Key<const Layout*> LayoutKey(std::string_view tensor) {
  if (tensor.starts_with("sf")) return tensor == "sfa" ? key::kSfaLayout : key::kSfbLayout;
  return tensor == "a" ? key::kALayout : key::kBLayout;
}

}  // namespace fpemu
