"""QLoRA and peft's options: what trains, and that an export computes what the run did."""

import json
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, GPT2Config, GPT2LMHeadModel

import fedloom
from fedloom.errors import InputError
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from fedloom.launch.saved import SavedRun
from fedloom.model.build import build_module
from fedloom.tasks.llm.adapters import Lora
from fedloom.tasks.llm.sft import Sft
from support.tiny_llama import instructions, preferences, save_tiny_llama, tiny_tokenizer, write_jsonl

IDS = torch.tensor([[0, 40, 41, 270, 43]])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Wide enough for blocks of 64 weights."""
    folder, tokenizer = tmp_path_factory.mktemp("models"), tiny_tokenizer()
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=1)
    torch.manual_seed(0)
    GPT2LMHeadModel(config).save_pretrained(folder / "gpt2")
    tokenizer.save_pretrained(folder / "gpt2")
    save_tiny_llama(folder / "llama", hidden_size=64, intermediate_size=128, num_hidden_layers=1)
    return folder


def run(model, folder, task, records=instructions, **keys):
    data = str(write_jsonl(folder / "a.jsonl", records(8)))
    job = {
        "task": {"name": "sft", "model": str(model), "data": data, "test": data} | task,
        "rounds": 2,
        "client": {"optimizer": {"name": "adamw", "lr": 0.01}, "batch_size": 4},
        "cluster": {"workers": 0, "device": "cpu"},
        "out": folder / "run",
    }
    return fedloom.run(job, keys).history


@pytest.mark.parametrize(
    ("source", "task"),
    [
        ("llama", {"lora": {}, "quantize": "nf4", "gradient_checkpointing": True}),
        ("gpt2", {"lora": {}, "quantize": "nf4"}),
        ("llama", {"lora": {"use_dora": True, "modules_to_save": ["lm_head"]}, "quantize": "nf4"}),
        ("gpt2", {"lora": {"use_dora": True, "use_rslora": True}}),
        ("llama", {"lora": {"modules_to_save": ["embed_tokens", "norm"]}}),
        ("llama", {"lora": {"freeze_a": True, "alpha": 64}}),
    ],
)
def test_it_learns_and_both_exports_compute_what_the_run_did(models, tmp_path, caplog, source, task):
    first, *_, last = run(models / source, tmp_path, task)
    assert last["test"]["loss"] < first["test"]["loss"] - 0.2
    expected = SavedRun(tmp_path / "run").model.module(IDS).logits

    export(tmp_path / "run", tmp_path / "whole", merge=True)
    assert "quantization_config" not in json.loads((tmp_path / "whole" / "config.json").read_text())
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "whole")
    torch.testing.assert_close(whole(IDS).logits, expected, atol=1e-4, rtol=0)

    export(tmp_path / "run", tmp_path / "adapter", merge=False)
    packed = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    loader = AutoPeftModelForCausalLM if task["lora"].get("use_dora") else AutoModelForCausalLM
    assert ("load this adapter with peft" in caplog.text) == (loader is AutoPeftModelForCausalLM)
    adapted = loader.from_pretrained(tmp_path / "adapter", **packed if "quantize" in task else {})
    for layer in adapted.modules():
        layer.support_avx512bf16_for_cpu = False  # that kernel computes in bf16
    torch.testing.assert_close(adapted(IDS).logits, expected, atol=1e-4, rtol=0)


def test_a_packed_layer_has_half_a_byte_a_weight_and_an_evaluation_changes_no_bit(models, tmp_path):
    task = {"lora": {}, "quantize": "nf4", "dtype": "bfloat16"}
    lines = run(models / "llama", tmp_path / "a", task, **{"eval.every": 1, "eval.where": "workers"})
    run(models / "llama", tmp_path / "b", task, **{"eval.every": 0})
    one, other = (load_file(tmp_path / name / "run" / "model.safetensors") for name in "ab")
    torch.testing.assert_close(one, other, rtol=0, atol=0)
    assert all("lora_" in name for name in one)
    assert evaluate(tmp_path / "b" / "run", ["task.max_new_tokens=1"])["test"]["loss"] == lines[-1]["test"]["loss"]
    weight = SavedRun(tmp_path / "a" / "run").model.module.get_base_model().model.layers[0].mlp.up_proj.weight
    assert weight.nbytes == 64 * 128 // 2


def test_a_frozen_a_does_not_travel_and_is_the_same_under_another_seed(models, tmp_path):
    task = {"lora": {"freeze_a": True, "r": 2, "targets": ["up_proj"]}}
    last = run(models / "llama", tmp_path / "a", task, **{"eval.where": "workers"})[-1]
    assert last["client_bytes_up"] == last["client_bytes_down"] == last["clients"] * 128 * 2 * 4
    first = run(models / "llama", tmp_path / "b", task, init=tmp_path / "a" / "run", seed=5, rounds=1)[0]
    assert first["test"]["loss"] == pytest.approx(last["test"]["loss"])
    with pytest.raises(InputError, match="an embedding's A"):
        run(models / "llama", tmp_path / "c", {"lora": {"freeze_a": True, "targets": ["embed_tokens"]}})


def test_qlora_works_with_dpo_text_privacy_and_fedkseed(models, tmp_path):
    task = {"lora": {}, "quantize": "nf4"}
    first, *_, last = run(models / "llama", tmp_path / "dpo", task | {"name": "dpo"}, preferences)
    assert last["test"]["loss"] < first["test"]["loss"] == pytest.approx(0.693147)
    private = {"unit": "example", "clip": 1.0, "noise": 0.1, "delta": 1e-5}
    texts = lambda count: [{"text": "red cat runs"}] * count  # noqa: E731
    text = task | {"name": "text", "max_length": 4, "test": str(write_jsonl(tmp_path / "held.jsonl", texts(9)))}
    first, *_, last = run(models / "llama", tmp_path / "text", text, texts, privacy=private)
    assert last["test"]["loss"] < first["test"]["loss"]
    keys = {"algorithm": "fedkseed", "client.optimizer": {"name": "sgd", "lr": 1e-4}, "client.batch_size": 8}
    first, *_, last = run(models / "llama", tmp_path / "kseed", task, **keys)
    assert last["test"]["loss"] < first["test"]["loss"]


@pytest.mark.parametrize("lora", [Lora(use_dora=True), Lora(modules_to_save=["lm_head"]), Lora(use_rslora=True)])
def test_each_option_starts_at_the_base_model_also_on_a_master_that_does_not_evaluate(llama, tmp_path, lora):
    task = Sft(llama, tmp_path, lora=lora)
    model, outline = build_module(task, seed=0).eval(), build_module(task, seed=0, outline=True)
    torch.testing.assert_close(model(IDS).logits, Sft(llama, tmp_path).model()(IDS).logits)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    torch.testing.assert_close({name: outline.get_parameter(name) for name in trained}, trained, rtol=0, atol=0)
    scaling = model.get_base_model().model.layers[0].mlp.up_proj.scaling["default"]
    assert scaling == pytest.approx(16 / 8**0.5 if lora.use_rslora else 2)
    assert any("magnitude" in name for name in trained) == lora.use_dora


def test_small_steps_of_a_whole_layer_add_up_beside_a_16_bit_base(llama, tmp_path):
    task = {"lora": {"modules_to_save": ["norm"], "use_dora": True}, "dtype": "bfloat16"}
    run(llama, tmp_path, task, **{"client.optimizer.lr": 1e-4})
    trained = load_file(tmp_path / "run" / "model.safetensors")
    assert {tensor.dtype for tensor in trained.values()} == {torch.float32}
    assert (trained["base_model.model.model.norm.modules_to_save.default.weight"] != 1).all()
    export(tmp_path / "run", tmp_path / "whole", merge=True)
    assert {tensor.dtype for tensor in load_file(tmp_path / "whole" / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quantize": "nf4"}, "needs an adapter"),
        ({"quantize": "nf4", "lora": Lora(modules_to_save=["mlp"])}, "'mlp' is in 4 bits"),
        ({"lora": Lora(modules_to_save=["lm_hed"])}, "no layer 'lm_hed'.*lm_head"),
        ({"lora": Lora(targets=["q_proj"], modules_to_save=["q_proj"])}, "in both"),
    ],
)
def test_what_cannot_train_is_refused(llama, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        Sft(llama, tmp_path, **keys).model()


def test_quantize_is_refused_where_bitsandbytes_cannot_run(llama, tmp_path, monkeypatch):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("no kernel image is available")

    task = Sft(llama, tmp_path, lora=Lora(), quantize="nf4")
    monkeypatch.setattr("bitsandbytes.matmul_4bit", no_kernel)
    with pytest.raises(InputError, match=r"cannot run on this cpu.*no kernel image"):
        task.model()
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match="'qlora' extra"):
        task.model()


OWN = """
import peft, torch, fedloom
from transformers import AutoModelForCausalLM, AutoTokenizer

