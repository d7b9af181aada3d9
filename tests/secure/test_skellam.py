"""Noise in integers, and what it costs, against SciPy's distributions and `dp-accounting`."""

import math

import dp_accounting
import mpmath
import numpy as np
import pytest
import torch
from scipy import special, stats

from fedloom.config.training import Privacy
from fedloom.dpsgd import accountant
from fedloom.dpsgd.accountant import Steps
from fedloom.errors import InputError
from fedloom.privacy import skellam
from fedloom.privacy.poisson import LARGEST_MEAN, LEAST_MEAN, Poisson, log_probability

KEY = bytes(range(32))


@pytest.mark.parametrize("mean", [LEAST_MEAN, 10**9, LARGEST_MEAN])
def test_a_draws_probability_is_right_at_any_mean(mean):
    distances = np.round(np.linspace(-12, 12, 25) * math.sqrt(mean))
    with mpmath.workdps(50):
        counts = [mean + int(distance) for distance in distances]
        exact = [float(count * mpmath.log(mean) - mean - mpmath.loggamma(count + 1)) for count in counts]
    assert log_probability(distances, mean) == pytest.approx(exact, abs=1e-11, rel=0)


@pytest.mark.parametrize("mean", [LEAST_MEAN, 1500, 5000, 10**5, 10**9, LARGEST_MEAN])
def test_the_hat_lies_above_the_distribution_and_the_shortcut_below_it(mean):
    """Then rejection gives the distribution itself, which no number of draws could show for the tails."""
    poisson = Poisson(mean, KEY)
    u = np.linspace(-0.5, 0.5, 400_001)[1:-1]
    acceptance = poisson.acceptance(u)
    assert 0.98 < acceptance.max() <= 1
    assert not poisson.surely_accepted(u, acceptance).any()


def test_three_shares_add_up_to_one_skellam_draw():
    total = np.zeros(200_000, np.uint32)
    for site in range(3):
        words = np.empty_like(total)
        skellam.ClippedSum(len(total) - 1, 1.0).write(words, 0, LEAST_MEAN, bytes([site]) * 32)
        total += words
    edges = np.arange(-280, 281, 7)
    found = np.bincount(np.searchsorted(edges, total.view(np.int32)))
    below = stats.skellam.cdf(edges, 3 * LEAST_MEAN, 3 * LEAST_MEAN)
    assert stats.chisquare(found, np.diff([0, *below, 1]) * len(total)).pvalue > 0.01


def test_at_the_largest_mean_the_draws_are_normal_and_their_last_bits_even():
    draws = Poisson(LARGEST_MEAN, KEY).distances(100_000)
    assert stats.kstest(draws / math.sqrt(LARGEST_MEAN), "norm").pvalue > 0.01
    assert stats.chisquare(np.bincount(draws % 64)).pvalue > 0.01


@pytest.mark.parametrize(("noise", "scale", "shares"), [(1.0, 7, 3), (4.0, 5, 5), (0.8, 8, 4)])
@pytest.mark.parametrize("order", [2, 3, 8])
def test_the_exact_renyi_divergence_is_just_within_what_is_charged(noise, scale, shares, order):
    variance = 2 * shares * skellam.poisson_mean(noise, scale, 1, shares)
    shift = int(skellam.sensitivity(scale, 1))
    values = np.arange(-int(25 * math.sqrt(variance)), int(25 * math.sqrt(variance)))
    without, with_client = (np.log(special.ive(np.abs(values - by), variance)) for by in (0, shift))
    exact = special.logsumexp(order * with_client + (1 - order) * without) / (order - 1)
    charged = order / (2 * noise**2)
    assert 0.99 * charged < exact <= charged


@pytest.mark.parametrize(("noise", "rounds"), [(1.0, 1), (5.0, 100), (40.0, 30)])
def test_sums_cost_what_gaussian_noise_does_with_no_gain_from_sampling(noise, rounds):
    reference = dp_accounting.rdp.RdpAccountant(orders=range(2, 257))
    reference.compose(dp_accounting.GaussianDpEvent(noise), rounds)
    spent = skellam.epsilon([Steps(0.01, noise, rounds)], 1e-5)
    assert spent == pytest.approx(reference.get_epsilon(1e-5))
    tight = accountant.epsilon([Steps(1.0, noise, rounds)], 1e-5)
    assert tight < spent < 1.12 * tight


def test_derived_noise_spends_the_budget_and_no_more():
    noise = skellam.noise_of(Privacy(clip=1, epsilon=3, rounds=20, delta=1e-5))
    assert 2.99 < skellam.epsilon([Steps(1.0, noise, 20)], 1e-5) <= 3
    with pytest.raises(InputError, match="no noise keeps"):
        skellam.noise_of(Privacy(clip=1, epsilon=1e-6, rounds=1000, delta=1e-9))


def rounded(deltas, scale, vote):
    total = skellam.ClippedSum(len(deltas[0]), 0.3, vote)
    for delta in deltas:
        total.add(delta)
    words = np.empty(len(total.total), np.uint32)
    total.write(words, scale, LEAST_MEAN, KEY)
    return words.view(np.int32).astype(np.float64)


@pytest.mark.parametrize("vote", [0.0, 0.5])
@pytest.mark.parametrize("scale", [0, 4, 24])
def test_no_client_moves_the_rounded_sum_by_more_than_the_sensitivity(scale, vote):
    generator = torch.Generator().manual_seed(0)
    others = list(torch.randn(3, 500, generator=generator))
    direction = torch.randn(500, generator=generator)
    moves = []
    for size in (0.0, 1e-30, 0.01, 1.0, 1e37, math.inf, math.nan):
        moves.append(np.linalg.norm(rounded([*others, size * direction], scale, vote) - rounded(others, scale, vote)))
    assert 2**scale - math.sqrt(501) <= max(moves) <= skellam.sensitivity(scale, 501)
    assert moves[-2:] == [0, 0]


def test_rounding_alone_can_move_the_sum_far_more_than_the_bound():
    """Each value lies just below a half step, and one client takes all of them over it."""
    other = torch.full((100,), 0.3 * 0.499 / 2**3)
    moved = np.linalg.norm(rounded([other, other / 50], 3, 0.0) - rounded([other], 3, 0.0))
    assert 2**3 < moved <= skellam.sensitivity(3, 101)


@pytest.mark.parametrize(
    ("noise", "size", "cohort", "sites"), [(1, 10, 3, 3), (1, 10**9, 10**4, 1000), (900, 10, 9, 5)]
)
def test_the_scale_leaves_room_for_every_client_and_all_the_noise(noise, size, cohort, sites):
    scale = skellam.finest_scale(noise, size, cohort, sites, 3)
    deviation = math.sqrt(2 * sites * skellam.poisson_mean(noise, scale, size, 3))
    assert 2**25 < cohort * 2**scale + 12 * deviation < 2**31
