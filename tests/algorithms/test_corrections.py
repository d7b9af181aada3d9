"""A correction is stated once, with public names, and every trainer applies it."""

import ast
import inspect
from pathlib import Path

import pytest
import torch

import fedloom
from fedloom import algorithms
from fedloom.algorithm import Client, Server
from fedloom.algorithms import FedProx, Scaffold
from fedloom.worker.trainers.client import LocalClient
from support.corrections import ByHand, Momentum
from support.jobs import PLAIN, bits, merged, weights

JOB = merged(PLAIN, {"task": {"sizes": [8, 8, 8, 5]}, "rounds": 3, "client": {"batch_size": 4}})


def assert_alike(one, other):
    torch.testing.assert_close(weights(one.out), weights(other.out), atol=2e-6, rtol=0)


@pytest.mark.parametrize("batch_size", [4, 8])  # with 8, plain clients would share the global weights in lockstep
@pytest.mark.parametrize("lockstep", [False, True])
def test_a_users_correction_equals_the_same_by_hand(train, caplog, lockstep, batch_size):
    job = merged(JOB, {"client": {"batch_size": batch_size}})
    stated = train(job, algorithm=Momentum, client={"lockstep": lockstep})
    assert_alike(stated, train(job, algorithm=ByHand))
    assert bits(stated.out) != bits(train(job, client={"lockstep": lockstep}).out)
    assert "one by one" not in caplog.text


def test_dp_sgd_corrects_the_noisy_gradient(train):
    job = merged(JOB, {"privacy": {"unit": "example", "clip": 1, "noise": 1, "delta": 1e-5}, "rounds": 1})

    class Cancelled(fedloom.Algorithm):
        """It takes one step, and adds that step's noisy gradient back to its delta."""

        def gradient_correction(self, client):
            start = client.message["parameters"]
            return fedloom.Correction(shift=torch.ones_like(start), sums=torch.zeros_like(start))

        def after_corrected_steps(self, client, correction):
            client.scratch["gradient"] = correction.sums

        def upload(self, client):
            changes = super().upload(client)
            assert client.scratch["gradient"].any()
            changes["parameters"].sub_(client.scratch["gradient"], alpha=client.lr)
            return changes

    start = weights(train(JOB, rounds=0).out)
    end = weights(train(job, algorithm=Cancelled, client={"steps": 1}).out)
    torch.testing.assert_close(end, {name: tensor - 0.1 for name, tensor in start.items()})


class PullsBySize(fedloom.Algorithm):
    def gradient_correction(self, client):
        return fedloom.Correction(pull=1 / client.examples)


def test_clients_whose_pulls_differ_train_one_by_one_in_lockstep(train, caplog):
    assert_alike(train(JOB, algorithm=PullsBySize, client={"lockstep": True}), train(JOB, algorithm=PullsBySize))
    assert "one by one, since the algorithm's corrections differ" in caplog.text


class OwnLoop(FedProx):
    def train(self, client):
        for batch in client.batches():
            self.step(client, batch)


class OwnGradient(FedProx):
    def gradient(self, client, batch):
        loss = client.backward(batch)
        self.apply_correction(client)
        return loss


class WithoutPull(FedProx):
    def gradient(self, client, batch):
        return client.backward(batch)


@pytest.mark.parametrize("algorithm", [OwnLoop, OwnGradient])
def test_a_subclass_with_its_own_steps_keeps_the_correction(train, algorithm):
    assert bits(train(JOB, algorithm=algorithm).out) == bits(train(JOB, algorithm="fedprox").out)


def test_a_gradient_that_leaves_the_correction_out_gets_a_warning(train, caplog):
    assert bits(train(JOB, algorithm=WithoutPull).out) == bits(train(JOB).out)
    assert caplog.text.count("WithoutPull has a gradient_correction(), which its own") == 1


class Both(FedProx, Scaffold):
    pass


class PulledScaffold(Scaffold):
    def gradient_correction(self, client):
        return super().gradient_correction(client)._replace(pull=0.01)


def test_two_bases_give_both_corrections(train):
    both = bits(train(JOB, algorithm=Both).out)
    assert both == bits(train(JOB, algorithm=PulledScaffold).out)
    assert both != bits(train(JOB, algorithm="scaffold").out)


@pytest.mark.parametrize(
    ("correction", "said"),
    [
        (None, "gave a NoneType. Return a fedloom.Correction"),
        (fedloom.Correction(pull=torch.ones(2)), "pull is a Tensor. Give it one number"),
        (fedloom.Correction(shift=torch.ones(2, 2)), r"shift has the shape \[2, 2\]. Make it flat with 51 values"),
        (fedloom.Correction(sums=0), "sums is no tensor"),
    ],
)
def test_a_correction_that_does_not_fit_is_refused(train, correction, said):
    class Unfit(fedloom.Algorithm):
        def gradient_correction(self, client):
            return correction

    with pytest.raises(fedloom.InputError, match=said):
        train(JOB, algorithm=Unfit, round={"on_error": "skip"})


def private_names(kind):
    """Of the class's methods and attributes, and of what its methods set on an instance."""
    source = Path(inspect.getfile(kind)).read_text()
    (node,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == kind.__name__)
    names = {*vars(kind), *vars(kind).get("__annotations__", ())}
    names |= {one.attr for one in ast.walk(node) if isinstance(one, ast.Attribute) and isinstance(one.ctx, ast.Store)}
    return {name for name in names if name.startswith("_") and not name.startswith(("__", "_abc", "_is_"))}


def test_built_in_algorithms_use_only_what_a_users_can():
    of_algorithm = private_names(fedloom.Algorithm)
    of_others = private_names(Server) | private_names(Client) | private_names(LocalClient)
    assert "_layout" in of_algorithm and {"_sizes", "_context"} <= of_others
    for path in Path(algorithms.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
                assert is_own or node.attr not in of_algorithm | of_others, (path, node.lineno)
                assert node.attr not in ("secure", "privacy"), (path, node.lineno)
            elif isinstance(node, ast.ClassDef) and path.name != "optimizer_state.py":  # which holds no algorithm
                used = {getattr(one, key, None) for one in ast.walk(node) for key in ("attr", "name", "id")}
                assert not used & of_algorithm, (path, node.name)
            elif isinstance(node, ast.ImportFrom):
                assert not any(alias.name.startswith("_") for alias in node.names), (path, node.lineno)
