#include "files/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "fpemu/formats/error.h"

namespace fpemu::files {

namespace fs = std::filesystem;

namespace {

// A hidden name in `folder` that nothing else uses.
fs::path TemporaryName(const fs::path& folder) {
  std::random_device random;
  return folder / fmt::format(".fpemu-{:08x}{:08x}.partial", random(), random());
}

[[noreturn]] void FailToWrite(const fs::path& path) {
  Fail("cannot write {}: {}", path.string(),
       errno == ENOENT ? "its folder does not exist" : std::strerror(errno));
}

}  // namespace

OutputFile::OutputFile(const fs::path& path) : path_(path) {
  if (path.empty()) Fail("the name of the output file is empty");
  struct stat target = {};
  struct stat output = {};
  const bool exists = stat(path.c_str(), &target) == 0;
  if (exists && fstat(STDOUT_FILENO, &output) == 0 && target.st_dev == output.st_dev &&
      target.st_ino == output.st_ino) {
    descriptor_ = dup(STDOUT_FILENO);
  } else if (exists && !S_ISREG(target.st_mode)) {
    descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    // A rename needs no permission on the file, and root needs none at all, so the mode is read.
    if (exists && ((target.st_mode & 0222) == 0 || access(path.c_str(), W_OK) != 0)) {
      Fail("cannot write {}: it is read-only. Make it writable, or choose another name.",
           path.string());
    }
    std::error_code error;
    if (exists && fs::is_symlink(path, error)) path_ = fs::canonical(path);
    OpenIn(fs::absolute(path_).parent_path());
    if (exists) fchmod(descriptor_, target.st_mode & 0777);
  }
  if (descriptor_ < 0) FailToWrite(path_);
}

OutputFile::OutputFile(const fs::path& folder, fs::path name, const fs::path& workspace)
    : path_(folder / name), name_(std::move(name)) {
  OpenIn(workspace);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (named_) unlink(temporary_.c_str());
}

void OutputFile::OpenIn(const fs::path& folder) {
  temporary_ = TemporaryName(folder);
#ifdef O_TMPFILE
  descriptor_ = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor_ >= 0) return;
#endif
  descriptor_ = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
  if (descriptor_ < 0) FailToWrite(path_);
  named_ = true;
}

void OutputFile::Write(int64_t offset, std::span<const uint8_t> bytes) {
  if (offset != position_ && lseek(descriptor_, offset, SEEK_SET) < 0) FailToWrite(path_);
  position_ = offset + std::ssize(bytes);
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) FailToWrite(path_);
    if (written > 0) bytes = bytes.subspan(written);
  }
}

void OutputFile::Write(int64_t offset, std::string_view text) {
  Write(offset, {reinterpret_cast<const uint8_t*>(text.data()), text.size()});
}

void OutputFile::CommitAs(const fs::path& path) {
  if (temporary_.empty()) return;
  if (!named_) {
    const std::string unnamed = fmt::format("/proc/self/fd/{}", descriptor_);
    if (linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      FailToWrite(path_);
    }
    named_ = true;
  }
  // A network file system may report a full disk only on closing.
  if (close(std::exchange(descriptor_, -1)) != 0) FailToWrite(path_);
  if (rename(temporary_.c_str(), path.c_str()) != 0) FailToWrite(path_);
  named_ = false;
}

OutputFolder::OutputFolder(fs::path path)
    : path_(std::move(path)), resolved_(fs::weakly_canonical(fs::absolute(path_))) {
  if (!resolved_.has_filename()) resolved_ = resolved_.parent_path();
  hidden_ = TemporaryName(resolved_.parent_path());
  struct stat own = {};
  struct stat parent = {};
  if (stat(resolved_.c_str(), &own) == 0 && stat(resolved_.parent_path().c_str(), &parent) == 0 &&
      own.st_dev != parent.st_dev) {
    Fail("{} is a mount point, which cannot be replaced. Name a new folder inside it.",
         path_.string());
  }
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  fs::remove_all(hidden_, ignored);
}

OutputFile& OutputFolder::Add(const std::string& name) {
  // A file with no name lasts only while it is open, and a process may have only so many open.
  if (std::ssize(files_) >= sysconf(_SC_OPEN_MAX) / 2) Gather();
  return files_.emplace_back(path_, name, resolved_.parent_path());
}

void OutputFolder::Gather() {
  if (mkdir(hidden_.c_str(), 0777) != 0 && errno != EEXIST) FailToWrite(path_);
  for (const std::string& name : subfolders_) {
    if (mkdir((hidden_ / name).c_str(), 0777) != 0 && errno != EEXIST) FailToWrite(path_ / name);
  }
  subfolders_.clear();
  for (OutputFile& file : files_) file.CommitIn(hidden_);
  files_.clear();
}

void OutputFolder::Commit() {
  Gather();
  if (rename(hidden_.c_str(), resolved_.c_str()) != 0) FailToWrite(path_);
}

}  // namespace fpemu::files
