"""An algorithm gets what it asks for, or a refusal. Nothing that it is handed changes behind its back."""

import json
import random
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.system.files import crc_of, write_sealed
from support.jobs import PLAIN, bits, merged
from support.reference import assert_weights, gradient, mean, setting
from support.tasks import Plain, make_data

SIZES = (5, 9, 3, 12)
LARGE = merged(PLAIN, {"task": {"hidden": 3000}, "rounds": 4})  # large enough for its memory to be used again


def first_deltas():
    model, x, clients = setting()
    return x, [0.1 * gradient(model, x, data) for data in clients.values()]


class Mean(fedloom.Task):
    """One weight, and squared error."""

    def __init__(self, values: dict[str, list[float]]):
        self.values = values

    def model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def clients(self):
        targets = {client: torch.tensor(values).view(-1, 1) for client, values in self.values.items()}
        return {client: TensorDataset(torch.ones_like(target), target) for client, target in targets.items()}

    def loss(self, output, target):
        return nn.functional.mse_loss(output, target)


UNEQUAL = merged(PLAIN, {"task": {"name": Mean, "values": {"a": [0] * 9, "b": [1]}}, "algorithm": "scaffold"})


@pytest.mark.parametrize(("weighting", "optimum"), [("examples", 0.1), ("uniform", 0.5)])
def test_scaffold_finds_the_optimum_of_its_weighting(train, weighting, optimum):
    run = train(UNEQUAL, rounds=40, client={"epochs": 3}, server={"weighting": weighting})
    assert run.model.weight.item() == pytest.approx(optimum, abs=1e-4)


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
def test_scaffolds_mean_is_over_all_clients_that_have_examples_also_those_never_sampled(train, weighting):
    sizes = [(7 * index) % 5 for index in range(20)]  # more than a worker announces
    job = {"task": {"sizes": sizes}, "algorithm": "scaffold", "server": {"weighting": weighting}}
    run = train(PLAIN, **job, rounds=4, clients_per_round=5, eval={"per_client": True})
    model, x, clients = setting(sizes=sizes)
    weights = {id: len(data) if weighting == "examples" else min(1, len(data)) for id, data in clients.items()}
    own = dict.fromkeys(clients, torch.zeros_like(x))
    for line in run.history[1:]:
        c, cohort = mean(own.values(), weights.values()), list(line["per_client"]["train"])
        raw = {id: gradient(model, x, clients[id]) for id in cohort}
        x = x - 0.1 * mean([raw[id] - own[id] + c for id in cohort], [weights[id] for id in cohort])
        own |= raw
    assert_weights(run, x)


def test_a_scaffold_run_whose_sum_has_no_weights_resumes_with_the_right_one(train):
    """Format 1 stored Σ cᵢ under any weighting."""
    job = merged(UNEQUAL, {"server": {"weighting": "examples"}, "client": {"epochs": 3}})
    out = train(job).out
    shutil.rmtree(out / "checkpoints" / "round-000001", ignore_errors=True)
    folder = out / "checkpoints" / "round-000002"
    state, manifest = load_file(folder / "state.safetensors"), json.loads((folder / "manifest.json").read_text())
    state["state/variates"] = state.pop("state/weighted-variates") * 0 + 123
    save_file(state, folder / "state.safetensors")
    del manifest["crc"]
    write_sealed(folder / "manifest.json", manifest | {"state_crc": crc_of(folder / "state.safetensors")})
    assert train(job, rounds=4, out=out).model.weight.item() == pytest.approx(train(job, rounds=4).model.weight.item())


class Validated(Plain):
    def validation_data(self, client):
        return TensorDataset(*make_data(50 + int(client[1:]), 6))

    def metrics(self):
        return {"brier": self.brier, "odd": self.brier}

    def brier(self, output, target, model):
        return (output.softmax(1) - nn.functional.one_hot(target, 3)).square().sum(1).mean()


class Weights(fedloom.Algorithm):
    def update(self, server, updates):
        super().update(server, updates)
        server.log["scores"] = torch.tensor([[client.score, client.weight] for client in updates.clients])


