#pragma once

#include <cstdint>
#include <filesystem>
#include <list>
#include <span>
#include <string>
#include <string_view>

namespace fpemu::files {

// A file that gets its name only when it is complete. Where the file system allows, it has no name
// at all until then, so even a killed process leaves nothing behind.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  // For a file whose folder does not exist yet: it is kept in `workspace` meanwhile.
  OutputFile(const std::filesystem::path& folder, std::filesystem::path name,
             const std::filesystem::path& workspace);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void Write(int64_t offset, std::span<const uint8_t> bytes);
  void Write(int64_t offset, std::string_view text);
  void Commit() { CommitAs(path_); }
  void CommitIn(const std::filesystem::path& folder) { CommitAs(folder / name_); }

 private:
  void OpenIn(const std::filesystem::path& folder);
  void CommitAs(const std::filesystem::path& path);

  std::filesystem::path path_;
  std::filesystem::path name_;       // below its folder, for CommitIn
  std::filesystem::path temporary_;  // empty for a device or a pipe, which is written directly
  bool named_ = false;
  int descriptor_ = -1;
  int64_t position_ = 0;
};

// A folder that appears with all its files or not at all. They have no names while they are
// written. At the end they are gathered in a hidden folder, which one rename turns into the output.
class OutputFolder {
 public:
  explicit OutputFolder(std::filesystem::path path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  // The file must be complete before the next is added.
  OutputFile& Add(const std::string& name);
  // A file in a subfolder needs that subfolder, and a subfolder its parent, to be added first.
  void AddFolder(const std::string& name) { subfolders_.push_back(name); }
  void Commit();

 private:
  void Gather();

  std::filesystem::path path_;
  std::filesystem::path resolved_;
  std::filesystem::path hidden_;
  std::list<OutputFile> files_;
  std::list<std::string> subfolders_;
};

}  // namespace fpemu::files
