"""Krum (Blanchard et al. 2017): the mean of the `keep` deltas that lie nearest to their neighbours."""

import logging

import torch
from torch import Tensor

from fedloom.aggregation.robust import ByDistance, Deltas
from fedloom.algorithm import Algorithm, Server, replaces
from fedloom.errors import InputError

_DISTANCES_AT_ONCE = 1 << 21

log = logging.getLogger("fedloom")


class Krum(ByDistance):
    def select(self, server: Server, algorithm: Algorithm) -> list[str]:
        cohort = super().select(server, algorithm)
        rule = self.rule
        is_usual_size = server.round == 1 or not replaces(algorithm, "select")
        if is_usual_size and len(cohort) < rule.fewest_clients:  # so no round would ever count
            raise InputError(
                f"server.aggregate: krum with bad_clients: {rule.bad_clients} and keep: {rule.keep} needs a cohort of "
                f"{rule.fewest_clients}, and has {len(cohort)}. Raise clients_per_round, or lower those keys. A run "
                "that has begun can do so in a fork."
            )
        return cohort

    def has_enough(self, server: Server) -> bool:
        """A short round is no error, or one client could end the run by not answering."""
        needed = self.rule.fewest_clients
        if self.votes < needed:
            log.warning("krum needs %d clients, and only %d count in round %d", needed, self.votes, server.round)
        return self.votes >= needed

    def shares(self, parts: list[Deltas]) -> Tensor:
        clients = self.votes
        bad = self.rule.bad_clients or 0
        keep = self.rule.keep or 1
        scores = []
        for band in torch.arange(clients).split(max(1, _DISTANCES_AT_ONCE // clients)):
            squares = torch.zeros(len(band), clients, dtype=torch.float64)
            for block in (block.double() for part in parts for _, block in part.blocks()):
                # A matrix product is quicker, but its rounding would break ties and lose small differences.
                squares += torch.cdist(block[band], block, compute_mode="donot_use_mm_for_euclid_dist").square()
            neighbours = squares.sort().values[:, 1 : clients - bad - 1]  # the nearest is the delta itself
            scores.append(neighbours.sum(1))
        chosen = torch.cat(scores).argsort(stable=True)[:keep]
        return torch.zeros(clients, dtype=torch.float64).index_fill_(0, chosen, 1 / keep)


REDUCER = Krum
