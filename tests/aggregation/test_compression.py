"""Error feedback and compressed downloads, in whole runs."""

import pytest
import torch

import fedloom
from fedloom.aggregation.download import Download
from fedloom.aggregation.transforms.rounding import Int4
from fedloom.algorithm import Server
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import payload
from support.faults import Rig
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, results, weights
from support.reference import assert_weights, flat, gradient, mean, setting

BOTH = {"error_feedback": True, "download": True}
TOP_FIFTH = {"name": "topk", "fraction": 0.2}
INT4 = {"compression": {"name": "int4"} | BOTH, "cluster": {"group_size": None}}
LOCKSTEP = {"client": {"lockstep": True}}
EXAMPLE_PRIVACY = {"unit": "example", "clip": 0.5, "noise": 1.5, "delta": 1e-5}
WHOLE, STEP = 4 * 51, 26 + 4  # bytes of PLAIN's model, and of its step in int4


def top_fifth(vector):
    return vector * (vector.abs() >= vector.abs().topk(10).values[-1])


def nearest_int4(vector):
    return (vector / (vector.abs().max() / 7)).round() * (vector.abs().max() / 7)


@pytest.mark.parametrize(
    ("settings", "squeeze"),
    [
        (TOP_FIFTH, top_fifth),
        (TOP_FIFTH | {"error_feedback": True}, top_fifth),
        (TOP_FIFTH | {"download": True}, top_fifth),
        (TOP_FIFTH | BOTH, top_fifth),
        ({"name": "int4"} | BOTH, nearest_int4),
    ],
)
def test_the_rule_in_plain_pytorch(train, settings, squeeze):
    model, x, clients = setting()
    residuals, lost = dict.fromkeys(clients, 0), 0
    for _ in range(4):
        sent = []
        for client, data in clients.items():
            delta = 0.1 * gradient(model, x, data) + residuals[client]
            sent.append(squeeze(delta))
            residuals[client] = delta - sent[-1] if "error_feedback" in settings else 0
        step = 0.5 * mean(sent, [len(data) for data in clients.values()]) + lost
        if "download" in settings:
            step, lost = squeeze(step), step - squeeze(step)
        x = x - step
    assert_weights(train(PLAIN, rounds=4, compression=settings, server={"optimizer": {"name": "sgd", "lr": 0.5}}), x)


@pytest.mark.parametrize("grouping", [{"cluster": {"group_size": 2}}, {"cluster": {"group_size": 4}}, LOCKSTEP])
@pytest.mark.parametrize(("compression", "packed"), [(TOP_FIFTH, 80), ({"name": "int8"}, 55), ({"name": "int4"}, STEP)])
def test_each_clients_own_delta_is_compressed_whatever_its_group(train, grouping, compression, packed):
    job = merged(PLAIN, {"rounds": 3, "compression": compression})
    alone, grouped = train(job), train(job, **grouping)
    torch.testing.assert_close(weights(grouped.out), weights(alone.out), atol=1e-6, rtol=0)
    size = grouping.get("cluster", {}).get("group_size", 4)
    assert grouped.history[1]["client_bytes_up"] == 4 * packed
    assert grouped.history[1]["bytes_up"] == 4 // size * min(size * packed, WHOLE)


def test_a_group_with_an_empty_client_and_other_uploads_is_compressed_alike(train):
    job = merged(PLAIN, {"task": {"sizes": [5, 0, 7, 3, 9]}, "algorithm": "scaffold", "compression": "int4"})
    alone = train(job)
    for size in (2, 5):
        grouped = train(job, cluster={"group_size": size})
        torch.testing.assert_close(weights(grouped.out), weights(alone.out), atol=1e-6, rtol=0)


def test_only_steps_and_packed_deltas_travel_and_a_resume_sends_the_model_once(train, tmp_path):
    job = merged(merged(PLAIN, INT4), {"out": tmp_path / "resumed"})
    train(job, rounds=2)
    run = train(job, rounds=4)
    assert [line["bytes_down"] for line in run.history[1:]] == [0, STEP, WHOLE, STEP]
    for key in ("bytes_up", "client_bytes_up", "client_bytes_down"):
        assert {line[key] for line in run.history[1:]} == {4 * STEP}
    assert bits(run.out) == bits(train(merged(PLAIN, INT4), rounds=4, client={"state_at": "master"}).out)


