"""A logistic regression on three sites, beside statsmodels on their pooled rows. Both use one thread.

    OMP_NUM_THREADS=1 python benchmarks/regression.py [ROWS OF A SITE] [COLUMNS]

fedloom's time is a whole run in one process, with its tables parsed and in the cache. That of statsmodels is `Logit`,
its fastest exact method, on an array in memory. The data is made up, and deleted afterwards.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from statsmodels.discrete.discrete_model import Logit

import fedloom
from fedloom.launch.load import load_program

SITES = 3


def timed(name: str, work: Callable[[], Any]) -> Any:
    wall, processor = time.perf_counter(), time.process_time()
    result = work()
    seconds = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - processor}
    print(json.dumps({"name": name} | {key: round(value, 2) for key, value in seconds.items()}), flush=True)
    return result


def main(folder: Path, rows: int = 1_000_000, columns: int = 50) -> None:
    random = np.random.default_rng(0)
    names = [f"x{at}" for at in range(columns)]
    x = random.normal(size=(SITES * rows, 1 + columns))
    x[:, 0] = 1
    y = 1.0 * (random.logistic(size=len(x)) < x @ random.normal(0, 0.2, 1 + columns))
    files = [str(folder / f"site{site}.parquet") for site in range(SITES)]
    for file, own_x, own_y in zip(files, np.split(x, SITES), np.split(y, SITES), strict=True):
        table = pa.table(dict(zip(names, own_x[:, 1:].T, strict=True)) | {"y": own_y})
        parquet.write_table(table, file, use_dictionary=False, compression="none")

    os.environ["FEDLOOM_CACHE"] = str(folder / "cache")
    job = {
        "task": {"name": "csv", "data": files, "features": names, "target": "y"},
        "analysis": {"name": "glm", "family": "binomial"},
        "cluster": {"workers": 0},
    }
    timed("reading", lambda: load_program(job).build_task().clients())
    for aggregate in ("mean", "secure"):
        changes = {"server.aggregate": aggregate, "out": str(folder / aggregate)}
        run = timed(f"fedloom, {aggregate}", partial(fedloom.run, job, changes))
    fit = timed("statsmodels", lambda: Logit(y, x).fit(disp=False))
    ours = np.array([[row["estimate"], row["error"]] for row in run.analysis["coefficients"].values()])
    print(json.dumps({"largest_relative_difference": abs(ours / np.transpose([fit.params, fit.bse]) - 1).max()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), *map(int, sys.argv[1:]))
