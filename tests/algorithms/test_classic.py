"""Each algorithm against a few lines of plain PyTorch, with partial participation and unequal clients."""

import copy
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedloom
from support.jobs import FRAGILE, PLAIN, bits, merged, results, write_job
from support.own_algorithms import Quadratics
from support.reference import assert_weights, backward, cohorts, flat, gradient, mean, setting, with_weights

EXAMPLES = Path(__file__).parents[2] / "examples"
OWN = Path(__file__).parents[1] / "support" / "own_algorithms.py"
SOME = merged(PLAIN, {"rounds": 5, "clients_per_round": 3, "client": {"epochs": 3}, "eval": {"per_client": True}})


def descend(model, x, data, steps=3, lr=0.1, correct=lambda y: 0):
    y = x
    for _ in range(steps):
        y = y - lr * (gradient(model, y, data) + correct(y))
    return y


def sizes(clients, cohort):
    return [len(clients[client]) for client in cohort]


def test_fedprox(train):
    run = train(SOME, algorithm={"name": "fedprox", "mu": 0.7})
    model, x, clients = setting()
    for cohort in cohorts(run):
        trained = [descend(model, x, clients[c], correct=lambda y, x=x: 0.7 * (y - x)) for c in cohort]
        x = mean(trained, sizes(clients, cohort))
    assert len({tuple(cohort) for cohort in cohorts(run)}) > 1
    assert_weights(run, x)


def test_scaffold_matches_the_papers_option_two(train):
    run = train(SOME, algorithm="scaffold", cluster={"group_size": 2})
    model, x, clients = setting()
    own = dict.fromkeys(clients, torch.zeros_like(x))
    for cohort in cohorts(run):
        c = sum(own.values()) / 4
        trained = {i: descend(model, x, clients[i], correct=lambda y, i=i, c=c, own=own: c - own[i]) for i in cohort}
        own = own | {i: own[i] - c + (x - y) / (3 * 0.1) for i, y in trained.items()}
        x = sum(trained.values()) / 3
    assert_weights(run, x)

    checkpoints = run.out / "checkpoints"
    newest = (max(home.iterdir(), key=lambda f: int(f.name.split("-")[0])) for home in checkpoints.glob("clients/*/*"))
    stored = sum(load_file(path)["algorithm/variate"] for path in newest)
    torch.testing.assert_close(load_file(checkpoints / "round-000005/state.safetensors")["state/variates"], stored)


def test_scaffold_with_momentum_keeps_the_mean_raw_gradient(train):
    run = train(SOME, algorithm="scaffold", client={"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.5}})
    model, x, clients = setting()
    own = dict.fromkeys(clients, torch.zeros_like(x))
    for cohort in cohorts(run):
        c, trained = sum(own.values()) / 4, []
        for i in cohort:
            y, velocity, raw = x, 0, []
            for _ in range(3):
                raw.append(gradient(model, y, clients[i]))
                velocity = 0.5 * velocity + raw[-1] - own[i] + c
                y = y - 0.1 * velocity
            own[i] = sum(raw) / 3
            trained.append(y)
        x = sum(trained) / 3
    assert_weights(run, x)


def test_scaffold_reaches_the_optimum_where_fedavg_stalls(train):
    job = merged(PLAIN, {"task": {"name": f"{OWN}:Quadratics"}, "rounds": 40})
    client = {"optimizer": {"name": "sgd", "lr": 0.01}, "epochs": 20}
    inputs, targets = map(torch.cat, zip(*(data.tensors for data in Quadratics().clients().values()), strict=True))
    optimum = torch.linalg.lstsq(inputs, targets).solution.flatten()
    distance = {
        name: (flat(train(job, algorithm=name, client=client).model) - optimum).norm()
        for name in ("scaffold", "fedavg")
    }
    assert distance["scaffold"] < 1e-4
    assert distance["fedavg"] > 0.1


@pytest.mark.parametrize("rho", [0, 0.6])
def test_fednova(train, rho):
    task = {"name": f"{OWN}:Repeated"}  # so that the number of batches matters, and their order does not
    client = {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": rho}, "epochs": 1, "batch_size": 2}
    run = train(SOME, task=task, algorithm="fednova", client=client)
    model, x, clients = setting()
    for cohort in cohorts(run):
        directions, lengths = [], []
        for i in cohort:
            y, velocity, reach, length = x, 0, 0, 0
            for _ in range(math.ceil(len(clients[i]) / 2)):
                velocity, reach = rho * velocity + gradient(model, y, clients[i][:1]), rho * reach + 1
                y, length = y - 0.05 * velocity, length + reach
            directions.append((x - y) / length)
            lengths.append(length)
        x = x - mean(lengths, sizes(clients, cohort)) * mean(directions, sizes(clients, cohort))
    assert_weights(run, x)


@pytest.mark.parametrize("name", ["fedadam", "fedyogi", "fedadagrad"])
def test_adaptive_server_optimizers(train, name):
    run = train(SOME, server={"optimizer": {"name": name, "lr": 0.02}})
    model, x, clients = setting()
    m, v, beta1 = 0, torch.full_like(x, 1e-6), 0 if name == "fedadagrad" else 0.9
    for cohort in cohorts(run):
        d = x - mean([descend(model, x, clients[c]) for c in cohort], sizes(clients, cohort))
        m = beta1 * m + (1 - beta1) * d
        v = {
            "fedadagrad": v + d**2,
            "fedadam": 0.99 * v + 0.01 * d**2,
            "fedyogi": v - 0.01 * d**2 * (v - d**2).sign(),
        }[name]
        x = x - 0.02 * m / (v.sqrt() + 1e-3)
    assert_weights(run, x)


def local_adam(model, x, data, state, make=lambda parameters: torch.optim.NAdam(parameters, lr=0.01)):
    local = with_weights(model, x)
    optimizer = make(local.parameters())
    if state:
        optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state)})
    for _ in range(3):
        backward(local, data)
        optimizer.step()
    return flat(local), optimizer.state_dict()["state"]


