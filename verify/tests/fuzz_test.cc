// Fuzz on kernels written in C++.
#include "fpemu/verify/fuzz.h"

#include <cstring>

#include "testing.h"

namespace fpemu {
namespace {

// The exact product of the call's inputs.
KernelReply ExactReply(const KernelCall& call) {
  Case input;
  for (const KernelArgument& argument : call.arguments) {
    if (argument.role != "out") input.tensors[argument.role] = argument.tensor;
  }
  return {{Emulate(Resolve(input), {}, *MakeCpuEngine())}};
}

// Fills one input with zeros, or only its last byte with another value.
void Overwrite(const KernelCall& call, std::string_view role, bool whole) {
  for (const KernelArgument& argument : call.arguments) {
    if (argument.role != role) continue;
    auto* bytes = const_cast<uint8_t*>(argument.tensor.data);
    const int64_t count = argument.tensor.byte_count();
    whole ? std::memset(bytes, 0, count) : std::memset(bytes + count - 1, ~bytes[count - 1], 1);
  }
}

FuzzResult FuzzBriefly(const std::function<KernelReply(const KernelCall&)>& call) {
  return Fuzz({.call = call, .takes_alpha = true}, *MakeCpuEngine(),
              {.trials = 3, .repeats = 1, .largest = {40, 40, 128}});
}

TEST_CASE("a kernel that overwrites an input fails, before or after it has used it") {
  CHECK_FALSE(FuzzBriefly(ExactReply).failure.has_value());
  for (const std::string role : {"a", "b", "sfa", "sfb", "alpha"}) {
    for (const bool first : {true, false}) {
      const FuzzResult result = FuzzBriefly([&](const KernelCall& call) {
        if (first) Overwrite(call, role, true);
        KernelReply reply = ExactReply(call);
        if (!first) Overwrite(call, role, false);
        return reply;
      });
      REQUIRE(result.failure.has_value());
      CHECK_CONTAINS(result.failure->text, "overwrote its input \"" + role + "\"");
    }
  }
}

TEST_CASE("fuzz does not pass on trials that got no verdict") {
  // Makes every call of Verify end without a verdict.
  class Undecided : public Engine {
    std::string device() const override { return "cpu"; }
    void Run(const Problem& /*problem*/, const Arithmetic& /*arithmetic*/, const Window& /*window*/,
             std::span<uint32_t> /*codes*/) override {
      throw Inconclusive("there is too much room");
    }
  } engine;
  const auto fuzz = [&] { Fuzz({ExactReply}, engine, {.trials = 3, .largest = {40, 40, 128}}); };
  CHECK_THROWS_AS(fuzz(), Inconclusive);
  CHECK_CONTAINS(testing::ErrorOf(fuzz), "none of the 3 trials got a verdict");
  CHECK_CONTAINS(testing::ErrorOf(fuzz), "too much room");
}

}  // namespace
}  // namespace fpemu
