"""Batches of tokens, and the log-probabilities of their answers."""

import math
import sys
from collections.abc import Iterator, Sequence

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


def to_few_lengths(ids: Tensor, counted: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Padded on the right to 16, 24, 32, 48, 64, 96 tokens or the like, and to at most `longest`."""
    width = max(ids.shape[1], 16)
    step = 1 << (width.bit_length() - 2)
    padding = 0, min(math.ceil(width / step) * step, longest) - ids.shape[1]
    return nn.functional.pad(ids, padding), nn.functional.pad(counted, padding)


def padded_log_probs(model: nn.Module, ids: Tensor, counted: Tensor) -> Tensor:
    """As `answer_log_probs`, with no shape that depends on `counted`. So it computes the logits of all positions."""
    wanted = counted[:, 1:]
    logits = Passes(model).logits(ids[:, :-1], wanted)
    values = logits.float().log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    return values.where(wanted, 0).sum(dim=1)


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
