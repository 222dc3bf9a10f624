// A model's schemes, its configuration and its other files survive a job, or the job is refused.
#include "crafted.h"
#include "toy_model.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;
using testing::ErrorOf;
using testing::ScratchFolder;

// A folder `model` with these tensors and this config.json.
class HandMade {
 public:
  HandMade(const TensorMap& tensors, const std::string& config) {
    fs::create_directory(path);
    WriteTensors(path / "model.safetensors", {tensors});
    WriteTextFile(path / "config.json", config);
  }

  Outcome Quantize(std::string_view name, ConversionOptions options) const {
    if (!options.format) options.format = kNvfp4;
    return QuantizeCheckpoint(OpenCheckpoint(path), scratch / name, options);
  }

  ScratchFolder scratch;
  fs::path path = scratch / "model";
};

TensorMap FloatLayers(const std::vector<std::string>& layers, double deviation = 0.02) {
  TensorMap tensors;
  for (const std::string& layer : layers)
    tensors[layer + ".weight"] = Gaussian(DType::kBf16, {32, 64}, tensors.size(), deviation);
  return tensors;
}

std::vector<std::string> PackedLayers(const fs::path& model) {
  std::vector<std::string> layers;
  for (const Weight& weight : OpenCheckpoint(model).weights) {
    if (weight.scheme) layers.push_back(LayerName(weight.name));
  }
  return layers;
}

void EditConfig(const fs::path& model, const std::string& from, const std::string& to) {
  std::string text = Contents(model / "config.json");
  REQUIRE(text.find(from) != std::string::npos);
  WriteTextFile(model / "config.json", text.replace(text.find(from), from.size(), to));
}

TEST_CASE("FP8 is read per tensor, per channel and in tiles that need not divide the matrix") {
  constexpr int64_t kRows = 200;
  constexpr int64_t kColumns = 160;
  const Tensor codes = Gaussian(DType::kE4M3, {kRows, kColumns});
  for (const auto& [shape, rows, columns] : {std::tuple{Shape{}, kRows, kColumns},
                                             {{kRows}, 1, kColumns},
                                             {{kRows, 1}, 1, kColumns},
                                             {{2, 2}, 128, 128},
                                             {{2, 1, 2, 1}, 128, 128},
                                             {{kRows, 5}, 1, 32}}) {
    const ScratchFolder folder;
    const Tensor scales = Gaussian(DType::kF32, shape, 2);
    WriteTensors(folder / "x", {{{"p.weight", codes}, {"p.weight_scale", scales}}});
    std::vector<double> expected = Values(codes);
    const std::vector<double> factors = Values(scales);
    for (int64_t i = 0; i < kRows * kColumns; ++i) {
      const int64_t across = (kColumns + columns - 1) / columns;
      expected[i] *= factors[i / kColumns / rows * across + i % kColumns / columns];
    }
    std::vector<double> in_parts;
    const auto keep = [&](const Weight& part) {
      std::ranges::copy(Values(LoadValues(part)), std::back_inserter(in_parts));
    };
    ForEachPart(OpenCheckpoint(folder / "x").weights.at(0), keep, 48);
    CHECK((in_parts == Values(FloatTensor(DType::kF32, {kRows, kColumns}, expected))));
  }
}

TEST_CASE("SVDQuant's low-rank term and smoothing are folded into the weight") {
  const ScratchFolder folder;
  const Quantized q = Quantize(Gaussian(DType::kF32, {2, 16}), FindRecipe("nv_modelopt"));
  const Tensor down = Gaussian(DType::kBf16, {1, 16}, 2);
  const Tensor smoothing = Gaussian(DType::kBf16, {16}, 3);
  WriteTensors(folder / "x",
               {{{"p.weight", q.codes},
                 {"p.weight_scale", q.scales},
                 {"p.weight_scale_2", FloatTensor(DType::kF32, {}, {q.global->stored})},
                 {"p.pre_quant_scale", smoothing},
                 {"p.svdquant_lora_a", down},
                 {"p.svdquant_lora_b", FloatTensor(DType::kF32, {2, 1}, {1, 2})}}});
  DequantizeCheckpoint(OpenCheckpoint(folder / "x"), folder / "d", DType::kF32);
  std::vector<double> expected = Values(Dequantize(q));
  for (int i = 0; i < 32; ++i)
    expected[i] =
        (expected[i] + (i < 16 ? 1 : 2) * Values(down)[i % 16]) * Values(smoothing)[i % 16];
  const TensorMap tensors = ReadTensors(folder / "d").tensors;
  CHECK(tensors.size() == 1);
  CHECK(SameBytes(tensors.at("p.weight"), FloatTensor(DType::kF32, {2, 16}, expected)));
}

