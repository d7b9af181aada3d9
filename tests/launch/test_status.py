import json
import os
import signal
import ssl
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedloom.report import status_file
from fedloom.report.run import RunReader
from fedloom.transport.addresses import split_address
from fedloom.transport.token_keys import MASTER_NAME
from support.jobs import PLAIN, lines, write_job
from support.processes import PATIENCE, free_address

TOKEN = {"FEDLOOM_TOKEN": "a secret of this test"}


def test_a_master_and_its_folder_tell_the_same_from_start_to_end(cli, tmp_path):
    address, run = free_address(), tmp_path / "run"
    job = write_job(tmp_path, PLAIN, rounds=10**6, cluster={"workers": 1}, eval={"every": 0})
    master = cli.start("master", job, "--listen", address, env=TOKEN)
    master.until("listening")
    asked = json.loads(cli("status", "--master", address, "--json", env=TOKEN))
    assert (asked["phase"], asked["round"], asked["workers"]) == ("waiting for workers", 0, [])
    assert asked.items() <= json.loads(cli("status", run, "--json")).items()

    # As a probe that has no token, and takes whatever certificate it is shown.
    shown = grpc.ssl_channel_credentials(ssl.get_server_certificate(split_address(address)).encode())
    options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", MASTER_NAME)]
    with grpc.secure_channel(address, shown, options) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        assert health.Check(health_pb2.HealthCheckRequest(), PATIENCE).status == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as refusal:
            next(health.Watch(health_pb2.HealthCheckRequest(), PATIENCE))
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED

    worker = cli.start("worker", job, "--master", address, env=TOKEN)
    worker.until(lambda: status_file.folder_status(RunReader(run))["seconds_left"])
    worker.kill()
    master.until(lambda: status_file.folder_status(RunReader(run))["waiting_for"])
    for said in (cli("status", run), cli("status", "--master", address, env=TOKEN)):
        assert f"{len(lines(run))} of 1000000 rounds done" in said
        assert "train loss" in said and "waiting for 'c0" in said

    master.signal(signal.SIGKILL)
    master.wait(None)
    assert cli("status", run).startswith(f"stopped: {len(lines(run))} of")
    assert "no answer from a master" in cli("status", "--master", address, code=1)


def test_a_master_on_another_host_counts_as_gone_when_its_file_grows_old(train):
    run = RunReader(train(PLAIN).out)
    assert status_file.folder_status(run)["phase"] == "finished"
    assert not list(run.folder.glob(".status*"))
    (run.folder / "summary.json").unlink()
    file = run.folder / ".status.json"
    file.write_text(json.dumps({"host": "elsewhere", "pid": 1, "status": {"phase": "training"}}))
    assert status_file.folder_status(RunReader(run.folder))["phase"] == "training"
    os.utime(file, (0, 0))
    assert status_file.folder_status(RunReader(run.folder))["phase"] == "stopped"


def test_it_needs_one_run_or_one_master(cli, tmp_path):
    assert "fedloom status RUN, or" in cli("status", code=2)
    assert "is not a run" in cli("status", tmp_path, code=2)


def test_commands_that_train_nothing_import_no_torch(train, tmp_path):
    run = str(train(PLAIN).out)
    script = f"""
import sys
from fedloom.launch.cli import app
for arguments in (["--help"], ["init"], ["status", {run!r}], ["report", {run!r}]):
    app(arguments, standalone_mode=False)
sys.exit("torch" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Wrote report.html" in done.stdout, done.stderr
