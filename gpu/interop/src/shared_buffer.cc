#include <unistd.h>

#include <algorithm>
#include <bit>

#include "../../cuda/src/runtime.h"
#include "../../vulkan/src/context.h"
#include "fpemu/formats/error.h"
#include "fpemu/gpu/interop.h"

namespace fpemu {
namespace {

using cuda::Check;

vulkan::Uuid CudaUuid(int index) {
  cudaDeviceProp properties = {};
  Check(cudaGetDeviceProperties(&properties, index), "asking about the GPU");
  return std::bit_cast<vulkan::Uuid>(properties.uuid);
}

int FirstWith(const vulkan::Uuid& uuid, const std::vector<vulkan::Uuid>& devices) {
  const auto found = std::ranges::find(devices, uuid);
  return found == devices.end() ? 0 : static_cast<int>(found - devices.begin());
}

// CUDA takes the descriptor over only if the import succeeds.
void CheckImport(cudaError_t status, int descriptor, const char* doing) {
  if (status != cudaSuccess) close(descriptor);
  Check(status, doing);
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

}  // namespace

DevicePair::DevicePair(const PairOptions& options) {
  std::vector<vulkan::Uuid> cuda_uuids(cuda::DeviceCount());
  for (int i = 0; i < std::ssize(cuda_uuids); ++i) cuda_uuids[i] = CudaUuid(i);
  int cuda_index = options.cuda.value_or(0);
  if (options.vulkan) {
    context_ = std::make_unique<vulkan::Context>(*options.vulkan);
    if (!options.cuda) cuda_index = FirstWith(context_->adapter().uuid, cuda_uuids);
  }
  cuda::UseDevice(cuda_index);
  if (!context_) {
    std::vector<vulkan::Uuid> uuids;
    for (const vulkan::Adapter& adapter : vulkan::Adapters()) uuids.push_back(adapter.uuid);
    context_ = std::make_unique<vulkan::Context>(FirstWith(cuda_uuids[cuda_index], uuids));
  }
  const vulkan::Adapter& adapter = context_->adapter();
  if (options.through_host) {
    copy_reason_ = "that was asked for";
  } else if (adapter.uuid != cuda_uuids[cuda_index]) {
    copy_reason_ = fmt::format("the Vulkan device ({}) is not cuda:{}", adapter.name, cuda_index);
  } else if (!adapter.exports) {
    copy_reason_ =
        "the Vulkan driver cannot export memory and timeline semaphores as file descriptors";
  }
}

DevicePair::~DevicePair() = default;

VulkanHandles DevicePair::vulkan() const { return context_->handles(); }

struct SharedBuffer::State {
  vulkan::Context& context;
  int64_t bytes;
  cudaStream_t stream;
  GpuApi owner = GpuApi::kCuda;
  uint64_t handovers = 0;  // the semaphore's latest value

  // They end in the opposite order: CUDA's view before Vulkan's objects.
  std::unique_ptr<vulkan::Buffer> buffer;
  std::unique_ptr<vulkan::Semaphore> semaphore;
  Owned<cudaExternalSemaphore_t> cuda_semaphore = {nullptr, cudaDestroyExternalSemaphore};
  Owned<cudaExternalMemory_t> cuda_memory = {nullptr, cudaDestroyExternalMemory};
  std::shared_ptr<void> pointer;
  Owned<void*> host_copy = {nullptr, cudaFreeHost};  // only where nothing is shared

  void Share() {
    buffer = context.Allocate(bytes, /*exportable=*/true);
    cudaExternalMemoryHandleDesc memory = {.type = cudaExternalMemoryHandleTypeOpaqueFd,
                                           .size = static_cast<uint64_t>(buffer->allocated_bytes),
                                           .flags = cudaExternalMemoryDedicated};
    memory.handle.fd = context.Export(*buffer);
    cudaExternalMemory_t imported_memory = nullptr;
    CheckImport(cudaImportExternalMemory(&imported_memory, &memory), memory.handle.fd,
                "importing Vulkan's memory");
    cuda_memory.reset(imported_memory);
    const cudaExternalMemoryBufferDesc all = {.size = static_cast<uint64_t>(bytes)};
    void* mapped = nullptr;
    Check(cudaExternalMemoryGetMappedBuffer(&mapped, imported_memory, &all),
          "mapping Vulkan's memory");
    pointer.reset(mapped, cudaFree);

    semaphore = context.MakeSemaphore();
    cudaExternalSemaphoreHandleDesc timeline = {
        .type = cudaExternalSemaphoreHandleTypeTimelineSemaphoreFd};
    timeline.handle.fd = context.Export(*semaphore);
    cudaExternalSemaphore_t imported_semaphore = nullptr;
    CheckImport(cudaImportExternalSemaphore(&imported_semaphore, &timeline), timeline.handle.fd,
                "importing Vulkan's semaphore");
    cuda_semaphore.reset(imported_semaphore);
  }

