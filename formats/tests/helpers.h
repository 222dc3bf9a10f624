#pragma once

#include <hwy/targets.h>
#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <fstream>
#include <numbers>
#include <random>

#include "fpemu/formats/tensor.h"
#include "testing.h"

namespace fpemu {

inline bool SameBytes(const Tensor& a, const Tensor& b) {
  return std::ranges::equal(Contiguous(a).bytes(), Contiguous(b).bytes());
}

inline Tensor RandomBytes(DType dtype, const Shape& shape, unsigned seed = 1) {
  const NewTensor made(dtype, shape);
  std::mt19937 random(seed);
  std::generate_n(made.data, made.tensor.byte_count(), random);
  return made.tensor;
}

inline Tensor FloatTensor(DType dtype, const Shape& shape, const std::vector<double>& values) {
  const NewTensor made(dtype, shape);
  const int bytes = made.tensor.item_bytes();
  for (size_t i = 0; i < values.size(); ++i) {
    StoreItem(made.data + i * bytes, bytes, Encode(*Info(dtype).format, values[i]));
  }
  return made.tensor;
}

// The same numbers with every standard library, which std::normal_distribution does not promise.
inline Tensor Gaussian(DType dtype, const Shape& shape, unsigned seed = 1, double deviation = 1) {
  std::mt19937 random(seed);
  const auto uniform = [&] { return (static_cast<double>(random()) + 0.5) / 0x1p32; };
  std::vector<double> values(ItemCount(shape));
  for (double& value : values) {
    value = deviation * std::sqrt(-2 * std::log(uniform()));
    value *= std::cos(2 * std::numbers::pi * uniform());
  }
  return FloatTensor(dtype, shape, values);
}

inline std::string Contents(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// While it lives, writing a larger file fails, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &saved_);
    const rlimit limit = {bytes, saved_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &saved_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  rlimit saved_{};
  void (*handler_)(int);
};

// Runs `test` once with each SIMD target of this processor.
template <typename Test>
void OnEveryTarget(const Test& test) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    INFO(std::string(hwy::TargetName(target)));
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace fpemu
