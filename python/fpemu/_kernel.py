"""Calling a user's kernel with the arguments that `fuzz` and `probe` make."""

import functools
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import _core, _scaled_mm
from ._arrays import Array, Kind, integers, is_array, is_torch, to_tensor
from ._case import POSITIONAL, checked_settings
from ._errors import Error
from ._simulate import simulations

_GUARD_BYTES = 1 << 16
_POISON = -1  # all ones: a NaN
_DUAL = ("a", "b1", "b2", "sfa", "sfb1", "sfb2", "alpha")
_FURTHER_ROLES = ("alpha", "out_scale", "out_global_scale")
_DTYPE_KEYWORDS = ("out_dtype", "output_dtype", "dtype")
# PyTorch's functions, or wrappers of them, may show no signature.
_UNLISTED_DTYPE_KEYWORDS = {"torch._scaled_mm": "out_dtype", _scaled_mm.PRESET: "output_dtype"}


def _kind(arrays: str | None, device: Any, like: bool) -> Kind:
    """The presets' libraries take PyTorch's tensors, on a GPU if there is one.

    Simulated kernels take them on the CPU.
    """
    if simulations:
        return Kind.named(arrays or "torch", device)
    wants_torch = (like or device not in (None, "cpu")) and importlib.util.find_spec("torch")
    kind = Kind.named(arrays or ("torch" if wants_torch else "numpy"), device)
    if kind.library == "torch" and device is None and sys.modules["torch"].cuda.is_available():
        return Kind.named("torch", "cuda")
    return kind


class _Guarded:
    """A copy of a tensor between two guards, which show reads and writes that miss it."""

    def __init__(self, tensor: _core.Tensor, kind: Kind, poisoned: bool) -> None:
        size, guard = tensor.item_bytes, _GUARD_BYTES // tensor.item_bytes
        self._guard, self._fill = guard, _POISON if poisoned else 0
        memory = np.full(math.prod(tensor.shape) + 2 * guard, self._fill, f"i{size}")
        strides = [step * size for step in tensor.strides]
        items = np.lib.stride_tricks.as_strided(memory[guard:], tensor.shape, strides)
        items[...] = integers(tensor)
        self._before = memory.copy()
        self._memory: Array = memory
        if kind.library == "torch":
            self._memory = sys.modules["torch"].from_numpy(memory).to(kind.device)
            view = self._memory.as_strided(tensor.shape, tensor.strides, guard)
            self.array: Array = view.view(kind.dtype(tensor.dtype))
        else:
            self.array = kind.typed(items, tensor.dtype)

    def breached(self) -> bool:
        ends = self._memory[: self._guard], self._memory[-self._guard :]
        return any(bool((end != self._fill).any()) for end in ends)

    def changed(self) -> bool:
        now = self._memory.cpu().numpy() if is_torch(self._memory) else self._memory
        return not np.array_equal(now, self._before)


def _nested(entries: Mapping[str, Array]) -> Any:
    """`0.1` and `0.2` back into the lists and tuples that they are paths in."""
    parts: dict[int, dict[str, Array]] = {}
    for path, value in entries.items():
        head, _, rest = path.partition(".")
        parts.setdefault(int(head), {})[rest] = value
    items = [part[""] if "" in part else _nested(part) for _, part in sorted(parts.items())]
    return tuple(items) if all("" in part for part in parts.values()) else items


def _format_keywords(settings: Mapping[str, str]) -> dict[str, Any]:
    """What FlashInfer must be told, since it does not look at dtypes or shapes for it."""
    keywords: dict[str, Any] = {}
    if settings.get("like") != "flashinfer.mm_fp4":
        return keywords
    if "mxfp4" in (settings.get("a_format"), settings.get("b_format")):
        keywords |= {"block_size": 32, "use_nvfp4": False}
    if settings.get("sfa_layout") == "flashinfer_8x4":
        keywords["use_8x4_sf_layout"] = True
    return keywords


