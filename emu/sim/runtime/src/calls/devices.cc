// The one device, and its one context.
#include <algorithm>
#include <array>
#include <cstring>

#include "allocations.h"
#include "calls.h"
#include "launch.h"

namespace fpemu::stand_in {
namespace {

constexpr int kCudaVersion = 13020;

// The layouts of cudaDeviceProp.
enum Layout : uint8_t { kOfCuda12, kOfCuda13 };
constexpr size_t kPropertiesBytes[] = {1032, 1008};

struct Property {
  int attribute;               // of cudaDeviceAttr, or 0
  std::array<int, 2> offsets;  // by Layout, or 0
  int bytes;
  int64_t value;
};

// All others are 0. The clocks, the bus and the cache are nominal, since nothing is timed.
std::vector<Property> Properties() {
  constexpr int kGfx950 = 95;  // as PyTorch gives it
  const sim::Card& card = TheCard();
  const int capability = card.capability != 0 ? card.capability : kGfx950;
  return {
      {0, {288, 288}, 8, MemoryOfCard()},       // totalGlobalMem
      {8, {296, 296}, 8, kSharedWithoutOptIn},  // sharedMemPerBlock
      {12, {304, 304}, 4, 65536},               // regsPerBlock
      {10, {308, 308}, 4, 32},                  // warpSize
      {11, {312, 312}, 8, INT32_MAX},           // memPitch
      {1, {320, 320}, 4, 1024},                 // maxThreadsPerBlock
      {2, {324, 324}, 4, 1024},                 // maxThreadsDim
      {3, {328, 328}, 4, 1024},
      {4, {332, 332}, 4, 64},
      {5, {336, 336}, 4, INT32_MAX},  // maxGridSize
      {6, {340, 340}, 4, 65535},
      {7, {344, 344}, 4, 65535},
      {13, {348, 0}, 4, 1'500'000},                              // clockRate
      {9, {352, 352}, 8, 65536},                                 // totalConstMem
      {75, {360, 360}, 4, capability / 10},                      // major
      {76, {364, 364}, 4, capability % 10},                      // minor
      {14, {368, 368}, 8, 512},                                  // textureAlignment
      {16, {388, 384}, 4, card.multiprocessors},                 // multiProcessorCount
      {19, {400, 392}, 4, 1},                                    // canMapHostMemory
      {31, {576, 560}, 4, 1},                                    // concurrentKernels
      {40, {600, 584}, 4, 1},                                    // asyncEngineCount
      {41, {604, 588}, 4, 1},                                    // unifiedAddressing
      {36, {608, 0}, 4, 2'000'000},                              // memoryClockRate
      {37, {612, 592}, 4, 4096},                                 // memoryBusWidth
      {38, {616, 596}, 4, 50 << 20},                             // l2CacheSize
      {39, {624, 604}, 4, card.threads_per_multiprocessor},      // maxThreadsPerMultiProcessor
      {81, {640, 624}, 8, card.shared_limit + kReservedShared},  // sharedMemPerMultiprocessor
      {82, {648, 632}, 4, 65536},                                // regsPerMultiprocessor
      {83, {652, 636}, 4, 1},                                    // managedMemory
      {89, {676, 656}, 4, 1},                                    // concurrentManagedAccess
      {95, {688, 668}, 4, 1},                                    // cooperativeLaunch
      {97, {696, 672}, 8, card.shared_limit},                    // sharedMemPerBlockOptin
      {106, {712, 688}, 4, kMostBlocksOfMultiprocessor},         // maxBlocksPerMultiProcessor
      {111, {720, 696}, 8, kReservedShared},                     // reservedSharedMemPerBlock
      {99, {728, 704}, 4, 1},                                    // hostRegisterSupported
      {115, {744, 720}, 4, 1},                                   // memoryPoolsSupported
      {120, {772, 748}, 4, card.capability >= 90 ? 1 : 0},       // clusterLaunch
  };
}

void RequireDevice(int device) {
  if (device != 0) Reject(kInvalidDevice, "there is one simulated card, and no number {}", device);
}

void GetName(char* name, int length, int device) {
  RequireDevice(device);
  std::snprintf(name, length, "%s", TheCard().name.c_str());
}

template <Layout Version>
void GetProperties(char* properties, int device) {
  constexpr int kNameBytes = 256;
  std::memset(properties, 0, kPropertiesBytes[Version]);
  GetName(properties, kNameBytes, device);
  for (const Property& own : Properties()) {
    if (own.offsets[Version] != 0)
      std::memcpy(properties + own.offsets[Version], &own.value, own.bytes);
  }
}

void GetAttribute(int* value, int attribute, int device) {
  RequireDevice(device);
  if (attribute < 1) Reject(kInvalidValue, "there is no attribute {}", attribute);
  const std::vector<Property> all = Properties();
  const auto found = std::ranges::find(all, attribute, &Property::attribute);
  *value = found != all.end() ? static_cast<int>(found->value) : 0;
}

void GetDevice(int* device, int ordinal) {
  RequireDevice(ordinal);
  *device = 0;
}

void GetUuid(char* uuid) { std::memset(uuid, 0, 16); }
void GetBusId(char* text, int length) { std::snprintf(text, length, "0000:00:00.0"); }
void GetTotalMemory(int64_t* bytes) { *bytes = MemoryOfCard(); }

// Also the handle of anything else that there is only one of.
void GetContext(const void** context) { *context = &TheCard(); }

void GetContextState(int /*device*/, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
}

void GetPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
}

}  // namespace

