// Writes what the approximate instructions for f64 and for 16 bits give to the file that it is
// told.
#include <cstdint>
#include <cstdio>
#include <vector>

constexpr uint32_t kSignificands = 1 << 20;  // of an f64's high half
constexpr uint32_t kHalves = 1 << 16;

__device__ double Rcp(uint32_t high, uint32_t low) {
  double x = __hiloint2double(high, low);
  asm("rcp.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

__device__ double Rsqrt(uint32_t high, uint32_t low) {
  double x = __hiloint2double(high, low);
  asm("rsqrt.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

__global__ void Sweep(uint32_t* out) {
  const uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < kSignificands) out[i] = __double2hiint(Rcp(0x3FF00000 + i, i * 2654435761));
  out[kSignificands + i] = __double2hiint(Rsqrt(0x3FF00000 + i, i * 2654435761));
  if (i >= kHalves) return;
  // Every sign and exponent of f64, and every 16-bit number.
  uint32_t* own = out + 3 * kSignificands + 8 * i;
  for (int low = 0; low < 2; ++low) {
    own[2 * low] = __double2hiint(Rcp(i << 16, 77 * low));
    own[2 * low + 1] = __double2hiint(Rsqrt(i << 16, 77 * low));
  }
  own[4] = __double2loint(Rcp(i << 16, 77)) | __double2loint(Rsqrt(i << 16, 77));
  uint16_t x[4];
  asm("ex2.approx.f16 %0, %4; tanh.approx.f16 %1, %4; ex2.approx.ftz.bf16 %2, %4; tanh.approx.bf16 "
      "%3, %4;"
      : "=h"(x[0]), "=h"(x[1]), "=h"(x[2]), "=h"(x[3])
      : "h"(uint16_t(i)));
  own[5] = x[0] | x[1] << 16;
  own[6] = x[2] | x[3] << 16;
  own[7] = 0;
}

int main(int /*count*/, char** words) {
  std::vector<uint32_t> results(3 * kSignificands + 8 * kHalves);
  uint32_t* out;
  cudaMalloc(&out, 4 * results.size());
  Sweep<<<2 * kSignificands / 256, 256>>>(out);
  cudaMemcpy(results.data(), out, 4 * results.size(), cudaMemcpyDeviceToHost);
  FILE* file = fopen(words[1], "wb");
  fwrite(results.data(), 4, results.size(), file);
  return fclose(file);
}
