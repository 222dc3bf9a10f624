#include "checkpoint/marks.h"

#include <algorithm>

#include "checkpoint/config/declaration.h"
#include "checkpoint/conventions.h"

namespace fpemu::checkpoint {
namespace {

constexpr const char* kComfyKey = "_quantization_metadata";

Mark ComfyMark(const files::Json& entry) {
  Mark mark{ConventionNamed("comfyui")};
  const std::string format = NameIn(entry.is_string() ? entry : At(entry, {"format"}));
  if (format == "nvfp4") mark.format = kNvfp4;
  if (format == "mxfp8") mark.format = kMxfp8E4M3;
  mark.swizzled = mark.format.has_value();
  mark.decodable = mark.format || format.starts_with("float8_");
  Declaration declared{"ComfyUI's mark"};
  declared.KnowKeys(entry, {"format", "full_precision_matrix_mult"});
  mark.unknowns = std::move(declared.unknowns);
  return mark;
}

Mark TorchaoMark(const files::Json& entry) {
  constexpr std::pair<std::string_view, BlockFormat> kMxElements[] = {
      {"float4_e2m1fn_x2", kMxfp4}, {"float8_e4m3fn", kMxfp8E4M3}, {"float8_e5m2", kMxfp8E5M2}};
  Mark mark{ConventionNamed("torchao")};
  const std::string type = NameIn(At(entry, {"_type"}));
  const files::Json& data = At(entry, {"_data"});
  if (type == "nvfp4tensor") mark.format = kNvfp4;
  for (const auto& [element, format] : kMxElements) {
    if (type == "mxtensor" && NameIn(At(data, {"elem_dtype", "_data"})) == element)
      mark.format = format;
  }
  if (mark.format) mark.format->block = static_cast<int>(SizeIn(At(data, {"block_size"})));
  if (mark.format == kMxfp4Block16) mark.format = kMxfp4Block16;
  const bool usual =
      mark.format && std::ranges::count(kBlockFormats, *mark.format) > 0 && mark.format->scaled();
  mark.decodable = usual || type == "float8tensor";
  mark.swizzled = At(data, {"is_swizzled_scales"}) == true;
  Declaration declared{"torchao's metadata"};
  declared.KnowKeys(data,
                    {"block_size", "elem_dtype", "orig_dtype", "dtype", "is_swizzled_scales",
                     "use_triton_kernel", "kernel_preference", "mm_config", "act_quant_kwargs"});
  if (!At(data, {"act_quant_kwargs"}).empty())
    declared.NotUnderstood(kActivations, "the act_quant_kwargs");
  mark.unknowns = std::move(declared.unknowns);
  return mark;
}

bool IsTorchaoEntry(const std::string& value) {
  return value.starts_with('{') && value.find("\"_type\"") != std::string::npos;
}

}  // namespace

Marks::Marks(const files::Container& file) : file_(file) {
  const auto found = file.metadata.find(kComfyKey);
  if (found == file.metadata.end()) return;
  comfy_layers_ = files::About(std::string("the metadata ") + kComfyKey, [&] {
    return At(files::ParseJsonHeader(found->second), {"layers"});
  });
}

std::optional<Mark> Marks::Of(const std::string& layer) const {
  const std::string marker = layer + ".comfy_quant";
  if (const auto found = file_.tensors.find(marker); found != file_.tensors.end()) {
    const Tensor text = Contiguous(found->second);
    Mark mark = ComfyMark(files::About(
        marker, [&] { return files::ParseJsonHeader(files::Bytes{text.bytes()}.text()); }));
    mark.tensors = {marker};
    return mark;
  }
  // ComfyUI may list a layer without the prefix that its tensors have.
  size_t start = 0;
  do {
    const auto found = comfy_layers_.find(layer.substr(start));
    if (found != comfy_layers_.end()) return ComfyMark(*found);
    start = layer.find('.', start) + 1;
  } while (start != 0 && comfy_layers_.is_object());
  const auto found = file_.metadata.find(layer + ".weight");
  if (found == file_.metadata.end() || !IsTorchaoEntry(found->second)) return std::nullopt;
  return TorchaoMark(
      files::About("its metadata", [&] { return files::ParseJsonHeader(found->second); }));
}

void ForgetMarks(Metadata& metadata) {
  metadata.erase(kComfyKey);
  if (std::erase_if(metadata, [](const auto& entry) { return IsTorchaoEntry(entry.second); }) > 0)
    metadata.erase("tensor_names");
}

}  // namespace fpemu::checkpoint
