"""What FedKSeed and LoRA learn on Dolly, when each is tuned alike on the clients' validation data.

    python benchmarks/kseed_quality.py DOLLY [--out runs/kseed-quality] [--rounds 2 5 10 30] [KEY=VALUE ...]

Each method starts with seven rates. After each number of rounds, the half with the lower validation loss goes on. Only
the best run at the end sees the test set. All runs in one process. Run it again to go on after a stop.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch

import fedloom
from fedloom.launch.saved import SavedRun

JOB = Path(__file__).parents[1] / "examples" / "fedkseed.yaml"
SIZE = ["task.max_length=96", "task.max_examples=210", "task.validation=0.05", "task.max_test_examples=200"]
SETTINGS = ["task.model=EleutherAI/pythia-14m", *SIZE, "client.steps=100", "eval.every=0", "cluster.workers=0"]
#: Each method's keys, and the rates that it tries.
METHODS = {
    "fedkseed": ([], [3e-9, 1e-8, 3e-8, 1e-7, 3e-7, 1e-6, 3e-6]),
    "lora": (
        ["algorithm=fedavg", "task.lora={r: 8}", "client.optimizer={name: adamw}"],
        [3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3],
    ),
    "pro": (["algorithm.pro=true", "algorithm.seeds=1024"], [3e-9, 1e-8, 3e-8, 1e-7, 3e-7, 1e-6, 3e-6]),
}


def losses(saved, parts):
    """For each example: its loss's sum and count, with the end token and without."""
    task, model = saved.task, saved.model.module
    outputs = (task.forward(model, task.collate([part[row]])) for part in parts for row in range(len(part)))
    return [[-float(p.sum()), len(p), -float(p[~end].sum()), int((~end).sum())] for p, end in outputs]


def validation(saved):
    return {"losses": losses(saved, map(saved.task.validation_data, saved.clients))}


def test(saved):
    rouge = saved.task.generation_metrics(saved.model.module, 16)
    return {"losses": losses(saved, [saved.task.test_data()]), "rouge_l": rouge["rouge_l"]}


def measured(options, method, rate, rounds, figure):
    """A figure of the run after that many rounds. The run goes on from where it stands."""
    run = options.out / f"{method}-{rate:g}"
    file = run.with_name(f"{run.name}-{rounds}-{figure.__name__}.json")
    if not file.exists():
        keys = [f"task.data={options.data}", *SETTINGS, *METHODS[method][0], *options.keys]
        lines = fedloom.run(JOB, [*keys, f"client.optimizer.lr={rate}", f"rounds={rounds}", f"out={run}"]).history
        with torch.no_grad():
            found = figure(SavedRun(run))
        found["bytes"] = lines[-1]["client_bytes_up"] + lines[-1]["client_bytes_down"] if rounds else 0
        file.write_text(json.dumps(found))
    found = json.loads(file.read_text())
    return found | {"losses": np.array(found["losses"])}


def paired(after, before):
    """The mean loss, its change, and the change's standard error over examples."""
    counts, changes = after[:, 1], after[:, 0] - before[:, 0]
    change = changes.sum() / counts.sum()
    error = np.std(changes - change * counts, ddof=1) / np.sqrt(len(counts)) / counts.mean()
    return after[:, 0].sum() / counts.sum(), change, error


def cells(after, before):
    changes = (paired(after["losses"][:, part], before["losses"][:, part]) for part in (slice(2), slice(2, 4)))
    return " | ".join("{:.3f} ({:+.4f} ± {:.4f})".format(*change) for change in changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("keys", nargs="*", help="overrides of every job, such as task.max_length=1024")
    parser.add_argument("--out", type=Path, default=Path("runs/kseed-quality"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["fedkseed", "lora"])
    parser.add_argument("--rounds", nargs="+", type=int, default=[2, 5, 10, 30])
    options = parser.parse_args()
    torch.set_num_threads(1)

    print("| Data | Method | Rate | Rounds | Loss | Without the end token | Rouge-L | Bytes |")
    start = measured(options, "fedkseed", 0, 0, validation)
    print(f"| validation | start | | 0 | {cells(start, start)} | | |", flush=True)
    left = {method: METHODS[method][1] for method in options.methods}
    for rounds in options.rounds:
        for method, rates in left.items():
            scores = {}
            for rate in rates:
                found = measured(options, method, rate, rounds, validation)
                scores[rate] = np.nan_to_num(found["losses"][:, 0].sum(), nan=math.inf)
                print(f"| validation | {method} | {rate:g} | {rounds} | {cells(found, start)} | | |", flush=True)
            left[method] = sorted(rates, key=scores.__getitem__)[: math.ceil(len(rates) / 2)]

    start = measured(options, "fedkseed", 0, 0, test)
    print(f"| test | start | | 0 | {cells(start, start)} | {start['rouge_l']:.3f} | |")
    for method, (rate, *_) in left.items():
        found = measured(options, method, rate, rounds, test)
        row = f"{method} | {rate:g} | {rounds} | {cells(found, start)} | {found['rouge_l']:.3f} | {found['bytes']:,}"
        print(f"| test | {row} |", flush=True)


if __name__ == "__main__":
    main()
