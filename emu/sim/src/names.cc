#include <algorithm>

#include "decoder.h"
#include "fpemu/formats/error.h"
#include "machine/cluster.h"

namespace fpemu::sim {
namespace {

struct SpecialRegister {
  std::string_view name;
  int64_t (*value)(const Warp& warp, int lane, int axis);
  bool by_lane = false;
};

// Those with three axes are also named as "%tid.x".
constexpr SpecialRegister kSpecialRegisters[] = {
    {"%tid", [](const Warp& warp, int lane, int axis) { return warp.ThreadIndex(lane)[axis]; },
     true},
    {"%ntid", [](const Warp& warp, int, int axis) { return warp.cluster().launch().block[axis]; }},
    {"%ctaid", [](const Warp& warp, int, int axis) { return warp.block().index[axis]; }},
    {"%nctaid", [](const Warp& warp, int, int axis) { return warp.cluster().launch().grid[axis]; }},
    {"%clusterid",
     [](const Warp& warp, int, int axis) {
       return warp.block().index[axis] / warp.cluster().shape()[axis];
     }},
    {"%nclusterid",
     [](const Warp& warp, int, int axis) {
       return warp.cluster().launch().grid[axis] / warp.cluster().shape()[axis];
     }},
    {"%cluster_ctaid",
     [](const Warp& warp, int, int axis) {
       return warp.block().index[axis] % warp.cluster().shape()[axis];
     }},
    {"%cluster_nctaid",
     [](const Warp& warp, int, int axis) { return warp.cluster().shape()[axis]; }},
    {"%is_explicit_cluster",
     [](const Warp& warp, int, int) { return int64_t{warp.cluster().size() > 1}; }},
    {"%smid",
     [](const Warp& warp, int, int) {
       const Cluster& cluster = warp.cluster();
       return (cluster.number() * cluster.size() + warp.block().rank) %
              cluster.launch().multiprocessors;
     }},
    {"%nsmid", [](const Warp& warp, int, int) { return warp.cluster().launch().multiprocessors; }},
    {"%dynamic_smem_size",
     [](const Warp& warp, int, int) { return warp.cluster().launch().shared_bytes; }},
    // Cooperative groups find the grid's barrier in these two.
    {"%envreg1",
     [](const Warp& warp, int, int) {
       return static_cast<int64_t>(warp.cluster().launch().grid_barrier >> 32);
     }},
    {"%envreg2",
     [](const Warp& warp, int, int) {
       return static_cast<int64_t>(Low(warp.cluster().launch().grid_barrier, 32));
     }},
    {"%cluster_ctarank", [](const Warp& warp, int, int) { return warp.block().rank; }},
    {"%cluster_nctarank", [](const Warp& warp, int, int) { return warp.cluster().size(); }},
    {"%warpid", [](const Warp& warp, int, int) { return warp.index(); }},
    {"%laneid", [](const Warp&, int lane, int) { return int64_t{lane}; }, true},
    {"%lanemask_eq", [](const Warp&, int lane, int) { return int64_t{1} << lane; }, true},
    {"%lanemask_lt", [](const Warp&, int lane, int) { return (int64_t{1} << lane) - 1; }, true},
    {"%lanemask_le", [](const Warp&, int lane, int) { return (int64_t{2} << lane) - 1; }, true},
    {"%lanemask_ge", [](const Warp&, int lane, int) { return -(int64_t{1} << lane); }, true},
    {"%lanemask_gt", [](const Warp&, int lane, int) { return -(int64_t{2} << lane); }, true},
    {"WARP_SZ", [](const Warp&, int, int) { return int64_t{kWarpSize}; }},
};

}  // namespace

Names::Names(Program& program, std::map<std::string, uint64_t> addresses)
    : program_(program), addresses_(std::move(addresses)) {
  const std::vector<Statement>& statements = program.source.statements;
  for (uint32_t i = 0; i < statements.size(); ++i) {
    for (const std::string& label : statements[i].labels) labels_[label] = i;
  }
  PlaceVariables();
}

void Names::PlaceVariables() {
  using enum Variable::Space;
  constexpr int64_t kMostBytes = int64_t{1} << 24;
  constexpr int64_t kMostLocalBytes = int64_t{1} << 19;  // each thread has them
  const auto place = [&](const Variable& variable, int64_t& end) {
    const int64_t start = CeilDiv(end, variable.alignment) * variable.alignment;
    end = start + variable.size;
    if (end > (variable.space == kLocal ? kMostLocalBytes : kMostBytes))
      Fail("the variable {} is too large to simulate", variable.name);
    return start;
  };
  int64_t constants = 0;
  Variable dynamic = {.space = kDynamicShared};  // every such array starts at the same place
  for (const Variable& variable : program_.source.variables) {
    if (variable.space == kShared) {
      shared_offsets_[variable.name] = place(variable, program_.static_shared_end);
    } else if (variable.space == kDynamicShared) {
      dynamic.alignment = std::max(dynamic.alignment, variable.alignment);
    } else if (variable.space == kLocal) {
      int64_t end = variable.offset;
      addresses_[variable.name] = kLocalWindow + place(variable, end);
      program_.local_bytes = std::max(program_.local_bytes, end);
    } else if (variable.space != kGlobal || !addresses_.contains(variable.name)) {
      const Parameter own = {place(variable, constants), variable.size};
      addresses_[variable.name] = kConstantWindow + own.offset;
      program_.constants.resize(constants);
      std::ranges::copy(variable.initial, program_.constants.begin() + own.offset);
      if (variable.space == kParameter) program_.parameters.push_back(own);
      if (variable.space == kConstant) program_.constant_variables[variable.name] = own;
    }
  }
  place(dynamic, program_.static_shared_end);
  for (const Variable& variable : program_.source.variables) {
    if (variable.space == kDynamicShared)
      shared_offsets_[variable.name] = program_.static_shared_end;
  }
}

Slot Names::Add(const std::string& key, Preset preset) {
  const auto [entry, is_new] = slots_.try_emplace(key, program_.slots);
  if (!is_new) return entry->second;
  preset.slot = program_.slots++;
  if (preset.value) program_.presets.push_back(std::move(preset));
  return entry->second;
}

Slot Names::Constant(uint64_t value) {
  return Add(std::to_string(value), {.value = [value](const Warp&, int) { return value; }});
}

Slot Names::SymbolSlot(const Term& term) {
  if (const auto variable = addresses_.find(term.name); variable != addresses_.end())
    return Constant(variable->second + term.number);
  if (const auto variable = shared_offsets_.find(term.name); variable != shared_offsets_.end()) {
    const uint64_t address = variable->second + term.number;
    return Add(fmt::format("shared {}", address), {.value = [address](const Warp& warp, int) {
                 return (warp.block().rank << kRankShift) + address;
               }});
  }
  const size_t dot = term.name.find('.');
  const std::string suffix = dot == std::string::npos ? ".x" : term.name.substr(dot);
  const int axis = suffix == ".x" ? 0 : suffix == ".y" ? 1 : suffix == ".z" ? 2 : -1;
  for (const SpecialRegister& special : kSpecialRegisters) {
    if (special.name != term.name.substr(0, dot) || axis < 0 || term.number != 0) continue;
    return Add(term.name, {0,
                           [value = special.value, axis](const Warp& warp, int lane) {
                             return value(warp, lane, axis);
                           },
                           special.by_lane});
  }
  Fail("{} is not declared, or is a special register that is not covered", term.name);
}

Slot Names::SlotOf(const Term& term) {
  using enum Term::Kind;
  if (term.kind == kInteger || term.kind == kReal) return Constant(term.number);
  if (term.kind == kSymbol) return SymbolSlot(term);
  if (term.kind == kList && term.parts.size() == 1) return SlotOf(term.parts[0]);
  if (term.kind != kRegister || term.number != 0) Fail("an operand is not a register or a number");
  return Add(term.name, {});
}

uint32_t Names::LabelOf(const Term& term) const {
  if (!labels_.contains(term.name)) Fail("there is no label \"{}\"", term.name);
  return labels_.at(term.name);
}

}  // namespace fpemu::sim
