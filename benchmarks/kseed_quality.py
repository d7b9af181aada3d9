"""FedKSeed, Pro and LoRA on Dolly and Natural Instructions: loss, Rouge-L, bytes and memory.

    python benchmarks/kseed_quality.py DATA [--out runs/kseed-quality] [--sets dolly instructions]

DATA holds the folders `dolly` and `natural-instructions`. Run it again to go on after a stop.
Exits with 1 unless FedKSeed and Pro lower the loss on Dolly by three paired standard errors.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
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
METHODS = {
    "start": ["rounds=0"],
    "fedkseed": [],
    "pro": ["algorithm.pro=true", "algorithm.seeds=1024"],
    "lora": ["algorithm=fedavg", "task.lora={r: 8}", "client.optimizer={name: adamw, lr: 3.0e-4}", "client.steps=20"],
}


def score(run):
    """For each test example: its loss's sum and count, with the end token and without."""
    import torch

    from fedloom.launch.saved import SavedRun

    saved = SavedRun(run)
    task, model, data = saved.task, saved.model.module, saved.task.test_data()
    examples = [example for part in (data.values() if isinstance(data, dict) else [data]) for example in part.items]
    with torch.no_grad():
        outputs = (task.forward(model, task.collate([example])) for example in examples)
        sums = [[-float(p.sum()), len(p), -float(p[~end].sum()), int((~end).sum())] for p, end in outputs]
        return {"sums": sums} | task.generation_metrics(model, 16)


def inference_memory(run):
    """The peak of a process that loads the task and runs the model on its longest training answer."""
    import torch

    from fedloom.devices import peak_memory
    from fedloom.launch.prepare import load_program

    torch.set_num_threads(1)
    task = load_program(run / "job.yaml", []).build_task()
    examples = [example for part in task.clients().values() for example in part.items]
    longest = max(examples, key=lambda example: example[0].counted.sum())
    with torch.inference_mode():
        task.forward(task.model().eval(), task.collate([longest]))
    return peak_memory(torch.device("cpu"))[0]


def once(measure, run):
    """In a new process, so that peaks of memory do not mix."""
    file = run.with_name(f"{run.name}-{measure.__name__}.json")
    if not file.exists():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            file.write_text(json.dumps(pool.apply(measure, (run,))))
    return json.loads(file.read_text())


def paired(after, before):
    """The mean loss per token, its change, and the change's standard error over examples."""
    counts, changes = after[:, 1], after[:, 0] - before[:, 0]
    change = changes.sum() / counts.sum()
    error = np.std(changes - change * counts, ddof=1) / np.sqrt(len(counts)) / counts.mean()
    return after[:, 0].sum() / counts.sum(), change, error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/kseed-quality"))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    options, passed = parser.parse_args(), True
    print("| Data | Method | Loss | Without the end token | Rouge-L | Bytes a round | Peak MB |")
    for name in options.sets:
        job, paths = SETS[name]
        shared = [*(path.format(data=options.data) for path in paths), "eval.every=0", "cluster.device=cpu"]
        for method, overrides in METHODS.items():
            run = options.out / f"{name}-{method}"
            if not (run / "model.safetensors").exists():
                command = [sys.executable, "-m", "fedloom", "run", EXAMPLES / job, *shared, *overrides, f"out={run}"]
                subprocess.run(command, check=True, stdout=sys.stderr)
            scores = once(score, run)
            sums = np.array(scores["sums"])
            if method == "start":
                start, sent, peak = sums, 0, once(inference_memory, run)
            else:
                lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
                sent = lines[-1]["bytes_up"] + lines[-1]["bytes_down"]
                peak = max(worker["allocated"] for line in lines for worker in line.get("memory", {}).values())
            losses = paired(sums[:, :2], start[:, :2]), paired(sums[:, 2:], start[:, 2:])
            cells = " | ".join("{:.3f} ({:+.3f} ± {:.3f})".format(*loss) for loss in losses)
            print(
                f"| {name} | {method} | {cells} | {scores['rouge_l']:.3f} | {sent:,} | {peak / 1e6:,.0f} |", flush=True
            )
            if name == "dolly" and method in ("fedkseed", "pro"):
                passed &= losses[0][1] < -3 * losses[0][2]
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
