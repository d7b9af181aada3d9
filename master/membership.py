"""Who takes part: the connected workers, their sites, and since which round each site's clients are in the roster."""

import hashlib
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from fedloom.errors import InputError
from fedloom.system.files import write_file, writing
from fedloom.transport.channel import Channel
from fedloom.transport.wire import probed


@dataclass(eq=False)
class Site:
    """A set of clients. Workers that announce the same ids are its replicas."""

    digest: str
    ids: list[str]
    sizes: dict[str, int]
    #: The first round that may sample it. None until it has entered.
    since: int | None = None
    #: Whether one of its workers has been let in. A refused worker must not leave a site to wait for.
    admitted: bool = False
    #: Its workers that are connected, or still joining.
    workers: int = 0


@dataclass(eq=False)
class Worker:
    """A connected worker. Its session writes all of this, and other threads only read it."""

    channel: Channel
    name: str = "(unnamed)"
    pid: int = 0
    site: Site | None = None
    phase: str = "joining"
    client: str = ""
    step: int = 0
    loss: float | None = None


def _digest(ids: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]


class Roster:
    """Entries are on disk before they count and outlive checkpoints, so a round run again has its old roster.

    Sessions and the driver both use it. Its lock guards it and its sites, and no other is taken under it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._sites: dict[str, Site] = {}
        self._owners: dict[str, Site] = {}
        self._active: list[Site] = []
        self._clients: list[str] = []
        #: What any worker so far has announced. A death must not change where a round is evaluated.
        self.sharded = self.validates = False

    def restore(self) -> None:
        try:
            for digest, entry in json.loads((self._folder / "roster.json").read_bytes()).items():
                ids = json.loads((self._folder / "sites" / f"{digest}.json").read_bytes())
                if _digest(ids) != digest:
                    raise ValueError(f"the site {digest} has changed")
                self._add(Site(digest, ids, entry["sizes"], entry["since"], True))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"the roster in {self._folder} is damaged ({error}). Restore it, or start again with --overwrite."
            ) from None

    def _add(self, site: Site) -> None:
        self._sites[site.digest] = site
        self._owners.update(dict.fromkeys(site.ids, site))

    def announce(self, ids: list[str], sizes: Sequence[int]) -> Site:
        """The site of a worker that holds these sorted clients. Call `leave` when the worker has gone."""
        new = Site(_digest(ids), ids, {ids[at]: size for at, size in zip(probed(len(ids)), sizes, strict=True)})
        with self._lock:
            known = self._sites.get(new.digest)
            if known and known.sizes == new.sizes:
                known.workers += 1
                return known
            rivals = {self._owners[client]: client for client in reversed(ids) if client in self._owners}
            for rival, client in rivals.items():
                if rival.since is not None or rival.workers:
                    raise InputError(_conflict(rival, new, client))
            for rival in rivals:  # announced by mistake, and withdrawn before it mattered
                del self._sites[rival.digest]
                for client in rival.ids:
                    del self._owners[client]
            self._add(new)
            new.workers += 1
            return new

    def admit(self, site: Site, sharded: bool, validates: bool) -> None:
        with self._lock:
            site.admitted, self.sharded, self.validates = True, self.sharded or sharded, self.validates or validates

    def leave(self, site: Site) -> None:
        with self._lock:
            site.workers -= 1

    def enter(self, round: int) -> list[Site]:
        """Let waiting sites in at `round`, and give all that enter there."""
        with self._lock:
            sites = [site for site in self._sites.values() if site.admitted]
            entered = [site.since for site in sites if site.since is not None]
            if waiting := [site for site in sites if site.since is None]:
                with writing(self._folder):
                    (self._folder / "sites").mkdir(exist_ok=True)
                for site in waiting:
                    write_file(self._folder / "sites" / f"{site.digest}.json", [json.dumps(site.ids).encode()])
                    site.since = max([round, *entered])
                entries = {site.digest: {"since": site.since, "sizes": site.sizes} for site in sites}
                write_file(self._folder / "roster.json", [json.dumps(entries).encode()])
            return [site for site in sites if site.since == round]

    def sites(self, round: int) -> list[Site]:
        """The sites of `round`, in an order that does not depend on who came first."""
        with self._lock:
            active = [site for site in self._sites.values() if site.since is not None and site.since <= round]
        return sorted(active, key=lambda site: site.ids[0])

    def clients(self, round: int) -> list[str]:
        """The sorted clients of `round`: the same list for as long as no site enters."""
        if (active := self.sites(round)) != self._active:
            self._active, self._clients = active, sorted(chain.from_iterable(site.ids for site in active))
        return self._clients

    def by_site(self, clients: Sequence[str], round: int) -> dict[Site, list[str]]:
        found: dict[Site, list[str]] = {site: [] for site in self.sites(round)}
        for client in clients:
            if (site := self._owners.get(client)) not in found:
                raise InputError(f"the algorithm selected {client!r}, which is not in server.clients")
            found[site].append(client)
        return found


def _conflict(known: Site, new: Site, shared: str) -> str:
    if known.digest != new.digest:
        return (
            f"it holds the client {shared!r} of another site, but not the same set of clients ({len(new.ids)} against "
            f"{len(known.ids)}). Workers must hold exactly the same clients, or none in common."
        )
    client = next(client for client, size in new.sizes.items() if known.sizes[client] != size)
    return (
        f"its client {client!r} has {new.sizes[client]} examples, but the run knows one of that id with "
        f"{known.sizes[client]}. If these are different parties, give them different ids. If its data has changed, "
        "begin a new run: with --overwrite, or with another 'out' and 'init' naming this one."
    )
