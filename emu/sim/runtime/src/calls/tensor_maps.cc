// Tensor maps, with the checks that the driver documents.
#include <algorithm>
#include <cstring>

#include "calls.h"
#include "fpemu/sim/simulator.h"

namespace fpemu::stand_in {
namespace {

struct ElementType {
  uint32_t code;  // of sim::TensorMap
  uint32_t bits;  // in shared memory
};

// In the order of CUtensorMapDataType.
constexpr ElementType kElementTypes[] = {{0, 8},   {1, 16}, {2, 32}, {3, 32},  {4, 64}, {5, 64},
                                         {6, 16},  {7, 32}, {9, 64}, {10, 16}, {8, 32}, {11, 32},
                                         {12, 32}, {13, 4}, {14, 8}, {15, 8}};

void RequireOfMap(bool holds, std::string_view rule) {
  if (!holds) RejectAndLog(kInvalidValue, fmt::format("a tensor map is not made: {}", rule));
}

void EncodeTiled(void* to, uint32_t type, uint32_t rank, uint64_t address, const uint64_t* sizes,
                 const uint64_t* strides, const uint32_t* box, const uint32_t* steps,
                 uint32_t interleave, uint32_t swizzle, uint32_t /*promotion*/,
                 uint32_t fills_nan) {
  constexpr uint32_t kWidestSwizzle = 3;  // the further codes have wider atoms
  RequireOfMap(TheCard().capability >= 90, "the card has no TMA");
  RequireOfMap(type < std::size(kElementTypes), "its type is unknown");
  RequireOfMap(rank >= 1 && rank <= sim::TensorMap::kMostDimensions, "it has 1 to 5 dimensions");
  RequireOfMap(address % 16 == 0, "its address must be a multiple of 16");
  sim::TensorMap map = {.address = address,
                        .last_dimension = rank - 1,
                        .type = kElementTypes[type].code,
                        .swizzle = std::min(swizzle, kWidestSwizzle),
                        .fills_nan = fills_nan,
                        .interleave = interleave,
                        .swizzle_atoms = swizzle - std::min(swizzle, kWidestSwizzle)};
  for (uint32_t i = 0; i < rank; ++i) {
    RequireOfMap(sizes[i] >= 1 && sizes[i] <= uint64_t{1} << 32, "each size is from 1 to 2^32");
    RequireOfMap(box[i] >= 1 && box[i] <= 256, "each side of its box is from 1 to 256");
    RequireOfMap(steps[i] >= 1 && steps[i] <= 8, "each element stride is from 1 to 8");
    RequireOfMap(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < uint64_t{1} << 40),
                 "each stride is a multiple of 16 bytes, below 2^40");
    map.sizes[i] = std::min<uint64_t>(sizes[i], UINT32_MAX);
    map.box[i] = box[i];
    map.steps[i] = steps[i];
    if (i > 0) map.strides[i - 1] = strides[i - 1];
  }
  const uint32_t row_bits = box[0] * kElementTypes[type].bits;
  RequireOfMap(interleave != 0 || row_bits % 128 == 0,
               "a row of its box is a multiple of 16 bytes");
  RequireOfMap(interleave != 0 || swizzle == 0 || row_bits <= 128U << map.swizzle,
               "a row of its box must fit the swizzle's span");
  std::memset(to, 0, sim::TensorMap::kBytes);
  std::memcpy(to, &map, sizeof(map));
}

void ReplaceAddress(sim::TensorMap* map, uint64_t address) {
  RequireOfMap(address % 16 == 0, "its address must be a multiple of 16");
  map->address = address;
}

}  // namespace

std::vector<Row> TensorMapRows() {
  return {Covers<EncodeTiled>("cuTensorMapEncodeTiled"),
          Covers<ReplaceAddress>("cuTensorMapReplaceAddress")};
}

}  // namespace fpemu::stand_in
