"""What lies under the masks: what a master that follows the protocol can read from it, and its fewer bits."""

import itertools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

from fedloom.algorithm import Upload
from fedloom.model.layout import Layout
from fedloom.model.tensors import Recycler
from fedloom.secure.figures import Figure, Misfit, Unmasked, pack
from fedloom.secure.masks import add_upload
from fedloom.secure.messages import Member, Slot, Terms
from fedloom.secure.sampling import sample_within
from fedloom.secure.values import DELTA, LANES, SCALE, Values
from fedloom.secure.words import RUN, write_words
from fedloom.site import Site
from support.jobs import weights

MEMBER = Member(identity="", cohort="0" * 64, tag="0" * 64)


def added(encoders, purpose, slots, values=0, settled=None):
    """The sum as the master has it once the masks are off."""
    members = [MEMBER] * len(encoders)
    terms = Terms(run="", round=1, purpose=purpose, members=members, slots=slots, values=values, settled=settled or {})
    total = np.zeros(terms.head + values, np.uint32)
    for site in encoders:
        add_upload(total, terms.head, site[purpose](terms))
    return Unmasked(terms, total)


def round_of(deltas, sizes, bits=32):
    model = nn.ParameterList([torch.zeros(len(deltas[0]), dtype=deltas[0].dtype)])
    values = Values({"parameters": Upload(len(deltas[0]), dtype=deltas[0].dtype)}, Layout(model), {}, bits)
    parts = zip(deltas, sizes, strict=True)
    return values, [values.encoders({}, {"parameters": delta}, size, Recycler()) for delta, size in parts]


def mean_of(deltas, sizes, bits=32):
    values, sites = round_of(deltas, sizes, bits)
    settled = values.settled_by(added(sites, SCALE, values.scale_slots))
    opened = added(sites, DELTA, values.slots, values.words(settled), settled)
    return values.decode(opened, sum(sizes), Recycler())["parameters"], opened


@pytest.mark.parametrize("changes", [{}, {"client": {"lockstep": True}}])
def test_a_tables_model_holds_the_pooled_moments_and_so_no_sites_size(train, tmp_path, changes):
    """A mean with weights nᵢ would hold Σnᵢ² / Σnᵢ as its count, from which three sizes follow."""
    draw = np.random.default_rng(0)
    ages = []
    for site, size in enumerate((30, 12, 20, 7, 16, 9)):
        ages.append(draw.integers(20, 40 + 10 * site, size))
        (folder := tmp_path / "data" / str(site % 3)).mkdir(parents=True, exist_ok=True)
        (folder / f"{site}.csv").write_text("age,ill\n" + "".join(f"{age},{age % 2}\n" for age in ages[-1]))
    data = [str(tmp_path / "data" / site) for site in "012"]
    task = {"name": "csv", "data": data, "features": ["age"], "target": "ill", "classes": [0, 1], "validation": 0}
    job = {"task": task, "rounds": 2, "server": {"aggregate": "secure"}, "cluster": {"workers": 0, "device": "cpu"}}
    [sums] = [tensor for name, tensor in weights(train(job, **changes).out).items() if name.endswith("sums")]
    pooled = np.concatenate(ages)
    assert sums.flatten().tolist() == [2 * len(pooled), 2 * pooled.sum(), 2 * (pooled**2).sum()]


def test_the_scales_sum_shows_the_largest_exponent_and_else_only_random_bits():
    """The sum of the sites' largest values, added to the sum of a bias, would be twice one site's bias."""

    def bits_of_the_sum(biases):
        values, sites = round_of([torch.tensor([bias]) for bias in biases], [1, 1, 1])
        heads = [added(sites, SCALE, values.scale_slots).head[:1280] for _ in range(200)]
        return np.unpackbits(np.frombuffer(b"".join(heads), np.uint8)).reshape(200, -1).mean(0)

    one_large, all_large = bits_of_the_sum([0.75, -1e-6, 0.0]), bits_of_the_sum([0.51, -0.99, 0.6])
    assert ((one_large == 0) == (all_large == 0)).all()
    for shares in (one_large, all_large):
        assert np.abs(shares[shares > 0] - 0.5).max() < 0.27  # 7.6 deviations
    assert (bits_of_the_sum([1.5, 0.0, 0.0]) > 0).sum() == (one_large > 0).sum() + 40


def test_a_scales_sum_that_an_earlier_release_stored_still_settles_the_scale():
    deltas = [torch.tensor([0.3, -0.1]), torch.tensor([2.0, 0.5]), torch.tensor([-0.7, 0.0])]
    values, sites = round_of(deltas, [1, 1, 1])
    earlier = [{SCALE: lambda terms: pack(terms, {SCALE: Figure("exact", [Fraction(1)])})}] * 3
    settled = values.settled_by(added(earlier, SCALE, {SCALE: Slot(format="exact", shape=(1,))}))
    mean = values.decode(added(sites, DELTA, values.slots, 2, settled), 3, Recycler())["parameters"]
    torch.testing.assert_close(mean, sum(deltas) / 3)


