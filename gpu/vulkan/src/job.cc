#include "job.h"

#include <algorithm>
#include <bit>

#include "fpemu/formats/block_quantizer.h"
#include "fpemu/formats/float_environment.h"

namespace fpemu::vulkan {
namespace {

// What an item of a shader that only maps items costs, as Dispatch::work counts.
constexpr int64_t kItemWork = 2048;

Matrix TakeWords(Arena& arena, const Window& window) {
  return BoxAt(arena.Take(4 * window.size()), DType::kU32, window);
}

}  // namespace

std::vector<Window> Pieces(const Problem& problem, const Window& window, const Limits& limits) {
  constexpr int64_t kMostOutputs = 1 << 24;
  const auto line_bytes = [&](const BlockFormat& format) {
    return std::max<int64_t>(problem.k / format.elements_per_item() * format.item_bytes(),
                             sizeof(Line));
  };
  return Split(window, [&](const Window& piece) {
    const int64_t b_lines = piece.batches.count * piece.columns.count;
    return piece.size() <= kMostOutputs &&
           std::max({4 * piece.size(), piece.lines() * line_bytes(problem.a.format),
                     b_lines * line_bytes(problem.branches.front().b.format)}) <=
               limits.buffer_bytes;
  });
}

Job::Job(Arena& arena, Task task, const Window& window, Matrix out)
    : arena_(arena), task_(std::move(task)), window_(window), out_(std::move(out)) {
  Problem& problem = task_.problem;
  if (task_.a_recipe != nullptr) problem.a = Quantized();
  plan_ = MakePlan(problem, task_.arithmetic);
  lines_.emplace_back(arena, problem.a, window.batches, window.rows);
  for (const Branch& branch : problem.branches) {
    lines_.emplace_back(arena, branch.b, window.batches, window.columns);
    totals_.push_back(TakeWords(arena, window));
  }
  const Path& path = plan_.path;
  if (path.Accumulators(problem.k) > 1 || plan_.datapath.accumulator != kF32 ||
      path.partial != kF32 || path.total != kF32) {
    partials_ = TakeWords(arena, window);
  }
  unsure_ = arena.Upload(std::array<uint32_t, 1>{});
  for (const Dispatch& dispatch : Build(false)) dispatches_.push_back(dispatch);
}

void Job::Launch() const {
  for (const Dispatch& dispatch : dispatches_) arena_.context().Record(dispatch);
}

bool Job::Complete() {
  std::array<uint32_t, 1> unsure = {};
  arena_.Download(unsure_, unsure);
  if (unsure[0] == 0) return false;
  for (const Dispatch& dispatch : Build(true)) arena_.context().Record(dispatch);
  arena_.context().Finish();
  return true;
}

// Adds the dispatches that quantize A, and returns the operand that they make.
Operand Job::Quantized() {
  const FloatEnvironment environment;
  const BlockQuantizer quantizer(*task_.a_recipe, kBf16, 0);
  std::vector<uint32_t> scale_table(1 << 15);
  std::vector<uint8_t> code_table(1 << 16);
  for (uint32_t code = 0; code < code_table.size(); ++code) {
    const auto value = std::bit_cast<float>(code << 16);
    code_table[code] = quantizer.Code(value);
    if (code >= scale_table.size()) continue;
    const BlockScale scale = quantizer.Scale(value);
    scale_table[code] = Cast(kBf16, scale.factor) << 16 | scale.byte;
  }
  QuantizeParams params = {.scale_table = arena_.Upload(scale_table),
                           .code_table = arena_.Upload(code_table)};

  const int64_t k = task_.problem.k;
  const Window blocks = {window_.batches, window_.rows, {0, k / kMxfp4.block}};
  const Window pairs = {window_.batches, window_.rows, {0, k / 2}};
  Operand a = {kMxfp4, BoxAt(arena_.Take(pairs.size()), DType::kU8, pairs),
               BoxAt(arena_.Take(blocks.size()), DType::kU8, blocks)};
  for (const Window& piece : LinearPieces(blocks)) {
    const auto wider = [&](int64_t items) {
      return Window{
          piece.batches, piece.rows, {piece.columns.first * items, piece.columns.count * items}};
    };
    params.values = ViewOf(task_.problem.a.codes, wider(kMxfp4.block));
    params.codes = ViewOf(a.codes, wider(kMxfp4.block / 2));
    params.scales = ViewOf(a.scales, piece);
    params.extent = ExtentOf(piece);
    dispatches_.emplace_back(Shader::kQuantize, 0, params, LinearGroups(piece.size()),
                             piece.size() * kItemWork);
  }
  return a;
}

// A repair goes through everything again, because the partial sums are not kept.
Dispatches Job::Build(bool repair) {
  const Problem& problem = task_.problem;
  const bool only_cast = !repair && !partials_ && !problem.dual() && !problem.alpha &&
                         !problem.bias && plan_.epilogue.rounding == Rounding::kNearestEven;
  bool finished = false;
  Dispatches dispatches;
  for (size_t branch = 0; branch < totals_.size(); ++branch) {
    for (int64_t index = 0; index < plan_.path.Accumulators(problem.k); ++index) {
      const Product product = {problem,
                               plan_,
                               window_,
                               lines_[0],
                               lines_[1 + branch],
                               partials_ ? *partials_ : totals_[branch],
                               index};
      const std::optional<Shader> fast = FastShaderFor(product, arena_.context().adapter());
      finished = only_cast && fast == Shader::kFp4Gemv;
      if (fast) {
        AddFastSums(arena_, *fast, product, unsure_, finished ? std::optional(out_) : std::nullopt,
                    dispatches);
      }
      if (!fast || repair) general_.Add(arena_, product, fast.has_value(), dispatches);
      if (partials_) AddJoin(totals_[branch], index == 0, dispatches);
    }
  }
  if (!finished) AddFinish(dispatches);
  return dispatches;
}

void Job::AddJoin(const Matrix& totals, bool first, Dispatches& dispatches) const {
  for (const Window& piece : LinearPieces(window_)) {
    const JoinParams params = {ViewOf(partials_, piece),
                               ViewOf(totals, piece),
                               ExtentOf(piece),
                               first,
                               FormatOf(plan_.datapath.accumulator),
                               FormatOf(plan_.path.partial),
                               FormatOf(plan_.path.total)};
    dispatches.emplace_back(Shader::kJoin, 0, params, LinearGroups(piece.size()),
                            piece.size() * kItemWork);
  }
}

void Job::AddFinish(Dispatches& dispatches) const {
  const Problem& problem = task_.problem;
  const Epilogue& epilogue = plan_.epilogue;
  for (const Window& piece : LinearPieces(window_)) {
    const std::array inputs = {ViewOf(totals_.front(), piece),
                               ViewOf(totals_.back(), piece),
                               ViewOf(problem.branches.front().alpha, piece),
                               ViewOf(problem.branches.back().alpha, piece),
                               ViewOf(problem.alpha, piece),
                               ViewOf(problem.bias, piece)};
    const FinishParams params = {arena_.Upload(inputs),
                                 ViewOf(out_, piece),
                                 ExtentOf(piece),
                                 FormatOf(epilogue.alpha),
                                 FormatOf(epilogue.output),
                                 epilogue.fused,
                                 epilogue.rounding == Rounding::kTowardZero,
                                 std::bit_cast<uint>(epilogue.activation.slope),
                                 std::bit_cast<uint>(epilogue.activation.limit),
                                 std::bit_cast<uint>(epilogue.activation.shift)};
    dispatches.emplace_back(Shader::kFinish, epilogue.dual, params, LinearGroups(piece.size()),
                            piece.size() * kItemWork);
  }
}

std::vector<Window> Job::LinearPieces(const Window& box) const {
  const Limits& limits = arena_.context().limits();
  return Split(box, [&](const Window& piece) {
    return piece.size() <= std::min(limits.linear_items(), limits.work / kItemWork);
  });
}

}  // namespace fpemu::vulkan
