"""A saved run's model, and its clients' own models, loaded again."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from fedloom.aggregation.messages import MESSAGE
from fedloom.algorithm import Server, message_for
from fedloom.errors import InputError, user_code
from fedloom.evaluation.evaluator import chosen_clients
from fedloom.evaluation.metrics import metrics_of
from fedloom.launch.load import load_program
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.model import RECORD, START, needs_broadcast, read_broadcast, read_record, restore_server
from fedloom.master.store.sites import SiteFiles
from fedloom.model.build import (
    MODEL_FILE,
    build_model,
    fingerprint,
    first_difference,
    model_file,
    read_model,
    saved_roles,
)
from fedloom.model.devices import claim_device, configure_torch
from fedloom.model.loader import Loader
from fedloom.model.seeding import derive, draws_kept, seed_all
from fedloom.model.tensors import Tensors, prefixed
from fedloom.plan import Plan
from fedloom.system.files import crc_of, read_sealed
from fedloom.system.state_files import versions
from fedloom.system.text import some_of
from fedloom.task import overrides as replaces
from fedloom.worker.states import SiteStates, site_dir
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.personal import PersonalModels

log = logging.getLogger(__name__)


def job_file_of(run: Path) -> Path:
    """`run` is the folder, or a model file in it."""
    path = (run.parent if run.is_file() else run) / "job.yaml"
    if not path.is_file():
        raise InputError(f"{run} is not a run: it has no job.yaml. Name the folder that the job had as 'out'.")
    return path


class SavedRun:
    """A run's job and task, and its model with the trained weights."""

    def __init__(
        self, run: Path, overrides: Sequence[str] = (), *, runs_model: bool = True, settings: Mapping[str, Any] = {}
    ) -> None:
        """`run` is the folder, or a model file in it. Without `runs_model`, the task is not started.

        `settings` stand in for the folder's job.yaml.
        """
        folder = run.parent if run.is_file() else run
        source = settings or job_file_of(run)
        trained = read_model(run)
        # Nothing is trained here, so the rules under `stop` and the trackers must be no reason to refuse the job.
        program = load_program(source, ["stop=null", "log.trackers=[]", *overrides])
        self.job = program.job
        self.task = program.build_task()
        configure_torch(self.job)
        device = claim_device(self.job.cluster.device if runs_model else "cpu", 0)
        self.model = build_model(self.job, self.task, device)
        self.folder = folder
        self._file = model_file(run)
        self._trained = trained
        self._program = program
        if self.task.frozen_base:
            self._check_base(intended=bool(overrides))
        if runs_model and replaces(self.task, "start"):
            # The run's own copy is the safe one: the run that `init` names may have gone on since.
            start = folder / "checkpoints" / START if self._record else self.job.init
            if start:
                self.model.load_named(read_model(start), str(model_file(start)))
            with user_code("the task's start()"):
                self.task.start(self.model.module)
        self.model.load_named(trained, str(model_file(run)), saved_roles(self.task))
        self.model.module.eval()

    @cached_property
    def _record(self) -> dict[str, Any] | None:
        """What the run recorded of its model. None for a folder without its checkpoints."""
        checkpoints = self.folder / "checkpoints"
        return read_record(checkpoints) if (checkpoints / RECORD).exists() else None

    @cached_property
    def clients(self) -> Mapping[Any, Any]:
        seed_all(self.job.seed)
        return self.task.clients()

    @cached_property
    def keys(self) -> dict[str, Any]:
        """The keys of `clients`, by id."""
        return {str(key): key for key in self.clients}

    @cached_property
    def scored(self) -> Sequence[str]:
        """The clients whose validation data is scored."""
        with contextlib.suppress(InputError):  # a folder without its checkpoints
            roster = {client for site in SiteFiles(self.folder).read()[0] for client in site.ids}
            if roster != self.keys.keys():
                log.warning(
                    "these figures are for the %d clients that the task has here (%s), but the run had %d. For another "
                    "site's, override the task's keys",
                    len(self.keys),
                    some_of(sorted(self.keys)),
                    len(roster),
                )
        return chosen_clients(self.job, self.plan.holdout.others(sorted(self.keys)))

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.job, self._program.algorithm.build(), lambda: self.model.layout)

    @cached_property
    def _personal(self) -> PersonalModels:
        loader = Loader(self.task, self.model.device)
        metrics = metrics_of(self.task)
        context = TrainingContext(self.job, self.task, metrics, self.model, loader, position_by_round=self.plan.private)
        return PersonalModels(context, self.plan.algorithm)

    def become(self, client: str, sites: Path | None = None) -> None:
        """Make `model` the client's own, as it was in the model file's round. `sites` replaces `cluster.site_dir`."""
        personal = self._personal  # made while the model has its initial local tensors
        self.model.reset()
        self.model.load_named(self._trained, str(self._file))
        with user_code(f"making the model of the client {client!r}"):
            stored = self._state(client, sites)
            round = 0
            broadcast: Tensors = {}
            if needs_broadcast(self.plan.algorithm):
                round = self._round
                broadcast, server = self._broadcast
                if self.plan.sends_messages:
                    stored |= self._on_device(prefixed(MESSAGE, message_for(self.plan.algorithm, server, client)))
                self.plan.algorithm.load(self.model, broadcast)
            personal.load(client, round, broadcast, stored, partial(self.training_data, client), lambda: None)
        self.model.module.eval()

    def training_data(self, client: str) -> Any:
        if client not in self.keys:
            raise InputError(f"the model of {client!r} follows from its data, and the task has no such client here")
        key = self.keys[client]
        seed_all(derive(self.job.seed, "data", client))
        return self.clients[key]

    def _on_device(self, tensors: Tensors) -> Tensors:
        return {name: tensor.to(self.model.device) for name, tensor in tensors.items()}

    @cached_property
    def _best_round(self) -> int:
        """The round of a model file other than the final one. After a kill, the checkpoint may know an older best."""
        ending = f"-{crc_of(self._file):08x}"
        rounds = [round for round, path in versions(self.folder / "checkpoints" / "best") if path.stem.endswith(ending)]
        if not rounds:
            raise InputError(
                f"clients' own models are kept for the final and the best model, and {self._file} is neither"
            )
        return rounds[-1]

    @cached_property
    def _progress(self) -> dict[str, Any]:
        """The progress that the newest checkpoint records."""
        try:
            return read_sealed(max(self.folder.glob("checkpoints/round-*/manifest.json")))["progress"]
        except (OSError, ValueError, KeyError, AttributeError):
            raise InputError(
                f"clients' own models need the run's checkpoints, which {self.folder} lacks, or has only damaged"
            ) from None

    @cached_property
    def _round(self) -> int:
        """The round of the model file."""
        return self._progress["round"] if self._file.name == MODEL_FILE else self._best_round

    @cached_property
    def _broadcast(self) -> tuple[Tensors, Server]:
        """The model file's broadcast. If the algorithm has messages, the server is the one that it came from."""
        message = read_broadcast(self.folder / "checkpoints", self._round)
        server = self.plan.server(lambda: self.model, lambda _: self._sizes)
        server.round = self._round + 1
        if self.plan.sends_messages:
            message = restore_server(message, server)
        return self._on_device(message), server

    @cached_property
    def _sizes(self) -> dict[str, int]:
        with draws_kept():
            return {client: len(self.training_data(client)) for client in self.keys}

    def _state(self, client: str, sites: Path | None) -> Tensors:
        if not (self.plan.own_models and self.plan.keeps_client_state):
            return {}
        checkpoints = self.folder / "checkpoints"
        name = self._progress["name"]
        round = self._round
        path = ClientStates(checkpoints / "clients", checkpoints).newest(client, round)
        stored = load_file(path) if path else {}
        if self.plan.state_stays_at_site:
            folder = sites or site_dir(self.job.replace({"out": self.folder}))
            stored = SiteStates(folder, name).read(client, stored)
        if not stored:
            log.warning("the client %r had not trained by round %d, so it has nothing of its own", client, round)
        return self._on_device(stored)

    def _check_base(self, intended: bool) -> None:
        if self._record is None:
            missing = self.folder / "checkpoints" / RECORD
            log.warning("%s cannot be read, so the frozen weights are not checked against the run's", missing)
            return
        recorded = self._record["tensors"]
        ours = fingerprint(self.model, self.task, sends_weights=True)
        found = first_difference(recorded, ours, "in the run", "now") if recorded else None
        if found:
            problem = f"the model is not the one that the run trained on: {found}"
            if not intended:
                raise InputError(f"{problem}. Put the earlier one back, or give its place in the run's job.yaml.")
            log.warning("%s", problem)
