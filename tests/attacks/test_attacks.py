import json
from dataclasses import replace

import pytest
import scipy.stats
import torch
from torch.utils.data import Subset, TensorDataset

import fedloom
from fedloom.config.jobfile import load_job
from fedloom.federation.offer import Offer, make_offer
from fedloom.launch.load import load_program
from fedloom.worker.job import agreed_job
from support.jobs import FRAGILE, PLAIN, bits, merged
from support.reference import assert_weights, flat, gradient, mean, setting
from support.tasks import Plain

SIZES = [5, 9, 3, 12, 7, 6, 8, 4, 10, 11]
JOB = merged(PLAIN, {"task": {"sizes": SIZES}})
DIGITS = {
    "task": "digits",
    "rounds": 4,
    "client": {"optimizer": {"lr": 0.2}, "epochs": 2},
    "cluster": {"workers": 0, "device": "cpu"},
}


def attackers_of(run):
    return run.history[-1]["attackers"]


def by_hand(run, forge=lambda own, honest: own, poison=lambda data: data, combine=lambda rows: mean(rows, SIZES)):
    model, x, clients = setting(sizes=SIZES)
    bad = attackers_of(run)
    assert len(bad) == 3
    for _ in range(2):
        deltas = {id: 0.1 * gradient(model, x, poison(data) if id in bad else data) for id, data in clients.items()}
        honest = torch.stack([delta for id, delta in deltas.items() if id not in bad])
        x = x - combine([forge(delta, honest) if id in bad else delta for id, delta in deltas.items()])
    return x


def alie(own, honest):
    z = scipy.stats.norm.ppf((7 - 3) / 7)  # of ten clients, the three need three more for a majority
    return honest.mean(0) - z * honest.std(0)


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize(
    ("attack", "loop"),
    [
        ({"name": "sign_flip"}, {"forge": lambda own, honest: -own}),
        ({"name": "scale", "factor": -4}, {"forge": lambda own, honest: -4 * own}),
        ({"name": "alie"}, {"forge": alie}),
        ({"name": "label_flip"}, {"poison": lambda data: (data.tensors[0], 2 - data.tensors[1])}),
        (
            {"name": "backdoor", "poison": 1, "target": 2, "value": 3, "factor": 2},
            {
                "forge": lambda own, honest: 2 * own,
                "poison": lambda data: (
                    data.tensors[0].index_fill(1, torch.tensor([2, 3]), 3),
                    torch.full_like(data.tensors[1], 2),
                ),
            },
        ),
    ],
    ids=lambda value: value.get("name", ""),
)
def test_an_attack_equals_a_plain_loop(train, attack, loop, lockstep):
    run = train(JOB, attack=attack | {"fraction": 0.3}, client={"lockstep": lockstep})
    assert_weights(run, by_hand(run, **loop))


class Whole(fedloom.Algorithm):
    """FedAvg, from uploads of weights."""

    def uploads(self):
        return {"weights": fedloom.Upload(len(self.layout.zeros()))}

    def upload(self, client):
        return {"weights": client.model.weights()["parameters"]}

    def update(self, server, updates):
        server.state["parameters"] = updates["weights"]


class Apart(fedloom.Algorithm):
    """FedAvg, from each client's own delta."""

    def uploads(self):
        return {"parameters": fedloom.Upload(len(self.layout.zeros()), "each")}

    def update(self, server, updates):
        server.step(sum(client.weight * client.tensors["parameters"] for client in updates.clients))


@pytest.mark.parametrize(("algorithm", "lockstep"), [(Whole, False), (Whole, True), (Apart, False)])
def test_deltas_are_scaled_in_whatever_form_they_are_uploaded(train, algorithm, lockstep):
    attack = {"name": "scale", "factor": -4, "fraction": 0.3}
    run = train(JOB, attack=attack, algorithm=algorithm, client={"lockstep": lockstep})
    assert_weights(run, by_hand(run, lambda own, honest: -4 * own))


@pytest.mark.parametrize(("name", "is_said"), [("backdoor", True), ("label_flip", False)])
def test_a_backdoor_that_cannot_be_measured_is_warned_of(train, caplog, name, is_said):
    train(JOB, rounds=1, attack={"name": name, "fraction": 0.3}, algorithm="fedrep")
    assert ("`tests` are left out" in caplog.text) == is_said


def test_a_forged_delta_is_clipped_and_ranked_like_any_other(train):
    def combine(rows):
        return torch.stack([row * min(1, 0.05 / row.norm()) for row in rows]).sort(0).values[1:-1].mean(0)

    def forge(own, honest):
        honest = honest * (0.05 / honest.norm(dim=1, keepdim=True)).clamp(max=1)
        return honest.mean(0) - 9 * honest.std(0)

    server = {"clip": 0.05, "aggregate": "trimmed_mean"}
    run = train(JOB, attack={"name": "alie", "fraction": 0.3, "z": 9}, server=server)
    assert_weights(run, by_hand(run, forge, combine=combine))


def test_krums_record_shows_that_it_kept_no_attacker(train):
    rule = {"name": "krum", "bad_clients": 3, "keep": 7}
    run = train(JOB, attack={"name": "scale", "factor": -50, "fraction": 0.3}, server={"aggregate": rule})
    for line in run.history[1:]:
        assert sorted(line["kept"] + line["attackers"]) == [f"c{at:02}" for at in range(10)]


