"""Everything that follows a running master."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fedloom.job import Job
from fedloom.report.progress import Display


class Reporter:
    def __init__(self, job: Job) -> None:
        self._display = Display(job.rounds)

    @contextmanager
    def follow(self, status: Callable[[], Mapping[str, Any]]) -> Iterator[None]:
        with self._display.follow(status):
            yield

    def show(self, line: Mapping[str, Any]) -> None:
        self._display.show(line)
