#include "context.h"

#include <algorithm>
#include <map>

#include "fpemu/formats/error.h"
#include "instance.h"

namespace fpemu::vulkan {
namespace {

using Access = vk::AccessFlagBits;
using MemoryFlag = vk::MemoryPropertyFlagBits;
using Stage = vk::PipelineStageFlagBits;

constexpr int64_t kStagingBytes = 16 << 20;

template <typename Action>
auto Guarded(std::string_view doing, const Action& action) {
  try {
    return action();
  } catch (const vk::OutOfDeviceMemoryError&) {
    Fail("the Vulkan device ran out of memory while {}. Free some, or use a smaller case.", doing);
  } catch (const vk::SystemError& error) {
    Fail("Vulkan failed while {}: {}", doing, error.what());
  }
}

VkBool32 Report(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                const VkDebugUtilsMessengerCallbackDataEXT* data, void* options) {
  static_cast<ContextOptions*>(options)->on_validation(data->pMessage);
  return VK_FALSE;
}

vk::Buffer HandleOf(const Buffer& buffer) { return static_cast<VkBuffer>(buffer.handle); }
vk::Semaphore HandleOf(const Semaphore& semaphore) {
  return static_cast<VkSemaphore>(semaphore.handle);
}

}  // namespace

struct OwnedBuffer : Buffer {
  vk::raii::DeviceMemory memory = nullptr;
  vk::raii::Buffer buffer = nullptr;
};

struct OwnedSemaphore : Semaphore {
  vk::raii::Semaphore semaphore = nullptr;
};

std::vector<Adapter> Adapters() {
  return Guarded("looking for devices", [] {
    const vk::raii::Context loader = OpenLoader();
    const vk::raii::Instance instance = MakeInstance(loader, false);
    std::vector<Adapter> adapters;
    for (const auto& device : PhysicalDevices(instance)) adapters.push_back(Describe(device));
    return adapters;
  });
}

struct Context::State {
  State(int index, ContextOptions given) : options(std::move(given)) {
    if (options.on_validation) {
      using Severity = vk::DebugUtilsMessageSeverityFlagBitsEXT;
      using Type = vk::DebugUtilsMessageTypeFlagBitsEXT;
      messenger = instance.createDebugUtilsMessengerEXT(
          {.messageSeverity = Severity::eWarning | Severity::eError,
           .messageType = Type::eValidation | Type::ePerformance,
           .pfnUserCallback =
               reinterpret_cast<decltype(vk::DebugUtilsMessengerCreateInfoEXT::pfnUserCallback)>(
                   Report),
           .pUserData = &options});
    }
    std::vector<vk::raii::PhysicalDevice> all = PhysicalDevices(instance);
    if (index >= std::ssize(all)) {
      Fail("there is no vulkan:{}; the last device is vulkan:{}", index, all.size() - 1);
    }
    physical = std::move(all[index]);
    adapter = Describe(physical);
    if (!adapter.lacking.empty()) {
      Fail("vulkan:{} ({}) lacks {}. Update its driver, or see `fpemu list devices`.", index,
           adapter.name, adapter.lacking);
    }
    OpenDevice();
  }

  void OpenDevice() {
    family = ComputeFamily(physical).value();
    Features features;
    for (const auto& [name, enabled] : features.Needed()) *enabled = VK_TRUE;
    const float priority = 1;
    const vk::DeviceQueueCreateInfo one_queue = {
        .queueFamilyIndex = family, .queueCount = 1, .pQueuePriorities = &priority};
    device = physical.createDevice({.pNext = &features.v10,
                                    .queueCreateInfoCount = 1,
                                    .pQueueCreateInfos = &one_queue,
                                    .enabledExtensionCount = adapter.exports ? 2U : 0U,
                                    .ppEnabledExtensionNames = kExportExtensions});
    queue = device.getQueue(family, 0);
    const vk::PushConstantRange range = {vk::ShaderStageFlagBits::eCompute, 0, kParamsBytes};
    layout =
        device.createPipelineLayout({.pushConstantRangeCount = 1, .pPushConstantRanges = &range});
    pool = device.createCommandPool({.queueFamilyIndex = family});
    commands = std::move(
        device.allocateCommandBuffers({.commandPool = *pool, .commandBufferCount = 1}).front());
    fence = device.createFence({});
    staging = Allocate(kStagingBytes, MemoryFlag::eHostVisible | MemoryFlag::eHostCoherent,
                       MemoryFlag::eHostCached, false);
    staged = static_cast<std::byte*>(staging->memory.mapMemory(0, VK_WHOLE_SIZE));
    // A piece of a problem takes several buffers.
    const uint32_t heap =
        memory().memoryTypes[MemoryType(~0U, MemoryFlag::eDeviceLocal, {})].heapIndex;
    options.limits.buffer_bytes =
        std::min<int64_t>(options.limits.buffer_bytes, memory().memoryHeaps[heap].size / 16);
  }

