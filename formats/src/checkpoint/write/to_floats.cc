// Dequantize: writes the values of every quantized weight.
#include <algorithm>
#include <deque>

#include "checkpoint/architecture.h"
#include "checkpoint/marks.h"
#include "checkpoint/recorded.h"
#include "checkpoint/write/refusals.h"
#include "fpemu/formats/float_environment.h"

namespace fpemu {
namespace {

// The weights of one module's numbered experts, by their names below it: `3.up_proj.weight`.
using ExpertLayers = std::map<std::string, const Weight*>;

// Plans `module`.`stack`, [E, K, N], whose N is that of the `members` one after another.
void AddStack(checkpoint::CheckpointWriter& writer, const std::string& module,
              std::string_view stack, const std::vector<std::string_view>& members,
              ExpertLayers& layers, DType dtype) {
  std::vector<const Weight*> matrices;
  for (int expert = 0; layers.contains(fmt::format("{}.{}.weight", expert, members[0])); ++expert) {
    for (const std::string_view member : members) {
      const auto layer = layers.extract(fmt::format("{}.{}.weight", expert, member));
      if (!layer || layer.mapped()->shape.size() != 2 ||
          (!matrices.empty() && layer.mapped()->shape != matrices[0]->shape)) {
        Fail("{}.{}.{} is missing, or differs in shape from the other experts", module, expert,
             member);
      }
      matrices.push_back(layer.mapped());
      checkpoint::Forget(writer.metadata(), *layer.mapped());
    }
  }
  if (matrices.empty()) return;
  const std::string name = fmt::format("{}.{}", module, stack);
  const int64_t count = std::ssize(members);
  const Shape joined = {count * matrices[0]->shape[0], matrices[0]->shape[1]};
  writer.Add(matrices[0]->data.name,
             {{name, dtype, {std::ssize(matrices) / count, joined[1], joined[0]}}},
             [=](files::TensorWriter& file) {
               for (auto matrix = matrices.begin(); matrix != matrices.end();) {
                 const NewTensor expert(dtype, joined);
                 uint8_t* next = expert.data;
                 for (int64_t i = 0; i < count; ++i) {
                   ForEachPart(**matrix++, [&](const Weight& part) {
                     next = std::ranges::copy(EffectiveValues(part, dtype).bytes(), next).out;
                   });
                 }
                 file.Append(name, Transposed(expert.tensor));
               }
             });
}

// Plans `module`.`member`_bias, [E, N].
void AddBiases(checkpoint::CheckpointWriter& writer, const std::string& module,
               std::string_view member, ExpertLayers& layers) {
  std::vector<const Weight*> biases;
  while (const auto bias = layers.extract(fmt::format("{}.{}.bias", biases.size(), member))) {
    biases.push_back(bias.mapped());
    if (biases.back()->shape != biases[0]->shape || biases.back()->type != biases[0]->type)
      Fail("{} differs from the bias of the other experts", biases.back()->name);
  }
  if (biases.empty()) return;
  const std::string name = fmt::format("{}.{}_bias", module, member);
  const Tensor& first = biases[0]->data.tensor;
  writer.Add(biases[0]->data.name, {{name, first.dtype, {std::ssize(biases), first.items()}}},
             [=](files::TensorWriter& file) {
               for (const Weight* bias : biases) file.Append(name, bias->data.tensor);
             });
}

void AddStacks(checkpoint::CheckpointWriter& writer, const std::string& module, ExpertLayers layers,
               DType dtype) {
  AddStack(writer, module, "gate_up_proj", {"gate_proj", "up_proj"}, layers, dtype);
  for (const std::string_view member : {"gate_up_proj", "down_proj"}) {
    AddStack(writer, module, member, {member}, layers, dtype);
    AddBiases(writer, module, member, layers);
  }
  if (layers.empty()) return;
  Fail(
      "transformers wants this model's experts in stacks, and fpemu cannot put {} in one. To get "
      "the tensors, name an output that ends in .safetensors.",
      layers.begin()->second->name);
}

}  // namespace

DType FindValuesDType(std::string_view name) {
  static constexpr std::array kChoices = {kF32, kBf16, kF16};
  return DTypeOf(FindByName(kChoices, "dtype", CanonicalTypeName(name)));
}

Outcome DequantizeCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                             DType dtype, const Progress& progress,
                             const std::vector<std::string>& drop) {
  const FloatEnvironment environment;
  checkpoint::RefuseProblems(source);
  const checkpoint::OutputKind kind = checkpoint::KindOfOutput(
      source, output, nullptr, !output.has_filename() || std::filesystem::is_directory(output));
  checkpoint::CheckpointWriter writer(source, output, kind);
  // A model in floats quantizes nothing while it runs.
  std::vector<std::string> names = drop;
  names.insert(names.end(), {checkpoint::kActivations, checkpoint::kKvCache});
  const checkpoint::Dropped dropped = checkpoint::Drop(source, names, kind);
  checkpoint::ForgetMarks(writer.metadata());

  const bool stacks = kind.folder && (checkpoint::StacksOnlyFloats(source.config) ||
                                      source.config.model_type == "gpt_oss");
  std::map<std::string, ExpertLayers> experts;
  std::deque<Weight> renamed;
  size_t decoded = 0;
  size_t copied = 0;
  std::vector<std::string> folded;
  for (const Weight& weight : source.weights) {
    if (dropped.tensors.contains(weight.name)) continue;
    const bool quantized = HasValues(weight) && (weight.scheme || weight.convention != nullptr);
    ++(quantized ? decoded : copied);
    if (weight.transforms) folded.push_back(weight.name);
    if (stacks && checkpoint::IsRoutedExpert(checkpoint::ParentOf(weight.name))) {
      const std::string module(
          checkpoint::ParentOf(checkpoint::ParentOf(checkpoint::ParentOf(weight.name))));
      experts[module][weight.name.substr(module.size() + 1)] = &weight;
    } else if (quantized && stacks && weight.shape.size() == 3) {
      // A stack's name in floats has no `.weight`, whatever its codes were called.
      Weight& stack = renamed.emplace_back(weight);
      stack.name = LayerName(weight.name);
      writer.AddValues(stack, dtype, IsTransposedInFloats(source, stack));
    } else if (quantized) {
      writer.AddValues(
          weight, dtype,
          weight.stored_transposed || (kind.folder && IsTransposedInFloats(source, weight)));
    } else {
      writer.PassThrough(weight);
    }
  }
  if (decoded == 0) {
    Fail(
        "{} has no quantized weight: no codes X with scales X_scale, nor any convention's names "
        "for them. `fpemu inspect` shows what it holds.",
        source.path.string());
  }
  for (auto& [module, layers] : experts) AddStacks(writer, module, std::move(layers), dtype);

  Outcome outcome{fmt::format("dequantized {} to {}, copied {}", Counted(decoded, "weight"),
                              Info(dtype).name, Counted(copied, "other tensor"))};
  outcome.notes = dropped.losses;
  if (!folded.empty())
    outcome.notes.push_back("the factors of AWQ or SVDQuant are folded into " + FirstNames(folded));
  const auto quantizes_inputs = [](const Weight& weight) { return weight.activations.has_value(); };
  if (source.kv_cache || std::ranges::any_of(source.weights, quantizes_inputs))
    outcome.notes.emplace_back("activations and the KV cache are in floats too");
  writer.Write(
      kind.folder ? checkpoint::WriteModelConfig(source.config, {}) : checkpoint::TextFiles(),
      progress, outcome);
  return outcome;
}

}  // namespace fpemu
