"""The one exception for input that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _core


class Error(ValueError):
    """The input could not be used. This says nothing about the kernel."""

    __module__ = "fpemu"


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except _core.Error as error:
        raise Error(str(error)) from None
