#include "files/watched_files.h"

#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

#include "fpemu/formats/error.h"
#include "fpemu/formats/input_files.h"

namespace fpemu::files {
namespace {

struct WatchedFile {
  std::filesystem::path path;
  struct stat status;
  std::string last_words;  // made in advance, since a signal handler cannot allocate
};

struct WatchList {
  std::mutex mutex;
  std::map<uintptr_t, WatchedFile> files;  // by the address of the mapping
  std::filesystem::path changed;           // a file that had changed when it was unmapped
  struct sigaction earlier_bus_handler = {};
  struct sigaction earlier_segv_handler = {};
};

// Never destroyed, since a static tensor may be unmapped after it would have been.
WatchList& TheWatchList() {
  static auto* const list = new WatchList;
  return *list;
}

// Reading past a truncated file's end is a bus error. The rest of its last page turns into zeros,
// and data that changes between two passes can send the second pass to any address.
// The handler may take the lock, because no thread reads a mapping while it holds that lock.
void OnFault(int number, siginfo_t* info, void* /*context*/) {
  WatchList& list = TheWatchList();
  if (info->si_code > 0) {
    const std::lock_guard lock(list.mutex);
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    for (const auto& [start, file] : list.files) {
      const bool past_its_end = number == SIGBUS && info->si_code == BUS_ADRERR &&
                                address - start < static_cast<uintptr_t>(file.status.st_size);
      if (!past_its_end && !ChangedInPlace(file.path, file.status)) continue;
      [[maybe_unused]] const ssize_t written =
          write(STDERR_FILENO, file.last_words.data(), file.last_words.size());
      _exit(2);
    }
  }
  // The signal is someone else's. A fault happens again on return, but one that was sent does not.
  sigaction(number, number == SIGBUS ? &list.earlier_bus_handler : &list.earlier_segv_handler,
            nullptr);
  if (info->si_code <= 0) raise(number);
}

void InstallHandlers() {
  struct sigaction action = {};
  action.sa_sigaction = OnFault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &TheWatchList().earlier_bus_handler);
  sigaction(SIGSEGV, &action, &TheWatchList().earlier_segv_handler);
  // A child must not inherit the lock from a thread that it does not have.
  const auto unlock = [] { TheWatchList().mutex.unlock(); };
  pthread_atfork([] { TheWatchList().mutex.lock(); }, unlock, unlock);
}

}  // namespace

bool ChangedInPlace(const std::filesystem::path& path, const struct stat& before) {
  struct stat now = {};
  return stat(path.c_str(), &now) == 0 && now.st_dev == before.st_dev &&
         now.st_ino == before.st_ino &&
         (now.st_size != before.st_size || now.st_mtim.tv_sec != before.st_mtim.tv_sec ||
          now.st_mtim.tv_nsec != before.st_mtim.tv_nsec);
}

std::string ChangeMessage(const std::filesystem::path& path) {
  return fmt::format(
      "{} was truncated or changed while it was being read. Try again once nothing writes to it.",
      path.string());
}

void Watch(const void* start, const std::filesystem::path& path, const struct stat& status) {
  static std::once_flag installed;
  std::call_once(installed, InstallHandlers);
  WatchList& list = TheWatchList();
  const std::lock_guard lock(list.mutex);
  list.files[reinterpret_cast<uintptr_t>(start)] = {
      path, status, fmt::format("fpemu: {}\n", ChangeMessage(path))};
}

void StopWatching(const void* start) {
  WatchList& list = TheWatchList();
  const std::lock_guard lock(list.mutex);
  auto entry = list.files.extract(reinterpret_cast<uintptr_t>(start));
  if (entry && ChangedInPlace(entry.mapped().path, entry.mapped().status))
    list.changed = std::move(entry.mapped().path);
}

}  // namespace fpemu::files

namespace fpemu {

void RequireUnchangedInputs() {
  files::WatchList& list = files::TheWatchList();
  const std::lock_guard lock(list.mutex);
  if (!list.changed.empty()) throw Error(files::ChangeMessage(std::exchange(list.changed, {})));
  for (const auto& [start, file] : list.files) {
    if (files::ChangedInPlace(file.path, file.status)) throw Error(files::ChangeMessage(file.path));
  }
}

}  // namespace fpemu
