"""Tests of the stand-in for aiter. test_simulated_pytorch.py runs them in `fpemu simulate`."""

import aiter
import pytest
import torch
from aiter.ops.shuffle import shuffle_weight
from aiter.ops.triton.gemm.basic import gemm_a16wfp4, gemm_afp4wfp4
from aiter.ops.triton.quant import dynamic_mxfp4_quant
from aiter.utility import fp4_utils

N, K = 96, 512


def values(codes, scales):
    factors = fp4_utils.e8m0_to_f32(scales).repeat_interleave(32, dim=1)
    return (fp4_utils.mxfp4_to_f32(codes) * factors).double()


def operands(rows):
    x = torch.randn(rows, K, device="cuda").pow(3).bfloat16()
    return x, *dynamic_mxfp4_quant(x)


@pytest.mark.parametrize("m", [5, 64])
def test_every_gemm_gives_the_exact_sum(m):
    (x, a, sfa), (_, b, sfb) = operands(m), operands(N)
    want = (values(a, sfa) @ values(b, sfb).T).bfloat16()
    tiled_a, tiled_b = fp4_utils.e8m0_shuffle(sfa), fp4_utils.e8m0_shuffle(sfb)
    shuffled = shuffle_weight(b)
    for_triton = shuffled.view(N // 16, -1), tiled_b.view(-1, K)[: N // 32]
    scales_of_a = sfa if m < 32 else tiled_a.view(-1, K)[: m // 32]
    padded = torch.empty(64, N, dtype=torch.bfloat16, device="cuda")
    quantized = aiter.get_triton_quant(aiter.QuantType.per_1x32)(x, shuffle=True)
    for out in (
        aiter.gemm_a4w4(quantized[0], shuffled, quantized[1], tiled_b),
        aiter.gemm_a4w4(a, b, tiled_a, tiled_b, bpreshuffle=False),
        aiter.gemm_a4w4_asm(a, shuffled, tiled_a, tiled_b, padded)[:m],
        gemm_a16wfp4.gemm_a16wfp4(x, b, sfb),
        gemm_a16wfp4.gemm_a16wfp4_preshuffle(x, *for_triton),
        gemm_afp4wfp4.gemm_afp4wfp4(a, b, sfa, sfb),
        gemm_afp4wfp4.gemm_afp4wfp4_preshuffle(a, for_triton[0], scales_of_a, for_triton[1]),
    ):
        assert out.is_cuda and torch.equal(out, want)
    added = gemm_a16wfp4.gemm_a16wfp4(x, b, sfb, atomic_add=True, y=-want)
    assert added.abs().max() < want.abs().max() / 200


def test_arguments_are_checked():
    (x, a, sfa), (_, b, sfb) = operands(5), operands(N)
    tiled_a, tiled_b = fp4_utils.e8m0_shuffle(sfa), fp4_utils.e8m0_shuffle(sfb)
    assert tiled_b.shape == (256, K // 32) and sfa.stride() == (1, 5)
    with pytest.raises(AssertionError, match="multiple of 16"):
        shuffle_weight(a)
    with pytest.raises(AssertionError, match="prequant"):
        gemm_a16wfp4.gemm_a16wfp4_preshuffle(x, b.view(N // 16, -1), tiled_b, prequant=False)
    with pytest.raises(RuntimeError, match="only bf16"):
        aiter.gemm_a4w4(a, b, tiled_a, tiled_b, dtype=aiter.dtypes.fp32)
    with pytest.raises(RuntimeError, match="A_scale has the shape"):
        aiter.gemm_a4w4(a, b, sfa, tiled_b)
    with pytest.raises(ValueError, match="not on the card"):
        dynamic_mxfp4_quant(x.cpu())
