"""Compiles a kernel as a leaderboard's submission does, with machine code only, and runs it."""

import sys

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <ATen/ATen.h>
#include <torch/library.h>

__global__ void Shift(const float* x, float* out, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = x[threadIdx.x] + 1;
}

at::Tensor shifted(const at::Tensor& x, int64_t n) {
  TORCH_CHECK(x.is_cuda());
  const at::Tensor doubled = x * 2;
  at::Tensor out = at::zeros_like(x);
  Shift<<<1, 64>>>(doubled.data_ptr<float>(), out.data_ptr<float>(), n);
  return out;
}

TORCH_LIBRARY(own, library) { library.def("shifted", shifted); }
"""

load_inline(
    "own",
    cpp_sources="",
    cuda_sources=SOURCE,
    extra_cuda_cflags=["-gencode=arch=compute_100a,code=sm_100a"],
    is_python_module=False,
    no_implicit_headers=True,
)
print(torch.ops.own.shifted(torch.arange(3.0, device="cuda"), int(sys.argv[1])).tolist())
