// Remembers which file lies behind each mapping, so that a change to the file can be named.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>

namespace fpemu::files {

// `status` is that of the file when it was mapped at `start`.
void Watch(const void* start, const std::filesystem::path& path, const struct stat& status);
void StopWatching(const void* start);

// A file that was removed, or replaced by another, has not changed: its bytes are still there.
bool ChangedInPlace(const std::filesystem::path& path, const struct stat& before);
std::string ChangeMessage(const std::filesystem::path& path);

}  // namespace fpemu::files
