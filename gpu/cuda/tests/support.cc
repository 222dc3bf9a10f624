#include "support.h"

#include "fpemu/formats/error.h"

namespace fpemu::cuda {

bool HasGpu(int capability) {
  std::string reason = testing::ErrorOf([] { UseDevice(0); });
  if (reason.empty() && CurrentCard().capability < capability) reason = "the GPU is too old";
  if (!reason.empty()) testing::Skip(reason);
  return reason.empty();
}

std::shared_ptr<uint8_t> PoisonedOutput(const Problem& problem) {
  const int64_t bytes = problem.outputs() * CodeBits(problem.out_format) / 8;
  std::shared_ptr<uint8_t> out = Allocate(bytes);
  Check(cudaMemset(out.get(), 0xFF, bytes), "poisoning the output");
  Check(cudaDeviceSynchronize(), "poisoning the output");
  return out;
}

}  // namespace fpemu::cuda
