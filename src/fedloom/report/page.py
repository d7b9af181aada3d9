"""`fedloom report`: one HTML file, with no script and nothing to fetch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from fedloom.errors import InputError
from fedloom.report import charts, export, scores, wording
from fedloom.report.charts import Histogram
from fedloom.report.comparison import Comparison, setting_text
from fedloom.report.figure import FIGURE_FORMATS, as_figure
from fedloom.report.layout import TableLayout
from fedloom.report.record import RunHistory
from fedloom.report.run import numbers_in
from fedloom.report.status_file import folder_status
from fedloom.report.table import Table
from fedloom.system.text import printable

_MAX_CLASSES = 20
_CLIENTS_LISTED = 10

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class Confusion:
    classes: list[int]
    #: By true class, the count and the share of the row for each predicted class.
    rows: list[list[tuple[int, float]]]
    classes_in_use: int


def confusion(record: RunHistory) -> Confusion | None:
    """The run's confusion matrix. If it has many classes, those with the most mistakes are shown."""
    matrix = record.run.summary.get("confusion")
    square = isinstance(matrix, list) and all(isinstance(row, list) and len(row) == len(matrix) for row in matrix)
    if not (matrix and square and all(type(count) is int and count >= 0 for row in matrix for count in row)):
        return None
    involved = [sum(row) + sum(other[at] for other in matrix) for at, row in enumerate(matrix)]
    in_use = [at for at in range(len(matrix)) if involved[at]]
    mistakes = {at: involved[at] - 2 * matrix[at][at] for at in in_use}
    most_mistaken = sorted(in_use, key=lambda at: -mistakes[at])
    shown = sorted(most_mistaken[:_MAX_CLASSES])
    rows = [[(matrix[row][at], matrix[row][at] / (sum(matrix[row]) or 1)) for at in shown] for row in shown]
    return Confusion(shown, rows, len(in_use))


@dataclass(frozen=True)
class Clients:
    histograms: dict[str, Histogram]
    section: str
    metrics: list[str]
    #: The clients with the highest loss, or else the largest: each one's id, size and metrics.
    listed: list[tuple[str, float | None, dict[str, float]]]
    count: int


def clients(record: RunHistory) -> Clients | None:
    section = next(
        (name for name in ("personal", "validation", "test", "holdout", "train") if record.by_client.get(name)), ""
    )
    results = {client: numbers_in(values) for client, values in record.by_client.get(section, {}).items()}
    sizes = record.run.client_sizes
    metrics = sorted({name for values in results.values() for name in values})
    histograms = {"Clients by size": Histogram(list(sizes.values()), "examples", whole=True)} if sizes else {}
    for name in metrics:
        column = [values[name] for values in results.values() if name in values]
        histograms[f"Clients by {section} {name}"] = Histogram(column, name)

    def rank(client: str) -> Any:
        return results[client].get("loss", float("inf")) if results else sizes[client]

    listed = sorted(results or sizes, key=rank, reverse=True)[:_CLIENTS_LISTED]
    rows = [(client, sizes.get(client), results.get(client, {})) for client in listed]
    return Clients(histograms, section, metrics, rows, len(results or sizes)) if histograms else None


def _as_text(value: Any) -> Any:
    """Escape invisible characters and those that reverse text. Markup, a subclass of str, is the template's own."""
    return printable(value) if type(value) is str else value


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files("fedloom.report") / name).read_text(encoding="utf-8")),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "box": charts,
        "client_views": clients,
        "confusion_view": confusion,
        "folder_status": folder_status,
        "layout": TableLayout,
        "scores": scores,
    }
    for function in (
        wording.number,
        wording.duration,
        wording.byte_size,
        wording.counted,
        wording.shortened,
        setting_text,
    ):
        environment.filters[function.__name__] = function
    return environment


def check_name(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is {out}. Give a name that ends in .html, so that no other file is replaced.")


def write_page(template: str, out: Path, **values: Any) -> None:
    export.save(out, templates().get_template(template).render(values))


def report_page(runs: Sequence[Path]) -> str:
    """What `write_report` writes by default."""
    comparison = Comparison(runs)
    table = Table(comparison, comparison.table_settings)
    return templates().get_template("page.html").render(comparison=comparison, table=table)


def write_report(
    runs: Sequence[Path],
    out: Path,
    asked: Mapping[str, Any] = {},
    *,
    csv: Path | None = None,
    tables: Sequence[Path] = (),
    csv_folder: Path | None = None,
    figure: Path | None = None,
    by: str = "round",
) -> None:
    """`asked` has keys of `TableSettings`, which override a sweep's own."""
    check_name(out)
    if csv:
        export.check_suffix("--csv", csv, [".csv"])
    for path in tables:
        export.check_suffix("--table", path, export.TABLE_FORMATS)
    if figure:
        export.check_suffix("--figure", figure, FIGURE_FORMATS)
    if csv and csv.resolve() in map(Path.resolve, tables):
        raise InputError(f"--csv and --table both name {csv}. Give each a file of its own.")
    comparison = Comparison(runs)
    if not comparison.records:
        raise InputError(f"no point of {runs[0]} has begun, so there is nothing to report. Run the sweep.")
    table = Table(comparison, comparison.table_settings.overridden(asked))
    if table.mistakes and asked:
        raise InputError(table.mistakes[0])
    _warn_of(table)
    if figure:
        export.save(figure, as_figure(comparison, table, by, figure.suffix.lower()))
    if csv:
        export.save(csv, export.runs_as_csv(export.run_rows(comparison, table)))
    for path in tables:
        export.save(path, export.TABLE_FORMATS[path.suffix.lower()](table))
    if csv_folder:
        _write_csv_tables(comparison, csv_folder)
    write_page("page.html", out, comparison=comparison, table=table)


def _write_csv_tables(comparison: Comparison, folder: Path) -> None:
    for name, rows in scores.csv_tables(comparison.records).items():
        export.save(folder / name, export.csv_text(rows))


def _warn_of(table: Table) -> None:
    for mistake in table.mistakes:
        log.warning("the sweep's table: %s", mistake)
    for unused in table.unused:
        log.warning("%s", unused)


def write_sweep_results(folder: Path) -> Table:
    comparison = Comparison([folder])
    table = Table(comparison, comparison.table_settings)
    export.save(folder / "results.csv", export.runs_as_csv(export.run_rows(comparison, table)))
    for suffix in (".csv", ".tex"):
        export.save(folder / f"table{suffix}", export.TABLE_FORMATS[suffix](table))
    if comparison.records:
        _warn_of(table)
        _write_csv_tables(comparison, folder)
        write_page("page.html", folder / "report.html", comparison=comparison, table=table)
    else:
        (folder / "report.html").unlink(missing_ok=True)
    return table
