// Each planted fault has a right twin, which differs from it by one piece of text.
#include <omp.h>

#include <random>

#include "fpemu/formats/error.h"
#include "harness.h"
#include "testing.h"

namespace fpemu::sim {
namespace {

struct Planted {
  std::string right;
  std::string piece;
  std::string wrong;  // in place of `piece`
  std::string id;
  int line;
  std::string words;
};

// Each thread reads the word of a thread in the other warp, and then writes its own again.
const std::string kExchange = R"(ld.global.u32 %r0, [%in];
st.shared.u32 [%shared], %r0;
bar.sync 0; /* filled */
xor.b32 %r1, %t, 32; mad.lo.u32 %r1, %r1, 4, %base; ld.shared.u32 %r2, [%r1];
bar.sync 0; /* read */
st.shared.u32 [%shared], %t;
st.global.u32 [%out], %r2;)";

const std::string kAsyncCopy = R"(cp.async.ca.shared.global [%shared], [%in], 4;
cp.async.commit_group;
cp.async.wait_group 0;
ld.shared.u32 %r0, [%shared];
st.global.u32 [%out], %r0;)";

const std::string kBulkCopy =
    R"(setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%base+1024], 1;
bar.sync 0;
@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%base+1024], 256;
@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%base], [%in], 256, [%base+1024];
wait: mbarrier.try_wait.parity.shared.b64 %p1, [%base+1024], 0; @!%p1 bra wait;
ld.shared.u32 %r0, [%shared]; bar.sync 1;
@%p0 cp.async.bulk.global.shared::cta.bulk_group [%out], [%base], 256; cp.async.bulk.commit_group;
cp.async.bulk.wait_group.read 0; bar.sync 2;
st.shared.u32 [%shared], %t;)";

const std::string kTensorMemory =
    R"(setp.lt.u32 %p0, %t, 32; @%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%base], 32;
bar.sync 0; ld.shared.u32 %r1, [%base]; and.b32 %r2, %t, 32; mad.lo.u32 %r1, %r2, 65536, %r1;
tcgen05.st.sync.aligned.32x32b.x1.b32 [%r1+31], {%t};
tcgen05.wait::st.sync.aligned;
tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r0}, [%r1 + 31]; tcgen05.wait::ld.sync.aligned;
st.global.u32 [%out], %r0;)";

// Wide accesses share one history for their four words, and narrow ones split it.
const std::string kWide =
    R"(mad.lo.u32 %r0, %t, 16, %base; st.shared.v4.u32 [%r0], {%t, %t, %t, %t};
bar.sync 0; /* filled */ xor.b32 %r1, %t, 32; mad.lo.u32 %r1, %r1, 16, %base;
ld.shared.v4.u32 {%r2, %r3, %r4, %r5}, [%r1];
bar.sync 0; /* wide */ st.shared.u8 [%r0+13], %r2;
bar.sync 0; /* narrow */ st.shared.v4.u32 [%r1], {%r0, %r0, %r0, %r0};
bar.sync 0; /* joined */ ld.shared.v4.u32 {%r2, %r3, %r4, %r5}, [%r0];
bar.sync 0; /* read */ st.shared.v4.u32 [%r1], {%t, %t, %t, %t};
setp.lt.u32 %p0, %r5, 8192; @%p0 bra fine;
{ .param .b64 x; st.param.b64 [x], %in; call.uni __assertfail, (x); }
fine: st.global.u32 [%out], %r5;)";

// The second warp waits for the first one's flag, and then both count themselves.
const std::string kFlag =
    R"(st.shared.v2.u32 [%base+1024], {0, 0}; bar.sync 0; /* cleared */ setp.lt.u32 %p0, %t, 32; @%p0 bra fill;
spin: ld.volatile.shared.u32 %r0, [%base+1024]; setp.eq.u32 %p1, %r0, 0; @%p1 bra spin;
ld.shared.u32 %r1, [%shared+-128]; bra count;
fill: st.shared.u32 [%shared], %t; /* filled */ st.volatile.shared.u32 [%base+1024], 1;
count: red.shared.add.u32 [%base+1028], 1;
bar.sync 0; /* counted */ ld.shared.u32 %r2, [%base+1028]; st.global.u32 [%out], %r2;)";

