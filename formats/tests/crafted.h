// Files made byte by byte, such as no writer would make.
#pragma once

#include <fmt/core.h>
#include <zlib.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fpemu::crafted {

template <typename... Fields>
std::string Packed(Fields... fields) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  return bytes;
}

inline std::string Repeated(std::string_view piece, size_t count) {
  std::string text;
  text.reserve(piece.size() * count);
  while (count-- > 0) text += piece;
  return text;
}

// A length of 8 bytes and the text: a string of GGUF, or the header of a safetensors file.
inline std::string Sized(const std::string& text) { return Packed(uint64_t{text.size()}) + text; }

inline std::string Npy(std::string_view type, std::string_view shape, bool fortran = false) {
  const std::string header = fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}\n",
                                         type, fortran ? "True" : "False", shape);
  return std::string("\x93NUMPY\2\0", 8) + Packed(static_cast<uint32_t>(header.size())) + header;
}

inline std::string Gguf(uint64_t tensors, uint64_t entries) {
  return "GGUF" + Packed(uint32_t{3}, tensors, entries);
}

// The sizes are in GGUF's order, fastest first.
inline std::string GgufTensor(const std::string& name, const std::vector<int64_t>& sizes,
                              uint32_t type, uint64_t offset) {
  std::string bytes = Sized(name) + Packed(static_cast<uint32_t>(sizes.size()));
  for (const int64_t size : sizes) bytes += Packed(size);
  return bytes + Packed(type, offset);
}

struct Member {
  std::string name;
  std::string contents;
  bool deflated = false;
  std::optional<uint32_t> claimed_size;
  std::optional<uint32_t> claimed_start;
};

inline std::string Deflated(const std::string& contents) {
  uLongf size = compressBound(contents.size());
  std::string packed(size, '\0');
  compress2(reinterpret_cast<Bytef*>(packed.data()), &size,
            reinterpret_cast<const Bytef*>(contents.data()), contents.size(), Z_BEST_SPEED);
  return packed.substr(2, size - 6);  // zip has neither zlib's header nor its checksum
}

inline std::string Zip(const std::vector<Member>& members) {
  const auto size32 = [](const std::string& bytes) { return static_cast<uint32_t>(bytes.size()); };
  std::string file;
  std::string directory;
  for (const Member& member : members) {
    const std::string& contents = member.contents;
    const std::string packed = member.deflated ? Deflated(contents) : contents;
    const auto crc = static_cast<uint32_t>(
        crc32_z(0, reinterpret_cast<const Bytef*>(contents.data()), contents.size()));
    const std::string fields =
        Packed(uint32_t{20}, static_cast<uint16_t>(member.deflated ? 8 : 0), uint32_t{0}, crc,
               size32(packed), member.claimed_size.value_or(size32(contents)), size32(member.name));
    directory += "PK\1\2" + Packed(uint16_t{20}) + fields + std::string(10, '\0');
    directory += Packed(member.claimed_start.value_or(size32(file))) + member.name;
    file.append("PK\3\4").append(fields).append(member.name).append(packed);
  }
  const auto count = static_cast<uint16_t>(members.size());
  return file + directory + "PK\5\6" +
         Packed(uint32_t{0}, count, count, size32(directory), size32(file), uint16_t{0});
}

// An F32 view of the storage "0", with `sizes` and `strides` as pickled tuples.
inline std::string PickledView(const std::string& sizes, const std::string& strides) {
  return "ctorch._utils\n_rebuild_tensor_v2\n((\x8C\7storagectorch\nFloatStorage\n\x8C\1"
         "0NNtQ" +
         Packed('K', uint8_t{0}) + sizes + strides + "\x89NtR";
}

inline std::string Torch(const std::string& pickle, const std::string& storage = "data") {
  return Zip({{"x/data.pkl", pickle}, {"x/data/0", storage}});
}

}  // namespace fpemu::crafted
