#define DOCTEST_CONFIG_IMPLEMENT
#include "testing.h"

#include <cstdlib>
#include <iostream>
#include <stdexcept>

namespace fpemu::testing {
namespace {

constexpr int kSkippedStatus = 77;  // CTest's SKIP_RETURN_CODE
bool skipped = false;

}  // namespace

void Skip(std::string_view reason) {
  std::cout << "skipped: " << reason << '\n';
  skipped = true;
}

std::optional<std::filesystem::path> Vectors(std::string_view folder) {
  const char* root = std::getenv("FPEMU_VECTORS");
  if (root == nullptr || *root == '\0') {
    Skip("FPEMU_VECTORS is not set");
    return std::nullopt;
  }
  const std::filesystem::path path = std::filesystem::path(root) / folder;
  REQUIRE_MESSAGE(std::filesystem::exists(path), path.string());
  return path;
}

std::filesystem::path SourcePath(std::string_view relative) {
  return std::filesystem::path(FPEMU_SOURCE_DIR) / relative;
}

std::string ErrorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

ScratchFolder::ScratchFolder() {
  std::string name = std::filesystem::temp_directory_path() / "fpemu-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot create " + name);
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace fpemu::testing

int main(int argc, char** argv) {
  const int status = doctest::Context(argc, argv).run();
  return status == 0 && fpemu::testing::skipped ? fpemu::testing::kSkippedStatus : status;
}
