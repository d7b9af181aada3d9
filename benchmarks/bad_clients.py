"""What robust aggregation and int8 compression do to accuracy and bytes.

python benchmarks/bad_clients.py FASHION_MNIST_FOLDER FEMNIST_FOLDER
"""

import statistics
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import fedloom

ROOT = Path(__file__).resolve().parents[1]
SEEDS = (0, 1, 2)


class Saboteurs(fedloom.Algorithm):
    """The clients in `bad` send their delta reversed and scaled."""

    def __init__(self, bad: list[str], scale: float = 10.0) -> None:
        self.bad, self.scale = set(bad), scale

    def upload(self, client: Any) -> Any:
        changes = super().upload(client)
        if client.id in self.bad:
            changes["parameters"] *= -self.scale
        return changes


def run(job: Any, **overrides: Any) -> Any:
    with tempfile.TemporaryDirectory() as out:
        return fedloom.run(job, overrides | {"out": out, "cluster.workers": 0}).history


def percent(values: list[float]) -> str:
    return f"{100 * statistics.mean(values):.1f} ± {100 * statistics.stdev(values):.1f}"


def robustness(data: Path) -> None:
    job = {
        "task": {
            "name": "fashion-mnist",
            "data": str(data),
            "model": "mlp",
            "partition": {"name": "iid", "clients": 100},
        },
        "rounds": 20,
        "clients_per_round": 25,
        "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 60},
        "eval": {"every": 20},
        "stop": {"diverged": False},
    }
    ids = run(job, rounds=1, clients_per_round=1.0, **{"client.batch_size": 600, "eval.per_client": True})[-1][
        "per_client"
    ]["train"]
    bad = sorted(ids, key=lambda client: zlib.crc32(client.encode()))[:20]
    attack = {"algorithm": {"name": f"{__file__}:Saboteurs", "bad": bad}}
    settings = {
        "No bad clients, mean": {},
        "A fifth bad, mean": attack,
        "A fifth bad, median": attack | {"server.aggregate": "median"},
        "A fifth bad, trimmed mean (0.3)": attack | {"server.aggregate": {"name": "trimmed_mean", "fraction": 0.3}},
    }
    print("| Fashion-MNIST | Test accuracy, % |\n|---|---|")
    for name, overrides in settings.items():
        print(
            f"| {name} | {percent([run(job, seed=seed, **overrides)[-1]['test']['accuracy'] for seed in SEEDS])} |",
            flush=True,
        )


def compression(data: Path) -> None:
    print("\n| FEMNIST | Test accuracy, % | Bytes up, a round |\n|---|---|---|")
    for kind in (None, "int8"):
        overrides = {"task.data": str(data), "compression": kind}
        last = [run(ROOT / "examples" / "femnist.yaml", seed=seed, **overrides)[-1] for seed in SEEDS]
        accuracy = percent([line["test"]["accuracy"] for line in last])
        print(f"| {kind or 'fp32'} | {accuracy} | {last[0]['bytes_up']:,} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    robustness(Path(sys.argv[1]))
    compression(Path(sys.argv[2]))
