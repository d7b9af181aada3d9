"""The rules that hold a site's executor to the approved job and to `min_examples`."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from fedloom.aggregation.work import IN_SHARDS
from fedloom.config.jobfile import flatten
from fedloom.evaluation.evaluator import chosen_clients
from fedloom.evaluation.further_tests import join_sets, split_sets
from fedloom.evaluation.metrics import Totals
from fedloom.federation import policy, steps
from fedloom.federation.audit import append_line
from fedloom.federation.egress import EgressFilter
from fedloom.federation.pseudonyms import Pseudonyms
from fedloom.federation.small_cells import without_small_cells
from fedloom.model.loader import Draw, size_of
from fedloom.plan import Plan
from fedloom.privacy.releases import Declaration, Kind, declare
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of, strict
from fedloom.task import overrides
from fedloom.worker.door import SUBJECTS
from fedloom.worker.job import Workload
from fedloom.worker.rules import SiteRule
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.work import MasterProxy, PreparedClient, WorkOutput

log = logging.getLogger("fedloom")


class ApprovedWork(SiteRule):
    """The master gets only the kinds of work, the rounds and the clients that the approved job has."""

    def __init__(self, workload: Workload, plan: Plan, egress: EgressFilter) -> None:
        job = workload.job
        self._egress = egress
        self._rounds = job.rounds
        self._held_out = frozenset(plan.holdout.among(workload.ids))
        self._others = frozenset(workload.ids) - self._held_out
        self.kinds = {pb.Work.TRAIN, pb.Work.COUNT}
        if job.eval.every:
            self.kinds.add(pb.Work.VALIDATION)
            if plan.personal:
                self.kinds.add(pb.Work.PERSONAL)
            if plan.tests_own_models:
                self.kinds.add(pb.Work.PERSONAL_TEST)
            if self._held_out:
                self.kinds.add(pb.Work.HOLDOUT)
            # The offer decides, since a site's own cluster.parallel must not add to what was approved.
            if egress.job.offer().job.tests_on_workers() and "test" in plan.scored_sections:
                self.kinds.update(IN_SHARDS)

    def check_work(self, work: pb.Work) -> None:
        if work.kind not in self.kinds or not self._is_in_run(work) or not self._has_own_clients(work):
            raise self._egress.refuse("approval: the master asks for work that the approved job does not have")

    def _is_in_run(self, work: pb.Work) -> bool:
        # Round 0 evaluates the starting model, and a count is for the round that comes next.
        first = 1 if work.kind == pb.Work.TRAIN else 0
        last = self._rounds + 1 if work.kind == pb.Work.COUNT else self._rounds
        return first <= work.round <= last

    def _has_own_clients(self, work: pb.Work) -> bool:
        if work.kind in IN_SHARDS:
            return not work.clients
        named = set(work.clients)
        allowed = self._held_out if work.kind == pb.Work.HOLDOUT else self._others
        if work.kind == pb.Work.COUNT:
            allowed = self._others | self._held_out
        return named <= allowed and len(named) == len(work.clients)


class MinExamples(SiteRule):
    """Each upload and each figure comes from at least `policy.min_examples` examples."""

    needs_whole_test = True  # a shard may hold a single example

    def __init__(self, workload: Workload, plan: Plan, egress: EgressFilter, minimum: int) -> None:
        self._workload = workload
        self._job = workload.job
        self._plan = plan
        self._egress = egress
        self._minimum = minimum
        is_scored = self._job.eval.every or plan.weighting.metric
        self._validates = is_scored and overrides(workload.task, "validation_data")
        #: The clients that have raised under `round.on_error: skip`, and so have yet to be counted.
        self._unread: set[str] = set()
        self._check_clients(workload.ids)

    def _require(self, examples: int, what: str) -> None:
        if 0 < examples < self._minimum:
            units = "persons" if self._workload.unit else "examples"
            raise self._egress.refuse(f"policy.min_examples: {what} would come from fewer than {self._minimum} {units}")

    def _check_clients(self, clients: Iterable[str]) -> None:
        """One small client refuses the job, since leaving it out would tell of it by the difference."""
        approved_by_a_person = self._egress.job.decided
        for client in clients:
            self._unread.discard(client)
            with self._reading(client):
                self._check_training_data(client, bool(approved_by_a_person))
            if self._validates:
                with self._reading(client):
                    self._check_validation_data(client)
            with self._reading(client):
                self._check_further_data(client)

    def _check_further_data(self, client: str) -> None:
        if client in self._plan.holdout:
            self._require(sum(map(len, self._workload.holdout_data(client))), "a client's holdout figures")
        elif self._plan.tests_own_models:
            self._require(sum(map(len, self._workload.own_test_data(client))), "a client's personal_test figures")

    def _check_training_data(self, client: str, approved_by_a_person: bool) -> None:
        examples = len(self._workload.data(client))
        self._require(examples, "a client's upload")
        if approved_by_a_person:
            return
        reason = steps.why_approval_is_needed(self._job, self._minimum, examples)
        if reason:
            raise self._egress.refuse(reason, policy.NeedsApproval)

    def _check_validation_data(self, client: str) -> None:
        data = self._workload.validation_data(client)
        if data is not None:
            self._require(len(data), "a client's validation figures")

    @contextmanager
    def _reading(self, client: str) -> Iterator[None]:
        """If the job skips clients that raise, such a client is counted again when the master asks for it."""
        try:
            yield
        except Exception:
            if not self._plan.skips_errors or self._egress.refusal:
                raise
            self._unread.add(client)

    def check_test_data(self, data: Any) -> None:
        if data is None:
            return
        if isinstance(data, Mapping):
            sizes = [size_of(data[client], "test_data()") for client in chosen_clients(self._job, sorted(data))]
        else:
            sizes = [size_of(data, "test_data()")]
        if not self._plan.records_each_client:
            sizes = [sum(sizes)]
        for size in sizes:
            self._require(size, "the test figures")

    def check_work(self, work: pb.Work) -> None:
        self._check_clients(sorted(self._unread.intersection(work.clients)))

    def skips_batch(self, batch_plan: BatchPlan, skipped: int) -> bool:
        """At the end of a pass, a few steps may meet too few examples. They then start a batch later."""
        examples = self._different_examples(batch_plan.draws())
        if examples < self._minimum and self._job.client.steps and skipped < self._minimum:
            return True
        self._require(examples, "a client's upload")
        return False

    def after_training(self, prepared: PreparedClient) -> None:
        """An algorithm may have stopped early. A task's own loop counts its steps in its own way."""
        taken = prepared.client.steps
        batch_plan = prepared.batch_plan
        if taken < len(batch_plan.steps) and not overrides(self._workload.task, "train_client"):
            used = islice(batch_plan.draws(), sum(batch_plan.steps[:taken]))
            self._require(self._different_examples(used), "a client's upload")

    def _different_examples(self, draws: Iterable[Draw]) -> int:
        """How many the batches hold, counted up to the minimum."""
        seen: set[int] = set()
        for indices, _ in draws:
            seen.update(indices.tolist())
            if len(seen) >= self._minimum:
                return self._minimum
        return len(seen)


