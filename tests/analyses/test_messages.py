"""What has no estimate gets a message, and never a number."""

import numpy as np
import pytest

import fedloom
from fedloom.launch.stats import local_stats
from fedloom.report.analysis import AnalysisReport
from support.patients import ARMS, COX, KAPLAN_MEIER, patients

TABLE = patients(200)
ROW = np.arange(200)
BINOMIAL = {"name": "glm", "family": "binomial"}
POISSON = {"name": "glm", "family": "poisson"}
GAUSSIAN = {"name": "glm", "family": "gaussian"}
CASES = {
    "complete separation": (BINOMIAL, {"ill": 1 * (TABLE["age"] > 60)}, "separation.* from 'age'"),
    "a marker of the ill alone": (BINOMIAL, {"x": TABLE["ill"] * (ROW % 9 == 0)}, "separation.* from 'x', so"),
    "a marker of zero counts": (POISSON, {"x": (1 - TABLE["ill"]) * (ROW % 9 == 0)}, "separation.* from 'x', so"),
    "a marker of survivors": (COX, {"x": (1 - TABLE["died"]) * (ROW % 4 == 0)}, "separation.* from 'x', so"),
    "the order of deaths": (COX, {"x": TABLE["days"], "died": ROW * 0 + 1}, "separation.* from 'x'"),
    "a sum": (BINOMIAL, {"x": TABLE["age"] / 3 + 1e6 * TABLE["dose"]}, "collinear.*'x' follows from 'age', 'dose'"),
    "a copy": (GAUSSIAN, {"x": TABLE["age"]}, "collinear.*'x' follows from 'age'"),
    "a constant": (POISSON, {"x": ROW * 0 + 0.1}, "collinear.*'x' is constant"),
    "a mark of the client": (COX, {"x": 0.1 * (ROW >= 120) + 0.7}, "'x' is constant within each client"),
    "an exact fit": (GAUSSIAN, {"ill": TABLE["age"] * 0.3 + 1}, "follows exactly"),
    "nobody ill": (BINOMIAL, {"ill": ROW * 0}, "no events"),
    "everybody ill": (BINOMIAL, {"ill": ROW * 0 + 1}, "every row"),
    "no deaths": (COX, {"died": ROW * 0}, "no events"),
    "no deaths on a curve": (KAPLAN_MEIER, {"died": ROW * 0}, "no events"),
    "two deaths": (COX, {"died": 1 * (ROW % 100 == 50)}, "too few events: 2 for 5 parameters"),
    "few complete rows": (BINOMIAL, {"x": np.where(ROW < 9, ROW, np.nan)}, "too few rows: 9 have no gap"),
    "no complete row": (COX, {"x": ROW * np.nan}, "too few rows: 0 have no gap"),
    "no time": (KAPLAN_MEIER, {"days": ROW * np.nan}, "too few rows: 0 have no gap"),
    "an unused category": (BINOMIAL, {"arm": np.array(["b", "c"])[ROW % 2]}, "the value 'a' of 'arm'"),
    "three outcomes": (BINOMIAL, {"ill": ROW % 3}, "List them in task.classes"),
    "a count below 0": (POISSON, {"ill": ROW - 1}, "below 0"),
    "a time below 0": (COX, {"days": ROW - 1}, "a time below 0"),
    "events of 1 and 2": (KAPLAN_MEIER, {"died": TABLE["died"] + 1}, r"as in \{died: \[1, 2\]\}"),
    "groups of numbers": (KAPLAN_MEIER | {"by": "age"}, {}, "whole numbers from 0 to 99"),
    "too fine a grid": (KAPLAN_MEIER | {"step": 1e-9}, {}, "too fine a grid"),
    "a grid that ends too early": (KAPLAN_MEIER | {"step": 1}, {"days": ROW * 50}, "too fine a grid"),
    "an endless step": (KAPLAN_MEIER | {"step": np.inf}, {}, "analysis.step.*finite"),
    "one column in two spellings": (COX | {"event": "Days"}, {}, "name the same column"),
    "an event that is a feature too": (COX | {"event": "X"}, {"x": ROW % 2}, "Spell them alike"),
    "one column twice": (COX | {"event": "days"}, {}, "name the same column"),
}


