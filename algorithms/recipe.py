"""A job's algorithm together with the options that combine with it. Master and workers know only this."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from fedloom.algorithm import Algorithm, Upload
from fedloom.algorithms import compression, rules
from fedloom.algorithms.aggregation import Mean, clip_norm
from fedloom.algorithms.fold import Fold
from fedloom.algorithms.optimizer_state import MODES
from fedloom.algorithms.privacy import Mechanism, NoisyMean
from fedloom.algorithms.robust import OrderStatistic
from fedloom.algorithms.weighting import Weight, total, weight_of
from fedloom.client import Client
from fedloom.errors import InputError
from fedloom.flat import sendable
from fedloom.job import Job, Weighting
from fedloom.layout import Layout
from fedloom.seeding import derive
from fedloom.server import Server
from fedloom.tensors import Tensors, is_finite, prefixed, under
from fedloom.updates import ClientResult, Updates


class Recipe:
    def __init__(self, job: Job, algorithm: Algorithm, layout: Callable[[], Layout]) -> None:
        algorithm.job, algorithm._layout = job, layout
        self.job, self.algorithm = job, algorithm
        self.weighting = job.server.weighting or Weighting(name=algorithm.weighting)
        self.group_size = 1 if rules.needs_each_delta(job) else job.cluster.group_size
        self.keeps_client_state = bool(algorithm.keeps_client_state or job.client.state == "keep" or job.client.steps)
        self._optimizer_state = MODES[job.client.state](job.client, layout)
        self._spare: Tensors = {}

    def uploads(self, round: int) -> dict[str, Upload]:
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

    def weight(self, client: ClientResult) -> Weight:
        return weight_of(self.weighting, client.examples, client.score)


class WorkerRecipe(Recipe):
    def train(self, client: Client, stored: Tensors) -> tuple[Tensors, Tensors]:
        """Train a client that holds the global model. Gives its upload, and its state to store."""
        client.state = under("algorithm", stored)
        self._optimizer_state.before(client, stored)
        self.algorithm.train(client)
        kept, averaged = self._optimizer_state.after(client)
        upload = {name: tensor.detach() for name, tensor in self.algorithm.upload(client).items()} | averaged
        if problem := mismatch(self.uploads(client.round), upload):
            raise InputError(f"the algorithm's upload() does not fit its uploads(): {problem}")
        if self.job.privacy:
            _refuse_changed_buffers(client, upload)
        return upload, kept | (prefixed("algorithm", client.state) if self.algorithm.keeps_client_state else {})

    def group(self, round: int, size: int) -> "GroupUpload":
        return GroupUpload(self, round, None if size == 1 else self._spare)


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


def _refuse_changed_buffers(client: Client, upload: Tensors) -> None:
    moved = "buffers" in upload and not torch.equal(upload["buffers"], sendable(client.message["buffers"]))
    if moved or ("counters" in upload and not torch.equal(upload["counters"], client.message["counters"])):
        raise InputError("privacy does not cover buffers, and training changed one. Make it persistent=False.")


class GroupUpload:
    """A worker's sum over one group."""

    def __init__(self, recipe: Recipe, round: int, spare: Tensors | None) -> None:
        """With no `spare`, there is one client, whose tensors are sent as they are."""
        self._recipe, self._round = recipe, round
        self._uploads = recipe.uploads(round)
        self._fold = None if spare is None else Fold(self._uploads, spare)
        self._tensors: Tensors = {}
        self._clients: list[str] = []

    def add(self, client: ClientResult, upload: Tensors) -> None:
        reduced = {}
        for name, tensor in upload.items():
            if self._uploads[name].reduce == "each":
                self._tensors[f"{len(self._clients)}/{name}"] = tensor.clone()
            else:
                reduced[name] = tensor
        if self._fold is not None:
            self._fold.add(reduced, self._recipe.weight(client))
        self._tensors |= reduced if self._fold is None else self._fold.tensors
        self._clients.append(client.id)

    def tensors(self) -> Tensors:
        job = self._recipe.job
        if not (job.compression and self._clients):
            return self._tensors
        seed = derive(job.seed, "rounding", self._round, self._clients[0])
        return self._tensors | compression.encode(self._tensors["parameters"], seed)


class MasterRecipe(Recipe):
    _mechanism: Mechanism | None = None

    def check_model(self, server: Server) -> None:
        rules.check_model(self.job, self.algorithm, server.model)

    def open(self, folder: Path, scratch: Path, rounds_done: int) -> None:
        """`folder` is the run's, and `scratch` is for files that need not outlast a round."""
        self._scratch = scratch
        if self.job.privacy:
            self._mechanism = Mechanism(self.job, folder / "privacy", rounds_done)

    def opening_line(self) -> dict[str, float]:
        """What to add to round 0's metrics line."""
        return {"epsilon": 0.0} if self.job.privacy else {}

    def select(self, server: Server) -> list[str]:
        if self._mechanism:
            return self._mechanism.select(server)
        return sorted(set(self.algorithm.select(server, self.job.cohort_size(len(server.clients)))))

    def broadcast(self, server: Server) -> Tensors:
        return self.algorithm.broadcast(server) | self._optimizer_state.broadcast(server)

    def begin(self, server: Server) -> None:
        """Start a round's aggregation."""
        uploads, rule = self.uploads(server.round), self.job.server.aggregate
        self._clients: list[ClientResult] = []
        self._aggregator: Mean
        if self._mechanism:
            self._aggregator = NoisyMean(uploads, self._mechanism, server)
        elif rule.name == "mean":
            self._aggregator = Mean(uploads, self._spare)
        else:
            self._aggregator = OrderStatistic(uploads, self._spare, rule, self._scratch)

    def add(self, clients: list[ClientResult], wire: Tensors) -> bool:
        """Count a group, in its turn. False, with nothing changed, if its values are not finite."""
        if not clients:
            return True
        tensors = compression.decode(wire) if self.job.compression else dict(wire)
        if not all(map(is_finite, tensors.values())):
            return False
        for index, client in enumerate(clients if any("/" in name for name in tensors) else ()):
            client.tensors = {name: tensors.pop(f"{index}/{name}").clone() for name in under(str(index), tensors)}
        if bound := self.job.privacy.clip if self.job.privacy else self.job.server.clip:
            clip_norm(tensors["parameters"], bound)
        self._aggregator.add(tensors, total(map(self.weight, clients)))
        self._clients += clients
        return True

    def conclude(self) -> Updates | None:
        """End the round's aggregation. None if there is nothing to make a new model from."""
        tensors = dict(self._aggregator.result())
        clients = [] if self._mechanism else self._clients  # with privacy, the noisy mean is all there is
        del self._aggregator
        whole = total(map(self.weight, clients))
        for client in clients:
            client.weight = self.weight(client) / whole
        return Updates(clients, tensors) if tensors or clients else None

    def update(self, server: Server, updates: Updates) -> None:
        self._optimizer_state.update(server, updates.tensors)
        self.algorithm.update(server, updates)

    def exhausted(self, server: Server, round: int) -> bool:
        """Whether it is known already that `round` may not run."""
        return self._mechanism is not None and round > 1 and not self._mechanism.affords(server, round)

    def release_memory(self) -> None:
        self._spare.clear()
