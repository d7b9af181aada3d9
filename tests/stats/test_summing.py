"""What a site withholds, and what the master makes of the rest."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedloom.errors import InputError
from fedloom.stats.pooling import Pooler, fits
from fedloom.stats.rows import Outline, Rows
from fedloom.stats.summing import sum_up
from fedloom.stats.sums import Sums

NUMBERS, GAP = Outline(None, {"x": ()}), math.nan


def summed(cells, least=10, outline=NUMBERS):
    sums = sum_up(Rows(len(cells), None, np.array([cells], np.float32)), 1, outline, least)
    return Sums.model_validate_json(sums.model_dump_json())


def pooled(*sites, least=10, outline=NUMBERS):
    sums = [summed(cells, least, outline) for cells in sites]
    return Pooler(sums, outline).figures(sums)["columns"]["x"]


@pytest.mark.parametrize(
    ("sizes", "counts", "withheld"),
    [
        ([10, 0, 30], [10, 0, 30], 0),
        ([9, 0, 30], [None, None, None], 39),  # the total would give the 9 away
        ([1, 12, 30], [None, None, 30], 13),
        ([5, 5, 30], [None, None, 30], 10),
    ],
)
def test_small_classes_are_withheld(sizes, counts, withheld):
    outline = Outline(["a", "b", "c"])
    sums = sum_up(Rows(sum(sizes), np.repeat(range(3), sizes)), 1, outline, 10)
    found = Pooler([sums], outline).figures([sums])["classes"]
    assert found == {"counts": dict(zip("abc", counts, strict=True)), "withheld": withheld}


def test_too_few_examples_give_nothing():
    with pytest.raises(InputError, match="fewer than 10 examples"):
        summed([1] * 9)


def test_a_few_gaps_hide_with_a_category_and_pooled_counts_leave_both_out():
    outline = Outline(None, {"x": ["a", "b"]})
    few = [0] * 30 + [1] * 11 + [GAP] * 2
    assert pooled(few, outline=outline) == {
        "gaps": None,
        "gaps_withheld": 1,
        "categories": {"counts": {"a": 30, "b": None}, "withheld": 13},
    }
    assert pooled(few, [1] * 15 + [GAP] * 10, outline=outline) == {
        "gaps": 10,
        "gaps_withheld": 1,
        "categories": {"counts": {"a": 30, "b": 15}, "withheld": 13},
    }


@pytest.mark.parametrize(
    "cells",
    [
        [*range(9), *[GAP] * 50],
        [0] * 43 + [1] * 5,
        [0] * 40 + [1] * 40 + [2] * 3,
        [0] * 90 + [17, 250, 3, 41, 8],
    ],
)
def test_no_mean_tells_of_a_few(cells):
    found = pooled(cells)
    assert (found["mean"], found["deviation"], found["mean_withheld"]) == (None, None, 1)
    assert found["histogram"]["counts"] == [None]


def test_a_histogram_is_withheld_where_the_mean_would_complete_it():
    cells = [0] * 50 + [1] * 30 + [2] * 20 + [3] * 4
    found = pooled(cells)
    assert (found["mean"], found["histogram"]) == (82 / 104, {"edges": [], "counts": [None], "withheld": 104})


def test_a_mean_does_not_tell_how_few_the_gaps_are():
    values = np.random.default_rng(0).integers(100, 200, 300).tolist()
    one, two = (summed(values[gaps:] + [GAP] * gaps).columns["x"] for gaps in (1, 2))
    assert one.gaps is None and one.moments == two.moments and one.moments.count == 300
    assert one.moments.total / 300 == pytest.approx(np.mean(values), abs=0.5)


def test_an_outlier_has_no_bin_and_sets_no_edge():
    values = np.random.default_rng(0).normal(50, 10, 5000).tolist()
    assert max(edge for edge, _ in summed([*values, 130]).columns["x"].counts.shown) < 85
    assert max(pooled([*values, 130])["histogram"]["edges"]) < 90


CELLS = st.lists(
    st.tuples(st.just(GAP) | st.integers(-3, 3) | st.floats(width=32, allow_infinity=False), st.integers(1, 14)),
    min_size=1,
    max_size=25,
).map(lambda pairs: [value for value, repeats in pairs for _ in range(repeats)])


@settings(max_examples=200)
@given(CELLS.filter(lambda cells: len(cells) >= 5))
def test_every_example_is_in_one_count_and_no_count_is_small(cells):
    column = summed(cells, 5).columns["x"]
    counts = [column.gaps or 0, column.counts.withheld, *(count for _, count in column.counts.shown)]
    assert sum(counts) == len(cells) and not any(0 < count < 5 for count in counts)
    assert not column.moments or column.moments.count in (len(cells), len(cells) - (column.gaps or 0))
    json.dumps(pooled(cells, least=5), allow_nan=False)


@settings(max_examples=200)
@given(st.lists(CELLS, min_size=1, max_size=3))
def test_pooled_sums_agree_with_numpy_on_the_pooled_rows(sites):
    found, cells = pooled(*sites, least=1), np.concatenate(sites).astype(np.float32).astype(float)
    values = cells[~np.isnan(cells)]
    assert found["gaps"] == len(cells) - len(values)
    edges, counts = found["histogram"]["edges"], found["histogram"]["counts"]
    assert len(edges) <= 20 and counts == np.histogram(values, [-np.inf, *edges, np.inf])[0].tolist()
    if len(values):
        expected = pytest.approx((values.mean(), values.std()), abs=1e-12 * abs(values).max())
        assert (found["mean"], found["deviation"]) == expected


def test_large_close_numbers_keep_their_deviation():
    assert pooled([2.0**40] * 999, [2.0**40 + 2**17], least=1)["deviation"] == pytest.approx(2**17 * 999**0.5 / 1000)


@pytest.mark.parametrize("outline", [Outline(None, {"y": ()}), Outline(None, {"x": ["a", "b"]})])
def test_sums_of_another_task_do_not_fit(outline):
    sums = summed(list(range(100)))
    assert fits(sums, NUMBERS) and not fits(sums, outline)
