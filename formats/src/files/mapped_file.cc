#include "files/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "files/watched_files.h"
#include "fpemu/formats/input_files.h"

namespace fpemu::files {
namespace {

std::atomic<bool> maps_inputs = true;

Bytes MappedBytes(int descriptor, const std::filesystem::path& path, const struct stat& status) {
  const auto size = static_cast<size_t>(status.st_size);
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (address == MAP_FAILED) {
    Fail("cannot map the {} bytes of {}: {}", size, path.string(),
         errno == ENOMEM ? "the address space is too small. Raise `ulimit -v`."
                         : std::strerror(errno));
  }
  const std::shared_ptr<void> owner(address, [size](void* start) {
    StopWatching(start);
    munmap(start, size);
  });
  Watch(address, path, status);
  return {{static_cast<const uint8_t*>(address), size}, owner};
}

Bytes CopiedBytes(int descriptor, const std::filesystem::path& path, const struct stat& status) {
  const auto size = static_cast<size_t>(status.st_size);
  const std::shared_ptr<uint8_t[]> copy(new uint8_t[size]);
  size_t done = 0;
  while (done < size) {
    const ssize_t count = read(descriptor, copy.get() + done, size - done);
    if (count == 0) break;
    if (count < 0 && errno != EINTR)
      Fail("cannot read {}: {}", path.string(), std::strerror(errno));
    if (count > 0) done += count;
  }
  if (done < size || ChangedInPlace(path, status)) throw Error(ChangeMessage(path));
  return {{copy.get(), size}, copy};
}

}  // namespace

Bytes MapAnyFile(const std::filesystem::path& path) {
  // O_NONBLOCK keeps a named pipe from making the call wait.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) Fail("cannot read {}: {}", path.string(), std::strerror(errno));
  const std::shared_ptr<void> closer(nullptr, [descriptor](void*) { close(descriptor); });
  struct stat status = {};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    Fail("{} is {}", path.string(),
         S_ISDIR(status.st_mode) ? "a folder, not a file"
                                 : "a pipe or a device. Save its contents to a file first.");
  }
  if (status.st_size == 0) return {};
  return (maps_inputs ? MappedBytes : CopiedBytes)(descriptor, path, status);
}

Bytes MapFile(const std::filesystem::path& path) {
  Bytes bytes = MapAnyFile(path);
  if (bytes.size() == 0) Fail("{} is empty (0 bytes). Write or download it again.", path.string());
  if (bytes.text().starts_with("version https://git-lfs")) {
    Fail("{} is a Git LFS pointer, not the file itself. Run `git lfs pull`.", path.string());
  }
  return bytes;
}

}  // namespace fpemu::files

namespace fpemu {

void StopMappingInputs() { files::maps_inputs = false; }

}  // namespace fpemu
