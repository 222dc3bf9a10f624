// Device memory for one piece of work, all of which is given back at once.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "context.h"

namespace fpemu::vulkan {

class Arena {
 public:
  explicit Arena(Context& context) : context_(context) {}
  ~Arena() { context_.Abandon(); }

  Context& context() const { return context_; }

  // Returns an address that is a multiple of 256.
  uint64_t Take(int64_t bytes);
  template <typename Items>
  uint64_t Upload(const Items& items) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(items));
    const uint64_t address = Take(std::ssize(bytes));
    const Buffer& buffer = BufferAt(address);
    context_.Write(buffer, static_cast<int64_t>(address - buffer.address), bytes);
    return address;
  }
  template <typename Items>
  void Download(uint64_t address, Items& items) {
    const Buffer& buffer = BufferAt(address);
    context_.Read(buffer, static_cast<int64_t>(address - buffer.address),
                  std::as_writable_bytes(std::span(items)));
  }

  // Lets later calls have the same memory again. Blocks that the last piece left unused are freed.
  void Reset();

 private:
  struct Block {
    std::unique_ptr<Buffer> buffer;
    int64_t used = 0;
  };

  const Buffer& BufferAt(uint64_t address) const;

  Context& context_;
  std::vector<Block> blocks_;
};

}  // namespace fpemu::vulkan