  vk::PhysicalDeviceMemoryProperties memory() const { return physical.getMemoryProperties(); }

  uint32_t MemoryType(uint32_t allowed, vk::MemoryPropertyFlags needed,
                      vk::MemoryPropertyFlags preferred) const {
    const vk::PhysicalDeviceMemoryProperties types = memory();
    for (const vk::MemoryPropertyFlags flags : {needed | preferred, needed}) {
      for (uint32_t i = 0; i < types.memoryTypeCount; ++i) {
        if ((allowed >> i & 1) != 0 && (types.memoryTypes[i].propertyFlags & flags) == flags)
          return i;
      }
    }
    Fail("{} has no memory of the kind {}", adapter.name, vk::to_string(needed));
  }

  std::unique_ptr<OwnedBuffer> Allocate(int64_t bytes, vk::MemoryPropertyFlags needed,
                                        vk::MemoryPropertyFlags preferred, bool exportable) const {
    auto result = std::make_unique<OwnedBuffer>();
    const vk::ExternalMemoryBufferCreateInfo external = {.handleTypes = kMemoryFd};
    result->buffer = device.createBuffer({.pNext = exportable ? &external : nullptr,
                                          .size = static_cast<uint64_t>(bytes),
                                          .usage = kUsage});
    const vk::MemoryRequirements requirements = result->buffer.getMemoryRequirements();
    const vk::MemoryDedicatedAllocateInfo dedicated = {.buffer = *result->buffer};
    const vk::ExportMemoryAllocateInfo exported = {.pNext = &dedicated, .handleTypes = kMemoryFd};
    const vk::MemoryAllocateFlagsInfo addressed = {
        .pNext = exportable ? &exported : nullptr,
        .flags = vk::MemoryAllocateFlagBits::eDeviceAddress};
    result->memory = device.allocateMemory(
        {.pNext = &addressed,
         .allocationSize = requirements.size,
         .memoryTypeIndex = MemoryType(requirements.memoryTypeBits, needed, preferred)});
    result->buffer.bindMemory(*result->memory, 0);
    result->handle = static_cast<VkBuffer>(*result->buffer);
    result->address = device.getBufferAddress({.buffer = *result->buffer});
    result->bytes = bytes;
    result->allocated_bytes = static_cast<int64_t>(requirements.size);
    return result;
  }

  vk::Pipeline PipelineFor(Shader shader, uint32_t variant) {
    auto found = pipelines.find({shader, variant});
    if (found != pipelines.end()) return *found->second;
    const std::span<const uint32_t> code = CodeOf(shader);
    const vk::raii::ShaderModule module =
        device.createShaderModule({.codeSize = code.size_bytes(), .pCode = code.data()});
    const vk::SpecializationMapEntry entry = {0, 0, sizeof variant};
    const vk::SpecializationInfo constants = {1, &entry, sizeof variant, &variant};
    const vk::ComputePipelineCreateInfo info = {
        .stage = {.stage = vk::ShaderStageFlagBits::eCompute,
                  .module = *module,
                  .pName = "main",
                  .pSpecializationInfo = &constants},
        .layout = *layout};
    return *pipelines
                .emplace(std::pair(shader, variant), device.createComputePipeline(nullptr, info))
                .first->second;
  }

  // Where the next command goes, behind a barrier against all earlier ones.
  const vk::raii::CommandBuffer& Next() {
    if (!recording) {
      Wait();
      pool.reset();
      commands.begin({.flags = vk::CommandBufferUsageFlagBits::eOneTimeSubmit});
      recording = true;
      staged_bytes = work = 0;
    }
    const vk::PipelineStageFlags stages = Stage::eComputeShader | Stage::eTransfer;
    const vk::AccessFlags writes = Access::eShaderWrite | Access::eTransferWrite;
    commands.pipelineBarrier(
        stages, stages, {},
        vk::MemoryBarrier{.srcAccessMask = writes,
                          .dstAccessMask = writes | Access::eShaderRead | Access::eTransferRead},
        {}, {});
    return commands;
  }

