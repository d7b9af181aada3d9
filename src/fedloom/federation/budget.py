"""Example-level privacy at a site: each data set's budget over all jobs."""

import json
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

from fedloom.dpsgd import accountant, filter
from fedloom.dpsgd.account import Account
from fedloom.dpsgd.accountant import Steps
from fedloom.dpsgd.ledger import TEST_DATA, DataSource, Ledger, Release
from fedloom.dpsgd.persons import other_unit, unit_of
from fedloom.dpsgd.spending import DpSgd
from fedloom.errors import UnskippableError
from fedloom.federation import data_policies, policy
from fedloom.federation.allowance import rounds_pinned
from fedloom.federation.egress import EgressFilter
from fedloom.federation.growth import sizes_of
from fedloom.federation.policy import SiteSettings
from fedloom.federation.site_ledger import account_of, begin_ledger
from fedloom.model.noise import digest
from fedloom.program import Program
from fedloom.worker.budget import PrivacyLedgerRule, RequestDigests, exceeds, loose_delta, overdrawn_in_run
from fedloom.worker.job import Workload
from fedloom.worker.noisy_figures import NoisyFigures
from fedloom.worker.rules import SiteRule
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.private import PrivateTrainer

#: With less noise than this, a batch that happens to be small shows its few examples.
_AMPLE_NOISE = 0.5


def _split_of(workload: Workload, digests: RequestDigests) -> str:
    """Under one split, an example stays in one client. Other keys give another split, even of the same data."""
    clients = [(client, digests.data(client)) for client in workload.ids]
    return digest([json.dumps([digests.task, clients]).encode()])[:32]


class SiteBudget:
    """`policy.max_epsilon` limits each data set over all jobs, and `privacy.epsilon` all runs under one approval."""

    def __init__(
        self, own: Program, split: Callable[[], str], dp_sgd: DpSgd, egress: EgressFilter, settings: SiteSettings
    ) -> None:
        """`split` names the way in which the job cuts the data into clients."""
        site = egress.job.site
        self.ledger = Ledger(begin_ledger(site))
        self._split = cache(split)
        self._unit = unit_of(own.job)
        self._dp_sgd = dp_sgd
        self._egress = egress
        self._policy = settings.policy
        self._budget_of = cache(partial(data_policies.budget_of, settings, folder=site.folder))
        self._approval = egress.job.approval

        def sources(names: list[str]) -> tuple[DataSource, ...]:
            return tuple(DataSource(name, settings.place(name, site.folder)) for name in sorted(set(names)))

        job = egress.job.offer().job
        # A task that names no data set has its own, or finds it by itself.
        self._sources = sources(policy.trained_on(job)) or (DataSource(f"task {own.task.portable()['name']}", ""),)
        test_names = policy.names_in(job.task.options.get("test")) if policy.places_of(job.task.name) else []
        self._test_sources = sources(test_names) or self._sources
        self._account_of = cache(partial(account_of, self.ledger))
        dp_sgd.lasting_noise = cache(self._lasting_noise)
        #: What an approval allows a job that has no `privacy.epsilon`, if it is limited.
        self.pinned_epsilon: float | None = None

    def _lasting_noise(self, planned: Steps) -> float:
        """The limit leaves part of its δ to the filter. So a job that asks for all of it needs a little more noise."""
        limit = self._policy.max_epsilon
        delta = filter.ALIKE_SHARE * self._policy.delta
        if not limit or (self._dp_sgd.settings.epsilon or 0) > limit or accountant.epsilon([planned], delta) <= limit:
            return planned.noise
        if any(release.steps[:2] == planned[:2] for release in self.ledger.releases.values()):
            return planned.noise  # a run that has begun with this noise keeps it
        return accountant.noise_for(limit, planned.rate, planned.count, delta)

    @cached_property
    def _approval_account(self) -> Account:
        approval = self._approval
        return self.ledger.account(lambda release: release.split if release.approval == approval else None)

    def label(self, release: Release) -> Release:
        sources = self._test_sources if release.client.startswith(TEST_DATA) else self._sources
        return release._replace(split=self._split(), sources=sources, approval=self._approval, unit=self._unit)

    def overdrawn(self, release: Release) -> UnskippableError | None:
        return self._overdrawn_data_set(release) or self._overdrawn_approval(release)

    def _overdrawn_data_set(self, release: Release) -> UnskippableError | None:
        if release.mark in self.ledger.releases:  # a replay is free
            return None
        for source in release.sources:
            limit, delta = self._budget_of(source.name)
            if not limit:
                continue
            account = self._account_of(source)
            if other := other_unit(account.units, release.unit):
                return policy.PolicyRefusal(
                    f"policy.max_epsilon: the budget of {source.name!r} is kept for each {other}, and the ε of another "
                    "unit cannot be added to that. Set privacy.unit and task.person as the earlier jobs had them."
                )
            exposure = account.exposure_after(release.split, release.client, release.steps)
            if not filter.allows(exposure, limit, delta):
                what = "this round" if self._egress.job.offer().job.rounds else "the statistics"
                text = f"policy.max_epsilon: {what} would take {source.name!r} past its budget "
                text += f"of {limit:g} at δ = {delta:g}."
                if release.after:
                    text += f" To keep the model so far, run the job with rounds={release.round - 1}."
                return policy.PolicyRefusal(text)
        return None

    def _overdrawn_approval(self, release: Release) -> UnskippableError | None:
        privacy = self._dp_sgd.settings
        limit = privacy.epsilon or self.pinned_epsilon
        if not limit:
            return None
        if privacy.epsilon and (error := overdrawn_in_run(self.ledger, self._dp_sgd, release)):
            return error
        if exceeds(self.ledger, self._approval_account, release.split, release, limit, privacy.delta):
            # The pinned figure would tell the master a client's size.
            what = f"privacy.epsilon is {limit:g}" if privacy.epsilon else "it pins an ε"
            return policy.NeedsApproval(
                f"approval: {what} for all runs under one approval, and this round "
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
    own: Program, trainer: PrivateTrainer, egress: EgressFilter, settings: SiteSettings
) -> list[SiteRule]:
    """The rules of a job with DP-SGD at a site. Raises if the site's policy does not allow the job."""
    workload = trainer.workload
    dp_sgd = trainer.dp_sgd
    site_policy = settings.policy
    digests = RequestDigests(workload, own.task.portable())
    budget = SiteBudget(own, partial(_split_of, workload, digests), dp_sgd, egress, settings)
    rules = [PrivacyLedgerRule(workload, dp_sgd, digests, budget), NoisyFigures(trainer, digests, budget)]
    if not (dp_sgd.settings.epsilon or site_policy.max_epsilon):
        smallest = min((size for size in sizes_of(workload).values() if size), default=1)
        rounds = rounds_pinned(workload.job, site_policy.monthly_runs)
        budget.pinned_epsilon = dp_sgd.epsilon_of_training(smallest, rounds)
    if site_policy.max_epsilon:
        reason = loose_delta(workload, dp_sgd, "policy.delta", site_policy.delta)
        if reason:
            raise egress.refuse(reason)
    elif site_policy.min_examples > 1:
        rules.append(AmpleNoise(dp_sgd, egress, site_policy.min_examples))
    return rules
