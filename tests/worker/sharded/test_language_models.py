"""A tiny Llama on two ranks, in each mode, against one rank."""

import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fedloom.errors import InputError
from fedloom.tasks.llm.adapters import Lora
from fedloom.tasks.llm.sft import Sft
from fedloom.worker.trainers.sharded.trainer import check_not_quantized
from support.jobs import bits, lines, write_job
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


def test_sharded_workers_relay_their_adapters_with_the_bits_of_one(run, tmp_path):
    job = job_for(tmp_path, "sft", save_tiny_llama(tmp_path / "llama"), LORA)
    sharded = ("cluster.parallel=fsdp", "cluster.ranks=2")
    run(job, "one", *sharded, "cluster.workers=1")
    run(job, "two", *sharded, "cluster.workers=2", "cluster.relay=true")
    assert bits(tmp_path / "two") == bits(tmp_path / "one")
    assert 2 * lines(tmp_path / "two")[-1]["bytes_up"] == lines(tmp_path / "one")[-1]["bytes_up"]


def job_on(folder, architecture, **config):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 400, "num_hidden_layers": 1, "head_dim": 8, "initializer_range": 0.3, "eos_token_id": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **sizes, **config)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    return job_for(folder, "sft", folder / "model", rounds=1, eval={"every": 0})


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("qwen3", {}), ("apertus", {}), ("phi", {"qk_layernorm": True})],
    ids=["planned-norms", "activation", "unplanned-norms"],
)
def test_parameters_between_the_cuts_get_the_gradient_of_all_ranks(run, assert_alike, tmp_path, architecture, config):
    job = job_on(tmp_path, architecture, **config)
    run(job, "one")
    run(job, "two", "cluster.parallel=tensor", "cluster.ranks=2")
    assert_alike("one", "two")


def test_a_model_that_cannot_be_cut_is_refused(run, tmp_path):
    job = job_on(tmp_path, "cohere", use_qk_norm=True)  # Its norms have a row for each head.
    refusal = run(job, "two", "cluster.parallel=tensor", "cluster.ranks=2", code=2)
    assert (
        "cannot be computed from one rank's slice" in refusal and "Use fsdp" in refusal and "Traceback" not in refusal
    )

    refusal = run(job, "three", "cluster.parallel=tensor", "cluster.ranks=3", code=2)
    assert "2 heads (2 for keys) do not divide among 3 ranks" in refusal


def test_a_base_in_4_bits_is_refused(tmp_path):
    task = Sft(save_tiny_llama(tmp_path), tmp_path, lora=Lora(), quantize="nf4")
    with pytest.raises(InputError, match="cannot shard weights in 4 bits"):
        check_not_quantized(task.model())
