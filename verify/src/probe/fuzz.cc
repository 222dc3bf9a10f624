#include "fpemu/verify/fuzz.h"

#include <fmt/format.h>

#include <algorithm>

#include "fpemu/emu/groups.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"
#include "fpemu/ops/layer.h"
#include "fpemu/verify/check.h"
#include "probe/fuzz_plan.h"

namespace fpemu {
namespace {

struct Trial {
  probe::Attempt attempt;
  Case input;
  std::string fault;
  std::optional<Verdict> verdict;  // none: the case tells nothing, or there is a fault
  bool unstable = false;
  bool blank = false;  // every output is the same, such as all zero or all NaN
  std::string doubt;   // why some group got no verdict
};

// Fewer outputs show no pattern, and confirm no cause.
constexpr int64_t kFewestTellingOutputs = 32;

bool HasFewOutputs(const Trial& result) {
  return std::ranges::all_of(result.attempt.sizes, [](const Shape& sizes) {
    return sizes[0] * sizes[1] < kFewestTellingOutputs;
  });
}

bool IsBlank(const Tensor& output) {
  const Tensor out = Contiguous(output);
  const std::span<const uint8_t> bytes = out.bytes();
  return bytes.empty() || std::equal(bytes.begin() + out.item_bytes(), bytes.end(), bytes.begin());
}

bool SameBytes(const Tensor& x, const Tensor& y) {
  return x.shape == y.shape && std::ranges::equal(Contiguous(x).bytes(), Contiguous(y).bytes());
}

std::vector<Case> PlainCases(const Case& input) {
  std::vector<Case> cases = IsGrouped(input) ? SplitGroups(input) : std::vector{input};
  std::erase_if(cases, IsEmptyGroup);
  return cases;
}

// Fails unless the tensors fit each other.
void RequireFit(const Case& input) {
  if (ops::IsPlainProduct(input)) {
    Resolve(input);
  } else {
    ops::ResolveLayer(input);
  }
}

std::string SizesText(const std::vector<Shape>& groups) {
  std::vector<std::string> texts;
  texts.reserve(groups.size());
  for (const Shape& sizes : groups) {
    texts.push_back(fmt::format("{}x{}x{}{}", sizes[0], sizes[1], sizes[2],
                                sizes[3] > 1 ? fmt::format(" in a batch of {}", sizes[3]) : ""));
  }
  return ListNames(texts, "and");
}

class Fuzzer {
 public:
  Fuzzer(const CallableKernel& kernel, Engine& engine, const FuzzOptions& options)
      : kernel_(kernel),
        engine_(engine),
        options_(options),
        maker_(kernel),
        plan_(maker_, options, kernel.takes_alpha) {
    if (options.trials < 1 || options.repeats < 1) Fail("trials and repeats must be at least 1");
  }

  FuzzResult Run() {
    FuzzResult summary;
    std::string doubt;
    for (int trial = 0; trial < options_.trials; ++trial) {
      const Trial result = Try(plan_.Draw(trial));
      if (Fails(result)) {
        summary.failure = ExplainTelling(trial, result);
        return summary;
      }
      const bool passed = result.verdict && result.doubt.empty();
      ++(passed ? summary.verdicts[*result.verdict] : summary.inconclusive);
      if (doubt.empty()) doubt = result.doubt;
      summary.unstable += result.unstable ? 1 : 0;
    }
    if (summary.verdicts.empty()) {
      throw Inconclusive(fmt::format("none of the {} trials got a verdict. In the first: {}",
                                     options_.trials, doubt));
    }
    return summary;
  }

