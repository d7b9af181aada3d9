"""The targets, and how a set of results stands against them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from results import NETWORKS, Results
from trials import BIG, TRANSPORTS

_BIG_MASTERS = ("memory/2-workers-2-clients", "memory/8-workers-8-clients", "memory/8-workers-200-clients")


@dataclass(frozen=True)
class Target:
    what: str
    #: Raises `KeyError` if its trials did not run.
    figure: Callable[[Results], float]
    bound: float
    at_least: bool = False

    def met(self, value: float) -> bool:
        return value >= self.bound if self.at_least else value <= self.bound


def _ratio(above: list[str], below: str, results: Results, figure: str = "round") -> float:
    """The smallest median of `above`, over that of `below`."""
    return min(results.median(key, figure) for key in above) / results.median(below, figure)


def _speed(workload: str, *peers: str, ours: str = "fedloom") -> Callable[[Results], float]:
    return partial(_ratio, [f"{workload}/{peer}" for peer in peers], f"{workload}/{ours}")


def _time(workload: str, floor: str, ours: str = "fedloom") -> Callable[[Results], float]:
    return partial(_ratio, [f"{workload}/{ours}"], f"{workload}/{floor}")


def _start(results: Results) -> float:
    workload = "start" if "start/pfl" in results.runs else "many"
    return _ratio([f"{workload}/pfl"], f"{workload}/fedloom", results, "start")


def _accuracy_gap(workload: str, results: Results) -> float:
    ours, peers = (
        [results.median(key, "accuracy") for name in names if (key := f"{workload}/{name}") in results.runs]
        for names in (("fedloom", "serial", "compiled"), ("pfl", "jax", "flower", "flwr-run", "loop"))
    )
    if not (ours and peers):
        raise KeyError(f"the accuracies of {workload}")
    return max(abs(one - other) for one in ours for other in peers)


def _loss_gap(workload: str, results: Results) -> float:
    ours = results.median(f"{workload}/fedloom", "loss")
    return max(abs(results.median(f"{workload}/{peer}", "loss") - ours) for peer in ("flower", "nvflare"))


def model_sizes(results: Results) -> dict[str, float]:
    """Each big model's master's peak above the tiny model's, in sizes of the big model."""
    floor = results.median("memory/tiny", "memory")
    return {key: (results.median(key, "memory") - floor) / (4 * BIG) for key in _BIG_MASTERS}


def _growth(results: Results) -> float:
    peaks = [results.median(key, "memory") for key in _BIG_MASTERS]
    return max(peaks) / min(peaks)


def _help(results: Results) -> float:
    if results.help_imports_torch is None:
        raise KeyError("help")
    return results.help_imports_torch


TARGETS = [
    Target("Small MLP: speed over pfl's", _speed("small", "pfl"), 15, at_least=True),
    Target("Small MLP: speed over JAX's, compiled", _speed("small", "jax", ours="compiled"), 1, at_least=True),
    Target("LeNet-5: speed over pfl's", _speed("many", "pfl"), 2.5, at_least=True),
    Target("LeNet-5: speed over Flower's", _speed("many", "flower"), 3, at_least=True),
    Target("LeNet-5: speed over `flwr run`'s", _speed("many", "flwr-run"), 3, at_least=True),
    Target("LeNet-5: speed over pfl's, without lockstep", _speed("many", "pfl", ours="serial"), 1.1, at_least=True),
    Target("LeNet-5: time over the one-thread loop's, without lockstep", _time("many", "loop", ours="serial"), 0.7),
    Target("Wide MLP: speed over pfl's", _speed("wide", "pfl"), 2.3, at_least=True),
    Target("Wide MLP: speed over pfl's, without lockstep", _speed("wide", "pfl", ours="serial"), 1.4, at_least=True),
    *(
        Target(f"{title}: largest gap to a peer's accuracy", partial(_accuracy_gap, workload), 0.02)
        for workload, title in NETWORKS.items()
    ),
    Target("Big model: speed over the faster peer's", _speed("big", "flower", "nvflare"), 10, at_least=True),
    Target("Big model: time over raw gloo's", _time("big", "gloo"), 2),
    Target("Big model: largest gap to a peer's loss", partial(_loss_gap, "big"), 1e-4),
    Target("A model of 2.16 GB: time over raw gloo's", partial(_ratio, ["scale/gloo-2gib"], "scale/raw-2gib"), 2),
    *(
        Target(f"Latency: speed over {title}'s", _speed("latency", peer), 1.3, at_least=True)
        for peer, title in (("flower", "Flower"), ("flwr-run", "`flwr run`"), ("nvflare", "NVFlare"))
    ),
    Target("Latency: largest gap to a peer's loss", partial(_loss_gap, "latency"), 1e-4),
    Target("Master memory: model sizes above a tiny model's", lambda results: max(model_sizes(results).values()), 4),
    Target("Master memory: highest peak over lowest", _growth, 1.1),
    Target("Start: speed over pfl's", _start, 1, at_least=True),
    Target("Start: imports of torch by `fedloom --help`", _help, 0),
    *(
        Target(
            f"Scale on `{link}`: time at a million clients over ten thousand",
            partial(_ratio, [f"scale/{link}-1m-clients"], f"scale/{link}-10k-clients"),
            1.2,
        )
        for link in TRANSPORTS
    ),
]


def verdicts(results: Results) -> Iterator[list[str]]:
    """A table row for each target whose trials ran."""
    for target in TARGETS:
        with contextlib.suppress(KeyError):
            value = target.figure(results)
            wanted = f"{'≥' if target.at_least else '≤'} {target.bound:g}"
            yield [target.what, f"{value:.3g}", wanted, "met" if target.met(value) else "missed"]
