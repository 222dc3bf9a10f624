#include "machine/watched_memory.h"

#include <bit>
#include <cstring>
#include <span>

namespace fpemu::sim {
namespace {

// Which bytes of a word lie in the range.
unsigned BytesOf(int64_t word, int64_t offset, int64_t size) {
  const int64_t first = std::max<int64_t>(offset - 4 * word, 0);
  const int64_t end = std::min<int64_t>(offset + size - 4 * word, 4);
  return (1U << end) - (1U << first);
}

bool IsPast(const Stamp& stamp, const Access& access) {
  return stamp.agent == access.moment.agent || stamp.tick <= access.past[stamp.agent];
}

bool Conflicts(const Stamp& stamp, const Access& access, unsigned bytes) {
  return (stamp.bytes & bytes) != 0 && !IsPast(stamp, access);
}

Stamp StampOf(const Access& access, unsigned bytes) {
  return {access.moment.tick, access.moment.agent, access.instruction, bytes};
}

// Neighbouring words mostly have the same history, and so get the same treatment as the one before.
template <typename Word, typename Treat>
void TreatWords(Word* words, int64_t offset, int64_t size, const Treat& treat) {
  const bool whole = (offset | size) % 4 == 0;
  for (int64_t i = offset / 4, end = (offset + size + 3) / 4; i < end;) {
    const Word before = words[i];
    const bool repeatable = treat(words[i], i, whole ? 15 : BytesOf(i, offset, size));
    const Word after = words[i++];
    for (; whole && repeatable && i < end && std::memcmp(&words[i], &before, sizeof(Word)) == 0;
         ++i)
      words[i] = after;
  }
}

}  // namespace

void WatchedMemory::Reset(int64_t size) {
  bytes_.assign(size, 0);
  words_.assign((size + 3) / 4, {});
  defined_.assign(size, 0);
}

Definedness WatchedMemory::Read(const Access& access, int64_t offset, int64_t size, void* to) {
  TreatWords(words_.data(), offset, size, [&](Word& word, int64_t i, unsigned bytes) {
    if (Conflicts(word.write, access, bytes)) throw Conflict{word.write, true, 4 * i};
    word.reads[IsPast(word.reads[0], access) ? 0 : 1] = StampOf(access, bytes);
    return true;
  });
  uint8_t defined = 0;
  uint8_t undefined = 0;
  for (const uint8_t own : std::span(defined_).subspan(offset, size)) {
    defined |= own;
    undefined |= own ^ 1;
  }
  std::memcpy(to, &bytes_[offset], size);
  return {undefined != 0, defined != 0};
}

void WatchedMemory::Write(const Access& access, int64_t offset, int64_t size, const void* from,
                          bool defined) {
  TreatWords(words_.data(), offset, size, [&](Word& word, int64_t i, unsigned bytes) {
    for (const Stamp& read : word.reads) {
      if (Conflicts(read, access, bytes)) throw Conflict{read, false, 4 * i};
    }
    if (!Conflicts(word.write, access, bytes)) {
      const bool adds =
          word.write.agent == access.moment.agent && word.write.tick == access.moment.tick;
      word.write = StampOf(access, bytes | (adds ? word.write.bytes : 0));
      return true;
    }
    // Several warps may store the same value, as Triton's do. Either store then serves a reader.
    const int64_t first = 4 * i + std::countr_zero(bytes);
    if (from == &bytes_[offset] ||
        std::memcmp(&bytes_[first], static_cast<const uint8_t*>(from) + (first - offset),
                    std::popcount(bytes)) != 0)
      throw Conflict{word.write, true, 4 * i};
    word.write = {};
    return false;
  });
  std::memset(&defined_[offset], defined ? 1 : 0, size);
  std::memmove(&bytes_[offset], from, size);
}

}  // namespace fpemu::sim
