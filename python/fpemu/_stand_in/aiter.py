"""The package `aiter`, for a program that runs on mi355x: its modules, and what each holds."""

import importlib.abc
import importlib.machinery
from types import ModuleType
from typing import Any, NoReturn

import torch

from . import aiter_functions as served
from . import refuse

_DTYPES = {
    "fp4x2": torch.float4_e2m1fn_x2,
    "fp8": torch.float8_e4m3fn,
    "fp8_e8m0": torch.float8_e8m0fnu,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 32, 64)},
}


def _named(*functions: Any) -> dict[str, Any]:
    return {function.__name__: function for function in functions}


_A4W4 = _named(served.gemm_a4w4, served.gemm_a4w4_asm, served.gemm_a4w4_blockscale)
_A16WFP4 = _named(served.gemm_a16wfp4, served.gemm_a16wfp4_preshuffle)
_AFP4WFP4 = _named(
    served.gemm_afp4wfp4, served.gemm_afp4wfp4_preshuffle, served.gemm_afp4wfp4_preshuffled_scales
) | {"gemm_afp4wfp4_preshuffled_weight_scales": served.gemm_afp4wfp4_preshuffle}
_QUANTIZERS = _named(
    served.get_triton_quant,
    served.get_torch_quant,
    served.per_1x32_f4_quant,
    served.per_1x32_f4_quant_triton,
)

# By their paths below `aiter`.
_MODULES: dict[str, dict[str, Any]] = {
    "": _A4W4 | _QUANTIZERS | _named(served.QuantType),
    "dtypes": _DTYPES,
    "ops.enum": _named(served.QuantType),
    "ops.gemm_op_a4w4": _A4W4,
    "ops.quant": _QUANTIZERS,
    "ops.shuffle": _named(served.shuffle_weight, served.shuffle_scale),
    "ops.triton.gemm.basic.gemm_a16wfp4": _A16WFP4,
    "ops.triton.gemm.basic.gemm_afp4wfp4": _AFP4WFP4,
    "ops.triton.gemm_a16wfp4": _A16WFP4,
    "ops.triton.gemm_afp4wfp4": _AFP4WFP4,
    "ops.triton.quant": _named(served.dynamic_mxfp4_quant),
    "ops.triton.quant.quant": _named(served.dynamic_mxfp4_quant),
    "utility.dtypes": _DTYPES,
    "utility.fp4_utils": _named(served.mxfp4_to_f32, served.e8m0_to_f32, served.e8m0_shuffle)
    | {"dynamic_mxfp4_quant": served.typed_mxfp4_quant},
}


class _Module(ModuleType):
    """Any other name can be imported, since a program need not use it. A call of it is refused."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return importlib.import_module(f"{self.__name__}.{name}")

    def __call__(self, *_arguments: Any, **_keywords: Any) -> NoReturn:
        refuse(f"{self.__name__} is not covered. Of aiter, fpemu has MXFP4's GEMMs and quantizers.")


class _Loader(importlib.abc.Loader):
    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES.get(module.__name__.partition(".")[2], {}))


def spec_of(name: str) -> importlib.machinery.ModuleSpec:
    return importlib.machinery.ModuleSpec(name, _Loader(), is_package=True)
