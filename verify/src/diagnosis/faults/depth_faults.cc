// k-range and padding: the kernel leaves out part of K, counts it twice, or goes past its end.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "diagnosis/distance.h"

namespace fpemu::diagnosis {
namespace {

int64_t Granules(const Model& model) { return (model.problem.k + kGranule - 1) / kGranule; }

// Each of `parts` splits of K drops what does not fill a last tile.
Fault SplitTailFault(const Model& model, int64_t parts, int64_t tile) {
  const int64_t length = model.problem.k / parts;
  std::vector<float> weights(Granules(model), 1);
  for (int64_t g = 0; g < std::ssize(weights); ++g)
    weights[g] = g * kGranule % length < length / tile * tile ? 1 : 0;
  return {{{.id = "k-range",
            .text = fmt::format("K is split in {}, and each split skips its last {} elements.",
                                parts, length % tile),
            .fix = "Round each split's number of tiles up, and mask the tail."}},
          kDepth,
          [weights](Model& changed) { changed.weights = weights; }};
}

// The name of the one tensor of scales that has a NaN in its padding, up to `depth`.
std::optional<std::string> OnlyScalesWithNanPadding(const Model& model, int64_t depth) {
  std::vector<std::string> names;
  for (const auto& operand : model.operands) {
    const Stored& scales = operand->stored_scales;
    if (!scales.in_memory || !operand->format.scaled()) continue;
    std::vector<uint32_t> codes(depth / operand->format.block);
    if (std::ssize(codes) > Padded(scales.site()->layout().columns, scales.columns()))
      return std::nullopt;
    bool has_nan = false;
    for (int64_t line = 0; line < scales.batches() * scales.rows() && !has_nan; ++line) {
      operand->scales(line / scales.rows(), line % scales.rows(), codes);
      has_nan = std::any_of(codes.begin() + scales.columns(), codes.end(), [&](uint32_t code) {
        return std::isnan(Decode(operand->format.scale, code));
      });
    }
    if (has_nan) names.push_back(scales.name());
  }
  return names.size() == 1 ? std::optional(names.front()) : std::nullopt;
}

}  // namespace

Fault KRangeFault(const Model& model, int64_t first, int64_t end, float weight) {
  const int64_t k = model.problem.k;
  const int64_t begin = first * kGranule;
  const int64_t stop = std::min(end * kGranule, k);
  std::vector<float> weights(Granules(model), 1);
  std::fill(weights.begin() + first, weights.begin() + end, weight);
  const std::string part = stop == k
                               ? fmt::format("the last {}", k - begin)
                               : fmt::format("{}{}", begin == 0 ? "the first " : "", stop - begin);
  return {{{.id = "k-range",
            .text = fmt::format("The kernel {} {} of K = {} (k = {} to {}){}.",
                                weight == 0 ? "skips" : "adds", part, k, begin, stop - 1,
                                weight == 0 ? "" : " twice"),
            .fix = weight == 0 && begin == 0 && stop >= 3 * (k - stop)
                       ? "Only the last tile counts: add to the accumulator, rather than overwrite "
                         "or clear it in the K loop."
                   : weight == 0 && stop == k
                       ? "Round the number of K tiles up, mask the tail, and drain the pipeline's "
                         "last stages."
                       : "Check the bounds of the K loop, of its prologue and of each split."}},
          kDepth,
          [weights](Model& changed) { changed.weights = weights; },
          true};
}

std::string DoubtOfWeights(const Model& model) {
  const Problem& problem = model.problem;
  const bool one_row = (problem.m == 1 && model.operands[0]->stored_scales.in_memory) ||
                       (problem.n == 1 && model.operands[1]->stored_scales.in_memory);
  return one_row ? " But with a single row, wrong scales in that row would look the same." : "";
}

void AddOverrunFaults(const Model& model, Faults& faults) {
  const int64_t k = model.problem.k;
  const int block = std::max(model.operands[0]->format.block, model.operands[1]->format.block);
  int64_t padded = 0;  // how far the scales' own padding goes
  for (const auto& operand : model.operands) {
    const Stored& scales = operand->stored_scales;
    if (scales.in_memory)
      padded = std::max(padded, Padded(scales.site()->layout().columns, scales.columns()) *
                                    operand->format.block);
  }
  std::vector<int64_t> depths;
  for (const int64_t tile : {64, 128, 256, 32, 16, 512}) {
    const int64_t depth = (k / tile + 1) * tile;
    if (depth % std::max(block, 1) == 0 && std::ranges::count(depths, depth) == 0)
      depths.push_back(depth);
  }
  for (const int64_t depth : depths) {
    const auto add = [&](const Cause& cause, bool masks_data) {
      faults.push_back({{cause},
                        kOverrun,
                        [=](Model& changed) {
                          changed.depth = depth;
                          changed.masks_data = masks_data;
                        },
                        masks_data && depth <= padded});
    };
    const std::string fix =
        "Mask the scale loads past K, or fill the padding with zeros: zero data does not cancel a "
        "NaN scale.";
    if (block > 0) {
      const std::optional<std::string> operand = OnlyScalesWithNanPadding(model, depth);
      add({.id = "padding",
           .operand = operand,
           .text = fmt::format("The kernel runs on to K = {} with zero data, but the scales past K "
                               "= {} reach the result, and some{} are NaN.",
                               depth, k, operand ? fmt::format(" in \"{}\"", *operand) : ""),
           .fix = fix},
          true);
    }
    if (depth <= padded) {
      add({.id = "padding",
           .text = fmt::format("The kernel runs on to K = {}: it relies on the scales past K = {} "
                               "being zero, and they are not.",
                               depth, k),
           .fix = fix},
          false);
    } else {
      add({.id = "k-range",
           .text = fmt::format(
               "The kernel runs past K = {} to {}, into the bytes that follow each row.", k, depth),
           .fix = "Mask the loads of the last tile, or end the loop one tile sooner."},
          false);
    }
  }
  for (const int64_t parts : {2, 3, 4, 8}) {
    for (const int64_t tile : {64, 128, 256}) {
      const int64_t length = k / parts;
      const bool new_tail = tile == 64 || length % tile != length % (tile / 2);
      if (k % (parts * kGranule) == 0 && length > tile && length % tile != 0 && new_tail)
        faults.push_back(SplitTailFault(model, parts, tile));
    }
  }
}

void FitKRange(const Fitting& fitting, Faults& faults) {
  const Grid grid = fitting.grid.Corner(8, 8);
  const Prediction prediction = grid.Predict(fitting.model);
  const Distance distance(grid, fitting.model, prediction);
  const std::vector<Eigen::MatrixXd> sums = AllRunningSums(grid, fitting.model);
  const int64_t granules = Granules(fitting.model);
  struct Best {
    double distance;
    int64_t first = 0;
    int64_t end = 0;
    float weight = 1;
  } best = {0.7 *
            distance([&](size_t branch, int64_t cell) { return prediction.sums[branch][cell]; })};
  const auto consider = [&](int64_t first, int64_t end) {
    if (first < 0 || end > granules || first >= end || end - first == granules) return;
    for (const float weight : {0.0F, 2.0F}) {
      const double d = distance([&](size_t branch, int64_t cell) {
        return prediction.sums[branch][cell] +
               (weight - 1) * (sums[branch](end, cell) - sums[branch](first, cell));
      });
      if (d < 0.999 * best.distance) best = {d, first, end, weight};
    }
  };
  // Ranges that start or end at multiples of large powers of two are the likeliest, so they come
  // first and win ties.
  for (int64_t length = std::bit_floor<uint64_t>(granules); length > 0; length /= 2) {
    for (int64_t g = length; g < granules; g += 2 * length) {
      consider(g, granules);
      consider(0, g);
    }
  }
  for (int64_t length = std::bit_floor<uint64_t>(granules); length > 1; length /= 2) {
    for (int64_t g = length; g + length < granules; g += length) consider(g, g + length);
  }
  // Refine the best range by moving one end at a time.
  for (int round = 0; round < 2 && best.weight != 1; ++round) {
    for (int64_t g = 0, end = best.end; g < end; ++g) consider(g, end);
    for (int64_t g = granules, first = best.first; g > first; --g) consider(first, g);
  }
  if (best.weight == 1) return;
  faults.push_back(KRangeFault(fitting.model, best.first, best.end, best.weight));
  if (best.weight != 0) faults.back().doubt = DoubtOfWeights(fitting.model);
}

}  // namespace fpemu::diagnosis
