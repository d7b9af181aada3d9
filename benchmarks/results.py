"""The classic experiments over three seeds, printed as one Markdown table.

    python benchmarks/results.py DATA

DATA holds the folders femnist, shakespeare and heart-disease, as the jobs in examples/ describe them.
Runs are kept under --out, so a second call goes on where the first one stopped.
"""

import argparse
import logging
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fedloom

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SEEDS = (0, 1, 2)
TUNING_SEED = 3
TARGET, MAX_ROUNDS = 0.75, 100
HOSPITALS = {"cleveland": "Cleveland", "hungarian": "Hungary", "switzerland": "Switzerland", "va": "Long Beach"}

CLIENT_LR, SERVER_LR = "client.optimizer.lr", "server.optimizer.lr"
#: Each method's fixed keys, the one key that is tuned, and its three candidates.
METHODS = {
    "FedAvg": ({}, CLIENT_LR, (0.1, 0.2, 0.05)),
    "FedAvgM": ({CLIENT_LR: 0.1}, "server.optimizer.momentum", (0.7, 0.5, 0.9)),
    "FedAdam": ({CLIENT_LR: 0.1, "server.optimizer.name": "fedadam"}, SERVER_LR, (0.01, 0.003, 0.03)),
    "FedProx": ({CLIENT_LR: 0.1, "algorithm.name": "fedprox"}, "algorithm.mu", (0.1, 0.01, 1.0)),
    "SCAFFOLD": ({"algorithm.name": "scaffold"}, CLIENT_LR, (0.1, 0.2, 0.05)),
}

Row = tuple[str, str, str]


def run(example: str, out: Path, seed: int, keys: dict[str, Any]) -> Any:
    common = {"seed": seed, "out": str(out / str(seed)), "cluster.workers": 0, "stop.keep_best": False}
    return fedloom.run(EXAMPLES / f"{example}.yaml", common | keys)


def mean_and_deviation(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"


def fashion(data: Path, out: Path) -> Iterator[Row]:
    def rounds_needed(method: str, value: float, seed: int, limit: int) -> int | None:
        fixed, key, _ = METHODS[method]
        keys = {"task.data": str(data), "rounds": limit, "stop.target": TARGET, "eval.every": 1}
        keys |= {"eval.batch_size": 2000, **fixed, key: value}
        return run("fashion-mnist", out / method / str(value), seed, keys).summary["rounds_to_target"]

    for method, (_, key, candidates) in METHODS.items():
        best, fewest = candidates[0], MAX_ROUNDS + 1
        for value in candidates:
            if needed := rounds_needed(method, value, TUNING_SEED, fewest - 1):
                best, fewest = value, needed
        rounds = [rounds_needed(method, best, seed, MAX_ROUNDS) for seed in SEEDS]
        each = ", ".join(str(needed or f"over {MAX_ROUNDS}") for needed in rounds)
        result = f"{statistics.mean(rounds):.0f} ({each})" if all(rounds) else each
        yield f"Fashion-MNIST: rounds to {TARGET:.2f}", f"{method}, `{key}={best}`", result


def leaf(data: Path, out: Path) -> Iterator[Row]:
    for title, method, example in [
        ("FEMNIST digits: accuracy", "FedAvg, LeNet-5", "femnist"),
        ("Shakespeare: accuracy", "FedAvgM, LSTM of 64 units", "shakespeare"),
    ]:
        keys = {"task.data": str(data / example), "eval.every": 1000}
        last = [run(example, out / example, seed, keys).history[-1] for seed in SEEDS]
        accuracies = [line["test"]["accuracy"] for line in last]
        yield title, f"{method}, {last[0]['round']} rounds", mean_and_deviation(accuracies)


def split_hospitals(data: Path, folder: Path, seed: int) -> None:
    """Hold out 30% of each hospital's rows."""
    for hospital in HOSPITALS:
        rows = (data / f"processed.{hospital}.data").read_text().split()
        random.Random(seed).shuffle(rows)
        cut = round(0.3 * len(rows))
        for part, own in {"test": rows[:cut], "train": rows[cut:]}.items():
            (folder / part).mkdir(parents=True, exist_ok=True)
            (folder / part / f"{hospital}.data").write_text("\n".join(own))


def heart(data: Path, out: Path) -> Iterator[Row]:
    for seed in SEEDS:
        split_hospitals(data, out / f"split{seed}", seed)
    setups = {"Federated": ("train", {}), "Pooled": ("train", {"task.partition": {"name": "iid", "clients": 1}})}
    setups |= {f"{name} alone": (f"train/{hospital}.data", {}) for hospital, name in HOSPITALS.items()}
    for name, (train, own_keys) in setups.items():
        last = []
        for seed in SEEDS:
            split = out / f"split{seed}"
            keys = {"task.data": str(split / train), "task.test": str(split / "test"), "task.validation": 0}
            keys |= {"eval.per_client": True, **own_keys}
            last.append(run("heart-disease", out / name, seed, keys).history[-1])
        overall = mean_and_deviation([line["test"]["accuracy"] for line in last])
        sites = [[line["per_client"]["test"][hospital]["accuracy"] for line in last] for hospital in HOSPITALS]
        each = ", ".join(f"{statistics.mean(site):.2f}" for site in sites)
        yield "Heart disease: accuracy", name, f"{overall} ({each})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    print("| Experiment | Method | Result |\n|---|---|---|")
    for rows in (
        fashion(arguments.fashion_mnist, arguments.out / "fashion-mnist"),
        leaf(arguments.data, arguments.out),
        heart(arguments.data / "heart-disease", arguments.out / "heart-disease"),
    ):
        for row in rows:
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
