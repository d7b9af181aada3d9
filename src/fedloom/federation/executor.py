"""The executor at a site. It takes the master for a liar, and holds it to the approved job and to `min_examples`."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

from fedloom.config.jobfile import flatten, load_job
from fedloom.errors import user_code
from fedloom.evaluation.evaluator import TEST_SHARDS, Evaluator, Scores, Tick, chosen_clients
from fedloom.federation import policy, steps
from fedloom.federation.audit import append_line
from fedloom.federation.egress import EgressFilter
from fedloom.federation.offer import CODE, Offer, binding
from fedloom.federation.pseudonyms import Pseudonyms
from fedloom.federation.same_data import refuse_repeats
from fedloom.federation.small_cells import without_small_cells
from fedloom.model.loader import size_of
from fedloom.model.seeding import derive, seed_all
from fedloom.model.tensors import Tensors
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of, strict
from fedloom.task import overrides
from fedloom.tasks.tabular import Csv
from fedloom.transport.wire import probed
from fedloom.worker.executors.client import LocalClient, Plan
from fedloom.worker.executors.lockstep.executor import LockstepExecutor
from fedloom.worker.executors.serial import Executor, Master, Outcome, Trained
from fedloom.worker.job import ServedJob
from fedloom.worker.secure import log_step

log = logging.getLogger("fedloom")


def check_paths(program: Program, offer: Offer, egress: EgressFilter) -> None:
    """Now that the classes are imported, their annotations tell every key that is a path."""
    for component in (program.task, program.algorithm):
        asked, built_in = getattr(offer.job, component.section).options, component.source is None
        for key in sorted(component.path_keys):
            unused = component.options[key] is None and not (built_in and key == "data")
            if not (unused or policy.is_named(asked.get(key))):
                raise egress.refuse(str(policy.unnamed(f"{component.section}.{key}")))
    refuse_repeats(offer.job, egress)


def approved_settings(sent: str, own: Program, offer: Offer, egress: EgressFilter) -> str:
    """The master's settings, if they are the approved ones."""
    theirs = json.loads(sent)
    if not isinstance(theirs, dict):  # `load_job` would take a text for the path of a file here
        raise egress.refuse("approval: the master's settings are no job")
    both = (binding(job.plain()) for job in (load_job(theirs).job, offer.job))
    found, approved = (flatten({key: value for key, value in one.items() if key not in CODE}) for one in both)
    changed = [key for key in found | approved if found.get(key) != approved.get(key)]
    for section in CODE:
        offered = offer.settings[section] | {"name": getattr(own, section).portable()["name"]}
        differing = (key for key, value in theirs[section].items() if strict(offered.get(key)) != strict(value))
        changed += [f"{section}.{key}" for key in differing if not policy.names_in(offered.get(key))]
    if changed:
        raise egress.refuse(f"approval: the master's {changed[0]:.80} is not the one that was approved")
    return json.dumps(theirs | {"algorithm": own.algorithm.portable()})


class _SiteClients(ServedJob):
    """Its clients go by what the master calls them."""

    def __init__(self, own: Program, settings: str, pseudonyms: Pseudonyms) -> None:
        super().__init__(own, settings, 0)
        self._keys = {name: self.key(id) for name, id in pseudonyms.assign("clients", self.ids).items()}
        self.ids = sorted(self._keys)
        with user_code("the task's clients()"):
            self.sizes = [self._probe(self.ids[at]) for at in probed(len(self.ids))]


class _WholeTest(Evaluator):
    """A shard may hold a single example, so the first one answers for all."""

    def test(self, index: int, tick: Tick = lambda: None) -> Scores:
        scores = Scores()
        for shard in range(TEST_SHARDS) if index == 0 else ():
            scores.add(super().test(shard, tick))
        return scores


