"""Secure aggregation under `fedloom run`, with a process for each site."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fedloom.errors import InputError
from fedloom.master.session import MasterSession
from support.jobs import bits, lines, merged, weights, write_job
from support.silos import HERE, SECURE, SILOS, Unequal
from support.tiny_llama import WORDS, save_tiny_llama

SGD = {"optimizer": {"name": "sgd", "lr": 0.1}}


@pytest.fixture
def quick(cli):
    """Like `train`, but its workers need not import torch again."""
    numbers = itertools.count()

    def run(job, code=0, **changes):
        job = merged({"out": str(cli.folder / f"quick{next(numbers)}")} | job, changes)
        output = cli("run", write_job(cli.folder, job), code=code)
        return SimpleNamespace(out=Path(job["out"]), history=lines(job["out"]), output=output)

    return run


def assert_close(secure, plain):
    """Integer buffers take a mean where the plain run takes a maximum."""
    for name, tensor in weights(plain.out).items():
        if tensor.is_floating_point():
            torch.testing.assert_close(weights(secure.out)[name], tensor, rtol=1e-4, atol=1e-6, msg=name)
    for ours, theirs in zip(secure.history, plain.history, strict=True):
        for key in ("clients", "examples", "train", "validation", "personal", "test", "counts"):
            assert ours.get(key) == (pytest.approx(theirs[key], rel=1e-4) if key in theirs else None), key


def test_deltas_of_any_size_from_sites_of_any_size(quick):
    task = {"name": f"{HERE}:Unequal", "site": "{worker}"}
    client = {"optimizer": {"name": "sgd", "lr": 1.0}, "batch_size": 3000}
    job = {"task": task, "rounds": 1, "client": client, "cluster": {"workers": 3, "device": "cpu"}}
    plain, secure = weights(quick(job).out), weights(quick(job, server={"aggregate": "secure"}).out)
    inputs = [Unequal(site).clients()[f"c{site}"].tensors[0].double() for site in range(3)]
    for at in range(7):
        size, name = 10.0 ** (2 * at - 8), f"parts.{at}"
        largest = max(size * x.mean(0).abs().max() for x in inputs)
        assert (secure[name] - plain[name]).abs().max() < 1e-6 * largest
        assert (secure[name] + size * torch.cat(inputs).mean(0)).abs().max() < 1e-5 * largest  # the sites add in fp32
    assert torch.equal(secure["constant"], plain["constant"]) and torch.equal(secure["mask"], plain["mask"])
    for name in ("large", "mixed"):
        torch.testing.assert_close(secure[name], plain[name], rtol=1e-6, atol=0)
    assert secure["seen"] == round(3103 / 3)


def test_the_master_hears_nothing_of_one_site_and_every_transport_gives_the_same_bits(quick, train, monkeypatch):
    heard, follow = [], MasterSession._follow
    monkeypatch.setattr(MasterSession, "_follow", lambda *given: heard.append(found := follow(*given)) or found)
    monkeypatch.setattr(MasterSession, "_note_progress", lambda *given: heard.append(given))
    job = merged(SECURE, {"algorithm": "scaffold", "client": SGD, "eval": {"where": "workers"}, "log": {"every": 1}})
    job["server"] = {"aggregate": "secure", "optimizer": {"name": "sgd", "momentum": 0.9}}
    runs = [train(job), *(quick(job, cluster={"transport": transport}) for transport in ("grpc", "rpc"))]
    assert len({bits(run.out) for run in runs}) == 1
    assert len(heard) > 100
    for result in heard:
        assert not (result.totals.ByteSize() or result.counts) and [t.name for t in result.tensors] in ([], ["masked"])
        assert all([field.name for field, _ in one.ListFields()] == ["client"] for one in result.clients)
    roster = json.loads((runs[0].out / "checkpoints" / "roster.json").read_text())
    assert min(size for site in roster["sites"].values() for size in site["sizes"].values()) >= 1 << 40
    assert json.loads((runs[0].out / "clients.json").read_text()) == {}
    assert_close(runs[0], quick(job, server={"aggregate": "mean"}))


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "feddyn", "server": {"optimizer": {"name": "fedyogi", "lr": 0.01}}},
        {"client": SGD | {"local": ["1.*", "5.*"], "state": "keep"}, "server": {"optimizer": "sgd"}},
    ],
)
def test_it_gives_what_the_plain_mean_does(quick, changes):
    job = merged(merged(SILOS, {"client": SGD}), changes)
    assert_close(quick(job, server={"aggregate": "secure"}), quick(job))


def test_a_sample_always_has_three_sites_and_checkpoints_keep_their_schedule(quick):
    changes = {"clients_per_round": 3, "rounds": 7, "eval": {"clients": 3}, "checkpoint": {"every": 2, "keep": 2}}
    run = quick(SECURE, **changes, algorithm="scaffold")
    assert [line["clients"] for line in run.history[1:]] == [3] * 7 and all("validation" in one for one in run.history)
    assert sorted(path.name[-1] for path in (run.out / "checkpoints").glob("round-*")) == ["4", "6", "7"]
    kept = {f"{round}-{purpose}" for round in "4567" for purpose in ("scale", "delta", "validation")}
    assert {path.stem for path in (run.out / "privacy" / "sums").iterdir()} == kept | {"1-count"}  # its kind's newest
    before = bits(run.out)
    for round in "67":
        (run.out / "checkpoints" / f"round-00000{round}" / "manifest.json").write_text("damaged")
    assert bits(quick(SECURE, **changes, algorithm="scaffold", out=str(run.out)).out) == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"server": {"clip": 1}}, "server.clip"),
        ({"compression": "topk"}, "compression"),
        ({"privacy": {"clip": 1, "noise": 1, "delta": 1e-5}}, "privacy"),
        ({"eval": {"clients": 2}}, "eval.clients is 2"),
        ({"clients_per_round": 2}, "clients_per_round is 2"),
        ({"cluster": {"workers": 2}}, "cluster.workers is 2"),
        ({"client": {"state_at": "master"}}, "client.state_at"),
        ({"client": {"state": "average"}}, "client.state"),
        ({"server": {"weighting": {"name": "softmax", "metric": "accuracy"}}}, "softmax"),
        ({"algorithm": "scaffold", "server": {"weighting": "examples"}}, "Use uniform"),
        ({"algorithm": "fedkseed"}, "fedkseed"),
        ({"asynchronous": {"buffer": 2, "concurrency": 2}}, "asynchronous.concurrency is 2"),
        ({"round": {"min_sites": 2}}, "round.min_sites"),
        ({"round": {"min_sites": 4}}, "needs at least 4 sites, but cluster.workers is 3"),
    ],
)
def test_what_needs_single_clients_is_refused_by_name(train, changes, cause):
    with pytest.raises(InputError, match=cause):
        train(merged(SECURE, {"cluster": {"group_size": None}}), **changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task": {"first": 0}}, "the run has 1. Workers that hold the same clients are one site"),
        ({"algorithm": {"name": f"{HERE}:Curious", "wants": "each"}}, "reduce='each'"),
        ({"algorithm": {"name": f"{HERE}:Curious", "wants": "sizes"}}, "server.sizes"),
        ({"algorithm": {"name": f"{HERE}:Curious", "wants": "one site"}}, "at least 3 sites"),
        ({"algorithm": {"name": f"{HERE}:Curious", "wants": "examples"}}, "reads a client's examples"),
    ],
)
def test_what_only_the_run_shows_is_refused_too(quick, changes, cause):
    assert cause in quick(SECURE, code=2, **changes).output


def test_a_site_without_an_update_does_not_count_as_one_of_three(quick, tmp_path):
    task = {"name": f"{HERE}:Spoilt", "site": "{worker}"}
    job = merged(SECURE, {"task": task, "client": SGD}) | {"task": task}
    assert "round 1 has 2 sites with an update" in quick(job, code=1, out=str(tmp_path / "three")).output
    assert [path.name for path in (tmp_path / "three" / "privacy" / "sums").glob("1-*")] == ["1-scale.json"]
    line = lines(quick(job, cluster={"workers": 4}).out)[1]
    assert (line["clients"], line["uncounted"]) == (3, {"not finite": 1}) and "left_out" not in line


def test_a_run_that_is_left_with_two_sites_can_keep_its_model(quick, cli):
    first = quick(SECURE, rounds=2)
    model, job = weights(first.out), SECURE | {"out": str(first.out)}
    cli("retire", first.out, "c06")
    output = quick(job, code=2, rounds=4).output
    assert "the run has 2. Let another site join, or keep the model so far with rounds=2." in output
    torch.testing.assert_close(weights(quick(job, rounds=2, cluster={"workers": 2}).out), model, rtol=0, atol=0)


def test_lora(quick, warm_transformers, tmp_path):
    save_tiny_llama(tmp_path / "llama")
    for site in range(3):
        records = [{"prompt": f"{WORDS[site]} {word}", "answer": word} for word in WORDS[: 3 + 2 * site]]
        (tmp_path / f"site{site}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    task = {"name": "sft", "model": "llama", "data": "site{worker}.jsonl", "lora": {"r": 2}}
    job = {"task": task, "rounds": 2, "client": SGD, "eval": {"every": 0}, "cluster": {"workers": 3, "device": "cpu"}}
    assert_close(quick(job, server={"aggregate": "secure"}), quick(job))
