// The code that a program hands to CUDA: a fat binary, machine code, or PTX.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace fpemu::stand_in {

// The PTX that the card's code is made from. Fails, with the flags to add, if there is none.
// `owner` is the file that the image is from. A driver is not told an image's size, so neither is
// this.
std::string PtxOfImage(const void* image, std::string_view owner, size_t most_bytes = SIZE_MAX);

}  // namespace fpemu::stand_in
