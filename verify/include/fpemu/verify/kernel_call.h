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
  // Where the library takes it: "2", "0.3.1" in nested lists, or a keyword. Empty if only by its
  // role.
  std::string path;
  int group = 0;
  bool is_output = false;  // a buffer that the kernel may fill
  bool spare = false;      // a linear copy of another argument
  Tensor tensor;           // covers its memory without gaps, in some order
};

struct KernelCall {
  // Each group's inputs, and its buffer `out`, which the kernel is free to ignore. It must not
  // change an input.
  std::vector<KernelArgument> arguments;
  std::vector<Shape> sizes;  // each group's M, N, K and L; a MoE layer's M, H, I and E
  bool poisoned = false;     // memory that the kernel must not rely on holds NaNs
};

struct KernelReply {
  std::vector<Tensor> outputs;  // one for each argument that is an output
  std::string fault;            // or what went wrong, as in "the kernel ..."
};

struct CallableKernel {
  std::function<KernelReply(const KernelCall&)> call;
  Settings settings;  // its formats and layouts, or `like`
  bool dual = false;
  bool takes_alpha = false;
  bool takes_residual = false;
};

}  // namespace fpemu
