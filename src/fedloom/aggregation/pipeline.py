"""An upload's way from a trained client to the algorithm's `update`.

A worker adds up a group of clients, or packs each one's delta if the job has compression. The master unpacks them,
has the stages decode the group's mean, in the reverse order, and gives it to the aggregator.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Flag, auto
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from fedloom.aggregation import defaults, packed_deltas
from fedloom.aggregation.mean import Fold, Weight, merge, total, weight_of
from fedloom.aggregation.packed_deltas import DELTA, PackedDeltas, Packing, bytes_of
from fedloom.algorithm import Algorithm, Client, ClientResult, Server, Updates, Upload, replaces
from fedloom.algorithms.optimizer_state import MODES
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.flat import FlatModel
from fedloom.model.layout import Layout
from fedloom.model.seeding import derive
from fedloom.model.tensors import Recycler, Tensors, is_finite, payload, under

Uploads = dict[str, Upload]
#: The default size of a group under `client.lockstep`.
LOCKSTEP_GROUP = 64
#: A worker holds a span's sum beside a group's. Past this size, its device may have no room for that.
_LARGEST_SPAN_SUM = 1 << 30


class Need(Flag):
    """What a part asks of the rest of the job. `combination.py` refuses a job that cannot give it."""

    NOTHING = 0
    #: The algorithm uploads deltas.
    DELTAS = auto()
    #: The master sees each client's own delta, to limit what one client can do. So groups are of one.
    SINGLE_DELTAS = auto()
    EQUAL_WEIGHTS = auto()
    #: Nothing else about a client reaches the model, or chooses it.
    NO_OTHER_UPLOADS = auto()
    #: It acts on each client's delta at the worker.
    GROUPS_OF_ONE = auto()
    #: It keeps something in each client's stored state.
    CLIENT_STATE = auto()


class Part:
    """A stage or an aggregator. The master and each worker have an instance of their own."""

    #: The job key that asks for it, for messages.
    key = "compression"
    needs = Need.DELTAS
    #: The kinds of upload that it can take for a delta.
    reduces: tuple[str, ...] = ("mean", "sum")

    def __init__(self, job: Job) -> None:
        self.job = job

    def check(self, algorithm: Algorithm) -> None:
        """Refuse settings that `needs` does not rule out."""

    def check_uploads(self, uploads: Uploads) -> None:
        """Refuse an algorithm that does not upload what this part acts on."""
        delta = uploads.get("parameters")
        if not (delta and delta.reduce in self.reduces and delta.dtype.is_floating_point):
            found = f"declares it with reduce='{delta.reduce}' and {delta.dtype}" if delta else "has none"
            raise InputError(
                f"{self.key} acts on the mean of the upload named 'parameters', and this algorithm {found}. "
                f"Upload the delta so, or remove {self.key}."
            )

    def check_model(self, model: Callable[[], FlatModel]) -> None:
        """On the master, before round 1."""

    def check_upload(self, client: Client, upload: Tensors) -> None:
        """On a worker, after each client."""


class Stage(Part):
    """Changes an upload on its way. As it stands, it changes nothing."""

    #: What the algorithm uploads. The pipeline sets it.
    uploads: Callable[[], Uploads]

    def packing(self) -> Packing | None:
        """How it packs each client's delta at the worker, if it does."""
        return None

    def decode(self, tensors: Tensors) -> Tensors:
        """On the master. It may change the tensors in place."""
        return tensors


OneStage = TypeVar("OneStage", bound=Stage)


class Aggregator(Part):
    """Adds up a round's groups on the master. As it stands, it takes their weighted mean."""

    key, needs = "server.aggregate", Need.NOTHING

    def open(self, folder: Path, scratch: Path, rounds_done: int, state: Tensors) -> None:
        """`folder` is the run's, and `scratch` is for files that need not outlast a round. `state` is the server's."""
        self.scratch, self.memory = scratch, Recycler()

    def opening_line(self) -> dict[str, float]:
        """What to add to the metrics line of round 0."""
        return {}

    def exhausted(self, server: Server, round: int) -> bool:
        """Whether it is known already that `round` may not run."""
        return False

    def select(self, server: Server, algorithm: Algorithm) -> list[str]:
        """The round's cohort, in which a client may come more than once."""
        if replaces(algorithm, "select"):
            server.clients = list(server.clients)  # its own copy, to shuffle or to sort
        return list(algorithm.select(server, self.job.cohort_size(len(server.clients))))

    def begin(self, uploads: Uploads) -> None:
        self._fold = Fold(uploads, self.memory)

    def add(self, tensors: Tensors, weight: Weight) -> None:
        """The tensors are valid during the call alone."""
        self._fold.add(tensors, weight)

    def finish(self, server: Server) -> Tensors | None:
        """Empty when no client has given anything. None leaves the model as it is, whatever they gave."""
        tensors, self._fold.tensors = self._fold.tensors, {}
        return tensors