 private:
  // May add a setting to the case, under which it fails.
  std::optional<Verdict> Judge(Case& input, std::string& doubt) const {
    std::optional<Verdict> worst;
    bool widens_to_f16 = false;
    for (const Case& group : PlainCases(input)) {
      try {
        // Only diagnosis tells lossy from wrong.
        const VerifyOptions options = {.diagnose = options_.required == Verdict::kLossy,
                                       .progress = options_.progress};
        const Result result = Check(group, engine_, options);
        worst = std::max(worst, std::optional(result.verdict()));
        const auto* report = std::get_if<Report>(&result.worst().report);
        widens_to_f16 |= report != nullptr && !report->layer && !maker_.is_stacked() &&
                         report->arithmetic.arithmetic.widen_to == kF16;
      } catch (const Inconclusive& error) {
        doubt = error.what();  // the other groups may still show a fault
      }
    }
    // Widening to f16 reproduces a kernel that overflows on large scales, NaNs and all. That is
    // what the large scales are here to find, so it passes only if it is declared.
    if (!widens_to_f16 || worst > options_.required || input.settings.Has(key::kWidenTo) ||
        maker_.FormatOf("a").element == kF16 || maker_.FormatOf("b").element == kF16) {
      return worst;
    }
    Case full_range = input;
    full_range.settings.Set(key::kWidenTo, kBf16);
    if (Judge(full_range, doubt) != Verdict::kWrong) return worst;
    input = full_range;
    return Verdict::kWrong;
  }

  bool Fails(const Trial& result) const {
    return !result.fault.empty() || result.verdict > options_.required;
  }

  Trial Try(const probe::Attempt& attempt) const {
    std::vector<TensorMap> groups;
    for (size_t i = 0; i < attempt.sizes.size(); ++i) groups.push_back(plan_.Inputs(attempt, i));
    const KernelCall call = maker_.Make(groups, attempt.poisoned);
    Trial result = {attempt};
    std::vector<Tensor> before;
    for (int run = 0; run < options_.repeats && !Fails(result); ++run) {
      KernelReply reply = probe::CallOnCopies(kernel_, call);
      if (reply.fault.empty() && run > 0 && std::ranges::equal(reply.outputs, before, SameBytes))
        continue;
      result.unstable = run > 0;
      result.fault = reply.fault;
      try {
        if (reply.fault.empty()) result.input = maker_.CaseOf(call, reply);
        for (const Case& group : PlainCases(result.input)) {
          if (reply.fault.empty()) RequireFit(group);
        }
      } catch (const Error& error) {
        // Settings that do not fit the inputs are not the kernel's fault, and throw again here.
        for (const Case& group : PlainCases(InputsOnly(call))) RequireFit(group);
        result.fault = fmt::format("gave an output that does not fit: {}", error.what());
      }
      if (result.fault.empty()) {
        result.verdict = std::max(result.verdict, Judge(result.input, result.doubt));
        result.blank = std::ranges::any_of(reply.outputs, IsBlank);
      } else {
        result.input = InputsOnly(call);
      }
      before = reply.outputs;
    }
    return result;
  }

  Case InputsOnly(const KernelCall& call) const {
    KernelReply blank;
    for (const KernelArgument& argument : call.arguments) {
      if (argument.is_output) blank.outputs.push_back(argument.tensor);
    }
    Case input = maker_.CaseOf(call, blank);
    std::erase_if(input.tensors, [&](const auto& entry) {
      return entry.first.ends_with(".out") ||
             std::ranges::any_of(call.arguments, [&](const auto& x) {
               return x.is_output && x.role == entry.first;
             });
    });
    return input;
  }

  bool FailsAlike(const Trial& result, const Trial& first) const {
    const auto kind = [](const std::string& fault) { return fault.substr(0, fault.find(':')); };
    return Fails(result) && kind(result.fault) == kind(first.fault);
  }

  // The first cause that diagnosis confirms; one with no id if there is none.
  Cause ConfirmedCause(const Trial& result) const {
    if (!result.fault.empty()) return {};
    try {
      for (const Part& part : Check(result.input, engine_, {.progress = options_.progress}).parts) {
        for (const Cause& cause :
             std::visit([](const auto& own) { return own.causes; }, part.report)) {
          if (cause.confirmed) return cause;
        }
      }
    } catch (const Inconclusive&) {
      // Some group tells nothing.
    }
    return {};
  }

  // Where several faults fit a failure, runs the inputs that its diagnosis asks for.
  Trial SingledOut(Trial result, std::string& note) const {
    constexpr int kMostRuns = 3;
    Cause cause = ConfirmedCause(result);
    Trial first = result;
    for (int run = 0; run < kMostRuns && cause.telling; ++run) {
      result = Try(plan_.Telling(result.attempt, *cause.telling));
      if (!FailsAlike(result, first)) break;
      cause = ConfirmedCause(result);
      if (cause.id.empty() || cause.telling) continue;
      note += fmt::format(
          " Several faults fit its first failure, at {}, and these inputs tell them apart.",
          SizesText(first.attempt.sizes));
      return result;
    }
    return first;
  }

