"""Personal models, each against a plain loop. Clients take full batches, so order is moot."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

import fedloom
from fedloom.algorithms import FedProx
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from fedloom.report.comparison import Comparison
from fedloom.report.page import write_report
from support.jobs import PLAIN, bits, merged, weights
from support.personal import Normed, Validated
from support.reference import assert_weights, flat, gradient, mean, seeded, setting, with_weights

JOB = merged(
    PLAIN,
    {
        "task": {"name": Validated},
        "rounds": 4,
        "clients_per_round": 3,
        "client": {"epochs": 2},
        "eval": {"every": 2, "per_client": True},
        "cluster": {"group_size": 2},
    },
)
CLIENTS = Validated().clients()


def cohorts(run):
    return [list(line["per_client"]["train"]) for line in run.history[1:]]


def descend(model, client, steps=2, lr=0.1):
    optimizer = torch.optim.SGD(model.train().parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(model(CLIENTS[client].tensors[0]), CLIENTS[client].tensors[1]).backward()
        optimizer.step()
    return model


def pooled_loss(models):
    """Each client's validation set has six examples."""
    sets = {client: Validated().validation_data(client).tensors for client in models}
    return sum(cross_entropy(models[client].eval()(x), y).item() for client, (x, y) in sets.items()) / len(models)


def exported(run, client, folder):
    export(run, folder / client, False, client)
    return load_file(folder / client / "model.safetensors")


@pytest.mark.parametrize(
    ("task", "changes", "own"),
    [
        (Validated, {"client": {"local": ["2.*"]}}, "2."),
        (Normed, {"client": {"local": "1.*", "state_at": "master"}}, "1."),
        (Normed, {"algorithm": "local"}, ""),
    ],
    ids=["fedper", "fedbn", "local"],
)
def test_local_tensors_are_each_clients_own(train, tmp_path, task, changes, own):
    run = train(JOB, task={"name": task}, **changes)
    start = seeded(task().model)
    models = {client: copy.deepcopy(start) for client in CLIENTS}
    for cohort in cohorts(run):
        trained = [descend(models[client], client).state_dict() for client in cohort]
        sizes = [len(CLIENTS[client]) for client in cohort]
        shared = {name: mean([one[name] for one in trained], sizes) for name in trained[0] if not name.startswith(own)}
        for model in models.values():
            model.load_state_dict(shared, strict=False)
    for client, model in models.items():
        torch.testing.assert_close(exported(run.out, client, tmp_path), model.state_dict())
    last = run.history[-1]
    assert last["personal"]["loss"] == pytest.approx(pooled_loss(models), rel=1e-5)
    assert not {"test", "validation"} & last.keys() and run.summary["metric"] == "personal.accuracy"
    assert list(last["per_client"]["personal"]) == list(CLIENTS) and "personal" in last["spread"]
    assert evaluate(run.out, [])["personal"] == pytest.approx(last["personal"])
    untrained = {name: tensor for name, tensor in start.state_dict().items() if name.startswith(own)}
    torch.testing.assert_close({name: weights(run.out)[name] for name in untrained}, untrained)
    assert last["client_bytes_down"] == last["client_bytes_up"] == 3 * 4 * sum(t.numel() for t in shared.values())


def test_ditto(train, tmp_path):
    run = train(JOB, algorithm={"name": "ditto", "mu": 0.7})
    (model, x, _), own = setting(), {}
    for cohort in cohorts(run):
        for client in cohort:
            v = own.get(client, x)
            for _ in range(2):
                v = v - 0.1 * (gradient(model, v, CLIENTS[client]) + 0.7 * (v - x))
            own[client] = v
        x = mean([flat(descend(with_weights(model, x), i)) for i in cohort], [len(CLIENTS[i]) for i in cohort])
    models = {client: with_weights(model, v) for client, v in own.items()}
    assert run.history[-1]["personal"]["loss"] == pytest.approx(pooled_loss(models), rel=1e-5)
    torch.testing.assert_close(exported(run.out, "c01", tmp_path), models["c01"].state_dict())
    plain = train(JOB)
    assert bits(run.out) == bits(plain.out)
    for key in ("train", "test", "validation", "bytes_up"):
        assert run.history[-1][key] == plain.history[-1][key]


