"""Running a worker, however it was started."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from fedloom.launch.load import load_program
from fedloom.launch.torchrun import TorchrunWorld
from fedloom.program import Program
from fedloom.system.processes import handling, note_stop, reuse_large_blocks
from fedloom.transport.channel import Channel
from fedloom.transport.control import DialedChannel
from fedloom.worker.analysis import AnalysisSite, AnalysisWorker
from fedloom.worker.connection import BaseWorker, Leave, Worker
from fedloom.worker.parts import PlainSite, SiteSetup, open_executor

if TYPE_CHECKING:
    from fedloom.worker.trainers.sharded.orders import Orders


@dataclass(frozen=True)
class Placement:
    #: Replaces `{worker}` in the task's keys.
    index: int = 0
    #: Its place among the workers of its host, which picks its GPU.
    local_index: int = 0
    name: str | None = None
    #: Whether the master started it, on the master's own host.
    local: bool = False
    #: Whether it was started together with the master, on any host.
    launched: bool = False


def trusting_its_master(program: Program) -> Program:
    """For a worker that was launched with the master's own job: with no `ca`, it expects that job's certificate."""
    program = replace(program, overridden=())  # the master has the same overrides, so there are none to check
    tls = program.job.cluster.tls
    if tls is None or tls.ca:
        return program
    return replace(program, job=program.job.replace({"cluster.tls.ca": tls.cert}))


@contextmanager
def other_ranks(
    program: Program, local_index: int, their_site: Callable[[], SiteSetup] | None = None
) -> Iterator[tuple["Orders | None", int]]:
    """Make this process rank 0 of a worker. Gives its link to the other ranks, if it has any, and its place among GPUs.

    At a federation's site, `their_site` gives each other rank the site's rules.
    """
    cluster = program.job.cluster
    if cluster.one_process_per_worker:
        yield None, local_index
        return
    # Imported only here, since importing FSDP takes a second.
    from fedloom.worker.trainers.sharded.orders import Orders
    from fedloom.worker.trainers.sharded.team import join_torchrun, start_children

    # Under `fedloom run`, each of torchrun's ranks is a whole worker, and torchrun's variables are hidden by now.
    if their_site is None and TorchrunWorld.launched():
        starting = join_torchrun(program)
    else:
        their_program = partial(load_program, program.job.plain())
        starting = start_children(cluster, local_index, their_program, their_site or PlainSite)
    with starting as team:
        yield Orders(team.ranks, team.leader), team.gpu


@contextmanager
def _worker(program: Program, placement: Placement, on_join: Callable[[], None]) -> Iterator[BaseWorker]:
    if program.analysis:
        yield AnalysisWorker(program, AnalysisSite(placement.index, not placement.local), placement.name, on_join)
        return
    with other_ranks(program, placement.local_index) as (orders, gpu):
        open_here = partial(open_executor, orders=orders)
        keeps_errors = not placement.local
        yield Worker(
            program,
            placement.index,
            gpu,
            placement.name,
            open_here,
            on_join,
            keeps_errors=keeps_errors,
            launched=placement.launched,
        )


def run_worker(
    program: Program,
    placement: Placement,
    locate: Callable[[], tuple[str, str]],
    on_join: Callable[[], None] = lambda: None,
    leave_on: tuple[signal.Signals, ...] = (signal.SIGTERM,),
) -> bool:
    """True when the job has finished, and False when a signal made the worker leave.

    `locate` gives the master's address and token, and is asked before each attempt to connect. It raises `Leave` if
    it knows that the job has finished.
    """
    reuse_large_blocks()
    leaving = threading.Event()

    def leave(_: signal.Signals) -> None:
        note_stop()
        if not leaving.is_set():
            leaving.set()
            raise Leave

    def connect() -> tuple[Channel, str]:
        address, token = locate()
        return DialedChannel(address, program.job.cluster, token), address

    with handling(leave_on, leave), suppress(Leave), _worker(program, placement, on_join) as worker:
        worker.run(connect)
    return not leaving.is_set()
