"""Tokenising, SFT and DPO beside TRL, on SmolLM2-135M-Instruct with LoRA.

    python benchmarks/speed/beside_trl.py DOLLY.jsonl tokens=1000,15000 sft=4,16 dpo=2,8      examples

A figure is the whole call after the imports, with an empty cache. Training loads the model, runs one epoch in batches
of two on one thread, and saves the adapter. It takes Dolly's short examples, so that neither side cuts any. A pair's
rejected answer is that of the example before.
"""

import json
import logging
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import isolation
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import fedloom.launch.api
from fedloom.datasets.records import read_records
from fedloom.tasks.llm.sft import Sft

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = ["q_proj", "v_proj"]
SETTINGS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "disable_tqdm": True}


def write_examples(source: Path, kind: str, count: int, path: Path) -> None:
    texts = [
        (f"{record.fields['instruction']}\n\n{record.fields['context']}".strip(), record.fields["response"])
        for record in read_records(source)
    ]
    texts = [pair for pair in texts if kind == "tokens" or len("".join(pair)) < 400]
    with path.open("w") as file:
        for at, (question, answer) in enumerate(texts[:count]):
            answers = {"chosen": answer, "rejected": texts[at - 1][1]} if kind == "dpo" else {"completion": answer}
            record = {name: [{"role": "assistant", "content": text}] for name, text in answers.items()}
            print(json.dumps({"prompt": [{"role": "user", "content": question}]} | record), file=file)


def loaded(path: Path) -> datasets.Dataset:
    return datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "datasets"))


def tiny_model() -> LlamaForCausalLM:
    tiny = LlamaConfig(vocab_size=49152, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    return LlamaForCausalLM(tiny)


def tokens_by_fedloom(path: Path) -> None:
    Sft(MODEL, path).clients()


def tokens_by_trl(path: Path) -> None:
    """Its trainer tokenises as it is made. A tiny model keeps the loading of weights out of the figure."""
    settings = SFTConfig(str(path.parent / "trl"), **SETTINGS)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    SFTTrainer(tiny_model(), settings, train_dataset=loaded(path), processing_class=tokenizer)


def tokens_by_transformers(path: Path) -> None:
    """One batch on all cores, which marks no answers."""
    chats = [record["prompt"] + record["completion"] for record in map(json.loads, path.read_text().splitlines())]
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats)


def train_by_fedloom(kind: str, path: Path) -> None:
    fedloom.run(
        {
            "task": {"name": kind, "model": MODEL, "data": path, "lora": {"targets": TARGETS}},
            "rounds": 1,
            "client": {"optimizer": {"name": "adamw", "lr": 1e-4}, "batch_size": 2},
            "cluster": {"workers": 0, "threads": 1},
            "out": path.parent / "run",
        }
    )


def train_by_trl(kind: str, path: Path) -> None:
    trainer_kind, config = (SFTTrainer, SFTConfig) if kind == "sft" else (DPOTrainer, DPOConfig)
    settings = config(
        str(path.parent / "trl"), num_train_epochs=1, per_device_train_batch_size=2, learning_rate=1e-4, **SETTINGS
    )
    trainer_kind(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=settings,
        train_dataset=loaded(path),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS, task_type="CAUSAL_LM"),
    ).train()


def compare(source: Path, kind: str, size: int) -> None:
    contenders = {"fedloom": partial(train_by_fedloom, kind), "TRL": partial(train_by_trl, kind)}
    if kind == "tokens":
        contenders = {"fedloom": tokens_by_fedloom, "TRL": tokens_by_trl, "transformers": tokens_by_transformers}
    for name, contender in contenders.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["FEDLOOM_CACHE"] = scratch
            write_examples(source, kind, size, path := Path(scratch, "examples.jsonl"))
            began, cpu = time.perf_counter(), time.process_time()
            contender(path)
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        print(f"{kind}, {size:,} examples, {name}: {seconds:.1f} s, {cpu:.1f} CPU s", flush=True)


def main(source: str, *workloads: str) -> None:
    # The model is fetched first. The libraries read these settings when `enter` starts this program again.
    AutoTokenizer.from_pretrained(MODEL)
    AutoModelForCausalLM.from_pretrained(MODEL)
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    isolation.enter()
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    # peft imports further libraries at its first use, which would count against the first contender.
    get_peft_model(tiny_model(), LoraConfig(target_modules=TARGETS))
    for workload in workloads:
        kind, sizes = workload.split("=")
        for size in sizes.split(","):
            compare(Path(source), kind, int(size))


if __name__ == "__main__":
    main(*sys.argv[1:])
