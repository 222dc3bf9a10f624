// The output side of every job: pieces are planned first, then written one at a time.
#pragma once

#include "fpemu/formats/conversion.h"
#include "model_config.h"
#include "tensor_writer.h"
#include "wording.h"

namespace fpemu {

enum class OutputKind : uint8_t { kFile, kGguf, kFolder };

class CheckpointWriter {
 public:
  using Fill = std::function<void(TensorWriter&)>;

  // Fails at once if the output would replace any of the source.
  CheckpointWriter(const Checkpoint& source, std::filesystem::path output, OutputKind kind);

  OutputKind kind() const { return kind_; }
  Metadata& metadata() { return metadata_; }

  // Plans tensors that `fill` will write. They go in the shard that has `stored_name` now.
  void Add(const std::string& stored_name, std::vector<TensorHeading> tensors, Fill fill);
  // Plans an unchanged copy of a tensor of the source.
  void Copy(const std::string& stored_name);
  // Plans the values of a weight, rounded to `dtype`.
  void AddValues(const Weight& weight, DType dtype, bool transposed = false);
  // Copies a weight. Blocks that only GGUF can hold are decoded if possible, else `undecoded` gets
  // the weight's name.
  void PassThrough(const Weight& weight, std::vector<std::string>& undecoded);

  // `layers` is for the configuration of a folder.
  void Write(const QuantizedLayers& layers, const Progress& progress);

 private:
  struct Shard {
    std::vector<TensorHeading> tensors;
    std::vector<Fill> fills;
  };

  void WriteFolder(const QuantizedLayers& layers, const std::function<void(int64_t)>& on_written);

  const Checkpoint& source_;
  std::filesystem::path output_;
  OutputKind kind_;
  Metadata metadata_;
  std::map<int, Shard> shards_;
  int64_t bytes_ = 0;
};

// Fails if the source has quantized weights that cannot be read.
void RefuseProblems(const Checkpoint& source);

// The layers in FP8 or integers with scales of their own, which fpemu copies and does not decode.
std::vector<std::string> OtherSchemes(const Checkpoint& source);

std::string UndecodedMessage(const std::vector<std::string>& names);

}  // namespace fpemu
