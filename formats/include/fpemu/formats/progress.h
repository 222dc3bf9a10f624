#pragma once

#include <functional>
#include <string_view>

namespace fpemu {

// Told now and then, on the calling thread, which stage of a long job is running and what share of
// it is done. It may throw to stop the job. An empty function is allowed.
using Progress = std::function<void(std::string_view stage, double done)>;

}  // namespace fpemu
