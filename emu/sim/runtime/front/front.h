// The libraries that `fpemu simulate` preloads are only fronts. Every process that the program
// starts has them, the shell and the compiler too, so they need nothing but libc. The first call
// loads the library that does the work.
#pragma once

#include <dlfcn.h>

extern "C" {
// The function that stands in for `name`. Null if that call is not covered.
[[gnu::visibility("default")]] void* fpemu_find_call(const char* name);
// Notes that the code at `caller` has made a call that is not covered. Returns an error code.
[[gnu::visibility("default")]] int fpemu_refuse_call(const char* name, const void* caller);
[[gnu::visibility("default")]] void fpemu_adapt_nvcc(int count, char** words);
}

namespace fpemu::stand_in {

// One of the three functions above. It ends the process if the library cannot be loaded.
void* WorkingFunction(const char* name);

}  // namespace fpemu::stand_in