const std::string kProduct =
    R"(ld.global.u32 %r0, [%in]; mov.b32 %r1, %r0; mov.b32 %r2, 0; mov.b32 %r3, 0;
mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r2, %r3}, {%r0, %r0}, {%r0}, {%r2, %r3};
mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r2, %r3}, {%r0, %r0}, {%r1}, {%r2, %r3};
st.global.u32 [%out], %r3;)";

const std::string kLoop = R"(mov.u32 %r0, 0;
again: add.u32 %r0, %r0, 2; setp.ne.u32 %p0, %r0, 64; @%p0 bra again;
st.global.u32 [%out], %r0;)";

TEST_CASE("planted faults are reported at their line, and their twins pass") {
  const std::vector<Planted> faults = {
      {kExchange, "[%in]", "[%in+4]", "out-of-bounds", 1, "byte 256 of \"in\", which has 256"},
      {kExchange, "[%in]", "[%in+-4]", "out-of-bounds", 1, "byte -4 of \"in\""},
      {kExchange, "[%in]", "[0]", "out-of-bounds", 1, "no tensor"},
      {kExchange, "[%out]", "[%out+256]", "out-of-bounds", 7,
       "writes 4 bytes at byte 256 of \"out\""},
      {kExchange, "[%shared], %r0", "[%shared+4000], %r0", "out-of-bounds", 2, "which has 4096"},
      {kExchange, "[%in]", "[%in+2]", "misaligned", 1, "\"in\" is no multiple of 4"},
      {kExchange, "u32 %r2, [%r1]", "v2.u32 {%r2, %r3}, [%r1]", "misaligned", 4, "shared memory"},
      {kExchange, "bar.sync 0; /* filled */", "", "race", 2, "k.cu:4"},
      {kExchange, "bar.sync 0; /* read */", "", "race", 4, "k.cu:6"},
      {kExchange, "[%shared], %r0", "[%base], %r0", "race", 2, "written by warp 0"},
      {kExchange, "[%r1]", "[%r1+256]", "uninitialized", 7, "k.cu:4"},
      {kExchange, "ld.global.u32 %r0, [%in];", "", "uninitialized", 7, "\"out\""},
      {kExchange, "xor.b32 %r1, %t, 32", "xor.b32 %r1, %r9, 32", "uninitialized", 4, "an address"},
      {kExchange, "bar.sync 0; /* read */", "bar.sync 0, 96;", "deadlock", 5, "Warps 0, 1"},
      {kExchange, "bar.sync 0; /* read */", "shr.u32 %r5, %t, 5; bar.sync %r5;", "deadlock", 5,
       "no warp can go on"},
      {kAsyncCopy, "cp.async.wait_group 0;", "", "race", 4, "asynchronous copies"},
      {kAsyncCopy, "wait_group 0", "wait_group 1", "race", 4, "k.cu:1"},
      {kAsyncCopy, "cp.async.commit_group;", "", "race", 4, "k.cu:1"},
      {kAsyncCopy, "[%in], 4", "[%in], 8", "misaligned", 1, "multiple of 8"},
      {kBulkCopy, "@!%p1 bra wait;", "", "race", 6, "bulk copy"},
      {kBulkCopy, "[%base+1024], 0;", "[%base+1024], 1;", "race", 4, "k.cu:6"},
      {kBulkCopy, "[%base+1024], 256;", "[%base+1024], 512;", "deadlock", 5, "try_wait"},
      {kBulkCopy, "[%base+1024], 1;", "[%base+1024], 2;", "deadlock", 5, "try_wait"},
      {kBulkCopy, "init.shared.b64 [%base+1024]", "init.shared.b64 [%base+1032]", "uninitialized",
       5, "mbarrier.init"},
      {kBulkCopy, "[%base], [%in], 256", "[%base], [%in+16], 256", "out-of-bounds", 4, "\"in\""},
      {kBulkCopy, "cp.async.bulk.wait_group.read 0;", "", "race", 9, "bulk stores"},
      {kBulkCopy, "[%out], [%base], 256", "[%out], [%base+16], 256", "uninitialized", 7,
       "byte 240 of \"out\""},
      {kTensorMemory, "tcgen05.wait::st.sync.aligned;", "", "race", 5, "tensor memory"},
      {kTensorMemory, "[%r1+31]", "[%r1+32]", "out-of-bounds", 3, "not all allocated"},
      {kTensorMemory, "%r2, 65536", "%r2, 131072", "out-of-bounds", 3, "cannot reach"},
      {kTensorMemory, "[%r1 + 31]", "[%r1 + 30]", "uninitialized", 6, "k.cu:5"},
      {kWide, "bar.sync 0; /* filled */", "", "race", 1, "k.cu:3"},
      {kWide, "bar.sync 0; /* wide */", "", "race", 3, "k.cu:4"},
      {kWide, "bar.sync 0; /* narrow */", "", "race", 4, "k.cu:5"},
      {kWide, "bar.sync 0; /* joined */", "", "race", 5, "k.cu:6"},
      {kWide, "bar.sync 0; /* read */", "", "race", 6, "k.cu:7"},
      {kWide, "%r5}, [%r0]", "%r5}, [%r0+1024]", "uninitialized", 8, "k.cu:6"},
      {kWide, "%r5}, [%r0]", "%r5}, [%r0+4080]", "out-of-bounds", 6, "which has 4096"},
      {kWide, "%r5, 8192", "%r5, 2032", "assertion", 9, "false"},
      {kFlag, "[%base+1024], 1;", "[%base+1024], 0;", "deadlock", 2, "no warp can go on"},
      {kFlag, "@%p1 bra spin;", "", "race", 4, "k.cu:3"},
      {kFlag, "bar.sync 0; /* counted */", "", "race", 5, "k.cu:6"},
      {kProduct, "mov.b32 %r1, %r0;", "", "uninitialized", 4, "k.cu:3"},
      {kProduct, "mov.b32 %r3, 0;", "", "uninitialized", 4, "never written"},
      {kLoop, "%r0, 64", "%r0, 63", "deadlock", 2, "endless loop"},
      {kLoop, "mov.u32 %r0, 0;", "", "uninitialized", 2, "a condition"},
  };
  for (const Planted& planted : faults) {
    INFO(planted.piece, " -> ", planted.wrong);
    CHECK(!Bench().Run(planted.right).fault);
    std::string body = planted.right;
    body.replace(body.find(planted.piece), planted.piece.size(), planted.wrong);
    const Fault fault = Bench().Run(body).fault.value_or(Fault());
    INFO(ToText(fault));
    CHECK(fault.id == planted.id);
    CHECK(fault.line == planted.line);
    CHECK(fault.text.find(planted.words) != std::string::npos);
  }
}

