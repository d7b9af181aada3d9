"""A run's state: opened fresh or from a checkpoint, and saved again."""

import contextlib
import json
import logging
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.aggregation.combination import build_pipeline, check_model
from fedloom.algorithm import ClientResult, Server
from fedloom.config import yamlfile
from fedloom.config.code import code_checksum, edited_files
from fedloom.config.job import FREE_KEYS, Job
from fedloom.config.jobfile import flatten
from fedloom.config.training import Weighting
from fedloom.errors import InputError, user_code
from fedloom.evaluation import history
from fedloom.evaluation.direction import say_guess
from fedloom.evaluation.history import Line, read_history
from fedloom.evaluation.metrics import metrics_of
from fedloom.evaluation.stopping import Monitor, check_settings
from fedloom.master.clock import Clock
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.membership import Roster
from fedloom.master.sizes import Sizes
from fedloom.master.store.arrivals import check_replay
from fedloom.master.store.best import BestModel
from fedloom.master.store.checkpoints import Checkpoints, Progress
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.folder import RunFolder
from fedloom.master.store.fork import Fork, check_apart
from fedloom.master.store.model import MasterModel
from fedloom.master.store.spent import Spent
from fedloom.model.build import model_file
from fedloom.model.devices import configure_torch
from fedloom.model.layout import SEGMENTS
from fedloom.model.seeding import derive, draws_kept, seed_all
from fedloom.model.tensors import Tensors, under
from fedloom.privacy.covered import keep_covered
from fedloom.program import Program
from fedloom.system.files import crc_of, write_file
from fedloom.system.results import note_results
from fedloom.system.state_folder import privacy_folder
from fedloom.system.text import strict

_MAX_SIZES = 10_000  # of clients, for reports: a sample is enough, and memory stays flat

log = logging.getLogger("fedloom")


