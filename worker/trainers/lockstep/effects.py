"""Noticing that a pass calls something which may act on the world or ask it, as `print`, a logger and a clock do.

A replay runs none of the pass's Python, so such a pass must not be replayed.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from fedloom.system.start import no_collection

_TRUSTED = ("torch", "fedloom")
#: The parts of the standard library that only compute, or that a call passes through on its way.
_PURE_MODULES = {"abc", "collections", "contextlib", "dataclasses", "enum", "functools", "math", "operator", "typing"}
_PURE_MODULES |= {"weakref", "weakrefset"}
_PURE_BUILTINS = {abs, all, any, callable, divmod, getattr, hasattr, isinstance, issubclass, iter, len}
_PURE_BUILTINS |= {max, min, pow, round, sorted, sum, tuple.__new__}
#: Their methods change nothing but themselves, which `PythonState` notices.
_PLAIN_VALUES = (torch.Tensor, str, int, float, tuple, list, dict, set)


def _package_of(name: object) -> str:
    return str(name).partition(".")[0].lstrip("_")


def _is_users(frame: FrameType | None) -> bool:
    if frame is None:
        return False
    name = str(frame.f_globals.get("__name__")).partition(".")[0]
    return name not in _TRUSTED and name not in sys.stdlib_module_names


def _is_pure(function: Any) -> bool:
    """For a function that is written in C."""
    if isinstance(function.__self__, _PLAIN_VALUES) or function in _PURE_BUILTINS:
        return True
    return _package_of(function.__module__) in (*_TRUSTED, *_PURE_MODULES)


@contextmanager
def noting_effects() -> Iterator[list[str]]:
    """Gives a list, which gains the name of each such call that the user's code makes in the block."""
    names: list[str] = []

    def note(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and _is_users(frame) and not _is_pure(called):
            names.append(called.__qualname__)
        elif event == "call" and _is_users(frame.f_back):
            package = _package_of(frame.f_globals.get("__name__"))
            if package in sys.stdlib_module_names and package not in _PURE_MODULES:
                names.append(f"{package}.{frame.f_code.co_name}")

    profiler: Any = sys.getprofile()
    with no_collection():  # which would call finalizers at any time
        sys.setprofile(note)
        try:
            yield names
        finally:
            if hasattr(profiler, "enable"):  # cProfile's cannot be set from Python
                profiler.enable()
            else:
                sys.setprofile(profiler)
