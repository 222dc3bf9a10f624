#pragma once

#include "cases.h"
#include "engine.h"
#include "testing.h"

namespace fpemu::vulkan {

// The first device, under the validation layer if that is installed: any message fails the test.
// Null, with the test skipped, where there is no device.
std::unique_ptr<VulkanEngine> OpenEngine(const Limits& limits = {});

// Compares every bit with the CPU's. Returns whether a fast shader left outputs to the general
// ones.
bool CheckEngine(VulkanEngine& engine, const Case& input);

}  // namespace fpemu::vulkan
