"""Buffered against synchronous rounds on the real clock.

FEDLOOM_LAB=FOLDER python benchmarks/buffered.py sites FEMNIST    # four hosts, one ten times slower
python benchmarks/buffered.py cost FEMNIST                        # milliseconds for a client
"""

import logging
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean, median, stdev

import lab

import fedloom

SWEEPS = Path(__file__).resolve().with_name("sweeps")
SEEDS = (0, 1, 2)
#: The speeds of sweeps/sites.csv, and the rates that sweeps/sites-tuning.yaml picks.
STEP_SECONDS = (0.005, 0.005, 0.005, 0.05)
SIDES = {
    "Synchronous": ["client.optimizer.lr=1.6"],
    "Buffered": ["client.optimizer.lr=1.6", "asynchronous={buffer: 2, concurrency: 4}"],
}


def figures(lines):
    """Seconds and uploads to the target, and the accuracy there at the fast sites and at the slow one."""
    *fast, slow = (site["accuracy"] for _, site in sorted(lines[-1]["per_client"]["test"].items()))
    return sum(line["seconds"] for line in lines[1:]), sum(line["clients"] for line in lines[1:]), fmean(fast), slow


def sites(data, out):
    workers = [[f"task.site={at}", f"task.step_seconds={seconds}"] for at, seconds in enumerate(STEP_SECONDS)]
    rows = []
    with lab.up(len(workers)):
        for side, keys in SIDES.items():
            job = [SWEEPS / "sites.yaml", f"task.data={data}", "simulate=null", *keys]
            runs = [figures(lab.run([*job, f"seed={seed}"], out / f"{side}-{seed}", workers)) for seed in SEEDS]
            cells = (f"{fmean(column):.3f} ± {stdev(column):.3f}" for column in zip(*runs, strict=True))
            rows.append(f"| {side} | {' | '.join(cells)} |")
    print("| Rounds | Seconds | Uploads | Fast sites | Slow site |", *rows, sep="\n")


def cost(data, out):
    """Each run trains 350 clients, of which the first 50 only warm the workers up."""
    small = {"task": {"name": f"{SWEEPS}/writers.py:Writers", "data": str(data), "hidden": [64]}}
    models = {"LeNet-5": {"task.data": str(data)}, "MLP": small}
    sides = ({"rounds": 7}, {"rounds": 35, "asynchronous.buffer": 10, "simulate.seconds.sigma": 1.0})
    common = {"clients_per_round": 50, "client.lockstep": False, "eval.every": 0, "out": str(out / "run")}

    def milliseconds(keys):
        history = fedloom.run(SWEEPS.parents[1] / "examples" / "femnist.yaml", common | keys, overwrite=True).history
        lines = [line for line in history if line["round"] > keys["rounds"] / 7]
        return 1000 * sum(line["seconds"] for line in lines) / sum(line["clients"] for line in lines)

    print("| Model | Workers | Synchronous | Buffered | Ratio |")
    for (name, keys), workers in product(models.items(), (0, 2)):
        turns = [
            [milliseconds(keys | side | {"seed": seed, "cluster.workers": workers}) for side in sides] for seed in SEEDS
        ]
        plain, buffered = map(median, zip(*turns, strict=True))
        print(f"| {name} | {workers} | {plain:.2f} | {buffered:.2f} | {buffered / plain:.2f} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("sites", "cost"):
        sys.exit(__doc__)
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        {"sites": sites, "cost": cost}[sys.argv[1]](Path(sys.argv[2]).resolve(), Path(folder))
