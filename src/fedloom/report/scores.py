"""What a clinical paper shows of the final models: figures with intervals, curves, and sites against models."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from fedloom.evaluation.history import SECTIONS
from fedloom.report.charts import CurvePoint, LineChart
from fedloom.report.comparison import Comparison, Experiment
from fedloom.report.record import RunHistory
from fedloom.report.run import numbers_in
from fedloom.report.wording import number

Rows = list[list[Any]]
#: The page draws so many curves, and lists so many sites. The CSV files have all.
_MAX_CHARTS = 24
_MAX_SITES = 30
_MAX_METRICS = 3
_LEADING = ("auroc", "accuracy")
#: For each kind of data, the sections that may have a client's figures. Its own model comes first.
_BY_DATA: dict[str, tuple[str, ...]] = {
    "test": ("personal_test", "test"),
    "validation": ("personal", "validation"),
}
_UNIT_SQUARE = ("roc", "calibration")


class Score(NamedTuple):
    data: str
    metric: str
    value: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        return _text(self.value) + ("" if self.low is None else f" ({self.low:.3f} to {self.high:.3f})")


def _text(value: float) -> str:
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 1000 else number(value)


def _numbers(values: Any) -> list[float]:
    """Empty unless it is a list of finite numbers. Anyone may have edited the file."""
    found = list(numbers_in(dict(enumerate(values))).values()) if isinstance(values, list) else []
    return found if found == values else []


def _mappings_in(value: Any) -> dict[str, dict[str, Any]]:
    return {key: item for key, item in value.items() if isinstance(item, dict)} if isinstance(value, dict) else {}


def scores_of(record: RunHistory) -> Iterator[Score]:
    """The figures of the run's last evaluation."""
    intervals = _mappings_in(record.intervals)
    for key, value in record.latest.items():
        data, _, metric = key.partition("/")
        if data not in SECTIONS[1:]:
            continue
        if data == "tests":
            name, _, metric = metric.partition(".")
            data = f"tests.{name}"
        ends = _numbers(intervals.get(data, {}).get(metric))
        yield Score(data, metric, value, ends[0], ends[1]) if len(ends) == 2 else Score(data, metric, value, None, None)


def score_table(records: Sequence[RunHistory]) -> Rows:
    """A head, and a row for each run and kind of data. Empty if no figure has an interval."""
    cells: dict[tuple[str, str], dict[str, Score]] = {}
    for record in records:
        for score in scores_of(record):
            cells.setdefault((record.name, score.data), {})[score.metric] = score
    if all(score.low is None for row in cells.values() for score in row.values()):
        return []
    metrics = _in_order({metric for row in cells.values() for metric in row})
    rows = [[*names, *(str(row.get(metric, "–")) for metric in metrics)] for names, row in cells.items()]
    return [["Run", "Data", *metrics], *rows]


def _in_order(metrics: set[str]) -> list[str]:
    others = sorted(metrics.difference(_LEADING), key=lambda name: (name == "loss", name))
    return [name for name in _LEADING if name in metrics] + others


class StoredCurve(NamedTuple):
    data: str
    name: str
    points: list[CurvePoint]
    x_label: str
    y_label: str
    estimate: bool


def curves_of(record: RunHistory) -> Iterator[StoredCurve]:
    for data, by_name in _mappings_in(record.run.summary.get("curves")).items():
        for name, curve in _mappings_in(by_name).items():
            columns = [_numbers(curve.get(key, curve.get("y"))) for key in ("x", "y", "low", "high")]
            if points := [CurvePoint(*point) for point in zip(*columns, strict=False)]:
                labels = str(curve.get("x_label", "")), str(curve.get("y_label", ""))
                yield StoredCurve(data, name, points, *labels, bool(curve.get("estimate")))


