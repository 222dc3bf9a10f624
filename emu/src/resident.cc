#include "fpemu/emu/resident.h"

#include "gather.h"

namespace fpemu {
namespace {

class Fetcher {
 public:
  explicit Fetcher(std::span<const Position> positions) : positions_(positions) {}

  void Fetch(Operand& operand, int64_t Position::*row, int64_t k) {
    const auto rows = [&](Matrix& matrix, int64_t per_column) {
      Take(matrix, CeilDiv(k, per_column), [&](const Position& at) {
        return Position{at.batch, at.*row, 0};
      });
    };
    rows(operand.codes, operand.format.elements_per_item());
    if (operand.format.scaled()) rows(operand.scales, operand.format.block);
    if (operand.float_scales) rows(operand.float_scales->values, operand.float_scales->block);
  }

  // For a matrix that is indexed as the output is.
  void Fetch(std::optional<Matrix>& matrix) {
    if (matrix) Take(*matrix, 1, [](const Position& at) { return at; });
  }

  std::span<const Strand> strands() const { return strands_; }

 private:
  // A run of several items starts in column 0.
  template <typename Start>
  void Take(Matrix& matrix, int64_t count, const Start& start_of) {
    const NewTensor copy(matrix.tensor.dtype, {std::ssize(positions_), 1, count});
    const int bytes = matrix.tensor.item_bytes();
    uint8_t* to = copy.data;
    for (const Position& position : positions_) {
      const auto [batch, row, column] = start_of(position);
      if (matrix.tensor.on_device) {
        strands_.push_back(
            {matrix.tensor.data + matrix.placement.Offset(batch, row, column) * bytes,
             matrix.placement.column, count, bytes, to});
      } else {
        GatherRow(matrix, batch, row, {column, count}, to);
      }
      to += count * bytes;
    }
    matrix = {copy.tensor, RowMajor(1, count)};
  }

  std::span<const Position> positions_;
  std::vector<Strand> strands_;
};

}  // namespace

bool IsOnDevice(const Problem& problem) {
  const auto holds = [](const Operand& operand) {
    return operand.codes.tensor.on_device || operand.scales.tensor.on_device;
  };
  return holds(problem.a) || holds(problem.branches.front().b) ||
         holds(problem.branches.back().b) || (problem.acc && problem.acc->tensor.on_device) ||
         (problem.out && problem.out->tensor.on_device);
}

Problem FetchOutputs(const Problem& problem, std::span<const Position> positions,
                     Resident& resident) {
  Problem part = problem;
  Fetcher fetcher(positions);
  fetcher.Fetch(part.a, &Position::row, part.k);
  for (Branch& branch : part.branches) {
    fetcher.Fetch(branch.b, &Position::column, part.k);
    fetcher.Fetch(branch.alpha);
  }
  for (std::optional<Matrix>* matrix :
       {&part.acc, &part.alpha, &part.bias, &part.scale_a, &part.scale_b, &part.out})
    fetcher.Fetch(*matrix);
  resident.Gather(fetcher.strands());
  part.batch = std::ssize(positions);
  part.m = part.n = 1;
  part.out_shape = {part.batch, 1, 1};
  part.out_placement = RowMajor(1, 1);
  return part;
}

}  // namespace fpemu
