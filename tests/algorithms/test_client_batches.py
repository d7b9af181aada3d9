"""What an algorithm gets of a client's data: plain batches, and scores that count no step."""

import pytest
import torch
from torch.nn.functional import cross_entropy

import fedloom
from support.jobs import FRAGILE, PLAIN, bits, merged
from support.reference import assert_weights, flat, gradient, mean, setting


class ByHand(fedloom.Algorithm):
    def gradient(self, client, batch):
        inputs, labels = batch
        client.optimizer.zero_grad()
        cross_entropy(client.model.module(inputs), labels).backward()


class Collecting(fedloom.Algorithm):
    def train(self, client):
        for batch in list(client.batches()):
            self.step(client, batch)


class Looking(fedloom.Algorithm):
    def step(self, client, batch):
        client.counts["seen"] += len(batch[1])
        super().step(client, batch)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("algorithm", [ByHand, Collecting, Looking])
def test_a_batch_is_plain_and_has_all_the_examples_of_its_step(train, algorithm, accumulate):
    job = merged(PLAIN, {"client": {"batch_size": 2, "accumulate": accumulate}})
    run = train(job, algorithm=algorithm)
    assert_weights(run, flat(train(job).model))
    if algorithm is Looking:
        assert run.history[-1]["counts"] == {"seen": 29}


class Doubling(fedloom.Algorithm):
    def __init__(self, in_place: bool):
        self.in_place = in_place

    def gradient(self, client, batch):
        if self.in_place:
            batch[0].mul_(2)
            return client.backward(batch)
        return client.backward([2 * batch[0], batch[1]])


@pytest.mark.parametrize("in_place", [False, True])
def test_backward_takes_a_batch_as_the_algorithm_has_changed_it(train, in_place):
    algorithm = {"name": Doubling, "in_place": in_place}
    run = train(PLAIN, algorithm=algorithm, rounds=1, client={"batch_size": 2, "accumulate": 6})
    model, x, clients = setting()
    gradients = [gradient(model, x, (2 * data.tensors[0], data.tensors[1])) for data in clients.values()]
    assert_weights(run, x - 0.1 * mean(gradients, list(map(len, clients.values()))))


class Comparing(fedloom.Algorithm):
    def train(self, client):
        inputs, labels = client.data.tensors
        outputs = client.model.module(inputs)
        expected = {
            "loss": cross_entropy(outputs, labels).item(),
            "accuracy": (outputs.argmax(1) == labels).float().mean().item(),
        }
        assert client.evaluate() == pytest.approx(expected)
        assert client.evaluate(data=torch.utils.data.Subset(client.data, [1]))["loss"] == pytest.approx(
            cross_entropy(outputs[1], labels[1]).item()
        )
        client.counts["compared"] += 1 + client.steps
        super().train(client)


def test_evaluate_gives_the_tasks_metrics(train):
    assert train(PLAIN, algorithm=Comparing, eval={"batch_size": 2}).history[-1]["counts"] == {"compared": 4}


class Restless(fedloom.Algorithm):
    def gradient(self, client, batch):
        client.evaluate()
        loss = client.backward(batch)
        client.evaluate({"parameters": torch.zeros_like(client.message["parameters"])})
        return loss


def test_evaluate_in_the_middle_of_a_step_changes_no_bit(train):
    job = merged(FRAGILE, {"rounds": 1, "cluster": {"workers": 0}})
    run, plain = train(job, algorithm=Restless), train(job)
    assert bits(run.out) == bits(plain.out)
    assert run.history[-1]["train"] == plain.history[-1]["train"]
