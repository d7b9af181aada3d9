"""A job together with the code that it names."""

import ast
import contextlib
import hashlib
import inspect
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedloom.aggregator import Aggregator
from fedloom.algorithm import Algorithm
from fedloom.analysis import Analysis
from fedloom.attacks import attack_of
from fedloom.config.components import WORKER, Component
from fedloom.config.job import Job
from fedloom.config.jobfile import flatten
from fedloom.errors import InputError
from fedloom.model.seeding import seed_job
from fedloom.task import Task, hidden_methods

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class Program:
    job: Job
    task: Component[Task]
    algorithm: Component[Algorithm]
    #: The job's keys that its file or an override gives, as against the defaults.
    given: frozenset[str] = frozenset()
    #: The keys of the overrides.
    overridden: tuple[str, ...] = ()
    #: Whether any other worker with these clients is sure to read the same data, so that none need be compared.
    same_data: bool = False
    analysis: Component[Analysis] | None = None
    #: The user's own `server.aggregate`, which only the master runs.
    aggregator: Component[Aggregator] | None = None

    @property
    def components(self) -> list[Component[Any]]:
        """The sections that name code."""
        return [self.task, self.algorithm, *([self.analysis] if self.analysis else [])]

    def build_task(self, worker: int = 0) -> Task:
        seed_job(self.job.seed)  # a constructor that draws numbers draws the same ones everywhere
        task = self.task.build(worker)
        for name in hidden_methods(task):  # not refused, since a job need not call every method
            log.warning("The task sets self.%s, which hides its method %s(). Rename the attribute.", name, name)
        if self.job.analysis:
            task._begin_analysis()
        if attack := attack_of(self.job):
            task = attack.adapt_task(task)
        return self.algorithm.cls.adapt_task(task, self.job)

    def check_default_workers(self) -> None:
        """Refuse to let the default number of workers leave out data that `{worker}` would have reached."""
        if "cluster.workers" in self.given:
            return
        count = self.job.cluster.workers
        for key in sorted(self.task.path_keys):
            value = self.task.options[key]
            paths = value if isinstance(value, list | tuple) else [value]
            for path in map(str, paths):
                unread = path.replace(WORKER, str(count))
                if WORKER in path and os.path.exists(unread):
                    raise InputError(
                        f"task.{key}: no worker would read {unread}, since cluster.workers is {count} by default. "
                        "Set cluster.workers to the number of sites that you want."
                    )

    def code_digests(self) -> dict[str, str]:
        """Digests of the files that hold the user's own classes. Comments, spacing and line ends do not count."""
        digests = {}
        for component in self.components:
            with contextlib.suppress(OSError, TypeError, SyntaxError):  # it was typed at a prompt
                if ":" in component.name:
                    digests[component.section] = _digest_of_code(Path(inspect.getfile(component.cls)).read_bytes())
        return digests


@lru_cache(maxsize=16)
def _digest_of_code(source: bytes) -> str:
    return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()[:16]


def differing_keys(master: Mapping[str, Any], worker: Mapping[str, Any]) -> str:
    """How a worker's portable task settings differ from the master's, in words. Empty if they agree."""
    return "; ".join(
        f"task.{key} is {worker.get(key)!r} on the worker and {master.get(key)!r} on the master"
        for key in {**master, **worker}
        if master.get(key) != worker.get(key)
    )


def contradictions(task: type[Task], master: Mapping[str, Any], worker: Mapping[str, Any]) -> str:
    """Like `differing_keys`, for those that would give the same weights another meaning."""
    ours = flatten(master)
    theirs = flatten(worker)
    prefixes = tuple(f"{key}." for key in task._meaning_keys)
    keys = [key for key in ours if key in theirs and f"{key}.".startswith(prefixes)]
    keys = [key for key in keys if _contradicts(ours[key], theirs[key])]
    return differing_keys({key: ours[key] for key in keys}, {key: theirs[key] for key in keys})


def _contradicts(ours: Any, theirs: Any) -> bool:
    """A site may have its own words for a list's entries, but no word may stand at two places."""
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return ours != theirs and None not in (ours, theirs)
    their_places = _places_of_words(theirs)
    return any(their_places.get(word, place) != place for word, place in _places_of_words(ours).items())


def _places_of_words(entries: list[Any]) -> dict[str, int]:
    """An entry is a word, or a list of words that mean the same."""
    places = {}
    for place, entry in enumerate(entries):
        words = entry if isinstance(entry, list) else [entry]
        for word in words:
            places[str(word).strip().casefold()] = place
    return places
