#include "images.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <set>
#include <vector>

#include "fpemu/formats/error.h"
#include "session.h"

namespace fpemu::stand_in {
namespace {

constexpr uint32_t kWrapperMagic = 0x466243B1;  // nvcc's struct that points to a fat binary
constexpr uint32_t kFatMagic = 0xBA55ED50;
constexpr uint32_t kElfMagic = 0x464C457F;

template <typename T>
T FieldAt(std::string_view bytes, size_t offset) {
  if (offset + sizeof(T) > bytes.size()) Fail("a fat binary or its machine code is cut short");
  T field;
  std::memcpy(static_cast<void*>(&field), bytes.data() + offset, sizeof(T));
  return field;
}

// Every system with a package manager has these two libraries, but few have their headers.
template <typename Function>
Function* Unpacker(const char* library, const char* name) {
  void* own = dlopen(library, RTLD_LAZY);
  if (own == nullptr) Fail("the program's code is compressed, and {} is not installed", library);
  return reinterpret_cast<Function*>(dlsym(own, name));
}

// The code for one architecture, with its header.
class Entry {
 public:
  explicit Entry(std::string_view rest) : bytes_(rest) {
    constexpr size_t kLeastHeader = 64;
    const auto header = FieldAt<uint32_t>(rest, 4);
    const auto payload = FieldAt<uint64_t>(rest, 8);
    if (header < kLeastHeader || header > rest.size() || payload > rest.size() - header)
      Fail("a fat binary is damaged");
    bytes_ = rest.substr(0, header + payload);
  }

  size_t size() const { return bytes_.size(); }
  bool is_ptx() const { return FieldAt<uint16_t>(bytes_, 0) == 1; }
  bool is_machine_code() const { return FieldAt<uint16_t>(bytes_, 0) == 2; }
  int architecture() const { return FieldAt<int32_t>(bytes_, 28); }
  // 2 for an "a" target, which only that architecture runs, and 1 for the "f" of its family.
  int narrowness() const { return HasFlag(20) ? 2 : HasFlag(21) ? 1 : 0; }
  // A driver takes the highest that fits.
  std::pair<int, int> rank() const { return {architecture(), narrowness()}; }

  bool Fits(int capability) const {
    if (narrowness() == 2) return architecture() == capability;
    const bool same_family = architecture() / 10 == capability / 10;
    return architecture() <= capability && (same_family || (is_ptx() && narrowness() == 0));
  }

  std::string Name() const {
    return fmt::format("{}_{}{}", is_ptx() ? "compute" : "sm", architecture(),
                       std::array{"", "f", "a"}[narrowness()]);
  }

  std::string Contents() const {
    constexpr uint64_t kMostBytes = INT32_MAX;
    const std::string_view payload = bytes_.substr(FieldAt<uint32_t>(bytes_, 4));
    const bool is_zstd = HasFlag(15);
    if (!is_zstd && !HasFlag(13)) return std::string(payload);
    const std::string_view packed = payload.substr(0, FieldAt<uint32_t>(bytes_, 16));
    std::string plain(std::min(FieldAt<uint64_t>(bytes_, 56), kMostBytes), '\0');
    const size_t size =
        is_zstd ? Unpacker<size_t(void*, size_t, const void*, size_t)>(
                      "libzstd.so.1", "ZSTD_decompress")(plain.data(), plain.size(), packed.data(),
                                                         packed.size())
                : Unpacker<int(const char*, char*, int, int)>("liblz4.so.1", "LZ4_decompress_safe")(
                      packed.data(), plain.data(), static_cast<int>(packed.size()),
                      static_cast<int>(plain.size()));
    if (size != plain.size()) Fail("a fat binary is damaged");
    return plain;
  }

  // Of machine code: the architecture of the PTX that it was made from. It stands in a note since
  // version 8 of the format, and in the header's flags before.
  int SourceArchitecture() const {
    constexpr std::string_view kNote("\xE8\x03\0\0NVIDIA Corp\0", 16);
    const std::string elf = Contents();
    if (FieldAt<uint8_t>(elf, 8) < 8) return FieldAt<uint8_t>(elf, 50);
    const size_t note = elf.find(kNote);
    return note != std::string::npos ? FieldAt<uint16_t>(elf, note + kNote.size() + 2)
                                     : architecture();
  }

 private:
  bool HasFlag(int bit) const { return (FieldAt<uint64_t>(bytes_, 40) >> bit & 1) != 0; }

  std::string_view bytes_;
};

// PTX for another architecture than the machine code's may be other code, under __CUDA_ARCH__.
std::optional<Entry> ChoosePtx(std::vector<Entry> entries) {
  std::erase_if(entries, [](const Entry& own) { return !own.Fits(TheCard().capability); });
  std::ranges::sort(entries, std::greater(), &Entry::rank);
  const auto machine_code = std::ranges::find_if(entries, &Entry::is_machine_code);
  const int source = machine_code != entries.end() ? machine_code->SourceArchitecture() : 0;
  for (const Entry& own : entries) {
    if (own.is_ptx() &&
        (source == 0 || own.rank() == std::pair(source, machine_code->narrowness())))
      return own;
  }
  return std::nullopt;
}

std::string PtxOfFatBinary(std::string_view image, std::string_view owner) {
  const size_t header = std::min<size_t>(FieldAt<uint16_t>(image, 6), image.size());
  std::vector<Entry> entries;
  for (std::string_view rest = image.substr(header, FieldAt<uint64_t>(image, 8)); !rest.empty();)
    rest.remove_prefix(entries.emplace_back(rest).size());
  if (const std::optional<Entry> chosen = ChoosePtx(entries)) return chosen->Contents();
  if (owner.starts_with("libtorch"))
    Fail("PyTorch launches a kernel of its own, which has no PTX for sm_{}", TheCard().capability);
  std::set<std::string> names;
  for (const Entry& entry : entries) names.insert(entry.Name());
  Fail("{} has no PTX for sm_{}, only {}. Build it with: nvcc -cudart shared {}", owner,
       TheCard().capability, fmt::join(names, ", "), NeededFlags());
}

}  // namespace

std::string PtxOfImage(const void* image, std::string_view owner, size_t most_bytes) {
  if (TheCard().capability == 0) Fail("{} has a CUDA kernel, which AMD's card does not run", owner);
  const auto* start = static_cast<const char*>(image);
  const std::string_view bytes(start, std::min<size_t>(most_bytes, INT64_MAX / 2));
  const auto magic = FieldAt<uint32_t>(bytes, 0);
  if (magic == kWrapperMagic && most_bytes == SIZE_MAX) {
    constexpr uint32_t kLinkedVersion = 2;
    if (FieldAt<uint32_t>(bytes, 4) == kLinkedVersion)
      Fail(
          "{} has device code that is linked, and so no PTX. Build it without -rdc and -dc, with: "
          "nvcc -cudart shared {}",
          owner, NeededFlags());
    return PtxOfImage(FieldAt<const void*>(bytes, 8), owner);
  }
  if (magic == kFatMagic) return PtxOfFatBinary(bytes, owner);
  if (magic == kElfMagic)
    Fail(
        "{} is machine code with no PTX. Compile it inside `fpemu simulate`, or with: nvcc -fatbin "
        "{}",
        owner, NeededFlags());
  return {start, strnlen(start, bytes.size())};
}

}  // namespace fpemu::stand_in
