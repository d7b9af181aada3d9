import gzip
import json
import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import fedloom
from fedloom.datasets.partition import Partition
from fedloom.errors import InputError
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from fedloom.tasks.llm import packing
from fedloom.tasks.llm.pretrained import Lora
from fedloom.tasks.llm.text import Text
from support.tiny_llama import write_jsonl

GPT = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 8}
END = "<|endoftext|>"
DILOCO = Path(__file__).parents[3] / "examples" / "diloco.yaml"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def targets(task, data):
    """What the model is asked to predict, as text."""
    return task.tokenizer.decode([int(token) for row in range(len(data)) for token in data[row][1:]])


def test_every_token_is_a_target_once_and_sees_the_one_before_it(tmp_path):
    records = [{"text": "first one"}, {"Text": "naïve 字", "url": "x"}]
    task = Text(write_jsonl(tmp_path / "a.jsonl", records), config=GPT)
    data = task.clients()["a"]
    assert targets(task, data) == f"first one{END}naïve 字{END}"
    assert [len(data[row]) for row in range(3)] == [9, 9, 6]
    assert [data[row][0] for row in range(3)] == [256, data[0][-1], data[1][-1]]


def test_each_document_and_each_sequence_begins_with_the_tokenizers_start_token(llama, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "red cat"}, {"text": "blue dog runs"}])
    task = Text(file, model=llama, max_length=5)
    inputs, wanted = task.collate(list(task.clients()["a"]))
    assert task.tokenizer.batch_decode([inputs[0], inputs[1, :2]]) == ["<s>red cat<s>blue", "<s> runs"]
    assert task.tokenizer.decode(wanted[wanted >= 0]) == "red cat</s>blue dog runs</s>"


def test_a_documents_file_counts_once_and_a_client_of_links_is_refused(tmp_path):
    for name, text in {"a/1": "one", "a/2": "one", "b/2": "two"}.items():
        write(tmp_path / f"{name}.txt", text)
    (tmp_path / "b/1.txt").symlink_to(tmp_path / "a/1.txt")
    task = Text(tmp_path, config=GPT)
    assert [targets(task, data) for data in task.clients().values()] == [f"one{END}one{END}", f"two{END}"]
    (tmp_path / "c.txt").hardlink_to(tmp_path / "b/2.txt")
    with pytest.raises(InputError, match=r"c\.txt are one file"):
        Text(tmp_path, config=GPT).clients()


def test_files_and_subfolders_are_clients_and_the_rest_is_reported(tmp_path, caplog):
    write(tmp_path / "a.txt", "one\n")
    write(tmp_path / "b" / "deep" / "x.md", "two")
    (tmp_path / "b" / "y.txt.gz").write_bytes(gzip.compress(b"three"))
    write_jsonl(tmp_path / "b" / "z.jsonl", [{"text": "four\ud800"}, {"text": ""}])
    write(tmp_path / "b" / "picture.png", "")
    write(tmp_path / "README.md", "about the data")
    task = Text(tmp_path, config=GPT, test=write(tmp_path / "test.txt", "five"))
    found = {client: targets(task, data) for client, data in task.clients().items()}
    assert found == {"a": f"one\n{END}", "b": f"two{END}three{END}four\ufffd{END}"}
    assert targets(task, task.test_data()) == f"five{END}"
    assert "picture.png" in caplog.text and "z.jsonl, line 2" in caplog.text


