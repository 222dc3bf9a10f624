#include "engine/resident.h"

#include <algorithm>
#include <numeric>

#include "engine/emulation.h"
#include "fpemu/formats/pages.h"
#include "fpemu/gpu/cuda.h"

namespace fpemu::cuda {
namespace {

// A comparison keeps 8 bytes for each output, and numbers them in 32 bits.
constexpr int64_t kMostOutputs = int64_t{1} << 27;

// The GPU copies to pinned memory several times as fast as to any other, so each thread keeps some.
// The bytes stay there until the thread's next call.
const uint8_t* Pinned(const void* on_device, int64_t bytes) {
  thread_local std::unique_ptr<void, decltype(&cudaFreeHost)> memory(nullptr, cudaFreeHost);
  thread_local int64_t capacity = 0;
  if (bytes > capacity) {
    void* larger = nullptr;
    const auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(bytes));
    Check(cudaHostAlloc(&larger, size, cudaHostAllocPortable), "allocating pinned memory");
    memory.reset(larger);
    capacity = size;
  }
  Check(cudaMemcpy(memory.get(), on_device, bytes, cudaMemcpyDeviceToHost), "copying from the GPU");
  return static_cast<const uint8_t*>(memory.get());
}

template <typename T>
std::vector<T> CopyBack(const T* on_device, int64_t count) {
  const auto* items = reinterpret_cast<const T*>(Pinned(on_device, count * sizeof(T)));
  return {items, items + count};
}

void RequireComparable(const Problem& problem, const Arithmetic& arithmetic) {
  const Tensor& out = problem.out.value().tensor;
  if (problem.outputs() > kMostOutputs || !CanLaunchEmulation(problem, arithmetic) ||
      std::bit_cast<uintptr_t>(out.data) % out.item_bytes() != 0) {
    throw NeedsHost();
  }
  RequireIndexable(problem);
}

Epilogue Uncast(Epilogue epilogue) {
  epilogue.output = kF32;
  epilogue.rounding = Rounding::kNearestEven;
  return epilogue;
}

// What the kernel wrote in a window.
Output WrittenOf(const Problem& problem, const Epilogue& epilogue, const Window& window) {
  const Matrix& out = problem.out.value();
  return OutputOf(problem, epilogue, window,
                  {const_cast<uint8_t*>(out.tensor.data), out.placement, out.tensor.item_bytes()});
}

// The worst outputs of all lie in the chunks whose own worst are worst.
std::vector<Survey::Output> WorstOf(const Compared& compared,
                                    const std::vector<ChunkGrades>& chunks, Scratch& scratch) {
  std::vector<int> order(chunks.size());
  std::iota(order.begin(), order.end(), 0);
  std::array<int, kWorstKept> chosen = {};
  const auto end = std::partial_sort_copy(
      order.begin(), order.end(), chosen.begin(), chosen.end(), [&](int x, int y) {
        return std::pair(-chunks[x].worst, x) < std::pair(-chunks[y].worst, y);
      });
  const auto count = static_cast<int>(end - chosen.begin());
  auto* found = scratch.Take<Survey::Output>(count * kWorstKept);
  FindWorst(compared, chosen, count, found, scratch.stream());
  std::vector<Survey::Output> worst = CopyBack(found, count * kWorstKept);
  std::erase_if(worst, [](const Survey::Output& output) { return output.index < 0; });
  return worst;
}

}  // namespace

Tensor CudaResident::ToHost(const Tensor& tensor) {
  UseDevice(index_);
  const int64_t bytes = ExtentInBytes(tensor);
  const NewTensor memory(DType::kU8, {bytes});
  Prefault(memory.data, bytes);
  Check(cudaMemcpy(memory.data, tensor.data, bytes, cudaMemcpyDeviceToHost),
        "copying from the GPU");
  mirrors_.push_back({tensor, memory.tensor});
  return {tensor.dtype, tensor.shape, tensor.strides, memory.data, memory.tensor.owner};
}

Problem CudaResident::OnDevice(const Problem& problem, const Window& window,
                               Scratch& scratch) const {
  return PlaceWindow(problem, window, [&](Matrix& matrix, const Window& box) {
    Tensor& tensor = matrix.tensor;
    if (tensor.on_device) return;
    const auto mirror =
        std::ranges::find(mirrors_, tensor.owner, [](const Mirror& own) { return own.copy.owner; });
    if (mirror != mirrors_.end()) {
      tensor.data = mirror->original.data + (tensor.data - mirror->copy.data);
      return;
    }
    const Range bytes = BytesOfBox(matrix, box);
    auto* copy = scratch.Take<uint8_t>(bytes.count);
    Check(cudaMemcpyAsync(copy, tensor.data + bytes.first, bytes.count, cudaMemcpyHostToDevice,
                          scratch.stream()),
          "copying an input to the GPU");
    tensor.data = copy - bytes.first;
  });
}

