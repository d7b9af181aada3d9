"""Batches of tokens, and the log-probabilities of their answers."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.tasks.llm.chat import Tokens
from fedloom.tasks.llm.routers import Passes

#: The most tokens, padding included, that an evaluation puts through the model at once.
MAX_TOKENS = 4096


def padded(rows: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
    """The rows' ids as one tensor, and which of them count.

    Padding goes on the right, where no causal model looks. So it needs no pad token and no mask, and attention can use
    its fastest kernel.
    """
    shape = len(rows), max(len(row.ids) for row in rows)
    ids = np.zeros(shape, dtype=np.int64)
    counted = np.zeros(shape, dtype=bool)
    for at, row in enumerate(rows):
        ids[at, : len(row.ids)] = row.ids
        counted[at, : len(row.ids)] = row.counted
    return torch.from_numpy(ids), torch.from_numpy(counted)


def in_parts(ids: Tensor, counted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """A few rows at a time. The logits of a batch of the default size would take tens of gigabytes."""
    rows = max(1, MAX_TOKENS // ids.shape[1])
    for some_ids, some_counted in zip(ids.split(rows), counted.split(rows), strict=True):
        width = int(some_counted.any(dim=0).nonzero().max()) + 1
        yield some_ids[:, :width], some_counted[:, :width]


def token_log_probs(passes: Passes, ids: Tensor, counted: Tensor) -> Tensor:
    """log p of each counted token, row after row, from a softmax in fp32."""
    inputs = ids[:, :-1]
    wanted = counted[:, 1:]
    options = {"logits_to_keep": wanted} if _selects_logits(passes.model) else {}
    logits = passes.logits(inputs, wanted, **options)
    if logits.ndim == 3:
        logits = logits[wanted]
    return -nn.functional.cross_entropy(logits.float(), ids[:, 1:][wanted], reduction="none")


class PaddedExample(NamedTuple):
    """One example's rows in one of a few shapes, so that DP-SGD can stack it with others."""

    inputs: Tensor
    #: The positions whose logits are needed.
    places: Tensor
    #: For each row and each of those, the next token, and whether it counts.
    targets: Tensor
    wanted: Tensor

    @classmethod
    def of(cls, ids: Tensor, counted: Tensor, longest: int) -> "PaddedExample":
        places = counted[:, 1:].any(dim=0).nonzero().view(-1)
        padding = 0, _rounded_up(len(places)) - len(places)
        inputs = nn.functional.pad(
            ids[:, :-1], (0, min(_rounded_up(ids.shape[1] - 1), longest - 1) - (ids.shape[1] - 1))
        )
        parts = places, ids[:, places + 1], counted[:, places + 1]
        return cls(inputs, *(nn.functional.pad(part, padding) for part in parts))

    def log_probs(self, model: nn.Module) -> Tensor:
        """As `answer_log_probs`, by operations that `vmap` can follow."""
        passes = Passes(model)
        if _selects_logits(model):
            logits = passes.logits(self.inputs, self.wanted, logits_to_keep=self.places)
        else:
            logits = passes.logits(self.inputs, self.wanted)[:, self.places]
        values = logits.float().log_softmax(-1).gather(-1, self.targets[..., None]).squeeze(-1)
        return values.where(self.wanted, 0).sum(dim=1)


def _rounded_up(length: int) -> int:
    """To 8, 12, 16, 24, 32, 48 or the like."""
    length = max(length, 8)
    step = 1 << (length.bit_length() - 2)
    return math.ceil(length / step) * step


def answer_log_probs(passes: Passes, ids: Tensor, counted: Tensor) -> Tensor:
    """The sum of `token_log_probs` for each row."""
    values = token_log_probs(passes, ids, counted)
    wanted = counted[:, 1:]
    return values.new_zeros(wanted.shape).masked_scatter(wanted, values).sum(dim=1)


def _selects_logits(model: nn.Module) -> bool:
    """Whether the model takes a mask of the positions that need logits. A few families of transformers do not."""
    # The first module from transformers decides. Wrappers such as peft's come before it.
    homes = (type(part).forward.__module__ for part in model.modules())
    home = next((name for name in homes if name.startswith("transformers.models.")), None)
    return home is not None and hasattr(sys.modules[home], "slice_logits_to_keep")
