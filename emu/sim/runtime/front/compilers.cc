// Makes the compilers that a program runs keep their PTX.
#include <cstring>

#include "front.h"

namespace fpemu::stand_in {
namespace {

// This runs before main, and glibc gives it the same array of arguments.
[[gnu::constructor]] void AdaptIfNvcc(int count, char** words) {
  if (count > 0 && std::strcmp(basename(words[0]), "nvcc") == 0)
    reinterpret_cast<decltype(&fpemu_adapt_nvcc)>(WorkingFunction("fpemu_adapt_nvcc"))(count,
                                                                                       words);
}

using Lookup = void* (*)(void* library, const char* name);

[[gnu::noinline]] Lookup LookupOfLibc() {
#ifdef __x86_64__
  constexpr const char* kOldestVersion = "GLIBC_2.2.5";
#else
  constexpr const char* kOldestVersion = "GLIBC_2.17";
#endif
  return reinterpret_cast<Lookup>(dlvsym(RTLD_NEXT, "dlsym", kOldestVersion));
}

// In the copy of NVRTC that the code at `caller` is linked to.
int CallNvrtc(const void* caller, const char* name, void* program, void* result) {
  Dl_info place = {};
  dladdr(caller, &place);
  void* function = dlsym(dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name);
  return reinterpret_cast<int (*)(void*, void*)>(function)(program, result);
}

}  // namespace

// A program that asks NVRTC for machine code gets PTX, which a driver loads just as well. Python's
// packages look these functions up by name.
extern "C" {

[[gnu::visibility("default")]] int nvrtcGetCUBIN(void* program, void* image) {
  return CallNvrtc(__builtin_return_address(0), "nvrtcGetPTX", program, image);
}

[[gnu::visibility("default")]] int nvrtcGetCUBINSize(void* program, void* size) {
  return CallNvrtc(__builtin_return_address(0), "nvrtcGetPTXSize", program, size);
}

// The last step must compile to a jump: libc's dlsym searches from the library that it returns to.
[[gnu::visibility("default")]] void* dlsym(void* library, const char* name) noexcept {
  if (std::strcmp(name, "nvrtcGetCUBIN") == 0) name = "nvrtcGetPTX";
  if (std::strcmp(name, "nvrtcGetCUBINSize") == 0) name = "nvrtcGetPTXSize";
  return LookupOfLibc()(library, name);
}
}

}  // namespace fpemu::stand_in
