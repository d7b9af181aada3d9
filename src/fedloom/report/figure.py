"""A paper's figure: the curves of a table's rows, as PDF or SVG."""

import io
import math
import warnings
from collections.abc import Callable
from typing import Any

from fedloom.errors import InputError, require
from fedloom.report.charts import CurvePoint
from fedloom.report.comparison import Comparison, curve
from fedloom.report.record import Moment
from fedloom.report.table import Row, Table
from fedloom.system.text import printable

#: By suffix, the metadata that leaves out the date.
FIGURE_FORMATS = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}
_PANELS_IN_A_ROW = 3
_DASHES = ("-", "--", ":", "-.")
_STYLE = {
    "font.size": 9,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "fedloom",  # with no date either, the same runs give the same file
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _panels(table: Table, rows: list[Row], x: Callable[[int, Moment], float]) -> dict[str, list[list[CurvePoint]]]:
    """By the title of each column that has any curve, a curve for each row. It is empty if the row has none."""
    panels = {}
    for title, names in table.columns.items():
        keys = [name.removeprefix("best.").replace(".", "/", 1) for name in names]
        curves = []
        for row in rows:
            records = [entry.record for entry in row.entries if entry.record]
            candidates = (curve(records, key, x) for key in keys)
            curves.append(next(filter(None, candidates), []))
        if any(curves):
            panels[title.removeprefix("best.")] = curves
    if not panels:
        raise InputError("none of the table's metrics has a curve. Name one that has, such as --metric test.accuracy.")
    return panels


def _draw(axes: Any, points: list[CurvePoint], number: int) -> Any:
    """Draw the curve of that number, and give its line. When the ten colours are used up, the dashes change."""
    xs = [point.x for point in points]
    colour = f"C{number % 10}"
    dashes = _DASHES[number // 10 % len(_DASHES)]
    marker = "o" if len(points) == 1 else ""
    (line,) = axes.plot(xs, [point.y for point in points], linewidth=1.3, color=colour, linestyle=dashes, marker=marker)
    lows = [point.low for point in points]
    highs = [point.high for point in points]
    axes.fill_between(xs, lows, highs, color=colour, alpha=0.18, linewidth=0)
    return line


def as_figure(comparison: Comparison, table: Table, by: str, suffix: str) -> bytes:
    """A panel for each column that has a curve. A line is the mean over seeds, and its band is their range."""
    library = require("matplotlib", "plots")
    figures = require("matplotlib.figure", "plots")
    x_label, x = comparison.axis(by)
    rows = [row for row in table.rows if row.picked]
    panels = _panels(table, rows, x)
    across = min(len(panels), _PANELS_IN_A_ROW)
    down = math.ceil(len(panels) / across)
    methods = [row.method for row in rows]
    labels = [row.method if methods.count(row.method) == 1 else f"{row.method}, {row.setting}" for row in rows]
    # A panel is about 45 letters wide, and a label's sample of the line takes about 8.
    legend_columns = max(1, 45 * across // (8 + max(map(len, labels))))

    file = io.BytesIO()
    with library.rc_context(_STYLE), warnings.catch_warnings():
        if suffix == ".svg":  # it is shown in its reader's fonts, so a glyph that is missing here does no harm
            warnings.filterwarnings("ignore", "Glyph")
        figure = figures.Figure(figsize=(3.3 * across, 2.5 * down), layout="constrained")
        for place, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, place, xlabel=x_label, ylabel=printable(title))
            axes.locator_params(axis="x", integer=by == "round")
            lines = [_draw(axes, points, number) for number, points in enumerate(curves)]
        texts = [printable(f" {label}") for label in labels]  # matplotlib hides a label that begins with _
        figure.legend(lines, texts, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=legend_columns, frameon=False)
        figure.savefig(file, format=suffix[1:], metadata=FIGURE_FORMATS[suffix], bbox_inches="tight")
    return file.getvalue()
