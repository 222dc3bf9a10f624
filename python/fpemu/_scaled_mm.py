"""The arguments of `torch.nn.functional.scaled_mm`, which names recipes and swizzles as well."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ._arrays import Array, dtype_name, is_array, is_torch
from ._errors import Error

PRESET = "torch.nn.functional.scaled_mm"

# In the order of their numbers in PyTorch's ScalingType and SwizzleType.
_RECIPES = (
    "TensorWise",
    "RowWise",
    "BlockWise1x16",
    "BlockWise1x32",
    "BlockWise1x128",
    "BlockWise128x128",
)
_SWIZZLES = ("NO_SWIZZLE", "SWIZZLE_32_4_4")
_TENSOR, _ROW, _BLOCK_16, _BLOCK_32, _LINE_128, _TILE_128 = range(6)
_FLOAT_RECIPES = ([_ROW], [_LINE_128], [_TILE_128])
_LINEAR, _BLOCKED = range(2)
_LAYOUTS = {_LINEAR: "linear", _BLOCKED: "blocked_128x4"}
_BLOCK_RECIPES = {"float8_e4m3fn": _BLOCK_16, "float8_e8m0fnu": _BLOCK_32}  # by the scales' dtype

# Its parameters in order, each with its name in a case.
_PARAMETERS = {
    "mat_a": "a",
    "mat_b": "b",
    "scale_a": "sfa",
    "scale_recipe_a": "scale_recipe_a",
    "scale_b": "sfb",
    "scale_recipe_b": "scale_recipe_b",
    "swizzle_a": "swizzle_a",
    "swizzle_b": "swizzle_b",
    "bias": "bias",
    "output_dtype": "out_dtype",
    "contraction_dim": "contraction_dim",
    "use_fast_accum": "use_fast_accum",
}


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _numbers(name: str, value: Any) -> list[int]:
    numbers = [getattr(item, "value", item) for item in _listed(value)]
    if not all(isinstance(number, int) for number in numbers):
        raise Error(
            f"{name} must be PyTorch's enum, or a list of them. By position, {PRESET} takes "
            f"{', '.join(_PARAMETERS)}."
        )
    return numbers


def is_block_scale(scales: Any) -> bool:
    return is_array(scales) and dtype_name(scales.dtype) in _BLOCK_RECIPES


def _recipes_for(scales: Sequence[Array]) -> list[int]:
    """The recipes that go with an operand's scales."""
    if not is_block_scale(scales[0]):
        return [_TENSOR]
    return [_BLOCK_RECIPES[dtype_name(scales[0].dtype)]] + [_TENSOR] * (len(scales) - 1)


def _check_recipes(side: str, recipes: list[int], scales: list[Array]) -> None:
    if recipes not in ([_TENSOR], [_BLOCK_16], [_BLOCK_16, _TENSOR], [_BLOCK_32], *_FLOAT_RECIPES):
        raise Error(
            f"scale_recipe_{side} is {recipes} by number, but fpemu takes {', '.join(_RECIPES)} "
            "or [BlockWise1x16, TensorWise]"
        )
    fits = len(scales) == len(recipes) and (
        _recipes_for(scales) == recipes
        or (recipes in _FLOAT_RECIPES and not is_block_scale(scales[0]))
    )
    if not fits:
        raise Error(
            f"scale_{side} does not go with the recipe {', '.join(_RECIPES[r] for r in recipes)}. "
            "Each recipe has one tensor: float8_e4m3fn for blocks of 16, float8_e8m0fnu for "
            "blocks of 32, and otherwise float32."
        )


def require_swizzled(side: str, recipes: Sequence[int], swizzles: Sequence[int]) -> None:
    """What PyTorch demands of block scales on NVIDIA's cards."""
    if len(swizzles) != len(recipes) or list(swizzles[:1]) != [_BLOCKED]:
        raise Error(
            f"swizzle_{side} must have one value for each of the {len(recipes)} scale recipes, and "
            "the first must be SWIZZLE_32_4_4, as PyTorch demands on NVIDIA's cards"
        )


def as_case(positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """From a call's arguments to tensors and settings. Other names pass through."""
    if len(positional) > len(_PARAMETERS):
        raise Error(f"{PRESET} takes {len(_PARAMETERS)} arguments, not {len(positional)}")
    case = dict(zip(_PARAMETERS.values(), positional, strict=False))
    for name, value in named.items():
        role = _PARAMETERS.get(name, name)
        if value is not None and case.get(role) is not None:
            raise Error(f'"{role}" is given twice, once as {name}=')
        case[role] = case.get(role) if value is None else value
    for side in "ab":
        recipes = _numbers(f"scale_recipe_{side}", case.pop(f"scale_recipe_{side}", None))
        swizzles = _numbers(f"swizzle_{side}", case.pop(f"swizzle_{side}", None))
        scales = _listed(case.get(f"sf{side}"))
        if recipes:
            _check_recipes(side, recipes, scales)
        if recipes == [_ROW] and is_array(scales[0]):  # PyTorch looks only at their number
            case[f"sf{side}"] = scales[0].reshape((-1, 1) if side == "a" else (1, -1))
        if recipes == [_LINE_128] and side == "b":  # N x K / 128, unlike B's other scales
            case.setdefault("sfb_layout", "linear")
        if swizzles and scales and is_block_scale(scales[0]):
            if swizzles[0] not in _LAYOUTS:
                raise Error(
                    f"swizzle_{side} is number {swizzles[0]}, but fpemu takes "
                    f"{' or '.join(_SWIZZLES)}"
                )
            case.setdefault(f"sf{side}_layout", _LAYOUTS[swizzles[0]])
    contraction = list(case.pop("contraction_dim", None) or (1, 0))
    if contraction not in ([1, 0], [-1, -2], [-1, 0], [1, -2]):
        raise Error(f"contraction_dim must be (1, 0), not {contraction}")
    case.pop("use_fast_accum", None)  # it changes the path along K, which `verify` finds
    return case


def as_arguments(named: Mapping[str, Array], settings: Mapping[str, str]) -> tuple[Any, ...]:
    """From a case's tensors to the arguments up to `swizzle_b`. Without PyTorch, enums are ints."""

    def spelled(enum: str, names: Sequence[str], numbers: list[int]) -> Any:
        if is_torch(named["a"]):
            members = getattr(sys.modules["torch"].nn.functional, enum)
            numbers = [getattr(members, names[number]) for number in numbers]
        return numbers[0] if len(numbers) == 1 else numbers

    scaling, swizzling = [], []
    for side in "ab":
        scales = _listed(named[f"sf{side}"])
        tiled = is_block_scale(scales[0]) and settings.get(f"sf{side}_layout") != "linear"
        swizzles = [_BLOCKED if tiled else _LINEAR] + [_LINEAR] * (len(scales) - 1)
        scaling += [named[f"sf{side}"], spelled("ScalingType", _RECIPES, _recipes_for(scales))]
        swizzling.append(spelled("SwizzleType", _SWIZZLES, swizzles))
    return named["a"], named["b"], *scaling, *swizzling
