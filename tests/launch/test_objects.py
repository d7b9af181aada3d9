"""A class that no other process can import works wherever a name does."""

import pytest
from torch import nn

import fedloom
from fedloom.algorithms import FedProx
from fedloom.launch.evaluate import evaluate
from fedloom.report import tracking
from support.jobs import PLAIN, bits, merged, write_job
from support.tasks import Plain

JOB = merged(PLAIN, {"client": {"epochs": 2}})


def in_a_notebook(name, base, **members):
    return type(name, (base,), {"__module__": "__main__", **members})


def test_overrides_take_classes_and_a_files_workers_give_way(train, tmp_path):
    job = write_job(tmp_path, JOB, cluster={"workers": 2})
    overrides = {"algorithm": in_a_notebook("Mine", FedProx), "algorithm.mu": 1, "task.name": in_a_notebook("T", Plain)}
    assert bits(fedloom.run(job, overrides).out) == bits(train(JOB, algorithm={"name": "fedprox", "mu": 1}).out)
    with pytest.raises(fedloom.InputError, match=r"set cluster\.workers to 0"):
        fedloom.run(job, overrides | {"task.first": "{worker}"})


def test_a_grid_mixes_classes_and_names(tmp_path):
    idle = in_a_notebook("Idle", fedloom.Algorithm, update=lambda *_: None)
    mine = in_a_notebook("Mine", FedProx)
    grid = {"algorithm": [idle, {"name": mine, "mu": 1}, {"name": "fedprox", "mu": 1}]}
    result = fedloom.sweep(write_job(tmp_path, JOB), grid, {"task": Plain(hidden=3)})
    assert not result.failed and len(result.rows) == 3
    still, own, named = result.runs.values()
    assert still.history[-1]["test"] == still.history[0]["test"] != own.history[-1]["test"]
    assert bits(own.out) == bits(named.out) and own.model[0].out_features == 3


def test_a_tracker_is_called_and_its_run_opens_without_it(train):
    rounds = []
    tracker = in_a_notebook("Noting", fedloom.Tracker, log=lambda _, round, metrics: rounds.append(round))
    run = train(JOB, log={"trackers": [tracker]})
    assert rounds == [0, 1, 2]
    tracking._in_memory.clear()
    assert evaluate(run.out, [])["test"] == run.history[-1]["test"]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ([in_a_notebook("Twin", FedProx), in_a_notebook("Twin", FedProx)], "both called Twin"),
        ([FedProx()], "the class itself"),
        ([in_a_notebook("Data", Plain)], "subclass of fedloom.Algorithm"),
    ],
)
def test_what_cannot_stand_for_an_algorithm_is_refused(tmp_path, values, said):
    with pytest.raises(fedloom.InputError, match=said):
        fedloom.sweep(JOB | {"out": tmp_path}, {"algorithm": values})


def test_a_notebooks_function_or_module_is_a_built_in_tasks_model(tmp_path, caplog):
    def linear(side, classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(side * side, classes))

    class Linear(nn.Sequential):
        def __init__(self, classes):
            super().__init__(nn.Flatten(), nn.Linear(64, classes))

    job = {"task": "digits", "rounds": 1, "cluster": {"device": "cpu"}, "out": tmp_path / "sweep"}
    result = fedloom.sweep(job, {"task.model": [linear, Linear]})
    alone = fedloom.run(job | {"task": {"name": "digits", "model": linear}, "out": tmp_path / "run"})
    assert [bits(run.out) for run in result.runs.values()] == [bits(alone.out)] * 2
    assert alone.model[1].out_features == 10
    assert "task.model=Linear" in (result.out / "table.csv").read_text()

    def linear(side, classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(side * side, classes), nn.Tanh())

    fedloom.sweep(job, {"task.model": [linear, Linear]})
    assert "changed after the point task.model=-memory-linear" in caplog.text
    with pytest.raises(fedloom.InputError, match=r"give task\.model as my_task\.py:linear"):
        evaluate(alone.out, [])
    with pytest.raises(fedloom.InputError, match="takes no function or class"):
        fedloom.run(JOB, {"task.model": linear})
