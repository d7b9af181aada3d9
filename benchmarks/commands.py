"""How long the commands take on a table, beside a plain script with pandas and torch.

    python benchmarks/commands.py [--turns 3] [--only predict,eval] ROWS...

Each is a new process with an empty cache. `resume` adds one round to the run, which has two. `buffered` trains 100
clients, and `sweep` has six points of two rounds. `start` is one round of the demo, beside importing torch. It and
`help` read no table, so only the first size times them.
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
DEMO = Path(__file__).resolve().parents[1] / "examples" / "digits.yaml"
NEED_NO_TABLE = ("help", "start")
_READ = """
import sys, pandas, torch
table = pandas.read_csv("table.csv")
x = torch.tensor(pandas.get_dummies(table.drop(columns="y")).fillna(0).to_numpy("float32"))
y = torch.tensor(table["y"].to_numpy())

def new_model():
    return torch.nn.Sequential(torch.nn.Linear(12, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))

def score(model):
    logits = model.requires_grad_(False)(x)
    print(torch.nn.functional.cross_entropy(logits, y), (logits.argmax(1) == y).float().mean())
"""
_TRAIN = (
    _READ
    + """
def train(rounds, lr=0.01, state=None):
    model = new_model()
    state = state or {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr)
    clients = torch.randperm(len(x)).chunk(10)
    for _ in range(rounds):
        mean = dict.fromkeys(state, 0)
        for rows in clients:
            model.load_state_dict(state)
            for batch in rows[torch.randint(len(rows), (5, 32))]:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            mean = {name: mean[name] + tensor / len(clients) for name, tensor in model.state_dict().items()}
        state = mean
    model.load_state_dict(state)
    torch.save(state, "plain.pt")
    score(model)
"""
)
PLAIN = {
    "start": "import torch",
    "eval": _READ + "score(new_model())",
    "resume": _TRAIN + "train(1, state=torch.load('plain.pt'))",
    "buffered": _TRAIN + "train(10)",
    "sweep": _TRAIN + "for lr in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5): train(2, lr)",
    "export": """
from safetensors.torch import load_file, save_file
save_file(load_file("run/model.safetensors"), "plain.safetensors")
""",
    "predict": _READ
    + """
logits = new_model().requires_grad_(False)(x)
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
    buffered = ["asynchronous={buffer: 5, concurrency: 10}", "rounds=20", "eval.every=20"]
    return {
        "help": ["--help"],
        "start": ["run", str(DEMO), "rounds=1", f"out=demo-{turn}"],
        "eval": ["eval", "run"],
        "export": ["export", "run", f"export-{turn}"],
        "predict": ["predict", "run", "table.csv"],
        "stats": ["stats", "job.json"],
        "report": ["report", "run"],
        "resume": ["run", "job.json", f"rounds={3 + turn}"],
        "buffered": ["run", "job.json", *buffered, f"out=buffered-{turn}"],
        "sweep": ["sweep", "job.json", "client.optimizer.lr=0.01,0.02,0.05,0.1,0.2,0.5", f"out=sweep-{turn}"],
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
    if "resume" in names:
        measure(["-c", _TRAIN + "train(2)"], folder)
    for name in names:
        figures: dict[str, list[tuple[float, float]]] = {}
        for turn in range(turns):
            figures.setdefault("fedloom", []).append(measure(["-m", "fedloom", *commands(turn)[name]], folder))
            if name in PLAIN:
                figures.setdefault("plain", []).append(measure(["-c", PLAIN[name]], folder))
        medians = {who: tuple(map(statistics.median, zip(*runs, strict=True))) for who, runs in figures.items()}
        parts = [f"{who} {seconds:.1f} s, {cpu:.1f} CPU s" for who, (seconds, cpu) in medians.items()]
        if name in PLAIN:
            ratios = (ours / theirs for ours, theirs in zip(medians["fedloom"], medians["plain"], strict=True))
            parts.append("ratio {:.2f}, of CPU {:.2f}".format(*ratios))
        print(f"{rows:,} rows, {name}: {'; '.join(parts)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="+", type=int)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(commands(0)))
    options = parser.parse_args()
    names = options.only
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            compare(rows, names, options.turns, Path(scratch))
        names = [name for name in names if name not in NEED_NO_TABLE]
