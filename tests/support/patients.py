"""Made-up patients for the analyses, and an analysis of a user's own."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np

import fedloom

FEATURES = ["age", "dose", "arm"]
ARMS = ["a", "b", "c"]
LOGISTIC = {
    "task": {"name": "csv", "features": FEATURES, "categories": {"arm": ARMS}, "target": "ill"},
    "analysis": {"name": "glm", "family": "binomial"},
}
COX = {"name": "cox", "time": "days", "event": "died"}
KAPLAN_MEIER = {"name": "kaplan_meier", "time": "days", "event": "died", "by": "arm", "step": 30}


def patients(rows, seed=0):
    """Columns by name. Their scales differ by twelve powers of ten, and `stamp` is large and close."""
    draw = np.random.default_rng(seed)
    age = draw.normal(60, 10, rows)
    dose = draw.normal(5e-6, 1e-6, rows)
    arm = draw.integers(3, size=rows)
    risk = (age - 60) / 20 + (dose - 5e-6) * 4e5 + 0.4 * (arm == 1)
    lasts = draw.exponential(400 * np.exp(-risk))
    watched = draw.uniform(100, 900, rows)
    return {
        "age": age,
        "dose": dose,
        "arm": np.array(ARMS)[arm],
        "stamp": 1e8 + draw.normal(0, 1e5, rows),
        "ill": (draw.random(rows) < 1 / (1 + np.exp(-risk))).astype(int),
        "visits": draw.poisson(np.exp(1 + risk / 2)),
        "weight": 70 + 5 * risk + draw.normal(0, 3, rows),
        "days": np.ceil(np.minimum(lasts, watched) / 10) * 10,
        "died": (lasts < watched).astype(int),
    }


def write_columns(path, columns):
    cells = zip(*(np.asarray(column).tolist() for column in columns.values()), strict=True)
    Path(path).write_text("\n".join(",".join(map(str, row)) for row in (columns, *cells)) + "\n")


class Spread(fedloom.Analysis):
    """The master or a worker dies once, in the second sum, if the folder `notes` has its fuse."""

    max_sums = 2

    def __init__(self, column: str, again: bool = False, notes: str = ""):
        self.column, self.again, self.notes = column, again, notes

    def _blow(self, fuse):
        with suppress(FileNotFoundError):
            if self.notes:
                Path(self.notes, fuse).unlink()
                os.kill(os.getpid(), signal.SIGKILL)

    def sums(self, data, mean=0.0):
        if mean:
            self._blow("worker-fuse")
        values = data[self.column]
        return {"count": len(values), "total": values.sum(), "squares": ((values - mean) ** 2).sum()}

    def run(self, sites):
        first = sites.sum()
        self._blow("fuse")
        mean = first["total"] / first["count"]
        second = sites.sum(mean=mean)
        if self.again:
            sites.sum(mean=1)
        return {"mean": mean, "deviation": np.sqrt(second["squares"] / first["count"])}
