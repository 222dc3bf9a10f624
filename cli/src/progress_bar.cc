#include "progress_bar.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

namespace fpemu::cli {

ProgressBar::~ProgressBar() {
  if (drawn_) std::fputs("\r\033[K", stderr);
}

void ProgressBar::Show(std::string_view stage, double done) {
  using std::chrono_literals::operator""ms;
  constexpr int kWidth = 30;
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const auto now = std::chrono::steady_clock::now();
  if (now - last_ < (!terminal ? 10000ms : drawn_ ? 100ms : 400ms)) return;
  last_ = now;
  done = std::clamp(done, 0.0, 1.0);
  if (!terminal) {
    fmt::print(stderr, "{}: {:.0f}%\n", stage, 100 * done);
    return;
  }
  fmt::print(stderr, "\r\033[K[{:<{}}] {:3.0f}% {}",
             std::string(static_cast<size_t>(done * kWidth), '#'), kWidth, 100 * done, stage);
  drawn_ = true;
}

}  // namespace fpemu::cli
