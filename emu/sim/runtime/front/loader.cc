#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "front.h"

namespace fpemu::stand_in {

void* WorkingFunction(const char* name) {
  Dl_info own = {};
  dladdr(reinterpret_cast<void*>(&WorkingFunction), &own);
  char path[PATH_MAX];
  std::snprintf(path, sizeof(path), "%.*s/libfpemu_card.so",
                static_cast<int>(std::strrchr(own.dli_fname, '/') - own.dli_fname), own.dli_fname);
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) {
    std::fprintf(stderr, "fpemu: %s\n", dlerror());
    std::_Exit(2);
  }
  return dlsym(library, name);
}

}  // namespace fpemu::stand_in
