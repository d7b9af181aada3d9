"""Training a client by the task's own loop, and holding that loop to the job's settings."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fedloom.config.job import ClientSettings, Job
from fedloom.errors import UnskippableError
from fedloom.evaluation.metrics import Totals
from fedloom.model import torch_private
from fedloom.model.devices import torch_settings_restored
from fedloom.model.flat import FlatModel
from fedloom.model.seeding import derive, seed_all
from fedloom.model.snapshot import ModuleSnapshot
from fedloom.model.streams import seeded, streams_of
from fedloom.task import overrides
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.serial import Trainer

#: The job's keys under `client`, each with what a loop must read for the key to have an effect.
_READ_THROUGH = {
    "optimizer": "client.optimizer (client.lr gives only its rate)",
    "schedule": "client.optimizer or client.lr",
    "switch": "client.optimizer",
    "state": "client.optimizer",
    "batch_size": "client.batches() or client.batch_size",
    "epochs": "client.batches() or client.steps",
    "steps": "client.batches() or client.steps",
}

log = logging.getLogger("fedloom")

_warned: WeakSet[FlatModel] = WeakSet()


class LoopClient:
    """A client as the task's own loop sees it. It notes what the loop reads, to tell which settings have an effect."""

    def __init__(
        self, client: LocalClient, context: TrainingContext, batch_plan: BatchPlan, cleanup: ExitStack
    ) -> None:
        self.id = client.id
        self.round = client.round
        self.data = client.data
        self.device = client.model.device
        #: It has 32 bits, since numpy takes no more, and so neither do Lightning and Hugging Face's Trainer.
        self.seed = client.seed & 0xFFFFFFFF
        self._client = client
        self._context = context
        self._batch_plan = batch_plan
        self._cleanup = cleanup
        self._used: set[str] = set()

    @property
    def optimizer(self) -> Optimizer:
        self._used |= {"optimizer", "lr", "schedule", "switch", "state"}
        return self._client.optimizer

    @property
    def lr(self) -> float:
        self._used |= {"lr", "schedule"}
        return self._client.lr

    @property
    def batch_size(self) -> int:
        self._used.add("batch_size")
        return self._context.job.client.batch_size

    @property
    def steps(self) -> int:
        """How many steps the job asks for in this round."""
        self._used |= {"epochs", "steps"}
        return len(self._batch_plan.steps)

    def batches(self) -> Iterator[Any]:
        """The round's batches, collated and on the device."""
        self._used |= {"epochs", "steps", "batch_size", "sampler"}
        # A loop may stop early and keep its iterator, as Lightning does, which would keep the loader's processes.
        batches = self._cleanup.enter_context(closing(self._context.loader.load(self.data, self._batch_plan.draws())))
        for step, loaded in enumerate(batches):
            seed_all(derive(self._batch_plan.seed, step), self.device)
            yield loaded.batch


@dataclass
class _Steps:
    #: Whether any optimizer has stepped.
    taken: bool = False
    #: Whether one has stepped on a gradient of the model.
    on_model: bool = False


@contextmanager
def _watching_steps(client: LocalClient) -> Iterator[_Steps]:
    """Clip and count each step of an optimizer of the model. torch calls the hooks for every other optimizer too."""
    trained = set(map(id, client.model.trained))
    begun = False
    steps = _Steps()

    def moves_model(optimizer: Optimizer) -> bool:
        return any(id(parameter) in trained for group in optimizer.param_groups for parameter in group["params"])

    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal begun
        if begun or not moves_model(optimizer):
            return None
        begun = True
        return client.clip_step(optimizer, args, kwargs)

    def after(optimizer: Optimizer, *_: Any) -> None:
        nonlocal begun
        steps.taken = True
        # An optimizer that wraps or subclasses another calls each hook twice in a step.
        if begun and moves_model(optimizer):
            begun = False
            steps.on_model = steps.on_model or any(parameter.grad is not None for parameter in client.model.trained)
            client.stepped_to(client.steps + 1)

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield steps


@contextmanager
def _torch_restored(device: torch.device) -> Iterator[None]:
    """Undo what a loop sets for the whole process, which would reach later clients and evaluations on this worker."""
    dtype = torch.get_default_dtype()
    default_device = torch.get_default_device()
    was_autocasting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    try:
        with torch_settings_restored(), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)
        if torch.get_default_device() != default_device:
            torch.set_default_device(default_device)
        if torch.amp.is_autocast_available(device.type):
            torch.set_autocast_enabled(device.type, was_autocasting)


