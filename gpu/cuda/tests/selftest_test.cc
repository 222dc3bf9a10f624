#include "fpemu/gpu/selftest.h"

#include <set>

#include "selftest/probe_inputs.h"
#include "support.h"

namespace fpemu::cuda {
namespace {

TEST_CASE("the card follows the model") {
  if (!HasGpu(75)) return;
  const SelfTestReport report = SelfTest("cuda", {.outputs = 4'000'000});
  CHECK(!report.checks.empty());
  for (const InstructionCheck& check : report.checks) {
    CHECK_MESSAGE(check.mismatches == 0, check.instruction);
  }
}

TEST_CASE("a negative sum that underflows is +0 on the card") {
  if (!HasGpu()) return;
  // -2^-150 and -2^-26 lie on the grid, but below the accumulator's smallest number. Twice and four
  // times as much do not.
  const std::vector<std::tuple<ProbeForm, uint32_t, uint32_t, uint32_t>> cases = {
      {ProbeForm::kBf16, 0x9A00, 0x1A00, 0},
      {ProbeForm::kBf16, 0x9A80, 0x1A00, 0x80000001},
      {ProbeForm::kF16ToF16, 0x8800, 0x0800, 0},
      {ProbeForm::kF16ToF16, 0x8C00, 0x0C00, 0x8001}};
  for (const auto probe : {ProbeMma, ProbeWgmma}) {
    if (probe == ProbeWgmma && CurrentCard().capability != 90) continue;
    for (const auto& [form, a, b, expected] : cases) {
      ProbeTile tile = {.a = {{a}}, .b = {{b}}};
      Scratch scratch(nullptr);
      auto* on_device = scratch.Take<ProbeTile>(1);
      Check(cudaMemcpy(on_device, &tile, sizeof tile, cudaMemcpyHostToDevice), "testing");
      probe(form, on_device, 1);
      Check(cudaMemcpy(&tile, on_device, sizeof tile, cudaMemcpyDeviceToHost), "testing");
      CHECK(tile.c[0][0] == uint32_t{expected});
    }
  }
}

TEST_CASE("the self-test's inputs reach the corners and tell neighbouring models apart") {
  for (const auto& [format, accumulator] : {std::pair(kBf16, kF32), std::pair(kF16, kF16)}) {
    const Datapath model =
        Choose(FindUnit("hopper"), Unscaled(format), Unscaled(format), accumulator)->datapath;
    std::vector<Datapath> rivals(4, model);
    ++rivals[0].grid_bits, --rivals[1].grid_bits, ++rivals[2].min_exponent,
        --rivals[3].min_exponent;
    std::set<std::string> seen;
    for (uint64_t seed = 0; seed < 200 && seen.size() < 4; ++seed) {
      ProbeTile tile;
      FillProbe(tile, model, 16, seed);
      const ProbeFactors factors(tile, model, 16);
      for (int i = 0; i < ProbeTile::kSide * ProbeTile::kSide; ++i) {
        const auto [m, n] = std::div(i, ProbeTile::kSide);
        const uint32_t code = factors.Result(model, m, n, tile.c[m][n]);
        const Unpacked result = Unpack(accumulator, code);
        if (result.kind == Kind::kNan) seen.insert("NaN");
        if (result.kind == Kind::kInfinite) seen.insert("infinity");
        if (code != 0 && code >> accumulator.mantissa_bits == 0) seen.insert("subnormal");
        std::erase_if(rivals, [&, m = m, n = n](const Datapath& rival) {
          return factors.Result(rival, m, n, tile.c[m][n]) != code;
        });
      }
      if (rivals.empty()) seen.insert("rivals");
    }
    CHECK(rivals.empty());
    CHECK(seen.size() == 4);
  }
}

}  // namespace
}  // namespace fpemu::cuda
