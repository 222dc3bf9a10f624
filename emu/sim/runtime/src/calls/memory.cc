// Allocating, copying and filling.
#include <algorithm>
#include <cstring>

#include "allocations.h"
#include "calls.h"
#include "fpemu/formats/error.h"
#include "modules.h"

namespace fpemu::stand_in {
namespace {

// Numbered as cudaMemcpyKind. With the last, the pointers tell.
enum Direction : int { kHostToHost, kToDevice, kToHost, kOnDevice, kEither };

// A driver's new memory is zero, and CUTLASS's examples rely on that. PyTorch's pools hand out used
// memory, so there it holds NaNs. The rest of a huge allocation stays untouched, and takes no room.
bool is_poisoning = false;
void PoisonNewMemory() { is_poisoning = true; }

template <MemoryKind Kind>
void Malloc(void** pointer, size_t size) {
  constexpr size_t kMostFilled = size_t{1} << 30;
  const std::span<uint8_t> bytes = Allocate(size, Kind);
  if (Kind == MemoryKind::kDevice && is_poisoning)
    std::fill_n(bytes.begin(), std::min(size, kMostFilled), 0xFF);
  *pointer = bytes.data();
}

void MallocPitch(void** pointer, size_t* pitch, size_t width, size_t height) {
  constexpr size_t kAlignment = 512;
  *pitch = (width + kAlignment - 1) & -kAlignment;
  Malloc<MemoryKind::kDevice>(pointer, *pitch * height);
}

void RequireRange(const void* start, size_t size, bool on_device) {
  const Allocation* own = AllocationAt(start);
  if (size == 0 || (own == nullptr && !on_device)) return;
  const size_t offset = own != nullptr ? static_cast<const uint8_t*>(start) - own->bytes.data() : 0;
  if (own != nullptr && size <= own->bytes.size() - offset) return;
  const std::string text =
      own == nullptr
          ? fmt::format("a copy or fill names {} as device memory, which it is not", start)
          : fmt::format("a copy or fill has {} bytes at byte {} of \"{}\", which has {}", size,
                        offset, own->name, own->bytes.size());
  RejectAndLog(kInvalidValue, text);
}

void CopyAsync(void* to, const void* from, size_t size, Direction direction) {
  RequireRange(to, size, direction == kToDevice || direction == kOnDevice);
  RequireRange(from, size, direction == kToHost || direction == kOnDevice);
  if (size > 0) std::memmove(to, from, size);
}

void Copy(void* to, const void* from, size_t size, Direction direction) {
  Wait();
  CopyAsync(to, from, size, direction);
}

template <Direction Way>
void CopyOneWay(void* to, const void* from, size_t size) {
  Copy(to, from, size, Way);
}

void CopyRows(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t width,
              size_t height, Direction direction) {
  if (width > std::min(to_pitch, from_pitch))
    Reject(kInvalidValue, "a row is wider than its pitch");
  for (size_t row = 0; row < height; ++row)
    Copy(to + row * to_pitch, from + row * from_pitch, width, direction);
}

template <typename Item>
void Fill(void* to, unsigned value, size_t count) {
  RequireRange(to, count * sizeof(Item), true);
  std::fill_n(static_cast<Item*>(to), count, static_cast<Item>(value));
}

void FillRows(char* to, size_t pitch, unsigned value, size_t width, size_t height) {
  for (size_t row = 0; row < height; ++row) Fill<uint8_t>(to + row * pitch, value, width);
}

uint8_t* PartOfSymbol(const void* symbol, size_t offset, size_t size) {
  const std::span<uint8_t> bytes = VariableOf(symbol);
  if (offset > bytes.size() || size > bytes.size() - offset)
    Reject(kInvalidValue, "the variable has only {} bytes", bytes.size());
  return bytes.data() + offset;
}

void CopyToSymbol(const void* symbol, const void* from, size_t size, size_t offset) {
  Copy(PartOfSymbol(symbol, offset, size), from, size, kEither);
}

void CopyFromSymbol(void* to, const void* symbol, size_t size, size_t offset) {
  Copy(to, PartOfSymbol(symbol, offset, size), size, kEither);
}

void GetSymbolAddress(void** address, const void* symbol) { *address = VariableOf(symbol).data(); }
void GetSymbolSize(size_t* size, const void* symbol) { *size = VariableOf(symbol).size(); }

void GetMemoryInfo(int64_t* free, int64_t* total) {
  *free = *total = MemoryOfCard();
  for (const auto& [start, own] : AllAllocations()) *free -= std::min(*free, std::ssize(own.bytes));
}

const Allocation& RequireAllocation(const void* pointer) {
  const Allocation* own = AllocationAt(pointer);
  if (own == nullptr) Reject(kInvalidValue, "{} is no memory that a card can reach", pointer);
  return *own;
}

void GetDevicePointer(void** on_device, void* pointer) {
  RequireAllocation(pointer);
  *on_device = pointer;
}

void GetAddressRange(void** start, size_t* size, const void* pointer) {
  const Allocation& own = RequireAllocation(pointer);
  if (start != nullptr) *start = own.bytes.data();
  if (size != nullptr) *size = own.bytes.size();
}

// The start of cudaPointerAttributes.
struct PointerAttributes {
  int kind;
  int device;
  void* on_device;
  void* on_host;
};

void GetPointerAttributes(PointerAttributes* attributes, void* pointer) {
  constexpr int kNoDevice = -2;
  const Allocation* own = AllocationAt(pointer);
  *attributes = {0, kNoDevice, nullptr, pointer};
  if (own == nullptr) return;
  *attributes = {static_cast<int>(own->kind), 0, pointer,
                 own->kind == MemoryKind::kDevice ? nullptr : pointer};
}

void GetPointerAttribute(void* value, int attribute, void* pointer) {
  constexpr int kMemoryType = 2;
  constexpr int kDevicePointer = 3;
  constexpr int kDeviceOrdinal = 9;
  const bool is_pinned = RequireAllocation(pointer).kind == MemoryKind::kPinned;
  if (attribute == kDevicePointer) return GetDevicePointer(static_cast<void**>(value), pointer);
  if (attribute != kMemoryType && attribute != kDeviceOrdinal)
    Fail("attribute {} of cuPointerGetAttribute is not covered", attribute);
  *static_cast<int*>(value) = attribute == kDeviceOrdinal ? 0 : is_pinned ? 1 : 2;
}

// Gives the start and the size of at most `room` allocations, and returns how many there are.
size_t ListAllocations(uintptr_t* pairs, size_t room) {
  for (auto own = AllAllocations().begin(); own != AllAllocations().end() && room-- > 0; ++own) {
    *pairs++ = reinterpret_cast<uintptr_t>(own->first);
    *pairs++ = own->second.bytes.size();
  }
  return AllAllocations().size();
}

}  // namespace

std::vector<Row> MemoryRows() {
  using enum MemoryKind;
  return {
      Covers<Malloc<kDevice>>(
          "cudaMalloc cudaMallocAsync cudaMallocFromPoolAsync cuMemAlloc_v2 cuMemAllocAsync"),
      Covers<Malloc<kPinned>>("cudaMallocHost cudaHostAlloc cuMemAllocHost_v2 cuMemHostAlloc"),
      Covers<Malloc<kManaged>>("cudaMallocManaged cuMemAllocManaged"),
      Covers<MallocPitch>("cudaMallocPitch cuMemAllocPitch_v2"),
      Covers<Register>("cudaHostRegister cuMemHostRegister_v2"),
      Covers<Release>("cudaFree cudaFreeAsync cudaFreeHost cudaHostUnregister cuMemFree_v2 "
                      "cuMemFreeAsync cuMemFreeHost cuMemHostUnregister"),
      Covers<Copy>("cudaMemcpy"),
      Covers<CopyAsync>("cudaMemcpyAsync"),
      Covers<CopyOneWay<kToDevice>>("cuMemcpyHtoD_v2 cuMemcpyHtoDAsync_v2"),
      Covers<CopyOneWay<kToHost>>("cuMemcpyDtoH_v2 cuMemcpyDtoHAsync_v2"),
      Covers<CopyOneWay<kOnDevice>>("cuMemcpyDtoD_v2 cuMemcpyDtoDAsync_v2"),
      Covers<CopyOneWay<kEither>>("cuMemcpy cuMemcpyAsync"),
      Covers<CopyRows>("cudaMemcpy2D cudaMemcpy2DAsync"),
      Covers<Fill<uint8_t>>("cudaMemset cudaMemsetAsync cuMemsetD8_v2 cuMemsetD8Async"),
      Covers<Fill<uint16_t>>("cuMemsetD16_v2 cuMemsetD16Async"),
      Covers<Fill<uint32_t>>("cuMemsetD32_v2 cuMemsetD32Async"),
      Covers<FillRows>("cudaMemset2D cudaMemset2DAsync"),
      Covers<CopyToSymbol>("cudaMemcpyToSymbol cudaMemcpyToSymbolAsync"),
      Covers<CopyFromSymbol>("cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync"),
      Covers<GetSymbolAddress>("cudaGetSymbolAddress"),
      Covers<GetSymbolSize>("cudaGetSymbolSize"),
      Covers<GetMemoryInfo>("cudaMemGetInfo cuMemGetInfo_v2"),
      Covers<GetDevicePointer>("cudaHostGetDevicePointer cuMemHostGetDevicePointer_v2"),
      Covers<GetAddressRange>("cuMemGetAddressRange_v2"),
      Covers<GetPointerAttributes>("cudaPointerGetAttributes"),
      Covers<GetPointerAttribute>("cuPointerGetAttribute"),
      Covers<PoisonNewMemory>("fpemuPoisonNewMemory"),
      Covers<ListAllocations>("fpemuAllocations"),
      Covers<Succeed>("cudaMemPrefetchAsync cudaMemPrefetchAsync_v2 cudaMemAdvise cudaMemAdvise_v2 "
                      "cudaMemPoolSetAttribute cudaMemPoolTrimTo cudaMemPoolDestroy")};
}

}  // namespace fpemu::stand_in
