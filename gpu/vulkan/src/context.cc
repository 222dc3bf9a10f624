// The only file that includes vulkan_raii.hpp, which is slow to compile.
#include "context.h"

#define VULKAN_HPP_NO_CONSTRUCTORS
#define VULKAN_HPP_NO_SETTERS
#define VULKAN_HPP_NO_SMART_HANDLE
#define VULKAN_HPP_NO_SPACESHIP_OPERATOR
#include <algorithm>
#include <map>
#include <optional>
#include <vulkan/vulkan_raii.hpp>

#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu::vulkan {
namespace {

using Access = vk::AccessFlagBits;
using MemoryFlag = vk::MemoryPropertyFlagBits;
using Stage = vk::PipelineStageFlagBits;
using Usage = vk::BufferUsageFlagBits;

constexpr auto kMemoryFd = vk::ExternalMemoryHandleTypeFlagBits::eOpaqueFd;
constexpr auto kSemaphoreFd = vk::ExternalSemaphoreHandleTypeFlagBits::eOpaqueFd;
constexpr const char* kExportExtensions[] = {VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME,
                                             VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME};
constexpr vk::BufferUsageFlags kUsage =
    Usage::eStorageBuffer | Usage::eShaderDeviceAddress | Usage::eTransferSrc | Usage::eTransferDst;
constexpr vk::SemaphoreTypeCreateInfo kTimeline = {.semaphoreType = vk::SemaphoreType::eTimeline};
constexpr int64_t kStagingBytes = 16 << 20;
constexpr const char* kAdvice = "Install one, or use --device cpu to emulate.";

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

vk::raii::Context OpenLoader() {
  try {
    return {};
  } catch (const std::runtime_error&) {
    Fail("Vulkan is not available: no loader (libvulkan.so.1) was found. {}", kAdvice);
  }
}

VkBool32 Report(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/,
                VkDebugUtilsMessageTypeFlagsEXT /*type*/,
                const VkDebugUtilsMessengerCallbackDataEXT* data, void* options) {
  static_cast<ContextOptions*>(options)->on_validation(data->pMessage);
  return VK_FALSE;
}

vk::raii::Instance MakeInstance(const vk::raii::Context& loader, bool validate) {
  const char* layer = "VK_LAYER_KHRONOS_validation";
  const char* extensions[] = {VK_EXT_DEBUG_UTILS_EXTENSION_NAME,
                              VK_EXT_VALIDATION_FEATURES_EXTENSION_NAME};
  const auto synchronization = vk::ValidationFeatureEnableEXT::eSynchronizationValidation;
  const vk::ValidationFeaturesEXT features = {.enabledValidationFeatureCount = 1,
                                              .pEnabledValidationFeatures = &synchronization};
  const vk::ApplicationInfo application = {.pApplicationName = "fpemu",
                                           .apiVersion = VK_API_VERSION_1_3};
  try {
    return {loader, vk::InstanceCreateInfo{.pNext = validate ? &features : nullptr,
                                           .pApplicationInfo = &application,
                                           .enabledLayerCount = validate ? 1U : 0U,
                                           .ppEnabledLayerNames = &layer,
                                           .enabledExtensionCount = validate ? 2U : 0U,
                                           .ppEnabledExtensionNames = extensions}};
  } catch (const vk::IncompatibleDriverError&) {
    Fail("Vulkan is not available: the loader found no driver. {}", kAdvice);
  }
}

std::vector<vk::raii::PhysicalDevice> PhysicalDevices(const vk::raii::Instance& instance) {
  std::vector<vk::raii::PhysicalDevice> devices;
  try {
    devices = instance.enumeratePhysicalDevices();
  } catch (const vk::InitializationFailedError&) {
    // The loader's answer when each of its drivers finds no device.
  }
  if (devices.empty()) Fail("Vulkan is not available: no driver has a device here. {}", kAdvice);
  std::ranges::stable_sort(devices, {}, [](const vk::raii::PhysicalDevice& device) {
    const vk::PhysicalDeviceType type = device.getProperties().deviceType;
    if (type == vk::PhysicalDeviceType::eDiscreteGpu) return 0;
    return type == vk::PhysicalDeviceType::eCpu ? 2 : 1;
  });
  return devices;
}

std::optional<uint32_t> ComputeFamily(const vk::raii::PhysicalDevice& device) {
  const auto families = device.getQueueFamilyProperties();
  for (uint32_t i = 0; i < families.size(); ++i) {
    if (families[i].queueFlags & vk::QueueFlagBits::eCompute) return i;
  }
  return std::nullopt;
}

// The features that the shaders need, for asking and for enabling.
struct Features {
  vk::PhysicalDeviceVulkan13Features v13;
  vk::PhysicalDeviceVulkan12Features v12 = {.pNext = &v13};
  vk::PhysicalDeviceVulkan11Features v11 = {.pNext = &v12};
  vk::PhysicalDeviceFeatures2 v10 = {.pNext = &v11};

