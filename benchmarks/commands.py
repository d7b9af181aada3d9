"""How long the commands around a run take on a table, beside a plain script with pandas and torch.

    python benchmarks/commands.py [--turns 3] [--only predict,eval] ROWS...

Each is a new process with an empty cache. `resume` adds one round to the run, which has two.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from large_data import KINDS, NUMBERS, write_table

TASK = {
    "name": "csv",
    "data": "table.csv",
    "test": "table.csv",
    "target": "y",
    "features": [*NUMBERS, "age", "smoker"],
    "classes": [0, 1],
    "categories": {"smoker": KINDS},
    "partition": {"name": "iid", "clients": 10},
    "hidden": [32],
}
JOB = {"task": TASK, "rounds": 2, "client": {"steps": 5}, "cluster": {"workers": 0}, "out": "run"}
_SCORE = """
import sys, pandas, torch
table = pandas.read_csv("table.csv")
x = torch.tensor(pandas.get_dummies(table.drop(columns="y")).fillna(0).to_numpy("float32"))
model = torch.nn.Sequential(torch.nn.Linear(12, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)).requires_grad_(False)
logits = model(x)
"""
PLAIN = {
    "eval": _SCORE
    + """
y = torch.tensor(table["y"].to_numpy())
print(torch.nn.functional.cross_entropy(logits, y), (logits.argmax(1) == y).float().mean())
""",
    "export": """
from safetensors.torch import load_file, save_file
save_file(load_file("run/model.safetensors"), "plain.safetensors")
""",
    "predict": _SCORE
    + """
table["prediction"] = logits.argmax(1).numpy()
table[["probability_0", "probability_1"]] = logits.double().softmax(1).numpy()
table.to_csv(sys.stdout)
""",
    "stats": """
import numpy, pandas
table = pandas.read_csv("table.csv")
for rows in [table, *(part for _, part in table.groupby(table.index % 10))]:
    print(rows.describe(include="all"), [numpy.histogram(rows[name].dropna()) for name in rows.select_dtypes("number")])
""",
}


def commands(turn: int) -> dict[str, list[str]]:
    return {
        "eval": ["eval", "run"],
        "export": ["export", "run", f"export-{turn}"],
        "predict": ["predict", "run", "table.csv"],
        "stats": ["stats", "job.json"],
        "report": ["report", "run"],
        "resume": ["run", "job.json", f"rounds={3 + turn}"],
    }


def measure(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Seconds, and CPU seconds."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        began, cpu = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | {"FEDLOOM_CACHE": cache},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu


def compare(rows: int, names: list[str], turns: int, folder: Path) -> None:
    with write_table(folder, rows + 100_000).rename(folder / "longer.csv").open() as longer:
        (folder / "table.csv").write_text("".join(itertools.islice(longer, rows + 1)))
    (folder / "job.json").write_text(json.dumps(JOB))
    measure(["-m", "fedloom", "run", "job.json"], folder)
    for name in names:
        figures: dict[str, list[tuple[float, float]]] = {}
        for turn in range(turns):
            figures.setdefault("fedloom", []).append(measure(["-m", "fedloom", *commands(turn)[name]], folder))
            if name in PLAIN:
                figures.setdefault("plain", []).append(measure(["-c", PLAIN[name]], folder))
        for who, runs in figures.items():
            seconds, cpu = map(statistics.median, zip(*runs, strict=True))
            print(f"{rows:,} rows, {name}, {who}: {seconds:.1f} s, {cpu:.1f} CPU s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", type=int)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(commands(0)))
    options = parser.parse_args()
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            compare(rows, options.only, options.turns, Path(scratch))
