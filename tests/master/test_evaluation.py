import json

import pytest
import safetensors.torch
import torch
import yaml
from torch.nn.functional import cross_entropy

import fedloom
from support.jobs import PLAIN, bits, lines, merged, write_job
from support.odd_models import Validated
from support.reference import ODD, seeded
from support.tasks import Plain

VALIDATED = merged(PLAIN, {"task": {"name": f"{ODD}:Validated"}, "eval": {"batch_size": 4}})


def scores(model, datasets):
    inputs, labels = map(torch.cat, zip(*(data.tensors for data in datasets), strict=True))
    output = model(inputs).detach()
    hits = output.argmax(1) == labels
    values = {
        "loss": cross_entropy(output, labels),
        "accuracy": hits.float().mean(),
        "recall": hits[labels == 0].float().mean(),
    }
    return pytest.approx({name: value.item() for name, value in values.items()}, nan_ok=True)


@pytest.mark.parametrize("where", ["master", "workers"])
def test_metrics_of_both_kinds_equal_those_on_pooled_data(train, where):
    run, task = train(VALIDATED, eval={"where": where}), Validated()
    start = seeded(task.model)
    assert run.history[0]["test"] == scores(start, task.test_data().values())
    assert run.history[1]["train"] == scores(start, task.clients().values())
    assert run.history[2]["test"] == scores(run.model, task.test_data().values())
    assert run.history[2]["validation"] == scores(run.model, map(task.validation_data, task.clients()))


def test_per_client_results_and_the_confusion_matrix(train):
    run, data = train(VALIDATED, eval={"per_client": True}), Validated().test_data()
    line = run.history[-1]
    assert line["per_client"]["test"]["t07"] == scores(run.model, [data["t07"]])
    accuracies, losses = ([found[key] for found in line["per_client"]["test"].values()] for key in ("accuracy", "loss"))
    expected = {"mean": sum(accuracies) / 20, "worst_tenth": sum(sorted(accuracies)[:2]) / 2}
    assert line["spread"]["test"]["accuracy"] == pytest.approx(expected)
    assert line["spread"]["test"]["loss"]["worst_tenth"] == pytest.approx(sum(sorted(losses)[-2:]) / 2)

    confusion = [[0] * 3 for _ in range(3)]
    for inputs, labels in (dataset.tensors for dataset in data.values()):
        for label, predicted in zip(labels, run.model(inputs).argmax(1), strict=True):
            confusion[label][predicted] += 1
    assert run.summary["confusion"] == confusion


def test_a_subset_of_clients_is_the_same_in_every_round(train):
    run = train(VALIDATED, eval={"per_client": True, "clients": 3})
    first, last = run.history[0], run.history[-1]
    for section in ("test", "validation"):
        assert first["per_client"][section].keys() == last["per_client"][section].keys()
        assert len(last["per_client"][section]) == 3
    assert last["test"] == scores(run.model, map(Validated().test_data().get, last["per_client"]["test"]))


def test_when_evaluation_happens_and_that_it_changes_nothing(train):
    some, none = (train(PLAIN, rounds=5, eval={"every": every}) for every in (2, 0))
    assert [line["round"] for line in some.history if "test" in line] == [0, 2, 4, 5]
    assert [(line["round"], "test" in line) for line in none.history] == [(round, False) for round in range(1, 6)]
    assert bits(some.out) == bits(none.out)


def test_the_run_folder(cli, tmp_path):
    cli("run", write_job(tmp_path, PLAIN), "cluster.workers=2", env={"FEDLOOM_TOKEN": "hush-hush-hush-hush"})
    run = tmp_path / "run"
    line = lines(run)[1]
    assert (line["round"], line["clients"], line["examples"], line["bytes_up"]) == (1, 4, 29, 4 * 4 * 51)
    assert line["bytes_down"] in (4 * 51, 2 * 4 * 51)
    assert sum(line["time"].values()) == pytest.approx(line["seconds"], abs=1e-4)
    assert json.loads((run / "clients.json").read_text()) == {"c00": 5, "c01": 9, "c02": 3, "c03": 12}
    assert not any(b"hush-hush-hush-hush" in path.read_bytes() for path in run.rglob("*") if path.is_file())

    written = yaml.safe_load((run / "job.yaml").read_text())
    assert (written["task"]["hidden"], written["eval"]["batch_size"]) == (6, 256)
    before = bits(run)
    cli("run", run / "job.yaml", f"out={tmp_path / 'again'}", folder="/")
    cli("run", run / "job.yaml", folder="/")
    assert bits(tmp_path / "again") == bits(run) == before


def test_no_rounds_writes_the_initial_model(train):
    run = train(PLAIN, rounds=0)
    torch.testing.assert_close(run.model.state_dict(), seeded(Plain().model).state_dict(), atol=0, rtol=0)
    assert [line["round"] for line in run.history] == [0]


def test_init_reaches_workers_that_cannot_read_it_frozen_layers_included(cli, train, tmp_path):
    earlier = train(PLAIN, seed=5)
    job = merged(PLAIN, {"task": {"name": f"{ODD}:Odd", "kind": "frozen"}, "eval": {"where": "workers"}})
    master = cli.start("master", write_job(tmp_path, job), "--listen", "127.0.0.1:0", f"init={earlier.out}")
    master.until("listening on")
    cli("worker", "job.yaml", "--master", master.output.split("listening on ")[1].split(",")[0], "init=nowhere")
    master.wait()
    assert lines(tmp_path / "run")[0]["test"] == earlier.history[-1]["test"]
    assert bits(tmp_path / "run") == bits(train(job, init=earlier.out / "model.safetensors").out)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"0.weight": torch.zeros(9, 4)}, r"'0.weight' has the shape \[9, 4\]"),
        ({"0.weight": torch.zeros(6, 4)}, "lacks '0.bias'"),
        ({"fc.weight": torch.zeros(1)}, "holds 'fc.weight'"),
        (None, "Pickled models are not read"),
    ],
)
def test_an_init_that_does_not_fit_is_refused(train, tmp_path, tensors, message):
    path = tmp_path / "init.safetensors"
    safetensors.torch.save_file(tensors, path) if tensors else torch.save(Plain().model().state_dict(), path)
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, init=path)