class SmallCells(SiteRule):
    """No count in the metrics, such as a cell of a confusion matrix, comes from fewer than `min_examples` examples."""

    def __init__(self, workload: Workload, minimum: int) -> None:
        self._settings = workload.job.client
        self._metrics = workload.metrics
        self._minimum = minimum
        declared = declare(workload.job, may_shard=True).values()
        #: Noise hides a small count, and under masks the master sees only the sum over all sites.
        self._plain = {one.subject for one in declared if one.kind is Kind.PLAIN}

    def release(self, work: pb.Work, output: WorkOutput) -> WorkOutput:
        if SUBJECTS[work.kind] not in self._plain:
            return output
        least = self._minimum * self._passes(work, output.result) if self._minimum > 1 else 1

        def merged(totals: Totals) -> Totals:
            return without_small_cells(totals, self._metrics, totals.values(self._metrics), least)

        if work.kind == pb.Work.TESTS:
            by_name = {name: merged(totals) for name, totals in split_sets(output.totals).items()}
            return output._replace(totals=join_sets(by_name))
        return output._replace(totals=merged(output.totals))

    def _passes(self, work: pb.Work, result: pb.Result) -> int:
        """How often one example can count in the work's metrics."""
        settings = self._settings
        if work.kind != pb.Work.TRAIN:
            return 1
        if not settings.steps:
            return settings.epochs or 1
        used = settings.steps * settings.batch_size * settings.accumulate
        return max((math.ceil(used / report.examples) for report in result.clients if report.examples), default=1)


class ReleaseAudit(SiteRule):
    """Each release gets a line in the site's audit, with its kind."""

    keeps_progress = True  # it has no line, and two reports would give one batch's loss

    def __init__(self, egress: EgressFilter) -> None:
        self._audit = egress.job.audit

    def audit(self, work: pb.Work, leaving: Sequence[Declaration]) -> None:
        self._audit.note("release", round=work.round, kinds={one.subject: str(one.kind) for one in leaving})


class SiteRecord(SiteRule):
    """The site keeps its own metrics in the run's folder, whole, beside the list of who is who."""

    def __init__(self, workload: Workload, egress: EgressFilter, pseudonyms: Pseudonyms) -> None:
        self._workload = workload
        self._job = egress.job
        self._pseudonyms = pseudonyms
        self._path: Path | None = None
        self._lines: set[str] = set()

    def begin_work(self, work: pb.Work, master: MasterProxy) -> MasterProxy:
        if self._path is None:
            self._path = self._open_folder()
        return master

    def _open_folder(self) -> Path:
        """Gives the path of the run's metrics."""
        folder = self._job.folder_for(self._workload.run)
        self._pseudonyms.explain(folder)
        path = folder / "metrics.jsonl"
        with suppress(FileNotFoundError):
            self._lines.update(path.read_text(errors="replace").splitlines())
        return path

    def record(self, work: pb.Work, output: WorkOutput) -> None:
        """A round that runs again gives the same line, which is not written twice."""
        metrics = self._workload.metrics
        values: dict[str, Any] = output.totals.values(metrics)
        if work.kind == pb.Work.TESTS:
            values = {name: totals.values(metrics) for name, totals in split_sets(output.totals).items()}
        if not values:
            return
        assert self._path is not None
        section = pb.Work.Kind.Name(work.kind).lower()
        clients = list(work.clients)
        line = strict({"round": work.round, "clients": clients, section: values})
        text = json.dumps(line)
        if text not in self._lines:
            self._lines.add(text)
            append_line(self._path, line)
        figures = ", ".join(f"{name} {value:.4g}" for name, value in flatten(values).items())
        whose = f" ({some_of(clients)})" if clients else ""
        log.info("round %d: %s %s%s", work.round, section, figures, whose)
