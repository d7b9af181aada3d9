"""A Llama whose MLP does something of its own between the column cut and the row cut."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from fedloom.errors import InputError
from fedloom.worker.trainers.sharded.tensor import TensorParallel


class Mlp(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.up_proj, self.down_proj, self.compute = nn.Linear(8, 8), nn.Linear(8, 8), compute
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.compute(self, x)


def llama(compute):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, attention_dropout=0.5, **sizes))
    model.model.layers[0].mlp = Mlp(compute)
    return model


def pooled(model):
    plan = TensorParallel([model], SimpleNamespace(count=2))
    return [name for name, parameter in model.named_parameters() if id(parameter) in plan.pooled]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x) * mlp.scale), ["model.layers.0.mlp.scale"]),
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x * mlp.scale)), []),
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x)) * mlp.scale, []),
    ],
    ids=["between", "before", "after"],
)
def test_only_a_gradient_from_between_the_cuts_is_summed(compute, expected, dtype):
    model = llama(compute).to(dtype)
    generator = torch.get_rng_state()
    assert pooled(model) == expected
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("compute", "why"),
    [
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x * mlp.scale) * mlp.scale), r"mlp\.scale reaches a rank's slice"),
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x) * x[..., :1]), "whole activations reach a rank's slice"),
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x).softmax(-1)), "down_proj cannot be computed from one rank's"),
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x) * x), "cannot run on one rank's slice"),
        (lambda mlp, x: mlp.down_proj(mlp.up_proj(x)), r"shows how layers\.0\.mlp\.scale is used"),
    ],
    ids=["both-sides", "bypass", "across-units", "shapes", "unused"],
)
def test_what_no_sum_can_mend_is_refused(compute, why):
    with pytest.raises(InputError, match=f"{why}.*Use fsdp"):
        pooled(llama(compute))