def _take_back(client: LocalClient, snapshot: ModuleSnapshot) -> None:
    """Put the trained values where they belong, whatever the loop has wrapped, cast, moved or replaced."""
    change = snapshot.other_structure()
    if change:
        raise UnskippableError(
            f"train_client() left another model than it got: {change}. Make that change in model(), or undo it "
            "before train_client() returns."
        )
    snapshot.keep_values()
    snapshot.restore_tensors()
    client.model.checked_runs()  # while the attributes are still as the loop left them


def _versions(client: LocalClient) -> list[int]:
    return [torch_private.version(parameter) for parameter in client.model.trained]


def _is_untouched(client: LocalClient, versions: list[int]) -> bool:
    """A write through `.data` leaves the versions as they were, so the values are compared too."""
    if versions != _versions(client) or "parameters" not in client.message:
        return False
    start = client.message["parameters"]
    return all(torch.equal(buffer, start[place].to(buffer)) for place, buffer in client.model.runs)


def _check_steps(client: LocalClient, steps: _Steps, versions: list[int], job: Job) -> None:
    """Refuse a loop whose training was lost, or escaped `client.clip`."""
    if steps.on_model:
        return
    if not _is_untouched(client, versions):
        if job.client.clip:
            raise UnskippableError(
                "client.clip had no effect, since no optimizer stepped on the model that train_client() got. "
                "Clip in that loop, and remove the key."
            )
    elif steps.taken:
        raise UnskippableError(
            "train_client() took steps, and left the model that it got as it was. If it trains a copy, end with "
            "model.load_state_dict(copy.state_dict()). Otherwise call backward() before each step."
        )
    elif client.model not in _warned:  # Only a warning, since a loop may pass over a client on purpose.
        _warned.add(client.model)
        log.warning(
            "train_client() took no step for the client %r in round %d, and left the model as it was",
            client.id,
            client.round,
        )


class OwnLoopTrainer(Trainer):
    """The serial trainer, for a task whose `train_client` takes the steps."""

    def take_steps(self, client: LocalClient, batch_plan: BatchPlan) -> None:
        _run_own_loop(client, self.context, batch_plan)


def _run_own_loop(client: LocalClient, context: TrainingContext, batch_plan: BatchPlan) -> None:
    module = client.model.module
    snapshot = ModuleSnapshot(module)
    versions = _versions(client)
    with ExitStack() as cleanup:
        # Hugging Face's Trainer calls torch.manual_seed. Unless fedloom seeds again afterwards, `split_seed` would take
        # that seed for one that the task has chosen for splitting its data.
        cleanup.callback(seed_all, derive(batch_plan.seed, "after"), client.model.device)
        cleanup.callback(snapshot.restore)
        cleanup.enter_context(_torch_restored(client.model.device))
        cleanup.enter_context(seeded(streams_of({"data": client.data}) | context.streams, batch_plan.seed))
        steps = cleanup.enter_context(_watching_steps(client))
        loop_client = LoopClient(client, context, batch_plan, cleanup)
        metrics = context.task.train_client(module, loop_client)
        _take_back(client, snapshot)
    _refuse_ignored(context, loop_client._used)
    totals = _totals_of(metrics, client.examples)
    _check_steps(client, steps, versions, context.job)
    client.reported = totals


def _totals_of(metrics: Any, examples: int) -> Totals:
    """`metrics` is what the loop returned: means over the client's examples."""
    try:
        if not isinstance(metrics, Mapping | None):
            raise TypeError(f"it gave a {type(metrics).__name__}")
        sums = {str(name): float(value) * examples for name, value in (metrics or {}).items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise UnskippableError(f"train_client() must return a dict of numbers, or None ({error})") from None
    return Totals(examples, sums, counts=dict.fromkeys(sums, examples))


def _optimizer_without_lr(settings: ClientSettings) -> dict[str, Any]:
    return {"name": settings.optimizer.name, **settings.optimizer.options, "lr": None}


def _refuse_ignored(context: TrainingContext, used: set[str]) -> None:
    settings = context.job.client
    defaults = ClientSettings()
    if "lr" in used and _optimizer_without_lr(settings) == _optimizer_without_lr(defaults):
        used = used | {"optimizer"}
    for key, cure in _READ_THROUGH.items():
        is_set = getattr(settings, key) not in (getattr(defaults, key), None)
        if is_set and key not in used:
            raise UnskippableError(
                f"train_client() ignores the job's client.{key}. Use {cure} in it, or remove the key."
            )
    if overrides(context.task, "make_sampler") and "sampler" not in used:
        raise UnskippableError("train_client() ignores make_sampler(). Use client.batches() in it, or remove one.")
