import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

from fedloom.errors import InputError
from fedloom.model.build import build_module
from fedloom.model.layout import Layout
from fedloom.tasks.llm.dpo import Dpo
from fedloom.tasks.llm.pretrained import Lora
from fedloom.tasks.llm.sft import Sft
from support.tiny_llama import instructions, preferences, save_tiny_llama, tiny_tokenizer, write_jsonl


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """Conv1D layers, dropout everywhere, and neither a chat template nor a start token."""
    folder = tmp_path_factory.mktemp("gpt2")
    tokenizer = tiny_tokenizer(None, start_token=False)
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("source", "dtype", "lora"),
    [
        ("llama", "float32", Lora()),
        ("llama", "bfloat16", Lora(r=2, targets=["q_proj", "v_proj"])),
        ("gpt2", "float32", Lora()),
    ],
)
def test_an_outline_is_the_model_without_its_frozen_weights(request, tmp_path, source, dtype, lora):
    source = request.getfixturevalue(source)
    shutil.copy(source / "config.json", tmp_path)
    model = build_module(Sft(source, tmp_path, lora=lora, dtype=dtype), seed=3)
    outline = build_module(Sft(tmp_path, tmp_path, lora=lora, dtype=dtype), seed=3, outline=True)
    other = build_module(Sft(source, tmp_path, lora=lora, dtype=dtype), seed=4)

    assert Layout(outline).fingerprint() == Layout(model).fingerprint()
    for name, weight in outline.named_parameters():
        assert weight.requires_grad == ("lora_" in name) != weight.is_meta
        if weight.requires_grad:
            assert weight.dtype == torch.float32
            assert torch.equal(weight, model.get_parameter(name))
            assert torch.equal(weight, other.get_parameter(name)) == ("lora_B" in name)


def test_the_dtype_is_the_jobs_and_not_the_files(llama, tmp_path):
    Sft(llama, tmp_path, dtype="bfloat16").model().save_pretrained(tmp_path)
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    task = Sft(tmp_path, tmp_path)
    assert {(weight.dtype, weight.requires_grad) for weight in task.model().parameters()} == {(torch.float32, True)}
    assert not task.frozen_base


@pytest.mark.parametrize("lora", [None, Lora()])
def test_checkpointing_stores_less_and_gives_the_same_gradients(llama, tmp_path, lora):
    data = write_jsonl(tmp_path / "a.jsonl", preferences(4))

    def step(checkpointing):
        task = Dpo(llama, data, lora=lora, gradient_checkpointing=checkpointing)
        model, stored = build_module(task, seed=0).train(), []
        task.start(model)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: stored.append(x.numel()) or x, lambda x: x):
            loss = task.loss(*task.forward(model, task.collate(task.clients()["a"].items)))
        loss.backward()
        return sum(stored), torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    (plain_size, plain), (size, gradient) = step(False), step(True)
    assert size < plain_size / 2
    assert plain.any() and torch.equal(gradient, plain)


@pytest.mark.parametrize("source", ["llama", "gpt2"])
@pytest.mark.parametrize(("kind", "random"), [(Sft, True), (Dpo, False)])
def test_preferences_are_learnt_without_dropout(gpt2, tmp_path, source, kind, random):
    folder = gpt2 if source == "gpt2" else save_tiny_llama(tmp_path / "llama", attention_dropout=0.5)
    task = kind(folder, write_jsonl(tmp_path / "a.jsonl", preferences(4)), lora=Lora(dropout=0.5))
    model, batch = task.model().train(), task.collate(task.clients()["a"].items)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    task.start(model)
    assert torch.equal(task.forward(model, batch)[0], task.forward(model, batch)[0]) != random


def without_weights(folder):
    (folder / "model.safetensors").unlink()


def pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    without_weights(folder)


def cut_off(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:5000])


def without_a_layer(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def without_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_weights, r"\.safetensors weights"),
        (pickled, r"\.safetensors weights"),
        (cut_off, "cannot be loaded"),
        (without_a_layer, r"no weights for model\.norm\.weight"),
        (without_tokenizer, "tokenizer"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be loaded"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), "is an encoder"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "is an adapter"),
        (lambda folder: save_tiny_llama(folder, vocab_size=100), "a token that the model lacks"),
    ],
)
def test_a_damaged_model_folder_is_explained(llama, tmp_path, damage, message):
    damage(shutil.copytree(llama, tmp_path / "model"))
    task = Sft(tmp_path / "model", write_jsonl(tmp_path / "a.jsonl", instructions(2)))
    with pytest.raises(InputError, match=message):
        task.model(), task.clients()


def test_a_model_that_cannot_be_fetched_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("fedloom-tests/absent", "models/not/here"):
        with pytest.raises(InputError, match=f"{name} cannot be loaded.*check the name, the network"):
            Sft(name, tmp_path).model()


def test_settings_that_do_not_fit_the_model_are_named(llama, tmp_path):
    with pytest.raises(InputError, match=r"no layer 'v_prj'.*v_proj"):
        Sft(llama, tmp_path, lora=Lora(targets=["q_proj", "v_prj"])).model()
    with pytest.raises(InputError, match="257, but the model has 256 positions"):
        Sft(llama, write_jsonl(tmp_path / "a.jsonl", instructions(2)), max_length=257).clients()
