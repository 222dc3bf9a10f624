#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include "fpemu/formats/error.h"

namespace fpemu::files {

// Bytes and what keeps them alive.
struct Bytes {
  std::span<const uint8_t> span;
  std::shared_ptr<const void> owner;

  int64_t size() const { return std::ssize(span); }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(span.data()), span.size()};
  }
};

// Maps a file for reading, or copies it after StopMappingInputs.
Bytes MapAnyFile(const std::filesystem::path& path);
// Also fails on an empty file and on a Git LFS pointer.
Bytes MapFile(const std::filesystem::path& path);

// Runs `action`, and puts `subject` in front of the message of any Error.
template <typename Action>
auto About(std::string_view subject, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    Fail("{}: {}", subject, error.what());
  }
}

// A name from a file, for a message.
inline std::string Quoted(std::string_view name) {
  return fmt::format("\"{}\"", name.substr(0, 200));
}

[[noreturn]] inline void FailTruncated(uint64_t needed, uint64_t present) {
  Fail("the file is truncated: it needs at least {} bytes and has {}. Copy or download it again.",
       needed, present);
}

}  // namespace fpemu::files
