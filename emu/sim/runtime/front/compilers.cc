// Makes the compilers that a program runs keep their PTX, and its source lines.
#include <alloca.h>

#include <algorithm>
#include <cstring>
#include <string_view>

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
template <typename Function>
Function* OfNvrtc(const void* caller, const char* name) {
  Dl_info place = {};
  dladdr(caller, &place);
  void* library = dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function*>(
      LookupOfLibc()(library != nullptr ? library : RTLD_NEXT, name));
}

using Compile = int(void* program, int count, const char* const* options);

int CompileWithLines(Compile* compile, void* program, int count, const char* const* options) {
  auto** all = static_cast<const char**>(alloca((count + 1) * sizeof(char*)));
  std::copy_n(options, count, all);
  all[count] = "-lineinfo";
  const bool has_lines = std::any_of(options, options + count, [](std::string_view own) {
    return own == "-G" || own == "--device-debug" || own.ends_with("lineinfo") ||
           own.ends_with("line-info");
  });
  return compile(program, has_lines ? count : count + 1, all);
}

// A process may hold several copies of NVRTC, and each needs a function of its own to stand for it.
template <size_t Copy = 0>
[[gnu::noinline]] void* WithLines(Compile* compile) {
  constexpr size_t kMostCopies = 4;
  static Compile* own = nullptr;
  if constexpr (Copy + 1 < kMostCopies) {
    if (own != nullptr && own != compile) return WithLines<Copy + 1>(compile);
  }
  own = compile;
  Compile* const wrapper = [](void* program, int count, const char* const* options) {
    return CompileWithLines(own, program, count, options);
  };
  return compile != nullptr ? reinterpret_cast<void*>(wrapper) : nullptr;
}

}  // namespace

// A program that asks NVRTC for machine code gets PTX, which a driver loads just as well. Python's
// packages look these functions up by name.
extern "C" {

[[gnu::visibility("default")]] int nvrtcCompileProgram(void* program, int count,
                                                       const char* const* options) {
  // A search for this very name might find this function again, so it goes by a neighbour's.
  const void* nvrtc =
      reinterpret_cast<void*>(OfNvrtc<void()>(__builtin_return_address(0), "nvrtcGetPTX"));
  return CompileWithLines(OfNvrtc<Compile>(nvrtc, "nvrtcCompileProgram"), program, count, options);
}

[[gnu::visibility("default")]] int nvrtcGetCUBIN(void* program, void* image) {
  return OfNvrtc<int(void*, void*)>(__builtin_return_address(0), "nvrtcGetPTX")(program, image);
}

[[gnu::visibility("default")]] int nvrtcGetCUBINSize(void* program, void* size) {
  return OfNvrtc<int(void*, void*)>(__builtin_return_address(0), "nvrtcGetPTXSize")(program, size);
}

// The last step must compile to a jump: libc's dlsym searches from the library that it returns to.
[[gnu::visibility("default")]] void* dlsym(void* library, const char* name) noexcept {
  if (std::strcmp(name, "nvrtcGetCUBIN") == 0) name = "nvrtcGetPTX";
  if (std::strcmp(name, "nvrtcGetCUBINSize") == 0) name = "nvrtcGetPTXSize";
  if (std::strcmp(name, "nvrtcCompileProgram") == 0) {
    void* compile = LookupOfLibc()(library == RTLD_DEFAULT ? RTLD_NEXT : library, name);
    return WithLines(reinterpret_cast<Compile*>(compile));
  }
  return LookupOfLibc()(library, name);
}
}

}  // namespace fpemu::stand_in
