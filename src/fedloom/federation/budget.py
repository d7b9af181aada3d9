"""Example-level privacy at a site: each data set's budget over all jobs, and what must then stay unsaid."""

import json
import logging
import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from torch import Tensor

from fedloom.config.components import ParentKeys
from fedloom.datasets.cells import Numbers
from fedloom.datasets.features import Column
from fedloom.dpsgd.account import Account
from fedloom.dpsgd.ledger import DataSource, Ledger, Release, snapshot
from fedloom.dpsgd.spending import DpSgd
from fedloom.errors import UnskippableError, user_code
from fedloom.federation import policy
from fedloom.federation.egress import EgressFilter
from fedloom.federation.policy import SiteSettings
from fedloom.federation.site import SiteFolder
from fedloom.federation.site_ledger import account_of, begin_ledger, ledger_folder
from fedloom.model.noise import digest
from fedloom.program import Program
from fedloom.tasks.tabular import Csv
from fedloom.worker.budget import PrivacyLedgerRule, RequestDigests, exceeds, loose_delta, overdrawn_in_run
from fedloom.worker.job import Workload
from fedloom.worker.rules import SiteRule
from fedloom.worker.trainers.batch_plan import BatchPlan

#: With less noise than this, a batch that happens to be small shows its few examples.
_AMPLE_NOISE = 0.5
_NO_CLASS = -1

log = logging.getLogger("fedloom")


@cache
def _warn_of_unread(column: str, effect: str) -> None:
    log.warning("the job cannot read some cells of %r, so %s. Its master is not told", column, effect)


@dataclass(frozen=True)
class _QuietColumn(Column):
    decimal: str | None = None

    def read(self, cell: str, numbers: Numbers, trained: bool = False, line: int | None = None) -> float | None:
        """Read the cell on its own, since one row must not decide the decimal mark of the others."""
        own = Numbers(self.decimal)
        try:
            value = super().read(cell, own)
            if value is None:
                _warn_of_unread(self.name, "without task.decimal it takes the dot in 1.234 for a decimal point")
                return own.settle(cell, may_be_european=False)
            return value
        except ValueError:
            _warn_of_unread(self.name, "their rows teach it nothing" if self.required else "they count as gaps")
            return _NO_CLASS if self.required and self.codes else math.nan


class QuietCsv(Csv):
    """No feature or target makes it fail, or is taken for a column's name. Else a master could test for a value."""

    def __init__(self, **kwargs: ParentKeys) -> None:
        super().__init__(**kwargs)
        schema = self.schema
        *features, target = (
            _QuietColumn(**vars(column), decimal=schema.decimal) for column in (*schema.features, schema.target)
        )
        self.schema = replace(schema, features=features, target=target, search=False, needs_person=False)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """DP-SGD gives it one example at a time, and drops a gradient that is not finite."""
        if not self.schema.target.codes:
            return super().loss(output, target)
        return super().loss(output, target.clamp(min=0)) * (target != _NO_CLASS).all()


def spent(site: SiteFolder, settings: SiteSettings, names: list[str]) -> dict[str, float]:
    """Each data set's ε over all jobs, at the policy's δ. Changes nothing."""
    ledger = snapshot(ledger_folder(site))
    sources = (DataSource(name, settings.place(name, site.folder)) for name in names)
    return {source.name: account_of(ledger, source).spent(settings.policy.delta) for source in sources}