class Run:
    def __init__(
        self, program: Program, overwrite: bool, dispatcher: Dispatcher, cleanup: ExitStack, launched: bool = False
    ) -> None:
        """Checks all that it can before it changes a stored run. `launched` workers share the master's folders."""
        job = program.job
        check_settings(job)
        check_replay(job)
        check_apart(job)
        configure_torch(job)
        self.task = program.build_task()
        with user_code("the task's metrics()"):
            self.metrics = metrics_of(self.task)
        if job.init and job.init.is_relative_to(job.out) and overwrite:
            raise InputError("--overwrite would delete the model that 'init' names. Choose another 'out'.")

        folder = self.folder = RunFolder(job.out, overwrite)
        cleanup.callback(folder.close)
        self.states = ClientStates(folder.checkpoints / "clients", folder.scratch)
        self.checkpoints = Checkpoints(folder.checkpoints, self.states, job.checkpoint, folder.check)
        cleanup.callback(self.checkpoints.close)
        files = file_checksums(program)
        stored = None if overwrite else self._find_stored(program, files)
        fork = open_fork(program, files) if job.fork and not stored else None
        job = self.job = settle(job, fork.progress if fork else stored)
        self.program = replace(program, job=job)

        algorithm = program.algorithm.build()
        self.model = MasterModel(job, self.task, algorithm.sends_weights, folder.checkpoints)
        self.pipeline = build_pipeline(job, algorithm, self.model.layout)
        self.roster = Roster(folder.path)
        if self.pipeline.private:
            self.roster.files.hides_sizes = True
            dispatcher.names_clients = False
            log.info("with client-level privacy, no figure of the clients or of their data is recorded")
        sizes = Sizes(self.roster, job, self.pipeline.private, dispatcher)
        self.server = Server(job, draws_kept()(self.model.get), self.model.layout, sizes.of_round)
        # Privacy can allow it the sizes, since a synchronous round's model does not depend on its time.
        self.clock = Clock(job, Sizes(self.roster, job, False, dispatcher).of_round) if job.simulate else None
        #: Gives the driver's own files that a checkpoint taken now must flush to disk.
        self.also_needed: Callable[[], list[Path]] = list
        self.monitor = Monitor(job, self.pipeline.private)
        self._best = BestModel(folder.best, folder.checkpoints / "best")
        _check_schedules(job, fork.progress if fork else stored)
        _check_privacy_rounds(job)
        self._spent = Spent(job, self.pipeline.aggregator, resumes=bool(stored)) if job.privacy else None
        if stored and launched and job.protects_examples() and folder.site_privacy.exists():
            privacy_folder(folder.site_privacy)  # its workers would refuse only after the run had changed
        if fork:
            stored = self._begin_fork(fork, files)
        if (weighting := self.pipeline.weighting).metric and not weighting.mode:
            say_guess(weighting.metric, "server.weighting.mode")
        if stored:
            self.progress = replace(stored, job=job.plain(), files=stored.files | files)
            self._resume(stored)
            dispatcher.give_up_on(stored.gone)
        else:
            unfinished = {"round": 0} if job.eval.every else None
            self.progress = Progress(0, unfinished, None, job.plain(), files, history_crc=0, trained=False)
            self.progress.name = folder.run_name()
            self.progress.clip_weighs_alike = True
            self._begin(overwrite)
        self._sizes_written = 0
        if job.client.local and job.eval.every:
            log.info("with client.local, the global model is not whole, so only clients' own models are scored")
        self.model.release_memory()
        write_file(folder.job, [yamlfile.dump(job.plain()).encode()])

    def _find_stored(self, program: Program, files: dict[str, int]) -> Progress | None:
        stored, finished = self.checkpoints.find(), self.folder.model.exists()
        if stored is None:
            if finished:
                raise InputError(f"{self.folder.path} holds a model but no checkpoint. Pass --overwrite to replace it.")
            if any(line["round"] for line in read_history(self.folder.metrics)):
                log.warning("the run in %s has no checkpoint, so it starts again", self.folder.path)
            return None
        if not (stored.round and stored.trained) and not finished:
            return None  # nothing was trained, so the job may still be mended in any way
        job = settle(program.job, stored)
        if found := changes(stored, program, job, files):
            raise InputError(
                f"cannot resume the run in {self.folder.path}: {'; '.join(found)}. "
                "Undo that, choose another 'out', or start again with --overwrite."
            )
        if job.rounds < stored.round:
            raise InputError(
                f"rounds is {job.rounds}, but the run in {self.folder.path} has done {stored.round}. "
                "Raise it, choose another 'out', or start again with --overwrite."
            )
        warn_of_edits(stored, files)
        return stored

    def _begin(self, overwrite: bool) -> None:
        self.model.begin()
        seed_all(derive(self.job.seed, "server", 0))
        with user_code("the algorithm's start()"):
            check_model(self.pipeline, self.server.model)
            self.pipeline.algorithm.start(self.server)
            self.server._separate()
        self.folder.clear(keep_privacy=not overwrite, name=self.progress.name)
        if overwrite and self.job.protects_examples():  # sites count privacy.epsilon under the run's name
            self.progress.name = self.folder.new_name()
        self.model.store()
        write_file(self.folder.metrics, [])
        self._open_aggregator()
        if self._spent:
            self._spent.begin()

    def _open_aggregator(self) -> None:
        self.pipeline.aggregator.open(self.folder.path, self.folder.scratch, self.progress.round, self.server.state)

    def _begin_fork(self, fork: Fork, files: dict[str, int]) -> Progress | None:
        """The checkpoint comes last. So a fork that is refused or cut short is made anew by the next attempt."""
        folder, server, job = self.folder, self.server, self.job
        folder.clear(keep_privacy=False, name=folder.run_name())
        copied = fork.copy_files(job, self.pipeline, name := folder.new_name())
        self.model.restore()
        tensors = fork.tensors(job)
        if fork.changes_algorithm:  # it starts on the checkpoint's model, and adds its own state to that
            self.model.get().load({role: tensors[key] for role in SEGMENTS if (key := f"state/{role}") in tensors})
            seed_all(derive(job.seed, "server", 0))
            with user_code("the algorithm's start()"):
                self.pipeline.algorithm.start(server)
                server._separate()
            tensors = server.snapshot() | tensors
        with user_code("the algorithm's uploads()"):
            check_model(self.pipeline, server.model)
        self.states.roll_back(fork.round, fork.digest)
        if self._spent:
            self._spent.begin()
        self.checkpoints.save(self._to_store(fork.announce(job, files, name)), tensors, copied, wait=True)
        return self.checkpoints.find()

    def _resume(self, stored: Progress) -> None:
        self.model.restore()
        with user_code("the algorithm's uploads()"):
            check_model(self.pipeline, self.server.model)
        if stored.round:
            self.roster.restore(stored.round, stored.roster_changes)
        job = self.job
        if job.server.clip and not job.server.weighting and not stored.clip_weighs_alike:
            self.pipeline.weighting = Weighting(name=self.pipeline.algorithm.weighting)
            if job.server.aggregate.name == "mean" and self.pipeline.weighting.name != "uniform":
                log.warning("this run goes on weighing clients by the examples that they claim. A fork of it would not")
        self.server.restore(self.checkpoints.roll_back(stored))
        self._open_aggregator()
        self._resume_history(stored)
        if stored.history_crc is None:  # format 1
            self._adopt_best()
            with contextlib.suppress(OSError, ValueError, TypeError):
                self.progress.client_sizes = dict(json.loads(self.folder.clients.read_bytes()))
        else:
            self._best.roll_back(stored.best)
        self.folder.summary.unlink(missing_ok=True)
        self.folder.checksums.unlink(missing_ok=True)
        chosen_by = (self.job.stop.metric, self.job.stop.mode)
        if self.folder.best.exists() and (stored.job["stop"]["metric"], stored.job["stop"]["mode"]) != chosen_by:
            log.warning("%s stays the choice of the old stop.metric, until a new round is best", self.folder.best)
        log.info("resuming %s after round %d", self.folder.path, stored.round)

    def _adopt_best(self) -> None:
        """Format 1 chose its best model by simpler rules, so its file may not be of the round that is best now."""
        round = self.monitor.best_round
        chosen = self.monitor.best_round_in_format_1(read_history(self.folder.metrics))
        if chosen == round or round is None:
            self.progress.best = self._best.adopt(round or 0)
        elif self.folder.best.exists():
            kept = self.folder.best.rename(self.folder.path / "former-best.safetensors")
            log.warning("the best round is %s, so the earlier choice is now %s. It has no successor yet", round, kept)

    def _resume_history(self, stored: Progress) -> None:
        """The rules under `stop` go on from the checkpoint. Only if they have changed do they read the lines again."""
        path, last = self.folder.metrics, stored.round - (stored.unfinished is not None)
        self.progress.history_crc, whole = history.roll_back(path, last, stored.history_crc)
        if not self.monitor.restore(stored.monitor):
            if not whole and (self.job.stop.patience or self.folder.best.exists()):
                raise InputError(
                    f"{path} has lost or changed lines, and the rules under 'stop' need them here. Restore it, undo "
                    "any change under 'stop', or delete best.safetensors and remove stop.patience."
                )
            for line in read_history(path):
                self.monitor.watch(line)
            self.progress.monitor = self.monitor.snapshot()
        if any(stored.job["eval"].get(key) != self.progress.job["eval"][key] for key in ("clients", "finetune")):
            self.monitor.start_afresh(stored.round + 1, "the settings under 'eval' have changed")
            self.progress.monitor = self.monitor.snapshot()
        if not whole:
            log.warning("%s has lost or changed some of its first %d rounds; the model is not affected", path, last)

    def recount(self, clients_left: bool) -> None:
        """Let the algorithm mend what it sums up of the clients' states."""
        states = ((client, under("algorithm", state)) for client, state in self.states.read(self.server.clients))
        with user_code("the algorithm"):
            self.pipeline.algorithm._recount(
                self.server, None if self.pipeline.state_at == "site" else states, clients_left
            )

    def commit(self, round: int, states: Mapping[str, Path], line: Line) -> None:
        """Make the round count: the server has stepped, and these are its clients' new states.

        It survives a crash from the next checkpoint on. Until its evaluation is recorded, its line is `unfinished`.
        """
        self.server._separate()
        self.folder.check()
        best = self._best.needed(self.checkpoints.rounds) if self.pipeline.own_models else []
        self.states.commit(round, states, [*self.checkpoints.rounds, *best])
        if self.pipeline.private:
            keep_covered(line)
        self.progress.round, self.progress.unfinished = round, line
        self.progress.simulated_seconds = line.get("simulated_seconds", 0.0) if self.clock else 0.0
        self.folder.model.unlink(missing_ok=True)  # of the round at which the run had finished before

    def record(self, line: Line) -> None:
        """Leaves the line as it was recorded, which is how anyone may be shown it."""
        self.folder.check()
        if self._spent:
            self._spent.note(line["epsilon"])
            line |= self._spent.figures()
        if self.pipeline.private:
            keep_covered(line)
        self.progress.history_crc = history.append(self.folder.metrics, line, self.progress.history_crc or 0)
        self.progress.unfinished, self.progress.monitor = None, self.monitor.snapshot()

    def save_best(self, message: Tensors) -> None:
        self.folder.check()
        write = partial(self.save_model, message)
        self.progress.best = self._best.save(self.progress.round, write, self.checkpoints.rounds)

    def load_model(self, message: Tensors) -> None:
        """Make the master's own module the model that a broadcast stands for."""
        self.model.load(self.pipeline.algorithm, message)

    def save_model(self, message: Tensors, path: Path) -> None:
        with user_code("the algorithm's load()"):
            self.load_model(message)
        self.folder.check()
        self.model.save(path)
        self.model.keep_broadcast(self.pipeline.algorithm, message, self.progress.round)
        self.model.release_memory()

    def note_sizes(self, clients: Iterable[ClientResult]) -> None:
        if self.pipeline.private:
            return
        for client in clients:
            if len(self.progress.client_sizes) < _MAX_SIZES:
                self.progress.client_sizes[client.id] = client.examples

    def checkpoint(self, gone: Collection[str], wait: bool = False) -> None:
        self.folder.check()
        progress = self.progress
        progress.gone, progress.roster_changes = sorted(gone), self.roster.changes
        needed = [self.folder.metrics, *self.also_needed()]
        self.checkpoints.save(self._to_store(progress), self.server.snapshot(), needed, wait)
        if not self.pipeline.private and (wait or len(progress.client_sizes) != self._sizes_written):
            write_file(self.folder.clients, [json.dumps(progress.client_sizes, sort_keys=True).encode()])
            self._sizes_written = len(progress.client_sizes)

    def _to_store(self, progress: Progress) -> Progress:
        """Under client-level privacy, a checkpoint must not even show that a round's sample was empty."""
        if not self.pipeline.private:
            return progress
        trained = progress.round > 0 and not progress.futile
        return replace(progress, client_sizes={}, trained=trained, idle_rounds=0, failing=[], simulated_seconds=0.0)

    def write_summary(self, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
        summary = {"rounds": self.progress.round, **self.monitor.summary(), "confusion": self.progress.confusion}
        if self._spent:
            summary |= self._spent.figures()
        summary = strict({**summary, **(more or {})})
        text = json.dumps(summary).encode()
        note_results(self.folder.path, zlib.crc32(text), [self.folder.model, self.folder.clients])
        write_file(self.folder.summary, [text])
        return summary


def open_fork(program: Program, files: dict[str, int]) -> Fork:
    """Raises unless the job can go on from the checkpoint that it names. Changes nothing."""
    fork = Fork(program.job)
    job = settle(program.job, fork.progress).replace({"fork": None})
    fork.check(program, changes(fork.progress, program, job, files))
    return fork


def settle(job: Job, stored: Progress | None) -> Job:
    """Fill in what is derived from `rounds`. It is fixed at the first start."""
    derived = [
        f"{side}.schedule.rounds" for side in ("client", "server") if getattr(job, side).schedule.name == "cosine"
    ]
    if job.privacy and job.privacy.noise is None:
        derived.append("privacy.rounds")
    given, earlier = flatten(job.plain()), flatten(stored.job) if stored else {}
    origin = {"fork": stored.job.get("fork")} if stored and not job.fork else {}
    return job.replace({key: earlier.get(key) or max(1, job.rounds) for key in derived if given[key] is None} | origin)


def _check_schedules(job: Job, stored: Progress | None) -> None:
    """Past its end, a cosine with no floor trains at rate 0."""
    for side in ("client", "server"):
        schedule = getattr(job, side).schedule
        if schedule.name == "cosine" and not schedule.floor and job.rounds > schedule.rounds:
            problem = (
                f"the {side}'s cosine schedule ends at round {schedule.rounds}, so later rounds would train at rate 0. "
                f"Set {side}.schedule.rounds={job.rounds} to stretch it over the whole run"
            )
            if stored and job.rounds > stored.job["rounds"]:
                raise InputError(f"{problem}.")
            log.warning("%s", problem)


def _check_privacy_rounds(job: Job) -> None:
    if not (job.privacy and job.privacy.rounds):
        return
    if job.privacy.noise:
        log.warning("privacy.rounds has no effect, since privacy.noise is given")
    elif job.rounds > job.privacy.rounds:
        log.warning(
            "the noise is derived for privacy.rounds=%d, so the budget may end the run before round %d",
            *(job.privacy.rounds, job.rounds),
        )


def file_checksums(program: Program) -> dict[str, int]:
    init = program.job.init and model_file(program.job.init)
    files = {"task": program.task.source, "algorithm": program.algorithm.source, "init": init}
    files["simulate.seconds"] = program.job.simulate.seconds.file if program.job.simulate else None
    checksums = {key: crc_of(path) for key, path in files.items() if path and path.is_file()}
    return checksums | code_checksum([program.task, program.algorithm])


def _deciding(data: dict[str, Any], program: Program) -> dict[str, Any]:
    """The values that decide the result. Where files lie does not."""
    data = Job.model_validate(data).plain()  # gives a stored job the defaults of keys added since
    for component in (program.task, program.algorithm):
        section = component.defaults | data[component.section]
        section["name"] = section["name"].rpartition(":")[2]
        data[component.section] = {key: value for key, value in section.items() if key not in component.path_keys}
    free = tuple(f"{key}." for key in (*FREE_KEYS, "init"))
    deciding = {key: value for key, value in flatten(data).items() if not f"{key}.".startswith(free)}
    if deciding.get("server.weighting.metric"):  # the weights then come from an evaluation
        deciding["eval.batch_size"] = data["eval"]["batch_size"]
    return deciding


def changes(stored: Progress, program: Program, job: Job, files: dict[str, int]) -> list[str]:
    """Each change that forbids a resume, in words."""
    old, new = _deciding(stored.job, program), _deciding(job.plain(), program)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    if (key := "clients_per_round") not in changed and type(old[key]) is not type(new[key]):
        changed.append(key)  # 1 is one client, and 1.0 is all of them
    found = [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed]
    # The run has its own copy of what it needs from init, so the file may be gone or moved.
    same_place = stored.job["init"] == job.plain()["init"]
    if not same_place and ("init" not in files or files["init"] != stored.files.get("init")):
        found.append(f"init was {stored.job['init']} and is now {job.init}")
    if job.fork and (fork := job.plain()["fork"]) != stored.job.get("fork"):
        found.append(f"fork was {stored.job.get('fork')} and is now {fork}")
    return found


def warn_of_edits(stored: Progress, files: dict[str, int]) -> None:
    for what in edited_files(stored.files, files):
        effect = "the run goes on from its checkpoint" if what == "the init file" else "the result may differ"
        log.warning("%s has changed since the run's last checkpoint; %s", what, effect)
