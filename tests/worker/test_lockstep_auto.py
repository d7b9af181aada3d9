"""`client.lockstep: auto`, the default, against plain training."""

import json
import logging
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedloom
from fedloom.config.job import Job
from fedloom.plan import Plan
from fedloom.worker.trainers.lockstep import rehearsal, trainer
from support.jobs import PLAIN, bits, merged, results, weights
from support.tasks import Augmented, make_data
from support.zoo import Aliased, Altered, Net

SIZES = [8] * 17 + [5, 0, 12]
JOB = merged(PLAIN, {"task": {"sizes": SIZES}, "client": {"batch_size": 4}, "eval": {"every": 0}})
OFF = {"lockstep": False}
PRIVACY = {"clip": 1.0, "noise": 0.1, "delta": 1e-3, "seed": 1}


class Many(Altered):
    client_sizes = SIZES


def net(forward, **layers):
    return Many(lambda: Net(forward, layer=nn.Linear(4, 3), **layers))


def chosen(run):
    manifest = max((run.out / "checkpoints").glob("round-*/manifest.json"))
    return json.loads(manifest.read_text())["progress"]["chosen_width"]


@pytest.fixture
def stacks(monkeypatch):
    """The number of clients in each stack that has trained to its end."""
    seen = []
    train_rows = trainer.LockstepTrainer._train_rows

    def noting(self, rows, *others):
        trained = train_rows(self, rows, *others)
        seen.append(len(rows))
        return trained

    monkeypatch.setattr(trainer.LockstepTrainer, "_train_rows", noting)
    return seen


@pytest.fixture(autouse=True)
def no_nagging(caplog):
    yield
    said = [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.INFO]
    assert not [text for text in said if "lockstep" in text or "one by one" in text]


def with_dropout():
    images = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 5, 2, padding=1), nn.Dropout2d(0.3), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*images, nn.Linear(45, 8), nn.Dropout(inplace=True), nn.Dropout(0), nn.Linear(8, 3))


BATCHED = {
    "dropout": {"task": Many(with_dropout)},
    "dropout_in_one_step": {"task": Many(with_dropout), "client": {"batch_size": 8}},
    "dropout_with_adam": {"task": Many(with_dropout), "client": {"optimizer": {"name": "adam", "eps": 1e-3}}},
    "fedavg": {},
    "one_step": {"client": {"batch_size": 8}},
    "adam": {"client": {"optimizer": {"name": "adam", "lr": 0.01}, "state": "keep"}},
    "scaffold": {"algorithm": "scaffold"},
    "fedper": {"client": {"local": "2.*"}},
    "median": {"server": {"aggregate": "median"}},
    "privacy": {"privacy": PRIVACY},
    "skipping": {"round": {"on_error": "skip"}},
    "batch_norm": {"task": Many(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))},
    "augmented": {"task": Many(clients=lambda: {f"c{at}": Augmented(at, 8) for at in range(16)})},
}


@pytest.mark.parametrize("name", BATCHED)
def test_it_batches_and_changes_only_the_last_bits(train, stacks, name):
    job = merged(JOB, BATCHED[name])
    plain = train(job, client=OFF)
    assert not stacks
    run = train(job)
    assert sum(stacks) >= 2 * 16
    assert chosen(run) == 64
    torch.testing.assert_close(weights(run.out), weights(plain.out), atol=2e-5, rtol=0)


def test_each_site_decides_for_itself_under_masks(train, stacks):
    job = merged(JOB, {"server": {"aggregate": "secure"}, "rounds": 1})
    torch.testing.assert_close(weights(train(job).out), weights(train(job, client=OFF).out), atol=1e-5, rtol=0)
    assert stacks


