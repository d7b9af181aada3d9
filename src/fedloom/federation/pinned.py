"""Holding a running job to what its approval pins: the members of a secure sum, and the number of sums."""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom.aggregation.work import SCORING
from fedloom.federation import members
from fedloom.federation.allowance import ANALYSIS, STATISTICS, TRAINING
from fedloom.federation.egress import EgressFilter
from fedloom.federation.policy import NeedsApproval
from fedloom.model.tensors import Tensors
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.secure.client import Input, SecAggClient
from fedloom.secure.masks import digest
from fedloom.secure.messages import Answer, Member, Step, Terms
from fedloom.system.text import some_of
from fedloom.worker.rules import SiteRule
from fedloom.worker.secure import digest_of
from fedloom.worker.work import MasterProxy


class Meter:
    """Charges each sum to the job's approval."""

    def __init__(self, egress: EgressFilter) -> None:
        self._egress = egress
        self._job = egress.job.offer().job
        self._monthly_runs = egress.job.own_settings().policy.monthly_runs
        # The same model gives another sum under other settings, even if one approval covers both.
        settings = egress.job.offer().settings
        is_variant = settings != egress.job.holder.offer().settings
        self._variant = [json.dumps(settings, sort_keys=True).encode()] if is_variant else []

    def charge(self, kind: str, round: int, model: bytes) -> None:
        self._charge(self._egress.run, kind, digest([str(round).encode(), model, *self._variant]))

    def charge_statistics(self, answer: bytes) -> None:
        """Each different answer counts as a run. `answer` is its hash."""
        self._charge(answer.hex(), STATISTICS, b"")

    def _charge(self, run: str, kind: str, request: bytes) -> None:
        try:
            self._egress.job.allowance.charge(self._job, self._monthly_runs, run, kind, request)
        except NeedsApproval as spent:
            raise self._egress.refuse(str(spent), NeedsApproval) from None


class PinnedClient(SecAggClient):
    """A federation site's half of a secure sum. It counts each new input, and signs only for the approved members."""

    def __init__(self, egress: EgressFilter, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._egress = egress
        self._offer = egress.job.offer()
        self._meter = Meter(egress)

    def hold(self, held: Input) -> Member:
        self.forget(keep_buffered=not held.is_buffered)
        # A count of the clients that have examples depends on no model, so asking again shows nothing.
        if not self._offer.stats and "count" not in held.encoders:
            kind = next((kind for kind in (*SCORING.values(), ANALYSIS) if kind in held.encoders), TRAINING)
            self._meter.charge(kind, held.round, held.model)
        # Once enough new rows have come in, a sum on an earlier model is a new sum.
        return super().hold(replace(held, data=held.data + self._egress.data_edition))

    def answer(self, asked: bytes) -> tuple[Answer, np.ndarray | None]:
        try:
            terms = Step.model_validate_json(asked).terms
        except ValueError:
            raise self.refusal("the master's step makes no sense") from None
        if terms and self._offer.members:
            self._check_members(terms.fingerprints, self._offer.members.values())
        answer, upload = super().answer(asked)
        if terms and answer.key:
            self._before_signing(terms)
        return answer, upload

    def _before_signing(self, terms: Terms) -> None:
        if not self._offer.members:  # as in an offer that an earlier release has stored
            found = terms.fingerprints
            self._check_members(found, self._egress.job.first_members(found))
        if self._offer.stats:
            try:
                self._meter.charge_statistics(digest(sorted(member.pack() for member in terms.members)))
            except NeedsApproval:
                self.forget()
                raise

    def _check_members(self, found: set[str], pinned: Collection[str]) -> None:
        if strangers := found.difference(pinned):
            raise self.refusal(f"the sum has a site that was not approved, {min(strangers)}", "approval")
        if len(found) >= (self._offer.job.round.min_sites or len(pinned)):
            return
        lacking = sorted(set(pinned) - found)
        raise self.refusal(
            f"the sum lacks {some_of(lacking)}, and its difference from a whole sum would show what they add. Other "
            "members need a new approval.",
            "approval",
        )

    def refusal(self, reason: str, rule: str = "secure aggregation") -> Exception:
        """Sites that this one knows are called by their names."""
        names = members.accepted(self._egress.job.site).names
        for fingerprint, name in names.items():
            reason = reason.replace(fingerprint, name).replace(f"{fingerprint:.19}", name)
        return super().refusal(reason, rule)


class CountedModels(SiteRule):
    """Counts the sums that leave with no mask. A round's pieces of work on one model are one sum."""

    def __init__(self, egress: EgressFilter, kinds: Collection[int]) -> None:
        self._meter = Meter(egress)
        self._kinds = kinds
        self._model = b""

    def receive_model(self, broadcast: Tensors) -> None:
        self._model = digest_of(broadcast)

    def begin_work(self, work: pb.Work, master: MasterProxy) -> MasterProxy:
        if work.kind in self._kinds:
            self._meter.charge(SCORING.get(work.kind, TRAINING), work.round, self._model)
        return master


def counting_rules(egress: EgressFilter, plan: Plan) -> list[SiteRule]:
    """`PinnedClient` counts what leaves under masks, since it has hashed the model already."""
    if plan.reducer.sees_clients:
        return [CountedModels(egress, {pb.Work.TRAIN, *SCORING})]
    if plan.records_each_client:
        return [CountedModels(egress, set(SCORING))]
    return []
