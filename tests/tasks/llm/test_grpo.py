"""The example that hands each client to TRL's GRPOTrainer."""

import pytest
import torch

import fedloom
from support.pages import ROOT
from support.processes import language_server_with
from support.tiny_llama import WORDS, write_jsonl


@pytest.fixture
def offline_workers(monkeypatch, warm_children):
    """The hub's library reads its variables when it is imported, so the workers get a warm server of their own."""
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)
    server = language_server_with("trl.trainer.grpo_trainer")
    monkeypatch.setattr("multiprocessing.forkserver.connect_to_new_process", server.connect_to_new_process)


def test_grpo_raises_the_reward_with_the_same_bits_on_two_workers(llama, offline_workers, tmp_path):
    for client, words in {"many": WORDS[3:], "lone": WORDS[1:2]}.items():
        write_jsonl(tmp_path / "data" / f"{client}.jsonl", [{"question": word, "answer": "red"} for word in words])
    keys = {"task.model": str(llama), "task.data": tmp_path / "data", "task.generations": 128, "task.max_new_tokens": 4}
    keys |= {"rounds": 2, "client.steps": 3, "client.optimizer.lr": 0.01, "cluster.device": "cpu"}
    alone, two = (
        fedloom.run(ROOT / "examples" / "grpo.yaml", keys | {"cluster.workers": count, "out": tmp_path / str(count)})
        for count in (0, 2)
    )
    rewards = [line["train"]["reward"] for line in alone.history[1:]]
    assert rewards == [line["train"]["reward"] for line in two.history[1:]]
    assert rewards[-1] > 2 * rewards[0] > 0
    torch.testing.assert_close(alone.model.state_dict(), two.model.state_dict(), rtol=0, atol=0)
    adapter = sum(parameter.numel() for name, parameter in alone.model.named_parameters() if "lora_" in name)
    assert alone.history[-1]["client_bytes_up"] == 2 * 4 * adapter