TEST_CASE("what working libraries do against the ISA's letter is no fault") {
  for (const char* body : {"st.shared.u32 [%base], 7; bar.sync 0; ld.shared.u32 %r0, [%base]; "
                           "st.global.u32 [%out], %r0;",
                           "setp.eq.u32 %p0, %t, 0; @%p0 ld.global.u32 %r0, [%in]; add.u32 %r1, "
                           "%r0, 1; @%p0 st.global.u32 [%out], %r1;",
                           "ld.shared.u32 %r0, [%shared]; setp.eq.u32 %p0, %t, %t; selp.b32 %r1, "
                           "1, %r0, %p0; st.global.u32 [%out], %r1;",
                           // Two warps write neighbouring bytes of the same words.
                           "shr.u32 %r0, %t, 5; and.b32 %r1, %t, 31; mad.lo.u32 %r1, %r1, 4, %r0; "
                           "add.u32 %r1, %r1, %base; st.shared.u8 [%r1], %t;"}) {
    CHECK_MESSAGE(!Bench().Run(body).fault, std::string(body));
  }
}

TEST_CASE("the fault and the result do not depend on the number of threads") {
  const int threads = omp_get_max_threads();
  for (const int count : {1, 2, 3}) {
    omp_set_num_threads(count);
    Bench bench;
    bench.launch.grid = {40, 1, 1};
    const std::optional<Fault> fault =
        bench
            .Run(
                "mov.u32 %r0, %ctaid.x; setp.ge.u32 %p0, %r0, 17; @%p0 ld.global.u32 %r1, [%in+4];")
            .fault;
    CHECK(fault.value_or(Fault()).block == Dim3{17, 0, 0});
    CHECK(fault.value_or(Fault()).thread == Dim3{63, 0, 0});
    bench.Run(
        "mov.u32 %r0, %ctaid.x; atom.global.exch.b32 %r1, [%out], %r0; mad.lo.u32 %r1, %r1, %r0, "
        "0; red.global.add.u32 [%in], %r1;");
    CHECK(bench.in[0] == 100 + 38 * 39 * 40 / 3);
  }
  omp_set_num_threads(threads);
}

