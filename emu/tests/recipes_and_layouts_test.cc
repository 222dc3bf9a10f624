// Every row of the recipe and layout tables works as a setting of a case.
#include <random>

#include "fpemu/emu/engine.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/recipe.h"
#include "testing.h"

namespace fpemu {
namespace {

Tensor RandomFloats(const Shape& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(ItemCount(shape));
  for (float& value : values) {
    const auto size = static_cast<float>(random() % 2001) - 1000;
    value = size * (random() % 50 == 0 ? 0.1F : 0.001F);
  }
  return CopyTensor(DType::kF32, shape, values);
}

std::vector<double> Output(const Case& input) {
  return Values(Emulate(Resolve(input), ArithmeticOf(input), *MakeCpuEngine()));
}

Case Product(const Quantized& a, const Quantized& b) {
  return {{{"a", a.codes}, {"sfa", a.scales}, {"b", b.codes}, {"sfb", b.scales}},
          Settings({{"a_format", std::string(a.format.name)},
                    {"b_format", std::string(b.format.name)}})};
}

TEST_CASE("a_recipe gives the output of an A that was quantized beforehand") {
  const Tensor a = RandomFloats({2, 5, 128}, 1);
  for (const Recipe& recipe : Recipes()) {
    INFO(recipe.name);
    const auto quantize = [&](const Tensor& x) {
      return Quantize(recipe.nv.hadamard ? Transposed(x) : x, recipe);
    };
    const Quantized codes = quantize(a);
    Case before = Product(codes, quantize(RandomFloats({2, 7, 128}, 2)));
    Case on_the_way = before;
    if (codes.global) {
      before.tensors["alpha"] =
          CopyTensor(DType::kF32, {}, std::vector{codes.global->Multiplier()});
    }
    on_the_way.tensors.erase("sfa");
    on_the_way.tensors["a"] = a;
    on_the_way.settings.Set("a_recipe", recipe.name);
    CHECK((Output(on_the_way) == Output(before)));
  }
}

TEST_CASE("no layout of either operand changes the output") {
  for (const char* name : {"nv_torchao_single", "mx_aiter_even"}) {
    for (const Shape& batch : {Shape{}, Shape{2}}) {
      const auto operand = [&](int64_t rows, unsigned seed) {
        Shape shape = batch;
        shape.insert(shape.end(), {rows, 256});
        return Quantize(RandomFloats(shape, seed), FindRecipe(name));
      };
      const Case plain = Product(operand(128, 1), operand(384, 2));
      const std::vector<double> expected = Output(plain);
      for (const Layout& layout : Layouts()) {
        if (layout.use == LayoutUse::kFloatScales) continue;
        for (const std::string tensor : {"a", "sfa", "b", "sfb"}) {
          if (layout.use == (tensor.size() == 1 ? LayoutUse::kScales : LayoutUse::kData)) continue;
          INFO(std::string(name), " ", tensor, " in ", layout.name, ", rank ", 2 + batch.size());
          Case moved = plain;
          moved.tensors[tensor] = ToLayout(plain.tensors.at(tensor), layout);
          moved.settings.Set(tensor + "_layout", layout.name);
          std::vector<double> ours;
          CHECK_NOTHROW(ours = Output(moved));
          CHECK((ours == expected));
        }
      }
    }
  }
}

}  // namespace
}  // namespace fpemu
