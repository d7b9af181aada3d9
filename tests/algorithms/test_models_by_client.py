"""Messages for single clients and several global models, against plain loops. Clients take full batches."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import fedloom
from fedloom.algorithms import IFCA
from fedloom.algorithms.ifca import _spare
from fedloom.launch.check import check_job
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from support.jobs import FRAGILE, PLAIN, bits, forget_rounds_after, merged, write_job
from support.own_algorithms import Crashing
from support.personal import Validated
from support.reference import assert_weights, backward, cohorts, flat, gradient, mean, seeded, setting, with_weights
from support.tasks import make_data

JOB = merged(PLAIN, {"task": {"name": Validated}, "rounds": 3, "eval": {"per_client": True}})
MODEL_BYTES = 51 * 4
#: A delta and two losses.
IFCA_BYTES = MODEL_BYTES + 8


class Planted(Validated):
    """Each cluster of clients has its own names for the classes."""

    def __init__(self, clusters: int = 2):
        self.clusters = clusters

    def data(self, client, seed, size):
        inputs, labels = make_data(seed, size)
        return TensorDataset(inputs, (labels + int(client[1:]) % self.clusters) % 3)

    def model(self):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

    def clients(self):
        return {f"c{i:02}": self.data(f"c{i:02}", 5 * i + 2, 30 + i) for i in range(12)}

    def validation_data(self, client):
        return self.data(client, 502, 20)


def starts(count):
    return [torch.randn(51, generator=torch.Generator().manual_seed(seed)) / 2 for seed in range(count)]


class GivenStarts(IFCA):
    def start(self, server):
        super().start(server)
        server.state["parameters"] = torch.cat(starts(self.clusters))
        server.state["chosen"].fill_(True)


def loss_of(model, vector, data):
    return backward(with_weights(model, vector), data)


@pytest.mark.parametrize("group_size", [1, 4])
def test_ifca_matches_a_plain_loop(train, tmp_path, group_size):
    run = train(
        JOB,
        task={"name": Planted},
        algorithm={"name": GivenStarts, "clusters": 3},
        rounds=5,
        clients_per_round=4,
        server={"optimizer": {"name": "sgd", "lr": 1, "momentum": 0.5}},
        cluster={"group_size": group_size},
    )
    model, clients = Planted().model(), Planted().clients()
    models, speeds, idle = starts(3), [0] * 3, 0

    def best(client):
        return min(range(3), key=lambda j: loss_of(model, models[j], clients[client]))

    for line, cohort in zip(run.history[1:], cohorts(run), strict=True):
        chosen = {client: best(client) for client in cohort}
        assert {client: own["model"] for client, own in line["per_client"]["train"].items()} == chosen
        for j in set(chosen.values()):
            members = [clients[client] for client in cohort if chosen[client] == j]
            deltas = [0.1 * gradient(model, models[j], data) for data in members]
            speeds[j] = 0.5 * speeds[j] + mean(deltas, list(map(len, members)))
            models[j] = models[j] - speeds[j]
        idle += line["clusters"].count(0)
        assert (line["client_bytes_down"], line["client_bytes_up"]) == (4 * 3 * MODEL_BYTES, 4 * IFCA_BYTES)
        assert line["bytes_up"] == IFCA_BYTES * (4 if group_size == 1 else len(set(chosen.values())))
    assert idle and len(set(map(best, clients))) > 1
    assert_weights(run, models[0])
    for client, scores in run.history[-1]["per_client"]["personal"].items():
        expected = loss_of(model, models[best(client)], Planted().validation_data(client))
        assert scores["loss"] == pytest.approx(expected, abs=1e-5)
    assert evaluate(run.out, [f"task.name={__file__}:Planted"])["personal"] == pytest.approx(
        run.history[-1]["personal"]
    )
    other = next(client for client in clients if best(client))
    export(run.out, tmp_path / "own", False, other)
    model.load_state_dict(load_file(tmp_path / "own" / "model.safetensors"))
    torch.testing.assert_close(flat(model), models[best(other)])


@pytest.mark.parametrize(("clusters", "seed"), [(2, 0), (2, 1), (3, 2)])
def test_ifca_finds_planted_clusters(train, clusters, seed):
    run = train(
        JOB,
        task={"name": Planted, "clusters": clusters},
        algorithm={"name": "ifca", "clusters": clusters},
        seed=seed,
        rounds=10,
        client={"optimizer": {"name": "sgd", "lr": 0.5}, "epochs": 3},
        eval={"every": 10},
    )
    last = run.history[-1]
    pairs = {(int(client[1:]) % clusters, own["model"]) for client, own in last["per_client"]["train"].items()}
    assert len(pairs) == len({model for _, model in pairs}) == clusters
    assert last["personal"]["accuracy"] > 0.75 > last["validation"]["accuracy"]


class BadStarts(IFCA):
    """Until round 5, the first two models share one planted cluster, and the third has the other two."""

    def choose(self, client):
        choice = super().choose(client)
        if client.round > 5:
            return choice
        number = int(client.id[1:])
        model = 2 if number % 3 else number % 2
        return fedloom.Choice(self.weights_of(client.message, model), model)


@pytest.mark.parametrize(("search_rounds", "is_found"), [(30, True), (0, False)])
def test_ifca_leaves_a_wrong_grouping(train, search_rounds, is_found):
    run = train(
        JOB,
        task={"name": Planted, "clusters": 3},
        algorithm={"name": BadStarts, "clusters": 3, "search_rounds": search_rounds},
        rounds=15,
        client={"optimizer": {"name": "sgd", "lr": 0.5}, "epochs": 3},
        eval={"every": 15},
    )
    chosen = run.history[-1]["per_client"]["train"]
    pairs = {(int(client[1:]) % 3, own["model"]) for client, own in chosen.items()}
    assert (len(pairs) == len({model for _, model in pairs}) == 3) == is_found


@pytest.mark.parametrize(
    ("fit", "spare"),
    [
        ([[4, 1, 8], [0, 0, 0]], 1),
        ([[4, 1, 1.1], [4, 5, 8]], None),
        ([[4, 1, 1.5], [4, 1, 1.2], [4, 5, 8]], 1),
        ([[4, 1, 3], [4, 1, 3], [4, 5, 8]], None),
        ([[4, 1, 1.5], [4, 1, 1.5], [4, 1.1, 1.1]], None),
    ],
    ids=["idle", "two models", "redundant", "a hard cluster", "all alike"],
)
def test_ifca_spares_only_an_idle_or_redundant_model(fit, spare):
    assert _spare(torch.tensor(fit)) == spare


def test_ifca_with_one_cluster_is_fedavg_even_with_buffers_and_dropout(train):
    job = merged(FRAGILE, {"rounds": 2, "cluster": {"workers": 0}})
    assert bits(train(job, algorithm={"name": "ifca", "clusters": 1}).out) == bits(train(job).out)


class Noted(IFCA):
    """Each client's message is random, and moves its start."""

    def message(self, server, client):
        odd = {"empty": torch.zeros(0, 2), "turned": torch.arange(6).view(2, 3).T.bfloat16()}
        return odd | {"shift": torch.randn(1) / 100, "round": torch.tensor(server.round)}

    def choose(self, client):
        assert client.message["round"] == client.round and client.message["turned"][0].tolist() == [0, 3]
        weights, model = super().choose(client)
        return fedloom.Choice(weights | {"parameters": weights["parameters"] + client.message["shift"]}, model)


