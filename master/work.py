"""Work for a site, and what comes back for it."""

import itertools
import math
import queue
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fedloom.aggregation.pipeline import Uploads
from fedloom.evaluation.evaluator import shard
from fedloom.evaluation.metrics import Totals
from fedloom.master.membership import Worker
from fedloom.master.staging import Staged
from fedloom.master.store.sites import Site
from fedloom.model.tensors import Tensors
from fedloom.protos import control_pb2 as pb
from fedloom.secure.messages import Answer

Key = TypeVar("Key")
GROUPS = 32


def cut(by_site: Mapping[Key, Sequence[str]], group_size: int | None = None) -> list[tuple[Key, Sequence[str]]]:
    """A cohort's groups. The result's bits depend on this rule, so it never looks at the workers."""
    cohort = sum(map(len, by_site.values()))
    groups = []
    for site, clients in by_site.items():
        if clients:
            wanted = len(clients) / group_size if group_size else len(clients) * GROUPS / cohort
            count = min(len(clients), math.ceil(wanted))
            groups += [(index, site, shard(clients, index, count)) for index in range(count)]
    # Sites take turns, since they train side by side and their sums are added in this order.
    return [(site, clients) for _, site, clients in sorted(groups, key=lambda group: group[0])]


def cut_apart(
    by_site: Mapping[Key, Sequence[str]], apart: Mapping[str, int], group_size: int | None = None
) -> list[tuple[Key, Sequence[str]]]:
    """Like `cut`, but each client in `apart` is a group of its own. Those come last, the lowest number first."""
    together = {site: [client for client in clients if client not in apart] for site, clients in by_site.items()}
    alone = [(site, [client]) for site, clients in by_site.items() for client in clients if client in apart]
    return [*cut(together, group_size), *sorted(alone, key=lambda group: apart[group[1][0]])]


@dataclass(frozen=True, eq=False)
class Version:
    """The global model as it is sent, at most once to each worker. It must not change while work on it is open."""

    tensors: Tensors
    number: int = field(default_factory=itertools.count(1).__next__)
    #: The bytes of each transfer so far. A list, since several sessions add to it.
    sent: list[int] = field(default_factory=list)
    #: Of its parameters, with `compression.download`.
    checksum: str = ""


@dataclass(eq=False)
class Work:
    """A group to train, to validate or to count, or a shard of the test data."""

    kind: pb.Work.Kind
    round: int
    site: Site
    version: Version
    clients: Sequence[str] = ()
    shard: int = 0
    upload_bytes: int = 0
    #: Whether each client's state goes out with it. After training it comes back.
    stateful: bool = False
    #: Stands for its span, if that has other groups, and how many of those come before and after it: see spans.py.
    span: object = None
    before: int = 0
    after: int = 0
    #: Whether a worker may add it to the groups before it in its span.
    mergeable: bool = False
    #: Under secure aggregation: the step of a sum, and the only tensors that may come back.
    step: bytes = b""
    expects: Uploads | None = None
    #: Whether the driver waits for this very result, which may then have the buffer that is kept for it.
    due: bool = False
    # The rest is the dispatcher's.
    #: The workers that were lost on it: in any phase, and while each client was at work.
    losses: int = 0
    deaths: Counter[str] = field(default_factory=Counter)

    #: The workers on which one of its clients has raised, with those clients, and the best result so far.
    raised: dict[Worker, set[str]] = field(default_factory=dict)
    fallback: "Result | None" = None

    @property
    def opens_span(self) -> bool:
        """Whether the work that goes out with it is of its span, and comes back as one sum."""
        return self.mergeable and self.after > 0 and not (self.before or self.losses)

    @property
    def owners(self) -> Sequence[str]:
        """Clients to name when nobody answers for it."""
        return self.clients or self.site.ids[:1]


@dataclass(eq=False)
class Result:
    """It has arrived whole, and has not counted yet."""

    worker: Worker
    work: Work
    message: pb.Result = field(default_factory=pb.Result)
    totals: Totals = field(default_factory=Totals)
    upload: Staged | None = None
    answer: Answer = field(default_factory=Answer)
    states: dict[str, Path] = field(default_factory=dict)
    bytes_up: int = 0
    bytes_down: int = 0
    #: Spent on download, training and upload. A bundle's first result has those of the whole bundle.
    seconds: dict[str, float] = field(default_factory=dict)
    #: The next results of its span, if the worker has added their uploads to this one's. They count with it.
    merged: list["Result"] = field(default_factory=list)

    @property
    def raised(self) -> set[str]:
        return {report.client for report in self.message.clients if report.outcome == pb.ClientReport.RAISED}

    def release(self) -> None:
        if self.upload is not None:
            self.upload.release()
        for path in self.states.values():
            path.unlink(missing_ok=True)
        for result in self.merged:
            result.release()


@dataclass(eq=False)
class Request:
    """Work whose results count in order, under one time limit. Several requests can be open at once."""

    work: Sequence[Work]
    timeout: float | None = None
    #: Once so many clients have answered, a site that missed an earlier limit is not waited for.
    enough: int = 0
    #: Asked now and then while the driver waits. If it gives something, the request is given up.
    obsolete: Callable[[], object] = tuple
    #: Whether it is one of many. Other requests then go first, and its results count as early until they are collected.
    background: bool = False
    #: From the dispatcher to the driver: each piece with its result, or with None if the limit left it out.
    answers: queue.SimpleQueue[tuple[Work, Result | None]] = field(default_factory=queue.SimpleQueue)
