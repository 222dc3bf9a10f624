// A GGUF file.
#include "harness.h"

namespace fpemu::fuzz {
namespace {

void Try(std::string_view input) {
  files::Container container = files::ParseContainer(OnHeap(input), "input");
  if (input.size() % 3 == 0) files::SplitGgmlStreams(container);
  Exercise(std::move(container), input.size());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return Run(data, size, Try);
}

}  // namespace fpemu::fuzz
