"""What supervised and preference tuning share: the model, the clients' data and the export."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from torch import nn
from torch.utils.data import Dataset

from fedloom.datasets.conversations import Conversation
from fedloom.datasets.corpus import Corpus, Groups, draw
from fedloom.datasets.partition import Partition
from fedloom.datasets.records import Record
from fedloom.errors import InputError
from fedloom.task import Task
from fedloom.tasks.llm.adapters import Lora, save_adapter
from fedloom.tasks.llm.chat import Chat, Tokens
from fedloom.tasks.llm.pretrained import Attention, Dtype, Pretrained, Quantize, noise_rates, save_whole

log = logging.getLogger(__name__)

#: An example: one row of tokens, or a pair's two.
Rows = tuple[Tokens, ...]


class Examples(Dataset):
    def __init__(self, items: list[Rows]):
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Rows:
        return self.items[index]


class LanguageTask(Task):
    #: Whether the model keeps its dropout in training.
    dropout = True

    def __init__(
        self,
        model: str | Path,
        data: Path,
        test: Path | None = None,
        partition: Partition | None = None,
        holdout: str | int | list[str | int] | None = None,
        validation: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        max_examples: PositiveInt | None = None,
        max_test_examples: PositiveInt | None = None,
        max_length: Annotated[int, Field(ge=4)] | None = None,
        chat_template: str | None = None,
        lora: Lora | None = None,
        dtype: Dtype = "float32",
        attention: Attention | None = None,
        gradient_checkpointing: bool = False,
        quantize: Quantize | None = None,
    ):
        self.pretrained = Pretrained(
            str(model), lora, dtype, attention, gradient_checkpointing, self.dropout, quantize=quantize
        )
        self.corpus = Corpus(self.read, data, test, partition, holdout)
        self.frozen_base = lora is not None
        self._validation, self._max_examples, self._max_test = validation, max_examples, max_test_examples
        self._max_length, self._chat_template = max_length, chat_template

    @staticmethod
    @abstractmethod
    def read(record: Record) -> Iterator[Conversation]:
        """The examples in one record of a file."""

    @abstractmethod
    def encode(self, conversation: Conversation) -> Rows | str:
        """The example's tokens, or the reason to drop it."""

    def model(self) -> nn.Module:
        return self.pretrained.model()

    def outline(self) -> nn.Module:
        return self.pretrained.outline()

    def clients(self) -> Mapping[str, Dataset]:
        return self._client_data[0]

    def validation_data(self, client: str) -> Dataset | None:
        return (self._client_data[1][client] or None) if self._validation else None

    def test_data(self) -> Dataset | Mapping[str, Dataset] | None:
        if not self.test_conversations:
            return None
        parts = self._encoded(self.test_conversations, "test")
        return parts if len(parts) > 1 else next(iter(parts.values()))

    def save_pretrained(self, model: Any, folder: Path, merge: bool) -> None:
        """Write what `from_pretrained` loads: the model or its adapter, and the tokenizer."""
        if self.pretrained.lora and not merge:
            save_adapter(model, folder)
        else:
            model = self.pretrained.whole(model)
            # If dropout was off, that was for this run only.
            model.config.get_text_config().update(noise_rates(self.pretrained.stored_config()))
            model.generation_config.eos_token_id = self.stop_ids(model)
            save_whole(model, folder)
        self.chat.tokenizer.save_pretrained(folder)

    def stop_ids(self, model: Any) -> list[int]:
        """The end token that training teaches, and those that the model had."""
        own = model.generation_config.eos_token_id
        return list(dict.fromkeys([self.chat.end_id, *([own] if isinstance(own, int) else own or [])]))

    @cached_property
    def chat(self) -> Chat:
        length = self.pretrained.length(self._max_length)
        self._vocabulary = self.pretrained.stored_config().get_text_config().vocab_size
        return Chat(self.pretrained.tokenizer(), length, self._chat_template)

    @cached_property
    def test_conversations(self) -> Groups:
        return {name: draw(group, self._max_test)[0] for name, group in self.corpus.tests().items()}

    @cached_property
    def _client_data(self) -> tuple[dict[str, Examples], dict[str, Examples]]:
        groups = {name: draw(group, self._max_examples)[0] for name, group in self.corpus.clients().items()}
        training, held = self._encoded(groups, "training"), {}
        for client, data in training.items():  # After the drops, which could else empty a validation set.
            size = min(max(round(self._validation * len(data)), 1), len(data) - 1) if self._validation else 0
            own, data.items = draw(data.items, max(size, 0))
            held[client] = Examples(own)
        return training, held

    def _encoded(self, groups: Groups, use: str) -> dict[str, Examples]:
        parts = {name: Examples([]) for name in groups}
        dropped: Counter[str] = Counter()
        first: dict[str, str] = {}
        for name, group in groups.items():
            for conversation in group:
                rows = conversation.flaw or self.encode(conversation)
                if isinstance(rows, str):
                    dropped[rows] += 1
                    first.setdefault(rows, conversation.where)
                    continue
                if max(row.ids.max() for row in rows) >= self._vocabulary:
                    raise InputError(
                        f"{conversation.where}: the tokenizer gives a token that the model lacks. "
                        "Check that task.model holds a model with its own tokenizer."
                    )
                parts[name].items.append(rows)

        kept = [rows for part in parts.values() for rows in part.items]
        cut = sum(any(row.cut for row in rows) for rows in kept)
        report = f"{use} data: {len(kept):,} examples, {cut:,} cut to {self.chat.max_length} tokens, "
        report += f"{dropped.total():,} dropped"
        report += "".join(f"; {count:,} for {why} (first: {first[why]})" for why, count in dropped.items())
        if not kept:
            raise InputError(f"{report}. Nothing is left: check the files, and task.max_length.")
        log.log(logging.WARNING if cut or dropped else logging.INFO, "%s.", report)
        return parts
