"""A paper's figure: the curves of a table's rows, as PDF or SVG."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedloom.errors import InputError, require
from fedloom.report.charts import CurvePoint
from fedloom.report.comparison import Comparison, curve
from fedloom.report.layout import TableColumn, columns_of, lines_of, pivots_of
from fedloom.report.record import Moment
from fedloom.report.table import Label, Row, Table
from fedloom.system.text import printable

#: By suffix, the metadata that leaves out the date.
FIGURE_FORMATS = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}
_PANELS_IN_A_ROW = 3
# Their numbers have no common factor, so 35 curves differ even in grey. The colours are among Okabe and Ito's.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#000000")
_DASHES = ("-", "--", ":", "-.", (0, (8, 1.5)))
_MARKERS = "os^DvP>"
_MARKS = 5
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


@dataclass(frozen=True)
class _Panel:
    y_label: str
    title: str
    #: One for each line of the table. It is empty if that line has none here.
    curves: list[list[CurvePoint]]


def _curve(row: Row | None, column: TableColumn, x: Callable[[int, Moment], float]) -> list[CurvePoint]:
    records = [entry.record for entry in row.entries if entry.record] if row else []
    candidates = (curve(records, name.removeprefix("best.").replace(".", "/", 1), x) for name in column.metrics)
    points: list[CurvePoint] = next(filter(None, candidates), [])
    return [CurvePoint(point.x, *map(column.scaled, (point.y, point.low, point.high))) for point in points]


def _panels(table: Table, lines: list[dict[Label, Row]], x: Callable[[int, Moment], float]) -> list[_Panel]:
    panels = {}
    for column in columns_of(table):
        y_label = column.title.removeprefix("best.")
        for pivot, title in pivots_of(table).items():
            curves = [_curve(line.get(pivot), column, x) for line in lines]
            if any(curves):
                panels[y_label, pivot] = _Panel(y_label, title, curves)
    if not panels:
        raise InputError("none of the table's metrics has a curve. Name one that has, such as --metric test.accuracy.")
    return list(panels.values())


def _draw(axes: Any, points: list[CurvePoint], number: int) -> Any:
    """Draw the curve of that number, and give its line."""
    xs = [point.x for point in points]
    colour = _COLOURS[number % len(_COLOURS)]
    stride = max(1, len(points) // _MARKS)
    (line,) = axes.plot(
        xs,
        [point.y for point in points],
        linewidth=1.2,
        color=colour,
        linestyle=_DASHES[number % len(_DASHES)],
        marker=_MARKERS[number % len(_MARKERS)],
        markersize=3.5,
        markevery=(number % stride, stride),  # so that the marks of close curves do not cover each other
    )
    lows = [point.low for point in points]
    highs = [point.high for point in points]
    axes.fill_between(xs, lows, highs, color=colour, alpha=0.15, linewidth=0)
    return line


def _labels(lines: list[dict[Label, Row]]) -> list[str]:
    rows = [next(iter(line.values())) for line in lines]
    methods = Counter(row.method for row in rows)
    return [row.method.named + (f", {row.setting.named}" if methods[row.method] > 1 else "") for row in rows]


def _what_bands_are(lines: list[dict[Label, Row]]) -> str | None:
    counts = {sum(entry.record is not None for entry in row.entries) for line in lines for row in line.values()}
    if max(counts) < 2:
        return None
    seeds = max(counts) if len(counts) == 1 else f"up to {max(counts)}"
    return f"Line: mean of {seeds} seeds. Band: lowest to highest."


def as_figure(comparison: Comparison, table: Table, by: str, suffix: str) -> bytes:
    """A panel for each column that has a curve. A line is the mean over seeds, and its band is their range."""
    library = require("matplotlib", "plots")
    figures = require("matplotlib.figure", "plots")
    x_label, x = comparison.axis(by)
    lines = lines_of([row for row in table.rows if row.picked])
    panels = _panels(table, lines, x)
    pivots = len(pivots_of(table))
    across = min(pivots if pivots > 1 else len(panels), _PANELS_IN_A_ROW)
    down = math.ceil(len(panels) / across)
    labels = _labels(lines)
    # A panel is about 45 letters wide, and a label's sample of the line takes about 10.
    legend_columns = max(1, 45 * across // (10 + max(map(len, labels))))

    file = io.BytesIO()
    with library.rc_context(_STYLE), warnings.catch_warnings():
        if suffix == ".svg":  # it is shown in its reader's fonts, so a glyph that is missing here does no harm
            warnings.filterwarnings("ignore", "Glyph")
        figure = figures.Figure(figsize=(3.3 * across, 2.5 * down), layout="constrained")
        for place, panel in enumerate(panels, 1):
            axes = figure.add_subplot(down, across, place, xlabel=x_label, ylabel=printable(panel.y_label))
            axes.set_title(printable(panel.title), fontsize="medium")
            axes.locator_params(axis="x", integer=by == "round")
            drawn = [_draw(axes, points, number) for number, points in enumerate(panel.curves)]
        figure.legend(
            drawn,
            [printable(f" {label}") for label in labels],  # matplotlib hides a label that begins with _
            title=_what_bands_are(lines),
            title_fontsize="small",
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=legend_columns,
            handlelength=3.5,
            frameon=False,
        )
        figure.savefig(file, format=suffix[1:], metadata=FIGURE_FORMATS[suffix], bbox_inches="tight")
    return file.getvalue()
