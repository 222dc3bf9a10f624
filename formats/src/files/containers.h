// What the readers of all kinds of file share.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "files/mapped_file.h"
#include "fpemu/formats/checkpoint.h"
#include "fpemu/formats/tensor.h"

namespace fpemu::files {

// A tensor type of GGUF whose items are blocks.
struct GgmlType {
  uint32_t id;
  std::string_view name;
  int elements;
  int bytes;
  std::optional<BlockFormat> format;
};

const GgmlType& GgmlTypeOf(const BlockFormat& format);

// A file or a set of shards, with its tensors as they are stored.
struct Container : TensorFile {
  std::string kind;
  std::vector<std::filesystem::path> files;
  std::filesystem::path index;                        // of the shards, if they have one
  std::map<std::string, int> shards;                  // of each tensor, where there are several
  std::map<std::string, const GgmlType*> ggml_types;  // these tensors are U8 streams of blocks
  std::vector<std::string> gguf_entries;              // the metadata, as it is encoded
  std::vector<std::string> gguf_nested;  // keys of arrays of arrays, which ggml does not read
  std::set<std::string> untyped;         // NumPy's opaque bytes, held as U8
  std::map<std::string, std::string> unreadable;  // entries of unknown types, with the reason
};

// A file, an index of shards or a folder.
Container ReadContainer(const std::filesystem::path& path);
// The folder whose config.json belongs to `path`; empty for a lone file.
std::filesystem::path ModelFolder(const std::filesystem::path& path);

// The parsers. Their tensors are views of `file`, and their messages do not name it. `stem` is the
// name for a tensor that has none.
Container ParseContainer(const Bytes& file, const std::string& stem);
TensorFile ParseSafetensors(const Bytes& file);
Container ParseGguf(const Bytes& file);
void AddNpy(Container& container, const std::string& name, const Bytes& file);
// Why fpemu cannot read a sound .npy of this type; empty if it can. The header is enough.
std::string NpyObstacle(const Bytes& start);
// How many bytes a .npy needs, given enough of them to hold its header.
uint64_t NpyBytes(const Bytes& start);
// ZipArchive::Read, by the part of a name below the top folder.
using MemberReader = std::function<std::optional<Bytes>(const std::string&, uint64_t most)>;
TensorFile ParseTorch(const MemberReader& read, const std::string& stem);

// Replaces the FP4 stream X by the codes X and the scales X_scale.
void SplitGgmlStream(Container& container, const std::string& name);
void SplitGgmlStreams(Container& container);

// A row-major view of `file` from `offset` on. Fails if the file ends too soon.
Tensor ViewOf(const Bytes& file, uint64_t offset, DType dtype, const Shape& shape);
// Fails on a name that is taken and past the limits.
void AddTensor(TensorFile& file, const std::string& name, Tensor tensor);

// These fail past the limits of limits.h.
void CheckHeaderBytes(std::string_view what, uint64_t bytes);
void CheckTensorCount(uint64_t count);
void CheckName(std::string_view name);
void CheckRank(uint64_t rank);

// Reads little-endian values one after another. Fails at the end of the bytes.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes, uint64_t position = 0)
      : bytes_(bytes), position_(position) {}

  uint64_t position() const { return position_; }

  std::string_view Take(uint64_t count) {
    if (position_ > bytes_.size() || count > bytes_.size() - position_) {
      FailTruncated(std::max(position_ + count, count), bytes_.size());
    }
    return bytes_.substr(std::exchange(position_, position_ + count), count);
  }

  template <typename T>
  T Read() {
    T value;
    std::memcpy(&value, Take(sizeof(T)).data(), sizeof(T));
    return value;
  }

  std::string_view Line() {
    const std::string_view line = Take(bytes_.find('\n', position_) - position_);
    Take(1);
    return line;
  }

 private:
  std::string_view bytes_;
  uint64_t position_;
};

}  // namespace fpemu::files