class WarmingUp(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * min(1, self.calls / 1000 + 0.5)


class Decaying(Many):
    """Its penalty changes a gradient by far less than the trial allows for rounding."""

    def model(self):
        model = super().model()
        self.penalised = list(model.parameters())
        return model

    def loss(self, output, target):
        return functional.cross_entropy(output, target) + 1e-6 * sum(one.square().sum() for one in self.penalised)


def hooking(model, x):
    output = model.layer(x)
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return output


def with_forward_hook():
    layer = nn.Linear(4, 3)
    layer.register_forward_hook(lambda *_: None)
    return layer


def over_padded_bags(model, x):
    return functional.embedding_bag((x > 0).long(), model.layer.weight[:2, :3])


class Uploading(fedloom.Algorithm):
    def upload(self, client):
        changes = super().upload(client)
        changes["parameters"].mul_(client.model.parameters[0].grad.norm())
        return changes


PLAINLY = {
    "small_cohort": {"clients_per_round": 15},
    "small_groups": {"cluster": {"group_size": 4}},
    "timeout": {"round": {"timeout": 60}},
    "buffered": {"asynchronous": {"buffer": 16}},
    "accumulate": {"client": {"accumulate": 2}},
    "ditto": {"algorithm": "ditto"},
    "own_upload": {"algorithm": Uploading},
    "large": {"task": {"hidden": 40_000}, "rounds": 1},
    "unequal": {"task": {"sizes": list(range(1, 21))}, "client": {"batch_size": 32}},
    "noise_beside_dropout": {"task": net(lambda m, x: m.layer(functional.dropout(x) + torch.randn_like(x)))},
    "numpy": {"task": net(lambda m, x: m.layer(x) * np.random.rand())},
    "random_loss": {"task": Many(loss=lambda *pair: functional.cross_entropy(*pair) * random.random())},
    "counter": {"task": Many(WarmingUp)},
    "branch": {"task": net(lambda m, x: m.layer(x if x.sum() > 0 else -x))},
    "alias": {"task": Many(Aliased)},
    "faint_alias": {"task": Decaying()},
    "hook_in_a_pass": {"task": net(hooking)},
    "hook": {"task": Many(with_forward_hook)},
    "slow_under_vmap": {"task": net(over_padded_bags)},
}


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", PLAINLY)
def test_the_rest_trains_exactly_as_without_it(train, stacks, name):
    job = merged(JOB, PLAINLY[name])
    run, plain = train(job), train(job, client=OFF)
    assert chosen(run) == 1 and not stacks
    assert bits(run.out) == bits(plain.out)


SEEN = []


def noting_loss(output, target):
    SEEN.append(target)
    return functional.cross_entropy(output, target)


def test_a_loss_that_fills_a_global_list_sees_each_batch_and_no_trial(train):
    counts = []
    for client in ({}, OFF):
        SEEN.clear()
        train(JOB, task=Many(loss=noting_loss), client=client)
        counts.append([target.tolist() for target in SEEN])
    assert counts[0] == counts[1]


def test_a_draw_that_the_trial_did_not_meet_is_still_the_clients_own(train, stacks):
    task = net(lambda m, x: m.layer(x + torch.randn(4) if len(x) == 1 else x))
    run = train(JOB, task=task)
    assert chosen(run) == 64 and stacks == [10, 10]  # the other group has the short batch
    torch.testing.assert_close(weights(run.out), weights(train(JOB, task=task, client=OFF).out), atol=2e-5, rtol=0)


def mislabelled(bad):
    clients = {f"c{at:02}": TensorDataset(*make_data(at, 8)) for at in range(20)}
    clients[bad].tensors[1].fill_(7)
    return Many(clients=lambda: clients)


@pytest.mark.parametrize("bad", ["c00", "c01", "c11"])
def test_a_faulty_client_is_named_or_skipped(train, bad):
    with pytest.raises(fedloom.InputError, match=f"the client '{bad}' in round 1.*Labels must run from 0"):
        train(JOB, task=mislabelled(bad))
    assert train(JOB, task=mislabelled(bad), round={"on_error": "skip"}).history[-1]["clients"] == 19


def test_under_privacy_no_clients_values_enter_the_trial(train, stacks, monkeypatch):
    monkeypatch.setattr(rehearsal, "first_batches", None)
    run = train(JOB, task=mislabelled("c00"), privacy=PRIVACY, round={"on_error": "skip"})
    assert chosen(run) == 64 and stacks == [10, 10]


@pytest.mark.parametrize("task", [Many(Aliased), net(lambda m, x: m.layer(functional.dropout(x)))])
def test_under_privacy_a_model_that_batches_wrongly_is_found_all_the_same(train, stacks, task):
    job = merged(JOB, {"task": task, "privacy": PRIVACY})
    assert bits(train(job).out) == bits(train(job, client=OFF).out)
    assert not stacks


@pytest.mark.parametrize(("clients", "groups"), [(16, [8] * 2), (130, [33, 33, 32, 32]), (640, [64] * 10)])
def test_groups_follow_from_the_cohort(train, stacks, clients, groups):
    train(JOB, task={"sizes": [4] * clients}, rounds=1)
    assert stacks == groups


@pytest.mark.parametrize(("sizes", "width"), [([8] * 100, 11), ([5, 6, 7, 9, 10, 11] * 17, 15)])
def test_a_heavier_model_gets_more_groups_while_its_clients_share_their_passes(train, stacks, sizes, width):
    assert chosen(train(JOB, task={"sizes": sizes, "hidden": 4000}, rounds=1)) == width
    assert sum(stacks) == len(sizes) and len(stacks) >= 8


def test_same_bits_for_any_number_of_workers(train):
    alone, apart = (train(JOB, cluster={"workers": workers}) for workers in (0, 2))
    assert chosen(apart) == 64
    assert bits(apart.out) == bits(alone.out)
    assert results(apart.out) == results(alone.out)


@pytest.mark.parametrize("plain_key", [{"round": {"timeout": 60}}, {"cluster": {"loader_workers": 1}}])
def test_a_resumed_run_keeps_its_choice(train, plain_key):
    batched, plain = bits(train(JOB).out), bits(train(JOB, client=OFF).out)
    assert batched != plain
    assert bits(train(JOB, out=train(JOB, rounds=1).out, **plain_key).out) == batched
    assert bits(train(JOB, out=train(JOB, rounds=1, **plain_key).out).out) == plain


@pytest.mark.parametrize(("found", "width"), [([64, 20], 20), ([64, 1], 1), ([0, 64], 64), ([0, 0], 1)])
def test_the_narrowest_site_decides_and_a_small_one_has_no_say(found, width):
    for order in (found, found[::-1]):
        plan = Plan(Job(task="x", rounds=1), fedloom.Algorithm(), None)
        plan.choose_width(order)
        plan.choose_width([7])  # a later word changes nothing
        assert plan.chosen_width == width
