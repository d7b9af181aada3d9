"""Evaluation in fixed shards with ordered sums: the same numbers on the master and on any workers."""

from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from fedloom.config.job import Job
from fedloom.errors import InputError, UnskippableError
from fedloom.evaluation.further_tests import TestData, join_sets, load_test_data, load_test_sets
from fedloom.evaluation.means import Loss
from fedloom.evaluation.metrics import Meter, Totals, metrics_of
from fedloom.evaluation.together import Together
from fedloom.model.advice import advise
from fedloom.model.batched import signature, stacked
from fedloom.model.devices import autocast
from fedloom.model.flat import FlatModel
from fedloom.model.loader import Loaded, Loader, size_of
from fedloom.model.seeding import derive, sample, seed_all
from fedloom.model.streams import seeded, streams_in_passes
from fedloom.model.torch_private import is_out_of_memory
from fedloom.model.vmap_rules import UnbatchableError
from fedloom.task import Task

TEST_SHARDS = 16
#: The most small clients whose batches are held in memory before they are scored.
_MAX_WAITING = 128
#: What the default `collate` and a task's own raise at examples of unequal size. Any other cause is met again.
_UNSTACKABLE = (InputError, RuntimeError, ValueError)
Tick = Callable[[], object]


class _Small(NamedTuple):
    """Under `client.lockstep`, a client whose data is one short batch, and that waits for others like it."""

    dataset: Dataset
    seed: int
    loaded: Loaded
    totals: Totals


@dataclass
class Scores:
    totals: Totals = field(default_factory=Totals)
    #: Filled when `eval.per_client` asks for it.
    by_client: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, other: "Scores") -> None:
        self.totals.add(other.totals)
        self.by_client |= other.by_client


def shard(items: Sequence[Any], index: int, shards: int) -> Sequence[Any]:
    """The `index`th of `shards` nearly equal stretches. The longer ones come first."""
    size, longer = divmod(len(items), shards)
    return items[index * size + min(index, longer) : (index + 1) * size + min(index + 1, longer)]


def chosen_clients(job: Job, clients: Sequence[str]) -> Sequence[str]:
    """Those of the sorted `clients` that are evaluated: the same ones in every round."""
    return sample(clients, job.eval.clients, derive(job.seed, "eval")) if job.eval.clients else clients


