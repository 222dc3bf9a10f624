#include "fpemu/formats/checkpoint/inspection.h"

#include "toy_model.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;
using testing::ErrorOf;
using testing::ScratchFolder;

TEST_CASE("inspect finds each fault, and only that one") {
  using Ids = std::set<std::string>;
  const Model model;
  const auto scalar = [](double value) { return FloatTensor(DType::kF32, {}, {value}); };
  for (const auto& [recipe, suffix] :
       {std::pair{"nv_modelopt", ".weight_scale_2"}, {"nv_ct", ".weight_global_scale"}}) {
    const fs::path good = model.Quantized(recipe, recipe);
    const std::string up = std::string("m.up_proj") + suffix;
    const std::string gate = std::string("m.gate_proj") + suffix;
    const auto ids = [&](const std::function<void(TensorMap&)>& change) {
      return DefectIds(model.Changed(good, change));
    };
    CHECK(ids([](TensorMap&) {}).empty());
    CHECK(ids([](TensorMap& t) { SetByte(t["m.up_proj.weight_scale"], 5, 0x7F); }) ==
          Ids{"nan-scale"});
    CHECK(ids([](TensorMap& t) { SetByte(t["m.up_proj.weight_scale"], 5, 0xB8); }) ==
          Ids{"negative-scale"});
    CHECK(ids([&](TensorMap& t) { t[up] = t[gate] = scalar(1 / Values(t[up])[0]); }) ==
          Ids{"inverted-global-scale"});
    CHECK(ids([&](TensorMap& t) { t[up] = scalar(1.01 * Values(t[up])[0]); }) ==
          Ids{"fused-scale"});
    CHECK(ids([&](TensorMap& t) { t[up] = t[gate] = scalar(0); }) == Ids{"bad-global-scale"});
    CHECK(ids([](TensorMap& t) { t.erase("m.up_proj.weight_scale"); }) == Ids{"broken-weight"});
    CHECK(ids([](TensorMap& t) {
            t["m.up_proj.weight_scale"] = RandomBytes(DType::kE4M3, {128, 8});
          }) == Ids{"broken-weight"});
    CHECK_CONTAINS(ErrorOf([&] { Convert(model / "changed.safetensors", model / "x", "gguf"); }),
                   "swizzled");
  }
  CHECK(DefectIds(model.Quantized("clipped", "nv_modelopt", {.amax = 0.2F})) ==
        Ids{"saturated-scale"});
  fs::copy_file(model / "nv_ct/config.json", model / "nv_modelopt/config.json",
                fs::copy_options::overwrite_existing);
  CHECK(DefectIds(model / "nv_modelopt") == Ids{"config-mismatch"});
  const fs::path mx = model.Quantized("mx", "mx_aiter_even");
  CHECK(DefectIds(model.Changed(mx, [](TensorMap& t) {
          SetByte(t["m.up_proj.weight_scale"], 5, 255);
        })) == Ids{"nan-scale"});
  CHECK(DefectIds(model.Changed(mx, [](TensorMap& t) {
          SetByte(t["m.up_proj.weight_scale"], 5, 254);
        })) == Ids{"saturated-scale"});
}

TEST_CASE(
    "uniform weights, nearly half of whose blocks have the top scale, are not called saturated") {
  const ScratchFolder folder;
  std::vector<double> values = Values(RandomBytes(DType::kI16, {256, 256}));
  for (double& value : values) value /= 1e6;
  WriteTensors(folder / "x", {{{"x", FloatTensor(DType::kBf16, {256, 256}, values)}}});
  QuantizeCheckpoint(OpenCheckpoint(folder / "x"), folder / "q",
                     {.recipe = &FindRecipe("nv_modelopt")});
  CHECK(DefectIds(folder / "q").empty());
}

}  // namespace
}  // namespace fpemu
