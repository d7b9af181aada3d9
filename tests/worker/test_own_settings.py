"""What a worker's own job and command line say is obeyed, refused or reported."""

import struct

import pytest

from fedloom.launch.certs import make_certs
from support.jobs import PLAIN, write_job
from support.processes import free_address


@pytest.mark.parametrize(
    ("transport", "refusing", "taking"),
    [
        ("gloo", ["grpc"], None),
        ("nccl", [None, "rpc"], "nccl"),
        ("rpc", [None, "grpc", "gloo", "nccl"], "rpc"),
        ("grpc", [], "rpc"),
    ],
)
def test_a_worker_takes_no_transport_that_is_less_safe_than_its_own(cli, tmp_path, transport, refusing, taking):
    job, address = write_job(tmp_path, PLAIN, cluster={"workers": 1}), free_address()
    master = cli.start("master", job, "--listen", address, f"cluster.transport={transport}")
    for own in refusing:
        named = write_job(tmp_path, PLAIN, "own.yaml", cluster={"transport": own} if own else {})
        assert f"less safe than this worker's {own or 'gloo'}" in cli("worker", named, "--master", address, code=2)
    cli("worker", job, "--master", address, *([f"cluster.transport={taking}"] if taking else []))
    assert master.wait(0).count("less safe") == len(refusing)


def test_tensors_travel_in_the_clear_only_if_the_worker_says_so_too(cli, tmp_path):
    job, address = write_job(tmp_path, PLAIN, cluster={"workers": 1}), free_address()
    master = cli.start("master", job, "--listen", address, "cluster.encrypt=false")
    assert "the master has cluster.encrypt: false" in cli("worker", job, "--master", address, code=2)
    assert "no effect" not in cli("worker", job, "--master", address, "cluster.encrypt=false")
    assert master.wait(0).count("joined") == 1


@pytest.mark.parametrize("key", ["cluster.transport=nccl", "cluster.transport=rpc", "cluster.encrypt=false"])
def test_tls_with_tensors_in_the_clear_is_refused_at_both_ends(cli, tmp_path, key):
    make_certs(tmp_path, [])
    job = write_job(tmp_path, PLAIN, cluster={"tls": {"ca": "ca.pem", "cert": "master.pem", "key": "master.key"}})
    for command, option in (("master", "--listen"), ("worker", "--master")):
        said = cli(command, job, option, free_address(), key, code=2)
        assert f"with {key.replace('=', ': ')} tensors would travel in the clear" in said
    assert not (tmp_path / "run").exists()


def test_keys_that_the_master_keeps_to_itself_are_not_reported_by_its_own_worker(cli, tmp_path):
    job = write_job(tmp_path, PLAIN)
    assert "no effect" not in cli("run", job, "cluster.workers=0", "simulate.seconds.sigma=2")


def test_a_key_that_the_master_overrules_is_reported(cli, tmp_path):
    job, address = write_job(tmp_path, PLAIN, cluster={"workers": 1}), free_address()
    master = cli.start("master", job, "--listen", address, "seed=3")
    privacy = "privacy={clip: 1, noise: 1, delta: 1e-5}"
    assert "Only the master can provide it" in cli("worker", job, "--master", address, privacy, code=2)
    private = write_job(tmp_path, PLAIN, "private.yaml", privacy={"clip": 1, "noise": 1, "delta": 1e-5})
    assert "this worker's job has privacy" in cli("worker", private, "--master", address, code=2)
    keys = ["client.optimizer.lr=7", "algorithm=fedprox", "seed=3", "cluster.device=cpu", "task.hidden=6"]
    said = cli("worker", job, "--master", address, *keys)
    assert [line.split()[1] for line in said.splitlines() if "has no effect" in line] == [
        "client.optimizer.lr",
        "algorithm",
    ]
    master.wait(0)


def test_a_worker_with_another_built_in_task_is_refused_although_its_model_fits(cli, tmp_path):
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 4, 28, 28) + bytes(4 * 28 * 28))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 4) + bytes(range(4)))
    task = {"name": "mnist", "data": str(tmp_path), "partition": {"name": "iid", "clients": 2}}
    job, address = write_job(tmp_path, {"task": task, "rounds": 1}, eval={"every": 0}), free_address()
    cli.start("master", job, "--listen", address).until("listening")
    said = cli("worker", job, "--master", address, "task.name=fashion-mnist", code=2)
    assert "task.name is 'fashion-mnist' on the worker and 'mnist' on the master" in said