void CudaResident::Gather(std::span<const Strand> strands) {
  if (strands.empty()) return;
  UseDevice(index_);
  Scratch scratch(nullptr);
  int64_t bytes = 0;
  for (const Strand& strand : strands) bytes += strand.count * strand.item_bytes;
  auto* packed = scratch.Take<uint8_t>(bytes + 1);
  std::vector<Strand> own(strands.begin(), strands.end());
  for (int64_t offset = 0; Strand & strand : own) {
    strand.to = packed + offset;
    offset += strand.count * strand.item_bytes;
  }
  auto* on_device = scratch.Take<Strand>(std::ssize(own));
  Check(cudaMemcpyAsync(on_device, own.data(), own.size() * sizeof(Strand), cudaMemcpyHostToDevice,
                        nullptr),
        "copying rows from the GPU");
  GatherStrands(on_device, static_cast<int>(own.size()), nullptr);
  const uint8_t* all = Pinned(packed, bytes);
  for (size_t i = 0; i < own.size(); ++i)
    std::copy_n(all + (own[i].to - packed), own[i].count * own[i].item_bytes, strands[i].to);
}

Survey CudaResident::Compare(const Problem& problem, const Arithmetic& exact) try {
  RequireComparable(problem, exact);
  UseDevice(index_);
  const Plan plan = MakePlan(problem, exact);
  const Window all = WholeOutput(problem);
  const auto kept = std::make_shared<Scratch>(nullptr);
  Scratch scratch(nullptr);
  const Problem on_device = OnDevice(problem, all, scratch);

  Plan bare = plan;
  bare.epilogue = {};
  std::vector<float*> sums;
  for (size_t branch = 0; branch < problem.branches.size(); ++branch) {
    sums.push_back((branch == 0 ? *kept : scratch).Take<float>(all.size()));
    EmulateWindow(SumsOnly(on_device, branch), bare, all, InOrder(all, sums.back()), nullptr);
  }
  float* values = sums.front();
  if (problem.dual() || problem.alpha || problem.bias || plan.epilogue.intermediates) {
    values = scratch.Take<float>(all.size());
    FinishSums(sums.front(), sums.back(),
               {FloatsOf(on_device.scale_a, all), FloatsOf(on_device.scale_b, all)},
               OutputOf(on_device, Uncast(plan.epilogue), all, InOrder(all, values)), nullptr);
  }

  const Compared compared = {WrittenOf(on_device, plan.epilogue, all), values};
  const int64_t count = CeilDiv(all.size(), kChunk);
  auto* grades = scratch.Take<ChunkGrades>(count);
  auto* ulps = scratch.Take<UlpCounts>(1);
  Check(cudaMemsetAsync(ulps, 0, sizeof(UlpCounts), nullptr), "comparing the outputs");
  auto* inexact = scratch.Take<uint32_t>(count * kChunk / 32);
  GradeChunks(compared, grades, ulps, inexact, nullptr);
  const std::vector<ChunkGrades> chunks = CopyBack(grades, count);

  const Shape shape = {problem.batch, problem.m, problem.n};
  Survey survey = {.exact_sums = {{DType::kF32, shape, RowMajorStrides(shape),
                                   reinterpret_cast<const uint8_t*>(sums.front()), kept, true},
                                  RowMajor(problem.m, problem.n)}};
  for (const ChunkGrades& chunk : chunks) survey.sums.Add(chunk.sums);
  if (survey.sums.equal < all.size()) {
    survey.worst = WorstOf(compared, chunks, scratch);
    survey.inexact = CopyBack(inexact, CeilDiv(all.size(), 32));
    survey.ulps = CopyBack(ulps, 1).front();
  }
  survey.ulps.all[0] =
      survey.sums.finite - std::reduce(survey.ulps.all.begin(), survey.ulps.all.end());
  return survey;
} catch (const OutOfMemory&) {
  throw NeedsHost();  // which works in small windows
}

Missed CudaResident::Misses(const Problem& problem, const Arithmetic& arithmetic,
                            const Window& window) try {
  RequireComparable(problem, arithmetic);
  UseDevice(index_);
  const Plan plan = MakePlan(problem, arithmetic);
  Scratch scratch(nullptr);
  const Problem on_device = OnDevice(problem, window, scratch);
  auto* values = scratch.Take<float>(window.size());
  Plan uncast = plan;
  uncast.epilogue = Uncast(plan.epilogue);
  EmulateWindow(on_device, uncast, window, InOrder(window, values), nullptr);
  const int64_t count = CeilDiv(window.size(), kChunk);
  auto* chunks = scratch.Take<ChunkMisses>(count);
  FindMisses({WrittenOf(on_device, plan.epilogue, window), values}, chunks, nullptr);
  Missed missed;
  for (const ChunkMisses& chunk : CopyBack(chunks, count)) {
    missed.count += chunk.count;
    if (chunk.count > 0) missed.examples.push_back(chunk.first);
  }
  return missed;
} catch (const OutOfMemory&) {
  throw NeedsHost();
}

bool CudaResident::IsQuick(const Problem& problem, const Arithmetic& arithmetic) {
  UseDevice(index_);
  const Plan plan = MakePlan(problem, arithmetic);
  const Rung rung = FirstRung(JobOf(problem, plan, WholeOutput(problem), 0));
  // For another card's algorithm T, the proof holds on few inputs.
  return rung == Rung::kNative ||
         (rung != Rung::kScalar && plan.datapath.algorithm != Algorithm::kT);
}

}  // namespace fpemu::cuda
