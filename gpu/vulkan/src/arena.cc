#include "arena.h"

#include <algorithm>

#include "fpemu/formats/error.h"

namespace fpemu::vulkan {

uint64_t Arena::Take(int64_t bytes) {
  constexpr int64_t kAlignment = 256;
  constexpr int64_t kSmallestBlock = 16 << 20;
  const int64_t most = context_.limits().buffer_bytes;
  if (bytes > most) {
    Fail(
        "K is too long for this Vulkan device: one row needs a buffer of {} bytes, and the limit "
        "is {}. Use --device cpu.",
        bytes, most);
  }
  // With room to align, which a buffer's own address need not be.
  const int64_t room = CeilDiv(bytes, kAlignment) * kAlignment;
  auto block = std::ranges::find_if(
      blocks_, [&](const Block& one) { return one.used + room + kAlignment <= one.buffer->bytes; });
  if (block == blocks_.end()) {
    blocks_.push_back(
        {context_.Allocate(std::max(room, std::min(kSmallestBlock, most)) + kAlignment)});
    block = blocks_.end() - 1;
  }
  const uint64_t address =
      (block->buffer->address + kAlignment - 1) / kAlignment * kAlignment + block->used;
  block->used += room;
  return address;
}

void Arena::Reset() {
  context_.Finish();
  std::erase_if(blocks_, [](const Block& block) { return block.used == 0; });
  for (Block& block : blocks_) block.used = 0;
}

const Buffer& Arena::BufferAt(uint64_t address) const {
  return *std::ranges::find_if(blocks_, [&](const Block& block) {
            return address - block.buffer->address < static_cast<uint64_t>(block.buffer->bytes);
          })->buffer;
}

}  // namespace fpemu::vulkan
