"""What the executor, its trainer and its site rules hand to each other."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import Tensors
from fedloom.protos import control_pb2 as pb
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.client import LocalClient


class MasterProxy(Protocol):
    """What work needs from the connection to the master. Each method raises `Disconnected` once that is lost."""

    def begin(self, client: str) -> Tensors:
        """Say which client comes next, and get its stored state, with any message for it under `MESSAGE`."""

    def store(self, client: str, state: Tensors) -> None:
        """Hand over the state that the client keeps for its next round."""

    def stepped(self, client: LocalClient) -> None:
        """Called after each training step."""

    def tick(self) -> None:
        """Called before each batch of an evaluation, and after a step whose loss the master must not hear."""


class WorkOutput(NamedTuple):
    """What a piece of work has given. It stays at the site, unless the door releases it."""

    result: pb.Result
    totals: Totals
    upload: Tensors
    #: Whether it has noise for which the site's ledger has paid. The site rule that has paid says so.
    noisy: bool = False


class PreparedClient(NamedTuple):
    """A client with all that its training needs."""

    client: LocalClient
    batch_plan: BatchPlan
    #: Its state from earlier rounds.
    stored: Tensors
    #: Its entry in the work's result.
    report: pb.ClientReport


class ClientGroup(NamedTuple):
    """The clients of one piece of work, as a trainer gets them."""

    work: pb.Work
    master: MasterProxy
    #: Prepares the client with this id. It gives None for one that has no examples, or that is skipped for an error.
    prepare: Callable[[str], PreparedClient | None]
    #: An error inside this context ends the run, or only marks the report if the job skips such clients.
    guard: Callable[[pb.ClientReport], AbstractContextManager[None]]


class MeanDelta(NamedTuple):
    """Several trained clients, of whom the job needs only the weighted mean of their deltas."""

    clients: list[PreparedClient]
    delta: Tensor


class StackedDeltas(NamedTuple):
    """Several trained clients, of whom the job needs only the deltas. Those are finite, and each is a row."""

    clients: list[PreparedClient]
    deltas: Tensor


#: What a trainer gives: a client whose weights are in the resident model, or several at once.
Trained = PreparedClient | MeanDelta | StackedDeltas


class ClientOutput(NamedTuple):
    """What the executor takes from a trained client."""

    upload: Tensors
    state: Tensors
    optimizer: Tensors
    #: The metric that softmax weighting reads.
    score: float
