"""The balancing loss of a mixture of experts, and other keys of a config."""

import pytest
import torch
from transformers import AutoModelForCausalLM, MixtralConfig

import fedloom
from fedloom.errors import InputError
from fedloom.tasks.llm.dpo import Dpo
from fedloom.tasks.llm.sft import Sft
from fedloom.tasks.llm.text import Text
from support.tiny_llama import preferences, tiny_tokenizer, write_jsonl

SIZE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZE |= {"num_key_value_heads": 2, "initializer_range": 0.3}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, **SIZE}


def balancing_loss(model, rows):
    """Of transformers, for inputs of unequal lengths."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])
    return model(ids, attention_mask=mask.long(), output_router_logits=True).aux_loss


def loss_of(task, model):
    items = list(task.clients()["a"])
    return task.loss(*task.forward(model, task.collate(items))), items


def assert_same(model, found, expected):
    torch.testing.assert_close(found, expected)
    weights = list(model.parameters())
    torch.testing.assert_close(torch.autograd.grad(found, weights), torch.autograd.grad(expected, weights))


def test_text_adds_the_loss_that_its_config_weighs(tmp_path):
    (file := tmp_path / "a.txt").write_text("The ward was quiet.")
    plain = Text(file, config=MIXTRAL, max_length=8)
    task = Text(file, config=MIXTRAL | {"router_aux_loss_coef": 3.0}, max_length=8)
    model = task.model()
    found, items = loss_of(task, model)
    penalty = balancing_loss(model, [torch.from_numpy(item[:-1]) for item in items])
    assert_same(model, found, loss_of(plain, model)[0] + 3 * penalty)
    perplexity = task.metrics()["perplexity"]
    with torch.no_grad():
        total = perplexity.stats(*task.forward(model, task.collate(items)))
        torch.testing.assert_close(perplexity.compute(total), loss_of(plain, model)[0].exp())


@pytest.mark.parametrize("kind", [Sft, Dpo])
def test_tuning_adds_it_if_the_models_config_asks_for_it(tmp_path, kind):
    tokenizer, tasks = tiny_tokenizer(), []
    for asked in (False, True):
        config = MixtralConfig(vocab_size=len(tokenizer), output_router_logits=asked, router_aux_loss_coef=3.0, **SIZE)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder := tmp_path / str(asked))
        tokenizer.save_pretrained(folder)
        tasks.append(kind(folder, write_jsonl(tmp_path / "a.jsonl", preferences(3))))
    plain, task = tasks
    model = task.model()
    plain.start(model)
    task.start(model)
    found, items = loss_of(task, model)
    penalty = balancing_loss(model, [torch.from_numpy(row.ids[:-1]).long() for item in items for row in item])
    assert_same(model, found, loss_of(plain, model)[0] + 3 * penalty)
    output, target = task.forward(model, task.collate(items))
    for metric in task.metrics().values():
        assert (metric(output, target, model) if callable(metric) else metric.stats(output, target)).isfinite().all()


@pytest.mark.parametrize(
    "config",
    [
        MIXTRAL | {"output_router_logits": False, "router_aux_loss_coef": 0.1},
        {"model_type": "lfm2_moe", **SIZE, "layer_types": ["full_attention"], "output_router_logits": True},
        {"model_type": "bamba", "z_loss_coefficient": 0.1},
        {"model_type": "gpt2", "summary_first_dropout": 0.5},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_key_that_would_change_nothing_is_refused(tmp_path, config):
    with pytest.raises(InputError, match=rf"task\.config\.{list(config)[-1]}.*Remove"):
        Text(tmp_path, config=config).model()


@pytest.mark.parametrize(
    "keys",
    [
        {"client": {"accumulate": 2, "batch_size": 2}},
        {"algorithm": {"name": "fedkseed", "seeds": 8}, "client": {"steps": 2}},
    ],
    ids=["accumulate", "fedkseed"],
)
def test_it_changes_what_a_run_learns(tmp_path, keys):
    (file := tmp_path / "a.txt").write_text("The ward was quiet, and the night was long.")
    routers = []
    for weight in (0.0, 3.0):
        config = MIXTRAL | {"router_aux_loss_coef": weight}
        task = {"name": "text", "config": config, "data": str(file), "max_length": 8, "validation": 0.3}
        job = {"task": task, "rounds": 1, "cluster": {"workers": 0}, "out": tmp_path / str(weight)}
        state = fedloom.run(job | keys).model.state_dict()
        routers.append(next(value for name, value in state.items() if name.endswith("gate.weight")))
    assert not torch.equal(*routers)
