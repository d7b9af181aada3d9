"""Who takes part: the connected workers, their sites, and since which round each site's clients are in the roster."""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from fedloom.config.holdout import Holdout
from fedloom.errors import InputError
from fedloom.master.store.sites import SiteFiles, digest_of
from fedloom.site import Site
from fedloom.system.text import some_of
from fedloom.transport.channel import Channel
from fedloom.transport.wire import HIDDEN_SIZE, probed

_REPLACE = "begin a new run or, if the run has other sites too, retire the old one with `fedloom retire`."

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class Contact:
    """A worker's part in the relay."""

    #: Where it listens for other workers, and what they need there. Empty if it does not relay.
    address: str = ""
    token: str = ""
    #: Equal for the workers of one host. Empty on the master's own.
    host: str = ""
    #: Whether it was started together with the master.
    launched: bool = False
    #: Whether its own job lets any worker add up its deltas.
    trusts_all: bool = False

    @property
    def is_with_master(self) -> bool:
        return not self.host


@dataclass(eq=False)
class RemoteWorker:
    """A connected worker. Its session writes all of this, and other threads only read it."""

    channel: Channel
    name: str = "(unnamed)"
    pid: int = 0
    #: With `compression.download`: the checksum of the parameters that it has.
    holds: str = ""
    #: What its trial of lockstep has found.
    group_width: int = 0
    contact: Contact = Contact()
    site: Site | None = None
    phase: str = "joining"
    client: str = ""
    step: int = 0
    loss: float | None = None

    @property
    def site_name(self) -> str:
        """In a federation, the name that it has proven."""
        return self.channel.party

    def begin(self, client: str) -> None:
        self.client = client
        self.step = 0
        self.loss = None

    def become_idle(self) -> None:
        self.phase = "idle"
        self.begin("")


class Retired(Exception):
    """The worker's site takes no more part in the run."""


