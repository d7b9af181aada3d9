"""Rank 0 of torchrun or srun: the master, which leaves its workers a note of where it listens."""

import contextlib
import json
import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fedloom.errors import FedloomError, InputError
from fedloom.launch.roles import run_master
from fedloom.launch.world import World
from fedloom.master.master import Master
from fedloom.master.service import Service
from fedloom.program import Program
from fedloom.transport.access import token_from_environment
from fedloom.transport.addresses import join_address

_LOOK_SECONDS = 1.0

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
    given, out = token_from_environment(), program.job.out
    token = given or secrets.token_hex(32)
    hosts = ["127.0.0.1"] if world.one_host else world.hosts()
    ended = threading.Event()

    def announce(service: Service, master: Master) -> None:
        if overwrite:
            world.mark_begun(out)
        world.write("master", json.dumps({"hosts": hosts, "port": service.port, "token": "" if given else token}))
        log.info("listening on %s, for %d workers", join_address(hosts[0], service.port), world.size - 1)
        watcher.submit(_watch_the_start, world, master, program.job.cluster.reconnect_timeout, ended)

    # A restart repeats the command line, but must not throw away what this launch has trained.
    overwrite = overwrite and not world.began(out)
    with ThreadPoolExecutor(1, "fedloom-start") as watcher:
        try:
            run_master(program, "127.0.0.1:0" if world.one_host else "0.0.0.0:0", token, overwrite, True, announce)
        finally:
            ended.set()


def _watch_the_start(world: World, master: Master, patience: float, ended: threading.Event) -> None:
    """Round 1 waits for every rank, so one that will never come has to end the run."""
    complete_at = time.monotonic()
    try:
        while not ended.wait(_LOOK_SECONDS) and not master.reception.begun:
            if failure := world.read("failure"):
                world.write("failure", None)
                raise InputError(failure)
            if (present := len(master.pool.connected())) >= world.size - 1:
                complete_at = time.monotonic()
            elif time.monotonic() - complete_at > patience:
                raise FedloomError(
                    f"only {present} of {world.size - 1} workers have connected in {patience:g} s. Look for the "
                    "others' errors, open the ports between the nodes, or raise cluster.reconnect_timeout."
                )
    except FedloomError as error:
        master.pool.abort(error)
