"""The master's own module, built only to start, evaluate and save the model. Every worker's must match it."""

import json
import logging
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from fedloom.algorithm import Algorithm, Server, check_load, has_own_load, replaces, starts_clients_apart
from fedloom.errors import InputError, user_code
from fedloom.evaluation.evaluator import Evaluator
from fedloom.evaluation.further_tests import load_test_data, load_test_sets
from fedloom.master.store import migrate
from fedloom.model.build import (
    build_model,
    fingerprint,
    first_difference,
    layers_digest,
    read_init,
    saved_extras,
    saved_roles,
    warn_of_unsaved,
    with_checksums,
)
from fedloom.model.devices import claim_device
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS, Layout, Role
from fedloom.model.tensors import Tensors, memory_of, prefixed, safetensors_pieces, under
from fedloom.plan import Plan
from fedloom.system.files import crc_of, write_file, write_sealed, writing
from fedloom.system.processes import return_freed_memory
from fedloom.system.state_files import file_name, is_whole, versions
from fedloom.task import Task, overrides

RECORD = "model.json"
START = "start.safetensors"
_BROADCASTS = "broadcasts"
#: In a kept broadcast, if clients' messages follow from them: the prefix of the server's state, and its roster as JSON.
_SERVER_STATE = "server state"
_ROSTER = "server roster"

log = logging.getLogger("fedloom")


def _damaged(path: Path, why: object) -> InputError:
    return InputError(f"{path} is damaged ({why}). Restore it, or start again with --overwrite.")


def read_record(folder: Path) -> dict[str, Any]:
    """What a run's checkpoints say of its starting model. Raises unless the record and that model are whole."""
    try:
        record = migrate.read_model_record(folder / RECORD)
        if record.keys() != {"start_crc", "tensors"}:
            raise ValueError("it has changed")
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise _damaged(folder / RECORD, error) from None
    try:
        if crc_of(folder / START) != record["start_crc"]:
            raise ValueError("it has changed")
    except (OSError, ValueError) as error:
        raise _damaged(folder / START, error) from None
    return record


def needs_broadcast(algorithm: Algorithm) -> bool:
    """Whether a client's own model may need more of the broadcast than the weights."""
    if starts_clients_apart(algorithm):
        return True
    return has_own_load(algorithm) and replaces(algorithm, "personalize") is not None


def read_broadcast(folder: Path, round: int) -> Tensors:
    """What `MasterModel.keep_broadcast` kept."""
    for since, path in versions(folder / _BROADCASTS):
        if since == round and is_whole(path):
            return load_file(path)
    raise InputError(
        f"clients' own models need the algorithm's broadcast after round {round}, and {folder / _BROADCASTS} has no "
        "whole file of it. Restore it. For the final model, running the job again writes it, and trains nothing."
    )


def with_server(broadcast: Tensors, server: Server) -> Tensors:
    """What to keep so that `Algorithm.message` can be asked again. It is smaller than all clients' messages."""
    roster = torch.frombuffer(bytearray(json.dumps(list(server.clients)).encode()), dtype=torch.uint8)
    return broadcast | prefixed(_SERVER_STATE, server.state) | {_ROSTER: roster}


def restore_server(kept: Tensors, server: Server) -> Tensors:
    """The reverse of `with_server`. Gives the broadcast."""
    server.state = under(_SERVER_STATE, kept)
    server.clients = json.loads(bytes(memory_of(kept[_ROSTER])))
    return {name: one for name, one in kept.items() if name != _ROSTER and not name.startswith(f"{_SERVER_STATE}/")}