@pytest.mark.parametrize("mode", ["reset", "keep", "average"])
def test_client_optimizer_state(train, mode):
    run = train(SOME, client={"optimizer": {"name": "NAdam", "lr": 0.01}, "state": mode}, cluster={"group_size": 2})
    model, x, clients = setting()
    states = {}
    for cohort in cohorts(run):
        trained, new = zip(*(local_adam(model, x, clients[c], states.get(c)) for c in cohort), strict=True)
        shares = sizes(clients, cohort)
        x = mean(trained, shares)
        if mode == "keep":
            states |= dict(zip(cohort, new, strict=True))
        elif mode == "average":
            average = {p: {key: mean([s[p][key] for s in new], shares) for key in new[0][p]} for p in new[0]}
            states = dict.fromkeys(clients, average)
    assert_weights(run, x, 1e-5)


def test_an_averaged_step_counter_grows_by_the_rounded_mean(train):
    client = {"optimizer": {"name": "adam"}, "state": "average", "batch_size": 2}
    run = train(PLAIN, client=client)  # 3, 5, 2 and 6 steps for 5, 9, 3 and 12 examples: a mean of 4.76
    assert load_file(run.out / "checkpoints/round-000002/state.safetensors")["state/client-optimizer/0.bias/step"] == 10


@pytest.mark.parametrize("mode", ["keep", "average"])
def test_a_switch_drops_the_state_and_keeps_weight_decay(train, mode):
    first = {"name": "adam", "lr": 0.01, "weight_decay": 0.1}
    switch = {"round": 2, "optimizer": {"name": "adam", "lr": 0.03}}
    run = train(SOME, rounds=2, client={"optimizer": first, "state": mode, "switch": switch})
    model, x, clients = setting()
    for cohort, lr in zip(cohorts(run), (0.01, 0.03), strict=True):
        make = lambda parameters, lr=lr: torch.optim.Adam(parameters, lr, weight_decay=0.1)  # noqa: E731
        x = mean([local_adam(model, x, clients[c], None, make)[0] for c in cohort], sizes(clients, cohort))
    assert_weights(run, x, 1e-5)


def test_schedules_scale_both_learning_rates(train):
    client, server = {"name": "step", "every": 2, "gamma": 0.5}, {"name": "cosine", "warmup": 2}
    run = train(SOME, client={"schedule": client}, server={"schedule": server})
    model, x, clients = setting()
    for cohort, lr, factor in zip(cohorts(run), (0.1, 0.1, 0.05, 0.05, 0.025), (0.5, 1, 1, 0.75, 0.25), strict=True):
        x = x - factor * (x - mean([descend(model, x, clients[c], lr=lr) for c in cohort], sizes(clients, cohort)))
    assert_weights(run, x)


def test_a_schedules_length_is_fixed_at_the_first_start(train, tmp_path):
    job = merged(PLAIN, {"client": {"schedule": {"name": "cosine", "floor": 0.1}}})
    train(job, rounds=2, out=tmp_path / "raised")
    raised = train(job, rounds=4, out=tmp_path / "raised")
    assert bits(raised.out) == bits(
        train(job, rounds=4, client={"schedule": job["client"]["schedule"] | {"rounds": 2}}).out
    )
    assert bits(raised.out) != bits(train(job, rounds=4).out)


