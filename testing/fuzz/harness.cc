#include "harness.h"

#include <unistd.h>

#include <ctime>
#include <numeric>
#include <stdexcept>

#include "checkpoint/recognizer.h"
#include "fpemu/formats/checkpoint/conversion.h"
#include "fpemu/formats/checkpoint/inspection.h"
#include "fpemu/formats/files.h"

namespace fpemu::fuzz {
namespace {

constexpr int64_t kSmall = 1 << 14;
constexpr std::clock_t kLongestRun = 3 * CLOCKS_PER_SEC;

volatile int sink;

void Touch(const Tensor& tensor) {
  if (tensor.items() == 0) return;
  int64_t last = 0;
  for (int i = 0; i < tensor.rank(); ++i) last += (tensor.shape[i] - 1) * tensor.strides[i];
  sink = tensor.data[0] + tensor.data[(last + 1) * tensor.item_bytes() - 1];
  if (tensor.byte_count() > kSmall) return;
  const Tensor flat = Contiguous(tensor);
  sink = std::accumulate(flat.data, flat.data + flat.byte_count(), 0);
}

template <typename Row>
const Row* Pick(std::span<const Row> table, size_t choice) {
  return &table[choice % table.size()];
}

void RunJob(const Checkpoint& source, size_t choice) {
  constexpr const char* kOutputs[] = {"out.safetensors", "out.pt", "out.npz", "out.gguf", "out.pt"};
  const std::filesystem::path output = Scratch() / kOutputs[choice % 5];
  const size_t row = choice / 4;
  const bool written = Accepts([&] {
    switch (choice % 4) {
      case 0:
        return DequantizeCheckpoint(source, output, DType::kBf16);
      case 1:
        return ConvertCheckpoint(source, output, {Pick(Conventions(), row), nullptr, true});
      case 2:
        return QuantizeCheckpoint(source, output, {.recipe = Pick(Recipes(), row)});
      default:
        return RelayoutCheckpoint(source, output, {.to = Pick(Layouts(), row)});
    }
  });
  try {
    if (written) files::ReadContainer(output);
  } catch (const Error& error) {
    throw std::logic_error(std::string("fpemu cannot read what it wrote: ") + error.what());
  }
}

}  // namespace

int Run(const uint8_t* data, size_t size, const std::function<void(std::string_view)>& action) {
  const std::clock_t start = std::clock();
  Accepts([&] { action({reinterpret_cast<const char*>(data), size}); });
  if (std::clock() - start > kLongestRun) throw std::logic_error("this input takes too long");
  return 0;
}

bool Accepts(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

files::Bytes OnHeap(std::string_view contents) {
  const auto copy = std::make_shared<std::vector<uint8_t>>(contents.begin(), contents.end());
  return {*copy, copy};
}

void Exercise(files::Container container, size_t choice) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : container.tensors) {
    Touch(tensor);
    bytes += std::min(tensor.byte_count(), kSmall) + 64;
  }
  if (bytes > kSmall) return;
  const Checkpoint checkpoint = checkpoint::RecognizeWeights(std::move(container), "input", {});
  const std::vector<Defect> defects = Inspect(checkpoint);
  InspectionText(checkpoint, defects);
  if (choice % 7 == 0) InspectionJson(checkpoint, defects);
  ForEachWeight(checkpoint, [](const Weight&, const Tensor& values) { Touch(values); });
  if (choice % 11 < 4) RunJob(checkpoint, choice);  // a job takes many times as long as parsing
}

const std::filesystem::path& Scratch() {
  struct Folder {
    Folder() { std::filesystem::create_directories(path); }
    ~Folder() { std::filesystem::remove_all(path); }
    std::filesystem::path path =
        std::filesystem::temp_directory_path() / fmt::format("fpemu-fuzz-{}", getpid());
  };
  static const Folder folder;
  return folder.path;
}

}  // namespace fpemu::fuzz