class Own(fedloom.Task):
    def __init__(self, base: str, lora: bool):
        self.base, self.frozen_base, self.tokenizer = base, lora, AutoTokenizer.from_pretrained(base)

    def model(self):
        model = AutoModelForCausalLM.from_pretrained(self.base)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if self.frozen_base else model

    def clients(self):
        return {"a": torch.utils.data.TensorDataset(torch.arange(40).view(8, 5), torch.arange(8))}

    def forward(self, model, batch):
        return model(batch[0]).logits[:, -1], batch[1]
"""


@pytest.mark.parametrize(("lora", "merge"), [(False, False), (True, False), (True, True)])
def test_a_users_own_task_exports_for_from_pretrained(llama, tmp_path, lora, merge):
    (tmp_path / "own.py").write_text(OWN)
    task = {"name": f"{tmp_path}/own.py:Own", "base": str(llama), "lora": lora}
    job = {"task": task, "rounds": 1, "client": {"optimizer": {"lr": 1}}, "cluster": {"workers": 0}}
    trained = fedloom.run(job | {"out": tmp_path / "run"}).model
    export(tmp_path / "run", tmp_path / "out", merge)

    loaded, base = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path / "out", llama))
    torch.testing.assert_close(loaded(IDS).logits, trained(IDS).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(loaded(IDS).logits, base(IDS).logits, atol=1e-2)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "</s>"
    (base if merge else trained).load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
