"""Letting torchmetrics count without torch's deterministic mode."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fedloom.model.torch_private import set_deterministic_mode


@contextmanager
def _mode_off() -> Iterator[None]:
    mode = torch.get_deterministic_debug_mode()
    set_deterministic_mode(0)
    try:
        yield
    finally:
        set_deterministic_mode(mode)


def plain_counting() -> AbstractContextManager[None]:
    """In that mode, torchmetrics compares each value with each bin in place of calling `bincount`, which for a curve
    of 1,000 thresholds asks for hundreds of gigabytes. Counts are whole numbers, so they are the same either way."""
    return _mode_off() if "torchmetrics" in sys.modules else nullcontext()