class SiteBudget:
    """`policy.max_epsilon` limits each data set over all jobs, and `privacy.epsilon` all runs under one approval."""

    def __init__(
        self,
        own: Program,
        workload: Workload,
        dp_sgd: DpSgd,
        digests: RequestDigests,
        egress: EgressFilter,
        settings: SiteSettings,
    ) -> None:
        site = egress.job.site
        self.ledger = Ledger(begin_ledger(site))
        self._workload = workload
        self._dp_sgd = dp_sgd
        self._digests = digests
        self._egress = egress
        self._policy = settings.policy
        self._approval = egress.job.approval
        names = policy.trained_on(egress.job.offer().job)
        self._sources = tuple(DataSource(name, settings.place(name, site.folder)) for name in names)
        if not self._sources:  # a task that names no data set has its own, or finds it by itself
            self._sources = (DataSource(f"task {own.task.portable()['name']}", ""),)

    @cached_property
    def _split(self) -> str:
        """Under one split, an example stays in one client. Other keys give another split, even of the same data."""
        clients = [(client, self._digests.data(client)) for client in self._workload.ids]
        return digest([json.dumps([self._digests.task, clients]).encode()])[:32]

    @cached_property
    def _data_accounts(self) -> dict[str, Account]:
        return {source.name: account_of(self.ledger, source) for source in self._sources}

    @cached_property
    def _approval_account(self) -> Account:
        approval = self._approval
        return self.ledger.account(lambda release: release.split if release.approval == approval else None)

    def label(self, release: Release) -> Release:
        return release._replace(split=self._split, sources=self._sources, approval=self._approval)

    def overdrawn(self, release: Release) -> UnskippableError | None:
        return self._overdrawn_data_set(release) or self._overdrawn_approval(release)

    def _overdrawn_data_set(self, release: Release) -> UnskippableError | None:
        limit = self._policy.max_epsilon
        delta = self._policy.delta
        if not limit:
            return None
        for name, account in self._data_accounts.items():
            if exceeds(self.ledger, account, self._split, release, limit, delta):
                text = (
                    f"policy.max_epsilon: this round would take {name!r} past its budget of {limit:g} at δ = {delta:g}."
                )
                if release.after:
                    text += f" To keep the model so far, run the job with rounds={release.round - 1}."
                return policy.PolicyRefusal(text)
        return None

    def _overdrawn_approval(self, release: Release) -> UnskippableError | None:
        limit = self._dp_sgd.settings.epsilon
        if not limit:
            return None
        error = overdrawn_in_run(self.ledger, self._dp_sgd, release)
        if error:
            return error
        delta = self._dp_sgd.settings.delta
        if exceeds(self.ledger, self._approval_account, self._split, release, limit, delta):
            return policy.NeedsApproval(
                f"approval: privacy.epsilon is {limit:g} for all runs under one approval, and this round "
                "would spend more. The site's operator can allow as much again with `fedloom site approve`."
            )
        return None

    def refusal(self, error: UnskippableError) -> UnskippableError:
        kind = policy.NeedsApproval if isinstance(error, policy.NeedsApproval) else policy.PolicyRefusal
        return self._egress.refuse(str(error), kind)


class AmpleNoise(SiteRule):
    """For a site with no budget: a job with little noise needs a person, since a random batch may be tiny."""

    def __init__(self, dp_sgd: DpSgd, egress: EgressFilter, minimum: int) -> None:
        self._dp_sgd = dp_sgd
        self._egress = egress
        self._minimum = minimum

    def filter_data(self, data: Any, batch_plan: BatchPlan) -> Any:
        """It changes nothing. This hook comes before the one in which the round is paid for."""
        if not self._egress.job.decided and self._dp_sgd.round_cost(len(data)).noise < _AMPLE_NOISE:
            raise self._egress.refuse(
                f"policy.min_examples: a random batch can have fewer than {self._minimum} examples, and a noise below "
                f"{_AMPLE_NOISE} hardly hides them. A person at the site must approve this job.",
                policy.NeedsApproval,
            )
        return data


def privacy_rules(
    own: Program, workload: Workload, dp_sgd: DpSgd, egress: EgressFilter, settings: SiteSettings, has_test_data: bool
) -> list[SiteRule]:
    """The rules of a job with DP-SGD at a site. Raises if the site's policy does not allow the job."""
    site_policy = settings.policy
    digests = RequestDigests(workload, own.task.portable())
    budget = SiteBudget(own, workload, dp_sgd, digests, egress, settings)
    rules: list[SiteRule] = [PrivacyLedgerRule(workload, dp_sgd, digests, budget)]
    if site_policy.privacy_key and workload.job.eval.every:
        # Work on held-out data that the site does not have gives no figures, so the master may still ask for it.
        with user_code("looking for held-out data"):
            held_out = (workload.task.validation_data(workload.key(client)) for client in workload.ids)
            if any(data is not None for data in held_out):
                raise egress.refuse(str(policy.unprotected(site_policy, "validation")))
        if has_test_data:
            raise egress.refuse(str(policy.unprotected(site_policy, "test")))
    if site_policy.max_epsilon:
        reason = loose_delta(workload, dp_sgd, "policy.delta", site_policy.delta)
        if reason:
            raise egress.refuse(reason)
    elif site_policy.min_examples > 1:
        rules.append(AmpleNoise(dp_sgd, egress, site_policy.min_examples))
    return rules
