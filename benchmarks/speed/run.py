"""Time fedloom beside its peers, in alternation. benchmarks/README.md has the method.

    python benchmarks/speed/run.py                                         # everything
    python benchmarks/speed/run.py many --only fedloom,loop --repeats 1

Exits with 1 if a run fails. The output and metrics of each trial's last run stay in benchmarks/speed/.work/logs.
"""

import argparse
import math
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import isolation
import prepare
import psutil
from measure import TrialError, measure
from results import Results, show
from rich.console import Console
from rich.table import Table
from targets import verdicts
from trials import FEDLOOM, MANY, Trial, workloads

_FIGURES = {"round": "round", "start": "start", "accuracy": "accuracy", "memory": "server peak", "cpu": "server CPU"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(workloads())}")
    add("--only", type=lambda text: text.split(","), help="contenders or variants, as in fedloom,pfl or grpc-2gib")
    add("--repeats", type=int, default=3, help="alternations (3)")
    add("--minutes", type=float, default=math.inf, help="leave out repeats that would end later than this")
    add("--rounds", type=int, help="in place of each trial's own number")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an override of fedloom's jobs")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where many clients train")
    add("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="Fashion-MNIST's gzipped files")
    add("--save", type=Path, default=prepare.WORK / "results.json", help="the JSON file to write")
    add("--prepare", action="store_true", help="only install the peers and unpack the data")
    return parser


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace, gpus: list[str]) -> list[Trial]:
    known = workloads(len(gpus))
    if unknown := set(options.workloads) - set(known):
        parser.error(f"no workload is called {min(unknown)}. Choose from {', '.join(known)}")
    if options.repeats < 1 or (options.rounds is not None and options.rounds < 1):
        parser.error("--repeats and --rounds must be 1 or more")
    trials = [
        trial for name in options.workloads or [name for name in known if name != "start"] for trial in known[name]
    ]
    if options.only:
        names = {name for trial in trials for name in (trial.name, trial.contender)}
        if unknown := set(options.only) - names:
            parser.error(f"these workloads have no {min(unknown)}. Choose from {', '.join(sorted(names))}")
        trials = [trial for trial in trials if {trial.name, trial.contender} & set(options.only)]
    trials = [replace(trial, rounds=options.rounds or trial.rounds) for trial in trials]
    return [
        replace(trial, options=(*trial.options, *options.set)) if trial.contender == "fedloom" else trial
        for trial in trials
    ]


def _gpus(parser: argparse.ArgumentParser, device: str) -> list[str]:
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return []
    import torch

    if not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def _about(options: argparse.Namespace, gpus: list[str]) -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": psutil.virtual_memory().total,
        "gpus": gpus,
        "python": platform.python_version(),
        "torch": version("torch"),
        "pins": prepare.PINS,
        "overrides": options.set,
    }


def _help_imports_torch() -> bool:
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = subprocess.run([FEDLOOM, "--help"], env=environment, capture_output=True, text=True, check=True).stderr
    return bool(re.search(r"\| +torch$", imports, re.MULTILINE))


def _turns(trials: list[Trial], repeats: int, results: Results, deadline: float) -> Iterator[Trial]:
    """Every trial once. Then each workload's contenders again, in turn, if their last times say that they all fit."""
    yield from trials
    for _ in range(repeats - 1):
        for workload, members in groupby(trials, attrgetter("workload")):
            again = [trial for trial in members if trial.repeated and trial.key not in results.failures]
            if not again or time.monotonic() + sum(results.values(trial.key, "wall")[-1] for trial in again) < deadline:
                yield from again
            else:
                print(f"no time is left to repeat {workload}", flush=True)


def _run(trial: Trial, results: Results) -> str:
    try:
        run = measure(trial)
    except TrialError as error:
        results.failures[trial.key] = str(error)
        return str(error)
    results.runs.setdefault(trial.key, []).append(run)
    return f"{show('round', run['round'])} a round, {run['wall']:.0f} s in all"


def _print(trials: list[Trial], results: Results) -> None:
    medians = Table("trial", *_FIGURES.values(), box=None)
    for trial in trials:
        medians.add_row(trial.key, *(results.text(trial.key, figure) for figure in _FIGURES))
    standing = Table("target", "measured", "wanted", "", box=None)
    for row in verdicts(results):
        standing.add_row(*row)
    Console(width=120).print("", medians, "", standing)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    gpus = _gpus(parser, options.device)
    trials = _choose(parser, options, gpus)
    for environment in sorted({trial.environment for trial in trials if trial.environment}):
        prepare.install(environment)
    if on_images := any(trial.workload in (*MANY, "start") for trial in trials):
        prepare.unpack_fashion(options.data)
    if options.prepare:
        return
    isolation.enter()
    began, results = time.monotonic(), Results(_about(options, gpus))
    if on_images:
        results.help_imports_torch = _help_imports_torch()
    for trial in _turns(trials, options.repeats, results, began + 60 * options.minutes):
        print(f"{trial.key}: {_run(trial, results)}", flush=True)
        results.save(options.save)
    _print(trials, results)
    print(f"\nThis took {time.monotonic() - began:.0f} s, and is saved in {options.save}.")
    sys.exit(bool(results.failures))


if __name__ == "__main__":
    main()
