"""A data officer's pages: the offers and the decisions on them, the budget, and what has left the site."""

from flask import Flask, redirect, request, url_for
from werkzeug import Response

from fedloom.federation.decisions import MAX_REASON, parse_expiry
from fedloom.federation.desk import LEAVING, Desk
from fedloom.launch.ui.render import PAGE_ROWS, Frame, page_of, render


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
        lines, older = desk.audit(PAGE_ROWS, request.args.get("before", type=int), LEAVING)
        return render("sent.html", lines=lines, older=older)

    return Frame(desk.name, {"home": "Offers", "budget": "Budget", "sent": "What has left"})
