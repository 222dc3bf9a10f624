// A .pt, or only its pickle: then every storage exists, and any small shape fits.
#include "harness.h"

namespace fpemu::fuzz {
namespace {

void Try(std::string_view input) {
  const files::Bytes file = OnHeap(input);
  if (input.starts_with("PK")) return Exercise(files::ParseContainer(file, "input"), input.size());
  static const files::Bytes storage = [] {
    std::string bytes;
    for (int i = 0; i < 4096; ++i) bytes += static_cast<char>(i * 37 + i / 256);
    return OnHeap(bytes);
  }();
  const auto read = [&](const std::string& name, uint64_t) {
    return name == "byteorder" ? std::nullopt : std::optional(name == "data.pkl" ? file : storage);
  };
  Exercise({files::ParseTorch(read, "input"), "PyTorch"}, input.size());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return Run(data, size, Try);
}

}  // namespace fpemu::fuzz
