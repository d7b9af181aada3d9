"""The page of `fedloom stats`, drawn from the JSON that the command prints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.report import export
from fedloom.report.baseline import baseline_table
from fedloom.report.page import write_page
from fedloom.report.wording import shortened
from fedloom.system.text import counted

#: The page draws this many of a table's columns, and of the classes or a column's categories the most common.
MAX_COLUMNS = 100
MAX_BARS = 100
MAX_BASELINE_ROWS = 300
#: A plot has a row of bars for each site. These are its width, where the bars begin, and a row's height.
WIDTH = 340
LEFT = 112
ROW = 30

Figures = Mapping[str, Any]


@dataclass(frozen=True)
class StatsRow:
    name: str
    figures: Figures
    #: A CSS class.
    look: str


def rows_of(stats: Figures) -> list[StatsRow]:
    named = list(stats["sites" if "sites" in stats else "clients"].items())
    if others := stats.get("other_clients"):
        named.append((counted(others["clients"], "other client"), others))
    rows = [StatsRow(name, figures, f"colour{at % 7}") for at, (name, figures) in enumerate(named)]
    return [*rows, StatsRow("Pooled", stats["pooled"], "colour7")]


class Plot:
    """A row's bars are shares of its examples, on one scale for all rows."""

    def __init__(self, rows: Sequence[StatsRow], cells: Sequence[Figures]) -> None:
        """`cells` has each row's classes, categories or histogram."""
        pooled = cells[-1]
        if "edges" in pooled:
            edges = [f"{edge:.7g}" for edge in pooled["edges"]]
            keys: list[Any] = list(range(len(edges) + 1))
            names = [f"from {low} to below {high}" for low, high in zip(["−∞", *edges], [*edges, "∞"], strict=True)]
            marks = edges
            offset = 1.0  # an edge is marked between two bars, and a category under its own
        else:
            common = set(sorted(pooled["counts"], key=lambda name: -(pooled["counts"][name] or 0))[:MAX_BARS])
            keys = names = marks = [name for name in pooled["counts"] if name in common]
            offset = 0.5
        self.left_out = len(pooled["counts"]) - len(keys)
        self.height = ROW * len(rows) + 18
        pitch = (WIDTH - LEFT) / max(1, len(keys))
        self.bar_width = round(pitch * 0.88, 2)
        # A letter is about 7 units wide. Marks that would overlap are left out.
        marks = [shortened(mark, max(10, int(pitch / 7))) for mark in marks]
        every = 1 + int(7.5 * (max(map(len, marks), default=0) + 1) / pitch)
        self.ticks = [(round(LEFT + (at + offset) * pitch, 1), mark) for at, mark in enumerate(marks)][::every]

        counts = [[own["counts"][key] or 0 for key in keys] for own in cells]
        sizes = [row.figures["examples"] or 1 for row in rows]
        tallest = max(max(own, default=0) / size for own, size in zip(counts, sizes, strict=True)) or 1
        self.rows = []
        for number, (row, own, size, whole) in enumerate(zip(rows, counts, sizes, cells, strict=True), 1):
            bars = []
            for at, (name, count) in enumerate(zip(names, own, strict=True)):
                if count:
                    left = round(LEFT + (at + 0.06) * pitch, 1)
                    height = max(0.7, round((ROW - 4) * count / size / tallest, 1))
                    bars.append((left, height, name, count))
            self.rows.append({"of": row, "base": number * ROW, "bars": bars, "withheld": whole["withheld"]})


def column_plot(rows: Sequence[StatsRow], name: str) -> Plot:
    columns = [row.figures["columns"][name] for row in rows]
    return Plot(rows, [column.get("categories") or column["histogram"] for column in columns])


def distance(column: Figures, pooled: Figures) -> float:
    """How far a mean is from the pooled one, in pooled deviations."""
    return abs(column["mean"] - pooled["mean"]) / pooled["deviation"] if pooled["deviation"] else 0


def baseline_file(page: Path) -> Path:
    return page.with_name(f"{page.stem}-baseline.csv")


def write_stats(stats: Figures, out: Path) -> None:
    rows = rows_of(stats)
    baseline = baseline_table([(row.name, row.figures) for row in rows], sums_lower_bounds=len(rows) > 1)
    columns = stats["pooled"]["columns"]
    classes = Plot(rows, [row.figures["classes"] for row in rows]) if stats["pooled"]["classes"] else None
    plots = {name: column_plot(rows, name) for name in list(columns)[:MAX_COLUMNS]}
    helpers = {"shortened": shortened, "distance": distance, "WIDTH": WIDTH, "LEFT": LEFT}
    write_page(
        "stats.html",
        out,
        stats=stats,
        rows=rows,
        classes=classes,
        plots=plots,
        baseline=baseline[:MAX_BASELINE_ROWS],
        **helpers,
    )
    export.save(baseline_file(out), export.csv_text(baseline))
