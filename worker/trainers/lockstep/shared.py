"""Clients that take a single step of SGD need no weights of their own.

All of them start from the global model, and the step is linear in the gradient. So their mean delta is that of one step
on their mean gradient, which one backward pass gives. That helps large models too. It needs a model without buffers,
no `client.clip`, and no state for each client.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fedloom.evaluation.metrics import Totals
from fedloom.evaluation.together import Together
from fedloom.model.own_dropout import dropping_with
from fedloom.model.seeding import derive, seed_all
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.lockstep.feed import StackedBatch
from fedloom.worker.work import PreparedClient


def may_share(context: TrainingContext, round: int) -> bool:
    """Whether a step in this round is linear in the gradient, and changes nothing but the parameters."""
    settings = context.job.client
    linear = settings.optimizer_at(round).name == "sgd" and not settings.clip
    return linear and next(context.model.module.buffers(), None) is None


def _added(sums: Sequence[Tensor | None], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    added: list[Tensor | None] = []
    for total, gradient in zip(sums, gradients, strict=True):
        if total is None and gradient is None:
            added.append(None)
        elif total is None or gradient is None:
            raise UnbatchableError("a step reaches some parameters for some clients alone")
        else:
            added.append(total + gradient)
    return added


def mean_gradient(
    context: TrainingContext,
    clients: Sequence[PreparedClient],
    parts: list[StackedBatch],
    shares: Sequence[float],
    totals: Sequence[Totals],
    around_pass: Callable[[], AbstractContextManager[None]],
) -> None:
    """Leave the clients' mean gradient in the resident model."""
    model = context.model
    together = Together(context.job, context.task, model, context.metrics, loss=context.loss)
    learning = [parameter for parameter in model.trained if parameter.requires_grad]
    factors = torch.tensor(shares, dtype=model.layout.dtype()).to(model.device)
    sums: list[Tensor | None] = []
    for part in parts:
        seed_all(derive(clients[part.rows.start].batch_plan.seed, 0), model.device)
        with around_pass(), dropping_with(part.generators):
            losses = together.forward(part.batch, part.examples, totals[part.rows]).loss.flatten()
            found = torch.autograd.grad((losses * factors[part.rows]).sum(), learning, allow_unused=True)
        sums = _added(sums, found) if sums else list(found)
    for parameter, gradient in zip(learning, sums, strict=True):
        parameter.grad = gradient
