"""A fork: a new run whose first checkpoint is a copy of another run's. It only reads that run's folder."""

import logging
import shutil
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import load_file

from fedloom import algorithms
from fedloom.aggregation import adaptive_clip, client_account
from fedloom.aggregation.part import Forking
from fedloom.algorithm import Algorithm, adapts_task
from fedloom.config.changes import USE_INIT, check_features_of_fork, check_optimizer_of_fork, keys_fixed_in_fork
from fedloom.config.components import WORKER, find_class
from fedloom.config.job import Job
from fedloom.config.training import ClientOptimizer
from fedloom.dpsgd import spending
from fedloom.errors import InputError
from fedloom.evaluation import history
from fedloom.master.store.arrivals import ARRIVALS, check_arrivals
from fedloom.master.store.checkpoints import Checkpoints
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.model import read_record
from fedloom.master.store.progress import Progress
from fedloom.master.store.settling import file_checksums, settle_fork
from fedloom.master.store.sites import RETIRED, SiteFiles
from fedloom.model import optimizers
from fedloom.model.tensors import Tensors, under
from fedloom.plan import Plan
from fedloom.privacy.covered import keep_covered
from fedloom.program import Program
from fedloom.system.files import writing
from fedloom.system.results import begins_with
from fedloom.system.state_files import RECEIPT, is_whole, site_file, versions
from fedloom.system.state_journal import from_journal

#: What is copied from `checkpoints/` as it is.
_COPIED = ("model.json", "start.safetensors", "roster.json", "sites/*", "versions/*", "broadcasts/*")

log = logging.getLogger("fedloom")


def _state_names(spec: ClientOptimizer) -> set[str]:
    """The names of what an optimizer keeps. Those that keep the same can take over from each other."""
    if spec.name == "sparseadam":
        return {spec.name}
    parameter = torch.nn.Parameter(torch.ones(1, 1))
    parameter.grad = torch.ones(1, 1)
    optimizer = optimizers.build(spec, [parameter])
    optimizer.step()
    return set(optimizers.export_state(optimizer, [""]))


def _site_dirs(job: Job, out: Path, count: int) -> list[Path]:
    pattern = str(job.cluster.site_dir or out / "site")
    return [Path(pattern.replace(WORKER, str(index))) for index in range(count)]


def check_apart(job: Job) -> None:
    if job.fork and (job.out.is_relative_to(job.fork.run) or job.fork.run.is_relative_to(job.out)):
        raise InputError(f"a fork needs a folder of its own, apart from {job.fork.run}. Give it out=NEW.")


def check_fork(program: Program) -> None:
    """Raises unless the job can go on from the checkpoint that it names. Changes nothing."""
    Fork(program, program.algorithm.build(), file_checksums(program))


