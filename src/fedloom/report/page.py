"""`fedloom report`: one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from fedloom.errors import InputError
from fedloom.report import charts, details, wording
from fedloom.report.comparison import Comparison, setting_text
from fedloom.report.status_file import folder_status
from fedloom.system.text import printable


def _as_text(value: Any) -> Any:
    """Spells out what would not show or would turn text around. Markup is the template's own."""
    return printable(value) if type(value) is str else value


def _render(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files("fedloom.report") / name).read_text(encoding="utf-8")),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"box": charts, "details": details, "folder_status": folder_status}
    for function in (wording.number, wording.duration, wording.byte_size, wording.counted, setting_text):
        environment.filters[function.__name__] = function
    return environment.get_template("page.html").render(comparison=comparison)


def write_report(runs: Sequence[Path], out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is {out}. Give a name that ends in .html, so that no other file is replaced.")
    page = _render(Comparison(runs))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Name another file with --out.") from None