  // Copies through the part of the staging buffer that it returns.
  std::byte* Copy(const Buffer& buffer, int64_t offset, int64_t bytes, bool to_device) {
    if (staged_bytes + bytes > kStagingBytes) Submit();
    Next();
    const auto [there, here, size] =
        std::array<uint64_t, 3>{static_cast<uint64_t>(offset), static_cast<uint64_t>(staged_bytes),
                                static_cast<uint64_t>(bytes)};
    if (to_device) {
      commands.copyBuffer(*staging->buffer, HandleOf(buffer), vk::BufferCopy{here, there, size});
    } else {
      commands.copyBuffer(HandleOf(buffer), *staging->buffer, vk::BufferCopy{there, here, size});
      commands.pipelineBarrier(Stage::eTransfer, Stage::eHost, {},
                               vk::MemoryBarrier{.srcAccessMask = Access::eTransferWrite,
                                                 .dstAccessMask = Access::eHostRead},
                               {}, {});
    }
    staged_bytes += CeilDiv(bytes, 256) * 256;
    return staged + here;
  }

  void Submit(vk::SubmitInfo info = {}) {
    if (!recording) return;
    recording = false;
    commands.end();
    info.commandBufferCount = 1;
    info.pCommandBuffers = &*commands;
    queue.submit(info, *fence);
    running = true;
  }

  void Wait() {
    if (!running) return;
    static_cast<void>(device.waitForFences(*fence, VK_TRUE, UINT64_MAX));
    device.resetFences(*fence);
    running = false;
  }

  // Moves the buffer between this queue and the other API, with a wait or a signal to match.
  void Transfer(const Buffer& buffer, const Semaphore& semaphore, uint64_t value, bool acquire) {
    const vk::AccessFlags all = Access::eMemoryRead | Access::eMemoryWrite;
    const vk::PipelineStageFlags stages = Stage::eAllCommands;
    Next().pipelineBarrier(
        stages, stages, {}, {},
        vk::BufferMemoryBarrier{.srcAccessMask = all,
                                .dstAccessMask = all,
                                .srcQueueFamilyIndex = acquire ? VK_QUEUE_FAMILY_EXTERNAL : family,
                                .dstQueueFamilyIndex = acquire ? family : VK_QUEUE_FAMILY_EXTERNAL,
                                .buffer = HandleOf(buffer),
                                .size = VK_WHOLE_SIZE},
        {});
    const vk::Semaphore handle = HandleOf(semaphore);
    const uint32_t waits = acquire ? 1 : 0;
    const vk::TimelineSemaphoreSubmitInfo values = {.waitSemaphoreValueCount = waits,
                                                    .pWaitSemaphoreValues = &value,
                                                    .signalSemaphoreValueCount = 1 - waits,
                                                    .pSignalSemaphoreValues = &value};
    Submit({.pNext = &values,
            .waitSemaphoreCount = waits,
            .pWaitSemaphores = &handle,
            .pWaitDstStageMask = &stages,
            .signalSemaphoreCount = 1 - waits,
            .pSignalSemaphores = &handle});
  }

  ContextOptions options;
  Adapter adapter;
  vk::raii::Context loader = OpenLoader();
  vk::raii::Instance instance = MakeInstance(loader, static_cast<bool>(options.on_validation));
  vk::raii::DebugUtilsMessengerEXT messenger = nullptr;
  vk::raii::PhysicalDevice physical = nullptr;
  uint32_t family = 0;
  vk::raii::Device device = nullptr;
  vk::raii::Queue queue = nullptr;
  vk::raii::PipelineLayout layout = nullptr;
  std::map<std::pair<Shader, uint32_t>, vk::raii::Pipeline> pipelines;
  vk::raii::CommandPool pool = nullptr;
  vk::raii::CommandBuffer commands = nullptr;
  vk::raii::Fence fence = nullptr;
  std::unique_ptr<OwnedBuffer> staging;
  std::byte* staged = nullptr;

