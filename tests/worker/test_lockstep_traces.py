"""Batched passes that are recorded once, and then replayed or compiled."""

import cProfile
import itertools
import logging
import random
import sys
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedloom
from fedloom.model import torch_private
from fedloom.model.recording import Recorder, Recording
from fedloom.worker.trainers.lockstep import traces
from support.jobs import PLAIN, bits, merged, results, weights
from support.odd_models import Recall
from support.tasks import Plain, accuracy, make_data
from support.zoo import Altered, Net

SIZES = [12, 12, 9, 8, 16, 10]
JOB = merged(PLAIN, {"task": {"sizes": SIZES}, "client": {"batch_size": 4, "lockstep": True}, "eval": {"every": 0}})


class Few(Altered):
    client_sizes = SIZES


def net(forward):
    return Few(lambda: Net(forward, layer=nn.Linear(4, 3)))


@pytest.fixture
def replays(monkeypatch):
    """For each replay outside a trial, whether it took the right branch."""
    seen = []
    fits = Recording.fits

    def noting(recording, inputs):
        found = fits(recording, inputs)
        if sys._getframe(1).f_code.co_name == "run":
            seen.append(found)
        return found

    monkeypatch.setattr(Recording, "fits", noting)
    return seen


def with_some_ignored_labels():
    clients = {f"c{at}": TensorDataset(*make_data(at, 16)) for at in range(3)}
    clients["c1"].tensors[1][:2] = -100
    return clients


class Observing(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("largest", torch.ones(()))

    def forward(self, x):
        self.largest = torch.maximum(self.largest, x.max())
        return super().forward(x / self.largest)


def coloured(model, x):
    images = x.view(-1, 1, 2, 2) * torch.tensor([1.0, -2, 3]).view(3, 1, 1).add_(1)
    return model.layer(functional.max_pool2d(model.first(images), 3).flatten(1))


def with_unused_layer():
    return Net(lambda m, x: m.layer(x), layer=nn.Linear(4, 3), idle=nn.Linear(4, 3))


def querying(model, x):
    """One weight is used twice as a layer's, and each is another layer's input."""
    return (
        model.layer(model.first(model.first(x)))
        + x @ model.layer(model.first.weight) @ model.first(model.layer.weight)[:, :3]
    )


MOMENTUM = {"name": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
TRACED = {
    "schedule": {"client": {"optimizer": {"name": "adam", "lr": 0.01}, "schedule": "cosine", "clip": 0.5}},
    "momentum": {"client": {"optimizer": MOMENTUM, "schedule": "cosine", "clip": 0.5}, "algorithm": "fedprox"},
    "another_sgd": {"rounds": 3, "client": {"switch": {"round": 2, "optimizer": MOMENTUM}}},
    "unused": {"task": Few(with_unused_layer), "algorithm": "scaffold"},
    "weights_as_inputs": {"task": Few(lambda: Net(querying, first=nn.Linear(4, 4), layer=nn.Linear(4, 3)))},
    "scaffold": {"algorithm": "scaffold", "client": {"local": "2.bias"}},
    "batch_norm": {"task": Few(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))},
    "assigned_buffer": {"task": Few(Observing)},
    "frozen": {"task": Few(lambda: nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)))},
    "colours": {"task": Few(lambda: Net(coloured, layer=nn.Linear(4, 3), first=nn.Conv2d(3, 4, 2, padding=1)))},
    "ignored_labels": {"task": Few(clients=with_some_ignored_labels)},
    "metrics_apart": {"task": Few(metrics=lambda: {"recall": Recall(), "accuracy": accuracy})},
}


