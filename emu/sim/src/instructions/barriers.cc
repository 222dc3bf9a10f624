// Named barriers, the cluster's barrier, mbarriers, and taking over the work of other clusters.
#include <algorithm>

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

// What bar.red adds to a barrier: each thread has a vote, and all learn the result.
class Ballot {
 public:
  explicit Ballot(Decoder& d) : mode_(d.RequireOneOf({"popc", "and", "or"})), out_(d.Out()) {
    d.TakeType();
    Term vote = d.Operand(d.operands() - 1);
    flip_ = std::exchange(vote.negated, false) ? kAllLanes : 0;
    vote_ = d.In(vote);
  }

  void Cast(Warp& warp, Lanes lanes, Warp::Votes& votes) const {
    warp.RequireDefined(warp.TaintOf(vote_), lanes, "a vote");
    votes.all += std::popcount(lanes);
    votes.ayes += std::popcount((LanesWhere(warp[vote_]) ^ flip_) & lanes);
  }

  void Count(Warp& warp, Lanes lanes) const {
    const auto [all, ayes] = warp.votes;
    const int64_t result = std::array<int64_t, 3>{ayes, ayes == all, ayes > 0}[mode_];
    ForEachLane(lanes, [&](int lane) { warp[out_][lane] = result; });
    warp.Define(out_, lanes);
  }

 private:
  int mode_;
  Slot out_;
  Slot vote_ = 0;
  Lanes flip_ = 0;
};

Operation NamedBarrierStep(Decoder& d) {
  if (d.Take("cluster")) return ClusterBarrierStep(d);
  d.Ignore({"cta", "aligned"});
  const int step = d.RequireOneOf({"sync", "arrive", "red"});
  if (d.Take("warp")) {
    return [members = d.In(0)](Warp& warp, Lanes lanes) {
      warp.Gather(warp.Steering(members, std::countr_zero(lanes)));
    };
  }
  const std::optional<Ballot> ballot = step == 2 ? std::optional(Ballot(d)) : std::nullopt;
  const size_t first = ballot ? 1 : 0;
  return [waits = step != 1, ballot, name = d.In(first),
          threads = d.operands() > (ballot ? 3 : 1) ? d.In(first + 1) : d.names().Constant(0)](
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
      if (ballot) ballot->Cast(warp, lanes, barrier.votes);
      barrier.expected = warp.Steering(threads, lane) / kWarpSize;
      if (waits) barrier.waiting.push_back(&warp);
      warp.at_barrier = waits ? kWaiting : kReleased;
      warp.block().ReleaseIfComplete(barrier);
    }
    if (warp.at_barrier == kWaiting) return warp.Retry();
    warp.at_barrier = kNo;
    if (ballot) ballot->Count(warp, lanes);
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
      // The ISA makes complete_tx relaxed, but CUTLASS publishes a store with it.
      if (step == 2) warp.Release(barrier.arriving);
      if (step != 0) barrier.Update(0, step == 1 ? number : -number);
      warp.cluster().NoteProgress();
    });
  };
}

// The answer is opaque. Ours is the first block's x, y and z, and whether a cluster was cancelled.
Operation TryCancel(Decoder& d) {
  d.Ignore({"async", "mbarrier::complete_tx::bytes"});
  d.program().takes_over_clusters = true;
  const uint64_t window = d.TakeSpace();
  return [to_all = d.Take("multicast::cluster::all"), to = d.AddressAt(0, window),
          signal = d.AddressAt(1, window)](Warp& warp, Lanes lanes) {
    ForEachLane(lanes, [&](int lane) {
      Cluster& cluster = warp.cluster();
      const std::optional<int64_t> number = cluster.TakeWaiting();
      const Dim3 corner = cluster.grid().CornerOf(number.value_or(0));
      std::array<uint32_t, 4> answer = {0, 0, 0, number.has_value()};
      std::ranges::copy(corner, answer.begin());
      ForEachLane(to_all ? (1U << cluster.size()) - 1 : 1U << warp.block().rank, [&](int rank) {
        Memory(warp, lane)
            .Signal(InBlock(warp.AddressIn(signal, lane), rank), [&](const Memory& memory) {
              memory.RequireAligned(warp.AddressIn(to, lane), sizeof(answer));
              memory.Write(InBlock(warp.AddressIn(to, lane), rank), sizeof(answer), answer.data());
              return int64_t{sizeof(answer)};
            });
      });
    });
  };
}

Operation ControlLaunch(Decoder& d) {
  d.NeedCapability(d.program().capability >= 100);
  const int step = d.RequireOneOf({"try_cancel", "query_cancel"});
  d.Ignore({"b64", "b32", "pred", "v4"});
  if (step == 0) return TryCancel(d);
  const size_t first = d.RequireOneOf({"get_first_ctaid::x", "get_first_ctaid::y",
                                       "get_first_ctaid::z", "is_canceled", "get_first_ctaid"}) %
                       4;
  const std::vector<Slot> outs = d.Outs(0);
  if (first + outs.size() > 4) d.Refuse("it has too many results");
  return [=, answer = d.Ins(d.Operand(1), 2)](Warp& warp, Lanes lanes) {
    for (size_t i = first; i < first + outs.size(); ++i) {
      const Slot out = outs[i - first];
      ForEachLane(lanes,
                  [&](int lane) { warp[out][lane] = warp[answer[i / 2]][lane] >> i % 2 * 32; });
      warp.Define(out, lanes, warp.TaintOf(answer[i / 2]));
    }
  };
}

constexpr Row kBarrierRows[] = {{"clusterlaunchcontrol", ControlLaunch, true},
                                {"bar", NamedBarrierStep, true},
                                {"barrier", NamedBarrierStep, true},
                                {"mbarrier", MbarrierStep, true}};

}  // namespace

std::span<const Row> BarrierRows() { return kBarrierRows; }

}  // namespace fpemu::sim
