"""The pages of a folder of runs: their progress, live curves, and comparisons."""

from pathlib import Path

from flask import Flask, abort, request

from fedloom.errors import InputError
from fedloom.launch.ui.render import PAGE_ROWS, Frame, render
from fedloom.launch.ui.run_list import MAX_DEPTH, FoundRun, listed, runs_under
from fedloom.report import wording
from fedloom.report.analysis import AnalysisReport
from fedloom.report.comparison import Comparison
from fedloom.report.page import report_page
from fedloom.system.results import ANALYSIS_FILE


def _chosen(root: Path) -> dict[str, FoundRun]:
    names = request.args.getlist("run")
    if not 1 <= len(names) <= PAGE_ROWS:
        raise InputError(f"Tick from 1 to {PAGE_ROWS} runs to compare them.")
    found = runs_under(root)
    for name in names:
        if name not in found:
            abort(404, f"There is no run {name!r} in this folder.")
    return {name: found[name] for name in names}


def add_pages(app: Flask, root: Path) -> Frame:
    @app.get("/")
    def home() -> str:
        wanted = request.args.get("name", "")
        found = [item for item in runs_under(root).items() if wanted.casefold() in item[0].casefold()]
        start = max(0, request.args.get("start", 0, type=int))
        end = start + PAGE_ROWS
        rows = [listed(*item) for item in found[start:end]]
        older = end if end < len(found) else None
        return render("runs.html", rows=rows, count=len(found), older=older, wanted=wanted, depth=MAX_DEPTH)

    @app.get("/compare")
    def compare() -> str:
        chosen = _chosen(root)
        comparison = Comparison([run.folder for run in chosen.values()])
        by = request.args.get("by", "round")
        return render(
            "compare.html",
            rows=[listed(*item) for item in chosen.items()],
            comparison=comparison,
            by=by if by in comparison.axes else "round",
            workers_rows=wording.workers_rows,
        )

    @app.get("/report")
    def report() -> str:
        folders = [run.folder for run in _chosen(root).values()]
        if len(folders) == 1 and (folders[0] / ANALYSIS_FILE).exists():
            return render("analysis.html", report=AnalysisReport.of_run(folders[0]))
        return report_page(folders)

    return Frame(root.name, {"home": "Runs"})
