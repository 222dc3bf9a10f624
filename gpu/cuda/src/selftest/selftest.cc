// The card runs single instructions, and Mma says what each should give.
#include "selftest/selftest.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "fpemu/emu/mma.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/parallel.h"
#include "fpemu/gpu/cuda.h"
#include "runtime.h"
#include "selftest/probe_inputs.h"
#include "selftest/sweep.h"

namespace fpemu::cuda {
namespace {

// What each of the probe kernels computes.
struct Form {
  ProbeForm form;
  int depth;
  FloatFormat a;
  FloatFormat b;
  FloatFormat accumulator;
};

constexpr Form kForms[] = {
    {ProbeForm::kF16Depth8, 8, kF16, kF16, kF32},     {ProbeForm::kF16, 16, kF16, kF16, kF32},
    {ProbeForm::kF16ToF16, 16, kF16, kF16, kF16},     {ProbeForm::kBf16, 16, kBf16, kBf16, kF32},
    {ProbeForm::kTf32, 8, kTf32, kTf32, kF32},        {ProbeForm::kE4M3, 32, kE4M3, kE4M3, kF32},
    {ProbeForm::kE4M3ToF16, 32, kE4M3, kE4M3, kF16},  {ProbeForm::kE5M2, 32, kE5M2, kE5M2, kF32},
    {ProbeForm::kE5M2ToF16, 32, kE5M2, kE5M2, kF16},  {ProbeForm::kMixed, 32, kE4M3, kE5M2, kF32},
    {ProbeForm::kMixedToF16, 32, kE4M3, kE5M2, kF16},
};

struct ScaledForm {
  ProbeForm form;
  int depth;
  BlockFormat a;
  BlockFormat b;
};

constexpr ScaledForm kScaledForms[] = {{ProbeForm::kNvfp4, 64, kNvfp4, kNvfp4},
                                       {ProbeForm::kMxfp4, 64, kMxfp4, kMxfp4},
                                       {ProbeForm::kMxfp8E4M3, 32, kMxfp8E4M3, kMxfp8E4M3},
                                       {ProbeForm::kMxfp8E5M2, 32, kMxfp8E5M2, kMxfp8E5M2},
                                       {ProbeForm::kMxfp8ByMxfp4, 32, kMxfp8E4M3, kMxfp4}};

auto KernelOf(const MmaForm& form) {
  if (form.opcode == Opcode::kMmaSync) return form.a.scaled() ? ProbeScaledMma : ProbeMma;
  return form.opcode == Opcode::kWgmma ? ProbeWgmma : ProbeTcgen05;
}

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
  Checker(ProbeForm probe, const MmaForm& form)
      : probe_(probe), mma_(form), check_{Describe(form), std::string(mma_.unit().name)} {}

  void Run(uint64_t first_seed, int count) {
    std::vector<ProbeTile> inputs(count);
    std::vector<ProbeTile> results(count);
    ParallelFor(count, [&](int64_t i, int /*thread*/) {
      FillProbe(inputs[i], mma_.datapath(), mma_.form().k, first_seed + i);
    });
    Scratch scratch(nullptr);
    auto* tiles = scratch.Take<ProbeTile>(count);
    const size_t bytes = count * sizeof(ProbeTile);
    Check(cudaMemcpy(tiles, inputs.data(), bytes, cudaMemcpyHostToDevice), "copying the inputs");
    KernelOf(mma_.form())(probe_, tiles, count);
    Check(cudaMemcpy(results.data(), tiles, bytes, cudaMemcpyDeviceToHost), "testing the card");
    std::vector<Mma::Workspace> workspaces(ThreadCount());
    ParallelFor(count,
                [&](int64_t i, int thread) { Compare(inputs[i], results[i], workspaces[thread]); });
    check_.outputs += int64_t{count} * kTileOutputs;
  }

  InstructionCheck Finish() {
    for (size_t i = 0; i < kParameters.size(); ++i) {
      if (refuted_[2 * i] && refuted_[2 * i + 1]) check_.pinned.emplace_back(kParameters[i].name);
    }
    return check_;
  }

 private:
  void Compare(const ProbeTile& input, const ProbeTile& result, Mma::Workspace& workspace) {
    const auto tile = [](const auto& rows, const auto& scales) {
      return TileView{reinterpret_cast<const uint8_t*>(rows), sizeof rows[0],
                      reinterpret_cast<const uint8_t*>(scales), sizeof scales[0]};
    };
    std::vector<uint32_t> model(kTileOutputs);
    std::memcpy(model.data(), input.c, sizeof input.c);
    mma_.Run(tile(input.a, input.sfa), tile(input.b, input.sfb), model, workspace);
    std::vector<int> wrong;
    for (int i = 0; i < kTileOutputs; ++i) {
      if (model[i] != result.c[i / ProbeTile::kSide][i % ProbeTile::kSide]) wrong.push_back(i);
    }
    if (wrong.empty()) return TryRivals(input, result);
    const auto [m, n] = std::div(wrong.front(), ProbeTile::kSide);
    const std::lock_guard lock(mutex_);
    check_.mismatches += std::ssize(wrong);
    if (check_.examples.size() >= kExamples) return;
    check_.examples.push_back(fmt::format(
        "a ={}; b ={}; c = {:x}: the card gives {:x}, the model {:x}",
        Hex(input.a[m], input.sfa[m], mma_.form().a), Hex(input.b[n], input.sfb[n], mma_.form().b),
        input.c[m][n], result.c[m][n], model[wrong.front()]));
  }