  void AllocateCopies() {
    buffer = context.Allocate(bytes);
    pointer = cuda::Allocate(bytes);
    void* pinned = nullptr;
    Check(cudaMallocHost(&pinned, bytes), "allocating memory on the host");
    host_copy.reset(pinned);
  }

  void Signal(GpuApi to) {
    cudaExternalSemaphore_t handle = cuda_semaphore.get();
    const uint64_t value = ++handovers;
    if (to == GpuApi::kVulkan) {
      cudaExternalSemaphoreSignalParams signal = {};
      signal.params.fence.value = value;
      Check(cudaSignalExternalSemaphoresAsync(&handle, &signal, 1, stream), "signalling Vulkan");
      context.Acquire(*buffer, *semaphore, value);
    } else {
      context.Release(*buffer, *semaphore, value);
      cudaExternalSemaphoreWaitParams wait = {};
      wait.params.fence.value = value;
      Check(cudaWaitExternalSemaphoresAsync(&handle, &wait, 1, stream), "waiting for Vulkan");
    }
  }

  void CopyWithCuda(void* to, const void* from, size_t count) const {
    Check(cudaMemcpyAsync(to, from, count, cudaMemcpyDefault, stream), "copying a shared buffer");
    Check(cudaStreamSynchronize(stream), "copying a shared buffer");
  }

  void RequireInside(int64_t offset, int64_t count) const {
    if (offset < 0 || count > bytes - offset) {
      Fail("{} bytes at {} do not lie within a shared buffer of {}", count, offset, bytes);
    }
  }
};

SharedBuffer::SharedBuffer(DevicePair& devices, int64_t bytes, cuda::Stream stream)
    : state_(new State{devices.context(), bytes, stream}) {
  if (bytes < 1) Fail("a shared buffer needs at least one byte, not {}", bytes);
  if (devices.copy_reason().empty()) {
    state_->Share();
  } else {
    state_->AllocateCopies();
  }
}

SharedBuffer::~SharedBuffer() {
  cudaStreamSynchronize(state_->stream);
  state_->context.Abandon();
}

void* SharedBuffer::cuda_pointer() const { return state_->pointer.get(); }
VkBuffer_T* SharedBuffer::vulkan_buffer() const {
  return static_cast<VkBuffer_T*>(state_->buffer->handle);
}
uint64_t SharedBuffer::vulkan_address() const { return state_->buffer->address; }
GpuApi SharedBuffer::owner() const { return state_->owner; }

void SharedBuffer::HandTo(GpuApi api) {
  if (api == owner()) return;
  if (!state_->host_copy) {
    state_->Signal(api);
    state_->owner = api;
    return;
  }
  const std::span all(static_cast<std::byte*>(state_->host_copy.get()), state_->bytes);
  Read(0, all);
  state_->owner = api;
  Write(0, all);
}

void SharedBuffer::Write(int64_t offset, std::span<const std::byte> bytes) {
  state_->RequireInside(offset, std::ssize(bytes));
  if (owner() == GpuApi::kCuda) {
    return state_->CopyWithCuda(static_cast<std::byte*>(cuda_pointer()) + offset, bytes.data(),
                                bytes.size());
  }
  state_->context.Write(*state_->buffer, offset, bytes);
  state_->context.Finish();
}

void SharedBuffer::Read(int64_t offset, std::span<std::byte> bytes) {
  state_->RequireInside(offset, std::ssize(bytes));
  if (owner() == GpuApi::kVulkan) return state_->context.Read(*state_->buffer, offset, bytes);
  state_->CopyWithCuda(bytes.data(), static_cast<std::byte*>(cuda_pointer()) + offset,
                       bytes.size());
}

}  // namespace fpemu
