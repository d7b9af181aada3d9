"""Workers train the next round while the master evaluates."""

from support.gate import DEVICE_TASKS, IMPORTABLE
from support.jobs import PLAIN, bits, lines, merged, results, write_job
from support.processes import free_address

JOB = merged(PLAIN, {"rounds": 3, "eval": {"every": 1}})


def overlapping(folder, **keys):
    return {"name": f"{DEVICE_TASKS}:Overlapping", "folder": str(folder), **keys}


def test_an_evaluation_that_waits_for_the_next_round_changes_nothing(cli, train, tmp_path):
    cli("run", write_job(tmp_path, JOB, task=overlapping(tmp_path), cluster={"workers": 2}), env=IMPORTABLE)
    alone = train(JOB).out
    assert (bits(tmp_path / "run"), results(tmp_path / "run")) == (bits(alone), results(alone))


def test_a_round_begun_before_the_stop_neither_counts_nor_fails_the_run(cli, train, tmp_path):
    stop, address = {"metric": "test.loss", "target": 100.0}, free_address()
    job = write_job(tmp_path, JOB, task=overlapping(tmp_path, raises=True), cluster={"workers": 1}, stop=stop)
    worker = cli.start("worker", job, "--master", address, env=IMPORTABLE)
    cli("master", job, "--listen", address, env=IMPORTABLE)
    worker.wait(0)
    assert [line["round"] for line in lines(tmp_path / "run")] == [0]
    assert bits(tmp_path / "run") == bits(train(JOB, rounds=0).out)


def test_an_error_in_the_next_round_comes_after_the_evaluations_line(cli, tmp_path):
    job = write_job(tmp_path, JOB, task=overlapping(tmp_path, raises=True), cluster={"workers": 1})
    assert "a planned error" in cli.start("run", job, env=IMPORTABLE).wait(1)
    assert [sorted(line["test"]) for line in lines(tmp_path / "run")] == [["accuracy", "loss"]]
