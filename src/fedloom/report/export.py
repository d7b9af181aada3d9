"""Results as CSV, LaTeX and Markdown, in each of which users' text stays text."""

import csv
import errno
import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from fedloom.config.grid import value_text
from fedloom.errors import FedloomError, InputError
from fedloom.report.comparison import Comparison
from fedloom.report.table import Table
from fedloom.system.text import printable

_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the \\ that ends a row, these two would be read as its options.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
}


def run_rows(comparison: Comparison, table: Table) -> list[dict[str, Any]]:
    """A row for each run. It has no times, so that a sweep which was killed ends with the same rows."""
    keys = list(dict.fromkeys(key for entry in comparison.entries for key in entry.values))
    asked = [name for names in table.settings.metrics.values() for name in names]
    metrics = dict.fromkeys([*comparison.dotted_metrics, *asked, *table.costs])
    rows = []
    for entry in comparison.entries:
        row = {key: entry.values.get(key) for key in keys}
        row |= {"out": str(entry.folder), "state": entry.state, "reason": None, "round": None, "bytes": None}
        record = entry.record
        if record:
            row["reason"] = record.run.summary.get("reason")
            row["round"] = max(record.moments, default=0)
            row["bytes"] = int(record.bytes)
        for name in metrics:
            if name not in row:
                row[name] = table.measure([name], record) if record else None
        rows.append(row)
    return rows


def _inert(value: Any) -> Any:
    if value is None or type(value) in (int, float):
        return value
    text = value_text(value)
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """A spreadsheet would run text that begins like a formula, so such text gets an apostrophe."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def runs_as_csv(rows: Sequence[dict[str, Any]]) -> str:
    return csv_text([rows[0], *(row.values() for row in rows)])


def as_csv(table: Table) -> str:
    head = [f"{title} {part}" for title in table.titles for part in ("mean", "deviation", "n")]
    rows: list[list[Any]] = [["method", "setting", "seeds", *head]]
    for row in (row for row in table.rows if row.picked):
        numbers = [part for cell in table.cells(row) for part in (cell.mean, cell.deviation, len(cell.values))]
        rows.append([row.method, row.setting, len(row.entries), *numbers])
    return csv_text(rows)


def _one_line(text: str) -> str:
    return printable(text.replace("\n", " "))


def as_latex(table: Table) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(sign, sign) for sign in _one_line(text))

    lines = table.text()
    head, *rows = (" & ".join(map(escaped, line)) + r" \\" for line in lines)
    numbers = len(table.titles) + 1  # and the seeds
    alignment = "l" * (len(lines[0]) - numbers) + "r" * numbers
    comments = [f"% {_one_line(note)}" for note in [r"Needs \usepackage{booktabs}.", *table.notes]]
    body = [r"\toprule", head, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}", ""])


def as_markdown(table: Table) -> str:
    lines = [[re.sub(r"[\\|<\[`*]", r"\\\g<0>", _one_line(cell)) for cell in line] for line in table.text()]
    head, *rows = (f"| {' | '.join(line)} |" for line in lines)
    notes = ["", *map(_one_line, table.notes)] if table.notes else []
    return "\n".join([head, "|" + "---|" * len(lines[0]), *rows, *notes, ""])


TABLE_FORMATS: dict[str, Callable[[Table], str]] = {".csv": as_csv, ".tex": as_latex, ".md": as_markdown}


def check_suffix(option: str, path: Path, suffixes: Iterable[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(
            f"{option} is {path}. Give a name that ends in {' or '.join(suffixes)}, so that no other file is replaced."
        )


def save(path: Path, content: str | bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise FedloomError(
                f"cannot write {path}: {error.strerror}. Make room, and run the command again."
            ) from None
        raise InputError(f"cannot write {path}: {error.strerror}. Name another file.") from None
