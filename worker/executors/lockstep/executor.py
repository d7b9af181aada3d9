"""The lockstep executor. It cuts a group into stacks, and trains each stack's clients in batched passes.

Whatever goes wrong in a stack, its clients are trained again one by one. That finds the client that is at fault,
and gives the same result on every worker.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext

from torch import Tensor

from fedloom.aggregation.mean import total, weight_of
from fedloom.errors import FedloomError, Interrupted
from fedloom.evaluation.evaluator import Scores
from fedloom.evaluation.metrics import Totals
from fedloom.model import optimizers, torch_private
from fedloom.model.batched import signature
from fedloom.model.seeding import derive, seed_all
from fedloom.model.streams import seeded
from fedloom.model.tensors import Tensors, is_finite, under
from fedloom.protos import control_pb2 as pb
from fedloom.task import is_built_in
from fedloom.transport.channel import Disconnected
from fedloom.worker.executors.client import tolerate_single_values
from fedloom.worker.executors.fused import FusedExecutor
from fedloom.worker.executors.lockstep import limits, rehearsal, shared, steps
from fedloom.worker.executors.lockstep.feed import Feed
from fedloom.worker.executors.lockstep.stack import Stack
from fedloom.worker.executors.serial import Group, Master, Member, Outcome, check_conduct

log = logging.getLogger("fedloom")


class LockstepExecutor(FusedExecutor):
    def start(self, tensors: Tensors) -> None:
        super().start(tensors)
        self._widths: dict[str, limits.Widths] = {}
        self._said: set[str] = set()
        # The master's job has been checked, but not with this worker's task and ranks.
        limits.check_lockstep(self.job, type(self.served.task), self.algorithm)
        findings = rehearsal.examine(self.served, self._resident)
        if findings.obstacle:
            raise limits.refusal(findings.obstacle)
        self._may_share = findings.may_share and self._only_deltas

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("client.lockstep trains some clients one by one, since %s", text)

    def _train_members(self, group: Group) -> None:
        feed, clients = Feed(self._resident.loader, self.model.device), group.work.clients
        may_share = self._may_share and shared.may_share(self._resident, group.work.round)
        # By whether they share the global weights: those that wait for a stack to fill, and its size.
        waiting: dict[bool, list[Member]] = {False: [], True: []}
        sizes: dict[bool, int] = {}
        for place, id in enumerate(clients):
            if member := self._enrol(id, group):
                sharing, left = may_share and len(member.plan.steps) == 1, len(clients) - place
                with self._training(member.report, group):
                    if sharing not in sizes:
                        sizes[sharing] = math.ceil(left / math.ceil(left / self._width(member, sharing)))
                    if group.work.announce and sizes[sharing] > 1:
                        feed.load_ahead(member)
                    waiting[sharing].append(member)
            del member
            for sharing, members in waiting.items():
                if members and (len(members) == sizes[sharing] or place == len(clients) - 1):
                    self._train_together(members, sharing, feed, group)
                    members.clear()

    def _width(self, member: Member, sharing: bool) -> int:
        loaded = limits.first_batch(self._resident, member.client.data, member.plan)
        try:
            if (kind := signature(loaded.batch)) not in self._widths:
                self._load_global()
                self._widths[kind] = limits.widths(self._resident, loaded)
        except Exception as error:  # The client's own training will tell whether the fault is its own.
            if torch_private.is_out_of_memory(error):
                raise
            return 1
        if (width := self._widths[kind].shared if sharing else self._widths[kind].stacked) == 1:
            self._say_once("the model and its batches are too large to gain from it")
        return width

    def _train_together(self, members: list[Member], sharing: bool, feed: Feed, group: Group) -> None:
        if len(members) == 1:
            self._train_alone(members[0], group)
            return
        rows = sorted(members, key=lambda member: (-len(member.plan.steps), -member.client.examples))
        try:
            trained = self._train_rows(rows, sharing, feed)
        except (Disconnected, Interrupted):
            raise
        except (Exception, SystemExit) as error:
            if torch_private.is_out_of_memory(error):  # Another worker might have had enough.
                raise FedloomError(
                    f"{len(members)} clients in lockstep ran out of memory in round {group.work.round}. "
                    "Lower cluster.group_size, or put fewer workers on the device."
                ) from error
            trained = limits.reason_of(error)
        if isinstance(trained, str):
            self._train_one_by_one(members, trained, group)
        elif isinstance(trained, Stack):
            places = {member.client.id: row for row, member in enumerate(rows)}
            for member in members:
                with self._training(member.report, group):
                    trained.give(places[member.client.id])
                    self._conclude(member, group)
        else:
            self._add_mean(members, trained, group)

    def _train_one_by_one(self, members: list[Member], reason: str, group: Group) -> None:
        for member in members:
            afresh = self._client(member.client.data, member.plan, group.master)
            self._train_alone(member._replace(client=afresh), group)
        if all(member.report.outcome == pb.ClientReport.DONE for member in members):
            self._say_once(reason)

    def _train_rows(self, members: Sequence[Member], sharing: bool, feed: Feed) -> Stack | Tensor | str:
        """Gives their weights, or their mean delta if the job needs no more, or why they must train one by one."""
        model, first, totals = self.model, members[0], [Totals() for _ in members]
        seed_all(first.plan.seed, model.device)
        self._load_global()
        model.set_training(True)
        for member, own in zip(members, totals, strict=True):
            member.client.reported = own
        single = tolerate_single_values(model.module) if any(one.plan.has_single() for one in members) else None
        trained: Stack | Tensor
        with single or nullcontext(), seeded(self._resident.streams, first.plan.seed):
            if sharing:
                (parts,) = feed.steps(members)
                shared.mean_gradient(self._resident, members, parts, self._shares(members), totals)
                optimizers.step(first.client.optimizer)
                self._stepped(members, 1)
                trained = model.changes(self.message)["parameters"]
            else:
                trained = self._take_steps(members, feed, totals)
        if isinstance(trained, Stack) and self._only_deltas:
            model.checked_runs()
            trained = trained.mean_delta(self._shares(members))
        for member in members:
            member.client.steps = member.client.clipped_at = len(member.plan.steps)
        # A kernel may multiply a neighbour's values by zero, which leaves them out only if they are finite.
        tensors = trained.parameters if isinstance(trained, Stack) else [trained]
        finite = all(map(is_finite, tensors)) and math.isfinite(sum(own.sums["loss"] for own in totals))
        return trained if finite else "their values were not finite together"

    def _shares(self, members: Sequence[Member]) -> list[float]:
        weights = [weight_of(self.pipeline.weighting, member.client.examples, 0) for member in members]
        whole = total(weights)
        return [weight / whole for weight in weights]

    def _stepped(self, members: Sequence[Member], steps: int) -> None:
        for member in members[: None if self.job.log.every else 1]:
            member.client.stepped_to(steps)

    def _take_steps(self, members: Sequence[Member], feed: Feed, totals: Sequence[Totals]) -> Stack:
        model, settings, stack = self.model, self.job.client, Stack(self._resident, len(members))
        for row, (client, _, stored, _) in enumerate(members):
            client.state = under("algorithm", stored)
            if settings.local:
                self.personal.load_local(stored)
                stack.take(row)
        each = [self.algorithm._correction(member.client) for member in members]
        corrections = steps.Corrections(stack, model.layout, self.message.get("parameters"), each)
        optimizer = self._optimizer(stack, members)
        for step, parts in enumerate(feed.steps(members)):
            found, rows = [], parts[-1].rows.stop
            for part in parts:
                seed_all(derive(members[part.rows.start].plan.seed, step), model.device)
                found.append(stack.gradients(part, totals))
            gradients = stack.joined(found)
            if settings.clip:
                steps.clip(gradients, settings.clip)
            corrections.apply(gradients, rows)
            optimizer.step(gradients, rows)
            self._stepped(members[:rows], step + 1)
        corrections.hand_back()
        for member, correction in zip(members, each, strict=True):
            member.client.steps = len(member.plan.steps)
            self.algorithm._corrected(member.client, correction)
        return stack

    def _optimizer(self, stack: Stack, members: Sequence[Member]) -> steps.OneOptimizer | steps.OwnOptimizers:
        first, settings = members[0].client, self.job.client
        spec = settings.optimizer_at(first.round)
        # A user's upload() may read the client's optimizer.
        unread = is_built_in(type(self.algorithm).upload)
        if spec.name in optimizers.ELEMENTWISE and settings.state == "reset" and unread:
            return steps.OneOptimizer(stack, spec, first.lr)
        own = steps.OwnOptimizers(stack, spec, first.lr)
        for member, optimizer in zip(members, own.each, strict=True):
            member.client.optimizer = optimizer
            self._optimizer_state.before(member.client, member.stored)
        return own

    def _conclude(self, member: Member, group: Group) -> None:
        """From here on, a client goes the serial executor's way, on the resident model."""
        client = member.client
        if "optimizer" in vars(client):
            steps.move_to(client.optimizer, self.model.trained)
            self.model.set_training(True)
        versions = {name: torch_private.version(tensor) for name, tensor in client.message.items()}
        optimizer = self._optimizer_state.export(client)
        upload = self._upload(client)
        check_conduct(self.algorithm, client, versions)
        self._add(member, self._trained(client, member.plan, upload, optimizer, group.master), group)

    def _add_mean(self, members: Sequence[Member], delta: Tensor, group: Group) -> None:
        results = []
        for client, _, _, report in members:
            assert client.reported is not None
            group.totals.add(client.reported)
            results.append(self._report(client, client.reported, report))
        group.sum.add_mean(results, delta)

    def _evaluate(self, work: pb.Work, master: Master) -> Outcome:
        if work.kind != pb.Work.VALIDATION:
            return super()._evaluate(work, master)

        def begin(client: str) -> object:
            if work.announce:
                master.begin(client)
            return self.served.key(client)

        try:
            self._load_global()
            scores: Scores = self.evaluator.validate_all(list(work.clients), begin, master.tick)
        except (Disconnected, Interrupted):
            raise
        except (Exception, SystemExit) as error:
            if torch_private.is_out_of_memory(error):
                with self._guarded(None, f"validating round {work.round}", "eval.batch_size"):
                    raise
            return super()._evaluate(work, master)
        reports = (pb.ClientReport(client=client, metrics=values) for client, values in scores.by_client.items())
        return Outcome(pb.Result(clients=reports), scores.totals, {})
