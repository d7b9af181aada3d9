"""Who attacks, and where an attack can act: on the data, on a client's model or upload, and on the round's sum."""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache

from fedloom.aggregation.part import DELTA, Need, Part, Uploads
from fedloom.aggregation.reducer import Forger
from fedloom.config.attack import AttackSettings
from fedloom.config.holdout import Holdout
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.flat import FlatModel
from fedloom.model.seeding import derive
from fedloom.model.tensors import Tensors
from fedloom.site import Site
from fedloom.task import Task


def _has_delta(uploads: Uploads) -> bool:
    return DELTA in uploads and uploads[DELTA].dtype.is_floating_point


class Attack(Part):
    """By default an attacker trains as any client does, and its delta is multiplied by `factor`."""

    key = "attack"
    #: What replaces the attackers' deltas at the master, if they need those of the round's other clients.
    forger: Forger | None = None

    def __init__(self, job: Job, settings: AttackSettings) -> None:
        super().__init__(job)
        self.settings = settings
        self.at_site = lru_cache(None)(self._at_site)
        self.needs = Need.DELTAS if self.scales_deltas or self.forger else Need.NOTHING

    @property
    def factor(self) -> float:
        return 1.0 if self.settings.factor is None else self.settings.factor

    @property
    def scales_deltas(self) -> bool:
        return self.factor != 1

    def among(self, clients: Iterable[str]) -> frozenset[str]:
        """The attackers among one site's clients. With the same seed, a larger fraction only adds to them."""
        training = Holdout(self.job).others(sorted(clients))
        ranked = sorted(training, key=lambda client: derive(self.job.seed, "attacker", client))
        return frozenset(ranked[: round(self.settings.fraction * len(ranked))])

    def _at_site(self, site: Site) -> frozenset[str]:
        return self.among(site.ids)

    def chosen_from(self, clients: Collection[str]) -> frozenset[str]:
        """Like `among`, but a study must not run without the attackers that it asks for."""
        attackers = self.among(clients)
        if self.settings.fraction and not attackers:
            raise InputError(
                f"attack.fraction is {self.settings.fraction:g}, which of this site's {len(clients)} clients is none. "
                "Raise it, or give each worker all the clients."
            )
        return attackers

    def check_uploads(self, uploads: Uploads) -> None:
        if self.forger:
            super().check_uploads(uploads)

    def check_model(self, model: Callable[[], FlatModel]) -> None:
        if self.needs and not model().parameters:
            raise InputError(
                f"attack: {self.settings.name} acts on the weights that clients share, and client.local leaves none. "
                "Use label_flip."
            )

    def adapt_task(self, task: Task) -> Task:
        """The task with the attackers' data."""
        return task

    def tamper_with_model(self, model: FlatModel, start: Tensors, uploads: Uploads) -> None:
        """If the algorithm uploads no delta, it makes its uploads from weights that have moved by the scaled one."""
        if self.scales_deltas and not _has_delta(uploads):
            delta = model.changes(start)[DELTA]
            model.load({DELTA: start[DELTA] - self.factor * delta})

    def tamper(self, upload: Tensors, uploads: Uploads) -> Tensors:
        """What an attacker uploads, before any compression, bound or mask."""
        if self.scales_deltas and _has_delta(uploads):
            return upload | {DELTA: upload[DELTA] * self.factor}
        return upload
