"""The interface of a rule that sees every client's delta, and the matrix that it receives."""

from abc import ABC, abstractmethod

from torch import Tensor

from fedloom.aggregation.deltas import Deltas
from fedloom.algorithm import Server
from fedloom.model.tensors import Tensors


class Aggregator(ABC):
    """It runs on the master, under the round's seed. The constructor gets the job's `server.aggregate.*` keys."""

    #: What must outlast a round, such as the last result. It is checkpointed, and empty at first.
    state: Tensors

    @abstractmethod
    def combine(self, deltas: Deltas, server: Server) -> Tensor:
        """One flat delta for the round. It may add to `server.log`, and must leave `server.state` as it is.

        Anything else that the algorithm uploads for a mean follows each client's delta in its row.
        """

    def combine_buffers(self, buffers: Deltas) -> Tensor:
        """The next values of buffers such as BatchNorm's, given each client's. By default their median."""
        return buffers.median()

    def fewest_clients(self) -> int:
        """A round in which fewer count leaves the model as it was."""
        return 1
