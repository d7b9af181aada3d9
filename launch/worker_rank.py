"""A worker under torchrun or srun. The rank is a supervisor, so that the launcher never sees its worker die."""

import contextlib
import json
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from fedloom.errors import FedloomError, InputError
from fedloom.launch.signals import handling
from fedloom.launch.supervisor import Body, Supervisor
from fedloom.launch.working import Placement, run_worker, trusting_its_master
from fedloom.launch.world import World
from fedloom.program import Program
from fedloom.transport.access import token_from_environment
from fedloom.transport.addresses import first_reachable

_LOOK_SECONDS = 5.0
_REMIND_SECONDS = 60.0

log = logging.getLogger("fedloom")


def supervise(body: Body, index: int) -> None:
    Supervisor(partial(_stoppable, body, os.getpid())).run([index])


def _stoppable(body: Body, supervisor: int, index: int, on_join: Callable[[], None]) -> bool:
    # Launchers pass these on to stop the job, and wait for every rank. A supervisor heeds SIGTERM alone.
    with handling([signal.SIGINT, signal.SIGUSR1], lambda _: os.kill(supervisor, signal.SIGTERM)):
        return body(index, on_join)


def be_worker_rank(world: World, load: Callable[[], Program]) -> None:
    try:
        with _ending_with_the_master(world):
            supervise(partial(_work, world, load), world.rank - 1)
    except FedloomError as error:
        try:
            code = world.read("exit")
        except FedloomError:
            code = None
        if code is None:
            raise error from None
        sys.exit(int(code))  # the master has said why


def _work(world: World, load: Callable[[], Program], index: int, on_join: Callable[[], None]) -> bool:
    log.setLevel(logging.WARNING)
    name, joined = f"{index}@{socket.gethostname()}", False

    def note_join() -> None:
        nonlocal joined
        joined = True
        on_join()

    try:
        program = trusting_its_master(load())
        locate = partial(_locate, world, program.job.cluster.reconnect_timeout)
        return run_worker(program, Placement(index, world.local_index, name), locate, note_join)
    except InputError as error:
        if not joined:
            with contextlib.suppress(FedloomError):
                world.write("failure", f"worker {name} cannot start: {error}")
        raise


def _locate(world: World, patience: float) -> tuple[str, str]:
    """Read afresh each time: the note may be from a master that has died since."""
    started, reminded = time.monotonic(), False
    while True:
        if world.read("exit") is not None:
            raise FedloomError("the master has ended")
        if text := world.read("master"):
            note = json.loads(text)
            return first_reachable(note["hosts"], note["port"]), note["token"] or token_from_environment()
        waited = time.monotonic() - started
        if waited > patience:
            raise FedloomError(f"no word from the master for {patience:g} s. {world.advice}")
        if waited > _REMIND_SECONDS and not reminded:
            log.warning("still no word from the master. %s", world.advice)
            reminded = True
        time.sleep(min(1.0, 0.05 + waited / 20))


@contextlib.contextmanager
def _ending_with_the_master(world: World) -> Iterator[None]:
    """A worker that hangs would hold the whole allocation. This uses a timer, since a supervisor has no threads."""
    seen = False

    def look(_: signal.Signals) -> None:
        nonlocal seen
        if seen:
            raise FedloomError("the master has ended")
        seen = world.read("exit") is not None
        signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS)

    with handling([signal.SIGALRM], look):
        signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
