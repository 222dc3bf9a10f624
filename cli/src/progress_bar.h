#pragma once

#include <chrono>
#include <string_view>

#include "fpemu/formats/progress.h"

namespace fpemu::cli {

// Shows progress on standard error once a job has run for a moment: a bar on a terminal, an
// occasional line in a log. The bar is wiped when this object goes.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  Progress progress() {
    return [this](std::string_view stage, double done) { Show(stage, done); };
  }

 private:
  void Show(std::string_view stage, double done);

  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  bool drawn_ = false;
};

}  // namespace fpemu::cli
