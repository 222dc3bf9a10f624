#include "files/zip.h"

#include <zlib.h>

#include <algorithm>

#include "fpemu/formats/limits.h"

namespace fpemu::files {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryEntry = "PK\1\2";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kEnd64 = "PK\6\6";
constexpr std::string_view kEnd64Locator = "PK\6\7";
constexpr uint32_t kInExtraField = 0xFFFFFFFF;
constexpr uint16_t kVersion64 = 45;
constexpr uint16_t kStored = 0;
constexpr uint16_t kDeflated = 8;
constexpr uint64_t kMembersBesideTensors = 16;  // the pickle of a .pt, its version and so on

void Expect(Cursor& cursor, std::string_view signature) {
  if (cursor.Take(4) != signature) Fail("the zip archive is damaged");
}

// A cursor at the directory, and the number of its entries.
std::pair<Cursor, uint64_t> FindDirectory(std::string_view file) {
  const size_t tail = file.size() - std::min<size_t>(file.size(), 22 + 0xFFFF);
  const size_t found = file.substr(tail).rfind(kEnd);
  if (found == std::string_view::npos || tail + found + 22 > file.size()) {
    Fail("the file is truncated: the zip archive has no end. Copy or download it again.");
  }
  const size_t end = tail + found;
  if (end >= 20 && file.substr(end - 20, 4) == kEnd64Locator) {
    Cursor record(file, Cursor(file, end - 12).Read<uint64_t>());
    Expect(record, kEnd64);
    record.Take(28);
    const auto count = record.Read<uint64_t>();
    record.Take(8);
    return {Cursor(file, record.Read<uint64_t>()), count};
  }
  return {Cursor(file, Cursor(file, end + 16).Read<uint32_t>()),
          Cursor(file, end + 10).Read<uint16_t>()};
}

// The first `size` of the `whole` bytes. Only all of them can be checked.
Bytes Inflate(std::string_view packed, uint64_t size, uint64_t whole, uint32_t crc) {
  constexpr uint64_t kBytesAtOnce = 1 << 30;
  constexpr uint64_t kBestRatio = 1032;  // of any deflate stream
  if (whole / kBestRatio > packed.size()) Fail("its size is impossible: the archive is damaged");
  const NewTensor output(DType::kU8, {static_cast<int64_t>(size)});
  z_stream stream = {};
  int status = inflateInit2(&stream, -MAX_WBITS);
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data()));
  stream.next_out = output.data;
  while (status == Z_OK) {
    stream.avail_in = std::min<uint64_t>(packed.size() - stream.total_in, kBytesAtOnce);
    stream.avail_out = std::min<uint64_t>(size - stream.total_out, kBytesAtOnce);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  inflateEnd(&stream);
  if (stream.total_out != size ||
      (size == whole && (status != Z_STREAM_END || crc32_z(0, output.data, size) != crc))) {
    Fail("its compressed data is damaged. Copy or download the file again.");
  }
  return {output.tensor.bytes(), output.tensor.owner};
}

template <typename... Fields>
std::string Record(std::string_view signature, Fields... fields) {
  std::string text(signature);
  (AppendBytes(text, fields), ...);
  return text;
}

// From the version needed to the length of the extra field, which both kinds of header have.
std::string CommonFields(const ZipMember& member, uint32_t crc, size_t extra_bytes) {
  constexpr uint16_t kUtf8Names = 1 << 11;
  constexpr uint32_t kFirstOf1980 = 0x21 << 16;
  return Record("", kVersion64, kUtf8Names, kStored, kFirstOf1980, crc, kInExtraField,
                kInExtraField, static_cast<uint16_t>(member.name.size()),
                static_cast<uint16_t>(extra_bytes));
}

uint64_t SizeOf(const ZipMember& member) {
  return member.text.size() + (member.tensor ? member.tensor->byte_count() : 0);
}

// Everything of a member but its tensor. A field of padding aligns the contents to 64 bytes.
std::string LocalPart(const ZipMember& member, uint64_t start, uint32_t crc) {
  const auto padding = static_cast<uint16_t>(-(start + 54 + member.name.size()) % 64);
  const std::string extra = Record("", uint16_t{1}, uint16_t{16}, SizeOf(member), SizeOf(member)) +
                            Record("FB", padding) + std::string(padding, '\0');
  return std::string(kLocalHeader) + CommonFields(member, crc, extra.size()) + member.name + extra +
         member.text;
}