class SiteExecutor(Executor):
    def __init__(self, own: Program, settings: str, device: torch.device, egress: EgressFilter, minimum: int) -> None:
        offer = egress.job.offer()
        settings = approved_settings(settings, own, offer, egress)
        self._pseudonyms = Pseudonyms(egress.job, egress.run)
        super().__init__(_SiteClients(own, settings, self._pseudonyms), device)
        job, self._egress, self._minimum, self._ids = self.job, egress, minimum, frozenset(self.served.ids)
        self.evaluator = _WholeTest(job, self.served.task, self.model)
        self._kinds = {pb.Work.TRAIN, pb.Work.COUNT}
        if job.eval.every:
            self._kinds |= {pb.Work.VALIDATION, *([pb.Work.PERSONAL] if self.pipeline.personal else [])}
            self._kinds |= {pb.Work.TEST} if job.tests_on_workers() and not job.client.local else set()
        #: The site's own metrics, and the lines that they have. None until the first piece of work.
        self._metrics: Path | None = None
        self._recorded: set[str] = set()
        #: The clients that have raised under `round.on_error: skip`, and so have yet to be counted.
        self._unread: set[str] = set()
        self._blanked: set[tuple[str, str]] = set()
        with user_code("counting the examples"):
            self._check_clients(self.served.ids)
            if pb.Work.TEST in self._kinds:
                self._check_test_data()

    def _need(self, size: int, what: str) -> None:
        if 0 < size < self._minimum:
            raise self._egress.refuse(
                f"policy.min_examples: {what} would come from fewer than {self._minimum} examples"
            )

    def _check_clients(self, clients: Sequence[str]) -> None:
        """One small client refuses the job, since leaving it out would tell of it by the difference."""
        served, job, approved = self.served, self.job, self._egress.job.decided
        validates = (job.eval.every or self.pipeline.weighting.metric) and overrides(served.task, "validation_data")
        for client in clients:
            self._unread.discard(client)
            with self._reading(client):
                self._need(size := len(served.data(client)), "a client's upload")  # type: ignore[arg-type]
                if not approved and (reason := steps.why_approval_is_needed(job, self._minimum, size)):
                    raise self._egress.refuse(reason, policy.NeedsApproval)
            with self._reading(client):
                seed_all(derive(job.seed, "data", client))
                if validates and (held := served.task.validation_data(served.key(client))) is not None:
                    self._need(size_of(held, "validation_data()"), "a client's validation figures")

    @contextmanager
    def _reading(self, client: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self.job.round.on_error != "skip" or self._egress.refusal:
                raise
            self._unread.add(client)

    def _check_test_data(self) -> None:
        data = self.evaluator.test_data
        if not isinstance(data, Mapping):
            self._need(0 if data is None else size_of(data, "test_data()"), "the test figures")
            return
        keys = {str(key): key for key in data}
        parts = {name: data[keys[id]] for name, id in self._pseudonyms.assign("test", sorted(keys)).items()}
        sizes = [size_of(parts[name], "test_data()") for name in chosen_clients(self.job, sorted(parts))]
        for size in sizes if self.job.eval.per_client else [sum(sizes)]:
            self._need(size, "the test figures")
        self.evaluator.test_data = parts

    def carry_out(self, work: pb.Work, master: Master) -> Outcome:
        in_run = (work.kind == pb.Work.TRAIN) <= work.round <= self.job.rounds + (work.kind == pb.Work.COUNT)
        known = self._ids.issuperset(work.clients) and len(set(work.clients)) == len(work.clients)
        if work.kind not in self._kinds or not in_run or not known or (work.kind == pb.Work.TEST and work.clients):
            raise self._egress.refuse("approval: the master asks for work that the approved job does not have")
        self._check_clients(sorted(self._unread.intersection(work.clients)))
        if self._metrics is None:
            self._metrics = self._open_folder()
        outcome = super().carry_out(work, master)
        values = outcome.totals.values(self.served.metrics)
        if values:
            self._record(self._metrics, work, values)
        if self.job.secure:
            return outcome
        least = self._minimum * self._passes(work, outcome.result) if self._minimum > 1 else 1
        return outcome._replace(totals=without_small_cells(outcome.totals, self.served.metrics, values, least))

    def _passes(self, work: pb.Work, result: pb.Result) -> int:
        """How often one example can count in the work's metrics."""
        if work.kind != pb.Work.TRAIN:
            return 1
        client = self.job.client
        if not client.steps:
            return client.epochs or 1
        used = client.steps * client.batch_size * client.accumulate
        return max((math.ceil(used / report.examples) for report in result.clients if report.examples), default=1)

    def _plan(self, round: int, client: str, data: Any, position: int) -> Plan:
        """At the end of a pass, a few steps may meet too few examples. They then start a batch later."""
        for skipped in range(self._minimum + 1 if self.job.client.steps else 1):
            plan = super()._plan(round, client, data, position + skipped)
            if (used := _distinct(plan.draws(), self._minimum)) == self._minimum:
                break
        self._need(used, "a client's upload")
        return plan

    def _train(self, client: LocalClient, plan: Plan, stored: Tensors, master: Master) -> Trained:
        trained = super()._train(client, plan, stored, master)
        if client.steps < len(plan.steps) and not overrides(self.served.task, "train_client"):  # it stopped early
            taken = islice(plan.draws(), sum(plan.steps[: client.steps]))
            self._need(_distinct(taken, self._minimum), "a client's upload")
        return trained

    def _client(self, data: object, plan: Plan, master: Master) -> LocalClient:
        def stepped(client: LocalClient) -> None:
            master.tick()
            log_step(client, self.job.log.every)

        return LocalClient(self._resident, self.message, self._without_rare_values(data, plan), plan, stepped)

    def _without_rare_values(self, data: object, plan: Plan) -> object:
        """A table's model has sums and weights for each column, which would show the few values of a sparse one."""
        if not (isinstance(task := self.served.task, Csv) and type(data) is TensorDataset):
            return data
        inputs, *others = data.tensors
        used = torch.cat([indices for indices, _ in plan.draws()]).unique()
        filled = inputs.isfinite()[used].sum(0)
        if not (rare := (filled > 0) & (filled < self._minimum)).any():
            return data
        for column, is_rare in zip(task.schema.features, rare, strict=False):  # Only numbers, which come first, can be.
            if is_rare and (plan.client, column.name) not in self._blanked:
                self._blanked.add((plan.client, column.name))
                log.warning(
                    "client %r trains with gaps for the column %r in each round that meets fewer than %d of its "
                    "values (policy.min_examples)",
                    *(plan.client, column.name, self._minimum),
                )
        return TensorDataset(inputs.masked_fill(rare, torch.nan), *others)

    def _open_folder(self) -> Path:
        """Gives the path of the run's metrics."""
        folder = self._egress.job.folder_for(self._egress.run)
        self._pseudonyms.explain(folder)
        path = folder / "metrics.jsonl"
        with suppress(FileNotFoundError):
            self._recorded.update(path.read_text(errors="replace").splitlines())
        return path

    def _record(self, path: Path, work: pb.Work, values: Mapping[str, float]) -> None:
        """Keep the site's own metrics. A round that runs again gives the same line, which is not written twice."""
        section, clients = pb.Work.Kind.Name(work.kind).lower(), list(work.clients)
        line = strict({"round": work.round, "clients": clients, section: values})
        if (text := json.dumps(line)) not in self._recorded:
            self._recorded.add(text)
            append_line(path, line)
        figures = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        log.info("round %d: %s %s%s", work.round, section, figures, f" ({some_of(clients)})" if clients else "")


class LockstepSiteExecutor(SiteExecutor, LockstepExecutor):
    """A stack's clients get their plans and their data from the site's methods too."""


def _distinct(draws: Iterable[Any], enough: int) -> int:
    """How many different examples the batches hold, counted up to `enough`."""
    seen: set[int] = set()
    for indices, _ in draws:
        seen.update(indices.tolist())
        if len(seen) >= enough:
            return enough
    return len(seen)
