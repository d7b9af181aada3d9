"""Being a worker, however it was started."""

import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from fedloom.launch.signals import handling
from fedloom.program import Program
from fedloom.transport.channel import Channel
from fedloom.transport.control import DialedChannel
from fedloom.worker.worker import Leave, Worker


@dataclass(frozen=True)
class Placement:
    #: Replaces `{worker}` in the task's keys.
    index: int = 0
    #: Its place among the workers of its host, which picks its GPU.
    local_index: int = 0
    name: str | None = None
    #: With `cluster.parallel`, whether the ranks of a torchrun around this process are all this one worker.
    whole_launch: bool = False


def run_worker(
    program: Program,
    placement: Placement,
    locate: Callable[[], tuple[str, str]],
    on_join: Callable[[], None] = lambda: None,
    leave_on: tuple[signal.Signals, ...] = (signal.SIGTERM,),
) -> bool:
    """True when the job has finished, and False when a signal made the worker leave.

    `locate` gives the master's address and token, and is asked before each attempt to connect.
    """
    leaving = threading.Event()

    def leave(_: signal.Signals) -> None:
        if not leaving.is_set():
            leaving.set()
            raise Leave

    def connect() -> tuple[Channel, str]:
        address, token = locate()
        return DialedChannel(address, program.job.cluster, token), address

    with handling(leave_on, leave), suppress(Leave):
        worker = Worker(program, placement.index, placement.local_index, placement.name)
        worker.on_join = on_join
        worker.run(connect)
    return not leaving.is_set()
