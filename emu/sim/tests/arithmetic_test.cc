#include <fmt/core.h>

#include <bit>
#include <cfenv>
#include <cmath>
#include <random>

#include "fpemu/formats/approximate.h"
#include "fpemu/formats/float_environment.h"
#include "harness.h"
#include "testing.h"

namespace fpemu::sim {
namespace {

uint32_t ResultOf(const std::string& body, bool fuses = true, int lane = 0) {
  Bench bench(32);
  const Outcome outcome = bench.Run(body + " st.global.u32 [%out], %r0;", fuses);
  REQUIRE_MESSAGE(!outcome.fault, body);
  return bench.out[lane];
}

TEST_CASE("single instructions give what the ISA defines") {
  const std::vector<std::pair<std::string, uint32_t>> cases = {
      {"mul.hi.s32 %r0, -2, 0x40000001;", 0xFFFFFFFF},
      {"mul.hi.u32 %r0, -2, 0x40000001;", 0x40000000},
      {"mul.wide.s16 %r0, -3, 5;", 0xFFFFFFF1},
      {"mul.hi.u64 %d0, -1, -1; cvt.u32.u64 %r0, %d0;", 0xFFFFFFFE},
      {"div.s32 %r0, -7, 2;", 0xFFFFFFFD},
      {"rem.s32 %r0, -7, 2;", 0xFFFFFFFF},
      {"div.s32 %r0, 0x80000000, -1;", 0x80000000},
      {"add.sat.s32 %r0, 0x7FFFFFF0, 100;", 0x7FFFFFFF},
      {"max.s16x2 %r0, 0x8000FFFF, 0x0001FFFE;", 0x0001FFFF},
      {"shr.s32 %r0, 0x80000000, 40;", 0xFFFFFFFF},
      {"add.u32 %r1, -1, 2; shr.u32 %r0, %r1, 1;", 0},
      {"shl.b32 %r0, 1, 32;", 0},
      {"shf.l.wrap.b32 %r0, 0x12345678, 0x9ABCDEF0, 36;", 0xABCDEF01},
      {"shf.r.clamp.b32 %r0, 0x12345678, 0x9ABCDEF0, 36;", 0x9ABCDEF0},
      {"bfe.s32 %r0, 0x00000A00, 8, 4;", 0xFFFFFFFA},
      {"bfe.u32 %r0, 0xF0000000, 28, 8;", 0xF},
      {"bfi.b32 %r0, 0xFF, 0x11111111, 4, 4;", 0x111111F1},
      {"prmt.b32 %r0, 0x33228100, 0x77665544, 0x9740;", 0xFF774400},
      {"lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A},
      {"clz.b32 %r0, 0x10000;", 15},
      {"bfind.s32 %r0, -2;", 0},
      {"brev.b32 %r0, 6;", 0x60000000},
      {"dp4a.s32.u32 %r0, 0x01FF0002, 0x03FF0005, 1;", 0xFFFFFF0F},
      {"setp.lt.s32 %p0, -1, 1; selp.b32 %r0, 7, 9, %p0;", 7},
      {"setp.lt.u32 %p0, -1, 1; selp.b32 %r0, 7, 9, %p0;", 9},
      {"setp.ltu.f32 %p0|%p1, 0f7FC00000, 1.0; selp.b32 %r0, 7, 9, %p1;", 9},
      {"mov.b32 {%h0, %h1}, 0x11112222; mov.b32 %r0, {%h1, %h0};", 0x22221111},
      {"cvt.s32.s8 %r0, 0x180;", 0xFFFFFF80},
      {"cvt.sat.u8.s32 %r1, 300; cvt.u32.u8 %r0, %r1;", 255},
      {"cvt.rni.s32.f32 %r0, 2.5;", 2},
      {"cvt.rmi.s32.f32 %r0, -0.5;", 0xFFFFFFFF},
      {"cvt.rzi.u32.f32 %r0, -3.0;", 0},
      {"cvt.rzi.s32.f32 %r0, 0f7FC00000;", 0},
      {"cvt.rz.f32.u64 %r0, -1;", 0x5F7FFFFF},
      {"cvt.rn.f32.s32 %r0, 16777219;", 0x4B800002},
      {"cvt.rn.bf16x2.f32 %r0, 1.0, -2.0;", 0x3F80C000},
      {"cvt.rz.f16x2.f32 %r0, 70000.0, 0f7F800000;", 0x7BFF7C00},
      {"cvt.rn.relu.f16x2.f32 %r0, -1.0, 0f7FC00000;", 0x00007FFF},
      {"cvt.rna.tf32.f32 %r0, 0f3F801000;", 0x3F802000},
      {"cvt.rn.satfinite.e4m3x2.f32 %h0, 500.0, -0.0625; cvt.u32.u16 %r0, %h0;", 0x7E98},
      {"cvt.rn.satfinite.e2m1x2.f32 %h0, 5.0, -100.0; cvt.u32.u8 %r0, %h0;", 0x6F},
      {"cvt.rp.satfinite.ue8m0x2.f32 %h0, 1.5, 0.0; cvt.u32.u16 %r0, %h0;", 0x8000},
      {"cvt.rn.f16x2.e2m1x2 %r0, 0x1F;", 0x3800C600},
      {"min.f32 %r0, 0.0, -0.0;", 0x80000000},
      {"max.f32 %r0, 0f7FC00000, 2.0;", 0x40000000},
      {"max.NaN.f32 %r0, 0f7FC00000, 2.0;", 0x7FFFFFFF},
      {"max.xorsign.abs.f32 %r0, -3.0, 2.0;", 0xC0400000},
      {"max.f32 %r0, 1.0, 2.0, 4.0;", 0x40800000},
      {"add.rm.f32 %r0, 1.0, -1.0;", 0x80000000},
      {"add.ftz.f32 %r0, 0f00400000, 0f00400000;", 0},
      {"mul.rz.f32 %r0, 0f7F000000, 4.0;", 0x7F7FFFFF},
      {"fma.rn.f16x2 %r0, 0x3C013C00, 0x3C014000, 0xBC020000;", 0x00104000},
      {"add.sat.f32 %r0, 0.75, 0.5;", 0x3F800000},
      {"ex2.approx.f32 %r0, -140.0;", 0x00000200},
      {"ex2.approx.ftz.f32 %r0, -140.0;", 0},
      {"div.full.f32 %r1, 3.0, 4.0; mov.b32 %r2, 0f7F000000; div.full.f32 %r0, %r2, %r2;",
       0x3F800000},
      {"add.cc.u32 %r1, -1, 1; addc.cc.u32 %r2, -1, 0; addc.u32 %r0, 5, 0;", 6},
      {"sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 0;", 4},
      {"mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0;", 0xFFFFFFFF},
      {"mov.b16 %h0, 0x3FC0; sub.f32.bf16 %r0, %h0, 0f3F800001;", 0x3EFFFFFC},
      {"mov.b16 %h0, 0x3C01; fma.rn.f32.f16 %r0, %h0, %h0, -1.0;", 0x3B001000},
      {"redux.sync.add.u32 %r0, %t, -1;", 496},
      {"setp.lt.u32 %p0, %t, 3; vote.sync.ballot.b32 %r0, !%p0, -1;", 0xFFFFFFF8},
      {"shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", 5},
      {"shfl.sync.idx.b32 %r0, %t, 11, 0x181F, -1;", 3},
      {"{ .reg .b32 x; mov.b32 x, 1; { .reg .b32 x; mov.b32 x, 2; } mov.b32 %r0, x; }", 1},
  };
  for (const auto& [body, expected] : cases) {
    const std::string& about = body;
    CHECK_MESSAGE(ResultOf(body) == expected, about);
  }
  CHECK(ResultOf("shfl.sync.up.b32 %r0, %t, 2, 0, -1;", true, 1) == 1);
  CHECK(ResultOf("shfl.sync.down.b32 %r0, %t, 2, 0x181F, -1;", true, 6) == 6);
}

TEST_CASE("f32 arithmetic in each rounding gives the bits of the host's own instructions") {
  constexpr int kThreads = 1024;
  const std::vector<std::pair<const char*, float (*)(float, float, float)>> operations = {
      {"add.{}.f32 %r0, %r1, %r2;", [](float x, float y, float) { return x + y; }},
      {"mul.{}.f32 %r0, %r1, %r2;", [](float x, float y, float) { return x * y; }},
      {"div.{}.f32 %r0, %r1, %r2;", [](float x, float y, float) { return x / y; }},
      {"sqrt.{}.f32 %r0, %r1;", [](float x, float, float) { return std::sqrt(x); }},
      {"fma.{}.f32 %r0, %r1, %r2, %r3;",
       [](float x, float y, float z) { return std::fma(x, y, z); }}};
  std::mt19937 random(1);
  for (const auto& [name, mode] : {std::pair("rn", FE_TONEAREST),
                                   {"rz", FE_TOWARDZERO},
                                   {"rm", FE_DOWNWARD},
                                   {"rp", FE_UPWARD}}) {
    for (const auto& [instruction, on_host] : operations) {
      // Any bits, and then numbers of nearly the same size, whose sums cancel.
      for (const uint32_t kept : {0xFFFFFFFFU, 0x81FFFFFFU}) {
        Bench bench(kThreads);
        bench.in.resize(kThreads + 2);
        for (uint32_t& word : bench.in) word = (random() & kept) | (0x3E000000 & ~kept);
        bench.Run(
            "ld.global.b32 %r1, [%in]; ld.global.b32 %r2, [%in+4]; ld.global.b32 %r3, [%in+8];" +
            fmt::format(fmt::runtime(instruction), name) + "st.global.b32 [%out], %r0;");
        const FloatEnvironment environment(mode);
        int differences = 0;
        for (int i = 0; i < kThreads; ++i) {
          const auto in = [&](int j) { return std::bit_cast<float>(bench.in[i + j]); };
          const float expected = on_host(in(0), in(1), in(2));
          differences += bench.out[i] != (std::isnan(expected) ? 0x7FFFFFFF
                                                               : std::bit_cast<uint32_t>(expected))
                             ? 1
                             : 0;
        }
        const std::string about = fmt::format(fmt::runtime(instruction), name);
        CHECK_MESSAGE(differences == 0, about);
      }
    }
  }
}

TEST_CASE("a multiply fuses only if every use of it is an add that names no rounding") {
  // (1 + 2^-13)^2 - (1 + 2^-12) is 2^-26, which the rounded product loses.
  const std::string product =
      "mov.b32 %r1, 0f3F800400; mov.b32 %r2, 0f3F800800; mul.f32 %r3, %r1, %r1;";
  constexpr uint32_t kFused = 0x32800000;
  CHECK(ResultOf(product + "sub.f32 %r0, %r3, %r2;") == kFused);
  CHECK(ResultOf(product + "mov.b32 %r1, 0; sub.f32 %r0, %r2, %r3;") == (kFused | 1U << 31));
  CHECK(ResultOf(product + "neg.f32 %r4, %r3; mov.b32 %r5, %r4; add.f32 %r0, %r2, %r5;") ==
        (kFused | 1U << 31));
  CHECK(ResultOf(product + "sub.f32 %r0, %r3, %r2;", false) == 0);
  CHECK(ResultOf(product + "sub.rn.f32 %r0, %r3, %r2;") == 0);
  CHECK(ResultOf(product + "sub.f32 %r0, %r3, %r2; max.f32 %r4, %r3, %r2;") == 0);
}

// (1 + 2^-13)^2 has 2^-26 beyond its rounded value, and (1 + 2^-14)^2 has 2^-28.
TEST_CASE("of two products in one add, that with fewer uses fuses, and the other then never") {
  const std::string products =
      "mov.b32 %r1, 0f3F800400; mov.b32 %r2, 0f3F800200; mul.f32 %r3, %r1, %r1;"
      "mul.f32 %r4, %r2, %r2;";
  const auto bits = [](float x) { return std::bit_cast<uint32_t>(x); };
  CHECK(ResultOf(products + "sub.f32 %r0, %r3, %r4;") == bits(0x1p-13F + 0x1p-26F));
  const std::string both = products + "sub.f32 %r5, %r3, 0f3F800800; sub.f32 %r6, %r3, %r4;";
  CHECK(ResultOf(both + "mov.b32 %r0, %r6;") == bits(0x1p-13F - 0x1p-28F));
  CHECK(ResultOf(both + "mov.b32 %r0, %r5;") == 0);
}

TEST_CASE("a product that is only scaled by a small power of two is rounded after that") {
  const std::string product = "mov.b32 %r1, 0f7F000000; mul.f32 %r2, %r1, 3.0;";
  CHECK(ResultOf(product + "mul.f32 %r0, %r2, 0.125;") == 0x7E400000);
  CHECK(ResultOf(product + "mul.f32 %r0, %r2, 0.0625;") == 0x7F800000);
  CHECK(ResultOf(product + "mul.f32 %r0, %r2, 0.125;", false) == 0x7F800000);
}

TEST_CASE("a reciprocal cancels the reciprocal or exponential before it, if both flush") {
  const auto twice = [](uint32_t bits) {
    return std::bit_cast<uint32_t>(approximate::Rcp(approximate::Rcp(std::bit_cast<float>(bits))));
  };
  uint32_t bits = 0x3FAAAAAA;
  while (twice(bits) == bits) ++bits;
  const auto x = std::bit_cast<float>(bits);
  const auto inverted = [&](const char* first, const char* second) {
    return ResultOf(
        fmt::format("mov.b32 %r1, {}; {}.f32 %r2, %r1; mov.b32 %r1, 0; {}", bits, first, second));
  };
  CHECK(inverted("rcp.approx.ftz", "rcp.approx.ftz.f32 %r0, %r2;") == bits);
  CHECK(inverted("rcp.approx.ftz", "div.approx.ftz.f32 %r0, 1.0, %r2;") == bits);
  CHECK(inverted("rcp.approx.ftz", "div.full.f32 %r0, 1.0, %r2;") == twice(bits));
  CHECK(inverted("ex2.approx.ftz", "rcp.approx.ftz.f32 %r0, %r2;") ==
        std::bit_cast<uint32_t>(approximate::Ex2(-x)));
}

TEST_CASE("a whole warp's rcp and ex2 have the bits of the functions that define them") {
  constexpr int kThreads = 1024;
  std::mt19937 random(2);
  for (const auto& [name, function] :
       {std::pair("rcp", &approximate::Rcp), {"ex2", &approximate::Ex2}}) {
    int differences = 0;
    for (int round = 0; round < 40; ++round) {
      Bench bench(kThreads);
      // Every sign and exponent, with fractions that end in more and more zeros or ones.
      for (uint32_t i = 0; i < kThreads; ++i) {
        const uint32_t fraction = random() << round % 24;
        bench.in[i] = i << 23 | ((i < 512 ? fraction : ~fraction) & 0x7FFFFF);
      }
      bench.Run(fmt::format(
          "ld.global.b32 %r0, [%in]; {}.approx.ftz.f32 %r0, %r0; st.global.b32 [%out], %r0;",
          name));
      for (int i = 0; i < kThreads; ++i) {
        const float expected = function(std::bit_cast<float>(bench.in[i]));
        differences += bench.out[i] != std::bit_cast<uint32_t>(expected) ? 1 : 0;
      }
    }
    CHECK(differences == 0);
  }
}

// With a move of its result after it, each product is computed on its own.
TEST_CASE("products that are computed together have the bits of those that are not") {
  constexpr uint32_t kModerate = 0xB7FFB7FF;  // pairs of f16 below 1/2
  std::mt19937 random(3);
  for (int trial = 0; trial < 60; ++trial) {
    Bench bench(32, 89);
    bench.in.resize(32 * 32);
    bench.out.resize(32 * 16);
    for (uint32_t& word : bench.in) word = random() & kModerate;
    const auto load = [&](uint32_t slot) {
      return fmt::format("ld.global.b32 %r{}, [%in+{}];", slot, 128 * (random() % 32));
    };
    std::string bodies[2];
    for (uint32_t slot = 0; slot < 28; ++slot) bodies[1] = bodies[0] += load(slot);
    // A grid of 2 x 2, which later trials disturb more and more often.
    for (uint32_t i = 0; i < 80; ++i) {
      const auto disturbed = [&] { return static_cast<int>(random() % 400) < trial; };
      const uint32_t cell = disturbed() ? random() % 4 : i % 4;
      const auto four = [](uint32_t r) {
        return fmt::format("{{%r{}, %r{}, %r{}, %r{}}}", r, r + 1, r + 2, r + 3);
      };
      const uint32_t b = 24 + cell % 2 * 2;
      std::string own = i % 4 == 0 || disturbed() ? load(16 + random() % 12) : "";
      const bool halved = disturbed();
      own += fmt::format("mma.sync.aligned.m16n8k{}.row.col.f32.f16.f16.f32 {}, {}, {}, {};",
                         halved ? 8 : 16, four(4 * cell),
                         halved ? "{%r16, %r17}" : four(disturbed() ? 0 : 16 + cell / 2 * 4),
                         halved ? "{%r24}" : fmt::format("{{%r{}, %r{}}}", b, b + 1),
                         four(disturbed() ? random() % 13 : 4 * cell));
      bodies[0] += own;
      bodies[1] += own + fmt::format("mov.b32 %r31, %r{};", 4 * cell);
    }
    std::vector<uint32_t> outs[2];
    for (const int way : {0, 1}) {
      for (int slot = 0; slot < 16; ++slot)
        bodies[way] += fmt::format("st.global.b32 [%out+{}], %r{};", 128 * slot, slot);
      REQUIRE(!bench.Run(bodies[way]).fault);
      outs[way] = bench.out;
    }
    CHECK((outs[0] == outs[1]));
  }
}

TEST_CASE("sums of bytes wrap or saturate") {
  const auto sum = [](const std::string& types) {
    return ResultOf("mov.b32 %r1, 0x80808080; mov.b32 %r2, 0x7FFFFFF0; mma.sync.aligned.m16n8k16." +
                    types + ".s32 {%r0, %r3, %r4, %r5}, {%r1, %r1}, {%r1}, {%r2, %r2, %r2, %r2};");
  };
  CHECK(sum("row.col.s32.s8.u8") == 0x7FFFFFF0U - 16 * 128 * 128);
  CHECK(sum("row.col.s32.s8.s8") == 0x7FFFFFF0U + 16 * 128 * 128);
  CHECK(sum("row.col.satfinite.s32.s8.s8") == 0x7FFFFFFF);
}

TEST_CASE("lanes that part in a loop meet again") {
  Bench bench;
  bench.Run(R"(mov.u32 %r0, 0; mov.u32 %r1, %t;
again: add.u32 %r0, %r0, %r1; sub.s32 %r1, %r1, 1; setp.gt.s32 %p0, %r1, 0; @%p0 bra again;
shfl.sync.bfly.b32 %r2, %r0, 1, 31, -1; st.global.u32 [%out], %r2;)");
  for (uint32_t t = 0; t < 64; ++t) CHECK(bench.out[t ^ 1] == t * (t + 1) / 2);
}

}  // namespace
}  // namespace fpemu::sim
