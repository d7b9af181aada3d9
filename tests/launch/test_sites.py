"""A master and workers started by hand, with shared or siloed data."""

import json

import pytest

from fedloom.errors import InputError
from fedloom.launch.stats import local_stats
from support.federation import TABLE, write_table
from support.jobs import FRAGILE, PLAIN, bits, lines, write_job
from support.processes import free_address


def test_silos_give_the_same_bits_however_they_are_started_and_replicated(cli, tmp_path):
    job, address = write_job(tmp_path, FRAGILE, task={"clients": 7}), free_address()
    workers = [cli.start("worker", job, "--master", address, f"task.first={site}") for site in (1, 0, 1)]
    output = cli("master", job, "--listen", address, "cluster.workers=3")
    for worker in workers:
        worker.wait()
    assert "task.first is 1 on the worker and 0 on the master" in output
    cli("run", job, "task.first={worker}", "out=launched")
    assert bits(tmp_path / "run") == bits(tmp_path / "launched")


def test_a_worker_takes_all_but_its_task_from_the_master(cli, train, tmp_path):
    job, address = write_job(tmp_path, FRAGILE, algorithm="fedprox"), free_address()
    master = cli.start("master", job, "--listen", address, "cluster.workers=1")
    cli("worker", job, "--master", address, "seed=9", "algorithm=scaffold", "client.epochs=5", "cluster.threads=2")
    master.wait()
    assert bits(tmp_path / "run") == bits(train(FRAGILE, algorithm="fedprox", cluster={"workers": 0}).out)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.hidden=7", "'0.weight' is trainable float32 [6, 4] on the master, but trainable float32 [7, 4] on the"),
        ("task.sizes=[5, 9]", "holds the client 'c00' of another site"),
        ("task.sizes=[5, 8, 3, 12]", "its client 'c01' has 8 examples"),
    ],
)
def test_a_worker_that_does_not_fit_is_refused_on_both_sides(cli, tmp_path, override, message):
    job, address = write_job(tmp_path, PLAIN), free_address()
    master = cli.start("master", job, "--listen", address, "cluster.workers=2")
    cli.start("worker", job, "--master", address)
    master.until("joined")
    assert message in cli("worker", job, "--master", address, override, code=2)
    cli("worker", job, "--master", address)
    assert message in master.wait()
    assert len(lines(tmp_path / "run")) == 3


def test_a_worker_imports_only_what_its_own_job_names(cli, tmp_path):
    (tmp_path / "mine.py").write_text("import fedloom\nclass Mine(fedloom.Algorithm): pass")
    job, address = write_job(tmp_path, PLAIN), free_address()
    master = cli.start("master", job, "--listen", address, "algorithm=mine.py:Mine")
    assert "imports only what its own job names" in cli("worker", job, "--master", address, code=2)
    cli("worker", job, "--master", address, "algorithm=mine.py:Mine")
    master.wait()


def test_the_default_number_of_workers_leaves_out_no_site(train, tmp_path):
    for number in range(3):
        write_table(tmp_path / f"site{number}.csv", 20, number)
    task = {"data": f"{tmp_path}/site{{worker}}.csv"}
    job = write_job(tmp_path, TABLE, task=task)
    for command in (lambda: train(TABLE, task=task), lambda: local_stats(job, [])):
        with pytest.raises(InputError, match=r"no worker would read .*site2\.csv"):
            command()
    assert local_stats(job, ["cluster.workers=2"])["pooled"]["examples"] == 40


def test_statistics_tell_namesakes_apart(tmp_path):
    for number in range(2):
        (tmp_path / str(number)).mkdir()
        write_table(tmp_path / str(number) / "train.csv", 20, number)
    with pytest.raises(InputError, match="with different data"):
        local_stats(write_job(tmp_path, TABLE, task={"data": "{worker}/train.csv"}), [])


WAITING = """
from pathlib import Path

from support.processes import wait_until
from support.tasks import Plain


class Waiting(Plain):
    def loss(self, output, target):
        Path("training").touch()
        wait_until(Path("go").exists)
        return super().loss(output, target)
"""


def test_a_site_that_comes_too_late_is_recorded(cli, tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING)
    job = write_job(tmp_path, PLAIN, task={"name": "waiting.py:Waiting"}, rounds=1, eval={"every": 0})
    address = free_address()
    master = cli.start("master", job, "--listen", address, "cluster.workers=1")
    cli.start("worker", job, "--master", address)
    master.until((tmp_path / "training").exists)
    cli.start("worker", job, "--master", address, "task.first=1")
    master.until(lambda: master.output.count("joined with") == 2)
    (tmp_path / "go").touch()
    assert "'c04' came too late" in master.wait()
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["missing_sites"] == {"c04": "it came too late"}