  // A rival is the model with one parameter a step higher or lower.
  void TryRivals(const ProbeTile& input, const ProbeTile& result) {
    const ProbeFactors factors(input, mma_.datapath(), mma_.form().k);
    for (size_t i = 0; i < refuted_.size(); ++i) {
      Datapath rival = mma_.datapath();
      rival.*kParameters[i / 2].value += i % 2 == 0 ? -1 : 1;
      for (int output = 0; output < kTileOutputs && !refuted_[i]; ++output) {
        const auto [m, n] = std::div(output, ProbeTile::kSide);
        if (factors.Result(rival, m, n, input.c[m][n]) != result.c[m][n]) refuted_[i] = true;
      }
    }
  }

  std::string Hex(const uint32_t (&row)[8], uint32_t scales, const BlockFormat& format) const {
    std::string text;
    for (int k = 0; k < mma_.form().k; ++k) {
      text += fmt::format(" {:x}", ProbeCode(row, format, k));
    }
    for (int i = 0; format.scaled() && i < mma_.form().k / format.block; ++i)
      text += fmt::format("{} {:x}", i == 0 ? ", with the scales" : "", scales >> 8 * i & 0xFF);
    return text;
  }

  static constexpr size_t kExamples = 3;

  ProbeForm probe_;
  Mma mma_;
  InstructionCheck check_;
  std::mutex mutex_;
  std::array<std::atomic<bool>, 2 * kParameters.size()> refuted_ = {};
};

}  // namespace

std::optional<Datapath> ConfirmedDatapath(const BlockFormat& a, const BlockFormat& b) {
  constexpr int kTiles = 16;
  const auto* probe = std::ranges::find_if(kForms, [&](const Form& form) {
    return Unscaled(form.a) == a && Unscaled(form.b) == b && form.accumulator == kF32 &&
           form.depth * a.item_bytes() == 32;
  });
  if (probe == std::end(kForms)) return std::nullopt;
  const Card card = CurrentCard();
  static std::mutex mutex;
  static std::map<std::pair<int, ProbeForm>, std::optional<Datapath>> known;
  const std::lock_guard lock(mutex);
  const std::pair key(card.index, probe->form);
  if (known.contains(key)) return known.at(key);
  const MmaForm form = {card.capability,
                        a.item_bytes() == 1 ? Opcode::kWgmma : Opcode::kMmaSync,
                        a,
                        b,
                        kF32,
                        ProbeTile::kSide,
                        ProbeTile::kSide,
                        probe->depth};
  if (!IsModelled(form)) return known[key];
  Checker checker(probe->form, form);
  checker.Run(0, kTiles);
  return known[key] =
             checker.Finish().mismatches == 0 ? std::optional(Mma(form).datapath()) : std::nullopt;
}

SelfTestReport RunSelfTest(int index, const SelfTestOptions& options, const Progress& progress) {
  constexpr int64_t kTilesAtOnce = 512;
  UseDevice(index);
  const Card card = CurrentCard();
  SelfTestReport report = {NameOf(card)};
  if (UnitOfCapability(card.capability) == nullptr)
    Fail("no unit describes {}, so there is no model to test", report.card);
  report.is_simulated = report.card.find("(simulated)") != std::string::npos;
  report.has_block_scales = card.capability == 100 || card.capability == 120;
  if (card.capability >= 100) {
    report.untested = report.has_block_scales ? "FP6" : "the block-scaled instructions";
    if (card.capability < 120) report.untested += ", and tcgen05 without block scales";
  }

  std::vector<std::pair<ProbeForm, MmaForm>> instructions;
  for (const Opcode opcode : {Opcode::kMmaSync, Opcode::kWgmma}) {
    for (const Form& probe : kForms) {
      const MmaForm form = {
          card.capability,   opcode,           Unscaled(probe.a), Unscaled(probe.b),
          probe.accumulator, ProbeTile::kSide, ProbeTile::kSide,  probe.depth};
      if (IsModelled(form)) instructions.emplace_back(probe.form, form);
    }
  }
  for (const ScaledForm& probe : kScaledForms) {
    const Opcode opcode = card.capability == 100 ? Opcode::kTcgen05 : Opcode::kMmaSync;
    if (report.has_block_scales)
      instructions.emplace_back(
          probe.form, MmaForm{card.capability, opcode, probe.a, probe.b, kF32, ProbeTile::kSide,
                              ProbeTile::kSide, probe.depth});
  }
  const int64_t tiles = CeilDiv(options.outputs, kTileOutputs * std::ssize(instructions));
  const auto all_tiles = static_cast<double>(tiles * std::ssize(instructions));
  int64_t done = 0;
  for (const auto& [probe, form] : instructions) {
    Checker checker(probe, form);
    for (int64_t left = tiles; left > 0; left -= kTilesAtOnce) {
      if (progress) progress("testing", static_cast<double>(done) / all_tiles);
      const int64_t count = std::min(left, kTilesAtOnce);
      checker.Run((options.seed << 32) + done, static_cast<int>(count));
      done += count;
    }
    report.checks.push_back(checker.Finish());
  }
  // The simulator would take hours to compare the tables with themselves.
  for (int i = 0; !report.is_simulated && i < std::ssize(kApproximateInstructions); ++i) {
    const Sweep sweep = SweepInstruction(i);
    InstructionCheck& check = report.checks.emplace_back(
        InstructionCheck{kApproximateInstructions[i], "-", static_cast<int64_t>(sweep.compared),
                         static_cast<int64_t>(sweep.mismatches)});
    if (sweep.mismatches > 0)
      check.examples.push_back(fmt::format("the first input is {:#010x}", sweep.first_mismatch));
  }
  return report;
}

}  // namespace fpemu::cuda
