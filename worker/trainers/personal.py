"""A client's own model: the tensors that it keeps, its message, what the algorithm makes of them, and fine-tuning."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from fedloom.aggregation.messages import MESSAGE
from fedloom.algorithm import Algorithm, Choice, check_tensors, replaces, starts_clients_apart
from fedloom.errors import UnskippableError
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
        "client.min_epochs": None,
        "client.steps": finetune.steps,
        "client.schedule": {},
        "client.switch": None,
    }
    if finetune.lr:
        changes["client.optimizer.lr"] = finetune.lr
    return replace(context, job=context.job.replace(changes), graphs=None, extra_loss=None, shows_batches=False)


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
        self._context = context
        self._model = context.model
        self._algorithm = algorithm
        self._starts_apart = starts_clients_apart(algorithm)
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

    def load_chosen(self, client: LocalClient, stored: Tensors) -> None:
        """Give the client its own message, and turn the global model into the one that the algorithm chooses for it."""
        if not self._starts_apart:
            return
        client.message = client.message | under(MESSAGE, stored)
        client.watch_message()
        self._model.set_training(True)  # or its mode would be whatever the last client has left
        choice = self._checked(self._algorithm.choose(client))
        client.check_message()
        client.message = client.message | dict(choice.weights)
        client.chosen_model = choice.model
        self._model.reset()
        self._algorithm.load(self._model, client.message)

    def _checked(self, choice: Choice) -> Choice:
        if not isinstance(choice, Choice):
            raise UnskippableError(f"the algorithm's choose() gave a {type(choice).__name__}, not a fedloom.Choice")
        check_tensors(choice.weights, "Choice.weights")
        count = len(self._algorithm.models())
        if not (isinstance(choice.model, int) and 0 <= choice.model < count):
            raise UnskippableError(
                f"the algorithm's choose() gave the model {choice.model!r}. Give an int from 0 to {count - 1}, or list "
                "more in models()."
            )
        return choice

    def load(
        self,
        client: str,
        round: int,
        broadcast: Tensors,
        stored: Tensors,
        data: Callable[[], Any],
        tick: Callable[[], None],
    ) -> None:
        """Turn the global model into the one that the client is evaluated with after this round."""
        self.load_local(stored)
        if replaces(self._algorithm, "choose"):
            self._choose_for_next_round(client, round + 1, broadcast, stored, data(), tick)
        elif self._starts_apart:
            self._algorithm.load(self._model, broadcast | under(MESSAGE, stored))
        self._algorithm.personalize(self._model, under("algorithm", stored))
        if self._tuning:
            self._fine_tune(self._tuning, client, data(), tick)

    def _choose_for_next_round(
        self, id: str, round: int, broadcast: Tensors, stored: Tensors, data: Any, tick: Callable[[], None]
    ) -> None:
        if len(data) == 0:  # it never trains, so it never chooses
            return
        batch_plan = self._context.batch_plan(round, id, data)
        client = LocalClient(self._context, broadcast, data, batch_plan, lambda _: tick())
        client.state = {name: tensor.clone() for name, tensor in under("algorithm", stored).items()}
        seed_all(batch_plan.seed, self._model.device)
        self.load_chosen(client, stored)

    def _fine_tune(self, context: TrainingContext, client: str, data: Any, tick: Callable[[], None]) -> None:
        if len(data) == 0:
            return
        batch_plan = context.batch_plan(0, client, data)  # the same batches in every round, so that scores compare
        tuned = LocalClient(context, {}, data, batch_plan, lambda _: tick())
        seed_all(batch_plan.seed, self._model.device)
        self._model.module.train()
        with tolerate_single_values(self._model.module, batch_plan.has_single()):
            Algorithm().train(tuned)
