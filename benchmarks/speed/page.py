"""Rewrite the figures and the plot of benchmarks/README.md from saved results.

    python benchmarks/speed/page.py [RESULTS.json ...]

Of several files, a later one replaces the trials that it ran. The default is what `run.py` last saved.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import capacity
import prepare
from results import NAMES, NETWORKS, Results
from targets import model_sizes
from trials import TRANSPORTS

PAGE = prepare.HERE.parent / "README.md"
PLOT = "performance.svg"
_COUNTED = {
    "small MLP": "small/pfl",
    "LeNet-5": "many/pfl",
    "wide MLP": "wide/pfl",
    "big model": "big/fedloom",
    "latency": "latency/fedloom",
    "lazy clients": "scale/gloo-1m-clients",
}


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _machine(results: Results) -> str:
    about = results.about
    peers = ", ".join(f"{NAMES[name]} {pin.split('==')[1]}" for name, pin in about["pins"].items() if name in NAMES)
    counts = ", ".join(f"{name} {len(results.runs[key])}" for name, key in _COUNTED.items() if key in results.runs)
    changed = f" fedloom ran with `{' '.join(about['overrides'])}`." if about["overrides"] else ""
    return (
        f"The host has {about['cores']} cores ({about['cpu']}) and {about['memory'] / 1e9:.0f} GB of memory, "
        f"and runs Python {about['python']} and torch {about['torch']}.\nThe peers are {peers}. "
        f"The number of runs of each contender is: {counts}.{changed}"
    )


def _comparison(results: Results) -> str:
    rows = {
        **{
            f"{title}: {what}": (workload, figure, "loop")
            for workload, title in NETWORKS.items()
            for what, figure in (("a round", "round"), ("test accuracy", "accuracy"))
        },
        "Start": ("many", "start", "loop"),
        "Big model: a round": ("big", "round", "gloo"),
        "Big model: the server's peak memory": ("big", "memory", "gloo"),
        "Latency: a round": ("latency", "round", ""),
    }
    columns = [name for name in NAMES if name not in ("loop", "gloo")]
    return _table(
        ["", *(NAMES[name] for name in columns), "No framework"],
        (
            [title, *(results.text(f"{workload}/{name}", figure) for name in (*columns, bare))]
            for title, (workload, figure, bare) in rows.items()
        ),
    )


def _ratios(results: Results) -> str:
    def over_ours(workload: str, ours: str) -> str:
        return f"{results.median(f'{workload}/pfl') / results.median(f'{workload}/{ours}'):.2f}"

    rows = ([title, over_ours(name, "fedloom"), over_ours(name, "serial")] for name, title in NETWORKS.items())
    return _table(["pfl's time over fedloom's", "By default", "Without lockstep"], rows)


def _memory(results: Results) -> str:
    rows = [["1,000 parameters", "2", "2", results.text("memory/tiny", "memory"), ""]]
    for key, sizes in model_sizes(results).items():
        rows.append(["100 MB", *re.findall(r"\d+", key), results.text(key, "memory"), f"{sizes:.2f}"])
    return _table(["Model", "Workers", "Clients a round", "Peak", "Model sizes above the first row"], rows)


def _scale(results: Results) -> str:
    rows = {
        "10k-clients": "10,000 lazy clients, 1,000 a round",
        "1m-clients": "1,000,000 lazy clients, 1,000 a round",
        "32-workers": "32 workers, a client each",
        "2gib": "One worker, a model of 2.16 GB",
    }
    return _table(
        ["A round with", *(f"`{link}`" for link in TRANSPORTS)],
        ([title, *(results.text(f"scale/{link}-{name}") for link in TRANSPORTS)] for name, title in rows.items()),
    )


def _capacity(results: Results) -> str:
    costs = capacity.Costs.of(results)
    rows = []
    for model, size in capacity.MODELS.items():
        limits = [*(capacity.workers_on_link(size, speed) for speed in capacity.LINKS.values()), costs.workers(size)]
        rows.append([model, *(f"{limit:,}" for limit in limits)])
    fixed = f" The fixed cost is {costs.per_byte * 1e9:.2g} s for each GB." if costs.per_byte else ""
    return (
        f"In a round, each worker costs the master {costs.per_worker * 1e3:.2g} ms of CPU time, plus "
        f"{costs.per_worker_byte * 1e9:.2g} s for each GB of model.{fixed}\n"
        f"If workers train for {capacity.TRAINING_SECONDS} s in a round, the limits are:\n\n"
        + _table(["Model", *(f"Workers at {link}" for link in capacity.LINKS), "Workers for one core"], rows)
    )


_BLOCKS: dict[str, Callable[[Results], str]] = {
    "machine": _machine,
    "plot": lambda _: f"![The time of a round for fedloom and its peers]({PLOT})",
    "comparison": _comparison,
    "ratios": _ratios,
    "memory": _memory,
    "scale": _scale,
    "capacity": _capacity,
}


def rewrite(page: str, results: Results) -> str:
    """Replace what stands between `<!-- NAME -->` and `<!-- end -->`."""

    def block(found: re.Match[str]) -> str:
        try:
            text = _BLOCKS[found[1]](results)
        except KeyError as missing:
            print(f"the {found[1]} block lacks {missing}", file=sys.stderr)
            text = "Not measured."
        return f"<!-- {found[1]} -->\n\n{text}\n\n<!-- end -->"

    return re.sub(rf"<!-- ({'|'.join(_BLOCKS)}) -->.*?<!-- end -->", block, page, flags=re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, default=[prepare.WORK / "results.json"])
    parser.add_argument("--page", type=Path, default=PAGE, help="the plot goes beside it")
    options = parser.parse_args()
    try:
        results, *later = map(Results.load, options.files)
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"cannot read the results ({error}). Give files that run.py saved")
    if any(part.about["gpus"] for part in (results, *later)):
        parser.error("the page holds figures from CPUs only")
    for part in later:
        results.update(part)
    prepare.install("plot")
    with tempfile.TemporaryDirectory() as scratch:
        results.save(merged := Path(scratch, "results.json"))
        command = [prepare.python_of("plot"), prepare.HERE / "plot.py", merged, options.page.with_name(PLOT)]
        subprocess.run(command, check=True)
    options.page.write_text(rewrite(options.page.read_text(encoding="utf-8"), results), encoding="utf-8")


if __name__ == "__main__":
    main()
