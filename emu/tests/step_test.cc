// Single steps worked out by hand.
#include "fpemu/emu/step.h"

#include <cmath>
#include <map>
#include <random>
#include <vector>

#include "fpemu/emu/dot.h"
#include "fpemu/emu/unit.h"
#include "testing.h"

namespace fpemu {
namespace {

struct Row {
  std::map<int, uint32_t> codes;  // by position; the others are zero
  std::vector<uint32_t> scales = {};
};

uint32_t OneStep(std::string_view unit, const BlockFormat& format, const Row& a, const Row& b,
                 uint32_t c, const FloatFormat& accumulator = kF32) {
  const Datapath datapath = Choose(FindUnit(unit), format, format, accumulator).value().datapath;
  const auto factors = [&](const Row& row) {
    std::vector<Unpacked> result(datapath.step);
    for (int k = 0; k < datapath.step; ++k) {
      result[k] = ReadFactor(datapath.a, row.codes.contains(k) ? row.codes.at(k) : 0,
                             format.scaled() ? row.scales.at(k / format.block) : 0);
    }
    return result;
  };
  return Partial(datapath, {}, factors(a), factors(b), datapath.step, 0, c);
}

TEST_CASE("each generation of algorithm T keeps one more bit of a small term") {
  // 2.25 + 7 * 2^-24 - 2.25
  const Row a = {{{0, 0x3E00}, {1, 0x1300}}};
  const Row b = {{{0, 0x3E00}, {1, 0x1000}}};
  CHECK(OneStep("volta", Unscaled(kF16), a, b, 0xC0100000) == 0x34800000);
  CHECK(OneStep("ampere", Unscaled(kF16), a, b, 0xC0100000) == 0x34C00000);
  CHECK(OneStep("hopper", Unscaled(kF16), a, b, 0xC0100000) == 0x34E00000);
}

TEST_CASE("a group that cancels still sets the grid of algorithm G") {
  const std::vector<uint32_t> scales(4, 0x7E);
  const Row b = {{{0, 2}, {1, 2}}, scales};
  CHECK(OneStep("blackwell", kNvfp4, {{{0, 2}, {1, 0xA}}, scales}, b, 0x3F800001) == 0x3F800000);
  CHECK(OneStep("blackwell", kNvfp4, {{}, scales}, b, 0x3F800001) == 0x3F800001);
}

TEST_CASE("algorithm G overflows to infinity and never gives negative zero") {
  const auto run = [](uint32_t code, uint32_t scale) {
    return OneStep("blackwell", kMxfp4, {{{0, code}}, {scale, scale}}, {{{0, 2}}, {scale, scale}},
                   0);
  };
  CHECK(run(2, 0xBF) == 0x7F800000);
  CHECK(run(0xA, 0x34) == 0);
}

TEST_CASE("CDNA3 floors a small accumulator") {
  CHECK(OneStep("cdna3", Unscaled(kF16), {{{0, 0x3C00}}}, {{{0, 0x3C00}}}, 0xB0800000) ==
        0x3F7FFFFF);
  CHECK(OneStep("cdna3", Unscaled(kF16), {{{0, 0xBC00}}}, {{{0, 0x3C00}}}, 0x30800000) ==
        0xBF800000);
}

TEST_CASE("a B300 cuts six groups onto one grid, where a B200 has finished four") {
  // 2^20 - 2^20 in the first group, and 2^-20 in the fifth.
  const Row a = {{{0, 2}, {1, 0xA}, {64, 2}}, {137, 0, 0, 0, 117, 0}};
  const Row b = {{{0, 2}, {1, 2}, {64, 2}}, a.scales};
  CHECK(OneStep("b300", kMxfp4Block16, a, b, 0) == 0);
  const Row alone = {{{64, 2}}, a.scales};
  CHECK(OneStep("b300", kMxfp4Block16, alone, b, 0) == 0x35800000);
}

TEST_CASE("RDNA4 floors each pair of products onto a grid of its own") {
  const auto run = [](const Row& a, const Row& b, uint32_t c) {
    return OneStep("rdna4_wave64", Unscaled(kBf16), a, b, c);
  };
  const Row ones = {{{0, 0x3F80}, {1, 0x3F80}, {2, 0x3F80}, {3, 0x3F80}}};
  // 1 - 2^-100 is floored to 1 - 2^-24, and -1 + 2^-100 to -1.
  CHECK(run({{{0, 0x3F80}, {1, 0x8D80}}}, ones, 0) == 0x3F7FFFFF);
  CHECK(run({{{0, 0xBF80}, {1, 0x0D80}}}, ones, 0) == 0xBF800000);
  // Two products of 2^-25 reach the grid of 1 only where they share a pair.
  CHECK(run({{{0, 0x3F80}, {2, 0x3300}, {3, 0x3300}}}, ones, 0xBF800000) == 0x33800000);
  CHECK(run({{{0, 0x3F80}, {1, 0x3300}, {3, 0x3300}}}, ones, 0xBF800000) == 0);
  // A tiny negative C vanishes beside 1, but takes 2^-126 from 2^-102.
  CHECK(run({{{0, 0x3F80}}}, ones, 0x80000001) == 0x3F800000);
  CHECK(run({{{0, 0x0C80}}}, ones, 0x80000001) == 0x0C7FFFFF);
}

TEST_CASE("RDNA4's crossed orders add element 8 before element 4") {
  // 1 - 1 + 2^-30 keeps the small term, where 1 + 2^-30 - 1 would lose it.
  const Row a = {{{0, 0x3F80}, {4, 0x3080}, {8, 0xBF80}}};
  const Row ones = {{{0, 0x3F80}, {4, 0x3F80}, {8, 0x3F80}}};
  CHECK(OneStep("rdna4", Unscaled(kBf16), a, ones, 0) == 0x30800000);
  // 2^15 - 2^15 + 2^-16 in e5m2.
  const Row narrow = {{{0, 0x78}, {4, 0x01}, {8, 0xF8}}};
  const Row narrow_ones = {{{0, 0x3C}, {4, 0x3C}, {8, 0x3C}}};
  CHECK(OneStep("rdna4_wave64", Unscaled(kE5M2), narrow, narrow_ones, 0) == 0x37800000);
}

TEST_CASE("an f16 accumulator rounds to nearest even") {
  const Row a = {{{0, 0x3C00}, {1, 0x1000}}};
  const Row b = {{{0, 0x3C00}, {1, 0x3C00}}};
  CHECK(OneStep("hopper", Unscaled(kF16), a, b, 0, kF16) == 0x3C00);
  CHECK(OneStep("hopper", Unscaled(kF16), a, b, 1, kF16) == 0x3C01);
}

TEST_CASE("the exact sum spans the whole range of e8m0") {
  // 2^254 - 2^254 + 1 + 2^-24 is a tie, which 2^-254 decides.
  const std::vector<uint32_t> scales = {254, 127, 115, 0};
  const auto run = [&](uint32_t tiny) {
    return OneStep("exact", kMxfp4Block16,
                   {{{0, 2}, {1, 0xA}, {16, 2}, {32, 2}, {48, tiny}}, scales},
                   {{{0, 2}, {1, 2}, {16, 2}, {32, 2}, {48, 2}}, scales}, 0);
  };
  CHECK(run(0) == 0x3F800000);
  CHECK(run(2) == 0x3F800001);
  CHECK(run(0xA) == 0x3F800000);
}

TEST_CASE("the exact sum of one product and an accumulator is a fused multiply-add") {
  std::mt19937 random(1);
  for (int i = 0; i < 100000; ++i) {
    const uint32_t a = random();
    const uint32_t b = random();
    const float product = std::bit_cast<float>(a) * std::bit_cast<float>(b);
    // Half of the accumulators nearly cancel the product.
    const uint32_t c = i % 2 == 0 ? random() : std::bit_cast<uint32_t>(-product) ^ (random() % 8);
    ExactSum sum;
    sum.Add(Unpack(kF32, c), 23);
    sum.AddProduct(Unpack(kF32, a), Unpack(kF32, b), 46);
    const float expected =
        std::fma(std::bit_cast<float>(a), std::bit_cast<float>(b), std::bit_cast<float>(c));
    REQUIRE(sum.Result(kF32) == Encode(kF32, expected));
  }
}

}  // namespace
}  // namespace fpemu
