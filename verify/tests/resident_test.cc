// Tensors on a device, with no GPU. Here the "device" is memory that the host cannot read, so any
// unguarded access ends the test. A GPU's own kernels are tested in python/tests/test_on_device.py.
#include "fpemu/emu/resident.h"

#include <sys/mman.h>

#include <cstring>

#include "fpemu/emu/generate.h"
#include "fpemu/emu/host_steps.h"
#include "fpemu/ops/emulate.h"
#include "fpemu/verify/check.h"
#include "testing.h"

namespace fpemu {
namespace {

class HiddenMemory : public Engine, public Resident {
 public:
  std::string device() const override { return "cpu"; }
  Resident* resident() override { return this; }
  void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
           std::span<uint32_t> codes) override {
    MakeCpuEngine()->Run(Readable(problem), arithmetic, window, codes);
  }

  Tensor Hide(const Tensor& given) {
    Tensor tensor = Contiguous(given);
    const size_t bytes = tensor.byte_count() + 1;
    void* pages = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    hidden_[static_cast<uint8_t*>(pages)] = tensor;
    tensor.data = static_cast<uint8_t*>(pages);
    tensor.owner = std::shared_ptr<void>(pages, [bytes](void* own) { munmap(own, bytes); });
    tensor.on_device = true;
    return tensor;
  }

  Tensor ToHost(const Tensor& tensor) override {
    largest_copy = std::max(largest_copy, tensor.byte_count());
    return Readable(tensor);
  }

  void Gather(std::span<const Strand> strands) override {
    for (const auto& [first, columns, count, bytes, to] : strands) {
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(to + i * bytes, Readable(first) + columns.Offset(i) * bytes, bytes);
    }
  }

  Survey Compare(const Problem& hidden, const Arithmetic& exact) override {
    Problem problem = Readable(hidden);
    const std::vector<float> sums = RunSums(SumsOnly(problem, 0), exact, *cpu_);
    Survey survey = {.inexact = OutputSet(CeilDiv(problem.outputs(), 32)),
                     .exact_sums = {Hide(CopyTensor(DType::kF32, {problem.outputs()}, sums)),
                                    RowMajor(problem.m, problem.n)}};
    const FloatFormat format = std::exchange(problem.out_format, kF32);
    const std::vector<float> values = RunSums(problem, exact, *cpu_);
    for (int64_t i = 0; i < problem.outputs(); ++i) {
      const uint32_t code = WrittenAt(problem, WholeOutput(problem), i);
      const Grade grade(format, exact.out_rounding, code, values[i]);
      survey.sums.Add(grade);
      survey.ulps.all[BucketOf(grade.ulps)] += grade.finite ? 1 : 0;
      survey.ulps.toward_zero[BucketOf(grade.ulps)] += grade.finite && grade.toward_zero ? 1 : 0;
      if (grade.equal) continue;
      survey.inexact[i / 32] |= 1U << i % 32;
      survey.worst.push_back({i, code, values[i]});
    }
    return survey;
  }

  Missed Misses(const Problem& hidden, const Arithmetic& arithmetic,
                const Window& window) override {
    const Problem problem = Readable(hidden);
    std::vector<uint32_t> codes(window.size());
    cpu_->Run(problem, arithmetic, window, codes);
    std::vector<int64_t> misses;
    for (int64_t i = 0; i < window.size(); ++i) {
      if (!SameOutput(problem.out_format, codes[i], WrittenAt(problem, window, i)))
        misses.push_back(i);
    }
    return {std::ssize(misses), misses};
  }

  bool IsQuick(const Problem& /*problem*/, const Arithmetic& arithmetic) override {
    return arithmetic.unit->name == "blackwell";
  }

  int64_t largest_copy = 0;

 private:
  static uint32_t WrittenAt(const Problem& problem, const Window& window, int64_t i) {
    const Position start = window.LineStart(i / window.columns.count);
    return problem.out.value().At(start.batch, start.row, start.column + i % window.columns.count);
  }

  const uint8_t* Readable(const uint8_t* address) const {
    const auto& [pages, tensor] = *std::prev(hidden_.upper_bound(address));
    return tensor.data + (address - pages);
  }

  Tensor Readable(Tensor tensor) const {
    if (std::exchange(tensor.on_device, false)) tensor.data = Readable(tensor.data);
    return tensor;
  }

  Problem Readable(Problem problem) const {
    std::vector<Matrix*> matrices = {&problem.a.codes, &problem.a.scales};
    for (Branch& branch : problem.branches)
      matrices.insert(matrices.end(), {&branch.b.codes, &branch.b.scales});
    if (problem.acc) matrices.push_back(&*problem.acc);
    if (problem.out) matrices.push_back(&*problem.out);
    for (Matrix* matrix : matrices) matrix->tensor = Readable(matrix->tensor);
    return problem;
  }

  std::unique_ptr<Engine> cpu_ = MakeCpuEngine();
  std::map<const uint8_t*, Tensor> hidden_;
};

struct HiddenRun {
  Metadata settings;  // of the case
  Metadata kernel;    // what only the kernel knows
  bool stays;         // no large tensor is copied to the host
  std::string profile = "outliers";
  bool dual = false;
};

TEST_CASE("tensors on a device give the host's report, and a bit-exact output stays there") {
  const Metadata blackwell = {{"unit", "blackwell"}};
  const std::vector<HiddenRun> runs = {
      {{}, {}, true},
      {{{"sfb_layout", "blocked_128x4"}}, blackwell, true, "positive"},
      {{{"a_format", "bf16"}}, {{"unit", "hopper"}, {"k_slice", "256"}}, true},
      {{{"a_format", "f16"}, {"b_layout", "transposed"}, {"batch_axis", "last"}},
       {{"unit", "ampere"}},
       true},
      {{{"a_format", "mxfp4"}}, {{"activation_form", "fast"}}, true, "gaussian", true},
      {{{"op", "moe"}}, blackwell, true},
      {{{"a_format", "mxfp4"}}, blackwell, false, "specials"},
      {{{"operand_dtype", "bf16"}, {"a_format", "f16"}}, {}, false},
      {{{"a_format", "bf16"}}, {{"unit", "hopper"}, {"k_slice", "32"}, {"k_ways", "3"}}, false},
      {{}, {{"sum_dtype", "bf16"}}, false},
      {{}, {{"sfb_layout", "blocked_128x4"}}, false},
      {{{"op", "moe"}}, {{"gate_order", "up_first"}}, false},
      {{{"op", "rmsnorm"}}, {}, false}};
  for (size_t i = 0; i < runs.size(); ++i) {
    CAPTURE(i);
    const HiddenRun& run = runs[i];
    const bool is_layer = run.settings.contains("op");
    Case input = ops::Generate(
        {is_layer ? 1 : 2, 24, 128, 512, run.profile, i, run.dual, Settings(run.settings), 4, 2});
    const Case kernel = {input.tensors, Settings(input.settings).Update(Settings(run.kernel))};
    input.tensors.merge(ops::Emulate(kernel, *MakeCpuEngine()).outputs);
    const Result expected = Check(input, *MakeCpuEngine());

    HiddenMemory engine;
    int64_t largest = 0;
    for (auto& [name, tensor] : input.tensors) {
      tensor = engine.Hide(tensor);
      largest = std::max(largest, tensor.byte_count());
    }
    Result result = Check(input, engine, {.defer = true});
    input = {};
    result.Complete();
    CHECK(ToHtml(result) == ToHtml(expected));
    CHECK((engine.largest_copy < largest) == run.stays);
  }
}

}  // namespace
}  // namespace fpemu