@pytest.mark.parametrize(
    ("keys", "sign"),
    [
        ({"metric": "loss"}, -1),
        ({"metric": "brier"}, -1),
        ({"metric": "odd"}, 1),
        ({"metric": "odd", "mode": "min"}, -1),
    ],
)
def test_softmax_weighting_favours_the_better_clients(train, caplog, keys, sign):
    weighting = {"name": "softmax", "temperature": 0.1, **keys}
    run = train(PLAIN, task={"name": Validated}, algorithm=Weights, rounds=1, server={"weighting": weighting})
    scores, weights = torch.tensor(run.history[1]["scores"]).T
    torch.testing.assert_close(weights, (sign * scores / 0.1).softmax(0))
    x, deltas = first_deltas()
    assert_weights(run, x - mean(deltas, weights))
    assert ("set server.weighting.mode" in caplog.text) == ("mode" not in keys)


class Keeper(fedloom.Algorithm):
    """Keeps what it is handed, and uses it a round later."""

    def start(self, server):
        super().start(server)
        server.state["first"] = server.state["parameters"]

    def select(self, server, count):
        random.shuffle(server.clients)
        return server.clients[:3]

    def update(self, server, updates):
        earlier = server.state.get("delta", torch.zeros(()))
        server.log["drift"] = (earlier - updates["parameters"]).norm()
        server.state["delta"], server.state["before"] = updates["parameters"], server.state["parameters"]
        server.step(updates["parameters"] + 0.5 * earlier + 0.1 * (server.state["parameters"] - server.state["first"]))
        server.log["moved"] = (server.state["before"] - server.state["parameters"]).norm()


def test_what_an_algorithm_keeps_stays_as_it_was_so_a_resume_changes_no_bit(train):
    job = LARGE | {"algorithm": Keeper}
    whole, half = train(job), train(job, rounds=2)
    assert all(line["drift"] > 0 and line["moved"] > 0 for line in whole.history[1:])
    assert bits(train(job, out=half.out).out) == bits(whole.out)


class Hoarder(fedloom.Algorithm):
    hoard = []  # noqa: RUF012

    def upload(self, client):
        upload = super().upload(client)
        self.hoard.extend((tensor, tensor.clone()) for tensor in (upload["parameters"], client.message["parameters"]))
        return upload


def test_a_worker_writes_over_no_delta_or_message_that_is_still_held(train):
    train(LARGE, algorithm=Hoarder, rounds=2, cluster={"group_size": 2})
    assert len(Hoarder.hoard) == 16 and all(torch.equal(*pair) for pair in Hoarder.hoard)


class WithReplacement(fedloom.Algorithm):
    def select(self, server, count):
        return ["c01", "c00", "c01", "c03", "c01"]

    def update(self, server, updates):
        super().update(server, updates)
        server.log["shares"] = {client.id: client.weight for client in updates.clients}


def test_a_client_that_is_selected_three_times_counts_three_times(train):
    x, (a, b, _, d) = first_deltas()
    run = train(PLAIN, algorithm=WithReplacement, rounds=1, cluster={"group_size": 4})
    assert_weights(run, x - (5 * a + 27 * b + 12 * d) / 44)
    assert run.history[1]["shares"] == pytest.approx({"c00": 5 / 44, "c01": 27 / 44, "c03": 12 / 44})
    assert_weights(train(PLAIN, algorithm=WithReplacement, rounds=1, server={"aggregate": "median"}), x - b)


class Sized(fedloom.Algorithm):
    def select(self, server, count):
        return sorted(server.clients, key=server.sizes.get)[-2:]


def test_select_sees_the_clients_sizes(train):
    run = train(PLAIN, task={"sizes": [*range(1, 30), 2]}, algorithm=Sized)
    assert [line["examples"] for line in run.history] == [0, 57, 57]


def algorithm(**methods):
    return type("Mine", (fedloom.Algorithm,), methods)


def uploading(name, reduce):
    return algorithm(uploads=lambda self: {name: fedloom.Upload(51, reduce)})


def training(action):
    return algorithm(train=lambda self, client: action(client))


def updating(action):
    return algorithm(update=lambda self, server, updates: action(server))


