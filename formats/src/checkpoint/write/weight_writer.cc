#include "checkpoint/write/weight_writer.h"

#include "checkpoint/recorded.h"
#include "fpemu/formats/ggml_blocks.h"

namespace fpemu::checkpoint {

WeightWriter::WeightWriter(const ConversionOptions& options, const std::string& name,
                           const Shape& shape, const BlockFormat& format, Globals globals,
                           bool transposed)
    : format_(format),
      shape_(shape),
      transposed_(transposed),
      data_layout_(options.data_layout),
      scale_layout_(options.scale_layout),
      codes_{name, CodesDType(format), CodesShape(format, shape)},
      scales_{{name + "_scale", DTypeOf(format.scale), ScalesShape(format, shape)}} {
  const Convention* convention = options.convention;
  const auto named = [&](std::string_view ending) {
    std::string whole = LayerName(name).append(ending);
    if (transposed && !ending.empty()) whole[whole.size() - ending.size()] = '_';
    return whole;
  };
  const auto floats = [&](const std::string& own_name, int64_t count) {
    const bool scalar = count == 1 && globals.form == GlobalForm::kMultiplier;
    return count == 0 ? std::nullopt
                      : std::optional(files::TensorHeading{own_name, DType::kF32,
                                                           scalar ? Shape() : Shape{count}});
  };
  if (convention == nullptr) {
    if (data_layout_ != nullptr) codes_.shape = StoredShape(*data_layout_, codes_.shape);
    if (scale_layout_ != nullptr) scales_->shape = StoredShape(*scale_layout_, scales_->shape);
    global_ = floats(name + GlobalSuffix(globals.form), globals.weight);
    return;
  }
  global_ = floats(named(convention->global), globals.weight);
  input_ = floats(named(convention->input_global), globals.input);
  if (convention->scales.empty()) {
    codes_ = {name, DType::kU8, GgmlStreamShape(format, shape), &files::GgmlTypeOf(format)};
    scales_.reset();
    return;
  }
  codes_.name = transposed ? name : named(format.element == kE2M1 ? convention->codes : ".weight");
  scales_->name = named(convention->scales);
  if (format.scale == kE8M0) scales_->dtype = DType::kU8;
  if (transposed) {
    for (Shape* stored : {&codes_.shape, &scales_->shape}) std::swap((*stored)[1], (*stored)[2]);
  }
  if (convention->name == "gpt-oss") {
    codes_.shape = scales_->shape;
    codes_.shape.push_back(format.block / 2);
  }
}

std::vector<files::TensorHeading> WeightWriter::headings() const {
  std::vector<files::TensorHeading> all = {codes_};
  for (const auto& part : {scales_, global_, input_}) {
    if (part) all.push_back(*part);
  }
  return all;
}

void WeightWriter::Record(Metadata& metadata, const Recipe& recipe) const {
  metadata[kRecipeKey + codes_.name] = recipe.name;
  RecordLayout(metadata, codes_.name, data_layout_, CodesShape(format_, shape_));
  RecordLayout(metadata, scales_->name, scale_layout_, ScalesShape(format_, shape_));
}

void WeightWriter::Append(files::TensorWriter& file, const Quantized& part) const {
  if (!scales_) return file.Append(codes_.name, ToGgmlBlocks(part));
  if (transposed_) {
    file.Append(codes_.name, Transposed(part.codes));
    return file.Append(scales_->name, Transposed(part.scales));
  }
  file.Append(codes_.name,
              data_layout_ != nullptr ? ToLayout(part.codes, *data_layout_) : part.codes);
  file.Append(scales_->name,
              scale_layout_ != nullptr ? ToLayout(part.scales, *scale_layout_) : part.scales);
}

void WeightWriter::WriteGlobals(files::TensorWriter& file, const std::optional<GlobalScale>& weight,
                                const std::optional<GlobalScale>& input) const {
  const auto write = [&](const files::TensorHeading& heading, const GlobalScale& scale) {
    file.Append(heading.name, CopyTensor(DType::kF32, heading.shape, scale.AllStored()));
  };
  if (global_) write(*global_, weight.value_or(GlobalScale()));
  if (input_) write(*input_, input.value_or(GlobalScale()));
}

void AddFloatScales(CheckpointWriter& writer, const Convention& to, const std::string& beside,
                    const std::string& name, const Tensor& scales, const Scheme& scheme) {
  // compressed-tensors keeps a dimension of 1 where the others have none.
  const bool keeps_ones = to.name == "compressed-tensors";
  Shape shape;
  if (scheme.rows != 0) shape.push_back(scales.shape[1]);
  if (scheme.columns != 0 || keeps_ones) shape.push_back(scheme.columns != 0 ? scales.shape[2] : 1);
  const DType dtype = keeps_ones ? scales.dtype : DType::kF32;
  writer.Add(beside, {{name, dtype, shape}}, [name, scales, dtype](files::TensorWriter& file) {
    if (dtype == scales.dtype) return file.Append(name, scales);
    const std::vector<double> values = Values(scales);
    file.Append(name,
                CopyTensor(dtype, scales.shape, std::vector<float>(values.begin(), values.end())));
  });
}

void AddTiles(CheckpointWriter& writer, const Convention& to, const Weight& weight) {
  const Tensor& codes = weight.data.tensor;
  writer.Add(
      weight.data.name, {{weight.name, codes.dtype, codes.shape}},
      [&weight](files::TensorWriter& file) { file.Append(weight.name, weight.data.tensor); });
  AddFloatScales(writer, to, weight.data.name, LayerName(weight.name).append(to.scales),
                 weight.scales.value().tensor, weight.scheme.value());
}

void AddCacheScales(CheckpointWriter& writer, const Convention& to, const Checkpoint& source) {
  for (const CacheScale& scale : source.cache_scales) {
    const std::string name = to.name == "modelopt"
                                 ? fmt::format("{0}.{1}_proj.{1}_scale", scale.attention, scale.of)
                                 : fmt::format("{}.{}_scale", scale.attention, scale.of);
    AddFloatScales(writer, to, scale.tensor, name, source.container->tensors.at(scale.tensor),
                   kFp8PerTensor);
  }
}

}  // namespace fpemu::checkpoint
