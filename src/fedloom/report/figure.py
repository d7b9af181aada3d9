"""A paper's figure: the curves of a table's rows, as PDF or SVG."""

import io
import math
import warnings
from typing import Any

from fedloom.errors import InputError, require
from fedloom.report.comparison import Comparison, curve
from fedloom.report.table import Table
from fedloom.system.text import printable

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


def as_figure(comparison: Comparison, table: Table, by: str, suffix: str) -> bytes:
    """A panel for each column that has a curve. A line is the mean over seeds, and its band is their range."""
    library, figures = require("matplotlib", "plots"), require("matplotlib.figure", "plots")
    x_label, x = comparison.axis(by)
    rows = [row for row in table.rows if row.picked]
    records = [[entry.record for entry in row.entries if entry.record] for row in rows]
    panels = {}
    for title, names in table.columns.items():
        keys = [name.removeprefix("best.").replace(".", "/", 1) for name in names]
        if any(curves := [next(filter(None, (curve(own, key, x) for key in keys)), []) for own in records]):
            panels[title.removeprefix("best.")] = curves
    if not panels:
        raise InputError("none of the table's metrics has a curve. Name one that has, such as --metric test.accuracy.")

    across = min(len(panels), _PANELS_IN_A_ROW)
    down, handles = math.ceil(len(panels) / across), dict[int, Any]()
    with library.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph" if suffix == ".svg" else "$^")  # an SVG has its reader's fonts
        figure = figures.Figure(figsize=(3.3 * across, 2.5 * down), layout="constrained")
        for place, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, place, xlabel=x_label, ylabel=printable(title))
            axes.locator_params(axis="x", integer=by == "round")
            for at, points in enumerate(curves):
                xs, colour = [point.x for point in points], f"C{at % 10}"
                look = {"color": colour, "linestyle": _DASHES[at // 10 % 4], "marker": "o" if len(xs) == 1 else ""}
                (handles[at],) = axes.plot(xs, [point.y for point in points], linewidth=1.3, **look)
                lows, highs = [point.low for point in points], [point.high for point in points]
                axes.fill_between(xs, lows, highs, color=colour, alpha=0.18, linewidth=0)
        methods = [row.method for row in rows]
        labels = [row.method if methods.count(row.method) == 1 else f"{row.method}, {row.setting}" for row in rows]
        columns = max(1, 45 * across // (8 + max(map(len, labels))))
        legend = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": columns, "frameon": False}
        figure.legend(list(handles.values()), [printable(f" {label}") for label in labels], **legend)
        figure.savefig(file := io.BytesIO(), format=suffix[1:], metadata=FIGURE_FORMATS[suffix], bbox_inches="tight")
    return file.getvalue()