class Pipeline:
    """A job's algorithm, with the stages and the aggregator that its uploads pass through."""

    def __init__(
        self, algorithm: Algorithm, layout: Callable[[], Layout], stages: Sequence[Stage], aggregator: Aggregator
    ) -> None:
        job = self.job = aggregator.job
        algorithm.job, algorithm._layout = job, layout
        self.algorithm, self.stages, self.aggregator = algorithm, stages, aggregator
        for stage in stages:
            stage.uploads = algorithm.uploads
        self.parts: list[Part] = [aggregator, *stages]
        self.packing = next(filter(None, (stage.packing() for stage in stages)), None)
        self.optimizer_state = MODES[job.client.state](job.client, layout)
        self.weighting = defaults.weighting(job, algorithm)
        wanted = job.cluster.group_size or (LOCKSTEP_GROUP if job.client.lockstep else None)
        self.group_size = 1 if self.needs(Need.SINGLE_DELTAS) or self.needs(Need.GROUPS_OF_ONE) else wanted
        #: Whether clients' metrics and sizes must have no effect on the model.
        self.private = bool(self.needs(Need.NO_OTHER_UPLOADS))
        #: Whether each client has a model of its own, and whether one is evaluated.
        self.own_models = defaults.has_own_models(job, algorithm)
        self.personal = self.own_models or job.eval.finetune is not None
        #: Whether a client stores the batch at which it goes on. That would show who was in a secret sample.
        self.keeps_position = bool(job.client.steps) and not job.protects_clients()
        kept = (algorithm.keeps_client_state, job.client.state == "keep", self.keeps_position, job.client.local)
        self.keeps_client_state = any(kept) or job.protects_examples()  # which keeps its place in the site's ledger
        self.keeps_client_state |= bool(self.needs(Need.CLIENT_STATE))
        self.state_at = defaults.state_at(job, algorithm)
        #: What each client gives in a round.
        self.uploads = lru_cache(1)(lambda round: algorithm.uploads() | self.optimizer_state.uploads(round))

    def needs(self, need: Need) -> str | None:
        """The key of the first part that has this need."""
        return next((part.key for part in self.parts if need in part.needs), None)

    def stage(self, kind: type[OneStage]) -> OneStage | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    def wire(self, round: int, clients: int) -> Uploads:
        """What travels for a group in which `clients` clients count."""
        if not clients:
            return {}
        wire: Uploads = {}
        for name, upload in self.uploads(round).items():
            names = [f"{index}/{name}" for index in range(clients)] if upload.reduce == "each" else [name]
            wire |= dict.fromkeys(names, upload)
        if self.packing:
            wire |= packed_deltas.declare(self.packing, wire[DELTA], clients)
        return wire

    def wire_bytes(self, round: int, clients: int) -> int:
        return bytes_of(self.wire(round, clients))

    def client_bytes(self, round: int, clients: Sequence[ClientResult]) -> int:
        """What these clients would upload if each were a device. `RoundSum.add` must have seen them."""
        alike = {name: upload for name, upload in self.wire(round, 1).items() if upload.reduce != "each"}
        each = sum(payload(client.tensors) for client in clients)
        return len(clients) * bytes_of(alike) + each

    def weight(self, client: ClientResult) -> Weight:
        return weight_of(self.weighting, client.examples, client.score)

    def group_weight(self, clients: Iterable[ClientResult]) -> Weight:
        return total(map(self.weight, clients))

    def has_spans(self, round: int) -> bool:
        """Whether a round's groups are added up span by span. Only the plain mean can do without each one's own."""
        plain = type(self.aggregator) is Aggregator and not self.stages and self.job.cluster.group_size is None
        summed = all(upload.reduce != "each" for upload in self.uploads(round).values())
        return plain and summed and self.wire_bytes(round, 1) <= _LARGEST_SPAN_SUM

    def workers_merge(self, round: int) -> bool:
        """Whether workers may do that. A time limit or a skipped client must cost one group, and not a span."""
        return self.job.round.timeout is None and self.job.round.on_error != "skip" and self.has_spans(round)


