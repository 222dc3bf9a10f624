"""Replaces the CUDA kernels of PyTorch's operators, which have no PTX, with the CPU's.

They are replaced in PyTorch's dispatcher. So they hold in every thread, and for the operators that
a C++ extension calls. An extension's own operators keep their kernels, which are simulated.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from . import log, poison_new_memory, products, raise_failure_of_kernels, refuse
from .tensors import copy, on_card, on_cpu

# These only manage memory, which the stand-in runtime does for them.
_KEPT = {"empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to"}
_KEPT |= {"_efficientzerotensor", "_resize_output_"}
# These have one implementation for all devices, which launches CUDA kernels by itself.
_ALSO_REPLACED = {"copy_", "convolution", "convolution_backward"}
# These take CPU tensors beside CUDA tensors. Any other takes only single numbers.
_MIXING = ("copy_", "index.", "_index_put_impl_", "_ctc_loss", "_foreach", "_fused")

_libraries: list[Any] = []  # a registration lasts as long as its library


@cache
def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@contextmanager
def _drawing_for(generator: Any) -> Iterator[None]:
    """The CPU draws the numbers. The CUDA generator's state alone decides which, and advances."""
    generator = generator or torch.cuda.default_generators[0]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _require_one_device(name: str, values: list[Any]) -> None:
    for value in values if not name.startswith(_MIXING) else ():
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dim() and value.numel():
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu"
            )


def _compute(name: str, operator: Any, arguments: Any, keywords: Any) -> Any:
    if (result := products.emulated(operator, arguments, keywords)) is not None:
        return result
    log(on_cpu=operator._opname)
    if name == "copy_":
        copy(*arguments[:2])
        return arguments[0]
    # Only CUDA's softmax takes f16 to f32, or back.
    if name in ("_softmax", "_log_softmax") and arguments[2]:
        return operator(arguments[0].float(), arguments[1], False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return operator(*arguments[:3], arguments[0].dtype).to(arguments[3])
    # The dispatcher has unwrapped any number that stood for a tensor. Another overload takes those.
    if not torch._C._should_allow_numbers_as_tensors(operator._opname) and any(
        isinstance(own.type, torch.TensorType) and not isinstance(value, torch.Tensor | None)
        for own, value in zip(operator._schema.arguments, arguments, strict=False)
    ):
        operator = operator.overloadpacket
    try:
        return operator(*arguments, **keywords)
    except NotImplementedError as error:
        refuse(f"PyTorch cannot run {name} on the CPU: {str(error).partition('. ')[0]}")


def _run(name: str, *arguments: Any, **keywords: Any) -> Any:
    __tracebackhide__ = True
    raise_failure_of_kernels()
    operator = _operator(name)
    outs = [keywords.get(own.name) for own in operator._schema.arguments if own.is_out]
    pairs: dict[int, tuple[Any, Any]] = {}  # by the id of a CUDA tensor or of its twin, both

    def for_cpu(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            if id(value) not in pairs:
                # An empty `out` is about to be resized, which only memory of its own can be.
                grows = value.numel() == 0 and any(value is out for out in outs)
                twin = torch.empty_like(value, device="cpu") if grows else on_cpu(value)
                pairs[id(value)] = pairs[id(twin)] = value, twin
            return pairs[id(value)][1]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return None if isinstance(value, torch.Generator) else value

    def for_card(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in pairs:
            return pairs[id(value)][0]
        return value if any(value is own for own in given) else on_card(value)

    with torch._C.DisableTorchFunction():
        given = tree_leaves((arguments, keywords))
        _require_one_device(name, given)
        generator = next((own for own in given if isinstance(own, torch.Generator)), None)
        draws = torch.Tag.nondeterministic_seeded in operator.tags
        with _drawing_for(generator) if draws else nullcontext():
            result = _compute(name, operator, *tree_map(for_cpu, (arguments, keywords)))
        for original, twin in pairs.values():
            if original.shape != twin.shape:
                original.resize_(twin.shape)
                copy(original, twin.clone())
        return tree_map(for_card, result)


def _is_replaced(name: str) -> bool:
    packet = name.partition(".")[0]
    if packet in _KEPT or not (
        name in _ALSO_REPLACED
        or torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CUDA")
    ):
        return False
    return not _operator(name).is_view


def install() -> None:
    if int((torch.version.cuda or "0").partition(".")[0]) < 12:
        # The program might skip its tests for want of a card, and seem to pass.
        refuse(f"PyTorch {torch.__version__} is not built for CUDA 12 or 13. Install PyPI's build.")
    poison_new_memory()
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for full_name in torch._C._dispatch_get_all_op_names():
            space, _, name = full_name.partition("::")
            if space == "aten" and _is_replaced(name):
                library.impl(name, partial(_run, name), "CUDA")
    # The closed libraries behind these switches have no twins on the CPU.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    # PyTorch would ask a real driver's management library how many cards there are.
    torch.cuda._device_count_nvml = lambda: 1