@pytest.mark.parametrize(
    ("bits", "sites", "lanes"), [(32, 3, 1), (8, 3, 3), (4, 3, 5), (8, 15, 2), (4, 15, 4), (4, 16, 3), (8, 300, 1)]
)
def test_no_lane_overflows_and_each_site_keeps_its_bits(bits, sites, lanes):
    """All sites have the largest value, with the same sign, beside neighbours of either sign."""
    size = lanes * RUN + 7 if sites == 3 else 1001
    delta = torch.rand(size, generator=torch.Generator().manual_seed(0)) * 2 - 1
    delta[::3] = delta[::3].sign() * (1 - 2**-24)
    mean, opened = mean_of([delta] * sites, [1] * sites, bits)
    assert opened.terms.values == -(-size // lanes)
    assert (mean - delta).abs().max() <= max(2.0 ** (1 - bits), 2.0**-21)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-20, 1e-3, 1e30])
def test_the_mean_is_that_of_float64_whatever_the_values_size(dtype, size):
    size = 1.0 if dtype == torch.float16 else size
    draw = torch.Generator().manual_seed(1)
    deltas = [(size * torch.randn(1000, generator=draw)).to(dtype) for _ in range(3)]
    sizes = [3, 10**10, 7 * 10**9]
    expected = sum(delta.double() * n for delta, n in zip(deltas, sizes, strict=True)) / sum(sizes)
    error = (mean_of(deltas, sizes)[0] - expected).abs().max()
    assert error < max(2e-8, 2 * torch.finfo(dtype).eps) * expected.abs().max()


def test_a_sum_that_several_threads_decode_is_the_same(monkeypatch):
    layout = Layout(nn.ParameterList([torch.zeros(size) for size in (700, 3, 1297)]))
    values = Values({"parameters": Upload(2000)}, layout, {})
    delta = torch.linspace(-1, 1, 2000)
    sites = [values.encoders({}, {"parameters": delta}, 1, Recycler())] * 3
    settled = values.settled_by(added(sites, SCALE, values.scale_slots))
    monkeypatch.setattr("fedloom.secure.values.threads_for", lambda values: 3)
    mean = values.decode(added(sites, DELTA, values.slots, 2000, settled), 3, Recycler())["parameters"]
    torch.testing.assert_close(mean, delta, rtol=0, atol=2e-7)


def test_in_four_bits_a_small_site_still_counts_for_what_it_is():
    small = torch.full((200_000,), 0.01)
    large = torch.zeros(200_000).index_fill_(0, torch.tensor([0]), 1.0)
    mean, _ = mean_of([large, small, 2 * small], [1, 1, 1], bits=4)
    assert float(mean[1:].mean()) == pytest.approx(0.01, rel=0.05)


def test_a_value_that_stays_the_same_is_rounded_anew_in_each_round():
    words = np.empty((400, 50), np.uint32)
    for round, row in enumerate(words):
        write_words(np.full(50, 0.3, np.float32), 1.0, row, label=str(round))
    assert np.abs(words.mean(0) - 0.3).max() < 0.1


def test_a_site_refuses_fewer_bits_than_the_job_has():
    values, sites = round_of([torch.ones(20)] * 3, [1, 1, 1], bits=8)
    with pytest.raises(Misfit, match="fewer bits"):
        added(sites, DELTA, values.slots, 4, {SCALE: [0.0], LANES: [5.0]})


def test_a_site_without_weight_adds_nothing():
    deltas = [torch.tensor([1.0, 2.0]), torch.tensor([torch.nan, 9.0]), torch.tensor([3.0, -2.0])]
    assert mean_of(deltas, [1, 0, 3])[0].tolist() == [2.5, -1.0]


def sites_of(*sizes):
    return [Site("", [f"{site}-{at}" for at in range(size)], {}) for site, size in enumerate(sizes)]


def test_a_client_of_a_small_site_is_sampled_no_more_often_than_any_other():
    sites = sites_of(5, 8, 27)
    samples = [sample_within(sites, 10, seed) for seed in range(2000)]
    assert all(all(sample.values()) and sum(map(len, sample.values())) == 10 for sample in samples)
    counts = Counter(client for sample in samples for client in itertools.chain(*sample.values()))
    assert len(counts) == 40 and all(abs(count - 500) < 80 for count in counts.values())


def test_a_sample_grows_until_it_has_every_site():
    assert [len(clients) for clients in sample_within(sites_of(2, 6, 40), 3, 0).values()] == [1, 3, 20]
