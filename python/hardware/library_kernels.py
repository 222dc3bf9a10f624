"""Other people's block-FP8 GEMMs, fused producers and MoE layers, each run on random inputs.

A kernel takes a `Draw` and gives its case, with the outputs. No case declares any arithmetic.
vLLM, which brings DeepGEMM along, is imported only by the kernels that need it.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

Case = dict[str, Any]
FP8 = torch.float8_e4m3fn
BLOCK = 128
EPS = 1e-6
# The gates share one function, which PyTorch would soon stop compiling and run eagerly.
torch._dynamo.config.recompile_limit = 64


class Draw:
    """Random tensors. `size` multiplies the dimensions, and odd seeds give outliers."""

    def __init__(self, seed: int, size: int) -> None:
        torch.manual_seed(seed)
        self.size, self.outliers = size, seed % 2 == 1

    def floats(self, *shape: int, scale: float = 1, dtype: Any = torch.bfloat16) -> Any:
        x = torch.randn(shape) * scale
        return (x * torch.where(torch.rand(shape) < 0.01 * self.outliers, 10, 1)).to(dtype)

    def fp8(self, *shape: int, rows: int = 1, columns: int = BLOCK, scale: float = 1) -> Any:
        """Codes, and an f32 scale for each tile of `rows` by `columns`."""
        x = self.floats(*shape, scale=scale, dtype=torch.float32)
        tiles = F.max_pool2d(x.abs().reshape(-1, *shape[-2:]), (rows, columns), ceil_mode=True)
        scales = (tiles / 448).reshape(*shape[:-2], *tiles.shape[-2:])
        spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        return (x / spread[..., : shape[-2], : shape[-1]]).to(FP8), scales


def _vllm(module: str) -> Any:
    return importlib.import_module(f"vllm.{module}")


def _fp8_utils() -> Any:
    return _vllm("model_executor.layers.quantization.utils.fp8_utils")


def _by_columns(x: Any) -> Any:
    return x.mT.contiguous().mT


def _block_operands(draw: Draw, b_rows: int = BLOCK, ragged: int = 0) -> Case:
    m, n, k = 24 * draw.size, 256 * draw.size - ragged, 512 * draw.size - ragged
    (a, sfa), (b, sfb) = draw.fp8(m, k), draw.fp8(n, k, rows=b_rows)
    return {"a": a, "b": b, "sfa": sfa, "sfb": sfb}


def _row_operands(draw: Draw) -> Case:
    m, n, k = 24 * draw.size, 128 * draw.size, 512 * draw.size
    (a, sfa), (b, sfb) = draw.fp8(m, k, columns=k), draw.fp8(n, k, columns=k)
    return {"a": a, "b": b, "sfa": sfa, "sfb": sfb}


def cublas_block(draw: Draw, b_rows: int = BLOCK, dtype: Any = torch.float32) -> Case:
    x = _block_operands(draw, b_rows)
    sfb = x["sfb"].t() if b_rows == BLOCK else x["sfb"].t().contiguous()
    return x | {
        "out": torch._scaled_mm(x["a"], x["b"].t(), _by_columns(x["sfa"]), sfb, out_dtype=dtype)
    }


def torch_rowwise(draw: Draw, dtype: Any = torch.bfloat16, bias: bool = False) -> Case:
    x = _row_operands(draw)
    x["bias"] = draw.floats(len(x["b"])) if bias else None
    out = torch._scaled_mm(x["a"], x["b"].t(), x["sfa"], x["sfb"].t(), x["bias"], out_dtype=dtype)
    return x | {"out": out}


def cublas_fp8_out(draw: Draw) -> Case:
    x = _row_operands(draw)
    x["sfa"], x["sfb"] = x["sfa"].mean(), x["sfb"].mean()
    return x | {"out": torch._scaled_mm(x["a"], x["b"].t(), x["sfa"], x["sfb"], out_dtype=FP8)}


def cublas_gelu(draw: Draw) -> Case:
    m, n, k = 24 * draw.size, 128 * draw.size, 256 * draw.size
    a, b, bias = draw.floats(m, k), draw.floats(n, k, scale=k**-0.5), draw.floats(n)
    out = torch._addmm_activation(bias, a, b.t(), use_gelu=True)
    return {"a": a, "b": b, "bias": bias, "activation": "gelu_tanh", "out": out}


def torch_grouped(draw: Draw) -> Case:
    n, k = 64 * draw.size, 256 * draw.size
    ends = torch.tensor([16, 16, 64, 80], dtype=torch.int32) * draw.size
    (a, sfa), (b, sfb) = draw.fp8(80 * draw.size, k, columns=k), draw.fp8(4, n, k, columns=k)
    out = torch._scaled_grouped_mm(a, b.mT, sfa[:, 0], sfb[..., 0], ends, out_dtype=torch.bfloat16)
    return {"a": a, "b": b, "sfa": sfa, "sfb": sfb, "offsets": ends, "out": out}


def vllm_triton_block(draw: Draw, dtype: Any = torch.float32, ragged: int = 0) -> Case:
    x = _block_operands(draw, ragged=ragged)
    out = _fp8_utils().w8a8_triton_block_scaled_mm(*x.values(), [BLOCK, BLOCK], dtype)
    return x | {"out": out}


def vllm_cutlass(draw: Draw, block: bool) -> Case:
    x = _block_operands(draw) if block else _row_operands(draw)
    x["bias"] = None if block else draw.floats(len(x["b"]))
    out = _vllm("_custom_ops").cutlass_scaled_mm(
        x["a"], x["b"].t(), _by_columns(x["sfa"]), x["sfb"].t(), torch.bfloat16, x["bias"]
    )
    return x | {"out": out}


def deepgemm(draw: Draw) -> Case:
    x = _block_operands(draw)
    out = torch.empty(len(x["a"]), len(x["b"]), dtype=torch.bfloat16)
    _vllm("third_party.deep_gemm").fp8_gemm_nt((x["a"], x["sfa"]), (x["b"], x["sfb"]), out)
    return x | {"out": out}


def deepgemm_grouped(draw: Draw, masked: bool) -> Case:
    library, n, k = _vllm("third_party.deep_gemm"), 128 * draw.size, 256 * draw.size
    counts = torch.tensor([37, 0, 128], dtype=torch.int32)
    rows = (3, BLOCK) if masked else (2 * BLOCK,)
    (a, sfa), (b, sfb) = draw.fp8(*rows, k), draw.fp8(3, n, k, rows=BLOCK)
    case = {"a": a, "b": b, "sfa": sfa, "sfb": sfb, "out": draw.floats(*rows, n)}
    if masked:
        library.m_grouped_fp8_gemm_nt_masked((a, sfa), (b, sfb), case["out"], counts, 64)
        return case | {"counts": counts}
    ids = torch.tensor([0] * 37 + [-1] * 91 + [2] * 128, dtype=torch.int32)
    library.m_grouped_fp8_gemm_nt_contiguous((a, sfa), (b, sfb), case["out"], ids)
    return case | {"group_ids": ids}


def quantizer(quantize: Callable[[Any], Any], draw: Draw) -> Case:
    x = draw.floats(32 * draw.size, 768 * draw.size)
    x[1] = 0
    codes, scales = quantize(x)
    return {"x": x, "x_codes": codes, "x_scale": scales}


def _vllm_group_quantizer(x: Any, **options: Any) -> Any:
    return _fp8_utils().per_token_group_quant_fp8(x, BLOCK, **{"use_ue8m0": False} | options)


def _vllm_triton_quantizer(x: Any, **options: Any) -> Any:
    """vLLM takes its Triton kernel for rows that are not contiguous."""
    return _vllm_group_quantizer(F.pad(x, (0, 8))[:, :-8], **options)


def _deepgemm_layout(x: Any, packed: bool) -> Any:
    """The scales as they lie in memory."""
    library = _vllm("third_party.deep_gemm.utils")
    codes, scales = library.per_token_cast_to_fp8(x, packed)
    laid = getattr(library, f"get_mn_major_tma_aligned{'_packed_ue8m0' * packed}_tensor")(scales)
    return codes, torch.empty(0, dtype=laid.dtype).set_(laid.untyped_storage())


def gate(
    function: Callable[[Any], Any],
    activation: str,
    draw: Draw,
    dtype: Any = torch.bfloat16,
    rows: int = 16,
) -> Case:
    x = draw.floats(rows * draw.size, 512 * draw.size, scale=2, dtype=dtype)
    out = function(x)
    outputs = {"out": out[0], "out_scale": out[1]} if isinstance(out, tuple) else {"out": out}
    return {"op": "gate", "x": x, "activation": activation, **outputs}


def _vllm_gate(name: str, x: Any) -> Any:
    _vllm("_custom_ops")
    out = torch.empty_like(x[:, : x.shape[1] // 2])
    getattr(torch.ops._C, name)(out, x)
    return out


def _torch_gate(activation: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def rmsnorm(
    function: Callable[..., Any], residual: bool, draw: Draw, dtype: Any = torch.bfloat16
) -> Case:
    """`function` takes x, the weight and the residual, which it may overwrite."""
    m, h = 16 * draw.size, 1024 * draw.size
    case = {"x": draw.floats(m, h, dtype=dtype), "weight": 1 + draw.floats(h, dtype=dtype) / 4}
    if residual:
        case["residual"] = draw.floats(m, h, dtype=dtype)
        case["residual_out"] = case["residual"].clone()
    out = function(case["x"].clone(), case["weight"], case.get("residual_out"))
    outputs = {"out": out[0], "out_scale": out[1]} if isinstance(out, tuple) else {"out": out}
    return case | {"eps": EPS, **outputs}


def _vllm_norm(x: Any, weight: Any, residual: Any) -> Any:
    if residual is None:
        _vllm("_custom_ops").rms_norm(out := torch.empty_like(x), x, weight, EPS)
        return out
    _vllm("_custom_ops").fused_add_rms_norm(x, residual, weight, EPS)
    return x


def _vllm_norm_per_token(x: Any, weight: Any, residual: Any) -> Any:
    return _vllm("_custom_ops").rms_norm_dynamic_per_token_quant(
        x, weight, EPS, FP8, residual=residual
    )


def _vllm_norm_per_block(x: Any, weight: Any, residual: Any) -> Any:
    return _vllm("_custom_ops").rms_norm_per_block_quant(
        x, weight, EPS, FP8, [1, BLOCK], residual=residual
    )


def _torch_norm(x: Any, weight: Any, _: Any) -> Any:
    return F.rms_norm(x, weight.shape, weight, EPS)


def _llama_norm(x: Any, weight: Any, _: Any) -> Any:
    llama = importlib.import_module("transformers.models.llama.modeling_llama")
    layer = llama.LlamaRMSNorm(len(weight), EPS)
    layer.weight.data = weight
    return layer(x).detach()


def vllm_moe(draw: Draw, scaling: str, tokens: int = 12, ranks: int = 1, topk: int = 3) -> Case:
    m, experts, h, i = tokens * draw.size, 4 * draw.size, 256 * draw.size, 128 * draw.size
    weights, ids = torch.randn(m, experts * ranks).softmax(-1).topk(topk)
    case = {"x": draw.floats(m, h), "topk_weights": weights, "topk_ids": ids.int()}
    for name, (n, k) in {"w1": (2 * i, h), "w2": (h, i)}.items():
        tile = {"rows": BLOCK} if scaling == "block" else {"columns": k}
        if scaling == "none":
            case[name] = draw.floats(experts, n, k, scale=k**-0.5)
        else:
            case[name], case[f"sf{name}"] = draw.fp8(experts, n, k, scale=k**-0.5, **tile)
    if ranks > 1:
        everyone = torch.arange(experts * ranks, dtype=torch.int32)
        case["expert_map"] = torch.where(everyone % ranks == 0, everyone // ranks, -1)
    case["out"] = _vllm("model_executor.layers.fused_moe.fused_moe").fused_experts_impl(
        *(case[name] for name in ("x", "w1", "w2", "topk_weights", "topk_ids")),
        use_fp8_w8a8=scaling != "none",
        per_channel_quant=scaling == "row",
        w1_scale=case.get("sfw1"),
        w2_scale=case.get("sfw2"),
        block_shape=[BLOCK, BLOCK] if scaling == "block" else None,
        global_num_experts=experts * ranks,
        expert_map=case.get("expert_map"),
    )
    recipe = {"block": "fp8_vllm", "row": "fp8_vllm_row", "none": None}[scaling]
    return case | {"a_recipe": recipe}


def _gates() -> dict[str, Callable[[Draw], Case]]:
    functions = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}
    kernels: dict[str, Callable[[Draw], Case]] = {}
    for name, function in functions.items():
        for library, run in {
            "torch": _torch_gate(function),
            "inductor": torch.compile(_torch_gate(function), dynamic=False),
            "vllm": partial(_vllm_gate, f"{name}_and_mul"),
        }.items():
            kernels[f"{library}-{name}"] = partial(gate, run, name)
            kernels[f"{library}-{name}-f32"] = partial(gate, run, name, dtype=torch.float32)
    return kernels


def _norms() -> dict[str, Callable[[Draw], Case]]:
    kernels: dict[str, Callable[[Draw], Case]] = {}
    for name, run in {
        "torch": _torch_norm,
        "inductor": torch.compile(_torch_norm, dynamic=False),
        "transformers": _llama_norm,
        "vllm": _vllm_norm,
    }.items():
        kernels[f"{name}-rmsnorm"] = partial(rmsnorm, run, False)
        kernels[f"{name}-rmsnorm-f32"] = partial(rmsnorm, run, False, dtype=torch.float32)
    return kernels | {
        "vllm-add-rmsnorm": partial(rmsnorm, _vllm_norm, True),
        "vllm-rmsnorm-fp8-row": partial(rmsnorm, _vllm_norm_per_token, False),
        "vllm-add-rmsnorm-fp8-row": partial(rmsnorm, _vllm_norm_per_token, True),
        "vllm-rmsnorm-fp8-block": partial(rmsnorm, _vllm_norm_per_block, False),
        "vllm-add-rmsnorm-fp8-block": partial(rmsnorm, _vllm_norm_per_block, True),
    }


KERNELS: dict[str, Callable[[Draw], Case]] = {
    "cublas-block": cublas_block,
    "cublas-block-bf16": partial(cublas_block, dtype=torch.bfloat16),
    "cublas-block-1x128": partial(cublas_block, b_rows=1),
    "torch-rowwise": torch_rowwise,
    "torch-rowwise-bias": partial(torch_rowwise, bias=True),
    "torch-rowwise-f32": partial(torch_rowwise, dtype=torch.float32),
    "cublas-fp8-out": cublas_fp8_out,
    "cublas-gelu": cublas_gelu,
    "torch-grouped": torch_grouped,
    "vllm-triton-block": vllm_triton_block,
    "vllm-triton-block-ragged": partial(vllm_triton_block, dtype=torch.bfloat16, ragged=48),
    "vllm-cutlass-block": partial(vllm_cutlass, block=True),
    "vllm-cutlass-rowwise": partial(vllm_cutlass, block=False),
    "deepgemm": deepgemm,
    "deepgemm-contiguous": partial(deepgemm_grouped, masked=False),
    "deepgemm-masked": partial(deepgemm_grouped, masked=True),
    "vllm-quant": partial(quantizer, _vllm_group_quantizer),
    "vllm-quant-pow2": partial(quantizer, partial(_vllm_group_quantizer, use_ue8m0=True)),
    "vllm-quant-triton": partial(quantizer, _vllm_triton_quantizer),
    "vllm-quant-triton-pow2": partial(quantizer, partial(_vllm_triton_quantizer, use_ue8m0=True)),
    "vllm-quant-row": partial(
        quantizer, lambda x: _vllm("_custom_ops").scaled_fp8_quant(x, use_per_token_if_dynamic=True)
    ),
    "vllm-quant-tensor": partial(quantizer, lambda x: _vllm("_custom_ops").scaled_fp8_quant(x)),
    "deepgemm-quant": partial(
        quantizer, lambda x: _vllm("third_party.deep_gemm.utils").per_token_cast_to_fp8(x, False)
    ),
    "deepgemm-quant-2d": partial(
        quantizer, lambda x: _vllm("third_party.deep_gemm.utils").per_block_cast_to_fp8(x, False)
    ),
    "deepgemm-quant-tma": partial(quantizer, partial(_deepgemm_layout, packed=False)),
    "deepgemm-quant-packed": partial(quantizer, partial(_deepgemm_layout, packed=True)),
    **_gates(),
    "vllm-swiglu-oai": lambda draw: (
        gate(partial(_vllm_gate, "swigluoai_and_mul"), "swiglu_oai", draw)
        | {"gate_order": "interleaved"}
    ),
    "vllm-silu-fp8-block": partial(
        gate, lambda x: _vllm("_custom_ops").silu_and_mul_per_block_quant(x, BLOCK, FP8), "silu"
    ),
    "vllm-triton-silu-fp8-block": partial(
        gate,
        lambda x: _fp8_utils().silu_mul_per_token_group_quant_fp8_colmajor(x, use_ue8m0=False),
        "silu",
        rows=BLOCK,
    ),
    **_norms(),
    "vllm-moe-block": partial(vllm_moe, scaling="block"),
    "vllm-moe-block-many-tokens": partial(vllm_moe, scaling="block", tokens=160),
    "vllm-moe-block-two-ranks": partial(vllm_moe, scaling="block", ranks=2, topk=6),
    "vllm-moe-row": partial(vllm_moe, scaling="row"),
    "vllm-moe-bf16": partial(vllm_moe, scaling="none"),
}
