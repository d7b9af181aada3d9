"""Whole runs on GPUs. One GPU is enough for all but the last."""

import os
import signal
import sys

import pytest
import torch

from support.gate import DEVICE_TASKS, IMPORTABLE, Gate
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, results, write_job
from support.lab import Command
from support.processes import free_address

pytestmark = pytest.mark.gpu

ON_GPU = {"cluster": {"device": "cuda"}}
ONE_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
#: 48 MB, which is several windows of pinned chunks.
LARGE = merged(PLAIN, {"task": {"hidden": 1_500_001}, "client": {"optimizer": {"name": "sgd", "lr": 1e-6}}} | ON_GPU)


@pytest.mark.parametrize("overrides", ["cluster.transport=nccl", "cluster.loader_workers=1 eval.where=workers"])
def test_workers_that_share_a_gpu_give_the_same_bits(cli, train, tmp_path, overrides):
    job = merged(FRAGILE, ON_GPU)
    alone = train(job, cluster={"workers": 0})
    output = cli("run", write_job(tmp_path, job), "cluster.workers=3", *overrides.split(), env=ONE_GPU)
    assert bits(tmp_path / "run") == bits(alone.out)
    assert results(tmp_path / "run") == results(alone.out)
    assert output.count("using gloo in place of nccl, since a worker shares the master's GPU") == ("nccl" in overrides)


@pytest.mark.parametrize("transport", ["gloo", "grpc"])
def test_a_large_model_crosses_whole_from_a_master_with_no_gpu(cli, train, tmp_path, transport):
    job, address = write_job(tmp_path, LARGE, cluster={"workers": 1, "transport": transport}), free_address()
    worker = cli.start("worker", job, "--master", address)
    cli("master", job, "--listen", address, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "on cuda:0" in worker.wait()
    assert bits(tmp_path / "run") == bits(train(LARGE).out)


@pytest.mark.parametrize("autocast", [None, "bf16", "fp16"])
def test_attention_and_convolutions_repeat_bit_for_bit(train, recwarn, autocast):
    job = merged(PLAIN, {"task": {"name": f"{DEVICE_TASKS}:Attending"}, "client": {"autocast": autocast}} | ON_GPU)
    assert len({bits(train(job).out) for _ in range(3)}) == 1
    assert not [warning for warning in recwarn if "deterministic" in str(warning.message)]


def test_nccl_gives_the_same_bits_and_outlives_a_worker(cli, train, tmp_path):
    """Under different host ids NCCL takes one GPU for several, and joins them by sockets."""
    gate, address = Gate(tmp_path), free_address()
    job = write_job(tmp_path, gate.job, cluster={"device": "cuda", "transport": "nccl"})
    gate.hold_after(1)

    def start(host, *arguments):
        nccl = {"NCCL_HOSTID": host, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "INFO"}
        return cli.start(*arguments, env=IMPORTABLE | ONE_GPU | nccl)

    master = start("master", "master", job, "--listen", address)
    doomed, other = (start(host, "worker", job, "--master", address) for host in ("one", "two"))
    master.until(lambda: gate.held(2))
    doomed.signal(signal.SIGKILL)
    gate.open()
    output = master.wait()
    other.wait()
    assert "Init COMPLETE" in output and "in place of nccl" not in output
    assert bits(tmp_path / "run") == bits(train(FRAGILE, cluster={"device": "cuda", "workers": 0}).out)


def test_torchrun_trains_on_the_gpu(train, tmp_path):
    job = write_job(tmp_path, FRAGILE, **ON_GPU)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "3"]
    launch = Command([*torchrun, "-m", "fedloom", "run", job], tmp_path, tmp_path / "log")
    try:
        launch.wait()
    finally:
        launch.kill()
    assert bits(tmp_path / "run") == bits(train(FRAGILE, cluster={"device": "cuda", "workers": 0}).out)


def test_nccl_between_two_gpus(cli, train, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    output = cli("run", write_job(tmp_path, LARGE), "cluster.workers=1", "cluster.transport=nccl")
    assert "in place of nccl" not in output and lines(tmp_path / "run")[1]["bytes_up"] > 48e6
    assert bits(tmp_path / "run") == bits(train(LARGE).out)