@pytest.mark.parametrize("name", TRACED)
def test_replays_give_the_bits_of_new_recordings_and_the_plain_result(train, replays, monkeypatch, name):
    job = merged(JOB, TRACED[name])
    run, plain = train(job), train(job, client={"lockstep": False})
    assert sum(replays) >= 3
    assert all(replays) == (name != "ignored_labels")
    torch.testing.assert_close(weights(run.out), weights(plain.out), atol=2e-5, rtol=0)
    assert run.history[-1]["train"] == pytest.approx(plain.history[-1]["train"], abs=2e-5)

    replays.clear()
    monkeypatch.setattr(traces.Traces, "_keep", lambda *_: None)
    forgetful = train(job)
    assert not replays
    assert (bits(forgetful.out), results(forgetful.out)) == (bits(run.out), results(run.out))


def dropping():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3))


@pytest.mark.parametrize("optimizer", [{"name": "sgd", "lr": 0.05}, {"name": "adam", "eps": 1e-2}])
def test_a_long_run_replays_its_short_batches_too_and_resumes_exactly(train, replays, optimizer):
    task = type("Uneven", (Altered,), {"client_sizes": [12, 13, 14, 15] * 4 + [17, 9]})(dropping)
    job = merged(JOB, {"task": task, "client": {"lockstep": "auto", "optimizer": optimizer}, "rounds": 6})
    begun = train(job, rounds=5)
    replays.clear()
    run = train(job)
    assert len(replays) > 6 * 2 * 3 + 4  # each round has two groups, and each of those about three full steps
    assert bits(train(job, out=begun.out).out) == bits(run.out)
    torch.testing.assert_close(weights(run.out), weights(train(job, client={"lockstep": False}).out), atol=1e-4, rtol=0)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def printing(model, x):
    print("a pass")
    return model.layer(x)


def logged(model, x):
    logging.getLogger("mine").debug("a pass")
    return model.layer(x)


COUNTER = itertools.count()
UNTRACED = {
    "calls print": {"task": net(printing)},
    "calls logging": {"task": net(logged)},
    "calls time": {"task": net(lambda m, x: m.layer(x) * (time.time() > 0))},
    "calls next": {"task": net(lambda m, x: m.layer(x) * (next(COUNTER) >= 0))},
    "changes Python objects": {"task": Few(lambda: Counting(4, 3))},
    "changes its batch": {"task": net(lambda m, x: m.layer(x.mul_(2)))},
    "draws random numbers, as": {"task": net(lambda m, x: m.layer(functional.dropout(x)))},
    "draws random numbers": {"task": net(lambda m, x: m.layer(x) * random.random())},
    "not built in": {"algorithm": type("Own", (fedloom.Algorithm,), {})},
}


@pytest.mark.parametrize("reason", UNTRACED)
def test_a_pass_with_other_effects_runs_as_if_nothing_were_traced(train, replays, monkeypatch, caplog, reason):
    job = merged(JOB, UNTRACED[reason])
    with caplog.at_level(logging.DEBUG, "fedloom"):
        monkeypatch.setattr(traces.log, "debug", traces.log.warning)
        run = train(job)
    assert reason in caplog.text and not replays
    monkeypatch.setattr(traces.Traces, "covers", lambda *_: False)
    assert bits(train(job).out) == bits(run.out)


SETTINGS = {"scale": 1.0}


class Annealed(dict):
    """Each time that a client's data is asked for, the model's scale changes."""

    def __getitem__(self, client):
        SETTINGS["scale"] *= 0.95
        return super().__getitem__(client)


def test_a_value_that_changes_between_stacks_is_read_anew(train, replays, monkeypatch):
    def trained():
        SETTINGS["scale"] = 1.0
        task = net(lambda m, x: m.layer(x * SETTINGS["scale"]))
        task.clients = lambda: Annealed(Plain(SIZES).clients())
        return weights(train(JOB, task=task, rounds=3).out)

    replayed = trained()
    assert any(replays)
    monkeypatch.setattr(traces.Traces, "covers", lambda *_: False)
    torch.testing.assert_close(replayed, trained(), atol=1e-6, rtol=0)


