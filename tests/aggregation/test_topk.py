import pytest
import torch

from fedloom.aggregation.transforms import topk
from fedloom.config.job import Job

SIZE = 5000
DELTAS = {
    "normal": lambda noise: noise,
    "ties": lambda noise: noise.round(),
    "mostly zero": lambda noise: noise * (noise > 2.5),
    "zero": lambda noise: noise * 0,
    "a misleading sample": lambda noise: noise + 100 * (torch.arange(SIZE) % 11 == 0),
}


def codec(fraction):
    return topk.TopK(Job(task="any", rounds=1, compression={"name": "topk", "fraction": fraction}))


@pytest.mark.parametrize("count", [1, 50, 1000, SIZE])
@pytest.mark.parametrize("kind", DELTAS)
def test_it_takes_the_largest_and_among_equals_the_first(monkeypatch, kind, count):
    monkeypatch.setattr(topk, "_SAMPLE", 500)
    monkeypatch.setattr(topk, "_VALUES_AT_ONCE", 999)
    delta = DELTAS[kind](torch.randn(SIZE, generator=torch.Generator().manual_seed(0)))
    values = delta.tolist()
    assert topk.largest(delta, count).tolist() == sorted(sorted(range(SIZE), key=lambda at: -abs(values[at]))[:count])


def test_the_rest_unpacks_as_zero():
    packed = codec(0.4).pack(torch.tensor([1.0, -5, 2, 0, 3]), 0)
    assert sum(tensor.nbytes for tensor in packed.values()) == 16
    assert codec(0.4).unpack(packed, 5).tolist() == [0, -5, 0, 0, 3]


@pytest.mark.parametrize("places", [[-1, 2], [2, 5], [2, 2], [3, 1]])
def test_places_that_make_no_sense_give_a_delta_that_is_refused(places):
    packed = {"parameters": torch.ones(2), "parameter-places": torch.tensor(places, dtype=torch.int32)}
    assert codec(0.4).unpack(packed, 5).isnan().all()