  bool recording = false;
  bool running = false;
  // Of the commands that are being recorded.
  int64_t staged_bytes = 0;
  int64_t work = 0;
};

Context::Context(int index, ContextOptions options)
    : state_(Guarded("opening the device",
                     [&] { return std::make_unique<State>(index, std::move(options)); })) {}

Context::~Context() { Abandon(); }

const Adapter& Context::adapter() const { return state_->adapter; }
const Limits& Context::limits() const { return state_->options.limits; }

VulkanHandles Context::handles() const {
  return {static_cast<VkInstance>(*state_->instance),
          static_cast<VkPhysicalDevice>(*state_->physical), static_cast<VkDevice>(*state_->device),
          static_cast<VkQueue>(*state_->queue), state_->family};
}

std::unique_ptr<Buffer> Context::Allocate(int64_t bytes, bool exportable) {
  return Guarded(fmt::format("allocating {} MiB", CeilDiv(bytes, 1 << 20)),
                 [&] { return state_->Allocate(bytes, MemoryFlag::eDeviceLocal, {}, exportable); });
}

void Context::Write(const Buffer& to, int64_t offset, std::span<const std::byte> bytes) {
  Guarded("copying to the device", [&] {
    for (int64_t done = 0; done < std::ssize(bytes); done += kStagingBytes) {
      const int64_t size = std::min(kStagingBytes, std::ssize(bytes) - done);
      std::memcpy(state_->Copy(to, offset + done, size, true), &bytes[done], size);
    }
  });
}

void Context::Read(const Buffer& from, int64_t offset, std::span<std::byte> bytes) {
  for (int64_t done = 0; done < std::ssize(bytes); done += kStagingBytes) {
    const int64_t size = std::min(kStagingBytes, std::ssize(bytes) - done);
    const std::byte* staged = Guarded(
        "copying from the device", [&] { return state_->Copy(from, offset + done, size, false); });
    Finish();
    std::memcpy(&bytes[done], staged, size);
  }
}

void Context::Record(const Dispatch& dispatch) {
  if (std::ranges::max(dispatch.groups) > limits().groups) {
    throw std::logic_error("a dispatch was not cut to fit the device");
  }
  Guarded("starting a shader", [&] {
    if (state_->work + dispatch.work > limits().work) state_->Submit();
    const vk::Pipeline pipeline = state_->PipelineFor(dispatch.shader, dispatch.variant);
    const vk::raii::CommandBuffer& commands = state_->Next();
    commands.bindPipeline(vk::PipelineBindPoint::eCompute, pipeline);
    commands.pushConstants<uint8_t>(*state_->layout, vk::ShaderStageFlagBits::eCompute, 0,
                                    dispatch.params);
    commands.dispatch(dispatch.groups[0], dispatch.groups[1], dispatch.groups[2]);
    state_->work += dispatch.work;
  });
}

void Context::Finish() {
  Guarded("running shaders", [&] {
    state_->Submit();
    state_->Wait();
  });
}

void Context::Abandon() noexcept {
  state_->recording = false;
  state_->device.getDispatcher()->vkDeviceWaitIdle(*state_->device);
}

std::unique_ptr<Semaphore> Context::MakeSemaphore() {
  return Guarded("creating a semaphore", [&] {
    auto result = std::make_unique<OwnedSemaphore>();
    const vk::ExportSemaphoreCreateInfo exported = {.pNext = &kTimeline,
                                                    .handleTypes = kSemaphoreFd};
    result->semaphore = state_->device.createSemaphore({.pNext = &exported});
    result->handle = static_cast<VkSemaphore>(*result->semaphore);
    return result;
  });
}

int Context::Export(const Buffer& buffer) {
  return Guarded("exporting memory", [&] {
    return state_->device.getMemoryFdKHR(
        {.memory = *static_cast<const OwnedBuffer&>(buffer).memory, .handleType = kMemoryFd});
  });
}

int Context::Export(const Semaphore& semaphore) {
  return Guarded("exporting a semaphore", [&] {
    return state_->device.getSemaphoreFdKHR(
        {.semaphore = HandleOf(semaphore), .handleType = kSemaphoreFd});
  });
}

void Context::Acquire(const Buffer& buffer, const Semaphore& semaphore, uint64_t value) {
  Guarded("taking over shared memory", [&] { state_->Transfer(buffer, semaphore, value, true); });
}

void Context::Release(const Buffer& buffer, const Semaphore& semaphore, uint64_t value) {
  Guarded("handing over shared memory", [&] { state_->Transfer(buffer, semaphore, value, false); });
}

}  // namespace fpemu::vulkan
