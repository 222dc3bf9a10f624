#include "cases.h"

#include <cmath>
#include <filesystem>
#include <map>

#include "fpemu/emu/random.h"
#include "fpemu/formats/error.h"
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

}  // namespace

Case MakeCase(const Shape& sizes, const std::string& profile, const Metadata& settings, bool dual) {
  return Generate({sizes[0], sizes[1], sizes[2], sizes[3], profile, 7, dual, Settings(settings)});
}

void AddFloats(Case& input, const std::string& name, const Shape& shape, float size) {
  Random random(input.tensors.size(), 0);
  std::vector<float> values(ItemCount(shape));
  for (float& value : values) value = static_cast<float>(random.Uniform() - 0.25) * size;
  input.tensors[name] = CopyTensor(DType::kF32, shape, values);
}

std::string Difference(const Tensor& got, const Tensor& expected) {
  if (Describe(got) != Describe(expected)) return Describe(got) + " for " + Describe(expected);
  const int bytes = got.item_bytes();
  int64_t count = 0;
  std::string first;
  for (int64_t i = 0, items = got.items(); i < items; ++i) {
    const uint32_t x = LoadItem(got.data + i * bytes, bytes);
    const uint32_t y = LoadItem(expected.data + i * bytes, bytes);
    if (x == y || ++count > 3) continue;
    first +=
        fmt::format(" ({}, {}): {:x} for {:x}", i / got.shape.back(), i % got.shape.back(), x, y);
  }
  return count == 0 ? "" : fmt::format("{} of {} differ:{}", count, Describe(got), first);
}

Tensor RandomFloats(const Shape& shape, int lowest, int highest, std::mt19937& random) {
  std::vector<float> values(ItemCount(shape));
  for (float& value : values) {
    const auto exponent = static_cast<int>(lowest + random() % (highest - lowest + 1));
    value = std::ldexp(static_cast<float>(static_cast<int32_t>(random())), exponent - 31);
  }
  return CopyTensor(DType::kF32, shape, values);
}

Case RandomCase(const Settings& settings, std::string_view profile, std::mt19937& random) {
  const auto pick = [&](std::initializer_list<const char*> values) {
    return values.begin()[random() % values.size()];
  };
  const auto up_to = [&](int most) { return 1 + static_cast<int64_t>(random() % most); };
  GenerateOptions options = {up_to(4) == 1 ? 2 : 1, up_to(21), up_to(40),     32 * up_to(20),
                             std::string(profile),  random(),  up_to(8) == 1, settings};
  const bool scaled = settings.Get(key::kBFormat).value().scaled();
  if (!scaled) options.k -= up_to(32) - 1;
  if (settings.Get(key::kAFormat) == kNvfp4 && settings.Get(key::kBFormat) == kNvfp4)
    options.k += 16 * (up_to(2) - 1);
  if (scaled)
    options.settings.Set("sfb_layout",
                         pick({"linear", "blocked_128x4", "aiter_scale", "transposed"}));
  options.settings.Set("b_layout", pick({"linear", "linear", "transposed"}));
  Case input = Generate(options);
  input.settings.Set("out_dtype", pick({"f32", "f32", "f32", "f32", "f16", "bf16"}));
  if (up_to(3) == 1) {
    input.settings.Set("k_slice", pick({"16", "96", "128", "576"}))
        .Set("k_ways", pick({"none", "2"}));
    if (up_to(4) == 1)
      input.settings.Set(pick({"partial_dtype", "total_dtype"}), pick({"f16", "bf16"}));
  }
  if (up_to(3) == 1 && !options.dual) {
    input.tensors["acc"] = RandomFloats({options.m, options.n}, up_to(3) == 1 ? -149 : -10,
                                        up_to(3) == 1 ? 128 : 15, random);
  }
  if (up_to(5) == 1) {
    input.tensors[options.dual ? "alpha1" : "alpha"] = RandomFloats({options.m, 1}, -8, 0, random);
    input.tensors["bias"] = RandomFloats({options.n}, -3, 3, random);
  }
  return input;
}

Case WithScales(int64_t m, const char* format, int64_t k,
                const std::function<int(int64_t block)>& scale_of) {
  Case input = Generate({.m = m,
                         .n = 33,
                         .k = k,
                         .profile = "adversarial",
                         .settings = Settings({{"a_format", format}, {"unit", "blackwell"}})});
  for (const char* name : {"sfa", "sfb"}) {
    Tensor& scales = input.tensors.at(name);
    std::vector<uint8_t> codes(scales.items());
    for (int64_t i = 0; i < scales.items(); ++i) codes[i] = scale_of(i % scales.shape[1]);
    scales = CopyTensor(scales.dtype, scales.shape, codes);
  }
  return input;
}

void AddInfinities(Case& input, const std::string& name, std::mt19937& random) {
  Tensor& tensor = input.tensors.at(name);
  const FloatFormat format = Info(tensor.dtype).format.value();
  const int64_t k = tensor.shape.back();
  const NewTensor copy(tensor.dtype, tensor.shape);
  std::ranges::copy(tensor.bytes(), copy.data);
  for (int64_t first = 0; first < tensor.items(); first += k) {
    StoreItem(copy.data + (first + random() % k) * tensor.item_bytes(), tensor.item_bytes(),
              OverflowCode(format, random() % 2 == 0));
  }
  tensor = copy.tensor;
}

void SpreadScales(Case& input, const std::string& name, int lowest, int highest,
                  std::mt19937& random) {
  Tensor& tensor = input.tensors.at(name);
  std::vector<uint8_t> codes(tensor.items());
  for (uint8_t& code : codes) code = lowest + random() % (highest - lowest + 1);
  tensor = CopyTensor(tensor.dtype, tensor.shape, codes);
}

void CheckVectors(const std::string& name, std::initializer_list<Engine*> engines) {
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
      for (Engine* engine : engines) {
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

}  // namespace fpemu
