"""`client.lockstep` against the serial executor, which other tests hold to plain PyTorch."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedloom
from fedloom.algorithms import FedProx
from fedloom.launch.check import check_job
from fedloom.model import cpu_linear, torch_private, vmap_rules
from fedloom.model.devices import torch_settings_restored
from fedloom.worker.trainers.lockstep import limits, trainer
from support.jobs import FRAGILE, PLAIN, bits, merged, results, weights, write_job
from support.odd_models import Odd, Recall
from support.tasks import Plain, accuracy, make_data
from support.zoo import WORKING, Aliased, Altered, Case, Net, convolutional

#: With batches of 4: equal clients, short last batches, one example alone, and no example at all.
SIZES = (9, 12, 3, 0, 12, 9, 1, 22, 7)
JOB = merged(PLAIN, {"client": {"batch_size": 4}, "eval": {"every": 2, "per_client": True}})
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Unequal(Altered):
    """Its metric `together` is the share of examples that were read under vmap."""

    client_sizes = SIZES

    def __init__(self, build=None, extra=None, wrap=lambda data: data, **methods):
        super().__init__(build, **methods)
        self.extra, self.wrap = extra or {}, wrap

    def clients(self):
        return {client: self.wrap(data) for client, data in super().clients().items()}

    def validation_data(self, client):
        return TensorDataset(*make_data(100 + int(client[1:]), 5 + int(client[1:]) % 2))

    def test_data(self):
        return {f"t{i:02}": TensorDataset(*make_data(200 + i, 200 if i == 3 else 4)) for i in range(40)}

    def metrics(self):
        def together(output, target, model):
            return float(torch._C._functorch.is_batchedtensor(target))

        def size(output, target, model):
            return sum(parameter.square().sum() for parameter in model.parameters())

        return {"accuracy": accuracy, "size": size, "together": together, **self.extra}


def figures(value, path=""):
    if isinstance(value, list | str | None):
        return {f"{path}: {value}": 1}
    if not isinstance(value, dict):
        return {path: value}
    return {key: leaf for name, inner in value.items() for key, leaf in figures(inner, f"{path}/{name}").items()}


@pytest.fixture
def compare(train, caplog):
    def both(task, tolerance=2e-5, **changes):
        job = merged(JOB, changes)
        serial = train(job, task=task, cluster={"group_size": 64})
        with caplog.at_level(logging.WARNING, "fedloom"):
            lockstep = train(job, task=task, client={"lockstep": True})
        assert "one by one" not in caplog.text
        torch.testing.assert_close(weights(lockstep.out), weights(serial.out), atol=tolerance, rtol=0)
        for lines in zip(results(lockstep.out), results(serial.out), strict=True):
            ours, theirs = ({k: v for k, v in figures(line).items() if "together" not in k} for line in lines)
            assert ours == pytest.approx(theirs, abs=tolerance, rel=tolerance)
        return lockstep

    return both


MOMENTUM = {"name": "sgd", "lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
ADAM = {"name": "adam", "lr": 0.01}
SETTINGS = {
    "fedavg": {},
    "momentum": {"client": {"optimizer": MOMENTUM, "epochs": 2, "clip": 0.5}},
    "one_step": {"client": {"optimizer": MOMENTUM, "batch_size": 12}, "server": {"weighting": "uniform"}},
    "one_pulled_step": {"client": {"batch_size": 12}, "algorithm": {"name": "fedprox", "mu": 0.5}},
    "adam": {"client": {"optimizer": ADAM, "schedule": "cosine"}},
    "kept": {"client": {"optimizer": ADAM, "state": "keep"}, "clients_per_round": 6, "rounds": 3},
    "averaged": {"client": {"optimizer": MOMENTUM, "state": "average"}},
    "switch": {"client": {"steps": 3, "switch": {"round": 2, "optimizer": {"name": "adafactor"}}}},
    "fedprox": {"algorithm": {"name": "fedprox", "mu": 0.5}, "client": {"optimizer": MOMENTUM, "clip": 0.5}},
    "scaffold": {"algorithm": "scaffold", "clients_per_round": 6, "rounds": 3, "client": {"local": "2.bias"}},
    "feddyn": {"algorithm": {"name": "feddyn", "alpha": 0.1}},
    "fednova": {"algorithm": "fednova", "round": {"timeout": 60}},
    "local": {"client": {"local": "2.*", "optimizer": ADAM}, "eval": {"finetune": {"steps": 1}}},
    "alone": {"algorithm": "local"},
    "compressed": {"compression": {"name": "topk", "fraction": 0.5, "download": True}, "rounds": 3},
    "simulated": {"simulate": {"seconds": {"name": "lognormal"}, "dropout": 0.3}, "rounds": 3},
    "state_at_site": {"algorithm": "scaffold", "client": {"state_at": "site"}},
    "softmax": {"server": {"weighting": {"name": "softmax", "metric": "loss"}}},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SETTINGS)
def test_unequal_clients_get_the_serial_result(compare, name, device):
    run = compare(Unequal(), **SETTINGS[name], cluster={"device": device})
    assert run.history[1]["train"]["together"] > 0.3


def images():
    """It counts on the layout that a convolution gives, as many a LeNet does."""
    parts = [nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 3, padding=3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)]
    body = nn.Sequential(*parts, nn.Conv2d(4, 6, 2, groups=2, bias=False), nn.BatchNorm2d(6), nn.AvgPool2d(2, 1, 1))
    return Net(lambda m, x: m.head(m.body(x).view(-1, 54)), body=body, head=nn.Linear(54, 3))


def ignoring(output, target):
    return functional.cross_entropy(output, target, torch.tensor([1.0, 3, 2], device=output.device), ignore_index=2)


class Observing(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("largest", torch.ones(()))

    def forward(self, x):
        self.largest = torch.maximum(self.largest, x.max())  # in evaluation too
        return super().forward(x / self.largest)


TASKS = {
    "observer": Unequal(Observing),
    "images": Unequal(images),
    "batch_norm": Unequal(lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))),
    "any_data_set": Unequal(wrap=list),
    "ignored_labels": Unequal(loss=ignoring),
    "summed_metric": Unequal(extra={"recall": Recall()}),
    "metric_outside_torch": Unequal(extra={"item": lambda *given: accuracy(*given).item()}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TASKS)
def test_layers_losses_and_metrics(compare, name, device):
    compare(TASKS[name], 1e-4, cluster={"device": device}, round={"timeout": 60})


@pytest.mark.parametrize("kind", ["tied", "frozen", "idle", "strided", "mixed", "buffers"])
def test_odd_models(compare, kind):
    compare(Odd(kind, sizes=SIZES), client={"optimizer": MOMENTUM}, algorithm="fedprox")


BATCHED = "transformer convolutional weight_norm pruned temperature two_heads binary dicts dataclass"


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", BATCHED.split())
def test_ordinary_pytorch(compare, name):
    compare(WORKING[name], rounds=1)


@pytest.mark.parametrize("device", DEVICES)
def test_bf16(compare, device):
    compare(Unequal(metrics=dict), 0.02, client={"autocast": "bf16"}, cluster={"device": device})


def test_clients_of_one_step_share_the_global_weights(compare, monkeypatch):
    monkeypatch.setattr(trainer, "Stack", type("Unusable", (), {}))
    assert compare(Unequal(convolutional), client={"batch_size": 22}).history[1]["train"]["together"] == 42 / 75


def test_large_shared_layers_go_through_onednn(compare, monkeypatch):
    shapes, linear = [], torch_private.onednn_linear
    monkeypatch.setattr(torch_private, "onednn_linear", lambda *given: shapes.append(given[0].shape) or linear(*given))
    monkeypatch.setattr(cpu_linear, "_LARGE_PRODUCT", 1)

    def build():
        rows = [nn.Unflatten(1, (2, 2)), nn.Linear(2, 5), nn.ReLU(inplace=True), nn.Flatten()]
        return nn.Sequential(*rows, nn.Linear(10, 1, bias=False), nn.Linear(1, 3))

    compare(Unequal(build), client={"batch_size": 22})
    assert bool(shapes) == torch.backends.mkldnn.is_available()


def test_small_clients_are_evaluated_together(compare):
    run = compare(Unequal())
    assert run.history[2]["validation"]["together"] == 1
    assert 0.3 < run.history[2]["test"]["together"] < 0.5  # The large client is read alone.


def test_a_group_too_wide_for_one_stack(compare, monkeypatch):
    whole = compare(Unequal(), algorithm="scaffold").history[1]["train"]["together"]
    monkeypatch.setattr(limits, "_CPU_BYTES", 2500)
    assert 0 < compare(Unequal(), algorithm="scaffold").history[1]["train"]["together"] < whole


class Reading(fedloom.Algorithm):
    def upload(self, client):
        changes = super().upload(client)
        changes["parameters"].mul_(client.optimizer.state[client.model.parameters[0]]["step"] / 4)
        return changes


def test_an_own_upload_finds_its_clients_model_and_optimizer(compare):
    compare(Unequal(), algorithm=Reading, client={"optimizer": ADAM})


class Words(Case):
    """Sentences that are mostly padding, and a model that adds up their words."""

    def __init__(self, dropout=0.0, look_up=lambda words, ids: words(ids), **options):
        def forward(model, ids):
            return model.head(model.dropout(look_up(model.words, ids).sum(1)))

        def build():
            words = nn.Embedding(6, 4, **options)
            return Net(forward, words=words, dropout=nn.Dropout(dropout), head=nn.Linear(4, 3))

        super().__init__(build, lambda x, y: ((x * 3).long().clamp(0, 5), y))

    def clients(self):
        return {f"c{at}": self.examples(at, 8) for at in range(5)}


EMBEDDINGS = {
    "padding": Words(padding_idx=0),
    "last_row": Words(look_up=lambda words, ids: functional.embedding(5 - ids, words.weight, -1)),
    "raw": Words(look_up=lambda words, ids: torch.embedding(words.weight, ids, 0)),
    "bag": Words(look_up=lambda words, ids: functional.embedding_bag(ids, words.weight, padding_idx=0)[:, None]),
    "by_frequency": Words(padding_idx=0, scale_grad_by_freq=True),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_size", [4, 8])  # with 8, clients share the global weights where they may
@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings(compare, name, batch_size, device):
    compare(EMBEDDINGS[name], client={"batch_size": batch_size}, cluster={"device": device})


def noisy(words, ids):
    vectors = words(ids)
    return vectors + torch.randn_like(vectors)


@pytest.mark.parametrize("randomness", [{}, {"dropout": 0.5}, {"look_up": noisy}])
def test_the_rehearsal_finds_a_rule_that_is_right_for_the_first_client_alone(train, monkeypatch, randomness):
    def right_for_the_first(input, weight, padding_idx=None, **options):
        rows = torch_private.behind(weight)
        if rows.ndim == 2:
            return functional.embedding(input, weight, padding_idx)
        with torch_private.outside_transform():
            places = torch_private.behind(input) + rows.shape[1] * torch.arange(len(rows)).view(-1, 1, 1)
            vectors = functional.embedding(places, rows.flatten(0, 1), padding_idx)
        return torch_private.as_batched(vectors, 0, torch_private.transform_level())

    task = Words(**randomness, padding_idx=0)
    assert not train(JOB, task=task, client={"lockstep": True}).model.words.weight[0].any()
    monkeypatch.setitem(vmap_rules._CORRECTED, functional.embedding, right_for_the_first)
    with pytest.raises(fedloom.InputError, match="other gradients"):
        train(JOB, task=task, client={"lockstep": True})


class Twins(Plain):
    def model(self):
        return nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.5), nn.Linear(32, 3))

    def clients(self):
        return dict.fromkeys("abcd", TensorDataset(torch.ones(4, 4), torch.zeros(4, dtype=torch.int64)))


@pytest.mark.parametrize("device", DEVICES)
def test_each_client_has_its_own_dropout(train, device):
    run = train(JOB, task=Twins(), client={"lockstep": True}, cluster={"device": device})
    assert len({values["loss"] for values in run.history[1]["per_client"]["train"].values()}) == 4


@pytest.mark.parametrize("device", DEVICES)
def test_same_bits_for_any_number_of_workers(train, device):
    job = merged(FRAGILE, {"client": {"lockstep": True}, "cluster": {"group_size": 4, "device": device}})
    alone, apart = (train(job, cluster={"workers": workers}) for workers in (0, 2))
    assert bits(apart.out) == bits(alone.out)
    assert results(apart.out) == results(alone.out)


def test_groups_are_wider_by_default(train):
    line = train(JOB, task={"sizes": [2] * 70}, rounds=1, client={"lockstep": True}).history[1]
    assert line["bytes_up"] == 2 * 204


def test_secure_aggregation_gets_the_same_sums(train):
    job = merged(JOB, {"task": {"sizes": [8, 8, 5], "first": "{worker}"}, "rounds": 1, "eval": {"per_client": False}})
    secure = train(job, client={"lockstep": True}, server={"aggregate": "secure"}, cluster={"workers": 3})
    plain = train(job, task={"sizes": [8, 8, 5] * 3, "first": 0})
    torch.testing.assert_close(weights(secure.out), weights(plain.out), atol=1e-5, rtol=0)


class Mislabelled(Unequal):
    def clients(self):
        clients = super().clients()
        clients["c01"].tensors[1][5] = 7
        return clients


def test_a_faulty_client_is_named_and_spoils_no_other(train, compare):
    with pytest.raises(fedloom.InputError, match=r"the client 'c01' in round 1.*Labels must run from 0"):
        train(JOB, task=Mislabelled(), client={"lockstep": True})
    assert compare(Mislabelled(), round={"on_error": "skip"}).history[1]["clients"] == 7
    assert compare(Odd(broken=("c01",), sizes=SIZES)).history[1]["clients"] == 7


def test_what_turns_out_not_to_batch_is_trained_one_by_one(train, caplog):
    task = Unequal(lambda: Net(lambda m, x: m.a(x) if len(x) > 1 else m.b(x), a=nn.Linear(4, 3), b=nn.Linear(4, 3)))
    job = merged(JOB, {"client": {"optimizer": ADAM}, "cluster": {"group_size": 64}})
    assert bits(train(job, task=task, client={"lockstep": True}).out) == bits(train(job, task=task).out)
    assert caplog.text.count("one by one, since a step reaches some parameters for some clients alone") == 1


class Sharper(FedProx):
    def gradient(self, client, batch):
        return super().gradient(client, batch)


def hooked():
    """Its hook does nothing to the first batch."""
    layer = nn.Linear(4, 3)
    layer.weight.register_hook(lambda gradient: gradient.clamp(-100, 100))
    return layer


def hooked_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    model[1].register_full_backward_hook(lambda layer, inputs, outputs: (inputs[0].clamp(-100, 100),))
    return model


def branching(model, x):
    return model.layer(x if x.sum() > 0 else -x)


REFUSED = {
    "Ditto has a train": {"algorithm": "ditto"},
    "FedKSeed has a": {"algorithm": "fedkseed"},
    "Sharper has a gradient": {"algorithm": Sharper},
    "lbfgs": {"client": {"optimizer": "lbfgs"}},
    "client.accumulate": {"client": {"accumulate": 2}},
    "fp16": {"client": {"autocast": "fp16"}},
    "client.cuda_graphs": {"client": {"cuda_graphs": True}},
    "cluster.loader_workers": {"cluster": {"loader_workers": 1}},
    "example works on one": {"privacy": {"unit": "example", "clip": 1, "delta": 1e-5, "noise": 1}},
    "cluster.parallel": {"cluster": {"parallel": "fsdp", "ranks": 2, "workers": 1}},
    "vmap cannot run.*control flow": {"task": Case(lambda: Net(branching, layer=nn.Linear(4, 3)))},
    "vmap cannot run": {"task": WORKING["lstm"]},
    "holds a Graph": {"task": WORKING["graph"]},
    "changes a parameter": {"task": WORKING["max_norm"]},
    "a hook waits for a gradient": {"task": Case(hooked)},
    "a hook waits": {"task": Case(hooked_layer)},
    "(max_norm|other gradients)": {"task": Words(max_norm=100)},
    "other gradients": {"task": Case(Aliased)},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_it_cannot_batch_is_refused_before_training(train, tmp_path, reason):
    with pytest.raises(fedloom.InputError, match=f"client.lockstep cannot batch this job, since .*{reason}"):
        train(merged(PLAIN, REFUSED[reason]), client={"lockstep": True})
    assert all(line["round"] == 0 for line in results(tmp_path / "run0"))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "on, with up to 64 clients in a group"),
        ({"client": {"lockstep": True}}, "likely to help, with about 20 clients in a pass"),
        ({"client": {"lockstep": False}}, None),
        ({"clients_per_round": 2}, None),
        ({"client": {"accumulate": 2}}, "off, since client.accumulate works on one client at a time"),
        ({"round": {"timeout": 9}}, "off, since under round.timeout a slow client would cost its whole batch"),
        (
            {"task": {"sizes": [8] * 20, "hidden": 200_000}},
            "off, since the model and its batches are too large to gain",
        ),
        ({"task": {"sizes": list(range(1, 21))}}, "off, since few clients' batches have one size"),
        ({"client": {"lockstep": True}, "clients_per_round": 2}, "unlikely to help, since its groups are small"),
    ],
)
def test_the_check_says_when_it_is_likely_to_help(tmp_path, changes, said):
    with torch_settings_restored():
        lines = list(check_job(write_job(tmp_path, merged(PLAIN, {"task": {"sizes": [8] * 20}}), **changes), []))
    assert [line for line in lines if "lockstep" in line] == ([f"lockstep:  {said}"] if said else [])
