// The push constants of each shader, in the common subset of C++ and GLSL. Memory is reached by
// 64-bit addresses only. Each struct is a multiple of 8 bytes, so both languages lay it out alike.
#ifndef FPEMU_VULKAN_PARAMS_H
#define FPEMU_VULKAN_PARAMS_H

#ifdef __cplusplus
#include <cstdint>
namespace fpemu::vulkan {
using uint = uint32_t;
#endif

// A number format of the IEEE kind is exponent_bits << 8 | mantissa_bits.
const uint kFormatF32 = 8 << 8 | 23;
const uint kFormatBf16 = 8 << 8 | 7;

// What a fast shader writes where it cannot prove its sum right. No sum has this code.
const uint kUnsure = 0xFFFFFFFFU;
// In Column::code: the position holds a zero that is not in memory.
const uint64_t kPadding = 0xFFFFFFFFFFFFFFFFUL;

// A factor's exponent also says what it is, so that the largest sum of two exponents finds both the
// leading product and any that is not finite.
const int kPlusZero = -4000;
const int kMinusZero = -4001;
const int kNotFinite = 16000;  // with a significand of 1 or -1 for an infinity, and 0 for NaN

const uint kLinearGroup = 128;  // invocations in a workgroup, in all shaders but the tiled ones
const uint kFp4Tile = 64;
const uint kF16Tile = 128;
const uint kGemvRows = 4;
const uint kExactLimbs = 22;

struct Factor {
  int significand;
  int exponent;
};

// Of the outputs that a dispatch covers.
struct Extent {
  uint batches;
  uint rows;
  uint columns;
  uint unused;
};

// A strided batch of matrices. Strides count items.
struct View {
  uint64_t address;  // 0: there is none
  uint batch_stride;
  uint row_stride;
  uint column_stride;
  uint item_bytes;
};

// In every layout, an item lies at the address of its line plus the offset of its column.
struct Line {
  uint64_t codes;
  uint64_t scales;
};

struct Column {
  uint64_t code;  // in bits
  uint64_t scale;
};

struct Side {
  uint64_t lines;    // Line[]
  uint64_t columns;  // Column[], in the order in which the path takes them
  uint lines_per_batch;
  uint byte_step;  // FP4: from each byte of a group to the next; 0 for aligned neighbours
};

struct Fp4Params {
  Side a;
  Side b;
  View sums;
  Extent extent;
  uint64_t unsure;  // a word that is set with any kUnsure
  uint steps;
  uint accumulator;
  uint e8m0;  // bit 0: A has such scales; bit 1: B has
  int grid_bits;
};

struct GemvParams {
  Side a;
  Side b;
  View sums;
  View result;  // if there is one, it gets the sums too, cast to `result_format`
  uint64_t unsure;
  uint rows;
  uint steps;
  uint result_format;
  uint unused;
};

struct F16Params {
  View a;
  View b;
  View sums;
  Extent extent;
  uint64_t unsure;
  uint k;
  uint unused;
};

struct DecodeParams {
  Side side;
  Extent extent;     // the columns are positions along K
  uint64_t factors;  // Factor[batch][position][row]
  uint64_t table;    // Factor[scale][code]; 0 for formats wider than a byte
  uint code_bits;
  uint format;
  uint scaled;
  int padding;  // the exponent of a padded position
};

struct StepParams {
  uint64_t a;  // as DecodeParams::factors
  uint64_t b;
  uint64_t state;  // what outputs carry from one run of positions to the next
  View acc;
  View sums;
  Extent extent;
  uint positions;
  uint flags;
  uint accumulator;
  uint step;
  int grid_bits;
  int min_exponent;
  int result_bits;
  int fraction_bits;
};

const uint kFirstRun = 1;
const uint kLastRun = 2;
const uint kOnlyUnsure = 4;

struct JoinParams {
  View partials;
  View totals;
  Extent extent;
  uint first;
  uint accumulator;
  uint partial_format;
  uint total_format;
};

struct FinishParams {
  uint64_t inputs;  // View[6], in the order of EpilogueInputs
  View result;
  Extent extent;
  uint alpha_format;
  uint result_format;
  uint fused;
  uint toward_zero;
  uint slope;  // these three are f32 codes
  uint limit;
  uint shift;
  uint unused;
};

struct QuantizeParams {
  View values;
  View codes;
  View scales;
  Extent extent;         // the columns are blocks
  uint64_t scale_table;  // by a block's largest magnitude: its factor in bf16 << 16 | its scale
  uint64_t code_table;   // bytes, by a scaled element in bf16
};

struct CompareParams {
  uint64_t found;
  uint64_t expected;
  uint64_t summary;  // two words: how many items differ, and the lowest index of one
  uint count;
  uint item_bytes;
};

#ifdef __cplusplus
}  // namespace fpemu::vulkan
#endif

#endif
