import hashlib

import pytest
import torch

from fedloom.aggregation.formats import mismatch
from fedloom.aggregation.transforms import rounding
from fedloom.algorithm import Upload
from fedloom.config.job import Job
from support.jobs import PLAIN
from support.reference import flat

CODECS = {"int8": rounding.Int8, "int4": rounding.Int4}
LEVELS = {"int8": 127, "int4": 7}


def codec(name):
    return CODECS[name](Job(task="any", rounds=1, compression=name))


def round_trip(name, delta, seed):
    packed = codec(name).pack(delta, seed)
    assert mismatch(codec(name).packed(Upload(len(delta), dtype=delta.dtype)), packed) is None
    return codec(name).unpack(packed, len(delta))


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("size", [1, 255, 256, 1301])
@pytest.mark.parametrize(("dtype", "seed", "error"), [(torch.float32, 0, 1), (torch.float64, None, 0.5)])
def test_each_value_is_within_one_level_of_its_block(monkeypatch, name, size, dtype, seed, error):
    monkeypatch.setattr(rounding, "_BLOCKS_AT_ONCE", 2)
    delta = torch.randn(size, dtype=dtype, generator=torch.Generator().manual_seed(0))
    delta[256:512] *= 1e-6
    delta[512:768] = 0
    decoded = round_trip(name, delta, seed)
    assert decoded.dtype == dtype
    for block, result in zip(delta.split(256), decoded.split(256), strict=True):
        assert (result - block).abs().max() <= error * block.abs().max() / LEVELS[name] * 1.0001


@pytest.mark.parametrize("name", CODECS)
def test_rounding_is_seeded_and_unbiased(name):
    delta = torch.tensor([LEVELS[name], 0.25, -0.25, 3.9])
    assert torch.equal(round_trip(name, delta.repeat(50), 1), round_trip(name, delta.repeat(50), 1))
    assert not torch.equal(round_trip(name, delta.repeat(50), 1), round_trip(name, delta.repeat(50), 2))
    mean = round_trip(name, delta.repeat(40_000), 0).view(-1, 4).mean(0)
    torch.testing.assert_close(mean, delta, atol=0.01, rtol=0)


def test_int4_puts_two_codes_in_a_byte():
    packed = codec("int4").pack(torch.tensor([14.0, -14, 2.2, -2.2, 6.1]), None)
    assert packed["parameters"].view(torch.uint8).tolist() == [0x7F, 0x93, 0x10]
    assert codec("int4").unpack(packed, 5).tolist() == [14, -14, 2, -2, 6]


def test_int8_gives_the_bits_of_the_first_release():
    delta = (torch.arange(1000.0) % 97 - 40) / 64
    assert hashlib.sha256(round_trip("int8", delta, 5).numpy()).hexdigest()[:16] == "954fe0aa20a94c37"


@pytest.mark.gpu
@pytest.mark.parametrize("name", CODECS)
def test_a_gpu_unpacks_the_same_bits(name):
    packed = codec(name).pack(torch.randn(1301), None)
    on_gpu = codec(name).unpack({key: tensor.cuda() for key, tensor in packed.items()}, 1301)
    assert torch.equal(on_gpu.cpu(), codec(name).unpack(packed, 1301))


@pytest.mark.parametrize(("name", "smaller", "error"), [("int8", 3.9, 2e-3), ("int4", 7.7, 3e-2)])
def test_a_run_uploads_less_and_ends_nearby(train, name, smaller, error):
    exact, small = (train(PLAIN, task={"hidden": 500}, compression=kind) for kind in (None, name))
    assert exact.history[1]["bytes_up"] / small.history[1]["bytes_up"] > smaller
    assert 0 < (flat(exact.model) - flat(small.model)).abs().max() < error
