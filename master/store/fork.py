"""A fork: a new run whose first checkpoint is a copy of another run's. It only reads that run's folder."""

import logging
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from fedloom import algorithms
from fedloom.aggregation import privacy
from fedloom.aggregation.pipeline import Pipeline
from fedloom.aggregation.privacy import NoisyMean
from fedloom.algorithm import Algorithm
from fedloom.config.components import WORKER, find_class
from fedloom.config.job import Job
from fedloom.config.training import ClientOptimizer
from fedloom.dpsgd import spending
from fedloom.dpsgd.ledger import Ledger, releases_in
from fedloom.errors import InputError
from fedloom.evaluation import history
from fedloom.master.store.arrivals import ARRIVALS, check_arrivals
from fedloom.master.store.checkpoints import Checkpoints, Progress
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.model import read_record
from fedloom.master.store.sites import RETIRED, SiteFiles
from fedloom.model import optimizers
from fedloom.model.tensors import Tensors, under
from fedloom.privacy.covered import keep_covered
from fedloom.program import Program
from fedloom.system.files import writing
from fedloom.system.results import begins_with
from fedloom.system.state_files import RECEIPT, is_whole, site_file, versions
from fedloom.system.state_folder import find_privacy_folder, site_privacy_folder

_INSTEAD = "To start from its weights alone, use init."
#: Keys that say what the stored state means.
_FIXED = (
    *("init", "client.local", "privacy.unit"),
    *("asynchronous.buffer", "asynchronous.concurrency", "asynchronous.max_staleness"),
)
#: Sections that both runs must have, or neither.
_BOTH_OR_NEITHER = ("privacy", "asynchronous", "simulate")
_WITH_RESIDUAL = ("error_feedback", "download")
_COPIED = ("model.json", "start.safetensors", "roster.json", "sites/*", "versions/*", "broadcasts/*")

log = logging.getLogger("fedloom")


def _state_names(spec: ClientOptimizer) -> set[str]:
    """Optimizers that keep the same names can take over from each other."""
    (parameter := torch.nn.Parameter(torch.ones(1, 1))).grad = torch.ones(1, 1)
    if spec.name == "sparseadam":
        return {spec.name}
    (optimizer := optimizers.build(spec, [parameter])).step()
    return set(optimizers.export_state(optimizer, [""]))


def _site_dirs(job: Job, out: Path, count: int) -> list[Path]:
    return [Path(str(job.cluster.site_dir or out / "site").replace(WORKER, str(index))) for index in range(count)]


def check_apart(job: Job) -> None:
    if job.fork and (job.out.is_relative_to(job.fork.run) or job.fork.run.is_relative_to(job.out)):
        raise InputError(f"a fork needs a folder of its own, apart from {job.fork.run}. Give it out=NEW.")


