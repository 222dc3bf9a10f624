// The card runs single instructions, and the CPU computes what the table of units predicts.
#include "selftest.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "fpemu/formats/error.h"
#include "fpemu/formats/parallel.h"
#include "probe_inputs.h"
#include "schedule.h"

namespace fpemu::cuda {
namespace {

struct Form {
  ProbeForm form;
  int depth;
  FloatFormat a;
  FloatFormat b;
  FloatFormat accumulator;
  int capability;  // from which mma.sync has it
};

constexpr Form kForms[] = {
    {ProbeForm::kF16Depth8, 8, kF16, kF16, kF32, 75},
    {ProbeForm::kF16, 16, kF16, kF16, kF32, 80},
    {ProbeForm::kF16ToF16, 16, kF16, kF16, kF16, 80},
    {ProbeForm::kBf16, 16, kBf16, kBf16, kF32, 80},
    {ProbeForm::kTf32, 8, kTf32, kTf32, kF32, 80},
    {ProbeForm::kE4M3, 32, kE4M3, kE4M3, kF32, 89},
    {ProbeForm::kE4M3ToF16, 32, kE4M3, kE4M3, kF16, 89},
    {ProbeForm::kE5M2, 32, kE5M2, kE5M2, kF32, 89},
    {ProbeForm::kE5M2ToF16, 32, kE5M2, kE5M2, kF16, 89},
    {ProbeForm::kMixed, 32, kE4M3, kE5M2, kF32, 89},
    {ProbeForm::kMixedToF16, 32, kE4M3, kE5M2, kF16, 89},
};

// A test that would also pass the neighbours of a parameter says nothing about it.
struct Parameter {
  std::string_view name;
  int Datapath::*value;
};
constexpr std::array<Parameter, 2> kParameters = {
    {{"F", &Datapath::grid_bits}, {"E_min", &Datapath::min_exponent}}};

constexpr int kTileOutputs = ProbeTile::kSide * ProbeTile::kSide;

class Checker {
 public:
  Checker(const Form& form, bool wgmma, std::string_view unit)
      : form_(form),
        wgmma_(wgmma),
        datapath_(Choose(FindUnit(unit), Unscaled(form.a), Unscaled(form.b), form.accumulator)
                      .value()
                      .datapath),
        check_{fmt::format("{} k{} {} x {} -> {}", wgmma ? "wgmma" : "mma.sync", form.depth,
                           form.a.name, form.b.name, form.accumulator.name),
               std::string(unit)} {}

  void Run(uint64_t first_seed, int count) {
    std::vector<ProbeTile> inputs(count);
    std::vector<ProbeTile> results(count);
    ParallelFor(count, [&](int64_t i, int /*thread*/) {
      FillProbe(inputs[i], datapath_, form_.depth, first_seed + i);
    });
    Scratch scratch(nullptr);
    auto* tiles = scratch.Take<ProbeTile>(count);
    const size_t bytes = count * sizeof(ProbeTile);
    Check(cudaMemcpy(tiles, inputs.data(), bytes, cudaMemcpyHostToDevice), "copying the inputs");
    (wgmma_ ? ProbeWgmma : ProbeMma)(form_.form, tiles, count);
    Check(cudaMemcpy(results.data(), tiles, bytes, cudaMemcpyDeviceToHost), "testing the card");
    ParallelFor(count, [&](int64_t i, int /*thread*/) { Compare(inputs[i], results[i]); });
    check_.outputs += int64_t{count} * kTileOutputs;
  }

  InstructionCheck Finish() {
    for (size_t i = 0; i < kParameters.size(); ++i) {
      if (refuted_[2 * i] && refuted_[2 * i + 1]) check_.pinned.emplace_back(kParameters[i].name);
    }
    return check_;
  }

 private:
  void Compare(const ProbeTile& input, const ProbeTile& result) {
    const ProbeFactors factors(input, datapath_, form_.depth);
    // The outputs on which the card contradicts a model.
    const auto differences = [&](const Datapath& model) {
      std::vector<int> outputs;
      for (int i = 0; i < kTileOutputs; ++i) {
        const auto [m, n] = std::div(i, ProbeTile::kSide);
        if (factors.Result(model, m, n, input.c[m][n]) != result.c[m][n]) outputs.push_back(i);
      }
      return outputs;
    };
    if (const std::vector<int> wrong = differences(datapath_); !wrong.empty()) {
      const auto [m, n] = std::div(wrong.front(), ProbeTile::kSide);
      const std::lock_guard lock(mutex_);
      check_.mismatches += std::ssize(wrong);
      if (check_.examples.size() >= kExamples) return;
      check_.examples.push_back(
          fmt::format("a ={}; b ={}; c = {:x}: the card gives {:x}, the model {:x}",
                      Hex(input.a[m], form_.a), Hex(input.b[n], form_.b), input.c[m][n],
                      result.c[m][n], factors.Result(datapath_, m, n, input.c[m][n])));
      return;
    }
    for (size_t i = 0; i < refuted_.size(); ++i) {
      Datapath rival = datapath_;
      rival.*kParameters[i / 2].value += i % 2 == 0 ? -1 : 1;
      if (!refuted_[i] && !differences(rival).empty()) refuted_[i] = true;
    }
  }

  std::string Hex(const uint32_t (&row)[8], const FloatFormat& format) const {
    std::string text;
    for (int k = 0; k < form_.depth; ++k) {
      text += fmt::format(" {:x}", ProbeCode(row, Unscaled(format), k));
    }
    return text;
  }

  static constexpr size_t kExamples = 3;

  const Form& form_;
  bool wgmma_;
  Datapath datapath_;
  InstructionCheck check_;
  std::mutex mutex_;
  std::array<std::atomic<bool>, 2 * kParameters.size()> refuted_ = {};
};

}  // namespace

SelfTestReport RunSelfTest(int index, const SelfTestOptions& options, const Progress& progress) {
  constexpr int64_t kTilesAtOnce = 512;
  UseDevice(index);
  const Card card = CurrentCard();
  SelfTestReport report = {NameOf(card)};
  const std::string_view unit = MmaUnit(card.capability);
  if (unit.empty()) Fail("no unit describes {}, so there is no model to test", report.card);
  if (card.capability >= 100) report.untested = "tcgen05 and the block-scaled instructions";

  std::vector<std::pair<const Form*, bool>> instructions;
  for (const bool wgmma : {false, true}) {
    for (const Form& form : kForms) {
      if (wgmma ? card.capability == 90 && form.form != ProbeForm::kF16Depth8
                : card.capability >= form.capability) {
        instructions.emplace_back(&form, wgmma);
      }
    }
  }
  const int64_t tiles = CeilDiv(options.outputs, kTileOutputs * std::ssize(instructions));
  const auto all_tiles = static_cast<double>(tiles * std::ssize(instructions));
  int64_t done = 0;
  for (const auto& [form, wgmma] : instructions) {
    Checker checker(*form, wgmma, wgmma ? "hopper" : unit);
    for (int64_t left = tiles; left > 0; left -= kTilesAtOnce) {
      if (progress) progress("testing", static_cast<double>(done) / all_tiles);
      const int64_t count = std::min(left, kTilesAtOnce);
      checker.Run((options.seed << 32) + done, static_cast<int>(count));
      done += count;
    }
    report.checks.push_back(checker.Finish());
  }
  return report;
}

}  // namespace fpemu::cuda
