"""The columns of the `csv` task, as the built-in analyses read and check them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedloom.datasets.table import column_key
from fedloom.errors import InputError
from fedloom.task import Task
from fedloom.tasks.tabular import Csv

Columns = Mapping[str, np.ndarray]


def table_of(task: Task) -> Csv:
    if not isinstance(task, Csv):
        raise InputError("the built-in analyses read tables. Set task.name: csv, or write a fedloom.Analysis.")
    return task


def survival_keys(keys: Mapping[str, Any], time: str, others: Sequence[str]) -> dict[str, Any]:
    """A `csv` task's keys, with the time as its target and the other columns among its features."""
    named = {column_key(name): name for name in (time, *others)}
    if len(named) <= len(others):
        raise InputError("two keys under 'analysis' name the same column. Give each a column of its own.")
    features = keys.get("features")
    if features is None:
        partition = keys.get("partition")
        labels = [keys.get("person"), partition.get("column") if isinstance(partition, dict) else None]
        features = [name for name in keys.get("columns") or [] if name not in (keys.get("target"), *labels)]
    if not isinstance(features, list):  # the task says what is wrong
        return dict(keys)
    for name in map(str, features):
        # The table's reader takes both for one column, which would then be its own covariate.
        if (spelt := named.get(column_key(name), name)) != name:
            raise InputError(f"task.features has '{name}', and 'analysis' has '{spelt}'. Spell them alike.")
    features = [name for name in features if name != time] + [name for name in others if name not in features]
    found = {**keys, "target": time, "features": features, "classes": None}
    if isinstance(missing := keys.get("missing"), dict) and keys.get("target") not in (time, *features):
        found["missing"] = {name: gaps for name, gaps in missing.items() if name != keys.get("target")}
    if keys.get("classes") and keys.get("target") in others:
        found["categories"] = {**(keys.get("categories") or {}), keys["target"]: keys["classes"]}
    return found


def check_two_levels(task: Csv, column: str, key: str) -> None:
    if len(task.levels.get(column, "01")) != 2:
        raise InputError(
            f"{key}: '{column}' must have two values, of which the second is the event. Join values in an inner "
            "list, as in [0, [1, 2]]."
        )


def complete_rows(columns: Columns, names: Sequence[str]) -> np.ndarray:
    """A mask of the rows that have no gap in these columns."""
    return ~np.logical_or.reduce([np.isnan(columns[name]) for name in names])


def is_binary(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def check_survival(times: np.ndarray, events: np.ndarray, time: str, event: str) -> None:
    if (times < 0).any():
        raise InputError(f"analysis.time: '{time}' has a time below 0. Mend that cell, or leave it empty.")
    if not is_binary(events):
        raise InputError(
            f"analysis.event: '{event}' has other values than 0 and 1. List the two in task.categories, with the "
            f"event second, as in {{{event}: [1, 2]}}."
        )


def check_events(events: float, event: str) -> None:
    if not events:
        raise InputError(
            f"there are no events: '{event}' is 0 in every row that has no gap. Check analysis.event, or add rows."
        )


def has_small_count(counts: Any, minimum: int) -> bool:
    counts = np.asarray(counts)
    return bool(((counts > 0) & (counts < minimum)).any())


def check_pooled_counts(counts: Any, column: str, minimum: int) -> None:
    """Under masks, the sites leave this to the master."""
    if has_small_count(counts, minimum):
        raise InputError(
            f"policy.min_examples: all sites together have a value of '{column}' in fewer than {minimum} rows. Join "
            "it with another in task.categories, or leave the column out."
        )


def objection_to_column(values: np.ndarray, column: str, has_levels: bool, minimum: int) -> str | None:
    """For open sums. Those of a level, or of a nearly constant column, are about its few rows."""
    counts = np.unique(values, return_counts=True)[1]
    exceptions = len(values) - counts.max()
    if has_small_count(counts if has_levels or len(counts) == 2 else exceptions, minimum):
        return (
            f"a value of '{column}' is in fewer than {minimum} of the site's rows. Use secure sums, join it with "
            "another in task.categories, or leave the column out."
        )
    return None
