// Branches, and the instructions that change no result.
#include "machine/cluster.h"

namespace fpemu::sim {
namespace {

Operation Branch(Decoder& d) {
  d.Take("uni");
  return [target = d.names().LabelOf(d.Operand(0))](Warp& warp, Lanes lanes) {
    warp.Jump(lanes, target);
  };
}

Operation BranchByIndex(Decoder& d) {
  d.Ignore({"idx", "uni"});
  const auto list = d.program().source.branch_targets.find(d.Operand(1).name);
  if (list == d.program().source.branch_targets.end())
    d.Refuse("its list of targets is not declared");
  std::vector<uint32_t> targets;
  for (const Term& label : list->second) targets.push_back(d.names().LabelOf(label));
  return [targets, index = d.In(0)](Warp& warp, Lanes lanes) {
    std::map<uint32_t, Lanes> by_target;
    ForEachLane(lanes, [&](int lane) {
      const uint32_t own = warp.Steering(index, lane);
      if (own >= targets.size())
        warp.Fail("out-of-bounds", fmt::format("takes branch {} of {}", own, targets.size()), lane);
      by_target[targets[own]] |= 1U << lane;
    });
    for (const auto& [target, some] : by_target) warp.Jump(some, target);
  };
}

Operation Exit(Decoder& d) {
  d.Take("uni");
  return [](Warp& warp, Lanes lanes) { warp.Exit(lanes); };
}

Operation Trap(Decoder& /*d*/) {
  return [](Warp& warp, Lanes lanes) {
    warp.Fail("assertion", "the kernel traps", std::countr_zero(lanes));
  };
}

Operation Sleep(Decoder& d) {
  d.TakeType();
  return [](Warp& warp, Lanes /*lanes*/) { warp.Yield(); };
}

// Working libraries leave out fences that the ISA asks for, so no check depends on one.
Operation NoEffect(Decoder& d) {
  d.TakeAll();
  return [](Warp& /*warp*/, Lanes /*lanes*/) {};
}

Operation MakeCachePolicy(Decoder& d) {
  d.TakeAll();
  return [out = d.Out()](Warp& warp, Lanes lanes) { warp.Define(out, lanes); };
}

constexpr Row kControlRows[] = {{"bra", Branch, true},        {"brx", BranchByIndex, true},
                                {"ret", Exit, true},          {"exit", Exit, true},
                                {"trap", Trap, true},         {"brkpt", Trap, true},
                                {"applypriority", NoEffect},  {"pmevent", NoEffect},
                                {"nanosleep", Sleep},         {"fence", NoEffect},
                                {"membar", NoEffect},         {"prefetch", NoEffect},
                                {"prefetchu", NoEffect},      {"setmaxnreg", NoEffect},
                                {"griddepcontrol", NoEffect}, {"createpolicy", MakeCachePolicy}};

}  // namespace

std::span<const Row> ControlRows() { return kControlRows; }

}  // namespace fpemu::sim
