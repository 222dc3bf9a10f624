"""Inputs for the workloads: the same bits everywhere, on whatever device Triton is using."""

from typing import Any

import numpy as np
import torch
import triton

FP8 = torch.float8_e4m3fn


def device() -> Any:
    return triton.runtime.driver.active.get_active_torch_device()


class Tensors:
    def __init__(self) -> None:
        self._generator = np.random.PCG64(0)

    def whole(self, low: int, high: int, *shape: int, dtype: Any = torch.int32) -> Any:
        numbers = (self._generator.random_raw(shape) % (high - low)).astype(np.int64) + low
        return torch.from_numpy(numbers).to(dtype).to(device())

    def floats(self, *shape: int, dtype: Any = torch.float32) -> Any:
        """Bell-shaped within 3 of zero, and one in 64 is eight times as large."""
        words = self._generator.random_raw(shape)
        bell = sum(words >> shift & 0xFFFFF for shift in (0, 19, 38)) / 524287.5 - 3
        values = torch.from_numpy(np.where(words >> 58 == 0, 8 * bell, bell).astype(np.float32))
        return values.to(dtype).to(device())

    def bf16(self, *shape: int) -> Any:
        return self.floats(*shape, dtype=torch.bfloat16)

    def f16(self, *shape: int) -> Any:
        return self.floats(*shape, dtype=torch.float16)

    def scales(self, *shape: int) -> Any:
        return self.floats(*shape).abs() / 16 + 0.01

    def listed(self, *numbers: int) -> Any:
        return torch.tensor(numbers, dtype=torch.int32, device=device())