def test_workers_a_crash_and_a_resume_change_no_bit_under_compression(train, tmp_path):
    compression = {"name": "int8", "error_feedback": True, "download": True}
    job = merged(FRAGILE, {"algorithm": f"{__file__}:Noted", "compression": compression, "checkpoint": {"every": 2}})
    alone = train(job, cluster={"workers": 0})
    assert any(min(line["clusters"]) for line in alone.history[1:])
    (tmp_path / "crashed").touch()
    job["task"] = {"name": Crashing, "marker": tmp_path / "crashed"}
    several = train(job, cluster={"workers": 2})
    assert bits(several.out) == bits(alone.out) and any("lost_workers" in line for line in several.history)
    forget_rounds_after(several.out, 2)
    resumed = train(job, cluster={"workers": 0}, out=several.out)
    assert bits(resumed.out) == bits(alone.out)
    for key in ("clusters", "train", "client_bytes_up", "client_bytes_down"):
        assert [line[key] for line in resumed.history[1:]] == [line[key] for line in alone.history[1:]]


def test_compression_packs_the_chosen_model_alone(train):
    line = train(JOB, algorithm="ifca", rounds=1, compression={"name": "int8", "download": True}).history[1]
    assert line["bytes_up"] == line["client_bytes_up"] == 4 * (51 + 4 + 8)
    assert line["client_bytes_down"] == 4 * (2 * 51 + 4)


@pytest.mark.parametrize(
    "changes",
    [
        {"asynchronous": {"buffer": 4, "concurrency": 4}},
        {"round": {"timeout": 100, "on_error": "skip"}},
        {"client": {"state": "keep", "state_at": "master"}},
    ],
    ids=["buffered", "time limit", "state"],
)
def test_settings_that_change_nothing_here_give_ifca_the_same_model(train, changes):
    assert_weights(train(JOB, algorithm="ifca", **changes), flat(train(JOB, algorithm="ifca").model))


class Scaled(fedloom.Algorithm):
    """Each client starts from the global model times a number of its own."""

    def message(self, server, client):
        return {"parameters": server.state["parameters"] * (1 + server.clients.index(client) / server.sizes[client])}


