"""The options of local training, on the CPU and on a GPU, against plain PyTorch."""

import pytest
import torch

from fedloom.errors import FedloomError
from support.gate import DEVICE_TASKS, IMPORTABLE
from support.jobs import PLAIN, lines, merged, write_job
from support.reference import assert_weights, gradient, mean, setting


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def job(request):
    return merged(PLAIN, {"rounds": 1, "cluster": {"device": request.param}})


def task(name, **keys):
    return {"name": f"{DEVICE_TASKS}:{name}", **keys}


def after_one_step(clip=float("inf")):
    model, start, clients = setting()
    gradients = [gradient(model, start, data) for data in clients.values()]
    clipped = [found * min(1, clip / found.norm()) for found in gradients]
    return start - 0.1 * mean(clipped, [len(data) for data in clients.values()])


def test_accumulated_gradients_are_clipped_once(train, job):
    assert (after_one_step(0.3) - after_one_step()).abs().max() > 1e-3
    assert_weights(train(job, client={"clip": 0.3, "batch_size": 5, "accumulate": 3}), after_one_step(0.3))


@pytest.mark.parametrize(("autocast", "eps"), [(None, 2**-23), ("bf16", 2**-7), ("fp16", 2**-10)])
def test_autocast_computes_in_low_precision_and_keeps_float32_weights(train, job, autocast, eps):
    run = train(job, task=task("Watched"), client={"autocast": autocast})
    for kind in ("train", "test"):
        assert run.history[1][kind]["eps"] == pytest.approx(eps)
        assert run.history[1][kind]["on_gpu"] == (job["cluster"]["device"] == "cuda")
    assert_weights(run, after_one_step(), tolerance=max(2e-6, 0.1 * eps))


@pytest.mark.parametrize("factor", [1e-7, 1e4])
def test_fp16_loses_no_step_to_underflow_or_overflow(train, job, factor):
    client = {"autocast": "fp16", "optimizer": {"name": "sgd", "lr": 0.1 / factor}}
    client["clip"] = 0.3 * factor if factor > 1 else None
    run = train(job, task=task("Steep", factor=factor), client=client | {"batch_size": 5, "accumulate": 3})
    assert_weights(run, after_one_step(0.3) if factor > 1 else after_one_step(), tolerance=1e-4)
    assert run.history[1]["examples"] == 29


def test_running_out_of_memory_names_the_client_and_what_to_lower(train, job):
    with pytest.raises(FedloomError, match=r"the client 'c01' in round 1 ran out of memory\. Lower client\.batch_size"):
        train(job, task=task("Greedy"))


def test_an_operation_with_no_deterministic_kernel_warns_once_and_runs(cli, job, tmp_path):
    path = write_job(tmp_path, job, task=task("Unordered"), rounds=3, eval={"every": 0}, cluster={"workers": 1})
    assert cli("run", path, env=IMPORTABLE).count("does not have a deterministic implementation") == 1
    assert "deterministic" not in cli("run", path, "client.deterministic=false", "--overwrite", env=IMPORTABLE)


def test_each_round_records_each_workers_peak_memory(cli, job, tmp_path):
    cli("run", write_job(tmp_path, job, rounds=2, task={"hidden": 250_000}, cluster={"workers": 2}))
    for line in lines(tmp_path / "run")[1:]:
        assert line["memory"] and set(line["memory"]) <= {"0", "1"}
        for peaks in line["memory"].values():
            assert 2 * 8_000_000 < peaks["allocated"] <= peaks["reserved"] < 4e9  # 8 MB of weights, and a gradient


@pytest.mark.gpu
def test_tf32_is_off_unless_asked_for(train):
    wide = merged(PLAIN, {"task": {"hidden": 512, "sizes": [256, 256]}, "client": {"batch_size": 256}})
    cpu = train(wide).model[2].weight
    exact, rough = (
        train(wide, client={"tf32": on}, cluster={"device": "cuda"}).model[2].weight for on in (False, True)
    )
    assert 10 * torch.dist(exact, cpu) < torch.dist(rough, cpu) < 1e-2
