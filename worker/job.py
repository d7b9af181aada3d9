"""The job that a worker serves: the master's settings, with the worker's own task and clients."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from fedloom import algorithms
from fedloom.algorithm import Algorithm
from fedloom.analysis import Analysis, start_analysis
from fedloom.config.components import Component, load_component
from fedloom.config.job import WORKER_KEYS, Job, Named
from fedloom.config.jobfile import flatten, load_job
from fedloom.config.protections import check_protections
from fedloom.dpsgd.persons import Persons, Register, unit_of
from fedloom.errors import FedloomError, InputError, user_code
from fedloom.evaluation.further_tests import clients_test_data, holdout_data
from fedloom.evaluation.metrics import metrics_of
from fedloom.model.devices import configure_torch
from fedloom.model.loader import size_of
from fedloom.model.seeding import derive, seed_all
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.refusals.check import check_job
from fedloom.transport.wire import MAX_CLIENTS, MAX_ID_LENGTH, probed

_RISKS = {"gloo": "opens a port here", "nccl": "is not encrypted", "rpc": "runs any code that it is sent"}

log = logging.getLogger("fedloom")


def _agreed_algorithm(own: Component[Algorithm], wanted: Named) -> Component[Algorithm]:
    """The master names a built-in algorithm, or a class that this worker's own job must name too."""
    if wanted.name in algorithms.BUILT_IN:
        return load_component("algorithm", wanted, Algorithm, algorithms.BUILT_IN, lambda _: Path.cwd())
    if own.portable()["name"] != wanted.name:
        raise InputError(
            f"the master runs the algorithm {wanted.name.lstrip(':')!r}, and a worker imports only what its own job "
            "names. Set 'algorithm' here to the same class."
        )
    without_paths = {key: value for key, value in wanted.options.items() if key not in own.path_keys}
    return replace(own, options=own.options | without_paths)


def agreed_job(own: Program, settings: str) -> Job:
    """The master's job with this worker's own keys. Refuses one that protects less than the worker's own job asks."""
    theirs = json.loads(settings)
    cluster = theirs["cluster"] | {key: own.job.plain()["cluster"][key] for key in WORKER_KEYS}
    job: Job = load_job(theirs | {"task": own.task.plain(), "cluster": cluster}).job
    check_transport(own, job.cluster.transport)
    check_protections(own.job, job)
    return job


def _agreed_program(own: Program, settings: str) -> Program:
    job = agreed_job(own, settings)
    program = Program(job, own.task, _agreed_algorithm(own.algorithm, job.algorithm))
    _report_overruled(own, program)
    return program


def check_transport(own: Program, transport: str) -> None:
    """A worker takes grpc, or the transport that its own job names. It takes gloo too, unless its job names grpc."""
    named = own.job.cluster.transport
    if transport in (named, "grpc") or (transport == "gloo" and named != "grpc"):
        return
    why = _RISKS.get(transport, "is unknown")
    raise InputError(
        f"the master asks for the transport {transport:.20}, which is less safe than this worker's {named}: it {why}. "
        f"Set cluster.transport={named} on the master, or accept the other by naming it here."
    )


def check_link(own: Program, admit: pb.Admit) -> None:
    """Tensors travel in the clear only if this worker's own job says so."""
    check_transport(own, admit.transport)
    cluster = own.job.cluster
    if admit.in_the_clear and cluster.encrypt and cluster.transport not in ("nccl", "rpc"):
        raise InputError(
            "the master has cluster.encrypt: false, so tensors would travel in the clear. "
            "Remove it there, or accept that by setting it here too."
        )


def _report_overruled(own: Program, agreed: Program) -> None:
    """The master decides all but the task and the connection. Say so where the worker was told otherwise."""
    ours, theirs = (flatten(one.job.plain() | {"algorithm": one.algorithm.portable()}) for one in (own, agreed))
    for key in own.overridden:
        if key in ("out", "cluster.transport"):
            continue
        under = [name for name in ours | theirs if f"{name}.".startswith(f"{key}.")]
        if any(ours.get(name) != theirs.get(name) for name in under):
            log.warning("%s has no effect on a worker's command line, since the master decides it", key)


def _index_clients(clients: Any) -> tuple[list[str], dict[str, Any]]:
    """The sorted ids. Also, by id, each of the task's keys that is not text."""
    if not isinstance(clients, Mapping):
        raise InputError(f"the task's clients() gave a {type(clients).__name__}. Return a mapping of id to Dataset.")
    if not 0 < len(clients) <= MAX_CLIENTS:
        raise InputError(f"the task has {len(clients):,} clients. It needs at least one, and at most {MAX_CLIENTS:,}.")
    keys = {str(key): key for key in clients if type(key) is not str}
    ids = sorted(map(str, clients))
    if keys and len(set(ids)) != len(ids):
        raise InputError("two of the task's clients have ids that read the same as text. Use strings.")
    for client in ids:
        if not 0 < len(client) <= MAX_ID_LENGTH or not (client.isascii() or _is_utf8(client)):
            raise InputError(f"the client id {client!r:.80} must be 1 to {MAX_ID_LENGTH} characters of valid Unicode")
    return ids, keys


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


