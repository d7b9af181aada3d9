"""Reinforcement learning from checkable answers: TRL's GRPOTrainer trains a LoRA adapter at each client.

fedloom run examples/grpo.yaml task.data=FOLDER

Each .jsonl file in the folder is a client, with lines such as {"question": "What is 6 times 7?", "answer": "42"}.
It needs the `llm` extra and the package trl.
"""

import json
import re
from functools import cached_property
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub.constants
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
from trl import GRPOConfig, GRPOTrainer

import fedloom

# Each new trainer would otherwise report to Hugging Face, from every site.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True


def is_right(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """The reward is 1 if the answer stands in the completion as a word of its own. Write your own here."""
    texts = [completion[-1]["content"] for completion in completions]
    patterns = [rf"(?<!\w){re.escape(wanted)}(?!\w)" for wanted in answer]
    return [float(bool(re.search(pattern, text))) for pattern, text in zip(patterns, texts, strict=True)]


def questions_in(path: Path) -> Dataset:
    records = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    prompts = [[{"role": "user", "content": record["question"]}] for record in records]
    return Dataset.from_dict({"prompt": prompts, "answer": [str(record["answer"]) for record in records]})


class Grpo(fedloom.Task):
    frozen_base = True

    def __init__(self, model: str, data: Path, generations: int = 8, max_new_tokens: int = 64):
        self.name = model
        self.data = data
        self.generations = generations
        self.max_new_tokens = max_new_tokens

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.name, padding_side="left")

    def model(self) -> nn.Module:
        base = AutoModelForCausalLM.from_pretrained(self.name, dtype="float32")
        return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))

    def clients(self) -> dict[str, Dataset]:
        return {path.stem: questions_in(path) for path in sorted(self.data.glob("*.jsonl"))}

    def train_client(self, model: nn.Module, client: Any) -> dict[str, float]:
        questions = min(client.batch_size, len(client.data))  # TRL drops a batch that is not full
        with TemporaryDirectory() as folder:
            arguments = GRPOConfig(
                folder,
                max_steps=client.steps,
                per_device_train_batch_size=questions * self.generations,
                num_generations=self.generations,
                max_completion_length=self.max_new_tokens,
                seed=client.seed,  # its default, 42, would sample alike in every round
                lr_scheduler_type="constant",  # its default would fall to zero within each round
                use_cpu=client.device.type == "cpu",
                bf16=False,
                activation_checkpointing=False,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            trainer = GRPOTrainer(
                model,
                is_right,
                arguments,
                train_dataset=client.data,
                processing_class=self.tokenizer,
                optimizers=(client.optimizer, None),
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        return {"reward": fmean(step["reward"] for step in trainer.state.log_history if "reward" in step)}
