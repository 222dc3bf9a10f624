// Tensors, files, recipes and layouts.
#include <algorithm>

#include "binding.h"
#include "checkpoints.h"
#include "fpemu/emu/scalars.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/recipe.h"

namespace fpemu::python {
namespace {

DType DTypeNamed(std::string_view name) {
  const auto found = std::ranges::find(DTypes(), name, &DTypeInfo::name);
  if (found == DTypes().end()) FailUnknownName("dtype", name, NamesOf(DTypes()));
  return found->dtype;
}

// The last copy of a tensor may die on a thread that does not hold the GIL.
std::shared_ptr<const void> Keep(nb::handle owner) {
  return {owner.inc_ref().ptr(), [](PyObject* object) {
            const nb::gil_scoped_acquire gil;
            Py_DECREF(object);
          }};
}

using Global = std::tuple<float, std::string, float>;  // as stored, its form, as a multiplier

std::tuple<Tensor, Tensor, std::string, std::optional<Global>, int64_t> QuantizeBy(
    const Tensor& x, const std::string& recipe, std::optional<float> amax,
    std::optional<float> stored) {
  const Quantized result = Quantize(x, FindAnyRecipe(recipe), {amax, stored});
  std::optional<Global> global;
  if (const auto& scale = result.global)
    global = {scale->stored, FormName(scale->form), scale->Multiplier()};
  return {result.codes, result.scales, std::string(result.format.name), global,
          result.nonfinite_blocks};
}

// With a recipe, the global scale is in the form in which its library stores it.
Tensor DequantizeAs(const Tensor& codes, const Tensor& scales, const std::string& format,
                    const std::optional<std::string>& recipe, std::optional<float> stored,
                    const std::string& dtype) {
  Quantized quantized = {FindByName(kBlockFormats, "format", format), codes, scales};
  if (const Recipe* own = recipe ? &FindAnyRecipe(*recipe) : nullptr;
      own && own->has_float_scales()) {
    quantized.tile_rows = own->floats.rows;
    quantized.tile_columns = own->floats.columns;
  }
  const auto holds = [](const Tensor& tensor, const FloatFormat& part) {
    return Info(tensor.dtype).is_integer || tensor.dtype == DTypeOf(part);
  };
  if (!holds(codes, quantized.format.element) ||
      (quantized.tile_rows == 0 && !holds(scales, quantized.format.scale)))
    Fail("codes {} and scales {} are not {}", Describe(codes), Describe(scales), format);
  if (stored) {
    if (recipe) {
      const Tensor blank = NewTensor(DType::kF32, {16, 32}).tensor;
      quantized.global = Quantize(blank, FindAnyRecipe(*recipe), {.amax = 1.0F}).global;
    }
    quantized.global = quantized.global.value_or(GlobalScale());
    quantized.global->stored = *stored;
  }
  return Dequantize(quantized,
                    DTypeOf(Settings().Set(key::kOutDtype, dtype).Get(key::kOutDtype).value()));
}

Tensor Relayout(Tensor tensor, const std::string& from, const std::string& to,
                const std::optional<Shape>& given) {
  const Layout* source = &FindLayout(from);
  Shape shape = given.value_or(tensor.shape);
  if (PlaceSixDimensionalView(tensor)) {
    if (!given) shape = {tensor.shape[5], 128 * tensor.shape[2], 4 * tensor.shape[4]};
    tensor = BlockedBytesOfView(tensor);
    source = &FindLayout("blocked_128x4");
  } else if (!given && source->stored_shape == "C R" && shape.size() >= 2) {
    std::swap(shape.end()[-2], shape.back());
  } else if (!given &&
             (source->stored_shape != "R C" || source->rows.pads || source->columns.pads)) {
    Fail("the layout {} does not keep the size of the matrix. Give it as shape=(rows, columns).",
         source->name);
  }
  if (source->name != "linear" || shape != tensor.shape)
    tensor = FromLayout(tensor, *source, shape);
  return ToLayout(tensor, FindLayout(to));
}

}  // namespace

void BindTensors(nb::module_& module) {
  BindCheckpoints(module);
  nb::class_<Tensor>(module, "Tensor")
      .def("__init__",
           [](Tensor* self, std::string_view dtype, Shape shape, Shape strides, uintptr_t pointer,
              nb::handle owner, bool on_device) {
             // NOLINTNEXTLINE(performance-no-int-to-ptr): arrays give their address as a number
             const auto* data = reinterpret_cast<const uint8_t*>(pointer);
             new (self) Tensor{DTypeNamed(dtype), std::move(shape), std::move(strides), data,
                               Keep(owner),       on_device};
           })
      .def_prop_ro("dtype", [](const Tensor& self) { return Info(self.dtype).name; })
      .def_prop_ro("item_bytes", &Tensor::item_bytes)
      .def_ro("shape", &Tensor::shape)
      .def_ro("strides", &Tensor::strides)
      .def_prop_ro("pointer",
                   [](const Tensor& self) { return reinterpret_cast<uintptr_t>(self.data); });
  module.def("quantize", QuantizeBy, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
             Work());
  module.def("dequantize", DequantizeAs, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg(), Work());
  module.def("relayout", Relayout, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), Work());
  module.def(
      "read",
      [](const std::string& path) {
        TensorFile file = ReadTensors(path);
        TakeScalarsFromMetadata(file);
        return std::pair(file.tensors, Settings::FromMetadata(file.metadata).values());
      },
      Work());
  module.def(
      "write",
      [](const std::string& path, const TensorMap& tensors, const Metadata& settings) {
        const Case plain = CaseFrom(tensors, settings);
        WriteTensors(path, {plain.tensors, plain.settings.values()});
      },
      Work());
}

}  // namespace fpemu::python
