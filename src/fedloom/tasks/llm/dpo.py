"""Preference tuning: DPO (Rafailov et al. 2023) and IPO (Azar et al. 2023)."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from fedloom.config.components import ParentKeys
from fedloom.datasets.conversations import Conversation, pairs_in
from fedloom.errors import InputError
from fedloom.task import Metric
from fedloom.tasks.llm.base import LanguageTask, Rows
from fedloom.tasks.llm.reference import Pairs, Reference
from fedloom.tasks.llm.routers import Output, Passes, values_of, with_penalty
from fedloom.tasks.llm.scoring import PaddedExample


class Dpo(LanguageTask):
    """Output and target have a row for each pair: the log-probabilities of its chosen and its rejected answer.

    The output has the policy's, and the target has the reference's. Let h be the policy's gain over the reference on
    the chosen answer, less that on the rejected one, and e the label smoothing. DPO's loss is
    -(1 - e) * logsigmoid(beta * h) - e * logsigmoid(-beta * h). IPO's is (h - 1 / (2 * beta))². Unlike TRL's, it is not
    divided by the answer's length.
    """

    _meaning_keys = (
        "lora.alpha",
        "lora.use_rslora",
        "chat_template",
        "loss",
        "beta",
        "label_smoothing",
        "reference_free",
    )

    read = staticmethod(pairs_in)
    dropout = False

    def __init__(
        self,
        *args: Any,
        loss: Literal["dpo", "ipo"] = "dpo",
        beta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.1,
        label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0,
        reference_free: bool = False,
        **kwargs: ParentKeys,
    ):
        if loss == "ipo" and label_smoothing:
            raise InputError("task.label_smoothing has no meaning for ipo. Remove it, or set task.loss=dpo.")
        super().__init__(*args, **kwargs)
        self.kind = loss
        self.beta = beta
        self.label_smoothing = label_smoothing
        self.reference_free = reference_free

    def start(self, model: nn.Module) -> None:
        if not self.reference_free:
            self.reference = Reference(model)

    def encode(self, conversation: Conversation) -> Rows | str:
        pair = self.chat.pair(conversation)
        if not pair:
            return "an empty answer"
        return "answers whose tokens are equal, once cut" if np.array_equal(pair[0].ids, pair[1].ids) else pair

    def collate(self, items: list[Rows]) -> Pairs:
        return Pairs.of(items)

    def forward(self, model: nn.Module, batch: Pairs) -> tuple[Output, Tensor]:
        # The reference goes first, while none of the policy's activations are held.
        reference = None if self.reference_free else self.reference.log_probs(batch)
        passes = Passes(model, self.pretrained.balancing_weight)
        if torch.is_grad_enabled():
            policy = batch.log_probs(passes)
        else:  # Pair by pair, as the reference is. In bf16, a batch's rounding would pass for a reward.
            policy = torch.stack([batch.log_probs_of(passes, pair) for pair in range(len(batch.lengths))])
        return passes.output(policy), torch.zeros_like(policy) if reference is None else reference

    def loss(self, output: Output, target: Tensor) -> Tensor:
        return with_penalty(self._preference_loss(values_of(output), target), output)

    def padded(self, batch: Pairs) -> tuple[PaddedExample, Tensor]:
        reference = batch.ids.new_zeros(1, 2).float() if self.reference_free else self.reference.log_probs(batch)
        return PaddedExample.of(batch.ids, batch.counted, self.chat.max_length), reference

    def padded_loss(self, model: nn.Module, padded: tuple[PaddedExample, Tensor]) -> Tensor:
        pair, reference = padded
        return self._preference_loss(pair.log_probs(model).view(1, 2), reference)

    def _preference_loss(self, output: Tensor, target: Tensor) -> Tensor:
        chosen, rejected = (output - target).unbind(dim=1)
        h = chosen - rejected
        if self.kind == "ipo":
            return (h - 1 / (2 * self.beta)).square().mean()
        smoothing = self.label_smoothing
        return -((1 - smoothing) * logsigmoid(self.beta * h) + smoothing * logsigmoid(-self.beta * h)).mean()

    def metrics(self) -> Mapping[str, Metric]:
        def of_rewards(measure: Callable[[Tensor, Tensor], Tensor]) -> Metric:
            def metric(output: Output, target: Tensor, model: nn.Module) -> Tensor:
                chosen, rejected = (self.beta * (values_of(output) - target)).T
                return measure(chosen, rejected).float().mean()

            return metric

        return {
            "reward_accuracy": of_rewards(torch.gt),
            "reward_margin": of_rewards(torch.sub),
            "chosen_reward": of_rewards(lambda chosen, _: chosen),
            "rejected_reward": of_rewards(lambda _, rejected: rejected),
        }
