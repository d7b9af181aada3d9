"""Many examples in one pass, against each example's own gradient from plain autograd."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

from fedloom.dpsgd import together
from fedloom.dpsgd.factors import Factored, Product
from fedloom.dpsgd.gradients import ClippedSum
from fedloom.dpsgd.together import Together
from fedloom.model.noise import uniform
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.worker.trainers import private_client
from fedloom.worker.trainers.private_passes import OneByOne
from support.jobs import PLAIN, merged, weights
from support.tiny_llama import instructions, preferences, save_tiny_llama, write_jsonl
from support.zoo import Case, Net

EXAMPLES = 7


def floats(*shape):
    return lambda: torch.randn(EXAMPLES, *shape)


def ids(*shape):
    return lambda: torch.randint(4, (EXAMPLES, *shape))


def tied(padding=None):
    model = nn.Sequential(nn.Embedding(40, 24, padding), nn.Tanh(), nn.Linear(24, 40))
    model[2].weight = model[0].weight
    return model


def lora():
    parts = {
        "base": nn.Linear(24, 24).requires_grad_(False),
        "a": nn.Linear(24, 2, False),
        "b": nn.Linear(2, 24, False),
    }
    return Net(lambda m, x: m.base(x) + m.b(m.a(x)), **parts)


def one_layer(function):
    return lambda: Net(function, layer=nn.Linear(24, 24))


def gpt2():
    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0)
    return Net(lambda m, x: m.gpt(x, use_cache=False).logits, gpt=GPT2LMHeadModel(config).eval())


def conv(kind, *args, **options):
    return lambda: nn.Sequential(kind(*args, **options), nn.ReLU(inplace=True))


#: The model, its inputs, and how many of its values need a whole gradient for each example.
CASES = {
    "mlp": (lambda: nn.Sequential(nn.Linear(24, 9), nn.ReLU(inplace=True), nn.Linear(9, 3)), floats(24), 0),
    "a short sequence": (conv(nn.Linear, 24, 24), floats(3, 24), 0),
    "a long sequence": (conv(nn.Linear, 4, 3), floats(2, 9, 4), 0),
    "lora": (lora, floats(3, 24), 0),
    "reused": (one_layer(lambda m, x: m.layer(m.layer(x).tanh())), floats(24), 0),
    "reused elsewhere": (one_layer(lambda m, x: m.layer(x).tanh() @ m.layer.weight), floats(24), 24 * 24),
    "a penalty": (one_layer(lambda m, x: m.layer(x) + m.layer.bias.square().sum()), floats(24), 24),
    "its own input": (one_layer(lambda m, x: x @ m.layer(m.layer.weight)), floats(24), 24 * 25),
    "without a gradient": (one_layer(lambda m, x: m.layer(torch.no_grad()(m.layer)(x))), floats(24), 0),
    "an unused result": (one_layer(lambda m, x: (m.layer(x), m.layer(2 * x))[1]), floats(24), 0),
    "the same for all": (one_layer(lambda m, x: x * m.layer(torch.ones(24, dtype=x.dtype))), floats(24), 0),
    "keywords": (
        one_layer(lambda m, x: functional.linear(bias=m.layer.bias, weight=m.layer.weight, input=x)),
        floats(24),
        0,
    ),
    "repeated words": (lambda: nn.Embedding(40, 24, padding_idx=-39), ids(5), 0),
    "many words": (lambda: nn.Embedding(4, 2, padding_idx=0, sparse=True), ids(9), 0),
    "tied": (tied, ids(3), 0),
    "tied, with padding": (lambda: tied(1), ids(3), 0),
    "tied, and long": (tied, ids(40), 0),
    "conv1d": (conv(nn.Conv1d, 8, 16, 4, padding="same", dilation=3), floats(8, 5), 0),
    "a small picture": (conv(nn.Conv2d, 8, 16, (3, 2), stride=(2, 1), padding=(1, 0)), floats(8, 4, 3), 0),
    "a large picture": (conv(nn.Conv2d, 2, 3, 3, padding=1, padding_mode="reflect", dilation=2), floats(2, 9, 8), 0),
    "frames": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(2, 3, 2, padding="valid")), floats(3, 2, 4, 4), 0),
    "conv3d": (conv(nn.Conv3d, 2, 3, 2, stride=2, bias=False), floats(2, 4, 5, 4), 0),
    "groups": (conv(nn.Conv2d, 4, 4, 3, groups=2), floats(4, 5, 5), 4 * 2 * 9 + 4),
    "a norm": (lambda: nn.Sequential(nn.Linear(24, 6), nn.LayerNorm(6)), floats(24), 12),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), floats(3, 8), 4 * 72 + 32),
    "gpt2": (gpt2, ids(3), 3 * 32),
}


def result_of(total, parameters):
    total.finish(0.0, b"", 1, {})
    return torch.cat([parameter.grad.flatten() for parameter in parameters])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("counts", [[1] * EXAMPLES, [1, 2, 2, 1, 1], [EXAMPLES]], ids=["examples", "persons", "one"])
@pytest.mark.parametrize("name", CASES)
def test_the_sum_is_that_of_each_units_own_clipped_gradient(name, counts):
    torch.manual_seed(0)
    build, draw, whole_values = CASES[name]
    model, inputs = build().double(), draw()[:, None]
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def loss_of(batch):
        return model(batch).add(1).sin().sum()

    own = []
    for unit in inputs.split(counts):
        gradients = torch.autograd.grad(sum(map(loss_of, unit)) / len(unit), parameters)
        own.append(torch.cat([gradient.to_dense().flatten() for gradient in gradients]))
    norms = torch.stack(own).norm(dim=1)
    clip = 0.99 * float(norms.median())
    expected = (clip / norms).clamp(max=1) @ torch.stack(own)

    passes, total = Together(model, parameters, torch.float64), ClippedSum(parameters, clip)
    shares = 1 / torch.tensor(counts, dtype=torch.float64).repeat_interleave(torch.tensor(counts))
    if len(counts) == 1:
        total.add_one((passes.gradients(loss_of, part, shares[: len(part)]), len(part)) for part in inputs.split(4))
    else:
        total.add_each(passes.gradients(loss_of, inputs, shares), counts)
    torch.testing.assert_close(result_of(total, parameters), expected, rtol=1e-9, atol=1e-11)
    assert passes.whole_values == whole_values


def test_a_wide_layer_never_has_a_gradient_for_each_example():
    model = tied()
    gradients = Together(model, [model[0].weight], torch.float32).gradients(
        lambda batch: model(batch).sum(), ids(1, 3)(), torch.ones(EXAMPLES)
    )
    assert [[use.right.shape for use in one.uses] for one in gradients] == [[(EXAMPLES, 3, 24)] * 2]


@pytest.mark.parametrize(("left", "right", "clip"), [(1e4, 1e4, 1.0), (1e-25, 1e18, 1e-9), (1e18, 1e-25, 1e-9)])
@pytest.mark.parametrize("positions", [1, 2])
def test_factors_that_cancel_or_underflow_do_not_get_past_the_clip(left, right, clip, positions):
    torch.manual_seed(0)
    for _ in range(20):
        lefts = left * torch.randn(1, 1, 30) * torch.tensor([1, -1])[:positions, None]
        rights = right * (torch.randn(1, 1, 30) + 1e-5 * torch.randn(1, positions, 30))
        weight = nn.Parameter(torch.zeros(30, 30))
        total = ClippedSum([weight], clip)
        total.add_each([Factored([Product(lefts, rights)], 30)], [1])
        assert 0 < result_of(total, [weight]).double().norm() <= clip * 1.0001


@pytest.mark.parametrize(("width", "positions"), [(1024, 2), (256, 16)])
def test_long_rows_of_equal_values_that_cancel_do_not_make_a_norm_too_small(width, positions):
    """The rounding errors of such a dot product all have one sign."""
    torch.manual_seed(0)
    sizes = 1 + torch.rand(2, 200, 1, 1)
    lefts = sizes[0] * torch.tensor([1, -1]).repeat(positions // 2)[:, None].expand(-1, width)
    rights = sizes[1] * (1 + 3e-4 * torch.randn(200, 2, 1)).repeat(1, positions // 2, width)
    exact = (lefts.double() * rights.double()).sum(1)[:, 0].square() * width**2  # all its values are equal
    assert (Factored([Product(lefts, rights)], width).squared_norms() >= exact).all()


def test_an_input_that_changes_after_its_use_is_not_taken_for_the_one_that_was_read():
    model = Net(lambda m, x: m.layer(x) + x.mul_(2), layer=nn.Linear(24, 24))
    with pytest.raises(UnbatchableError, match="in place"):
        Together(model, list(model.parameters()), torch.float32).gradients(
            lambda batch: model(batch).sum(), floats(1, 24)(), torch.ones(EXAMPLES)
        )


def test_long_draws_are_uniform_and_follow_from_the_whole_key():
    draws = uniform(b"key", 100_000)
    assert draws.min() > 0 and draws.max() < 1 and len(draws.unique()) == len(draws)
    assert (draws.sort().values - torch.linspace(0, 1, len(draws))).abs().max() < 0.01
    assert draws.equal(uniform(b"key", 100_000))
    assert (uniform(bytes(40), 1000) != uniform(bytes(39) + b"1", 1000)).all()


def test_a_shape_that_vmap_cannot_follow_goes_one_by_one_beside_the_others(train):
    def forward(model, x):
        return model.layer(x.mean(1)) if x.shape[1] == 1 or x.isfinite().all() else None

    def lengths(examples):
        return [(x.expand(1 + row % 2, 4), y) for row, (x, y) in enumerate(examples)]

    job = merged(PLAIN, {"rounds": 1, "eval": {"every": 0}, "client": {"batch_size": 99}})
    job |= {"task": Case(lambda: Net(forward, layer=nn.Linear(4, 3)), wrap=lengths, collate=first_rows)}
    private = train(job, privacy={"unit": "example", "clip": 100, "noise": 1e-12, "delta": 1e-5})
    torch.testing.assert_close(weights(private.out), weights(train(job).out))


def first_rows(items):
    """One example keeps its length."""
    return torch.utils.data.default_collate([(x if len(items) == 1 else x[:1], y) for x, y in items])


def documents(count):
    return [{"text": " ".join(map(str, record.values()))} for record in instructions(count)]


@pytest.mark.parametrize(
    ("name", "records", "options", "unit"),
    [
        ("sft", instructions, {}, "example"),
        ("sft", instructions, {"lora": {"r": 2, "dropout": 0}}, "person"),
        ("dpo", preferences, {"lora": {"r": 2}}, "example"),
        ("text", documents, {"max_length": 8}, "person"),
    ],
)
def test_a_language_task_in_batches_learns_what_it_does_one_by_one(
    train, tmp_path, monkeypatch, caplog, name, records, options, unit
):
    write_jsonl(tmp_path / "data.jsonl", [record | {"patient": row % 5} for row, record in enumerate(records(12))])
    task = {"name": name, "model": str(save_tiny_llama(tmp_path / "llama")), "data": str(tmp_path / "data.jsonl")}
    job = merged(PLAIN, {"rounds": 1, "client": {"optimizer": {"lr": 1}, "steps": 2, "batch_size": 99}})
    job |= {"task": task | options | {"person": "patient"}}
    job |= {"privacy": {"unit": unit, "clip": 0.1, "noise": 1e-9, "delta": 1e-5}}
    sizes, real = [], together.for_each_row

    def for_each_row(*args):
        losses = real(*args)
        sizes.append(len(losses))
        return losses

    monkeypatch.setattr(together, "for_each_row", for_each_row)
    with caplog.at_level(logging.INFO):
        batched = train(job)
    assert max(sizes, default=0) > 1, caplog.text  # the trial takes one
    monkeypatch.setattr(private_client, "choose_passes", lambda *args: OneByOne(*args[:3]))
    torch.testing.assert_close(weights(batched.out), weights(train(job).out), rtol=0, atol=1e-6)
