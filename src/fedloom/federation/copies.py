"""Telling a site that has started again from a second copy of it, which has the same key."""

import threading
from dataclasses import dataclass, field
from time import monotonic
from typing import Literal

#: A site polls every second. After so long a silence, another process may take its name.
_RESTART_SECONDS = 3.0
#: A known copy must wait for a longer silence, so that a slow link does not make the two take turns.
_COPY_SECONDS = 15.0
_MAX_RIVALS = 16

Verdict = Literal["holder", "undecided", "copy"]


@dataclass
class _Holder:
    process: str
    heard_at: float
    #: The other processes that have asked for its name, and when each first did.
    rivals: dict[str, float] = field(default_factory=dict)


class Copies:
    """The process that came first holds a site's name for as long as it is heard from."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[str, _Holder] = {}

    def judge(self, site: str, process: str, working: bool) -> Verdict:
        """Call it at each poll. `working` says that the site's worker is connected."""
        now = monotonic()
        with self._lock:
            holder = self._holders.setdefault(site, _Holder(process, now))
            if holder.process == process:
                holder.heard_at = now
                return "holder"
            if process not in holder.rivals and len(holder.rivals) >= _MAX_RIVALS:
                holder.rivals.clear()
            silence = now - holder.heard_at
            first_asked_at = holder.rivals.setdefault(process, now)
            both_run = holder.heard_at > first_asked_at
            if both_run and (working or silence < _COPY_SECONDS):
                return "copy"
            if silence < _RESTART_SECONDS:
                return "undecided"
            self._holders[site] = _Holder(process, now)
            return "holder"
