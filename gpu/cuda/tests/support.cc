#include "support.h"

#include "fpemu/emu/random.h"
#include "fpemu/formats/error.h"

namespace fpemu::cuda {

bool HasGpu(int capability) {
  std::string reason = testing::ErrorOf([] { UseDevice(0); });
  if (reason.empty() && CurrentCard().capability < capability) reason = "the GPU is too old";
  if (!reason.empty()) testing::Skip(reason);
  return reason.empty();
}

Case MakeCase(const Shape& sizes, const std::string& profile, const Metadata& settings, bool dual) {
  return Generate({sizes[0], sizes[1], sizes[2], sizes[3], profile, 7, dual, Settings(settings)});
}

void AddFloats(Case& input, const std::string& name, const Shape& shape, float size) {
  Random random(input.tensors.size(), 0);
  std::vector<float> values(ItemCount(shape));
  for (float& value : values) value = static_cast<float>(random.Uniform() - 0.25) * size;
  input.tensors[name] = CopyTensor(DType::kF32, shape, values);
}

std::string Difference(const Tensor& got, const Tensor& expected) {
  if (Describe(got) != Describe(expected)) return Describe(got) + " for " + Describe(expected);
  const int bytes = got.item_bytes();
  int64_t count = 0;
  std::string first;
  for (int64_t i = 0, items = got.items(); i < items; ++i) {
    const uint32_t x = LoadItem(got.data + i * bytes, bytes);
    const uint32_t y = LoadItem(expected.data + i * bytes, bytes);
    if (x == y || ++count > 3) continue;
    first +=
        fmt::format(" ({}, {}): {:x} for {:x}", i / got.shape.back(), i % got.shape.back(), x, y);
  }
  return count == 0 ? "" : fmt::format("{} of {} differ:{}", count, Describe(got), first);
}

std::shared_ptr<uint8_t> PoisonedOutput(const Problem& problem) {
  const int64_t bytes = problem.outputs() * CodeBits(problem.out_format) / 8;
  std::shared_ptr<uint8_t> out = Allocate(bytes);
  Check(cudaMemset(out.get(), 0xFF, bytes), "poisoning the output");
  Check(cudaDeviceSynchronize(), "poisoning the output");
  return out;
}

}  // namespace fpemu::cuda
