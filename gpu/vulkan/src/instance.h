// The loader, the instance and what its devices offer. Only context.cc includes this, because
// vulkan_raii.hpp is slow to compile.
#pragma once

#define VULKAN_HPP_NO_CONSTRUCTORS
#define VULKAN_HPP_NO_SETTERS
#define VULKAN_HPP_NO_SMART_HANDLE
#define VULKAN_HPP_NO_SPACESHIP_OPERATOR
#include <algorithm>
#include <optional>
#include <vulkan/vulkan_raii.hpp>

#include "context.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/names.h"

namespace fpemu::vulkan {

using Usage = vk::BufferUsageFlagBits;

inline constexpr auto kMemoryFd = vk::ExternalMemoryHandleTypeFlagBits::eOpaqueFd;
inline constexpr auto kSemaphoreFd = vk::ExternalSemaphoreHandleTypeFlagBits::eOpaqueFd;
inline constexpr const char* kExportExtensions[] = {VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME,
                                                    VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME};
inline constexpr vk::BufferUsageFlags kUsage =
    Usage::eStorageBuffer | Usage::eShaderDeviceAddress | Usage::eTransferSrc | Usage::eTransferDst;
inline constexpr vk::SemaphoreTypeCreateInfo kTimeline = {.semaphoreType =
                                                              vk::SemaphoreType::eTimeline};
inline constexpr const char* kAdvice = "Install one, or use --device cpu to emulate.";

inline vk::raii::Context OpenLoader() {
  try {
    return {};
  } catch (const std::runtime_error&) {
    Fail("Vulkan is not available: no loader (libvulkan.so.1) was found. {}", kAdvice);
  }
}

inline vk::raii::Instance MakeInstance(const vk::raii::Context& loader, bool validate) {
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

inline std::vector<vk::raii::PhysicalDevice> PhysicalDevices(const vk::raii::Instance& instance) {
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

inline std::optional<uint32_t> ComputeFamily(const vk::raii::PhysicalDevice& device) {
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

inline bool Exports(const vk::raii::PhysicalDevice& device) {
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

inline Adapter Describe(const vk::raii::PhysicalDevice& device) {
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

}  // namespace fpemu::vulkan
