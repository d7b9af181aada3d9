"""Which workers may pass what to each other, and from whom each gets the model.

The model runs down a chain, so that no link carries it twice. The chain visits each host once, and that host's other
workers branch off there.
"""

import math
import secrets
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from fedloom.aggregation.work import NO_MODEL, Version
from fedloom.master.membership import RemoteWorker

#: Two workers whose link has failed use the master alone for so long, and twice as long after each further failure.
_DETACHED_SECONDS = 600.0
#: A link is slow if the model takes so many times as long as on the link before it, and so many seconds more.
_SLOW_FACTOR = 2.0
_SLOW_SECONDS = 2.0
_LAUNCH = "the master's launch"
_EVERYONE = "everyone"


@dataclass(eq=False)
class RelayedDownload:
    """One worker's copy of a version, which others may fetch from it while it arrives."""

    worker: RemoteWorker
    #: Only those who are told this can ask for the copy.
    name: str
    #: None for the master.
    source: "RelayedDownload | None"
    #: Whether it passes a worker that this one need not trust, so that it must be compared with the master's digest.
    needs_digest: bool
    #: From its first byte to its last. Unknown until then, and if the master had to step in.
    seconds: float = math.inf


class BrokenLink(NamedTuple):
    """As a worker reports it, by the addresses of its ends."""

    receiver: str
    sender: str
    cause: str


class Routes:
    def __init__(self) -> None:
        #: If so, a worker must not learn from a request for the model that another site has work.
        self.hides_sample = False
        #: The workers that relay, by their addresses, and all that have not said `true` in their own jobs.
        self._peers: dict[str, RemoteWorker] = {}
        self._wary: set[RemoteWorker] = set()
        #: The version that each has or is getting.
        self._versions: dict[RemoteWorker, int] = {}
        #: Each worker's copy, with what tells its chain from others. The newest is last.
        self._downloads: dict[RemoteWorker, tuple[Hashable, RelayedDownload]] = {}
        #: The ends of each link that has failed, and the time until which both use the master alone.
        self._detached: dict[frozenset[RemoteWorker], float] = {}
        self._failures: Counter[RemoteWorker] = Counter()

    def admit(self, worker: RemoteWorker) -> None:
        if worker.contact.address:
            self._peers[worker.contact.address] = worker
        if not worker.contact.trusts_all:
            self._wary.add(worker)

    def remove(self, worker: RemoteWorker) -> None:
        """Its loss explains the failures of its links, so their other ends relay again."""
        if self.relays(worker):
            del self._peers[worker.contact.address]
        self._wary.discard(worker)
        self._versions.pop(worker, None)
        self._downloads.pop(worker, None)
        del self._failures[worker]
        self._detached = {ends: until for ends, until in self._detached.items() if worker not in ends}

    def advance(self, now: float) -> None:
        if self._detached:
            self._detached = {ends: until for ends, until in self._detached.items() if until > now}

    def relays(self, worker: RemoteWorker) -> bool:
        return self._peers.get(worker.contact.address) is worker

    def is_attached(self, worker: RemoteWorker) -> bool:
        return self.relays(worker) and not any(worker in ends for ends in self._detached)

    def circle(self, worker: RemoteWorker) -> Hashable:
        """Equal for two workers if the deltas of each may pass through the other."""
        if not self.is_attached(worker):
            return worker
        return self._trusted(worker), worker.contact.is_with_master

    def _trusted(self, worker: RemoteWorker) -> Hashable:
        if not self._wary:
            return _EVERYONE
        return _LAUNCH if worker.contact.launched else worker.site

    def has_company(self, worker: RemoteWorker) -> bool:
        circle = self.circle(worker)
        return any(other is not worker and self.circle(other) == circle for other in self._peers.values())

    def detach(self, one: RemoteWorker, other: RemoteWorker, now: float) -> None:
        """Nobody can tell which end of a link is at fault."""
        ends = frozenset([one, other])
        earlier = max(self._failures[end] for end in ends)
        self._detached[ends] = now + _DETACHED_SECONDS * 2 ** min(earlier, 10)
        self._failures.update(ends)

    def is_slow(self, download: RelayedDownload) -> bool:
        source = download.source
        return source is not None and math.inf > download.seconds > _SLOW_FACTOR * source.seconds + _SLOW_SECONDS

    def route(self, worker: RemoteWorker, version: Version, is_worth_it: bool) -> RelayedDownload | None:
        """Call it for all work that a worker gets. None if it has the version, or is to get it in the usual way."""
        if version is NO_MODEL or self._versions.get(worker) == version.number:
            return None
        self._versions[worker] = version.number
        self._downloads.pop(worker, None)
        if not (is_worth_it and self.is_attached(worker) and len(self._peers) > 1):
            return None
        # Under compression.download, what travels depends on the model that the worker holds. Workers on the master's
        # host may be known by a loopback address, which others cannot use.
        audience = self._trusted(worker) if self.hides_sample else None
        chain = version.number, worker.holds, worker.contact.is_with_master, audience
        source = self._source(worker, chain)
        needs_digest = source is not None and (
            source.needs_digest or self._trusted(source.worker) != self._trusted(worker)
        )
        download = RelayedDownload(worker, secrets.token_hex(16), source, needs_digest)
        self._downloads[worker] = chain, download
        return download

    def _source(self, worker: RemoteWorker, chain: Hashable) -> RelayedDownload | None:
        """The newest copy on the worker's own host, or else the first copy on the newest host."""
        first_on: dict[str, RelayedDownload] = {}
        nearby = None
        for its_chain, download in self._downloads.values():
            if its_chain != chain or not self.is_attached(download.worker):
                continue
            host = download.worker.contact.host
            first_on.setdefault(host, download)
            if host == worker.contact.host:
                nearby = download
        return nearby or next(reversed(first_on.values()), None)
