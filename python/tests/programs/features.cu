// Uses the runtime and the language widely, and prints only what is the same on every run.
// captures/h100-features.txt is what it printed on an H100.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include <cstdint>
#include <cstdio>
#include <cuda/barrier>
#include <vector>

namespace cg = cooperative_groups;
using namespace nvcuda;

constexpr int kWords = 1 << 14;
uint32_t* in;
uint32_t* out;

// Prints the status and a digest of `out`, and clears `out`.
void Show(const char* name) {
  const cudaError_t launch = cudaGetLastError();
  std::vector<uint32_t> words(kWords);
  const cudaError_t copy = cudaMemcpy(words.data(), out, 4 * kWords, cudaMemcpyDeviceToHost);
  unsigned long long digest = 0;
  for (const uint32_t word : words) digest = (digest ^ word) * 0x100000001B3 + (digest >> 40);
  printf("%s: %s %s %016llx\n", name, cudaGetErrorName(launch), cudaGetErrorName(copy), digest);
  cudaMemset(out, 0, 4 * kWords);
}

void Say(const char* name, cudaError_t status) {
  printf("%s: %s\n", name, cudaGetErrorName(status));
  cudaGetLastError();
}

// From -2^(spread / 2) to as much, with every bit of the significand in use.
__device__ float Number(uint32_t word, int spread) {
  return __uint_as_float((word & 0x807FFFFF) | (127 - spread / 2 + (word >> 23) % spread) << 23);
}

// ---- Variables and functions

__device__ int counter = 5;
__device__ int* where = &counter;
__device__ const char* names[2] = {"even", "odd"};
__constant__ float table[4] = {1, 2, 3, 4};
__managed__ int shared_with_host = 3;

struct Five {
  float values[5];
};

__device__ __noinline__ float Twice(float x) { return 2 * x; }

__device__ __noinline__ Five Changed(Five five, int i) {
  if (i > 3) return five;
  five.values[i] = Twice(five.values[i]) + table[i];
  return five;
}

__global__ void Functions(Five five, uint32_t* out) {
  const int t = threadIdx.x;
  const Five own = t % 3 == 0 ? five : Changed(Changed(five, t % 7), t % 5);
  out[t] = __float_as_uint(own.values[t % 5] + shared_with_host);
  atomicAdd(where, t);
}

__global__ void Print(int n) {
  printf("%d %5u %-4x| %lld %8.3f %e %g %s %c %% %+05d\n", -n, n, 255, 1LL << 40, 3.14159F, 1e-9,
         0.5, names[n % 2], 'z', n);
  printf("no values\n");
}

// ---- Warps, blocks, clusters and the grid

__global__ void Votes(const uint32_t* in, uint32_t* out) {
  const int t = threadIdx.x;
  const uint32_t x = in[t];
  const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  int same = 0;
  const uint32_t results[] = {uint32_t(__syncthreads_count(x % 3)),
                              uint32_t(__syncthreads_and(x) + 2 * __syncthreads_or(x == in[70])),
                              __match_any_sync(~0U, x % 5),
                              __match_all_sync(~0U, t / 40, &same) + same,
                              cg::reduce(tile, x, cg::plus<uint32_t>()),
                              __umul24(x, in[t + 1]) + __mul24(x, in[t + 2]),
                              __sad(x, in[t + 1], 7) + __usad(x, in[t + 2], 9),
                              __dp2a_lo(x, in[t + 1], 1U) + __dp2a_hi(int(x), int(in[t + 2]), 2),
                              uint32_t(__isShared(in) + 2 * __isGlobal(in))};
  for (int i = 0; i < 9; ++i) out[128 * i + t] = results[i];
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out[2000 + t]) : "r"(x));
  asm("bmsk.clamp.b32 %0, %1, %2;" : "=r"(out[2200 + t]) : "r"(x % 40), "r"(x / 64 % 40));
}

__global__ void __cluster_dims__(2, 2, 1) Neighbours(uint32_t* out) {
  __shared__ uint32_t own[32];
  const cg::cluster_group cluster = cg::this_cluster();
  const int block = blockIdx.y * gridDim.x + blockIdx.x;
  own[threadIdx.x] = 1000 * block + threadIdx.x;
  cluster.sync();
  out[32 * block + threadIdx.x] =
      cluster.map_shared_rank(own, (cluster.block_rank() + 1) % 4)[threadIdx.x] * 4 +
      cluster.block_index().y;
  cluster.sync();
}

