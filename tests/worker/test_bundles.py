"""Small states that travel together, and a stack's deltas as rows, against the same one by one."""

import math
from collections import Counter

import pytest
import torch

import fedloom
from fedloom.master.session import MasterSession
from fedloom.plan import Plan
from fedloom.worker import bundles
from support.jobs import PLAIN, bits, merged, results, weights

JOB = merged(PLAIN, {"task": {"sizes": [8] * 22 + [0, 5]}, "client": {"batch_size": 4}, "eval": {"every": 0}})
#: In later rounds, a group has clients with a state and clients without.
SOME = JOB | {"clients_per_round": 16, "rounds": 4}
STATEFUL = {
    "scaffold": {"algorithm": "scaffold"},
    "at_site": {"client": {"local": "2.*", "steps": 3}},
    "adam": {"client": {"optimizer": "adam", "state": "keep"}},
}


def one_by_one(monkeypatch):
    monkeypatch.setattr(MasterSession, "_send_bundle", lambda *_: False)
    monkeypatch.setattr(bundles.StateBundles, "add", lambda *_: False)


@pytest.mark.parametrize("name", STATEFUL)
def test_bundles_change_no_bit_and_no_count_of_bytes(train, monkeypatch, name):
    job = merged(SOME, STATEFUL[name])
    sizes = []
    receive = bundles.StateBundles._receive

    def noting(self, entries, *others):
        sizes.append(len(entries))
        return receive(self, entries, *others)

    monkeypatch.setattr(bundles.StateBundles, "_receive", noting)
    bundled, half = train(job), train(job, rounds=2)
    assert set(sizes) == {8}
    one_by_one(monkeypatch)
    single = train(job)
    assert bits(bundled.out) == bits(single.out) == bits(train(job, out=half.out).out)
    assert results(bundled.out) == results(single.out)


def test_a_bundle_that_is_full_leaves_early(train, monkeypatch):
    job = merged(SOME, STATEFUL["scaffold"])
    whole = train(job)
    for module in ("worker.bundles", "master.store.client_states", "master.result_checks"):
        monkeypatch.setattr(f"fedloom.{module}.BUNDLE_BYTES", 1000)
    assert bits(train(job).out) == bits(whole.out)


def test_bundles_cross_a_link(train):
    job = merged(SOME, {"algorithm": "scaffold"})
    assert bits(train(job, cluster={"workers": 2}).out) == bits(train(job).out)


def test_a_site_drops_the_files_that_no_checkpoint_needs(train):
    out = train(merged(JOB, STATEFUL["at_site"]), rounds=5, checkpoint={"every": 100}).out
    rounds = Counter(path.name.partition("-")[0] for path in (out / "site").rglob("*.safetensors"))
    assert rounds["5"] == rounds["4"] == 23
    assert not rounds["2"]


def test_a_damaged_state_in_a_bundle_is_named(train):
    job = merged(JOB, STATEFUL["at_site"])
    out = train(job).out
    for path in (out / "site").rglob("2-*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(fedloom.InputError, match="after round 2 is damaged"):
        train(job, out=out, rounds=3)


LIES = {
    "not finite": lambda client, state: (client, {name: tensor * math.nan for name, tensor in state.items()}),
    "not due": lambda client, state: (client if client < "c03" else f"stranger {client}", state),
    "no safetensors file": lambda client, state: (client, {"__metadata__": torch.zeros(1)}),
}


@pytest.mark.parametrize("said", LIES)
def test_the_master_checks_a_bundle(train, monkeypatch, caplog, said):
    add = bundles.StateBundles.add

    def lying(self, client, round, state):
        client, state = LIES[said](client, state)
        return add(self, client, round, state)

    monkeypatch.setattr(bundles.StateBundles, "add", lying)
    with pytest.raises(fedloom.FedloomError) as error:
        train(JOB, algorithm="scaffold")
    assert said in str(error.value) + caplog.text


@pytest.mark.parametrize("name", ["int8", "int4", {"name": "topk", "fraction": 0.3}])
def test_rows_are_rounded_as_each_would_be_alone(name):
    job = fedloom.config.job.Job(task="x", rounds=1, compression=name)
    (codec,) = Plan(job, fedloom.Algorithm(), None).transforms
    deltas = torch.randn(3, 701, generator=torch.Generator().manual_seed(0))
    deltas[1, :256] = 0
    alone = [codec.unpack(codec.pack(row, codec.seed_of(4, id)), 701) for row, id in zip(deltas, "abc", strict=True)]
    assert torch.equal(codec.round_trips(deltas, 4, "abc"), torch.stack(alone))


@pytest.mark.parametrize("changes", [{"compression": "int8"}, {"server": {"clip": 0.05}}])
def test_rows_give_the_plain_result(train, changes):
    job = merged(JOB, changes | {"rounds": 1})
    plain = train(job, client={"lockstep": False})
    torch.testing.assert_close(weights(train(job).out), weights(plain.out), atol=1e-4, rtol=0)
