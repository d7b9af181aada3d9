"""Krum (Blanchard et al. 2017): the mean of the `keep` deltas that lie nearest to their neighbours."""

import torch
from torch import Tensor

from fedloom.aggregation.deltas import Deltas
from fedloom.aggregator import Aggregator
from fedloom.algorithm import Server
from fedloom.config.section import Count, Index
from fedloom.config.training import krum_cohort

_DISTANCES_AT_ONCE = 1 << 21


class Krum(Aggregator):
    def __init__(self, bad_clients: Index, keep: Count = 1) -> None:
        self.bad_clients = bad_clients
        self.keep = keep

    def fewest_clients(self) -> int:
        return krum_cohort(self.bad_clients, self.keep)

    def combine(self, deltas: Deltas, server: Server) -> Tensor:
        kept = self._best(deltas)
        server.log["kept"] = [deltas.clients[row] for row in kept.tolist()]
        return _mean_of(deltas, kept)

    def combine_buffers(self, buffers: Deltas) -> Tensor:
        """They are judged apart: their scale is another, and would hide a bad delta or be hidden by a good one."""
        return _mean_of(buffers, self._best(buffers))

    def _best(self, deltas: Deltas) -> Tensor:
        return self.scores(deltas).argsort(stable=True)[: self.keep]

    def scores(self, deltas: Deltas) -> Tensor:
        """For each row, the sum of squared distances to its nearest neighbours. The lowest are kept."""
        clients = len(deltas)
        scores = []
        for band in torch.arange(clients).split(max(1, _DISTANCES_AT_ONCE // clients)):
            squares = torch.zeros(len(band), clients, dtype=torch.float64)
            for block in (block.double() for _, block in deltas.blocks()):
                # A matrix product is quicker, but its rounding would break ties and lose small differences.
                squares += torch.cdist(block[band], block, compute_mode="donot_use_mm_for_euclid_dist").square()
            neighbours = squares.sort().values[:, 1 : clients - self.bad_clients - 1]  # the nearest is the delta itself
            scores.append(neighbours.sum(1))
        return torch.cat(scores)


def _mean_of(deltas: Deltas, rows: Tensor) -> Tensor:
    return deltas.weighted_sum(torch.zeros(len(deltas), dtype=torch.float64).index_fill_(0, rows, 1 / len(rows)))


REDUCER = Krum
