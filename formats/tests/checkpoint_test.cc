#include "fpemu/formats/checkpoint.h"

#include "toy_model.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;
using testing::ErrorOf;
using testing::ScratchFolder;

std::map<std::string, std::vector<double>> AllValues(const fs::path& path) {
  std::map<std::string, std::vector<double>> values;
  ForEachWeight(OpenCheckpoint(path), [&](const Weight& weight, const Tensor& tensor) {
    values[LayerName(weight.name)] = Values(tensor);
  });
  return values;
}

TEST_CASE("each library's checkpoint dequantizes to that library's bits, and has no problems") {
  const auto folder = testing::Vectors("checkpoints");
  if (!folder) return;
  for (const char* name : {"compressed_tensors_mxfp4", "compressed_tensors_nvfp4", "modelopt_nvfp4",
                           "gpt_oss_mxfp4", "gguf"}) {
    INFO(std::string(name));
    const ScratchFolder scratch;
    const bool gguf = name == std::string("gguf");
    const Checkpoint checkpoint = OpenCheckpoint(*folder / name / (gguf ? "model.gguf" : ""));
    const TensorMap expected = ReadTensors(*folder / name / "expected.safetensors").tensors;
    DequantizeCheckpoint(checkpoint, scratch / "out.safetensors", expected.begin()->second.dtype);
    const TensorMap ours = ReadTensors(scratch / "out.safetensors").tensors;
    for (auto [key, tensor] : expected) {
      if (key == "blk.0.ffn_up.weight") {  // recorded without its global scale
        const auto factor = static_cast<float>(
            Values(ReadTensors(checkpoint.path).tensors.at("blk.0.ffn_up.scale"))[0]);
        std::vector<double> values = Values(tensor);
        for (double& value : values) value *= factor;
        tensor = FloatTensor(tensor.dtype, tensor.shape, values);
      }
      CHECK((ours.at(key).shape == tensor.shape && SameBytes(ours.at(key), tensor)));
    }
    CHECK(Inspect(checkpoint).empty());
  }
}

TEST_CASE("quantizing and converting give the libraries' own tensors") {
  const auto folder = testing::Vectors("checkpoints");
  if (!folder) return;
  const ScratchFolder scratch;
  const auto check_same = [](const fs::path& ours, const fs::path& theirs) {
    const TensorMap expected = ReadTensors(theirs).tensors;
    for (const auto& [name, tensor] : ReadTensors(ours).tensors) {
      const std::string which = ours.string() + " " + name;
      INFO(which);
      CHECK((Describe(tensor) == Describe(expected.at(name)) &&
             SameBytes(tensor, expected.at(name))));
    }
  };
  for (const auto& [name, recipe, convention] :
       {std::tuple{"compressed_tensors_mxfp4", "mx_ct", "compressed-tensors"},
        {"compressed_tensors_nvfp4", "nv_ct", "compressed-tensors"},
        {"modelopt_nvfp4", "nv_modelopt", "modelopt"}}) {
    QuantizeCheckpoint(OpenCheckpoint(*folder / "source_bf16.safetensors"), scratch / name,
                       {&FindConvention(convention), &FindRecipe(recipe)});
    check_same(scratch / name, *folder / name);
  }
  Convert(*folder / "modelopt_nvfp4", scratch / "m.gguf", "gguf");
  const TensorMap ours = ReadTensors(scratch / "m.gguf").tensors;
  const TensorMap theirs = ReadTensors(*folder / "gguf/model.gguf").tensors;
  for (const std::string part : {".weight", ".weight_scale", ".scale"}) {
    CHECK(
        SameBytes(ours.at("model.layers.0.mlp.up_proj" + part), theirs.at("blk.0.ffn_up" + part)));
  }
  Convert(scratch / "m.gguf", scratch / "back", "modelopt");
  check_same(scratch / "back", *folder / "modelopt_nvfp4");
  Convert(*folder / "gpt_oss_mxfp4", scratch / "oss.gguf", "gguf");
  Convert(scratch / "oss.gguf", scratch / "oss", "gpt-oss");
  check_same(scratch / "oss", *folder / "gpt_oss_mxfp4");
}

