"""The coordinator's half of `fedloom stats`: which sites it asks, and what it makes of their answers."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedloom.aggregation.work import Result, Unmask
from fedloom.errors import FedloomError
from fedloom.federation.connections import Connections
from fedloom.federation.reports import SiteReports
from fedloom.master.inquiry import Inquiry
from fedloom.master.sites import RoundAbandoned
from fedloom.protos import control_pb2 as pb
from fedloom.site import Site
from fedloom.stats.pooling import Pooler, fits
from fedloom.stats.rows import Outline
from fedloom.stats.secure import pooled
from fedloom.stats.sums import Sums
from fedloom.system.text import some_of

_NO_ANSWER = "no site has given statistics, for the reasons above"
_UNFIT = "its statistics are not those of the job on offer"

log = logging.getLogger("fedloom")


class StatsQuery:
    """Gives the figures of the JSON, with the sites that they leave out under `missing_sites`."""

    kind = pb.Work.STATS

    def __init__(self, outline: Outline, sites: Sequence[str]) -> None:
        self._outline = outline
        self._sites = sites

    def from_results(self, results: Sequence[Result]) -> dict[str, Any]:
        answers = {}
        unfit = {}
        for result in results:
            name = result.work.site.party
            if sums := self._read(result.message.figures):
                answers[name] = sums
            else:
                log.warning("the site %s is left out, since %s", name, _UNFIT)
                unfit[name] = _UNFIT
        if not answers:
            raise FedloomError(_NO_ANSWER)
        everyone = list(answers.values())
        pooler = Pooler(everyone, self._outline)
        sites = {name: pooler.figures([sums]) | {"min_examples": sums.min_examples} for name, sums in answers.items()}
        return {"pooled": pooler.figures(everyone), "sites": sites, "missing_sites": unfit}

    def _read(self, content: bytes) -> Sums | None:
        try:
            sums = Sums.model_validate_json(content)
        except ValueError:
            return None
        return sums if fits(sums, self._outline) else None

    def from_sums(self, unmask: Unmask) -> dict[str, Any]:
        figures = pooled(self._outline, lambda purpose, slots, bins: unmask(purpose, slots, settled=bins))
        return {"pooled": figures, "sites": {}, "summed_sites": list(self._sites), "missing_sites": {}}


class _Turnout(NamedTuple):
    """The federation's members, each in one of three groups."""

    joined: dict[str, Site]
    #: Those that have refused or failed, with the reason.
    failed: dict[str, str]
    awaited: list[str]


class StatsRound:
    """Waits until each member has joined, refused or failed, and asks those that have joined.

    If `enough` have joined, it waits only for sites that have approved the job, and that have been heard from in the
    last `patience` seconds.
    """

    def __init__(
        self, inquiry: Inquiry, reports: SiteReports, connections: Connections, enough: int | None, patience: float
    ) -> None:
        self._inquiry = inquiry
        self._reports = reports
        self._connections = connections
        self._enough = enough
        self._patience = patience

    def run(self, outline: Outline) -> dict[str, Any]:
        while True:
            turnout = self._wait_for_sites()
            try:
                figures = self._ask(turnout.joined, outline)
            except RoundAbandoned:
                continue
            missing = turnout.failed | dict.fromkeys(turnout.awaited, "it has not answered yet")
            missing |= figures["missing_sites"]
            return figures | {"missing_sites": dict(sorted(missing.items()))}

    def _turnout(self) -> _Turnout:
        reports = self._reports
        reports.read_members()
        self._connections.close_former_members(reports.members)
        connected = {worker.site_name: worker.site for worker in self._inquiry.sites.workers}
        turnout = _Turnout({}, {}, [])
        for name, report in sorted(reports.of_members().items()):
            if site := connected.get(name):
                turnout.joined[name] = site
            elif reports.members[name].state == "expired":
                turnout.failed[name] = reports.why_missing(name)
            elif report.reason and report.state != "pending":
                turnout.failed[name] = report.reason
            else:
                turnout.awaited.append(name)
        return turnout

    def _is_complete(self, turnout: _Turnout) -> bool:
        if self._enough and len(turnout.joined) >= self._enough:
            return not any(map(self._is_coming, turnout.awaited))
        return not turnout.awaited

    def _is_coming(self, name: str) -> bool:
        return self._reports.of(name).state == "approved" and self._reports.seconds_of_silence(name) < self._patience

    def _wait_for_sites(self) -> _Turnout:
        while True:
            turnout = self._turnout()
            if self._is_complete(turnout):
                return turnout
            self._reports.remind(turnout.awaited)
            self._inquiry.cancel.wait()

    def _ask(self, sites: dict[str, Site], outline: Outline) -> dict[str, Any]:
        if not sites:
            raise FedloomError(_NO_ANSWER)
        needed = self._inquiry.reducer.min_sites
        figures = None
        if len(sites) >= needed:
            self._inquiry.sites.must_abandon = lambda: self._must_ask_anew(sites)
            figures = self._inquiry.ask(StatsQuery(outline, list(sites)), sites.values())
        if figures is None:
            raise FedloomError(
                f"a secure sum needs {needed} sites, and only {some_of(list(sites))} can give statistics"
            )
        return figures

    def _must_ask_anew(self, asked: dict[str, Site]) -> bool:
        """Whether to go on without a site that has been lost. One that may come back is waited for."""
        turnout = self._turnout()
        lost = [name for name, site in asked.items() if turnout.joined.get(name) is not site]
        if not lost:
            return False
        if self._inquiry.reducer.sees_clients:
            return self._is_complete(turnout)
        # The others may have begun to unmask a secure sum, and would then refuse it with any other set of sites.
        for name in lost:
            if name not in turnout.awaited:
                raise FedloomError(f"the sum needs the site {name}, but {turnout.failed.get(name, 'it was removed')}")
        return False
