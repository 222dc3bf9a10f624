#include "fpemu/emu/mma.h"

#include "fpemu/emu/engine.h"
#include "fpemu/emu/generate.h"
#include "testing.h"

namespace fpemu {
namespace {

using testing::ErrorOf;

MmaForm FormOf(int capability, Opcode opcode, const BlockFormat& format, int k,
               const FloatFormat& accumulator = kF32) {
  return {capability, opcode, format, format, accumulator, 24, 40, k};
}

TileView TileOf(const Case& input, const std::string& name) {
  const Tensor& codes = input.tensors.at(name);
  TileView tile = {codes.data, codes.strides[0] * codes.item_bytes()};
  if (const auto scales = input.tensors.find("sf" + name); scales != input.tensors.end()) {
    tile.scales = scales->second.data;
    tile.scale_stride = scales->second.strides[0];
  }
  return tile;
}

std::vector<uint32_t> CodesOf(const Tensor& tensor) {
  std::vector<uint32_t> codes(tensor.items());
  for (size_t i = 0; i < codes.size(); ++i)
    codes[i] = LoadItem(tensor.data + i * tensor.item_bytes(), tensor.item_bytes());
  return codes;
}

TEST_CASE("an instruction has the reference's bits on its architecture's unit") {
  using enum Opcode;
  const std::vector<std::pair<MmaForm, std::string>> forms = {
      {FormOf(75, kMmaSync, Unscaled(kF16), 8), "turing"},
      {FormOf(80, kMmaSync, Unscaled(kTf32), 8), "ampere"},
      {FormOf(86, kMmaSync, Unscaled(kF16), 16, kF16), "ampere"},
      {FormOf(89, kMmaSync, Unscaled(kE4M3), 32), "ada"},
      {FormOf(90, kMmaSync, Unscaled(kE5M2), 32), "hopper_mma"},
      {FormOf(90, kMmaSync, Unscaled(kBf16), 8), "hopper_mma"},
      {FormOf(90, kWgmma, Unscaled(kE4M3), 32), "hopper"},
      {FormOf(100, kTcgen05, kNvfp4, 64), "blackwell"},
      {FormOf(100, kTcgen05, kMxfp4, 32), "blackwell_mxf8f6f4"},
      {FormOf(103, kTcgen05, kMxfp4, 96), "b300"},
      {FormOf(120, kMmaSync, kNvfp4, 64), "sm120"}};
  Mma::Workspace workspace;
  for (const auto& row : forms) {
    const MmaForm& form = row.first;
    const Mma mma(form);
    CHECK(std::string(mma.unit().name) == row.second);
    for (const Profile& profile : Profiles()) {
      INFO(Describe(form), " on ", std::string(profile.name));
      const Settings settings = Settings()
                                    .Set(key::kAFormat, form.a)
                                    .Set(key::kUnit, row.second)
                                    .Set(key::kAccDtype, form.accumulator);
      Case input =
          Generate({1, form.m, form.n, form.k, std::string(profile.name), 0, false, settings});
      // The second instruction starts from the first one's result.
      std::vector<uint32_t> accumulator(form.m * form.n);
      for (int turn = 0; turn < 2; ++turn) {
        mma.Run(TileOf(input, "a"), TileOf(input, "b"), accumulator, workspace);
        const Tensor out = Emulate(Resolve(input), ArithmeticOf(input), *MakeReferenceEngine());
        CHECK((accumulator == CodesOf(out)));
        input.tensors["acc"] = out;
      }
      // Three instructions in one call, and one after another.
      const Case deep =
          Generate({1, form.m, form.n, 3 * form.k, std::string(profile.name), 0, false, settings});
      std::vector<uint32_t> at_once = accumulator;
      std::array tiles = {TileOf(deep, "a"), TileOf(deep, "b")};
      mma.Run(tiles[0], tiles[1], at_once, workspace, 3);
      for (int turn = 0; turn < 3; ++turn) {
        mma.Run(tiles[0], tiles[1], accumulator, workspace);
        for (TileView& tile : tiles) {
          tile.codes += tile.stride / 3;
          tile.scales += tile.scale_stride / 3;
        }
      }
      CHECK((at_once == accumulator));
    }
  }
}

TEST_CASE("an instruction that the architecture lacks is refused, and never widened") {
  using enum Opcode;
  for (const MmaForm& form :
       {FormOf(90, kWgmma, kNvfp4, 64), FormOf(90, kMmaSync, kMxfp4, 32),
        FormOf(100, kTcgen05, Unscaled(kE2M1), 64), FormOf(100, kMmaSync, kNvfp4, 64),
        FormOf(100, kTcgen05, kNvfp4, 96), FormOf(100, kTcgen05, kNvfp4, 32),
        FormOf(80, kMmaSync, Unscaled(kE4M3), 32), FormOf(80, kWgmma, Unscaled(kF16), 16),
        FormOf(90, kWgmma, Unscaled(kF16), 8), FormOf(90, kWgmma, Unscaled(kBf16), 16, kF16),
        FormOf(75, kMmaSync, Unscaled(kF16), 16), FormOf(110, kMmaSync, Unscaled(kF16), 16)}) {
    CHECK_FALSE(IsModelled(form));
    CHECK_CONTAINS(ErrorOf([&] { return Mma(form); }), Describe(form));
  }
}

TEST_CASE("no unit is claimed for a card that nothing backs") {
  CHECK(UnitOf(100, Opcode::kMmaSync) == &FindUnit("blackwell_mma"));
  for (const int capability : {87, 88, 101, 107, 110, 122, 130})
    CHECK(UnitOf(capability, Opcode::kMmaSync) == nullptr);
}

}  // namespace
}  // namespace fpemu
