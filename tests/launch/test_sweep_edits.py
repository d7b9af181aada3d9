"""A sweep's tables never mix runs from before and after a change, or show figures from a damaged file."""

import errno
import fcntl
import re
import subprocess
import sys

import pytest

import fedloom
from fedloom.config.code import code_checksum
from fedloom.launch.load import load_program
from fedloom.launch.slurm import array_script
from fedloom.launch.sweep.check import CheckedPoints, Pending
from support.jobs import PLAIN, TASKS, bits, write_job
from support.tasks import Plain

TASK = """
class Edited(Plain):
    def loss(self, output, target):
        from parts import scale  # on its first use

        return scale.FACTOR * super().loss(output, target)
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "task.py").write_text(TASKS.read_text() + TASK)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "scale.py").write_text("from .value import FACTOR\n")
    (tmp_path / "parts" / "value.py").write_text("FACTOR = 1\n")
    return write_job(tmp_path, PLAIN, task={"name": "task.py:Edited"}, out="sweep", rounds=1)


def test_the_checksum_follows_imports_and_leaves_out_comments_and_other_files(job, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    task = load_program(job).task
    first = code_checksum([task])
    (tmp_path / "parts" / "value.py").write_text('FACTOR  =  1  # as before\nif __name__ == "__main__": print(1)\n')
    (tmp_path / "plots.py").write_text("import parts\n")
    assert code_checksum([task]) == first
    (tmp_path / "parts" / "value.py").write_text("FACTOR = 2\n")
    assert code_checksum([task]) != first
    assert code_checksum([load_program({"task": "digits", "rounds": 1}).task]) == {}


def test_no_point_trains_beside_one_of_other_code(cli, job, tmp_path):
    cli("sweep", job, "seed=0,1", "--point", "0")
    (tmp_path / "parts" / "value.py").write_text("FACTOR = 20\n")
    for more in ([], ["--point", "1"]):
        said = cli("sweep", job, "seed=0,1", *more, code=2)
        assert "the code of the task or the algorithm changed after the point seed=0 ran" in said
    assert not (tmp_path / "sweep" / "seed=1").exists()

    cli("sweep", job, "seed=1,2")  # which knows nothing of the first
    said = cli("sweep", job, "seed=0,1,2")
    assert re.findall(r"\| fedavg, code \w{8} \| (\d) \|", said) == ["1", "2"]


def test_edits_while_it_runs_reach_no_point(cli, job, train, tmp_path):
    editing = """
    def start(self, model):
        from pathlib import Path

        job, value = Path("job.yaml"), Path("parts/value.py")
        if "lr: 0.1" in job.read_text():
            job.write_text(job.read_text().replace("lr: 0.1", "lr: 0.5"))
        if torch.initial_seed() == 1:
            value.write_text("FACTOR = 1.0")