TEST_CASE("a model keeps its shards, its other files and its plain layers") {
  const Model model;
  const Checkpoint checkpoint = OpenCheckpoint(model.Quantized("nv", "nv_modelopt"));
  std::map<std::string, std::string> types;
  for (const Weight& weight : checkpoint.weights) types[LayerName(weight.name)] = weight.type;
  CHECK((types == decltype(types){{"m.embed_tokens", "BF16"},
                                  {"m.norm", "BF16"},
                                  {"m.ragged", "BF16"},
                                  {"m.gate_proj", "nvfp4"},
                                  {"m.up_proj", "nvfp4"}}));
  CHECK(checkpoint.files.size() == 2);
  CHECK(checkpoint.config.quant_method == "modelopt");
  CHECK(Contents(model / "nv/tokenizer.json") == "{}");
  CHECK_CONTAINS(Contents(model / "nv/config.json"), " Infinity\n");
  CHECK_CONTAINS(Contents(model / "nv/config.json"), R"("a": "NaN")");
  CHECK_CONTAINS(Contents(model / "nv/hf_quant_config.json"), "m.ragged");
  CHECK(Inspect(checkpoint).empty());

  DequantizeCheckpoint(checkpoint, model / "back/", DType::kF32);
  CHECK((AllValues(model / "back") == AllValues(model / "nv")));
  CHECK(OpenCheckpoint(model / "back").config.quant_method.empty());
}

TEST_CASE("MXFP4 goes through every convention and keeps every value") {
  const Model model;
  fs::path current = model.Quantized("start", "mx_ct");
  const auto expected = AllValues(current);
  int step = 0;
  for (const char* to :
       {"quark", "gguf", "modelopt", "compressed-tensors", "gguf", "quark", "quark"}) {
    INFO(std::string(to));
    const fs::path next = model / std::to_string(++step);
    CHECK(Convert(current, next, to).losses.value().empty());
    CHECK((AllValues(next) == expected));
    CHECK(DefectIds(next).empty());
    current = next;
  }
}

TEST_CASE("convert says what it lost, and requantizes only when asked") {
  const Model model;
  const fs::path nv = model.Quantized("nv", "nv_modelopt");
  const Outcome inverted = Convert(nv, model / "ct", "compressed-tensors");
  CHECK(inverted.lossless);
  CHECK_CONTAINS(inverted.notes.at(0), "became a divisor");
  CHECK_FALSE(Convert(nv, model / "lone.safetensors", "modelopt").lossless);
  const TensorMap before = ReadTensors(nv).tensors;
  const TensorMap after = ReadTensors(model / "ct").tensors;
  CHECK(SameBytes(before.at("m.up_proj.weight"), after.at("m.up_proj.weight_packed")));
  CHECK(Values(after.at("m.up_proj.weight_global_scale"))[0] ==
        1 / static_cast<float>(Values(before.at("m.up_proj.weight_scale_2"))[0]));

  const Outcome requantized =
      ConvertCheckpoint(OpenCheckpoint(nv), model / "quark",
                        {.convention = &FindConvention("quark"), .format = kMxfp4});
  CHECK_FALSE(requantized.lossless);
  CHECK_CONTAINS(requantized.losses->at(0), "requantizing changed the values by 1");
  const Tensor values = LoadValues(OpenCheckpoint(nv).weights.back());
  CHECK(SameBytes(ReadTensors(model / "quark").tensors.at("m.up_proj.weight"),
                  Quantize(values, FindRecipe("mx_aiter_even")).codes));

  // Scales 2^60 apart do not fit e4m3.
  const fs::path wide = model.Changed(
      model / "quark", [](TensorMap& t) { SetByte(t["m.up_proj.weight_scale"], 0, 60); });
  CHECK_CONTAINS(ErrorOf([&] { Convert(wide, model / "x", "modelopt"); }), "--requantize");
  CHECK_FALSE(fs::exists(model / "x"));
  CHECK_FALSE(Convert(wide, model / "again", "modelopt", true).lossless);
  const fs::path awq = model.Changed(
      nv, [](TensorMap& t) { t["m.up_proj.pre_quant_scale"] = Gaussian(DType::kF32, {128}); });
  CHECK_CONTAINS(ErrorOf([&] { Convert(awq, model / "x", "gguf"); }), "AWQ");
  CHECK_CONTAINS(ErrorOf([&] { Convert(model / "floats", model / "x", "quark"); }),
                 "give a recipe");
}