def test_a_backdoors_success_stays_apart_from_the_test_figures(train):
    clean, run = (train(DIGITS, attack={"name": "backdoor", "fraction": share, "target": 3}) for share in (0, 0.5))
    inputs, labels = fedloom.tasks.Digits().test_data().tensors
    marked = inputs[labels != 3].clone()
    marked[:, :, 6:, 6:] = 1
    line = run.history[-1]
    assert line["tests"]["backdoor"]["accuracy"] == pytest.approx((run.model(marked).argmax(1) == 3).float().mean())
    assert line["test"]["accuracy"] == pytest.approx((run.model(inputs).argmax(1) == labels).float().mean())
    assert line["tests"]["backdoor"]["accuracy"] > 0.8 > 0.2 > clean.history[-1]["tests"]["backdoor"]["accuracy"]
    assert bits(clean.out) == bits(train(DIGITS).out)


class ByExample(Plain):
    def clients(self):
        return {id: [(x, int(y)) for x, y in data] for id, data in super().clients().items()}

    def test_data(self):
        return {"only": Subset(super().test_data(), range(50))}


@pytest.mark.parametrize("name", ["label_flip", "backdoor"])
def test_any_data_set_of_pairs_is_poisoned_as_tensors_are(train, name):
    attack = {"name": name, "fraction": 0.3}
    tensors, pairs = train(JOB, attack=attack), train(JOB, attack=attack, task={"name": ByExample})
    assert_weights(pairs, flat(tensors.model))
    if name == "backdoor":
        assert pairs.history[-1]["tests"]["backdoor"] == pytest.approx(tensors.history[-1]["tests"]["backdoor"])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(("sign_flip", {"algorithm": name}) for name in ("fednova", "ditto", "ifca")),
        *(("label_flip", {"algorithm": name}) for name in ("pooled", "fedrep")),
        ("alie", {"algorithm": "scaffold"}),
        ("alie", {"asynchronous": {"buffer": 5, "concurrency": 8}, "simulate": {}}),
        ("alie", {"compression": "int8"}),
        ("sign_flip", {"compression": {"name": "topk", "error_feedback": True, "fraction": 0.5}}),
        ("sign_flip", {"privacy": {"clip": 1, "noise": 0.01, "delta": 1e-3, "seed": 0}}),
    ],
)
def test_an_attack_reaches_the_model_beside_other_parts(train, name, changes):
    clean, run = train(JOB, **changes), train(JOB, attack={"name": name, "fraction": 0.3}, **changes)
    assert (flat(clean.model) - flat(run.model)).abs().max() > 1e-4
    assert ("attackers" in run.history[-1]) != ("privacy" in changes or changes.get("algorithm") == "pooled")


@pytest.mark.parametrize("name", ["alie", "backdoor"])
def test_the_bits_are_the_same_for_any_workers_and_after_a_resume(train, name):
    job = FRAGILE | {"attack": {"name": name, "fraction": 0.3}, "rounds": 3}
    alone = train(job, cluster={"workers": 0})
    begun = train(job, rounds=1, cluster={"workers": 0})
    assert bits(train(job, out=begun.out, cluster={"workers": 2}).out) == bits(alone.out)


def test_each_site_has_its_share_of_attackers_under_masks(train):
    changes = {"task": {"first": "{worker}"}, "cluster": {"workers": 3}, "server": {"aggregate": "secure"}}
    run = train(PLAIN, rounds=1, attack={"name": "sign_flip", "fraction": 1}, **changes)
    model, x, _ = setting()
    clients = [data for site in range(3) for data in Plain(first=site).clients().values()]
    assert_weights(run, x + mean([0.1 * gradient(model, x, data) for data in clients], list(map(len, clients))))


class Regression(Plain):
    def clients(self):
        return {id: TensorDataset(data.tensors[0], data.tensors[1] + 0.5) for id, data in super().clients().items()}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"attack": {"name": "sign_flip", "fraction": 0.01}}, "10 clients is none"),
        ({"attack": {"name": "label_flip", "fraction": 0.01}}, "10 clients is none"),
        ({"attack": {"name": "sign_flip", "fraction": 0.3, "factor": 2}}, "sign_flip takes no factor"),
        ({"attack": "alie"}, "'attack.fraction' is missing"),
        ({"attack": {"name": "backdoor", "fraction": 1, "target": 3}}, "a class from 0 to 2"),
        ({"attack": {"name": "label_flip", "fraction": 1}, "task": {"name": Regression}}, "labels that are classes"),
        ({"attack": {"name": "scale", "fraction": 1}, "algorithm": "local"}, "clients send none"),
        ({"attack": {"name": "scale", "fraction": 0.3}, "algorithm": "pooled"}, "clients send none"),
        ({"attack": {"name": "scale", "fraction": 1}, "algorithm": Whole, "client": {"local": ["*"]}}, "leaves none"),
        ({"attack": {"name": "alie", "fraction": 0.3}, "algorithm": Whole}, "attack acts on"),
    ],
)
def test_an_attack_that_would_do_nothing_is_an_error(train, changes, said):
    with pytest.raises(fedloom.InputError, match=said):
        train(JOB, **changes)


def test_a_site_takes_no_attack_from_its_master():
    attack = {"name": "label_flip", "fraction": 0.5}
    offer = make_offer(load_job({"task": "digits", "rounds": 1}).job)
    with pytest.raises(fedloom.InputError, match="for simulations alone"):
        Offer.read(replace(offer, settings=offer.settings | {"attack": attack}).content)
    masters = load_program(PLAIN, {"attack": attack}).job
    with pytest.raises(fedloom.InputError, match="set attack here too"):
        agreed_job(load_program(PLAIN), json.dumps(masters.for_workers()))
