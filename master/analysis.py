"""The master of an analysis: wait for the sites, let the analysis ask them for sums, and write its result."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from fedloom.aggregation.analysis_sums import AnalysisQuery, pack_question
from fedloom.aggregation.work import Found, Query, Request, Work
from fedloom.analysis import Sums
from fedloom.errors import FedloomError, InputError, user_code
from fedloom.master.admission import Admission, NoModel
from fedloom.master.base import BaseMaster, ending_for
from fedloom.master.cancel import Cancel
from fedloom.master.membership import RemoteWorker
from fedloom.master.session import MasterSession
from fedloom.master.sites import RoundAbandoned, Sites
from fedloom.master.store.analysis import AnalysisRun
from fedloom.model.seeding import derive, seed_all
from fedloom.site import Site
from fedloom.system.fault_points import fault_point
from fedloom.system.text import some_of
from fedloom.transport.channel import Ending
from fedloom.transport.link import Link

log = logging.getLogger("fedloom")


class AnalysisMaster(BaseMaster[AnalysisRun]):
    """It is also the `PooledSites` that the analysis asks."""

    def __init__(
        self,
        run: AnalysisRun,
        sites: Sites,
        cancel: Cancel,
        launched: bool,
        on_result: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_result` is called once `analysis.json` is written, and before the run counts as finished."""
        super().__init__(run, sites, cancel, launched, Admission(run.program, NoModel(), run.roster, run.progress.name))
        self.min_examples = 1
        self._on_result = on_result
        self._phase = "waiting for workers"
        #: How many workers have joined, and how many had when the data was last found to be that of the earlier sums.
        self._joins = 0
        self._joins_checked = 0
        #: Waits for the sites of a question. An analysis that can do without a lost site replaces this, and also
        #: `sites.must_abandon`, after which the question is asked anew.
        self.wait_for_sites: Callable[[], Sequence[Site]] = self._whole_roster
        sites.must_abandon = self._check_none_retired
        sites.say_missed = _say_missed

    def _open_session(self, worker: RemoteWorker, link: Link) -> MasterSession:
        self._joins += 1
        return super()._open_session(worker, link)

    def run(self) -> dict[str, Any]:
        run = self.store
        try:
            # A finished run needs no site. Workers that were launched for it can at least tell of changed data.
            if self._launched or not run.has_finished:
                self.wait_for_sites()
            seed_all(derive(run.job.seed, "analysis"))
            with user_code("the analysis's run()"):
                result = run.analysis.run(self)
            self._phase = "saving"
            run.write_result(result)
            self._on_result()
            self.summary = run.write_summary(self.more_summary())
        except BaseException as error:
            self._reception.say_goodbye(ending_for(error), str(error))
            raise
        finally:
            self._phase = "ending"
        self._reception.say_goodbye(Ending.FINISHED, "")
        return self.summary

    def _whole_roster(self) -> Sequence[Site]:
        if not self.begun:
            self._begin()
        return self.store.roster.sites(1)

    def _check_none_retired(self) -> None:
        if self.store.roster.leaving():
            raise FedloomError("a site has been retired. Run the job again, which starts anew without it.")

    def _begin(self) -> None:
        run = self.store
        run.program.check_default_workers()
        while not self.is_complete(self.sites.workers):
            self.cancel.wait()
        self.cancel.check()
        run.folder.check()
        run.roster.enter(1)
        self.begun = True
        self._reception.launching = False
        self._phase = "asking for sums"
        if self._has_same_data():
            return
        if run.has_finished:
            raise InputError(
                f"the data has changed since {run.folder.analysis} was made. Choose another 'out', or start again with "
                "--overwrite."
            )
        log.warning("the data has changed, so the analysis starts again")
        run.forget_sums()

    def _has_same_data(self) -> bool:
        """Sums of different rows must not meet in one fit. Asking a question again shows nothing new.

        A first question often only counts, so the second is asked too.
        """
        self._joins_checked = self._joins
        for number in (1, 2):
            recalled = self.store.recall(number)
            if recalled and not self.ask(AnalysisQuery(), number, recalled[0]).is_like(recalled[1]):
                return False
        return True

    def sum(self, **question: Any) -> Sums:
        run = self.store
        number = run.progress.round + 1
        if number > run.analysis.max_sums:
            raise InputError(f"the analysis asks for more than its max_sums, {run.analysis.max_sums}. Raise that.")
        asked = pack_question(question)
        recalled = run.recall(number)
        if recalled and recalled[0] == asked:
            figures = recalled[1]
        else:
            figures = self.ask(AnalysisQuery(), number, asked)
            if self._joins != self._joins_checked and not self._has_same_data():
                raise FedloomError("a worker has come back with other data. Run the job again, which starts anew.")
            run.record(number, asked, figures)
            fault_point("committing", round=number)
        run.progress.round = number
        self.min_examples = figures.min_examples
        return figures.sums

    def ask(self, query: Query[Found], number: int = 0, question: str = "") -> Found:
        """With no question, each site gives the reply that it has made before it joined."""
        reducer = self.store.plan.reducer
        while True:
            sites = self.wait_for_sites()
            shards = range(1) if reducer.sees_clients else reducer.test_shards()
            work = [Work(query.kind, number, site, shard=at, step=question.encode()) for site in sites for at in shards]
            try:
                found = reducer.ask(query, Request(work), self.sites)
            except RoundAbandoned:
                continue
            if found is None:
                raise InputError(
                    f"a secure sum needs {reducer.min_sites} sites, and the run has {len(sites)}. Workers that hold "
                    "the same clients are one site. Let another site join or, to rehearse, set cluster.workers to 0."
                )
            return found

    def status(self) -> dict[str, Any]:
        return self._status(self._phase, self.store.analysis.max_sums, {}) | {"sums": self.store.progress.round}


def _say_missed(round: int, clients: Sequence[str], is_reminder: bool) -> None:
    log.warning("waiting for a worker that holds %s to join again", some_of(clients))
