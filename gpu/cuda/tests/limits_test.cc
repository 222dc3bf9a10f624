// Sizes beyond 32 bits, and what happens when memory or a device is missing.
#include "support.h"

namespace fpemu::cuda {
namespace {

// No power of two, so that an offset that wraps lands on other data.
constexpr int64_t kPeriod = 251;

bool HasMemory(int64_t bytes) {
  size_t free = 0;
  size_t total = 0;
  Check(cudaMemGetInfo(&free, &total), "asking for the free memory");
  if (static_cast<int64_t>(free) < bytes) testing::Skip("the GPU has too little memory");
  return static_cast<int64_t>(free) >= bytes;
}

// Repeats the kPeriod rows of a row-major matrix on the device.
void Repeat(Matrix& matrix, int64_t rows) {
  if (matrix.tensor.data == nullptr) return;
  const int64_t pitch = matrix.placement.row.Offset(1) * matrix.tensor.item_bytes();
  const std::shared_ptr<uint8_t> memory = Allocate(rows * pitch);
  for (int64_t row = 0; row < rows; row += kPeriod) {
    Check(cudaMemcpy(memory.get() + row * pitch, matrix.tensor.data,
                     std::min(kPeriod, rows - row) * pitch, cudaMemcpyDeviceToDevice),
          "repeating rows");
  }
  matrix.tensor.data = memory.get();
  matrix.tensor.owner = memory;
}

// Runs the kernels and the engine on a small case whose rows repeat up to M x N. Compares the first
// and the last row of the output in full.
void CheckRepeated(const Case& input, int64_t m, int64_t n) {
  const Problem small = Resolve(input);
  Problem large = Upload(small);
  if (m > small.m) {
    Repeat(large.a.codes, m);
    Repeat(large.a.scales, m);
  }
  Repeat(large.branches[0].b.codes, n);
  Repeat(large.branches[0].b.scales, n);
  large.m = m;
  large.n = n;
  large.out_placement = RowMajor(m, n);
  for (const std::string_view way : {"kernel", "portable kernel", "engine"}) {
    const auto out = PoisonedOutput(large);
    Arithmetic arithmetic = {&FindUnit("blackwell")};
    if (way == "engine") {
      LaunchEmulation(large, arithmetic, out.get(), nullptr);
    } else {
      arithmetic = LaunchKernel(large, out.get(), nullptr, {way != "kernel"}).arithmetic;
    }
    const Matrix expected = {Emulate(small, arithmetic, *MakeCpuEngine()), small.out_placement};
    int64_t wrong = 0;
    for (const int64_t row : {int64_t{0}, m - 1}) {
      std::vector<uint16_t> got(n);
      Check(cudaMemcpy(got.data(), out.get() + 2 * row * n, 2 * n, cudaMemcpyDeviceToHost),
            "testing");
      for (int64_t i = 0; i < n; ++i) wrong += got[i] != expected.At(0, row % kPeriod, i % kPeriod);
    }
    CHECK_MESSAGE(wrong == 0, way, " with M = ", m);
  }
}

TEST_CASE("an operand has more than 2^32 bytes") {
  if (!HasGpu() || !HasMemory(int64_t{8} << 30)) return;
  for (const int64_t m : {1, 40}) {
    CheckRepeated(MakeCase({1, m, kPeriod, 1 << 15}, "gaussian", {{"out_dtype", "f16"}}), m,
                  270'001);
  }
  CheckRepeated(
      MakeCase({1, 3, kPeriod, 1 << 13}, "gaussian", {{"a_format", "f16"}, {"out_dtype", "f16"}}),
      3, 270'001);
}

TEST_CASE("an output has more than 2^31 elements") {
  if (!HasGpu() || !HasMemory(int64_t{8} << 30)) return;
  for (const char* format : {"nvfp4", "f16"}) {
    CheckRepeated(MakeCase({1, kPeriod, kPeriod, 32}, "gaussian",
                           {{"a_format", format}, {"out_dtype", "f16"}}),
                  47'001, 47'000);
  }
}

TEST_CASE("errors are explained, and the GPU works afterwards") {
  if (!HasGpu()) return;
  CHECK_CONTAINS(testing::ErrorOf([] { Allocate(int64_t{1} << 44); }), "out of memory");
  CHECK_CONTAINS(testing::ErrorOf([] { Scratch(nullptr).Take<uint8_t>(int64_t{1} << 44); }),
                 "out of memory");
  CHECK_CONTAINS(testing::ErrorOf([] { MakeEngine("cuda:999"); }), "no cuda:999");
  const Case input = MakeCase({1, 8, 8, 64}, "gaussian", {});
  const KernelRun run = RunKernel(input, "cuda");
  CHECK(Difference(run.out, Emulate(Resolve(input), run.kernel.arithmetic, *MakeCpuEngine())) ==
        "");
}

}  // namespace
}  // namespace fpemu::cuda
