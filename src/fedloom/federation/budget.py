"""Example-level privacy at a site: each data set's budget over all jobs, and what must then stay unsaid."""

import json
import logging
import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
from torch import Tensor

from fedloom.config.components import ParentKeys
from fedloom.datasets.cells import Numbers
from fedloom.datasets.features import Column
from fedloom.dpsgd.account import Account
from fedloom.dpsgd.ledger import Release, Source, snapshot
from fedloom.errors import UnskippableError, user_code
from fedloom.federation import policy
from fedloom.federation.egress import EgressFilter
from fedloom.federation.executor import LockstepSiteExecutor, SiteExecutor
from fedloom.federation.policy import SiteSettings
from fedloom.federation.site import SiteFolder
from fedloom.federation.site_ledger import account_of, begin_ledger, ledger_folder
from fedloom.model.noise import digest
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.tasks.tabular import Csv
from fedloom.worker.executors.client import LocalClient, Plan
from fedloom.worker.executors.private import PrivateExecutor
from fedloom.worker.executors.private_client import PrivateClient
from fedloom.worker.executors.serial import Master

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
        """By the cell alone: one row must not decide the decimal mark of the others."""
        try:
            value = super().read(cell, own := Numbers(self.decimal))
            if value is None:
                _warn_of_unread(self.name, "without task.decimal it takes the dot in 1.234 for a decimal point")
                return own.settle(cell, may_be_european=False)
            return value
        except ValueError:
            _warn_of_unread(self.name, "their rows teach it nothing" if self.required else "they count as gaps")
            return _NO_CLASS if self.required and self.codes else math.nan


class _QuietCsv(Csv):
    """No feature or target makes it fail, or is taken for a column's name. Else a master could test for a value."""

    def __init__(self, **kwargs: ParentKeys) -> None:
        super().__init__(**kwargs)
        schema = self.schema
        *features, target = (
            _QuietColumn(**vars(column), decimal=schema.decimal) for column in (*schema.features, schema.target)
        )
        self.schema = replace(schema, features=features, target=target, search=False)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """DP-SGD gives it one example at a time, and drops a gradient that is not finite."""
        if not self.schema.target.codes:
            return super().loss(output, target)
        return super().loss(output, target.clamp(min=0)) * (target != _NO_CLASS).all()


def spent(site: SiteFolder, settings: SiteSettings, names: list[str]) -> dict[str, float]:
    """Each data set's ε over all jobs, at the policy's δ. Changes nothing."""
    ledger = snapshot(ledger_folder(site))
    sources = (Source(name, settings.place(name, site.folder)) for name in names)
    return {source.name: account_of(ledger, source).spent(settings.policy.delta) for source in sources}


class PrivateSiteExecutor(PrivateExecutor, SiteExecutor):
    def __init__(
        self, own: Program, sent: str, device: torch.device, egress: EgressFilter, settings: SiteSettings
    ) -> None:
        self._policy = settings.policy
        self._approval = egress.job.approval
        site = egress.job.site
        names = policy.trained_on(egress.job.offer().job)
        # A task that names no data set has its own, or finds it by itself.
        self._sources = tuple(Source(name, settings.place(name, site.folder)) for name in names) or (
            Source(f"task {own.task.portable()['name']}", ""),
        )
        task = own.task.portable()
        if self._policy.max_epsilon and own.task.cls is Csv:
            own = replace(own, task=replace(own.task, cls=_QuietCsv))
        folder = begin_ledger(site)
        super().__init__(own, sent, device, egress, self._policy.min_examples, folder=folder, task=task)
        if self._policy.privacy_key and self.job.eval.every:
            with user_code("looking for held-out data"):
                self._refuse_figures()
        if self._policy.max_epsilon:
            self._check_delta("policy.delta", self._policy.delta)

    @property
    def _may_try_real_examples(self) -> bool:
        return not self._policy.privacy_key

    def _refuse_figures(self) -> None:
        """Work on held-out data that the site does not have gives no figures, so it may still come."""
        task = self.served.task
        if any(task.validation_data(self.served.key(client)) is not None for client in self.served.ids):
            raise self._egress.refuse(str(policy.unprotected(self._policy, "validation")))
        if pb.Work.TEST in self._kinds and self.evaluator.test_data is not None:
            raise self._egress.refuse(str(policy.unprotected(self._policy, "test")))

    def _client(self, data: object, plan: Plan, master: Master) -> LocalClient:
        client = super()._client(data, plan, master)
        assert isinstance(client, PrivateClient)
        unwatched = not (self._egress.job.decided or self._policy.max_epsilon)
        if unwatched and self._minimum > 1 and client.cost.noise < _AMPLE_NOISE:
            raise self._egress.refuse(
                f"policy.min_examples: a random batch can have fewer than {self._minimum} examples, and a noise below "
                f"{_AMPLE_NOISE} hardly hides them. A person at the site must approve this job.",
                policy.NeedsApproval,
            )
        return client

    @cached_property
    def _split(self) -> str:
        """Under one name, an example stays in one client. Other keys give another name, even for the same data."""
        clients = [(client, self._data_digest(client)) for client in self.served.ids]
        return digest([json.dumps([self._task_settings, clients]).encode()])[:32]

    def _release(self, client: PrivateClient, after: str) -> Release:
        return super()._release(client, after)._replace(sources=self._sources, approval=self._approval)

    @cached_property
    def _data_accounts(self) -> dict[str, Account]:
        return {source.name: account_of(self._ledger, source) for source in self._sources}

    @cached_property
    def _account(self) -> Account:
        """What `privacy.epsilon` limits: all runs under one approval."""
        approval = self._approval
        return self._ledger.account(lambda release: release.split if release.approval == approval else None)

    def _overdrawn(self, release: Release) -> UnskippableError | None:
        limit, delta = self._policy.max_epsilon, self._policy.delta
        if limit:
            for name, account in self._data_accounts.items():
                if self._exceeds(account, release, limit, delta):
                    keep = f" To keep the model so far, run the job with rounds={release.round - 1}."
                    return policy.Refusal(
                        f"policy.max_epsilon: this round would take {name!r} past its budget of {limit:g} at "
                        f"δ = {delta:g}.{keep if release.after else ''}"
                    )
        return super()._overdrawn(release)

    def _spent_by_other_runs(self) -> UnskippableError:
        return policy.NeedsApproval(
            f"approval: privacy.epsilon is {self._privacy.epsilon:g} for all runs under one approval, and this round "
            "would spend more. The site's operator can allow as much again with `fedloom site approve`."
        )

    def _refusal(self, error: UnskippableError) -> UnskippableError:
        return self._egress.refuse(
            str(error), policy.NeedsApproval if isinstance(error, policy.NeedsApproval) else policy.Refusal
        )


def open_at_site(
    own: Program, sent: str, device: torch.device, egress: EgressFilter, settings: SiteSettings
) -> SiteExecutor:
    """`own` is the approved job, and the executor holds the master to it."""
    if own.job.protects_examples():
        return PrivateSiteExecutor(own, sent, device, egress, settings)
    kind = LockstepSiteExecutor if own.job.client.lockstep else SiteExecutor
    return kind(own, sent, device, egress, settings.policy.min_examples)
