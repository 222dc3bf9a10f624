// What computes outputs. All engines give the same bits.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "fpemu/emu/arithmetic.h"
#include "fpemu/emu/problem.h"
#include "fpemu/formats/progress.h"

namespace fpemu {

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

struct Position {
  int64_t batch = 0;
  int64_t row = 0;
  int64_t column = 0;

  auto operator<=>(const Position&) const = default;
};

// A box of outputs, which are numbered in row-major order.
struct Window {
  Range batches;
  Range rows;
  Range columns;

  int64_t size() const { return batches.count * rows.count * columns.count; }
  // A line is one row of one batch. Lines are numbered through all the window's batches.
  int64_t lines() const { return batches.count * rows.count; }
  Position LineStart(int64_t line) const {
    return {batches.first + line / rows.count, rows.first + line % rows.count, columns.first};
  }
};

Window WholeOutput(const Problem& problem);
// Covers the output with windows of bounded size and work.
std::vector<Window> Windows(const Problem& problem);
// Covers the output with windows of at most this size.
std::vector<Window> Tile(const Problem& problem, int64_t batches, int64_t rows, int64_t columns);

class Resident;

class Engine {
 public:
  virtual ~Engine() = default;

  // As reports name it: "cpu", "cuda" or "vulkan".
  virtual std::string device() const = 0;
  // The unit of the GPU that the engine runs on; null if there is none, or none is known.
  virtual const Unit* card() const { return nullptr; }
  // How many sums the CPU engine's fastest kernels have given up so far, and how many of those went
  // on to the scalar reference. The bits are the same either way, so only these counts show that a
  // kernel has run.
  virtual int64_t redone() const { return 0; }
  virtual int64_t fallbacks() const { return 0; }
  // Null unless the engine can read tensors that are `on_device`. See resident.h.
  virtual Resident* resident() { return nullptr; }
  // Whether the engine itself takes this arithmetic's steps around the matrix unit (host_steps.h).
  virtual bool TakesSteps(const Problem& /*problem*/, const Arithmetic& /*arithmetic*/) const {
    return false;
  }
  // Writes the window's outputs, as codes of problem.out_format. Fails if the engine does not
  // cover the arithmetic.
  virtual void Run(const Problem& problem, const Arithmetic& arithmetic, const Window& window,
                   std::span<uint32_t> codes) = 0;
};

// SIMD, on all of OpenMP's threads.
std::unique_ptr<Engine> MakeCpuEngine();
// The scalar definition, one output at a time.
std::unique_ptr<Engine> MakeReferenceEngine();

// The whole tensor `out`.
Tensor Emulate(const Problem& problem, const Arithmetic& arithmetic, Engine& engine,
               const Progress& progress = {});

}  // namespace fpemu
