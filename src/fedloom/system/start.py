"""A quicker start and exit for the commands that need torch."""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collection() -> Iterator[None]:
    """Pause the garbage collector. An import makes many objects and no garbage, so it is quicker meanwhile."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def import_torch() -> None:
    """Import torch, and hide its objects from the garbage collector.

    They live as long as the process. Searching them for garbage, during the import and again at the exit, takes a
    quarter of a short command's time. Call it before any of the user's code has run, or that would be hidden too.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return
    with no_collection():
        import torch  # noqa: F401

        gc.freeze()
    atexit.register(_unfreeze_if_needed)


def _unfreeze_if_needed() -> None:
    """What hidden objects refer to is not finalized at the exit, and that may be the user's."""
    uses_gpu = sys.modules["torch"].cuda.is_initialized()
    # triton reports its objects as leaks if they outlast the exit.
    if uses_gpu or "triton" in sys.modules or any(map(_is_open_for_writing, gc.get_objects())):
        gc.unfreeze()


def _is_open_for_writing(thing: object) -> bool:
    return type(thing) is io.FileIO and not thing.closed and thing.writable()
