"""Buffers, and the faults in their index arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


def pick(random, *choices):
    return choices[random.integers(len(choices))]


@dataclass
class Buffer:
    """A batch of matrices in memory. The address is the sum of digit * stride."""

    shape: tuple
    digits: list  # (axis, step, size or None for the rest, stride)
    size: int

    @staticmethod
    def linear(batch, rows, columns):
        digits = [(0, 1, None, rows * columns), (1, 1, None, columns), (2, 1, None, 1)]
        return Buffer((batch, rows, columns), digits, batch * rows * columns)

    @staticmethod
    def blocked(batch, rows, columns):
        """NVIDIA's tiles of 128 x 4 scales."""
        stripe = -(-columns // 4) * 512
        matrix = -(-rows // 128) * stripe
        digits = [(0, 1, None, matrix), (1, 128, None, stripe), (2, 4, None, 512)]
        digits += [(1, 1, 32, 16), (1, 32, 4, 4), (2, 1, 4, 1)]
        return Buffer((batch, rows, columns), digits, batch * matrix)

    def indices(self):
        return list(np.indices(self.shape))

    def address(self, index, digits=None):
        return sum(
            (index[axis] // step if size is None else index[axis] // step % size) * stride
            for axis, step, size, stride in digits or self.digits
        )

    def lay(self, items):
        memory = np.zeros(self.size, items.dtype)
        memory[self.address(self.indices())] = items
        return memory


@dataclass
class Fault:
    kind: str
    words: str
    address: Callable  # of a list of three index arrays


def wrong_stride(random, buffer):
    live = [i for i, (axis, step, _, _) in enumerate(buffer.digits) if step < buffer.shape[axis]]
    which = pick(random, *live)
    axis, step, size, right = buffer.digits[which]
    finer = pick(random, 1, *(stride for *_, stride in buffer.digits if stride < right))
    near = right + finer * int(random.integers(1, 17)) * pick(random, -1, 1)
    stride = pick(random, 0, right // 2, 2 * right, abs(near), abs(near), abs(near))
    stride += stride == right
    digits = list(buffer.digits)
    digits[which] = (axis, step, size, stride)
    words = f"axis {axis} / {step} has the stride {stride} for {right}"
    return Fault("stride", words, lambda index: buffer.address(index, digits))


def wrong_offset(random, buffer):
    axis = pick(random, *(axis for axis in range(3) if buffer.shape[axis] > 1))
    sign = pick(random, -1, 1)
    if random.random() < 0.5:
        offset = sign * int(max(2, buffer.size / 4) ** random.random())
        return Fault("offset", f"address + {offset}", lambda index: buffer.address(index) + offset)
    shift = sign * int(max(2, buffer.shape[axis] / 2) ** random.random())

    def address(index):
        return buffer.address([x + shift if i == axis else x for i, x in enumerate(index)])

    return Fault("offset", f"axis {axis} + {shift}", address)


def swapped_digits(random, buffer):
    bits = [
        (axis, bit) for axis in range(3) for bit in range((buffer.shape[axis] - 1).bit_length())
    ]
    if len(bits) < 2:
        return wrong_offset(random, buffer)
    (x, i), (y, j) = (bits[n] for n in random.choice(len(bits), 2, replace=False))

    def address(index):
        differ = (index[x] >> i ^ index[y] >> j) & 1
        index = list(index)
        index[x] = index[x] ^ differ << i
        index[y] = index[y] ^ differ << j
        return buffer.address(index)

    return Fault("swap", f"bit {i} of axis {x} and bit {j} of axis {y} are swapped", address)


def draw_fault(random, buffer):
    return pick(random, wrong_stride, wrong_offset, swapped_digits)(random, buffer)


def draw_part(random, size, unit):
    """Some indices of an axis, in whole units: a range, or a part of each period."""
    units, index = -(-size // unit), np.arange(size) // unit
    if units < 2:
        return np.ones(size, bool), "all"
    if units >= 4 and random.random() < 0.25:
        period = 2 ** int(random.integers(1, (units // 2).bit_length()))
        half = pick(random, 0, 1)
        return index % period // (period // 2) == half, f"half {half} of each {period * unit}"
    first, end = sorted(random.choice(units + 1, 2, replace=False))
    first, end = pick(random, (first, end), (0, end), (first, units))
    return (first <= index) & (index < end), f"{first * unit}-{min(end * unit, size) - 1}"


def draw_region(random, axes):
    """A mask for each of `axes`, which maps names to (size, unit), and words for them."""
    masks = {name: np.ones(size, bool) for name, (size, _) in axes.items()}
    words = []
    for name in random.permutation(list(axes))[: pick(random, 0, 0, 1, 1, 2)]:
        masks[name], part = draw_part(random, *axes[name])
        words += [] if masks[name].all() else [f"{name} {part}"]
    return masks, ", ".join(words)


def read(random, memory, addresses):
    """What lies outside the buffer looks like its contents."""
    inside = (addresses >= 0) & (addresses < memory.size)
    return memory[np.where(inside, addresses, random.integers(memory.size, size=addresses.shape))]


def write(random, memory, addresses, items):
    """Stores in a random order, as threads do. Those outside the buffer are lost."""
    order = random.permutation(addresses.size)
    addresses, items = addresses.ravel()[order], items.ravel()[order]
    inside = (addresses >= 0) & (addresses < memory.size)
    memory[addresses[inside]] = items[inside]
    return memory
