// One operand is all ones. Each row of the other has a single one, in a block of its own, and all
// its scales are one. So each output depends on one scale of the first operand. Over a few runs,
// every byte of those scales spells its own offset, a digit at a time.
#include "fpemu/verify/layout_probe.h"

#include <fmt/format.h>

#include <algorithm>

#include "fpemu/emu/groups.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "probe/call_maker.h"

namespace fpemu {
namespace {

constexpr int kBase = 8;

// Powers of two from 1/8 to 16, which stay distinct through any epilogue and output format.
uint8_t DigitCode(const BlockFormat& format, int64_t digit) {
  return Encode(format.scale, static_cast<double>(1 << digit) / 8);
}

// Ones where `is_one` says so, and zeros elsewhere.
Tensor Pattern(const Tensor& like, const BlockFormat& format,
               const std::function<bool(int64_t row, int64_t k)>& is_one) {
  const NewTensor result(like.dtype, like.shape);
  const int bytes = like.item_bytes();
  const int packed = format.elements_per_item();
  const int64_t columns = like.shape[2];
  const uint32_t one = Encode(format.element, 1.0);
  for (int64_t i = 0, count = like.items(); i < count; ++i) {
    uint32_t item = 0;
    for (int part = 0; part < packed; ++part)
      item |= is_one(i / columns, i % columns * packed + part) ? one << 4 * part : 0;
    StoreItem(result.data + i * bytes, bytes, item);
  }
  return result.tensor;
}

class Prober {
 public:
  Prober(const CallableKernel& kernel, const probe::CallMaker& maker, TensorMap tensors,
         std::string role)
      : kernel_(kernel),
        maker_(maker),
        tensors_(std::move(tensors)),
        role_(std::move(role)),
        of_a_(role_ == "sfa"),
        format_(maker.FormatOf(role_.substr(2))) {}

  ProbedLayout Run() {
    const Shape sizes = maker_.Make({tensors_}, false).sizes.front();
    const int64_t selectors = sizes[of_a_ ? 1 : 0];
    ProbedLayout result = {role_, sizes[of_a_ ? 0 : 1], sizes[2] / format_.block};
    result.offsets.resize(result.rows * result.columns);
    for (int64_t first = 0; first < result.columns; first += selectors) {
      Select(first);
      const int64_t count = std::min(selectors, result.columns - first);
      const std::vector<int64_t> offsets = Offsets(result.rows, count);
      for (int64_t i = 0; i < std::ssize(offsets); ++i)
        result.offsets[i / count * result.columns + first + i % count] = offsets[i];
    }
    if (std::ranges::max(result.offsets) < 0) {
      Fail(
          "no output of the kernel follows a single byte of \"{}\". It may ignore these scales, or "
          "read its data in another format or layout than the settings say.",
          role_);
    }
    return result;
  }

 private:
  // Row i of the other operand picks block first + i.
  void Select(int64_t first) {
    TensorMap tensors = tensors_;
    for (auto& entry : tensors) {
      const std::string& role = entry.first;
      if (role.starts_with("sf") || role == "alpha") continue;
      entry.second = Pattern(entry.second, maker_.FormatOf(role), [&](int64_t row, int64_t k) {
        return (role == "a") == of_a_ || k == (first + row) * format_.block;
      });
    }
    call_ = maker_.Make({tensors}, false);
    call_.poisoned = true;  // so that a read outside the scales shows
  }

  // The outputs of `rows` rows and `count` selected blocks, with these digits in the scales' bytes.
  std::vector<uint32_t> Outputs(int64_t rows, int64_t count,
                                const std::function<int64_t(int64_t offset)>& digit) {
    for (KernelArgument& argument : call_.arguments) {
      if (!argument.role.starts_with("sf") || argument.tensor.item_bytes() != 1) continue;
      const BlockFormat format = maker_.FormatOf(argument.role.substr(2));
      const uint8_t one = Encode(format.scale, 1.0);
      argument.tensor = probe::Refilled(argument.tensor, [&](int64_t offset) {
        return argument.role == role_ ? DigitCode(format, digit(offset)) : one;
      });
    }
    const KernelReply reply = probe::CallOnCopies(kernel_, call_);
    if (!reply.fault.empty()) Fail("the kernel {}", reply.fault);
    const Case input = maker_.CaseOf(call_, reply);
    const Matrix out = Resolve(IsGrouped(input) ? SplitGroups(input).front() : input).out.value();
    std::vector<uint32_t> codes(rows * count);
    for (int64_t i = 0; i < std::ssize(codes); ++i)
      codes[i] = of_a_ ? out.At(0, i / count, i % count) : out.At(0, i % count, i / count);
    return codes;
  }

  std::vector<int64_t> Offsets(int64_t rows, int64_t count) {
    // What each digit looks like in each output, whatever the kernel does after its sum.
    std::vector<std::vector<uint32_t>> looks;
    looks.reserve(kBase);
    for (int digit = 0; digit < kBase; ++digit)
      looks.push_back(Outputs(rows, count, [&](int64_t) { return digit; }));
    int64_t bytes = 0;
    for (const KernelArgument& argument : call_.arguments) {
      if (argument.role == role_) bytes = std::max(bytes, argument.tensor.byte_count());
    }
    const auto read = [&](const std::vector<uint32_t>& codes, size_t i) {
      const auto matches = [&](const std::vector<uint32_t>& look) { return look[i] == codes[i]; };
      return std::ranges::count_if(looks, matches) == 1
                 ? std::ranges::find_if(looks, matches) - looks.begin()
                 : -1;
    };
    std::vector<int64_t> offsets(rows * count);
    for (int64_t place = 1; place < bytes; place *= kBase) {
      const auto codes = Outputs(rows, count, [&](int64_t at) { return at / place % kBase; });
      for (size_t i = 0; i < offsets.size(); ++i) {
        const int64_t digit = read(codes, i);
        offsets[i] = digit < 0 || offsets[i] < 0 ? -1 : offsets[i] + digit * place;
      }
    }
    // Digits that were not used to find the offsets confirm them.
    const auto scrambled = [](int64_t at) { return (at * 2654435761 >> 13) % kBase; };
    const auto codes = Outputs(rows, count, scrambled);
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (offsets[i] >= 0 && read(codes, i) != scrambled(offsets[i])) offsets[i] = -1;
    }
    return offsets;
  }