  std::vector<std::pair<const char*, vk::Bool32*>> Needed() {
    return {{"shaderInt64", &v10.features.shaderInt64},
            {"storageBuffer16BitAccess", &v11.storageBuffer16BitAccess},
            {"storageBuffer8BitAccess", &v12.storageBuffer8BitAccess},
            {"bufferDeviceAddress", &v12.bufferDeviceAddress},
            {"timelineSemaphore", &v12.timelineSemaphore},
            {"shaderIntegerDotProduct", &v13.shaderIntegerDotProduct},
            {"maintenance4", &v13.maintenance4}};
  }
};

bool Exports(const vk::raii::PhysicalDevice& device) {
  const auto present = device.enumerateDeviceExtensionProperties();
  for (const std::string_view name : kExportExtensions) {
    const auto matches = [&](const auto& one) { return name == one.extensionName.data(); };
    if (std::ranges::none_of(present, matches)) return false;
  }
  const auto memory =
      device.getExternalBufferProperties({.usage = kUsage, .handleType = kMemoryFd});
  const auto semaphore =
      device.getExternalSemaphoreProperties({.pNext = &kTimeline, .handleType = kSemaphoreFd});
  return (memory.externalMemoryProperties.externalMemoryFeatures &
          vk::ExternalMemoryFeatureFlagBits::eExportable) &&
         (semaphore.externalSemaphoreFeatures & vk::ExternalSemaphoreFeatureFlagBits::eExportable);
}

Adapter Describe(const vk::raii::PhysicalDevice& device) {
  const vk::PhysicalDeviceProperties basic = device.getProperties();
  if (basic.apiVersion < VK_API_VERSION_1_3) return {basic.deviceName.data(), "Vulkan 1.3"};
  const auto chain =
      device.getProperties2<vk::PhysicalDeviceProperties2, vk::PhysicalDeviceVulkan11Properties,
                            vk::PhysicalDeviceVulkan12Properties>();
  const auto& v12 = chain.get<vk::PhysicalDeviceVulkan12Properties>();
  Features features;
  device.getDispatcher()->vkGetPhysicalDeviceFeatures2(
      *device, &static_cast<VkPhysicalDeviceFeatures2&>(features.v10));
  std::vector<std::string> lacking;
  for (const auto& [name, present] : features.Needed()) {
    if (*present == VK_FALSE) lacking.emplace_back(name);
  }
  if (!ComputeFamily(device)) lacking.emplace_back("a compute queue");
  if (basic.limits.maxComputeWorkGroupSize[0] < 256) lacking.emplace_back("workgroups of 256");
  if (basic.limits.maxComputeSharedMemorySize < 20 << 10) {
    lacking.emplace_back("20 KiB of shared memory");
  }
  return {fmt::format("{}, {}driver {}", basic.deviceName.data(),
                      basic.deviceType == vk::PhysicalDeviceType::eCpu ? "on the CPU, " : "",
                      v12.driverInfo.data()),
          ListNames(lacking, "and"), chain.get<vk::PhysicalDeviceVulkan11Properties>().deviceUUID,
          Exports(device), v12.shaderRoundingModeRTEFloat32 != VK_FALSE};
}

struct OwnedBuffer : Buffer {
  vk::raii::DeviceMemory memory = nullptr;
  vk::raii::Buffer buffer = nullptr;
};

struct OwnedSemaphore : Semaphore {
  vk::raii::Semaphore semaphore = nullptr;
};

vk::Buffer HandleOf(const Buffer& buffer) { return static_cast<VkBuffer>(buffer.handle); }
vk::Semaphore HandleOf(const Semaphore& semaphore) {
  return static_cast<VkSemaphore>(semaphore.handle);
}

}  // namespace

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

Handles Context::handles() const {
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
