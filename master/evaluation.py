"""Evaluating the global model: on test data, here or on the workers, and at the sites on validation data."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from fedloom.errors import user_code
from fedloom.evaluation.evaluator import TEST_SHARDS, Scores, chosen_clients
from fedloom.evaluation.history import Line
from fedloom.evaluation.metrics import CONFUSION, spread
from fedloom.master.answers import add_answers
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.halt import Halt
from fedloom.master.store.run import Run
from fedloom.master.store.sites import Site
from fedloom.master.work import Request, Result, Version, Work, cut_apart
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of, strict
from fedloom.task import overrides

SECTIONS = {pb.Work.TEST: "test", pb.Work.VALIDATION: "validation", pb.Work.PERSONAL: "personal"}

log = logging.getLogger("fedloom")


@cache
def _note_estimate(metric: str) -> None:
    log.info("%s is an estimate, since sites hold back small counts. Secure aggregation makes it exact", metric)


class Evaluation:
    """Of one version: first the workers' part, and then the master's."""

    def __init__(self, run: Run, round: int, version: Version) -> None:
        self._run, self._round, self._version = run, round, version
        self._scores: dict[str, Scores] = {}
        #: By section, each client that was not scored, or that stands for a site that was not, with the reason.
        self._unscored: dict[str, dict[str, str]] = defaultdict(dict)
        self._workers_test = run.job.tests_on_workers(run.roster.sharded) and not run.job.client.local
        self.master_tests = run.model.evaluates and not self._workers_test

    def on_workers(self, dispatcher: Dispatcher) -> None:
        """Every site scores its own test data, so sites that hold the same give the same means."""
        job, roster, round, version = self._run.job, self._run.roster, self._round, self._version
        pipeline, entered, work = self._run.pipeline, max(round, 1), []
        if self._workers_test:
            shards = [(site, index) for index in self._shards() for site in roster.sites(entered)]
            work += [Work(pb.Work.TEST, round, site, version, shard=index) for site, index in shards]
        # Client-level privacy does not cover figures on the clients' own data.
        if not pipeline.private and (overrides(self._run.task, "validation_data") or roster.validates):
            chosen = roster.by_site(chosen_clients(job, roster.clients(entered)), entered)
            # Without the tensors that clients keep, the global model's figures would mean nothing.
            wanted = {pb.Work.VALIDATION: not job.client.local, pb.Work.PERSONAL: pipeline.personal}
            for kind in filter(wanted.get, wanted):
                stateful = kind == pb.Work.PERSONAL and pipeline.own_models and pipeline.keeps_client_state
                groups = self._groups(chosen, dispatcher.overdue(kind))
                work += [Work(kind, round, site, version, clients, stateful=stateful) for site, clients in groups]
        request = Request(work, job.round.timeout, obsolete=roster.leaving)
        missing = self._collect(dispatcher, request) if work else []
        for part in missing:
            self._unscored[SECTIONS[part.kind]] |= dict.fromkeys(part.owners, "no answer")
        if absent := sorted({client for part in missing for client in part.owners}):
            log.warning("round %d was evaluated without the site or sites of %s", round, some_of(absent))
        for section in {SECTIONS[part.kind] for part in work}:
            self._unscored[section] |= {first: "retired" for until, _, first in roster.retired if until == round + 1}

    def _shards(self) -> range:
        return range(TEST_SHARDS)

    def _groups(
        self, chosen: Mapping[Site, Sequence[str]], overdue: Mapping[str, int]
    ) -> list[tuple[Site, Sequence[str]]]:
        return cut_apart(chosen, overdue, self._run.pipeline.group_size if self._run.job.client.lockstep else None)

    def _collect(self, dispatcher: Dispatcher, request: Request) -> list[Work]:
        """Gives the work that came too late."""
        return dispatcher.collect(request, self._add)

    def _add(self, result: Result) -> bool:
        by_client, round = {}, self._round
        scores = self._scores.setdefault(SECTIONS[result.work.kind], Scores())
        for report in result.message.clients:
            if report.outcome == pb.ClientReport.RAISED:
                log.warning("round %d does not validate the client %r: %.4000s", round, report.client, report.error)
                self._unscored[SECTIONS[result.work.kind]][report.client] = "raised"
            else:
                values = dict(sorted(report.metrics.items()))
                # Two sites may each have a test client of one name, and neither must hide the other.
                same = strict(scores.by_client.get(report.client, values)) == strict(values)
                by_client[report.client if same else f"{report.client} (site of {result.work.site.ids[0]})"] = values
        scores.add(Scores(result.totals, by_client))
        return True

    def on_master(self, line: Line, halt: Halt) -> None:
        """Test here if that is the master's job, and put all the scores in the line."""
        run, scores = self._run, self._scores
        with user_code(f"evaluating round {self._round} on the master"):
            if self.master_tests:
                run.load_model(self._version.tensors)
                scores["test"] = run.model.evaluator().test_all(halt.check_stop)
            for section, found in sorted(scores.items()):
                if values := found.totals.values(run.metrics):
                    line[section] = values
                for name in filter(found.totals.is_estimate, run.metrics):
                    _note_estimate(name)
                if found.by_client:
                    line.setdefault("per_client", {})[section] = found.by_client
                    line.setdefault("spread", {})[section] = spread(found.by_client)
        add_answers(run, line, self.master_tests, halt.check_stop)
        if run.pipeline.personal and not run.pipeline.private and not self._round and "personal" not in line:
            log.warning("clients' own models are scored on validation data, and the task has none. Set task.validation")
        if unscored := {section: clients for section, clients in sorted(self._unscored.items()) if clients}:
            line["unscored"] = unscored
        matrices = (scores[section].totals.stats.get(CONFUSION) for section in SECTIONS.values() if section in scores)
        run.progress.confusion = next((m.tolist() for m in matrices if m is not None and m.numel()), None)
