"""An analysis: statistics of the sites' pooled rows, from sums that the master asks for. Nothing is trained."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fedloom.errors import InputError, user_code
from fedloom.task import Task

#: The most numbers in one sum, and the most bytes of a question and of the result, as JSON.
MAX_VALUES = 50_000
MAX_QUESTION_BYTES = 1 << 20
MAX_RESULT_BYTES = 16 << 20

#: Arrays of float64, by name.
Sums = dict[str, np.ndarray]


class PooledSites(Protocol):
    """All sites, as `Analysis.run` sees them."""

    #: The largest `policy.min_examples` among them, once they have given a sum. Outside a federation it is 1.
    min_examples: int

    def sum(self, **question: Any) -> Sums:
        """Call `Analysis.sums` on every client, and add up what it gives. Arrays in the question arrive as lists."""


class SiteLimits(NamedTuple):
    """What a federation's site holds an analysis to."""

    min_examples: int
    #: Whether the master sees only sums over several sites, so that small counts are judged on their total.
    masked: bool


class Analysis(ABC):
    """The constructor gets the job's `analysis.*` keys, and runs on the master and the workers alike."""

    #: The most sums that `run` may ask for. A site's approval pins it.
    max_sums = 20
    #: Set before `start` is called.
    task: Task
    #: With True, `prepare` gets a list of the client's data sets as training has them, validation data included.
    takes_data_sets = False

    def task_keys(self, keys: Mapping[str, Any]) -> Mapping[str, Any]:
        """The keys of a `csv` task, with any columns that this analysis names. It may be given its own result."""
        return keys

    def start(self) -> None:  # noqa: B027
        """Called once on the master and on each worker, before any data is read. The place to check `self.task`."""

    def prepare(self, data: Any) -> Any:
        """Called once for each client, at its site. `sums` gets the result in the place of `data`.

        Of the `csv` task, `data` has an array of float64 for each column, with NaN for a gap and a category's place in
        its list. Of any other task, it is the client's data set.
        """
        return data

    def sums(self, data: Any, **question: Any) -> Mapping[str, ArrayLike]:
        """One client's part of a sum, at its site. Names and shapes must not depend on the data.

        A name that begins with an underscore stays at the site, for `objection_to_sums`.
        """
        raise NotImplementedError

    @abstractmethod
    def run(self, sites: PooledSites) -> Mapping[str, Any]:
        """On the master: ask for sums, and give the content of `analysis.json`.

        A resume calls it again, and answers from the run folder for as long as it asks the same questions.
        """

    def left_out(self, data: Any) -> np.ndarray:
        """The places of a prepared client's examples that are in none of its sums, for `policy.min_examples`."""
        return np.empty(0, int)

    def examples(self, data: Any) -> int | None:
        """How many of them count for that policy. None stands for all that are not left out."""
        return None

    def objection_to_data(self, clients: Sequence[Any], limits: SiteLimits) -> str | None:
        """At a federation's site: why it must give no sum of these prepared clients. The master hears the reason."""
        return None

    def objection_to_sums(self, sums: Sums, limits: SiteLimits) -> str | None:
        """The same for one answer of all the site's clients together."""
        return None


def start_analysis(analysis: Analysis, task: Task) -> None:
    if analysis.max_sums and type(analysis).sums is Analysis.sums:
        raise InputError(f"the analysis {type(analysis).__name__} has no sums(). Define what each client adds up.")
    analysis.task = task
    with user_code("the analysis's start()"):
        analysis.start()
