"""FedProto, HeteroFL, gossip, FedDF and FedEx-LoRA in examples/, each against a plain loop of full batches."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, kl_div

from support.jobs import PLAIN, merged
from support.pages import ROOT
from support.personal import Validated
from support.reference import assert_weights, backward, cohorts, flat, gradient, mean, setting, with_weights

JOB = merged(PLAIN, {"task": {"name": Validated}, "rounds": 3, "eval": {"per_client": True}})


def example(name, **options):
    return {"name": f"{ROOT}/examples/{name}", **options}


def assert_personal(run, models):
    for client, model in models.items():
        loss = backward(model, Validated().validation_data(client))
        assert run.history[-1]["per_client"]["personal"][client]["loss"] == pytest.approx(loss, abs=1e-5)


def test_fedproto(train):
    algorithm = example("fedproto.py:FedProto", mu=2, classes=3, features=6)
    run = train(JOB, algorithm=algorithm, client={"local": ["*"]})
    start, _, clients = setting()
    models = {client: copy.deepcopy(start) for client in clients}
    prototypes = None
    for _ in range(3):
        for client, model in models.items():
            inputs, labels = clients[client].tensors
            backward(model, clients[client])
            if prototypes is not None:
                (2 * (model[:2](inputs) - prototypes[labels]).square().mean()).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        features = torch.cat([models[client][:2](data.tensors[0]) for client, data in clients.items()]).detach()
        labels = torch.cat([data.tensors[1] for data in clients.values()])
        prototypes = torch.stack([features[labels == label].mean(0) for label in range(3)])
    assert_personal(run, models)
    assert run.history[-1]["client_bytes_up"] == 4 * (18 + 3) * 4
    assert run.history[-1]["client_bytes_down"] == 4 * (18 * 4 + 3)


def narrow(model, units):
    """A model that really is smaller."""
    small = nn.Sequential(nn.Linear(4, units), nn.Tanh(), nn.Linear(units, 3))
    small.load_state_dict({name: model.state_dict()[name][corner(one)] for name, one in small.state_dict().items()})
    return small


def corner(tensor):
    return tuple(map(slice, tensor.shape))


@pytest.mark.parametrize("group_size", [1, 4])
def test_heterofl(train, group_size):
    algorithm = example("heterofl.py:HeteroFL", widths=[1, 0.5, 0.25])
    run = train(JOB, algorithm=algorithm, cluster={"group_size": group_size})
    model, _, clients = setting()
    units = dict(zip(clients, [6, 3, 2, 6], strict=True))
    for _ in range(3):
        sums, weights = ({name: torch.zeros_like(one) for name, one in model.state_dict().items()} for _ in "sw")
        for client, data in clients.items():
            small = narrow(model, units[client])
            backward(small, data)
            torch.optim.SGD(small.parameters(), 0.1).step()
            for name, tensor in small.state_dict().items():
                sums[name][corner(tensor)] += len(data) * tensor
                weights[name][corner(tensor)] += len(data)
        model.load_state_dict({name: sums[name] / weights[name] for name in sums})
    assert_weights(run, flat(model))
    assert_personal(run, {client: narrow(model, units[client]) for client in clients})
    sizes = [len(flat(narrow(model, count))) for count in units.values()]
    assert run.history[-1]["client_bytes_up"] == 4 * sum(sizes)
    assert run.history[-1]["client_bytes_down"] == 4 * sum(sizes) + 4 * 8  # and the number of each client's model


def test_models_of_different_sizes_are_compressed_at_their_own_sizes(train):
    algorithm = example("heterofl.py:HeteroFL", widths=[1, 0.5])
    run = train(JOB, algorithm=algorithm, compression={"name": "int8", "error_feedback": True})
    assert run.history[-1]["bytes_up"] == run.history[-1]["client_bytes_up"] == 2 * (51 + 4) + 2 * (27 + 4)
    assert_weights(run, flat(train(JOB, algorithm=algorithm).model), tolerance=1e-3)


def test_gossip(train):
    run = train(JOB, algorithm=example("gossip.py:Gossip"), rounds=4, clients_per_round=3)
    model, x, clients = setting()
    ring, own = list(clients), [x] * 4

    def mixed(place):
        return (own[place - 1] + own[place] + own[(place + 1) % 4]) / 3

    for cohort in cohorts(run):
        own = [
            mixed(place) - 0.1 * gradient(model, mixed(place), clients[client]) if client in cohort else own[place]
            for place, client in enumerate(ring)
        ]
    assert_weights(run, sum(own) / 4)
    assert_personal(run, {client: with_weights(model, mixed(place)) for place, client in enumerate(ring)})
    assert (run.history[-1]["client_bytes_up"], run.history[-1]["client_bytes_down"]) == (3 * 204, 3 * 2 * 204)


def test_feddf(train, tmp_path):
    public = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "public.npy", public.numpy())
    algorithm = example("feddf.py:FedDF", public=tmp_path / "public.npy", steps=2, lr=0.01)
    run = train(JOB, algorithm=algorithm, rounds=2, client={"optimizer": {"name": "sgd", "lr": 1}})
    model, x, clients = setting()
    for _ in range(2):
        trained = [x - gradient(model, x, data) for data in clients.values()]
        teacher = torch.stack([with_weights(model, y)(public) for y in trained]).mean(0).softmax(1).detach()
        student = with_weights(model, mean(trained, list(map(len, clients.values()))))
        optimizer = torch.optim.Adam(student.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            kl_div(student(public).log_softmax(1), teacher, reduction="batchmean").backward()
            optimizer.step()
        x = flat(student)
    assert_weights(run, x, tolerance=1e-4)


def test_fedex_lora_averages_the_whole_weights_exactly(train):
    algorithm = example("fedex_lora.py:FedExLora", rank=2)
    run = train(JOB, algorithm=algorithm, client={"epochs": 3})
    base, _, clients = setting()  # the adapters' first values are drawn next
    layers = [base[0], base[2]]
    adapters = []
    for layer in layers:
        adapters += [torch.randn(2, layer.in_features) / layer.in_features**0.5, torch.zeros(layer.out_features, 2)]
    whole, sizes = [layer.weight.detach() for layer in layers], list(map(len, clients.values()))

    def with_adapters(frozen, own):
        return [frozen[0] + own[1] @ own[0], frozen[1] + own[3] @ own[2]]

    for _ in range(3):
        frozen = [whole[0] - adapters[1] @ adapters[0], whole[1] - adapters[3] @ adapters[2]]
        trained = []
        for inputs, labels in (data.tensors for data in clients.values()):
            own = [tensor.detach().requires_grad_() for tensor in adapters]
            for _ in range(3):
                first, second = with_adapters(frozen, own)
                loss = cross_entropy((inputs @ first.T + base[0].bias).tanh() @ second.T + base[2].bias, labels)
                own = [tensor - 0.1 * grad for tensor, grad in zip(own, torch.autograd.grad(loss, own), strict=True)]
            trained.append(own)
        whole = [mean(each, sizes) for each in zip(*(with_adapters(frozen, own) for own in trained), strict=True)]
        adapters = [mean(each, sizes) for each in zip(*trained, strict=True)]
    for layer, expected in zip([run.model[0], run.model[2]], whole, strict=True):
        assert layer.residual.abs().max() > 1e-4
        torch.testing.assert_close(layer.base.weight + layer.residual + layer.b @ layer.a, expected)
    assert run.history[-1]["client_bytes_up"] == 4 * 4 * 2 * (4 + 6 + 6 + 3)
