"""What the master asks of sites, and what comes back."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from fedloom.aggregation.messages import Messages
from fedloom.aggregation.part import Uploads
from fedloom.aggregation.staging import Staged
from fedloom.aggregation.sums import Weight
from fedloom.aggregation.tree import Subtree
from fedloom.algorithm import ClientResult
from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import Tensors
from fedloom.protos import control_pb2 as pb
from fedloom.secure.census import RAISED, Census
from fedloom.secure.figures import Unmasked
from fedloom.secure.messages import Slot
from fedloom.site import Site
from fedloom.system.state_files import NewState

Found = TypeVar("Found", covariant=True)

#: The kinds of work that score a model, each with its section of a metrics line.
SCORING = {
    pb.Work.TEST: "test",
    pb.Work.VALIDATION: "validation",
    pb.Work.PERSONAL: "personal",
    pb.Work.PERSONAL_TEST: "personal_test",
    pb.Work.HOLDOUT: "holdout",
    pb.Work.TESTS: "tests",
}
#: Those that score each client's own model, and those that have a shard of the test data in place of clients.
OWN_MODELS = (pb.Work.PERSONAL, pb.Work.PERSONAL_TEST)
IN_SHARDS = (pb.Work.TEST, pb.Work.TESTS)


@dataclass(frozen=True, eq=False)
class Version:
    """One global model, as workers receive it. Each fetches it at most once in a row, and it never changes."""

    #: Gives its tensors, which stay as they are inside the `with` block.
    open: Callable[[], AbstractContextManager[Tensors]] = lambda: nullcontext({})
    nbytes: int = 0
    #: Of its parameters, with `compression.download`.
    checksum: str = ""
    number: int = field(default_factory=itertools.count(1).__next__)
    #: If `open` must wait for the server's step, this does not. The values are then final only as `parts` gives them.
    open_early: Callable[[], AbstractContextManager[Tensors]] | None = None
    parts: Callable[[Tensors], Iterable[Tensors]] = lambda tensors: [tensors]


#: For work that needs no model.
NO_MODEL = Version()


@dataclass(frozen=True, eq=False)
class Work:
    """A group to train, to validate or to count, a shard of the test data, statistics, or a step of a secure sum."""

    kind: pb.Work.Kind
    round: int
    site: Site
    version: Version = NO_MODEL
    clients: Sequence[str] = ()
    shard: int = 0
    #: Whether each client's state goes out with it. After training it comes back.
    stateful: bool = False
    #: How often the algorithm's `select` has named its one client.
    repeats: int = 1
    upload_bytes: int = 0
    #: The numbers of its site's pieces, from this one on, that one worker may upload as their sum. Largest first.
    subtrees: Sequence[int] = ()
    #: A reducer's own request, and the tensors that may come back for it.
    step: bytes = b""
    step_uploads: Uploads = field(default_factory=dict)
    #: If the algorithm has a message for each client, those of its clients are among these.
    messages: Messages | None = None

    @property
    def owners(self) -> Sequence[str]:
        """The clients to name when nobody answers for it."""
        return self.clients or self.site.ids[:1]


@dataclass(frozen=True, eq=False)
class Request:
    """Work whose results count in order, under one time limit. Several requests can be open at once."""

    work: Sequence[Work]
    timeout: float | None = None
    #: Once so many clients of so many sites have answered, a site that missed an earlier limit is not waited for.
    enough_clients: int = 0
    enough_sites: int = 0
    #: Whether all other requests go first.
    background: bool = False
    #: With it, sites that have no worker are waited for only so many seconds, once enough others have answered.
    #: In the background, where more work follows, nobody else need have answered.
    patience: float | None = None


@dataclass(eq=False)
class Result:
    """The answer to a piece of work. It has arrived whole, and has not counted yet."""

    work: Work
    #: The name of the worker that has given it.
    worker: str = ""
    message: pb.Result = field(default_factory=pb.Result)
    totals: Totals = field(default_factory=Totals)
    upload: Staged | None = None
    #: The files of its clients' new states.
    states: dict[str, NewState] = field(default_factory=dict)
    bytes_up: int = 0
    bytes_down: int = 0
    #: Spent on download, training and upload. The first result of a batch has those of the whole batch.
    seconds: dict[str, float] = field(default_factory=dict)
    #: If a worker has added up a subtree, its first result has the upload, and the others' messages here.
    summed_with: Sequence[pb.Result] = ()
    #: If several workers have added up a subtree on the way, its first result has the upload, and this says what it is.
    gathered: tuple[Subtree, Weight] | None = None
    #: Whether its update is in an earlier result's upload.
    is_summed: bool = False

    @property
    def raised(self) -> set[str]:
        return {report.client for report in self.message.clients if report.outcome == pb.ClientReport.RAISED}

    def release(self) -> None:
        """Drop its upload and its clients' new states."""
        self.release_upload()
        for path in self.states.values():
            path.unlink(missing_ok=True)
        self.states = {}

    def release_upload(self) -> None:
        if self.upload is not None:
            self.upload.release()
        self.upload = None


