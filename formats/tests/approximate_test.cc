// The approximate instructions against digests of a Hopper card's results.
#include "fpemu/formats/approximate.h"

#include <cstring>

#include "fpemu/formats/files.h"
#include "fpemu/formats/parallel.h"
#include "testing.h"

namespace fpemu {
namespace {

// A binade is the 2^23 inputs that share a sign and an exponent.
template <float (*kInstruction)(float)>
void CheckDigests(const std::string& name) {
  const Tensor digests =
      ReadTensors(testing::SourcePath("captures/approximate.safetensors")).tensors.at(name);
  REQUIRE(digests.shape == Shape{512});
  // Subnormals, both ends of the range, infinity and NaN, and every row of every table.
  std::vector<uint32_t> binades = {0, 1, 126, 127, 128, 133, 254, 255, 256 + 127, 256 + 133};
  if (name == "tanh") binades.insert(binades.end(), {118, 119, 120, 121, 122, 123, 124, 125, 129});
  std::vector<uint64_t> sums(binades.size());
  ParallelFor(std::ssize(binades), [&](int64_t i, int /*thread*/) {
    uint64_t sum = 0;
    for (uint64_t x = binades[i] << 23; x < (binades[i] + uint64_t{1}) << 23; ++x) {
      const float y = kInstruction(std::bit_cast<float>(static_cast<uint32_t>(x)));
      sum += std::bit_cast<uint32_t>(y) * (2 * x + 1);
    }
    sums[i] = sum;
  });
  for (size_t i = 0; i < binades.size(); ++i) {
    uint64_t recorded = 0;
    std::memcpy(&recorded, digests.data + binades[i] * sizeof recorded, sizeof recorded);
    CHECK_MESSAGE(sums[i] == recorded, name, " in binade ", binades[i]);
  }
}

TEST_CASE("the approximate instructions have the card's digests") {
  CheckDigests<approximate::Rcp>("rcp");
  CheckDigests<approximate::Rsqrt>("rsqrt");
  CheckDigests<approximate::Sqrt>("sqrt");
  CheckDigests<approximate::Ex2>("ex2");
  CheckDigests<approximate::Lg2>("lg2");
  CheckDigests<approximate::Tanh>("tanh");
  CheckDigests<approximate::Sin>("sin");
  CheckDigests<approximate::Cos>("cos");
}

}  // namespace
}  // namespace fpemu