  // The smallest failure for which diagnosis still confirms what it confirms for the first, and
  // with no new rival.
  Trial Shrink(const Trial& first) const {
    constexpr int kMostTries = 200;
    std::vector<Trial> chain = {first};
    int tries = 0;
    for (bool shrunk = true; shrunk;) {
      shrunk = false;
      for (const probe::Attempt& attempt : plan_.Smaller(chain.back().attempt)) {
        if (++tries > kMostTries) break;
        Trial result = Try(attempt);
        shrunk = FailsAlike(result, first) && (first.blank || !result.blank);
        if (!shrunk) continue;
        chain.push_back(std::move(result));
        break;
      }
    }
    const Cause cause = ConfirmedCause(first);
    const auto is_as_clear = [&](const Cause& other) {
      return other.id == cause.id && (cause.telling || !other.telling);
    };
    while (!cause.id.empty() && chain.size() > 1 && !is_as_clear(ConfirmedCause(chain.back())))
      chain.pop_back();
    // With no cause to keep, keep enough outputs to show a pattern.
    while (cause.id.empty() && first.fault.empty() && chain.size() > 1 &&
           HasFewOutputs(chain.back()))
      chain.pop_back();
    return chain.back();
  }

  // A blank output, or a handful of outputs, fits many faults. For example, a loop that drops K's
  // last partial tile gives zeros where K is less than a tile. In place of such a failure, this
  // reports one from the next trials that says more, if there is one.
  FuzzFailure ExplainTelling(int trial, const Trial& first) const {
    constexpr int kMostTrials = 40;
    const auto tells = [](const Trial& result) { return !result.blank && !HasFewOutputs(result); };
    if (tells(first) || !first.fault.empty() || first.unstable) return Explain(trial, first);
    for (int later = trial + 1; later <= trial + kMostTrials; ++later) {
      const Trial result = Try(plan_.Draw(later));
      if (FailsAlike(result, first) && tells(result)) return Explain(later, result);
    }
    return Explain(trial, first);
  }

  FuzzFailure Explain(int trial, const Trial& first) const {
    Trial result = first;
    std::string needs;
    // Takes one hardship away, or says that the failure needs it.
    const auto without = [&](const probe::Attempt& milder, std::string_view otherwise) {
      Trial other = Try(milder);
      if (FailsAlike(other, first)) {
        result = std::move(other);
      } else if (!first.unstable) {
        needs += otherwise;
      }
    };
    if (probe::Attempt milder = result.attempt; milder.flavour != probe::kFlavours) {
      milder.flavour = probe::kFlavours;
      without(milder, " It passes on Gaussian values.");
    }
    if (probe::Attempt milder = result.attempt; milder.poisoned) {
      milder.poisoned = false;
      const Trial poisoned = result;
      without(milder,
              " It passes when the scales' padding, the memory around the inputs and the output "
              "buffer hold no NaNs, so it reads what is not its own or relies on a zeroed output.");
      result = poisoned;  // NaNs show best what was never written
    }
    result = SingledOut(result, needs);
    const std::string from = SizesText(result.attempt.sizes);
    result = Shrink(result);
    if (first.unstable || result.unstable)
      needs += " An earlier run on the same inputs passed: look for a race.";
    const std::string to = SizesText(result.attempt.sizes);
    return {fmt::format("trial {} (seed {}): on MxNxK = {}{} with {}, the kernel {}.{}", trial,
                        options_.seed, to, from == to ? "" : fmt::format(" (shrunk from {})", from),
                        result.attempt.flavour->name,
                        result.fault.empty() ? "fails the check" : result.fault, needs),
            result.input, result.fault.empty()};
  }

  const CallableKernel& kernel_;
  Engine& engine_;
  const FuzzOptions& options_;
  probe::CallMaker maker_;
  probe::FuzzPlan plan_;
};

}  // namespace

FuzzResult Fuzz(const CallableKernel& kernel, Engine& engine, const FuzzOptions& options) {
  return Fuzzer(kernel, engine, options).Run();
}

}  // namespace fpemu
