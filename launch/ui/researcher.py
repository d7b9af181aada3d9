"""A researcher's pages: the queue, the sites, and each run with its curves."""

import shutil
import tempfile
from pathlib import Path

from flask import Flask, redirect, request, send_file, url_for
from werkzeug import Response

from fedloom.federation.user import UserFolder
from fedloom.launch.ui.render import PAGE_ROWS, Frame, page_of, render
from fedloom.report.charts import CurvePoint, LineChart
from fedloom.report.record import chart_order, charted


def _charts(user: UserFolder, id: str) -> dict[str, LineChart]:
    curves: dict[str, list[CurvePoint]] = {}
    offset = 0
    while True:
        lines, after = user.metrics(id, offset)
        for line in lines:
            for metric, value in charted(line).items():
                curves.setdefault(metric, []).append(CurvePoint(line["round"], value, value, value))
        if after <= offset:
            break
        offset = after
    return {metric: LineChart({0: curves[metric]}, "round", whole=True) for metric in chart_order(curves)}


def add_pages(app: Flask, user: UserFolder) -> Frame:
    @app.get("/")
    def home() -> str:
        rows, older = page_of(user.runs(PAGE_ROWS + 1, request.args.get("before")))
        return render("queue.html", rows=rows, older=older)

    @app.get("/sites")
    def sites() -> str:
        return render("sites.html", rows=user.sites())

    @app.get("/runs/<id>")
    def run(id: str) -> str:
        row = user.run(id)
        is_own = row.submitter == user.name
        return render("run.html", run=row, is_own=is_own, charts=_charts(user, id) if is_own else {})

    @app.post("/runs/<id>/cancel")
    def cancel(id: str) -> Response:
        user.cancel(id)
        return redirect(url_for("run", id=id), 303)

    @app.get("/runs/<id>/fetch")
    def fetch(id: str) -> Response:
        with tempfile.TemporaryDirectory() as scratch:
            fetched = Path(scratch) / "run"
            user.fetch(id, fetched)
            archive = shutil.make_archive(str(fetched), "zip", fetched)
            # The open file outlasts its folder.
            return send_file(open(archive, "rb"), as_attachment=True, download_name=f"run-{id}.zip")

    return Frame(user.name, {"home": "Queue", "sites": "Sites"})
