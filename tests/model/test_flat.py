import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedloom import InputError
from fedloom.model.flat import FlatModel
from fedloom.model.layout import Layout
from fedloom.model.tensors import safetensors_pieces

CPU = torch.device("cpu")
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


@st.composite
def modules(draw):
    module, generator = nn.Module(), torch.Generator().manual_seed(draw(st.integers(0, 99)))
    module.anchor = nn.Parameter(torch.ones(1))
    for index in range(draw(st.integers(0, 6))):
        shape = draw(st.lists(st.integers(0, 3), max_size=4))
        tensor = torch.randint(-8, 8, shape, generator=generator).permute(draw(st.permutations(range(len(shape)))))
        kind = draw(st.sampled_from(["trainable", "frozen", "tied", "buffer"]))
        if kind == "buffer":
            module.register_buffer(f"t{index}", tensor.to(draw(st.sampled_from([*FLOATS, torch.int16, torch.bool]))))
        else:
            fresh = nn.Parameter(tensor.to(draw(st.sampled_from(FLOATS))), kind == "trainable")
            module.register_parameter(f"t{index}", module.anchor if kind == "tied" else fresh)
    return module


@given(modules())
def test_flattening_keeps_every_value_and_weights_load_back(module):
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    model = FlatModel(module, CPU)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)

    weights = model.weights()
    assert len(weights["parameters"]) == sum(p.numel() for p in module.parameters() if p.requires_grad)
    for parameter in model.parameters:
        parameter.detach().sub_(2)
    for buffer in module.buffers():
        buffer.fill_(1)
    assert (model.changes(weights)["parameters"] == 2).all()
    model.load(weights)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


@given(modules())
def test_the_safetensors_library_reads_what_is_written(module):
    tensors = {name: tensor for name, tensor in FlatModel(module, CPU).module.state_dict().items() if tensor.numel()}
    torch.testing.assert_close(safetensors.torch.load(b"".join(safetensors_pieces(tensors))), tensors, atol=0, rtol=0)


def test_channels_last_survives():
    module = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    assert FlatModel(module, CPU).module.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (nn.ReLU, "no trainable parameter"),
        (lambda: nn.LazyLinear(3), "Run one batch through"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), "is complex"),
    ],
)
def test_what_cannot_be_flattened_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        FlatModel(build(), CPU)


@given(st.lists(st.integers(0, 3), max_size=5), st.randoms(), st.booleans())
def test_the_layout_keeps_a_tensors_order_in_memory(shape, random, shuffled):
    order = list(range(len(shape)))
    if shuffled:
        random.shuffle(order)
    module = nn.Module()
    module.weight = nn.Parameter(torch.empty(shape).permute(order))
    (entry,) = Layout(module)
    template = torch.empty_strided(module.weight.shape, module.weight.stride(), device="meta")
    assert entry.strides == torch.empty_like(template).stride()


def test_an_ordinary_layout_needs_no_slow_operation_on_meta_tensors(monkeypatch):
    """The first such operation imports sympy."""
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Linear(4, 1))
    monkeypatch.delattr(torch, "empty_like")
    assert [entry.strides for entry in Layout(module)] == [tensor.stride() for tensor in module.state_dict().values()]
