"""A saved run's model: loading it, scoring it for `fedloom eval`, and writing it out for `fedloom export`."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from fedloom.aggregation.messages import MESSAGE
from fedloom.algorithm import Server, message_for
from fedloom.errors import InputError, user_code
from fedloom.evaluation.evaluator import Evaluator, Scores, chosen_clients
from fedloom.evaluation.further_tests import clients_test_data, holdout_data
from fedloom.evaluation.metrics import metrics_of
from fedloom.evaluation.sections import write_section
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
    warn_of_unsaved,
)
from fedloom.model.devices import autocast, claim_device, configure_torch
from fedloom.model.load_check import Unsaved
from fedloom.model.loader import Loader
from fedloom.model.seeding import derive, draws_kept, seed_all
from fedloom.model.tensors import Tensors, prefixed
from fedloom.plan import Plan
from fedloom.system.files import crc_of, read_sealed
from fedloom.system.state_files import versions
from fedloom.system.text import some_of
from fedloom.task import is_built_in
from fedloom.task import overrides as replaces
from fedloom.tasks.description import describe
from fedloom.tasks.llm.own import save_own
from fedloom.worker.states import SiteStates, site_dir
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.personal import PersonalModels

log = logging.getLogger(__name__)


@runtime_checkable
class Generates(Protocol):
    """A task with metrics too slow for every round."""

    def generation_metrics(self, model: nn.Module, batch_size: int) -> dict[str, float]: ...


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


def evaluate(run: Path, overrides: list[str]) -> dict[str, Any]:
    return score(SavedRun(run, overrides))


def _validate(saved: SavedRun, evaluator: Evaluator, prepare: Callable[[str], None] = lambda _: None) -> Scores:
    scores = Scores()
    if replaces(saved.task, "validation_data"):
        for client in saved.scored:
            prepare(client)
            scores.add(evaluator.validate(client, saved.keys[client]))
    return scores


def _score_global_model(saved: SavedRun, evaluator: Evaluator) -> dict[str, Scores]:
    found = (
        {"validation": _validate(saved, evaluator)} if evaluator.test_data is None else {"test": evaluator.test_all()}
    )
    found["tests"] = evaluator.test_all(named=True)
    found["holdout"] = Scores()
    for client in saved.plan.holdout.among(sorted(saved.keys)) if saved.plan.holdout.names else []:
        parts = holdout_data(saved.job, saved.task, client, saved.keys[client], partial(saved.training_data, client))
        found["holdout"].add(evaluator.score_client("holdout", client, parts))
    return found


def _score_own_models(saved: SavedRun, evaluator: Evaluator) -> dict[str, Scores]:
    found = {"personal": _validate(saved, evaluator, saved.become), "personal_test": Scores()}
    test_data = clients_test_data(saved.job, saved.task, saved.keys)
    for client in filter(test_data.__contains__, saved.scored):
        saved.become(client)
        found["personal_test"].add(evaluator.score_client("test", client, test_data[client]()))
    return found


def score(saved: SavedRun) -> dict[str, Any]:
    """The task's metrics on its test data or, if it has none, on validation data; and the other sections of a line."""
    job = saved.job
    task = saved.task
    evaluator = Evaluator(job, task, saved.model)
    # The global model's scores come first. Under client.local it is not a whole model, and has none.
    found: dict[str, Scores] = {}
    generated = {}
    values: dict[str, Any] = {}
    curves: dict[str, Any] = {}
    with user_code("evaluating"):
        if saved.model.layout.is_whole:
            found = _score_global_model(saved, evaluator)
            if isinstance(task, Generates) and next(iter(found.values())).totals.count:
                with torch.no_grad(), autocast(job, saved.model.device):
                    generated = task.generation_metrics(saved.model.module, job.eval.batch_size)
        if saved.plan.personal:
            found |= _score_own_models(saved, evaluator)
        for section, scores in found.items():
            curves |= write_section(values, section, scores.totals, metrics_of(task))
    if not values:
        raise InputError("the task has no test data and no validation data. Add some, as in task.test=PATH.")
    first = next(section for section in found if section in values)
    values[first] |= generated
    if found[first].by_client:
        values["per_client"] = found[first].by_client
    return values | ({"curves": curves} if curves else {})


@runtime_checkable
class SavesPretrained(Protocol):
    """A task whose models have a format of their own."""

    def save_pretrained(self, model: nn.Module, folder: Path, merge: bool) -> None: ...


def _become_for_export(saved: SavedRun, client: str, sites: Path | None) -> None:
    algorithm = saved.plan.algorithm
    # A layer may note anything as it runs.
    if is_built_in(type(algorithm).personalize) or saved.plan.own_models_need_data:
        saved.become(client, sites)
        return
    before = Unsaved(saved.model)
    saved.become(client, sites)
    after = Unsaved(saved.model)
    lost = after.attributes_since(before) + (after.frozen_since(before) if saved.task.frozen_base else [])
    if lost:
        raise InputError(
            f"the algorithm's personalize() changes {some_of(lost)} of the model, which an export may lack, so it "
            "would not be the model that was scored. Have it change only trainable parameters and buffers."
        )


def export(run: Path, folder: Path, merge: bool, client: str | None = None, sites: Path | None = None) -> None:
    """Write the global model, or a client's own, in the task's format or else as its whole `state_dict`."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Name a new or an empty folder.")
    saved = SavedRun(run, runs_model=False)
    if client is not None:
        if not any(client in site.ids for site in SiteFiles(saved.folder).read()[0]):
            raise InputError(f"--client: the run has no client {client!r}. Its clients.json names those that trained.")
        if not saved.plan.personal:
            log.warning("in this run, every client has the global model")
        if saved.plan.own_models_need_data:
            saved = SavedRun(run)
        _become_for_export(saved, client, sites)
        saved.model.module.cpu()
    elif sites:
        raise InputError("--site-dir is where a client's own model lies. Add --client ID, or remove it.")
    elif not saved.model.layout.is_whole:
        log.warning("the tensors of client.local are untrained in the global model. For a whole one, add --client ID")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Files appear once all are written, so a full disk leaves no half model to be loaded.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as staging:
            _write(saved, Path(staging), merge)
            if client is not None or saved.model.layout.is_whole:
                describe(saved.task, Path(staging))
            for file in Path(staging).iterdir():
                file.rename(folder / file.name)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder} cannot be written: {error}. Name another folder.") from None


def _write(saved: SavedRun, folder: Path, merge: bool) -> None:
    for parameter in saved.model.parameters:
        parameter.data = parameter.data.clone()  # Views of one buffer would pass for tied weights.
    if isinstance(saved.task, SavesPretrained):
        saved.task.save_pretrained(saved.model.module, folder, merge)
        return
    # Tied tensors go under each of their names, so that load_state_dict takes the file as it is.
    state = save_own(saved.task, saved.model.module, folder, merge).state_dict()
    warn_of_unsaved(state)
    tensors = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in state.items()
        if torch.is_tensor(tensor)
    }
    save_file(tensors, folder / MODEL_FILE)
