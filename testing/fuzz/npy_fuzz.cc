// A .npy or a .npz. Some of the former go into a compressed archive, with the right checksum.
#include "crafted.h"
#include "harness.h"

namespace fpemu::fuzz {
namespace {

void Try(std::string_view input) {
  std::string file(input);
  if (!input.starts_with("PK") && input.size() % 7 == 0)
    file = crafted::Zip({{"a.npy", file, true}});
  Exercise(files::ParseContainer(OnHeap(file), "input"), input.size());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return Run(data, size, Try);
}

}  // namespace fpemu::fuzz
