"""A client's own model: the tensors that it keeps, what the algorithm makes of its state, and fine-tuning."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from fedloom.algorithm import Algorithm
from fedloom.model.flat import FlatModel
from fedloom.model.layout import named_tensors
from fedloom.model.seeding import seed_all
from fedloom.model.tensors import Tensors, prefixed, under
from fedloom.worker.trainers.client import LocalClient, tolerate_single_values
from fedloom.worker.trainers.context import TrainingContext


def _fine_tuning_context(context: TrainingContext) -> TrainingContext | None:
    """For `eval.finetune`, which takes plain steps: no schedule, no switch, and nothing of the algorithm."""
    finetune = context.job.eval.finetune
    if finetune is None:
        return None
    changes: dict[str, Any] = {
        "client.epochs": None,
        "client.steps": finetune.steps,
        "client.schedule": {},
        "client.switch": None,
    }
    if finetune.lr:
        changes["client.optimizer.lr"] = finetune.lr
    return replace(context, job=context.job.replace(changes), graphs=None, extra_loss=None)


def _lasting_parameters(model: FlatModel, names: Iterable[str]) -> Tensors | None:
    """The tensors of these names. None if one may be replaced, as a buffer or a sharded parameter is."""
    if type(model) is not FlatModel:
        return None
    tensors = named_tensors(model.module)
    own = {name: tensors[name] for name in names}
    return own if all(type(tensor) is nn.Parameter for tensor in own.values()) else None


def _shapes(tensors: Tensors) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in tensors.items()}


class PersonalModels:
    def __init__(self, context: TrainingContext, algorithm: Algorithm) -> None:
        """The resident model must hold the job's starting weights."""
        self._model = context.model
        self._algorithm = algorithm
        self._initial = {name: tensor.clone() for name, tensor in self._model.named("local").items()}
        #: Kept at hand, since looking them up takes longer than a small client's batched steps.
        self._parameters = _lasting_parameters(self._model, self._initial) if self._initial else {}
        self._tuning = _fine_tuning_context(context)

    def load_local(self, stored: Tensors) -> None:
        """Give the model the client's own tensors. Before its first round they are the starting model's."""
        if not self._initial:
            return
        given = under("local", stored) or self._initial
        if self._parameters is None or _shapes(given) != _shapes(self._parameters):
            self._model.load_named(given, "the client's state")
            return
        for name, tensor in given.items():
            self._parameters[name].detach().copy_(tensor)

    def local_state(self) -> Tensors:
        if self._parameters is None:
            return prefixed("local", self._model.named("local"))
        return prefixed("local", {name: tensor.detach() for name, tensor in self._parameters.items()})

    def load(self, client: str, stored: Tensors, data: Callable[[], Any], tick: Callable[[], None]) -> None:
        """Turn the global model into the one that the client is evaluated with."""
        self.load_local(stored)
        self._algorithm.personalize(self._model, under("algorithm", stored))
        if self._tuning:
            self._fine_tune(self._tuning, client, data(), tick)

    def _fine_tune(self, context: TrainingContext, client: str, data: Any, tick: Callable[[], None]) -> None:
        if len(data) == 0:
            return
        batch_plan = context.batch_plan(0, client, data)  # the same batches in every round, so that scores compare
        tuned = LocalClient(context, {}, data, batch_plan, lambda _: tick())
        seed_all(batch_plan.seed, self._model.device)
        self._model.module.train()
        with tolerate_single_values(self._model.module, batch_plan.has_single()):
            Algorithm().train(tuned)