TEST_CASE("a key that is not understood stays in its own convention, or is dropped on request") {
  for (const char* place : {"\"quant_method\"", "\"weights\"", "\"num_bits\""}) {
    const Model model;
    const fs::path source = model.Quantized("ct", "mx_ct");
    EditConfig(source, place, std::string("\"rotation\": 16, ") + place);
    CHECK(Convert(source, model / "same", "compressed-tensors").lossless);
    CHECK(Contents(model / "same/config.json") == Contents(source / "config.json"));
    CHECK_CONTAINS(ErrorOf([&] { Convert(source, model / "out", "quark"); }), "--drop rotation");
    CHECK_CONTAINS(
        ErrorOf([&] { DequantizeCheckpoint(OpenCheckpoint(source), model / "out", DType::kF32); }),
        "--drop rotation");
    const Outcome outcome =
        ConvertCheckpoint(OpenCheckpoint(source), model / "out",
                          {.convention = &FindConvention("quark"), .drop = {"rotation"}});
    CHECK_FALSE(outcome.lossless);
    CHECK_CONTAINS(outcome.losses->at(0), "rotation");
  }
}

TEST_CASE("activations that the output cannot record are dropped only on request") {
  const Model model;
  const fs::path source = model.Quantized("ct", "mx_ct");
  EditConfig(source, "\"input_activations\": null",
             R"("input_activations": {"num_bits": 4, "type": "float", "dynamic": true,
                                      "strategy": "group", "group_size": 32})");
  for (const auto& target :
       {std::pair{"a", "modelopt"}, {"b.gguf", "gguf"}, {"c.safetensors", "quark"}}) {
    const fs::path output = model / target.first;
    ConversionOptions options{&FindConvention(target.second)};
    CHECK_CONTAINS(ErrorOf([&] { ConvertCheckpoint(OpenCheckpoint(source), output, options); }),
                   "--drop activations");
    options.drop = {"activations"};
    CHECK_CONTAINS(ConvertCheckpoint(OpenCheckpoint(source), output, options).losses->at(0),
                   "no longer quantized");
  }
}

TEST_CASE("inspect finds a configuration that disagrees with the tensors") {
  const std::pair<const char*, const char*> edits[] = {
      {"\"lm_head\"", R"("lm_head", "re:^m\\.(?:up|down)_proj\\Z")"},
      {"\"Linear\"", "\"re:(.*)*gate_proj\""},
      {"\"group_size\": 16", "\"group_size\": 32"},
      {"\"type\": \"float\"", "\"type\": \"int\""},
      {"nvfp4-pack", "mxfp4-pack"},
      {"\"quantization_config\"", "\"renamed\""},
      {"\"compressed-tensors\"", "\"gptq\""}};
  for (const auto& edit : edits) {
    INFO(std::string(edit.second));
    const Model model;
    EditConfig(model.Quantized("ct", "nv_ct"), edit.first, edit.second);
    CHECK(DefectIds(model / "ct") == std::set<std::string>{"config-mismatch"});
  }
}

TEST_CASE("inspect finds NaN in floats of every width, and takes infinity for a number") {
  const ScratchFolder folder;
  for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
    WriteTensors(folder / "x", {{{"x", FloatTensor(dtype, {3}, {1, -HUGE_VAL, HUGE_VAL})}}});
    CHECK(DefectIds(folder / "x").empty());
    WriteTensors(folder / "x", {{{"x", FloatTensor(dtype, {3}, {1, 2, std::nan("")})}}});
    CHECK(DefectIds(folder / "x") == std::set<std::string>{"nan-value"});
  }
}

