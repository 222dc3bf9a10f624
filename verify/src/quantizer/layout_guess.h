// Finds the layout in which a kernel wrote a matrix of bytes, given roughly what they should be.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fpemu/formats/layout.h"

namespace fpemu::quantizer {

class LayoutGuess {
 public:
  // Considers each way in which `stored` can hold bytes of this shape, or only the one `declared`.
  LayoutGuess(const Tensor& stored, const Shape& shape, LayoutUse use, const Layout* declared);

  bool possible() const { return !readings_.empty(); }
  // The reading that agrees best with `expected`.
  size_t Closest(const Tensor& expected);
  // Row-major.
  const Tensor& Bytes(size_t reading);
  // The bytes after the end of each row, where the layout's library fills them for kernels to read.
  std::vector<uint8_t> PaddingAlongK(size_t reading) const;
  // The names of all readings that give the same bytes as `reading`.
  std::vector<std::string> Names(size_t reading);

 private:
  struct Reading {
    std::string name;
    std::function<Tensor()> read;
    std::vector<uint8_t> sample;
    std::optional<Tensor> bytes;          // kept only once it has been the closest
    std::function<Tensor()> read_padded;  // with the rows at their padded length, if that is longer
  };

  void Add(std::string name, std::function<Tensor()> read);

  LayoutUse use_;
  int64_t columns_;
  std::vector<Reading> readings_;
};

}  // namespace fpemu::quantizer
