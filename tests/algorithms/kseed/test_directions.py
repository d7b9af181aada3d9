import hashlib

import numpy as np
import pytest
import torch
from scipy import stats

from fedloom.algorithms.kseed import kernels
from fedloom.algorithms.kseed.directions import Directions

KINDS = ["sign", "gaussian"]


def entries(combination, start, count):
    out = torch.zeros(count)
    kernels.add(out, out, combination, start)
    return out


def direction(kind, j, start=0, count=100_000, seed=0):
    return entries(Directions(seed, kind).combine([j], [1.0]), start, count)


def sign_by_definition(seed, j, i):
    def mix(x):
        x %= 2**32
        x = (x ^ x >> 16) * 0x7FEB352D % 2**32
        x = (x ^ x >> 15) * 0x846CA68B % 2**32
        return x ^ x >> 16

    base = int.from_bytes(hashlib.sha256(f"fedkseed {seed}".encode()).digest()[:4], "little")
    word = mix(i * 0x9E3779B1 ^ mix(base + j // 32) * (2 * (i >> 32) + 1))
    return 1 if word >> j % 32 & 1 else -1


@pytest.mark.parametrize(("seed", "j", "start"), [(0, 0, 0), (1, 37, 2**32 - 70), (2**63, 4095, 7 * 10**10)])
def test_signs_follow_their_definition(seed, j, start):
    expected = [sign_by_definition(seed, j, start + i) for i in range(300)]
    assert direction("sign", j, start, 300, seed).tolist() == expected


def test_the_stored_format_does_not_change():
    assert direction("sign", 0, 0, 8).tolist() == [-1, 1, -1, -1, 1, -1, -1, -1]
    assert direction("sign", 4095, 2**33, 8, seed=7).tolist() == [1, 1, -1, 1, 1, -1, 1, 1]
    assert (direction("gaussian", 0, 0, 4) * 65536).tolist() == [-79993, 1372, -51636, -44573]
    assert (direction("gaussian", 4095, 2**33, 4, seed=7) * 65536).tolist() == [
        -13453,
        -41496,
        -54676,
        -18193,
    ]


@pytest.mark.parametrize(("kind", "digest"), [("sign", "381f927b0fa378bc"), ("gaussian", "bbdc58f6d1e975fa")])
def test_the_bits_of_a_sum_do_not_change(kind, digest):
    scalars = (np.arange(300) % 17 - 8) / 7e5
    values = entries(Directions(3, kind).combine(np.arange(300), scalars), 12345, 5000)
    assert hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16] == digest


def test_gaussian_entries_are_standard_normal():
    z = direction("gaussian", 5, count=1_000_000).double().numpy()
    assert stats.kstest(z, "norm").statistic < 0.002
    assert [z.mean(), z.var(), stats.skew(z), stats.kurtosis(z)] == pytest.approx([0, 1, 0, 0], abs=0.02)
    assert np.abs(z).max() > 4


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_correlates(kind):
    rows = [direction(kind, j) for j in range(70)]
    rows += [direction(kind, 0, seed=seed) for seed in (1, 2, 2**32)]
    rows += [direction(kind, 0, start=lag) for lag in (1, 2, 768, 2**16, 2**31, 2**32)]
    z = torch.stack([*rows, torch.ones(100_000)])
    assert (z @ z.T / 100_000 - torch.eye(len(z))).abs().max() < 5 / 100_000**0.5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e20])
def test_tables_give_the_plain_sum(kind, scale):
    random = np.random.default_rng(0)
    chosen, scalars = random.choice(4096, 100, replace=False), scale * random.normal(size=100)
    plain = sum(a * direction(kind, j, count=500).double() for j, a in zip(chosen, scalars, strict=True))
    tabled = entries(Directions(0, kind).combine(chosen, scalars), 0, 500)
    assert (tabled - plain).abs().max() < 2e-6 * plain.std()


def test_a_sum_whose_terms_all_agree_does_not_overflow():
    scalars = [0.9999 * sign_by_definition(0, j, 0) for j in range(4096)]
    total = entries(Directions(0, "sign").combine(np.arange(4096), scalars), 0, 1)
    assert total.item() == pytest.approx(0.9999 * 4096)


def test_zeros_cost_no_words():
    scalars = np.zeros(4096)
    scalars[[3, 4, 4000]] = 1
    assert len(Directions(0, "sign").combine(np.arange(4096), scalars).keys) == 2


@pytest.mark.parametrize("seeds", [[], [5], range(70)])
def test_a_combination_reaches_a_device_whole_in_one_transfer(seeds, monkeypatch):
    sent = []
    monkeypatch.setattr("fedloom.algorithms.kseed.directions.to_device", lambda data, _: sent.append(data) or data)
    here = Directions(0, "sign").combine(seeds, [0.5] * len(seeds))
    there = here.to(torch.device("cuda"))
    assert len(sent) == 1 and torch.equal(there.keys, here.keys) and torch.equal(there.tables, here.tables)
