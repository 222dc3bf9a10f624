#include "machine/watched_memory.h"

#include <bit>

namespace fpemu::sim {

inline bool WatchedMemory::History::NoteWrite(const Access& access, unsigned bytes,
                                              int64_t offset) {
  for (const Stamp& read : reads) {
    if (access.Races(read, bytes)) throw Conflict{read, false, offset};
  }
  if (access.Races(write, bytes)) return false;
  const bool adds = write.agent() == access.moment.agent && write.tick() == access.moment.tick;
  write = access.StampOf(bytes | (adds ? write.bytes() : 0));
  return true;
}

// Gives each piece, its offset, and a bit for each of its bytes that lies in the range.
template <typename Visit>
void WatchedMemory::ForEachPiece(int64_t offset, int64_t size, const Visit& visit) {
  for (int64_t start = offset & -kPieceBytes; start < offset + size; start += kPieceBytes) {
    const int64_t first = std::max<int64_t>(offset - start, 0);
    const int64_t end = std::min(offset + size - start, kPieceBytes);
    visit(pieces_[start / kPieceBytes], start, (1U << end) - (1U << first));
  }
}

// The same for the words of one piece, which this splits.
template <typename Visit>
void WatchedMemory::ForEachWord(int64_t start, unsigned bytes, const Visit& visit) {
  Piece& piece = pieces_[start / kPieceBytes];
  if (!piece.is_split) std::fill_n(&words_[start / 4], 4, piece.history);
  piece.is_split = true;
  for (; bytes != 0; bytes >>= 4, start += 4) {
    if ((bytes & kWholeWord) != 0) visit(words_[start / 4], start, bytes & kWholeWord);
  }
}

void WatchedMemory::Reset(int64_t size) {
  bytes_.assign(size, 0);
  pieces_.resize((size + kPieceBytes - 1) / kPieceBytes);
  if (size > 0) std::memset(static_cast<void*>(pieces_.data()), 0, pieces_.size() * sizeof(Piece));
  words_.resize(4 * pieces_.size());
}

Definedness WatchedMemory::Read(const Access& access, int64_t offset, int64_t size, void* to) {
  unsigned defined = 0;
  unsigned undefined = 0;
  ForEachPiece(offset, size, [&](Piece& piece, int64_t start, unsigned bytes) {
    defined |= piece.defined & bytes;
    undefined |= ~piece.defined & bytes;
    if (bytes == kWholePiece && !piece.is_split)
      return piece.history.NoteRead(access, kWholeWord, start);
    ForEachWord(start, bytes,
                [&](History& word, int64_t at, unsigned own) { word.NoteRead(access, own, at); });
  });
  std::memcpy(to, &bytes_[offset], size);
  return {undefined != 0, defined != 0};
}

void WatchedMemory::Write(const Access& access, int64_t offset, int64_t size, const void* from,
                          bool defined) {
  const auto write_word = [&](History& word, int64_t at, unsigned bytes) {
    if (word.NoteWrite(access, bytes, at)) return;
    // Several warps may store the same value, as Triton's do. Either store then serves a reader.
    const int64_t first = at + std::countr_zero(bytes);
    if (from == &bytes_[offset] ||
        std::memcmp(&bytes_[first], static_cast<const uint8_t*>(from) + (first - offset),
                    std::popcount(bytes)) != 0)
      throw Conflict{word.write, true, at};
    word.write = {};
  };
  // Nearly all pieces are whole and free of races. The first that is not goes the long way.
  const Stamper stamper(access);
  int64_t next = offset;
  for (Piece* piece = pieces_.data() + offset / kPieceBytes;
       next % kPieceBytes == 0 && next + kPieceBytes <= offset + size && !piece->is_split &&
       stamper.Follows(piece->history.write) && stamper.Follows(piece->history.reads[0]) &&
       stamper.Follows(piece->history.reads[1]);
       next += kPieceBytes, ++piece) {
    piece->history.write = stamper.stamp;
    piece->defined = defined ? kWholePiece : 0;
  }
  ForEachPiece(next, offset + size - next, [&](Piece& piece, int64_t start, unsigned bytes) {
    piece.defined = defined ? piece.defined | bytes : piece.defined & ~bytes;
    const bool whole = bytes == kWholePiece;
    if (whole && !piece.is_split && piece.history.NoteWrite(access, kWholeWord, start)) return;
    ForEachWord(start, bytes, write_word);
    const History* words = &words_[start / 4];
    if (whole && std::memcmp(words, words + 1, 3 * sizeof(History)) == 0)
      piece = {words[0], piece.defined, false};
  });
  if (from != &bytes_[offset]) std::memcpy(&bytes_[offset], from, size);
}

void WatchedMemory::Rewrite(const Access& access, int64_t offset, int64_t size) {
  ForEachPiece(offset, size, [&](Piece& piece, int64_t start, unsigned bytes) {
    const auto stamp = [&](History& word, int64_t /*at*/, unsigned own) {
      word.write = access.StampOf(own);
    };
    bytes == kWholePiece && !piece.is_split ? stamp(piece.history, start, kWholeWord)
                                            : ForEachWord(start, bytes, stamp);
  });
}

}  // namespace fpemu::sim
