import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from fedloom.algorithms.kseed import kernels
from fedloom.algorithms.kseed import walk as walks
from fedloom.algorithms.kseed.directions import Directions
from fedloom.algorithms.kseed.walk import Walk
from fedloom.errors import InputError
from fedloom.model.flat import FlatModel

SIGNS = Directions(0, "sign")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def direction(directions, j, size):
    z = torch.zeros(size)
    kernels.add(z, z, directions.combine([j], [1.0]), 0)
    return z


def vector(model):
    return torch.cat([p.detach().cpu().flatten() for p in model.parameters()])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", ["sign", "gaussian"])
def test_the_estimate_is_autograds_derivative_in_a_language_model(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).double().eval(), torch.randint(50, (2, 12))

    def loss():
        return nn.functional.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:])

    gradient = parameters_to_vector(torch.autograd.grad(loss(), list(model.parameters())))
    walk = Walk(model, Directions(0, kind))
    for j in (0, 33, 4095):
        estimate = (walk.probe(j, 1e-6, loss) - walk.probe(j, -1e-6, loss)) / 2e-6
        z = direction(Directions(0, kind), j, len(gradient)).double()
        assert estimate.item() == pytest.approx((gradient @ z).item(), rel=1e-4)


def test_tied_weights_move_once_and_frozen_ones_never():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    before = vector(model)
    Walk(model, SIGNS).descend(9, 0.25, dither=0)
    assert (vector(model) - before).abs().tolist() == pytest.approx([0.25] * 16 + [0] * 4 + [0.25] * 4)
    assert model[1].weight is model[0].weight


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rebuild_is_rounded_once_whatever_came_before(dtype, device):
    model = nn.Conv2d(3, 8, 3).to(dtype)
    origin, wide, scalars = vector(model), copy.deepcopy(model).float(), 1e-3 * torch.randn(64)
    Walk(wide, SIGNS).rebuild(scalars)
    plain = origin.float() - sum(a * direction(SIGNS, j, len(origin)) for j, a in enumerate(scalars))
    torch.testing.assert_close(vector(wide), plain, rtol=0, atol=2e-7)

    walk = Walk(model.to(device, memory_format=torch.channels_last), SIGNS)
    for wanted in (torch.zeros(64), torch.zeros(64), 2 * scalars, scalars, scalars, scalars, torch.zeros(64)):
        walk.rebuild(wanted)
        if wanted is scalars:
            assert torch.equal(vector(model), vector(wide).to(dtype))
        elif not wanted.any():
            assert torch.equal(vector(model), origin)
        walk.descend(1, 0.1, dither=0)


@pytest.mark.parametrize("scale", [0, 0.01])
def test_a_rebuild_undoes_what_an_evaluation_wrote(scale):
    model, scalars = nn.Embedding(4, 8, max_norm=0.5), scale * torch.randn(64)
    walk = Walk(model, SIGNS)
    walk.rebuild(scalars)
    expected = vector(model)
    for write in (lambda: model(torch.arange(4)), model.weight.data.zero_):
        write()
        assert not torch.equal(vector(model), expected)
        walk.rebuild(scalars)
        assert torch.equal(vector(model), expected)


@pytest.mark.parametrize(("clients", "rebuilds", "copies"), [(1, 4, 1), (3, 5, 2)])
def test_only_a_worker_with_several_clients_a_round_keeps_a_second_copy(monkeypatch, clients, rebuilds, copies):
    files, added, opening = [], [], walks._scratch_file
    monkeypatch.setattr(walks, "_scratch_file", lambda: files.append(1) or opening())
    walk = Walk(nn.Linear(4, 4), SIGNS)
    monkeypatch.setattr(walk.weights, "add", added.append)
    for scalars in torch.randn(4, 64).repeat_interleave(clients, 0):
        walk.rebuild(scalars)
    assert (len(added), len(files)) == (rebuilds, copies)


def test_a_flat_model_moves_as_a_plain_one_does_even_after_a_parameter_has_left_its_buffer():
    plain = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    flat = FlatModel(copy.deepcopy(plain), torch.device("cpu")).module
    walks = [Walk(model, SIGNS) for model in (plain, flat)]
    for blocks in (1, 3):
        for walk in walks:
            walk.descend(blocks, 0.25, dither=0)
        assert len(walks[1].weights._stretches) == blocks and torch.equal(vector(flat), vector(plain))
        flat[0].bias.data = flat[0].bias.data.clone()


@pytest.mark.parametrize("weight", [torch.eye(2, dtype=torch.complex64), torch.eye(2).to_sparse()])
def test_weights_that_no_kernel_can_address_are_refused_by_name(weight):
    with pytest.raises(InputError, match="'odd' is"):
        Walk(nn.ParameterDict({"odd": weight}), SIGNS)
