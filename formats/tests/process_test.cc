// The library in a process that forks, is interrupted, or loses a file.
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <thread>
#include <vector>

#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/input_files.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/parallel.h"
#include "fpemu/formats/recipe.h"
#include "testing.h"

namespace fpemu {
namespace {

// The exit status of a child that runs `job`, or minus the signal that ended it.
int StatusOfChild(const std::function<int()>& job) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);  // only ends one that hangs
    _exit(job());
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

int CountInParallel() {
  std::vector<int> visits(100);
  ParallelRuns(std::ssize(visits), 3, [&](int64_t first, int64_t end, int /*thread*/) {
    for (int64_t i = first; i < end; ++i) ++visits[i];
  });
  return static_cast<int>(std::ranges::count(visits, 1));
}

TEST_CASE("a child that is forked after a parallel loop can run its own") {
  const auto work_then_fork = [] {
    omp_set_num_threads(4);
    CHECK(CountInParallel() == 100);
    CHECK(StatusOfChild(CountInParallel) == 100);
    CHECK(CountInParallel() == 100);
  };
  const int threads = omp_get_max_threads();
  work_then_fork();
  std::thread(work_then_fork).join();
  omp_set_num_threads(threads);
}

TEST_CASE("quantizing, dequantizing and laying out can be stopped halfway") {
  const Tensor x = CopyTensor(DType::kBf16, {1030, 4096}, std::vector<uint16_t>(1030 * 4096));
  const Quantized quantized = {kNvfp4, Reinterpret(x, DType::kU8, {1030, 8192}),
                               NewTensor(DType::kE4M3, {1030, 1024}).tensor};
  const std::function<void()> jobs[] = {
      [&] { Quantize(x, FindRecipe("mx_aiter_even")); }, [&] { FiniteAmax(x); },
      [&] { Dequantize(quantized, DType::kBf16); },
      [&] { ToLayout(quantized.codes, FindLayout("transposed")); }};
  const int threads = omp_get_max_threads();
  omp_set_num_threads(1);
  static int polls = 0;
  SetPoll([] {
    if (++polls == 2) throw Error("stopped");
  });
  for (const auto& job : jobs) {
    polls = 0;
    CHECK(testing::ErrorOf(job) == "stopped");
  }
  SetPoll(nullptr);
  omp_set_num_threads(threads);
}

TEST_CASE("an input that changes while it is mapped is named") {
  const testing::ScratchFolder folder;
  const std::filesystem::path path = folder / "dump.safetensors";
  const TensorFile file = {{{"x", CopyTensor(DType::kF32, {1 << 16}, std::vector(1 << 16, 1.0F))}}};
  WriteTensors(path, file);
  testing::ErrorOf(RequireUnchangedInputs);  // forgets what other tests did to their files

  CHECK(StatusOfChild([&] {
          if (std::freopen((folder / "errors").c_str(), "w", stderr) == nullptr) return 1;
          const Tensor x = ReadTensors(path).tensors.at("x");
          std::filesystem::resize_file(path, 100);
          return static_cast<int>(Values(x).back());
        }) == 2);
  std::string message;
  std::getline(std::ifstream(folder / "errors"), message);
  CHECK_CONTAINS(message, "dump.safetensors was truncated");

  WriteTensors(path, file);
  {
    // Our own writers put a new file in its place, which leaves the mapped one whole.
    const TensorFile replaced = ReadTensors(path);
    WriteTensors(path, file);
    CHECK(testing::ErrorOf(RequireUnchangedInputs).empty());
    // A cut within the last page raises no signal.
    const TensorFile cut = ReadTensors(path);
    std::filesystem::resize_file(path, std::filesystem::file_size(path) - 4);
    CHECK_CONTAINS(testing::ErrorOf(RequireUnchangedInputs), "dump.safetensors was truncated");
  }
  CHECK_CONTAINS(testing::ErrorOf(RequireUnchangedInputs), "dump.safetensors was truncated");
}

}  // namespace
}  // namespace fpemu
