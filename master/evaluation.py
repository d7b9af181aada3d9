"""Evaluating the global model: on test data, here or on the workers, and at the sites on validation data."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from fedloom.aggregation.reducer import BySite
from fedloom.aggregation.work import OWN_MODELS, SCORING, Sum, Version, Work
from fedloom.errors import user_code
from fedloom.evaluation.evaluator import Scores, chosen_clients
from fedloom.evaluation.history import Line
from fedloom.evaluation.metrics import CONFUSION, spread
from fedloom.evaluation.sections import write_section
from fedloom.master.answers import add_answers
from fedloom.master.cancel import Cancel
from fedloom.master.messages import with_messages
from fedloom.master.sites import Sites
from fedloom.master.store.run import Run
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of, strict
from fedloom.task import overrides

log = logging.getLogger("fedloom")


@cache
def _note_estimate(metric: str) -> None:
    log.info("%s is an estimate, since sites hold back small counts. Secure aggregation makes it exact", metric)


class Evaluation:
    """The evaluation of one version: first the workers' part, and then the master's."""

    def __init__(self, run: Run, round: int, version: Version) -> None:
        self._run = run
        self._plan = run.plan
        self._round = round
        self._version = version
        self._scores: dict[str, Scores] = {}
        self._curves: dict[str, Any] = {}
        #: The most that any client's held-out data has spent on figures with noise.
        self._epsilon = 0.0
        #: By section, each client that was not scored, or that stands for a site that was not, with the reason.
        self._unscored: dict[str, dict[str, str]] = defaultdict(dict)
        self._workers_test = run.job.tests_on_workers(run.roster.sharded) and "test" in run.plan.scored_sections
        self.master_tests = run.model.evaluates and not self._workers_test

    def on_workers(self, sites: Sites) -> None:
        reducer = self._plan.reducer
        absent: set[str] = set()
        known = sites.gone  # the log has told of these
        for work in filter(None, self._work(sites)):
            section = SCORING[work[0].kind]
            total = reducer.collect_figures(self._plan.request(work), sites)
            self._add(section, total)
            absent.update(
                client for piece in total.missing if piece.site.digest not in known for client in piece.owners
            )
        if absent:
            log.warning("round %d was evaluated without the site or sites of %s", self._round, some_of(sorted(absent)))

    def _work(self, sites: Sites) -> Iterator[list[Work]]:
        """For each section. Every site scores its own test data, so sites that hold the same give the same means."""
        plan = self._plan
        roster = self._run.roster
        round = self._round
        entered = max(round, 1)  # the starting model is scored by the sites of round 1
        if self._workers_test:
            shards = [(site, shard) for shard in plan.reducer.test_shards() for site in roster.sites(entered)]
            yield [Work(pb.Work.TEST, round, site, self._version, shard=shard) for site, shard in shards]
            if overrides(self._run.task, "test_sets"):
                yield [Work(pb.Work.TESTS, round, site, self._version, shard=shard) for site, shard in shards]

        if kinds := self._kinds_for_clients():
            sampled = roster.by_site(chosen_clients(plan.job, roster.clients(entered)), entered)
            chosen = plan.reducer.amend_evaluated(sampled, round)
            yield from (self._on_clients(kind, chosen, sites) for kind in kinds)
        if plan.holdout.names:
            held_out = {site: plan.holdout.among(site.ids) for site in roster.sites(entered)}
            yield self._on_clients(pb.Work.HOLDOUT, held_out, sites)

    def _kinds_for_clients(self) -> list[pb.Work.Kind]:
        """The work that scores the clients that train."""
        plan = self._plan
        roster = self._run.roster
        if plan.private:  # client-level privacy does not cover figures on clients' data
            return []
        kinds = []
        if overrides(self._run.task, "validation_data") or roster.validates:
            kinds = [kind for kind in (pb.Work.VALIDATION, pb.Work.PERSONAL) if SCORING[kind] in plan.scored_sections]
        if plan.tests_own_models and roster.tests_own_models:
            kinds.append(pb.Work.PERSONAL_TEST)
        return kinds

    def _on_clients(self, kind: pb.Work.Kind, chosen: BySite, sites: Sites) -> list[Work]:
        plan = self._plan
        round = self._round
        stateful = kind in OWN_MODELS and plan.own_models and plan.keeps_client_state
        groups = plan.reducer.cut(chosen, plan.batch_size if plan.in_lockstep else None, sites.overdue(kind))
        work = [Work(kind, round, site, self._version, clients, shard, stateful) for site, clients, shard in groups]
        return with_messages(self._run, work) if kind in OWN_MODELS else work

    def _add(self, section: str, total: Sum) -> None:
        unscored = self._unscored[section]
        by_client: dict[str, dict[str, float]] = {}
        for result in total.results:
            self._epsilon = max(self._epsilon, result.message.epsilon)
            for report in result.message.clients:
                name = report.client
                if report.outcome == pb.ClientReport.RAISED:
                    log.warning("round %d does not validate the client %r: %.4000s", self._round, name, report.error)
                    unscored[name] = "raised"
                    continue
                values = dict(sorted(report.metrics.items()))
                # Two sites may each have a test client of one name, and neither must hide the other.
                if strict(by_client.get(name, values)) != strict(values):
                    name = f"{name} (site of {result.work.site.ids[0]})"
                by_client[name] = values
        self._scores[section] = Scores(total.totals, by_client)

        unscored |= total.left_out
        for reason, count in total.census.uncounted.items():
            log.warning("round %d does not validate %d of the clients. Their sites' logs name them", self._round, count)
            unscored[f"{count} of the clients"] = reason
        for work in total.missing:
            unscored |= dict.fromkeys(work.owners, "no answer")
        for until, _, first_client in self._run.roster.retired:
            if until == self._round + 1:
                unscored[first_client] = "retired"

    def on_master(self, line: Line, cancel: Cancel) -> None:
        """Test here if that is the master's job, and put all the scores in the line."""
        run = self._run
        with user_code(f"evaluating round {self._round} on the master"):
            if self.master_tests:
                with self._version.open() as model:
                    run.load_model(model)
                evaluator = run.model.evaluator()
                self._scores["test"] = evaluator.test_all(cancel.check_stop)
                self._scores["tests"] = evaluator.test_all(cancel.check_stop, named=True)
            for section, scores in sorted(self._scores.items()):
                self._write(line, section, scores)
        self._plan.budgets.note_evaluation(self._epsilon, run.server.state, line)
        add_answers(run, line, self.master_tests, cancel.check_stop)

        has_own_scores = "personal" in line or "personal_test" in line
        if self._plan.personal and not self._plan.private and not self._round and not has_own_scores:
            log.warning("clients' own models are scored on validation data, and the task has none. Set task.validation")
        if not (self._round or self._plan.global_model_is_whole) and overrides(run.task, "test_sets"):
            log.warning("the figures under `tests` are left out, since with client.local the global model is not whole")
        if unscored := {section: clients for section, clients in sorted(self._unscored.items()) if clients}:
            line["unscored"] = unscored
        run.progress.confusion = self._confusion()
        run.progress.curves = self._curves

    def _write(self, line: Line, section: str, scores: Scores) -> None:
        metrics = self._run.metrics
        is_own = section in ("test", "tests") and self.master_tests

        def shown(values: dict[str, float]) -> dict[str, float]:
            return values if is_own else self._plan.budgets.shown(values, self._run.task, metrics)

        self._curves |= write_section(line, section, scores.totals, metrics, shown)
        for name in filter(scores.totals.is_estimate, metrics):
            _note_estimate(name)
        if scores.by_client:
            line.setdefault("per_client", {})[section] = scores.by_client
            line.setdefault("spread", {})[section] = spread(scores.by_client)

    def _confusion(self) -> list[list[int]] | None:
        """The matrix of the first section that has one."""
        for section in SCORING.values():
            matrix = self._scores.get(section, Scores()).totals.stats.get(CONFUSION)
            if matrix is not None and matrix.numel():
                return matrix.tolist()
        return None