  const CallableKernel& kernel_;
  const probe::CallMaker& maker_;
  TensorMap tensors_;
  std::string role_;
  bool of_a_;
  BlockFormat format_;
  KernelCall call_;
};

// Each mode runs as far as its stride holds.
std::vector<Mode> ModesOf(int64_t size, const std::function<int64_t(int64_t)>& offset) {
  if (size == 1) return {{1, 0}};
  std::vector<Mode> modes;
  for (int64_t step = 1; step < size; step *= modes.back().shape) {
    Mode& mode = modes.emplace_back(Mode{2, offset(step)});
    while (mode.shape * step < size && offset(mode.shape * step) == mode.shape * mode.stride)
      ++mode.shape;
  }
  return modes;
}

int64_t OffsetIn(const std::vector<Mode>& modes, int64_t index) {
  int64_t offset = 0;
  for (const Mode& mode : modes) {
    offset += index % mode.shape * mode.stride;
    index /= mode.shape;
  }
  return offset;
}

void Identify(ProbedLayout& found) {
  const auto gives = [&](const auto& offset) {
    for (int64_t i = 0; i < std::ssize(found.offsets); ++i) {
      const int64_t seen = found.offsets[i];
      if (seen < 0 || seen != offset(i / found.columns, i % found.columns)) return false;
    }
    return true;
  };
  for (const Layout& layout : Layouts()) {
    if ((layout.use != LayoutUse::kScales && layout.use != LayoutUse::kAny) ||
        !Fits(layout, found.rows, found.columns))
      continue;
    const Placement placement = Place(layout, found.rows, found.columns);
    if (gives([&](int64_t r, int64_t c) { return placement.Offset(0, r, c); }))
      found.names.emplace_back(layout.name);
  }
  const auto rows =
      ModesOf(found.rows, [&](int64_t r) { return found.offsets[r * found.columns]; });
  const auto columns = ModesOf(found.columns, [&](int64_t c) { return found.offsets[c]; });
  if (!gives([&](int64_t r, int64_t c) { return OffsetIn(rows, r) + OffsetIn(columns, c); }))
    return;
  found.row_modes = rows;
  found.column_modes = columns;
}

// "((32,4),(4,8))"
std::string Nested(const ProbedLayout& layout, int64_t Mode::*field) {
  const auto list = [&](const std::vector<Mode>& modes) {
    std::vector<int64_t> values(modes.size());
    std::ranges::transform(modes, values.begin(), field);
    return values.size() == 1 ? std::to_string(values[0])
                              : fmt::format("({})", fmt::join(values, ","));
  };
  return fmt::format("({},{})", list(layout.row_modes), list(layout.column_modes));
}

}  // namespace

std::vector<ProbedLayout> ProbeLayouts(const CallableKernel& kernel,
                                       const std::optional<std::array<int64_t, 3>>& sizes) {
  const probe::CallMaker maker(kernel);
  if (maker.is_layer() || maker.is_stacked())
    Fail("the probe finds the scale layouts of a single product. Give it the GEMM alone.");
  const int block = std::max(maker.FormatOf("a").block, maker.FormatOf("b").block);
  if (block == 0)
    Fail("{} has no block scales, so there is no layout to find", maker.FormatOf("b").name);
  auto [m, n, k] = sizes.value_or(std::array<int64_t, 3>{256, 512, 32 * block});
  if (const auto counted = maker.settings().Get(key::kN))
    n = Padded({maker.Multiples()[1]}, *counted);
  TensorMap tensors = maker.Generated({m, n, k, 1}, "gaussian", 0);
  if (kernel.takes_alpha) tensors["alpha"] = CopyTensor(DType::kF32, {}, std::vector{1.0F});
  std::vector<ProbedLayout> layouts;
  for (const auto& [role, tensor] : tensors) {
    if (role.starts_with("sf"))
      Identify(layouts.emplace_back(Prober(kernel, maker, tensors, role).Run()));
  }
  return layouts;
}

std::string ToText(const ProbedLayout& layout) {
  std::string text = fmt::format("{}, {} x {}: ", layout.role, layout.rows, layout.columns);
  const auto lost = std::ranges::find(layout.offsets, -1) - layout.offsets.begin();
  if (lost < std::ssize(layout.offsets)) {
    return text + fmt::format(
                      "{} blocks follow no single byte of the scales, the first at row {}, block "
                      "{}. The kernel may read past their end.\n",
                      std::ranges::count(layout.offsets, -1), lost / layout.columns,
                      lost % layout.columns);
  }
  text += layout.names.empty() ? "no known layout" : layout.names.front();
  if (layout.names.size() > 1) {
    text += fmt::format(" (at this size also {})",
                        ListNames({layout.names.begin() + 1, layout.names.end()}, "and"));
  }
  if (layout.row_modes.empty()) return text + ", and no shapes and strides give its offsets\n";
  return text + fmt::format("\n  shape {}, stride {}\n", Nested(layout, &Mode::shape),
                            Nested(layout, &Mode::stride));
}

}  // namespace fpemu
