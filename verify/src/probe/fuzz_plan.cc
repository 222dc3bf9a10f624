#include "probe/fuzz_plan.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "fpemu/formats/error.h"

namespace fpemu::probe {

FuzzPlan::FuzzPlan(const CallMaker& maker, const FuzzOptions& options, bool with_alpha)
    : maker_(maker),
      options_(options),
      with_alpha_(with_alpha),
      multiples_(maker.Multiples(options.multiples.has_value())) {
  for (int i = 0; i < 3; ++i) {
    const int64_t own = options.multiples ? (*options.multiples)[i] : 1;
    if (own < 1 || options.largest[i] < 1) Fail("sizes and their multiples must be at least 1");
    multiples_[i] = std::lcm(multiples_[i], own);
  }
}

// Mostly next to a power of two or three times one, where tiles end.
int64_t FuzzPlan::DrawSize(int dimension, Random& random) const {
  const int64_t multiple = multiples_[dimension];
  const int64_t most = std::clamp<int64_t>(options_.largest[dimension] / multiple, 1, 1 << 30);
  int64_t count = 1 + random.Below(static_cast<int>(most));
  if (random.Below(3) != 0) {
    const int64_t edge = int64_t{random.Below(3) == 0 ? 3 : 1} << random.Below(BitWidth(most));
    count = edge + random.Below(3) - 1;
  }
  return std::clamp<int64_t>(count, 1, most) * multiple;
}

Attempt FuzzPlan::Draw(int trial) const {
  Random random(options_.seed, trial);
  Attempt attempt = {.flavour = &kFlavours[trial % std::size(kFlavours)],
                     .seed = random.Next(),
                     .poisoned = options_.poison};
  const bool grouped = maker_.preset().grouped();
  const bool batched = maker_.settings().Has(key::kBatchAxis) && !grouped;
  for (int group = grouped ? 1 + random.Below(4) : 1; group > 0; --group) {
    Shape& sizes = attempt.sizes.emplace_back(4, batched ? 1 + random.Below(3) : 1);
    for (int i = 0; i < 3; ++i) sizes[i] = DrawSize(i, random);
    const Op op = maker_.settings().Get(key::kOp).value_or(Op::kGemm);
    if (op == Op::kMoe || maker_.is_stacked()) sizes[3] = 1 + random.Below(8);
    if (op != Op::kMoe && op != Op::kGemm) sizes[2] = 1;
    if (const auto n = maker_.settings().Get(key::kN))
      sizes[1] = (*n + multiples_[1] - 1) / multiples_[1] * multiples_[1];
    // The other flavours differ only in block scales that these inputs do not have.
    if ((maker_.is_layer() || maker_.is_stacked()) && attempt.flavour->ue4m3[0].count != 0)
      attempt.flavour = &kFlavours[trial % 2];
    if (options_.shapes.empty()) continue;
    // Each shape in turn, with each flavour in turn.
    const size_t count = options_.shapes.size();
    const FuzzOptions::Sizes& listed = options_.shapes[(trial + group - 1) % count];
    sizes = {listed[0], std::max(listed[1], maker_.settings().Has(key::kN) ? sizes[1] : 0),
             listed[2], sizes[3]};
    attempt.flavour = &kFlavours[trial / count % std::size(kFlavours)];
  }
  return attempt;
}

TensorMap FuzzPlan::Inputs(const Attempt& attempt, size_t group) const {
  const Flavour& flavour = *attempt.flavour;
  TensorMap tensors =
      maker_.Generated(attempt.sizes[group], std::string(flavour.profile), attempt.seed + group);
  if (maker_.is_layer() || maker_.is_stacked()) return tensors;
  const BlockFormat a = maker_.FormatOf("a");
  const BlockFormat b = maker_.FormatOf("b");
  const bool alike = a.scaled() && b.scaled() && a.scale == b.scale;
  Random random(attempt.seed, group);
  const bool a_first = random.Below(2) == 0;
  const float alpha = 0.01F + static_cast<float>(random.Uniform());
  for (auto& [role, tensor] : tensors) {
    if (!role.starts_with("sf") || tensor.item_bytes() > 1 || flavour.ue4m3[0].count == 0) continue;
    const bool e8m0 = (role == "sfa" ? a : b).scale == kE8M0;
    if (e8m0 && !alike) continue;  // nothing would bring the product back into range
    const CodeRange codes =
        (e8m0 ? flavour.e8m0 : flavour.ue4m3)[alike && (role == "sfa") != a_first];
    tensor = Refilled(tensor, [&](int64_t) { return codes.first + random.Below(codes.count); });
  }
  if (with_alpha_) tensors["alpha"] = CopyTensor(DType::kF32, {}, std::vector{alpha});
  return tensors;
}

Attempt FuzzPlan::Telling(Attempt attempt, const TellingInput& inputs) const {
  ++attempt.seed;
  attempt.flavour = std::ranges::find(kFlavours, inputs.profile, &Flavour::profile);
  const FuzzOptions::Sizes wanted = {inputs.m, inputs.n, inputs.k};
  // The sizes of a layer's report are not those of its call.
  for (size_t i = 0;
       i < wanted.size() && options_.shapes.empty() && !inputs.tried && !maker_.is_layer(); ++i) {
    for (Shape& sizes : attempt.sizes) {
      const int64_t most = std::max(options_.largest[i] / multiples_[i] * multiples_[i], sizes[i]);
      sizes[i] = std::min(CeilDiv(wanted[i], multiples_[i]) * multiples_[i], most);
    }
  }
  return attempt;
}

std::vector<Attempt> FuzzPlan::Smaller(const Attempt& attempt) const {
  std::vector<Attempt> smaller;
  for (size_t group = 0; group < attempt.sizes.size(); ++group) {
    const Shape& sizes = attempt.sizes[group];
    if (attempt.sizes.size() > 1) {
      std::vector<Shape>& rest = smaller.emplace_back(attempt).sizes;
      rest.erase(rest.begin() + static_cast<int64_t>(group));
    }
    if (sizes[3] > 1) --smaller.emplace_back(attempt).sizes[group][3];
    for (const auto& [m, n, k] : options_.shapes) {
      if (m * n * k < sizes[0] * sizes[1] * sizes[2] && !maker_.settings().Has(key::kN))
        smaller.emplace_back(attempt).sizes[group] = {m, n, k, sizes[3]};
    }
    for (int i = 2; i >= 0 && options_.shapes.empty(); --i) {
      if (i == 1 && maker_.settings().Has(key::kN)) continue;
      // Taking a power of two away keeps the size as ragged as it was.
      const int64_t count = sizes[i] / multiples_[i];
      std::set<int64_t> counts = {1, count / 2};
      for (int64_t step = 1; step < count; step *= 2) counts.insert(count - step);
      for (const int64_t less : counts) {
        if (less > 0 && less < count)
          smaller.emplace_back(attempt).sizes[group][i] = less * multiples_[i];
      }
    }
  }
  return smaller;
}

}  // namespace fpemu::probe
