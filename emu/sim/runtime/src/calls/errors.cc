// The status of calls, and its names.
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "calls.h"

namespace fpemu::stand_in {
namespace {

struct StatusRow {
  Status status;
  const char* runtime_name;
  const char* driver_name;
  const char* text;
};

constexpr StatusRow kStatuses[] = {
    {kSuccess, "cudaSuccess", "CUDA_SUCCESS", "no error"},
    {kInvalidValue, "cudaErrorInvalidValue", "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {kOutOfMemory, "cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {kInvalidSymbol, "cudaErrorInvalidSymbol", "CUDA_ERROR_NOT_FOUND", "invalid device symbol"},
    {kInvalidFunction, "cudaErrorInvalidDeviceFunction", "CUDA_ERROR_INVALID_HANDLE",
     "invalid device function"},
    {kInvalidDevice, "cudaErrorInvalidDevice", "CUDA_ERROR_INVALID_DEVICE",
     "invalid device ordinal"},
    {kFileNotFound, "cudaErrorFileNotFound", "CUDA_ERROR_FILE_NOT_FOUND", "file not found"},
    {kInvalidHandle, "cudaErrorInvalidResourceHandle", "CUDA_ERROR_INVALID_HANDLE",
     "invalid resource handle"},
    {kNotFound, "cudaErrorSymbolNotFound", "CUDA_ERROR_NOT_FOUND", "named symbol not found"},
    {kLaunchFailure, "cudaErrorLaunchFailure", "CUDA_ERROR_LAUNCH_FAILED", "launch failure"},
    {kCooperativeLaunchTooLarge, "cudaErrorCooperativeLaunchTooLarge",
     "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE", "too many blocks in cooperative launch"},
    {kNotSupported, "cudaErrorNotSupported", "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"},
    {kInvalidClusterSize, "cudaErrorInvalidClusterSize", "CUDA_ERROR_INVALID_CLUSTER_SIZE",
     "invalid cluster size"}};

const StatusRow& RowOfStatus(Status status) {
  static constexpr StatusRow kUnknown = {
      {}, "cudaErrorUnknown", "CUDA_ERROR_UNKNOWN", "unknown error"};
  for (const StatusRow& row : kStatuses) {
    if (row.status == status) return row;
  }
  return kUnknown;
}

struct Failures {
  std::set<std::string> texts;  // a program may keep a pointer to any of them
  std::map<Status, const char*> latest;
  Failure waiting;
};

thread_local Status last_error = kSuccess;

Failure FailureOfException() {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const std::bad_alloc&) {
    return {kOutOfMemory, "the host has too little"};
  } catch (const std::exception& error) {
    Log({{"refusal", error.what()}});
    Failure failure = {kNotSupported, fmt::format("fpemu: {}", error.what())};
    LeaveForNextWait(failure);
    return failure;
  }
}

Status PeekAtLastError() { return last_error; }

Status TakeLastError() {
  Failure& waiting = Immortal<Failures>().waiting;
  if (waiting.status == last_error) waiting = {};
  return std::exchange(last_error, kSuccess);
}

// With the cause of the latest failure that had this status.
const char* TextOfStatus(Status status) {
  const std::map<Status, const char*>& latest = Immortal<Failures>().latest;
  return latest.contains(status) ? latest.at(status) : RowOfStatus(status).text;
}

const char* NameOfStatus(Status status) { return RowOfStatus(status).runtime_name; }
void GetErrorString(Status status, const char** text) { *text = TextOfStatus(status); }
void GetErrorName(Status status, const char** name) { *name = RowOfStatus(status).driver_name; }

// PyTorch's operators make no call that waits, so the Python package asks for itself.
Status TakeFailure(const char** text) {
  const Failure failure = std::exchange(Immortal<Failures>().waiting, {});
  if (failure.status == kSuccess) return kSuccess;
  last_error = kSuccess;
  *text = Immortal<Failures>().texts.insert(failure.text).first->c_str();
  return failure.status;
}

}  // namespace

Status StatusOfException(bool is_runtime_call) {
  const Failure failure = FailureOfException();
  auto& failures = Immortal<Failures>();
  const std::string text = fmt::format("{}: {}", RowOfStatus(failure.status).text, failure.text);
  failures.latest[failure.status] = failures.texts.insert(text).first->c_str();
  if (is_runtime_call) last_error = failure.status;
  return failure.status;
}

void LeaveForNextWait(const Failure& failure) { Immortal<Failures>().waiting = failure; }

void Wait() {
  const Failure failure = std::exchange(Immortal<Failures>().waiting, {});
  if (failure.status != kSuccess) throw Failure(failure);
}

std::vector<Row> ErrorRows() {
  return {Covers<TakeLastError>("cudaGetLastError"),
          Covers<PeekAtLastError>("cudaPeekAtLastError"),
          Covers<TextOfStatus>("cudaGetErrorString"),
          Covers<NameOfStatus>("cudaGetErrorName"),
          Covers<GetErrorString>("cuGetErrorString"),
          Covers<GetErrorName>("cuGetErrorName"),
          Covers<Succeed>("cuLogsRegisterCallback cuLogsUnregisterCallback"),
          Covers<TakeFailure>("fpemuTakeFailure")};
}

}  // namespace fpemu::stand_in
