"""A master without a model or a run. It admits workers, and asks their sites for sums of their data.

It has the sessions, the dispatcher and the reducer of a run, and so a run's retries and masks.
"""

import logging
import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path

from fedloom.aggregation.reducer import RunAccess
from fedloom.aggregation.work import Found, Query, Request, Work
from fedloom.master.admission import Admission, NoModel
from fedloom.master.cancel import Cancel
from fedloom.master.membership import RemoteWorker, Roster
from fedloom.master.reception import Reception
from fedloom.master.session import MasterSession
from fedloom.master.sites import Sites
from fedloom.master.store.analysis import no_layout
from fedloom.master.store.client_states import ClientStates
from fedloom.plan import Plan
from fedloom.program import Program
from fedloom.site import Site
from fedloom.system.text import some_of
from fedloom.transport.channel import Channel, Ending
from fedloom.transport.link import Link

log = logging.getLogger("fedloom")


class Inquiry:
    def __init__(self, program: Program, folder: Path) -> None:
        """Workers are sent the job of `program`. `folder` is for the record of secure sums."""
        self.name = secrets.token_hex(8)
        self.cancel = Cancel()
        self.sites = Sites(self.cancel)
        self.sites.say_missed = _say_missed
        self._plan = Plan(program.job, program.algorithm.build(), no_layout)
        self.reducer = self._plan.reducer
        self.reducer.open(RunAccess(self.name, folder, scratch=folder, rounds_done=0, state={}))
        self._states = ClientStates(folder, folder)  # they stay empty, since no work names a client
        admission = Admission(program, NoModel(), Roster(folder), self.name)
        self._reception = Reception(self.sites, self.cancel, admission.admit, self._open_session, launching=False)

    def _open_session(self, worker: RemoteWorker, link: Link) -> MasterSession:
        log.info("the site %s has joined", worker.site_name)
        return MasterSession(worker, link, self._plan, self._states)

    def accept(self, channel: Channel) -> None:
        self._reception.accept(channel)

    def ask(self, query: Query[Found], sites: Iterable[Site]) -> Found | None:
        """Give each site one piece of the query's work. None if too few have something to add to a secure sum."""
        request = Request([Work(query.kind, round=0, site=site) for site in sites])
        return self.reducer.ask(query, request, self.sites)

    def say_goodbye(self, ending: Ending, text: str = "") -> None:
        self._reception.say_goodbye(ending, text)


def _say_missed(round: int, clients: Sequence[str], is_reminder: bool) -> None:
    """An inquiry has no rounds and no run to retire a site from. Each site has one client, which is named after it."""
    log.warning("waiting for %s to join again", some_of([client.partition("/")[0] for client in clients]))
