#include "judge/bad_input.h"

#include <fmt/core.h>

#include <algorithm>

#include "fpemu/formats/names.h"

namespace fpemu::judge {
namespace {

struct Input {
  std::string name;
  const Matrix* matrix;
  FloatFormat format;
  int64_t rows;
  int64_t columns;
};

std::vector<Input> InputsOf(const Problem& problem) {
  std::vector<Input> inputs;
  const auto operand = [&](const std::string& name, const Operand& x, int64_t rows) {
    if (x.format.scaled())
      inputs.push_back({"sf" + name, &x.scales, x.format.scale, rows, problem.k / x.format.block});
    if (x.float_scales) {
      inputs.push_back({"sf" + name, &x.float_scales->values, kF32, rows,
                        CeilDiv(problem.k, x.float_scales->block)});
    }
    if (x.format.element.specials != Specials::kNone)
      inputs.push_back({name, &x.codes, x.format.element, rows, problem.k});
  };
  const auto field = [&](const std::string& name, const std::optional<Matrix>& x) {
    if (!x) return;
    inputs.push_back({name, &*x, kF32, x->placement.row.modes[0].stride == 0 ? 1 : problem.m,
                      x->placement.column.modes[0].stride == 0 ? 1 : problem.n});
  };
  operand("a", problem.a, problem.m);
  for (size_t i = 0; i < problem.branches.size(); ++i) {
    const std::string suffix = problem.dual() ? std::to_string(i + 1) : "";
    operand("b" + suffix, problem.branches[i].b, problem.n);
    field("alpha" + suffix, problem.branches[i].alpha);
  }
  field("acc", problem.acc);
  field("alpha", problem.alpha);
  field("bias", problem.bias);
  return inputs;
}

}  // namespace

std::optional<Cause> FindBadInput(const Problem& problem) {
  std::vector<std::string> places;
  Cause cause = {.id = "bad-input", .confirmed = true};
  for (const Input& input : InputsOf(problem)) {
    const int64_t batches = input.matrix->placement.batch_stride == 0 ? 1 : problem.batch;
    int64_t count = 0;
    std::string first;
    for (int64_t line = 0; line < batches * input.rows; ++line) {
      for (int64_t c = 0; c < input.columns; ++c) {
        const uint32_t code = input.matrix->At(line / input.rows, line % input.rows, c);
        if (Unpack(input.format, code).kind == Kind::kFinite || count++ > 0) continue;
        first = fmt::format("{:#04x} at {}row {}, column {}", code,
                            batches > 1 ? fmt::format("batch {}, ", line / input.rows) : "",
                            line % input.rows, c);
      }
    }
    if (count == 0) continue;
    if (!cause.operand) cause.operand = input.name;
    places.push_back(fmt::format("\"{}\" holds {} (first {})", input.name, count, first));
  }
  if (places.empty()) return std::nullopt;
  cause.text = fmt::format(
      "The inputs hold NaN or infinite values, which spoil every output they reach: {}.",
      ListNames(places, "and"));
  cause.fix =
      "Mend what made them: clamp scales before the cast, and guard all-zero blocks against 0/0.";
  return cause;
}

std::optional<std::string> SuspectUnpackedData(const Problem& problem) {
  const auto is_unpacked = [](const Operand& x) {
    if (x.format.element != kE2M1 || x.codes.tensor.items() < 16) return false;
    const Tensor data = Contiguous(x.codes.tensor);
    return std::ranges::all_of(data.bytes(), [](uint8_t byte) { return byte < 16; });
  };
  if (!is_unpacked(problem.a) && !is_unpacked(problem.branches.front().b)) return std::nullopt;
  return fmt::format(
      "No byte of {} has a high nibble. If it holds one code to a byte, pack two, the even element "
      "in the low nibble: it was read as {} with K = {}.",
      is_unpacked(problem.a) ? "A" : "B",
      (is_unpacked(problem.a) ? problem.a : problem.branches.front().b).format.name, problem.k);
}

}  // namespace fpemu::judge
