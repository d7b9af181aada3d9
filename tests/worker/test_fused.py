"""The pass that takes a client's delta, adds it to the mean and reloads the global model, all at once."""

import pytest

import fedloom
from fedloom.aggregation import sums
from fedloom.worker import executor
from support.jobs import PLAIN, bits, merged, results
from support.odd_models import Odd


class Unfused(fedloom.Algorithm):
    def upload(self, client):
        return super().upload(client)


@pytest.fixture
def fused_clients(monkeypatch):
    """The ids of the clients that the fused pass has added, in their order."""
    ids = []
    add_difference = executor.GroupSum.add_difference

    def watched(self, client, *tensors):
        ids.append(client.id)
        return add_difference(self, client, *tensors)

    monkeypatch.setattr(executor.GroupSum, "add_difference", watched)
    return ids


@pytest.mark.parametrize(
    ("task", "broken"),
    [(Odd(hidden=100), ()), (Odd("moving"), ()), (Odd(broken=("c00", "c02")), ("c00", "c02"))],
)
def test_the_fused_pass_gives_the_same_bits(train, monkeypatch, fused_clients, task, broken):
    monkeypatch.setattr(sums, "_FUSED", 128)
    job = merged(PLAIN, {"client": {"batch_size": 4}, "cluster": {"group_size": 2}, "eval": {"where": "workers"}})
    plain = train(job, task=task, algorithm=Unfused)
    assert fused_clients == []
    fused = train(job, task=task)
    assert fused_clients == job["rounds"] * [id for id in task.clients() if id not in broken]
    assert bits(fused.out) == bits(plain.out)
    assert results(fused.out) == results(plain.out)
