"""A person as the unit, against a master that picks the unit and the column."""

import pytest

from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.federation.disclosure import describe
from fedloom.protos import control_pb2 as pb
from support.federation import TABLE, configure, offered
from support.jobs import merged
from support.site_master import Heard, Master

TERMS = {"unit": "person", "clip": 1.0, "noise": 4.0, "delta": 1e-5}
JOB = merged(TABLE, {"task": {"standardize": False, "person": "mrn"}, "privacy": TERMS})
BY_EXAMPLE = {"privacy": {"unit": "example"}, "task": {"person": None}}


def site_with(consortium, persons=32, **policy):
    site = consortium.site("va", **policy)
    rows = [f"P{row % persons},{row % 16},{40 + row % 37},{200 + row},{row % 2}" for row in range(96)]
    (site.folder / "heart.csv").write_text("\n".join(["mrn,ward,age,chol,ill", *rows, ""]))
    return site


def first_round(job, approve=True):
    with Master(job, approve=approve) as master:
        return master.admit().ask()


def test_a_site_counts_and_charges_persons(consortium):
    site = site_with(consortium, approve="builtin", max_epsilon=8, person="MRN")
    job = offered(site, JOB)
    assert job.status(site.settings()).state == "approved"
    result = first_round(job, approve=False)[0]
    assert (result.clients[0].examples, result.epsilon) == (32, epsilon([Steps(0.5, 4.0, 2)], 1e-5))
    shown = describe(job, site.settings())
    assert "of 8 for each person by the column 'mrn'" in shown
    assert "A person is all rows with one value in the column 'mrn'" in shown


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (BY_EXAMPLE, "Set privacy.unit: person"),
        ({"privacy": {"unit": "example"}}, "Set privacy.unit: person"),
        ({"privacy": None}, "Set privacy.unit: person"),
        ({"task": {"person": "ward"}}, "in the column 'mrn'"),
        ({"task": {"person": None}}, "in the column 'mrn'"),
    ],
    ids=str,
)
def test_a_site_that_names_its_persons_takes_no_other_unit(consortium, changes, reason):
    site = site_with(consortium, approve="builtin", person="mrn")
    state, said = offered(site, JOB, **changes).status(site.settings())
    assert state == "refused" and reason in said


@pytest.mark.parametrize("unit", ["person", "example"])
@pytest.mark.parametrize("policy", [{"max_epsilon": 8}, {"require": "example_privacy"}], ids=str)
def test_the_master_cannot_count_a_columns_values_by_calling_them_persons(consortium, policy, unit):
    site = site_with(consortium, approve="builtin", **policy)
    state, said = offered(site, JOB, task={"person": "ward"}, privacy={"unit": unit}).status(site.settings())
    if unit == "example" and "max_epsilon" in policy:
        assert state == "refused" and "a size would count the rows with one value" in said
    else:
        assert state == "pending" and "A person at the site must approve" in said
    assert offered(site, JOB, **BY_EXAMPLE).status(site.settings()).state == "approved"


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ({}, BY_EXAMPLE, "person by the column 'mrn'"),
        ({}, {"task": {"person": "ward"}}, "person by the column 'mrn'"),
        (BY_EXAMPLE, {}, "example"),
    ],
    ids=str,
)
def test_a_budget_is_not_spent_in_two_units(consortium, first, second, kept):
    site = site_with(consortium, max_epsilon=8)
    first_round(offered(site, JOB, **first))
    with pytest.raises(Heard, match=f"the budget of 'heart' is kept for each {kept},"):
        first_round(offered(site, JOB, **second))
    first_round(offered(site, JOB, seed=1, **first))

    configure(site)
    first_round(job := offered(site, JOB, **second))
    assert "holds only if those units are the same" in describe(job, site.settings())


@pytest.mark.parametrize(("persons", "share", "what"), [(9, 0, "upload"), (24, 0.25, "validation figures")])
def test_many_rows_of_few_persons_are_too_few(consortium, persons, share, what):
    site = site_with(consortium, persons)
    with pytest.raises(Heard, match=f"{what} would come from fewer than 10 persons"):
        first_round(offered(site, JOB, task={"validation": share}, eval={"every": 1}))


def test_a_row_of_nobody_is_left_out_and_the_master_is_not_told(consortium, caplog):
    site = site_with(consortium, max_epsilon=8)
    with (site.folder / "heart.csv").open("a") as table:
        table.write(",1,50,200,1\n")
    report = first_round(offered(site, JOB))[0].clients[0]
    assert (report.outcome, report.examples) == (pb.ClientReport.DONE, 32)
    assert "this row has no 'mrn', and is left out" in caplog.text
