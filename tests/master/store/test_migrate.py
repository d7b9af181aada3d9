"""What earlier releases stored: reading it changes nothing, and a resume that is cut short loses nothing."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import fedloom
from fedloom.launch.saved import SavedRun
from fedloom.master.store.checkpoints import Checkpoints
from fedloom.report.page import write_report

MASTER = Path(__file__).parents[1]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(MASTER / "stored_run", tmp_path / "stored")


def cut_short(monkeypatch, job, changes):
    """Resume, and fail before the first checkpoint is written."""

    def fail(*arguments, **keywords):
        raise fedloom.FedloomError("the disk is full")

    with monkeypatch.context() as patch, pytest.raises(fedloom.FedloomError, match="the disk is full"):
        patch.setattr(Checkpoints, "save", fail)
        fedloom.run(job, changes)


@pytest.mark.parametrize(("name", "round"), [("stored_run", 3), ("stored_run_2", 3), ("stored_feedback", 2)])
def test_a_report_a_load_and_a_fork_leave_a_stored_run_as_it_is(tmp_path, name, round):
    folder = shutil.copytree(MASTER / name, tmp_path / "stored")
    before = contents(folder / "run")
    write_report([folder / "run"], tmp_path / "report.html")
    SavedRun(folder / "run", [f"task.name={folder}/task.py:Stored"])
    fork = {"fork": f"{folder}/run@{round}", "out": tmp_path / "fork", "rounds": round + 1}
    assert fedloom.run(folder / "job.yaml", fork).summary["rounds"] == round + 1
    assert contents(folder / "run") == before


def test_a_refused_resume_leaves_a_run_of_format_1_as_it_is(format_1):
    before = contents(format_1 / "run")
    with pytest.raises(fedloom.InputError, match="seed was 0 and is now 1"):
        fedloom.run(format_1 / "job.yaml", {"seed": 1})
    assert contents(format_1 / "run") == before


def test_the_best_model_of_format_1_outlasts_a_resume_that_is_cut_short(format_1, monkeypatch):
    run, job = format_1 / "run", format_1 / "job.yaml"
    # With its earlier figures made poor, the next round is the best.
    history = [json.loads(text) for text in (run / "metrics.jsonl").read_text().splitlines()]
    poor = [line | {"test": {"loss": 9.0 - line["round"]}} for line in history]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in poor))
    best = (run / "best.safetensors").read_bytes()
    cut_short(monkeypatch, job, {"rounds": 4, "stop.metric": "test.loss", "checkpoint.every": 5})
    assert (run / "best.safetensors").read_bytes() != best
    assert fedloom.run(job, {"stop.metric": "test.loss"}).summary["best"]["round"] == 3
    assert (run / "best.safetensors").read_bytes() == best


def test_a_best_model_that_was_set_aside_outlasts_a_resume_that_is_cut_short(format_1, monkeypatch):
    run, job = format_1 / "run", format_1 / "job.yaml"
    best = load_file(run / "best.safetensors")
    # Format 1 took a higher `brier` as better.
    history = [json.loads(text) for text in (run / "metrics.jsonl").read_text().splitlines()]
    falling = [line | {"test": {"brier": 9.0 - line["round"]}} for line in history]
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in falling))
    with (format_1 / "task.py").open("a") as task:
        task.write("\n\nStored.metrics = lambda self: {'brier': lambda output, target, model: 0.5}\n")
    cut_short(monkeypatch, job, {"rounds": 4, "stop.metric": "test.brier", "checkpoint.every": 5})
    assert (run / "best.safetensors").exists()
    fedloom.run(job, {"rounds": 4, "stop.metric": "test.brier"})
    former = load_file(run / "former-best.safetensors")
    assert all(former[name].equal(best[name]) for name in best)