@pytest.mark.parametrize("weighting", [None, "examples"])
def test_feddyn(train, weighting):
    run = train(JOB, algorithm={"name": "feddyn", "alpha": 0.5}, server={"weighting": weighting})
    model, x, _ = setting()
    h = dict.fromkeys(CLIENTS, torch.zeros_like(x))
    weight = {client: len(data) if weighting else 1 for client, data in CLIENTS.items()}
    for cohort in cohorts(run):
        deltas = []
        for client in cohort:
            y = x
            for _ in range(2):
                y = y - 0.1 * (gradient(model, y, CLIENTS[client]) + 0.5 * (y - x) - h[client])
            h[client] = h[client] + 0.5 * (x - y)
            deltas.append(x - y)
        x = x - mean(deltas, [weight[client] for client in cohort]) - mean(h.values(), weight.values()) / 0.5
    assert_weights(run, x)
    assert "personal" not in run.history[-1] and not (run.out / "site").exists()


@pytest.mark.parametrize("lr", [None, 0.3])
def test_fine_tuning_scores_a_copy(train, tmp_path, lr):
    job = merged(JOB, {"client": {"schedule": "cosine"}})
    run = train(job, eval={"finetune": {"steps": 3, "lr": lr}})
    assert bits(run.out) == bits(train(job).out)
    models = {client: descend(copy.deepcopy(run.model), client, 3, lr or 0.1) for client in CLIENTS}
    assert run.history[-1]["personal"]["loss"] == pytest.approx(pooled_loss(models), rel=1e-5)
    torch.testing.assert_close(exported(run.out, "c02", tmp_path), models["c02"].state_dict())
    assert evaluate(run.out, []).keys() == {"test", "personal", "intervals"}


def test_the_best_round_keeps_its_clients_models(train, tmp_path):
    job = merged(JOB, {"client": {"local": "2.*"}, "eval": {"every": 1}, "checkpoint": {"every": 1, "keep": 1}})
    run = train(job, rounds=12, stop={"metric": "personal.loss", "mode": "min"}, client={"optimizer": {"lr": 0.9}})
    best = run.summary["best"]["round"]
    assert 0 < best < 9
    then = train(job, rounds=best, client={"optimizer": {"lr": 0.9}})
    for client in CLIENTS:
        expected = exported(then.out, client, tmp_path / "then")
        torch.testing.assert_close(
            exported(run.out / "best.safetensors", client, tmp_path / "best"), expected, rtol=0, atol=0
        )
    assert max(len(list(home.iterdir())) for home in run.out.glob("site/*/*/*/*")) <= 5


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "fedprox"},
        {"algorithm": "scaffold"},
        {"algorithm": "feddyn"},
        {"algorithm": "fednova"},
        {"compression": "int8"},
        {"server": {"aggregate": "median", "optimizer": "fedadam"}},
        {"client": {"optimizer": {"name": "adam"}, "state": "keep", "clip": 0.1, "autocast": "bf16"}},
        {"server": {"weighting": {"name": "softmax", "metric": "accuracy"}}},
    ],
    ids=str,
)
def test_local_tensors_combine_with_other_options_wherever_state_is_kept(train, tmp_path, changes):
    job = merged(merged(JOB, {"task": {"name": Normed}, "cluster": {"group_size": 1}}), changes)
    site, master = (train(job, client={"local": ["1.*", "3.bias"], "state_at": at}) for at in ("site", "master"))
    assert bits(site.out) == bits(master.out) and site.history[-1]["personal"] == master.history[-1]["personal"]
    own, shared = exported(site.out, "c01", tmp_path), weights(site.out)
    assert {name for name in own if not own[name].equal(shared[name])} == {"3.bias"} | {n for n in own if "1." in n}