TEST_CASE("a warp that names the first lanes of tensor memory gets its own") {
  for (const char* wrong : {"%r2, 0, %r1", "%r2, 65536, %r1; add.u32 %r1, %r1, 0x40000000"}) {
    std::string body = kTensorMemory;
    Bench bench;
    CHECK(!bench.Run(body.replace(body.find("%r2, 65536, %r1"), 15, wrong)).fault);
    CHECK(bench.out[5] == 5);
    CHECK(bench.out[37] == 37);
  }
}

TEST_CASE("a copy follows what its own warp did before") {
  CHECK(!Bench()
             .Run("ld.shared.u32 %r0, [%shared]; cp.async.ca.shared.global [%shared], [%in], 4;")
             .fault);
}

TEST_CASE("a cluster takes over the work of later ones, and each piece is done once") {
  const std::string body =
      R"(mov.u32 %r0, %ctaid.x; mov.u32 %r1, 0; mbarrier.init.shared.b64 [%base+16], 1;
next: mad.wide.u32 %d0, %r0, 4, %out; mov.u32 %r2, %ctaid.x; ld.global.u32 %r3, [%d0];
add.u32 %r3, %r3, %r2; add.u32 %r3, %r3, 100; st.global.u32 [%d0], %r3;
mbarrier.arrive.expect_tx.shared.b64 _, [%base+16], 16;
clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [%base], [%base+16];
wait: mbarrier.try_wait.parity.shared.b64 %p0, [%base+16], %r1; @!%p0 bra wait; xor.b32 %r1, %r1, 1;
{ .reg .b128 answer; ld.shared.b128 answer, [%base];
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p1, answer;
clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r0, answer; }
@%p1 bra next;)";
  Bench bench(6);
  bench.launch.block = {1, 1, 1};
  bench.launch.grid = {6, 1, 1};
  CHECK(!bench.Run(body).fault);
  CHECK(bench.out == std::vector<uint32_t>{100, 100, 100, 100, 104, 104});
}

TEST_CASE("a box may hang over its tensor's last 16 bytes, and what lies there is undefined") {
  const auto run = [](uint32_t words_in_map, int threads) {
    std::vector<uint32_t> words(8, 7);
    Launch launch = {.block = {threads, 1, 1}, .shared_bytes = 256};
    const auto add = [&](const char* name, size_t count) {
      return launch.AddBuffer(name, {reinterpret_cast<uint8_t*>(words.data()), 4 * count});
    };
    launch.AddParameter(
        TensorMap{.address = add("in", 2), .sizes = {words_in_map}, .box = {8}, .type = 2});
    const uint64_t out = add("out", 8);
    launch.AddParameter({reinterpret_cast<const uint8_t*>(&out), sizeof(out)});
    const char* ptx = R"(.extern .shared .align 128 .b8 box[];
.entry k(.param .align 64 .b8 map[128], .param .u64 out) { .reg .pred %p; .reg .b32 %t, %r; .reg .b64 %d;
mov.u32 %t, %tid.x; setp.eq.u32 %p, %t, 0; cvta.param.u64 %d, map;
@%p mbarrier.init.shared.b64 [box+128], 1; @%p mbarrier.arrive.expect_tx.shared.b64 _, [box+128], 32;
@%p cp.async.bulk.tensor.1d.shared::cta.global.mbarrier::complete_tx::bytes [box], [%d, {0}], [box+128];
wait: mbarrier.try_wait.parity.shared.b64 %p, [box+128], 0; @!%p bra wait;
mov.u32 %r, box; mad.lo.u32 %r, %t, 4, %r; ld.shared.u32 %r, [%r];
ld.param.u64 %d, [out]; mad.wide.u32 %d, %t, 4, %d; st.global.u32 [%d], %r; })";
    return Kernel(ptx, "k", 90).Run(launch).fault.value_or(Fault()).id;
  };
  CHECK(run(4, 2).empty());
  CHECK(run(4, 3) == "uninitialized");
  CHECK(run(5, 2) == "out-of-bounds");
}