__global__ void Relay(uint32_t* out) {
  const cg::grid_group grid = cg::this_grid();
  uint32_t value = blockIdx.x;
  for (int step = 0; step < 3; ++step) {
    if (threadIdx.x == 0) out[blockIdx.x] = value;
    grid.sync();
    value = 3 * value + out[(blockIdx.x + 1) % gridDim.x];
    grid.sync();
  }
}

// Each block waits for the one after it, in an ordinary launch.
__global__ void Countdown(volatile uint32_t* out) {
  uint32_t after = 1;
  while (blockIdx.x + 1 < gridDim.x && (after = out[blockIdx.x + 1]) == 0) continue;
  out[blockIdx.x] = after + 1;
}

// ---- Arithmetic

template <typename Element, typename Stored, int Depth, typename Sum, typename LayoutOfB>
__global__ void Wmma(const uint32_t* in, uint32_t* out) {
  __shared__ __align__(32) Stored a[16 * 32], b[32 * 16];
  for (int i = threadIdx.x; i < 512; i += 32)
    a[i] = Number(in[i], 8), b[i] = Number(in[512 + i], 8);
  __syncwarp();
  wmma::fragment<wmma::matrix_a, 16, 16, Depth, Element, wmma::row_major> of_a;
  wmma::fragment<wmma::matrix_b, 16, 16, Depth, Element, LayoutOfB> of_b;
  wmma::fragment<wmma::accumulator, 16, 16, Depth, Sum> sums;
  wmma::fill_fragment(sums, 1);
  for (int k = 0; k < 16; k += Depth) {
    wmma::load_matrix_sync(of_a, a + k, 32);
    wmma::load_matrix_sync(of_b, b + k, 32);
    wmma::mma_sync(sums, of_a, of_b, sums);
  }
  wmma::store_matrix_sync(reinterpret_cast<Sum*>(out), sums, 16, wmma::mem_col_major);
  for (int i = 0; i < sums.num_elements; ++i)
    out[1000 + 8 * threadIdx.x + i] = __float_as_uint(sums.x[i]);
}

__global__ void ProductOfDoubles(const uint32_t* in, double* out) {
  double x[16];
  for (int i = 0; i < 16; ++i) x[i] = Number(in[16 * threadIdx.x + i], 20) / 3.0;
  asm("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3};\n"
      "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%4}, {%12}, {%0, %1};"
      : "+d"(x[0]), "+d"(x[1]), "+d"(x[2]), "+d"(x[3])
      : "d"(x[4]), "d"(x[5]), "d"(x[6]), "d"(x[7]), "d"(x[8]), "d"(x[9]), "d"(x[10]), "d"(x[11]),
        "d"(x[12]), "d"(x[13]), "d"(x[14]), "d"(x[15]));
  for (int i = 0; i < 4; ++i) out[4 * threadIdx.x + i] = x[i];
}

__global__ void Floats(const uint32_t* in, float* out) {
  const float x = Number(in[threadIdx.x], 8);
  const float results[] = {expf(x), logf(fabsf(x)), sinf(1e6F * x),    tanhf(x),
                           erff(x), rsqrtf(x * x),  powf(fabsf(x), x), x / (1 + __expf(-x))};
  for (int i = 0; i < 8; ++i) out[256 * i + threadIdx.x] = results[i];
}

__global__ void Doubles(const uint32_t* in, double* out) {
  const double x = Number(in[threadIdx.x], 8) / 3.0;
  const double results[] = {exp(x), log(fabs(x)), sin(1e9 * x),    tanh(x),
                            erf(x), rsqrt(x * x), pow(fabs(x), x), cbrt(x)};
  for (int i = 0; i < 8; ++i) out[256 * i + threadIdx.x] = results[i];
}

__global__ void Halves(const uint32_t* in, uint32_t* out) {
  const uint32_t x = in[threadIdx.x] & 0xC7FFC7FF;
  asm("ex2.approx.f16x2 %0, %1;" : "=r"(out[threadIdx.x]) : "r"(x));
  asm("tanh.approx.f16x2 %0, %1;" : "=r"(out[256 + threadIdx.x]) : "r"(x));
  asm("ex2.approx.ftz.bf16x2 %0, %1;" : "=r"(out[512 + threadIdx.x]) : "r"(x ^ 0x3C003C00));
  asm("tanh.approx.bf16x2 %0, %1;" : "=r"(out[768 + threadIdx.x]) : "r"(x ^ 0x3C003C00));
}

