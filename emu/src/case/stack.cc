#include "case/stack.h"

#include <algorithm>

#include "case/fit.h"
#include "fpemu/emu/groups.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/layout.h"

namespace fpemu {
namespace {

constexpr std::array kGroupTensors = {"offsets", "group_ids", "counts"};

std::vector<int64_t> WholeNumbersOf(const Case& input, const std::string& name) {
  const Tensor& tensor = input.tensors.at(name);
  if (!Info(tensor.dtype).is_integer || tensor.rank() != 1)
    Fail("\"{}\" is {}, but it must be a vector of integers.", name, Describe(tensor));
  const std::vector<double> values = Values(tensor);
  return {values.begin(), values.end()};
}

}  // namespace

bool IsStacked(const Case& input) {
  return std::ranges::any_of(kGroupTensors,
                             [&](const char* name) { return input.tensors.contains(name); }) &&
         (input.tensors.contains("b") || input.tensors.contains("b1"));
}

std::optional<Tensor> PartOfStack(const Tensor& stack, int64_t index, int64_t count) {
  if (stack.items() == 1) return Reinterpret(stack, stack.dtype, {});
  if (stack.rank() > 2 && stack.shape[0] != count) return std::nullopt;
  if (stack.rank() == 0 || stack.shape[0] % count != 0) return std::nullopt;
  const int64_t length = stack.shape[0] / count;
  Tensor part = Narrow(stack, 0, index * length, length);
  if (length == 1) {
    part.shape.erase(part.shape.begin());
    part.strides.erase(part.strides.begin());
  }
  return part;
}

namespace cases {

Stack::Stack(const Case& input)
    : input_(input), batch_last_(input.settings.Get(key::kBatchAxis) == BatchAxis::kLast) {
  const auto has = [&](const char* name) { return input.tensors.contains(name); };
  if (std::ranges::count_if(kGroupTensors, has) > 1)
    Fail("give only one of \"offsets\", \"group_ids\" and \"counts\".");
  if (!has("a")) FailMissingTensor(input, "a");
  for (auto& [name, tensor] : input_.tensors) {
    if (name.starts_with("sf") && PlaceSixDimensionalView(tensor)) {
      tensor = BlockedBytesOfView(tensor);
      input_.settings.Set(LayoutKey(name), &FindLayout("blocked_128x4"));
    }
    tensor = BatchFirst(input, tensor);
  }
  input_.settings.Erase(key::kBatchAxis);

  const std::string b_name = BranchNames(input).front();
  if (!input.tensors.contains(b_name)) FailMissingTensor(input, b_name);
  const Tensor& a = input_.tensors.at("a");
  const Tensor& b = input_.tensors.at(b_name);
  masked_ = has("counts");
  if (b.rank() != 3 || b.items() == 0)
    Fail("\"{}\" is {}, but a grouped GEMM needs G x N x K.", b_name, Describe(b));
  groups_ = b.shape[0];
  if (a.rank() != (masked_ ? 3 : 2) || (masked_ && a.shape[0] != groups_) ||
      input.settings.LayoutOf(key::kALayout).name != "linear") {
    Fail("\"a\" is {}, but it must be {}, in the linear layout.", Describe(a),
         masked_ ? fmt::format("[{}, M, K] with \"counts\"", groups_)
                 : "the rows of all groups, M x K");
  }
  height_ = a.shape.end()[-2];

  if (has("offsets")) {
    ReadOffsets(WholeNumbersOf(input, "offsets"));
    input_.settings.Erase(key::kGroupAlignment);
  }
  if (has("group_ids")) ReadIds(WholeNumbersOf(input, "group_ids"));
  if (masked_) ReadCounts(WholeNumbersOf(input, "counts"));
  if (std::ranges::count(rows_, 0, &Range::count) == groups_) Fail("no group has any row of A");
}

void Stack::ReadOffsets(const std::vector<int64_t>& offsets) {
  const bool has_start = std::ssize(offsets) == groups_ + 1;
  if (!has_start && std::ssize(offsets) != groups_) {
    Fail(
        "\"offsets\" has {} entries, but {} groups need their {} ends, or {} with the first start.",
        offsets.size(), groups_, groups_, groups_ + 1);
  }
  const int64_t alignment = input_.settings.Get(key::kGroupAlignment).value_or(1);
  int64_t before = has_start ? offsets.front() : 0;
  for (const int64_t end : std::span(offsets).last(groups_)) {
    if (before < 0 || end < before || end > height_) {
      Fail("\"offsets\" goes from {} to {} in group {}, but it must rise within the {} rows of A.",
           before, end, rows_.size(), height_);
    }
    const int64_t first = std::min(CeilDiv(before, alignment) * alignment, end);
    rows_.push_back({first, end - first});
    before = end;
  }
}

void Stack::ReadIds(const std::vector<int64_t>& ids) {
  if (std::ssize(ids) != height_)
    Fail("\"group_ids\" has {} entries, but A has {} rows.", ids.size(), height_);
  rows_.resize(groups_);
  for (int64_t row = 0; row < height_; ++row) {
    if (ids[row] == -1) continue;
    if (ids[row] < 0 || ids[row] >= groups_) {
      Fail("\"group_ids\" holds {} in row {}, but the groups are 0 to {}, and -1 is padding.",
           ids[row], row, groups_ - 1);
    }
    Range& own = rows_[ids[row]];
    if (own.count == 0) own.first = row;
    if (own.end() != row)
      Fail("group {} comes back in row {} of \"group_ids\". Keep its rows together.", ids[row],
           row);
    ++own.count;
  }
}

void Stack::ReadCounts(const std::vector<int64_t>& counts) {
  if (std::ssize(counts) != groups_)
    Fail("\"counts\" has {} entries, but B has {} matrices.", counts.size(), groups_);
  for (const int64_t count : counts) {
    if (count < 0 || count > height_)
      Fail("\"counts\" holds {}, but each matrix of A has {} rows.", count, height_);
    rows_.push_back({0, count});
  }
}

// For a tensor that has a row for each row of A.
Tensor Stack::RowsOf(const std::string& name, int64_t group) const {
  const Layout& layout = name == "sfa"         ? input_.settings.LayoutOf(key::kSfaLayout)
                         : name == "out_scale" ? input_.settings.LayoutOf(key::kOutScaleLayout)
                                               : FindLayout("linear");
  if (layout.use != LayoutUse::kAny) return TiledRowsOf(name, layout, group);
  const Tensor& whole = input_.tensors.at(name);
  const bool is_scale = name == "sfa" || name == "out_scale";
  if (is_scale && whole.items() == 1 && height_ > 1) return whole;
  const Tensor matrix = masked_ ? ShareOf(name, group) : whole;
  const int axis = layout.name == "transposed" && matrix.rank() == 2 ? 1 : 0;
  if (matrix.rank() > 0 && matrix.shape[axis] == height_)
    return Narrow(matrix, axis, rows_[group].first, rows_[group].count);
  if (is_scale && whole.shape == Shape{groups_}) return ShareOf(name, group);
  Fail("\"{}\" is {}, but it must have {} rows, as A has.{}", name, Describe(whole), height_,
       is_scale ? " If its rows are padded to tiles, name its layout." : "");
}

// Each group's scales begin with a tile of their own.
Tensor Stack::TiledRowsOf(const std::string& name, const Layout& layout, int64_t group) const {
  const Tensor& whole = input_.tensors.at(name);
  const int64_t tile = layout.rows.of;
  if (!layout.digits.starts_with('r') || (!masked_ && whole.rank() != 2)) {
    Fail(
        "\"{}\" is {} in {}, which does not show where a group's rows begin. Give it as a matrix "
        "with a row for each padded row of A.",
        name, Describe(whole), layout.name);
  }
  int64_t first = 0;
  if (name == "sfa" && input_.tensors.contains("sfa_offsets")) {
    const std::vector<int64_t> starts = WholeNumbersOf(input_, "sfa_offsets");
    if (std::ssize(starts) < groups_)
      Fail("\"sfa_offsets\" has {} entries, but there are {} groups.", starts.size(), groups_);
    first = starts[group];
  } else if (input_.tensors.contains("offsets")) {
    for (int64_t i = 0; i < group; ++i) first += Padded(layout.rows, rows_[i].count);
  } else {
    first = rows_[group].first;
  }
  const Tensor own = masked_ ? ShareOf(name, group) : whole;
  const int64_t held = masked_ ? Padded(layout.rows, height_) : own.shape[0];
  const int64_t count = Padded(layout.rows, rows_[group].count);
  if (count > 0 && (first < 0 || first % tile != 0 || first + count > held)) {
    Fail("group {} needs the rows {} to {} of \"{}\", in whole tiles of {}, but that is {}.", group,
         first, first + count - 1, name, tile, Describe(whole));
  }
  return Narrow(Reinterpret(own, own.dtype, {held, own.items() / held}), 0, first, count);
}

// For a tensor that has a part for each group.
Tensor Stack::ShareOf(const std::string& name, int64_t group) const {
  const Tensor& whole = input_.tensors.at(name);
  if (const std::optional<Tensor> part = PartOfStack(whole, group, groups_)) return *part;
  Fail("\"{}\" is {}, but it must have a part for each of the {} groups.", name, Describe(whole),
       groups_);
}

std::vector<Case> Stack::Split() const {
  std::vector<Case> groups(groups_, {{}, input_.settings});
  if (input_.tensors.contains("sfa_offsets") &&
      input_.settings.LayoutOf(key::kSfaLayout).use == LayoutUse::kAny) {
    Fail("\"sfa_offsets\" is for scales in a tiled layout. Name the layout, or remove it.");
  }
  for (const auto& [name, tensor] : input_.tensors) {
    if (std::ranges::count(kGroupTensors, name) > 0 || name == "sfa_offsets") continue;
    const bool is_factor = name.starts_with("alpha") || name == "out_global_scale";
    const bool by_row = name == "a" || name == "sfa" || name == "acc" || name == "a_source" ||
                        (name.starts_with("out") && !is_factor) ||
                        (is_factor && !masked_ && tensor.shape == Shape{height_, 1});
    const bool by_group = is_factor || name.starts_with("sfb") || name == "b" || name == "b1" ||
                          name == "b2" || name.ends_with("_source") ||
                          (name == "bias" && tensor.rank() > 1);
    if (is_factor && !by_row && tensor.items() > 1 && tensor.shape[0] != groups_) {
      Fail("\"{}\" is {}, but it must be one number, one for each of the {} groups, or {}.", name,
           Describe(tensor), groups_, ToString({height_, 1}));
    }
    for (int64_t i = 0; i < groups_; ++i)
      groups[i].tensors[name] = by_row ? RowsOf(name, i) : by_group ? ShareOf(name, i) : tensor;
  }
  return groups;
}

TensorMap Stack::Join(const std::vector<TensorMap>& outputs) const {
  if (input_.settings.LayoutOf(key::kOutScaleLayout).name != "linear")
    Fail("a grouped GEMM's out_scale is emulated in the linear layout only.");
  std::map<std::string, NewTensor> stacks;
  for (int64_t i = 0; i < groups_; ++i) {
    for (const auto& [name, part] : outputs[i]) {
      if (part.rank() != 2)
        Fail("the groups' \"{}\" are no matrices, and cannot be stacked.", name);
      Shape shape = {height_, part.shape[1]};
      if (masked_) shape.insert(shape.begin(), groups_);
      const NewTensor& stack = stacks.try_emplace(name, part.dtype, shape).first->second;
      const int64_t first = masked_ ? i * height_ : rows_[i].first;
      std::ranges::copy(Contiguous(part).bytes(),
                        stack.data + first * part.shape[1] * part.item_bytes());
    }
  }
  TensorMap joined;
  for (const auto& [name, stack] : stacks)
    joined[name] = masked_ && batch_last_ ? Permute(stack.tensor, {1, 2, 0}) : stack.tensor;
  return joined;
}

}  // namespace cases
}  // namespace fpemu
