#pragma once

#include <cstdint>

namespace fpemu {

// Has all threads map the pages of a large, fresh buffer. One thread that meets them one by one
// spends longer on that than on filling them. It changes no byte.
void Prefault(void* data, int64_t bytes);

}  // namespace fpemu
