"""`client.cuda_graphs`."""

import gc
from pathlib import Path

import pytest
import torch

from fedloom.errors import InputError
from support.gate import DEVICE_TASKS, IMPORTABLE
from support.jobs import FRAGILE, bits, merged, results, write_job

JOB = merged(FRAGILE, {"task": {"name": f"{DEVICE_TASKS}:Replayable"}, "cluster": {"device": "cuda", "workers": 0}})
SAM = Path(__file__).parents[2] / "examples" / "sam.py"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"client": {"autocast": "bf16", "clip": 0.5}},
        {"algorithm": f"{SAM}:Sam"},
        {"algorithm": "scaffold"},
        {"task": {"name": f"{DEVICE_TASKS}:Attending"}, "clients_per_round": 3},
    ],
)
def test_replayed_steps_give_the_bits_of_plain_ones(train, monkeypatch, changes):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    plain, graphed = (train(merged(JOB, changes), client={"cuda_graphs": on}).out for on in (False, True))
    assert len(replays) >= 10
    assert (bits(graphed), results(graphed)) == (bits(plain), results(plain))


@pytest.mark.gpu
def test_workers_that_record_at_other_moments_give_the_same_bits(cli, train, tmp_path):
    cli("run", write_job(tmp_path, JOB, client={"cuda_graphs": True}, cluster={"workers": 3}), env=IMPORTABLE)
    assert bits(tmp_path / "run") == bits(train(JOB).out)


@pytest.mark.gpu
def test_no_garbage_is_collected_during_a_capture(train):
    capturing, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda *_: capturing.append(torch.cuda.is_current_stream_capturing()))
    gc.set_threshold(10)
    try:
        train(JOB, client={"cuda_graphs": True})
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert set(capturing) == {False}


@pytest.mark.gpu
@pytest.mark.parametrize("flaw", ["assigns", "draws", "waits"])
def test_a_task_that_no_graph_can_replay_is_refused(cli, tmp_path, flaw):
    job = write_job(tmp_path, JOB, task={"flaw": flaw}, client={"cuda_graphs": True})
    said = cli.start("run", job, env=IMPORTABLE).wait(2)
    assert f"cannot replay this task, since it {flaw}" in said and "Traceback" not in said


def test_the_same_job_runs_on_a_cpu(train):
    plain, asked = (train(JOB, client={"cuda_graphs": on}, cluster={"device": "cpu"}).out for on in (False, True))
    assert bits(asked) == bits(plain)


@pytest.mark.parametrize(
    "changes",
    [{"client": {"accumulate": 2}}, {"client": {"autocast": "fp16"}}, {"algorithm": "fedkseed"}],
)
def test_what_a_graph_cannot_hold_is_refused_before_the_run(train, changes):
    job = merged(JOB, {"client": {"cuda_graphs": True, "optimizer": "sgd"}, "server": {"optimizer": "sgd"}})
    with pytest.raises(InputError, match="cuda_graphs"):
        train(job, cluster={"device": "cpu"}, **changes)
