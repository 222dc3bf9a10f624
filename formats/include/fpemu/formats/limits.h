// How much a file may ask of the readers. Real files stay far below these.
#pragma once

#include <cstdint>

namespace fpemu {

inline constexpr int64_t kMaxHeaderBytes = 100'000'000;  // a JSON text or a pickle
inline constexpr int64_t kMaxHeaderValues = 8'000'000;   // the values in one of them
inline constexpr int64_t kMaxNpyHeaderBytes = 1 << 16;
// A pickle can put one list in another twice, and that in a third, and so on.
inline constexpr int64_t kMaxValuesPerPickleByte = 100;
inline constexpr int kMaxNesting = 64;
inline constexpr int kMaxRank = 16;
inline constexpr int64_t kMaxTensors = 500'000;  // in one file
inline constexpr int64_t kMaxNameBytes = 1024;
inline constexpr int64_t kMaxShards = 10'000;
// What the compressed members of an archive may unpack to, and how much the views of a .pt may add
// to their storages by repeating items.
inline constexpr int64_t kMaxUnpackedBytes = int64_t{16} << 30;

}  // namespace fpemu
