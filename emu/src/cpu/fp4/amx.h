// Intel's AMX: eight tile registers, and an instruction that multiplies two of them.
#pragma once

#include <cstdint>

#if defined(__x86_64__) && defined(__linux__)
#define FPEMU_AMX_BUILT 1
#else
#define FPEMU_AMX_BUILT 0
#endif

namespace fpemu::cpu::amx {

// Whether the processor multiplies bf16 tiles and Linux lets this process do so. The first call
// asks for that permission, unless the environment has FPEMU_AMX=0.
bool Available();

// How many squares (fp4_amx-inl.h) this process has summed in tile registers. The bits are the same
// without them, so only this count shows that they have run.
int64_t SquaresSummed();
void CountSquares(int64_t count);

#if FPEMU_AMX_BUILT

// Every register is used at its full size: 16 rows of 16 words. A word is an f32 or two bf16.
inline constexpr int kSide = 16;
struct alignas(64) Tile {
  uint32_t words[kSide][kSide];
};

// These are assembly because GCC's intrinsics do not say which memory they touch.
inline void Configure() {
  struct alignas(64) Shapes {
    uint8_t palette[16] = {1};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide};
  };
  static constexpr Shapes kShapes;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}

// Until this, each switch of threads has to save the registers.
inline void Release() { asm volatile("tilerelease"); }

template <int To>
void Clear() {
  asm volatile("tilezero %%tmm%c0" ::"n"(To));
}

template <int To>
void Load(const Tile& tile) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(&tile), "r"(int64_t{64}), "n"(To), "m"(tile));
}

// For data that should not displace other data from the first cache.
template <int To>
void Stream(const Tile& tile) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(&tile), "r"(int64_t{64}), "n"(To),
               "m"(tile));
}

template <int From>
void Store(Tile& tile) {
  asm volatile("tilestored %%tmm%c3, (%1,%2,1)"
               : "=m"(tile)
               : "r"(&tile), "r"(int64_t{64}), "n"(From));
}

// Adds to Sums[r][c] the 32 products of the pairs A[r][i] and B[i][c]. The additions are those of
// f32, to nearest whatever the thread's mode, and subnormals count as zero.
template <int Sums, int A, int B>
void AddProducts() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(A), "n"(B));
}

#endif

}  // namespace fpemu::cpu::amx
