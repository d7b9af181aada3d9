"""The master's main loop: gather workers, then train, evaluate and record, round after round."""

import contextlib
import copy
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError, Finished, InputError, StoppedError, user_code
from fedloom.evaluation import history
from fedloom.evaluation.history import Line
from fedloom.evaluation.metrics import CONFUSION
from fedloom.master.admission import Admission
from fedloom.master.census import Census
from fedloom.master.collecting import Collector
from fedloom.master.evaluating import add_scores, evaluate_on_workers
from fedloom.master.pool import Pool
from fedloom.master.reception import Reception
from fedloom.master.run_state import RunState
from fedloom.master.staging import Staging
from fedloom.master.timing import breakdown
from fedloom.master.training import Training
from fedloom.master.work import Broadcast
from fedloom.model.seeding import derive, seed_all
from fedloom.task import overrides
from fedloom.transport.channel import Ending

_REMIND_SECONDS = 60.0
_START_SECONDS = 120.0

log = logging.getLogger("fedloom")


class Master:
    def __init__(self, state: RunState, pool: Pool, launched: bool, on_round: Callable[[Line], None]) -> None:
        """`launched` says that the workers were started together with this master."""
        self._state, self._job, self.pool, self._on_round = state, state.job, pool, on_round
        self._staging = Staging(state.folder.scratch)
        self._collector = Collector(pool, state.job.round.timeout)
        admission = Admission(state.program, state.model, state.roster, pool)
        self.reception = Reception(admission, pool, state.recipe, self._staging, state.states, launched)
        self._census = Census(state.folder.clients, state.resumed)
        self.summary: dict[str, Any] | None = None
        self._broadcast: Broadcast | None = None
        #: The next round, if the workers began it while the master evaluated, or why they could not.
        self._ahead: Training | Exception | None = None
        self._phase = "waiting for workers"
        self._last_line: Line | None = None
        self._clock = time.monotonic()
        #: False while the model and the clients' state are between two rounds.
        self._consistent = True

    def run(self) -> dict[str, Any]:
        """Train to the end, and give the run's summary. Workers are told how it ended."""
        try:
            self._train()
            self.summary = self._finish()
        except BaseException as error:
            self._salvage(error)
            raise
        self.reception.close(Ending.FINISHED, "")
        return self.summary

    def _salvage(self, error: BaseException) -> None:
        stopped = isinstance(error, StoppedError | KeyboardInterrupt)
        self.reception.close(Ending.LOST if stopped else Ending.FAILED, str(error))
        if self._consistent and self.reception.begun:
            # After a failure, the first error is the one to report.
            with contextlib.suppress(*() if stopped else (FedloomError,)):
                self._state.checkpoint(wait=True)
                self._census.write()

    def _train(self) -> None:
        state, progress = self._state, self._state.progress
        more = progress.round < self._job.rounds and not state.monitor.reason
        on_workers = self._job.tests_on_workers() or overrides(state.task, "validation_data")
        if more or (progress.unfinished is not None and on_workers):
            self._gather()
        self._clock = time.monotonic()
        if progress.unfinished is not None:
            self._record()
        while progress.round < self._job.rounds and not state.monitor.reason:
            self.pool.raise_if_aborted()
            try:
                with user_code(f"the algorithm, in round {progress.round + 1},"):
                    self._train_round(progress.round + 1)
            except Finished as reason:
                state.monitor.reason = str(reason)
                break
            self._record()
            if progress.round < self._job.rounds and state.checkpoints.due(progress.round):
                state.checkpoint()

    def _gather(self) -> None:
        """Wait for `cluster.workers` workers, or on a resume for no more than the round needs."""
        wanted, minimum = max(1, self._job.cluster.workers), self._job.round.min_clients or 1
        patient = not self._state.progress.round
        said_at = began = time.monotonic()
        while len(members := self.pool.members()) < wanted:
            held = sum(len(site.ids) for site in {member.site for member in members} if site)
            # Workers that were launched with this master are on their way, and should not miss a round's timeout.
            coming = self.reception.launched and time.monotonic() - began < _START_SECONDS
            if not patient and held >= minimum and not (coming and self._job.round.timeout):
                break
            if time.monotonic() - said_at >= _REMIND_SECONDS:
                log.info("waiting for workers: %d of %d have joined", len(members), wanted)
                said_at = time.monotonic()
            self.pool.wait(_REMIND_SECONDS)
        self.pool.raise_if_aborted()
        if patient:
            self._state.roster.enter(1)
            self._check_cohort(len(self._state.roster.clients(1)))
        self.reception.begun = True

    def _check_cohort(self, clients: int) -> None:
        cohort, minimum = self._job.cohort_size(clients), self._job.round.min_clients or 0
        if cohort > clients:
            raise InputError(
                f"clients_per_round is {cohort}, but the workers hold {clients} clients. "
                "Lower it, or give a fraction such as 0.5."
            )
        if minimum > cohort:
            raise InputError(f"round.min_clients is {minimum}, but a round has {cohort} clients. Lower it.")

    def _global(self) -> Broadcast:
        """The newest global model. Workers that evaluated it need not fetch it again to train on it."""
        state, server = self._state, self._state.server
        server.round = state.progress.round + 1
        clients = state.roster.clients(server.round)
        if self._broadcast is None or clients is not server.clients:
            server.clients = clients
            seed_all(derive(self._job.seed, "broadcast", server.round))
            with user_code("the algorithm's broadcast()"):
                self._broadcast = Broadcast(state.recipe.broadcast(server))
        return self._broadcast

    def _plan(self, round: int) -> Training:
        state, server, recipe = self._state, self._state.server, self._state.recipe
        server.log = {}
        entering = state.roster.enter(round)
        if entering and round > 1:
            server.log["new_clients"] = sum(len(site.ids) for site in entering)
            log.info("%d new clients enter at round %d", server.log["new_clients"], round)
        broadcast = self._global()
        seed_all(derive(self._job.seed, "select", round))
        cohort = state.roster.by_site(recipe.select(server), round)
        return Training(recipe, round, cohort, broadcast, self._collector, self._census)

    def _go_ahead(self, round: int) -> None:
        try:
            training = self._ahead = self._plan(round)
            training.start_early(len(self.pool.members()))
        except Exception as error:  # raised in its turn, if the run gets there
            self._ahead = error

    def _train_round(self, round: int) -> None:
        state, server, recipe = self._state, self._state.server, self._state.recipe
        self._phase = "training"
        training, self._ahead = self._ahead or self._plan(round), None
        if isinstance(training, Exception):
            raise training
        recipe.begin(server)
        training.collect()
        line, began = training.line(state.metrics), time.monotonic()
        updates = recipe.conclude()

        self._consistent = False
        if updates is None:
            line["updated"] = False
            log.warning("no client counts in round %d, so the model stays as it was", round)
        else:
            seed_all(derive(self._job.seed, "update", round))
            recipe.update(server, updates)
        state.states.commit(round, training.states, state.checkpoints.rounds)
        line["time"]["aggregation"] = time.monotonic() - began
        state.progress.round, state.progress.unfinished = round, line | server.log
        self._broadcast, self._consistent = None, True

    def _record(self) -> None:
        """Evaluate the newest model if that is due, and write its round's line."""
        state, progress, every = self._state, self._state.progress, self._job.eval.every
        line, began = copy.deepcopy(progress.unfinished) or {}, time.monotonic()
        if not progress.round:
            line |= {"seconds": 0.0, "clients": 0, "examples": 0, "bytes_up": 0, "bytes_down": 0}
            line |= state.recipe.opening_line()
        last = progress.round == self._job.rounds or state.recipe.exhausted(state.server, progress.round + 1)
        due = every and (progress.round % every == 0 or last)
        if due:
            self._evaluate(line, may_go_on=not last)
        if state.monitor.watch(line) and self._job.stop.keep_best:
            self._save(state.folder.best)
        if every and not due and state.monitor.reason:  # the round has turned out to be the last
            self._evaluate(line, may_go_on=False)
        now = time.monotonic()
        line["seconds"], self._clock = round(now - self._clock, 6), now
        line["time"] = breakdown(line.get("time", {}) | {"evaluation": now - began}, line["seconds"])
        if self._ahead is None:
            self._note_lost(line)
        history.append(state.folder.metrics, line)
        progress.unfinished, self._last_line = None, line
        self._on_round(line)

    def _note_lost(self, line: Line) -> None:
        if lost := self.pool.take_lost():
            line["lost_workers"] = lost

    def _evaluate(self, line: Line, may_go_on: bool) -> None:
        state, self._phase = self._state, "evaluating"
        test = self._job.tests_on_workers(self.pool.sharded)
        validate = overrides(state.task, "validation_data") or self.pool.validates
        scores = evaluate_on_workers(
            self._job, self._collector, state.roster, line["round"], self._global(), test, validate
        )
        with user_code(f"evaluating round {line['round']} on the master"):
            if state.model.evaluates and not test:
                # A worker in this process would share its random streams with the evaluation.
                if may_go_on and self._job.cluster.workers and self.reception.begun:
                    self._note_lost(line)
                    self._go_ahead(line["round"] + 1)
                self._load()
                scores["test"] = state.model.evaluator(self.pool.raise_if_stopped).test_all()
            add_scores(line, scores, state.metrics)
        public = ("test",) if self._job.privacy else ("test", "validation")
        matrices = (scores[section].totals.stats.get(CONFUSION) for section in public if section in scores)
        state.progress.confusion = next((m.tolist() for m in matrices if m is not None and m.numel()), None)

    def _load(self) -> None:
        model = self._state.model.get()
        message = {name: tensor.to(model.device) for name, tensor in self._global().tensors.items()}
        self._state.recipe.algorithm.load(model, message)

    def _save(self, path: Path) -> None:
        with user_code("the algorithm's load()"):
            self._load()
        self._state.model.save(path)
        self._state.model.release_memory()

    def _finish(self) -> dict[str, Any]:
        self._phase, self._ahead = "saving", None
        self.pool.drop_waiting()
        self._staging.release_memory()
        self._state.recipe.release_memory()
        self._state.checkpoint(wait=True)
        self._save(self._state.folder.model)
        self._census.write()
        return self._state.write_summary()

    def status(self) -> dict[str, Any]:
        """Safe to call from any thread."""
        fields = ("name", "pid", "phase", "client", "step", "loss")
        last = self._last_line or {}
        return {
            "phase": self._phase,
            "round": self._state.progress.round,
            "rounds": self._job.rounds,
            "workers": [{key: getattr(member, key) for key in fields} for member in self.pool.members()],
            "waiting_for": self._collector.waiting_for[:1000],
            "metrics": {key: last[key] for key in ("train", "test", "validation") if key in last},
        }
