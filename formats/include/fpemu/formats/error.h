// How the libraries report input that cannot be used.
#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace fpemu {

// The message is for the user: what came, what would fit and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void Fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace fpemu
