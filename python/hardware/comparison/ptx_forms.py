"""The scalar PTX instructions that the simulator covers on sm_90, in all their spellings."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

ROUNDINGS = (".rn", ".rz", ".rm", ".rp")
TO_WHOLE = (".rni", ".rzi", ".rmi", ".rpi")
FTZ, SAT, RELU = ("", ".ftz"), ("", ".sat"), ("", ".relu")
HALVES, BRAINS = ("f16", "f16x2"), ("bf16", "bf16x2")
INTEGERS = ("u16", "s16", "u32", "s32", "u64", "s64")
ORDERED = (".eq", ".ne", ".lt", ".le", ".gt", ".ge")
UNORDERED = (".equ", ".neu", ".ltu", ".leu", ".gtu", ".geu", ".num", ".nan")


@dataclass(frozen=True)
class Form:
    """In `text`, $d is the result, $0 and on are the operands, and $at is a free word of memory."""

    text: str
    result: str
    operands: tuple[str, ...]
    """Kinds of values, as in `ptx_operands`."""


def _kind(name: str) -> str:
    if name in ("u16x2", "s16x2", "tf32"):
        return "b32"
    if name in ("u8", "s8", "e4m3x2", "e5m2x2"):
        return "b16"
    return f"b{name[1:]}" if name[0] in "us" else name


def _forms(parts: list[str | tuple[str, ...]], result: str, *operands: str) -> Iterator[Form]:
    """One for each choice among the parts that are tuples. Texts with no operands get them all."""
    places = "".join(f", ${i}" for i in range(len(operands)))
    for choice in product(*((part,) if isinstance(part, str) else part for part in parts)):
        text = "".join(choice)
        text = text if "$d" in text else f"{text} $d{places};"
        yield Form(text, _kind(result), tuple(map(_kind, operands)))


def _alike(parts: list[str | tuple[str, ...]], count: int, *types: str) -> Iterator[Form]:
    for name in types:
        yield from _forms([*parts, f".{name}"], name, *[name] * count)


def _floats() -> Iterator[Form]:
    basic, extremes = ("add", "sub", "mul"), ("min", "max")
    yield from _alike([basic, ("", *ROUNDINGS), FTZ, SAT], 2, "f32")
    yield from _alike([basic, ("", *ROUNDINGS)], 2, "f64")
    yield from _alike([basic, ("", ".rn"), FTZ, SAT], 2, *HALVES)
    yield from _alike([basic, ("", ".rn")], 2, *BRAINS)
    yield from _alike([("fma", "mad"), ROUNDINGS, FTZ, SAT], 3, "f32")
    yield from _alike(["fma", ROUNDINGS], 3, "f64")
    yield from _alike(["fma.rn", FTZ, ("", ".sat", ".relu")], 3, *HALVES)
    yield from _alike(["fma.rn", RELU], 3, *BRAINS)
    yield from _alike(["div", (".approx", ".full", *ROUNDINGS), FTZ], 2, "f32")
    yield from _alike(["div", ROUNDINGS], 2, "f64")
    yield from _alike([("rcp", "sqrt"), (".approx", *ROUNDINGS), FTZ], 1, "f32")
    yield from _alike([("rcp", "sqrt"), ROUNDINGS], 1, "f64")
    yield from _alike([("rsqrt", "lg2", "ex2", "sin", "cos"), ".approx", FTZ], 1, "f32")
    yield from _alike(["tanh.approx"], 1, "f32")
    yield from _alike([("neg", "abs"), FTZ], 1, "f32", *HALVES)
    yield from _alike([("neg", "abs")], 1, "f64", *BRAINS)
    yield from _alike(["copysign"], 2, "f32", "f64")
    yield from _alike([extremes, FTZ, ("", ".NaN"), ("", ".xorsign.abs")], 2, "f32", *HALVES)
    yield from _alike([extremes, ("", ".NaN"), ("", ".xorsign.abs")], 2, *BRAINS)
    yield from _alike([extremes], 2, "f64")
    classes = (".finite", ".infinite", ".number", ".notanumber", ".normal", ".subnormal")
    for name in ("f32", "f64"):
        yield from _forms(["testp", classes, f".{name}"], "pred", name)


def _integers() -> Iterator[Form]:
    yield from _alike(
        [("add", "sub", "mul.lo", "mul.hi", "div", "rem", "min", "max")], 2, *INTEGERS
    )
    yield from _alike([("mad.lo", "mad.hi")], 3, *INTEGERS)
    yield from _alike([("add", "min", "max")], 2, "u16x2", "s16x2")
    yield from _alike([("add.sat", "sub.sat", "min.relu", "max.relu")], 2, "s32")
    yield from _alike([("min.relu", "max.relu")], 2, "s16x2")
    yield from _alike([("neg", "abs")], 1, "s16", "s32", "s64")
    for name, wide in zip(INTEGERS, INTEGERS[2:], strict=False):
        yield from _forms([f"mul.wide.{name}"], wide, name, name)
        yield from _forms([f"mad.wide.{name}"], wide, name, name, wide)
    for name in INTEGERS[2:]:
        for first, second in (("add", "addc"), ("sub", "subc")):
            text = f"{first}.cc.{name} $d, $0, $1; {second}.cc.{name} $d, $d, $2; "
            yield from _forms([text, f"{second}.{name} $d, $d, $1;"], name, name, name, name)
        text = f"mad.lo.cc.{name} $d, $0, $1, $2; madc.hi.cc.{name} $d, $0, $1, $d; "
        yield from _forms([text, f"madc.lo.{name} $d, $1, $2, $d;"], name, name, name, name)
    yield from _forms(["dp4a", (".u32", ".s32"), (".u32", ".s32")], "b32", "b32", "b32", "b32")


def _bits() -> Iterator[Form]:
    yield from _alike([("and", "or", "xor")], 2, "pred", "b16", "b32", "b64")
    yield from _alike(["not"], 1, "pred", "b16", "b32", "b64")
    yield from _alike(["cnot"], 1, "b16", "b32", "b64")
    yield from _alike(["brev"], 1, "b32", "b64")
    yield from _alike(["prmt"], 3, "b32")
    for name in ("b16", "b32", "b64"):
        yield from _forms([("shl.b", "shr.u", "shr.s"), name[1:]], name, name, "count")
        yield from _forms([f"selp.{name}"], name, name, name, "pred")
    for name in ("b32", "b64"):
        counts = ("popc.b", "clz.b", "bfind.u", "bfind.s", "bfind.shiftamt.u", "bfind.shiftamt.s")
        yield from _forms([counts, name[1:]], "b32", name)
        yield from _forms([("bfe.u", "bfe.s"), name[1:]], name, name, "count", "count")
        yield from _forms([f"bfi.{name}"], name, name, name, "count", "count")
    limits = (".clamp", ".wrap")
    yield from _forms([("shf.l", "shf.r"), limits, ".b32"], "b32", "b32", "b32", "count")
    yield from _forms(["szext", limits, (".u32", ".s32")], "b32", "b32", "count")
    tables = ("0x1B", "0x96", "0xCA", "0xE8")
    yield from _forms(["lop3.b32 $d, $0, $1, $2, ", tables, ";"], "b32", "b32", "b32", "b32")
    for whole, half in (("b32", "b16"), ("f16x2", "f16"), ("bf16x2", "bf16"), ("b64", "b32")):
        move = "mov.b64" if whole == "b64" else "mov.b32"
        yield from _forms([move, " $d, {$0, $1};"], whole, half, half)
        yield from _forms([move, (" {$d, _}, $0;", " {_, $d}, $0;")], half, whole)


def _comparisons() -> Iterator[Form]:
    every = ORDERED + UNORDERED
    for name in INTEGERS:
        yield from _forms(["setp", ORDERED, f".{name}"], "pred", name, name)
    for name in ("f32", "f64", "f16", "bf16"):
        flushes = FTZ if name in ("f32", "f16") else ""
        yield from _forms(["setp", every, flushes, f".{name}"], "pred", name, name)
    for name in ("f16x2", "bf16x2"):
        both = (" $d|%spare, $0, $1;", " %spare|$d, $0, $1;")
        yield from _forms(["setp", (".lt", ".geu", ".eq"), f".{name}", both], "pred", name, name)
        for result in (name, "u32"):
            yield from _forms(["set", (".gt", ".neu"), f".{result}.{name}"], result, name, name)
    for name in ("s32", "f32"):
        joined = (" $d, $0, $1, $2;", " $d, $0, $1, !$2;", " %spare|$d, $0, $1, $2;")
        joins = (".and", ".or", ".xor")
        yield from _forms(["setp.le", joins, f".{name}", joined], "pred", name, name, "pred")
        for result in ("u32", "f32"):
            yield from _forms(["set", (".lt", ".eq"), f".{result}.{name}"], result, name, name)


def _conversions() -> Iterator[Form]:
    def convert(modifiers: list[str | tuple[str, ...]], to: str, source: str) -> Iterator[Form]:
        return _forms(["cvt", *modifiers, f".{to}.{source}"], to, source)

    integers = ("u8", "s8", *INTEGERS)
    for to, source in product(integers, integers):
        widens = int(to[1:]) > int(source[1:]) and (to[0], source[0]) != ("u", "s")
        yield from convert(["" if widens or to == source else SAT], to, source)
    for whole, real in product(integers, ("f16", "bf16", "f32", "f64")):
        if real != "bf16" or whole[1:] != "8":
            yield from convert([ROUNDINGS], real, whole)
            yield from convert([TO_WHOLE, FTZ if real == "f32" else ""], whole, real)
    yield from convert([("", *TO_WHOLE), FTZ, SAT], "f32", "f32")
    for real in ("f16", "f64"):
        yield from convert([("", *TO_WHOLE), SAT], real, real)
        yield from convert([FTZ, SAT], *(("f32", "f16") if real == "f16" else ("f64", "f32")))
    yield from convert([TO_WHOLE], "bf16", "bf16")
    yield from convert([FTZ], "f32", "bf16")
    yield from convert([ROUNDINGS, FTZ, SAT], "f16", "f32")
    yield from convert([ROUNDINGS, FTZ, SAT], "f32", "f64")
    yield from convert([ROUNDINGS, FTZ], "bf16", "f32")
    for half, other in (("f16", "bf16"), ("bf16", "f16")):
        yield from convert([ROUNDINGS], half, "f64")
        yield from convert([ROUNDINGS], half, other)
        yield from convert([], "f64", half)
        yield from convert(
            [(".rn", ".rz"), (".relu", ".satfinite", ".relu.satfinite")], half, "f32"
        )
        limits = ("", ".satfinite")
        pair = f"{half}x2"
        yield from _forms(["cvt", (".rn", ".rz"), RELU, limits, f".{pair}.f32"], pair, "f32", "f32")
    yield from convert([(".rna", ".rna.satfinite", ".rn", ".rz", ".rn.relu")], "tf32", "f32")
    for pair in ("e4m3x2", "e5m2x2"):
        yield from _forms(["cvt.rn.satfinite", RELU, f".{pair}.f32"], pair, "f32", "f32")
        yield from convert([".rn.satfinite", RELU], pair, "f16x2")
        yield from convert([".rn", RELU], "f16x2", pair)


def _across_lanes() -> Iterator[Form]:
    modes = (".up", ".down", ".bfly", ".idx")
    for result, places in (("b32", "$d"), ("pred", "%word|$d")):
        text: list[str | tuple[str, ...]] = ["shfl.sync", modes, f".b32 {places}, $0, $1, $2, -1;"]
        yield from _forms(text, result, "b32", "count", "b32")
    yield from _forms(["vote.sync", (".all", ".any"), ".pred $d, $0, -1;"], "pred", "pred")
    yield from _forms(["vote.sync.ballot.b32 $d, ", ("", "!"), "$0, -1;"], "b32", "pred")
    folds = (".add.s32", ".min.s32", ".max.s32", ".min.u32", ".max.u32", ".and.b32", ".xor.b32")
    yield from _forms(["redux.sync", folds, " $d, $0, -1;"], "b32", "b32")


def _atomics() -> Iterator[Form]:
    """Each thread updates a word of its own, so that no order comes in."""
    for bits, updates in (
        (16, "add.noftz.f16 add.noftz.bf16"),
        (32, "add.u32 min.s32 max.u32 inc.u32 dec.u32 and.b32 or.b32 xor.b32 exch.b32 add.f32"),
        (32, "add.noftz.f16x2 add.noftz.bf16x2"),
        (64, "add.u64 min.u64 max.s64 add.f64"),
    ):
        for update in updates.split():
            name = update.split(".")[-1]
            text = f"st.global.b{bits} [$at], $0; atom.global.{update} $d, [$at], $1; "
            yield from _forms([text, f"ld.volatile.global.b{bits} $d, [$at];"], name, name, name)


FORMS = [
    form
    for family in (_floats, _integers, _bits, _comparisons, _conversions, _across_lanes, _atomics)
    for form in family()
]