TEST_CASE("the blocks of a cluster reach each other's shared memory") {
  const std::string body =
      R"(mov.u32 %r0, %cluster_ctarank; xor.b32 %r1, %r0, 1; mapa.shared::cluster.u32 %r2, %shared, %r1;
st.shared::cluster.u32 [%r2], %r0;
barrier.cluster.arrive; barrier.cluster.wait;
ld.shared.u32 %r3, [%shared]; setp.eq.u32 %p0, %r0, 0; @%p0 st.global.u32 [%out], %r3;)";
  Bench bench;
  bench.launch.grid = {2, 1, 1};
  bench.launch.cluster = {2, 1, 1};
  CHECK(!bench.Run(body).fault);
  CHECK(bench.out == std::vector<uint32_t>(64, 1));
  const std::string unordered = std::string(body).erase(body.find("barrier.cluster.wait;"), 21);
  CHECK(bench.Run(unordered).fault.has_value());
}

std::string RefusalOf(const std::string& ptx, int capability = 100) {
  try {
    const Kernel kernel(ptx, "k", capability);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST_CASE("what is not covered is refused by name before anything runs") {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"tex.1d.v4.f32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r4}];", "tex.1d.v4.f32.s32 at k.cu:1"},
      {"prmt.b32.f4e %r0, %t, %t, %t;", ".f4e is not covered"},
      {"{ .param .b64 x; call.uni (x), malloc, (x); }", "calls malloc"},
      {"{ own: .callprototype ()_ (); call %d0, (), own; }", "calls through a pointer"},
      {"tcgen05.mma.ws.cta_group::1.kind::f16 [%r0], %d0, %d1, %r1, %p0;", "weight-stationary"},
      {"wgmma.fence.sync.aligned;", "sm_100 does not have it"},
      {"mov.u32 %r0, %pm0;", "%pm0"},
      {"mov.u32 %r99, 0;", "not a declared register"},
      {"add.u32 %r0, %t;", "operands"},
      {"bra nowhere;", "no label \"nowhere\""},
      {"mov.u32 %r0 %t;", "line 11 of the PTX has \"%t\" where \";\" belongs"}};
  for (const auto& [body, words] : cases) {
    const std::string refusal = RefusalOf(KernelAround(body));
    CHECK_MESSAGE(refusal.find(words) != std::string::npos, refusal);
  }
  CHECK(RefusalOf(".func f() { call f, (); } .entry k() { call f, (); }")
            .starts_with("f calls itself"));
  CHECK(RefusalOf("") == "the PTX has no kernel called \"k\"");
  CHECK(RefusalOf(KernelAround(""), 75).find("sm_80") != std::string::npos);
}

// Under the sanitizers, this also shows that no kernel reaches memory that it was not given.
TEST_CASE("damaged PTX is refused, faults or runs") {
  std::mt19937 random(7);
  int refused = 0;
  int faulted = 0;
  for (int i = 0; i < 1500; ++i) {
    std::string ptx = KernelAround(
        std::array{kExchange, kAsyncCopy, kBulkCopy, kTensorMemory, kWide, kLoop}[i % 6]);
    const size_t at = random() % ptx.size();
    if (i % 3 == 0) ptx.erase(at, random() % 8);
    if (i % 3 == 1) ptx.insert(at, ptx.substr(random() % ptx.size(), random() % 12));
    if (i % 3 == 2)
      ptx.insert(std::min(ptx.find_first_of("0123456789", at), ptx.size()),
                 std::to_string(random() >> random() % 32));
    try {
      Bench bench;
      bench.launch.most_instructions = 5000;
      faulted += bench.RunPtx(ptx).fault ? 1 : 0;
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > 300);
  CHECK(faulted > 10);
}

}  // namespace
}  // namespace fpemu::sim