def curve_charts(experiments: Sequence[Experiment]) -> dict[str, LineChart]:
    """By title. Each experiment's first seed is drawn."""
    alike: dict[tuple[str, str], dict[int, StoredCurve]] = {}
    for experiment in experiments:
        for curve in curves_of(experiment.records[0]):
            alike.setdefault((curve.data, curve.name), {})[experiment.colour] = curve
    charts = {}
    for (data, name), curves in list(alike.items())[:_MAX_CHARTS]:
        first = next(iter(curves.values()))
        title = f"{data} {'ROC' if name == 'roc' else name}"
        if any(curve.estimate for curve in curves.values()):
            title += " (an estimate)"
        points = {colour: curve.points for colour, curve in curves.items()}
        charts[title] = LineChart(points, first.x_label, y_label=first.y_label, diagonal=name in _UNIT_SQUARE)
    return charts


class SiteScore(NamedTuple):
    site: str
    section: str
    values: dict[str, float]


def _by_site(record: RunHistory, section: str) -> list[SiteScore]:
    clients = record.by_client.get(section, {})
    if section == "holdout" and not clients:  # those that are held out together have one figure
        values = {score.metric: score.value for score in scores_of(record) if score.data == section}
        names = record.run.settings.get("eval.holdout")
        return [SiteScore(", ".join(map(str, names)), section, values)] if values and isinstance(names, list) else []
    # A federation's site with one client calls it SITE/0.
    sizes = Counter(client.partition("/")[0] for client in clients)
    labels = {f"{site}/0": site for site, size in sizes.items() if size == 1}
    return [SiteScore(labels.get(client, client), section, numbers_in(values)) for client, values in clients.items()]


@dataclass
class SiteTable:
    """One metric on one kind of data, with a row for each site and a column for each experiment."""

    title: str
    #: Each cell's text, and whether the site was held out of that model's training.
    rows: dict[str, list[tuple[str, bool]]]


def _site_scores(record: RunHistory, sections: Sequence[str]) -> list[SiteScore]:
    trained = next(filter(None, (_by_site(record, section) for section in sections)), [])
    return trained + _by_site(record, "holdout")


def _cell(scores: Sequence[SiteScore], site: str, metric: str) -> tuple[str, bool]:
    """The mean over seeds. A site's figure as a holdout comes before that of its test data."""
    own = [score for score in scores if score.site == site and metric in score.values]
    held_out = [score for score in own if score.section == "holdout"]
    values = [score.values[metric] for score in held_out or own]
    return _text(fmean(values)) if values else "–", bool(held_out)


def site_tables(comparison: Comparison) -> list[SiteTable]:
    records = comparison.records
    kinds = {data: parts for data, parts in _BY_DATA.items() if any(r.by_client.keys() & set(parts) for r in records)}
    tables = []
    for data, sections in (kinds or {"holdout": ()}).items():
        columns = [
            [score for record in experiment.records for score in _site_scores(record, sections)]
            for experiment in comparison.experiments
        ]
        scores = [score for column in columns for score in column]
        sites = sorted({score.site for score in scores})
        if not 1 < len(sites) <= _MAX_SITES:
            continue
        for metric in _in_order({name for score in scores for name in score.values})[:_MAX_METRICS]:
            rows = {site: [_cell(column, site, metric) for column in columns] for site in sites}
            tables.append(SiteTable(f"{data} {metric}", rows))
    return tables


def csv_tables(records: Sequence[RunHistory]) -> dict[str, Rows]:
    """By the name of its file, each table that has any rows, with all digits."""
    scores: Rows = [["run", "data", "metric", "value", "low", "high"]]
    sites: Rows = [["run", "site", "data", "metric", "value"]]
    curves: Rows = [["run", "data", "curve", "x", "y", "low", "high"]]
    for record in records:
        scores += ([record.name, *score] for score in scores_of(record))
        for site, section, values in (score for part in SECTIONS[1:] for score in _by_site(record, part)):
            sites += ([record.name, site, section, metric, value] for metric, value in values.items())
        for curve in curves_of(record):
            curves += ([record.name, curve.data, curve.name, p.x, p.y, p.low, p.high] for p in curve.points)
    tables = {"scores.csv": scores, "sites.csv": sites, "curves.csv": curves}
    return {name: rows for name, rows in tables.items() if rows[1:]}
