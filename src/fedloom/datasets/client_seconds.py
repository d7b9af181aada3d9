"""The table of measured times that `simulate.seconds.file` names."""

import math
from contextlib import suppress
from pathlib import Path

from fedloom.config.timing import MAX_SECONDS
from fedloom.datasets.cells import Numbers
from fedloom.datasets.reporting import note
from fedloom.datasets.summaries import label_of, refuse_totals
from fedloom.datasets.table import TableFile

_COLUMNS = ("client", "seconds")


def read_seconds(path: Path) -> dict[str, float]:
    """The seconds that each client takes."""
    table = TableFile(path, _COLUMNS, columns=_COLUMNS)
    client_at, seconds_at = table.picks
    rows = list(table.rows())
    for line, cells in reversed(rows[1:]):
        label = label_of(cells)
        if not label:
            break
        refuse_totals(label, table.place(line))

    # A later cell may show the decimal mark that an earlier one, such as 1.234, leaves open.
    numbers = Numbers(None)
    for _, cells in rows:
        with suppress(ValueError):
            numbers.read(cells[seconds_at], "seconds")

    measured: dict[str, float] = {}
    for line, cells in rows:
        client = cells[client_at]
        cell = cells[seconds_at]
        try:
            seconds = numbers.read(cell, "seconds")
            if seconds is None:
                seconds = numbers.settle(cell, may_be_european=table.source.separator == ";")
        except ValueError:
            seconds = math.nan
        if not 0 < seconds <= MAX_SECONDS:
            raise table.error(
                line,
                f"{cell!r:.40} is not a number above 0 and up to {MAX_SECONDS:,.0f}, or its decimal mark is in doubt. "
                "simulate.seconds needs the columns 'client' and 'seconds'.",
            )
        if client in measured:
            raise table.error(line, f"the client {client!r:.80} is there twice. Keep one row, such as the mean.")
        if label_of(cells):
            note(f"{client!r:.40} looks like the label of a summary, and is read as a client.", table.place(line))
        measured[client] = seconds
    return measured
