// Small kernels in PTX, around a body that a test gives.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "fpemu/sim/simulator.h"

namespace fpemu::sim {

// The body finds its thread's number in %t, and the addresses of that thread's word in %in, %out
// and %shared. %base is the start of 4 KiB of shared memory. Each line of the body is that line of
// "k.cu".
inline std::string KernelAround(const std::string& body) {
  std::string ptx = R"(.version 8.7
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 memory[];
.visible .entry k(.param .u64 in, .param .u64 out) {
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %base, %shared; .reg .b64 %d<8>, %in, %out;
mov.u32 %t, %tid.x; mov.u32 %base, memory; mad.lo.u32 %shared, %t, 4, %base;
ld.param.u64 %in, [in]; mad.wide.u32 %in, %t, 4, %in;
ld.param.u64 %out, [out]; mad.wide.u32 %out, %t, 4, %out;
)";
  size_t start = 0;
  for (int line = 1; start < body.size(); ++line) {
    const size_t end = std::min(body.find('\n', start), body.size());
    ptx += ".loc 1 " + std::to_string(line) + " 0\n" + body.substr(start, end - start) + "\n";
    start = end + 1;
  }
  return ptx + "ret;\n}\n.file 1 \"k.cu\"\n";
}

struct Bench {
  explicit Bench(int64_t threads = 64, int capability = 100)
      : in(threads), out(threads), capability(capability) {
    for (int64_t i = 0; i < threads; ++i) in[i] = 100 + i;
    launch.block = {threads, 1, 1};
    launch.shared_bytes = 4096;
    launch.most_instructions = 200'000;
  }

  Outcome RunPtx(const std::string& ptx, bool fuses = true) {
    Launch own = launch;
    for (const auto& [name, words] : {std::pair("in", &in), {"out", &out}}) {
      const uint64_t address =
          own.AddBuffer(name, {reinterpret_cast<uint8_t*>(words->data()), 4 * words->size()});
      own.AddParameter({reinterpret_cast<const uint8_t*>(&address), sizeof(address)});
    }
    return Kernel(ptx, "k", capability, fuses).Run(own);
  }
  Outcome Run(const std::string& body, bool fuses = true) {
    return RunPtx(KernelAround(body), fuses);
  }

  std::vector<uint32_t> in;
  std::vector<uint32_t> out;
  int capability;
  Launch launch;
};

}  // namespace fpemu::sim
