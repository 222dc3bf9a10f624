#include "checkpoint/write/checkpoint_writer.h"

#include <algorithm>

#include "checkpoint/conventions.h"
#include "checkpoint/recorded.h"
#include "fpemu/formats/files.h"

namespace fpemu::checkpoint {
namespace {

namespace fs = std::filesystem;

void FillFile(files::OutputFile& file, files::FilePlan plan,
              const std::vector<CheckpointWriter::Fill>& fills,
              const std::function<void(int64_t)>& on_written) {
  files::TensorWriter writer(file, std::move(plan), on_written);
  for (const CheckpointWriter::Fill& fill : fills) fill(writer);
  writer.Finish();
}

}  // namespace

OutputKind KindOfOutput(const Checkpoint& source, const fs::path& output,
                        const Convention* convention, bool folder_for_file) {
  const std::string extension = files::ExtensionOf(output);
  const bool named_gguf = extension == ".gguf";
  const OutputKind kind{
      .folder = source.is_model() ? !named_gguf && extension != ".safetensors" : folder_for_file,
      .gguf = named_gguf || Is(convention, "gguf")};
  if (named_gguf && convention != nullptr && !Is(convention, "gguf"))
    Fail("a .gguf file cannot follow {}. Name a folder or a .safetensors file.", convention->name);
  if (kind.gguf && !named_gguf && !kind.folder && files::NamesTensorFile(output)) {
    Fail("GGUF is one file. Give the output the extension .gguf, not {}.",
         output.extension().string());
  }
  return kind;
}

CheckpointWriter::CheckpointWriter(const Checkpoint& source, fs::path output, OutputKind kind,
                                   bool dry_run)
    : source_(source), output_(std::move(output)), kind_(kind), dry_run_(dry_run) {
  if (output_.empty() && !dry_run) Fail("the name of the output is empty");
  if (!output_.empty()) RefuseToOverwrite(output_, {source.path});
  std::error_code error;
  if (kind_.folder && fs::exists(output_, error) &&
      !(fs::is_directory(output_) && fs::is_empty(output_))) {
    Fail("{} exists and is not an empty folder. Remove it, or choose another name.",
         output_.string());
  }
  if ((source.kind == "GGUF") == kind_.gguf) metadata_ = source.metadata;
  for (const std::string& key : source.container->gguf_nested) metadata_.erase(key);
  if (kind_.folder && !kind_.gguf) metadata_.emplace("format", "pt");
  if (kind_.folder) others_ = ListOtherContents(source, output_);
}

void CheckpointWriter::Add(const std::string& stored_name,
                           std::vector<files::TensorHeading> tensors, Fill fill) {
  const std::map<std::string, int>& shards = source_.container->shards;
  const bool sharded = kind_.folder && !kind_.gguf && !shards.empty();
  Shard& shard = shards_[sharded ? shards.at(stored_name) : 0];
  for (files::TensorHeading& tensor : tensors) {
    bytes_ += tensor.byte_count();
    shard.tensors.push_back(std::move(tensor));
  }
  shard.fills.push_back(std::move(fill));
}

void CheckpointWriter::Copy(const std::string& name) {
  const files::Container& file = *source_.container;
  const Tensor& tensor = file.tensors.at(name);
  const files::GgmlType* blocks =
      file.ggml_types.contains(name) ? file.ggml_types.at(name) : nullptr;
  Add(name, {{name, tensor.dtype, tensor.shape, blocks}},
      [name, &tensor](files::TensorWriter& writer) { writer.Append(name, tensor); });
}

void CheckpointWriter::AddValues(const Weight& weight, DType dtype, bool transposed) {
  Shape shape = weight.shape;
  if (transposed) std::swap(shape[1], shape[2]);
  Forget(metadata_, weight);
  Add(weight.data.name, {{weight.name, dtype, shape}},
      [&weight, dtype, transposed](files::TensorWriter& writer) {
        const auto write = [&](const Weight& part) {
          const Tensor values = EffectiveValues(part, dtype);
          writer.Append(weight.name, transposed ? Transposed(values) : values);
        };
        ForEachPart(weight, write, transposed ? weight.shape[1] : 0);
      });
}

void CheckpointWriter::PassThrough(const Weight& weight) {
  if (!kind_.gguf && source_.container->ggml_types.contains(weight.data.name)) {
    if (HasValues(weight)) return AddValues(weight, DType::kF32);
    if (kind_.folder)
      Fail("{} is {}, which fpemu does not decode and only GGUF holds", weight.name, weight.type);
    undecoded_.push_back(fmt::format("{} ({})", weight.name, weight.type));
  }
  for (const std::string& name : weight.stored_names) Copy(name);
}

files::FilePlan CheckpointWriter::PlanShard(const Shard& shard, const fs::path& name,
                                            const Metadata& metadata) const {
  return files::About("cannot write " + output_.string(), [&] {
    return kind_.gguf ? files::PlanGguf(shard.tensors, metadata, source_.container->gguf_entries)
                      : files::PlanFile(name, shard.tensors, metadata);
  });
}

void CheckpointWriter::Write(const TextFiles& configuration, const Progress& progress,
                             Outcome& outcome) {
  Remark(outcome);
  int64_t written = 0;
  const auto on_written = [&](int64_t bytes) {
    written += bytes;
    if (progress) progress("writing", static_cast<double>(written) / static_cast<double>(bytes_));
  };
  if (kind_.folder) return WriteFolder(configuration, on_written);
  const Shard& all = shards_[0];
  files::FilePlan plan = PlanShard(all, output_, metadata_);
  if (dry_run_) return;
  files::OutputFile file(output_);
  FillFile(file, std::move(plan), all.fills, on_written);
  file.Commit();
}

// Loaders look for particular names, such as diffusion_pytorch_model.safetensors, so a shard keeps
// its own wherever a loader could find it under that.
std::string CheckpointWriter::ShardName(int number, size_t position) const {
  if (kind_.gguf) return "model.gguf";
  const files::Container& file = *source_.container;
  if (source_.is_model() && (file.files.size() == 1 || !file.index.empty()) &&
      files::ExtensionOf(file.files[number]) == ".safetensors") {
    return NameInFolder(source_, file.files[number]);
  }
  const bool of_diffusers =
      file.files[0].filename().string().starts_with("diffusion_pytorch_model");
  const std::string stem = of_diffusers ? "diffusion_pytorch_model" : "model";
  if (shards_.size() == 1) return stem + ".safetensors";
  return fmt::format("{}-{:05}-of-{:05}.safetensors", stem, position + 1, shards_.size());
}

void CheckpointWriter::WriteFolder(TextFiles texts, const OnWritten& on_written) {
  std::vector<std::string> names;
  std::map<std::string, std::string> shard_of;
  for (const auto& [number, shard] : shards_) {
    names.push_back(ShardName(number, names.size()));
    for (const files::TensorHeading& tensor : shard.tensors) {
      if (!shard_of.emplace(tensor.name, names.back()).second) files::FailNameTaken(tensor.name);
    }
  }
  const fs::path& old_index = source_.container->index;
  const bool keeps_index =
      !kind_.gguf && source_.is_model() && old_index.native().ends_with(".safetensors.index.json");
  if (keeps_index || shards_.size() > 1) {
    files::Json index = keeps_index ? files::ReadJsonFile(old_index) : files::Json::object();
    if (!index["metadata"].is_object()) index["metadata"] = files::Json::object();
    index["metadata"]["total_size"] = bytes_;
    index["weight_map"] = shard_of;
    texts[keeps_index ? NameInFolder(source_, old_index) : "model.safetensors.index.json"] =
        files::FormatJsonFile(index);
  }
  for (const std::string& name : others_.files) {
    if (!texts.contains(name) && std::ranges::count(names, name) == 0) continue;
    Fail("the output needs the name {}, which another file in {} has. Move that file.", name,
         source_.config.folder.string());
  }
  // Readers join the metadata of all shards, so the first carries it. torchao reads each by itself.
  const bool repeats = metadata_.contains("tensor_names");
  const auto plan = [&](const Shard& shard, const std::string& name) {
    return PlanShard(shard, name,
                     repeats || name == names[0] ? metadata_ : Metadata{*metadata_.find("format")});
  };
  auto name = names.begin();
  if (dry_run_) {
    for (const auto& [number, shard] : shards_) plan(shard, *name++);
    return;
  }
  files::OutputFolder folder(output_);
  for (const std::string& subfolder : others_.folders) folder.AddFolder(subfolder);
  for (const auto& [file, text] : texts) folder.Add(file).Write(0, text);
  for (const auto& [number, shard] : shards_) {
    FillFile(folder.Add(*name), plan(shard, *name), shard.fills, on_written);
    ++name;
  }
  for (const std::string& file : others_.files)
    folder.Add(file).Write(0, files::MapAnyFile(source_.config.folder / file).span);
  folder.Commit();
}

void CheckpointWriter::Remark(Outcome& outcome) const {
  const auto add = [](std::vector<std::string>& lines, std::string_view text,
                      const std::vector<std::string>& names) {
    if (!names.empty()) lines.push_back(fmt::format("{}: {}", text, FirstNames(names)));
  };
  add(outcome.warnings, "copied as raw bytes, since fpemu does not decode that type", undecoded_);
  std::vector<std::string> names;
  for (const auto& [name, reason] : source_.unreadable) names.push_back(files::Quoted(name));
  add(outcome.warnings, "left out, since fpemu cannot read that type", names);
  const std::vector<std::string>& nested = source_.container->gguf_nested;
  if (kind_.gguf) add(outcome.warnings, "left out, since ggml refuses arrays of arrays", nested);
  if (!undecoded_.empty() || !names.empty() || !nested.empty()) outcome.lossless = false;

  names.clear();
  std::ranges::copy_if(others_.files, std::back_inserter(names),
                       [](const std::string& name) { return files::NamesTensorFile(name); });
  add(outcome.notes, "copied as they are, being other files of tensors", names);
  add(outcome.notes, "not copied, being the source's record of its own files", others_.records);
  if ((source_.kind == "GGUF") != kind_.gguf) {
    outcome.lossless = false;
    outcome.notes.emplace_back(
        "tensors keep their names: fpemu does not map a model's architecture or tokenizer to or "
        "from GGUF");
  } else if (source_.is_model() && !kind_.folder) {
    outcome.lossless = false;
    outcome.notes.emplace_back(
        "one file holds the tensors alone, without config.json and the rest of the folder");
  }
}

}  // namespace fpemu::checkpoint