def test_the_trial_finds_a_recording_that_misses_an_input(train, replays, monkeypatch):
    class Blind(Recorder):
        def __init__(self, inputs):
            self.first = inputs[0].clone()
            super().__init__(inputs)

        def finish(self, result):
            recording = super().finish(result)
            return recording._replace(kernels=lambda _, *others: recording.kernels(self.first, *others))

    monkeypatch.setattr(traces, "Recorder", Blind)
    train(JOB, task=Few())
    assert not replays


def test_a_profiler_goes_on_after_a_recording():
    with cProfile.Profile() as profile:
        with traces.noting_effects() as names:
            time.monotonic()
        time.time()
    assert names == ["monotonic"]
    assert "<built-in method time.time>" in [entry.code for entry in profile.getstats()]


def recorded(function, *inputs) -> tuple[Recording | None, str]:
    with Recorder(inputs) as recorder:
        assert torch_private.kernels_are_watched()
        result = function(*inputs)
    return recorder.finish(result), recorder.obstacle


def test_a_replay_knows_when_the_function_would_branch_otherwise():
    recording, _ = recorded(lambda x: {"y": x * 2 if x.sum() > 0 else -x, "count": 3}, torch.ones(1))
    assert recording.replay([torch.tensor([4.0])]) == {"y": 8, "count": 3}
    assert recording.fits([torch.tensor([4.0])]) and not recording.fits([torch.tensor([-4.0])])


def test_a_replay_knows_that_before_it_changes_its_state():
    def step(x, total):
        sign = x.clone()
        sign[:1].neg_()
        total.add_(x if sign.sum() > 0 else 100 * x)

    x, total = torch.ones(1), torch.zeros(1)
    with Recorder([x], [total]) as recorder:
        step(x, total)
    recording = recorder.finish(None)
    assert recording.changed == [1]
    assert not recording.fits([-x, total]) and recording.fits([2 * x, total]) and total == 100
    recording.replay([2 * x, total])
    assert total == 300

    with Recorder([x], [total]) as recorder:
        bool(total.add_(x) > 0)
    assert recorder.finish(None) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.to_sparse(),
        lambda x: x.as_strided((1,), (1,), 1),
        lambda x: x + torch.rand(2, generator=torch.Generator()),
    ],
)
def test_what_follows_from_values_is_not_recorded(function):
    recording, obstacle = recorded(function, torch.ones(2))
    assert recording is None and "cannot be recorded" in obstacle


def test_compiled_steps_give_the_plain_result_and_resume_exactly(train, monkeypatch):
    shapes = []
    compile_kernels = torch_private.compile_kernels

    def noting(kernels, arguments, options, changed):
        assert options["cpp.threads"] == 1
        shapes.append(arguments[0].shape)
        return compile_kernels(kernels, arguments, options, changed)

    monkeypatch.setattr(torch_private, "compile_kernels", noting)
    task = type("Sixteen", (Altered,), {"client_sizes": [8, 9] * 8})(dropping)
    client = {"lockstep": "auto", "optimizer": MOMENTUM, "schedule": {"name": "cosine", "rounds": 3}, "clip": 0.5}
    job = merged(JOB, {"task": task, "algorithm": "scaffold", "client": client})
    run = train(job, client={"compile": True})
    assert shapes == [(8, 4, 4)]  # once, whatever the rate
    plain = train(job, client={"lockstep": False})
    torch.testing.assert_close(weights(run.out), weights(plain.out), atol=2e-5, rtol=0)
    begun = train(job, client={"compile": True}, rounds=1)
    assert bits(train(job, client={"compile": True}, out=begun.out).out) == bits(run.out)


def test_a_compiler_that_fails_ends_the_run(train, monkeypatch):
    def failing(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch_private, "compile_kernels", failing)
    with pytest.raises(fedloom.InputError, match=r"cannot compile a batched pass.*such as g\+\+"):
        train(JOB, task=Few(), client={"compile": True}, round={"on_error": "skip"})
