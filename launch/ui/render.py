"""The pages' templates. They share the report's style, charts and escaping."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

import jinja2
from flask import current_app, request, url_for

from fedloom.federation.difference import lines_of
from fedloom.report.page import templates
from fedloom.report.wording import metrics_rows
from fedloom.system.text import counted

#: The rows of a list that one page shows.
PAGE_ROWS = 50
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60))


class Frame(NamedTuple):
    """What stands at the top of each page."""

    name: str
    #: By endpoint, the label of its tab.
    tabs: dict[str, str]


def page_of(rows: Sequence[Any]) -> tuple[Sequence[Any], str | None]:
    """A page of rows, and the id of its last row if more follow. Ask for one row more than a page has."""
    return rows[:PAGE_ROWS], rows[PAGE_ROWS - 1].id if len(rows) > PAGE_ROWS else None


def _from_now(moment: datetime) -> str:
    """Such as "3 hours ago" or "in 2 days"."""
    seconds = (moment - datetime.now(UTC)).total_seconds()
    for unit, length in _UNITS:
        if abs(seconds) >= length:
            span = counted(round(abs(seconds) / length), unit)
            return f"in {span}" if seconds > 0 else f"{span} ago"
    return "just now"


def _latest(metrics: dict[str, Any]) -> str:
    """One line for a run in a list: its figures on held-out data, if it has any."""
    rows = metrics_rows(metrics)
    return next((row for row in rows if not row.startswith(("train", "epsilon"))), rows[0] if rows else "")


@cache
def _environment() -> jinja2.Environment:
    report = templates()
    assert report.loader
    own = jinja2.PackageLoader("fedloom.launch.ui", "pages")
    environment = report.overlay(loader=jinja2.ChoiceLoader([own, report.loader]))
    environment.filters = report.filters | {
        "from_now": _from_now,
        "latest": _latest,
        "lines": lines_of,
    }
    environment.globals = report.globals | {"url_for": url_for, "request": request}
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values, frame=current_app.config["FRAME"])
