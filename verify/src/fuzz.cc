#include "fpemu/verify/fuzz.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "call_maker.h"
#include "fpemu/emu/groups.h"
#include "fpemu/emu/random.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu {
namespace {

struct Codes {
  int first = 0;
  int count = 0;
};

// Values of a profile. Where there are ranges, one operand's scales come from the first and the
// other's from the second, so that their products stay within every output format. Some normal
// scales among the subnormal ones keep a flushed output from being all zero, which proves nothing.
struct Flavour {
  std::string_view name;
  std::string_view profile;
  std::array<Codes, 2> ue4m3 = {};
  std::array<Codes, 2> e8m0 = {};
};

constexpr Flavour kFlavours[] = {
    {"Gaussian values", "gaussian"},
    {"outliers", "outliers"},
    {"subnormal scales", "gaussian", {{{0, 12}, {0x38, 24}}}, {{{0, 4}, {246, 5}}}},
    {"extreme scales", "gaussian", {{{0x70, 15}, {0x08, 8}}}, {{{224, 8}, {20, 4}}}},
    {"widely spread scales and cancellation", "adversarial"},
};

struct Attempt {
  std::vector<Shape> sizes;  // each group's M, N, K and L
  const Flavour* flavour = kFlavours;
  uint64_t seed = 0;
  bool poisoned = false;
};

struct Result {
  Attempt attempt;
  Case input;
  std::string fault;
  std::optional<Verdict> verdict;  // none: the case tells nothing, or there is a fault
  bool unstable = false;
};

bool SameBytes(const Tensor& x, const Tensor& y) {
  return x.shape == y.shape && std::ranges::equal(Contiguous(x).bytes(), Contiguous(y).bytes());
}

std::vector<Case> PlainCases(const Case& input) {
  return IsGrouped(input) ? SplitGroups(input) : std::vector{input};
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
        multiples_(maker_.Multiples(options.multiples.has_value())) {
    if (options.trials < 1 || options.repeats < 1) Fail("trials and repeats must be at least 1");
    for (int i = 0; i < 3; ++i) {
      const int64_t own = options.multiples ? (*options.multiples)[i] : 1;
      if (own < 1 || options.largest[i] < 1) Fail("sizes and their multiples must be at least 1");
      multiples_[i] = std::lcm(multiples_[i], own);
    }
  }

  FuzzResult Run() {
    FuzzResult summary;
    for (int trial = 0; trial < options_.trials; ++trial) {
      const Result result = Try(Draw(trial));
      if (Fails(result)) {
        summary.failure = Explain(trial, result);
        return summary;
      }
      ++(result.verdict ? summary.verdicts[*result.verdict] : summary.inconclusive);
      summary.unstable += result.unstable ? 1 : 0;
    }
    if (summary.verdicts.empty()) Fail("no trial told anything: every output was zero or infinite");
    return summary;
  }

 private:
  // Mostly next to a power of two or three times one, where tiles end.
  int64_t DrawSize(int dimension, Random& random) const {
    const int64_t multiple = multiples_[dimension];
    const int64_t most = std::clamp<int64_t>(options_.largest[dimension] / multiple, 1, 1 << 30);
    int64_t count = 1 + random.Below(static_cast<int>(most));
    if (random.Below(3) != 0) {
      const int64_t edge = int64_t{random.Below(3) == 0 ? 3 : 1} << random.Below(BitWidth(most));
      count = edge + random.Below(3) - 1;
    }
    return std::clamp<int64_t>(count, 1, most) * multiple;
  }

  Attempt Draw(int trial) const {
    Random random(options_.seed, trial);
    Attempt attempt = {.flavour = &kFlavours[trial % std::size(kFlavours)],
                       .seed = random.Next(),
                       .poisoned = options_.poison};
    const bool grouped = maker_.preset().grouped();
    const bool batched = maker_.settings().Has("batch_axis") && !grouped;
    for (int group = grouped ? 1 + random.Below(4) : 1; group > 0; --group) {
      Shape& sizes = attempt.sizes.emplace_back(4, batched ? 1 + random.Below(3) : 1);
      for (int i = 0; i < 3; ++i) sizes[i] = DrawSize(i, random);
      if (const auto n = maker_.settings().GetInteger("n"))
        sizes[1] = (*n + multiples_[1] - 1) / multiples_[1] * multiples_[1];
      if (options_.shapes.empty()) continue;
      // Each shape in turn, with each flavour in turn.
      const size_t count = options_.shapes.size();
      const FuzzOptions::Sizes& listed = options_.shapes[(trial + group - 1) % count];
      sizes = {listed[0], std::max(listed[1], maker_.settings().Has("n") ? sizes[1] : 0), listed[2],
               sizes[3]};
      attempt.flavour = &kFlavours[trial / count % std::size(kFlavours)];
    }
    return attempt;
  }

  TensorMap Inputs(const Attempt& attempt, size_t group) const {
    const Flavour& flavour = *attempt.flavour;
    TensorMap tensors =
        maker_.Generated(attempt.sizes[group], std::string(flavour.profile), attempt.seed + group);
    const BlockFormat a = maker_.FormatOf("a");
    const BlockFormat b = maker_.FormatOf("b");
    const bool alike = a.scaled() && b.scaled() && a.scale == b.scale;
    Random random(attempt.seed, group);
    const bool a_first = random.Below(2) == 0;
    const float alpha = 0.01F + static_cast<float>(random.Uniform());
    for (auto& [role, tensor] : tensors) {
      if (!role.starts_with("sf") || flavour.ue4m3[0].count == 0) continue;
      const bool e8m0 = (role == "sfa" ? a : b).scale == kE8M0;
      if (e8m0 && !alike) continue;  // nothing would bring the product back into range
      const Codes codes =
          (e8m0 ? flavour.e8m0 : flavour.ue4m3)[alike && (role == "sfa") != a_first];
      tensor = Refilled(tensor, [&](int64_t) { return codes.first + random.Below(codes.count); });
    }
    if (kernel_.takes_alpha) tensors["alpha"] = CopyTensor(DType::kF32, {}, std::vector{alpha});
    return tensors;
  }

  // May add a setting to the case, under which it fails.
  std::optional<Verdict> Judge(Case& input) const {
    std::optional<Verdict> worst;
    bool widens_to_f16 = false;
    for (const Case& group : PlainCases(input)) {
      try {
        // Only diagnosis tells lossy from wrong.
        const VerifyOptions options = {.diagnose = options_.required == Verdict::kLossy,
                                       .progress = options_.progress};
        const Report report = Verify(group, engine_, options);
        worst = std::max(worst, std::optional(report.verdict));
        widens_to_f16 |= report.arithmetic.arithmetic.widen_to == kF16;
      } catch (const Inconclusive&) {
        // The other groups may tell something.
      }
    }
    // Widening to f16 reproduces a kernel that overflows on large scales, NaNs and all. That is
    // what the large scales are here to find, so it passes only if it is declared.
    if (!widens_to_f16 || worst > options_.required || input.settings.Has("widen_to") ||
        maker_.FormatOf("a").element == kF16 || maker_.FormatOf("b").element == kF16) {
      return worst;
    }
    Case full_range = input;
    full_range.settings.Set("widen_to", "bf16");
    if (Judge(full_range) != Verdict::kWrong) return worst;
    input = full_range;
    return Verdict::kWrong;
  }

  bool Fails(const Result& result) const {
    return !result.fault.empty() || result.verdict > options_.required;
  }

  Result Try(const Attempt& attempt) const {
    std::vector<TensorMap> groups;
    for (size_t i = 0; i < attempt.sizes.size(); ++i) groups.push_back(Inputs(attempt, i));
    const KernelCall call = maker_.Make(groups, attempt.poisoned);
    Result result = {attempt};
    std::vector<Tensor> before;
    for (int run = 0; run < options_.repeats && !Fails(result); ++run) {
      KernelReply reply = kernel_.call(call);
      if (reply.fault.empty() && run > 0 && std::ranges::equal(reply.outputs, before, SameBytes))
        continue;
      result.unstable = run > 0;
      result.fault = reply.fault;
      try {
        if (reply.fault.empty()) result.input = maker_.CaseOf(call, reply);
        for (const Case& group : PlainCases(result.input)) {
          if (reply.fault.empty()) Resolve(group);
        }
      } catch (const Error& error) {
        result.fault = fmt::format("gave an output that does not fit: {}", error.what());
      }
      if (result.fault.empty()) {
        result.verdict = std::max(result.verdict, Judge(result.input));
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
      if (argument.role == "out") blank.outputs.push_back(argument.tensor);
    }
    Case input = maker_.CaseOf(call, blank);
    std::erase_if(input.tensors, [](const auto& entry) { return entry.first.ends_with("out"); });
    return input;
  }

  // Smaller attempts, the boldest first.
  std::vector<Attempt> Smaller(const Attempt& attempt) const {
    std::vector<Attempt> smaller;
    for (size_t group = 0; group < attempt.sizes.size(); ++group) {
      const Shape& sizes = attempt.sizes[group];
      if (attempt.sizes.size() > 1) {
        std::vector<Shape>& rest = smaller.emplace_back(attempt).sizes;
        rest.erase(rest.begin() + static_cast<int64_t>(group));
      }
      if (sizes[3] > 1) --smaller.emplace_back(attempt).sizes[group][3];
      for (const auto& [m, n, k] : options_.shapes) {
        if (m * n * k < sizes[0] * sizes[1] * sizes[2] && !maker_.settings().Has("n"))
          smaller.emplace_back(attempt).sizes[group] = {m, n, k, sizes[3]};
      }
      for (int i = 2; i >= 0 && options_.shapes.empty(); --i) {
        if (i == 1 && maker_.settings().Has("n")) continue;
        // Taking a power of two away keeps the size as ragged as it was.
        const int64_t count = sizes[i] / multiples_[i];
        std::set<int64_t> counts = {1, count / 2};
        for (int64_t step = 1; step < count; step *= 2) counts.insert(count - step);
        for (const int64_t less : counts) {
          if (less > 0 && less < count)
            smaller.emplace_back(attempt).sizes[group][i] = less * multiples_[i];
        }
      }
    }
    return smaller;
  }

  bool FailsAlike(const Result& result, const Result& first) const {
    const auto kind = [](const std::string& fault) { return fault.substr(0, fault.find(':')); };
    return Fails(result) && kind(result.fault) == kind(first.fault);
  }

  std::string ConfirmedCause(const Result& result) const {
    if (!result.fault.empty()) return "";
    for (const Case& group : PlainCases(result.input)) {
      try {
        for (const Cause& cause : Verify(group, engine_, {.progress = options_.progress}).causes) {
          if (cause.confirmed) return cause.id;
        }
      } catch (const Inconclusive&) {
        // It is another group that failed.
      }
    }
    return "";
  }

  // The smallest failure for which diagnosis still confirms what it can confirm for any of them.
  Result Shrink(const Result& first) const {
    constexpr int kMostTries = 200;
    std::vector<Result> chain = {first};
    int tries = 0;
    for (bool shrunk = true; shrunk;) {
      shrunk = false;
      for (const Attempt& attempt : Smaller(chain.back().attempt)) {
        if (++tries > kMostTries) break;
        Result result = Try(attempt);
        shrunk = FailsAlike(result, first);
        if (!shrunk) continue;
        chain.push_back(std::move(result));
        break;
      }
    }
    const std::string cause = ConfirmedCause(first);
    while (!cause.empty() && chain.size() > 1 && ConfirmedCause(chain.back()) != cause)
      chain.pop_back();
    // With no cause to keep, keep enough outputs to show a pattern.
    const auto few = [](const Shape& sizes) { return sizes[0] * sizes[1] < 32; };
    while (cause.empty() && first.fault.empty() && chain.size() > 1 &&
           std::ranges::all_of(chain.back().attempt.sizes, few)) {
      chain.pop_back();
    }
    return chain.back();
  }

  FuzzFailure Explain(int trial, const Result& first) const {
    Result result = first;
    std::string needs;
    // Takes one hardship away, or says that the failure needs it.
    const auto without = [&](const Attempt& milder, std::string_view otherwise) {
      Result other = Try(milder);
      if (FailsAlike(other, first)) {
        result = std::move(other);
      } else if (!first.unstable) {
        needs += otherwise;
      }
    };
    if (Attempt milder = result.attempt; milder.flavour != kFlavours) {
      milder.flavour = kFlavours;
      without(milder, " It passes on Gaussian values.");
    }
    if (Attempt milder = result.attempt; milder.poisoned) {
      milder.poisoned = false;
      const Result poisoned = result;
      without(milder,
              " It passes when the scales' padding, the memory around the inputs and the output "
              "buffer hold no NaNs, so it reads what is not its own or relies on a zeroed output.");
      result = poisoned;  // NaNs show best what was never written
    }
    result = Shrink(result);
    if (first.unstable || result.unstable)
      needs += " An earlier run on the same inputs passed: look for a race.";
    const std::string from = SizesText(first.attempt.sizes);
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
  CallMaker maker_;
  FuzzOptions::Sizes multiples_;
};

}  // namespace

FuzzResult Fuzz(const CallableKernel& kernel, Engine& engine, const FuzzOptions& options) {
  return Fuzzer(kernel, engine, options).Run();
}

}  // namespace fpemu
