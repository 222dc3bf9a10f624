#include "instructions/products/tensor_chain.h"

#include <algorithm>
#include <cstring>

namespace fpemu::sim {
namespace {

// Any other access to the accumulator's columns ends a chain. Until then its queue is the last that
// wrote there, and can race with nothing. So only a chain's first product needs the checks.
class TensorChain : public Deferred {
 public:
  TensorChain(Cluster& cluster, Block& block) : cluster_(cluster), block_(block) {}

  bool Continues(const TensorAccumulator& accumulator, Agent agent) const {
    return accumulator == accumulator_ && agent == moment_.agent;
  }

  void Add(const TensorAccumulator& accumulator, const std::array<Tile, 2>& tiles, Moment moment,
           uint32_t instruction) {
    if (steps_ == Panel::kMostSteps) Compute();
    const MmaForm& form = accumulator.mma->form();
    a_.Put(tiles[0], form.a, form.k, form.m, 0, steps_);
    b_.Put(tiles[1], form.b, form.k, form.n, 0, steps_++);
    accumulator_ = accumulator;
    moment_ = moment;
    instruction_ = instruction;
    block_.deferred_columns = {accumulator.column, accumulator.width()};
  }

  void Settle() override {
    if (steps_ == 0) return;
    Compute();
    for (int line = 0; line < accumulator_.lines(); ++line)
      block_.tensor.Rewrite({{}, moment_, instruction_}, OffsetOf(line), 4 * accumulator_.width());
    accumulator_ = {};
    block_.deferred_columns = {};
  }

 private:
  int64_t OffsetOf(int line) const {
    return 4 * (accumulator_.LaneOfLine(line) * kTensorColumns + accumulator_.column);
  }

  void Compute() {
    const int width = accumulator_.width();
    std::vector<uint32_t>& sums = cluster_.sums();
    sums.resize(accumulator_.lines() * width);
    for (int line = 0; line < accumulator_.lines(); ++line)
      std::memcpy(&sums[line * width], block_.tensor.data() + OffsetOf(line), 4 * width);
    accumulator_.mma->Run(a_.View(), b_.View(), sums, cluster_.workspace(),
                          std::exchange(steps_, 0));
    for (int line = 0; line < accumulator_.lines(); ++line)
      std::memcpy(block_.tensor.data() + OffsetOf(line), &sums[line * width], 4 * width);
  }

  Cluster& cluster_;
  Block& block_;
  TensorAccumulator accumulator_;
  Moment moment_;  // of the latest product
  uint32_t instruction_ = 0;
  int steps_ = 0;
  Panel a_{kTensorLanes};
  Panel b_{kMostTileRows};
};

// Does all that a product does to its accumulator, but for the arithmetic.
void Claim(const Memory& memory, Block& block, const TensorAccumulator& accumulator,
           const std::array<Tile, 2>& tiles, bool adds, bool clean) {
  const int width = accumulator.width();
  const int folds = accumulator.folds();
  const int64_t column = accumulator.column;
  for (int line = 0; line < accumulator.lines(); ++line) {
    const int64_t lane = accumulator.LaneOfLine(line);
    uint32_t old[kMostTileRows];
    const bool defined = !adds || memory.ReadTensor(block, lane, column, width, old).some_defined;
    uint8_t* cells = memory.UnwatchedTensor(block, lane, column, width);
    if (!adds) std::memset(cells, 0, 4 * width);
    memory.WriteTensor(block, lane, column, width, cells,
                       defined && !tiles[0].undefined[line / folds]);
    for (int i = 0; !clean && i < width; ++i) {
      if (tiles[1].undefined[line % folds * width + i])
        memory.WriteTensor(block, lane, column + i, 1, cells + 4 * i, false);
    }
  }
}

}  // namespace

void AddToTensorMemory(Warp& warp, const Memory& memory, Moment moment, Block& block,
                       const TensorAccumulator& accumulator, const std::array<Tile, 2>& tiles,
                       bool adds) {
  if (!block.deferred) block.deferred = std::make_unique<TensorChain>(warp.cluster(), block);
  auto& chain = static_cast<TensorChain&>(*block.deferred);
  const MmaForm& form = accumulator.mma->form();
  const bool clean = tiles[0].IsDefined(form.m) && tiles[1].IsDefined(form.n);
  if (!clean || !adds || !chain.Continues(accumulator, moment.agent)) {
    chain.Settle();
    Claim(memory, block, accumulator, tiles, adds, clean);
  }
  chain.Add(accumulator, tiles, moment, warp.instruction());
}

}  // namespace fpemu::sim
