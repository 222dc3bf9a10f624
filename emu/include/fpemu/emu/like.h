// The setting `like`: a library's conventions in one word.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fpemu/emu/problem.h"

namespace fpemu {

// How a library holds a tensor, beyond what the settings say.
enum class Holding : uint8_t {
  kAsSet,
  kColumnMajor,     // K x N by shape, N x K in memory
  kByColumns,       // N x K by shape, K x N in memory
  kMatrix,          // tiled scales in their padded shape
  kMatrixFlipped,   // the transposed view of kMatrix
  kStripes,         // tiled data; each row of the tensor holds 16 matrix rows
  kSixDimensional,  // GPU MODE's view
  kSpare,           // a linear copy of a tensor that also comes in its tiled form
};

// What the library's function takes as alpha.
enum class Alphas : uint8_t {
  kNone,         // so an alpha is the caller's own, and is broadcast as in any case
  kOne,          // one number
  kOneOrPerRow,  // or M numbers in any shape, one for each row of A
};

// One positional argument of the library's function, or one entry of its input tuple.
struct PresetArgument {
  std::string_view role;
  Holding holding = Holding::kAsSet;
  // Its path in nested lists, with `#` for the group. Empty: its index among the arguments.
  std::string_view path = {};
  // The library's name for it, which a case may use too. Entry 2 of a list is "2.name".
  std::string_view keyword = {};
  bool by_position = true;
};

struct Preset {
  std::string_view name;
  std::string_view summary;
  std::vector<std::string_view> aliases;
  std::vector<PresetArgument> arguments;
  Metadata settings;
  // Further settings, of which the first set that fits the tensors applies. If none does, dtypes
  // and shapes decide as usual. If sets with different formats fit, the case must name its format.
  std::vector<Metadata> variants;
  std::string_view out_dtype;  // where the case has no `out`; empty: that of A
  // The library takes only multiples of these as M, N and K.
  std::array<int64_t, 3> multiples = {1, 1, 1};
  Alphas alphas = Alphas::kNone;
  bool one_tuple = false;          // the arguments come as one tuple
  bool typed_fp4 = false;          // FP4 is F4, not U8
  bool raw_e8m0 = false;           // e8m0 scales are U8; e4m3 scales keep their dtype
  bool contiguous_scales = false;  // the library refuses a transposed view of block scales
  // As in PyTorch: F32 scales make up alpha, and the bias is N numbers in any shape. The F32 scales
  // are per tensor or per row, or else each is the second entry of a list [block, global].
  bool float_scales = false;
  bool two_levels = false;  // the library's function takes such lists

  // Takes the place of those conventions. `given` are the settings that the case itself has.
  void (*adapt)(Case& input, const Settings& given) = nullptr;

  bool grouped() const { return arguments.front().path.find('#') != std::string_view::npos; }
  bool Takes(std::string_view role) const;
  std::string PathOf(size_t argument, int group) const;
};

std::span<const Preset> Presets();
// By name or alias. Dots, dashes and underscores are alike.
const Preset& FindPreset(std::string_view name);

// What each name means under the preset. Positions in its tuple, as `torch.save` records them,
// become roles. Entries that are not needed are left out, and other names stay.
std::map<std::string, std::string> RolesOf(const Preset& preset,
                                           const std::vector<std::string>& names);

// For making inputs: the preset's settings and usual formats in place of `like`.
Settings SpelledOut(const Settings& given);

// The same case with no `like`: its conventions are spelled out. Given settings win over them.
Case ApplyLike(const Case& input);

}  // namespace fpemu
