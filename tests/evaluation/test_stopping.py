import pytest
from safetensors.torch import load_file

import fedloom
from fedloom.config.job import Job
from fedloom.evaluation.stopping import Monitor
from fedloom.report.progress import summary_text
from support.jobs import PLAIN, bits, merged, weights

WATCHED = merged(PLAIN, {"rounds": 60, "eval": {"every": 1}, "client": {"optimizer": {"lr": 0.3}}})


def watch(values, name="accuracy", **stop):
    monitor = Monitor(Job(task="x", rounds=99, stop=stop))
    for round, value in enumerate(values):
        monitor.watch({"round": round, "test": {name: value}})
        if monitor.reason:
            break
    return round, monitor.summary()


@pytest.mark.parametrize(
    ("section", "keys", "best"),
    [
        ("validation", {}, 2),
        ("test", {"eval": {"where": "workers"}}, 2),
        ("test", {}, 1),  # the master's own figures are exact
        ("validation", {"stop": {"metric": "validation.accuracy"}}, 1),
    ],
)
def test_noisy_figures_choose_no_best_model_unless_the_job_asks(section, keys, best, tmp_path):
    monitor = Monitor(
        Job(task="x", rounds=2, privacy={"unit": "example", "clip": 1, "noise": 1, "delta": 1e-5}, **keys)
    )
    for round, value in enumerate([0.5, 0.9, 0.7]):
        monitor.watch({"round": round, section: {"accuracy": value}})
    assert monitor.best_round == best
    assert ("is 0.7, with noise" in summary_text(monitor.summary() | {"rounds": 2}, tmp_path)) == (best == 2)


def test_rules_and_summary():
    curve = [0.1, 0.5, 0.7, 0.6, 0.7, 0.65, 0.9]
    assert watch(curve, target=0.7, last=2) == (
        2,
        {
            "reason": "target",
            "metric": "test.accuracy",
            "rounds_to_target": 2,
            "best": {"round": 2, "value": 0.7},
            "mean_of_last": pytest.approx(0.6),
        },
    )
    assert watch(curve, patience=3)[0] == 5
    assert watch(curve, patience=4)[1]["reason"] == "rounds"
    assert watch([2.0, 1.0, 0.4], "loss", target=0.5)[1]["rounds_to_target"] == 2
    assert watch([2.0, 1.0, 0.4], "cost", metric="cost", mode="min", target=1)[0] == 1
    assert watch([0.1, 0.09, 0.11, 0.5], chance={"round": 2, "accuracy": 0.12})[1]["reason"] == "chance"
    assert watch(curve, chance={"round": 2, "accuracy": 0.12})[1]["reason"] == "rounds"
    assert watch([2.0, None, 1.0], "loss")[1]["reason"] == "diverged"
    assert watch([None, None, 1.0], "loss")[1]["reason"] == "rounds"
    assert watch([2.0, None, 1.0], "loss", diverged=False)[1]["best"] == {"round": 2, "value": 1.0}


def test_a_run_stops_at_its_target_and_goes_on_when_that_is_raised(train):
    run = train(WATCHED, stop={"target": 0.6})
    first = next(line["round"] for line in run.history if line["test"]["accuracy"] >= 0.6)
    assert 0 < first == run.summary["rounds_to_target"] == run.history[-1]["round"] < 60
    assert train(WATCHED, stop={"target": 0.6}, out=run.out).summary == run.summary
    assert bits(train(WATCHED, rounds=first + 2, out=run.out).out) == bits(train(WATCHED, rounds=first + 2).out)


def test_a_stop_between_evaluations_evaluates_the_last_model(train):
    run = train(WATCHED, eval={"every": 50}, stop={"metric": "train.loss", "target": 1.0})
    assert (run.summary["reason"], 0 < run.summary["rounds"] < 50, "test" in run.history[-1]) == ("target", True, True)


def test_the_best_model_is_kept(train):
    run = train(WATCHED, stop={"patience": 3})
    best = run.summary["best"]["round"]
    assert (run.summary["reason"], run.summary["rounds"]) == ("patience", best + 3)
    kept, then = load_file(run.out / "best.safetensors"), weights(train(WATCHED, rounds=best).out)
    assert all(kept[name].equal(then[name]) for name in then)


def test_a_run_whose_clients_all_overflow_stops(train):
    run = train(WATCHED, client={"optimizer": {"lr": 3e38}, "epochs": 4})
    assert (run.summary["reason"], run.summary["rounds"] < 10) == ("diverged", True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stop": {"metric": "test.acuracy"}}, "Did you mean 'test.accuracy'"),
        ({"stop": {"patience": 2}, "eval": {"every": 0}}, "need evaluations"),
    ],
)
def test_a_rule_that_could_never_fire_is_refused(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(WATCHED, **changes)
