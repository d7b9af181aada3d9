"""How long large files take to load, and in how much memory.

    python benchmarks/large_data.py table 1000000 10000000     rows
    python benchmarks/large_data.py conversations 100 1000     megabytes

Each load is a task's `clients()`, in a new process with an empty cache. The files are made up, and deleted afterwards.
"""

import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

NUMBERS = [f"x{at}" for at in range(8)]
KINDS = ["never", "past", "now"]
WORDS = ["".join(letters) for letters in np.random.default_rng(0).choice(list("etaoinshrdlu"), (4000, 5))]


def write_table(folder: Path, rows: int) -> Path:
    """Eight decimal numbers, a whole number with gaps, a category, and the class."""
    import pyarrow as pa
    from pyarrow import csv

    random, size = np.random.default_rng(0), 100_000
    columns = {name: (100 * random.normal(size=size)).round(4) for name in NUMBERS}
    columns["age"] = pa.array(random.integers(18, 90, size), mask=random.random(size) < 0.05)
    columns |= {"smoker": random.choice(KINDS, size), "y": random.integers(0, 2, size)}
    text = pa.BufferOutputStream()
    csv.write_csv(pa.table(columns), text, csv.WriteOptions(include_header=False, quoting_style="none"))
    block = text.getvalue()
    with (folder / "table.csv").open("wb") as file:
        file.write(",".join(columns).encode() + b"\n")
        file.writelines([block] * (rows // size))
    return folder / "table.csv"


def write_conversations(folder: Path, megabytes: int) -> Path:
    """Questions of 20 words with answers of 6,000, and a tokenizer that has a token for each word."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, PreTrainedTokenizerFast

    vocabulary = {word: at for at, word in enumerate(dict.fromkeys(["?", "</s>", "Human:", "Assistant:", *WORDS]))}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)
    LlamaConfig(vocab_size=len(vocabulary), max_position_embeddings=8192).save_pretrained(folder)
    random = np.random.default_rng(0)
    questions, answers = ([" ".join(words) for words in random.choice(WORDS, (500, size))] for size in (20, 6000))
    with (folder / "chats.jsonl").open("w") as file:
        while file.tell() < megabytes * 1e6:
            question, answer = questions[random.integers(500)], answers[random.integers(500)]
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": turns}), file=file)
    return folder / "chats.jsonl"


def tokenise_plainly(tokenizer, path: Path) -> list[np.ndarray]:
    """In batches on all cores, with no template and no marks on the answers."""
    rows = []
    with path.open() as file:
        while lines := list(islice(file, 100)):
            texts = [" ".join(turn["content"] for turn in json.loads(line)["messages"]) for line in lines]
            rows += [np.array(ids, np.int32) for ids in tokenizer(texts, return_attention_mask=False)["input_ids"]]
    return rows


def memory(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def load(reader: str, path: Path) -> dict[str, float]:
    """Seconds, CPU seconds, and the most memory above that of the imported libraries."""
    logging.basicConfig(level=logging.INFO, format="    %(message)s")
    os.environ["FEDLOOM_CACHE"] = str(path.parent / "cache")
    if reader == "pandas":
        from pandas import read_csv as read
    elif reader == "pyarrow":
        from pyarrow.csv import read_csv as read
    elif reader == "transformers":
        from transformers import AutoTokenizer

        read = partial(tokenise_plainly, AutoTokenizer.from_pretrained(path.parent))
    elif path.suffix == ".csv":
        import fedloom.datasets.bulk  # noqa: F401
        from fedloom.tasks.tabular import Csv

        def read(path):
            return Csv(path, "y", [*NUMBERS, "age", "smoker"], [0, 1], {"smoker": KINDS}).clients()
    else:
        from fedloom.tasks.llm.sft import Sft

        task = Sft(path.parent, path, max_length=8192)
        task.chat  # noqa: B018

        def read(path):
            return task.clients()

    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, began, cpu = memory("VmRSS"), time.perf_counter(), time.process_time()
    read(path)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return {"seconds": round(seconds, 2), "cpu_seconds": round(cpu, 2), "peak_mb": (memory("VmHWM") - before) // 10**6}


def main(kind: str, *sizes: str) -> None:
    for size in map(int, sizes):
        with tempfile.TemporaryDirectory() as name:
            path = {"table": write_table, "conversations": write_conversations}[kind](Path(name), size)
            plain = ["pandas", "pyarrow"] if kind == "table" else ["transformers"]
            for reader in ["fedloom", "fedloom, from the cache", *plain]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    figures = process.submit(load, reader, path).result()
                parsed = sum(file.stat().st_size for file in Path(name).rglob("*.npy"))
                sizes_mb = {"file_mb": path.stat().st_size // 10**6, "parsed_mb": parsed // 10**6}
                print(json.dumps({kind: size, "reader": reader} | sizes_mb | figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
