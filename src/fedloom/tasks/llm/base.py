"""What supervised and preference tuning share: the model, the clients' data and the export."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from torch import nn
from torch.utils.data import Dataset

from fedloom.datasets.conversations import Conversation
from fedloom.datasets.corpus import Corpus, Groups, Selection
from fedloom.datasets.fields import Fields
from fedloom.datasets.partition import Partition
from fedloom.datasets.records import DataRecord, RecordChoice, RecordFiles, RecordsInUse
from fedloom.datasets.text import Encoding
from fedloom.task import Task
from fedloom.tasks.llm.adapters import Lora
from fedloom.tasks.llm.chat import Chat
from fedloom.tasks.llm.export import save_model, stop_ids
from fedloom.tasks.llm.pretrained import Attention, Dtype, Pretrained, Quantize
from fedloom.tasks.llm.tokens import Examples, Rows, tokenised


class LanguageTask(Task):
    #: Whether the model keeps its dropout in training.
    dropout = True
    #: Whether an example that lacks `task.person` is an error. Otherwise it is left out.
    needs_person = True
    #: A federation's site sets it, to keep new records waiting.
    records_in_use: RecordChoice | None = None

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
        fields: Fields | None = None,
        encoding: Encoding | None = None,
        person: str | None = None,
    ):
        self.pretrained = Pretrained(
            str(model), lora, dtype, attention, gradient_checkpointing, self.dropout, quantize=quantize
        )
        self.corpus = Corpus(
            self.read, data, test, partition, holdout, fields, encoding, person, self.needs_person, self._in_use
        )
        self.frozen_base = lora is not None
        self._validation = validation
        self._max_examples = max_examples
        self._max_test = max_test_examples
        self._max_length = max_length
        self._chat_template = chat_template

    @staticmethod
    @abstractmethod
    def read(record: DataRecord) -> Iterator[Conversation]:
        """The examples in one record of a file."""

    @abstractmethod
    def encode(self, conversation: Conversation) -> Rows | str:
        """The example's tokens, or the reason to drop it."""

    def _in_use(self, source: RecordFiles) -> dict[Path, RecordsInUse]:
        return self.records_in_use(source) if self.records_in_use else {}

    def model(self) -> nn.Module:
        return self.pretrained.model()

    def outline(self) -> nn.Module:
        return self.pretrained.outline()

    def clients(self) -> Mapping[str, Dataset]:
        return self._client_data[0]

    def validation_data(self, client: str) -> Dataset | None:
        if not self._validation:
            return None
        return self._client_data[1][client] or None

    def test_data(self) -> Dataset | Mapping[str, Dataset] | None:
        if not self._tests.groups:
            return None
        parts = self._tokenised(self._tests, "test")
        return parts if len(parts) > 1 else next(iter(parts.values()))

    def may_pad(self, model: nn.Module) -> bool:
        """For DP-SGD, which batches examples of one length. Some rotary embeddings change with that length."""
        kinds = " ".join(str(getattr(layer, "rope_type", "")) for layer in model.modules())
        return not (self.pretrained.balancing_weight or "dynamic" in kinds or "longrope" in kinds)

    def save_pretrained(self, model: Any, folder: Path, merge: bool) -> None:
        """Write what `from_pretrained` loads: the model or its adapter, and the tokenizer."""
        save_model(self.pretrained, model, folder, merge, self.chat.end_id)
        self.chat.tokenizer.save_pretrained(folder)

    def stop_ids(self, model: Any) -> list[int]:
        return stop_ids(model, self.chat.end_id)

    @cached_property
    def chat(self) -> Chat:
        length = self.pretrained.length(self._max_length)
        self._vocabulary = self.pretrained.stored_config().get_text_config().vocab_size
        return Chat(self.pretrained.tokenizer(), length, self._chat_template)

    @cached_property
    def test_conversations(self) -> Groups:
        return self._tests.load()

    @cached_property
    def _tests(self) -> Selection:
        return self.corpus.tests().at_most(self._max_test)

    @cached_property
    def _client_data(self) -> tuple[dict[str, Examples], dict[str, Examples]]:
        """Each client's training data, and its validation data."""
        training = self._tokenised(self.corpus.clients().at_most(self._max_examples), "training")
        held = {}
        # The split comes after flawed examples are dropped, which could otherwise empty a validation set.
        for client, data in training.items():
            held[client], training[client] = data.split(self._validation)
        return training, held

    def _tokenised(self, selection: Selection, use: str) -> dict[str, Examples]:
        return tokenised(selection, self.encode, self.chat, self._vocabulary, use)
