// Streams and events. All work is done in the order of its calls, which every stream allows.
#include <chrono>
#include <optional>

#include "calls.h"

namespace fpemu::stand_in {
namespace {

using Timer = std::chrono::steady_clock;

struct Stream {
  unsigned flags = 0;
  int priority = 0;
};

struct Event {
  bool is_timed = true;
  std::optional<Timer::time_point> recorded;
};

// The handles 0, 1 and 2 name default streams.
bool IsDefault(const Stream* stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }

void CreateStreamWithPriority(Stream** stream, unsigned flags, int priority) {
  *stream = new Stream{flags, priority};
}
void CreateStreamWithFlags(Stream** stream, unsigned flags) { *stream = new Stream{flags}; }
void CreateStream(Stream** stream) { *stream = new Stream(); }

void DestroyStream(Stream* stream) {
  if (IsDefault(stream)) Reject(kInvalidHandle, "a default stream cannot be destroyed");
  delete stream;
}

void GetStreamId(const Stream* stream, uint64_t* id) { *id = reinterpret_cast<uintptr_t>(stream); }
void GetStreamFlags(const Stream* stream, unsigned* flags) {
  *flags = IsDefault(stream) ? 0 : stream->flags;
}
void GetPriority(const Stream* stream, int* priority) {
  *priority = IsDefault(stream) ? 0 : stream->priority;
}
// Its device, and the status of its capture: graphs are not covered.
void GetZeroOfStream(const Stream* /*stream*/, int* value) { *value = 0; }

void RunHostFunction(const Stream* /*stream*/, void (*function)(void*), void* data) {
  function(data);
}
void RunCallback(Stream* stream, void (*function)(Stream*, Status, void*), void* data) {
  function(stream, kSuccess, data);
}

void CreateEventWithFlags(Event** event, unsigned flags) {
  constexpr unsigned kDisableTiming = 2;
  *event = new Event{(flags & kDisableTiming) == 0};
}
void CreateEvent(Event** event) { *event = new Event(); }
void DestroyEvent(Event* event) { delete event; }

void Record(Event* event) {
  if (event == nullptr) Reject(kInvalidHandle, "the event was not created");
  event->recorded = Timer::now();
}

// The time that the host took, which says nothing about a card.
void GetElapsedTime(float* milliseconds, const Event* start, const Event* end) {
  if (start == nullptr || end == nullptr || !start->is_timed || !end->is_timed ||
      !start->recorded || !end->recorded)
    Reject(kInvalidHandle, "both events must be timed and recorded");
  *milliseconds =
      std::chrono::duration<float, std::milli>(*end->recorded - *start->recorded).count();
}

}  // namespace

std::vector<Row> StreamRows() {
  return {
      Covers<Wait>("cudaDeviceSynchronize cudaThreadSynchronize cuCtxSynchronize "
                   "cuCtxSynchronize_v2 cudaStreamSynchronize cuStreamSynchronize cudaStreamQuery "
                   "cuStreamQuery cudaEventSynchronize cuEventSynchronize"),
      Covers<CreateStream>("cudaStreamCreate"),
      Covers<CreateStreamWithFlags>("cudaStreamCreateWithFlags cuStreamCreate"),
      Covers<CreateStreamWithPriority>("cudaStreamCreateWithPriority cuStreamCreateWithPriority"),
      Covers<DestroyStream>("cudaStreamDestroy cuStreamDestroy_v2"),
      Covers<GetStreamId>("cudaStreamGetId cuStreamGetId"),
      Covers<GetStreamFlags>("cudaStreamGetFlags cuStreamGetFlags"),
      Covers<GetPriority>("cudaStreamGetPriority cuStreamGetPriority"),
      Covers<GetZeroOfStream>("cudaStreamGetDevice cudaStreamIsCapturing cuStreamIsCapturing "
                              "cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v2 "
                              "cudaStreamGetCaptureInfo_v3"),
      Covers<RunHostFunction>("cudaLaunchHostFunc cudaLaunchHostFunc_v2 cuLaunchHostFunc"),
      Covers<RunCallback>("cudaStreamAddCallback cuStreamAddCallback"),
      Covers<CreateEvent>("cudaEventCreate"),
      Covers<CreateEventWithFlags>("cudaEventCreateWithFlags cuEventCreate"),
      Covers<DestroyEvent>("cudaEventDestroy cuEventDestroy_v2"),
      Covers<Record>("cudaEventRecord cudaEventRecordWithFlags cuEventRecord"),
      Covers<GetElapsedTime>(
          "cudaEventElapsedTime cudaEventElapsedTime_v2 cuEventElapsedTime cuEventElapsedTime_v2"),
      Covers<Succeed>("cudaEventQuery cuEventQuery cudaStreamWaitEvent cuStreamWaitEvent "
                      "cudaStreamSetAttribute cudaThreadExchangeStreamCaptureMode")};
}

}  // namespace fpemu::stand_in
