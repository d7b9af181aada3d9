"""Numbers, metrics and a master's status, in words."""

from collections.abc import Mapping
from typing import Any

from fedloom.config.jobfile import flatten
from fedloom.evaluation.history import SECTIONS
from fedloom.system.text import counted, printable, some_of

BYTE_UNITS = {name: 1000**power for power, name in enumerate(("B", "kB", "MB", "GB", "TB"))}
_WORKERS_SHOWN = 16
_REASONS = {
    "rounds": "finished",
    "target": "reached its target",
    "patience": "stopped, since it no longer improved,",
    "chance": "stopped, since accuracy is still at chance,",
    "diverged": "stopped, since its loss is not finite (try a lower learning rate),",
    "privacy budget": "spent its privacy budget",
}


def number(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) else "nan"


def figure(value: float | None) -> str:
    """Four digits, or all that are before the point."""
    if value is None:
        return "–"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def shortened(text: str, length: int = 16) -> str:
    """Names often begin alike, so it keeps both ends."""
    if len(text) <= length:
        return text
    head = length // 4
    tail = length - head - 1
    return f"{text[:head]}…{text[-tail:]}"


def byte_unit(size: float) -> tuple[str, int]:
    """The largest unit that `size` has one of."""
    units = list(BYTE_UNITS.items())
    return next((unit for unit in reversed(units) if size >= unit[1]), units[0])


def byte_size(size: float) -> str:
    name, scale = byte_unit(size)
    digits = 0 if scale == 1 else 1
    return f"{size / scale:.{digits}f} {name}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 59.5:
        return f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def metrics_rows(line: Mapping[str, Any]) -> list[str]:
    rows = [
        f"{section} " + ", ".join(f"{name} {number(value)}" for name, value in flatten(line[section]).items())
        for section in SECTIONS
        if line.get(section)
    ]
    if "epsilon_total" in line:
        rows.append(f"epsilon {number(line['epsilon'])}, and {number(line['epsilon_total'])} with earlier runs")
    elif "epsilon" in line:
        rows.append(f"epsilon {number(line['epsilon'])}")
    elif "simulated_epsilon" in line:
        rows.append(f"simulated epsilon {number(line['simulated_epsilon'])}")
    return rows


def workers_rows(status: Mapping[str, Any]) -> list[str]:
    rows = []
    for worker in status["workers"][:_WORKERS_SHOWN]:
        row = f"worker {worker['name']}: {worker['phase']}"
        if worker["client"] and worker["step"]:
            row += f" {worker['client']!r}, step {worker['step']}, loss {number(worker['loss'])}"
        rows.append(row)
    if len(status["workers"]) > _WORKERS_SHOWN:
        rows.append(f"and {len(status['workers']) - _WORKERS_SHOWN} more workers")
    for name, site in status.get("sites", {}).items():
        if site["reason"] or site["state"] == "refused":
            rows.append(f"site {name}: {site['state']}: {site['reason']}")
    if unapproved := status.get("yet_to_approve"):
        rows.append(f"yet to approve the job {status['job']}: {', '.join(unapproved)}")
    if missing := status.get("yet_to_join"):
        rows.append(f"round 1 waits for the sites {', '.join(missing)}")
    if status["waiting_for"]:
        rows.append(f"waiting for {some_of(status['waiting_for'])}")
        rows += [f"- {choice}" for choice in status.get("choices", [])]
    return rows


def status_text(status: Mapping[str, Any]) -> str:
    head = f"{status['phase']}: {status['round']} of {status['rounds']} rounds done"
    if "sums" in status:
        head = f"{status['phase']}: {counted(status['sums'], 'sum')} done"
    if status.get("seconds_left") and not status["waiting_for"]:
        head += f", about {duration(status['seconds_left'])} left"
    advice = ["Run its job again to resume it."] if status["phase"] == "stopped" else []
    return printable("\n".join([head, *metrics_rows(status["metrics"]), *workers_rows(status), *advice]))


def ending(summary: Mapping[str, Any]) -> str:
    if "sums" in summary:
        return f"finished its analysis after {counted(summary['sums'], 'sum')}"
    return f"{_REASONS.get(summary['reason'], summary['reason'])} after {counted(summary['rounds'], 'round')}"
