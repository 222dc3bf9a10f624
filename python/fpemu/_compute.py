"""Computing products: by emulation, or with fpemu's production kernels."""

import sys
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arrays import Array, Kind, integers, is_torch, torch_view
from ._case import Case, checked_settings, role_of
from ._errors import Error, plain_errors


@dataclass(frozen=True)
class Run:
    """A production kernel's result. For a grouped GEMM each field is a list."""

    out: Array
    kernel: Any
    """The kernel's name."""
    arithmetic: Any
    """The settings under which `emulate` reproduces every bit of `out`."""


_Kernels = list[tuple[str, dict[str, str]]]


def _on_gpu(case: Case, name: str, kind: Kind) -> _core.Tensor:
    torch, value = sys.modules["torch"], case.arrays[name]
    if isinstance(value, int | float):
        value = torch.full((), value, dtype=torch.float32, device=kind.device)
    elif not is_torch(value):
        tensor = Case({name: value}, case.settings).tensors()[name]
        value = kind.typed(integers(tensor).copy(), tensor.dtype)
    if role_of(name).startswith(("alpha", "bias")) and value.is_floating_point():
        value = value.float()  # or the C++ side would have to do that on the host
    return torch_view(value, name, kind.device)


def _launch(case: Case, kind: Kind, production: bool) -> tuple[dict[str, Array], _Kernels] | None:
    """On the arrays' own memory and the current stream. None if the host has to prepare them."""
    torch = sys.modules["torch"]
    made: dict[int, Array] = {}

    def allocate(dtype: str, shape: list[int]) -> int:
        out = torch.empty(shape, dtype=kind.dtype(dtype), device=kind.device)
        made[out.data_ptr()] = out
        return int(out.data_ptr())

    tensors = {name: _on_gpu(case, name, kind) for name in case.arrays}
    stream = torch.cuda.current_stream(kind.device).cuda_stream
    ran = _core.launch(tensors, case.settings, production, kind.device.index, stream, allocate)
    if ran is None:
        return None
    outputs = {
        name: kind.array(out) if 0 in out.shape else made[out.pointer]
        for name, out in ran[0].items()
    }
    return outputs, ran[1]


def _compute(case: Case, device: str | None, production: bool) -> tuple[Array, _Kernels]:
    case.warn_of_unused()
    kind = case.kind
    own = f"cuda:{kind.device.index}" if kind.on_cuda else "cuda"
    device = str(device or (own if production else kind.engine()))
    with kind.guard():
        ran = _launch(case, kind, production) if kind.on_cuda and device in (own, "cuda") else None
        if ran is None:
            if production:
                tensors, kernels = _core.run(case.tensors(), case.settings, device)
            else:
                tensors, kernels = _core.emulate(case.tensors(), case.settings, device), []
            ran = {name: kind.array(tensor) for name, tensor in tensors.items()}, kernels
    outputs, kernels = ran
    groups = sum(name.endswith(".out") for name in outputs)
    if groups == len(outputs):
        return [outputs[f"{group}.out"] for group in range(groups)], kernels
    return (outputs["out"] if len(outputs) == 1 else outputs), kernels


def emulate(*inputs: Array, device: str | None = None, **case: Any) -> Array:
    """The bits that a matrix unit gives, as the caller's kind of array on the caller's device.

    The arguments are those of `verify`. `unit` names the unit or card; the default is the exact
    sum, rounded once. A list of groups gives a list. An operation with several outputs, such as
    codes and their scales, gives a dictionary, so that `verify(**case, **emulate(**case))` works.
    """
    with plain_errors():
        return _compute(Case.of(inputs, case), device, production=False)[0]


def _run(out: Array, kernels: _Kernels) -> Run:
    if not isinstance(out, list):  # the groups of a stack all run the same kernel
        return Run(out, *kernels[0])
    rest = iter(kernels)
    each = [(None, None) if 0 in group.shape else next(rest) for group in out]
    return Run(out, [name for name, _ in each], [arithmetic for _, arithmetic in each])


def run(*inputs: Array, device: str | None = None, **case: Any) -> Run:
    """Runs fpemu's production kernel for the case, and says which arithmetic it follows.

    On PyTorch's CUDA tensors it is launched on the current stream, without waiting. Other arrays
    are copied to `device` ("cuda" or "vulkan") and back.
    """
    with plain_errors():
        return _run(*_compute(Case.of(inputs, case), device, production=True))


def gemm(*inputs: Array, device: str | None = None, **case: Any) -> Array:
    """The output of `run`."""
    with plain_errors():
        return _compute(Case.of(inputs, case), device, production=True)[0]


def generate(
    m: int,
    n: int,
    k: int | None = None,
    *,
    profile: str = "gaussian",
    seed: int = 0,
    batch: int = 1,
    dual: bool = False,
    experts: int = 8,
    topk: int = 2,
    residual: bool = False,
    arrays: str = "numpy",
    device: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    """A case's tensors and settings, for `emulate(**case)`. The default format is NVFP4.

    `fpemu list profiles` shows the kinds of values. The same arguments give the same bytes on
    every machine. With `op=`, `m` counts the tokens and `n` the columns of the result. Only a GEMM
    and a MoE layer have a `k`, which for MoE is the intermediate size.
    """
    if seed < 0:
        raise Error(f"the seed must not be negative, but it is {seed}")
    kind = Kind.named(arrays, device)
    with plain_errors():
        given = checked_settings(settings)
        if k is None and _core.spelled_out(given).get("op", "gemm") in ("gemm", "moe"):
            raise Error("this operation has three sizes: generate(m, n, k)")
        sizes = m, n, 1 if k is None else k, batch, experts, topk
        tensors, used = _core.generate(sizes, profile, seed, dual, residual, given)
    return {name: kind.array(tensor) for name, tensor in tensors.items()} | used
