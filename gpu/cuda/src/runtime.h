// The CUDA runtime, with errors as exceptions. Light enough for device code to include.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "fpemu/formats/placement.h"

namespace fpemu::cuda {

// Throws an Error that says what failed while `doing` ("copying the output").
void Check(cudaError_t status, const char* doing);

// Fails, with what is missing, unless there is at least one device.
int DeviceCount();

struct Card {
  int index = 0;
  int capability = 0;  // 90 for 9.0
  int multiprocessors = 0;
};

Card CardAt(int index);
Card CurrentCard();
// "NVIDIA H100 80GB HBM3 (sm_90)"
std::string NameOf(const Card& card);

// Device memory for the work that is put into a stream while this object lives.
class Scratch {
 public:
  struct Block {
    void* data = nullptr;
    int64_t bytes = 0;
  };

  explicit Scratch(cudaStream_t stream) : stream_(stream) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  cudaStream_t stream() const { return stream_; }
  template <typename T>
  T* Take(int64_t count) {
    return static_cast<T*>(TakeBytes(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  void* TakeBytes(int64_t bytes);

  cudaStream_t stream_;
  std::vector<Block> taken_;
};

// As the size of a grid. Fails if it is too large for one.
unsigned Blocks(int64_t count);

}  // namespace fpemu::cuda