std::vector<Row> DeviceRows() {
  return {
      Covers<Answer<kCudaVersion>>("cudaDriverGetVersion cudaRuntimeGetVersion cuDriverGetVersion"),
      Covers<Answer<1>>("cudaGetDeviceCount cuDeviceGetCount"),
      Covers<Answer<0>>("cudaGetDevice cuCtxGetDevice cuCtxGetDevice_v2 cudaGetDeviceFlags "
                        "cudaDeviceCanAccessPeer"),
      Covers<RequireDevice>("cudaSetDevice cudaInitDevice"),
      Covers<GetDevice>("cuDeviceGet"),
      Covers<GetName>("cuDeviceGetName"),
      Covers<GetUuid>("cuDeviceGetUuid cuDeviceGetUuid_v2"),
      Covers<GetBusId>("cudaDeviceGetPCIBusId cuDeviceGetPCIBusId"),
      Covers<GetTotalMemory>("cuDeviceTotalMem_v2"),
      Covers<GetProperties<kOfCuda12>>("cudaGetDeviceProperties_v2"),
      Covers<GetProperties<kOfCuda13>>("cudaGetDeviceProperties"),
      Covers<GetAttribute>("cudaDeviceGetAttribute cuDeviceGetAttribute"),
      Covers<GetContext>("cuCtxGetCurrent cuDevicePrimaryCtxRetain cuCtxCreate_v2 cuCtxCreate_v3 "
                         "cuCtxCreate_v4 cudaDeviceGetDefaultMemPool cudaDeviceGetMemPool "
                         "cudaMemPoolCreate cublasLtCreate"),
      Covers<GetContextState>("cuDevicePrimaryCtxGetState"),
      Covers<GetPriorityRange>("cudaDeviceGetStreamPriorityRange cuCtxGetStreamPriorityRange"),
      Covers<Succeed>(
          "cuInit cuCtxSetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxDestroy_v2 "
          "cuDevicePrimaryCtxRelease cuDevicePrimaryCtxRelease_v2 cudaSetDeviceFlags "
          "cudaDeviceSetLimit cuCtxSetLimit cudaDeviceSetCacheConfig cudaDeviceReset "
          "cudaCtxResetPersistingL2Cache cudaProfilerStart cudaProfilerStop "
          "cuProfilerStart cuProfilerStop cublasLtDestroy")};
}

}  // namespace fpemu::stand_in
