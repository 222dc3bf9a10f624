// What every test program shares: doctest, its main function, and where test data lies.
#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace fpemu::testing {

// Marks the running test as skipped, which CTest reports as such. The caller then returns.
void Skip(std::string_view reason);

// A folder below $FPEMU_VECTORS. Where that is not set, skips the test and returns nothing.
std::optional<std::filesystem::path> Vectors(std::string_view folder);

// A path below the root of the project.
std::filesystem::path SourcePath(std::string_view relative);

// The message of the exception that `action` throws; empty if it throws none.
std::string ErrorOf(const std::function<void()>& action);

// A new, empty folder that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace fpemu::testing

#define CHECK_CONTAINS(text, part)                       \
  do {                                                   \
    const std::string checked_text = (text);             \
    INFO(checked_text);                                  \
    CHECK(checked_text.find(part) != std::string::npos); \
  } while (false)
