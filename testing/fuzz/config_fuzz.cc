// One JSON text, as a model's two configuration files and as its index of shards.
#include <fstream>

#include "checkpoint/config/model_config.h"
#include "checkpoint/recognizer.h"
#include "fpemu/formats/files.h"
#include "harness.h"

namespace fpemu::fuzz {
namespace {

void Try(std::string_view input) {
  const std::filesystem::path& folder = Scratch();
  if (!std::filesystem::exists(folder / "index.json")) {
    std::filesystem::create_symlink("config.json", folder / "index.json");
    std::filesystem::create_symlink("config.json", folder / "hf_quant_config.json");
    WriteTensors(folder / "a", {{{"a", NewTensor(DType::kU8, {1}).tensor}}});
    WriteTensors(folder / "b", {{{"b", NewTensor(DType::kU8, {1}).tensor}}});
  }
  std::ofstream(folder / "config.json", std::ios::binary) << input;
  const ModelConfig config = checkpoint::ReadModelConfig(folder);
  Accepts([&] { files::ReadContainer(folder / "index.json"); });
  // The configuration meets one layer, so that its patterns and schemes are used.
  files::Container layer;
  layer.tensors = {{"a.q_proj.weight", NewTensor(DType::kU8, {1, 16}).tensor},
                   {"a.q_proj.weight_scale", NewTensor(DType::kU8, {1, 1}).tensor}};
  checkpoint::RecognizeWeights(std::move(layer), folder, config);
  const Convention& convention = Conventions()[input.size() % Conventions().size()];
  const BlockFormat& format = convention.mxfp4_recipe.empty() ? kNvfp4 : kMxfp4;
  std::ofstream(folder / "written")
      << checkpoint::WriteModelConfig(config, {&convention, {{"a", SchemeOf(format)}}})
             .at("config.json");
  std::filesystem::rename(folder / "written", folder / "config.json");
  if (!Accepts([&] { checkpoint::ReadModelConfig(folder); })) {
    throw std::logic_error("fpemu cannot read the configuration that it wrote");
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return Run(data, size, Try);
}

}  // namespace fpemu::fuzz
