"""A saved run's model: loading it, scoring it for `fedloom eval`, and writing it out for `fedloom export`."""

import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from fedloom.errors import InputError, user_code
from fedloom.evaluation.evaluator import Evaluator, Scores, chosen_clients
from fedloom.evaluation.metrics import metrics_of
from fedloom.launch.load import load_program
from fedloom.model.build import (
    MODEL_FILE,
    build_module,
    fingerprint,
    first_difference,
    model_file,
    read_model,
    saved_roles,
    warn_of_unsaved,
)
from fedloom.model.devices import autocast, claim_device, configure_torch
from fedloom.model.flat import FlatModel
from fedloom.model.seeding import seed_all
from fedloom.task import overrides as replaces

log = logging.getLogger(__name__)


@runtime_checkable
class Generates(Protocol):
    """A task with metrics too slow for every round."""

    def generation_metrics(self, model: nn.Module, batch_size: int) -> dict[str, float]: ...


class SavedRun:
    """A run's job and task, and its model with the trained weights."""

    def __init__(self, run: Path, overrides: Sequence[str] = (), *, runs_model: bool = True) -> None:
        """`run` is the folder, or a model file in it. Without `runs_model`, the task is not started."""
        folder = run.parent if run.is_file() else run
        if not (folder / "job.yaml").is_file():
            raise InputError(f"{run} is not a run: it has no job.yaml. Name the folder that the job had as 'out'.")
        trained = read_model(run)
        program = load_program(folder / "job.yaml", list(overrides))
        self.job, self.task = program.job, program.build_task()
        configure_torch(self.job)
        device = claim_device(self.job.cluster.device if runs_model else "cpu", 0)
        self.model = FlatModel(build_module(self.task, self.job.seed), device)
        if self.task.frozen_base:
            self._check_base(folder / "checkpoints" / "model.json", intended=bool(overrides))
        if runs_model and replaces(self.task, "start"):
            # The run's own copy is the safe one: the run that `init` names may have gone on since.
            kept = folder / "checkpoints" / "start.safetensors"
            if start := kept if kept.is_file() else self.job.init:
                self.model.load_named(read_model(start), str(model_file(start)))
            with user_code("the task's start()"):
                self.task.start(self.model.module)
        self.model.load_named(trained, str(model_file(run)), saved_roles(self.task))
        self.model.module.eval()

    def _check_base(self, record: Path, intended: bool) -> None:
        try:
            recorded = json.loads(record.read_bytes())["tensors"]
        except (OSError, ValueError, KeyError, TypeError):
            log.warning("%s cannot be read, so the frozen weights are not checked against the run's", record)
            return
        ours = fingerprint(self.model, self.task, sends_weights=True)
        if recorded and (found := first_difference(recorded, ours, "in the run", "now")):
            problem = f"the model is not the one that the run trained on: {found}"
            if not intended:
                raise InputError(f"{problem}. Put the earlier one back, or give its place in the run's job.yaml.")
            log.warning("%s", problem)


def evaluate(run: Path, overrides: list[str]) -> dict[str, Any]:
    """The task's metrics on its test data or, if it has none, on the clients' validation data."""
    saved = SavedRun(run, overrides)
    job, task = saved.job, saved.task
    evaluator, scores = Evaluator(job, task, saved.model), Scores()
    with user_code("evaluating"):
        kind = "validation" if evaluator.test_data is None else "test"
        if kind == "test":
            scores = evaluator.test_all()
        elif replaces(task, "validation_data"):
            seed_all(job.seed)
            keys = {str(key): key for key in task.clients()}
            for client in chosen_clients(job, sorted(keys)):
                scores.add(evaluator.validate(client, keys[client]))
        values = scores.totals.values(metrics_of(task))
        if not values:
            raise InputError("the task has no test data and no validation data. Add some, as in task.test=PATH.")
        if isinstance(task, Generates):
            with torch.no_grad(), autocast(job, saved.model.device):
                values |= task.generation_metrics(saved.model.module, job.eval.batch_size)
    return {kind: values} | ({"per_client": scores.by_client} if scores.by_client else {})


@runtime_checkable
class SavesPretrained(Protocol):
    """A task whose models have a format of their own."""

    def save_pretrained(self, model: nn.Module, folder: Path, merge: bool) -> None: ...


def export(run: Path, folder: Path, merge: bool) -> None:
    """Write the model in the task's own format, or else its whole `state_dict`, frozen base included."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Name a new or an empty folder.")
    saved = SavedRun(run, runs_model=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Files appear once all are written, so a full disk leaves no half model to be loaded.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
            _write(saved, Path(staging), merge)
            for file in Path(staging).iterdir():
                file.rename(folder / file.name)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder} cannot be written: {error}. Name another folder.") from None


def _write(saved: SavedRun, folder: Path, merge: bool) -> None:
    if isinstance(saved.task, SavesPretrained):
        for parameter in saved.model.parameters:
            parameter.data = parameter.data.clone()  # Views of one buffer would pass for tied weights.
        saved.task.save_pretrained(saved.model.module, folder, merge)
        return
    # Tied tensors go under each of their names, so that load_state_dict takes the file as it is.
    state = saved.model.module.state_dict()
    warn_of_unsaved(state)
    tensors = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in state.items()
        if torch.is_tensor(tensor)
    }
    save_file(tensors, folder / MODEL_FILE)
