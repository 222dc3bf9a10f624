// What one process of a simulated program shares: its card, its log, and how calls fail.
#pragma once

#include <fmt/core.h>

#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "fpemu/sim/card.h"

namespace fpemu::stand_in {

const sim::Card& TheCard();
// The nvcc flags under which a program can be simulated on this card.
std::string NeededFlags();
// Adds a line to the log that `fpemu simulate` reads when the program has ended.
void Log(const nlohmann::json& event);

// The runtime and the driver number these alike.
enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidSymbol = 13,
  kInvalidFunction = 98,
  kInvalidDevice = 101,
  kFileNotFound = 301,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailure = 719,
  kCooperativeLaunchTooLarge = 720,
  kNotSupported = 801,
  kInvalidClusterSize = 912,
};

// A call fails with one of these where a card's would. It fails with an Error where fpemu cannot
// simulate it, and that makes the command's status 2.
struct Failure {
  Status status = kSuccess;
  std::string text;
};

template <typename... Args>
[[noreturn]] void Reject(Status status, fmt::format_string<Args...> message, Args&&... args) {
  throw Failure{status, fmt::format(message, std::forward<Args>(args)...)};
}

// Programs often ignore the status of a launch, a copy or a tensor map, so the summary has these
// too.
[[noreturn]] void RejectAndLog(Status status, const std::string& text);

// For the exception that is being handled. The runtime's calls also set the last error.
Status StatusOfException(bool is_runtime_call);
// A kernel's fault is reported once more, by the next call that waits for the card.
void LeaveForNextWait(const Failure& failure);
void Wait();

// Calls run one at a time, and all work is done before its call returns.
std::recursive_mutex& TheLock();

// Such an object outlives main, since programs free memory from their own destructors.
template <typename T>
T& Immortal() {
  static T* const object = new T();
  return *object;
}

}  // namespace fpemu::stand_in