@pytest.mark.parametrize("changes", [{}, {"server": {"clip": 100, "weighting": "examples"}}], ids=["mean", "clip"])
def test_a_message_takes_the_place_of_the_broadcast(train, monkeypatch, changes):
    monkeypatch.setattr("fedloom.aggregation.messages._IN_MEMORY_BYTES", 300)
    run = train(JOB, algorithm=Scaled, cluster={"group_size": 3}, **changes)
    model, x, clients = setting()
    factors = {client: 1 + index / len(data) for index, (client, data) in enumerate(clients.items())}
    for _ in range(3):
        deltas = [0.1 * gradient(model, x * factors[client], data) for client, data in clients.items()]
        x = x - mean(deltas, list(map(len, clients.values())))
    assert_weights(run, x)
    assert run.history[-1]["client_bytes_down"] == 4 * MODEL_BYTES
    for client, scores in run.history[-1]["per_client"]["personal"].items():
        expected = loss_of(model, x * factors[client], Validated().validation_data(client))
        assert scores["loss"] == pytest.approx(expected, abs=1e-5)
    assert evaluate(run.out, [])["personal"] == pytest.approx(run.history[-1]["personal"])


class Silent(fedloom.Algorithm):
    def message(self, server, client):
        return {"unused": torch.ones(2)} if client == "c01" else {}


class Content(fedloom.Algorithm):
    def choose(self, client):
        client.evaluate()
        return fedloom.Choice()


SIMULATED = {"privacy": {"clip": 1, "noise": 1, "delta": 1e-5, "seed": 7}}
SECURE = {"server": {"aggregate": "secure"}}


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [(Silent, SIMULATED), (Silent, {"server": {"aggregate": "median"}}), (Content, SIMULATED), (Content, SECURE)],
)
def test_a_message_or_a_choice_that_changes_nothing_gives_fedavg_under_other_reducers(train, algorithm, changes):
    assert_weights(train(JOB, algorithm=algorithm, **changes), flat(train(JOB, **changes).model))


def test_fedrep_works_with_secure_sums(train):
    assert_weights(train(JOB, algorithm="fedrep", **SECURE), flat(train(JOB, algorithm="fedrep").model))


def test_the_check_tries_messages_and_choices(tmp_path):
    said = list(check_job(write_job(tmp_path, PLAIN, algorithm=f"{__file__}:Noted"), []))
    assert any("4 clients, at most 848 B up and 504 B down" in line for line in said)


@pytest.mark.parametrize(
    ("methods", "said"),
    [
        ({"message": lambda *_: None}, r"message\(\) gave a NoneType"),
        ({"message": lambda *_: {"rate": 0.1}}, "only tensors"),
        ({"choose": lambda *_: 1}, "not a fedloom.Choice"),
        ({"choose": lambda *_: fedloom.Choice(model=1)}, "from 0 to 0"),
        ({"choose": lambda _, client: fedloom.Choice({"x": client.message["parameters"].add_(1)})}, "changed client"),
        ({"models": lambda _: []}, "number of parameters"),
        ({"models": lambda _: [7]}, r"not torch.float32 \[7\]"),
        ({"models": lambda _: [51]}, "updates.by_model"),
        ({"start": lambda _, server: len(server.clients)}, r"server.clients is not known in start\(\)"),
    ],
)
def test_a_mistake_is_named(train, methods, said):
    with pytest.raises(fedloom.InputError, match=said):
        train(PLAIN, algorithm=type("Wrong", (fedloom.Algorithm,), methods))


@pytest.mark.parametrize("local", [[], ["2.*"]], ids=["by default", "named"])
def test_fedrep_matches_a_plain_loop(train, local):
    run = train(JOB, algorithm={"name": "fedrep", "head_passes": 3}, client={"local": local}, clients_per_round=3)
    start, clients = seeded(Validated().model), Validated().clients()
    body, heads = start[0], {client: copy.deepcopy(start[2]) for client in clients}
    for cohort in cohorts(run):
        bodies = []
        for client in cohort:
            model = nn.Sequential(copy.deepcopy(body), nn.Tanh(), heads[client])
            for part in (model[2], model[2], model[2], model[0]):
                backward(model, clients[client])
                torch.optim.SGD(part.parameters(), 0.1).step()
            bodies.append(flat(model[0]))
        body = with_weights(body, mean(bodies, [len(clients[client]) for client in cohort]))
    torch.testing.assert_close(flat(run.model[0]), flat(body))
    last = run.history[-1]
    for client, scores in last["per_client"]["personal"].items():
        inputs, labels = Validated().validation_data(client).tensors
        assert scores["loss"] == pytest.approx(cross_entropy(heads[client](body(inputs).tanh()), labels).item())
    assert last["client_bytes_up"] == last["client_bytes_down"] == 3 * 30 * 4
