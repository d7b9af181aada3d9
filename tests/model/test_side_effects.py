import pytest
import torch
from torch import nn

from fedloom import InputError
from fedloom.model.side_effects import SideEffects
from support.jobs import PLAIN
from support.tiny_llama import instructions, tiny_tokenizer, write_jsonl
from support.zoo import Case, Net


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_a_frozen_parameter_is_judged_by_its_values(dtype):
    frozen = nn.Parameter(torch.arange(5).to(dtype), requires_grad=False)
    effects = SideEffects(nn.Module(), {"table": frozen, "empty": torch.zeros(0)})
    for _ in range(2):
        frozen.mul_(1)
        effects.check()
    frozen.copy_(frozen.flip(0))  # the same sum
    with pytest.raises(InputError, match="changed the frozen parameter table"):
        effects.check()


def test_a_counter_outside_the_buffers_gets_one_warning(train, caplog):
    def forward(model, x):
        model.calls += 1
        return model.net(x) * model.scale

    train(PLAIN, task=Case(lambda: Net(forward, net=nn.Linear(4, 3), calls=0, scale=2.0)))
    assert caplog.text.count("changed the plain attribute 'calls' of the model") == 1


def test_lora_trains_a_mixture_of_experts(train, tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 2}
    config = MixtralConfig(vocab_size=len(tokenizer), num_attention_heads=2, num_key_value_heads=2, **sizes)
    for part in (tokenizer, MixtralForCausalLM(config)):
        part.save_pretrained(tmp_path / "mixtral")
    for site in range(2):
        test = write_jsonl(tmp_path / "sites" / f"{site}.jsonl", instructions(4, site))
    paths = {"model": tmp_path / "mixtral", "data": test.parent, "test": test}
    run = train(PLAIN | {"task": {"name": "sft", "lora": {}} | {key: str(path) for key, path in paths.items()}})
    assert run.history[-1]["test"]["loss"] < run.history[0]["test"]["loss"]
    assert any("experts" in name and weight.requires_grad for name, weight in run.model.named_parameters())