def _gpumode_config(named: Mapping[str, Array]) -> dict[str, int]:
    """The sizes that end the tuple of moe-mxfp4. No expert is a shared one."""
    (tokens, hidden), (experts, rows, _) = named["x"].shape, named["w1"].shape
    slots = named["topk_ids"].shape[1]
    return {
        **dict.fromkeys(("d_hidden", "d_hidden_pad"), hidden),
        **dict.fromkeys(("d_expert", "d_expert_pad"), rows // 2),
        **dict.fromkeys(("n_experts_per_token", "total_top_k"), slots),
        "n_routed_experts": experts,
        "n_shared_experts": 0,
        "bs": tokens,
    }


class Kernel:
    """Works out from its signature how a callable takes its arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        settings: Mapping[str, Any],
        arrays: str | None,
        device: Any,
    ) -> None:
        if not callable(function):
            raise Error(f"the kernel must be a callable, not {type(function).__name__}")
        self._function = function
        self.settings = checked_settings(settings)
        self._preset = _core.preset(self.settings["like"]) if "like" in self.settings else None
        self.kind = _kind(arrays, device, self._preset is not None)
        self.raised: Exception | None = None
        """The last exception that the kernel raised."""
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # written in C, as PyTorch's functions are
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._names = {p.name for p in plain if p.kind != p.POSITIONAL_ONLY}
        required = {p.name for p in plain if p.default is p.empty}
        dual = "b1" in self._names
        roles = self._preset.roles if self._preset else _DUAL if dual else POSITIONAL
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._op = _core.spelled_out(self.settings).get("op", "gemm")
        format_keywords = _format_keywords(self.settings)
        extras = {"out", *_DTYPE_KEYWORDS, *format_keywords}
        self._scale_roles = [role for role in roles if role.startswith("sf")]
        self._required = required
        self._by_name = (
            "a" in self._names
            and required <= {*roles, *_FURTHER_ROLES, *extras}
            and (not self._names.isdisjoint({"b", "b1"}))
        )
        slots = sum(p.kind != p.KEYWORD_ONLY and p.name not in extras for p in plain)
        open_ended = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.takes = sorted(self._names)
        """The names of its parameters, which say what a call may hold."""
        if self._preset and not self._by_name:  # alpha goes by its place, whatever its name
            self.takes = sorted(self._names - {"alpha"})
            if "alpha" in roles and (open_ended or slots >= len(roles)):
                self.takes.append("alpha")
        # A kernel's own default dtype stands, unless the settings name one.
        wanted = self._names if "out_dtype" in self.settings else required
        self._dtype_keyword = next((name for name in _DTYPE_KEYWORDS if name in wanted), None)
        bound = function.keywords if isinstance(function, functools.partial) else {}
        unlisted = _UNLISTED_DTYPE_KEYWORDS.get(self.settings.get("like", ""))
        if unlisted and self._takes_any and unlisted not in {*bound, *self._names}:
            self._dtype_keyword = unlisted
        self._keywords = {
            name: value
            for name, value in format_keywords.items()
            if name not in bound and (self._takes_any or name in self._names)
        }

    def _invoke_layer(self, pairs: list[tuple[_core.Argument, Array]]) -> Any:
        """By the tensors' names in a case if the parameters have those, or else as the library."""
        named = {argument.role: array for argument, array in pairs if not argument.spare}
        if not self._preset or ("x" in self._names and self._required <= set(named)):
            inputs = {argument.role for argument, _ in pairs if not argument.is_output}
            if not self._takes_any and (missed := inputs - self._names):
                raise Error(f"the kernel needs parameters named {', '.join(sorted(missed))}")
            return self._function(**{k: v for k, v in named.items() if k in inputs | self._names})
        paths = {argument.path: array for argument, array in pairs if argument.path}
        positional = _nested({path: array for path, array in paths.items() if path.isdigit()})
        if self._preset.one_tuple:
            return self._function((*positional, _gpumode_config(named)))
        keywords: dict[str, Any] = {"out": named["out"]} if "out" in self._names else {}
        for path, array in paths.items():
            index, _, name = path.rpartition(".")
            if not name.isdigit():
                keywords[name] = [*keywords.get(name, []), array] if index else array
        return self._function(*positional, **keywords)

    def _invoke(self, call: _core.Call, arrays: list[Array]) -> Any:
        pairs = list(zip(call.arguments, arrays, strict=True))
        if self._op != "gemm":
            return self._invoke_layer(pairs)
        named = {argument.role: array for argument, array in pairs if not argument.spare}
        absent = [role for role in self._scale_roles if role not in named]
        for role in self._scale_roles:
            if f"{role}.1" in named:
                named[role] = [named[role], named.pop(f"{role}.1")]
        keywords = dict(self._keywords)
        if self._dtype_keyword:
            keywords[self._dtype_keyword] = named["out"].dtype
        if self._by_name:
            keywords |= {role: None for role in absent if role in self._required}
            return self._function(
                **{k: v for k, v in named.items() if k in self._names}, **keywords
            )
        paths = {argument.path: array for argument, array in pairs if argument.path}
        if self._preset and not self._preset.one_tuple:  # an absent scale keeps its place
            paths |= {str(self._preset.roles.index(role)): None for role in absent}
        positional = _nested(paths)
        if self._preset and self._preset.grouped:
            return self._function((*positional, [tuple(sizes) for sizes in call.sizes]))
        if self._preset and self._preset.one_tuple:
            return self._function(positional)
        if self._preset and self._preset.name == _scaled_mm.PRESET:
            positional = _scaled_mm.as_arguments(named, self.settings)
        keywords |= {name: named[name] for name in self._names & {"out", "out_scale"} & set(named)}
        return self._function(*positional, **keywords)

    def __call__(self, call: _core.Call) -> tuple[list[_core.Tensor], str]:
        """The outputs, or what the kernel did wrong."""
        placed = [
            _Guarded(argument.tensor, self.kind, call.poisoned) for argument in call.arguments
        ]
        pairs = list(zip(placed, call.arguments, strict=True))
        buffers = [one.array for one, argument in pairs if argument.is_output]
        if call.poisoned and self.kind.library == "torch":
            # A kernel that allocates its own output is likely to get this memory back.
            for buffer in buffers:
                sys.modules["torch"].full(
                    (buffer.nbytes,), _POISON, dtype=sys.modules["torch"].int8, device=buffer.device
                )
        try:
            result = self._invoke(call, [one.array for one in placed])
            if isinstance(result, Mapping):  # as `emulate` gives several outputs
                result = [result[given.role] for given in call.arguments if given.is_output]
            outputs = buffers if result is None else [result] if is_array(result) else list(result)
            tensors = [to_tensor(out, "out") for out in outputs]
            breached = [argument.role for one, argument in pairs if one.breached()]
            changed = [given.role for one, given in pairs if not given.is_output and one.changed()]
        except Exception as error:
            self.raised = error
            return [], f"raised {type(error).__name__}: {str(error).rstrip('.')}"
        if breached:
            return [], f'wrote outside "{breached[0]}"'
        if changed:
            return [], f'overwrote its input "{changed[0]}"'
        return tensors, ""
