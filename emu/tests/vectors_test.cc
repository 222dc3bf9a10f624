// Outputs of real GPUs and of the published model, through the unit table and both CPU engines.
#include <filesystem>
#include <map>

#include "fpemu/emu/engine.h"
#include "fpemu/formats/safetensors.h"
#include "testing.h"

namespace fpemu {
namespace {

std::vector<std::string> UnitsOf(const std::string& file) {
  const std::map<std::string, std::vector<std::string>> by_prefix = {
      {"v100", {"volta"}},
      {"a100", {"ampere"}},
      {"h100", {"hopper"}},
      {"b200", {"blackwell"}},
      {"rtx5070ti", {"sm120"}},
      {"mxf4", {"blackwell", "sm120"}},
      {"nvf4", {"blackwell", "sm120"}},
      {"mxf8f6f4", {"blackwell_mxf8f6f4"}}};
  const std::string prefix = file.substr(0, file.find('_'));
  std::vector<std::string> units =
      by_prefix.contains(prefix) ? by_prefix.at(prefix) : std::vector{prefix};
  if (file.ends_with("_mmasync")) units[0] += "_mma";
  return units;
}

std::string FormatOf(const Metadata& about, const std::string& key) {
  const std::string& type = about.at(key);
  if (!about.contains("block")) return type;
  if (about.at("scale_type") == "ue4m3") return "nvfp4";
  if (type == "e2m1") return about.at("block") == "16" ? "mxfp4_block16" : "mxfp4";
  return (type == "e4m3" || type == "e5m2" ? "mxfp8_" : "mxfp6_") + type;
}

void CheckFolder(const std::string& name) {
  const auto folder = testing::Vectors("matrix-units/" + name);
  if (!folder) return;
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(*folder)) {
    if (entry.path().extension() != ".safetensors") continue;
    const std::string stem = entry.path().stem();
    const TensorFile file = ReadSafetensors(entry.path());
    Case input = {file.tensors};
    input.tensors["acc"] = file.tensors.at("c");
    input.settings.Set("a_format", FormatOf(file.metadata, "a_type"))
        .Set("b_format", FormatOf(file.metadata, "b_type"))
        .Set("acc_dtype", file.metadata.at("acc_type"));
    const Problem problem = Resolve(input);
    const Tensor& expected = file.tensors.at("d");
    const int bytes = expected.item_bytes();
    for (const std::string& unit : UnitsOf(stem)) {
      input.settings.Set("unit", unit);
      for (const auto& engine : {MakeReferenceEngine(), MakeCpuEngine()}) {
        const Tensor out = Emulate(problem, ArithmeticOf(input), *engine);
        REQUIRE(out.shape == expected.shape);
        int64_t wrong = 0;
        for (int64_t i = 0; i < out.items(); ++i) {
          uint32_t want = LoadItem(expected.data + i * bytes, bytes);
          // CDNA3's NaN payload is unknown.
          if (unit == "cdna3" && Unpack(kF32, want).kind == Kind::kNan) want = NanCode(kF32);
          wrong += LoadItem(out.data + i * bytes, bytes) != want;
        }
        CHECK_MESSAGE(wrong == 0, stem, " on ", unit);
      }
    }
    ++files;
  }
  CHECK(files >= 30);
}

TEST_CASE("every output captured from hardware is reproduced") { CheckFolder("hardware"); }
TEST_CASE("every output of the published model is reproduced") { CheckFolder("model"); }

}  // namespace
}  // namespace fpemu