PRIVACY = {"clip": 1, "noise": 1, "delta": 1e-5}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": uploading("parameters", "each"), "server": {"aggregate": "median"}}, "delta is not one"),
        ({"algorithm": uploading("parameters", "sum"), "server": {"aggregate": "median"}}, "delta is not one"),
        ({"algorithm": uploading("top", "each"), "server": {"aggregate": "trimmed_mean"}}, "delta is not one"),
        ({"algorithm": uploading("parameters", "each"), "server": {"clip": 1}}, "remove server.clip"),
        ({"algorithm": uploading("mine", "mean"), "server": {"clip": 1}}, "has none"),
        ({"algorithm": uploading("parameters", "each"), "compression": "int8"}, "remove compression"),
        ({"algorithm": uploading("parameters", "sum"), "privacy": PRIVACY}, "remove privacy"),
        ({"algorithm": uploading("parameters", "average")}, "Choose from: mean"),
        ({"algorithm": training(lambda client: client.state.update(n=torch.ones(1)))}, "Set keeps_client_state"),
        ({"algorithm": training(lambda client: client.message["parameters"].mul_(2))}, "Clone it"),
        ({"algorithm": updating(lambda server: server.state.update(n=1))}, r"Wrap a number in torch\.tensor"),
        ({"algorithm": updating(lambda server: server.log.update(round=7))}, "would replace a figure"),
        ({"algorithm": updating(lambda server: server.log.update(seen={1}))}, "only JSON values"),
        ({"algorithm": updating(lambda server: server.sizes), "privacy": PRIVACY}, "does not cover the clients' sizes"),
        ({"algorithm": algorithm(start=lambda self, server: server.sizes)}, "not known in start"),
        ({"algorithm": "scaffold", "server": {"weighting": {"name": "softmax", "metric": "loss"}}}, "Use examples or"),
    ],
)
def test_what_would_be_lost_or_ignored_is_refused_even_when_errors_are_skipped(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, **changes, round={"on_error": "skip"})


def test_a_server_optimizer_that_is_never_used_is_reported(train, caplog):
    train(PLAIN, server={"optimizer": "fedadam"})
    assert "had no effect" not in caplog.text
    train(PLAIN, algorithm=updating(lambda server: None), server={"optimizer": "fedadam"})
    assert "server.optimizer had no effect" in caplog.text


@pytest.mark.parametrize("method", ["__init__", "model", "clients", "test_data", "forward", "loss", "metrics"])
def test_sys_exit_in_a_task_is_an_error(train, method):
    task = type("Quitter", (Plain,), {method: lambda self, *given: sys.exit()})
    with pytest.raises(fedloom.FedloomError, match=r"called sys\.exit\(\)"):
        train(PLAIN | {"task": task}, round={"on_error": "skip"})


@pytest.mark.parametrize("method", ["start", "select", "broadcast", "update", "train"])
def test_sys_exit_in_an_algorithm_is_an_error(train, method):
    with pytest.raises(fedloom.FedloomError, match=r"called sys\.exit\(\)"):
        train(PLAIN, algorithm=algorithm(**{method: lambda self, *given: sys.exit(0)}))


class Drawing(fedloom.Algorithm):
    def select(self, server, count):
        server.model()
        sizes = torch.tensor([float(server.sizes[client]) for client in server.clients])
        return [server.clients[index] for index in torch.multinomial(sizes, 3)]


def test_counting_the_clients_and_building_the_model_draw_none_of_the_algorithms_numbers(train):
    job = merged(PLAIN, {"task": {"sizes": [*range(1, 30)]}, "algorithm": Drawing, "eval": {"every": 0}})
    known = {f"c{index:02}": index + 1 for index in range(29)}

    class Knowing(fedloom.Algorithm):
        def select(self, server, count):
            return [
                server.clients[index] for index in torch.multinomial(torch.tensor([*map(float, known.values())]), 3)
            ]

    assert bits(train(job).out) == bits(train(job, algorithm=Knowing).out)


def test_a_layer_that_one_client_freezes_trains_for_the_next(train):
    def freeze_for_the_first(self, client):
        if client.id == "c00":
            client.model.module[0].requires_grad_(False)
        fedloom.Algorithm.train(self, client)

    x, deltas = first_deltas()
    deltas[0][:30] = 0
    assert_weights(train(PLAIN, algorithm=algorithm(train=freeze_for_the_first), rounds=1), x - mean(deltas, SIZES))


def test_a_client_may_take_no_step_under_a_clip(train):
    run = train(PLAIN, algorithm=training(lambda client: None), client={"clip": 1})
    assert_weights(run, first_deltas()[0])
