// Moves every tensor of a file to another layout.
#include <algorithm>
#include <numeric>

#include "checkpoint/recorded.h"
#include "checkpoint/write/checkpoint_writer.h"
#include "fpemu/formats/advice.h"

namespace fpemu {
namespace {

// The shape that a tensor had before it was put in `layout`.
Shape ShapeBefore(const Tensor& tensor, const Layout& layout, const std::optional<Shape>& given) {
  if (!given) {
    Shape shape = tensor.shape;
    if (shape.size() >= 2 && layout.stored_shape == "C R") std::swap(shape.end()[-2], shape.back());
    const bool keeps_sizes = layout.stored_shape == "R C" || layout.stored_shape == "C R";
    if (keeps_sizes && !layout.rows.pads && !layout.columns.pads) return shape;
    Fail("the layout {} does not keep the size of the matrix. Give it with {}.", layout.name,
         advice::Option("shape"));
  }
  Shape shape = *given;
  const int64_t each = ItemCount(StoredShape(layout, shape));
  if (each == tensor.items()) return shape;
  if (shape.size() != 2 || each == 0 || tensor.items() % each != 0) {
    Fail(
        "{} in the layout {} has {} items, but {} has {}. Columns count bytes: K / 2 for FP4, and "
        "K / 16 or K / 32 for scales.",
        ToString(shape), layout.name, each, Describe(tensor), tensor.items());
  }
  shape.insert(shape.begin(), tensor.items() / each);
  return shape;
}

// The tensor with the layout that it is in now.
StoredTensor Current(const TensorFile& file, const std::string& name,
                     const RelayoutOptions& options) {
  StoredTensor stored = checkpoint::FindStored(file, name);
  const Layout* from = options.from;
  if (!options.shape && (from == nullptr || from == stored.layout) && stored.layout != nullptr)
    return stored;
  const Layout& blocked = FindLayout("blocked_128x4");
  if ((from == nullptr || from == &blocked) && PlaceSixDimensionalView(stored.tensor)) {
    const Shape& view = file.tensors.at(name).shape;
    const Shape padded = {view[5], 128 * view[2], 4 * view[4]};
    stored.tensor = BlockedBytesOfView(stored.tensor);
    stored.shape = options.shape ? ShapeBefore(stored.tensor, blocked, options.shape) : padded;
    stored.layout = &blocked;
  } else if (stored.tensor.rank() >= 2 || stored.tensor.items() > 1) {
    if (from == nullptr) from = stored.layout != nullptr ? stored.layout : &FindLayout("linear");
    stored.shape = ShapeBefore(stored.tensor, *from, options.shape);
    stored.layout = from->name == "linear" && !options.shape ? nullptr : from;
  }
  return stored;
}

// Whether a matrix in the layout is its bands of rows in that layout, one after the other.
bool Stacks(const Layout& layout) {
  return layout.digits.starts_with('r') && layout.digits.find('H') == std::string_view::npos;
}

// Works a few megabytes at a time where it can: on some matrices of a batch, or a band of one.
void Move(const StoredTensor& stored, const Layout& to, files::TensorWriter& file) {
  constexpr int64_t kPieceItems = 1 << 21;
  if (stored.tensor.items() <= kPieceItems || !stored.tensor.is_contiguous())
    return file.Append(stored.name, ToLayout(checkpoint::Linear(stored), to));
  const Layout& from = stored.layout != nullptr ? *stored.layout : FindLayout("linear");
  CheckStoredSize(stored.tensor, from, stored.shape);
  const int64_t rows = stored.shape.end()[-2];
  const int64_t columns = stored.shape.back();
  const int64_t matrices = ItemCount(stored.shape) / (rows * columns);
  const int64_t together = std::max<int64_t>(1, kPieceItems / (rows * columns));
  const int64_t tile = std::lcm(from.rows.of, to.rows.of);
  const int64_t band = together == 1 && Stacks(from) && Stacks(to)
                           ? std::max<int64_t>(1, kPieceItems / columns / tile) * tile
                           : rows;
  StoredTensor piece = stored;
  for (int64_t l = 0; l < matrices; l += together) {
    for (int64_t r = 0; r < rows; r += band) {
      piece.shape = {std::min(together, matrices - l), std::min(band, rows - r), columns};
      piece.tensor.shape = StoredShape(from, piece.shape);
      piece.tensor.strides = RowMajorStrides(piece.tensor.shape);
      file.Append(stored.name, ToLayout(checkpoint::Linear(piece), to));
      piece.tensor.data += piece.tensor.byte_count();
    }
  }
}

}  // namespace

Outcome RelayoutCheckpoint(const Checkpoint& source, const std::filesystem::path& output,
                           const RelayoutOptions& options, const Progress& progress) {
  if (!source.container->ggml_types.empty()) {
    Fail("{} holds ggml's blocks, which have no other layout. Use `fpemu convert` first.",
         source.path.string());
  }
  const checkpoint::OutputKind kind = checkpoint::KindOfOutput(source, output, nullptr, false);
  if (kind.folder) {
    Fail(
        "no loader takes a model whose tensors were moved to another layout. To get the tensors, "
        "name an output that ends in .safetensors.");
  }
  checkpoint::CheckpointWriter writer(source, output, kind);
  const Layout& to = options.to != nullptr ? *options.to : FindLayout("linear");
  std::vector<std::string> copied;
  bool had_layout = false;
  for (const auto& entry : source.container->tensors) {
    const std::string& name = entry.first;
    files::About(fmt::format("tensor \"{}\"", name), [&] {
      const StoredTensor stored = Current(*source.container, name, options);
      if (stored.shape.size() < 2) {
        copied.push_back(name);
        return writer.Copy(name);
      }
      had_layout |= stored.layout != nullptr;
      checkpoint::RecordLayout(writer.metadata(), name, &to, stored.shape);
      writer.Add(name, {{name, stored.tensor.dtype, StoredShape(to, stored.shape)}},
                 [stored, &to](files::TensorWriter& file) { Move(stored, to, file); });
    });
  }
  const size_t moved = source.container->tensors.size() - copied.size();
  if (moved == 0)
    Fail("{} has no matrix. For flat bytes, give --from and --shape.", source.path.string());
  if (!had_layout && options.from == nullptr && options.to == nullptr) {
    Fail("{} records no layout. Give --from, --to or both.", source.path.string());
  }
  Outcome outcome{fmt::format("moved {} to {}", Counted(moved, "tensor"), to.name)};
  if (!copied.empty()) outcome.done += ", copied " + FirstNames(copied);
  writer.Write({}, progress, outcome);
  return outcome;
}

}  // namespace fpemu
