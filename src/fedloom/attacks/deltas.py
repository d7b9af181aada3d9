"""Attacks on the deltas."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist

import torch
from torch import Tensor

from fedloom.aggregation.part import DELTA
from fedloom.aggregation.staging import Staged, Staging
from fedloom.aggregation.sums import Update
from fedloom.attacks.attack import Attack
from fedloom.config.attack import AttackSettings
from fedloom.config.job import Job
from fedloom.site import Site


class ScaleDelta(Attack):
    pass


class SignFlip(Attack):
    factor = -1.0


class Alie(Attack):
    """A little is enough (Baruch et al. 2019): all attackers send μ − zσ, of the round's honest deltas."""

    def __init__(self, job: Job, settings: AttackSettings) -> None:
        self.forger = _Colluders(self)
        super().__init__(job, settings)


def _largest_unseen_z(honest: int, attackers: int) -> float:
    """So many honest clients lie further out than this that they make a majority with the attackers."""
    supporters = max(1, (honest + attackers) // 2 + 1 - attackers)
    return NormalDist().inv_cdf((honest - supporters) / honest)


class _Colluders:
    """It keeps a running mean and variance (Welford 1962), so its memory does not grow with the cohort."""

    def __init__(self, attack: Attack) -> None:
        self._attack = attack
        self._held: dict[int, Update] = {}
        self._honest = 0

    def begin(self, staging: Staging) -> None:
        for update in self._held.values():  # of a round that was given up
            update.staged.release()
        self._staging = staging
        self._held = {}
        self._honest = 0

    def holds_back(self, leaf: int, update: Update, site: Site) -> bool:
        if update.client in self._attack.at_site(site):
            self._held[leaf] = replace(update, staged=self._staging.copy(update.tensors))
            return True
        self._observe(update.tensors[DELTA].to("cpu", torch.float64, copy=True))
        return False

    def _observe(self, delta: Tensor) -> None:
        self._honest += 1
        if self._honest == 1:
            self._mean = delta
            self._squares = torch.zeros_like(delta)
            return
        from_old_mean = delta - self._mean
        self._mean += from_old_mean / self._honest
        self._squares += from_old_mean.mul_(delta.sub_(self._mean))

    def _lie(self) -> Tensor | None:
        """None if there is no honest client to hide among."""
        if self._honest < 2:
            return self._mean if self._honest else None
        z = self._attack.settings.z
        if z is None:
            z = _largest_unseen_z(self._honest, len(self._held))
        return self._mean - z * (self._squares / (self._honest - 1)).sqrt()

    def forged(self) -> Iterator[tuple[int, Update]]:
        lie = self._lie() if self._held else None
        for leaf in list(self._held):
            update = self._held[leaf]
            tensors = dict(update.tensors)
            if lie is not None:
                tensors[DELTA] = lie.to(tensors[DELTA], copy=True)
            yield leaf, replace(update, staged=Staged.borrow(tensors))
            self._held.pop(leaf).staged.release()
