import pytest
import torch

from fedloom.aggregation import int8
from support.jobs import PLAIN
from support.reference import flat


def round_trip(delta, seed):
    stage = int8.Int8(None)
    return stage.decode(stage.encode({"parameters": delta}, seed))["parameters"]


@pytest.mark.parametrize("size", [1, 255, 256, 1300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_value_is_within_one_level_of_its_block(monkeypatch, size, dtype):
    monkeypatch.setattr(int8, "_BLOCKS_AT_ONCE", 2)
    delta = torch.randn(size, dtype=dtype, generator=torch.Generator().manual_seed(0))
    delta[256:512] *= 1e-6
    delta[512:768] = 0
    decoded = round_trip(delta, 0)
    assert decoded.dtype == dtype
    for block, result in zip(delta.split(256), decoded.split(256), strict=True):
        assert (result - block).abs().max() <= block.abs().max() / 127 * 1.0001


def test_rounding_is_seeded_and_unbiased():
    delta = torch.tensor([127.0, 0.25, -0.25, 3.9])
    assert torch.equal(round_trip(delta.repeat(50), 1), round_trip(delta.repeat(50), 1))
    assert not torch.equal(round_trip(delta.repeat(50), 1), round_trip(delta.repeat(50), 2))
    torch.testing.assert_close(round_trip(delta.repeat(40_000), 0).view(-1, 4).mean(0), delta, atol=0.01, rtol=0)


def test_a_run_uploads_a_quarter_and_ends_nearby(train):
    exact, small = (train(PLAIN, task={"hidden": 500}, compression=kind) for kind in (None, "int8"))
    assert exact.history[1]["bytes_up"] / small.history[1]["bytes_up"] > 3.9
    assert 0 < (flat(exact.model) - flat(small.model)).abs().max() < 2e-3
