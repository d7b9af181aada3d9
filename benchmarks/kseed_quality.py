"""FedKSeed, Pro and LoRA on Dolly and Natural Instructions: loss, Rouge-L, bytes and memory.

    python benchmarks/kseed_quality.py DATA [--out runs/kseed-quality] [--sets dolly instructions] [--jobs 2]

DATA holds the folders `dolly` and `natural-instructions`. Run it again to go on after a stop.
Exits with 1 unless FedKSeed and Pro lower the loss by token on Dolly by three paired standard errors.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"
SPLITS = "{data}/natural-instructions/splits/default"
SETS = {
    "dolly": ("fedkseed.yaml", ["task.data={data}/dolly"]),
    "instructions": (
        "fedkseed-instructions.yaml",
        [f"task.data={SPLITS}/train_tasks.txt", f"task.test={SPLITS}/test_tasks.txt"],
    ),
}
#: Losses are cheap beside Rouge-L, so Dolly's are taken on more examples.
LOSS_EXAMPLES = {"dolly": 450, "instructions": 25}
METHODS = {
    "fedkseed": [],
    "pro": ["algorithm.pro=true", "algorithm.seeds=1024"],
    "start": ["rounds=0"],
    "lora": ["algorithm=fedavg", "task.lora={r: 8}", "client.optimizer={name: adamw, lr: 3.0e-4}", "client.steps=20"],
}


def losses(run):
    """For each test example: its loss's sum and count, with the end token and without."""
    import torch

    from fedloom.launch.saved import SavedRun

    saved = SavedRun(run, [f"task.max_test_examples={LOSS_EXAMPLES[run.name.partition('-')[0]]}"])
    task, model, data = saved.task, saved.model.module, saved.task.test_data()
    examples = [example for part in (data.values() if isinstance(data, dict) else [data]) for example in part.items]
    with torch.no_grad():
        outputs = (task.forward(model, task.collate([example])) for example in examples)
        return [[-float(p.sum()), len(p), -float(p[~end].sum()), int((~end).sum())] for p, end in outputs]


def rouge(run):
    from fedloom.launch.saved import SavedRun

    saved = SavedRun(run)
    return saved.task.generation_metrics(saved.model.module, 16)["rouge_l"]


def inference_memory(run):
    """The peak of a process that loads the task and runs the model on its longest training answer."""
    import torch

    from fedloom.launch.load import load_program
    from fedloom.model.devices import peak_memory

    torch.set_num_threads(1)
    task = load_program(run / "job.yaml", []).build_task()
    examples = [example for part in task.clients().values() for example in part.items]
    longest = max(examples, key=lambda example: example[0].counted.sum())
    with torch.inference_mode():
        task.forward(task.model().eval(), task.collate([longest]))
    return peak_memory(torch.device("cpu"))[0]


def once(figure, run):
    """In a new process, so that peaks of memory do not mix."""
    file = run.with_name(f"{run.name}-{figure.__name__}.json")
    if not file.exists():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            file.write_text(json.dumps(pool.apply(figure, (run,))))
    return json.loads(file.read_text())


def paired(after, before):
    """The mean loss, its change, and the change's standard error over examples."""
    counts, changes = after[:, 1], after[:, 0] - before[:, 0]
    change = changes.sum() / counts.sum()
    error = np.std(changes - change * counts, ddof=1) / np.sqrt(len(counts)) / counts.mean()
    return after[:, 0].sum() / counts.sum(), change, error


def by_example(sums):
    """Each example counts once, as it does in training with batches of one."""
    return np.stack([sums[:, 0] / sums[:, 1], np.ones(len(sums))], axis=1)


def measure(options, name, method):
    """Train, and give the losses, Rouge-L, the bytes of a round and the peak memory."""
    job, paths = SETS[name]
    run = options.out / f"{name}-{method}"
    if not (run / "model.safetensors").exists():
        keys = [*(path.format(data=options.data) for path in paths), "eval.every=0", "cluster.device=cpu"]
        command = [sys.executable, "-m", "fedloom", "run", EXAMPLES / job, *keys, *METHODS[method], f"out={run}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
    scores = np.array(once(losses, run)), once(rouge, run)
    if method == "start":
        return *scores, 0, once(inference_memory, run)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    peak = max(worker["allocated"] for line in lines for worker in line.get("memory", {}).values())
    return *scores, lines[-1]["bytes_up"] + lines[-1]["bytes_down"], peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/kseed-quality"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--jobs", type=int, default=2, help="methods that run side by side")
    options, passed = parser.parse_args(), True
    print("| Data | Method | By token | No end token | By example | No end token | Rouge-L | Bytes | Peak MB |")
    for name in options.sets:
        with ThreadPoolExecutor(options.jobs) as pool:
            found = dict(zip(METHODS, pool.map(partial(measure, options, name), METHODS), strict=True))
        start = found["start"][0]
        for method, (sums, rouge_l, sent, peak) in found.items():
            pairs = [(sums[:, :2], start[:, :2]), (sums[:, 2:], start[:, 2:])]
            changes = [paired(*pair) for pair in pairs] + [paired(*map(by_example, pair)) for pair in pairs]
            cells = " | ".join("{:.3f} ({:+.4f} ± {:.4f})".format(*change) for change in changes)
            print(f"| {name} | {method} | {cells} | {rouge_l:.3f} | {sent:,} | {peak / 1e6:,.0f} |", flush=True)
            if name == "dolly" and method in ("fedkseed", "pro"):
                passed &= changes[0][1] < -3 * changes[0][2]
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
