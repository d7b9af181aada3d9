"""Data that is only reported on: the task's named test sets, each client's own test data, and that of `eval.holdout`.

A site's figures on all named sets travel as one `Totals`, in which each name begins with that of its set.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch.utils.data import Dataset

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.evaluation.metrics import Totals
from fedloom.model.seeding import derive, seed_all
from fedloom.task import Task

TestData = Dataset | Mapping[str, Dataset]
MAX_SETS = 32
_NAME = re.compile(r"[\w-]{1,64}")


def load_test_data(job: Job, task: Task) -> TestData | None:
    seed_all(job.seed)
    return task.test_data()


def load_test_sets(job: Job, task: Task) -> dict[str, TestData]:
    seed_all(job.seed)
    sets = task.test_sets()
    if not isinstance(sets, Mapping):
        raise InputError(f"the task's test_sets() gave a {type(sets).__name__}. Return a mapping of name to Dataset.")
    if len(sets) > MAX_SETS:
        raise InputError(f"the task's test_sets() gave {len(sets):,} sets. Give at most {MAX_SETS}.")
    for name in sets:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InputError(f"test_sets() has a set named {name!r:.80}. Use up to 64 letters, digits, '_' and '-'.")
    return {name: sets[name] for name in sorted(sets)}


def clients_test_data(job: Job, task: Task, ids: Collection[str]) -> dict[str, Callable[[], list[Dataset]]]:
    """For each of these clients that has test data of its own, a function that gives it.

    That is the entry of `test_data()` under the client's id. A site's only client has all the site's test data.
    """
    data = load_test_data(job, task)
    if data is None:
        return {}
    parts = data if isinstance(data, Mapping) else {"": data}
    keys = {str(key): key for key in parts}

    def read(names: list[str]) -> list[Dataset]:
        return [parts[keys[name]] for name in names]

    found = {client: partial(read, [client]) for client in ids if client in keys}
    if not found and len(ids) == 1 and job.tests_on_workers():
        found = dict.fromkeys(ids, partial(read, sorted(keys)))
    return dict(found)


def holdout_data(job: Job, task: Task, client: str, key: Any, training_data: Callable[[], Dataset]) -> list[Dataset]:
    """All of a held-out client's data. `key` is its id as `clients()` gave it."""
    seed = derive(job.seed, "data", client)
    seed_all(seed)
    whole = task.holdout_data(key)
    if whole is not None:
        return [whole]
    training = training_data()
    seed_all(seed)
    validation = task.validation_data(key)
    return [training] if validation is None else [training, validation]


def join_sets(by_name: Mapping[str, Totals]) -> Totals:
    """A set's count goes under its bare name."""
    joined = Totals()
    for name, totals in by_name.items():
        if not totals.count:
            continue
        joined.count += totals.count
        joined.sums[f"{name}/"] = joined.counts[f"{name}/"] = totals.count
        joined.sums |= {f"{name}/{key}": value for key, value in totals.sums.items()}
        joined.counts |= {f"{name}/{key}": value for key, value in totals.counts.items()}
        joined.stats |= {f"{name}/{key}": value for key, value in totals.stats.items()}
    return joined


def split_sets(joined: Totals) -> dict[str, Totals]:
    found: dict[str, Totals] = defaultdict(Totals)
    for whole_key, value in joined.sums.items():
        name, _, key = whole_key.partition("/")
        if key:
            found[name].sums[key] = value
            found[name].counts[key] = joined.counts[whole_key]
        else:
            found[name].count = value
    for whole_key, stats in joined.stats.items():
        name, _, key = whole_key.partition("/")
        found[name].stats[key] = stats
    return {name: found[name] for name in sorted(found) if found[name].count}
