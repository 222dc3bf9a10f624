#include "fpemu/verify/checkpoint_drift.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "drift/value_error.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/names.h"
#include "text.h"

namespace fpemu {
namespace {

constexpr int64_t kPartElements = 1 << 20;

// Reports the share of all elements that is done.
class Meter {
 public:
  Meter(const Checkpoint& checkpoint, Progress progress) : progress_(std::move(progress)) {
    for (const Weight& weight : checkpoint.weights) total_ += ItemCount(weight.shape);
  }

  void Advance(int64_t elements) {
    done_ += elements;
    if (progress_) progress_("measuring tensors", static_cast<double>(done_) / total_);
  }

 private:
  Progress progress_;
  int64_t total_ = 1;
  int64_t done_ = 0;
};

// Views of a multiple of 16 rows, so that a recipe treats each as it would within the tensor.
// Where it has `tiles` of several rows, those must also start afresh in each matrix of a stack.
std::vector<Weight> Parts(const Weight& weight, bool tiles = false) {
  const int64_t columns = weight.shape.empty() ? 1 : weight.shape.back();
  const bool ragged = tiles && weight.shape.size() > 2 && weight.shape.end()[-2] % 16 != 0;
  std::vector<Weight> parts;
  ForEachPart(
      weight, [&](const Weight& part) { parts.push_back(part); },
      ragged ? weight.shape.end()[-2] : std::max<int64_t>(kPartElements / columns / 16, 1) * 16);
  return parts;
}

bool Fits(const Recipe& recipe, const Shape& shape) {
  if (recipe.nv.hadamard) return shape.size() == 2 && shape[0] % recipe.format.block == 0;
  return !shape.empty() && shape.back() % recipe.format.block == 0;
}

// NumPy's default is F64, which no recipe takes.
bool HasFloats(const Weight& weight) { return HasValues(weight) || weight.type == "F64"; }

Tensor FloatsOf(const Weight& part) {
  if (part.type != "F64") return LoadValues(part);
  const std::vector<double> values = Values(part.data.tensor);
  return CopyTensor(DType::kF32, part.shape, std::vector<float>(values.begin(), values.end()));
}

// AWQ moves factors between a layer's input and its weight, so only their product compares.
Tensor EffectiveFloats(const Weight& part) {
  return part.transforms ? EffectiveValues(part, DType::kF32) : FloatsOf(part);
}

// Why the weight has no values to measure; empty if it has.
std::string Unreadable(const Weight& weight) {
  if (!HasFloats(weight))
    return fmt::format("{} is neither floats nor a block format with its scales", weight.type);
  return ItemCount(weight.shape) == 0 ? "empty" : "";
}

// What makes a checkpoint's weights other than those that its layers multiply by.
std::vector<std::string> Caveats(const Checkpoint& checkpoint) {
  std::vector<std::string> lines = checkpoint.problems;
  for (const Unknown& unknown : checkpoint.unknowns) {
    if (unknown.name == "activations" || unknown.name == "kv-cache") continue;
    lines.push_back(fmt::format("{}: fpemu does not understand {}. Weights are measured as stored.",
                                checkpoint.path.string(), unknown.text));
  }
  for (const auto& [name, reason] : checkpoint.unreadable)
    lines.push_back(fmt::format("\"{}\" is left out: {}.", name, reason));
  return lines;
}

// Stacks of experts have K last, and are split where `other` has a layer for each expert.
std::vector<Weight> ComparableWeights(const Checkpoint& checkpoint, const Checkpoint& other) {
  const auto is_in_other = [&](const Weight& weight) {
    return std::ranges::binary_search(other.weights, weight.name, {}, &Weight::name);
  };
  std::vector<Weight> weights;
  for (const Weight& weight : checkpoint.weights) {
    std::vector<Weight> experts = SplitExperts(checkpoint, weight);
    if (experts.empty() || !is_in_other(experts[0])) experts = {WithKLast(checkpoint, weight)};
    weights.insert(weights.end(), experts.begin(), experts.end());
  }
  return weights;
}

std::vector<std::optional<ValueError>> UnderRecipes(const Weight& weight,
                                                    const std::vector<const Recipe*>& recipes,
                                                    Meter& meter) {
  const std::vector<Weight> parts = Parts(
      weight, std::ranges::any_of(recipes, [](const Recipe* x) { return x->nv.tile_rows > 1; }));
  const auto input = [](const Tensor& values, bool transformed) {
    return transformed ? HadamardTransform(values) : values;
  };
  // A global scale depends on the whole tensor, with or without the Hadamard transform.
  std::map<bool, float> amax;
  for (const Recipe* recipe : recipes) {
    const bool transformed = recipe->nv.hadamard;
    if (!Fits(*recipe, weight.shape) || recipe->nv.form == GlobalForm::kNone) continue;
    if (amax.contains(transformed)) continue;
    float& largest = amax[transformed];
    for (const Weight& part : parts)
      largest = std::max(largest, FiniteAmax(input(FloatsOf(part), transformed)));
  }
  std::vector<std::optional<ValueError>> errors(recipes.size());
  for (const Weight& part : parts) {
    const Tensor values = FloatsOf(part);
    for (size_t i = 0; i < recipes.size(); ++i) {
      Recipe recipe = *recipes[i];
      if (!Fits(recipe, weight.shape)) continue;
      const bool transformed = std::exchange(recipe.nv.hadamard, false);
      const Tensor x = input(values, transformed);
      const drift::ValueRun q(Quantize(x, recipe, {.amax = amax[transformed]}));
      ValueError error = errors[i].value_or(ValueError());
      error += drift::Compare(drift::ValueRun(x), 0, q, 0, x.items());
      errors[i] = error;
    }
    meter.Advance(values.items());
  }
  return errors;
}

// The two have one shape, but their global scales may cut them into different parts.
ValueError Between(const Weight& original, const Weight& other, Meter& meter) {
  const std::vector<Weight> others = Parts(other);
  auto next = others.begin();
  std::optional<drift::ValueRun> q;
  int64_t q_first = 0;
  ValueError error;
  for (const Weight& part : Parts(original)) {
    const drift::ValueRun x(EffectiveFloats(part));
    for (int64_t first = 0; first < x.size();) {
      if (!q || q_first == q->size()) {
        q = next->format && !next->transforms ? drift::ValueRun(LoadQuantized(*next))
                                              : drift::ValueRun(EffectiveFloats(*next));
        q_first = 0;
        ++next;
      }
      const int64_t count = std::min(x.size() - first, q->size() - q_first);
      error += drift::Compare(x, first, *q, q_first, count);
      first += count;
      q_first += count;
    }
    meter.Advance(x.size());
  }
  return error;
}

void Summarize(CheckpointDrift& drift) {
  for (size_t s = 0; s < drift.series.size(); ++s) {
    DriftSeries& series = drift.series[s];
    for (size_t i = 0; i < drift.tensors.size(); ++i) {
      const std::optional<ValueError>& error = drift.tensors[i].errors[s];
      if (!error) continue;
      series.total += *error;
      series.worst_first.push_back(i);
    }
    std::ranges::stable_sort(series.worst_first, {}, [&](size_t i) {
      const ValueError error = drift.tensors[i].errors[s].value_or(ValueError());
      return std::pair(error.nonfinite == 0, error.elements == 0 ? -HUGE_VAL : error.snr());
    });
  }
  std::vector<std::string> broken;
  for (const TensorDrift& tensor : drift.tensors) {
    if (std::ranges::any_of(tensor.errors, [](const auto& x) { return x && x->nonfinite > 0; }))
      broken.push_back(tensor.name);
  }
  if (broken.empty()) return;
  drift.warnings.push_back(
      fmt::format("NaN or infinity in \"{}\"{}. The figures leave those elements out.", broken[0],
                  broken.size() > 1 ? fmt::format(" and {} more", broken.size() - 1) : ""));
}

[[noreturn]] void FailWithNothing(const CheckpointDrift& drift) {
  const std::string subject =
      drift.other_path
          ? fmt::format("{} and {} have no tensor to compare", drift.path, *drift.other_path)
          : fmt::format("{} has no tensor to quantize", drift.path);
  const std::string example =
      drift.skipped.empty()
          ? ""
          : fmt::format(" (\"{}\": {})", drift.skipped[0].name, drift.skipped[0].reason);
  Fail("{}{}. `fpemu inspect` shows what a file holds, and NAME=FILE:TENSOR picks one tensor.",
       subject, Printable(example));
}

}  // namespace

std::vector<const Recipe*> ChooseRecipes(const std::vector<std::string>& names) {
  if (names.empty())
    return ChooseRecipes(
        {"nv_modelopt", "mx_torchao_floor", "mx_torchao_even", "mx_torchao_rceil"});
  std::vector<const Recipe*> recipes;
  for (const std::string& name : names) {
    const bool all = CanonicalName(name) == "all";
    for (const Recipe& recipe : all ? Recipes() : std::span(&FindRecipe(name), 1)) {
      if (std::ranges::count(recipes, &recipe) == 0) recipes.push_back(&recipe);
    }
  }
  return recipes;
}

CheckpointDrift MeasureRecipes(const Checkpoint& checkpoint,
                               const std::vector<const Recipe*>& recipes,
                               const Progress& progress) {
  const FloatEnvironment environment;
  CheckpointDrift drift = {.path = checkpoint.path.string(),
                           .metadata = checkpoint.metadata,
                           .warnings = Caveats(checkpoint)};
  for (const Recipe* recipe : recipes)
    drift.series.push_back({std::string(recipe->name), std::string(recipe->format.name)});
  // Norms and biases are never quantized, but a file may hold nothing else.
  const bool has_matrix = std::ranges::any_of(
      checkpoint.weights, [](const Weight& x) { return HasFloats(x) && x.shape.size() > 1; });
  Meter meter(checkpoint, progress);
  for (const Weight& stored : checkpoint.weights) {
    const Weight weight = WithKLast(checkpoint, stored);
    std::string reason = Unreadable(weight);
    if (reason.empty() && has_matrix && weight.shape.size() < 2) reason = "not a matrix";
    if (reason.empty() &&
        std::ranges::none_of(recipes, [&](const Recipe* x) { return Fits(*x, weight.shape); }))
      reason = fmt::format("{} does not divide into blocks", ToString(weight.shape));
    if (reason.empty()) {
      drift.tensors.push_back(
          {weight.name, weight.shape, weight.type, UnderRecipes(weight, recipes, meter)});
    } else {
      drift.skipped.push_back({weight.name, reason});
      meter.Advance(ItemCount(weight.shape));
    }
  }
  if (drift.tensors.empty()) FailWithNothing(drift);
  Summarize(drift);
  return drift;
}

CheckpointDrift CompareCheckpoints(const Checkpoint& original, const Checkpoint& other,
                                   const Progress& progress) {
  const FloatEnvironment environment;
  CheckpointDrift drift = {.path = original.path.string(),
                           .other_path = other.path.string(),
                           .metadata = original.metadata,
                           .series = {{other.path.string()}},
                           .warnings = Caveats(original)};
  for (const std::string& line : Caveats(other)) drift.warnings.push_back(line);
  const bool lone = original.weights.size() == 1 && other.weights.size() == 1;
  std::map<std::string, const Weight*> unpaired;
  const std::vector<Weight> others = ComparableWeights(other, original);
  for (const Weight& weight : others) unpaired[weight.name] = &weight;
  Meter meter(original, progress);
  for (const Weight& x : ComparableWeights(original, other)) {
    const auto found = lone ? unpaired.begin() : unpaired.find(x.name);
    std::string reason = "only in the first";
    if (found != unpaired.end()) {
      const Weight& q = *found->second;
      unpaired.erase(found);
      reason = Unreadable(x).empty() ? Unreadable(q) : Unreadable(x);
      if (reason.empty() && x.shape != q.shape) {
        reason = fmt::format("{} in the first, but {} in the second", ToString(x.shape),
                             ToString(q.shape));
      }
      if (reason.empty()) {
        drift.tensors.push_back({x.name,
                                 x.shape,
                                 x.type == q.type ? x.type : x.type + " to " + q.type,
                                 {Between(x, q, meter)}});
        continue;
      }
    }
    drift.skipped.push_back({x.name, reason});
    meter.Advance(ItemCount(x.shape));
  }
  for (const auto& [name, weight] : unpaired) drift.skipped.push_back({name, "only in the second"});
  if (drift.tensors.empty()) FailWithNothing(drift);
  Summarize(drift);
  return drift;
}

CheckpointDrift MeasureDrift(const std::string& path, const std::optional<std::string>& other_path,
                             const std::vector<std::string>& recipes, const Progress& progress) {
  if (!other_path) {
    const std::vector<const Recipe*> chosen = ChooseRecipes(recipes);
    return MeasureRecipes(OpenCheckpoint(path), chosen, progress);
  }
  if (!recipes.empty()) {
    Fail("two paths are compared as they are, so {} has no use. To measure recipes, give one path.",
         advice::Option("recipe"));
  }
  const Checkpoint original = OpenCheckpoint(path);
  return CompareCheckpoints(original, OpenCheckpoint(*other_path), progress);
}

}  // namespace fpemu
