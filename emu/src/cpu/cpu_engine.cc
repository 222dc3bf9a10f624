// Cuts a window into blocks, runs a kernel on each, and applies the path and the epilogue.
#include <algorithm>
#include <atomic>
#include <bit>
#include <limits>
#include <optional>

#include "cpu/doubts.h"
#include "fpemu/emu/host_steps.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/formats/parallel.h"

namespace fpemu::cpu {
namespace {

// Each task packs its own part of both operands, so blocks are as large as the cache and an even
// load allow.
std::vector<Task> Tasks(const Window& window, int64_t most_rows) {
  const bool swapped =
      window.columns.count < kColumnMultiple && window.rows.count > window.columns.count;
  const Range down = swapped ? window.columns : window.rows;
  const Range across = swapped ? window.rows : window.columns;
  const auto pieces = [](const Range& range, int64_t size) {
    return (range.count + size - 1) / size;
  };
  int64_t height =
      RoundUp((down.count + pieces(down, most_rows) - 1) / pieces(down, most_rows), kRowMultiple);
  int64_t width = 512;
  const int64_t threads = ThreadCount();
  while (height > 32 || width > 64) {
    const int64_t count = window.batches.count * pieces(down, height) * pieces(across, width);
    // Some threads run slower than others, so each needs several blocks even if all are equal.
    const bool even = count % threads == 0 && across.count % width == 0;
    if (count >= (even ? std::min<int64_t>(threads, 4) : 8) * threads) break;
    if (width > 64 && 2 * width > height) {
      width /= 2;
    } else {
      height = RoundUp(height / 2, kRowMultiple);
    }
  }
  std::vector<Task> tasks;
  for (int64_t l = window.batches.first; l < window.batches.end(); ++l) {
    for (int64_t c = across.first; c < across.end(); c += width) {
      for (int64_t r = down.first; r < down.end(); r += height) {
        tasks.push_back({l,
                         {r, std::min(height, down.end() - r)},
                         {c, std::min(width, across.end() - c)},
                         swapped});
      }
    }
  }
  return tasks;
}

// Copies the values of `acc`, an alpha or the bias along one row of a task, rounded to `format`.
void ReadLine(const Matrix& matrix, const FloatFormat& format, const Task& task, int64_t r,
              float* values) {
  const Placement& placement = matrix.placement;
  const Position at = task.At(r, 0);
  const uint8_t* first =
      matrix.tensor.data + placement.Offset(at.batch, at.row, at.column) * sizeof(float);
  const int64_t step =
      (task.swapped ? placement.row : placement.column).modes[0].stride * sizeof(float);
  for (int64_t c = 0; c < task.across.count; ++c) {
    values[c] = RoundTo(format, std::bit_cast<float>(LoadItem(first + c * step, sizeof(float))));
  }
}

class Job {
 public:
  Job(const Problem& problem, const Arithmetic& arithmetic)
      : problem_(problem),
        plan_(MakePlan(problem, arithmetic)),
        kernel_(MakeKernel(plan_.datapath, plan_.path)),
        wide_(MakeWideKernel(plan_.datapath, plan_.path)) {}

  int64_t most_rows() const { return kernel_ ? kernel_->most_rows() : kRowMultiple; }
  int64_t redone() const { return redone_; }
  int64_t fallbacks() const { return fallbacks_; }

  void Run(const Task& task, const Window& window, uint32_t* codes, Scratch& own,
           Scratch& for_kernel) const {
    const float* sums[2] = {};
    for (size_t branch = 0; branch < problem_.branches.size(); ++branch) {
      auto* totals = own.Get<float>(branch, task.size());
      if (kernel_) {
        FollowPath(*kernel_, task, problem_.branches[branch].b, totals, nullptr, own, for_kernel);
      } else {
        std::fill_n(totals, task.size(), std::numeric_limits<float>::quiet_NaN());
      }
      SettleDoubts(task, problem_.branches[branch].b, totals, own, for_kernel);
      sums[branch] = sums[1] = totals;
    }
    Finish(task, sums, window, codes, own);
  }

