"""Judges real kernels on this machine's GPU: `python python/hardware/check.py PART`."""

import argparse
import math
import random
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import library_kernels
import pytorch_kernels
import torch
import triton_kernels

import fpemu

F16_SHAPES = [
    (2048, 3072, 2048),
    (4096, 5120, 4096),
    *((s, s, s) for s in (128, 256, 512, 1024, 2048)),
]
FP8_SHAPES = [*F16_SHAPES[:2], (128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048)]


def judge(title: str, *arguments: Any, **case: Any) -> fpemu.Report:
    start = time.perf_counter()
    report = fpemu.verify(*arguments, **case)
    seconds = time.perf_counter() - start
    causes = [cause.id for cause in report.causes if cause.confirmed]
    print(
        f"{title}: {report.verdict} {report.arithmetic} {causes or ''} {seconds:.2f} s", flush=True
    )
    return report


def dense(options: argparse.Namespace) -> bool:
    reports = []
    for m, n, k in F16_SHAPES:
        a, b = torch.rand(m, k).half(), torch.rand(k, n).half()
        for name, kernel in (("cuBLAS", torch.mm), ("Triton", triton_kernels.matmul)):
            reports.append(judge(f"{name} f16 {m}x{n}x{k}", kernel(a, b), a, b, like="torch.mm"))
    return all(report.passes("bit-exact") for report in reports)


