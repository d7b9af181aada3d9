"""A piece of work for a site, and what comes back for it."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedloom.evaluation.metrics import Totals
from fedloom.master.roster import Site
from fedloom.master.staging import Staged
from fedloom.master.timing import Stopwatch
from fedloom.model.tensors import Tensors
from fedloom.protos import control_pb2 as pb


@dataclass(eq=False)
class Broadcast:
    """The global model as it is sent: at most once to each worker."""

    tensors: Tensors
    number: int = field(default_factory=itertools.count(1).__next__)
    #: The bytes of each transfer so far. A list, since several threads add to it.
    sent: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Assignment:
    kind: pb.Work.Kind
    round: int
    site: Site
    broadcast: Broadcast
    clients: Sequence[str] = ()
    shard: int = 0
    #: Its place in the order in which results count, and whether all before it have.
    index: int = 0
    due: bool = False
    #: The workers that were lost on it: in any phase, and while each client was at work.
    losses: int = 0
    deaths: Counter[str] = field(default_factory=Counter)

    @property
    def suspect(self) -> bool:
        return self.losses > 0

    @property
    def owners(self) -> Sequence[str]:
        """Clients to name when nobody answers for it."""
        return self.clients or self.site.ids[:1]


@dataclass(eq=False)
class Delivery:
    """A result that has arrived whole, and has not counted yet."""

    assignment: Assignment
    result: pb.Result = field(default_factory=pb.Result)
    totals: Totals = field(default_factory=Totals)
    upload: Staged | None = None
    states: dict[str, Path] = field(default_factory=dict)
    bytes_up: int = 0
    bytes_down: int = 0
    clock: Stopwatch = field(default_factory=Stopwatch)

    def release(self) -> None:
        if self.upload is not None:
            self.upload.release()
        for path in self.states.values():
            path.unlink(missing_ok=True)
