import re

import pytest

from fedloom import InputError
from fedloom.launch.load import load_program
from support.jobs import write_job

SOURCE = """
from __future__ import annotations
from pathlib import Path
import fedloom
from fedloom.config.components import ParentKeys
from neighbour_module import WIDTH

class Mine(fedloom.Task):
    def __init__(self, data: Path, more: list[Path] | None = None, hub: str | Path = "org/name", shard: int = 0,
                 label: str = "a", width=WIDTH):
        self.__dict__.update(locals())
    def model(self): ...
    def clients(self): ...

class Child(Mine):
    def __init__(self, own: float = 1.0, **rest):
        super().__init__(**rest)
        self.own = own

class Heir(Mine):
    def __init__(self, own: float = 1.0, **rest: ParentKeys):
        super().__init__(**rest)

class Filler(Heir):
    def __init__(self, **rest):
        super().__init__(**{"label": "z"} | rest)

class Half(fedloom.Task):
    def model(self): ...
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "task.py").write_text(SOURCE)
    (tmp_path / "neighbour_module.py").write_text("WIDTH = 7")

    def load(*overrides, **task):
        job = {"task": {"name": "task.py:Mine", "data": "d", **task}, "rounds": 1}
        return load_program(write_job(tmp_path, job), overrides)

    return load


def test_paths_are_resolved_and_defaults_filled_in(load, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    program = load("task.more=[m]", label=2026)
    task = program.build_task()
    assert (task.data, task.more, task.hub, task.label) == (tmp_path / "d", [here / "m"], "org/name", "2026")
    assert program.job.task.options["width"] == 7
    assert program.task.portable() == {"name": ":Mine", "hub": "org/name", "shard": 0, "label": 2026, "width": 7}
    assert load(hub="here").build_task().hub == str(here)


@pytest.mark.parametrize("shard", ["{worker}", {"worker": None}])
def test_the_workers_index_fills_its_place(load, tmp_path, shard):
    task = load(data="site{worker}", shard=shard).build_task(3)
    assert (task.data, task.shard) == (tmp_path / "site3", 3)


def test_keys_reach_a_parents_constructor(load, tmp_path):
    task = load(name="task.py:Child", own=2).build_task()
    assert (task.data, task.own) == (tmp_path / "d", 2.0)


def test_a_parents_defaults_hold_only_if_its_keys_are_passed_on_untouched(load, tmp_path):
    parents = load().job.task.options
    assert list(load(name="task.py:Heir").job.task.options.items()) == [
        *((key, value) for key, value in parents.items() if key != "data"),
        ("own", 1.0),
        ("data", str(tmp_path / "d")),
    ]
    with pytest.raises(InputError, match=r"'task\.data' is missing: Heir needs it"):
        load_program({"task": f"{tmp_path / 'task.py'}:Heir", "rounds": 1}, [])
    assert load(name="task.py:Filler").job.task.options == {"data": str(tmp_path / "d")}
    assert [load(name="task.py:Filler", **keys).build_task().label for keys in ({}, {"label": "a"})] == ["z", "a"]


def test_a_module_can_be_named(load, tmp_path):
    (tmp_path / "some_package").mkdir()
    (tmp_path / "some_package" / "inner.py").write_text(SOURCE)
    assert load(name="some_package.inner:Mine").task.cls.__module__ == "some_package.inner"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.shards=1", "unknown key 'task.shards'. Did you mean 'shard'?"),
        ("task.shard=one", "task.shard: should be a valid integer"),
        ("task={name: task.py:Mine}", "the key 'task.data' is missing"),
        ("task.name=task.py:Mien", "Did you mean 'Mine'?"),
        ("task.name=task.py:Half", "Half must define clients()"),
        ("task.name=task.py", "Write task.py:ClassName"),
        ("task.name=gone.py:Mine", "gone.py does not exist"),
        ("task.name=no.such:Mine", "no module 'no.such'"),
        ("task=femnst", "Did you mean 'femnist'?"),
        ("algorithm=fedavgg", "Did you mean 'fedavg'?"),
        ("algorithm.mu=1", "unknown key 'algorithm.mu'"),
        ("client.optimizer=adamm", "Did you mean 'adam'?"),
        ("client.optimizer.momentun=0.9", "Did you mean 'momentum'?"),
        ("client.optimizer.learning_rate=0.1", "Did you mean 'lr'?"),
        ("client.optimizer.lr=fast", "client.optimizer.lr: should be a number"),
        ("server.optimizer.lr=-1", "server.optimizer: the optimizer sgd refuses"),
        ("cluster.device=gpu", "Use auto, cpu, cuda"),
    ],
)
def test_mistakes_are_named(load, tmp_path, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(message)):
        load(override)
