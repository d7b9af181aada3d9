"""Where a round's time went."""

import time
from collections import Counter
from collections.abc import Mapping

_WORKERS, _MASTER = ("download", "training", "upload"), ("aggregation", "evaluation")


class Stopwatch:
    def __init__(self) -> None:
        self.laps: Counter[str] = Counter()
        self._at = time.monotonic()

    def lap(self, part: str) -> None:
        """Charge the time since the last lap to `part`."""
        now = time.monotonic()
        self.laps[part] += now - self._at  # type: ignore[assignment]
        self._at = now


def breakdown(parts: Mapping[str, float], seconds: float) -> dict[str, float]:
    """What the parts leave of `seconds` is waiting: for work, for the slowest worker, or for a lost one."""
    times = {part: parts.get(part, 0.0) for part in (*_WORKERS, *_MASTER)}
    busy, room = sum(times[part] for part in _WORKERS), max(0.0, seconds - sum(times[part] for part in _MASTER))
    if busy > room:  # the rest ran during the last round's evaluation
        times |= {part: times[part] * room / busy for part in _WORKERS}
    times["waiting"] = max(0.0, seconds - sum(times.values()))
    return {part: round(value, 6) for part, value in times.items()}