def fp8(options: argparse.Namespace) -> bool:
    reports = []
    for m, n, k in FP8_SHAPES:
        a, b = (torch.randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        inputs = a, b.t(), torch.tensor(0.37), torch.tensor(1.3)
        for fast in (False, True):
            out = torch._scaled_mm(*inputs, out_dtype=torch.bfloat16, use_fast_accum=fast)
            title = f"cuBLAS e4m3 {m}x{n}x{k}, use_fast_accum={fast}"
            reports.append(judge(title, out, *inputs, like="torch._scaled_mm"))
    return all(report.passes("bit-exact") for report in reports)


def mxfp4_inputs(m: int, n: int, k: int, layout: str = "linear") -> tuple[Any, Any, Any, Any]:
    """Normal values with 1% outliers."""
    x, y = (torch.randn(r, k) * torch.where(torch.rand(r, k) < 0.01, 100, 1) for r in (m, n))
    a, b = (
        fpemu.quantize(x, "mx_aiter_even"),
        fpemu.quantize(y, "mx_aiter_even", scale_layout=layout),
    )
    return a.codes, a.scales, b.codes.t().contiguous(), b.scales


def mxfp4(options: argparse.Namespace) -> bool:
    reports = []
    for m, n, k in triton_kernels.MXFP4_SHAPES:
        # On realistic MXFP4 every unit gives the exact sum. Widely spread scales tell them apart.
        spread = fpemu.generate(
            m, n, k, profile="adversarial", arrays="torch", device="cuda", like="triton.dot_scaled"
        )
        for name, inputs, dtype in (
            ("outliers", mxfp4_inputs(m, n, k), torch.bfloat16),
            (
                "adversarial",
                (spread["a"], spread["sfa"], spread["b"], spread["sfb"]),
                torch.float32,
            ),
        ):
            out = triton_kernels.mxfp4_matmul(*inputs, dtype=dtype)
            title = f"dot_scaled {m}x{n}x{k}, {name}"
            reports.append(judge(title, out, *inputs, like="triton.dot_scaled"))
    return all(report.passes("bit-exact") for report in reports)


def bugs(options: argparse.Namespace) -> bool:
    inputs = mxfp4_inputs(160, 256, 1088, "blocked_128x4")
    case = {"like": "triton.dot_scaled", "sfb_layout": "blocked_128x4", "alpha": 0.37}
    named = []
    for bug, cause in {"": None, **triton_kernels.BUGS}.items():
        out = triton_kernels.mxfp4_matmul(*inputs, alpha=0.37, bug=bug)
        report = judge(bug or "no bug", out, *inputs, **case)
        confirmed = [found.id for found in report.causes if found.confirmed]
        named.append(cause in confirmed if cause else report.passes())
        if options.keep:
            fpemu.save(options.keep / f"{cause or 'none'}.safetensors", *inputs, out=out, **case)
    return all(named)


def shapes(options: argparse.Namespace) -> bool:
    """torch.mm as it comes: f16 and bf16, each operand row-major or column-major."""
    verdicts: Counter[str] = Counter()
    for seed in range(options.first, options.first + options.count):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        step = draw.choice([1, 8, 8, 64])
        m, n, k = (
            math.ceil(math.exp(draw.uniform(math.log(least), math.log(most))) / step) * step
            for least, most in ((1, 2048), (1, 4096), (16, 16384))
        )
        dtype = draw.choice([torch.float16, torch.bfloat16])
        order = draw.choice(["NN", "NT", "TN", "TT"])
        a = (torch.randn(m, k) if order[0] == "N" else torch.randn(k, m).t()).to(dtype)
        b = (torch.randn(k, n) if order[1] == "N" else torch.randn(n, k).t()).to(dtype)
        out = torch.mm(a, b)
        report = judge(f"{seed} {m}x{n}x{k} {order} {dtype}", out, a, b, like="torch.mm")
        unproven = report.verdict == "rounding" and report.bit_equal == report.outputs
        verdicts["rounding, all bits reproduced" if unproven else report.verdict] += 1
        if report.verdict == "wrong":
            print(report)
            # Needs no model: with ones at the end of K and zeros elsewhere, each output is 8.
            a.zero_()[:, -8:] = 1
            print("eight ones sum to", torch.mm(a, torch.ones_like(b)).unique().tolist())
        elif options.keep and report.bit_equal < report.outputs:
            # A corner is enough to study the path along K.
            rows = min(m, max(32, 64 - n))
            columns = min(n, max(32, 64 - m))
            corner = {"a": a[:rows], "b": b[:, :columns], "out": out[:rows, :columns]}
            fpemu.save(options.keep / f"mm{seed}.safetensors", corner, like="torch.mm")
    print(dict(verdicts))
    return verdicts["wrong"] == 0


def verdict_of(out: Any, case: dict[str, Any]) -> tuple[str, object]:
    try:
        report = fpemu.verify(out, **case)
    except fpemu.Error as error:
        return "no verdict", error
    return report.verdict, report


def pytorch(options: argparse.Namespace) -> bool:
    """Each output as it comes, times 1.02, and with one k lost. No arithmetic is declared."""
    # Compiling takes seconds, so it gets one turn in nineteen.
    *eager, compiled = pytorch_kernels.KERNELS
    turns = [*eager * 3, compiled]
    verdicts: Counter[tuple[str, str, str]] = Counter()
    complaints = 0
    for seed in range(options.first, options.first + options.count):
        name, problem = turns[seed % len(turns)], pytorch_kernels.Problem(seed)
        kernel, case = pytorch_kernels.KERNELS[name](problem)
        try:
            right = kernel(case["a"])
        except RuntimeError as error:
            if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                raise
            verdicts["as it is", name, "cuBLAS has no kernel"] += 1
            continue
        fewer = case["a"].clone()
        fewer.view(torch.uint8).unflatten(-1, (problem.k, -1))[..., problem.k // 3, :] = 0
        outputs = {
            "as it is": right,
            "times 1.02": (right.float() * 1.02).to(right.dtype),
            "one k lost": kernel(fewer),
        }
        for change, out in outputs.items():
            verdict, report = verdict_of(out, case)
            verdicts[change, name, verdict] += 1
            title = f"{seed} {name} {problem} {case['a'].dtype} to {out.dtype}, {change}"
            passes = verdict in ("bit-exact", "rounding")
            bad = verdict == "wrong" if out is right else passes
            if out is right and isinstance(report, fpemu.Report):
                print(f"{title}: {verdict} {report.arithmetic}", flush=True)
            if bad or verdict == "no verdict":
                print(f"LOOK AT {title}\n{report}", flush=True)
                if options.keep:
                    fpemu.save(options.keep / f"{seed} {change}.safetensors", **case, out=out)
            # One k among thousands can vanish in the rounding of the output.
            complaints += bad and change != "one k lost"
    for key, count in sorted(verdicts.items()):
        print(*key, count, sep=": ")
    return complaints == 0


def libraries(options: argparse.Namespace) -> bool:
    """Whole operations of PyTorch, cuBLAS, vLLM and DeepGEMM. Odd seeds are twice as large."""
    verdicts: Counter[str] = Counter()
    for name, kernel in library_kernels.KERNELS.items():
        for seed in range(options.first, options.first + 2):
            case = kernel(library_kernels.Draw(seed, 1 + seed % 2))
            if options.keep:
                fpemu.save(options.keep / f"{name}.{seed}.safetensors", case)
            verdict, report = verdict_of(case.pop("out", None), case)
            verdicts[verdict] += 1
            exact = isinstance(report, fpemu.Report) and verdict == "bit-exact"
            found = getattr(report, "recipes", None) or getattr(report, "arithmetic", None)
            print(f"{name} {seed}: {verdict}", found if exact else f"\n{report}", flush=True)
    print(dict(verdicts))
    return set(verdicts) <= {"bit-exact", "rounding"}


def callables(options: argparse.Namespace) -> bool:
    def kernel(a: Any, sfa: Any, b: Any, sfb: Any) -> Any:
        return triton_kernels.mxfp4_matmul(a, sfa, b, sfb)

    found = fpemu.probe(kernel, like="triton.dot_scaled", sfb_layout="blocked_128x4")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    fp8 = {"like": "torch._scaled_mm", "a_format": "e4m3"}
    for title, function, settings in (
        ("torch.mm", torch.mm, {"like": "torch.mm"}),
        ("torch._scaled_mm", torch._scaled_mm, fp8),
        ("dot_scaled", kernel, {"like": "triton.dot_scaled", "multiples": (16, 16, 32)}),
    ):
        save = options.keep / f"fuzz-{title}.safetensors" if options.keep else None
        try:
            print(f"fuzz {title}:", fpemu.fuzz(function, save=save, **settings), flush=True)
        except fpemu.Mismatch as failure:
            print(f"fuzz {title}:", failure, flush=True)
    return (found["sfa"].name, found["sfb"].name) == ("linear", "blocked_128x4")


def main() -> None:
    known = dense, fp8, mxfp4, bugs, shapes, pytorch, libraries, callables
    parts = {part.__name__: part for part in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--first", type=int, default=0, help="the first seed of a random part")
    parser.add_argument("--count", type=int, default=240, help="how many problems it tries")
    parser.add_argument("--keep", type=Path, help="a folder for the cases worth a second look")
    options = parser.parse_args()
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__, flush=True)
    sys.exit(0 if parts[options.part](options) else 1)


if __name__ == "__main__":
    main()
