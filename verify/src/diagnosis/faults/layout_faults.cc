// scale-layout and data-layout: the kernel finds an item at another address.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "diagnosis/fault.h"

namespace fpemu::diagnosis {
namespace {

// The matrix is written in one layout and read at the offsets of another.
struct Misreading {
  const Layout* written;
  Placement read;
  std::string text;  // completes a sentence that starts "B's scales"
  std::string fix;
  const Layout* described = nullptr;  // the layout to declare, if the kernel is right
  bool common = false;
};

bool IsCommon(const Layout& layout) {
  return layout.name == "linear" || layout.name == "transposed" || layout.name == "blocked_128x4" ||
         layout.name == "aiter_scale" || layout.name == "aiter_data_16x16";
}

std::vector<Misreading> Misreadings(const Stored& stored, LayoutUse use) {
  const Layout& own = *stored.layout;
  const Layout& linear = FindLayout("linear");
  const int64_t rows = stored.rows;
  const int64_t columns = stored.columns;
  const Placement right = Place(own, rows, columns);
  const auto with_pitch = [&](int64_t pitch) { return RowMajor(rows, pitch); };
  std::vector<const Layout*> layouts;
  for (const Layout& layout : Layouts()) {
    const bool suits = layout.use == LayoutUse::kAny ||
                       (layout.use == use && stored.matrix.tensor.item_bytes() == 1);
    if (suits && !layout.moves_bits && Fits(layout, rows, columns)) layouts.push_back(&layout);
  }
  std::stable_partition(layouts.begin(), layouts.end(),
                        [](const Layout* layout) { return IsCommon(*layout); });

  std::vector<Misreading> all;
  const auto add = [&](const Misreading& misreading) {
    all.push_back(misreading);
    // The kernel may know the true distance between batches.
    if (stored.batches == 1 || misreading.written != &own ||
        misreading.read.batch_stride == right.batch_stride)
      return;
    all.push_back(misreading);
    all.back().read.batch_stride = right.batch_stride;
    all.back().common = false;
  };
  for (const Layout* layout : layouts) {
    if (layout == &own) continue;
    add({&own, Place(*layout, rows, columns),
         fmt::format("are {}, but the kernel reads them as {}", own.name, layout->name),
         fmt::format(
             "Store them as {} (`fpemu relayout` does), or have the kernel index them as {}.",
             layout->name, own.name),
         layout, IsCommon(*layout)});
  }
  const int64_t own_pitch = Padded(own.columns, columns);
  for (const Layout* layout : layouts) {
    if (layout->use == LayoutUse::kAny || (&own != &linear && layout != &own)) continue;
    const int64_t pitch = Padded(layout->columns, columns);
    const std::string text = fmt::format(
        "go through the {} permutation once too often before the kernel reads them", layout->name);
    const std::string fix =
        "Remove the extra shuffle. A reload or a second wrapper often adds one.";
    add({layout, RowMajor(Padded(layout->rows, rows), pitch), text, fix, nullptr,
         IsCommon(*layout)});
    Placement unpadded = with_pitch(columns);
    unpadded.batch_stride = Place(*layout, rows, columns).batch_stride;
    add({layout, unpadded, text, fix});
  }
  if (own.use != LayoutUse::kAny) {
    add({&linear, right, fmt::format("are {}, and that permutation is undone twice", own.name),
         "Remove one of the two unshuffles."});
  }
  // A row or a stripe of tiles is taken to be shorter or longer than it is.
  const std::string pitch_fix =
      fmt::format("Step from row to row by the stored length, {}.", own_pitch);
  for (const int64_t multiple : {4, 8, 16}) {
    if (&own != &linear) break;
    const int64_t pitch = Padded({multiple}, columns);
    add({&own, with_pitch(pitch),
         fmt::format("have {} to a row, but the kernel steps by the padded length {}", columns,
                     pitch),
         pitch_fix, nullptr, multiple == 4});
  }
  for (const int64_t pitch :
       {columns, columns / own.columns.of * own.columns.of, Padded({8}, columns)}) {
    if (own.use == LayoutUse::kAny) break;
    Placement read = right;
    Mode& stripes = read.row.modes[read.row.rank - 1];
    if (stripes.stride % own_pitch != 0) break;
    stripes.stride = stripes.stride / own_pitch * pitch;
    add({&own, read,
         fmt::format("are padded to {} a row, but the kernel steps between stripes of tiles as if "
                     "there were {}",
                     own_pitch, pitch),
         pitch_fix});
  }
  if (stored.batches > 1) {
    for (const int64_t stride : {rows * columns, int64_t{0}}) {
      Placement read = right;
      read.batch_stride = stride;
      all.push_back({&own, read,
                     fmt::format("lie {} apart from batch to batch, but the kernel steps by {}",
                                 right.batch_stride, stride),
                     "Correct the batch stride; it includes padding.", nullptr, stride == 0});
    }
  }
  return all;
}

// Equal for two misreadings that fetch the same items.
std::vector<int64_t> Signature(const Stored& stored, const Misreading& misreading) {
  const Placement written = Place(*misreading.written, stored.rows, stored.columns);
  std::vector<int64_t> offsets;
  for (const Placement& placement : {written, misreading.read}) {
    for (int64_t i = 1; i < stored.rows; i *= 2) offsets.push_back(placement.row.Offset(i));
    for (int64_t i = 1; i < stored.columns; i *= 2) offsets.push_back(placement.column.Offset(i));
    offsets.push_back(placement.Offset(stored.batches - 1, stored.rows - 1, stored.columns - 1));
  }
  return offsets;
}

void AddFor(const Model& model, bool scales, Faults& faults) {
  const auto stored = [&](size_t operand) -> const Stored& {
    return scales ? model.operands[operand]->stored_scales : model.operands[operand]->stored_codes;
  };
  std::vector<std::vector<Misreading>> by_operand;
  for (size_t i = 0; i < model.operands.size(); ++i) {
    by_operand.push_back(
        stored(i).layout == nullptr
            ? std::vector<Misreading>{}
            : Misreadings(stored(i), scales ? LayoutUse::kScales : LayoutUse::kData));
  }
  for (const Target& target : Targets(model)) {
    const bool one_branch =
        model.problem.dual() && target.operands.size() == 1 && target.operands[0] > 0;
    std::set<std::vector<int64_t>> seen;
    const size_t last = target.operands.back();
    for (size_t index = 0; index < by_operand[last].size(); ++index) {
      const Misreading& lead = by_operand[last][index];
      if (one_branch && !lead.common) continue;
      Fault fault = {.aspects = target.Aspects(scales ? kScalesOfA : kCodesOfA),
                     .common = lead.common && !one_branch && target.title != "A and B"};
      std::vector<std::pair<size_t, RowSource>> sources;
      std::vector<int64_t> signature;
      Metadata changes;
      bool harmless = false;
      for (const size_t operand : target.operands) {
        // The same mistake, at this operand's size.
        const std::vector<Misreading>& own = by_operand[operand];
        const auto same = index < own.size() && own[index].text == lead.text
                              ? own.begin() + static_cast<int64_t>(index)
                              : std::ranges::find(own, lead.text, &Misreading::text);
        if (same == own.end()) break;
        const Stored& held = stored(operand);
        const std::vector<int64_t> offsets = Signature(held, *same);
        harmless |= std::equal(offsets.begin(), offsets.begin() + std::ssize(offsets) / 2,
                               offsets.begin() + std::ssize(offsets) / 2);
        signature.insert(signature.end(), offsets.begin(), offsets.end());
        sources.emplace_back(operand, held.Read(*same->written, same->read));
        // No setting overrides the 6-D view.
        if (same->described != nullptr && !one_branch &&
            !PlaceSixDimensionalView(held.matrix.tensor))
          changes[held.name.substr(0, held.name.find_first_of("12")) + "_layout"] =
              same->described->name;
      }
      if (sources.size() < target.operands.size() || harmless || !seen.insert(signature).second)
        continue;
      fault.causes = ForOperands(
          model, target, scales ? "sf" : "",
          {.id = scales ? "scale-layout" : "data-layout",
           .text = fmt::format("{{}}'s {} {}.", scales ? "scales" : "values", lead.text),
           .fix = lead.fix});
      fault.redescription = changes;
      fault.apply = [sources, scales](Model& changed) {
        for (const auto& [operand, source] : sources)
          (scales ? changed.Edit(operand).scales : changed.Edit(operand).codes) = source;
      };
      faults.push_back(fault);
    }
  }
}

}  // namespace

void AddLayoutFaults(const Model& model, Faults& faults) {
  AddFor(model, true, faults);
  AddFor(model, false, faults);
}

}  // namespace fpemu::diagnosis
