"""Next-token training on plain text."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedloom.datasets.copies import find_links, without_links
from fedloom.datasets.fields import sources_in
from fedloom.datasets.mapped import Arrays
from fedloom.datasets.partition import Partition
from fedloom.datasets.persons import person_field, person_ids
from fedloom.datasets.records import RecordChoice, RecordFiles
from fedloom.datasets.subsets import Subsets, holdout
from fedloom.datasets.text import Encoding
from fedloom.errors import InputError
from fedloom.task import Metric, Task
from fedloom.tasks.llm.adapters import Lora
from fedloom.tasks.llm.export import save_model
from fedloom.tasks.llm.packing import DocumentReader, Packed, cut_at, packed_by_person, sources_at
from fedloom.tasks.llm.pretrained import Attention, Dtype, Pretrained, Quantize
from fedloom.tasks.llm.routers import Output, Passes, values_of, with_penalty
from fedloom.tasks.llm.scoring import MAX_TOKENS
from fedloom.tasks.llm.untrained import Untrained, is_config_alone

Share = Annotated[float, Field(ge=0, lt=1)]
_PADDING = -100

log = logging.getLogger(__name__)


class Text(Task):
    """The loss is the mean of −log p over all tokens, the end of each document included."""

    _meaning_keys = ("lora.alpha", "lora.use_rslora", "config", "tokenizer")
    #: Whether a record that cannot be read is left out. Otherwise it is an error.
    is_quiet = False
    #: A federation's site sets it, to keep new records waiting.
    records_in_use: RecordChoice | None = None

    def __init__(
        self,
        data: Path,
        model: str | Path | None = None,
        config: dict[str, Any] | None = None,
        tokenizer: str | Path | None = None,
        test: Path | None = None,
        holdout: Share = 0.0,
        validation: Share = 0.0,
        partition: Partition | None = None,
        max_length: Annotated[int, Field(ge=4)] | None = None,
        lora: Lora | None = None,
        dtype: Dtype = "float32",
        attention: Attention | None = None,
        gradient_checkpointing: bool = False,
        quantize: Quantize | None = None,
        fields: dict[Literal["text"], str | list[str]] | None = None,
        encoding: Encoding | None = None,
        person: str | None = None,
    ):
        if (model is None) == (config is None):
            raise InputError("give either task.model, to start from its weights, or task.config, for random ones")
        if test and holdout:
            raise InputError("task.test and task.holdout both name the test set. Remove one.")
        if person and holdout:
            raise InputError("task.holdout would cut through a person's text. With task.person, give task.test.")
        if partition and partition.column and not partition.needs_labels:
            raise InputError(f"task.partition.column has no meaning for '{partition.name}'. Remove it.")
        options: dict[str, Any] = {
            "lora": lora,
            "dtype": dtype,
            "attention": attention,
            "gradient_checkpointing": gradient_checkpointing,
            "dropout": True,
            "quantize": quantize,
            "tokenizer_source": tokenizer and str(tokenizer),
        }
        if model is not None and not is_config_alone(Path(model)):
            self.pretrained = Pretrained(str(model), **options)
        elif lora:
            raise InputError("task.lora would freeze random weights. Remove it, or give task.model with its weights.")
        else:
            self.pretrained = Untrained(str(model or "task.config"), settings=config, **options)
            if model:
                log.warning("%s holds a config and no weights, so training starts from random ones.", model)
        self.frozen_base = lora is not None
        self._data = data
        self._test = test
        self._holdout = holdout
        self._validation = validation
        self._reader = DocumentReader(sources_in(fields or {}), encoding, is_quiet=self.is_quiet)
        self.person_column = person_field(person, self._reader.names)
        self._partition = partition
        self._max_length = max_length

    def model(self) -> nn.Module:
        return self.pretrained.model()

    def outline(self) -> nn.Module:
        return self.pretrained.outline()

    def clients(self) -> Mapping[str, Dataset]:
        return {client: kept[client] for client, (kept, _) in self._client_data.items()}

    def validation_data(self, client: str) -> Dataset | None:
        return self._client_data[client][1].get(client)

    def test_data(self) -> Dataset | Mapping[str, Dataset] | None:
        if self._test:
            documents, rows = self._read(sources_at(self._test), None, None)
            parts = {name: self._packed(documents, documents["spans"][own]) for name, own in rows.items()}
        elif self._holdout:
            documents, rows = self._training_files
            parts = {
                name: self._packed(documents, self._split(documents["spans"][own])[1]) for name, own in rows.items()
            }
        else:
            return None
        return parts if len(parts) > 1 else next(iter(parts.values()))

    def collate(self, items: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        """Inputs and targets. Padding goes on the right, where no causal model looks."""
        ids = np.full((len(items), self._length + 1), _PADDING)
        for row, item in zip(ids, items, strict=True):
            row[: len(item)] = item
        inputs = ids[:, :-1].clip(min=0)
        if self._start_id is not None:
            # Such a model has never seen a document, or a sequence, that begins with another token.
            inputs[ids[:, :-1] == self.tokenizer.eos_token_id] = self._start_id
            inputs[:, 0] = self._start_id
        return torch.from_numpy(inputs), torch.from_numpy(ids[:, 1:].copy())

    def forward(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Output, Tensor]:
        """For each place: −log p of its target, from a softmax in fp32, and whether it has one."""
        inputs, targets = batch
        rows = len(inputs) if torch.is_grad_enabled() else max(1, MAX_TOKENS // inputs.shape[1])
        passes = Passes(model, self.pretrained.balancing_weight)
        losses = []
        for ids, wanted in zip(inputs.split(rows), targets.split(rows), strict=True):
            logits = passes.logits(ids, wanted != _PADDING)
            losses.append(nn.functional.cross_entropy(logits.flatten(0, 1).float(), wanted.flatten(), reduction="none"))
        return passes.output(torch.cat(losses).view(targets.shape)), targets != _PADDING

    def loss(self, output: Output, target: Tensor) -> Tensor:
        return with_penalty(values_of(output).sum() / target.sum(), output)

    def count(self, target: Tensor) -> Tensor:
        return target.sum()

    def metrics(self) -> Mapping[str, Metric]:
        return {"perplexity": _Perplexity()}

    def save_pretrained(self, model: Any, folder: Path, merge: bool) -> None:
        """Write what `from_pretrained` loads: the model or its adapter, and the tokenizer."""
        save_model(self.pretrained, model, folder, merge, self.tokenizer.eos_token_id)
        self.tokenizer.save_pretrained(folder)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.pretrained.tokenizer()
        if tokenizer.eos_token_id is None:
            raise InputError("the tokenizer has no end token to part documents with. Give it an eos_token.")
        return tokenizer

    @cached_property
    def _start_id(self) -> int | None:
        """The token that the tokenizer puts before every text, if any."""
        first = self.tokenizer.encode("a")[:1]
        return None if first == self.tokenizer.encode("a", add_special_tokens=False)[:1] else first[0]

    @cached_property
    def _length(self) -> int:
        return self.pretrained.length(self._max_length)

    @cached_property
    def _training_files(self) -> tuple[Arrays, dict[str, np.ndarray]]:
        sources = sources_at(self._data)
        if self._test and self._test.exists() and self._test.resolve() != self._data.resolve():
            # Test files may lie among the clients' files. A site need not have them.
            tests = {file.resolve() for files in sources_at(self._test).values() for file in files}
            sources = {name: [file for file in files if file.resolve() not in tests] for name, files in sources.items()}
            sources = {name: files for name, files in sources.items() if files}
            if not sources:
                raise InputError(f"{self._data} holds nothing but the test set. Check task.test.")
        column = None
        if self._partition and self._partition.needs_labels:
            column = (self._partition.column or "category").strip().lower()
        return self._read(sources, self._partition, column, self.person_column)

    @cached_property
    def _client_data(self) -> dict[str, tuple[Subsets, Subsets]]:
        """For each client, mappings that hold its training data and its validation data."""
        documents, rows = self._training_files
        partition = self._partition
        spans = np.concatenate([self._split(documents["spans"][own])[0] for own in rows.values()])
        if partition and not partition.needs_labels:
            pooled = self._for_training(documents, spans, np.arange(len(spans)))
            dealt = partition.indices(len(pooled), persons=person_ids(pooled))
            parts = {client: (pooled, own) for client, own in dealt.items()}
        else:
            if partition:
                (left,) = np.nonzero(spans[:, 1] > spans[:, 0])
                persons = documents["persons"][left] if self.person_column else None
                dealt = partition.by_names(documents["names"], documents["codes"][left], persons)
                rows = {client: left[own] for client, own in dealt.items()}
            packed = {client: self._for_training(documents, spans, own) for client, own in rows.items()}
            parts = {client: (data, np.arange(len(data))) for client, data in packed.items()}
        log.info("training data: %s tokens, in sequences of %d.", f"{np.diff(spans).sum():,}", self._length)
        return {client: holdout(data, {client: own}, self._validation) for client, (data, own) in parts.items()}

    def _read(
        self, sources: dict[str, list[Path]], partition: Partition | None, column: str | None, person: str | None = None
    ) -> tuple[Arrays, dict[str, np.ndarray]]:
        """The files' documents, and the numbers of the documents of each source."""
        sources = without_links(sources, find_links(file for files in sources.values() for file in files))
        reader = replace(self._reader, column=column, person=person)
        if self.records_in_use:
            clients = {file: name for name, files in sources.items() for file in files}
            by = column if partition and partition.name == "column" else None
            about = RecordFiles("documents", clients, reader.encoding, reader.names, not partition, by, person)
            reader = replace(reader, in_use=self.records_in_use(about))
            waiting = {file for file, records in reader.in_use.items() if records.is_empty}
            sources = {name: files for name, files in sources.items() if not waiting.issuperset(files)} or sources
        documents = reader.tokenised([file for files in sources.values() for file in files], self.tokenizer)
        ends = documents["files"].searchsorted(np.cumsum([len(files) for files in sources.values()]))
        rows = dict(zip(sources, np.split(np.arange(len(documents["files"])), ends[:-1]), strict=True))
        for name, own in rows.items():
            if not len(own):
                raise InputError(f"{sources[name][0]} holds no text. Fill it, or remove it.")
        largest = documents["tokens"].max()
        known = self.pretrained.stored_config().get_text_config().vocab_size
        if largest >= known:
            raise InputError(
                f"the tokenizer gives the token {largest}, but the model has only {known}. "
                "Use the model's own tokenizer, or raise the config's vocab_size."
            )
        return documents, rows

    def _split(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """One source's documents, without the last `holdout` of their tokens; and those tokens."""
        start = spans[0, 0]
        stop = spans[-1, 1]
        held = min(max(round(self._holdout * (stop - start)), 1), stop - start - 1) if self._holdout else 0
        return cut_at(spans, stop - held)

    def _for_training(self, documents: Arrays, spans: np.ndarray, chosen: np.ndarray) -> Any:
        if not self.person_column:
            return self._packed(documents, spans[chosen])
        persons = documents["persons"][chosen]
        return packed_by_person(documents["tokens"], spans[chosen], persons, self._length, self.tokenizer.eos_token_id)

    def _packed(self, documents: Arrays, spans: np.ndarray) -> Packed:
        return Packed(documents["tokens"], spans, self._length, first=self.tokenizer.eos_token_id)


class _Perplexity:
    def stats(self, output: Output, target: Tensor) -> Tensor:
        return torch.stack([values_of(output).sum(), target.sum()])

    def compute(self, total: Tensor) -> Tensor:
        return (total[0] / total[1]).exp()
