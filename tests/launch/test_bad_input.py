import gzip
import json
import socket

import psutil
import pytest

from support.jobs import PLAIN, write_job
from support.processes import free_address
from support.reference import ODD


def one_message(output, text):
    assert text in output
    assert output.count("error:") == 1
    assert "Traceback" not in output


def left_behind(folder):
    processes = psutil.process_iter(["cwd", "status"])
    return [p for p in processes if p.info["cwd"] == str(folder) and p.info["status"] != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.wrkers=2", "Did you mean 'workers'?"),
        ("client.optimizer.momentun=0.9", "Did you mean 'momentum'?"),
        (f"task={{name: '{ODD}:Raising', where: metrics}}", "'loss' is reserved"),
    ],
)
def test_a_bad_job_exits_2_and_writes_nothing(cli, tmp_path, override, message):
    one_message(cli("run", write_job(tmp_path, PLAIN), "cluster.workers=2", override, code=2), message)
    assert not (tmp_path / "run").exists()


def test_a_missing_job_file(cli):
    one_message(cli("run", "nothing.yaml", code=2), "nothing.yaml: No such file")


@pytest.mark.parametrize("workers", [0, 2])
def test_more_clients_a_round_than_there_are_and_the_mended_job_runs(cli, tmp_path, workers):
    job = write_job(tmp_path, PLAIN, cluster={"workers": workers})
    one_message(cli("run", job, "clients_per_round=5", code=2), "clients_per_round is 5, but the workers hold 4")
    assert not left_behind(tmp_path)
    cli("run", job, "clients_per_round=4")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_missing_or_cut_off_data_file(cli, tmp_path, workers):
    job = write_job(tmp_path, PLAIN, task={"name": f"{ODD}:Raising", "where": "file"}, cluster={"workers": workers})
    one_message(cli("run", job, code=2), "such.csv does not exist")

    (tmp_path / "data" / "train").mkdir(parents=True)
    leaf = {"users": ["a"], "num_samples": [1], "user_data": {"a": {"x": [[1.0] * 784], "y": [3]}}}
    (tmp_path / "data" / "train" / "cut.json.gz").write_bytes(gzip.compress(json.dumps(leaf).encode())[:-20])
    one_message(cli("run", job, "task={name: femnist, data: data}", code=2), "cut.json.gz")
    assert not left_behind(tmp_path)


def test_a_port_in_use(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        one_message(cli("master", write_job(tmp_path, PLAIN), "--listen", address, code=2), "the port is in use")
    cli.start("master", "job.yaml", "--listen", address).until("listening")
    one_message(cli("master", "job.yaml", "--listen", address, "out=other", code=2), "the port is in use")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("where", "facts"),
    [("loss", ["client 'c01'", "ZeroDivisionError: nine is unlucky", "in loss"]), ("clients", ["no such shard"])],
)
def test_an_exception_in_the_task_shows_its_traceback(cli, tmp_path, workers, where, facts):
    job = write_job(tmp_path, PLAIN, task={"name": f"{ODD}:Raising", "where": where}, cluster={"workers": workers})
    output = cli("run", job, code=1)
    assert all(fact in output for fact in [*facts, "odd_models.py"])
    # A worker in the master's own process is not named for what fails before it has joined.
    assert ("worker " in output) == bool(workers or where == "loss")
    assert output.count("Traceback") == 1
    assert not left_behind(tmp_path)


def test_a_remote_workers_exception_reaches_the_master(cli, tmp_path):
    job, address = write_job(tmp_path, PLAIN, task={"name": f"{ODD}:Raising", "where": "loss"}), free_address()
    worker = cli.start("worker", job, "--master", address)
    output = cli("master", job, "--listen", address, code=1)
    assert all(fact in output for fact in [f":{worker.pid}", "client 'c01'", "nine is unlucky"])
    worker.wait(1)


def test_a_folder_of_ones_own_is_not_taken_for_a_run(cli, tmp_path):
    job = write_job(tmp_path, PLAIN, out=".")
    before = job.read_text()
    one_message(cli("run", job, code=2), "Choose another 'out'")
    assert job.read_text() == before
