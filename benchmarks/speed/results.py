"""Saved runs, and their medians."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self


def show(figure: str, value: float) -> str:
    if figure == "accuracy":
        return f"{value:.3f}"
    if figure == "memory":
        return f"{value / 1e6:,.0f} MB"
    return f"{value * 1e3:.3g} ms" if value < 0.1 else f"{value:.3g} s"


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

    def values(self, key: str, figure: str = "round") -> list[float]:
        """Raises `KeyError` for what was not measured."""
        return [run[figure] for run in self.runs[key]]

    def median(self, key: str, figure: str = "round") -> float:
        return statistics.median(self.values(key, figure))

    def text(self, key: str, figure: str = "round") -> str:
        """The median, and half the range of the runs as a share of it. Empty for what was not measured."""
        try:
            values, median = self.values(key, figure), self.median(key, figure)
        except KeyError:
            return "failed" if key in self.failures and figure == "round" else ""
        spread = f" ±{(max(values) - min(values)) / 2 / median:.0%}" if len(values) > 1 and median else ""
        return show(figure, median) + spread
