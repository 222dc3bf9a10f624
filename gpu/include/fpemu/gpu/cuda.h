// The CUDA kernels and engine on device memory. Only in a build with FPEMU_HAS_CUDA.
//
// A problem "on the device" is a Problem whose tensors' `data` point into the memory of the current
// CUDA device. Upload makes one; so does Resolve, from tensors that already lie there and need no
// conversion. `out` has room for problem.outputs() items of problem.out_format, and is filled as
// problem.out_placement says. Work goes into `stream`, and scratch memory comes from a pool in
// stream order. Every failure is an Error.
#pragma once

#include <cstdint>
#include <memory>

#include "fpemu/formats/error.h"
#include "fpemu/formats/recipe.h"
#include "fpemu/gpu/device.h"

struct CUstream_st;

namespace fpemu::cuda {

using Stream = CUstream_st*;  // cudaStream_t

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

// Launches the production kernel that suits the problem, without waiting for it. With `a_recipe`,
// problem.a is plain bf16, which the kernel quantizes.
KernelInfo LaunchKernel(const Problem& problem, void* out, Stream stream,
                        const KernelOptions& options = {}, const Recipe* a_recipe = nullptr);

// False for the few steps around the matrix unit that only the host takes, such as a GELU.
bool CanLaunchEmulation(const Problem& problem, const Arithmetic& arithmetic);
// Launches the emulation. It may wait for the stream, to learn which outputs a fast path has left.
void LaunchEmulation(const Problem& problem, const Arithmetic& arithmetic, void* out,
                     Stream stream);

// Resolve for LaunchKernel: where the case has an a_recipe, A stays in bf16.
struct KernelProblem {
  Problem problem;
  const Recipe* a_recipe = nullptr;
};
KernelProblem ResolveForKernel(const Case& input);

// Makes "cuda:index" the calling thread's current device.
void UseDevice(int index);
std::shared_ptr<uint8_t> Allocate(int64_t bytes);
// The problem on the device, with the same placements and without `out`. It owns the memory.
Problem Upload(const Problem& problem);
// Waits for the stream, and returns the tensor `out`.
Tensor Download(const Problem& problem, const void* out, Stream stream);

}  // namespace fpemu::cuda