class Evaluator:
    """Each method's `tick` is called before each batch, and may raise to give up."""

    _may_go_one_by_one = True

    def __init__(self, job: Job, task: Task, model: FlatModel) -> None:
        self._job = job
        self._task = task
        self._model = model
        self._metrics = metrics_of(task)
        self._loss = Loss(task)
        self._streams = streams_in_passes(task, model.module)
        self._loader = Loader(task, model.device, job.cluster.loader_workers)

    def values_of_client(self, totals: Totals) -> dict[str, float]:
        """What is reported of one client's training. A summed metric, such as AUC, is computed only when asked for."""
        return totals.values(self._metrics if self._job.eval.per_client else {})

    @cached_property
    def test_data(self) -> Dataset | Mapping[str, Dataset] | None:
        return load_test_data(self._job, self._task)

    @cached_property
    def test_sets(self) -> dict[str, TestData]:
        return load_test_sets(self._job, self._task)

    def test(self, index: int, tick: Tick = lambda: None) -> Scores:
        """The model's scores on one of the `TEST_SHARDS`."""
        data = self.test_data
        return Scores() if data is None else self._test_on(data, "test_data()", index, tick)

    def test_named(self, index: int, tick: Tick = lambda: None) -> Scores:
        """The same of all named test sets, whose totals are joined."""
        sets = self.test_sets.items()
        found = {name: self._test_on(data, f"the test set '{name}'", index, tick).totals for name, data in sets}
        return Scores(join_sets(found))

    def _test_on(self, data: TestData, what: str, index: int, tick: Tick) -> Scores:
        if not isinstance(data, Mapping):
            starts = range(0, size_of(data, what), self._job.eval.batch_size)
            return Scores(self._measure(data, derive(self._job.seed, "test"), shard(starts, index, TEST_SHARDS), tick))
        keys = {str(key): key for key in data}
        clients = shard(chosen_clients(self._job, sorted(keys)), index, TEST_SHARDS)
        return self._score("test", clients, lambda client: data[keys[client]], tick)

    def test_all(self, tick: Tick = lambda: None, named: bool = False) -> Scores:
        test = self.test_named if named else self.test
        scores = Scores()
        for index in range(TEST_SHARDS):
            scores.add(test(index, tick))
        return scores

    def score_client(self, kind: str, client: str, parts: Sequence[Dataset], tick: Tick = lambda: None) -> Scores:
        """The model's scores on these data sets together. No batch has examples of two."""
        seed = derive(self._job.seed, kind, client)
        scores = Scores()
        for part in parts:
            starts = range(0, size_of(part, f"the {kind} data of {client!r}"), self._job.eval.batch_size)
            scores.totals.add(self._measure(part, seed, starts, tick))
        self._note_client(scores, client, scores.totals)
        return scores

    def _note_client(self, scores: Scores, client: str, totals: Totals) -> None:
        if self._job.eval.per_client and totals.count:
            scores.by_client[client] = totals.values(self._metrics)

    def validate(self, client: str, key: Any, tick: Tick = lambda: None) -> Scores:
        """The model's scores on a client's held-out data. `key` is its id as `clients()` gave it."""
        return self._score("validation", [client], lambda _: self._task.validation_data(key), tick)

    def score(self, dataset: Dataset, seed: int) -> dict[str, float]:
        """The model's metrics on any data."""
        starts = range(0, size_of(dataset, "the data to score"), self._job.eval.batch_size)
        return self._measure(dataset, seed, starts, lambda: None).values(self._metrics)

    def validate_all(self, clients: Sequence[str], key_of: Callable[[str], Any], tick: Tick) -> Scores:
        return self._score("validation", clients, lambda client: self._task.validation_data(key_of(client)), tick)

    def _score(self, kind: str, clients: Sequence[str], data_of: Callable[[str], Dataset | None], tick: Tick) -> Scores:
        size = self._job.eval.batch_size
        batching = self._job.client.lockstep is True and len(clients) > 1
        found: dict[str, Totals] = {}
        waiting: list[_Small] = []
        for client in clients:
            seed = derive(self._job.seed, kind, client)
            # The seed of a client's training data, so that a split made on first use is one split.
            seed_all(derive(self._job.seed, "data", client) if kind == "validation" else seed)
            dataset = data_of(client)
            if dataset is None:
                continue
            examples = size_of(dataset, f"the {kind} data of {client!r}")
            loaded = self._as_one_batch(dataset, seed) if batching and 0 < examples <= size // 2 else None
            if loaded:
                found[client] = Totals()  # it is filled later, and keeps the client's place in the order of the sum
                waiting.append(_Small(dataset, seed, loaded, found[client]))
            else:
                found[client] = self._measure(dataset, seed, range(0, examples, size), tick)
            if len(waiting) == _MAX_WAITING:
                self._measure_small(waiting, tick)
                waiting = []
        self._measure_small(waiting, tick)
        scores = Scores()
        for client, totals in found.items():
            scores.totals.add(totals)
            self._note_client(scores, client, totals)
        return scores

    def _as_one_batch(self, dataset: Any, seed: int) -> Loaded | None:
        try:
            (loaded,) = self._loader.load(dataset, [(torch.arange(len(dataset)), derive(seed, "load", 0))])
        except _UNSTACKABLE:
            return None
        return loaded

    def _measure_small(self, clients: list[_Small], tick: Tick) -> None:
        """Clients whose batches have one shape share a pass, of up to `eval.batch_size` examples."""
        alike: dict[object, list[_Small]] = defaultdict(list)
        for client in clients:
            try:
                alike[client.loaded.examples, signature(client.loaded.batch)].append(client)
            except UnbatchableError:
                alike[id(client)].append(client)
        for same in alike.values():
            width = self._job.eval.batch_size // same[0].loaded.examples
            for start in range(0, len(same), width):
                part = same[start : start + width]
                tick()
                try:
                    found = self._measure_together(part)
                except Exception as error:  # scoring them one by one shows whether a client is at fault
                    if is_out_of_memory(error):
                        raise
                    found = [self._measure(client.dataset, client.seed, [0], tick) for client in part]
                for client, totals in zip(part, found, strict=True):
                    client.totals.add(totals)

    @torch.no_grad()
    def _measure_together(self, clients: list[_Small]) -> list[Totals]:
        model = self._model
        first = clients[0]
        found = [Totals() for _ in clients]
        model.reset()
        model.set_training(False)
        buffers = list(model.module.buffers())  # Each client gets copies, since a pass may write them.
        batch, copies = stacked([(client.loaded.batch, buffers) for client in clients])
        with seeded(self._streams, derive(first.seed, 0)):
            seed_all(derive(first.seed, 0), model.device)
            together = Together(self._job, self._task, model, self._metrics, buffers, confusion=True, loss=self._loss)
            together.forward(batch, first.loaded.examples, found, copies)
        return found

    @torch.no_grad()
    def _measure(self, dataset: Any, seed: int, starts: Sequence[int], tick: Tick) -> Totals:
        """The totals of the batches that begin at these `starts`."""
        meter = Meter(self._metrics, confusion=True)
        self._model.reset()
        self._model.set_training(False)
        batches = self._batches(dataset, seed, starts)
        with closing(batches), self._model.buffers_kept(), seeded(self._streams, derive(seed, *starts[:1])):
            for start, batch, why_alone in batches:
                tick()
                seed_all(derive(seed, start), self._model.device)
                try:
                    self._read(batch, meter)
                except RuntimeError as error:
                    if why_alone:
                        raise InputError(f"{why_alone} One by one, they fail too: {error}") from error
                    raise
        return meter.totals()

    def _batches(self, dataset: Any, seed: int, starts: Sequence[int]) -> Generator[tuple[int, Any, str], None, None]:
        """Each batch with its start. From the first that cannot be stacked, examples come alone, with the reason."""
        size = self._job.eval.batch_size

        def load(starts: Sequence[int], size: int) -> Generator[tuple[int, Any], None, None]:
            draws = ((torch.arange(at, min(at + size, len(dataset))), derive(seed, "load", at)) for at in starts)
            with closing(self._loader.load(dataset, draws)) as batches:
                yield from zip(starts, batches, strict=True)

        done = 0
        try:
            with closing(load(starts, size)) as batches:
                for start, batch in batches:
                    yield start, batch, ""
                    done += 1
            return
        except _UNSTACKABLE as error:
            if size == 1 or not self._may_go_one_by_one or isinstance(error, UnskippableError):
                raise
            why_alone = str(error)
        singles = [at for start in starts[done:] for at in range(start, min(start + size, len(dataset)))]
        with closing(load(singles, 1)) as batches:
            for start, batch in batches:
                yield start, batch, why_alone

    def _read(self, batch: Any, meter: Meter) -> None:
        task = self._task
        module = self._model.module
        try:
            with autocast(self._job, self._model.device):
                output, target = task.forward(module, batch.batch)
                meter.add(meter.read(module, output, target, self._loss(output, target, batch.examples)))
        except Exception as error:
            advise(error, self._job)
            raise
