"""Random PTX programs. Each thread reads a column of operands and writes a column of results.

They steer clear of what ptxas decides case by case or gets wrong, which docs/simulator.md lists.
"""

import random
import re
from dataclasses import dataclass, field

import numpy as np

from fpemu import _core

from .ptx_forms import FORMS, Form
from .ptx_operands import BITS, ROWS_OF_A_KIND, Words, operands

THREADS, BLOCK = 2048, 128
_LENGTH = 100
_ROW_BYTES = 8 * THREADS
_PER_STYLE = -(-len(FORMS) // _LENGTH)
# ptxas folds these into what uses them, which shows in a NaN's sign and in the lowest integer.
_FOLDED = re.compile(r"neg|abs|cvt(\.ftz)?\.(f32\.f32|f16\.f16) ")
STYLES = ("alone", "chained", "fused")
"""Each instruction on fresh operands; on earlier results, under guards too; products in sums."""
PER_ROUND = _PER_STYLE * len(STYLES)
"""So many programs in a row have every form, alone and chained."""


@dataclass
class Result:
    """What a row of the output holds."""

    text: str
    kind: str
    sources: list[int]
    """Rows of the operands, or beyond their end rows of the output."""


@dataclass
class Program:
    ptx: str
    inputs: Words
    results: list[Result] = field(default_factory=list)

    def simulate(self, capability: int, inputs: Words | None = None) -> Words:
        """`inputs` may be just some warps' columns."""
        inputs = self.inputs if inputs is None else inputs
        columns = inputs.shape[1]
        padded = np.zeros_like(self.inputs)
        padded[:, :columns] = inputs
        out = np.zeros((len(self.results), THREADS), np.uint64)
        launch = _core.Launch()
        launch.grid, launch.block = (-(-columns // BLOCK), 1, 1), (BLOCK, 1, 1)
        for name, array in (("in", padded), ("out", out)):
            address = launch.add_buffer(name, array.ctypes.data, array.nbytes)
            launch.add_parameter(address.to_bytes(8, "little"))
        if fault := _core.PtxKernel(self.ptx, "random", capability, True).run(launch).fault:
            raise AssertionError(str(fault))
        return out[:, :columns]


class _Writer:
    def __init__(self, number: int) -> None:
        self.random = random.Random(number)
        self.inputs = operands(number, THREADS)
        self.lines: list[str] = []
        self.results: list[Result] = []
        self.registers = 0
        self.stored: dict[str, list[tuple[str, int]]] = {kind: [] for kind in BITS}

    def register(self, kind: str) -> str:
        self.registers += 1
        return (
            f"%{'p' if kind == 'pred' else {16: 'h', 32: 'r', 64: 'd'}[BITS[kind]]}{self.registers}"
        )

    def load(self, kind: str) -> tuple[str, int]:
        """Volatile, so that ptxas cannot see that two operands are the same."""
        row = list(BITS).index(kind) * ROWS_OF_A_KIND + self.random.randrange(ROWS_OF_A_KIND)
        register = self.register(kind)
        target = "%word" if kind == "pred" else register
        self.lines.append(f"ld.volatile.global.b{BITS[kind]} {target}, [%in+{row * _ROW_BYTES}];")
        if kind == "pred":
            self.lines.append(f"setp.ne.b32 {register}, %word, 0;")
        return register, row

    def next_place(self) -> str:
        return f"%out+{len(self.results) * _ROW_BYTES}"

    def store(self, register: str, result: Result) -> None:
        if result.kind == "pred":
            self.lines.append(f"selp.b32 %word, 1, 0, {register};")
        value = "%word" if result.kind == "pred" else register
        self.lines.append(f"st.global.b{BITS[result.kind]} [{self.next_place()}], {value};")
        if not _FOLDED.match(result.text):
            self.stored[result.kind].append((register, len(self.inputs) + len(self.results)))
        self.results.append(result)

    def with_one_nan(self, register: str) -> str:
        """Which of two f64 NaNs comes out depends on the order that ptxas gives the operands."""
        own = self.register("f64")
        self.lines.append(f"setp.nan.f64 %spare, {register}, {register};")
        self.lines.append(f"selp.b64 {own}, -1, {register}, %spare;")
        return own

    def add_form(self, form: Form, chains: bool) -> None:
        # ptxas merges a conversion to an integer with the conversion before it, at times wrongly.
        to_integer = re.match(r"cvt\S*\.[su]\d+\.\w+ ", form.text)
        given: list[tuple[str, int]] = []
        for kind in form.operands:
            earlier = [
                (register, row)
                for register, row in self.stored[kind][-8:]
                if (register, row) not in given
                and not (to_integer and "cvt" in self.results[row - len(self.inputs)].text)
            ]
            reuses = chains and earlier and self.random.random() < 0.5
            given.append(self.random.choice(earlier) if reuses else self.load(kind))
        text, result = form.text, self.register(form.result)
        # ptxas loses the guard of `testp`, and a part of that of `set`.
        is_simple = text.count(";") == 1 and not re.search(r"\.sync|^testp|^set\.", text)
        is_simple &= not _FOLDED.match(text)
        if chains and is_simple and self.random.random() < 0.1:
            given += [self.load("pred"), self.load(form.result)]
            text, result = f"@${len(given) - 2} {text}", given[-1][0]
        names = {"d": result, "at": self.next_place()}
        names |= {str(i): register for i, (register, _) in enumerate(given)}
        self.lines.append(re.sub(r"\$(\w+)", lambda match: names[match[1]], text))
        if chains and form.result == "f64" and form.operands.count("f64") > 1:
            result = self.with_one_nan(result)
        self.store(result, Result(text, form.result, [row for _, row in given]))

    def constant(self, kind: str, flushes: bool) -> str:
        powers_of_two = [] if flushes else [4, 0.5]
        value = self.random.choice([3, -7, 0.1, 448, 1.4426950408889634, 1e-3, *powers_of_two])
        if kind == "f64":
            return f"0d{int(np.float64(value).view(np.uint64)):016X}"
        return f"0f{int(np.float32(value).view(np.uint32)):08X}"

    def add_sums_of_products(self) -> None:
        """A few instructions, of which ptxas may fuse some. All that nothing uses is stored."""
        choice = self.random.choice
        kind = choice(["f32"] * 6 + ["f64", "f16", "f16x2", "bf16", "bf16x2"])
        flushes = ".ftz" if kind in ("f32", "f16x2") and self.random.random() < 0.15 else ""
        products = ["mul"] * 6 + ["mul.rn"] + ["div.full", "div.approx"] * (kind == "f32")
        sums = ["add", "sub"] * 5 + ["add.rn", "mov", "max", "mul"]
        sums += [] if flushes and kind == "f32" else ["neg"] * 2
        opcodes = [choice(products) for _ in range(choice([1, 1, 2, 3]))]
        first_sum = len(opcodes)
        opcodes += [choice(sums) for _ in range(choice([1, 2, 2, 3, 4]))]
        made: list[str] = []
        unused: list[str] = []
        rows: list[int] = []
        lines: list[str] = []
        for i, opcode in enumerate(opcodes):
            own = [choice(unused if self.random.random() < 0.7 else made)] if i >= first_sum else []
            while len(own) < (1 if opcode in ("neg", "mov") else 2):
                others = [register for register in made if register not in own]
                if i >= first_sum and others and self.random.random() < 0.4:
                    own.append(choice(others))
                elif own and kind in ("f32", "f64") and self.random.random() < 0.2:
                    own.append(self.constant(kind, bool(flushes)))
                else:
                    register, row = self.load(kind)
                    own.append(register)
                    rows.append(row)
            if i >= first_sum and self.random.random() < 0.5:
                own.reverse()
            made.append(self.register(kind))
            unused = [register for register in unused if register not in own] + made[-1:]
            spelling = f"mov.b{BITS[kind]}" if opcode == "mov" else f"{opcode}{flushes}.{kind}"
            lines.append(f"{spelling} {made[-1]}, {', '.join(own)};")
        self.lines += lines
        kept = [register for register in made if register in unused or self.random.random() < 0.1]
        for register in kept:
            text = f"{register} of {' '.join(lines)} storing {', '.join(kept)}"
            self.store(
                self.with_one_nan(register) if kind == "f64" else register, Result(text, kind, rows)
            )

    def finish(self) -> Program:
        count = self.registers + 1
        body = "\n".join(self.lines)
        ptx = f""".version 8.7
.target sm_90
.address_size 64
.visible .entry random(.param .u64 in, .param .u64 out) {{
.reg .pred %p<{count}>, %spare; .reg .b16 %h<{count}>;
.reg .b32 %r<{count}>, %word, %thread; .reg .b64 %d<{count}>, %in, %out;
mov.u32 %thread, %tid.x; mov.u32 %word, %ctaid.x; mad.lo.u32 %thread, %word, {BLOCK}, %thread;
ld.param.u64 %in, [in]; mad.wide.u32 %in, %thread, 8, %in;
ld.param.u64 %out, [out]; mad.wide.u32 %out, %thread, 8, %out;
{body}
ret;
}}
"""
        return Program(ptx, self.inputs, self.results)


def style_of(number: int) -> str:
    return STYLES[number % PER_ROUND // _PER_STYLE]


def program(number: int) -> Program:
    writer, style = _Writer(number), style_of(number)
    if style == "fused":
        while len(writer.results) < _LENGTH:
            writer.add_sums_of_products()
    else:
        forms = random.Random(number // _PER_STYLE).sample(FORMS, len(FORMS))
        for form in forms[number % _PER_STYLE :: _PER_STYLE]:
            writer.add_form(form, chains=style == "chained")
    return writer.finish()