class GroupSum:
    """The worker's half: what it uploads for one group of clients."""

    def __init__(self, pipeline: Pipeline, round: int, size: int, memory: Recycler) -> None:
        self._pipeline, self._round, self._uploads = pipeline, round, pipeline.uploads(round)
        self._fold = Fold(self._uploads, memory) if size > 1 else None  # one client's tensors need no copy
        self._tensors: Tensors = {}
        self._clients: list[str] = []
        self._packed = PackedDeltas(pipeline.packing, self._uploads[DELTA], memory) if pipeline.packing else None

    def add(self, client: ClientResult, upload: Tensors) -> None:
        reduced = {}
        for name, tensor in upload.items():
            if name == DELTA and self._packed:
                seed = derive(self._pipeline.job.seed, "rounding", self._round, client.id)
                self._packed.add(tensor, self._pipeline.weight(client), seed)
            elif self._uploads[name].reduce == "each":
                self._tensors[f"{len(self._clients)}/{name}"] = tensor.clone()
            else:
                reduced[name] = tensor
        if self._fold is not None:
            self._fold.add(reduced, self._pipeline.weight(client))
        self._tensors |= reduced if self._fold is None else self._fold.tensors
        self._clients.append(client.id)

    def add_mean(self, clients: Sequence[ClientResult], delta: Tensor) -> None:
        """For several clients that upload a delta alone: their weighted mean."""
        assert self._fold is not None
        self._fold.add({"parameters": delta}, self._pipeline.group_weight(clients))
        self._tensors |= self._fold.tensors
        self._clients += [client.id for client in clients]

    def add_difference(self, client: ClientResult, start: Tensor, end: Tensor) -> None:
        """For one of several clients that upload a delta alone. `end` becomes `start`."""
        assert self._fold is not None
        self._fold.add_difference("parameters", start, end, self._pipeline.weight(client))
        self._tensors |= self._fold.tensors
        self._clients.append(client.id)

    def encode(self) -> Tensors:
        return self._tensors | self._packed.tensors() if self._packed else self._tensors


class SpanSum:
    """What a worker uploads for the first groups of a span. The master goes on from there, in `master/spans.py`."""

    def __init__(self, pipeline: Pipeline, round: int, memory: Recycler) -> None:
        self._pipeline, self._uploads, self._memory = pipeline, pipeline.uploads(round), memory
        self._weight = Weight()
        self.tensors: Tensors = {}

    def add(self, clients: Iterable[ClientResult], upload: Tensors) -> None:
        weight = self._pipeline.group_weight(clients)
        self._weight += weight
        for name, tensor in upload.items():
            if name in self.tensors:
                merge(self._uploads[name], self.tensors[name], tensor, weight / self._weight)
            else:
                self.tensors[name] = self._memory.empty(name, tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


class RoundSum:
    """The master's half: a round's groups, added in their own order."""

    def __init__(self, pipeline: Pipeline, round: int) -> None:
        self._pipeline = pipeline
        self._clients: list[ClientResult] = []
        self._uploads = pipeline.uploads(round)
        pipeline.aggregator.begin(self._uploads)

    def add(self, clients: list[ClientResult], wire: Tensors) -> bool:
        """False, with nothing added, if the group's values are not finite."""
        if not clients:
            return True
        tensors = dict(wire)
        if packing := self._pipeline.packing:
            weights = [self._pipeline.weight(client) for client in clients]
            tensors = packed_deltas.unpack_mean(packing, self._uploads[DELTA], tensors, weights)
        for stage in reversed(self._pipeline.stages):
            tensors = stage.decode(tensors)
        if not all(map(is_finite, tensors.values())):
            return False
        for index, client in enumerate(clients if any("/" in name for name in tensors) else ()):
            client.tensors = {name: tensors.pop(f"{index}/{name}").clone() for name in under(str(index), tensors)}
        for _ in range(clients[0].repeats):  # a client that repeats is a group of its own
            self._pipeline.aggregator.add(tensors, self._pipeline.group_weight(clients))
            tensors = {name: tensor for name, tensor in tensors.items() if self._uploads[name].reduce == "mean"}
        self._clients += clients
        return True

    def finish(self, server: Server) -> Updates | None:
        """None if there is nothing to make a new model from."""
        pipeline = self._pipeline
        tensors = pipeline.aggregator.finish(server)
        if tensors is None:
            return None
        clients = [] if pipeline.private else self._clients
        whole = total(pipeline.weight(client) for client in clients for _ in range(client.repeats))
        for client in clients:
            client.weight = pipeline.weight(client) / whole * client.repeats
        return Updates(clients, tensors) if tensors or clients else None


def mismatch(declared: Mapping[str, Upload], given: Mapping[str, Any]) -> str | None:
    """How tensors, or anything else with a shape and a dtype, differ from those declared."""
    for name in given.keys() ^ declared.keys():
        return f"{name!r:.80} is {'missing' if name in declared else 'not declared'}"
    for name, upload in declared.items():
        shape, dtype = tuple(given[name].shape), given[name].dtype
        fits = len(shape) == 1 and (shape[0] <= upload.size if upload.reduce == "each" else shape[0] == upload.size)
        if not fits or dtype != upload.dtype:
            return f"'{name}' is {dtype} {list(shape)}, not {upload.dtype} [{upload.size}]"
    return None