class Fork:
    """The run that is forked is called the first run."""

    def __init__(self, program: Program, algorithm: Algorithm, files: dict[str, int]) -> None:
        """Raises unless the job can go on from the checkpoint that it names. Changes nothing."""
        job = program.job
        assert job.fork is not None
        check_apart(job)
        self.round = job.fork.round
        self._source = job.fork.run
        self._stored = self._source / "checkpoints"
        self._written: list[Path] = []
        #: The first run's checkpoint, the digest of its clients' states, and its tensors.
        self.progress, self.digest, self._tensors = self._read_checkpoint(job)
        if not self.progress.trained:
            raise InputError(
                f"fork: no client had counted in {self._source} by round {self.round}. Run the job from its start."
            )
        if job.rounds < self.round:
            raise InputError(f"rounds is {job.rounds}, but the fork begins after round {self.round}. Raise it.")

        self.settled = settle_fork(program, algorithm, self.progress, files, has_states=self.digest != 0)
        self._job = self.settled.job
        self._was = Job.model_validate(self.progress.job)
        #: By key, how the fork's job differs from the first run's.
        self._changed = {text.partition(" ")[0]: text for text in self.settled.changes}
        self._check_files()
        check_features_of_fork(self._job, self._was)
        self._check_fixed_keys(algorithm)
        self._check_algorithm(algorithm)
        check_optimizer_of_fork(self._job, self._was, self.round, _state_names)

    def _read_checkpoint(self, job: Job) -> tuple[Progress, int, Tensors]:
        checkpoints = Checkpoints(self._stored, ClientStates(self._stored / "clients", self._source), job.checkpoint)
        rounds = checkpoints.on_disk()
        if self.round not in rounds:
            kept = ", ".join(str(round) for round in rounds[-20:] if round) or "none"
            raise InputError(
                f"fork: {self._source} has no checkpoint of round {self.round}. It keeps {kept}. "
                "A run keeps the rounds that checkpoint.every and checkpoint.keep ask for."
            )
        return checkpoints.read(self.round)

    def _check_files(self) -> None:
        """They are checked before they are copied, so that an error names the first run's file."""
        source = self._source
        progress = self.progress
        read_record(self._stored)
        site_files = SiteFiles(source)
        sites, _ = site_files.read(progress.roster_changes)
        for site in sites:
            site_files.read_sizes(site)
        check_arrivals(self._was, source, self.round)
        models = [path for since, path in versions(self._stored / "versions") if since <= self.round]
        if progress.best:
            models.append(self._stored / "best" / progress.best)
        damaged = [path for path in models if not is_whole(path) and path.exists()]
        if not begins_with(source / "metrics.jsonl", progress.history_crc):
            damaged.append(source / "metrics.jsonl")
        if damaged:
            raise InputError(f"fork: {damaged[0]} is damaged. Restore it. {USE_INIT}")

    def _check_fixed_keys(self, algorithm: Algorithm) -> None:
        job = self._job
        fixed = keys_fixed_in_fork(job)
        if not algorithm.sends_weights:  # it makes the model from its settings and the seed
            fixed += ["algorithm", "seed"]
        if found := self._changes(*fixed):
            raise InputError(f"a fork cannot change what its state means, but {found[0]}. {USE_INIT}")
        terms = self._tensors.get(f"state/{client_account.TERMS}")
        if terms is not None:
            rate, _, cohort = terms.tolist()
            job.check_delta(round(cohort / rate))

    def _check_algorithm(self, algorithm: Algorithm) -> None:
        if not self.changes_algorithm:
            return
        old_name = self._was.algorithm.name
        new_name = self._job.algorithm.name
        old = find_class("algorithm", old_name, Algorithm, algorithms.BUILT_IN, Path.cwd())[1]
        has_state = old.keeps_client_state or old.start is not Algorithm.start
        either_is_a_baseline = adapts_task(old) or adapts_task(type(algorithm))
        if has_state or either_is_a_baseline:
            raise InputError(f"{new_name} cannot take over the state of {old_name}. {USE_INIT}")

    def _changes(self, *sections: str) -> list[str]:
        """The changes of these keys, and of those below them."""
        prefixes = tuple(f"{section}." for section in sections)
        return [text for key, text in self._changed.items() if f"{key}.".startswith(prefixes)]

    @property
    def changes_algorithm(self) -> bool:
        return "algorithm.name" in self._changed

    def _copy(self, source: Path, target: Path, lines: int | None = None) -> None:
        """Copy a file, or so many of its first lines."""
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if lines is None:
                shutil.copyfile(source, target)
            else:
                with source.open("rb") as file:
                    target.write_bytes(b"".join(islice(file, lines)))
        except FileNotFoundError:
            return  # if the file is needed, its reader reports it
        self._written += [target, target.parent]

    def _copy_to_same_place(self, path: Path) -> Path:
        target = self._job.out / path.relative_to(self._source)
        self._copy(path, target)
        return target

    def copy_files(self, plan: Plan, name: str) -> list[Path]:
        """Copy all but the checkpoint itself, and give the files that must be on disk before it.

        `name` is the new run's.
        """
        job = self._job
        source = self._source
        files = list(source.glob(f"{RETIRED}/*"))
        for pattern in _COPIED:
            files += self._stored.glob(pattern)
        if self.progress.best:
            files.append(self._stored / "best" / self.progress.best)
        if self._changes("task", "seed") or plan.private:  # the clients' sizes are counted again
            files = [path for path in files if not path.name.endswith("-sizes.json")]
        with writing(job.out):
            for path in files:
                self._copy_to_same_place(path)
            self._copy_history(plan.private)
            self._copy(source / ARRIVALS, job.out / ARRIVALS, lines=self.round)
            if plan.keeps_client_state:
                self._copy_states(plan.state_stays_at_site, name)
            else:
                self.digest = 0  # the states stay behind, or a fork of this fork would take them for current
            forking = self._forking(name)
            self._written += plan.reducer.copy_into_fork(forking)
            plan.budgets.copy_into_fork(forking)
        return list(dict.fromkeys(self._written))

    def _forking(self, name: str) -> Forking:
        return Forking(
            first_job=self._was,
            first_folder=self._source,
            first_name=self.progress.name,
            round=self.round,
            state=under("state", self._tensors),
            folder=self._job.out,
            name=name,
            site_folders={theirs: own for theirs, own in self._site_folders().items() if theirs != own},
        )

    def _copy_history(self, private: bool) -> None:
        source = self._source / "metrics.jsonl"
        target = self._job.out / "metrics.jsonl"
        if not private:
            self._copy(source, target)
            return
        # No figure that the guarantee does not cover may reach the fork, whatever the first run has written.
        crc = 0
        target.write_bytes(b"")
        for line in history.read_history(source):
            if line["round"] <= self.progress.last_recorded:
                keep_covered(line)
                crc = history.append(target, line, crc)
        self.progress.history_crc = crc
        self._written += [target, target.parent]

    def _copy_states(self, at_site: bool, name: str) -> None:
        out = self._job.out
        copies: list[list[Path]] = []  # of each client, from the oldest to the newest
        for home in self._stored.glob("clients/*/*"):
            own = [self._copy_to_same_place(path) for since, path in versions(home) if since <= self.round]
            if own:
                copies.append(own)
        try:
            ClientStates(out / "checkpoints" / "clients", out).verify(self.round, self.digest, checked_until=-1)
        except ValueError as error:
            raise InputError(
                f"fork: in {self._stored}, {error}. If that run goes on, it may have dropped it."
            ) from None
        if not copies:
            return
        was_at_site = set(load_file(copies[0][-1])) == {RECEIPT}
        if was_at_site != at_site:
            place = "site" if was_at_site else "master"
            raise InputError(f"the clients' state of {self._source} is at the {place}. Set client.state_at: {place}.")
        if at_site:
            self._copy_site_states(copies, name)

    def _site_folders(self) -> dict[Path, Path]:
        """For each folder in which the first run's workers may have kept state, the one that the fork's will use."""
        count = max(1, self._job.cluster.workers, self._was.cluster.workers)
        theirs = _site_dirs(self._was, self._source, count)
        own = _site_dirs(self._job, self._job.out, count)
        # The fork's own folders are searched too, since the first run's may have been moved there.
        return {folder: folder for folder in own} | dict(zip(theirs, own, strict=True))

    def _copy_site_states(self, receipts: Iterable[list[Path]], name: str) -> None:
        """They go into a subfolder of the fork's own name, since a run deletes the states that it no longer needs."""
        site_folders = self._site_folders()
        targets = {}
        for theirs, own in site_folders.items():
            for source in theirs.glob(f"*/{self.progress.name}"):
                targets[source] = own / source.parent.name / name
        for target in targets.values():
            target.mkdir(0o700, parents=True, exist_ok=True)
        for *older, newest in receipts:
            for receipt in filter(is_whole, older):
                self._copy_site_state(receipt, targets)
            if not self._copy_site_state(newest, targets):
                raise InputError(
                    f"a fork needs the sites' folders at hand, and {list(site_folders)[-1]} lacks a "
                    f"client's state of {self._source}. Point cluster.site_dir at a folder on this host that holds "
                    f"it, for all the sites. {USE_INIT}"
                )

    def _copy_site_state(self, receipt: Path, targets: dict[Path, Path]) -> bool:
        """Copy the file that the receipt names. False if none of the sites' folders has it whole."""
        home = Path(*receipt.parts[-3:-1])  # a client's folder has the same name at the site as at the master
        round, number = load_file(receipt)[RECEIPT].tolist()
        for source, target in targets.items():
            path = site_file(source / home, round, number)
            if path and is_whole(path):
                self._copy(path, target / home / path.name)
                return True
            if found := from_journal(source / home, round, number):
                name, content = found
                (target / home).mkdir(parents=True, exist_ok=True)
                (target / home / name).write_bytes(content)
                self._written += [target / home / name, target / home, target / home.parent, target]
                return True
        return False

    def tensors(self) -> Tensors:
        """The checkpoint's tensors, less those that the fork's settings must decide anew."""
        stale = {client_account.SEAL}
        if self._changes("privacy", "clients_per_round"):
            stale.add(client_account.TERMS)
        if self._changes("privacy.clip.start"):
            stale.add(adaptive_clip.BOUND)
        if self._changes("privacy", "client"):
            stale.add(spending.EXHAUSTED)
        tensors = {name: tensor for name, tensor in self._tensors.items() if name.removeprefix("state/") not in stale}

        new = self._job.server.optimizer
        old = self._was.server.optimizer
        of_optimizer = [name for name in tensors if name.startswith("optimizer/")]
        if of_optimizer and new != old and _state_names(new) != _state_names(old):
            log.warning("the fork's server.optimizer keeps other state than the first run's, so it starts with none")
            for name in of_optimizer:
                del tensors[name]
        return tensors

    def announce(self) -> None:
        changes = "; ".join(self._changed.values()) or "as it is"
        log.info("forking %s after round %d: %s", self._source, self.round, changes)
        if self._job.rounds == self.round:
            log.warning("rounds is %d, so the fork has nothing to train. Raise it", self._job.rounds)
        if self._changes("seed"):
            log.warning("if the task splits its data by the seed, the fork's clients hold other examples than before")

    def first_progress(self, files: dict[str, int], name: str) -> Progress:
        """What the fork's first checkpoint holds."""
        files = self.progress.files | files
        return replace(self.progress, job=self._job.plain(), defaults=self.settled.defaults, files=files, name=name)
