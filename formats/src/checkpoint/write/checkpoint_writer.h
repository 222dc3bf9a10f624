// The output side of every job: pieces are planned first, then written one at a time.
#pragma once

#include "checkpoint/config/model_config.h"
#include "checkpoint/write/folder_contents.h"
#include "files/tensor_writer.h"
#include "fpemu/formats/checkpoint/conversion.h"
#include "wording.h"

namespace fpemu::checkpoint {

struct OutputKind {
  bool folder = false;
  bool gguf = false;  // the one file, or the weights in the folder
};

// What the name of the output asks for. `folder_for_file` counts where the source is no model.
OutputKind KindOfOutput(const Checkpoint& source, const std::filesystem::path& output,
                        const Convention* convention, bool folder_for_file);

class CheckpointWriter {
 public:
  using Fill = std::function<void(files::TensorWriter&)>;

  // Fails at once if the output would replace any of the source. A dry run needs no output.
  CheckpointWriter(const Checkpoint& source, std::filesystem::path output, OutputKind kind,
                   bool dry_run = false);

  OutputKind kind() const { return kind_; }
  Metadata& metadata() { return metadata_; }

  // Plans tensors that `fill` will write. They go in the shard that has `stored_name` now.
  void Add(const std::string& stored_name, std::vector<files::TensorHeading> tensors, Fill fill);
  // Plans an unchanged copy of a tensor of the source.
  void Copy(const std::string& stored_name);
  // Plans the values of a weight, rounded to `dtype`.
  void AddValues(const Weight& weight, DType dtype, bool transposed = false);
  // Copies a weight. Blocks that only GGUF can hold are decoded if possible. Other such blocks make
  // no model, so they are refused for a folder, and copied into a file as bytes.
  void PassThrough(const Weight& weight);

  // `configuration` is for a folder. Tells `outcome` of whatever the output is without.
  void Write(const TextFiles& configuration, const Progress& progress, Outcome& outcome);

 private:
  struct Shard {
    std::vector<files::TensorHeading> tensors;
    std::vector<Fill> fills;
  };
  using OnWritten = std::function<void(int64_t)>;

  files::FilePlan PlanShard(const Shard& shard, const std::filesystem::path& name,
                            const Metadata& metadata) const;
  std::string ShardName(int number, size_t position) const;
  void WriteFolder(TextFiles texts, const OnWritten& on_written);
  void Remark(Outcome& outcome) const;

  const Checkpoint& source_;
  std::filesystem::path output_;
  OutputKind kind_;
  bool dry_run_;
  Metadata metadata_;
  FolderContents others_;
  std::map<int, Shard> shards_;
  std::vector<std::string> undecoded_;
  int64_t bytes_ = 0;
};

}  // namespace fpemu::checkpoint
