#include <cuda_runtime_api.h>

#include <filesystem>

#include "cases.h"
#include "cross_checker.h"
#include "testing.h"

namespace fpemu {
namespace {

constexpr GpuApi kApis[] = {GpuApi::kCuda, GpuApi::kVulkan};

// Null, with the test skipped, unless there is a GPU that both APIs can use as asked.
std::unique_ptr<DevicePair> OpenPair(bool through_host = false) {
  std::unique_ptr<DevicePair> devices;
  std::string reason = testing::ErrorOf(
      [&] { devices = std::make_unique<DevicePair>(PairOptions{.through_host = through_host}); });
  if (devices && !through_host) reason = devices->copy_reason();
  if (reason.empty()) return devices;
  testing::Skip(reason);
  return nullptr;
}

int64_t OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

template <typename T>
std::span<const std::byte> BytesOf(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

TEST_CASE("only one API can check the other") {
  for (const auto& [device, checker] :
       {std::pair("cuda", "cuda"), {"vulkan", "cpu"}, {"cpu", "cuda"}}) {
    CHECK_CONTAINS(testing::ErrorOf([&, pair = std::pair(device, checker)] {
                     RunAndCheck(Generate({}), pair.first, pair.second);
                   }),
                   "fpemu verify");
  }
}

TEST_CASE("the CPU, CUDA and Vulkan agree on every unit and format") {
  if (!OpenPair()) return;
  const auto cuda = MakeEngine("cuda");
  const auto vulkan = MakeEngine("vulkan");
  const auto check = [&](const Case& input) {
    const Problem problem = Resolve(input);
    const Arithmetic arithmetic = ArithmeticOf(input);
    if (!TryPlan(problem, arithmetic)) return;
    const Tensor expected = Emulate(problem, arithmetic, *MakeCpuEngine());
    CHECK(Difference(Emulate(problem, arithmetic, *cuda), expected) == "");
    CHECK(Difference(Emulate(problem, arithmetic, *vulkan), expected) == "");
  };
  std::mt19937 random(4);
  for (const Unit& unit : Units()) {
    for (const BlockFormat& format : kBlockFormats) {
      INFO(std::string(unit.name), " on ", std::string(format.name));
      const Settings settings = Settings()
                                    .Set("unit", unit.name)
                                    .Set("a_format", format.name)
                                    .Set("b_format", format.name);
      for (const char* profile : {"outliers", "specials"})
        check(RandomCase(settings, profile, random));
    }
  }
  for (const char* profile : {"gaussian", "outliers", "positive", "adversarial"}) {
    for (const char* format : {"nvfp4", "mxfp4"}) {
      check(
          MakeCase({1, 1000, 1100, 4160}, profile, {{"unit", "blackwell"}, {"a_format", format}}));
    }
  }
}

TEST_CASE("each kernel passes the other API's check, with or without sharing") {
  const Metadata swizzled = {
      {"sfa_layout", "blocked_128x4"}, {"sfb_layout", "blocked_128x4"}, {"out_dtype", "f16"}};
  std::vector<Case> cases = {
      MakeCase({3, 700, 1, 2048}, "outliers", swizzled),
      MakeCase({1, 128, 520, 4112}, "outliers", swizzled),
      MakeCase({2, 70, 130, 1024}, "specials", {{"batch_axis", "last"}}),
      MakeCase({1, 256, 384, 1024}, "gaussian", swizzled, true),
      MakeCase({1, 16, 2112, 1024}, "outliers",
               {{"a_recipe", "mx_aiter_even"},
                {"b_layout", "aiter_data_16x16"},
                {"sfb_layout", "aiter_scale"},
                {"out_dtype", "bf16"}}),
      MakeCase({1, 300, 520, 1000}, "outliers", {{"a_format", "f16"}, {"b_layout", "transposed"}})};
  AddFloats(cases[1], "alpha", {}, 0.01F);
  AddFloats(cases[1], "bias", {520});
  for (const bool through_host : {false, true}) {
    const auto devices = OpenPair(through_host);
    if (!devices) return;
    for (const Case& input : cases) {
      for (const GpuApi api : kApis) {
        CrossChecker cross(*devices, input, api);
        cross.RunKernel();
        const CrossCheck result = cross.Check();
        CAPTURE(result.kernel.name);
        CHECK(result.mismatches == 0);
        CHECK(result.copy_reason.empty() != through_host);
        CHECK(Difference(cross.Output(), Emulate(Resolve(input), result.kernel.arithmetic,
                                                 *MakeCpuEngine())) == "");
      }
    }
  }
  const CrossCheck result = RunAndCheck(cases[0], "vulkan", "cuda", {}, true);
  CHECK(result.outputs == 2100);
  CHECK(Difference(result.out.value(), RunKernel(cases[0], "vulkan").out) == "");
  CHECK(!RunAndCheck(cases[0], "cuda", "vulkan").out);
}

// Each round changes every output through alpha, and corrupts another one of them. A stale input or
// output would show as further mismatches, and a check that came too early as a wrong one.
TEST_CASE("in 1000 rounds each way, the check finds just the output that was corrupted") {
  const auto devices = OpenPair();
  if (!devices) return;
  Case input = MakeCase({2, 96, 160, 2048}, "gaussian", {{"batch_axis", "last"}});
  AddFloats(input, "alpha", {});
  for (const GpuApi api : kApis) {
    CrossChecker cross(*devices, input, api);
    SharedBuffer& buffer = cross.buffer();
    const Problem& problem = cross.problem();
    cross.RunKernel();
    const Problem host = Resolve(input);
    const Tensor sums =
        Emulate(SumsOnly(host, 0), cross.Check().kernel.arithmetic, *MakeCpuEngine());
    const int64_t descriptors = OpenDescriptors();
    int right = 0;
    for (int round = 0; round < 1000; ++round) {
      const auto alpha = static_cast<float>(round + 2);
      const Position at = {round % 2, round % 96, round * 7 % 160};
      const int64_t offset = 4 * problem.out_placement.Offset(at.batch, at.row, at.column);
      const uint32_t wrong = 0x01010101U * (round % 100 + 1);
      buffer.HandTo(api);
      buffer.Write(static_cast<int64_t>(vulkan::AddressOf(*problem.alpha)), BytesOf(alpha));
      cross.RunKernel();
      // CUDA's is left in flight, so that only the semaphore holds Vulkan back.
      if (api == GpuApi::kCuda) {
        cudaMemsetAsync(static_cast<char*>(buffer.cuda_pointer()) + offset, round % 100 + 1, 4);
      } else {
        buffer.Write(offset, BytesOf(wrong));
      }
      const CrossCheck result = cross.Check();
      const auto expected =
          std::bit_cast<uint32_t>(alpha * std::bit_cast<float>(LoadItem(sums.data + offset, 4)));
      right += result.mismatches == 1 && result.first->at == at && result.first->found == wrong &&
               result.first->expected == expected;
      if (round != 1) continue;
      CHECK_CONTAINS(ToText(result, "other", ""), "wrong: other gives other bits for 1 of 30720");
      CHECK_CONTAINS(ToText(result, "other", ""),
                     "batch 1, row 1, column 7: the kernel wrote 0x2020202, not 0x");
    }
    CHECK(right == 1000);
    CHECK(OpenDescriptors() == descriptors);
  }
}

// The writer is still busy when it hands over.
TEST_CASE("a reader waits for the other API's unfinished work") {
  const auto devices = OpenPair();
  if (!devices) return;
  constexpr int64_t kBytes = 64 << 20;
  SharedBuffer buffer(*devices, kBytes);
  vulkan::Context& context = devices->context();
  vulkan::Arena arena(context);
  const uint64_t zeros = arena.Upload(std::vector<uint32_t>(1 << 16));
  int fresh = 0;
  for (uint32_t round = 0; round < 1000; ++round) {
    cudaMemsetAsync(buffer.cuda_pointer(), static_cast<int>(round % 100 + 1), kBytes);
    buffer.HandTo(GpuApi::kVulkan);
    uint32_t seen = 0;
    const std::span<std::byte> seen_bytes = std::as_writable_bytes(std::span(&seen, 1));
    buffer.Read(kBytes - 8, seen_bytes);
    const uint32_t filled = 0x01010101U * (round % 100 + 1);
    fresh += seen == filled;
    // Each of these adds 2^16 to that word.
    const vulkan::CompareParams params = {buffer.vulkan_address(), zeros,
                                          buffer.vulkan_address() + kBytes - 8, 1 << 16, 4};
    for (int i = 0; i < 8; ++i)
      context.Record({vulkan::Shader::kCompare, 0, params, vulkan::LinearGroups(params.count), 0});
    buffer.HandTo(GpuApi::kCuda);
    buffer.Read(kBytes - 8, seen_bytes);
    fresh += seen == filled + (8 << 16);
  }
  CHECK(fresh == 2000);
  CHECK_CONTAINS(testing::ErrorOf([&] { buffer.Write(kBytes - 3, BytesOf(1)); }),
                 "do not lie within");
}

TEST_CASE("1000 shared buffers leave no descriptor open") {
  const auto devices = OpenPair();
  if (!devices) return;
  const auto use_one = [&] {
    SharedBuffer buffer(*devices, 1 << 16);
    for (const GpuApi api : {GpuApi::kVulkan, GpuApi::kCuda}) buffer.HandTo(api);
  };
  use_one();
  const int64_t descriptors = OpenDescriptors();
  for (int i = 0; i < 1000; ++i) use_one();
  CHECK(OpenDescriptors() == descriptors);
}

}  // namespace
}  // namespace fpemu
