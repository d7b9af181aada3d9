"""A job's algorithm together with the options that combine with it. Master and workers know only this."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from fedloom.algorithm import Algorithm, ClientResult, Upload
from fedloom.algorithms import compression, rules
from fedloom.algorithms.optimizer_state import MODES
from fedloom.algorithms.weighting import Weight, weight_of
from fedloom.config.job import Job, Weighting
from fedloom.model.layout import Layout
from fedloom.model.tensors import Tensors


class Recipe:
    def __init__(self, job: Job, algorithm: Algorithm, layout: Callable[[], Layout]) -> None:
        algorithm.job, algorithm._layout = job, layout
        self.job, self.algorithm = job, algorithm
        self.weighting = job.server.weighting or Weighting(name=algorithm.weighting)
        self.group_size = 1 if rules.needs_each_delta(job) else job.cluster.group_size
        self.keeps_client_state = bool(algorithm.keeps_client_state or job.client.state == "keep" or job.client.steps)
        self._optimizer_state = MODES[job.client.state](job.client, layout)
        self._spare: Tensors = {}
        self.uploads = lru_cache(1)(self._uploads)

    def _uploads(self, round: int) -> dict[str, Upload]:
        """What each client gives."""
        return self.algorithm.uploads() | self._optimizer_state.uploads(round)

    def wire(self, round: int, clients: int) -> dict[str, Upload]:
        """What travels for a group in which `clients` clients count."""
        wire: dict[str, Upload] = {}
        for name, upload in self.uploads(round).items() if clients else ():
            names = [f"{index}/{name}" for index in range(clients)] if upload.reduce == "each" else [name]
            wire |= dict.fromkeys(names, upload)
        if clients and self.job.compression:
            wire |= compression.encoded_uploads(wire["parameters"])
        return wire

    def wire_bytes(self, round: int, clients: int) -> int:
        return sum(map(bytes_of, self.wire(round, clients).values()))

    def weight(self, client: ClientResult) -> Weight:
        return weight_of(self.weighting, client.examples, client.score)


def bytes_of(upload: Upload) -> int:
    return upload.size * upload.dtype.itemsize


def mismatch(declared: Mapping[str, Upload], given: Mapping[str, object]) -> str | None:
    """How tensors, or anything else with a shape and a dtype, differ from those declared."""
    for name in given.keys() ^ declared.keys():
        return f"{name!r:.80} is {'missing' if name in declared else 'not declared'}"
    for name, upload in declared.items():
        shape, dtype = tuple(given[name].shape), given[name].dtype  # type: ignore[attr-defined]
        fits = len(shape) == 1 and (shape[0] <= upload.size if upload.reduce == "each" else shape[0] == upload.size)
        if not fits or dtype != upload.dtype:
            return f"'{name}' is {dtype} {list(shape)}, not {upload.dtype} [{upload.size}]"
    return None
