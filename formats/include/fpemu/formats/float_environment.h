#pragma once

#include <cfenv>

namespace fpemu {

// While it lives, this thread rounds as told and keeps subnormals, whatever the caller had set.
// Every thread that does floating-point work needs its own.
class FloatEnvironment {
 public:
  explicit FloatEnvironment(int rounding = FE_TONEAREST) {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
    std::fesetround(rounding);
  }
  FloatEnvironment(const FloatEnvironment&) = delete;
  FloatEnvironment& operator=(const FloatEnvironment&) = delete;
  ~FloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

}  // namespace fpemu
