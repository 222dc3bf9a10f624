"""Calls of torchao's kernels, through their own launchers."""

import importlib
from typing import Any
from unittest.mock import patch

import torch
import torch.utils._triton

from .tensors import Tensors


def _torchao(module: str) -> Any:
    """Some of its modules define their kernels only if PyTorch sees a card."""
    importlib.import_module("torchao")
    with patch.object(torch.utils._triton, "has_triton", lambda: True):
        return importlib.import_module(f"torchao.{module}")


def blockwise_forward(t: Tensors) -> None:
    own = _torchao("prototype.blockwise_fp8_training.kernels")
    a, sfa = own.triton_fp8_blockwise_act_quant_lhs(t.bf16(128, 256))
    b, sfb = own.triton_fp8_blockwise_weight_quant_transposed_rhs(t.bf16(128, 256))
    own.triton_fp8_gemm_1x128_128x128(a, b, sfa, sfb)


def blockwise_backward(t: Tensors) -> None:
    own = _torchao("prototype.blockwise_fp8_training.kernels")
    own.triton_fp8_blockwise_weight_quant_rhs(t.bf16(128, 256))
    a, sfa = own.triton_fp8_blockwise_act_quant_transposed_lhs(t.bf16(256, 128))
    b, sfb = own.triton_fp8_blockwise_act_quant_rhs(t.bf16(256, 128))
    own.triton_fp8_gemm_1x128_128x1(a, b, sfa, sfb)


def blockwise_inference(t: Tensors) -> None:
    own = _torchao("kernel.blockwise_quantization")
    with patch.object(torch.utils._triton, "has_triton", lambda: True):
        a, sfa = own.fp8_blockwise_act_quant(t.bf16(40, 256))
    b, sfb = own.fp8_blockwise_weight_quant(t.bf16(128, 256))
    own.fp8_blockwise_weight_dequant(b, sfb)
    own.blockwise_fp8_gemm(a, sfa, b, sfb)


def rowwise_scales(t: Tensors) -> None:
    own = _torchao("prototype.moe_training.kernels.float8_rowwise")
    own.triton_fp8_rowwise_2d_scale_and_cast(t.bf16(40, 512), round_scales_to_power_of_2=True)
    own.triton_fp8_rowwise_3d_transpose_rhs(t.bf16(2, 128, 128).transpose(1, 2))
    own.triton_fp8_colwise_3d_scale_and_cast(t.bf16(2, 128, 128).transpose(1, 2))


def scales_by_expert(t: Tensors) -> None:
    """The rowwise twin is left out: in torchao 0.18 its blocks overwrite each other's outputs."""
    own = _torchao("prototype.moe_training.kernels.jagged_float8_scales")
    own.triton_fp8_per_group_colwise_scales(t.bf16(256, 128), t.listed(48, 160, 256))


WORKLOADS = [
    *(blockwise_forward, blockwise_backward, blockwise_inference),
    *(rowwise_scales, scales_by_expert),
]