void FinishZip(const std::vector<ZipMember>& members, OutputFile& output,
               const FilePlan::Ranges& ranges) {
  std::string directory;
  uint64_t start = 0;
  for (const ZipMember& member : members) {
    uint32_t crc =
        crc32_z(0, reinterpret_cast<const Bytef*>(member.text.data()), member.text.size());
    if (member.tensor) {
      const FilePlan::Range& range = ranges.at(member.tensor->name);
      crc = crc32_combine(crc, range.crc, range.size);
    }
    const std::string local = LocalPart(member, start, crc);
    output.Write(static_cast<int64_t>(start), local);
    const uint64_t size = SizeOf(member);
    const std::string extra = Record("", uint16_t{1}, uint16_t{24}, size, size, start);
    directory += Record(kDirectoryEntry, kVersion64) + CommonFields(member, crc, extra.size());
    directory += Record("", uint16_t{0}, uint64_t{0}, kInExtraField) + member.name + extra;
    start += local.size() - member.text.size() + size;
  }
  const uint64_t count = members.size();
  const uint64_t bytes = directory.size();
  directory +=
      Record(kEnd64, uint64_t{44}, kVersion64, kVersion64, uint64_t{0}, count, count, bytes, start);
  directory += Record(kEnd64Locator, uint32_t{0}, start + bytes, uint32_t{1});
  directory += Record(kEnd, uint32_t{0}, kInExtraField, kInExtraField, kInExtraField, uint16_t{0});
  output.Write(static_cast<int64_t>(start), directory);
}

}  // namespace

ZipArchive::ZipArchive(Bytes file) : file_(std::move(file)) {
  auto [cursor, count] = FindDirectory(file_.text());
  CheckTensorCount(count - std::min(count, kMembersBesideTensors));
  const uint64_t directory = cursor.position();
  uint64_t packed = 0;
  uint64_t unpacked = 0;
  for (uint64_t i = 0; i < count; ++i) {
    Expect(cursor, kDirectoryEntry);
    cursor.Take(4);
    Entry entry{cursor.Read<uint16_t>(), cursor.Read<uint16_t>()};
    cursor.Take(4);
    entry.crc = cursor.Read<uint32_t>();
    entry.packed_size = cursor.Read<uint32_t>();
    entry.size = cursor.Read<uint32_t>();
    const auto [name_bytes, extra_bytes, comment_bytes] = cursor.Read<std::array<uint16_t, 3>>();
    cursor.Take(8);
    entry.header = cursor.Read<uint32_t>();
    const std::string name(cursor.Take(name_bytes));
    for (Cursor extra(cursor.Take(extra_bytes)); extra.position() + 4 <= extra_bytes;) {
      const auto id = extra.Read<uint16_t>();
      Cursor field(extra.Take(extra.Read<uint16_t>()));
      for (uint64_t* wide : {&entry.size, &entry.packed_size, &entry.header}) {
        if (id == 1 && *wide == kInExtraField) *wide = field.Read<uint64_t>();
      }
    }
    cursor.Take(comment_bytes);
    CheckHeaderBytes("list of members", cursor.position() - directory);
    // Members that shared their bytes could make a small file any amount of work.
    packed += std::min<uint64_t>(entry.packed_size, file_.size());
    if (packed > file_.span.size()) Fail("the zip archive is damaged: its members overlap");
    if (entry.method != kStored) unpacked += std::min<uint64_t>(entry.size, kMaxUnpackedBytes + 1);
    if (unpacked > kMaxUnpackedBytes) {
      Fail("it unpacks to more than {} GiB, the limit. Save it without compression.",
           kMaxUnpackedBytes >> 30);
    }
    if (!entries_.emplace(name, entry).second) Fail("it has two members called {}", Quoted(name));
  }
}

std::vector<std::string> ZipArchive::names() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

std::optional<Bytes> ZipArchive::Read(const std::string& name, uint64_t most) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return std::nullopt;
  Entry& entry = found->second;
  if (!entry.contents || entry.contents->span.size() < std::min(most, entry.size)) {
    entry.contents = About("member " + Quoted(name), [&] { return Unpack(entry, most); });
  }
  return entry.contents;
}

Bytes ZipArchive::Unpack(const Entry& entry, uint64_t most) const {
  if ((entry.flags & 1) != 0) Fail("it is encrypted");
  Cursor cursor(file_.text(), entry.header);
  Expect(cursor, kLocalHeader);
  cursor.Take(22);
  const auto [name_bytes, extra_bytes] = cursor.Read<std::array<uint16_t, 2>>();
  cursor.Take(name_bytes + extra_bytes);
  const uint64_t start = cursor.position();
  const std::string_view packed = cursor.Take(entry.packed_size);
  if (entry.method == kStored) return {file_.span.subspan(start, packed.size()), file_.owner};
  if (entry.method != kDeflated) Fail("its compression method {} is not deflate", entry.method);
  return Inflate(packed, std::min(most, entry.size), entry.size, entry.crc);
}

FilePlan PlanZip(std::vector<ZipMember> members) {
  FilePlan plan{.needs_crc = true};
  int64_t end = 0;
  for (const ZipMember& member : members) {
    end += std::ssize(LocalPart(member, end, 0));
    if (!member.tensor) continue;
    plan.Place(*member.tensor, end);
    end += member.tensor->byte_count();
  }
  plan.finish = [members = std::move(members)](OutputFile& output, const FilePlan::Ranges& ranges) {
    FinishZip(members, output, ranges);
  };
  return plan;
}

}  // namespace fpemu::files
