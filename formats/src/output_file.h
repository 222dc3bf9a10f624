#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace fpemu {

// A file that gets its name only when it is complete. Where the file system allows, it has no name
// at all until then, so even a killed process leaves nothing behind.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  // For a file whose folder does not exist yet: it is kept in `workspace` meanwhile.
  OutputFile(std::filesystem::path path, const std::filesystem::path& workspace);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void Write(int64_t offset, std::span<const uint8_t> bytes);
  void Write(int64_t offset, std::string_view text);
  void Commit() { CommitAs(path_); }
  void CommitAs(const std::filesystem::path& path);

 private:
  void OpenIn(const std::filesystem::path& folder);
  [[noreturn]] void FailWriting() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;  // empty for a device or a pipe, which is written directly
  bool named_ = false;
  int descriptor_ = -1;
  int64_t position_ = 0;
};

// A hidden name in `folder` that nothing else uses.
std::filesystem::path TemporaryName(const std::filesystem::path& folder);

}  // namespace fpemu
