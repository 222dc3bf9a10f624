#pragma once

#include <set>

#include "fpemu/formats/checkpoint/conversion.h"
#include "fpemu/formats/checkpoint/inspection.h"
#include "fpemu/formats/files.h"
#include "helpers.h"

namespace fpemu {

inline Outcome Convert(const std::filesystem::path& from, const std::filesystem::path& to,
                       std::string_view convention, bool requantize = false) {
  return ConvertCheckpoint(OpenCheckpoint(from), to,
                           {&FindConvention(convention), nullptr, requantize});
}

inline std::set<std::string> DefectIds(const std::filesystem::path& path) {
  std::set<std::string> ids;
  for (const Defect& defect : Inspect(OpenCheckpoint(path))) ids.insert(defect.id);
  return ids;
}

// A model in two shards, with a fused pair across them.
class Model {
 public:
  Model() {
    std::filesystem::create_directory(folder_ / "floats");
    WriteTensors(folder_ / "floats/a.safetensors",
                 {{{"m.embed_tokens.weight", Gaussian(DType::kBf16, {8, 64})},
                   {"m.norm.weight", Gaussian(DType::kBf16, {64})},
                   {"m.gate_proj.weight", Gaussian(DType::kBf16, {96, 128}, 2, 0.02)}}});
    WriteTensors(folder_ / "floats/b.safetensors",
                 {{{"m.up_proj.weight", Gaussian(DType::kBf16, {96, 128}, 3, 0.1)},
                   {"m.ragged.weight", Gaussian(DType::kBf16, {4, 24})}}});
    WriteTextFile(folder_ / "floats/config.json",
                  R"({"model_type": "toy", "limit": [0, Infinity], "a": "NaN"})");
    WriteTextFile(folder_ / "floats/tokenizer.json", "{}");
  }

  std::filesystem::path operator/(std::string_view name) const { return folder_ / name; }

  std::filesystem::path Quantized(std::string_view name, std::string_view recipe,
                                  const QuantizeOptions& scale = {}) const {
    QuantizeCheckpoint(OpenCheckpoint(folder_ / "floats"), folder_ / name,
                       {.recipe = &FindRecipe(recipe), .scale = scale});
    return folder_ / name;
  }

  // The tensors of `from` in one file, after `change`.
  std::filesystem::path Changed(const std::filesystem::path& from,
                                const std::function<void(TensorMap&)>& change) const {
    TensorFile file = ReadTensors(from);
    change(file.tensors);
    WriteTensors(folder_ / "changed.safetensors", file);
    return folder_ / "changed.safetensors";
  }

 private:
  testing::ScratchFolder folder_;
};

inline void SetByte(Tensor& tensor, int64_t index, uint8_t byte) {
  std::vector<uint8_t> bytes(tensor.bytes().begin(), tensor.bytes().end());
  bytes[index] = byte;
  tensor = CopyTensor(tensor.dtype, tensor.shape, bytes);
}

}  // namespace fpemu
