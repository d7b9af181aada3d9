"""A site's metrics and counts as the figures of a secure sum, and back."""

from collections.abc import Iterable, Mapping

import torch

from fedloom.errors import InputError
from fedloom.evaluation.metrics import CONFUSION, Totals
from fedloom.secure.figures import Figure, Unmasked
from fedloom.secure.messages import Slot

#: The figures that each site adds to a round's delta.
CLIENTS = "clients"
EXAMPLES = "examples"
WEIGHT = "weight"


def figures_of(totals: Totals, counts: Mapping[str, int]) -> dict[str, Figure]:
    figures = {"count": Figure("exact", totals.count)}
    figures |= {f"sum/{name}": Figure("exact", [value, totals.counts[name]]) for name, value in totals.sums.items()}
    for name, stats in totals.stats.items():
        figures[f"stats/{name}"] = Figure("real" if stats.is_floating_point() else "whole", stats.numpy())
    return figures | {f"counts/{name}": Figure("whole", count) for name, count in sorted(counts.items())}


def all_slots(sites: Iterable[Mapping[str, Slot]]) -> dict[str, Slot]:
    """Room for the figures that any site has."""
    slots: dict[str, Slot] = {}
    for name, slot in (item for site in sites for item in site.items()):
        if slots.setdefault(name, slot) == slot:
            continue
        if not name.endswith(f"/{CONFUSION}"):
            metric = name.partition("/")[2]
            raise InputError(f"the metric {metric!r:.80} gave stats() of different shapes, which cannot be added")
        slots[name] = Slot(format="whole", shape=(0,))  # outputs of varying width are no classes
    return dict(sorted(slots.items()))


def read_totals(opened: Unmasked) -> tuple[Totals, dict[str, int]]:
    totals = Totals(float(opened.floats("count")))
    counts = {}
    for figure, slot in opened.terms.slots.items():
        kind, _, name = figure.partition("/")
        if kind == "sum":
            totals.sums[name], totals.counts[name] = opened.floats(figure).tolist()
        elif kind == "stats" and slot.format == "whole":
            totals.stats[name] = torch.tensor(opened.wholes(figure), dtype=torch.int64).view(slot.shape)
        elif kind == "stats":
            totals.stats[name] = torch.from_numpy(opened.floats(figure))
        elif kind == "counts":
            [counts[name]] = opened.wholes(figure)
    return totals, counts
