// The table of covered calls.
#pragma once

#include <string_view>
#include <type_traits>
#include <vector>

#include "session.h"

namespace fpemu::stand_in {

struct Row {
  // With spaces between them. A function may ignore a call's last arguments, such as its stream.
  std::string_view names;
  void* for_runtime;
  void* for_driver;
};

// A function that returns nothing gives its call's status by throwing. Any other returns the
// result.
template <auto Function, bool IsRuntimeCall, typename Result, typename... Args>
auto Enter(Args... args) {
  const std::scoped_lock lock(TheLock());
  if constexpr (std::is_void_v<Result>) {
    try {
      Function(args...);
      return kSuccess;
    } catch (...) {
      return StatusOfException(IsRuntimeCall);
    }
  } else {
    return Function(args...);
  }
}

template <auto Function>
Row Covers(std::string_view names) {
  return [&]<typename Result, typename... Args>(Result (*)(Args...)) {
    return Row{names, reinterpret_cast<void*>(&Enter<Function, true, Result, Args...>),
               reinterpret_cast<void*>(&Enter<Function, false, Result, Args...>)};
  }(Function);
}

// For calls that only tune speed, or order work that is in order anyway.
inline void Succeed() {}

// For calls whose first argument receives the same answer every time.
template <auto Value>
void Answer(decltype(Value)* result) {
  *result = Value;
}

std::vector<Row> ErrorRows();
std::vector<Row> DeviceRows();
std::vector<Row> MemoryRows();
std::vector<Row> StreamRows();
std::vector<Row> ModuleRows();
std::vector<Row> LaunchRows();
std::vector<Row> TensorMapRows();

}  // namespace fpemu::stand_in
