"""Records an NVIDIA card's approximate instructions, for fit_approximate.py.

usage: sweep_approximate.py FOLDER     (needs CuPy and a GPU)

Each instruction gets a file NAME.npz with:
  steps    the differences between its results, as f32 bits, for the inputs of `table_inputs`
  digests  for each sign and exponent of the input x, the sum of result * (2x + 1) modulo 2^64
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

NAMES = ["rcp", "rsqrt", "sqrt", "ex2", "lg2", "tanh", "sin", "cos"]
ONE = 127 << 23
TURNS_PER_RADIAN = np.float32(0.15915494)
# How many bits of the fraction tanh reads, for the exponents -8 to 2.
TANH_BITS = [17, 17, 17, 18, 18, 19, 19, 19, 20, 21, 20]

KERNELS = r"""
__device__ unsigned Apply(unsigned x) {
  float y;
  asm("INSTRUCTION %0, %1;" : "=f"(y) : "f"(__uint_as_float(x)));
  return __float_as_uint(y);
}
extern "C" __global__ void apply(unsigned* values) {
  const size_t i = blockIdx.x * 256ull + threadIdx.x;
  values[i] = Apply(values[i]);
}
extern "C" __global__ void digest(unsigned long long* sums) {
  const unsigned first = (blockIdx.x * 256u + threadIdx.x) << 12;
  unsigned long long sum = 0;
  for (unsigned i = 0; i < 4096; ++i) sum += Apply(first + i) * (2ull * (first + i) + 1);
  atomicAdd(sums + (first >> 23), sum);
}
"""


def table_inputs(name: str) -> NDArray[np.uint32]:
    """One input, as f32 bits, for each argument that the instruction's table can be given."""
    if name in ("sin", "cos"):
        turns = (np.arange(1 << 23) + 0.5) / (1 << 25)
        return (turns / float(TURNS_PER_RADIAN)).astype(np.float32).view(np.uint32)
    if name == "tanh":
        return np.concatenate(
            [
                ((119 + binade) << 23) + (np.arange(1 << bits, dtype=np.uint32) << (23 - bits))
                for binade, bits in enumerate(TANH_BITS)
            ]
        )
    binades = 2 if name in ("rsqrt", "sqrt") else 1
    return np.arange(ONE, ONE + (binades << 23), dtype=np.uint32)


def sweep(cupy: Any, name: str, folder: Path) -> None:
    instruction = f"{name}.approx{'' if name == 'tanh' else '.ftz'}.f32"
    module = cupy.RawModule(code=KERNELS.replace("INSTRUCTION", instruction))
    values = cupy.asarray(table_inputs(name))
    module.get_function("apply")((values.size // 256,), (256,), (values,))
    digests = cupy.zeros(512, cupy.uint64)
    module.get_function("digest")((4096,), (256,), (digests,))
    steps = np.diff(values.get().view(np.int32), prepend=np.int32(0))
    np.savez_compressed(folder / f"{name}.npz", steps=steps, digests=digests.get())


def main() -> None:
    import cupy

    for name in NAMES:
        sweep(cupy, name, Path(sys.argv[1]))


if __name__ == "__main__":
    main()
