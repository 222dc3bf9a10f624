#include "backend.h"
#include "fpemu/formats/error.h"
#include "fpemu/gpu/cross_check.h"

#if defined(FPEMU_HAS_CUDA) && defined(FPEMU_HAS_VULKAN)
#include "cross_checker.h"
#endif

namespace fpemu {

std::string ToText(const CrossCheck& check, std::string_view checker, std::string_view details) {
  if (!check.first) {
    return fmt::format("bit-exact: {} reproduces all {} outputs in every bit\n{}", checker,
                       check.outputs, details);
  }
  const auto& [at, found, expected] = *check.first;
  return fmt::format(
      "wrong: {} gives other bits for {} of {} outputs\n{}"
      "The first is in batch {}, row {}, column {}: the kernel wrote {:#x}, not {:#x}.\n"
      "To find the cause, save the run with -o and give it to `fpemu verify`.\n",
      checker, check.mismatches, check.outputs, details, at.batch, at.row, at.column, found,
      expected);
}

CrossCheck RunAndCheck([[maybe_unused]] const Case& input, std::string_view device,
                       std::string_view checker, [[maybe_unused]] const KernelOptions& options,
                       [[maybe_unused]] bool keep_output) {
  const NamedDevice runs = ParseDevice(device);
  const NamedDevice checks = ParseDevice(checker);
  if (!runs.backend || !checks.backend || runs.api == checks.api) {
    Fail(
        "a kernel in {} cannot be checked with {}: one must be cuda and the other vulkan. For any "
        "other check, save the run with -o and give it to `fpemu verify`.",
        runs.api, checks.api);
  }
#if defined(FPEMU_HAS_CUDA) && defined(FPEMU_HAS_VULKAN)
  const bool in_cuda = runs.api == "cuda";
  PairOptions pair;
  (in_cuda ? pair.cuda : pair.vulkan) = runs.index;
  if (checker.find(':') != std::string_view::npos)
    (in_cuda ? pair.vulkan : pair.cuda) = checks.index;
  DevicePair devices(pair);
  CrossChecker cross(devices, input, in_cuda ? GpuApi::kCuda : GpuApi::kVulkan);
  cross.RunKernel(options);
  CrossCheck result = cross.Check();
  if (keep_output) result.out = cross.Output();
  return result;
#else
  throw std::logic_error("ParseDevice accepted a back end that was not built");
#endif
}

}  // namespace fpemu
