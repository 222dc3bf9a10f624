// How much a file may ask of the readers. Real files stay far below these.
#pragma once

#include <cstdint>

namespace fpemu {

inline constexpr int64_t kMaxHeaderBytes = 100'000'000;  // a JSON text or a pickle
inline constexpr int64_t kMaxHeaderValues = 8'000'000;   // the values in one of them
inline constexpr int kMaxNesting = 64;
inline constexpr int kMaxRank = 16;
inline constexpr int64_t kMaxTensors = 500'000;  // in one file
inline constexpr int64_t kMaxNameBytes = 1024;
// What the compressed members of an archive, or a view with repeated items, may unpack to.
inline constexpr int64_t kMaxUnpackedBytes = int64_t{16} << 30;

}  // namespace fpemu
