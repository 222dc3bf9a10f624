#pragma once

namespace fpemu::sim {

// Arithmetic that instructions have been checked for, but have put off, since many products at once
// cost far less than each on its own. The machine settles it before anything touches the results.
class Deferred {
 public:
  Deferred() = default;
  Deferred(const Deferred&) = delete;
  Deferred& operator=(const Deferred&) = delete;
  virtual ~Deferred() = default;

  virtual void Settle() = 0;
};

}  // namespace fpemu::sim
