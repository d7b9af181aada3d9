import pytest

import fedloom
from fedloom.config.job import Job
from fedloom.evaluation.stopping import Monitor
from support.jobs import PLAIN


def best(rounds, metric, unscored=None, **stop):
    """Each round has its clients' values. Gives the best round and its value."""
    section, _, name = f"validation.{metric}".split(".")[-3:]
    monitor = Monitor(Job(task="x", rounds=9, stop={"metric": metric, **stop}, eval={"per_client": True}))
    for round, values in enumerate(rounds):
        line = {"round": round, section: {name: 0.5}}
        if values:
            line["per_client"] = {section: {client: {name: x} for client, x in zip("abc", values, strict=False)}}
        if round in (unscored or {}):
            line["unscored"] = {section: {"c": unscored[round]}}
        monitor.watch(line)
    return tuple(monitor.summary()["best"].values())


@pytest.mark.parametrize("section", ["test.", "validation.", "personal.", ""])
def test_the_worst_follows_the_direction(section):
    rounds = [(0.1, 0.6), (0.5, 0.7), (0.4, 0.99)]
    assert best(rounds, f"{section}worst.auroc") == best(rounds, f"{section}worst.loss", mode="max") == (1, 0.5)
    assert best(rounds, f"{section}worst.loss") == best(rounds, f"{section}worst.auroc", mode="min") == (0, 0.6)


def test_a_model_gains_nothing_from_losing_its_worst_client(caplog):
    metric = "validation.worst.auroc"
    for reason in ("raised", "no answer"):
        assert best([(0.8, 0.8, 0.3), (0.9, 0.9)], metric, {1: reason}) == (0, 0.3)
    assert best([(0.8, 0.8, 0.3), (0.9, 0.9, float("nan"))], metric) == (0, 0.3)
    caplog.clear()
    assert best([(0.6, None, 0.7), (0.9, None, 0.8)], metric) == (1, 0.8)
    assert caplog.text.count("validation.worst.auroc leaves out 'b'") == 1


def test_lines_from_before_per_client_was_set_are_passed_over():
    assert best([(), (), (0.2, 0.4)], "validation.worst.auroc") == (2, 0.2)


@pytest.mark.parametrize(
    ("per_client", "message"), [(False, r"Set eval\.per_client: true"), (True, "data that is divided by client")]
)
def test_it_is_refused_without_clients_figures(train, per_client, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, stop={"metric": "test.worst.accuracy"}, eval={"per_client": per_client})


def test_two_sites_whose_test_files_have_one_name(train, tmp_path):
    for site, rows in enumerate(["-1,1\n1,0\n", "-1,0\n1,1\n"]):
        (folder := tmp_path / f"site{site}").mkdir()
        (folder / f"train{site}.csv").write_text("x,y\n" + "-1,0\n1,1\n" * 8)
        (folder / "test.csv").write_text("x,y\n" + rows)
    here = f"{tmp_path}/site{{worker}}"
    task = {
        "name": "csv",
        "data": here,
        "test": f"{here}/test.csv",
        "target": "y",
        "features": ["x"],
        "classes": [0, 1],
    }
    job = {"task": task | {"metrics": ["auroc"]}, "rounds": 2, "client": {"optimizer": {"lr": 1}, "batch_size": 4}}
    evaluation = {"per_client": True, "where": "workers", "every": 1}
    run = train(job, eval=evaluation, stop={"metric": "test.worst.auroc"}, cluster={"workers": 2})
    found = {client: values["auroc"] for client, values in run.history[-1]["per_client"]["test"].items()}
    assert found == {"test": 0, "test (site of train1)": 1}
    assert run.summary["mean_of_last"] <= 0.5 / 3