def test_fields_and_encoding_read_a_table_and_unused_content_is_reported(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes("Title,Body,Summary\nžal,two,one two three four five six\n".encode("cp1250"))
    task = Text(tmp_path, config=GPT, fields={"text": ["title", "body"]}, encoding="cp1250")
    assert targets(task, task.clients()["a"]) == f"žal\n\ntwo{END}"
    assert "'summary' is not used" in caplog.text


def test_a_long_file_keeps_its_text_through_pieces_and_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("fedloom.datasets.mapped.MIN_BYTES", 0)
    monkeypatch.setattr(packing, "_PIECE", 10)
    file = write(tmp_path / "a.txt", text := "a line\n\n  and another\n" * 9)
    for _ in range(2):
        task = Text(file, config=GPT)
        assert targets(task, task.clients()["a"]) == text + END
        monkeypatch.setattr(packing.DocumentReader, "_parse", None)


def test_holdout_validation_and_clients_share_no_token(tmp_path):
    file = write(tmp_path / "a.txt", "".join(letter * 8 for letter in "abcdefghijklmnop") + "z" * 31)
    task = Text(file, config=GPT, holdout=0.2, validation=0.25, partition=Partition(clients=2, seed=0))
    assert targets(task, task.test_data()) == "z" * 31 + END
    parts = [targets(task, data) for id, own in task.clients().items() for data in (own, task.validation_data(id))]
    assert list(map(len, parts)) == [48, 16, 48, 16]
    assert "".join(sorted("".join(parts))) == file.read_text()[:128]


def test_a_column_makes_clients_of_whole_documents(tmp_path):
    records = [{"text": text, "site": site} for text, site in zip(["ab", "cd", "ef", "gh"], "xyxz", strict=True)]
    file, partition = write_jsonl(tmp_path / "a.jsonl", records), Partition(name="column", column="site")
    task = Text(file, config=GPT, partition=partition, holdout=0.25)
    found = {client: targets(task, data) for client, data in task.clients().items()}
    assert found == {"x": f"ab{END}ef{END}", "y": f"cd{END}"}


def test_loss_and_perplexity_are_those_of_transformers(llama, tmp_path):
    file = write(tmp_path / "a.txt", "red cat runs here blue dog sleeps now green bird")
    task = {"name": "text", "model": str(llama), "data": str(file), "test": str(file), "max_length": 4}
    job = {"task": task, "rounds": 0, "eval": {"batch_size": 2}, "cluster": {"workers": 0}, "out": tmp_path / "run"}
    scores = fedloom.run(job).history[0]["test"]

    model = AutoModelForCausalLM.from_pretrained(llama)
    start, *ids = *AutoTokenizer.from_pretrained(llama).encode(file.read_text()), 1
    rows = [torch.tensor([[start, *ids[at : at + 4]]]) for at in (0, 4, 8)]
    expected = sum(model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows) / 11
    assert scores == pytest.approx({"loss": expected, "perplexity": math.exp(expected)}, rel=1e-5)


def test_diloco_learns_keeps_adamw_at_the_site_and_exports(tmp_path):
    file = write(tmp_path / "a.txt", "to be, or not to be\n" * 60)
    keys = {"task.data": str(file), "task.config.n_embd": 32, "task.config.n_positions": 16, "client.steps": 15}
    keys |= {"rounds": 4, "cluster.workers": 0, "out": str(tmp_path / "run")}
    lines = fedloom.run(DILOCO, keys).history
    assert lines[0]["test"]["perplexity"] > 200 and lines[-1]["test"]["perplexity"] < 10
    assert evaluate(tmp_path / "run", [])["test"] == lines[-1]["test"]
    weights = load_file(tmp_path / "run" / "model.safetensors")
    assert lines[-1]["bytes_up"] < 1.01 * 4 * sum(4 * tensor.numel() for tensor in weights.values())

    export(tmp_path / "run", tmp_path / "out", merge=False)
    model, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert torch.equal(model.lm_head.weight, weights["transformer.wte.weight"])
    assert tokenizer.encode("né") == Text(file, config=GPT).tokenizer.encode("né") and len(tokenizer) == 257


def test_a_folder_with_a_config_alone_gives_random_weights_and_says_so(llama, tmp_path, caplog):
    GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=400).save_pretrained(tmp_path / "gpt")
    task = Text(tmp_path, model=tmp_path / "gpt")
    assert "starts from random" in caplog.text
    assert task.model().lm_head.weight.shape == (400, 16) and len(task.tokenizer) == 257
    own = len(AutoTokenizer.from_pretrained(llama))
    assert Text(tmp_path, config=GPT, tokenizer=llama).model().lm_head.weight.shape == (own, 16)

    write(tmp_path / "gpt" / "pytorch_model.bin", "")
    with pytest.raises(InputError, match="safetensors weights"):
        Text(tmp_path, model=tmp_path / "gpt").model()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"config": None}, "either task.model"),
        ({"model": "gpt2"}, "either task.model"),
        ({"lora": Lora()}, "would freeze random weights"),
        ({"config": {"model_type": "gpt-2"}}, "Did you mean 'gpt2'?"),
        ({"config": {"model_type": "bert"}}, "is an encoder"),
        ({"config": GPT | {"n_layers": 2}}, "Did you mean 'n_layer'?"),
        ({"config": GPT | {"attn_implementation": "some/kernel"}}, "unknown key"),
        ({"config": GPT | {"n_inner": {"a": 1}}}, "is nested"),
        ({"config": GPT | {"n_head": 3}}, "gives no model"),
        ({"config": GPT | {"n_layer": "two"}}, "task.config"),
        ({"config": GPT | {"vocab_size": 100}}, "the model has only 100"),
        ({"max_length": 9}, "has 8 positions"),
        ({"partition": Partition(name="dirichlet")}, "is plain text"),
        ({"partition": Partition(clients=5)}, "cannot fill 5 clients"),
        ({"test": Path("x"), "holdout": 0.1}, "Remove one"),
    ],
)
def test_bad_keys_are_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        task = Text(write(tmp_path / "a.txt", "some text"), **{"config": GPT} | keys)
        task.model()
        task.clients()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json.dumps({"body": "x"}), "line 1: this record has no 'text'"),
        ("a.jsonl", json.dumps({"text": ["x"]}), "must be text"),
        ("a.txt", "", "a.txt"),
        ("a.pdf", "x", "holds no .txt"),
    ],
)
def test_bad_files_are_refused(tmp_path, name, content, message):
    write(tmp_path / name, content)
    with pytest.raises(InputError, match=message):
        Text(tmp_path, config=GPT).clients()