// ---- The copy engine

// Loads a swizzled box that hangs over the tensor's edge, and adds it to `out` twice.
__global__ void Boxes(const __grid_constant__ CUtensorMap from,
                      const __grid_constant__ CUtensorMap to, uint32_t* out) {
  __shared__ __align__(1024) uint32_t box[16 * 32];
  __shared__ uint64_t arrived;
  const uint32_t at = __cvta_generic_to_shared(box);
  const uint32_t barrier = __cvta_generic_to_shared(&arrived);
  asm volatile(
      "{ .reg .pred over; mbarrier.init.shared.b64 [%1], 1; fence.proxy.async;\n"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 2048;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {48, "
      "4}], [%1];\n"
      "again: mbarrier.try_wait.parity.shared.b64 over, [%1], 0; @!over bra again;\n"
      "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%3, {0, 8}], [%0];\n"
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.max.u32 [%4], [%0], 2048;\n"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;\n"
      "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%3, {4, 9}], [%0];\n"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; }" ::"r"(at),
      "r"(barrier), "l"(&from), "l"(&to), "l"(out + 8192)
      : "memory");
}

__global__ void Staged(const uint32_t* in, uint32_t* out) {
  __shared__ __align__(16) uint32_t staged[256];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  if (threadIdx.x == 0) init(&barrier, blockDim.x);
  __syncthreads();
  cuda::memcpy_async(cg::this_thread_block(), staged, in, cuda::aligned_size_t<16>(1024), barrier);
  barrier.arrive_and_wait();
  out[threadIdx.x] = staged[255 - threadIdx.x];
}