 private:
  void FollowPath(const Kernel& kernel, const Task& task, const Operand& b, float* totals,
                  uint8_t* doubts, Scratch& own, Scratch& for_kernel) const {
    const Path& path = plan_.path;
    const int64_t k = problem_.k;
    const int64_t length = path.SliceLength(k);
    const int64_t accumulators = path.Accumulators(k);
    const int64_t size = task.size();
    Block block = {.a = {task.swapped ? &b : &problem_.a, task.batch, task.down},
                   .b = {task.swapped ? &problem_.a : &b, task.batch, task.across},
                   .stride = task.stride()};
    block.doubts = doubts;
    for (int64_t index = 0; index < accumulators; ++index) {
      block.slices.clear();
      for (int64_t first = index * length; first < k; first += accumulators * length) {
        block.slices.push_back({first, std::min(length, k - first)});
      }
      block.sums = index == 0 ? totals : own.Get<float>(2, size);
      block.from_zero = index > 0 || !problem_.acc;
      std::fill_n(block.sums, size, 0.0F);
      for (int64_t r = 0; !block.from_zero && r < task.down.count; ++r) {
        ReadLine(*problem_.acc, plan_.datapath.accumulator, task, r, block.sums + r * block.stride);
      }
      kernel.Accumulate(block, for_kernel);
      const float* partials = block.sums;
      if (path.partial != kF32 || path.total != kF32) {
        for (int64_t i = 0; i < size; ++i) totals[i] = Join(path, index, totals[i], partials[i]);
      } else if (index > 0) {
        for (int64_t i = 0; i < size; ++i) totals[i] += partials[i];
      }
    }
  }

  // The wide kernel computes the whole task again, which pays where the reference, about 16 times
  // slower than that, would have much to do.
  void SettleDoubts(const Task& task, const Operand& b, float* totals, Scratch& own,
                    Scratch& for_kernel) const {
    constexpr int64_t kOutputsPerDoubt = 16;
    Doubts doubts(problem_, b, plan_, task, totals);
    redone_ += doubts.count();
    if (wide_ && doubts.count() * kOutputsPerDoubt > task.down.count * task.across.count) {
      auto* sums = own.Get<float>(5, task.size());
      std::vector<uint8_t> still(task.size());
      FollowPath(*wide_, task, b, sums, still.data(), own, for_kernel);
      doubts.Settle(sums, still.data());
    }
    fallbacks_ += doubts.count();
    doubts.SettleByReference();
  }

  void Finish(const Task& task, const float* const* sums, const Window& window, uint32_t* codes,
              Scratch& own) const {
    const int64_t stride = task.stride();
    const std::optional<Matrix>* sources[] = {&problem_.branches.front().alpha,
                                              &problem_.branches.back().alpha, &problem_.alpha,
                                              &problem_.bias};
    auto* lines = own.Get<float>(3, 4 * stride);
    auto* line_codes = own.Get<uint32_t>(4, stride);
    std::fill_n(lines, 3 * stride, EpilogueInputs{}.alpha);
    std::fill_n(lines + 3 * stride, stride, EpilogueInputs{}.bias);
    for (int64_t r = 0; r < task.down.count; ++r) {
      for (int i = 0; i < 4; ++i) {
        if (!*sources[i]) continue;
        const Placement& placement = sources[i]->value().placement;
        if (r > 0 && (task.swapped ? placement.column : placement.row).modes[0].stride == 0)
          continue;
        ReadLine(sources[i]->value(), i < 3 ? plan_.epilogue.alpha : kF32, task, r,
                 lines + i * stride);
      }
      FinishLine(plan_.epilogue,
                 {sums[0] + r * stride, sums[1] + r * stride, lines, lines + stride,
                  lines + 2 * stride, lines + 3 * stride},
                 task.across.count, line_codes);
      const Position at = task.At(r, 0);
      const int64_t line =
          (at.batch - window.batches.first) * window.rows.count + at.row - window.rows.first;
      uint32_t* to = codes + line * window.columns.count + at.column - window.columns.first;
      if (task.swapped) {
        for (int64_t c = 0; c < task.across.count; ++c)
          to[c * window.columns.count] = line_codes[c];
      } else {
        std::copy_n(line_codes, task.across.count, to);
      }
    }
  }

  const Problem& problem_;
  Plan plan_;
  std::unique_ptr<Kernel> kernel_;
  std::unique_ptr<Kernel> wide_;
  mutable std::atomic<int64_t> redone_ = 0;
  mutable std::atomic<int64_t> fallbacks_ = 0;
};

class CpuEngine : public Engine {
 public:
  std::string device() const override { return "cpu"; }
  int64_t redone() const override { return redone_; }
  int64_t fallbacks() const override { return fallbacks_; }

  void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
           std::span<uint32_t> codes) override {
    const FloatEnvironment environment;
    const Job job(problem, arithmetic);
    const std::vector<Task> tasks = Tasks(window, job.most_rows());
    scratch_.resize(2 * ThreadCount());
    ParallelFor(std::ssize(tasks), [&](int64_t i, int thread) {
      job.Run(tasks[i], window, codes.data(), scratch_[2 * thread], scratch_[2 * thread + 1]);
    });
    redone_ += job.redone();
    fallbacks_ += job.fallbacks();
  }

 private:
  std::vector<Scratch> scratch_;
  int64_t redone_ = 0;
  int64_t fallbacks_ = 0;
};

}  // namespace
}  // namespace fpemu::cpu

namespace fpemu {

std::unique_ptr<Engine> MakeCpuEngine() {
  return WithHostSteps(std::make_unique<cpu::CpuEngine>());
}

}  // namespace fpemu
