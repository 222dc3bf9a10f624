"""The presets against those of their libraries' argument checks that run without a GPU.

PyTorch's are in ../tests/test_torch.py. vLLM's and aiter's are inside their GPU code.
"""

import functools
from typing import Any

import pytest
import torch
import triton
import triton.language as tl
from flashinfer import mm_fp4  # type: ignore[import-not-found, unused-ignore]
from flashinfer.gemm import gemm_base  # type: ignore[import-not-found, unused-ignore]
from triton.backends.compiler import GPUTarget

import fpemu

ON_CPU: dict[str, Any] = {"device": "cpu", "repeats": 1, "save": False}


@functools.wraps(mm_fp4)
def checked_mm_fp4(*inputs: Any, out: Any = None, **options: Any) -> Any:
    """Has FlashInfer's signature and its checks, and leaves the product to fpemu."""
    gemm_base._check_mm_fp4_problem_size(*inputs, out=out, **options)
    return fpemu.emulate(
        *inputs,
        like="flashinfer",
        a_format="mxfp4" if options.get("block_size") == 32 else "nvfp4",
        sfa_layout="flashinfer_8x4" if options.get("use_8x4_sf_layout") else None,
        out_dtype=options.get("out_dtype"),
    )


def check_fuzzing(kernel: Any, **settings: Any) -> None:
    assert set(fpemu.fuzz(kernel, **ON_CPU, **settings).verdicts) == {"bit-exact"}


def test_flashinfer_takes_what_fuzz_gives() -> None:
    for settings in (
        {},
        {"a_format": "mxfp4"},
        {"b_format": "mxfp4", "out_dtype": "f16"},
        {"sfa_layout": "flashinfer_8x4"},
    ):
        check_fuzzing(checked_mm_fp4, like="flashinfer", trials=20, **settings)


def test_flashinfer_and_the_preset_take_the_same_alphas() -> None:
    m, n = 128, 256
    case = fpemu.generate(m, n, 128, sfa_layout="blocked_128x4", sfb_layout="blocked_128x4")
    a, b, sfa, sfb = (torch.from_numpy(case[name].view("u1")) for name in ("a", "b", "sfa", "sfb"))
    inputs = a, b.T, sfa.view(m, -1), sfb.view(n, -1).T
    for shape in [(), (1,), (1, 1), (m,), (m, 1), (1, m), (2, m // 2)]:
        gemm_base._check_mm_fp4_problem_size(*inputs, torch.ones(shape))
        assert fpemu.emulate(*inputs, torch.ones(shape), like="flashinfer").shape == (m, n)
    for shape in [(n,), (1, n), (m, n), (2,)]:
        with pytest.raises(ValueError, match="one scale per row"):
            gemm_base._check_mm_fp4_problem_size(*inputs, torch.ones(shape))
        with pytest.raises(fpemu.Error, match="rows of A"):
            fpemu.emulate(*inputs, torch.ones(shape), like="flashinfer")


def one_tile(
    a: tl.tensor,
    sfa: tl.tensor,
    b: tl.tensor,
    sfb: tl.tensor,
    out: tl.tensor,
    SHAPES: tl.constexpr,
    FORMATS: tl.constexpr,
) -> None:
    """A Triton kernel that loads each tensor whole, in the shape that fpemu gave it."""
    rows = tl.arange(0, 128)[:, None]
    columns = tl.arange(0, 128)[None, :]
    x = tl.load(a + rows * SHAPES[0] + tl.arange(0, SHAPES[0])[None, :])
    y = tl.load(b + tl.arange(0, SHAPES[2])[:, None] * 128 + columns)
    x_scales = None
    if sfa is not None:
        x_scales = tl.load(sfa + rows * SHAPES[1] + tl.arange(0, SHAPES[1])[None, :])
    y_scales = tl.load(sfb + rows * SHAPES[3] + tl.arange(0, SHAPES[3])[None, :])
    tl.store(
        out + rows * 128 + columns, tl.dot_scaled(x, x_scales, FORMATS[0], y, y_scales, FORMATS[1])
    )


def compile_for_blackwell(inputs: tuple[Any, ...], formats: tuple[str, str]) -> str:
    """The PTX of `one_tile` for these tensors."""
    types = {torch.uint8: "*u8", torch.float8_e4m3fn: "*fp8e4nv", torch.bfloat16: "*bf16"}
    a, sfa, b, sfb = inputs
    assert (len(a), b.shape[1], len(sfb)) == (128, 128, 128)
    shapes = a.shape[1], 0 if sfa is None else sfa.shape[1], b.shape[0], sfb.shape[1]
    constants = {"SHAPES": shapes, "FORMATS": formats} | ({"sfa": None} if sfa is None else {})
    signature = {
        name: "constexpr" if tensor is None else types[tensor.dtype]
        for name, tensor in zip(("a", "sfa", "b", "sfb"), inputs, strict=True)
    } | {"out": "*fp32", "SHAPES": "constexpr", "FORMATS": "constexpr"}
    source = triton.compiler.ASTSource(triton.jit(one_tile), signature, constants)
    return str(triton.compile(source, target=GPUTarget("cuda", 100, 32)).asm["ptx"])


def test_triton_compiles_what_fuzz_gives_to_the_right_instruction() -> None:
    def check(a_format: str, b_format: str, formats: tuple[str, str], instruction: str) -> None:
        settings: dict[str, Any] = {"like": "triton", "a_format": a_format, "b_format": b_format}

        def kernel(*inputs: Any) -> Any:
            assert instruction in compile_for_blackwell(inputs, formats)
            return fpemu.emulate(*inputs, **settings)

        check_fuzzing(kernel, shapes=[(128, 128, 128)], trials=1, **settings)

    check("mxfp4", "mxfp4", ("e2m1", "e2m1"), "kind::mxf4.")
    check("nvfp4", "nvfp4", ("e2m1", "e2m1"), "kind::mxf4nvf4")
    check("mxfp8_e4m3", "mxfp4", ("e4m3", "e2m1"), "kind::mxf8f6f4")
    check("bf16", "mxfp4", ("bf16", "e2m1"), "kind::f16")