def _in_order(metrics: Mapping[str, float]) -> dict[str, float]:
    """By keys, since the `items` of a message's map are several times slower."""
    return {name: metrics[name] for name in sorted(metrics)}


def trained_clients(message: pb.Result, repeats: int = 1) -> list[ClientResult]:
    """The clients that count in a result of training."""
    return [
        ClientResult(
            report.client,
            report.examples,
            report.steps,
            _in_order(report.metrics),
            report.score,
            repeats,
            model=report.model,
        )
        for report in message.clients
        if report.outcome == pb.ClientReport.DONE
    ]


@dataclass
class Sum:
    """What the sites' answers add up to, apart from the tensors."""

    #: In the order of the work. They hold their clients' outcomes, and no tensors any more.
    results: list[Result] = field(default_factory=list)
    #: The work that a time limit has left out.
    missing: list[Work] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    counts: Counter[str] = field(default_factory=Counter)
    # After training: the clients that count, their examples, the sizes that are known, and their new states.
    clients: list[ClientResult] = field(default_factory=list)
    examples: int = 0
    sizes: dict[str, int] = field(default_factory=dict)
    states: dict[str, NewState] = field(default_factory=dict)
    #: If the reducer could not add up the clients that answered: why, and those clients with the reason in short.
    shortfall: str = ""
    left_out: dict[str, str] = field(default_factory=dict)
    #: What the sites have said under masks: how many clients do not count, and whether a budget is spent.
    census: Census = field(default_factory=Census)

    def add_figures(self, totals: Totals, counts: Mapping[str, int]) -> None:
        self.totals.add(totals)
        if counts:
            self.counts.update(dict(sorted(counts.items())))

    def add_result(self, result: Result) -> None:
        """Take over its figures and its clients' states."""
        self.add_figures(result.totals, result.message.counts)
        self.states |= result.states
        self.results.append(result)
        result.totals = Totals()
        result.states = {}

    @property
    def answered(self) -> int:
        """How many clients have answered without an error."""
        named = sum(len(result.work.clients) - len(result.raised) for result in self.results)
        return named - self.census.uncounted[RAISED]

    def has_quorum(self, min_clients: int | None) -> bool:
        if min_clients:
            return self.answered >= min_clients
        return self.answered > 0 or not self.missing

    def drop_states(self) -> None:
        for path in self.states.values():
            path.unlink(missing_ok=True)
        self.states = {}


class Asker(Protocol):
    """How a reducer reaches the sites. `master/sites.py` is the real one."""

    @property
    def gone(self) -> Collection[str]:
        """The digests of the sites that missed a time limit, and have sent no worker since."""

    def collect(
        self, request: Request, count: Callable[[Result], bool], early: Callable[[Result], None] | None = None
    ) -> list[Work]:
        """Have the work done, call `count` on each result in order, and give the work that came too late.

        If `count` refuses a result, another worker does the work again. What `count` leaves in a result is released.
        `early` may be shown a result with an upload before its turn, once.
        """


class Unmask(Protocol):
    def __call__(
        self,
        purpose: str,
        slots: Mapping[str, Slot],
        *,
        settled: Mapping[str, list[float]] | None = None,
        with_metrics: bool = False,
    ) -> Unmasked:
        """One secure sum of what the sites hold. `settled` tells them what has followed from earlier sums.

        `with_metrics` adds the slots that the sites have named themselves.
        """


class Query(Protocol[Found]):
    """Figures of the sites' data that the master asks for. The reducer decides which of the two methods it calls."""

    @property
    def kind(self) -> pb.Work.Kind:
        """The work that each site gets."""

    def from_results(self, results: Sequence[Result]) -> Found:
        """Where the master may see each site's own answer."""

    def from_sums(self, unmask: Unmask) -> Found:
        """Where it may see only sums over the sites. It is called again if a site loses what it held."""
