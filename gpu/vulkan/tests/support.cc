#include "support.h"

#include "fpemu/formats/error.h"

namespace fpemu::vulkan {

std::unique_ptr<VulkanEngine> OpenEngine(const Limits& limits) {
  const auto fail = [](std::string_view message) { FAIL_CHECK(std::string(message)); };
  std::unique_ptr<VulkanEngine> engine;
  std::string reason;
  for (const ContextOptions& options : {ContextOptions{limits, fail}, ContextOptions{limits}}) {
    reason = testing::ErrorOf([&] { engine = std::make_unique<VulkanEngine>(0, options); });
    if (engine) return engine;
  }
  testing::Skip(reason);
  return nullptr;
}

bool CheckEngine(VulkanEngine& engine, const Case& input) {
  const Problem problem = Resolve(input);
  const Arithmetic arithmetic = ArithmeticOf(input);
  const int64_t repairs = engine.repairs();
  const std::string difference = Difference(Emulate(problem, arithmetic, engine),
                                            Emulate(problem, arithmetic, *MakeCpuEngine()));
  std::string about = ToString({problem.batch, problem.m, problem.n, problem.k});
  for (const auto& [name, value] : input.settings.values())
    about += fmt::format(" {}={}", name, value);
  for (const auto& [name, tensor] : input.tensors) about += " " + name;
  CHECK_MESSAGE(difference.empty(), about, ": ", difference);
  return engine.repairs() > repairs;
}

}  // namespace fpemu::vulkan
