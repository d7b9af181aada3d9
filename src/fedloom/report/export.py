"""Results as CSV, LaTeX and Markdown, in each of which users' text stays text."""

import csv
import errno
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from fedloom.config.grid import value_text
from fedloom.errors import FedloomError, InputError
from fedloom.report.comparison import Comparison
from fedloom.report.layout import TableLayout, TableText
from fedloom.report.table import Table
from fedloom.system.text import one_line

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
    # The default font has no straight quotes of its own.
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "–": "--",
    "−": "$-$",
}
#: pdflatex knows these signs, and Greek letters, only as commands for formulas.
_MATHS = {"±": "pm", "≤": "le", "≥": "ge", "≈": "approx", "∞": "infty", "↑": "uparrow", "↓": "downarrow"}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_MATHS |= {letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda") for letter in _GREEK}
_LATEX |= {sign: f"$\\{name.title() if sign.isupper() else name}$" for sign, name in _MATHS.items()}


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
    """For programs: it has the job's own keys, and no units."""
    head = [f"{title} {part}" for title in table.titles for part in ("mean", "deviation", "n")]
    labels = ["method", "setting", "pivot"] if table.settings.pivot else ["method", "setting"]
    rows: list[list[Any]] = [[*labels, "seeds", *head]]
    for row in (row for row in table.rows if row.picked):
        numbers = [part for cell in table.cells(row) for part in (cell.mean, cell.deviation, len(cell.values))]
        rows.append([*(getattr(row, label).plain for label in labels), len(row.entries), *numbers])
    return csv_text(rows)


def _latex_text(text: str) -> str:
    apart = re.findall(r"--+|''+|.", one_line(text))  # TeX would join these into dashes and quotes
    return "".join(_LATEX.get(signs, "{}".join(signs)) for signs in apart)


def _latex_line(line: list[TableText], words: int) -> str:
    cells = []
    for place, (text, bold) in enumerate(line):
        cell = _latex_text(text if place < words else text.replace("-", "−"))
        cells.append(rf"\textbf{{{cell}}}" if bold else cell)
    return " & ".join(cells) + r" \\"


def _latex_head(layout: TableLayout) -> list[str]:
    """With a pivot, each metric's title spans the columns of its values."""
    if not layout.pivots:
        return [" & ".join(map(_latex_text, layout.head)) + r" \\"]
    width = len(layout.pivots)
    spans = [rf"\multicolumn{{{width}}}{{c}}{{{_latex_text(title)}}}" for title in layout.titles]
    starts = range(len(layout.labels) + 1, len(layout.head) + 1, width)
    return [
        " & ".join([""] * len(layout.labels) + spans) + r" \\",
        " ".join(rf"\cmidrule(lr){{{start}-{start + width - 1}}}" for start in starts),
        " & ".join(map(_latex_text, layout.labels + layout.pivots * len(layout.titles))) + r" \\",
    ]


def as_latex(table: Table) -> str:
    layout = TableLayout(table)
    alignment = "l" * layout.words + "r" * (len(layout.head) - layout.words)
    rows = [_latex_line(line, layout.words) for line in layout.lines]
    body = [r"\toprule", *_latex_head(layout), r"\midrule", *rows, r"\bottomrule"]
    needs = r"Needs \usepackage{booktabs}."
    if letters := sorted({sign for line in body for sign in line if not sign.isascii()}):
        needs += f" It also needs a font with {' '.join(letters)}."
    comments = [f"% {one_line(note)}" for note in [needs, *layout.notes]]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}", ""])


def _markdown_text(text: str, bold: bool = False) -> str:
    # An underscore within a word is no markup.
    escaped = re.sub(r"[\\|<\[`*~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return f"**{escaped}**" if bold else escaped


def as_markdown(table: Table) -> str:
    layout = TableLayout(table)
    head = f"| {' | '.join(map(_markdown_text, layout.head))} |"
    rows = [f"| {' | '.join(_markdown_text(*cell) for cell in line)} |" for line in layout.lines]
    notes = ["", *map(_markdown_text, layout.notes)] if layout.notes else []
    return "\n".join([head, "|" + "---|" * len(layout.head), *rows, *notes, ""])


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
