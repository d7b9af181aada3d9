"""Personal models against FedAvg, on four hospitals and on Fashion-MNIST, printed as Markdown tables.

    python benchmarks/personal.py

Runs are kept under --out, so a second call goes on where the first one stopped.
"""

import argparse
import logging
import random
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import fedloom

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
HOSPITALS = {"cleveland": "Cleveland", "hungarian": "Hungary", "switzerland": "Switzerland", "va": "Long Beach"}
COMMON = {"cluster.workers": 0, "stop.keep_best": False, "eval.every": 1000, "eval.per_client": True}

#: For each method, a row for each seed: the accuracy of all clients together under "all", and of each under its id.
Scores = dict[str, list[dict[str, float]]]


def compare(example: str, data_by_seed: list[Path], out: Path, head: str, tuning_steps: int) -> Scores:
    """Every method has the example's rounds and client settings, and is scored on the same held-out examples."""
    runs: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
        "fedavg": ({"eval.finetune.steps": tuning_steps}, {"FedAvg": "validation", "FedAvg, fine-tuned": "personal"}),
        "local": ({"algorithm": "local"}, {"Local": "personal"}),
        "fedper": ({"client.local": [head]}, {"FedPer": "personal"}),
        "ditto": ({"algorithm": {"name": "ditto", "mu": 0.1}}, {"Ditto": "personal"}),
    }
    scores = defaultdict(list)
    for seed, data in enumerate(data_by_seed):
        for name, (keys, sections) in runs.items():
            place = {"seed": seed, "task.data": str(data), "out": str(out / example / name / str(seed))}
            last = fedloom.run(EXAMPLES / f"{example}.yaml", COMMON | place | {"client.local": []} | keys).history[-1]
            for method, section in sections.items():
                each = {client: metrics["accuracy"] for client, metrics in last["per_client"][section].items()}
                scores[method].append({"all": last[section]["accuracy"], **each})
    return scores


def shuffled(data: Path, folder: Path, seed: int) -> Path:
    """`task.validation` holds out the same rows under any seed, so each seed gets the rows in another order."""
    folder.mkdir(parents=True, exist_ok=True)
    for hospital in HOSPITALS:
        rows = (data / f"processed.{hospital}.data").read_text().split()
        random.Random(seed).shuffle(rows)
        (folder / f"{hospital}.data").write_text("\n".join(rows))
    return folder


def table(scores: Scores, columns: dict[str, Any]) -> None:
    """Each column is a function of one seed's accuracies, under this method and under `local`."""
    print(f"| Method | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for method, rows in scores.items():
        cells = [[100 * value(*pair) for pair in zip(rows, scores["Local"], strict=True)] for value in columns.values()]
        spreads = [f"{statistics.mean(cell):.1f} ± {statistics.stdev(cell):.1f}" for cell in cells]
        print(f"| {method} | {' | '.join(spreads)} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heart-disease", type=Path, default=Path("data/heart-disease"))
    parser.add_argument("--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("runs/personal"))
    arguments = parser.parse_args()
    logging.disable(logging.INFO)

    tables = [shuffled(arguments.heart_disease, arguments.out / f"rows{seed}", seed) for seed in range(10)]
    # Logistic regression has one layer, so a hospital keeps its intercept. Fine-tuning is an average client's epoch.
    scores = compare("heart-disease", tables, arguments.out, head="1.bias", tuning_steps=10)
    columns: dict[str, Any] = {"All patients": lambda row, _: row["all"]}
    columns |= {name: lambda row, _, key=key: row[key] for key, name in HOSPITALS.items()}
    columns["Switzerland, less Local"] = lambda row, local: row["switzerland"] - local["switzerland"]
    table(scores, columns)

    scores = compare("fedper", [arguments.fashion_mnist] * 2, arguments.out, head="5.*", tuning_steps=45)
    columns = {"All examples": lambda row, _: row["all"], "Worst client": lambda row, _: min(row.values())}
    table(scores, columns | {"All examples, less Local": lambda row, local: row["all"] - local["all"]})


if __name__ == "__main__":
    main()