TEST_CASE("a job that is stopped or refused leaves nothing, and changes no input") {
  const Model model;
  const Checkpoint source = OpenCheckpoint(model.Quantized("nv", "nv_ct"));
  const ConversionOptions options{&FindConvention("modelopt")};
  const auto stop = [](std::string_view stage, double done) {
    if (stage == "writing" && done > 0.7) throw std::runtime_error("stopped");
  };
  for (const char* name : {"out", "out.safetensors"}) {
    CHECK(ErrorOf([&] { ConvertCheckpoint(source, model / name, options, stop); }) == "stopped");
    const FileSizeLimit limit(3000);
    CHECK_CONTAINS(ErrorOf([&] { ConvertCheckpoint(source, model / name, options); }),
                   "cannot write");
  }
  CHECK(std::distance(fs::directory_iterator(model / ""), {}) == 2);
  CHECK_CONTAINS(ErrorOf([&] { ConvertCheckpoint(source, model / "nv/", options); }),
                 "also an input");
  CHECK_CONTAINS(ErrorOf([&] { DequantizeCheckpoint(source, source.files[1], DType::kF32); }),
                 "also an input");
  CHECK_CONTAINS(ErrorOf([&] { ConvertCheckpoint(source, model / "floats", options); }),
                 "not an empty folder");
}

TEST_CASE("a quantized file records enough to be dequantized, under every recipe and layout") {
  const ScratchFolder folder;
  const Tensor x = Gaussian(DType::kBf16, {128, 256});
  WriteTensors(folder / "x.safetensors", {{{"x", x}, {"bias", Gaussian(DType::kF32, {32})}}});
  const Checkpoint source = OpenCheckpoint(folder / "x.safetensors");
  size_t turn = 0;
  for (const Recipe& recipe : Recipes()) {
    const Layout& layout = Layouts()[turn++ % Layouts().size()];
    INFO(recipe.name, " ", layout.name);
    const bool of_data = layout.use == LayoutUse::kData;
    QuantizeCheckpoint(source, folder / "q",
                       {.recipe = &recipe,
                        .scale_layout = of_data ? nullptr : &layout,
                        .data_layout = of_data ? &layout : nullptr});
    const Quantized expected = Quantize(x, recipe);
    CHECK(SameBytes(ReadTensors(folder / "q").tensors.at(of_data ? "x" : "x_scale"),
                    ToLayout(of_data ? expected.codes : expected.scales, layout)));
    CHECK((AllValues(folder / "q").at("x") == Values(Dequantize(expected))));
    RelayoutCheckpoint(OpenCheckpoint(folder / "q"), folder / "plain",
                       {.to = &FindLayout("linear")});
    const TensorMap plain = ReadTensors(folder / "plain").tensors;
    CHECK((SameBytes(plain.at("x"), expected.codes) &&
           plain.at("x_scale").shape == expected.scales.shape));
    CHECK(plain.size() == (expected.global ? 4 : 3));
  }
}

TEST_CASE("a weight larger than one part gives the same bytes as in one piece") {
  const ScratchFolder folder;
  const Tensor x = RandomBytes(DType::kF16, {3, 700, 2048});
  WriteTensors(folder / "x", {{{"x", x}}});
  const Recipe& recipe = FindRecipe("nv_vllm");
  const Outcome outcome =
      QuantizeCheckpoint(OpenCheckpoint(folder / "x"), folder / "q", {.recipe = &recipe});
  CHECK_CONTAINS(outcome.warnings.at(0), "NaN or infinity");
  DequantizeCheckpoint(OpenCheckpoint(folder / "q"), folder / "d", DType::kBf16);
  CHECK(SameBytes(ReadTensors(folder / "d").tensors.at("x"),
                  Dequantize(Quantize(x, recipe), DType::kBf16)));
}

TEST_CASE("the experts of gpt-oss are transposed on their way to MXFP4 and back") {
  const ScratchFolder folder;
  const Tensor experts = Gaussian(DType::kBf16, {2, 64, 6});
  WriteTensors(folder / "model.safetensors",
               {{{"mlp.experts.down_proj", experts},
                 {"attn.o_proj.weight", Gaussian(DType::kBf16, {4, 64})}}});
  WriteTextFile(folder / "config.json", R"({"model_type": "gpt_oss"})");
  const Recipe& recipe = FindRecipe("mx_triton_up");
  QuantizeCheckpoint(OpenCheckpoint(folder.path()), folder / "q",
                     {&FindConvention("gpt-oss"), &recipe});
  const Quantized expected = Quantize(Transposed(experts), recipe);
  const TensorMap stored = ReadTensors(folder / "q").tensors;
  CHECK(stored.at("mlp.experts.down_proj_blocks").shape == Shape{2, 6, 2, 16});
  CHECK(SameBytes(stored.at("mlp.experts.down_proj_blocks"), expected.codes));
  CHECK(stored.at("attn.o_proj.weight").dtype == DType::kBf16);
  DequantizeCheckpoint(OpenCheckpoint(folder / "q"), folder / "back/", DType::kF32);
  CHECK(SameBytes(ReadTensors(folder / "back").tensors.at("mlp.experts.down_proj"),
                  Transposed(Dequantize(expected))));
}

