"""The report of an analysis: its tables as text and CSV, a forest plot and survival curves.

A federation's site draws it from the `analysis.json` that its master has sent, so nothing in that is trusted.
"""

import json
import math
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedloom.config.jobfile import flatten
from fedloom.errors import InputError
from fedloom.report import export
from fedloom.report.charts import CurvePoint, LineChart
from fedloom.report.forest import Forest
from fedloom.report.page import write_page
from fedloom.report.run import RunReader
from fedloom.report.wording import figure
from fedloom.system.files import writing
from fedloom.system.results import ANALYSIS_FILE, check_result
from fedloom.system.text import one_line, printable

PAGE = "report.html"
_TABLES = ("coefficients", "survival", "groups")
#: By the analysis and its family: the report's title, and what the exponential of a coefficient is.
_KINDS = {
    ("glm", "gaussian"): ("linear regression", ""),
    ("glm", "binomial"): ("logistic regression", "Odds ratio"),
    ("glm", "poisson"): ("Poisson regression", "Rate ratio"),
    ("cox", None): ("Cox regression", "Hazard ratio"),
    ("kaplan_meier", None): ("Kaplan-Meier curves", ""),
}
_MAX_FIGURES = 200

Rows = list[list[Any]]


class _Finite(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Coefficient(_Finite):
    estimate: float
    error: float
    low: float
    high: float
    p: float


class SurvivalCurve(_Finite):
    examples: int
    median: float | None
    time: list[float] = Field(min_length=1)
    at_risk: list[int]
    events: list[int]
    censored: list[int]
    survival: list[float]
    error: list[float]
    low: list[float]
    high: list[float]

    @model_validator(mode="after")
    def _has_each_for_each_time(self) -> Self:
        if len({len(column) for column in self.columns.values()}) > 1:
            raise ValueError("its lists differ in length")
        return self

    @property
    def columns(self) -> dict[str, list[Any]]:
        return {name: value for name, value in self if isinstance(value, list)}

    def at_risk_at(self, time: float) -> int:
        return [*self.at_risk, 0][bisect_left(self.time, time)]


class LogRank(_Finite):
    statistic: float
    degrees_of_freedom: int
    p: float


class _Known(_Finite):
    """The parts of a result that have a table or a chart of their own."""

    coefficients: dict[str, Coefficient] = {}
    curves: dict[str, SurvivalCurve] = {}
    log_rank: LogRank | None = None


class Survival(NamedTuple):
    chart: LineChart
    #: For each curve: its name, and where on the chart how many are at risk.
    at_risk: list[tuple[str, list[tuple[float, int]]]]


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def _exp(value: float) -> float:
    return math.exp(value) if value < 709 else math.inf


def _told_apart(ratios: list[float]) -> list[str]:
    """The ratio for one unit of a column in the millions is 1 to many digits."""
    width = max(ratios, default=0) - min(ratios, default=0)
    if not (0 < width < 0.01 and 0.5 < ratios[0] < 2):
        return [figure(ratio) for ratio in ratios]
    decimals = 1 - math.floor(math.log10(width))
    return [f"{ratio:.{decimals}f}" for ratio in ratios]


class AnalysisReport:
    def __init__(self, result: dict[str, Any], settings: Mapping[str, Any]) -> None:
        """`settings` are the job's, under dotted keys."""
        self.result = result
        self.settings = settings
        self.name = str(settings.get("analysis.name", "")).rpartition(":")[2]
        self.title, self.ratio = _KINDS.get((self.name, settings.get("analysis.family")), (self.name, ""))
        try:
            self.known = _Known.model_validate(result)
        except ValidationError:  # a user's analysis may mean something else by those names
            self.known = _Known()

    @classmethod
    def of_run(cls, folder: Path) -> Self:
        path = folder / ANALYSIS_FILE
        settings = RunReader(folder).settings
        try:
            check_result(path)
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Run the job to its end.") from None
        return cls.read(content, settings, str(path))

    @classmethod
    def read(cls, content: bytes, settings: Mapping[str, Any], source: str) -> Self:
        try:
            result = json.loads(content)
            flatten(result)  # raises unless it is a mapping of a sane depth
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"{source} is not the result of an analysis. Run the job again.") from None
        return cls(result, settings)

    # Tables

    @cached_property
    def figures(self) -> Rows:
        """All else in the result."""
        others = {key: value for key, value in self.result.items() if not getattr(self.known, key, None)}
        rows = []
        for key, value in list(flatten(others).items())[:_MAX_FIGURES]:
            if value is not None:
                is_number = type(value) in (int, float) and abs(value) < 1e300
                rows.append([key.replace("_", " "), figure(value) if is_number else f"{value!s:.200}"])
        return rows

    def _ratios(self, name: str, one: Coefficient) -> list[float]:
        """Empty for the intercept, which compares nothing."""
        if not self.ratio or name == "intercept":
            return []
        return [_exp(value) for value in (one.estimate, one.low, one.high)]

    @cached_property
    def coefficients(self) -> Rows:
        ratio = [self.ratio, "95% interval"] if self.ratio else []
        rows = [["Term", "Estimate", "Error", "95% interval", *ratio, "p"]]
        for name, one in self.known.coefficients.items():
            row = [name, figure(one.estimate), figure(one.error), f"{figure(one.low)} to {figure(one.high)}"]
            if ratios := _told_apart(self._ratios(name, one)):
                row += [ratios[0], " to ".join(ratios[1:])]
            rows.append([*row, *[""] * (len(rows[0]) - len(row) - 1), p_value(one.p)])
        return rows

    @cached_property
    def groups(self) -> Rows:
        rows = [[str(self.settings.get("analysis.by") or "Group"), "Rows", "Events", "Median"]]
        for name, curve in self.known.curves.items():
            median = "not reached" if curve.median is None else figure(curve.median)
            rows.append([name, f"{curve.examples:,}", f"{sum(curve.events):,}", median])
        return rows

    @property
    def log_rank(self) -> str:
        if not (test := self.known.log_rank):
            return ""
        p = p_value(test.p) if test.p < 0.001 else f"= {p_value(test.p)}"
        return f"Log-rank test: χ²({test.degrees_of_freedom}) = {figure(test.statistic)}, p {p}."

    def csv_tables(self) -> dict[str, Rows]:
        """By the name of their file, with all digits."""
        tables: dict[str, Rows] = {}
        if coefficients := self.known.coefficients:
            ratio = ["ratio", "ratio_low", "ratio_high"] if self.ratio else []
            tables["coefficients"] = [["term", *Coefficient.model_fields, *ratio]]
            for name, one in coefficients.items():
                row = [name, *one.model_dump().values(), *self._ratios(name, one)]
                tables["coefficients"].append(row + [None] * (len(tables["coefficients"][0]) - len(row)))
        for name, curve in self.known.curves.items():
            rows = tables.setdefault("survival", [["group", *curve.columns]])
            rows += [[name, *row] for row in zip(*curve.columns.values(), strict=True)]
            groups = tables.setdefault("groups", [["group", "examples", "events", "median"]])
            groups.append([name, curve.examples, sum(curve.events), curve.median])
        return tables

    def text(self) -> str:
        """For a terminal."""
        lines = []
        for table in (self.coefficients, self.groups):
            rows = [[one_line(cell) for cell in row] for row in table]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            for first, *cells in rows if len(rows) > 1 else ():
                lines.append("  ".join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
        figures = printable(", ".join(" ".join(row) for row in self.figures[:10]))
        return "\n".join(filter(None, [f"{printable(self.title)}: {figures}", *lines, self.log_rank]))

    # Charts

    def forest(self) -> Forest | None:
        terms = {name: one for name, one in self.known.coefficients.items() if name != "intercept"}
        intervals = {name: (one.low, one.estimate, one.high) for name, one in terms.items()}
        return Forest(intervals, as_ratios=bool(self.ratio)) if intervals else None

    def survival(self) -> Survival | None:
        if not (curves := self.known.curves):
            return None
        drawn = {}
        for colour, curve in enumerate(curves.values()):
            drawn[colour] = [
                CurvePoint(0, 1, 1, 1),
                *map(CurvePoint, curve.time, curve.survival, curve.low, curve.high),
            ]
        time = str(self.settings.get("analysis.time", "time"))
        chart = LineChart(drawn, time, y_label="survival", y_covers=(0, 1), steps=True)
        at_risk = [
            (name, [(place, curve.at_risk_at(float(label))) for place, label in chart.x.ticks])
            for name, curve in curves.items()
        ]
        return Survival(chart, at_risk)

    # Files

    def write_page(self, out: Path) -> None:
        write_page("analysis.html", out, report=self)

    def write_tables(self, folder: Path) -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        for name, rows in self.csv_tables().items():
            export.save(folder / f"{name}.csv", export.csv_text(rows))

    def write(self, folder: Path) -> None:
        self.write_tables(folder)
        self.write_page(folder / PAGE)


def remove_report(folder: Path) -> None:
    """It must not outlast the result that it was made from."""
    with writing(folder):
        for name in (PAGE, *(f"{table}.csv" for table in _TABLES)):
            (folder / name).unlink(missing_ok=True)
