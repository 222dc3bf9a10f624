// When Highway 1.0's shared library is loaded, it spends 5 ms on measuring a timer that only its
// benchmarks use. That is half the time of a short command. This definition takes the place of the
// library's, as the program comes first in the dynamic linker's search.
#include <hwy/highway.h>

#include <cstdint>

#if defined(__linux__) && defined(HWY_SHARED_DEFINE) && HWY_MAJOR == 1 && HWY_MINOR == 0
namespace hwy::platform {

uint64_t TimerResolution() { return 1; }

}  // namespace hwy::platform
#endif
