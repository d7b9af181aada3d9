"""A tiny Llama on two ranks, in each mode, against one rank."""

import math

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from support.jobs import lines, write_job
from support.tiny_llama import instructions, preferences, save_tiny_llama, tiny_tokenizer, write_jsonl

LORA = {"lora": {"r": 3}}
#: The vocabulary does not divide among the ranks.
UNTIED = {"tie_word_embeddings": False, "vocab_size": 401, "attention_bias": True, "mlp_bias": True}
BY_LOSS = {"weighting": {"name": "softmax", "metric": "loss"}}


def job_for(folder, name, model, task=None, **changes):
    """Batches of 3, 2 and 1 examples of unequal lengths, so a rank gets more than the other, or none."""
    records = instructions if name == "sft" else preferences
    for seed, size in enumerate((4, 5)):
        write_jsonl(folder / "sites" / f"site{seed}.jsonl", records(size, seed))
    write_jsonl(folder / "test.jsonl", records(4, seed=9))
    job = {
        "task": {"name": name, "model": str(model), "data": "sites", "test": "test.jsonl", **(task or {})},
        "rounds": 2,
        "client": {"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0.5}, "batch_size": 3},
        "eval": {"every": 1, "batch_size": 3},
    }
    return write_job(folder, job, **changes)


@pytest.mark.parametrize(
    ("name", "config", "task", "changes"),
    [
        ("sft", {}, {}, {"client": {"clip": 0.5}}),
        ("sft", {}, LORA | {"gradient_checkpointing": True}, {"client": {"accumulate": 2}}),
        ("dpo", UNTIED, {}, {"algorithm": "scaffold", "client": {"optimizer": {"lr": 0.01}}}),
        ("dpo", {}, LORA | {"validation": 0.2}, {"server": BY_LOSS}),
    ],
    ids=["sft", "sft-lora", "dpo", "dpo-lora"],
)
def test_two_ranks_match_one(run, assert_alike, tmp_path, name, config, task, changes):
    job = job_for(tmp_path, name, save_tiny_llama(tmp_path / "llama", **config), task, **changes)
    run(job, "one")
    first, *_, last = (line["test"]["loss"] for line in lines(tmp_path / "one"))
    assert last < first - 0.005
    for mode in ("fsdp", "tensor"):
        assert "warning" not in run(job, mode, f"cluster.parallel={mode}", "cluster.ranks=2").lower()
        assert_alike("one", mode)
        if name == "dpo":
            assert lines(tmp_path / mode)[0]["test"]["loss"] == pytest.approx(math.log(2), abs=1e-7)


def test_norms_that_see_one_ranks_heads_get_the_gradient_of_all(run, assert_alike, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = Qwen3Config(vocab_size=400, num_hidden_layers=1, head_dim=8, initializer_range=0.3, **sizes)
    Qwen3ForCausalLM(config).save_pretrained(tmp_path / "qwen")
    tiny_tokenizer().save_pretrained(tmp_path / "qwen")
    job = job_for(tmp_path, "sft", tmp_path / "qwen", rounds=1, eval={"every": 0})
    run(job, "one")
    run(job, "two", "cluster.parallel=tensor", "cluster.ranks=2")
    assert_alike("one", "two")

    refusal = run(job, "three", "cluster.parallel=tensor", "cluster.ranks=3", code=2)
    assert "2 heads (2 for keys) do not divide among 3 ranks" in refusal
