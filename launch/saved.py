"""A finished run's model, loaded and scored."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from fedloom.building import (
    build_module,
    fingerprint,
    first_difference,
    model_file,
    read_model,
    saved_roles,
)
from fedloom.devices import autocast, claim_device, configure_torch
from fedloom.errors import InputError, user_code
from fedloom.evaluation import Evaluator, Scores, chosen_clients
from fedloom.flat import FlatModel
from fedloom.launch.prepare import load_program
from fedloom.metrics import metrics_of
from fedloom.seeding import seed_all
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
