"""Krum (Blanchard et al. 2017) and the geometric median (Pillutla et al. 2022), which judge each delta as a whole."""

import logging
from abc import abstractmethod

import torch
from torch import Tensor

from fedloom.aggregation.robust import Deltas, FromDisk
from fedloom.algorithm import Algorithm, Server, replaces
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors

_DISTANCES_AT_ONCE = 1 << 21
_MAX_STEPS, _TOLERANCE, _SMOOTHING = 100, 1e-5, 1e-6

log = logging.getLogger("fedloom")


class _ByDistance(FromDisk):
    def _combine(self, deltas: dict[str, Deltas]) -> Tensors:
        """Buffers are judged apart: their scale is another, and would hide a bad delta or be hidden by a good one."""
        buffers = {"buffers": deltas.pop("buffers")} if "buffers" in deltas else {}
        combined: Tensors = {}
        for together in filter(None, (deltas, buffers)):
            weights = self._weights(list(together.values()))
            combined |= {name: part.weighted_sum(weights) for name, part in together.items()}
        return combined

    @abstractmethod
    def _weights(self, parts: list[Deltas]) -> Tensor:
        """Each client's share in the result. The `parts`, end to end, are the clients' vectors."""


class Krum(_ByDistance):
    """The mean of the `keep` deltas that lie nearest to their neighbours."""

    def check(self, algorithm: Algorithm) -> None:
        if self.job.asynchronous:
            self._refuse_too_few(self.job.asynchronous.buffer)
        elif isinstance(self.job.clients_per_round, int) and type(algorithm).select is Algorithm.select:
            self._refuse_too_few(self.job.clients_per_round)

    def select(self, server: Server, algorithm: Algorithm) -> list[str]:
        cohort = super().select(server, algorithm)
        if server.round == 1 or not replaces(algorithm, "select"):  # after a site has left, no round would count
            self._refuse_too_few(len(cohort))
        return cohort

    def _refuse_too_few(self, cohort: int) -> None:
        if cohort < self._needed:
            bad, keep = self._wanted
            key = "asynchronous.buffer" if self.job.asynchronous else "clients_per_round"
            raise InputError(
                f"server.aggregate: krum with bad_clients: {bad} and keep: {keep} needs a cohort of "
                f"{self._needed}, and has {cohort}. Raise {key}, or lower those keys. A run that has begun can do so "
                "in a fork."
            )

    @property
    def _wanted(self) -> tuple[int, int]:
        rule = self.job.server.aggregate
        return rule.bad_clients or 0, rule.keep or 1

    @property
    def _needed(self) -> int:
        bad, keep = self._wanted
        return max(2 * bad + 3, bad + keep)

    def _has_enough(self, server: Server) -> bool:
        """A short round is no error, or one client could end the run by not answering."""
        if self._rows < self._needed:
            log.warning("krum needs %d clients, and only %d count in round %d", self._needed, self._rows, server.round)
        return self._rows >= self._needed

    def _weights(self, parts: list[Deltas]) -> Tensor:
        clients = self._rows
        bad, keep = self._wanted
        scores = []
        for band in torch.arange(clients).split(max(1, _DISTANCES_AT_ONCE // clients)):
            squares = torch.zeros(len(band), clients, dtype=torch.float64)
            for block in (block.double() for part in parts for _, block in part.blocks()):
                # A matrix product is quicker, but its rounding would break ties and lose small differences.
                squares += torch.cdist(block[band], block, compute_mode="donot_use_mm_for_euclid_dist").square()
            scores.append(squares.sort().values[:, 1 : clients - bad - 1].sum(1))  # The nearest is itself.
        chosen = torch.cat(scores).argsort(stable=True)[:keep]
        return torch.zeros(clients, dtype=torch.float64).index_fill_(0, chosen, 1 / keep)


class GeometricMedian(_ByDistance):
    """The point with the least sum of distances to the deltas, by Weiszfeld's steps."""

    def _weights(self, parts: list[Deltas]) -> Tensor:
        # From the mean, the steps needed would grow with a bad delta's size.
        points = [part.trimmed_mean((self._rows - 1) // 2).double() for part in parts]
        distances, _ = self._step(parts, points, None)
        if not (floor := _SMOOTHING * float(distances.median())):  # Half of the deltas or more are this very point.
            return (distances == 0).double() / (distances == 0).sum()
        for _ in range(_MAX_STEPS):
            pulls = 1 / distances.clamp(min=floor)
            weights = pulls / pulls.sum()
            distances, moved = self._step(parts, points, weights)
            # The gradient's norm. The step's alone is also small beside a delta that is not the median.
            if moved * pulls.sum() <= _TOLERANCE * self._rows:
                break
        return weights

    def _step(self, parts: list[Deltas], points: list[Tensor], weights: Tensor | None) -> tuple[Tensor, float]:
        """Move the point to the weighted mean, in one reading. Gives the deltas' distances from it, and the move's."""
        squares, moved = torch.zeros(self._rows, dtype=torch.float64), 0.0
        for part, point in zip(parts, points, strict=True):
            for columns, block in part.blocks():
                if weights is not None:
                    mean = (weights[:, None] * block).sum(0)
                    moved += float((mean - point[columns]).square().sum())
                    point[columns] = mean
                squares += (block - point[columns]).square_().sum(1)
        return squares.sqrt(), moved**0.5
