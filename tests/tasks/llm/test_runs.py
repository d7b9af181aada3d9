"""The whole path: supervised tuning, preference tuning, eval and export."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fedloom
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from fedloom.launch.saved import SavedRun
from support.tiny_llama import instructions, preferences, save_tiny_llama, write_jsonl

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(job, out, overrides=None):
    return fedloom.run(job, {"out": str(out)} | (overrides or {})).history


def job_for(name, model, folder, records):
    for seed, size in enumerate((9, 12, 14)):
        write_jsonl(folder / "sites" / f"site{seed}.jsonl", records(size, seed))
    test = write_jsonl(folder / "test.jsonl", records(10, seed=9))
    task = {"name": name, "model": str(model), "data": str(folder / "sites"), "test": str(test)}
    return {
        "task": task | {"lora": {"r": 4, "dropout": 0.1}},
        "rounds": 3,
        "client": {"optimizer": {"name": "adamw", "lr": 0.01}, "batch_size": 2, "accumulate": 2},
        "cluster": {"workers": 0, "device": "cpu"},
    }


@pytest.fixture(scope="module")
def sft(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    lines = run(job_for("sft", llama, folder, instructions), folder / "run", {"task.max_new_tokens": 4})
    return folder / "run", lines


@pytest.fixture
def dpo_job(llama, sft, tmp_path):
    return job_for("dpo", llama, tmp_path, preferences) | {"init": str(sft[0])}


def test_sft_learns_and_saves_the_adapter_alone(sft):
    folder, lines = sft
    for name in ("loss", "loss_without_end"):
        assert lines[-1]["test"][name] < lines[0]["test"][name] - 0.3
    assert all("lora_" in name for name in load_file(folder / "model.safetensors"))


def test_eval_repeats_the_last_round_and_adds_rouge_l(sft):
    folder, lines = sft
    scores = evaluate(folder, [])["test"]
    assert 0.1 < scores.pop("rouge_l") < 1
    assert scores == lines[-1]["test"]


def test_dpo_from_sft_on_two_workers(dpo_job, warm_transformers, tmp_path):
    dpo_job["task"]["validation"] = 0.3
    dpo_job["eval"] = {"per_client": True}
    dpo_job["server"] = {"weighting": {"name": "softmax", "metric": "reward_accuracy", "temperature": 0.5}}
    lines = run(dpo_job, tmp_path / "two", {"cluster.workers": 2})
    run(dpo_job, tmp_path / "none")

    for part in ("test", "validation"):
        assert lines[0][part]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert lines[-1]["train"]["loss"] < lines[1]["train"]["loss"] < math.log(2)
    assert lines[-1]["test"]["reward_accuracy"] > 0.75
    assert evaluate(tmp_path / "two", [])["test"] == lines[-1]["test"]
    two, none = (load_file(tmp_path / name / "model.safetensors") for name in ("two", "none"))
    torch.testing.assert_close(two, none, rtol=0, atol=0)

    adapter = sum(4 * tensor.numel() for tensor in two.values())
    assert adapter <= lines[2]["bytes_down"] <= 1.05 * adapter * 2
    assert adapter * 3 <= lines[2]["bytes_up"] <= 1.05 * adapter * 3


@pytest.mark.parametrize("algorithm", ["scaffold", "fednova", {"name": "fedprox", "mu": 0.1}, "fedkseed"])
def test_dpo_learns_with_other_algorithms(dpo_job, tmp_path, algorithm):
    dpo_job["client"] = {"optimizer": {"name": "sgd", "lr": 0.01}, "batch_size": 4, "steps": 8}
    lines = run(dpo_job | {"algorithm": algorithm, "rounds": 2}, tmp_path / "run")
    assert lines[0]["test"]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert lines[-1]["test"]["loss"] < math.log(2) - 0.01


def logits_of(model):
    with torch.no_grad():
        return model(torch.arange(10)[None]).logits


@pytest.mark.parametrize(("merge", "weights"), [(False, ["adapter_model", "model"]), (True, ["model"])])
def test_an_export_is_the_trained_model(llama, sft, tmp_path, merge, weights):
    export(sft[0], tmp_path, merge)
    assert sorted(file.stem for file in tmp_path.glob("*.safetensors")) == weights
    exported = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path))
    torch.testing.assert_close(exported, logits_of(SavedRun(sft[0]).model.module))
    assert (exported - logits_of(AutoModelForCausalLM.from_pretrained(llama))).abs().max() > 0.5


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers):UserWarning")
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens", "q_proj"], ["q_proj"]])
def test_an_export_of_a_tied_model_is_the_trained_model(llama, tmp_path, targets):
    job = job_for("sft", llama, tmp_path, instructions) | {"rounds": 1}
    trained = logits_of(fedloom.run(job, {"out": str(tmp_path / "run"), "task.lora.targets": targets}).model)
    assert (trained - logits_of(AutoModelForCausalLM.from_pretrained(llama))).abs().max() > 0.01
    for name in ("adapter", "merged"):
        export(tmp_path / "run", tmp_path / name, merge=name == "merged")
        exported = AutoModelForCausalLM.from_pretrained(tmp_path / name)
        torch.testing.assert_close(logits_of(exported), trained)
    assert exported.config.tie_word_embeddings == (targets == ["q_proj"])


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("lora", [None, {}])
def test_generation_settings_that_transformers_will_not_save_are_exported(llama, tmp_path, file, lora):
    base = shutil.copytree(llama, tmp_path / "base")
    odd = {"temperature": 0.6, "top_p": 0.9, "length_penalty": 2.0}
    (base / "generation_config.json").unlink()
    settings = json.loads((base / file).read_text()) if file == "config.json" else {"eos_token_id": 1}
    (base / file).write_text(json.dumps(settings | odd))
    run(job_for("sft", base, tmp_path, instructions) | {"rounds": 1}, tmp_path / "run", {"task.lora": lora})
    export(tmp_path / "run", tmp_path / "out", merge=True)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert {key: getattr(saved, key) for key in odd} == odd
    assert saved.eos_token_id == [3, 1] and not saved.do_sample


def test_all_weights_of_a_base_model_through_sft_dpo_and_export(tmp_path):
    base = save_tiny_llama(tmp_path / "base", chat_template=None, attention_dropout=0.1)
    whole = {"task.lora": None, "task.gradient_checkpointing": True}
    run(job_for("sft", base, tmp_path / "a", instructions), tmp_path / "sft", whole)
    job = job_for("dpo", base, tmp_path / "b", preferences) | {"init": str(tmp_path / "sft"), "rounds": 1}
    lines = run(job, tmp_path / "dpo", whole | {"client.optimizer.lr": 1e-3})
    assert lines[-1]["test"]["loss"] < lines[0]["test"]["loss"] == pytest.approx(math.log(2), abs=1e-6)

    shutil.rmtree(tmp_path / "b")
    export(tmp_path / "dpo", tmp_path / "out", merge=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    trained = load_file(tmp_path / "dpo" / "model.safetensors")
    torch.testing.assert_close({name: model.state_dict()[name] for name in trained}, trained, rtol=0, atol=0)
    assert model.config.attention_dropout == 0.1
    assert model.lm_head.weight is model.model.embed_tokens.weight
    prompt = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        [{"role": "user", "content": "cat"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt == "<s>\n\nHuman: cat\n\nAssistant:"


def test_the_examples_in_short_on_smollm2(real_data, request, tmp_path):
    try:
        AutoConfig.from_pretrained(SMOLLM)
    except OSError:
        pytest.skip(f"{SMOLLM} cannot be fetched")
    examples, pairs = (
        request.config.rootpath / "examples",
        real_data / "preferences/layouts/transcripts.jsonl",
    )
    short = {"task.partition.clients": 2, "task.max_examples": 2, "task.max_test_examples": 2}
    short |= {"task.max_length": 48, "client.steps": 1, "client.accumulate": 2, "cluster.workers": 0}
    dolly = {"task.data": str(real_data / "dolly"), "rounds": 1}
    lines = run(examples / "sft.yaml", tmp_path / "sft", short | dolly)
    assert lines[0]["test"]["loss"] < 4
    assert lines[1]["test"]["loss"] != lines[0]["test"]["loss"]

    hh = {"task.data": str(pairs), "task.test": str(pairs), "init": str(tmp_path / "sft"), "rounds": 2}
    lines = run(examples / "dpo.yaml", tmp_path / "dpo", short | hh)
    assert lines[0]["test"]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert lines[2]["train"]["loss"] < lines[1]["train"]["loss"] - 0.01

    export(tmp_path / "dpo", tmp_path / "tuned", merge=True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tuned")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").generate(**inputs, max_new_tokens=12)
    assert "Paris" in tokenizer.decode(answer[0])
