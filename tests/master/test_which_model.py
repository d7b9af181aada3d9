"""A run gives the model that it says it gives, or says why it has none."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fedloom
from fedloom.config.job import Job
from fedloom.evaluation.direction import lower_is_better
from fedloom.evaluation.stopping import Monitor
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from fedloom.system.state_folder import find_privacy_folder
from support.faults import Rig
from support.jobs import PLAIN, bits, lines, merged, write_job
from support.personal import Validated
from support.processes import free_address
from support.tasks import Plain

WATCHED = merged(PLAIN, {"rounds": 60, "eval": {"every": 1}, "client": {"optimizer": {"lr": 0.3}}})
STORED = Path(__file__).with_name("stored_run")


def best_bits(run):
    return (run / "best.safetensors").read_bytes()


class RaisesFrom(fedloom.Algorithm):
    first, clients = 1, None

    def train(self, client):
        if client.round >= self.first and (self.clients is None or client.id in self.clients):
            raise KeyError("a planned error")
        super().train(client)


def raising(**attributes):
    return {"algorithm": type("RaisesFrom", (RaisesFrom,), attributes), "round": {"on_error": "skip"}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (raising() | {"rounds": 2}, "no client has counted in any round.*(\n.*)*a planned error"),
        (raising() | {"rounds": 500}, "in any round.*By round 3,"),
        (raising(first=4) | {"rounds": 500}, "since round 4.*By round 6,"),
        (raising() | {"privacy": {"clip": 1, "noise": 1, "delta": 1e-5}}, "in any round"),
        ({"task": {"sizes": [0, 0]}}, "in any round.*'c00': it has no examples"),
    ],
)
def test_a_run_in_which_nobody_counts_fails(train, tmp_path, changes, message):
    with pytest.raises(fedloom.FedloomError, match=message):
        train(PLAIN, **changes, out=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_run_that_never_trained_starts_again_once_it_is_mended(train, tmp_path):
    with pytest.raises(fedloom.FedloomError):
        train(PLAIN, **raising(), rounds=4, out=tmp_path)
    assert bits(train(PLAIN, rounds=4, out=tmp_path).out) == bits(train(PLAIN, rounds=4).out)


def test_rounds_of_a_few_broken_clients_do_not_end_a_run(train):
    run = train(PLAIN, **raising(clients={"c00", "c01", "c02"}), rounds=30, clients_per_round=1)
    assert "FalseFalseFalse" in "".join(str(line.get("updated")) for line in run.history)


def test_an_empty_client_is_named(train, caplog):
    run = train(PLAIN, task={"sizes": [4, 0, 3]}, round={"min_clients": 3})
    assert [line.get("empty") for line in run.history] == [None, ["c01"], ["c01"]]
    assert caplog.text.count("the client 'c01' has no examples") == 1


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_finished_cosine_run_goes_on_only_with_a_longer_schedule(train, side):
    job = merged(PLAIN, {side: {"schedule": "cosine"}})
    out = train(job).out
    before = bits(out)
    with pytest.raises(fedloom.InputError, match=rf"would train at rate 0\. Set {side}\.schedule\.rounds=4"):
        train(job, rounds=4, out=out)
    assert bits(out) == before
    assert bits(train(job, rounds=4, out=out, **{side: {"schedule": {"name": "cosine", "rounds": 4}}}).out) != before


def test_a_cosine_that_ends_early_from_the_start_is_reported(train, caplog):
    train(PLAIN, client={"schedule": {"name": "cosine", "rounds": 1, "floor": 0.1}})
    assert "rate 0" not in caplog.text
    train(PLAIN, client={"schedule": {"name": "cosine", "rounds": 1}})
    assert "would train at rate 0" in caplog.text


def test_a_run_that_went_on_and_stopped_gives_no_old_model(cli, train, tmp_path):
    rig = Rig(cli, rounds=2, cluster={"workers": 0})
    rig.run().wait(0)
    old = bits(rig.out)
    rig.plan("SIGTERM", "posting", round=5)
    rig.run("rounds=1000").wait(75)
    assert not (rig.out / "model.safetensors").exists()
    (rig.out / "model.safetensors").write_bytes(old)  # as the first release left it
    uses = [lambda: evaluate(rig.out, []), lambda: export(rig.out, tmp_path / "new", False)]
    for use in [*uses, lambda: train(rig.plain, init=rig.out)]:
        with pytest.raises(fedloom.InputError, match=r"has not finished.*with rounds=4"):
            use()
    rig.run("rounds=4").wait(0)
    rig.assert_undisturbed(train, rounds=4)


@pytest.mark.parametrize("damage", [lambda text: "", lambda text: text.replace('"accuracy": 0.', '"accuracy": 9.', 1)])
def test_the_metrics_file_decides_nothing(train, caplog, damage):
    job = merged(WATCHED, {"stop": {"patience": 4}})
    whole = train(job)
    out = train(job, rounds=whole.summary["rounds"] - 2).out
    (out / "metrics.jsonl").write_text(damage((out / "metrics.jsonl").read_text()))
    with pytest.raises(fedloom.InputError, match="has lost or changed lines"):
        train(job, out=out, stop={"metric": "test.loss"})
    resumed = train(job, out=out)
    assert resumed.summary == whole.summary and "has lost or changed" in caplog.text
    with pytest.raises(fedloom.InputError, match=r"metrics\.jsonl has lost or changed lines"):
        resumed.history  # noqa: B018
    assert (bits(out), best_bits(out)) == (bits(whole.out), best_bits(whole.out))


def test_the_best_model_goes_back_with_the_checkpoint(train):
    job = merged(WATCHED, {"stop": {"metric": "test.loss"}, "checkpoint": {"every": 2}})
    out = train(job, rounds=8).out
    assert len(list((out / "checkpoints" / "best").iterdir())) <= 7
    shutil.rmtree(out / "checkpoints" / "round-000008")
    assert train(job, rounds=6, out=out).summary["best"]["round"] == 6
    assert best_bits(out) == bits(out) == bits(train(job, rounds=6).out)


@pytest.mark.parametrize("format", [1, 2])
def test_a_changed_digit_in_the_roster_is_damage(train, tmp_path, format):
    job = shutil.copytree(STORED, tmp_path / "stored") / "job.yaml"
    if format == 2:
        fedloom.run(job, {"rounds": 4})
    roster = job.parent / "run" / "checkpoints" / "roster.json"
    roster.write_text(roster.read_text().replace('"since": 1', '"since": 9'))
    with pytest.raises(fedloom.InputError, match=r"roster .* is damaged"):
        fedloom.run(job, {"rounds": 6})


@pytest.mark.parametrize(("file", "old", "new"), [("ledger", b" 1.1 ", b" 9.1 "), ("secret", b"", b"")])
def test_a_changed_ledger_or_secret_is_damage(train, file, old, new):
    job = PLAIN | {"privacy": {"clip": 1, "noise": 1.1, "delta": 1e-5}}
    out = train(job).out
    path = find_privacy_folder(out / "privacy") / file
    path.write_bytes(path.read_bytes().replace(old, new, 1) if old else path.read_bytes()[::-1])
    with pytest.raises(fedloom.InputError, match=f"{path} is missing or damaged"):
        train(job, rounds=3, out=out)


def test_sigkill_loses_no_clients_size(cli, train):
    rig = Rig(cli, clients_per_round=2, cluster={"workers": 0})
    rig.plan("SIGKILL", "posting", round=4)
    rig.run().wait(-9)
    (rig.out / "clients.json").unlink()
    rig.run().wait(0)
    sizes = [json.loads((out / "clients.json").read_text()) for out in (rig.out, train(rig.plain).out)]
    assert sizes[0] == sizes[1] and len(sizes[0]) > 2


def best_of(*lines, rounds=99, **stop):
    monitor = Monitor(Job(task="x", rounds=rounds, stop=stop))
    for round, (value, more) in enumerate(lines):
        monitor.watch({"round": round, "validation": {"accuracy": value}, **more})
    return monitor.summary()["best"]["round"], monitor.reason


def test_only_evaluations_of_the_same_clients_are_compared():
    away, broken = ({"unscored": {"validation": {"b": why}}} for why in ("no answer", "raised"))
    assert best_of((0.5, {}), (0.9, away), (0.6, {}), target=0.8) == (2, None)
    assert best_of((0.9, away), (0.9, away), (0.6, {})) == (2, None)
    assert best_of((0.5, {}), (0.1, away), (0.1, away), patience=2, chance={"round": 1, "accuracy": 0.2}) == (0, None)
    assert best_of((0.5, {}), (0.9, broken), (0.6, {})) == (2, None)
    assert best_of((0.5, broken), (0.9, broken), (0.6, broken)) == (1, None)
    assert best_of((0.5, broken), (0.9, broken), (0.6, {})) == (2, None)
    assert best_of((0.9, {}), *[(0.5, broken)] * 3, (0.6, broken), (0.5, broken), patience=1) == (4, "patience")
    assert best_of((0.9, {}), (0.5, {"new_clients": 2}), (0.6, {}), patience=2) == (2, None)


def test_the_other_sites_choose_the_best_model_once_one_stays_away(caplog):
    away, other = ({"unscored": {"validation": {client: "no answer"}}} for client in "bc")
    assert best_of((0.5, {}), (0.9, {}), *[(0.6, away)] * 3, (0.8, away), (0.7, away), patience=1) == (5, "patience")
    assert best_of((0.5, {}), (0.9, {}), *[(0.95, away), (0.95, other)] * 3) == (1, None)
    assert "the last evaluation lacked 'c'" in caplog.text
    assert best_of((0.5, {}), (0.7, away), (0.8, away), rounds=2) == (2, None)
    assert best_of((0.5, {}), (0.9, {}), (0.8, away), rounds=2) == (1, None)
    assert best_of((0.5, {}), (0.4, {}), (0.8, away), rounds=2) == (0, None)


def test_an_evaluation_that_misses_a_site_says_so_and_counts_once_that_lasts(cli):
    silos = {"task": {"clients": 2, "first": "{worker}"}, "clients_per_round": 1.0, "rounds": 3, "eval": {"every": 1}}
    rig = Rig(cli, **silos, round={"timeout": 5}, stop={"metric": "validation.loss", "mode": "max"})
    rig.plan("SIGKILL", "evaluating", round=1, client="c02")
    master, _ = rig.master(), [rig.worker("--index", index) for index in range(2)]
    master.wait(0)
    absent = {"validation": {"c02": "no answer", "c03": "no answer"}}
    assert [line.get("unscored") for line in lines(rig.out)] == [None, absent, absent, absent]
    summary = json.loads((rig.out / "summary.json").read_text())
    assert summary["mean_of_last"] == summary["best"]["value"] == lines(rig.out)[3]["validation"]["loss"]


def test_the_direction_of_a_metric():
    lower = "brier brier_score logloss MSELoss val/nll top5_error hausdorff95 ECE cross-entropy".split()  # noqa: SIM905
    assert all(map(lower_is_better, lower))
    assert not any(map(lower_is_better, ["accuracy", "f1", "mAP", "r2", "lower_bound", "dice", "cancer_recall"]))


class Named(Plain):
    def metrics(self):
        return {"mystery": lambda output, target, model: 1.0, "void": lambda *_: torch.nan}


def test_a_guessed_direction_and_a_metric_with_no_value_are_reported(train, caplog):
    def warnings(**stop):
        caplog.clear()
        train(PLAIN, task={"name": Named}, stop=stop)
        return " ".join(record.message for record in caplog.records if record.levelname == "WARNING")

    assert "taking a higher test.mystery as better. If that is wrong, set stop.mode: min" in warnings(metric="mystery")
    assert not warnings(metric="mystery", mode="min")
    assert not warnings(metric="loss") and "taking a lower test.loss as better" in caplog.text
    assert "test.void never had a value" in warnings(metric="void", mode="max")


def test_a_worker_with_other_code_is_warned_of_at_both_ends(cli, tmp_path):
    source = Path(__file__).parents[1].joinpath("support", "tasks.py").read_text()
    variants = {
        "task": source,
        "tidied": f"# ours\n{source}".replace("\n", "\r\n"),
        "relu": source.replace("Tanh", "ReLU"),
    }
    for name, text in variants.items():
        (tmp_path / f"{name}.py").write_text(text)
    job, address = write_job(tmp_path, PLAIN, task={"name": "task.py:Plain"}, cluster={"workers": 2}), free_address()
    workers = [
        cli.start("worker", job, "--master", address, f"task.name={name}.py:Plain") for name in ("tidied", "relu")
    ]
    master, (tidied, relu) = cli("master", job, "--listen", address), (worker.wait(0) for worker in workers)
    for words in ("has other code in its task's file", "has other layers in its model"):
        assert (master.count(words), words in relu, words in tidied) == (1, True, False)


def test_a_worker_that_gives_the_weights_another_meaning_is_refused(cli, tmp_path):
    (tmp_path / "north.csv").write_text("a,b,y\n1,2,no\n2,4,yes\n")
    (tmp_path / "south.csv").write_text("a,b,y\n1,2,nein\n2,4,ja\n")
    task = {"name": "csv", "data": "north.csv", "features": ["a", "b"], "target": "y", "classes": ["no", "yes"]}
    job, address = write_job(tmp_path, {"task": task, "rounds": 1}, cluster={"workers": 1}), free_address()
    master = cli.start("master", job, "--listen", address)
    for override in ("task.classes=['YES','no']", "task.features=[b,a]"):
        assert "its weights would mean something else" in cli("worker", job, "--master", address, override, code=2)
    assert "other task settings" in cli(
        "worker", job, "--master", address, "task.data=south.csv", "task.classes=[nein,ja]"
    )
    master.wait(0)


def test_other_clients_to_evaluate_start_the_search_for_the_best_afresh(train):
    job = merged(PLAIN, {"task": {"name": Validated}, "eval": {"every": 1}})
    stop = {"metric": "validation.loss", "mode": "max"}
    first = train(job, stop=stop)
    assert first.summary["best"]["round"] == 0
    assert train(job, stop=stop, rounds=4, eval={"clients": 2}, out=first.out).summary["best"]["round"] >= 3


def test_a_best_model_that_format_1_chose_the_wrong_way_round_is_set_aside(tmp_path, caplog):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    history = [json.loads(text) for text in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    text = "".join(json.dumps(line | {"test": {"brier": 1 / (1 + line["round"])}}) + "\n" for line in history)
    (folder / "run" / "metrics.jsonl").write_text(text)
    assert fedloom.run(folder / "job.yaml", {"stop.metric": "test.brier"}).summary["best"]["round"] == 3
    assert "former-best.safetensors" in caplog.text and not (folder / "run" / "best.safetensors").exists()
