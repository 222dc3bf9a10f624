// Writes a file of any kind piece by piece, from a plan that is made before the tensors exist.
#pragma once

#include <functional>
#include <string>

#include "files/containers.h"
#include "files/output_file.h"

namespace fpemu::files {

struct TensorHeading {
  std::string name;
  DType dtype;
  Shape shape;
  const GgmlType* ggml_type = nullptr;  // for a U8 stream of such blocks

  int64_t byte_count() const { return ItemCount(shape) * Info(dtype).item_bytes; }
};

std::vector<TensorHeading> HeadingsOf(const TensorMap& tensors);

[[noreturn]] void FailNameTaken(const std::string& name);

struct FilePlan {
  struct Range {
    int64_t start;
    int64_t size;
    int64_t written = 0;
    uint32_t crc = 0;
  };
  using Ranges = std::map<std::string, Range>;

  // Fails if the name is taken, and past the limits, where the file could not be read again.
  void Place(const TensorHeading& tensor, int64_t start);

  std::string header;
  Ranges ranges;
  bool needs_crc = false;
  std::function<void(OutputFile&, const Ranges&)> finish;  // writes what is left, if anything
};

FilePlan PlanSafetensors(std::vector<TensorHeading> tensors, const Metadata& metadata);
// `entries` is metadata as Container::gguf_entries has it, and replaces `metadata` of the same key.
FilePlan PlanGguf(const std::vector<TensorHeading>& tensors, const Metadata& metadata,
                  std::vector<std::string> entries = {});
FilePlan PlanTorch(const std::vector<TensorHeading>& tensors, const Metadata& metadata);
std::string NpyHeader(const TensorHeading& tensor);

// The plan for the kind of file that the extension names.
FilePlan PlanFile(const std::filesystem::path& path, const std::vector<TensorHeading>& tensors,
                  const Metadata& metadata);
// In lower case, with its dot.
std::string ExtensionOf(const std::filesystem::path& path);
// Whether the extension is that of a file of tensors.
bool NamesTensorFile(const std::filesystem::path& path);

class TensorWriter {
 public:
  // `on_written` is told the size of each piece.
  TensorWriter(OutputFile& output, FilePlan plan, std::function<void(int64_t)> on_written = {});

  // Adds the row-major bytes of `part` to what the tensor `name` has so far.
  void Append(const std::string& name, const Tensor& part);
  void Finish();

 private:
  OutputFile& output_;
  FilePlan plan_;
  std::function<void(int64_t)> on_written_;
};

void WriteWhole(const std::filesystem::path& path, const FilePlan& plan, const TensorMap& tensors);

template <typename T>
void AppendBytes(std::string& text, T value) {
  text.append(reinterpret_cast<const char*>(&value), sizeof value);
}

}  // namespace fpemu::files
