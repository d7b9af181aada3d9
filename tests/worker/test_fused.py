import pytest

import fedloom
from fedloom.aggregation import mean
from support.jobs import PLAIN, bits, merged, results
from support.odd_models import Odd


class Unfused(fedloom.Algorithm):
    def upload(self, client):
        return super().upload(client)


@pytest.mark.parametrize("task", [Odd(hidden=100), Odd("moving"), Odd(broken=("c00", "c02"))])
def test_the_fused_pass_gives_the_same_bits(train, monkeypatch, task):
    monkeypatch.setattr(mean, "_FUSED", 128)
    job = merged(PLAIN, {"client": {"batch_size": 4}, "cluster": {"group_size": 2}, "eval": {"where": "workers"}})
    fused, plain = train(job, task=task), train(job, task=task, algorithm=Unfused)
    assert bits(fused.out) == bits(plain.out)
    assert results(fused.out) == results(plain.out)
