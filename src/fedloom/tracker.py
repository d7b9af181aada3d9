"""The interface of experiment trackers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Tracker(ABC):
    """Sends a run's metrics elsewhere. The constructor gets the other keys of its entry in `log.trackers`.

    The methods are called on the master, in order, on one thread that is not the main one. What they
    raise becomes a warning.
    """

    def start(self, folder: Path, settings: Mapping[str, Any], history: Mapping[int, Mapping[str, float]]) -> None:  # noqa: B027
        """`folder` is the run's, and `settings` are the job's under dotted keys.

        `history` has the metrics by round that a resumed run keeps. Any later round will be logged again.
        """

    @abstractmethod
    def log(self, round: int, metrics: Mapping[str, float]) -> None:
        """A round's finite numbers, under names such as "test/accuracy" and "bytes_up"."""

    def close(self) -> None:  # noqa: B027
        """The run has ended, stopped or failed."""
