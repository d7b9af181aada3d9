"""Supervised fine-tuning of a language model on instructions or chats."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from fedloom.config.components import ParentKeys
from fedloom.datasets.conversations import Conversation, examples_in
from fedloom.datasets.corpus import draw
from fedloom.task import Metric
from fedloom.tasks.llm.base import LanguageTask, Rows
from fedloom.tasks.llm.generation import generate_answers, rouge_l
from fedloom.tasks.llm.routers import Output, Passes, values_of, with_penalty
from fedloom.tasks.llm.scoring import PaddedExample, in_parts, padded, token_log_probs


class Sft(LanguageTask):
    """The loss is the mean of −log p over the answers' tokens, their end tokens included."""

    _meaning_keys = ("lora.alpha", "lora.use_rslora", "chat_template")

    read = staticmethod(examples_in)

    def __init__(self, *args: Any, max_new_tokens: PositiveInt = 128, **kwargs: ParentKeys):
        super().__init__(*args, **kwargs)
        self.max_new_tokens = max_new_tokens

    def encode(self, conversation: Conversation) -> Rows | str:
        tokens = self.chat.example(conversation)
        return (tokens,) if tokens else "an empty answer"

    def collate(self, items: list[Rows]) -> tuple[Tensor, Tensor]:
        return padded([tokens for (tokens,) in items])

    def forward(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Output, Tensor]:
        """For each token that counts: its log-probability, and whether it is an end token."""
        ids, counted = batch
        parts = [batch] if torch.is_grad_enabled() else in_parts(ids, counted)
        is_end = (ids == self.chat.end_id) | (ids == self.chat.earlier_end_id)
        passes = Passes(model, self.pretrained.balancing_weight)
        log_probs = torch.cat([token_log_probs(passes, *part) for part in parts])
        return passes.output(log_probs), is_end[counted]

    def loss(self, output: Output, target: Tensor) -> Tensor:
        return with_penalty(-values_of(output).mean(), output)

    def padded(self, batch: tuple[Tensor, Tensor]) -> PaddedExample:
        return PaddedExample.of(*batch, self.chat.max_length)

    def padded_loss(self, model: nn.Module, padded: PaddedExample) -> Tensor:
        return -padded.log_probs(model).sum() / padded.wanted.sum()

    def count(self, target: Tensor) -> int:
        return len(target)

    def metrics(self) -> Mapping[str, Metric]:
        return {"loss_without_end": _LossWithoutEnd()}

    def generation_metrics(self, model: nn.Module, batch_size: int) -> dict[str, float]:
        """For `fedloom eval`: Rouge-L of greedy answers to the test set's prompts."""
        return self.answer_tests(model, batch_size)[0]

    def answer_tests(
        self, model: nn.Module, batch_size: int, most: int | None = None, tick: Callable[[], object] = lambda: None
    ) -> tuple[dict[str, float], list[dict[str, str]]]:
        """The metrics of greedy answers to `most` of the test prompts, always the same ones; and the answers."""
        tests = [test for group in self.test_conversations.values() for test in group if not test.flaw]
        tests = [tests[at] for at in draw(np.arange(len(tests)), most)[0]]
        if not tests:
            return {}, []
        prompts = [self.chat.prompt(test, self.max_new_tokens) for test in tests]
        answers = generate_answers(
            model, self.chat, prompts, self.stop_ids(model), self.max_new_tokens, batch_size, tick
        )
        texts = [
            {"prompt": test.prompt[-1]["content"], "answer": answer, "reference": test.answers[0]}
            for test, answer in zip(tests, answers, strict=True)
        ]
        return {"rouge_l": rouge_l(answers, [test.answers for test in tests])}, texts


class _LossWithoutEnd:
    """The loss over all but the end tokens. A base model first gains by learning where answers end."""

    def stats(self, output: Output, target: Tensor) -> Tensor:
        return torch.stack([-values_of(output).masked_fill(target, 0).sum(), (~target).sum()])

    def compute(self, total: Tensor) -> Tensor:
        return total[0] / total[1].clamp(min=1)
