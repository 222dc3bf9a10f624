// The tuned engine against the scalar reference, bit for bit, on every SIMD target.
#include <hwy/targets.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "cases.h"
#include "cpu/fp4/amx.h"
#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"

#include "testing.h"

namespace fpemu {
namespace {

void CheckEveryTarget(const Case& input) {
  const Problem problem = Resolve(input);
  const Arithmetic arithmetic = ArithmeticOf(input);
  const Tensor expected = Emulate(problem, arithmetic, *MakeReferenceEngine());
  std::string about = ToString({problem.batch, problem.m, problem.n, problem.k});
  for (const auto& [name, value] : input.settings.values())
    about.append(" ").append(name).append("=").append(value);
  const int threads = omp_get_max_threads();
  static int turn = 0;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    omp_set_num_threads(1 + ++turn % 7 % 3);
    const Tensor out = Emulate(problem, arithmetic, *MakeCpuEngine());
    const auto difference = std::ranges::mismatch(out.bytes(), expected.bytes());
    const int64_t first = (difference.in1 - out.bytes().begin()) / out.item_bytes();
    CHECK_MESSAGE(first == out.items(), about, " on ", std::string(hwy::TargetName(target)));
  }
  hwy::SetSupportedTargetsForTest(0);
  omp_set_num_threads(threads);
}

void CheckUnits(std::initializer_list<const char*> units, const char* a, const char* b, int rounds,
                const Metadata& more = {}) {
  std::mt19937 random(std::string_view(a).size() * 100 + units.size());
  for (const char* unit : units) {
    for (const Profile& profile : Profiles()) {
      for (int i = 0; i < rounds; ++i) {
        CheckEveryTarget(
            RandomCase(Settings(more).Set("unit", unit).Set("a_format", a).Set("b_format", b),
                       profile.name, random));
      }
    }
  }
}

TEST_CASE("FP4 under algorithm G and as the exact sum") {
  for (const char* format : {"nvfp4", "mxfp4", "mxfp4_block16"})
    CheckUnits({"blackwell", "exact", "b300"}, format, format, 8);
  CheckUnits({"exact"}, "nvfp4", "mxfp4", 2);
}

TEST_CASE("16-bit and 32-bit formats on every unit") {
  CheckUnits({"exact", "fp32", "volta", "ada", "hopper", "cdna3"}, "f16", "f16", 2);
  CheckUnits({"exact", "fp32", "ampere", "hopper", "cdna3"}, "bf16", "bf16", 3);
  CheckUnits({"exact", "ampere", "hopper", "cdna3"}, "tf32", "tf32", 1);
  CheckUnits({"exact", "fp32"}, "f32", "f32", 2);
  CheckUnits({"hopper", "ampere"}, "f16", "f16", 1, {{"k_width", "32"}});
  CheckUnits({"hopper", "hopper_mma_k8"}, "f16", "f16", 1, {{"k_residue", "64"}});
}

TEST_CASE("FP8 and FP6 on every unit") {
  CheckUnits({"exact", "ada", "hopper", "blackwell", "hopper_mma"}, "e4m3", "e5m2", 2);
  CheckUnits({"cdna3"}, "e5m2fnuz", "e4m3fnuz", 4);
  CheckUnits({"exact", "fp32", "blackwell"}, "mxfp8_e5m2", "mxfp4", 1);
  CheckUnits({"blackwell"}, "mxfp6_e2m3", "mxfp6_e3m2", 1);
}

TEST_CASE("RDNA4 in both sizes of wave") {
  for (const char* format : {"f16", "bf16", "mxfp4"})
    CheckUnits({"rdna4", "rdna4_wave64"}, format, format, 2);
  CheckUnits({"rdna4", "rdna4_wave64"}, "e4m3", "e5m2", 2);
  // Products far below the range of f32, beside ordinary ones and on their own.
  std::mt19937 random(19);
  const auto factors = [&](const Shape& shape, int highest) {
    std::vector<uint16_t> codes(ItemCount(shape));
    for (uint16_t& code : codes) code = random() % (highest << 7) | (random() & 0x8000);
    return CopyTensor(DType::kBf16, shape, codes);
  };
  for (const int highest : {60, 100, 150, 180}) {
    CheckEveryTarget({{{"a", factors({9, 20}, highest)},
                       {"b", factors({37, 20}, highest)},
                       {"acc", RandomFloats({9, 37}, -149, highest - 127, random)}},
                      Settings({{"unit", "rdna4"}, {"out_dtype", "f32"}})});
  }
}

TEST_CASE("infinities in every row, on every algorithm") {
  const std::vector<Metadata> uses = {
      {{"unit", "exact"}, {"a_format", "bf16"}},
      {{"unit", "fp32"}, {"a_format", "f32"}},
      {{"unit", "hopper"}, {"a_format", "bf16"}},
      {{"unit", "hopper"}, {"a_format", "f16"}, {"acc_dtype", "f16"}},
      {{"unit", "hopper"}, {"a_format", "e5m2"}},
      {{"unit", "hopper_mma"}, {"a_format", "e5m2"}},
      {{"unit", "hopper_mma"}, {"a_format", "e5m2"}, {"acc_dtype", "f16"}},
      {{"unit", "cdna3"}, {"a_format", "bf16"}},
      {{"unit", "rdna4"}, {"a_format", "f16"}},
      {{"unit", "rdna4_wave64"}, {"a_format", "e5m2"}}};
  std::mt19937 random(23);
  for (const Metadata& use : uses) {
    for (const char* profile : {"gaussian", "adversarial"}) {
      for (const char* k_slice : {"160", "64"}) {
        Case input = MakeCase({1, 11, 37, 160}, profile, use);
        input.settings.Set("k_slice", k_slice);
        for (const char* operand : {"a", "b"}) {
          AddInfinities(input, operand, random);
          CheckEveryTarget(input);
        }
      }
    }
  }
}

TEST_CASE("e8m0 scales from one end of their range to the other, on every algorithm") {
  std::mt19937 random(29);
  for (const char* unit :
       {"exact", "fp32", "blackwell", "hopper", "cdna3", "rdna4", "rdna4_wave64"}) {
    for (const char* format : {"mxfp4", "mxfp8_e5m2"}) {
      // Sums that overflow, that are large, that are ordinary, and that are subnormal or vanish.
      for (const auto& [a, b] : {std::pair(254, 254), {250, 130}, {200, 70}, {60, 50}, {20, 110}}) {
        Case input = MakeCase({1, 9, 35, 160}, "gaussian",
                              {{"unit", unit}, {"a_format", format}, {"out_dtype", "f32"}});
        SpreadScales(input, "sfa", 0, a, random);
        SpreadScales(input, "sfb", 0, b, random);
        CheckEveryTarget(input);
        input.tensors["acc"] =
            RandomFloats({9, 35}, -149, std::clamp(a + b - 254, -140, 127), random);
        CheckEveryTarget(input);
      }
    }
  }
}

TEST_CASE("widened FP4 and f16 accumulators") {
  CheckUnits({"fp32", "volta", "hopper", "cdna3", "blackwell_mxf8f6f4"}, "mxfp4", "mxfp4", 1);
  CheckUnits({"exact", "hopper"}, "bf16", "nvfp4", 1);
  CheckUnits({"exact", "volta", "hopper"}, "f16", "f16", 2, {{"acc_dtype", "f16"}});
  CheckUnits({"ada", "blackwell", "hopper_mma"}, "e4m3", "e4m3", 2, {{"acc_dtype", "f16"}});
}

TEST_CASE("both sides of each condition of the FP4 fast path") {
  for (int turn = 0; turn < 46; ++turn) {
    const int spread = turn / 2;
    const int64_t m = turn % 2 == 0 ? 9 : 1;  // one row takes the vector kernel
    INFO("spread ", spread);
    // Within a step: narrow or wide, then alignment that cuts terms. Then from chunk to chunk: an
    // accumulator too large for the terms, or too fine for the scales.
    for (const char* unit : {"blackwell", "exact", "b300"}) {
      Case input = WithScales(m, "mxfp4_block16", 192,
                              [&](int64_t i) { return 120 + (i % 3 == 1 ? spread : 0); });
      input.settings.Set("unit", unit);
      CheckEveryTarget(input);
    }
    CheckEveryTarget(
        WithScales(m, "mxfp4", 1024, [&](int64_t i) { return 120 + (i < 16 ? spread : 0); }));
    CheckEveryTarget(WithScales(m, "mxfp4_block16", 544,
                                [&](int64_t i) { return 120 + (i < 32 ? 0 : spread); }));
    CheckEveryTarget(WithScales(
        m, "nvfp4", 192, [&](int64_t i) { return i % 3 == 1 ? 0x7E : 0x7E - 5 * spread - 15; }));
    // Around the ends of f32.
    CheckEveryTarget(WithScales(m, "mxfp4", 128, [&](int64_t i) { return 45 + spread + i % 2; }));
    CheckEveryTarget(WithScales(m, "mxfp4", 128, [&](int64_t i) { return 175 + spread + i % 2; }));
  }
}

TEST_CASE("the largest sums that the integer lanes must hold") {
  for (int low = 0x38; low <= 0x7E; low += 7) {
    const int64_t m = 9;
    Case input = WithScales(m, "nvfp4", 128, [&](int64_t i) { return i % 4 == 0 ? low : 0x7E; });
    for (const char* name : {"a", "b"}) {
      Tensor& codes = input.tensors.at(name);
      codes = CopyTensor(codes.dtype, codes.shape, std::vector<uint8_t>(codes.items(), 0x77));
    }
    CheckEveryTarget(input);
  }
  // Significands just below 2, on both sides of where sixteen products and C need more than 32
  // bits.
  const auto row = [](uint16_t code) {
    return CopyTensor(DType::kF16, {1, 64}, std::vector<uint16_t>(64, code));
  };
  for (const char* unit : {"hopper", "ampere", "cdna3"}) {
    for (const uint16_t code : {0x3FBF, 0x3FC0, 0x3FC1, 0x3FC2, 0x3FD0, 0x3FFF}) {
      CheckEveryTarget({{{"a", row(code)},
                         {"b", row(0x3FFF)},
                         {"acc", CopyTensor(DType::kF32, {1, 1}, std::vector{1.999F})}},
                        Settings({{"unit", unit}, {"out_dtype", "f32"}})});
    }
  }
}

TEST_CASE("FP4 step sums on both sides of what an f32 and an int32 hold") {
  std::mt19937 random(11);
  for (int high = 0x48; high < 0x7F; ++high) {
    // One small scale keeps the lowest bits of each sum alive, and all products have one sign.
    Case input = WithScales(9, "nvfp4", 256, [&](int64_t i) { return i % 4 == 0 ? 0x39 : high; });
    for (const char* name : {"a", "b"}) {
      Tensor& codes = input.tensors.at(name);
      std::vector<uint8_t> bytes(codes.items());
      for (uint8_t& pair : bytes) pair = random() % 4 == 0 ? 0x71 : 0x77;
      codes = CopyTensor(codes.dtype, codes.shape, bytes);
    }
    CheckEveryTarget(input);
  }
}

// Only the target with VNNI uses AMX.
bool RunsAmx() {
  const bool runs =
      hwy::SupportedAndGeneratedTargets().front() <= HWY_AVX3_DL && cpu::amx::Available();
  if (!runs) testing::Skip("no AMX");
  return runs;
}

// CheckEveryTarget on `blackwell` and `exact`. Returns the fewer squares that AMX summed for
// either.
int64_t SquaresInChecking(Case input) {
  int64_t fewest = std::numeric_limits<int64_t>::max();
  input.settings.Set("out_dtype", "f32");
  for (const char* unit : {"blackwell", "exact"}) {
    input.settings.Set("unit", unit);
    const int64_t before = cpu::amx::SquaresSummed();
    CheckEveryTarget(input);
    fewest = std::min(fewest, cpu::amx::SquaresSummed() - before);
  }
  return fewest;
}

TEST_CASE("AMX sums every square of ordinary FP4, and changes no bit of any other") {
  if (!RunsAmx()) return;
  std::mt19937 random(31);
  for (const char* format : {"nvfp4", "mxfp4", "mxfp4_block16"}) {
    // Two squares down, three across, and three chunks.
    CHECK(SquaresInChecking(MakeCase({1, 70, 77, 1120}, "gaussian", {{"a_format", format}})) == 18);
    for (const Profile& profile : Profiles()) {
      const std::string name(profile.name);
      CAPTURE(name);
      Case input = MakeCase({2, 33, 40, 1632}, name, {{"a_format", format}});
      SquaresInChecking(input);
      input.settings.Set("k_slice", "608").Set("k_ways", "2");
      input.tensors["acc"] = RandomFloats({33, 40}, -10, 15, random);
      SquaresInChecking(input);
      SquaresInChecking(MakeCase({1, 32, 33, 576}, name,
                                 {{"a_format", format},
                                  {"a_layout", "transposed"},
                                  {"b_layout", "transposed"},
                                  {"sfb_layout", "blocked_128x4"}}));
    }
  }
}

TEST_CASE("both sides of each condition of AMX") {
  if (!RunsAmx()) return;
  std::mt19937 random(37);
  // Whether AMX took part. Most products are large and of one sign, and a few keep low bits alive.
  const auto check = [&](const char* format, int64_t k, const std::function<int(int64_t)>& scale) {
    Case input = WithScales(32, format, k, scale);
    for (const char* name : {"a", "b"}) {
      Tensor& codes = input.tensors.at(name);
      std::vector<uint8_t> bytes(codes.items());
      for (uint8_t& pair : bytes) pair = random() % 4 == 0 ? 0x71 : 0x77;
      codes = CopyTensor(codes.dtype, codes.shape, bytes);
    }
    return SquaresInChecking(input) > 0;
  };
  std::set<bool> spreads, chunks, lowest, highest;
  for (int i = 0; i < 32; ++i) {
    CAPTURE(i);
    // Sums that f32 holds for all of K, for a chunk, for a step, and not at all.
    spreads.insert(check("nvfp4", 1088, [&](int64_t j) { return j % 4 == 0 ? 0x39 : 0x31 + i; }));
    // An accumulator that is too large for a later chunk's terms, or too fine for its scales.
    chunks.insert(
        check("mxfp4", 1024, [&](int64_t j) { return 120 + (j / 16 == i % 2 ? i / 2 : 0); }));
    // AMX flushes subnormals, and overflows where the doubles of `exact` do not.
    lowest.insert(check("mxfp4", 128, [&](int64_t j) { return 50 + i + j % 2; }));
    highest.insert(check("mxfp4", 128, [&](int64_t j) { return 170 + i + j % 2; }));
  }
  CHECK(chunks.contains(true));
  for (const std::set<bool>& sides : {spreads, lowest, highest}) CHECK(sides.size() == 2);
}

TEST_CASE("a step of zeros leaves a small accumulator alone beside large factors") {
  std::mt19937 random(7);
  const Tensor zeros = CopyTensor(DType::kF32, {5, 16}, std::vector<float>(80));
  for (int highest = 20; highest < 70; highest += 2) {
    CheckEveryTarget({{{"a", zeros},
                       {"b", RandomFloats({19, 16}, highest - 1, highest, random)},
                       {"acc", RandomFloats({5, 19}, -70, -66, random)}},
                      Settings({{"unit", "hopper"}, {"a_format", "tf32"}, {"b_format", "tf32"}})});
  }
}

TEST_CASE("both sides of the exponent range of the float kernels") {
  std::mt19937 random(3);
  for (const int centre : {-70, -64, -52, -37, -35, -33, 47, 48, 50, 53, 62, 64}) {
    for (const char* unit : {"hopper", "cdna3", "exact"}) {
      CheckEveryTarget({{{"a", RandomFloats({5, 40}, centre - 2, centre + 2, random)},
                         {"b", RandomFloats({19, 40}, centre - 2, centre + 2, random)}},
                        Settings({{"unit", unit}, {"a_format", "tf32"}, {"b_format", "tf32"}})});
    }
  }
}

TEST_CASE("products of either sign on the grid, just off it, far below it and zero") {
  std::mt19937 random(13);
  const auto factors = [&](const Shape& shape, int highest, int spread) {
    std::vector<float> values(ItemCount(shape));
    for (float& value : values) {
      constexpr float kSignificands[] = {0, 1, 1, 1.5F, 1 + 0x1p-10F, 2 - 0x1p-10F};
      const int exponent = highest - static_cast<int>(random() % spread);
      value = std::ldexp(kSignificands[random() % 6], exponent) * (random() % 2 == 0 ? 1 : -1);
    }
    return CopyTensor(DType::kF32, shape, values);
  };
  for (const char* unit : {"hopper", "ampere"}) {
    for (const int highest : {-30, 0, 49}) {
      for (const int spread : {1, 5, 16, 30, 90}) {
        CheckEveryTarget({{{"a", factors({21, 280}, highest, spread)},
                           {"b", factors({37, 280}, highest, spread)},
                           {"acc", factors({21, 37}, 2 * highest, spread)}},
                          Settings({{"unit", unit}, {"a_format", "tf32"}, {"b_format", "tf32"}})});
      }
    }
  }
}

TEST_CASE("step sums of more than 32 bits, of either sign") {
  std::mt19937 random(17);
  // Each row has one sign, and e4m3 significands of 1.75 or 1.875.
  const auto rows = [&](int64_t count) {
    std::vector<uint8_t> codes(count * 96);
    for (size_t i = 0; i < codes.size(); ++i) codes[i] = i / 96 % 2 << 7 | (0x3E + random() % 2);
    return CopyTensor(DType::kE4M3, {count, 96}, codes);
  };
  CheckEveryTarget(
      {{{"a", rows(9)}, {"b", rows(20)}, {"acc", RandomFloats({9, 20}, -9, 1, random)}},
       Settings({{"unit", "blackwell"}, {"out_dtype", "f32"}})});
}

TEST_CASE("many blocks and preshuffled data") {
  const Settings settings({{"a_recipe", "mx_aiter_even"},
                           {"b_layout", "aiter_data_16x16"},
                           {"sfb_layout", "aiter_scale"},
                           {"unit", "blackwell"}});
  CheckEveryTarget(
      Generate({.m = 270, .n = 528, .k = 64, .profile = "outliers", .settings = settings}));
  CheckEveryTarget(
      Generate({.batch = 3,
                .m = 700,
                .n = 1,
                .k = 1088,
                .profile = "outliers",
                .settings = Settings({{"sfa_layout", "blocked_128x4"}, {"unit", "blackwell"}})}));
}

TEST_CASE("matrix-vector products") {
  for (const char* format : {"nvfp4", "mxfp4", "mxfp4_block16"}) {
    for (const Profile& profile : Profiles()) {
      for (uint64_t seed = 0; seed < 12; ++seed) {
        // With few rows, adversarial scales are often still narrow enough for the vector kernel.
        const Settings settings({{"a_format", format},
                                 {"unit", seed % 2 == 0 ? "blackwell" : "exact"},
                                 {"k_slice", seed % 3 == 0 ? "608" : "none"},
                                 {"k_ways", seed % 3 == 0 ? "2" : "none"}});
        CheckEveryTarget(Generate({.m = seed < 2 ? 37 : 2,
                                   .n = 1,
                                   .k = 1632,
                                   .profile = std::string(profile.name),
                                   .seed = seed,
                                   .settings = settings}));
      }
    }
  }
}

TEST_CASE("the epilogue on every kind of value") {
  std::mt19937 random(5);
  const Tensor one = CopyTensor(DType::kF32, {1, 1}, std::vector{1.0F});
  for (const char* dtype : {"f32", "f16", "bf16"}) {
    for (const char* activation : {"silu", "silu_clamped", "swiglu_oai"}) {
      for (const char* rounding : {"nearest", "zero"}) {
        const Settings cast({{"out_dtype", dtype}, {"out_rounding", rounding}});
        const Settings settings = Settings(cast).Set("activation", activation);
        const auto values = [&](int lowest, int highest) {
          return RandomFloats({2000, 1}, lowest, highest, random);
        };
        CheckEveryTarget({{{"a", one}, {"b1", values(-8, 9)}, {"b2", values(-20, 12)}}, settings});
        CheckEveryTarget(
            {{{"a", one}, {"b1", values(-150, 131)}, {"b2", values(-150, 131)}}, settings});
        // Values with two more bits than f16 has, so that many are ties.
        std::vector<uint32_t> near_ties(4000);
        for (uint32_t& bits : near_ties) bits = random() & 0xFFFFF800;
        CheckEveryTarget(
            {{{"a", one}, {"b", CopyTensor(DType::kF32, {4000, 1}, near_ties)}}, cast});
      }
    }
  }
}

}  // namespace
}  // namespace fpemu
