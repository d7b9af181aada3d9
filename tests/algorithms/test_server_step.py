import weakref

import pytest
import torch
from torch import nn

from fedloom.algorithm import Server
from fedloom.config.jobfile import load_job
from fedloom.model.layout import Layout


def server_of(model, **optimizer):
    job = load_job({"task": "digits", "rounds": 3, "server": {"optimizer": {"name": "sgd", **optimizer}}}).job
    layout = Layout(model)
    server = Server(job, None, lambda: layout, None)
    server.round = 1
    server.state["parameters"] = nn.utils.parameters_to_vector(model.parameters()).detach()
    return server


@pytest.mark.parametrize(
    "options", [{"lr": 1.0}, {"lr": 0.3}, {"lr": 1.0, "momentum": 0.9}, {"lr": 1.0, "weight_decay": 0.1}]
)
def test_the_servers_sgd_gives_torchs_bits(options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(13, 7), nn.Linear(7, 3))
    server = server_of(model, **options)
    reference = torch.optim.SGD(model.parameters(), **options)
    sizes = [parameter.numel() for parameter in model.parameters()]
    for delta in torch.randn(3, sum(sizes)):
        for parameter, part in zip(model.parameters(), delta.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter).clone()
        reference.step()
        server.step(delta)
        assert torch.equal(server.state["parameters"], nn.utils.parameters_to_vector(model.parameters()))


def test_parameters_that_have_moved_are_stepped_and_their_old_memory_is_freed():
    server = server_of(nn.Linear(3, 1), lr=1.0)
    array = torch.zeros(4).numpy()
    old_memory = weakref.ref(array)
    server.state["parameters"] = torch.from_numpy(array)
    del array
    server.step(torch.ones(4))
    server.state["parameters"] = server.state["parameters"].clone()
    server.step(torch.ones(4))
    assert server.state["parameters"].tolist() == [-2] * 4
    assert old_memory() is None
