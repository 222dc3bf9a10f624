#include <algorithm>
#include <numeric>

#include "sums.h"

namespace fpemu::vulkan {
namespace {

// Positions in one dispatch. Lavapipe ends the loops of an invocation after 65535 turns.
constexpr int64_t kLongestRun = 2048;
// A product here takes about this many times as long as one of a fast shader.
constexpr int64_t kGeneralWork = 64;

Factor ForShaders(const Unpacked& factor) {
  if (factor.kind == Kind::kNan) return {0, kNotFinite};
  if (factor.kind == Kind::kInfinite) return {factor.negative ? -1 : 1, kNotFinite};
  if (factor.significand == 0) return {0, factor.negative ? kMinusZero : kPlusZero};
  return {factor.significand, factor.exponent};
}

uint64_t UploadFactorTable(Arena& arena, const Reading& reading) {
  const BlockFormat& format = reading.format;
  if (format.item_bytes() > 1) return 0;
  const int bits = CodeBits(format.element);
  std::vector<Factor> table((format.scaled() ? 256 : 1) << bits);
  for (uint32_t i = 0; i < table.size(); ++i) {
    table[i] = ForShaders(ReadFactor(reading, i & ((1 << bits) - 1), i >> bits));
  }
  return arena.Upload(table);
}

int64_t MostLines(const Window& piece) {
  return piece.batches.count * std::max(piece.rows.count, piece.columns.count);
}

// The shaders cover the columns in strips of 32.
int64_t Invocations(const Window& piece) {
  const int64_t width = std::min<int64_t>(piece.columns.count, 32);
  return piece.lines() * CeilDiv(piece.columns.count, width) * width;
}

}  // namespace

std::vector<int64_t> Product::Elements(int64_t stride) const {
  const Path& path = plan.path;
  const int64_t k = problem.k;
  const int64_t length = path.SliceLength(k);
  const int step = plan.datapath.step;
  std::vector<int64_t> elements;
  for (int64_t first = accumulator * length; first < k; first += path.Accumulators(k) * length) {
    const int64_t count = std::min(length, k - first);
    const int64_t positions = path.Positions(count);
    for (int64_t i = 0; i < CeilDiv(positions, step) * step; i += stride) {
      const int64_t source = path.Source(i, count);
      elements.push_back(i < positions && source < count ? first + source : -1);
    }
  }
  return elements;
}

void GeneralSums::Prepare(Arena& arena, const Product& product) {
  const Limits& limits = arena.context().limits();
  const Datapath& datapath = product.plan.datapath;
  const int64_t state_bytes = datapath.algorithm == Algorithm::kExact ? 8 * (kExactLimbs + 1) : 4;
  const int64_t most_factors =
      std::min<int64_t>(limits.linear_items(), limits.buffer_bytes / sizeof(Factor));
  // A run must not end within a step.
  const int64_t shortest = std::lcm(kUsualStep, datapath.step);
  pieces_ = Split(product.window, [&](const Window& piece) {
    return piece.size() * kLongestRun * kGeneralWork <= limits.work &&
           piece.size() * state_bytes <= limits.buffer_bytes &&
           Invocations(piece) <= limits.linear_items() &&
           MostLines(piece) * shortest <= most_factors;
  });
  int64_t lines = 0;
  int64_t outputs = 0;
  for (const Window& piece : pieces_) {
    lines = std::max(lines, MostLines(piece));
    outputs = std::max(outputs, piece.size());
  }
  run_ = shortest * std::min({kLongestRun / shortest, most_factors / lines / shortest,
                              CeilDiv(product.problem.k, shortest)});
  state_ = arena.Take(outputs * state_bytes);
  for (uint64_t& factors : factors_)
    factors = arena.Take(lines * run_ * static_cast<int64_t>(sizeof(Factor)));
  tables_ = {UploadFactorTable(arena, datapath.a), UploadFactorTable(arena, datapath.b)};
}

void GeneralSums::Add(Arena& arena, const Product& product, bool only_unsure,
                      Dispatches& dispatches) {
  if (pieces_.empty()) Prepare(arena, product);
  const Datapath& datapath = product.plan.datapath;
  const std::vector<int64_t> elements = product.Elements(1);
  const std::array<const Lines*, 2> sides = {&product.a, &product.b};
  // For each run, the tables of both operands.
  std::vector<std::array<uint64_t, 2>> columns;
  for (auto first = elements.begin(); first != elements.end();) {
    const std::vector<int64_t> run(first, first + std::min(run_, elements.end() - first));
    columns.push_back({product.a.UploadColumns(arena, run), product.b.UploadColumns(arena, run)});
    first += std::ssize(run);
  }
  for (const Window& piece : pieces_) {
    for (int64_t run = 0; run < std::ssize(columns); ++run) {
      const Range positions = {0, std::min(run_, std::ssize(elements) - run * run_)};
      for (size_t side = 0; side < 2; ++side) {
        const Window box = {piece.batches, side == 0 ? piece.rows : piece.columns, positions};
        const BlockFormat& format = sides[side]->operand().format;
        // Padding multiplies -0 by +0: adding that changes no f32, not even a -0.
        const DecodeParams decode = {
            sides[side]->SideOf(box.batches.first, box.rows.first, columns[run][side]),
            ExtentOf(box),
            factors_[side],
            tables_[side],
            static_cast<uint>(CodeBits(format.element)),
            FormatOf(format.element),
            format.scaled(),
            side == 0 ? kMinusZero : kPlusZero};
        dispatches.emplace_back(Shader::kDecode, 0, decode, LinearGroups(box.size()),
                                box.size() * kGeneralWork);
      }
      const StepParams steps = {
          factors_[0],
          factors_[1],
          state_,
          ViewOf(product.acc(), piece),
          ViewOf(product.sums, piece),
          ExtentOf(piece),
          static_cast<uint>(positions.count),
          (run == 0 ? kFirstRun : 0) | (run + 1 == std::ssize(columns) ? kLastRun : 0) |
              (only_unsure ? kOnlyUnsure : 0),
          FormatOf(datapath.accumulator),
          static_cast<uint>(datapath.step),
          datapath.algorithm == Algorithm::kFp32 ? datapath.a.fraction_bits() : datapath.grid_bits,
          datapath.min_exponent,
          datapath.result_bits,
          datapath.fraction_bits()};
      dispatches.emplace_back(
          datapath.algorithm == Algorithm::kExact ? Shader::kExact : Shader::kSteps,
          static_cast<uint>(datapath.algorithm), steps, LinearGroups(Invocations(piece)),
          piece.size() * positions.count * kGeneralWork);
    }
  }
}

}  // namespace fpemu::vulkan