def test_privacy_allows_batchnorm_that_stays_with_the_client(train):
    job = merged(JOB, {"task": {"name": Normed}, "cluster": {"group_size": 1}, "clients_per_round": 1.0})
    run = train(job, client={"local": "1.*"}, privacy={"clip": 1, "noise": 1, "delta": 1e-5})
    assert run.history[-1]["epsilon"] > 0 and run.summary["best"] is None
    assert "personal" not in run.history[-1], "the guarantee does not cover it"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"client": {"local": ["2.*", "head"]}}, "'head' matches no tensor.*'2.weight'"),
        ({"client": {"local": "*"}}, "use algorithm: local"),
        ({"client": {"local": "2.*", "state": "average"}}, "no mean for the tensors"),
        ({"client": {"local": "2.*"}, "stop": {"metric": "test.accuracy"}}, "Use personal.accuracy"),
        ({"client": {"local": "2.*"}, "algorithm": "ditto"}, "Remove client.local"),
        ({"client": {"local": "2.*"}, "algorithm": "local"}, "Remove client.local"),
        ({"client": {"local": "2.*"}, "algorithm": "fedkseed"}, "rebuilds by itself"),
        ({"eval": {"finetune": {"steps": 1}}, "algorithm": "fedkseed"}, "rebuilds by itself"),
        ({"eval": {"finetune": {"steps": 1}, "every": 0}}, "needs evaluations"),
        ({"algorithm": "local", "server": {"optimizer": "fedadam"}}, "nothing is uploaded"),
        ({"algorithm": "feddyn", "compression": "int8"}, "Remove compression"),
        ({"algorithm": "feddyn", "server": {"clip": 1}, "cluster": {"group_size": 1}}, "past any bound"),
    ],
)
def test_what_has_no_meaning_is_refused(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(JOB, **changes)


def test_own_models_with_nothing_to_score_them_on_are_reported(train, tmp_path, caplog):
    run = train(PLAIN, client={"local": "2.*"})
    assert "the task has none" in caplog.text and "test" not in run.history[-1]
    with pytest.raises(fedloom.InputError, match="has no client 'c9'"):
        export(run.out, tmp_path / "none", False, "c9")
    export(run.out, tmp_path / "global", False)
    assert "add --client ID" in caplog.text


class Halfway(FedProx):
    """Subclasses a built-in, adds to the loss, says which model to evaluate, and logs."""

    keeps_client_state = True

    def extra_loss(self, client, batch, output):
        assert len(batch[0]) == len(output) == client.examples
        return 0.5 * output.square().mean()

    def train(self, client):
        super().train(client)
        client.state["last"] = client.model.weights()["parameters"]

    def personalize(self, model, state):
        if state:
            model.load({"parameters": (model.weights()["parameters"] + state["last"]) / 2})

    def update(self, server, updates):
        server.log["drift"] = updates["parameters"].norm()
        super().update(server, updates)


def test_an_algorithm_of_ones_own_uses_every_seam(train, tmp_path):
    stop = {"metric": "drift", "mode": "min"}
    run = train(
        JOB, algorithm={"name": Halfway, "mu": 0}, rounds=1, clients_per_round=4, client={"epochs": 1}, stop=stop
    )
    model, x, _ = setting()
    trained, losses = {}, []
    for client, data in CLIENTS.items():
        own = with_weights(model, x)
        losses.append(cross_entropy(output := own(data.tensors[0]), data.tensors[1]))
        (losses[-1] + 0.5 * output.square().mean()).backward()
        trained[client] = x - 0.1 * nn.utils.parameters_to_vector(parameter.grad for parameter in own.parameters())
    assert_weights(run, y := mean(trained.values(), [5, 9, 3, 12]))
    line, models = run.history[1], {client: with_weights(model, (y + own) / 2) for client, own in trained.items()}
    assert line["train"]["loss"] == pytest.approx(mean(losses, [5, 9, 3, 12]).item())
    assert line["personal"]["loss"] == pytest.approx(pooled_loss(models), rel=1e-5)
    assert run.summary["best"] == {"round": 1, "value": pytest.approx((x - y).norm().item())}
    write_report([run.out], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "drift" in page and "personal" in page


class OwnBackward(fedloom.Algorithm):
    def gradient(self, client, batch):
        client.optimizer.zero_grad()
        (loss := cross_entropy(client.model.module(client.data.tensors[0]), client.data.tensors[1])).backward()
        return loss


def test_an_algorithms_own_backward_obeys_the_clip_and_is_told_of_the_lost_metrics(train, caplog):
    clipped = {"client": {"clip": 0.01}}
    assert_weights(train(PLAIN, algorithm=OwnBackward, **clipped), flat(train(PLAIN, **clipped).model))
    assert caplog.text.count("no training metrics") == 1


@pytest.mark.parametrize(
    ("changes", "up", "down"),
    [
        ({}, 204, 204),
        ({"compression": "int8"}, 51 + 4, 204),
        ({"algorithm": "scaffold"}, 408, 408),
        ({"client": {"optimizer": {"name": "adam"}, "state": "keep"}}, 204, 204),
        ({"algorithm": {"name": "fedkseed", "seeds": 16}, "client": {"steps": 3}}, 3 * 6, 64),
    ],
    ids=str,
)
def test_bytes_are_counted_as_if_each_client_were_a_device(train, changes, up, down):
    run = train(PLAIN, **changes, clients_per_round=3, cluster={"group_size": 3})
    counted = [(line["client_bytes_up"], line["client_bytes_down"]) for line in run.history]
    assert counted == [(0, 0), (3 * up, 3 * down), (3 * up, 3 * down)]


def test_the_reports_axis_counts_the_clients_bytes(train):
    run = train(PLAIN, cluster={"group_size": 4})
    assert Comparison([run.out]).records[0].bytes == 2 * 4 * (204 + 204)
