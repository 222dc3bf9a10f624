// Outputs of cuBLAS and Triton on an H100.
#include <filesystem>
#include <map>

#include "fpemu/verify/verify.h"
#include "testing.h"

namespace fpemu {
namespace {

void ForEachCapture(const std::function<void(const std::string&, const Case&)>& check) {
  int files = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(testing::SourcePath("captures/h100"))) {
    if (entry.path().extension() != ".safetensors") continue;
    INFO(entry.path().stem().string());
    check(entry.path().stem(), ReadCase({entry.path()}));
    ++files;
  }
  CHECK(files == 14);
}

TEST_CASE("every H100 capture is bit-exact with no settings added") {
  // Where the exact sum gives the same bits, it wins the tie.
  const std::map<std::string, std::string> expected = {
      {"bf16-cublas-f32out", "hopper"}, {"bf16-cublas-skinny", "hopper, K in slices of 1408"},
      {"e4m3-cublas-fast", "hopper"},   {"e4m3-cublas-promoted", "hopper, K in slices of 128"},
      {"f16-cublas-f32out", "hopper"},  {"f16-cublas-uniform", "hopper"},
      {"f16-triton-uniform", "hopper"}, {"nvfp4-gemm-cublas-f32out", "hopper on bf16 operands"}};
  ForEachCapture([&](const std::string& name, const Case& input) {
    const Report report = Verify(input, *MakeCpuEngine());
    CHECK(Name(report.verdict) == "bit-exact");
    CHECK(report.bit_equal == report.outputs);
    CHECK(report.causes.empty());
    CHECK(Describe(report.arithmetic.arithmetic) ==
          (expected.contains(name) ? expected.at(name) : "exact"));
  });
}

TEST_CASE("no capture is bit-exact once one bit is flipped") {
  ForEachCapture([](const std::string& /*name*/, Case input) {
    const Tensor out = input.tensors.at("out");
    const int bits = 8 * out.item_bytes();
    // The outputs nearest to a tie are those where another arithmetic might give the flipped bit.
    const Report clean = Verify(input, *MakeCpuEngine());
    std::vector<int64_t> flips = {0, out.items() / 2 * bits + 5, out.items() * bits - 1};
    for (const WorstOutput& worst : clean.drift.worst) {
      if (flips.size() < 5) flips.push_back((worst.at.row * clean.n + worst.at.column) * bits);
    }
    for (const int64_t flip : flips) {
      std::vector<uint8_t> bytes(out.bytes().begin(), out.bytes().end());
      bytes[flip / 8] ^= 1 << flip % 8;
      input.tensors["out"] = CopyTensor(out.dtype, out.shape, bytes);
      const Report report = Verify(input, *MakeCpuEngine(), {.diagnose = false});
      CHECK_MESSAGE(report.verdict != Verdict::kBitExact, "bit ", flip);
      CHECK(report.bit_equal >= report.outputs - 1);
    }
  });
}

}  // namespace
}  // namespace fpemu
