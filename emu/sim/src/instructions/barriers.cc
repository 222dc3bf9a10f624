// Named barriers, the cluster's barrier, and mbarriers.
#include "machine/memory.h"

namespace fpemu::sim {
namespace {

Operation ClusterBarrierStep(Decoder& d) {
  d.Ignore({"release", "relaxed", "acquire", "aligned"});
  return [arrives = d.RequireOneOf({"arrive", "wait"}) == 0](Warp& warp, Lanes /*lanes*/) {
    if (!warp.Gather()) return;
    ClusterBarrier& barrier = warp.cluster().barrier();
    if (arrives) {
      warp.Release(barrier.arriving);
      warp.cluster_arrivals = barrier.phase + 1;
      ++barrier.arrived;
      warp.cluster().EndClusterPhaseIfComplete();
    } else if (warp.cluster_arrivals > barrier.phase) {
      warp.Retry();
    } else {
      warp.past().Learn(barrier.completed);
    }
  };
}

Operation NamedBarrierStep(Decoder& d) {
  if (d.Take("cluster")) return ClusterBarrierStep(d);
  d.Ignore({"cta", "aligned"});
  const bool waits = d.RequireOneOf({"sync", "arrive"}) == 0;
  if (d.Take("warp")) {
    return [members = d.In(0)](Warp& warp, Lanes lanes) {
      warp.Gather(warp.Steering(members, std::countr_zero(lanes)));
    };
  }
  return [waits, name = d.In(0), threads = d.operands() > 1 ? d.In(1) : d.names().Constant(0)](
             Warp& warp, Lanes lanes) {
    using enum Warp::AtBarrier;
    if (!warp.Gather()) return;
    if (warp.at_barrier == kNo) {
      const int lane = std::countr_zero(lanes);
      const uint32_t number = warp.Steering(name, lane);
      if (number >= warp.block().barriers.size())
        warp.Fail("out-of-bounds", fmt::format("names barrier {} of 16", number), lane);
      NamedBarrier& barrier = warp.block().barriers[number];
      warp.Release(barrier.clock);
      ++barrier.arrived;
      barrier.expected = warp.Steering(threads, lane) / kWarpSize;
      if (waits) barrier.waiting.push_back(&warp);
      warp.at_barrier = waits ? kWaiting : kReleased;
      warp.block().ReleaseIfComplete(barrier);
    }
    if (warp.at_barrier == kWaiting) return warp.Retry();
    warp.at_barrier = kNo;
  };
}

Operation WaitForPhase(Decoder& d, uint64_t window) {
  d.Take("parity");  // the state that an arrival returns is its phase, so it has the parity too
  return
      [out = d.Out(), address = d.AddressAt(1, window), parity = d.In(2)](Warp& warp, Lanes lanes) {
        const Mbarrier* barrier = nullptr;
        uint64_t place = 0;
        const Mbarrier* last = nullptr;  // that the warp has learnt from
        ForEachLane(lanes, [&](int lane) {
          const uint64_t at = warp.AddressIn(address, lane);
          if (barrier == nullptr || at != place) barrier = &Memory(warp, lane).MbarrierAt(at);
          place = at;
          const bool ended = ((barrier->phase ^ warp.Steering(parity, lane)) & 1) != 0;
          warp[out][lane] = ended ? 1 : 0;
          if (!ended) warp.Yield();
          if (ended && std::exchange(last, barrier) != barrier)
            warp.past().Learn(barrier->completed);
        });
        warp.Define(out, lanes);
      };
}

Operation Arrive(Decoder& d, uint64_t window, bool drops) {
  d.Take("noComplete");
  const bool expects = d.Take("expect_tx");
  const Slot count = d.operands() > 2 ? d.In(2) : d.names().Constant(1);
  return [=, out = d.Out(), address = d.AddressAt(1, window)](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) {
      Mbarrier& barrier = Memory(warp, lane).MbarrierAt(warp.AddressIn(address, lane));
      const int64_t number = warp.Steering(count, lane);
      warp[out][lane] = barrier.phase;
      warp.Release(barrier.arriving);
      if (drops) barrier.expected -= expects ? 1 : number;
      barrier.Update(expects ? 1 : number, expects ? number : 0);
    });
    warp.Define(out, lanes);
  };
}

Operation MbarrierStep(Decoder& d) {
  const uint64_t window = d.TakeSpace();
  d.TakeType();
  if (d.TakeOneOf({"try_wait", "test_wait"}) >= 0) return WaitForPhase(d, window);
  if (const int arrival = d.TakeOneOf({"arrive", "arrive_drop"}); arrival >= 0)
    return Arrive(d, window, arrival == 1);
  const int step = d.RequireOneOf({"init", "expect_tx", "complete_tx", "inval"});
  // Triton lets a tcgen05.commit arrive after mbarrier.inval, so the barrier stays as it is.
  if (step == 3) return [](Warp& /*warp*/, Lanes /*lanes*/) {};
  return [step, address = d.AddressAt(0, window), count = d.In(1)](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) {
      Mbarrier& barrier = Memory(warp, lane).MbarrierAt(warp.AddressIn(address, lane), step == 0);
      const int64_t number = warp.Steering(count, lane);
      if (step == 0) barrier = {.expected = number, .pending = number, .copies = barrier.copies};
      if (step != 0) barrier.Update(0, step == 1 ? number : -number);
      warp.cluster().NoteProgress();
    });
  };
}

constexpr Row kBarrierRows[] = {{"bar", NamedBarrierStep, true},
                                {"barrier", NamedBarrierStep, true},
                                {"mbarrier", MbarrierStep, true}};

}  // namespace

std::span<const Row> BarrierRows() { return kBarrierRows; }

}  // namespace fpemu::sim
