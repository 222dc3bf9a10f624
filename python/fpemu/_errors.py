"""The libraries word their advice for the command line. Here it becomes Python."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from . import _core

SETTINGS = frozenset(_core.setting_names())


class Error(ValueError):
    """The input could not be used. This says nothing about the kernel."""

    __module__ = "fpemu"


def _keyword(flag: re.Match[str]) -> str:
    name, value = flag[1].replace("-", "_"), flag[2]
    if name not in SETTINGS and name != "device":
        return flag[0]
    if not value:
        return f"{name}="
    return f"{name}={value}" if value.isdigit() else f'{name}="{value}"'


def as_python(text: str) -> str:
    """`--sfa-layout linear` as `sfa_layout="linear"`, and `sfa=FILE` as `sfa=`."""
    text = re.sub(r" ?,? or rename one with \w+=FILE:TENSOR| or \w+=FILE:TENSOR", "", text)
    text = re.sub(r"add (\w+)=FILE:\w+", r"pass it as \1=", text)
    text = re.sub(r"(?<=as )(\w+)=FILE\b", r"\1=...", text)
    text = re.sub(r"(--[a-z-]+ (?!and\b|or\b)[\w.]+) (?=--)", r"\1, ", text)
    text = text.replace("--require bit-exact", 'require="bit-exact"')
    return re.sub(r"(?<![\w-])--([a-z][a-z-]*)(?: (?!and\b|or\b)(\w+(?:\.\w+)*))?", _keyword, text)


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except _core.Error as error:
        raise Error(as_python(str(error))) from None
