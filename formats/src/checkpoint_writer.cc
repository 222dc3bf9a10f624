#include "checkpoint_writer.h"

#include <algorithm>

#include "fpemu/formats/files.h"
#include "fpemu/formats/names.h"
#include "recorded.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;

// Tokenizers, licences and the like: whatever is neither weights nor about their storage.
bool TravelsWithModel(const fs::directory_entry& entry) {
  static const std::set<fs::path> kOtherWeights = {".h5", ".msgpack", ".onnx", ".ot", ".ckpt"};
  const std::string name = entry.path().filename();
  return entry.is_regular_file() && !name.starts_with('.') && !NamesTensorFile(name) &&
         !kOtherWeights.contains(entry.path().extension()) && !name.ends_with(".index.json") &&
         name != "config.json" && name != "hf_quant_config.json";
}

void CopyOtherFiles(const fs::path& from, OutputFolder& to) {
  for (const auto& entry : fs::directory_iterator(from)) {
    if (TravelsWithModel(entry)) {
      to.Add(entry.path().filename()).Write(0, MapAnyFile(entry.path()).span);
    }
  }
}

void FillFile(OutputFile& file, FilePlan plan, const std::vector<CheckpointWriter::Fill>& fills,
              const std::function<void(int64_t)>& on_written) {
  TensorWriter writer(file, std::move(plan), on_written);
  for (const CheckpointWriter::Fill& fill : fills) fill(writer);
  writer.Finish();
}

Tensor Narrowed(const Tensor& f32, DType dtype) {
  if (dtype == DType::kF32) return f32;
  const NewTensor narrow(dtype, f32.shape);
  const FloatFormat& format = *Info(dtype).format;
  for (int64_t i = 0, count = f32.items(); i < count; ++i) {
    StoreItem(narrow.data + 2 * i, 2, Encode(format, Decode(kF32, LoadItem(f32.data + 4 * i, 4))));
  }
  return narrow.tensor;
}

}  // namespace

CheckpointWriter::CheckpointWriter(const Checkpoint& source, fs::path output, OutputKind kind)
    : source_(source), output_(std::move(output)), kind_(kind) {
  if (output_.empty()) Fail("the name of the output is empty");
  if (kind_ == OutputKind::kFile && ExtensionOf(output_) == ".gguf") kind_ = OutputKind::kGguf;
  RefuseToOverwrite(output_, {source.path});
  std::error_code error;
  if (kind_ == OutputKind::kFolder && fs::exists(output_, error) &&
      !(fs::is_directory(output_) && fs::is_empty(output_))) {
    Fail("{} exists and is not an empty folder. Remove it, or choose another name.",
         output_.string());
  }
  if ((source.kind == "GGUF") == (kind_ == OutputKind::kGguf)) metadata_ = source.metadata;
  if (kind_ == OutputKind::kFolder) metadata_.emplace("format", "pt");
}

void CheckpointWriter::Add(const std::string& stored_name, std::vector<TensorHeading> tensors,
                           Fill fill) {
  const std::map<std::string, int>& shards = source_.container->shards;
  Shard& shard =
      shards_[kind_ == OutputKind::kFolder && !shards.empty() ? shards.at(stored_name) : 0];
  for (TensorHeading& tensor : tensors) {
    bytes_ += tensor.byte_count();
    shard.tensors.push_back(std::move(tensor));
  }
  shard.fills.push_back(std::move(fill));
}

void CheckpointWriter::Copy(const std::string& name) {
  const Container& file = *source_.container;
  const Tensor& tensor = file.tensors.at(name);
  const GgmlType* blocks = file.ggml_types.contains(name) ? file.ggml_types.at(name) : nullptr;
  Add(name, {{name, tensor.dtype, tensor.shape, blocks}},
      [name, &tensor](TensorWriter& writer) { writer.Append(name, tensor); });
}

