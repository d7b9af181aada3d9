"""Statistics from secure sums, beside those that a master makes of each site's own."""

from functools import partial

import numpy as np
import pytest

from fedloom.report.baseline import baseline_table
from fedloom.secure.figures import Unmasked, pack
from fedloom.secure.masks import add_upload
from fedloom.secure.messages import Member, Slot, Terms
from fedloom.stats.pooling import REACH, Pooler
from fedloom.stats.rows import Outline, Rows
from fedloom.stats.secure import HISTOGRAMS, STATISTICS, histograms, pooled, statistics
from fedloom.stats.summing import sum_up, sum_up_for_masks

OUTLINE = Outline(["no", "yes"], {"age": (), "time": (), "same": (), "empty": (), "rare": (), "ward": ["a", "b", "c"]})


def rows(size, shift):
    draw, gaps = np.random.default_rng(size), np.full(size, np.nan)
    age = np.where(np.arange(size) % 7, draw.normal(50 + shift, 9, size), np.nan)
    rare = np.where(np.arange(size) < 3, 1.0, gaps) if shift else draw.normal(size=size)
    cells = [age, 1.7e9 + 1000 * draw.normal(size=size), np.full(size, 0.1), gaps, rare, draw.integers(0, 3, size)]
    return Rows(size, draw.integers(0, 2, size), np.array(cells, np.float32))


def summed(everyone, purpose, slots, bins):
    members = [Member(identity="", cohort="0" * 64, tag="0" * 64)] * 3
    terms = Terms(run="", round=0, purpose=purpose, members=members, slots=slots, settled=bins)
    total = np.zeros(terms.head, np.uint32)
    for sums in everyone:
        figures = statistics(sums, OUTLINE) if purpose == STATISTICS else histograms(sums, OUTLINE, terms)
        add_upload(total, terms.head, pack(terms, figures))
    return Unmasked(terms, total)


def test_they_are_the_pooled_figures():
    sites = [rows(40, 0), rows(300, 5), rows(900, -4)]
    everyone = [sum_up(site, 1, OUTLINE, 1) for site in sites]
    add_up = partial(summed, everyone)
    found, expected = pooled(OUTLINE, add_up), Pooler(everyone, OUTLINE).figures(everyone)
    for at, (name, column) in enumerate(found["columns"].items()):
        if histogram := column.pop("histogram", None):
            values = np.concatenate([site.cells[at] for site in sites]).astype(float)
            true = np.histogram(values[~np.isnan(values)], [-np.inf, *histogram["edges"], np.inf])[0]
            counts, theirs = [count or 0 for count in histogram["counts"]], expected["columns"][name].pop("histogram")
            assert len(counts) == len(true) and (counts <= true).all()
            assert sum(counts) + histogram["withheld"] == sum(filter(None, theirs["counts"])) + theirs["withheld"]
            assert histogram["withheld"] == theirs["withheld"]
            for key in ("mean", "deviation"):
                value = expected["columns"][name].pop(key)
                assert column.pop(key) == (value and pytest.approx(value, rel=1e-9))
    assert found == expected


def hospital(ill, well, marked=0, gaps=0):
    """Its column `rare` is 1 in so many rows, and its ward is the last in the same rows."""
    site = rows(ill + well, 0)
    site.labels[:] = np.arange(ill + well) < ill
    is_marked = np.arange(ill + well) < marked
    site.cells[4] = is_marked
    site.cells[5] = np.where(is_marked, 2, np.arange(ill + well) % 2)
    site.cells[1, :gaps] = np.nan
    return sum_up_for_masks(site, 1, OUTLINE, 10)


def test_counts_that_are_small_at_each_site_are_whole_in_the_total():
    everyone = [hospital(115, 8, 4, 3), hospital(149, 51, 4, 3), hospital(106, 188, 4, 5)]
    found = pooled(OUTLINE, partial(summed, everyone))
    assert found["classes"] == {"counts": {"no": 247, "yes": 370}, "withheld": 0}
    columns = found["columns"]
    assert (columns["ward"]["categories"]["counts"]["c"], columns["time"]["gaps"]) == (12, 11)
    assert columns["rare"]["mean"] == pytest.approx(12 / 617)
    table = baseline_table([("Pooled", found)], sums_lower_bounds=False)
    assert ["Class: yes", "370 (60.0%)"] in table
    assert ["rare, mean (SD)", f"{12 / 617:.4g} ({np.std(np.arange(617) < 12, ddof=1):.4g})"] in table


def test_counts_that_are_small_in_the_total_are_withheld():
    everyone = [hospital(3, 80, 3, 1), hospital(3, 90, 3, 1), hospital(3, 100, 3, 1)]
    found = pooled(OUTLINE, partial(summed, everyone))
    assert found["classes"]["counts"] == {"no": None, "yes": None}
    columns = found["columns"]
    assert list(columns["ward"]["categories"]["counts"].values()).count(None) == 2
    assert (columns["time"]["gaps"], columns["rare"]["mean"], columns["rare"]["mean_withheld"]) == (None, None, 1)
    assert not any(columns["rare"]["histogram"]["counts"])
    assert min(filter(None, columns["age"]["histogram"]["counts"])) >= 10
    assert ["rare, mean (SD)", "withheld"] in baseline_table([("Pooled", found)], sums_lower_bounds=False)


def test_the_sum_of_squares_has_no_trace_of_the_sites_sizes():
    """Exact, it would be a fraction over the product of the sizes, which a continued fraction finds."""
    everyone = [sum_up(rows(size, 0), 1, OUTLINE, 10) for size in (303, 123, 200)]
    slots = {name: figure.slot for name, figure in statistics(everyone[0], OUTLINE).items()}
    first = summed(everyone, STATISTICS, slots, {})
    for column in ("age", "time", "same", "rare"):
        *_, squares = first.exact(f"moments/{column}")
        assert (squares * 2**60).denominator == 1


def with_ages(deviation):
    site = rows(300, 0)
    site.cells[0] = np.random.default_rng(0).normal(50, deviation, 300)
    return sum_up_for_masks(site, 1, OUTLINE, 10)


def test_bins_that_are_too_fine_for_some_sites_do_not_leave_another_alone_in_the_sum():
    everyone = [with_ages(1), with_ages(16), with_ages(16)]
    slots = {"bins/age": Slot(format="whole", shape=(6 * REACH + 4,))}
    fine = {"age": [48 + 0.5 * at for at in range(9)]}
    assert min(summed(everyone, HISTOGRAMS, slots, fine).wholes("bins/age")) > 1 << 50


def test_an_honest_master_takes_bins_that_fit_the_widest_site():
    everyone = [with_ages(1), with_ages(1), with_ages(16)]
    histogram = pooled(OUTLINE, partial(summed, everyone))["columns"]["age"]["histogram"]
    assert set(np.diff(histogram["edges"])) == {8}
    assert sum(filter(None, histogram["counts"])) + histogram["withheld"] == 900
