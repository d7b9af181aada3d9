"""The ranks of torchrun or srun.

Rank 0 is the master, and leaves a note of where it listens. Every other rank supervises a worker, so that the
launcher never sees a worker die.
"""

import contextlib
import json
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fedloom.config.protections import hides_data_from_master
from fedloom.errors import FedloomError, InputError
from fedloom.launch.master import run_master
from fedloom.launch.supervisor import RunWorker, Supervisor
from fedloom.launch.worker import Placement, run_worker, trusting_its_master
from fedloom.launch.world import World
from fedloom.master.base import AnyMaster
from fedloom.master.service import Service
from fedloom.program import Program
from fedloom.system.processes import STOP_SIGNALS, handling
from fedloom.transport.access import TOKEN_VARIABLE, token_from_environment
from fedloom.transport.addresses import first_reachable, join_address
from fedloom.transport.token_keys import new_token
from fedloom.worker.errors import withheld

_START_POLL_SECONDS = 1.0
_LOOK_SECONDS = 5.0
_REMIND_SECONDS = 60.0

log = logging.getLogger("fedloom")


def be_master_rank(world: World, load: Callable[[], Program], overwrite: bool) -> None:
    code = 1
    try:
        _serve(world, load(), overwrite)
        code = 0
    except FedloomError as error:
        code = error.exit_code
        raise
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) and stop.code else 1
        raise
    finally:
        with contextlib.suppress(FedloomError):
            world.announce_exit(code)


def _serve(world: World, program: Program, overwrite: bool) -> None:
    given = token_from_environment()
    out = program.job.out
    token = given or new_token()
    hosts = ["127.0.0.1"] if world.one_host else world.hosts()
    ended = threading.Event()

    def announce(service: Service, master: AnyMaster) -> None:
        if overwrite:
            world.mark_begun(out)
        note = {"hosts": hosts, "port": service.port, "token": ""}
        if not given:
            offering = world.offer_token(token, lambda: master.sites.connected < world.size - 1)
            note["token"] = cleanup.enter_context(offering)
        world.write("master", json.dumps(note))
        log.info("listening on %s, for %d workers", join_address(hosts[0], service.port), world.size - 1)
        watcher.submit(_watch_the_start, world, master, program.job.cluster.reconnect_timeout, ended)

    # A restart repeats the command line, but must not throw away what this launch has trained.
    overwrite = overwrite and not world.began(out)
    with ThreadPoolExecutor(1, "fedloom-start") as watcher, contextlib.ExitStack() as cleanup:
        try:
            listen = "127.0.0.1:0" if world.one_host else "0.0.0.0:0"
            run_master(program, listen, token, overwrite, launched=True, on_listening=announce)
        finally:
            ended.set()


def _watch_the_start(world: World, master: AnyMaster, patience: float, ended: threading.Event) -> None:
    """Round 1 waits for every rank, so one that will never come has to end the run."""
    complete_at = time.monotonic()
    try:
        while not ended.wait(_START_POLL_SECONDS) and not master.begun:
            if failure := world.read("failure"):
                world.write("failure", None)
                raise InputError(failure)
            present = master.sites.connected
            if present >= world.size - 1:
                complete_at = time.monotonic()
            elif time.monotonic() - complete_at > patience:
                raise FedloomError(
                    f"only {present} of {world.size - 1} workers have connected in {patience:g} s. Look for the "
                    "others' errors, open the ports between the nodes, or raise cluster.reconnect_timeout."
                )
    except FedloomError as error:
        master.cancel.set(error)


def supervise(work: RunWorker, index: int) -> bool:
    """True if the job has finished, and False if the worker was stopped."""
    # A launcher passes any stop signal on to every rank, and then waits for all of them to end.
    return Supervisor(work).run([index], stop_on=STOP_SIGNALS)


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
    name = f"{index}@{socket.gethostname()}"
    joined = False
    may_quote = world.is_private

    def note_join() -> None:
        nonlocal joined
        joined = True
        on_join()

    try:
        program = trusting_its_master(load())
        may_quote = may_quote and not hides_data_from_master(program.job)
        locate = partial(_locate, world, program.job.cluster.reconnect_timeout)
        return run_worker(program, Placement(index, world.local_index, name, launched=True), locate, note_join)
    except InputError as error:
        if not joined:
            cause = str(error) if may_quote else withheld(str(error), bad_input=True)
            with contextlib.suppress(FedloomError):
                world.write("failure", f"worker {name} cannot start: {cause}")
        raise


def _locate(world: World, patience: float) -> tuple[str, str]:
    """The master's address and token. The note is read each time, since it may be from a master that has died."""
    started = time.monotonic()
    reminded = False
    while True:
        if world.read("exit") is not None:
            raise FedloomError("the master has ended")
        if text := world.read("master"):
            note = json.loads(text)
            if token := _token(world, note["token"]):
                return first_reachable(note["hosts"], note["port"]), token
        waited = time.monotonic() - started
        if waited > patience:
            raise FedloomError(f"no word from the master for {patience:g} s. {world.advice}")
        if waited > _REMIND_SECONDS and not reminded:
            log.warning("still no word from the master. %s", world.advice)
            reminded = True
        time.sleep(min(1.0, 0.05 + waited / 20))


def _token(world: World, offer: str) -> str | None:
    """The user's own token comes first. A rank never connects without one, since a stranger may have left the note."""
    if given := token_from_environment():
        return given
    if not offer:
        raise InputError(f"rank 0 has {TOKEN_VARIABLE}, and this rank has not. Set it on every node, or on none.")
    return world.fetch_token(offer)


@contextlib.contextmanager
def _ending_with_the_master(world: World) -> Iterator[None]:
    """End the block soon after the master has ended, since a worker that hangs would hold the whole allocation.

    This uses a timer, since a supervisor forks and so may have no threads.
    """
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
