#include "fpemu/formats/layout.h"

#include <fmt/core.h>

#include "fpemu/formats/recipe.h"
#include "fpemu/formats/safetensors.h"
#include "helpers.h"

namespace fpemu {
namespace {

using testing::ErrorOf;

TEST_CASE("every layout gives its library's bytes, and takes them back") {
  const auto folder = testing::Vectors("layouts");
  if (!folder) return;
  for (const Layout& layout : Layouts().subspan(2)) {
    if (layout.use == LayoutUse::kFloatScales) continue;  // DeepGEMM's are among the captures
    const TensorMap file =
        ReadSafetensors(*folder / fmt::format("{}.safetensors", layout.name)).tensors;
    REQUIRE(file.size() >= 6);
    for (size_t i = 0; i < file.size() / 2; ++i) {
      INFO(layout.name, " case ", i);
      const Tensor& in = file.at(fmt::format("case{}.in", i));
      const Tensor& out = file.at(fmt::format("case{}.out", i));
      const Tensor stored = ToLayout(in, layout);
      CHECK(SameBytes(stored, out));
      if (!layout.name.starts_with("triton_hopper")) CHECK(stored.shape == out.shape);
      CHECK(SameBytes(FromLayout(out, layout, in.shape), in));
    }
  }
}

TEST_CASE("moving a tensor agrees with Place and Locate, for ragged sizes, batches and strides") {
  for (const Layout& layout : Layouts()) {
    if (layout.moves_bits) continue;
    for (const Shape& size : {Shape{1, 1}, {130, 7}, {33, 70}, {256, 192}}) {
      const int64_t rows = layout.rows.pads ? size[0] : Padded(layout.rows, size[0]);
      const int64_t columns = layout.columns.pads ? size[1] : Padded(layout.columns, size[1]);
      for (const DType dtype : {DType::kU8, DType::kF16}) {
        INFO(layout.name, " ", rows, " x ", columns, " ", Info(dtype).name);
        const Tensor strided = Permute(RandomBytes(dtype, {columns, rows, 2}), {2, 1, 0});
        const Tensor plain = Contiguous(strided);
        const Tensor stored = ToLayout(plain, layout);
        const Placement placement = Place(layout, rows, columns);
        REQUIRE(stored.items() == 2 * placement.batch_stride);

        const int bytes = plain.item_bytes();
        std::vector<uint8_t> expected(stored.byte_count(), layout.fill.value_or(0));
        for (int64_t i = 0; i < plain.items(); ++i) {
          const int64_t offset =
              placement.Offset(i / (rows * columns), i / columns % rows, i % columns);
          std::copy_n(plain.data + i * bytes, bytes, &expected[offset * bytes]);
        }
        CHECK(std::ranges::equal(expected, stored.bytes()));
        CHECK(SameBytes(ToLayout(strided, layout), stored));
        CHECK(SameBytes(FromLayout(stored, layout, plain.shape), plain));
        const MatrixIndex last =
            Locate(layout, rows, columns, placement.Offset(0, rows - 1, columns / 2));
        CHECK((last.row == rows - 1 && last.column == columns / 2));
      }
    }
  }
}

TEST_CASE("every SIMD target moves the same bytes") {
  const Tensor plain = RandomBytes(DType::kU8, {2, 256, 128});
  for (const Layout& layout : Layouts()) {
    INFO(layout.name);
    const Tensor expected = ToLayout(plain, layout);
    OnEveryTarget([&] {
      CHECK(SameBytes(ToLayout(plain, layout), expected));
      CHECK(SameBytes(FromLayout(expected, layout, plain.shape), plain));
    });
  }
}

TEST_CASE("offsets worked out by hand") {
  CHECK(Place(FindLayout("blocked_128x4"), 130, 7).Offset(0, 37, 5) == 512 + 5 * 16 + 4 + 1);
  CHECK(Place(FindLayout("aiter_scale"), 130, 7).Offset(0, 37, 5) == 256 + 64 + 5 * 4 + 2);
  CHECK(Place(FindLayout("Aiter-Data-16x16"), 32, 64).Offset(0, 17, 18) == 1024 + 256 + 16 + 2);
  CHECK(Place(FindLayout("linear"), 3, 5) == RowMajor(3, 5));
  CHECK(Place(FindLayout("transposed"), 3, 5).Offset(1, 2, 1) == 15 + 3 + 2);
}

TEST_CASE("the layout that moves bits keeps all of them") {
  const Layout& layout = FindLayout("triton_hopper_data");
  const Tensor plain = RandomBytes(DType::kU8, {2, 70, 100});
  CHECK(SameBytes(FromLayout(ToLayout(plain, layout), layout, plain.shape), plain));
}

TEST_CASE("the 6-D view finds every scale, strided or made contiguous") {
  const Tensor scales = RandomBytes(DType::kE4M3, {3, 130, 7});
  const Tensor view = ToSixDimensionalView(scales);
  CHECK(view.shape == Shape{32, 4, 2, 4, 2, 3});
  for (const Tensor& held : {view, Contiguous(view)}) {
    const Placement placement = PlaceSixDimensionalView(held).value();
    int wrong = 0;
    for (int i = 0; i < scales.items(); ++i) {
      wrong += held.data[placement.Offset(i / (130 * 7), i / 7 % 130, i % 7)] != scales.data[i];
    }
    CHECK(wrong == 0);
    CHECK(SameBytes(BlockedBytesOfView(held), ToLayout(scales, FindLayout("blocked_128x4"))));
  }
  CHECK_FALSE(PlaceSixDimensionalView(scales));
}

TEST_CASE("GPU MODE's own views and operands") {
  const auto folder = testing::Vectors("layouts");
  if (!folder) return;
  const TensorMap views = ReadSafetensors(*folder / "gpumode_6d.safetensors").tensors;
  for (const std::string name : {"case0", "case1"}) {
    const Tensor scales = Permute(views.at(name + ".in"), {2, 0, 1});
    const Tensor blocked = BlockedBytesOfView(views.at(name + ".view"));
    CHECK(SameBytes(blocked, views.at(name + ".memory")));
    CHECK(SameBytes(FromLayout(blocked, FindLayout("blocked_128x4"), scales.shape), scales));
    CHECK(std::ranges::equal(ToSixDimensionalView(scales).strides,
                             Values(views.at(name + ".strides"))));
  }
  const TensorMap amd = ReadSafetensors(*folder / "gpumode_amd_operand.safetensors").tensors;
  const Quantized b = Quantize(amd.at("B"), FindRecipe("mx_aiter_even"));
  CHECK(SameBytes(ToLayout(b.codes, FindLayout("aiter_data_16x16")), amd.at("B_w")));
  CHECK(SameBytes(ToLayout(b.scales, FindLayout("aiter_scale")), amd.at("B_scale_sh")));
  CHECK(SameBytes(ToLayout(b.scales, FindLayout("aiter_scale_triton")), amd.at("B_scale_w")));
}

TEST_CASE("a matrix that a layout cannot hold is refused with the reason") {
  const Layout& layout = FindLayout("aiter_data_16x16");
  CHECK_FALSE(Fits(layout, 17, 32));
  CHECK_CONTAINS(ErrorOf([&] { Place(layout, 17, 32); }), "multiple of 16 rows");
  CHECK_CONTAINS(ErrorOf([&] { Place(layout, 16, 48); }), "multiple of 32 columns");
  CHECK_CONTAINS(ErrorOf([&] { ToLayout(RandomBytes(DType::kU8, {64}), layout); }), "a matrix");
  CHECK_CONTAINS(ErrorOf([&] {
                   FromLayout(RandomBytes(DType::kU8, {500}), layout, {16, 32});
                 }),
                 "has 512 items");
  CHECK(ToLayout(RandomBytes(DType::kU8, {0, 32}), FindLayout("gate_up_rows")).items() == 0);
}

}  // namespace
}  // namespace fpemu
