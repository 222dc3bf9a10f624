#include "quantizer/layout_guess.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace fpemu::quantizer {
namespace {

// Bytes from all over the matrix, at no regular distance, so that no tile size can hide from them.
std::vector<uint8_t> SampleOf(const Tensor& bytes) {
  constexpr uint64_t kSampled = 4096;
  const std::span<const uint8_t> all = bytes.bytes();
  if (all.size() <= kSampled) return {all.begin(), all.end()};
  std::vector<uint8_t> sample(kSampled);
  for (uint64_t i = 0; i < kSampled; ++i)
    sample[i] = all[(i * 0x9E3779B97F4A7C15 >> 8) % all.size()];
  return sample;
}

int64_t Agreement(std::span<const uint8_t> a, std::span<const uint8_t> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), int64_t{0}, std::plus(),
                               std::equal_to());
}

// Scale bytes are logarithms, so another global scale moves them all by nearly the same amount.
int64_t AgreementUpToFactor(std::span<const uint8_t> a, std::span<const uint8_t> b) {
  std::array<int64_t, 257> steps{};
  for (size_t i = 0; i < a.size(); ++i) ++steps[static_cast<uint8_t>(a[i] - b[i] + 128)];
  int64_t best = 0;
  for (int step = 0; step < 256; ++step) {
    best = std::max(best, steps[step] + steps[step + 1] + std::max(steps[step], steps[step + 1]));
  }
  return best;
}

}  // namespace

LayoutGuess::LayoutGuess(const Tensor& stored, const Shape& shape, LayoutUse use,
                         const Layout* declared)
    : use_(use), columns_(shape.back()) {
  const bool is_view = stored.item_bytes() == 1 && PlaceSixDimensionalView(stored);
  const Tensor bytes =
      Reinterpret(is_view ? BlockedBytesOfView(stored) : stored, DType::kU8, {stored.byte_count()});
  const Shape stacked = {ItemCount(shape) / shape.back(), shape.back()};
  for (const Layout& layout : Layouts()) {
    if (declared ? &layout != declared : layout.use != use && layout.use != LayoutUse::kAny)
      continue;
    // A batch is laid out matrix by matrix, or as one tall matrix.
    for (const Shape& as :
         shape.size() > 2 ? std::vector{shape, stacked} : std::vector<Shape>{stacked}) {
      if (!Fits(layout, as.end()[-2], as.back()) ||
          ItemCount(StoredShape(layout, as)) != bytes.items())
        continue;
      Add(std::string(layout.name), [=, &layout] { return FromLayout(bytes, layout, as); });
      Shape padded = as;
      padded.back() = Padded(layout.columns, columns_);
      if (layout.fill && padded != as)
        readings_.back().read_padded = [=, &layout] { return FromLayout(bytes, layout, padded); };
    }
  }
  // TransformerEngine pads its scales to whole tiles, and swizzles them only later.
  if (use == LayoutUse::kScales && (!declared || declared->name == "linear") &&
      stored.rank() == 2 && stored.item_bytes() == 1 && stored.shape != stacked &&
      stored.shape[0] >= stacked[0] && stored.shape[1] >= stacked[1] &&
      stored.shape[1] < stacked[1] + 8) {
    Tensor corner = stored;
    corner.shape = stacked;
    Add("linear, padded", [corner] { return Contiguous(corner); });
  }
}

void LayoutGuess::Add(std::string name, std::function<Tensor()> read) {
  std::vector<uint8_t> sample = SampleOf(read());
  readings_.push_back({std::move(name), std::move(read), std::move(sample)});
}

const Tensor& LayoutGuess::Bytes(size_t reading) {
  std::optional<Tensor>& bytes = readings_[reading].bytes;
  if (!bytes) bytes = readings_[reading].read();
  return *bytes;
}

size_t LayoutGuess::Closest(const Tensor& expected) {
  const std::vector<uint8_t> sample = SampleOf(expected);
  std::vector<int64_t> scores;
  scores.reserve(readings_.size());
  const auto score = use_ == LayoutUse::kScales ? AgreementUpToFactor : Agreement;
  for (const Reading& reading : readings_) scores.push_back(score(reading.sample, sample));
  const int64_t top = std::ranges::max(scores);
  // Nearly constant bytes can tie on the sample.
  if (std::ranges::count(scores, top) > 1) {
    for (size_t i = 0; i < scores.size(); ++i) {
      scores[i] = scores[i] == top ? Agreement(Bytes(i).bytes(), expected.bytes()) : -1;
    }
  }
  return std::ranges::max_element(scores) - scores.begin();
}

std::vector<uint8_t> LayoutGuess::PaddingAlongK(size_t reading) const {
  std::vector<uint8_t> padding;
  if (!readings_[reading].read_padded) return padding;
  const Tensor padded = readings_[reading].read_padded();
  for (int64_t first = 0, length = padded.shape.back(); first < padded.items(); first += length)
    padding.insert(padding.end(), padded.data + first + columns_, padded.data + first + length);
  return padding;
}

std::vector<std::string> LayoutGuess::Names(size_t reading) {
  std::vector<std::string> names;
  for (size_t i = 0; i < readings_.size(); ++i) {
    if (readings_[i].sample == readings_[reading].sample &&
        (names.empty() || names.back() != readings_[i].name) &&
        std::ranges::equal(Bytes(i).bytes(), Bytes(reading).bytes())) {
      names.push_back(readings_[i].name);
    }
  }
  return names;
}

}  // namespace fpemu::quantizer