def test_the_sharpness_aware_example(train):
    run = train(SOME, algorithm={"name": f"{EXAMPLES}/sam.py:Sam", "rho": 0.3})
    model, x, clients = setting()
    first_losses = [backward(with_weights(model, x), clients[c]) for c in cohorts(run)[0]]
    for cohort in cohorts(run):
        trained = []
        for c in cohort:
            y = x
            for _ in range(3):
                g = gradient(model, y, clients[c])
                y = y - 0.1 * gradient(model, y + 0.3 * g / g.norm(), clients[c])
            trained.append(y)
        x = mean(trained, sizes(clients, cohort))
    assert_weights(run, x)
    one_step = train(SOME, rounds=1, client={"epochs": 1}, algorithm={"name": f"{EXAMPLES}/sam.py:Sam", "rho": 0.3})
    reported = [metrics["loss"] for _, metrics in sorted(one_step.history[1]["per_client"]["train"].items())]
    assert reported == pytest.approx(first_losses), "the second pass must stay out of the metrics"


def test_the_example_that_chooses_by_last_loss(train):
    run = train(SOME, clients_per_round=2, algorithm=f"{EXAMPLES}/worst_first.py:WorstFirst")
    last = dict.fromkeys(["c00", "c01", "c02", "c03"], math.inf)
    for line in run.history[1:]:
        losses = {client: metrics["loss"] for client, metrics in line["per_client"]["train"].items()}
        assert set(losses) == set(sorted(last, key=last.get, reverse=True)[:2])
        last |= losses


@pytest.mark.parametrize("name", ["sam.py", "worst_first.py"])
def test_the_examples_are_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 50


def test_an_algorithm_of_ones_own_sends_and_keeps_named_tensors(train):
    run = train(PLAIN, rounds=3, algorithm=f"{OWN}:Chatty", cluster={"group_size": 3})
    assert [line["best"] for line in run.history[1:]] == [12, 24, 36]
    assert run.history[3]["echoes"] == {"c00": [], "c01": [12], "c02": [12, 12], "c03": [12, 12, 12]}
    assert run.history[3]["counts"] == {"uploads": 4}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": f"{OWN}:Undeclared"}, "'extra' is not declared"),
        ({"algorithm": f"{OWN}:Stranger"}, "selected 'nobody'"),
        ({"algorithm": "fednova", "client": {"optimizer": "adam"}}, "sgd with plain momentum"),
        ({"algorithm": "fednova", "client": {"optimizer": {"momentum": 0.9}, "state": "keep"}}, "starts at zero"),
        ({"algorithm": "scaffold", "client": {"optimizer": "lbfgs"}}, "one dense gradient"),
        ({"algorithm": "fedprox", "client": {"optimizer": "sparseadam"}}, "every gradient dense"),
        ({"algorithm": {"name": "fedprox", "mu": -1}}, "algorithm.mu"),
        ({"client": {"optimizer": "lbfgs", "state": "keep"}}, "client.state: reset"),
        ({"client": {"optimizer": "fedadam"}}, "is a server optimizer"),
        ({"server": {"optimizer": "lbfgs"}}, "cannot run on the server"),
        ({"server": {"weighting": {"name": "softmax", "metric": "accuracy"}}}, "needs validation data"),
        ({"server": {"weighting": {"name": "softmax", "metric": "acuracy"}}}, "Did you mean 'accuracy'"),
    ],
)
def test_what_has_no_meaning_is_refused_with_a_reason(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, **changes)


MOMENTUM = {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.5}}
VARIANTS = {
    "scaffold": {"algorithm": "scaffold", "server": {"optimizer": "fedyogi"}},
    "fedprox": {"algorithm": "fedprox", "server": {"optimizer": "fedadam"}, "client": {"steps": 3}},
    "fednova": {"algorithm": "fednova", "server": {"optimizer": "fedadagrad"}, "client": MOMENTUM},
    "keep": {"client": {"state": "keep", "switch": {"round": 4, **MOMENTUM}}},
    "average": {"client": {"state": "average", "switch": {"round": 4, **MOMENTUM}}},
    "sam": {"algorithm": f"{EXAMPLES}/sam.py:Sam"},
    "worst_first": {"algorithm": f"{EXAMPLES}/worst_first.py:WorstFirst"},
    "int8": {"compression": "int8"},
    "median": {"server": {"aggregate": "median", "clip": 0.2}, "cluster": {"group_size": 1}},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_same_bits_with_other_workers_a_killed_one_and_a_resume(cli, train, tmp_path, variant):
    marker = tmp_path / "marker"
    job = merged(merged(FRAGILE, VARIANTS[variant]), {"task": {"name": f"{OWN}:Crashing", "marker": str(marker)}})
    alone = train(job, rounds=6, cluster={"workers": 0})
    marker.touch()
    path = write_job(tmp_path, job)
    assert "lost worker" in cli("run", path, "rounds=2", "cluster.workers=2")
    assert "resuming" in cli("run", path, "rounds=6", "cluster.workers=3")
    assert bits(tmp_path / "run") == bits(alone.out)
    assert results(tmp_path / "run") == results(alone.out)
