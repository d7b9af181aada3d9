"""The reducers that look at each client."""

import logging
from functools import cached_property, reduce
from pathlib import Path

import torch
from torch import Tensor

from fedloom.aggregation.deltas import Deltas
from fedloom.aggregation.part import DELTA, Need, Uploads
from fedloom.aggregation.reducer import Reducer
from fedloom.aggregation.rules import load_aggregator
from fedloom.aggregation.sums import RunningMean, Update, Weight
from fedloom.aggregator import Aggregator
from fedloom.algorithm import Algorithm, Server, Upload, check_tensors, replaces
from fedloom.errors import InputError, user_code
from fedloom.model.layout import SEGMENTS
from fedloom.model.seeding import derive, seed_all
from fedloom.model.tensors import Recycler, Tensors, is_finite, prefixed, under
from fedloom.system.text import some_of

_BUFFERS: tuple[str, ...] = SEGMENTS[1:]
#: In the server's state, this comes before the names of the aggregator's.
_STATE = "aggregator"

log = logging.getLogger("fedloom")


def _append(matrices: dict[str, Deltas], update: Update) -> None:
    """A client that repeats has a row for each time, but gives its counters once."""
    tensors = update.tensors
    for name, matrix in matrices.items():
        for _ in range(1 if name == "counters" else update.repeats):
            matrix.append(update.client, tensors[name])


def _clip(buffers: Deltas, name: str, server: Server, bound: float | None) -> None:
    if bound and name in server.state:
        buffers.clip(server.state[name], bound)


class ClippedMean(Reducer):
    """The mean under `server.clip`. The bound on buffers follows from the whole cohort, so those wait on disk."""

    key = "server.clip"
    needs = Need.SINGLE_DELTAS

    def begin(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self._weights: list[Weight] = []
        self._buffers = {name: Deltas(uploads[name], self.run.scratch) for name in _BUFFERS if name in uploads}

    def add(self, update: Update) -> Update:
        self._weights += [Weight(update.weight.size / update.repeats, update.weight.exponent)] * update.repeats
        _append(self._buffers, update)
        return update.without(self._buffers)

    def finish(self, mean: Tensors, server: Server) -> Tensors:
        for name, buffers in self._buffers.items():
            if self._weights:
                _clip(buffers, name, server, self.bound)
                of_buffers = RunningMean(self._uploads, Recycler())
                for row, weight in zip(buffers.rows(), self._weights, strict=False):
                    of_buffers.add({name: row}, weight)
                mean |= of_buffers.tensors
            buffers.close()
        return mean


class RobustRule(Reducer):
    """Each client has one vote on whatever would have been averaged. The job's `Aggregator` combines the votes."""

    needs = Need.DELTAS | Need.SINGLE_DELTAS | Need.EQUAL_WEIGHTS

    @cached_property
    def _aggregator(self) -> Aggregator:
        """Only the master builds it."""
        return load_aggregator(self.rule, Path.cwd()).build()

    def check_uploads(self, uploads: Uploads) -> None:
        own = {name: upload.reduce for name, upload in uploads.items() if name not in _BUFFERS}
        if own.get(DELTA, "mean") != "mean" or "mean" not in own.values():
            raise InputError(
                f"server.aggregate: {self.rule.short_name} ranks the uploads that have reduce='mean', and "
                "this algorithm's delta is not one. Upload it so, or remove the key and combine in update()."
            )
        if others := [name for name, reduce in own.items() if reduce != "mean"]:
            log.warning("server.aggregate does not cover the algorithm's uploads %s", some_of(others))

    def select(self, server: Server, algorithm: Algorithm) -> list[str]:
        cohort = super().select(server, algorithm)
        needed = self._aggregator.fewest_clients()
        is_usual_size = server.round == 1 or not replaces(algorithm, "select")
        if is_usual_size and needed > max(1, len(cohort)):  # so no round would ever count
            keys = " and ".join(f"{key}: {value}" for key, value in self.rule.options.items())
            raise InputError(
                f"server.aggregate: {self.rule.short_name} with {keys or 'its defaults'} needs a cohort of {needed}, "
                f"and has {len(cohort)}. Raise clients_per_round, or lower those keys. A run that has begun can do so "
                "in a fork."
            )
        return cohort

    def begin(self, uploads: Uploads) -> None:
        means = [name for name, upload in uploads.items() if upload.reduce == "mean" and name not in _BUFFERS]
        #: What a client's row is made of, with its delta first.
        self._ranked = {name: uploads[name] for name in sorted(means, key=lambda name: name != DELTA)}
        size = sum(upload.size for upload in self._ranked.values())
        dtype = reduce(torch.promote_types, (upload.dtype for upload in self._ranked.values()))
        self._deltas = Deltas(Upload(size, dtype=dtype), self.run.scratch)
        self._buffers = {name: Deltas(uploads[name], self.run.scratch) for name in _BUFFERS if name in uploads}
        self._uploads = uploads

    def add(self, update: Update) -> Update | None:
        tensors = update.tensors
        for _ in range(update.repeats):
            self._deltas.append(update.client, *(tensors[name] for name in self._ranked))
        _append(self._buffers, update)
        taken = {*self._ranked, *self._buffers}
        return update.without(taken) if tensors.keys() - taken else None

    def finish(self, mean: Tensors, server: Server) -> Tensors | None:
        try:
            votes = len(self._deltas)
            if not votes:
                return mean
            needed = self._aggregator.fewest_clients()
            if votes < needed:  # no error, or one client could end the run by not answering
                name = self.rule.short_name
                log.warning("%s needs %d clients, and only %d count in round %d", name, needed, votes, server.round)
                return None
            for name, buffers in self._buffers.items():
                _clip(buffers, name, server, self.bound)
            with user_code(f"server.aggregate, in round {server.round},"):
                return mean | self._combined(server)
        finally:
            for matrix in (self._deltas, *self._buffers.values()):
                matrix.close()

    def _combined(self, server: Server) -> Tensors:
        aggregator = self._aggregator
        seed_all(derive(self.job.seed, "aggregate", server.round))
        # A rule that raises must leave the server's state as it was.
        aggregator.state = {name: tensor.clone() for name, tensor in under(_STATE, server.state).items()}
        sizes = [upload.size for upload in self._ranked.values()]
        row = _checked(aggregator.combine(self._deltas, server), sum(sizes), "combine")
        combined = dict(zip(self._ranked, row.split(sizes), strict=True))
        if "buffers" in self._buffers:
            values = aggregator.combine_buffers(self._buffers["buffers"])
            combined["buffers"] = _checked(values, self._uploads["buffers"].size, "combine_buffers")
        if "counters" in self._buffers:
            combined["counters"] = self._buffers["counters"].lower_median()

        check_tensors(aggregator.state, "the aggregator's state")
        for name in prefixed(_STATE, under(_STATE, server.state)):
            del server.state[name]
        # The algorithm may change the result in place, and the rule may have kept it.
        server.state |= prefixed(_STATE, {name: one.detach().cpu().clone() for name, one in aggregator.state.items()})
        return {name: tensor.to(self._uploads[name].dtype) for name, tensor in combined.items()}


def _checked(result: object, size: int, method: str) -> Tensor:
    if not (isinstance(result, Tensor) and result.shape == (size,)):
        found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(f"the aggregator's {method}() gave {found}. Give a flat tensor of {size} values.")
    if not is_finite(result):
        raise InputError(f"the aggregator's {method}() gave values that are not finite")
    return result.detach().cpu().contiguous()