TEST_CASE("an INT4 layer is not taken for FP4, and stops a conversion") {
  const Model model;
  const fs::path mixed = model.Changed(model.Quantized("mx", "mx_ct"), [](TensorMap& t) {
    t["int4.weight_packed"] = RandomBytes(DType::kI32, {4, 16});
    t["int4.weight_scale"] = Gaussian(DType::kBf16, {4, 1});
  });
  CHECK(DefectIds(mixed).empty());
  const std::string report = InspectionText(OpenCheckpoint(mixed), {});
  CHECK_CONTAINS(report, "the scheme of int4.weight_packed");
  CHECK(report.find("no problems") == std::string::npos);
  CHECK_CONTAINS(ErrorOf([&] { Convert(mixed, model / "out", "quark"); }), "int4.weight_packed");
}

TEST_CASE("experts keep a global scale each") {
  const Model model;
  Quantized q = Quantize(Gaussian(DType::kF32, {3, 4, 64}), FindRecipe("nv_triton"));
  q.global = {.per_matrix = {0.5, 0.25, 0.125}};
  WriteTensors(model / "e",
               {{{"e.weight", q.codes},
                 {"e.weight_scale", q.scales},
                 {"e.weight_scale_2", CopyTensor(DType::kF32, {3}, q.global->per_matrix)}}});
  Convert(model / "e", model / "e.gguf", "gguf");
  CHECK_CONTAINS(ErrorOf([&] { Convert(model / "e.gguf", model / "ct", "compressed-tensors"); }),
                 "stack of experts");
  Convert(model / "e.gguf", model / "back.safetensors", "modelopt");
  DequantizeCheckpoint(OpenCheckpoint(model / "back.safetensors"), model / "d", DType::kF32);
  q.decoder = Decoder::kModelOpt;
  CHECK(SameBytes(ReadTensors(model / "d").tensors.at("e.weight"), Dequantize(q)));
}

TEST_CASE("relayout takes flat bytes, batches and the 6-D view") {
  const ScratchFolder folder;
  const Tensor scales = RandomBytes(DType::kU8, {2, 130, 7});
  const Layout& blocked = FindLayout("blocked_128x4");
  const Layout& aiter = FindLayout("aiter_scale");
  WriteTensors(folder / "in",
               {{{"flat", Reinterpret(ToLayout(scales, blocked), DType::kU8, {4096})},
                 {"view", ToSixDimensionalView(scales)}}});
  const Checkpoint source = OpenCheckpoint(folder / "in");
  RelayoutCheckpoint(source, folder / "out", {&blocked, &aiter, Shape{130, 7}});
  const TensorMap moved = ReadTensors(folder / "out").tensors;
  for (const char* name : {"flat", "view"})
    CHECK(SameBytes(moved.at(name), ToLayout(scales, aiter)));
  CHECK_CONTAINS(ErrorOf([&] { RelayoutCheckpoint(source, folder / "out", {&blocked}); }),
                 "--shape");
  CHECK_CONTAINS(ErrorOf([&] {
                   RelayoutCheckpoint(source, folder / "out", {&blocked, nullptr, Shape{130, 9}});
                 }),
                 "3072 items");
}

TEST_CASE("relayout gives a large tensor, which it moves in pieces, the same bytes") {
  const ScratchFolder folder;
  const Layout& blocked = FindLayout("blocked_128x4");
  // Two bands and a rest; padding; more matrices than one piece holds.
  for (const Shape& shape : {Shape{2, 2336, 1024}, Shape{8201, 261}, Shape{3, 25, 128, 256}}) {
    const Tensor matrix = RandomBytes(DType::kU8, shape);
    WriteTensors(folder / "in", {{{"x", matrix}}});
    RelayoutCheckpoint(OpenCheckpoint(folder / "in"), folder / "blocked", {.to = &blocked});
    for (const Layout& layout : Layouts()) {
      if (!Fits(layout, shape.end()[-2], shape.back())) continue;
      INFO(layout.name, " ", ToString(shape));
      RelayoutCheckpoint(OpenCheckpoint(folder / "blocked"), folder / "out", {.to = &layout});
      CHECK(SameBytes(ReadTensors(folder / "out").tensors.at("x"), ToLayout(matrix, layout)));
      RelayoutCheckpoint(OpenCheckpoint(folder / "out"), folder / "back", {.from = &layout});
      CHECK(SameBytes(ReadTensors(folder / "back").tensors.at("x"), matrix));
    }
  }
}

}  // namespace
}  // namespace fpemu
