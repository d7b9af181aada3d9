"""Each built-in analysis equals statsmodels' or lifelines' on the pooled rows, with and without secure sums."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter, KaplanMeierFitter, datasets
from lifelines.statistics import multivariate_logrank_test
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM

import fedloom
from support.patients import ARMS, patients

both_ways = pytest.mark.parametrize("secure", [False, True], ids=["open", "secure"])
HEART = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]
HEART += ["slope", "ca", "thal", "num"]


def assert_coefficients(result, **expected):
    for key, values in expected.items():
        found = {name: row[key] for name, row in result["coefficients"].items()}
        assert found == pytest.approx(dict(values), rel=1e-6, abs=1e-9 if key == "p" else 0), key


def assert_glm(result, x, y, family):
    """The reference gets columns of one scale, since it would lose digits on the others."""
    scale = x.abs().max()
    x = (x / scale).assign(intercept=1.0)
    scale["intercept"] = 1
    fit = GLM(y, x, getattr(families, family.title())()).fit(tol=1e-13, tol_criterion="params", rtol=1e-11)
    low, high = (fit.conf_int()[side] / scale for side in (0, 1))
    assert_coefficients(result, estimate=fit.params / scale, error=fit.bse / scale, low=low, high=high, p=fit.pvalues)
    assert (result["examples"], result["log_likelihood"]) == (len(y), pytest.approx(fit.llf, rel=1e-9))


def assert_cox(result, table, time, event):
    options = {"precision": 1e-12, "r_precision": 1e-16}
    fit = CoxPHFitter().fit(table, time, event, strata=["client"], fit_options=options)
    assert_coefficients(result, estimate=fit.params_, error=fit.standard_errors_)
    assert (result["examples"], result["log_likelihood"]) == (len(table), pytest.approx(fit.log_likelihood_))


@pytest.mark.parametrize(("family", "target"), [("binomial", "ill"), ("poisson", "visits"), ("gaussian", "weight")])
def test_glm_on_columns_of_any_scale_with_categories_and_gaps(analyse, family, target):
    table = pd.DataFrame(patients(300)).astype({target: float})
    table.loc[[3, 50], "age"] = table.loc[[50, 200], target] = table.loc[[9], "days"] = np.nan
    table.loc[[11], "arm"] = ""
    task = {"features": ["arm", "age", "dose", "stamp"], "categories": {"arm": ARMS}, "target": target}
    analysis = {"name": "glm", "family": family}
    result = analyse(table, analysis, validation=0.3, **task).analysis

    assert list(result["coefficients"]) == ["intercept", "arm=b", "arm=c", "age", "dose", "stamp"]
    assert result["left_out"] == 4
    kept = table.drop([3, 11, 50, 200])
    x = kept[["age", "dose", "stamp"]].assign(**{f"arm={arm}": 1.0 * (kept.arm == arm) for arm in "bc"})
    assert_glm(result, x, kept[target], family)
    assert_glm(analyse(table, analysis, cuts=(1, 2, 150, 299), secure=True, **task).analysis, x, kept[target], family)


def test_an_offset_of_a_billion_spreads_changes_only_the_intercept(analyse):
    table = patients(200)
    task = {"features": ["age"], "target": "ill"}
    ages = table["age"].round()
    near, far = (
        analyse(table | {"age": ages + offset}, {"name": "glm", "family": "binomial"}, secure=True, **task).analysis
        for offset in (0, 1e10)
    )
    assert far["coefficients"]["age"] == pytest.approx(near["coefficients"]["age"], rel=1e-9)


@both_ways
def test_logistic_regression_on_the_heart_hospitals(train, real_data, secure):
    files = sorted((real_data / "heart-disease").glob("processed.*.data"))
    features = ["age", "sex", "trestbps", "chol", "thalach", "exang", "oldpeak"]
    task = {"name": "csv", "data": files, "columns": HEART, "features": features, "target": "num"}
    job = {"task": task | {"classes": [0, [1, 2, 3, 4]]}, "analysis": {"name": "glm", "family": "binomial"}}
    result = train(job, cluster={"workers": 0}, server={"aggregate": "secure" if secure else "mean"}).analysis
    pooled = pd.concat([pd.read_csv(file, names=HEART, na_values="?") for file in files], ignore_index=True)
    kept = pooled.dropna(subset=features)
    assert result["left_out"] == 920 - len(kept) > 0
    assert_glm(result, kept[features], 1.0 * (kept.num > 0), "binomial")


@both_ways
@pytest.mark.parametrize(
    ("load", "time", "event", "features"),
    [
        (datasets.load_rossi, "week", "arrest", ["fin", "age", "race", "wexp", "mar", "paro", "prio"]),
        (datasets.load_lung, "time", "status", ["age", "sex", "ph.ecog", "meal.cal", "wt.loss"]),
    ],
    ids=["rossi", "lung"],
)
def test_cox_with_ties_and_a_stratum_for_each_client(analyse, load, time, event, features, secure):
    table = load()[[*features, time, event]]
    cuts = (1, 40, 150)
    result = analyse(table, {"name": "cox", "time": time, "event": event}, cuts, secure, features=features).analysis
    pooled = table.assign(client=np.searchsorted(cuts, range(len(table)), "right")).dropna()
    assert_cox(result, pooled, time, event)
    assert (result["left_out"], result["events"]) == (len(table) - len(pooled), pooled[event].sum())


@both_ways
def test_cox_on_tcga_brca(train, real_data, tmp_path, secure):
    folder = real_data / "tcga-brca"
    table = pd.read_csv(folder / "brca.csv").merge(pd.read_csv(folder / "train_test_split.csv"))
    table["client"] = table.fold2.str[-1]
    table.to_csv(tmp_path / "brca.csv", index=False)

    def fit(features):
        task = {"name": "csv", "data": str(tmp_path / "brca.csv"), "features": features}
        task["partition"] = {"name": "column", "column": "client"}
        job = {"task": task, "analysis": {"name": "cox", "time": "T", "event": "E"}, "cluster": {"workers": 0}}
        return train(job, server={"aggregate": "secure" if secure else "mean"}).analysis

    few = ["age_at_index", "race_white", "ajcc_pathologic_t_T3", "tumor_stage_stage iiic", "treatment_or_therapy_yes"]
    assert_cox(fit(few), table[[*few, "T", "E", "client"]], "T", "E")
    with pytest.raises(fedloom.InputError, match="the columns are collinear"):
        fit(list(table.columns[1:40]))


@both_ways
@pytest.mark.parametrize(
    ("load", "time", "event", "by", "task"),
    [
        (datasets.load_waltons, "T", "E", "group", {"categories": {"group": ["control", "miR-137"]}}),
        (datasets.load_lung, "time", "status", "ph.ecog", {}),
    ],
    ids=["waltons", "lung"],
)
def test_kaplan_meier_and_the_log_rank_test_on_the_grid(analyse, load, time, event, by, task, secure):
    table = load()[[time, event, by]]
    analysis = {"name": "kaplan_meier", "time": time, "event": event, "by": by, "step": 4}
    result = analyse(table, analysis, secure=secure, **task).analysis
    table = table.dropna().assign(rounded=lambda rows: np.ceil(rows[time] / 4) * 4)

    assert len(result["curves"]) == table[by].nunique()
    for (_, rows), curve in zip(table.groupby(by), result["curves"].values(), strict=True):
        fit = KaplanMeierFitter().fit(rows.rounded, rows[event])
        counts = fit.event_table.iloc[1:]
        assert curve["time"] == list(counts.index)
        assert (curve["at_risk"], curve["events"]) == (list(counts.at_risk), list(counts.observed))
        assert curve["survival"] == pytest.approx(list(fit.survival_function_.iloc[1:, 0]), abs=1e-12)
        band = fit.confidence_interval_.iloc[1:].to_numpy()
        assert np.transpose([curve["low"], curve["high"]]) == pytest.approx(band, abs=1e-9)
        assert curve["median"] == fit.median_survival_time_
    test = multivariate_logrank_test(table.rounded, table[by], table[event])
    expected = {"statistic": test.test_statistic, "degrees_of_freedom": test.degrees_of_freedom, "p": test.p_value}
    assert result["log_rank"] == pytest.approx(expected, rel=1e-7)
