"""Figures that are reported and never steer: named test sets, personal_test and holdout."""

import pytest
from safetensors.torch import load_file

import fedloom
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from fedloom.launch.load import load_program
from fedloom.report.comparison import Comparison
from support.jobs import bits, merged
from support.scored import SCORED, Scored, figures


class OnlyTestData(Scored):
    test_sets = fedloom.Task.test_sets


class WithoutOne(Scored):
    def clients(self):
        return {client: data for client, data in super().clients().items() if client != "c01"}


def named(task, **changes):
    return merged(SCORED, {"task": {"name": f"{__file__}:{task.__name__}"}} | changes)


@pytest.mark.parametrize(
    "changes", [{}, {"eval": {"where": "workers"}}, {"eval": {"where": "workers"}, "server": {"aggregate": "secure"}}]
)
def test_named_sets_stay_apart_from_the_test_data(train, changes):
    run, task = train(SCORED, **changes), Scored()
    sets = task.test_sets()
    expected = {"backdoor": figures(run.model, [sets["backdoor"]]), "wards": figures(run.model, sets["wards"].values())}
    assert run.history[-1]["tests"] == expected
    assert run.history[-1]["test"] == figures(run.model, task.test_data().values())
    assert run.summary["best"] == train(named(OnlyTestData), **changes).summary["best"]


def test_the_report_has_a_curve_of_each_named_set(train):
    run = train(SCORED)
    [record] = Comparison([run.out]).records
    expected = [(line["round"], line["tests"]["backdoor"]["accuracy"]) for line in run.history]
    assert record.series("tests.backdoor.accuracy") == expected


@pytest.mark.parametrize("metric", ["tests.backdoor.accuracy", "holdout.loss", "personal_test.accuracy"])
def test_no_such_figure_may_choose_the_model(train, metric):
    with pytest.raises(fedloom.InputError, match="never chooses a model"):
        train(SCORED, stop={"metric": metric})


@pytest.mark.parametrize(
    ("sets", "message"),
    [([], "gave a list"), ({"a.b": []}, "named 'a.b'"), (dict.fromkeys(map(str, range(33))), "at most 32")],
)
def test_odd_test_sets_are_refused(train, sets, message):
    task = Scored()
    task.test_sets = lambda: sets
    with pytest.raises(fedloom.InputError, match=message):
        train(SCORED | {"task": task})


@pytest.mark.parametrize(
    "changes", [{"algorithm": "ditto"}, {"client": {"local": "2.*"}}, {"eval": {"finetune": {"steps": 2}}}]
)
def test_each_own_model_is_scored_on_its_clients_test_data(train, tmp_path, changes):
    run, task = train(merged(SCORED, {"eval": {"per_client": True}}), **changes), Scored()
    line = run.history[-1]
    found = line["per_client"]["personal_test"]
    assert list(found) == ["c00", "c01", "c02"]
    export(run.out, tmp_path / "own", merge=False, client="c01")
    model = task.model()
    model.load_state_dict(load_file(tmp_path / "own" / "model.safetensors"))
    assert found["c01"] == figures(model, [task.test_data()["c01"]])
    assert line["personal_test"]["loss"] == pytest.approx(sum(one["loss"] for one in found.values()) / 3)


@pytest.mark.parametrize("algorithm", ["ditto", {"name": "ifca", "clusters": 2}])
def test_eval_gives_each_section_as_the_run_did(train, algorithm):
    run = train(SCORED, algorithm=algorithm, eval={"holdout": "c01"})
    found = evaluate(run.out, [])
    for section in ("test", "tests", "holdout", "personal", "personal_test"):
        assert found[section] == run.history[-1][section]


def test_own_models_are_tested_under_masks_too(train):
    job = merged(SCORED, {"algorithm": "ditto", "task": {"sizes": [5, 9, 3]}})
    masked = train(job, server={"aggregate": "secure"}).history[-1]["personal_test"]
    assert masked == pytest.approx(train(job).history[-1]["personal_test"], rel=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"clients_per_round": 2},
        {"algorithm": "scaffold", "server": {"weighting": "examples"}},
        {"algorithm": "pooled"},
        {"client": {"lockstep": True}},
        {"asynchronous": {"buffer": 2}, "simulate": {"seconds": "lognormal"}, "compression": "int8"},
    ],
)
def test_a_held_out_client_changes_no_bit_and_is_scored_on_all_its_data(train, changes):
    run, task = train(merged(SCORED, {"eval": {"holdout": "c01"}}), **changes), Scored()
    without = train(named(WithoutOne), **changes)
    assert bits(run.out) == bits(without.out)
    assert run.history[-1]["validation"] == without.history[-1]["validation"]
    assert run.history[-1]["holdout"] == figures(run.model, [task.clients()["c01"], task.validation_data("c01")])


@pytest.mark.parametrize(
    ("names", "message"), [(["c1"], "no client or site 'c1'"), (["c00", "c01", "c02", "c03"], "no client to train")]
)
def test_a_holdout_that_cannot_be_meant_is_refused(train, names, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(SCORED, eval={"holdout": names})


def test_a_client_that_has_trained_cannot_be_held_out_later(train):
    run = train(SCORED)
    with pytest.raises(fedloom.InputError, match=r"eval\.holdout was"):
        train(SCORED, out=run.out, rounds=3, eval={"holdout": "c01"})
    with pytest.raises(fedloom.InputError, match=r"eval\.holdout was"):
        train(SCORED, fork=f"{run.out}@2", rounds=3, eval={"holdout": "c01"})


def test_a_built_in_task_gives_each_client_test_data_that_it_neither_trains_nor_is_tuned_on(train):
    keys = {"partition": {"name": "dirichlet", "clients": 4, "alpha": 0.5}, "validation": 0.2}
    job = SCORED | {"task": {"name": "digits", "own_test": 0.25} | keys, "rounds": 1, "algorithm": "ditto", "eval": {}}
    task = load_program(job).build_task()

    def rows(data):
        return [image.numpy().tobytes() for image, _ in data]

    for client, training in task.clients().items():
        test = rows(task.test_data()[client])
        whole = rows(task.holdout_data(client))
        assert sorted(rows(training) + rows(task.validation_data(client)) + test) == sorted(whole)
        assert len(test) == round(len(whole) / 4)
    line = train(job).history[0]  # each own model is still the global one
    assert line["personal_test"] == pytest.approx(line["test"]) and line["personal_test"] != line["personal"]