def test_a_worker_that_missed_rounds_gets_their_steps_or_the_whole_model():
    job = Job(task="any", rounds=1, compression={"name": "int4", "download": True})
    download, server = Download(Int4(job)), Server(job, None, None, None)
    server.state = {"parameters": torch.randn(51), "buffers": torch.ones(2)}
    versions = []
    for _ in range(6):
        with download.stepping(server):
            server.state["parameters"] -= torch.randn(51)
        broadcast = {name: server.state[name].clone() for name in ("parameters", "buffers")}
        versions.append((download.publish(server, broadcast), broadcast))
    for (held, old), due in zip(versions, [None, None, 3, 2, 1, 0], strict=True):  # half a model holds three steps
        tensors, steps = download.shorten(broadcast, held, versions[-1][0])
        assert steps == due and payload(tensors) == 8 + (WHOLE if due is None else due * STEP)
        found = tensors if due is None else download.rebuild(old["parameters"], tensors, steps)
        torch.testing.assert_close(found, broadcast, rtol=0, atol=0)


def test_a_worker_whose_steps_go_astray_fetches_the_whole_model(train, monkeypatch, caplog):
    job, rebuild = merged(PLAIN, INT4), Download.rebuild
    undisturbed = train(job)
    monkeypatch.setattr(Download, "rebuild", lambda self, held, *given: rebuild(self, held + bool(given[1]), *given))
    assert bits(train(job).out) == bits(undisturbed.out)
    assert "joins again to get it whole" in caplog.text


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "scaffold", "client": {"state": "average"}},
        {"client": {"local": ["1.*"]}, "server": {"clip": 0.05}},
        {"server": {"aggregate": "median"}, "compression": {"name": "int8"}},
        {"task": PLAIN["task"], "clients_per_round": 3, "privacy": EXAMPLE_PRIVACY},
        {"asynchronous": {"buffer": 3, "concurrency": 10}, "simulate": {"seconds": {"name": "lognormal"}}},
    ],
)
def test_with_other_features_a_resume_changes_no_bit(train, tmp_path, changes):
    job = merged(merged(merged(FRAGILE, INT4), {"cluster": {"workers": 0}, "eval": {"every": 0}}), changes)
    job["cluster"]["site_dir"] = str(tmp_path / "site")  # with one secret for both runs
    train(job, rounds=2, out=tmp_path / "resumed")
    resumed, whole = train(job, rounds=3, out=tmp_path / "resumed").out, train(job, rounds=3).out
    assert (bits(resumed), results(resumed)) == (bits(whole), results(whole))


def test_crashes_of_workers_and_of_the_master_change_no_bit(cli, train):
    job = merged(merged(FRAGILE, INT4), {"client": {"state_at": "site"}, "checkpoint": {"every": 2}})
    rig = Rig(cli, job, cluster={"workers": 2, "heartbeat_timeout": 60})
    rig.plan("SIGKILL", "uploading", round=2)
    rig.plan("SIGKILL", "committing", round=3)
    rig.run().wait(-9)
    rig.run().wait(0)
    assert len(rig.hits()) == 2 and len(lines(rig.out)) == 5
    rig.assert_undisturbed(train)


def test_error_feedback_is_each_clients_own_in_a_group_of_any_size(train):
    job = merged(PLAIN, {"compression": {"name": "int4", "error_feedback": True}, "rounds": 4})
    alone, together = (flat(train(job, cluster={"group_size": size}).model) for size in (1, 4))
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)
    assert (flat(train(job, compression={"error_feedback": False}).model) - alone).abs().max() > 1e-4


class Diverging(fedloom.Algorithm):
    def update(self, server, updates):
        server.state["parameters"][7] = torch.nan


def test_packing_does_not_hide_a_model_that_is_not_finite(train):
    run = train(PLAIN, rounds=1, algorithm=Diverging, compression=TOP_FIFTH | BOTH, eval={"every": 0})
    assert flat(run.model).isnan().nonzero().tolist() == [[7]]


class Shrinking(fedloom.Algorithm):
    def broadcast(self, server):
        return {"parameters": server.state["parameters"] * 0.9}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"compression": {"name": "int4", "fraction": 0.1}}, "only topk takes a fraction"),
        ({"compression": {"name": "topk", "fraction": 0}}, "compression.fraction: should be greater than 0"),
        ({"compression": {"download": True}}, "'compression.name' is missing"),
        ({"compression": "int2"}, "'int8', 'int4' or 'topk'"),
        ({"algorithm": "fedkseed"}, "fedkseed sends none"),
        ({"algorithm": Shrinking}, "compression.download sends the steps of"),
    ],
)
def test_what_cannot_work_is_refused(train, changes, said):
    with pytest.raises(InputError, match=said):
        train(merged(PLAIN, INT4) | ({"compression": None} if "compression" in changes else {}), **changes)
