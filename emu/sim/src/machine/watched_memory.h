// Shared or tensor memory, with what is needed to find races and undefined values in it.
#pragma once

#include <cstdint>
#include <vector>

#include "machine/clock.h"

namespace fpemu::sim {

// An earlier access to one word. All zeros stand for none.
struct Stamp {
  uint64_t tick : 28;
  uint64_t agent : 12;
  uint64_t instruction : 20;
  uint64_t bytes : 4;  // a bit for each byte of the word
};

struct Access {
  const Clock& past;
  Moment moment;
  uint32_t instruction = 0;
};

// Thrown for an earlier access that is not in the past of the present one.
struct Conflict {
  Stamp stamp;
  bool wrote = false;
  int64_t offset = 0;
};

struct Definedness {
  bool some_undefined = false;
  bool some_defined = false;
};

class WatchedMemory {
 public:
  // All bytes become zero, but count as undefined.
  void Reset(int64_t size);

  int64_t size() const { return std::ssize(bytes_); }
  uint8_t* data() { return bytes_.data(); }

  // The range must lie within the memory.
  Definedness Read(const Access& access, int64_t offset, int64_t size, void* to);
  // `from` may be the range itself, if the caller has written there already.
  void Write(const Access& access, int64_t offset, int64_t size, const void* from, bool defined);

 private:
  // A third reader displaces one. That can hide a race, but never makes one up.
  struct Word {
    Stamp write;
    Stamp reads[2];
  };

  std::vector<uint8_t> bytes_;
  std::vector<Word> words_;
  std::vector<uint8_t> defined_;  // 1 or 0 for each byte
};

}  // namespace fpemu::sim