class MasterModel:
    def __init__(self, plan: Plan, task: Task, folder: Path) -> None:
        job = plan.job
        self._job = job
        self._task = task
        self._sends_weights = plan.algorithm.sends_weights
        self._folder = folder
        self._start_file = folder / START
        self._lock = threading.Lock()
        self._model: FlatModel | None = None
        self._layout: Layout | None = None
        self._fingerprint: dict[str, str] = {}
        self._recorded = False
        self._start_crc = 0
        #: A digest of the module's layers. It is empty until the module has been built.
        self.layers_digest = ""
        #: What a worker is sent once, to turn its own `model()` into the job's starting model.
        self.start: Tensors = {}
        with user_code("the task's test_data()"):
            on_master = job.eval.every and "test" in plan.scored_sections and not job.tests_on_workers()
            self._test_data = load_test_data(job, task) if on_master else None
        with user_code("the task's test_sets()"):
            self._test_sets = load_test_sets(job, task) if on_master and overrides(task, "test_sets") else {}
        self.evaluates = self._test_data is not None or bool(self._test_sets)
        if job.eval.every and not plan.scored_sections:
            log.warning(
                "this run will have no test figures, since under client-level privacy with secure sums the sites give "
                "none. Give the master test data of its own, and set eval.where: master"
            )

    @cached_property
    def device(self) -> torch.device:
        """If the master needs a GPU, it takes the last one, since workers take them from the first on."""
        cluster = self._job.cluster
        has_use = self.evaluates or cluster.transport == "nccl"
        lacks_cuda = has_use and cluster.device.startswith("cuda") and not torch.cuda.is_available()
        if not has_use or lacks_cuda:  # a job's device may be meant for the workers' hosts alone
            return torch.device("cpu")
        return claim_device(cluster.device, -1)

    @property
    def start_digest(self) -> str:
        return f"{self._start_crc:08x}"

    def begin(self) -> None:
        """Make a new run's starting model. Writes nothing."""
        if self._job.init:
            self.start = read_init(self._job.init)
        if self._sends_weights:
            roles: list[Role] = ["local"]
            if not self._task.frozen_base:
                roles.append("frozen")
            if overrides(self._task, "start"):  # the task's start() must see the starting weights on every worker
                roles += SEGMENTS
            start = self.get().named(*roles)
            self.start = {name: tensor.to("cpu", copy=True) for name, tensor in start.items()}
        elif self.evaluates:
            self.get()

    def store(self) -> None:
        self._start_crc = write_file(self._start_file, safetensors_pieces(self.start))
        self.start = load_file(self._start_file)
        self._write_record()

    def _write_record(self) -> None:
        write_sealed(self._folder / RECORD, {"start_crc": self._start_crc, "tensors": self._fingerprint})
        self._recorded = True

    def restore(self) -> None:
        record = read_record(self._folder)
        self._fingerprint = record["tensors"]
        self._start_crc = record["start_crc"]
        self.start = load_file(self._start_file)
        self._recorded = True
        if self._sends_weights or self.evaluates:
            self.get()

    def verify(self, theirs: Mapping[str, str], they: str) -> None:
        """Compare a fingerprint with the run's, and add to the run's whatever that does not have yet."""
        with self._lock:
            found = self._difference_from(theirs, "on the master", they)
            if found:
                raise InputError(f"the models differ: {found}. Give every process the same task and task keys.")
            # The longer text is the one that has a checksum too.
            merged = {name: max(text, self._fingerprint.get(name, ""), key=len) for name, text in theirs.items()}
            if merged != self._fingerprint:
                self._fingerprint = merged
                if self._recorded:
                    self._write_record()

    def _difference_from(self, theirs: Mapping[str, str], we: str, they: str) -> str | None:
        return first_difference(self._fingerprint, theirs, we, they) if self._fingerprint else None

    def get(self) -> FlatModel:
        if self._model is None:
            self._model = self._build()
            self._layout = self._model.layout
        return self._model

    def _build(self) -> FlatModel:
        job = self._job
        task = self._task
        outline = self._sends_weights and not self.evaluates
        device = self.device if self.evaluates else torch.device("cpu")
        model = build_model(job, task, device, outline)
        self.layers_digest = layers_digest(model.module)
        warn_of_unsaved(saved_extras(model, task))
        ours = fingerprint(model, task, self._sends_weights)
        if found := self._difference_from(ours, "in the run", "now"):
            raise InputError(f"the task's model has changed: {found}. Undo that, or pass --overwrite.")
        self.verify(ours, "now")

        # Once it is stored, `start` no longer has the weights that travel in each round.
        from_init = job.init and not (self._recorded and self._sends_weights)
        needed: tuple[Role, ...] = ("parameters",) if from_init else ()
        if from_init and task.frozen_base:
            self._refuse_another_base(model)
        model.load_named(self.start, f"init ({job.init})", needed)
        if self.evaluates:
            with user_code("the task's start()"):
                task.start(model.module)
            model.settle()
        return model

    def _refuse_another_base(self, model: FlatModel) -> None:
        """A frozen base is neither sent nor saved, so one in `init` must be the task's own."""
        entries = [entry for entry in model.layout.entries["frozen"] if entry.name in self.start]
        claimed = with_checksums(model, {entry.name: self.start[entry.name].to(entry.dtype) for entry in entries})
        if found := first_difference(self._fingerprint, claimed, "in the task", "in init"):
            raise InputError(f"init holds another frozen base: {found}. Have the task load that base itself.")
        self.verify(claimed, "in init")

    def layout(self) -> Layout:
        return self._layout or self.get().layout

    def release_memory(self) -> None:
        if not self.evaluates:
            self._model = None
        return_freed_memory()  # the module's own tensors were freed when it was made flat, and glibc keeps such blocks

    def evaluator(self) -> Evaluator:
        evaluator = Evaluator(self._job, self._task, self.get())
        evaluator.test_data = self._test_data
        evaluator.test_sets = self._test_sets
        return evaluator

    def load(self, algorithm: Algorithm, message: Tensors) -> None:
        """Become the model that a broadcast stands for."""
        model = self.get()
        message = {name: tensor.to(model.device) for name, tensor in message.items()}
        check_load(algorithm, model, message)
        algorithm.load(model, message)

    def keep_broadcast(self, algorithm: Algorithm, message: Tensors, round: int) -> None:
        """Keep the broadcast of the model that has just been saved, and drop all others but the best models'."""
        if not needs_broadcast(algorithm):
            return
        folder = self._folder / _BROADCASTS
        with writing(folder):
            folder.mkdir(exist_ok=True)
            crc = write_file(folder / "draft", safetensors_pieces(message))
            kept = (folder / "draft").rename(folder / file_name(round, crc))
            best = {since for since, _ in versions(self._folder / "best")}
            for since, path in versions(folder):
                if path != kept and (since == round or since not in best):
                    path.unlink()

    def save(self, path: Path) -> None:
        model = self.get()
        extras = {name: value for name, value in saved_extras(model, self._task).items() if torch.is_tensor(value)}
        write_file(path, safetensors_pieces(model.named(*saved_roles(self._task)) | extras))