class Fork:
    def __init__(self, job: Job) -> None:
        """Raises if there is no such checkpoint. Changes nothing."""
        assert job.fork is not None
        self._source, self.round = source, round = job.fork.run, job.fork.round
        self._stored = source / "checkpoints"
        check_apart(job)
        checkpoints = Checkpoints(self._stored, ClientStates(self._stored / "clients", source), job.checkpoint)
        if round not in checkpoints.on_disk():
            kept = ", ".join(str(kept) for kept in checkpoints.on_disk()[-20:] if kept) or "none"
            raise InputError(
                f"fork: {source} has no checkpoint of round {round}. It keeps {kept}. "
                "A run keeps the rounds that checkpoint.every and checkpoint.keep ask for."
            )
        self.progress, self.digest, self._tensors = checkpoints.read(round)
        if not self.progress.trained:
            raise InputError(f"fork: no client had counted in {source} by round {round}. Run the job from its start.")
        if job.rounds < round:
            raise InputError(f"rounds is {job.rounds}, but the fork begins after round {round}. Raise it.")
        self._was = Job.model_validate(self.progress.job)
        self._written: list[Path] = []
        self._check_files()

    def _check_files(self) -> None:
        """Here, so that an error names the first run's file, and no fork is left with a damaged copy."""
        source, progress = self._source, self.progress
        read_record(self._stored)
        sites = SiteFiles(source)
        for site in sites.read(progress.roster_changes)[0]:
            sites.read_sizes(site)
        if self._was.asynchronous:
            check_arrivals(source, self.round)
        models = [path for since, path in versions(self._stored / "versions") if since <= self.round]
        if progress.best:
            models.append(self._stored / "best" / progress.best)
        damaged = [path for path in models if not is_whole(path) and path.exists()]
        if not begins_with(source / "metrics.jsonl", progress.history_crc):
            damaged.append(source / "metrics.jsonl")
        if damaged:
            raise InputError(f"fork: {damaged[0]} is damaged. Restore it. {_INSTEAD}")

    def check(self, program: Program, changes: list[str]) -> None:
        """`changes` each begin with a key whose value the fork does not share with the first run."""
        job, was = program.job, self._was
        self._changed = {text.partition(" ")[0]: text for text in changes}
        for key in _BOTH_OR_NEITHER:
            if (getattr(job, key) is None) != (getattr(was, key) is None):
                raise InputError(f"a fork cannot add or remove {key}, which must hold for all its rounds. {_INSTEAD}")
        if job.secure != was.secure:
            raise InputError(
                f"a fork cannot add or remove server.aggregate: secure, under which sites hide their sizes. {_INSTEAD}"
            )
        for key in _WITH_RESIDUAL:
            if getattr(was.compression, key, False) and not getattr(job.compression, key, False):
                raise InputError(
                    f"a fork cannot drop compression.{key}, since the part of the updates that has not been sent yet "
                    f"would be lost. {_INSTEAD}"
                )
        # An algorithm that sends no weights makes the model from its settings and the seed.
        fixed: tuple[str, ...] = _FIXED if program.algorithm.cls.sends_weights else (*_FIXED, "algorithm", "seed")
        fixed += ("privacy.delta",) if job.protects_examples() else ()  # the master keeps only the ε so far
        if found := self._changes(*fixed):
            raise InputError(f"a fork cannot change what its state means, but {found[0]}. {_INSTEAD}")
        if job.privacy and (terms := self._tensors.get(f"state/{privacy.TERMS}")) is not None:
            rate, _, cohort = terms.tolist()
            job.privacy.check_delta(round(cohort / rate))
        if self.changes_algorithm:
            before = find_class("algorithm", was.algorithm.name, Algorithm, algorithms.BUILT_IN, Path.cwd())[1]
            has_state = before.keeps_client_state or before.start is not Algorithm.start
            if has_state or any(hasattr(kind, "_adapt") for kind in (before, program.algorithm.cls)):
                raise InputError(f"{job.algorithm.name} cannot take over the state of {was.algorithm.name}. {_INSTEAD}")
        if "reset" not in (job.client.state, was.client.state):
            specs = [one.client.optimizer_at(self.round) for one in (job, was)]
            switched = [bool(one.client.switch and one.client.switch.round <= self.round) for one in (job, was)]
            same = job.client.state == was.client.state and switched[0] == switched[1]
            if not (same and _state_names(specs[0]) == _state_names(specs[1])):
                raise InputError(
                    "the clients' stored optimizer state does not fit the fork's settings. Keep client.state and the "
                    f"kind of optimizer, or change it by client.switch: {{round: {self.round + 1}, optimizer: ...}}."
                )

    def _changes(self, *sections: str) -> list[str]:
        prefixes = tuple(f"{section}." for section in sections)
        return [text for key, text in self._changed.items() if f"{key}.".startswith(prefixes)]

    @property
    def changes_algorithm(self) -> bool:
        return "algorithm.name" in self._changed

    def _copy(self, source: Path, target: Path, until: int | None = None) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if until is None:
                shutil.copyfile(source, target)
            else:
                with source.open("rb") as lines:
                    target.write_bytes(b"".join(line for _, line in zip(range(until), lines, strict=False)))
        except FileNotFoundError:
            return  # whoever reads it says so, if it is needed
        self._written += [target, target.parent]

    def copy_files(self, job: Job, pipeline: Pipeline, name: str) -> list[Path]:
        """All but the checkpoint itself. Gives the files that must be on disk before it. `name` is the new run's."""
        source, stored = self._source, self._stored
        files = list(source.glob(f"{RETIRED}/*"))
        files += [path for pattern in _COPIED for path in stored.glob(pattern)]
        files += [stored / "best" / self.progress.best] if self.progress.best else []
        if self._changes("task", "seed") or pipeline.private:  # the clients' sizes are counted again
            files = [path for path in files if not path.name.endswith("-sizes.json")]
        if not pipeline.keeps_client_state:  # or a fork of this one would take them for current
            self.digest = 0
        homes = (versions(home) for home in stored.glob("clients/*/*") if pipeline.keeps_client_state)
        states = [kept for home in homes if (kept := [path for since, path in home if since <= self.round])]
        with writing(job.out):
            for path in [*files, *(path for kept in states for path in kept)]:
                self._copy(path, job.out / path.relative_to(source))
            self._copy_history(job)
            self._copy(source / ARRIVALS, job.out / ARRIVALS, until=self.round)
            try:
                ClientStates(job.out / "checkpoints" / "clients", job.out).verify(self.round, self.digest, -1)
            except ValueError as error:
                raise InputError(f"fork: in {stored}, {error}. If that run goes on, it may have dropped it.") from None
            copies = [[job.out / path.relative_to(source) for path in kept] for kept in states]
            at_site = bool(copies) and set(load_file(copies[0][-1])) == {RECEIPT}
            if copies and at_site != (pipeline.state_at == "site"):
                place = "site" if at_site else "master"
                raise InputError(f"the clients' state of {source} is at the {place}. Set client.state_at: {place}.")
            if at_site:
                self._copy_sites(job, copies, name)
            if job.secure:
                self._copy_sums(job)
            if job.protects_examples():
                self._carry_over_ledgers(job, name)
            elif job.privacy:
                NoisyMean(self._was).hand_over(source, job.out, self.round, under("state", self._tensors))
        return list(dict.fromkeys(self._written))

    def _copy_history(self, job: Job) -> None:
        source, target = self._source / "metrics.jsonl", job.out / "metrics.jsonl"
        if not job.protects_clients():
            self._copy(source, target)
            return
        # A stored run's lines may hold more than the guarantee covers.
        last, crc = self.round - (self.progress.unfinished is not None), 0
        target.write_bytes(b"")
        for line in history.read_history(source):
            if line["round"] <= last:
                keep_covered(line)
                crc = history.append(target, line, crc)
        self.progress.history_crc = crc
        self._written += [target, target.parent]

    def _sites(self, job: Job) -> dict[Path, Path]:
        """For each folder in which the first run's workers may have kept state, the one that the fork's will use."""
        count = max(1, job.cluster.workers, self._was.cluster.workers)
        own = _site_dirs(job, job.out, count)
        return {folder: folder for folder in own} | dict(
            zip(_site_dirs(self._was, self._source, count), own, strict=True)
        )

    def _copy_sites(self, job: Job, receipts: Iterable[list[Path]], name: str) -> None:
        """Into the subfolder of the fork's own name, since a run deletes the states that it no longer needs."""
        folders = {
            first: own / first.parent.name / name
            for theirs, own in self._sites(job).items()
            for first in theirs.glob(f"*/{self.progress.name}")
        }
        for folder in folders.values():
            folder.mkdir(0o700, parents=True, exist_ok=True)
        for *older, newest in receipts:
            for receipt in (*filter(is_whole, older), newest):
                home = Path(*receipt.parts[-3:-1])
                round, number = load_file(receipt)[RECEIPT].tolist()
                found = {first: site_file(first / home, round, number) for first in folders}
                whole = [(first, path) for first, path in found.items() if path and is_whole(path)]
                if whole:
                    first, path = whole[0]
                    self._copy(path, folders[first] / home / path.name)
                elif receipt == newest:
                    raise InputError(
                        f"a fork needs the sites' folders at hand, and {next(reversed(self._sites(job)))} lacks a "
                        f"client's state of {self._source}. Point cluster.site_dir at a folder on this host that holds "
                        f"it, for all the sites. {_INSTEAD}"
                    )

    def _copy_sums(self, job: Job) -> None:
        """A rehearsing site's key, by which the roster knows it, and its record of the sums that it has opened."""
        for theirs, own in self._sites(job).items():
            for folder in theirs.glob("*/sums") if theirs != own else ():
                target = own / folder.relative_to(theirs)
                shutil.copytree(folder, target, dirs_exist_ok=True)
                self._written += [*target.rglob("*"), target, target.parent]

    def _carry_over_ledgers(self, job: Job, name: str) -> None:
        """A site that keeps its folder keeps one ledger for both runs. A new folder gets a new secret."""
        for theirs, own in self._sites(job).items():
            if theirs != own and (theirs / "privacy").is_dir():
                releases = releases_in(find_privacy_folder(theirs / "privacy"))
                ledger = Ledger(site_privacy_folder(own, job.out))
                with ledger.held():
                    for release in releases:
                        if release.round <= self.round:  # under the fork's name, so that all of it counts there
                            ledger.record(release._replace(run=name) if release.run == self.progress.name else release)

    def tensors(self, job: Job) -> Tensors:
        """The checkpoint's, less what the fork's settings must decide anew."""
        tensors, specs = dict(self._tensors), (job.server.optimizer, self._was.server.optimizer)
        kept = [name for name in tensors if name.startswith("optimizer/")]
        if kept and specs[0] != specs[1] and _state_names(specs[0]) != _state_names(specs[1]):
            log.warning("the fork's server.optimizer keeps other state than the first run's, so it starts with none")
            tensors = {name: tensor for name, tensor in tensors.items() if name not in kept}
        stale = [privacy.SEAL, *([privacy.TERMS] if self._changes("privacy", "clients_per_round") else [])]
        stale += [spending.EXHAUSTED] if self._changes("privacy", "client") else []
        return {name: tensor for name, tensor in tensors.items() if name.removeprefix("state/") not in stale}

    def announce(self, job: Job, files: dict[str, int], name: str) -> Progress:
        """Gives what the fork's first checkpoint holds."""
        log.info(
            "forking %s after round %d: %s", self._source, self.round, "; ".join(self._changed.values()) or "as it is"
        )
        if job.rounds == self.round:
            log.warning("rounds is %d, so the fork has nothing to train. Raise it", job.rounds)
        if self._changes("seed"):
            log.warning("if the task splits its data by the seed, the fork's clients hold other examples than before")
        files = self.progress.files | files
        return replace(self.progress, job=job.plain(), files=files, name=name, clip_weighs_alike=True)
