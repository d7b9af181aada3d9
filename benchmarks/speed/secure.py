"""What secure aggregation costs: beside plain rounds, beside Flower's SecAgg+, and as the sites grow in number.

python benchmarks/speed/secure.py [--turns 3] [three] [big] [flower] [sites]
"""

import argparse
import json
import statistics

import isolation
import prepare
from measure import measure
from trials import BIG, Trial

#: Thirty sites on one host need a smaller model.
SMALL, MEDIUM = 1_000_000, 5_000_000


def ours(aggregate: str, parameters: int, sites: int, rounds: int) -> Trial:
    options = (f"task.parameters={parameters}", f"cluster.workers={sites}", f"server.aggregate={aggregate}")
    return Trial("secure", "fedloom", "silos.yaml", rounds, sites, options, f"{aggregate}-{sites}-sites-{parameters}")


def flower(parameters: int) -> Trial:
    return Trial("secure", "flower", "flower_secagg.py", 4, 3, (f"--parameters={parameters}",), f"flower-{parameters}")


WORKLOADS = {
    "three": [ours("mean", BIG, 3, 8), ours("secure", BIG, 3, 8)],
    "big": [ours("mean", BIG, 3, 8), ours("secure", BIG, 3, 8), flower(BIG)],
    "flower": [trial for size in (SMALL, MEDIUM, BIG) for trial in (ours("secure", size, 3, 8), flower(size))],
    "sites": [ours(aggregate, MEDIUM, sites, 6) for sites in (3, 10, 30) for aggregate in ("mean", "secure")],
}


def bytes_a_value(trial: Trial) -> str:
    if trial.contender != "fedloom":
        return ""
    last = json.loads((prepare.WORK / "logs" / f"secure-{trial.name}.jsonl").read_text().splitlines()[-1])
    return f", {last['bytes_up'] / trial.cohort / int(trial.name.rpartition('-')[2]):.4f} bytes a value up"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    trials = list(dict.fromkeys(trial for name in options.workloads for trial in WORKLOADS[name]))
    if any(trial.contender == "flower" for trial in trials):
        prepare.install("flower")
    isolation.enter()
    turns = [[measure(trial) for trial in trials] for _ in range(options.turns)]
    for trial, runs in zip(trials, zip(*turns, strict=True), strict=True):
        times, memory = sorted(run["round"] for run in runs), max(run["memory"] for run in runs) / 1e6
        spread = f"{statistics.median(times):.3f} s a round ({times[0]:.3f} to {times[-1]:.3f})"
        print(f"{trial.name}: {spread}, the master's peak {memory:.0f} MB{bytes_a_value(trial)}")


if __name__ == "__main__":
    main()