TEST_CASE("quantize takes known linear layers, and those that are included") {
  using Names = std::vector<std::string>;
  const HandMade model(
      FloatLayers({"lm_head", "m.0.gate", "m.0.mystery", "m.0.o_proj", "m.shared"}),
      R"({"model_type": "toy"})");
  CHECK(model.Quantize("a", {}).left.size() == 4);
  CHECK(PackedLayers(model.scratch / "a") == Names{"m.0.o_proj"});
  model.Quantize("b.safetensors", {.exclude = {"*o_proj"}, .include = {"*mystery", "lm_head"}});
  CHECK(PackedLayers(model.scratch / "b.safetensors") == Names{"lm_head", "m.0.mystery"});
  CHECK(model.Quantize("c", {.dry_run = true}).quantized == Names{"m.0.o_proj.weight [32, 64]"});
  CHECK_CONTAINS(ErrorOf([&] { model.Quantize("c", {.include = {"m.shared"}}); }), "an embedding");
  CHECK_CONTAINS(ErrorOf([&] { model.Quantize("c", {.include = {"x*"}}); }), "matches no tensor");
  CHECK_FALSE(fs::exists(model.scratch / "c"));
}

TEST_CASE("experts for transformers get the global scale 1, unless that costs too much") {
  const std::string config = R"({"model_type": "mixtral"})";
  const auto global = [](const fs::path& model) {
    return OpenCheckpoint(model).weights.at(0).global->stored;
  };
  const HandMade usual(FloatLayers({"m.experts.0.w2"}), config);
  usual.Quantize("a", {});
  usual.Quantize("b", {.other_loader = true});
  CHECK(global(usual.scratch / "a") == 1);
  CHECK(global(usual.scratch / "b") > 1000);
  usual.Quantize("c", {.convention = &FindConvention("modelopt")});
  CHECK_CONTAINS(
      ErrorOf([&] { Convert(usual.scratch / "c", usual.scratch / "d", "compressed-tensors"); }),
      "--other-loader");
  const HandMade small(FloatLayers({"m.experts.0.w2"}, 0.002), config);
  CHECK_CONTAINS(ErrorOf([&] { small.Quantize("a", {}); }), "times as large");
}

TEST_CASE("a model's output is a folder under any other name, and keeps every file") {
  const HandMade model(FloatLayers({"m.to_q"}), "{}");
  fs::rename(model.path / "model.safetensors", model.path / "diffusion_pytorch_model.safetensors");
  fs::create_directories(model.path / "deep/er/empty");
  const char* others[] = {".gitattributes", "deep/config.json", "deep/er/model.safetensors",
                          "extra.safetensors", "sparse_linear.pt"};
  for (const char* name : others) WriteTextFile(model.path / name, name);
  model.Quantize("v1.pt", {});
  DequantizeCheckpoint(OpenCheckpoint(model.scratch / "v1.pt"), model.scratch / "back",
                       DType::kF32);
  for (const char* name : others) CHECK(Contents(model.scratch / "back" / name) == name);
  CHECK(fs::is_directory(model.scratch / "back/deep/er/empty"));
  CHECK(fs::exists(model.scratch / "back/diffusion_pytorch_model.safetensors"));
  fs::create_directory_symlink("..", model.path / "deep/loop");
  CHECK_CONTAINS(ErrorOf([&] { model.Quantize("x", {}); }), "a folder around it");
}

TEST_CASE("GGUF: an unknown type blocks no other tensor, and ggml's limits are kept") {
  const ScratchFolder folder;
  WriteTextFile(folder / "x.gguf", crafted::Gguf(2, 0) + crafted::GgufTensor("new", {32}, 99, 0) +
                                       crafted::GgufTensor("w.weight", {32, 1}, 0, 32) +
                                       std::string(256, '\0'));
  const Checkpoint source = OpenCheckpoint(folder / "x.gguf");
  CHECK(source.weights.size() == 1);
  CHECK(NotChecked(source).at(0) == "new: it has the unknown type 99");
  const ConversionOptions options{.format = kMxfp4};
  CHECK_CONTAINS(QuantizeCheckpoint(source, folder / "q.npz", options).warnings.at(0), "\"new\"");
  CHECK_CONTAINS(ErrorOf([&] { QuantizeCheckpoint(source, folder / "q.gguf", options); }),
                 "--drop new");
  const auto error = [&](size_t letters, size_t rank) {
    const Tensor tensor = NewTensor(DType::kF32, Shape(rank, 1)).tensor;
    return ErrorOf([&] {
      WriteTensors(folder / "y.gguf", {{{std::string(letters, 'n'), tensor}}});
    });
  };
  CHECK(error(63, 4).empty());
  CHECK_CONTAINS(error(64, 4), "at most 63 bytes");
  CHECK_CONTAINS(error(63, 5), "at most 4 dimensions");
}

}  // namespace
}  // namespace fpemu
