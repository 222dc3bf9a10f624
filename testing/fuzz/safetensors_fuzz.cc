// A safetensors file, or its JSON, a zero byte and its data: then the length is always right.
#include "crafted.h"
#include "harness.h"

namespace fpemu::fuzz {
namespace {

void Try(std::string_view input) {
  std::string file(input);
  if (input.starts_with("{")) {
    const size_t end = std::min(input.find('\0'), input.size());
    file = crafted::Sized(file.substr(0, end)) + file.substr(std::min(end + 1, file.size()));
  }
  Exercise(files::ParseContainer(OnHeap(file), "input"), input.size());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return Run(data, size, Try);
}

}  // namespace fpemu::fuzz
