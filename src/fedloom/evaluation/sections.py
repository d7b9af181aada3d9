"""An evaluation's totals, as a metrics line and `fedloom eval` show them."""

from collections.abc import Callable, Mapping
from typing import Any

from fedloom.evaluation.further_tests import split_sets
from fedloom.evaluation.history import Line
from fedloom.evaluation.intervals import intervals_of
from fedloom.evaluation.metrics import Totals

Values = dict[str, float]


def write_section(
    line: Line, section: str, totals: Totals, metrics: Mapping[str, Any], shown: Callable[[Values], Values] = dict
) -> dict[str, Any]:
    """Put the figures and their intervals in the line. Gives the curves, which are too large for each line.

    The intervals and the curves are by section, and those of a named test set are under `tests.NAME`.
    """
    parts = split_sets(totals) if section == "tests" else {"": totals}
    curves = {}
    for name, part in parts.items():
        values = shown(part.values(metrics))
        if not values:
            continue
        if name:
            line.setdefault(section, {})[name] = values
        else:
            line[section] = values
        title = f"{section}.{name}" if name else section
        if intervals := intervals_of(part, metrics, values):
            line.setdefault("intervals", {})[title] = intervals
        if found := part.curves(metrics):
            curves[title] = found
    return curves
