// A kernel that can be called with inputs of our making.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "fpemu/emu/settings.h"
#include "fpemu/formats/tensor.h"

namespace fpemu {

struct KernelArgument {
  std::string role;  // "a", "sfb", "out" and so on; "sfa.1" is the global scale after "sfa"
  // Where the library takes it: "2", or "0.3.1" in nested lists. Empty if only by name.
  std::string path;
  int group = 0;
  bool spare = false;  // a linear copy of another argument
  Tensor tensor;       // covers its memory without gaps, in some order
};

struct KernelCall {
  // Each group's inputs, and its buffer `out`, which the kernel is free to ignore. It must not
  // change an input.
  std::vector<KernelArgument> arguments;
  std::vector<Shape> sizes;  // each group's M, N, K and L
  bool poisoned = false;     // memory that the kernel must not rely on holds NaNs
};

struct KernelReply {
  std::vector<Tensor> outputs;  // one for each group
  std::string fault;            // or what went wrong, as in "the kernel ..."
};

struct CallableKernel {
  std::function<KernelReply(const KernelCall&)> call;
  Settings settings;  // its formats and layouts, or `like`
  bool dual = false;
  bool takes_alpha = false;
};

}  // namespace fpemu
