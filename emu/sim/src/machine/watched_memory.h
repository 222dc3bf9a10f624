// Shared or tensor memory, with what is needed to find races and undefined values in it.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "machine/clock.h"

namespace fpemu::sim {

// An earlier access to one word. All zeros stand for none.
// Compilers write bit fields piece by piece, which stalls the next load. So this packs them itself.
class Stamp {
 public:
  Stamp() = default;
  Stamp(Moment moment, uint64_t instruction, uint64_t bytes)
      : bits_(uint64_t{moment.tick} << 36 | instruction << 16 | bytes << 12 | moment.agent) {}

  Agent agent() const { return bits_ & (kMostAgents - 1); }
  unsigned bytes() const { return bits_ >> 12 & 0xF; }  // a bit for each byte of the word
  uint32_t instruction() const { return bits_ >> 16 & 0xFFFFF; }
  uint32_t tick() const { return bits_ >> 36; }

 private:
  uint64_t bits_ = 0;
};

struct Access {
  bool Follows(const Stamp& stamp) const {
    return stamp.agent() == moment.agent || stamp.tick() <= past[stamp.agent()];
  }
  bool Races(const Stamp& stamp, unsigned bytes) const {
    return (stamp.bytes() & bytes) != 0 && !Follows(stamp);
  }
  Stamp StampOf(unsigned bytes) const { return {moment, instruction, bytes}; }

  const Clock& past;
  Moment moment;
  uint32_t instruction = 0;
};

// An access to whole words, in a form that a loop can keep in registers. The clock must not change
// while it lives.
struct Stamper {
  explicit Stamper(const Access& access) : ticks(access.past.ticks()), stamp(access.StampOf(0xF)) {}

  bool Follows(Stamp other) const {
    return other.agent() == stamp.agent() ||
           other.tick() <= (other.agent() < ticks.size() ? ticks[other.agent()] : 0);
  }

  std::span<const uint32_t> ticks;
  Stamp stamp;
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
  // For an agent that has written the range, and writes again before anything else has touched it.
  void Rewrite(const Access& access, int64_t offset, int64_t size);

 private:
  friend class PieceReader;

  static constexpr int64_t kPieceBytes = 16;
  static constexpr unsigned kWholeWord = 0xF;
  static constexpr unsigned kWholePiece = 0xFFFF;

  // Of one word. A third reader displaces one. That can hide a race, but never makes one up.
  struct History {
    void NoteRead(const Access& access, unsigned bytes, int64_t offset) {
      if (access.Races(write, bytes)) throw Conflict{write, true, offset};
      reads[access.Follows(reads[0]) ? 0 : 1] = access.StampOf(bytes);
    }
    // False if it races with the earlier write, and then nothing is noted.
    bool NoteWrite(const Access& access, unsigned bytes, int64_t offset);

    Stamp write;
    Stamp reads[2];
  };

  // Most accesses cover 16 aligned bytes, whose four words then share one history. A smaller access
  // splits the piece, until a write leaves its words alike again.
  struct Piece {
    History history;
    uint16_t defined;  // a bit for each byte
    bool is_split;
  };

  template <typename Visit>
  void ForEachPiece(int64_t offset, int64_t size, const Visit& visit);
  template <typename Visit>
  void ForEachWord(int64_t start, unsigned bytes, const Visit& visit);

  std::vector<uint8_t> bytes_;
  std::vector<Piece> pieces_;
  std::vector<History> words_;  // which count only in pieces that are split
};

// For many reads of 16 bytes under one access, as the operands of products are read.
class PieceReader {
 public:
  // Offsets below `first` are out of bounds.
  PieceReader(WatchedMemory& memory, const Access& access, uint64_t first)
      : pieces_(memory.pieces_.data()),
        bytes_(memory.data()),
        first_(first),
        end_(memory.size() & -WatchedMemory::kPieceBytes),
        stamper_(access) {}

  // Does what Read does, if the piece is in bounds, whole, defined and free of races. If not, it
  // does nothing and gives false.
  bool TryRead(uint64_t offset, void* to) const {
    if (offset < first_ || offset >= end_ || offset % WatchedMemory::kPieceBytes != 0) return false;
    WatchedMemory::Piece& piece = pieces_[offset / WatchedMemory::kPieceBytes];
    WatchedMemory::History& history = piece.history;
    if (piece.is_split || piece.defined != WatchedMemory::kWholePiece ||
        !stamper_.Follows(history.write))
      return false;
    history.reads[stamper_.Follows(history.reads[0]) ? 0 : 1] = stamper_.stamp;
    std::memcpy(to, bytes_ + offset, WatchedMemory::kPieceBytes);
    return true;
  }

 private:
  WatchedMemory::Piece* pieces_;
  const uint8_t* bytes_;
  uint64_t first_;
  uint64_t end_;
  Stamper stamper_;
};

}  // namespace fpemu::sim
