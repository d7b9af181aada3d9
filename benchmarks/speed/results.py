"""Saved runs, and their medians."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

NAMES = {
    "fedloom": "fedloom",
    "serial": "without lockstep",
    "compiled": "compiled",
    "pfl": "pfl",
    "jax": "JAX",
    "flower": "Flower",
    "flwr-run": "flwr run",
    "nvflare": "NVFlare",
    "loop": "one-thread loop",
    "gloo": "raw gloo",
}
#: The workloads of many clients.
NETWORKS = {"small": "Small MLP", "many": "LeNet-5", "wide": "Wide MLP"}


def show(figure: str, value: float) -> str:
    if figure == "accuracy":
        return f"{value:.3f}"
    if figure == "memory":
        return f"{value / 1e6:,.0f} MB"
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


@dataclass
class Results:
    #: The machine, the versions and the command.
    about: dict[str, Any]
    runs: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    help_imports_torch: bool | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def update(self, later: Self) -> None:
        """Take the trials that `later` ran in place of these."""
        for key in {*later.runs, *later.failures}:
            self.runs.pop(key, None)
            self.failures.pop(key, None)
        self.runs |= later.runs
        self.failures |= later.failures
        if later.help_imports_torch is not None:
            self.help_imports_torch = later.help_imports_torch

    def values(self, key: str, figure: str = "round") -> list[float]:
        """Raises `KeyError` for what was not measured."""
        if values := [run[figure] for run in self.runs[key] if figure in run]:
            return values
        raise KeyError(f"the figure {figure} of {key}")

    def median(self, key: str, figure: str = "round") -> float:
        return statistics.median(self.values(key, figure))

    def text(self, key: str, figure: str = "round") -> str:
        """The median, and half the range of the runs as a share of it. Empty for what was not measured."""
        if key in self.failures:
            return "failed" if figure == "round" else ""
        try:
            values, median = self.values(key, figure), self.median(key, figure)
        except KeyError:
            return ""
        spread = f" ±{(max(values) - min(values)) / 2 / median:.0%}" if len(values) > 1 and median else ""
        return show(figure, median) + spread
