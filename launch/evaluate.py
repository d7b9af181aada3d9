"""`fedloom eval`: scoring a saved run's model on this host."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from fedloom.errors import InputError, user_code
from fedloom.evaluation.evaluator import Evaluator, Scores
from fedloom.evaluation.further_tests import clients_test_data, holdout_data
from fedloom.evaluation.metrics import metrics_of
from fedloom.evaluation.sections import write_section
from fedloom.launch.saved import SavedRun
from fedloom.model.devices import autocast
from fedloom.task import overrides as replaces


@runtime_checkable
class Generates(Protocol):
    """A task with metrics too slow for every round."""

    def generation_metrics(self, model: nn.Module, batch_size: int) -> dict[str, float]: ...


def evaluate(run: Path, overrides: list[str]) -> dict[str, Any]:
    return score(SavedRun(run, overrides))


def _validate(saved: SavedRun, evaluator: Evaluator, prepare: Callable[[str], None] = lambda _: None) -> Scores:
    scores = Scores()
    if replaces(saved.task, "validation_data"):
        for client in saved.scored:
            prepare(client)
            scores.add(evaluator.validate(client, saved.keys[client]))
    return scores


def _score_global_model(saved: SavedRun, evaluator: Evaluator) -> dict[str, Scores]:
    found = (
        {"validation": _validate(saved, evaluator)} if evaluator.test_data is None else {"test": evaluator.test_all()}
    )
    found["tests"] = evaluator.test_all(named=True)
    found["holdout"] = Scores()
    for client in saved.plan.holdout.among(sorted(saved.keys)) if saved.plan.holdout.names else []:
        parts = holdout_data(saved.job, saved.task, client, saved.keys[client], partial(saved.training_data, client))
        found["holdout"].add(evaluator.score_client("holdout", client, parts))
    return found


def _score_own_models(saved: SavedRun, evaluator: Evaluator) -> dict[str, Scores]:
    found = {"personal": _validate(saved, evaluator, saved.become), "personal_test": Scores()}
    test_data = clients_test_data(saved.job, saved.task, saved.keys)
    for client in filter(test_data.__contains__, saved.scored):
        saved.become(client)
        found["personal_test"].add(evaluator.score_client("test", client, test_data[client]()))
    return found


def score(saved: SavedRun) -> dict[str, Any]:
    """The task's metrics on its test data or, if it has none, on validation data; and the other sections of a line."""
    job = saved.job
    task = saved.task
    evaluator = Evaluator(job, task, saved.model)
    # The global model's scores come first. Under client.local it is not a whole model, and has none.
    found: dict[str, Scores] = {}
    generated = {}
    values: dict[str, Any] = {}
    curves: dict[str, Any] = {}
    with user_code("evaluating"):
        if saved.model.layout.is_whole:
            found = _score_global_model(saved, evaluator)
            if isinstance(task, Generates) and next(iter(found.values())).totals.count:
                with torch.no_grad(), autocast(job, saved.model.device):
                    generated = task.generation_metrics(saved.model.module, job.eval.batch_size)
        if saved.plan.personal:
            found |= _score_own_models(saved, evaluator)
        for section, scores in found.items():
            curves |= write_section(values, section, scores.totals, metrics_of(task))
    if not values:
        raise InputError("the task has no test data and no validation data. Add some, as in task.test=PATH.")
    first = next(section for section in found if section in values)
    values[first] |= generated
    if found[first].by_client:
        values["per_client"] = found[first].by_client
    return values | ({"curves": curves} if curves else {})
