"""A data officer's pages: the offers and the decisions on them, the budget, and what has left the site."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from flask import Flask, redirect, request, url_for
from werkzeug import Response

from fedloom.federation.decisions import MAX_REASON, parse_expiry
from fedloom.federation.desk import LEAVING, Desk
from fedloom.launch.ui.render import PAGE_ROWS, Frame, page_of, render

_AUDIT_LINES = 500


@dataclass
class RoundSent:
    """All that has left the site in one round of one job."""

    job: str
    round: int
    time: datetime
    #: Each subject with its kind, such as `("update", "masked")`.
    released: set[tuple[str, str]] = field(default_factory=set)
    uploads: list[dict[str, Any]] = field(default_factory=list)


def _by_round(lines: list[dict[str, Any]]) -> list[RoundSent]:
    rounds: dict[tuple[str, int], RoundSent] = {}
    for line in lines:
        key = line["job"], line.get("round", 0)
        sent = rounds.setdefault(key, RoundSent(*key, datetime.fromisoformat(line["time"])))
        if line["event"] == "release":
            sent.released.update(line["kinds"].items())
        else:
            sent.uploads.append(line)
    return list(rounds.values())


def add_pages(app: Flask, desk: Desk) -> Frame:
    @app.get("/")
    def home() -> str:
        state = request.args.get("state")
        rows, older = page_of(desk.offers(PAGE_ROWS + 1, request.args.get("before"), state))
        return render("offers.html", rows=rows, older=older, state=state)

    @app.get("/offers/<id>")
    def offer(id: str) -> str:
        return render("offer.html", offer=desk.offer(id), max_reason=MAX_REASON)

    @app.post("/offers/<id>/approve")
    def approve(id: str) -> Response:
        expires = request.form.get("expires")
        desk.approve(id, request.form.getlist("allow"), parse_expiry(expires) if expires else None)
        return redirect(url_for("offer", id=id), 303)

    @app.post("/offers/<id>/refuse")
    def refuse(id: str) -> Response:
        desk.refuse(id, request.form.get("reason", ""))
        return redirect(url_for("offer", id=id), 303)

    @app.get("/budget")
    def budget() -> str:
        return render("budget.html", rows=desk.budgets())

    @app.get("/sent")
    def sent() -> str:
        lines, older = desk.audit(_AUDIT_LINES, request.args.get("before", type=int), LEAVING)
        return render("sent.html", rows=_by_round(lines), older=older)

    return Frame(desk.name, {"home": "Offers", "budget": "Budget", "sent": "What has left"})
