"""Supervised fine-tuning of a language model on instructions or chats."""

from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fedloom.datasets.conversations import Conversation, examples_in
from fedloom.datasets.corpus import Corpus
from fedloom.datasets.partition import Partition
from fedloom.task import Metric
from fedloom.tasks.llm.base import Fraction, LanguageTask, Length, Rows
from fedloom.tasks.llm.generation import generate_answers, rouge_l
from fedloom.tasks.llm.pretrained import Attention, Dtype, Lora, Pretrained
from fedloom.tasks.llm.scoring import in_parts, padded, token_log_probs


class Sft(LanguageTask):
    """The loss is the mean of −log p over the answers' tokens, their end tokens included."""

    def __init__(
        self,
        model: str | Path,
        data: Path,
        test: Path | None = None,
        partition: Partition | None = None,
        holdout: str | int | list[str | int] | None = None,
        validation: Fraction = 0.0,
        max_examples: PositiveInt | None = None,
        max_test_examples: PositiveInt | None = None,
        max_length: Length | None = None,
        chat_template: str | None = None,
        lora: Lora | None = None,
        dtype: Dtype = "float32",
        attention: Attention | None = None,
        gradient_checkpointing: bool = False,
        max_new_tokens: PositiveInt = 128,
    ):
        super().__init__(
            Pretrained(str(model), lora, dtype, attention, gradient_checkpointing, dropout=True),
            Corpus(examples_in, data, test, partition, holdout),
            validation=validation,
            max_examples=max_examples,
            max_test_examples=max_test_examples,
            max_length=max_length,
            chat_template=chat_template,
        )
        self.max_new_tokens = max_new_tokens

    def encode(self, conversation: Conversation) -> Rows | str:
        tokens = self.chat.example(conversation)
        return (tokens,) if tokens else "an empty answer"

    def collate(self, items: list[Rows]) -> tuple[Tensor, Tensor]:
        return padded([tokens for (tokens,) in items])

    def forward(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """For each token that counts: its log-probability, and whether it is an end token."""
        ids, counted = batch
        parts = [batch] if torch.is_grad_enabled() else in_parts(ids, counted)
        return torch.cat([token_log_probs(model, *part) for part in parts]), ids[counted] == self.chat.end_id

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return -output.mean()

    def count(self, target: Tensor) -> int:
        return len(target)

    def metrics(self) -> Mapping[str, Metric]:
        return {"loss_without_end": _LossWithoutEnd()}

    def generation_metrics(self, model: nn.Module, batch_size: int) -> dict[str, float]:
        """For `fedloom eval`: Rouge-L of greedy answers to the test set's prompts."""
        tests = [test for group in self.test_conversations.values() for test in group if not test.flaw]
        if not tests:
            return {}
        prompts = [self.chat.prompt(test, self.max_new_tokens) for test in tests]
        answers = generate_answers(model, self.chat, prompts, self.stop_ids(model), self.max_new_tokens, batch_size)
        return {"rouge_l": rouge_l(answers, [test.answers for test in tests])}


class _LossWithoutEnd:
    """A base model's first gain is to learn where answers end. This shows the rest."""

    def stats(self, output: Tensor, target: Tensor) -> Tensor:
        return torch.stack([-output.masked_fill(target, 0).sum(), (~target).sum()])

    def compute(self, total: Tensor) -> Tensor:
        return total[0] / total[1].clamp(min=1)
