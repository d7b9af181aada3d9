"""Running the master, with workers elsewhere or with one in the same process."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from fedloom.analysis import start_analysis
from fedloom.errors import FedloomError, Interrupted, StoppedError
from fedloom.evaluation.history import Line, read_history
from fedloom.launch.stop import stoppable
from fedloom.master.analysis import AnalysisMaster
from fedloom.master.base import AnyMaster
from fedloom.master.cancel import Cancel
from fedloom.master.gate import Gate
from fedloom.master.master import Master
from fedloom.master.service import Service
from fedloom.master.sites import Sites
from fedloom.master.store.analysis import AnalysisRun
from fedloom.master.store.folder import RunFolder
from fedloom.master.store.opening import open_run
from fedloom.model.devices import configure_torch
from fedloom.program import Program
from fedloom.report.analysis import AnalysisReport, remove_report
from fedloom.report.progress import summary_text
from fedloom.report.reporter import Reporter
from fedloom.system.processes import share_one_heap
from fedloom.transport.channel import Disconnected, Ending, MemoryChannel
from fedloom.worker.analysis import AnalysisSite, AnalysisWorker
from fedloom.worker.connection import MAX_BACKOFF_SECONDS, Worker

Summary = dict[str, Any]

log = logging.getLogger("fedloom")


@contextmanager
def open_master(
    program: Program,
    overwrite: bool,
    launched: bool,
    may_exit: bool,
    on_lost: Callable[[int], None] = lambda pid: None,
    metrics: str | None = None,
    federated: bool = False,
) -> Iterator[AnyMaster]:
    """A master that holds its run folder, and that signals stop.

    `launched` says that the workers were started together with the master. `may_exit` says that the process is
    fedloom's own, and not a user's program. `on_lost` gets the process id of each worker that the master loses.
    `metrics` is the address at which to serve Prometheus.
    """
    cancel = Cancel()
    reporter = Reporter(program.job)
    master: AnyMaster | None = None

    def is_saving() -> bool:
        return master is not None and master.status()["phase"] == "saving"

    def show(line: Line) -> None:
        reporter.show(line)
        if prometheus:
            prometheus.show(line)

    with ExitStack() as cleanup:
        prometheus = None
        if metrics is not None:  # before the run folder is touched, since the port may be taken
            from fedloom.launch.prometheus import serving

            prometheus = cleanup.enter_context(serving(metrics))
        cleanup.enter_context(stoppable(cancel, is_saving, may_exit))
        sites = Sites(cancel, on_lost)
        if program.analysis:
            master = _analysis_master(program, overwrite, sites, cancel, cleanup, launched, federated)
        else:
            run = open_run(program, overwrite, sites, cleanup, launched, federated)
            master = Master(run, sites, cancel, launched, show)
        try:
            with reporter.follow(master.status, master.holds_folder):
                if prometheus:
                    prometheus.follow(master.status, read_history(master.store.folder.metrics))
                yield master
        except FedloomError as error:
            if overwrite and master.status()["round"] and master.holds_folder():
                flag = "--overwrite" if may_exit else "overwrite=True"
                error.args = (f"{error}\nTo resume, leave out {flag}, which would erase what this run has done.",)
            raise
        except Interrupted:
            if may_exit:
                raise
            raise StoppedError("stopped at once by a second signal") from None
    assert master.summary is not None
    if program.analysis:
        log.info("%s", AnalysisReport.of_run(program.job.out).text())
    level = logging.WARNING if master.summary["reason"] == "diverged" else logging.INFO
    log.log(level, "%s", summary_text(master.summary, program.job.out))


def _analysis_master(
    program: Program, overwrite: bool, sites: Sites, cancel: Cancel, cleanup: ExitStack, launched: bool, federated: bool
) -> AnalysisMaster:
    folder = RunFolder(program.job.out, overwrite)
    cleanup.callback(folder.close)
    configure_torch(program.job)
    assert program.analysis is not None
    analysis = program.analysis.build()
    start_analysis(analysis, program.build_task())
    run = AnalysisRun(program, analysis, folder, overwrite, federated)
    if not run.has_finished:
        remove_report(folder.path)
    return AnalysisMaster(run, sites, cancel, launched, lambda: AnalysisReport.of_run(folder.path).write(folder.path))


def run_master(
    program: Program,
    listen: str,
    token: str,
    overwrite: bool,
    launched: bool = False,
    on_listening: Callable[[Service, AnyMaster], None] | None = None,
    linger: bool = True,
    on_lost: Callable[[int], None] = lambda pid: None,
    may_exit: bool = True,
    metrics: str | None = None,
) -> Summary:
    """With `linger`, a master that ends while workers are away waits for their next attempt, to tell them.

    `on_listening` is called once workers can connect. `open_master` explains the other arguments.
    """
    if may_exit and program.job.cluster.transport == "grpc":
        share_one_heap()  # or each worker's threads would keep a few megabytes of old messages
    service = Service(listen, program.job.cluster, Gate(token))
    try:
        with open_master(program, overwrite, launched, may_exit, on_lost, metrics) as master:
            service.start(master.accept, master.status)
            if on_listening is None:
                log.info("listening on %s, for %d workers", service.address, max(1, program.job.cluster.workers))
            else:
                on_listening(service, master)
            summary = master.run()
            if linger:
                master.linger(MAX_BACKOFF_SECONDS + 0.5)
    finally:
        service.stop()
    return summary


def run_in_process(program: Program, overwrite: bool, may_exit: bool = True) -> Summary:
    """Run the master on a thread, and one worker on the main thread, where a debugger's breakpoints are."""
    with open_master(program, overwrite, launched=True, may_exit=may_exit) as master:
        outcome: Future[Summary] = Future()
        # A daemon, so that task code which blocks in it cannot keep the process from ending.
        threading.Thread(target=_run_into, args=(outcome, master.run), name="fedloom-master", daemon=True).start()
        try:
            _work_in_process(program, master, outcome)
        except Interrupted:
            raise
        except FedloomError as error:
            master.cancel.set(error)
            masters_error = outcome.exception()
            if masters_error is None:
                raise
            raise masters_error from error.__cause__
        except BaseException:
            master.cancel.set(StoppedError("interrupted"))
            outcome.exception()  # waits until the master has stopped
            raise
        return outcome.result()


def _work_in_process(program: Program, master: AnyMaster, outcome: Future[Summary]) -> None:
    """Be the master's only worker, and connect again whenever the master drops the connection."""
    program = replace(program, overridden=())
    worker = AnalysisWorker(program, AnalysisSite(), "0") if program.analysis else Worker(program, name="0")
    ending = Ending.LOST
    while ending is Ending.LOST and not outcome.done():
        workers_end, masters_end = MemoryChannel.pair()
        master.accept(masters_end)
        try:
            worker.attend(workers_end)
        except Disconnected as end:
            ending = end.ending
            if ending is Ending.REFUSED:
                master.cancel.set(FedloomError(f"the worker was refused: {end}"))


def _run_into(future: Future[Summary], run: Callable[[], Summary]) -> None:
    try:
        future.set_result(run())
    except BaseException as error:
        future.set_exception(error)
