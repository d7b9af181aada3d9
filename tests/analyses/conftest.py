import itertools

import numpy as np
import pytest

from support.patients import write_columns


@pytest.fixture
def analyse(tmp_path, train):
    """`analyse(columns, analysis, **task)` cuts a table into clients at `cuts`, and gives the finished run."""
    tables = itertools.count()

    def run(columns, analysis, cuts=(7, 120), secure=False, **task):
        folder = tmp_path / f"table{next(tables)}"
        folder.mkdir()
        size = len(columns[next(iter(columns))])
        for at, rows in enumerate(np.split(np.arange(size), cuts)):
            write_columns(folder / f"{at}.csv", {name: np.asarray(columns[name])[rows] for name in columns})
        job = {"task": {"name": "csv", "data": str(folder), **task}, "analysis": analysis, "cluster": {"workers": 0}}
        return train(job, server={"aggregate": "secure" if secure else "mean"})

    return run
