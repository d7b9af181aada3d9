"""`fedloom stats` as an analysis: the rows that it reads, which sites it asks, and what it makes of their replies."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedloom.aggregation.work import Result, Unmask
from fedloom.analysis import Analysis, PooledSites
from fedloom.dpsgd.persons import Persons, all_rows
from fedloom.errors import FedloomError
from fedloom.federation.connections import Connections
from fedloom.federation.reports import SiteReports
from fedloom.master.analysis import AnalysisMaster
from fedloom.protos import control_pb2 as pb
from fedloom.site import Site
from fedloom.stats.pooling import Pooler, fits
from fedloom.stats.rows import Outline, Rows, joined, outline_of, rows_of
from fedloom.stats.secure import pooled
from fedloom.stats.sums import Sums
from fedloom.system.text import some_of
from fedloom.tasks.tabular import Csv

_NO_ANSWER = "no site has given statistics, for the reasons above"
_UNFIT = "its statistics are not those of the job on offer"

log = logging.getLogger("fedloom")


class Statistics(Analysis):
    """A master that could choose the bins could subtract two answers. So it has no question, and gets one reply."""

    max_sums = 0
    takes_data_sets = True
    #: It is also the `Query` that reads the replies.
    kind = pb.Work.STATS
    #: This one is for a master that cannot build the task.
    outline = Outline()

    def __init__(self, by_unit: bool = False) -> None:
        """With `by_unit`, a job that protects persons gives one example of each."""
        self._by_unit = by_unit

    def start(self) -> None:
        self.outline = outline_of(self.task)
        if isinstance(self.task, Csv) and self.outline.columns:
            self.task._allow_gaps_in_target()  # a study's outcome or time may have some

    def prepare(self, data: Sequence[Any]) -> Rows:
        """Training and validation data together. Apart, two jobs with close shares would differ by one example."""
        return joined(map(self._rows, data))

    def _rows(self, data: Any) -> Rows:
        rows = rows_of(all_rows(data), self.outline)
        return rows.only(data.first_rows().numpy()) if self._by_unit and isinstance(data, Persons) else rows

    def examples(self, data: Rows) -> int:
        return data.examples

    def run(self, sites: PooledSites) -> dict[str, Any]:
        """The figures of the JSON. Its `missing_sites` has only those whose replies make no sense."""
        assert isinstance(sites, AnalysisMaster)
        return sites.ask(self)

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
        pooler = Pooler(everyone, self.outline)
        sites = {name: pooler.figures([sums]) | {"min_examples": sums.min_examples} for name, sums in answers.items()}
        return {"pooled": pooler.figures(everyone), "sites": sites, "missing_sites": unfit}

    def _read(self, content: bytes) -> Sums | None:
        try:
            sums = Sums.model_validate_json(content)
        except ValueError:
            return None
        return sums if fits(sums, self.outline) else None

    def from_sums(self, unmask: Unmask) -> dict[str, Any]:
        figures = pooled(self.outline, lambda purpose, slots, bins: unmask(purpose, slots, settled=bins))
        return {"pooled": figures, "sites": {}, "missing_sites": {}}


class _Turnout(NamedTuple):
    """The federation's members, each in one of three groups."""

    joined: dict[str, Site]
    #: Those that have refused or failed, with the reason.
    failed: dict[str, str]
    awaited: list[str]


class StatsAttendance:
    """Has the master wait until each member has joined, refused or failed, and ask those that have joined.

    If `enough` have joined, it waits only for sites that have approved the job, and that have been heard from in the
    last `patience` seconds.
    """

    def __init__(
        self,
        master: AnalysisMaster,
        reports: SiteReports,
        connections: Connections,
        enough: int | None,
        patience: float,
    ) -> None:
        self._master = master
        self._reducer = master.store.plan.reducer
        self._reports = reports
        self._connections = connections
        self._enough = enough
        self._patience = patience
        self._asked = _Turnout({}, {}, [])
        master.wait_for_sites = self._wait_for_sites
        master.sites.must_abandon = self._must_ask_anew
        master.more_summary = dict

    def with_sites(self, figures: dict[str, Any]) -> dict[str, Any]:
        """Adds whom the figures are of, and why they leave out the others."""
        asked = self._asked
        missing = asked.failed | dict.fromkeys(asked.awaited, "it has not answered yet") | figures["missing_sites"]
        summed = {} if self._reducer.sees_clients else {"summed_sites": list(asked.joined)}
        return figures | summed | {"missing_sites": dict(sorted(missing.items()))}

    def _turnout(self) -> _Turnout:
        reports = self._reports
        reports.read_members()
        self._connections.close_former_members(reports.members)
        connected = {worker.site_name: worker.site for worker in self._master.sites.workers}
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

    def _wait_for_sites(self) -> list[Site]:
        while not self._is_complete(turnout := self._turnout()):
            self._reports.remind(turnout.awaited)
            self._master.cancel.wait()
        if not turnout.joined:
            raise FedloomError(_NO_ANSWER)
        if len(turnout.joined) < self._reducer.min_sites:
            raise FedloomError(
                f"a secure sum needs {self._reducer.min_sites} sites, and only {some_of(list(turnout.joined))} can "
                "give statistics"
            )
        self._asked = turnout
        return list(turnout.joined.values())

    def _must_ask_anew(self) -> bool:
        """Whether to go on without a site that has been lost. One that may come back is waited for."""
        turnout = self._turnout()
        lost = [name for name, site in self._asked.joined.items() if turnout.joined.get(name) is not site]
        if not lost:
            return False
        if self._reducer.sees_clients:
            return self._is_complete(turnout)
        # The others may have begun to unmask a secure sum, and would then refuse it with any other set of sites.
        for name in lost:
            if name not in turnout.awaited:
                raise FedloomError(f"the sum needs the site {name}, but {turnout.failed.get(name, 'it was removed')}")
        return False