class Roster:
    """Sessions and the loop both use it. Its lock guards it and its sites, and no other is taken under it."""

    def __init__(self, run: Path, holdout: Holdout | None = None) -> None:
        self.files = SiteFiles(run)
        self._holdout = holdout or Holdout()
        self._lock = threading.Lock()
        self._sites: dict[str, Site] = {}
        self._owners: dict[str, Site] = {}
        #: By site: the same party with its new data, which takes its place at the next round.
        self._successors: dict[Site, Site] = {}
        self._active: list[Site] = []
        self._clients: list[str] = []
        #: How often the file has been written.
        self.changes = 0
        #: For each site that was retired: the first round without it, its number of clients, and its first one.
        self.retired: list[tuple[int, int, str]] = []
        #: What any worker so far has announced. A death must not change where a round is evaluated.
        self.sharded = self.validates = self.tests_own_models = False

    def restore(self, round: int, changes: int) -> None:
        """To go on after `round`, from a checkpoint that has seen so many `changes`."""
        sites, record = self.files.read(changes)
        for site in sites:
            self._add(site)
        self.changes = record["changes"]
        # A round that runs again cannot have a site that has been retired since.
        self.retired = [(min(until, round + 1), count, first) for until, count, first in record["retired"]]
        self._write()

    def _write(self) -> None:
        self.changes += 1
        entered = [site for site in self._sites.values() if site.since is not None]
        self.files.write(entered, {"changes": self.changes, "retired": self.retired})

    def _remove(self, site: Site) -> None:
        del self._sites[site.digest]
        for client in site.ids:
            del self._owners[client]

    def _add(self, site: Site) -> None:
        self._sites[site.digest] = site
        self._owners.update(dict.fromkeys(site.ids, site))

    def announce(self, ids: list[str], sizes: Sequence[int], party: str = "", data: Sequence[str] = ()) -> Site:
        """The site of a worker that holds these sorted clients. Call `leave` when the worker has gone.

        A `party` has proven its name and has one worker, so other clients or sizes mean that its data has changed.
        `data` is the worker's digest of its examples, if it has made one.
        """
        new = Site(digest_of(ids), ids, {ids[at]: size for at, size in zip(probed(len(ids)), sizes, strict=True)})
        if data:
            new.data[data[0]] = set(data[1:3])
        request = self.files.request(new) if new.digest in self._sites else self.files.request_for_newcomer(new)
        if request.exists():
            raise Retired(f"its site has been retired. To let it in again, delete {request} on the master.")
        with self._lock:
            known = self._sites.get(new.digest)
            if known and not _other_size(known, new) and not _other_data(known, new):
                known.data = new.data | known.data
                known.sizes = {client: max(size, new.sizes[client]) for client, size in known.sizes.items()}
                known.workers += 1
                self._successors.pop(known, None)
                return known
            for earlier in [site for site in self._sites.values() if party and site.party == party]:
                if earlier.since is not None:
                    self._successors[earlier] = new
                    new.workers = 1
                    return new
                self._remove(earlier)
            rivals = {self._owners[client]: client for client in reversed(ids) if client in self._owners}
            for rival, client in rivals.items():
                if rival.since is not None or rival.workers:
                    raise InputError(_conflict(rival, new, client))
            for rival in rivals:  # announced by mistake, and withdrawn before it mattered
                self._remove(rival)
            self._add(new)
            new.workers += 1
            return new

    def admit(self, site: Site, sharded: bool, validates: bool, tests_own_models: bool = False) -> None:
        with self._lock:
            site.admitted = True
            self.sharded |= sharded
            self.validates |= validates
            self.tests_own_models |= tests_own_models

    def leave(self, site: Site) -> None:
        with self._lock:
            site.workers -= 1

    def enter(self, round: int) -> list[Site]:
        """Let waiting sites in at `round`, and give all that enter there."""
        with self._lock:
            sites = [site for site in self._sites.values() if site.admitted]
            entered = [site.since for site in sites if site.since is not None]
            # One whose workers have all left again may have come by mistake.
            waiting = [site for site in sites if site.since is None and (site.workers or not entered)]
            for site in waiting:
                self.files.add(site)
                site.since = max([round, *entered])
            if waiting:
                self._write()
            return [site for site in sites if site.since == round]

    def leaving(self) -> list[Site]:
        """The sites that the operator has asked to retire, and those that have a successor."""
        requests = self.files.requests()
        if not (requests or self._successors):
            return []
        with self._lock:
            sites = [site for site in self._sites.values() if site.since is not None]
            replaced = list(self._successors)
        asked = [site for site in sites if self.files.request(site) in requests and site not in replaced]
        return replaced + (asked if len(asked) < len(sites) else [])

    def retire(self, sites: Sequence[Site], round: int) -> None:
        with self._lock:
            for site in sites:
                self._remove(site)
                self.retired.append((round, len(site.ids), site.ids[0]))
                if successor := self._successors.pop(site, None):
                    self._add(successor)
                    self.files.add(successor)
                    successor.since = round
                    successor.admitted = True
                    log.info("the site %s goes on with its changed data from round %d", site.party, round)
                else:
                    log.warning("the site of %s is retired from round %d on", some_of(site.ids), round)
            for site in self._sites.values():  # no round may be left without a site
                if site.since:
                    site.since = min(site.since, round)
            self._write()

    def replaces_clients(self, round: int) -> bool:
        """Whether clients leave at `round`, or some that have left may come back."""
        changes = {*(until for until, *_ in self.retired), *(site.since for site in self.sites(round))}
        return bool(self.retired) and round in changes

    def sites(self, round: float) -> list[Site]:
        """The sites of `round`, in an order that does not depend on who came first."""
        with self._lock:
            active = [site for site in self._sites.values() if site.since is not None and site.since <= round]
        return sorted(active, key=lambda site: site.ids[0])

    def left_waiting(self, round: int) -> list[Site]:
        """The sites that were admitted, but have not entered by `round`."""
        with self._lock:
            return [site for site in self._sites.values() if site.admitted and (site.since or math.inf) > round]

    def parties(self, round: int) -> set[str]:
        """In a federation: the names of the sites that have been in the roster up to `round`."""
        retired = {first.partition("/")[0] for until, _, first in self.retired if until > 1}
        return retired | {site.party for site in self.sites(round)}

    def clients(self, round: int) -> list[str]:
        """The sorted clients that may train in `round`: the same list for as long as no site enters."""
        active = self.sites(round)
        if active != self._active:
            self._active = active
            self._clients = self._holdout.others(sorted(chain.from_iterable(site.ids for site in active)))
        return self._clients

    def by_site(self, clients: Sequence[str], round: int) -> dict[Site, list[str]]:
        found: dict[Site, list[str]] = {site: [] for site in self.sites(round)}
        held_out = set(self._holdout.among(clients))
        for client in clients:
            if (site := self._owners.get(client)) not in found or client in held_out:
                raise InputError(f"the algorithm selected {client!r}, which is not in server.clients")
            found[site].append(client)
        return found


def _other_size(known: Site, new: Site) -> str:
    """A client whose sizes differ, if any. One that a worker could not read may have any."""
    both = ((client, {size, known.sizes[client]}) for client, size in new.sizes.items())
    return next((client for client, sizes in both if len(sizes - {-1}) > 1), "")


def _other_data(known: Site, new: Site) -> bool:
    """Only digests that leave out the same can be compared."""
    return any(known.data.get(left_out, digests).isdisjoint(digests) for left_out, digests in new.data.items())


def _conflict(known: Site, new: Site, shared: str) -> str:
    if known.digest != new.digest:
        return (
            f"it holds the client {shared!r} of another site, but not the same set of clients ({len(new.ids)} against "
            f"{len(known.ids)}). Workers must hold exactly the same clients, or none in common."
        )
    client = _other_size(known, new)
    if not client:
        return (
            f"its clients, such as {shared!r}, have the ids and sizes of another worker's, but other examples or "
            "another order of them. If these are different parties, give them different ids. Replicas need the same "
            "data and, under secure aggregation or example-level privacy, one cluster.site_dir. If the data was "
            "changed on purpose, stop the master and the other workers, and start them again: the run resumes."
        )
    if new.sizes[client] >= HIDDEN_SIZE:
        return (
            f"the run knows a client {client!r} at a site with another key. If these are "
            "different parties, give them different ids. Replicas must share cluster.site_dir, and a site must keep "
            f"that folder. Else {_REPLACE}"
        )
    return (
        f"its client {client!r} has {new.sizes[client]} examples, but the run knows one of that id with "
        f"{known.sizes[client]}. If these are different parties, give them different ids. If its data has changed, "
        f"{_REPLACE}"
    )
