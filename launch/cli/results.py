"""The commands that read a run: `status`, `report`, `ui`, `eval`, `export` and `predict`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fedloom.errors import InputError, require
from fedloom.launch.cli.arguments import Overrides, RunFolder
from fedloom.system.start import import_torch
from fedloom.system.text import printable, strict


def status(
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="A run folder.")] = None,
    master: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A master to ask, in place of RUN.")] = None,
    job: Annotated[Path | None, typer.Option(help="A job file with the cluster.tls or cluster.proxy to use.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a run's round and workers, and whom it waits for."""
    from fedloom.launch.status import ask_master
    from fedloom.report.run import RunReader
    from fedloom.report.status_file import folder_status
    from fedloom.report.wording import status_text

    if run and not master:
        found = folder_status(RunReader(run))
    elif master and not run:
        found = ask_master(master, job)
    else:
        raise InputError("name a run folder or a master: fedloom status RUN, or fedloom status --master HOST:PORT")
    print(json.dumps(strict(found)) if as_json else status_text(found))


class AxisOption(StrEnum):
    ROUND = "round"
    TIME = "time"
    BYTES = "bytes"
    SIMULATED = "simulated"


def _pairs(option: str, given: list[str] | None, example: str) -> dict[str, str] | None:
    pairs = {}
    for text in given or []:
        key, _, value = text.partition("=")
        if not (key and value):
            raise InputError(f"{option} is {text!r:.80}. Write it as in {option} {example}.")
        pairs[key] = value
    return pairs or None


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Folders of runs or sweeps, finished or not.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")] = Path("report.html"),
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a row for each run.")] = None,
    table: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also write the table, as .csv, .tex or .md. Repeatable.")
    ] = None,
    csv_folder: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write scores.csv, sites.csv and curves.csv there.")
    ] = None,
    figure: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the curves, as .pdf or .svg.")] = None,
    by: Annotated[AxisOption | None, typer.Option(help="The figure's horizontal axis. By default the round.")] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A column and a panel. Repeatable.")] = None,
    select: Annotated[str | None, typer.Option(metavar="NAME", help="Picks each method's setting, or none.")] = None,
    tune: Annotated[list[str] | None, typer.Option(metavar="KEY", help="A key that is tuned. Repeatable.")] = None,
    target: Annotated[str | None, typer.Option(metavar="NAME=VALUE", help="Adds the rounds and bytes to it.")] = None,
    against: Annotated[str | None, typer.Option(metavar="METHOD", help="Adds differences from this one.")] = None,
    pivot: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Its values become columns.")] = None,
    name: Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Renames a key, value or metric.")] = None,
    unit: Annotated[list[str] | None, typer.Option(metavar="NAME=UNIT", help="Shows a column in % or MB.")] = None,
    bold: Annotated[bool | None, typer.Option(help="Marks each column's best figure, as by default.")] = None,
    digits: Annotated[int | None, typer.Option(metavar="N", help="Decimal places in the table.")] = None,
) -> None:
    """Write one HTML page that compares runs and needs no network, and tables and figures for a paper."""
    from fedloom.report.analysis import AnalysisReport
    from fedloom.report.page import check_name, write_report
    from fedloom.system.results import ANALYSIS_FILE

    if by and not figure:
        raise InputError("--by is the axis of a figure. Add --figure FILE, or leave it out.")
    options: dict[str, Any] = {
        "metrics": metric or None,
        "select": select,
        "tune": tune or None,
        "target": target,
        "against": against,
        "pivot": pivot or None,
        "names": _pairs("--name", name, "fedavg=FedAvg"),
        "units": _pairs("--unit", unit, "test.accuracy=%"),
        "bold": bold,
        "digits": digits,
    }
    asked = {key: value for key, value in options.items() if value is not None}
    if analyses := [run for run in runs if (run / ANALYSIS_FILE).exists()]:
        if len(runs) > 1 or asked or csv or table or figure:
            raise InputError(f"{analyses[0]} is an analysis. Name it alone, with only --out or --csv-folder.")
        check_name(out)
        analysis = AnalysisReport.of_run(runs[0])
        analysis.write_page(out)
        if csv_folder:
            analysis.write_tables(csv_folder)
    else:
        by = by or AxisOption.ROUND
        write_report(runs, out, asked, csv=csv, tables=table or [], csv_folder=csv_folder, figure=figure, by=by)
    written = [str(path) for path in (out, csv, *(table or []), csv_folder, figure) if path]
    print(printable(f"Wrote {', '.join(written)}"))


def ui(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A folder of runs, a user's folder or a site's.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="On this host's loopback. By default a free one.")] = 0,
) -> None:
    """Serve a live page for a folder, and print its address."""
    for module in ("flask", "waitress"):
        require(module, "ui")
    from fedloom.launch.ui.server import serve

    serve(folder, port)


def evaluate(
    run: RunFolder,
    overrides: Overrides = None,
    federation: Annotated[
        Path | None, typer.Option(metavar="FED", help="Have this federation's sites score the model.")
    ] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="With --federation: where to listen.")] = None,
) -> None:
    """Print the task's metrics for a saved run, as JSON. At a site, RUN is a folder in SITE/runs."""
    import_torch()
    from fedloom.federation.runs import site_run_of
    from fedloom.launch import evaluate as evaluation

    overrides = overrides or []
    if listen and not federation:
        raise InputError("--listen is for the sites of a federation. Add --federation FED, or leave it out.")
    if federation:
        from fedloom.launch.eval_at_sites import evaluate_in_federation

        figures = evaluate_in_federation(run, overrides, federation, listen)
    elif folder := site_run_of(run):
        from fedloom.launch.eval_at_sites import SiteRun

        figures = evaluation.score(SiteRun(run, folder, overrides))
    else:
        figures = evaluation.evaluate(run, overrides)
    print(json.dumps(strict(figures)))


def export(
    run: RunFolder,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base model.")] = False,
    client: Annotated[str | None, typer.Option(metavar="ID", help="Write this client's own model.")] = None,
    site_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="The client's cluster.site_dir.")] = None,
) -> None:
    """Write a saved run's model for use elsewhere."""
    import_torch()
    from fedloom.launch import export as exporting

    exporting.export(run, folder, merge, client, site_dir)
    print(printable(f"Wrote {', '.join(sorted(file.name for file in folder.iterdir()))} in {folder}"))


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, an exported folder, or a model in one.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The table to score.")],
    overrides: Overrides = None,
) -> None:
    """Print a table with a csv model's answer for each row, as CSV."""
    import_torch()
    from fedloom.launch.predict import as_csv, predict

    text = as_csv(predict(run, file, overrides or []))
    if sys.stdout.isatty():
        print(printable(text.replace("\r\n", "\n")), end="")
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
