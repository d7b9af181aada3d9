"""A table as people read it: with names and units, its pivot's values side by side, and the best in bold."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fedloom.report.table import TO_TARGET, Cell, Label, Row, Table, best_of, is_in_bytes
from fedloom.report.wording import BYTE_UNITS, byte_unit

_ABSENT = "–"
_BOLD = "Bold marks a column's best mean among those that lack no seed."
_BY_COLUMN = "Where a line's settings or seeds differ, they are in the order of its columns."


class TableText(NamedTuple):
    text: str
    bold: bool = False


@dataclass(frozen=True)
class TableColumn:
    name: str
    metrics: tuple[str, ...]
    unit: str | None
    digits: int
    #: Whether it has the differences from another method.
    is_lead: bool = False

    @property
    def title(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name

    def scaled(self, value: float) -> float:
        return value * 100 if self.unit == "%" else value / BYTE_UNITS[self.unit or "B"]

    def text(self, cell: Cell, finished: int) -> str:
        if cell.mean is None:
            return _ABSENT
        mean = self.scaled(cell.mean)
        if abs(mean) >= 1e15:
            form = ".3g"
        elif abs(mean) >= 1000:
            form = ",.0f"
        else:
            form = f"z,.{self.digits}f"
        text = f"{mean:{form}}"
        if cell.deviation is not None:
            text += f" ± {self.scaled(cell.deviation):{form}}"
        if len(cell.values) < finished:
            text += f" ({len(cell.values)} of {finished})"
        return text


def _large_byte_unit(table: Table, metrics: Sequence[str]) -> str | None:
    """A unit from MB up, if even the least of a column's counts of bytes has one of it."""
    if not is_in_bytes(metrics[0]):
        return None
    values = (table.measure(metrics, record) for row in table.rows for record in row.finished)
    unit, scale = byte_unit(min(filter(None, values), default=0))
    return unit if scale >= BYTE_UNITS["MB"] else None


def columns_of(table: Table) -> list[TableColumn]:
    """One for each of the table's `columns`."""
    settings = table.settings
    columns = []
    for title, metrics in table.columns.items():
        name = next((settings.names[key] for key in (title, *metrics) if key in settings.names), title)
        given = next((settings.units[key] for key in (title, *metrics) if key in settings.units), None)
        unit = given or _large_byte_unit(table, metrics)
        digits = settings.digits
        if digits is None:
            digits = 1 if unit or metrics[0] in TO_TARGET else 3
        elif metrics[0] in TO_TARGET and not unit:
            digits = 1
        columns.append(TableColumn(name, metrics, unit, digits))
    return columns


def pivots_of(table: Table) -> dict[Label, str]:
    """The pivot's values with their titles. A table with no pivot has one, whose title is empty."""
    pivots = dict.fromkeys(row.pivot for row in table.rows)
    return {pivot: pivot.named or ("other" if len(pivots) > 1 else "") for pivot in pivots}


def lines_of(rows: Sequence[Row]) -> list[dict[Label, Row]]:
    """Each line's rows by the pivot's value. A method has one line, unless several of its settings share a value."""
    counts = Counter((row.method, row.pivot) for row in rows)
    several = {method for (method, _), count in counts.items() if count > 1}
    lines: dict[object, dict[Label, Row]] = {}
    repeats: Counter[object] = Counter()
    for row in rows:
        key = row.method, row.setting if row.method in several else None
        repeats[key, row.pivot] += 1  # rows may look alike, as 1 and "1" do
        lines.setdefault((key, repeats[key, row.pivot]), {})[row.pivot] = row
    return list(lines.values())


def _seeds(row: Row) -> str:
    done = len(row.finished)
    return str(done) if done == len(row.entries) else f"{done} of {len(row.entries)}"


class TableLayout:
    def __init__(self, table: Table, all_rows: bool = False) -> None:
        self.notes = list(table.notes)
        self._bold = table.settings.bold
        self._pivots = pivots_of(table)
        rows = [row for row in table.rows if all_rows or row.picked]
        lines = lines_of(rows)
        columns = columns_of(table)
        if len(table.titles) > len(columns):
            rival = table.name_of(table.settings.against or "")
            columns += [replace(column, name=f"{column.name}, less {rival}", is_lead=True) for column in columns]

        labels = {"Method": [next(iter(line.values())).method.named for line in lines]}
        if any(row.setting.plain for row in rows):
            labels["Setting"] = [self._joined(row.setting.named for row in self._in_order(line)) for line in lines]
        #: How many of the first columns are no numbers.
        self.words = len(labels)
        labels["Seeds"] = [self._joined(map(_seeds, self._in_order(line))) for line in lines]
        texts = [list(map(TableText, column)) for column in labels.values()]
        cells = [{pivot: (row, table.cells(row)) for pivot, row in line.items()} for line in lines]
        for place, column in enumerate(columns):
            for pivot in self._pivots:
                found = [line.get(pivot) for line in cells]
                texts.append(self._figures(column, [(one[0], one[1][place]) if one else None for one in found]))
        self.lines = [list(line) for line in zip(*texts, strict=True)]

        #: The head is the `labels`, and then each of the `titles`, once for each of the `pivots` if there are any.
        self.labels = list(labels)
        self.titles = [column.title for column in columns]
        self.pivots = [title for title in self._pivots.values() if title]
        figures = [f"{title}, {pivot}" for title in self.titles for pivot in self.pivots] or self.titles
        self.head = self.labels + figures

    def _in_order(self, line: dict[Label, Row]) -> list[Row]:
        return [line[pivot] for pivot in self._pivots if pivot in line]

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.insert(0, note)

    def _joined(self, by_pivot: Iterable[str]) -> str:
        """What a line's rows have in common, or else each one's. A key that they share is written once."""
        texts = list(by_pivot)
        if len(set(texts)) == 1:
            return texts[0]
        self._note(_BY_COLUMN)
        key = texts[0].rpartition("=")[0]
        if key and "=" not in key and all(text.rpartition("=")[0] == key for text in texts):
            return f"{key}=" + " / ".join(text.rpartition("=")[2] for text in texts)
        return " / ".join(text or _ABSENT for text in texts)

    def _figures(self, column: TableColumn, found: list[tuple[Row, Cell] | None]) -> list[TableText]:
        texts = [column.text(one[1], len(one[0].finished)) if one else _ABSENT for one in found]
        means = {at: one[1].mean for at, one in enumerate(found) if one and one[1].whole}
        choose = best_of(column.metrics[0])
        if not (self._bold and choose and means) or column.is_lead:
            return list(map(TableText, texts))
        # Means that are printed alike are alike to the reader. If all are, none stands out.
        printed = [text.partition(" ")[0] for text in texts]
        best = printed[choose(means, key=means.__getitem__)]
        bold = {at for at in means if printed[at] == best}
        if len(bold) == len(texts) - texts.count(_ABSENT):
            return list(map(TableText, texts))
        self._note(_BOLD)
        return [TableText(text, at in bold) for at, text in enumerate(texts)]
