"""Times fpemu's checks on CUDA tensors beside the check with a tolerance that they replace.

The peer widens the operands, multiplies them in f32 with PyTorch and calls `assert_close`. Each
time is the median of wall-clock runs. Each report is compared with the one from the CPU's engine.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

import fpemu

SHAPES = [(128, 4096, 7168), (512, 4096, 7168), (4096, 4096, 4096)]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
Case = dict[str, Any]


@dataclass(frozen=True)
class Row:
    name: str
    case: Case
    reference: Callable[[], Any] | None
    """The peer's result, or None if the output is wrong on purpose."""
    cause: str | None = None


@cache
def values_of_bytes() -> Any:
    values = torch.tensor(E2M1 + [-value for value in E2M1], device="cuda")
    codes = torch.arange(256, device="cuda")
    return torch.stack([values[codes % 16], values[codes // 16]], dim=1)


def widen_nvfp4(codes: Any, scales: Any) -> Any:
    values = values_of_bytes()[codes.view(torch.uint8).int()].view(*scales.shape, 16)
    return (values * scales.float()[..., None]).flatten(-2)


def widen_block_fp8(codes: Any, scales: Any) -> Any:
    tiles = codes.float().view(scales.shape[0], -1, scales.shape[1], 128)
    return (tiles * scales[:, None, :, None]).view(codes.shape)


def nvfp4(shape: tuple[int, int, int], profile: str) -> Row:
    case = fpemu.generate(*shape, profile=profile, arrays="torch", device="cuda", out_dtype="bf16")
    case["out"] = fpemu.emulate(**case, unit="blackwell")

    def reference() -> Any:
        product = widen_nvfp4(case["a"], case["sfa"]) @ widen_nvfp4(case["b"], case["sfb"]).T
        return product * case["alpha"] if "alpha" in case else product

    return Row(f"NVFP4, {profile}", case, reference)


def cublas_bf16(shape: tuple[int, int, int]) -> Row:
    m, n, k = shape
    a, b = (torch.randn(rows, k, device="cuda").bfloat16() for rows in (m, n))
    return Row("cuBLAS bf16", {"a": a, "b": b, "out": a @ b.T}, lambda: a.float() @ b.float().T)


def block_fp8(shape: tuple[int, int, int]) -> Row:
    m, n, k = shape
    a, b = (torch.randn(rows, k, device="cuda").mul(100).clamp(-448, 448) for rows in (m, n))
    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    sfa, sfb = (torch.rand(rows, k // 128, device="cuda").add(1) / 200 for rows in (m, n // 128))
    case = {"a": a, "b": b, "sfa": sfa, "sfb": sfb}
    case["out"] = fpemu.emulate(**case, unit="hopper", out_dtype="bf16")
    return Row("block FP8", case, lambda: widen_block_fp8(a, sfa) @ widen_block_fp8(b, sfb).T)


def faulty(shape: tuple[int, int, int], cause: str) -> Row:
    case = nvfp4(shape, "gaussian").case
    if cause == "nibble-order":
        codes = case["b"].view(torch.uint8)
        read = {"b": (codes >> 4 | codes << 4).view(case["b"].dtype)}
    else:
        read = {"sfb_layout": "blocked_128x4"}
    out = fpemu.emulate(**(case | read), unit="blackwell")
    return Row(f"failing: {cause}", case | {"out": out}, None, cause)


def fake_nvfp4(x: Any, global_scale: Any) -> Any:
    """Quantizes and widens again."""
    blocks = (x.float() * global_scale).view(len(x), -1, 16)
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).clamp(max=448)
    scales = scales.to(torch.float8_e4m3fn).float()
    scaled = (blocks / scales.clamp(min=2**-9)).clamp(-6, 6)
    step = torch.exp2(torch.floor(torch.log2(scaled.abs().clamp(min=1))) - 1)
    return (torch.round(scaled / step) * step * scales).view(x.shape)


def moe() -> Row:
    case = fpemu.generate(
        128, 7168, 512, op="moe", experts=33, topk=9, arrays="torch", device="cuda"
    )
    case["out"] = fpemu.emulate(**case, unit="blackwell")

    def product(x: Any, digit: int, expert: int) -> Any:
        global_scale = case[f"{'xh'[digit - 1]}_global_scale"].flatten()
        weights = widen_nvfp4(case[f"w{digit}"][expert], case[f"sfw{digit}"][expert])
        quantized = fake_nvfp4(x, global_scale[expert % len(global_scale)])
        return quantized @ weights.T * case[f"alpha{digit}"][expert]

    def reference() -> Any:
        out = torch.zeros_like(case["x"], dtype=torch.float32)
        for expert in range(len(case["w1"])):
            tokens, slots = torch.where(case["topk_ids"] == expert)
            gate, up = product(case["x"][tokens], 1, expert).chunk(2, dim=1)
            result = product(F.silu(gate) * up, 2, expert)
            out.index_add_(0, tokens, result * case["topk_weights"][tokens, slots, None])
        return out

    return Row("NVFP4 MoE", case, reference)


def rows() -> Iterator[tuple[str, Callable[[], Row]]]:
    makers: list[Callable[[tuple[int, int, int]], Row]] = [
        partial(nvfp4, profile="gaussian"),
        partial(nvfp4, profile="outliers"),
        cublas_bf16,
        block_fp8,
        partial(faulty, cause="nibble-order"),
        partial(faulty, cause="scale-layout"),
    ]
    for make in makers:
        for shape in SHAPES:
            yield " x ".join(map(str, shape)), partial(make, shape)
    yield "128 tokens, 9 of 33", moe


def milliseconds(work: Callable[[], object]) -> float:
    work()
    times: list[float] = []
    while len(times) < 3 or (len(times) < 25 and sum(times) < 0.5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure(row: Row) -> str:
    report = fpemu.verify(**row.case)
    on_cpu = fpemu.verify(**row.case, device="cpu")
    for field in ("verdict", "bit_equal", "out_of_bound", "causes"):
        assert getattr(report, field) == getattr(on_cpu, field), (report, on_cpu)
    assert report.drift["worst"] == on_cpu.drift["worst"], (report.drift, on_cpu.drift)
    if row.reference is None:
        assert [(cause.id, cause.confirmed) for cause in report.causes] == [(row.cause, True)]
        return f"{milliseconds(lambda: fpemu.verify(**row.case)):.0f} ms"
    assert report.verdict == "bit-exact", report
    out, reference = row.case["out"], row.reference
    room = 0.2 * out.float().abs().max().item()
    peer = milliseconds(
        lambda: torch.testing.assert_close(out, reference().to(out.dtype), rtol=0.02, atol=room)
    )
    check = fpemu.assert_moe if "w1" in row.case else fpemu.assert_gemm
    own = milliseconds(lambda: check(**row.case))
    found = report.arithmetic["unit"]
    return f"{own:.2f} ms, peer {peer:.2f} ms, ratio {own / peer:.2f}, found {found}"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for shape, make in rows():
        row = make()
        print(f"{row.name:24}{shape:24}{measure(row)}", flush=True)


if __name__ == "__main__":
    main()