@pytest.mark.parametrize(("analysis", "columns", "message"), CASES.values(), ids=CASES)
def test_a_message_and_no_number(analyse, tmp_path, analysis, columns, message):
    task = {"features": ["age", "dose", "arm", "x"], "categories": {"arm": ARMS}, "target": "ill"}
    with pytest.raises(fedloom.InputError, match=message):
        analyse(TABLE | {"x": ROW % 7} | columns, analysis, **task)
    assert not [*tmp_path.glob("*/analysis.json"), *tmp_path.glob("*/report.html")]


def test_joining_an_unused_category_with_another_mends_the_fit(analyse):
    table = TABLE | {"arm": np.array(["a", "b"])[ROW % 2]}
    joined = analyse(table, BINOMIAL, features=["arm"], categories={"arm": ["a", ["b", "c"]]}, target="ill").analysis
    first, second = (TABLE["ill"][start::2].mean() for start in (0, 1))
    odds_ratio = second / (1 - second) / (first / (1 - first))
    assert joined["coefficients"]["arm=b | c"]["estimate"] == pytest.approx(np.log(odds_ratio))


def test_a_far_outlier_is_no_separation(analyse):
    task = {"features": ["age"], "target": "ill"}
    usual = analyse({name: column[1:] for name, column in TABLE.items()}, BINOMIAL, **task).analysis
    outlier = {"age": np.where(ROW, TABLE["age"], 999_999), "ill": np.where(ROW, TABLE["ill"], 1)}
    found = analyse(TABLE | outlier, BINOMIAL, **task).analysis
    assert found["coefficients"]["age"] == pytest.approx(usual["coefficients"]["age"], rel=1e-6)


def test_events_may_be_words_and_a_time_on_the_grid_stays_there(analyse):
    table = {"days": [1.1, 1.11, 0, 1.2], "died": ["yes", "no", "yes", "yes"]}
    analysis = {"name": "kaplan_meier", "time": "days", "event": "died", "step": 0.1}
    result = analyse(table, analysis, cuts=[2], target="died", classes=["no", "yes"]).analysis
    curve = result["curves"]["all"]
    assert (curve["time"], curve["at_risk"]) == ([0, 1.1, 1.2], [4, 3, 2])
    assert curve["survival"] == pytest.approx([0.75, 0.5, 0.25]) and result["log_rank"] is None


def test_a_category_of_one_value_is_not_dropped_in_silence(analyse):
    with pytest.raises(fedloom.InputError, match="'arm' has one value"):
        analyse(TABLE, BINOMIAL, features=["age", "arm"], categories={"arm": [ARMS]}, target="ill")


def test_a_grid_may_be_as_long_as_its_limit_says(analyse):
    table = TABLE | {"days": np.where(ROW, TABLE["days"], 8300)}
    curves = analyse(table, KAPLAN_MEIER | {"step": 1}, categories={"arm": ARMS}).analysis["curves"]
    assert max(curve["time"][-1] for curve in curves.values()) == 8300


@pytest.mark.parametrize("analysis", [GAUSSIAN, COX])
def test_a_code_may_stand_for_a_gap_in_the_target_or_the_time(analyse, analysis):
    table = TABLE | {name: np.where(ROW < 4, 9999, TABLE[name]) for name in ("days", "weight")}
    missing = {"weight": [9999], **({"days": [9999]} if analysis is COX else {})}
    run = analyse(table, analysis, features=["age"], target="weight", missing=missing)
    complete = {name: column[4:] for name, column in TABLE.items()}
    expected = analyse(complete, analysis, cuts=(3, 116), features=["age"], target="weight").analysis
    assert run.analysis["left_out"] == 4
    assert run.analysis["coefficients"]["age"] == pytest.approx(expected["coefficients"]["age"])

    outcome = local_stats(run.out / "job.yaml", [])["pooled"]["columns"]["days" if analysis is COX else "weight"]
    assert outcome["gaps"] == 4 and outcome["mean"] < 999


def test_the_ratio_of_a_column_in_the_millions_keeps_its_digits():
    cost = {"estimate": 3e-7, "error": 1.2e-7, "low": 6e-8, "high": 5.4e-7, "p": 0.01}
    report = AnalysisReport({"coefficients": {"cost": cost}}, {"analysis.name": "cox"})
    assert report.coefficients[1][4:6] == ["1.00000030", "1.00000006 to 1.00000054"]
