"""The baseline table of `fedloom stats`: a paper's first table, with a column for each site and one for all."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.report.wording import figure

Figures = Mapping[str, Any]
_WITHHELD = "withheld"


def baseline_table(sites: Sequence[tuple[str, Figures]], sums_lower_bounds: bool) -> list[list[str]]:
    """The last of `sites` is the pooled one. With `sums_lower_bounds`, it lacks what any site has withheld."""
    sites = [sites[-1], *sites[:-1]]  # it comes first, so that a wide table shows it
    pooled = sites[0][1]
    everyone = [figures for _, figures in sites]
    rows = [["", *(name for name, _ in sites)], ["Examples", *(f"{figures['examples']:,}" for figures in everyone)]]

    def count(figures: Figures, number: int | None, is_partial: object) -> str:
        if number is None:
            return _WITHHELD
        bound = "≥ " if is_partial and sums_lower_bounds and figures is pooled else ""
        return f"{bound}{number:,} ({bound}{number / (figures['examples'] or 1):.1%})"

    def add_counts(title: str, counted: Sequence[Figures]) -> None:
        for value in counted[0]["counts"]:
            pairs = zip(everyone, counted, strict=True)
            cells = [count(one, own["counts"][value], own["withheld"]) for one, own in pairs]
            rows.append([f"{title}: {value}", *cells])

    if pooled["classes"]:
        add_counts("Class", [figures["classes"] for figures in everyone])
    for name, whole in pooled["columns"].items():
        columns = [figures["columns"][name] for figures in everyone]
        if "categories" in whole:
            add_counts(name, [column["categories"] for column in columns])
        else:
            rows.append([f"{name}, mean (SD)", *(_mean(one, name) for one in everyone)])
        if any(column["gaps"] != 0 for column in columns):
            pairs = zip(everyone, columns, strict=True)
            rows.append([f"{name}: missing", *(count(one, own["gaps"], own["gaps_withheld"]) for one, own in pairs)])
    return rows


def _mean(figures: Figures, name: str) -> str:
    """A paper gives the sample's deviation, whose divisor is one less than that in the JSON."""
    column = figures["columns"][name]
    if column["mean"] is None:
        return _WITHHELD if column["mean_withheld"] else "no values"
    values = figures["examples"] - (column["gaps"] or 0)
    deviation = column["deviation"] * math.sqrt(values / (values - 1)) if values > 1 else None
    text = f"{figure(column['mean'])} ({figure(deviation)})"
    return f"{text}, in part" if column["mean_withheld"] else text
