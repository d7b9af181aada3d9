"""`policy.max_epsilon` under `policy.unit: client`: a budget for the sums with noise in shares, over all jobs."""

import secrets

from fedloom.dpsgd.accountant import Steps
from fedloom.dpsgd.ledger import DataSource, Ledger, Release
from fedloom.dpsgd.persons import other_unit
from fedloom.federation import data_policies, policy
from fedloom.federation.egress import EgressFilter
from fedloom.federation.policy import SiteSettings
from fedloom.federation.site_ledger import WHOLE_CLIENTS, account_of, begin_ledger, epsilon_of_sums


class BudgetForClients:
    """Every sum is charged to all of a data set's clients, since jobs may cut it into clients in different ways."""

    def __init__(self, egress: EgressFilter, settings: SiteSettings) -> None:
        site = egress.job.site
        job = egress.job.offer().job
        self._egress = egress
        self._ledger = Ledger(begin_ledger(site))
        named = tuple(DataSource(name, settings.place(name, site.folder)) for name in policy.trained_on(job))
        self._sources = named or (DataSource(f"task :{job.task.name.rpartition(':')[2]}", ""),)
        self._accounts = {source.name: account_of(self._ledger, source) for source in self._sources}
        self._limits = {name: data_policies.budget_of(settings, name, site.folder) for name in self._accounts}

    def _overdrawn(self, noise: float) -> str | None:
        """The data set that one more sum would take past its budget, if there is one."""
        for name, account in self._accounts.items():
            limit, delta = self._limits[name]
            if not limit:
                continue
            if other := other_unit(account.units, WHOLE_CLIENTS):
                raise self._egress.refuse(
                    f"policy.max_epsilon: the budget of {name!r} is kept for each {other}, and an ε for whole clients "
                    "cannot be added to that."
                )
            exposure = account.exposure_after(WHOLE_CLIENTS, WHOLE_CLIENTS, Steps(1.0, noise, 1))
            if epsilon_of_sums(exposure, delta) > limit:
                return name
        return None

    def has_room(self, noise: float) -> bool:
        with self._ledger.held():
            return self._overdrawn(noise) is None

    def pay(self, noise: float) -> None:
        release = Release(
            mark=secrets.token_hex(16),  # each upload has new noise, so none is a replay
            output="",
            after="",
            run=self._egress.job.id,
            round=0,
            client=WHOLE_CLIENTS,
            steps=Steps(1.0, noise, 1),
            sources=self._sources,
            split=WHOLE_CLIENTS,
            terms="noise in shares",
            unit=WHOLE_CLIENTS,
        )
        with self._ledger.held():
            if name := self._overdrawn(noise):  # another job has spent meanwhile
                raise self._egress.refuse(f"policy.max_epsilon: this round would take {name!r} past its budget")
            self._ledger.record(release)
