"""Fits the tables of approximate.h to a card's sweep, and prints them as a C++ header.

usage: fit_approximate.py FOLDER > formats/include/fpemu/formats/approximate_tables.h

FOLDER is what sweep_approximate.py wrote. A row is accepted only if it gives every bit of every
result that it covers.
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Row = tuple[int, int, int]
UNIT = 2.0**40  # sums have 40 fraction bits
STEPS = 1 << 17  # of the argument within a row


def folded_squares() -> Integers:
    """k * k / 2^19 for each k, from the partial products that weigh at least 2^19."""
    k = np.arange(STEPS, dtype=np.int64)
    total = np.zeros(STEPS, np.int64)
    for i, j in itertools.combinations_with_replacement(range(17), 2):
        weight = i + j + (i != j)
        if weight >= 19:
            total += (k >> i & k >> j & 1) << (weight - 19)
    return total


SQUARES = folded_squares()


def fit_row(results: NDArray[np.float32], fraction_bits: int, skip_first: bool) -> Row:
    """`results` are those of evenly spaced arguments. Each is its sum, cut toward zero."""
    k = np.arange(0, STEPS, STEPS // len(results))[int(skip_first) :]
    results = results[int(skip_first) :]
    low = np.ceil(results.astype(float) * UNIT).astype(np.int64)
    high = np.ceil(np.nextafter(results, np.float32(np.inf)).astype(float) * UNIT).astype(np.int64)
    high = np.maximum(high, low + (1 << (40 - fraction_bits)))
    terms = np.stack([np.ones(len(k)), k, SQUARES[k]], 1)
    weights = 1 / (high - low + 16.0)
    middle = (low + high) / 2 - low[0]
    _, slope, bend = np.linalg.lstsq(terms * weights[:, None], middle * weights, rcond=None)[0]
    # The coefficients are short, so their low bits are zero. The roundest pair that fits is taken.
    for grain, near, far in itertools.product((8, 4, 2, 1), (0, -1, 1), (0, -1, 1, -2, 2)):
        c1, c2 = (round(slope / grain) + near) * grain, (round(bend / 2) + far) * 2
        rest = c1 * k + c2 * SQUARES[k]
        least, most = int((low - rest).max()), int((high - rest).min())
        if least < most:
            return least, c1, c2
    raise SystemExit(f"no coefficients near {slope} and {bend} give these results")


def fit_table(folder: Path, name: str) -> list[Row]:
    results = np.cumsum(np.load(folder / f"{name}.npz")["steps"], dtype=np.int32).view(np.float32)
    if name == "ex2":
        results /= np.float32(2)
    count = 128 if name == "rcp" else len(results) // STEPS
    # Exact cases, such as rcp(1), do not come from the table.
    exact = name in ("rcp", "rsqrt", "lg2")
    rows = [
        fit_row(row, {"lg2": 36, "sin": 37}.get(name, 40), exact and i == 0)
        for i, row in enumerate(results.reshape(count, -1))
    ]
    if name != "lg2":
        return rows
    # Below 1, lg2 shows low bits of c0 that the sweep leaves open. All rows share those bits.
    shared = max(c0 % (1 << 14) for c0, _, _ in rows)
    return [(c0 >> 14 << 14 | shared, c1, c2) for c0, c1, c2 in rows]


def header(folder: Path) -> Iterator[str]:
    yield "// Written by formats/tools/fit_approximate.py, from a sweep of a Hopper card."
    yield "#pragma once\n\n#include <cstdint>\n\nnamespace fpemu::approximate {\n"
    yield "struct Row {\n  int64_t c0;\n  int32_t c1;\n  int32_t c2;\n};\n"
    yield "#ifdef __CUDA_ARCH__\n#define FPEMU_TABLE static __device__ const"
    yield "#else\n#define FPEMU_TABLE inline constexpr\n#endif\n\n// clang-format off"
    for name in ("rcp", "rsqrt", "sqrt", "ex2", "lg2", "tanh", "sin"):
        rows = [f"{{0x{c0:011X}, {c1}, {c2}}}," for c0, c1, c2 in fit_table(folder, name)]
        yield f"FPEMU_TABLE Row k{name.capitalize()}[{len(rows)}] = {{"
        yield from ("  " + " ".join(rows[i : i + 3]) for i in range(0, len(rows), 3))
        yield "};"
    yield "// clang-format on\n#undef FPEMU_TABLE\n\n}  // namespace fpemu::approximate"


if __name__ == "__main__":
    print("\n".join(header(Path(sys.argv[1]))))
