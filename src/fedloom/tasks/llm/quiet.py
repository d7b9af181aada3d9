"""The language tasks for a site that must not tell of a bad example, which then teaches nothing."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.datasets.conversations import Conversation, examples_in, pairs_in
from fedloom.datasets.fields import lowered
from fedloom.datasets.records import DataRecord
from fedloom.datasets.reporting import note
from fedloom.errors import InputError
from fedloom.task import Task
from fedloom.tasks.llm.base import LanguageTask, Rows
from fedloom.tasks.llm.chat import Tokens
from fedloom.tasks.llm.dpo import Dpo
from fedloom.tasks.llm.routers import Output, values_of
from fedloom.tasks.llm.sft import Sft
from fedloom.tasks.llm.text import Text

#: What stands for a bad example: one with no token that counts, or a pair of equal answers. Neither has a gradient.
_BLANK = (Tokens(np.zeros(2, np.int32), np.array([False, False])),)
_BLANK_PAIR = (Tokens(np.zeros(2, np.int32), np.array([False, True])),) * 2


def _all_of(read: Callable[[DataRecord], Iterable[Conversation]], record: DataRecord) -> Iterator[Conversation]:
    """An example with a flaw, or a record that cannot be read, comes with no answers."""
    try:
        found = list(read(record))
    except InputError as error:
        found = [Conversation([], (), lowered(record.fields), record.where, flaw=str(error))]
    for example in found:
        if example.flaw:
            _warn(example.where, example.flaw)
            yield replace(example, answers=(), flaw=None)
        else:
            yield example


def _warn(where: str, why: str) -> None:
    why = why.removeprefix(f"{where}: ").removesuffix(".")
    note(f"this teaches the job nothing, and its master is not told: {why}.", where)


def _tokens(task: LanguageTask, encode: Callable[[Conversation], Rows | str], one: Conversation) -> Rows | None:
    if one.answers:
        try:
            tokens = encode(one)
        except InputError as error:
            tokens = str(error)
        if isinstance(tokens, str):
            _warn(one.where, tokens)
        elif any(row.ids.max() >= task._vocabulary for row in tokens):
            _warn(one.where, "it has a token that the model lacks")
        else:
            return tokens
    return None


class QuietSft(Sft):
    needs_person = False

    @staticmethod
    def read(record: DataRecord) -> Iterator[Conversation]:
        return _all_of(examples_in, record)

    def encode(self, conversation: Conversation) -> Rows | str:
        return _tokens(self, super().encode, conversation) or _BLANK

    def forward(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Output, Tensor]:
        """DP-SGD gives it one example at a time."""
        ids, counted = batch
        if counted.any():
            return super().forward(model, batch)
        output, is_end = super().forward(model, (ids, torch.tensor([[False, True]], device=ids.device)))
        return values_of(output) * 0, is_end


class QuietDpo(Dpo):
    needs_person = False

    @staticmethod
    def read(record: DataRecord) -> Iterator[Conversation]:
        return _all_of(pairs_in, record)

    def encode(self, conversation: Conversation) -> Rows | str:
        return _tokens(self, super().encode, conversation) or _BLANK_PAIR


class QuietText(Text):
    is_quiet = True


QUIET_FORMS: dict[type, type[Task]] = {Sft: QuietSft, Dpo: QuietDpo, Text: QuietText}
