import copy
import ctypes

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from fedloom.algorithms.kseed import probe
from fedloom.algorithms.kseed.directions import Directions
from fedloom.algorithms.kseed.probe import perturbed
from fedloom.algorithms.kseed.weights import BlockSizes, Weights
from fedloom.model.flat import FlatModel
from support import zoo

CHANGE = Directions(0, "gaussian").combine([3], [0.05])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Tied(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embedding = nn.Embedding(300, 8, **options)
        self.head = nn.Linear(8, 300)
        self.head.weight = self.embedding.weight

    def forward(self, x):
        return self.head(self.embedding((x[..., 0].abs() * 100).int().clamp(max=299)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(8, 8, 2, bidirectional=True), nn.GRUCell(16, 4)

    def forward(self, x):
        return self.cell(self.lstm(x)[0][-1])


class Unusual(nn.Module):
    """Reads its weights in ways that no hook on a module would see."""

    def __init__(self):
        super().__init__()
        self.never_called = nn.Linear(8, 8)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.empty = nn.Parameter(torch.zeros(0, 8))
        self.aliases = [self.never_called.bias]

    def forward(self, x):
        weight = self.never_called.weight
        x = nn.functional.linear(input=x.to(weight.dtype), weight=weight) @ weight.data.T
        return self.scale * x + torch.cat([self.empty, weight[:1]]) + self.aliases[0]


def scripted():
    return nn.Sequential(zoo.scripted(nn.Linear(8, 8)), nn.Linear(8, 2))


def convolution():
    layers = nn.Sequential(nn.Unflatten(2, (2, 4)), nn.Conv2d(5, 3, 2), nn.BatchNorm2d(3))
    return layers.to(memory_format=torch.channels_last)


MODELS = {
    "tied": Tied,
    "padded": lambda: Tied(padding_idx=0),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "recurrent": Recurrent,
    "unusual": Unusual,
    "scripted": scripted,
    "convolution": convolution,
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "partly frozen": lambda: nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)),
    "compiled": lambda: torch.compile(Tied(), backend="eager"),
}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr("fedloom.algorithms.kseed.weights.BLOCK", 512)
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_probe_computes_as_moved_weights_would(name, flat, device):
    model, x = MODELS[name]().to(device).eval(), torch.randn(2, 5, 8, device=device)
    if flat:
        FlatModel(model, x.device)
    weights = Weights(model)
    with torch.no_grad():
        before = model(x)
        with perturbed(weights, CHANGE):
            probed = model(x)
        assert torch.equal(model(x), before)
    weights.add(CHANGE)
    with torch.no_grad():
        torch.testing.assert_close(probed, model(x))
    assert (probed - before).abs().max() > 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"max_norm": 1.0}])
def test_probing_leaves_every_bit(dtype, options, device):
    model, x = Tied(**options).to(device, dtype), torch.randn(2, 5, 8, device=device)
    before, weights = copy.deepcopy(model.state_dict()), Weights(model)
    for step in range(50):
        with perturbed(weights, Directions(0, "sign").combine([step], [5e-4])), torch.no_grad():
            model(x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_error_in_the_model_leaves_ordinary_parameters():
    model = scripted()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError), perturbed(Weights(model), CHANGE), torch.no_grad():
        model(torch.zeros(3))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(model[1].weight) is nn.Parameter
    model(torch.zeros(8)).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


def test_a_tied_embedding_is_never_copied_whole(monkeypatch):
    sizes, add = [], probe.kernels.add
    monkeypatch.setattr(probe.kernels, "add", lambda out, *rest: (sizes.append(out.numel()), add(out, *rest)))
    model = Tied()
    with perturbed(Weights(model), CHANGE), torch.no_grad():
        model(torch.randn(2, 5, 8))
    assert sizes == [10 * 8, 300, 512, 512, 512, 512, 352]


def test_a_sliced_head_follows_autocast():
    model, x = Tied(), torch.randn(2, 5, 8)
    weights = Weights(model)
    with perturbed(weights, CHANGE), torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        probed = model(x)
    weights.add(CHANGE)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(probed, model(x))


def test_a_kernel_outside_torch_reads_perturbed_memory():
    model = nn.Linear(1, 1, bias=False)
    weights = Weights(model)
    with perturbed(weights, CHANGE), torch.no_grad():
        read = ctypes.c_float.from_address(model.weight.data_ptr()).value
    weights.add(CHANGE)
    assert read == model.weight.item()


def test_a_block_costs_one_hook_and_one_launch_and_leaves_nothing_in_its_layers(monkeypatch):
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(14))), torch.randn(2, 8)  # seven in a block
    FlatModel(model, x.device)
    with torch.no_grad():
        with perturbed(Weights(model), CHANGE):
            through_hooks = x
            for layer in model:
                through_hooks = nn.functional.linear(through_hooks, *layer.parameters())
        hooks, launches, hook, add = [], [], probe._Probed.__torch_function__, probe.kernels.add
        counted = classmethod(lambda _, *args: hooks.append(args[0]) or hook(*args))
        monkeypatch.setattr(probe._Probed, "__torch_function__", counted)
        monkeypatch.setattr(probe.kernels, "add", lambda out, *rest: launches.append(out.numel()) or add(out, *rest))
        with perturbed(Weights(model), CHANGE):
            assert torch.equal(model(x), through_hooks)
    assert len(hooks) == 2 and launches == [504, 504]
    assert all(type(layer.weight) is type(layer.bias) is nn.Parameter for layer in model)


def test_a_gpus_larger_blocks_change_no_bit(monkeypatch):
    model, x = nn.Sequential(Tied(), nn.Linear(300, 3), *(nn.Linear(3, 3) for _ in range(99))), torch.randn(2, 5, 8)
    FlatModel(model, x.device)
    results = []
    for sizes in (BlockSizes(512, 512), BlockSizes(1280, 512, 80)):
        monkeypatch.setattr("fedloom.algorithms.kseed.weights.sizes_on", lambda *_, sizes=sizes: sizes)
        with perturbed(Weights(model), CHANGE), torch.no_grad():
            results.append((model[0](x), model(x)))
    assert torch.equal(results[0][0], results[1][0])
    torch.testing.assert_close(results[0][1], results[1][1])
