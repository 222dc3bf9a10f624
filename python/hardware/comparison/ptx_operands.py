"""Operands for random programs, aimed at ties, cancellation, overflow and special values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

BITS = {
    **{"pred": 32, "count": 32, "b16": 16, "b32": 32, "b64": 64},
    **{"f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "f32": 32, "f64": 64},
}
"""The kinds of values, and their sizes in memory. A count is a shift, a position or a length."""
ROWS_OF_A_KIND = 4
_MANTISSA_BITS = {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}


class _Source:
    """Uses only the generator's raw words, which are the same in every version of NumPy."""

    def __init__(self, seed: int, threads: int) -> None:
        self._generator = np.random.PCG64(seed)
        self._shape = ROWS_OF_A_KIND, threads

    def below(self, end: int) -> Words:
        words = self._generator.random_raw(self._shape)
        return words if end == 2**64 else words % np.uint64(end)

    def one_of(self, *choices: Any) -> Words:
        return np.choose(self.below(len(choices)).astype(int), [np.uint64(x) for x in choices])

    def pattern(self, bits: int) -> Words:
        """Random bits, often with a tail of zeros or ones, which makes ties and near ties."""
        ones, tail = 2**bits - 1, self.below(bits)
        cut = (self.below(2**bits) | 1) << tail
        short = self.below(2**bits) >> tail
        some = self.one_of(cut, cut, cut - 1, cut + 1, short, -short, 1 << tail, 0, ones)
        return self.one_of(self.below(2**bits), some, some) & np.uint64(ones)

    def floats(self, kind: str) -> Words:
        mantissa = _MANTISSA_BITS[kind]
        top = 2 ** (BITS[kind] - 1 - mantissa) - 1
        bias, near = top // 2, self.below(4)
        anywhere = self.below(top + 1)
        # These span the integers and the narrower formats, or the ends of f32 for an f64.
        spans = [self.below(2 * reach) + bias - reach for reach in (8, 32, 68, 160)]
        edges = self.one_of(0, near, top - near, top, bias // 2 + near)
        exponent = self.one_of(*[bias - 1 + near] * 3, *spans, anywhere, edges, edges) & top
        sign = self.below(2) << BITS[kind] - 1
        return np.asarray(sign | exponent << mantissa | self.pattern(mantissa), np.uint64)

    def of_kind(self, kind: str) -> Words:
        if kind == "pred":
            return self.below(2)
        if kind == "count":
            return self.one_of(self.below(17), self.below(34), self.below(67), self.below(256))
        if kind.endswith("x2"):
            return np.asarray(self.floats(kind[:-2]) << 16 | self.floats(kind[:-2]), np.uint64)
        return self.floats(kind) if kind in _MANTISSA_BITS else self.pattern(BITS[kind])


def operands(seed: int, threads: int) -> Words:
    """A column for each thread, and ROWS_OF_A_KIND rows for each kind, in the order of BITS."""
    source = _Source(seed, threads)
    return np.concatenate([source.of_kind(kind) for kind in BITS])
