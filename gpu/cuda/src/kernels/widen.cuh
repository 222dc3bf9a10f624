// A in bf16, in the order in which RegisterSide gives B to the tensor cores. All the warps of the
// wgmma kernel write it together before they multiply, so each element is widened or quantized
// once.
#pragma once

#include "hopper.cuh"
#include "rows.cuh"
#include "tiles.cuh"

namespace fpemu::cuda {

// A quad is four neighbouring lanes. It takes one turn of a row: four pieces, one for each lane
// (rows.cuh).
struct WideA {
  static constexpr int kQuadsOfWarp = 8;

  uint4* data = nullptr;  // 16 for each quad
  unsigned quads = 0;
  Divisor per_batch{1};
  Divisor per_row{1};
};

// This warp is number `warp` of `warps`. B is widened to 2^-kShortfall times its values, so A is
// multiplied by 2^Extra to make up for that. `strip` is the warp's shared memory, in which the
// values are reordered.
template <typename Reader, int Extra>
__device__ void WriteWideA(const Product& p, const WideA& to, int warp, int warps, int lane,
                           uint4 (&strip)[WideA::kQuadsOfWarp][16]) {
  const int pieces = CeilDiv(p.k, Reader::kWidth);
  struct Turn {
    typename Reader::Piece piece;
    unsigned first;
  };
  const auto load = [&](unsigned first) {
    unsigned quad = first + lane / 4;
    const bool exists = quad < to.quads;
    const int batch = to.per_batch.TakeFrom(quad);
    const int row = to.per_row.TakeFrom(quad);
    const auto place = Reader::Advance(p.a, Reader::At(p.a, batch, row, lane % 4), 4 * quad);
    return Turn{Reader::Load(place, exists && 4 * quad + lane % 4 < pieces), first};
  };
  const auto write = [&](const Turn& turn) {
    // stmatrix puts the pairs of a quad side by side. Each quad's are shuffled over the banks.
    WithQuickest<Reader>(Reader::IsModerate(turn.piece), [&]<typename Quick>(Quick) {
      const Scale scale = Quick::ScaleOf(turn.piece, p.rule);
      // The pairs of elements (0, 2) and (1, 3), as RegisterSide makes them.
      const auto crossed = [&](int q) {
        const uint2 pairs = Restored<Reader, Extra>(Quick::Widen(turn.piece, scale, q));
        return uint2{Permute(pairs.x, pairs.y, 0x5410), Permute(pairs.x, pairs.y, 0x7632)};
      };
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint2 low = crossed(2 * j);
        const uint2 high = crossed(2 * j + 1);
        StoreMatrices<false>(SharedAddress(&strip[lane % 8][(4 * j + lane / 8) ^ lane % 8]),
                             {low.x, low.y, high.x, high.y});
      }
    });
    __syncwarp();
    uint4* quads = to.data + uint64_t{turn.first} * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int quad = 2 * i + lane / 16;
      if (turn.first + quad < to.quads) quads[32 * i + lane] = strip[quad][lane % 16 ^ quad];
    }
    __syncwarp();
  };
  const int begin = WideA::kQuadsOfWarp * warp;
  if (begin >= to.quads) return;
  ForEachTurn<true>(load(begin), begin, WideA::kQuadsOfWarp * warps, to.quads, load, write);
}

}  // namespace fpemu::cuda