CUresult Describe(CUtensorMap& map, void* data, uint64_t stride, uint32_t width) {
  void* encode = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  const uint64_t sizes[] = {64, 32};
  const uint32_t box[] = {width, 16};
  const uint32_t steps[] = {1, 1};
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, data, sizes, &stride, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// ---- The runtime

__global__ void __launch_bounds__(128) Mirror(uint32_t* out, int words) {
  extern __shared__ uint32_t dynamic[];
  dynamic[words - 1 - threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] += dynamic[words - blockDim.x + threadIdx.x];
}

void ShowCard() {
  cudaDeviceProp p;
  cudaGetDeviceProperties(&p, 0);
  int optin = 0;
  cudaDeviceGetAttribute(&optin, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  printf("card: %d.%d %d %d %d %d %d %d %zu %zu %d %zu %zu %d %d %d\n", p.major, p.minor,
         p.multiProcessorCount, p.warpSize, p.maxThreadsPerMultiProcessor, p.maxThreadsDim[2],
         p.maxGridSize[1], p.regsPerBlock, p.sharedMemPerBlock, p.sharedMemPerBlockOptin, optin,
         p.sharedMemPerMultiprocessor, p.reservedSharedMemPerBlock, p.cooperativeLaunch,
         p.clusterLaunch, p.maxBlocksPerMultiProcessor);
  cudaFuncAttributes f;
  cudaFuncGetAttributes(&f, Neighbours);
  printf("kernel: %zu %d %d %d\n", f.sharedSizeBytes, f.maxDynamicSharedSizeBytes,
         f.requiredClusterWidth, f.requiredClusterHeight);
}

void ShowRejections() {
  Mirror<<<1, 64, 60000>>>(out, 15000);
  Show("shared memory without the attribute");
  Say("the attribute",
      cudaFuncSetAttribute(Mirror, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000));
  Mirror<<<1, 64, 60000>>>(out, 15000);
  Show("shared memory with it");
  Say("too much of it",
      cudaFuncSetAttribute(Mirror, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 20));
  Mirror<<<1, 256, 1024>>>(out, 256);
  Show("more threads than the bound");
  Mirror<<<0, 64, 1024>>>(out, 256);
  Show("no block");
  Neighbours<<<dim3(3, 2), 32>>>(out);
  Show("half a cluster");
  void* arguments[] = {&out};
  Say("too many to cooperate", cudaLaunchCooperativeKernel(Relay, 100000, 32, arguments));
  Say("another card", cudaSetDevice(9));
  Say("freeing the middle", cudaFree(out + 1));
  Say("past a variable", cudaMemcpyToSymbol(table, arguments, 8, 12));
  CUtensorMap map;
  printf("maps: %d %d\n", Describe(map, in, 264, 32), Describe(map, in, 256, 64));
}

void ShowStreams() {
  cudaStream_t first, second;
  cudaEvent_t start, done;
  cudaStreamCreate(&first);
  cudaStreamCreateWithFlags(&second, cudaStreamNonBlocking);
  cudaEventCreate(&start);
  cudaEventCreate(&done);
  uint32_t* pinned;
  uint32_t* own;
  cudaMallocHost(&pinned, 256);
  for (int i = 0; i < 64; ++i) pinned[i] = 7 * i;
  cudaEventRecord(start, first);
  cudaMallocAsync(&own, 256, first);
  Mirror<<<1, 64, 256, first>>>(pinned, 64);
  cudaMemcpyAsync(own, pinned, 256, cudaMemcpyHostToDevice, first);
  cudaEventRecord(done, first);
  cudaStreamWaitEvent(second, done);
  cudaMemcpy2DAsync(out, 64, own, 32, 16, 8, cudaMemcpyDeviceToDevice, second);
  cudaFreeAsync(own, second);
  cudaStreamSynchronize(second);
  float milliseconds = -1;
  cudaEventElapsedTime(&milliseconds, start, done);
  cudaPointerAttributes of_pinned, of_out;
  cudaPointerGetAttributes(&of_pinned, pinned);
  cudaPointerGetAttributes(&of_out, out + 5);
  printf("time and kinds: %d %d %d\n", milliseconds > 0, of_pinned.type, of_out.type);
  Show("streams");
}

int main() {
  std::vector<uint32_t> words(kWords);
  uint64_t state = 1;
  for (uint32_t& word : words) word = (state = state * 6364136223846793005 + 1) >> 32;
  cudaMalloc(&in, 4 * kWords);
  cudaMalloc(&out, 4 * kWords);
  cudaMemcpy(in, words.data(), 4 * kWords, cudaMemcpyHostToDevice);
  cudaMemset(out, 0, 4 * kWords);
  ShowCard();

  const float half = 0.5F;
  cudaMemcpyToSymbol(table, &half, 4, 8);
  shared_with_host += 4;
  Functions<<<1, 64>>>({{1, 2, 3, 4, 5}}, out);
  cudaMemcpyFromSymbol(out + 100, counter, 4, 0, cudaMemcpyDeviceToDevice);
  Show("functions");
  Print<<<1, 1>>>(7);
  cudaDeviceSynchronize();

  Votes<<<1, 96>>>(in, out);
  Show("votes");
  Neighbours<<<dim3(4, 4), 32>>>(out);
  Show("clusters");
  void* arguments[] = {&out};
  cudaLaunchCooperativeKernel(Relay, 200, 64, arguments);
  Show("cooperative");
  Countdown<<<20, 1>>>(out);
  Show("flags");

  Wmma<__half, __half, 16, float, wmma::col_major><<<1, 32>>>(in, out);
  Show("wmma f16");
  Wmma<__half, __half, 16, __half, wmma::row_major><<<1, 32>>>(in, out);
  Show("wmma f16 to f16");
  Wmma<__nv_bfloat16, __nv_bfloat16, 16, float, wmma::row_major><<<1, 32>>>(in, out);
  Show("wmma bf16");
  Wmma<wmma::precision::tf32, float, 8, float, wmma::col_major><<<1, 32>>>(in, out);
  Show("wmma tf32");
  ProductOfDoubles<<<1, 32>>>(in, reinterpret_cast<double*>(out));
  Show("mma f64");
  Floats<<<1, 256>>>(in, reinterpret_cast<float*>(out));
  Show("f32 functions");
  Doubles<<<1, 256>>>(in, reinterpret_cast<double*>(out));
  Show("f64 functions");
  Halves<<<1, 256>>>(in, out);
  Show("16-bit functions");

  CUtensorMap from, to;
  Describe(from, in, 256, 32);
  Describe(to, out, 256, 32);
  Boxes<<<1, 1>>>(from, to, out);
  Show("boxes");
  Staged<<<1, 128>>>(in, out);
  Show("cuda::barrier");

  ShowStreams();
  ShowRejections();
}
