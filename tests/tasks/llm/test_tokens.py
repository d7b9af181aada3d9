import shutil

import numpy as np
import pytest

from fedloom.datasets import mapped
from fedloom.datasets.partition import Partition
from fedloom.tasks.llm.chat import Chat
from fedloom.tasks.llm.dpo import Dpo
from fedloom.tasks.llm.sft import Sft
from support.tiny_llama import instructions, preferences, tiny_tokenizer, write_jsonl


def tokens(task):
    return {
        client: [[(row.ids.tolist(), row.counted.tolist(), row.cut) for row in rows] for rows in data]
        for client, data in task.clients().items()
    }


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "cache"))
    return lambda: monkeypatch.setattr(mapped, "MIN_BYTES", 0)


@pytest.mark.parametrize("kind", [Sft, Dpo])
def test_tokens_are_made_once_and_mapped(llama, tmp_path, cached, monkeypatch, caplog, kind):
    records = [*preferences(9), {"prompt": "cat", "chosen": "", "rejected": "red", "options": ["x"]}]
    path, keys = write_jsonl(tmp_path / "a.jsonl", records), {"max_length": 14, "validation": 0.3}
    in_memory = tokens(kind(llama, path, partition=Partition(clients=2), **keys))
    warnings = caplog.messages
    cached()
    kind(llama, path, **keys).clients()
    monkeypatch.delattr(Chat, "_boundary"), caplog.clear()
    assert tokens(task := kind(llama, path, partition=Partition(clients=2), **keys)) == in_memory
    assert isinstance(task.clients()["0"]._arrays["ids"], np.memmap)
    assert caplog.messages == warnings and len(warnings) == 2


def test_whatever_changes_the_tokens_makes_them_anew(llama, tmp_path, cached):
    class Own(Sft):
        def encode(self, conversation):
            return super().encode(conversation) if conversation.answers[0] != self.unwanted else "a dislike"

    path = write_jsonl(tmp_path / "a.jsonl", [*instructions(5), {"prompt": "cat", "response": "now", "a": "red"}])
    other = shutil.copytree(llama, tmp_path / "other")
    tiny_tokenizer(None).save_pretrained(other), (other / "chat_template.jinja").unlink()
    joined = "{% for message in messages %}{{ message.content }}{% endfor %}"
    changes = [{}, {"max_length": 8}, {"max_examples": 3}, {"chat_template": joined}, {"fields": {"answer": "a"}}]

    def every_way():
        tasks = [*(Sft(llama, path, **keys) for keys in changes), Sft(other, path), Own(llama, path), Own(llama, path)]
        tasks[-1].unwanted, tasks[-2].unwanted = "now", ""
        return list(map(tokens, tasks))

    in_memory = every_way()
    cached()
    assert every_way() == in_memory


def test_marked_answers_and_unwritten_tools_are_counted(llama, tmp_path, caplog):
    good = {"prompt": "cat", "completion": "red"}
    path = write_jsonl(tmp_path / "a.jsonl", [good, good | {"label": False}, good | {"tools": [{"name": "w"}]}])
    assert len(Sft(llama, path).clients()["a"]) == 2
    assert caplog.messages == [
        "training data: 2 examples, 0 cut to 256 tokens, 1 dropped; "
        f"1 for an answer marked as not to be learnt (first: {path}, line 2); "
        f"1 without their list of tools, which the chat template does not write (first: {path}, line 3)."
    ]
