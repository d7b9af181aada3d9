"""A site's ledger, and each data set's account in it."""

import json
from functools import cache
from pathlib import Path

from fedloom.datasets.copies import find_shared
from fedloom.dpsgd import filter
from fedloom.dpsgd.account import Account, Exposure
from fedloom.dpsgd.ledger import DataSource, Ledger, damaged
from fedloom.federation import policy
from fedloom.federation.site import SiteFolder
from fedloom.privacy import skellam
from fedloom.system.state_folder import LEDGER

_EVENT = "ledger"
#: The unit of a sum with noise in shares. It is also the name of its split, and of its client.
WHOLE_CLIENTS = "client"


def ledger_folder(site: SiteFolder) -> Path:
    """Raises if the audit tells of a ledger whose anchors are all gone, as when it has been deleted with them."""
    folder = site.folder / policy.LEDGER
    audit = site.folder / "audit.jsonl"
    if not Ledger.is_anchored(folder) and audit.exists():
        mention = json.dumps({"event": _EVENT})[1:-1].encode()
        with audit.open("rb") as lines:
            if any(mention in line for line in lines):
                raise damaged(folder / LEDGER)
    return folder


def begin_ledger(site: SiteFolder) -> Path:
    """Make the ledger if there is none, and give its folder. The audit notes it, so that its loss would show."""
    folder = ledger_folder(site)
    if not Ledger.is_anchored(folder):
        with Ledger(folder).held():
            pass
        site.audit.note(_EVENT)
    return folder


def account_of(ledger: Ledger, source: DataSource) -> Account:
    """What all jobs have spent on a data set.

    The data set keeps its account if its name or its path changes, though not both at once. The account includes the
    files and folders inside it or around it, and links and exact copies that are still there. The same rows in another
    file are another data set.
    """

    @cache
    def same_data(other: DataSource) -> bool:
        if source.overlaps(other):
            return True
        return bool(source.path and other.path and find_shared([Path(source.path), Path(other.path)]))

    return ledger.account(lambda release: release.split if any(map(same_data, release.sources)) else None)


def epsilon_of_sums(exposure: Exposure, delta: float) -> float:
    """For noise in shares, which is not Gaussian. An account has all such sums in one history."""
    return skellam.epsilon([steps for split in exposure.splits for history in split for steps in history], delta)


def spent(account: Account, limit: float | None, delta: float) -> float:
    """A data set's ε over all jobs, as its budget counts it if it has one."""
    if account.units == {WHOLE_CLIENTS}:
        return max(epsilon_of_sums(exposure, delta) for exposure in account.worst_exposures())
    if not limit:
        return account.spent(delta)
    return max((filter.used(one, limit, delta) for one in account.worst_exposures()), default=0.0)