class Workload:
    """The agreed job, with its task, its algorithm and its clients. It builds no model."""

    def __init__(
        self, own: Program, settings: str, index: int, run: str = "", analysis: Analysis | None = None
    ) -> None:
        """`own` is from the worker's job file. `settings` are the master's, and `run` is its name for the run."""
        self.run = run
        program = _agreed_program(own, settings)
        job = program.job
        self.job = job
        configure_torch(job)
        self.task = program.build_task(index)
        if analysis:
            start_analysis(analysis, self.task)
        with user_code("the task's clients()"):
            self.metrics = metrics_of(self.task)
            seed_all(job.seed)
            self._clients = self.task.clients()
            self.ids, self._keys = _index_clients(self._clients)
            #: What a client's size counts, as a ledger names it. Empty for examples.
            self.unit = unit_of(job)
            self._owners = self._find_persons() if self.unit else {}
            self.sizes = self._probe_sizes()
        self.algorithm = program.algorithm.build(index)
        self.code = program.code_digests()
        check_job(job, self.algorithm, self.task)  # the master has not seen this worker's task or its cluster keys

    def _find_persons(self) -> dict[tuple[Any, str], Tensor]:
        """Each example's person, by the client's key and the use of its data."""
        register = Register(self.task)
        owners = {}
        for client in self.ids:
            for use, read in (("training", self._training_rows), ("validation", self._validation_rows)):
                if (rows := read(client)) is not None:
                    owners[self.key(client), use] = register.owners(rows, client, use)
        return owners

    def rename_clients(self, ids: Mapping[str, str]) -> None:
        """`ids` has each client's present id under its new one."""
        self._keys = {new: self.key(present) for new, present in ids.items()}
        self.ids = sorted(self._keys)
        with user_code("the task's clients()"):
            if self.unit:  # data that is made on demand follows from the client's id
                self._owners = self._find_persons()
            self.sizes = self._probe_sizes()

    def _probe_sizes(self) -> list[int]:
        """The sizes of a few clients, by which the master tells a replica from a site with other data."""
        return [self._probe(self.ids[place]) for place in probed(len(self.ids))]

    def _probe(self, client: str) -> int:
        """The client's size, or -1 if it raises in a job that skips such clients."""
        try:
            return len(self.data(client))
        except Exception:
            if self.job.round.on_error == "skip":
                return -1
            raise

    def key(self, client: str) -> Any:
        """The client's key in the task's `clients()`."""
        return self._keys.get(client, client)

    def data(self, client: str) -> Any:
        """The client's training data. With persons as the unit, it is a `Persons`."""
        return self._in_units(self._training_rows(client), client, "training")

    def validation_data(self, client: str) -> Any:
        """The client's held-out data, in the same form, or None."""
        return self._in_units(self._validation_rows(client), client, "validation")

    def holdout_data(self, client: str) -> list[Any]:
        """The data sets on which a client of `eval.holdout` is scored."""
        return holdout_data(self.job, self.task, client, self.key(client), partial(self._training_rows, client))

    @cached_property
    def _own_test_data(self) -> dict[str, Callable[[], list[Any]]]:
        try:
            with user_code("the task's test_data()"):
                return clients_test_data(self.job, self.task, [str(self.key(client)) for client in self.ids])
        except FedloomError as error:
            if self.job.tests_on_workers():
                raise
            # A job may have its test data on the master's host alone.
            log.warning("there will be no personal_test, since this worker cannot read the test data: %s", error)
            return {}

    @property
    def has_own_test_data(self) -> bool:
        return bool(self._own_test_data)

    def own_test_data(self, client: str) -> list[Any]:
        """The data sets on which the client's own model is tested."""
        read = self._own_test_data.get(str(self.key(client)))
        return read() if read else []

    def _in_units(self, rows: Any, client: str, use: str) -> Any:
        if rows is None or not self.unit:
            return rows
        owners = self._owners.get((self.key(client), use))
        if owners is None or len(owners) != len(rows):
            raise InputError(f"the {use} data of the client {client!r} has changed its size. Give the same each time.")
        return Persons(rows, owners)

    def _validation_rows(self, client: str) -> Any:
        seed_all(derive(self.job.seed, "data", client))
        dataset = self.task.validation_data(self.key(client))
        if dataset is not None:
            size_of(dataset, "validation_data()")
        return dataset

    def _training_rows(self, client: str) -> Any:
        if type(self._clients) is not dict:  # it may make the data now, which must come out the same each time
            seed_all(derive(self.job.seed, "data", client))
        dataset = self._clients[self.key(client)]
        size_of(dataset, f"the data of the client {client!r}")
        return dataset
