#include "cpu/fp4/amx.h"

#include <atomic>
#include <cstdlib>
#include <string_view>

#if FPEMU_AMX_BUILT
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fpemu::cpu::amx {
namespace {

std::atomic<int64_t> squares_summed = 0;

bool RequestTiles() {
#if FPEMU_AMX_BUILT
  const char* setting = std::getenv("FPEMU_AMX");
  if (setting != nullptr && std::string_view(setting) == "0") return false;
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) == 0 || (~edx & kBf16AndTiles) != 0)
    return false;
  // Linux refuses before 5.16, and if some thread's signal stack has no room for the registers.
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

bool Available() {
  static const bool available = RequestTiles();
  return available;
}

int64_t SquaresSummed() { return squares_summed; }

void CountSquares(int64_t count) { squares_summed += count; }

}  // namespace fpemu::cpu::amx
