#include "runtime.h"

#include <limits>
#include <map>
#include <mutex>
#include <utility>

#include "fpemu/formats/error.h"
#include "fpemu/gpu/cuda.h"

namespace fpemu::cuda {
namespace {

void CheckAllocation(cudaError_t status, int64_t bytes) {
  if (status != cudaErrorMemoryAllocation) return Check(status, "allocating memory");
  cudaGetLastError();
  size_t free = 0;
  size_t total = 0;
  cudaMemGetInfo(&free, &total);
  throw OutOfMemory(fmt::format(
      "the GPU is out of memory: {} MiB more are needed, and {} of its {} MiB are free. Free some, "
      "or use a smaller case.",
      CeilDiv(bytes, 1 << 20), free >> 20, total >> 20));
}

// Our own, because the default pool gives all its memory back whenever a stream is waited for.
cudaMemPool_t Pool() {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const int index = CurrentCard().index;
  const std::lock_guard lock(mutex);
  cudaMemPool_t& pool = pools[index];
  if (pool != nullptr) return pool;
  const cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                       .location = {cudaMemLocationTypeDevice, index}};
  Check(cudaMemPoolCreate(&pool, &properties), "creating a memory pool");
  uint64_t kept_bytes = 512 << 20;
  Check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
        "creating a memory pool");
  return pool;
}

// Going through the pool adds a microsecond to a stream, so the first streams each keep a block.
class Spares {
 public:
  // Leaves `block` with the stream, and returns what it had. Or returns `block`, if it cannot stay.
  Scratch::Block Exchange(cudaStream_t stream, Scratch::Block block) {
    constexpr int64_t kLargest = 16 << 20;
    constexpr size_t kStreams = 8;
    // A graph must own its memory, since it may run in any stream.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    if (block.bytes > kLargest || cudaStreamIsCapturing(stream, &capture) != cudaSuccess ||
        capture != cudaStreamCaptureStatusNone || cudaStreamGetId(stream, &id) != cudaSuccess) {
      return block;
    }
    Key key = {0, id};
    cudaGetDevice(&key.first);
    const std::lock_guard lock(mutex_);
    if (blocks_.size() == kStreams && !blocks_.contains(key)) return block;
    return std::exchange(blocks_[key], block);
  }

 private:
  using Key = std::pair<int, uint64_t>;  // the device and the stream

  std::mutex mutex_;
  std::map<Key, Scratch::Block> blocks_;
} spares;

}  // namespace

void Check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  Fail("CUDA failed while {}: {} ({})", doing, cudaGetErrorString(status),
       cudaGetErrorName(status));
}

int DeviceCount() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) {
    Fail(
        "CUDA is not available: no NVIDIA driver (libcuda.so.1) was found. Install one, or use "
        "--device cpu to emulate.");
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    Fail("the NVIDIA driver supports CUDA {}.{}, but this fpemu needs CUDA {}. Update the driver.",
         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (status == cudaErrorNoDevice) {
    Fail("CUDA is not available: the NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES.");
  }
  Check(status, "looking for GPUs");
  return count;
}

void UseDevice(int index) {
  const int count = DeviceCount();
  if (index >= count) Fail("there is no cuda:{}; the last GPU is cuda:{}", index, count - 1);
  Check(cudaSetDevice(index), "opening the GPU");
}

Card CurrentCard() {
  int index = 0;
  if (const cudaError_t status = cudaGetDevice(&index); status != cudaSuccess) {
    DeviceCount();  // has the better message for a missing driver
    Check(status, "opening the GPU");
  }
  return CardAt(index);
}

std::string NameOf(const Card& card) {
  cudaDeviceProp properties{};
  Check(cudaGetDeviceProperties(&properties, card.index), "asking about the GPU");
  return fmt::format("{} (sm_{})", properties.name, card.capability);
}

Card CardAt(int index) {
  const auto attribute = [index](cudaDeviceAttr which) {
    int value = 0;
    Check(cudaDeviceGetAttribute(&value, which, index), "asking about the GPU");
    return value;
  };
  return {index,
          10 * attribute(cudaDevAttrComputeCapabilityMajor) +
              attribute(cudaDevAttrComputeCapabilityMinor),
          attribute(cudaDevAttrMultiProcessorCount)};
}

std::shared_ptr<uint8_t> Allocate(int64_t bytes) {
  void* memory = nullptr;
  CheckAllocation(cudaMalloc(&memory, bytes), bytes);
  return {static_cast<uint8_t*>(memory), cudaFree};
}

Scratch::~Scratch() {
  for (const Block& block : taken_) {
    if (void* unwanted = spares.Exchange(stream_, block).data) cudaFreeAsync(unwanted, stream_);
  }
}

void* Scratch::TakeBytes(int64_t bytes) {
  Block block = spares.Exchange(stream_, {});
  if (block.bytes < bytes) {
    if (block.data != nullptr) cudaFreeAsync(block.data, stream_);
    CheckAllocation(cudaMallocFromPoolAsync(&block.data, bytes, Pool(), stream_), bytes);
    block.bytes = bytes;
  }
  return taken_.emplace_back(block).data;
}

unsigned Blocks(int64_t count) {
  if (count > std::numeric_limits<int>::max()) {
    Fail("the case needs {} blocks of threads, more than one launch can have. Split it.", count);
  }
  return static_cast<unsigned>(count);
}

}  // namespace fpemu::cuda