"""
    (tmp_path / "task.py").write_text(TASKS.read_text() + TASK + editing)
    said = cli("sweep", job, "seed=0,1,2", "--parallel", "1", code=1)
    assert "seed=2 failed: the code of the task or the algorithm changed while the sweep ran" in said
    assert bits(tmp_path / "sweep" / "seed=1") == bits(train(PLAIN, rounds=1, seed=1).out)


def sweep_here(tmp_path, seeds, **changes):
    """In this process, since no other can import the class."""

    class Local(Plain):
        pass

    return fedloom.sweep(PLAIN | {"task": Local, "out": tmp_path / "sweep"} | changes, {"seed": seeds})


def test_a_class_that_was_edited_in_a_notebook_is_noticed(tmp_path):
    class Local(Plain):
        def loss(self, output, target):
            return 2 * super().loss(output, target)

    sweep_here(tmp_path, [0])
    with pytest.raises(fedloom.InputError, match="the code of the task or the algorithm changed"):
        sweep_here(tmp_path, [0, 1], task=Local)


def test_another_starting_model_or_evaluation_is_a_change_too(train, tmp_path):
    start = tmp_path / "start.safetensors"
    start.write_bytes(bits(train(PLAIN).out))
    sweep_here(tmp_path, [0], init=start)
    with pytest.raises(fedloom.InputError, match=r"eval\.clients changed after the point seed=0 ran"):
        sweep_here(tmp_path, [0, 1], init=start, eval={"clients": 2})
    start.write_bytes(bits(train(PLAIN, seed=5).out))
    with pytest.raises(fedloom.InputError, match="the init file changed"):
        sweep_here(tmp_path, [0, 1], init=start)


def test_other_data_is_a_change_and_the_same_data_elsewhere_is_none(cli, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.csv").write_text("x,y\n1,0\n2,1\n")
    task = {"name": "csv", "data": "data", "features": ["x"], "target": "y", "classes": [0, 1], "standardize": False}
    job = write_job(tmp_path, PLAIN, task=task, rounds=1)
    cli("sweep", job, "seed=0,1", "--point", "0")
    (tmp_path / "data").rename(tmp_path / "moved")
    assert "seed=0 (finished)" in cli("sweep", job, "seed=0,1", "task.data=moved", "--check")
    (tmp_path / "moved" / "a.csv").write_text("x,y\n1,1\n2,0\n")
    assert "the task.data file changed after" in cli("sweep", job, "seed=0,1", "task.data=moved", code=2)


def test_a_cut_file_is_written_anew_or_named_before_any_point_trains(tmp_path):
    rows, point = sweep_here(tmp_path, [0]).rows, tmp_path / "sweep" / "seed=0"
    for name in ("summary.json", "model.safetensors"):
        whole = (point / name).read_bytes()
        (point / name).write_bytes(whole[:-9])
        assert sweep_here(tmp_path, [0]).rows == rows
        assert (point / name).read_bytes() == whole
    lines = (point / "metrics.jsonl").read_text().splitlines(keepends=True)
    (point / "metrics.jsonl").write_text("".join(lines[:-1]))
    with pytest.raises(fedloom.InputError, match=r"seed=0/metrics\.jsonl"):
        sweep_here(tmp_path, [0, 1])
    assert not (tmp_path / "sweep" / "seed=1").exists()


def test_it_runs_on_a_file_system_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert [row["state"] for row in sweep_here(tmp_path, [0]).rows] == ["finished"]


def test_a_full_disk_is_no_bad_input(tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep" / "results.csv").symlink_to("/dev/full")
    with pytest.raises(fedloom.FedloomError, match=r"No space left on device\. Make room") as caught:
        sweep_here(tmp_path, [0])
    assert caught.value.exit_code == 1


def test_a_library_is_imported_under_the_variables_that_a_point_sets_first(cli, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "chatty.py").write_text("import os\nQUIET = os.environ.get('CHATTY_QUIET')\n")
    quiet = """
class Quiet(Plain):
    def __init__(self):
        import os, sys

        super().__init__()
        assert "CHATTY_QUIET" not in os.environ or os.environ["CHATTY_QUIET"] == str(os.getpid())
        os.environ["CHATTY_QUIET"] = str(os.getpid())
        import chatty

        assert chatty.QUIET

import sys
sys.path.append("site-packages")
"""
    (tmp_path / "quiet.py").write_text(TASKS.read_text() + quiet)
    assert "[2/2]" in cli("sweep", write_job(tmp_path, PLAIN, task={"name": "quiet.py:Quiet"}, rounds=0), "seed=0,1")


def test_an_array_stays_within_slurms_default_size(tmp_path, monkeypatch):
    def all_pending(points, **_):
        return CheckedPoints([Pending(point, 1, 0, None, {}, {}) for point in points], 0, [], {})

    monkeypatch.setattr("fedloom.launch.sweep.check.check_points", all_pending)
    (tmp_path / "python").write_text('#!/bin/bash\necho "${@: -1}"; [[ ${@: -1} != 1007 ]]\n')
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    script = array_script(write_job(tmp_path, PLAIN, grid={"seed": list(range(2500))}), [], None, 0, None, None)
    assert "--array=0-999\n" in script
    for task, points, code in (("7", ["7", "1007", "2007"], 1), ("500", ["500", "1500"], 0)):
        done = subprocess.run(["/bin/bash", "-c", script], env={"SLURM_ARRAY_TASK_ID": task}, capture_output=True)
        assert (done.stdout.decode().split(), done.returncode) == (points, code)


def test_a_private_sweep_shows_what_all_its_points_have_spent(train, tmp_path, caplog):
    privacy = {"clip": 1, "noise": 2, "delta": 1e-5}
    sweep_here(tmp_path, [0], privacy=privacy)
    sweep_here(tmp_path, [1], privacy=privacy)
    as_one_run = train(PLAIN, privacy=privacy, rounds=4).history[-1]["epsilon"]
    sentence = f"Together, 2 private runs have spent epsilon {as_one_run:.4g} "
    assert sentence in caplog.text
    assert sentence in (tmp_path / "sweep" / "table.tex").read_text()