void CheckpointWriter::AddValues(const Weight& weight, DType dtype, bool transposed) {
  Shape shape = weight.shape;
  if (transposed) std::swap(shape[1], shape[2]);
  Forget(metadata_, weight);
  Add(weight.data.name, {{weight.name, dtype, shape}},
      [&weight, dtype, transposed](TensorWriter& writer) {
        const auto write = [&](const Weight& part) {
          const Tensor values = part.format ? Dequantize(LoadQuantized(part), dtype)
                                            : Narrowed(LoadValues(part), dtype);
          writer.Append(weight.name, transposed ? Permute(values, {1, 0}) : values);
        };
        ForEachPart(weight, write, transposed ? weight.shape[1] : 0);
      });
}

void CheckpointWriter::PassThrough(const Weight& weight, std::vector<std::string>& undecoded) {
  if (kind_ != OutputKind::kGguf && source_.container->ggml_types.contains(weight.data.name)) {
    if (HasValues(weight)) return AddValues(weight, DType::kF32);
    undecoded.push_back(fmt::format("{} ({})", weight.name, weight.type));
  }
  for (const std::string& name : weight.stored_names) Copy(name);
}

void CheckpointWriter::Write(const QuantizedLayers& layers, const Progress& progress) {
  int64_t written = 0;
  const auto on_written = [&](int64_t bytes) {
    written += bytes;
    if (progress) progress("writing", static_cast<double>(written) / static_cast<double>(bytes_));
  };
  if (kind_ == OutputKind::kFolder) return WriteFolder(layers, on_written);
  const Shard& all = shards_[0];
  FilePlan plan = About("cannot write " + output_.string(), [&] {
    return kind_ == OutputKind::kGguf
               ? PlanGguf(all.tensors, metadata_, source_.container->gguf_entries)
               : PlanFile(output_, all.tensors, metadata_);
  });
  OutputFile file(output_);
  FillFile(file, std::move(plan), all.fills, on_written);
  file.Commit();
}

void CheckpointWriter::WriteFolder(const QuantizedLayers& layers,
                                   const std::function<void(int64_t)>& on_written) {
  TextFiles texts = ConfigFiles(source_.config, layers);
  std::vector<std::string> names;
  std::map<std::string, std::string> index;
  for (const auto& [number, shard] : shards_) {
    names.push_back(shards_.size() == 1 ? "model.safetensors"
                                        : fmt::format("model-{:05}-of-{:05}.safetensors",
                                                      names.size() + 1, shards_.size()));
    for (const TensorHeading& tensor : shard.tensors) {
      if (!index.emplace(tensor.name, names.back()).second) FailNameTaken(tensor.name);
    }
  }
  if (shards_.size() > 1) texts["model.safetensors.index.json"] = ShardIndex(index, bytes_);

  OutputFolder folder(output_);
  for (const auto& [name, text] : texts) folder.Add(name).Write(0, text);
  if (!source_.config.folder.empty()) CopyOtherFiles(source_.config.folder, folder);
  // Readers join the metadata of all shards, so the first carries it.
  Metadata metadata = metadata_;
  auto name = names.begin();
  for (const auto& [number, shard] : shards_) {
    FillFile(folder.Add(*name++), PlanSafetensors(shard.tensors, metadata), shard.fills,
             on_written);
    metadata = {*metadata_.find("format")};
  }
  folder.Commit();
}

void RefuseProblems(const Checkpoint& source) {
  if (source.problems.empty()) return;
  Fail("{}: {}{}", source.path.string(), source.problems[0],
       source.problems.size() > 1 ? " (`fpemu inspect` lists more problems)" : "");
}

std::vector<std::string> OtherSchemes(const Checkpoint& source) {
  std::vector<std::string> layers;
  for (const Weight& weight : source.weights) {
    for (const std::string_view ending : {".weight_scale", ".weight_scale_inv", ".qweight"}) {
      if (!weight.name.ends_with(ending)) continue;
      layers.push_back(weight.name.substr(0, weight.name.size() - ending.size()));
    }
  }
  return layers;
}

std::string UndecodedMessage(const std::vector<std::string>& names) {
  return fmt::format("copied as raw bytes, since fpemu does not decode that type: {}",
                     FirstNames(names));
}

}  // namespace fpemu
