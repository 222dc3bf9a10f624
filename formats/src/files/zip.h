// The part of the zip format that .npz and .pt use. Zip libraries hide where a member lies, and so
// would force a copy of every tensor; here a stored member is a view of the mapped archive.
#pragma once

#include "files/tensor_writer.h"

namespace fpemu::files {

class ZipArchive {
 public:
  explicit ZipArchive(Bytes file);

  std::vector<std::string> names() const;
  // A compressed member is unpacked no further than `most` bytes, so the result may end there.
  std::optional<Bytes> Read(const std::string& name, uint64_t most = UINT64_MAX);

 private:
  struct Entry {
    uint16_t flags;
    uint16_t method;
    uint32_t crc;
    uint64_t packed_size;
    uint64_t size;
    uint64_t header;
    std::optional<Bytes> contents;
  };

  Bytes Unpack(const Entry& entry, uint64_t most) const;

  Bytes file_;
  std::map<std::string, Entry> entries_;
};

// A member holds `text`, then the bytes of `tensor`.
struct ZipMember {
  std::string name;
  std::string text;
  std::optional<TensorHeading> tensor;
};

FilePlan PlanZip(std::vector<ZipMember> members);

}  // namespace fpemu::files
