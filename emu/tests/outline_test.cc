// Tensors here have no data, so any read of one would crash the test.
#include "fpemu/emu/outline.h"

#include "fpemu/emu/generate.h"
#include "testing.h"

namespace fpemu {
namespace {

Case WithoutData(const Metadata& settings) {
  Case input = Generate({.batch = 2, .m = 5, .n = 32, .k = 128, .settings = Settings(settings)});
  for (auto& [name, tensor] : input.tensors) {
    tensor.data = nullptr;
    tensor.on_device = true;
  }
  return input;
}

Tensor Unreadable(DType dtype, const Shape& shape) {
  return {dtype, shape, RowMajorStrides(shape), nullptr, nullptr, true};
}

TEST_CASE("the first half of Resolve reads no data, though the second has to") {
  Case input = WithoutData({{"a_recipe", "mx_aiter_even"}, {"out_dtype", "bf16"}});
  input.tensors["out"] = Unreadable(DType::kF32, {2, 5, 32});
  const Outline outline = OutlineOf(input);
  CHECK(outline.formats.a == kMxfp4);
  CHECK((Shape{outline.sizes.batch, outline.sizes.m, outline.sizes.n, outline.sizes.k} ==
         Shape{2, 5, 32, 128}));
  CHECK(outline.conversions.at("out") == kBf16);
  CHECK_THROWS_AS(ResolveUnquantized(outline), NeedsHost);

  input.tensors.erase("out");
  CHECK_THROWS_AS(Resolve(input), NeedsHost);
  CHECK(ResolveUnquantized(OutlineOf(input)).a.format == Unscaled(kBf16));
}

TEST_CASE("tensors on a device are used where they lie, or not at all") {
  Case input = WithoutData({{"sfb_layout", "blocked_128x4"}, {"b_layout", "transposed"}});
  input.tensors["alpha"] = Unreadable(DType::kF32, {});
  const Problem problem = Resolve(input);
  CHECK(problem.k == 128);
  CHECK(problem.branches.front().b.scales.tensor.on_device);

  input.tensors["bias"] = Unreadable(DType::kBf16, {32});
  CHECK_THROWS_AS(Resolve(input), NeedsHost);
}

}  // namespace
}  // namespace fpemu
