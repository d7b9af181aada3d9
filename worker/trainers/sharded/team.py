"""Bringing a worker's ranks together: those of a torchrun, or child processes of rank 0."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
import torch.distributed as dist

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError, InputError
from fedloom.model.devices import claim_device, parse_device
from fedloom.program import Program
from fedloom.system.child import Child, Parent
from fedloom.system.limits import ExitWatch
from fedloom.system.processes import STOP_SIGNALS
from fedloom.transport.addresses import interface_with
from fedloom.transport.environment import confine_nccl_errors, with_variables
from fedloom.worker.parts import PlainSite, SiteSetup
from fedloom.worker.trainers.sharded.follow import follow
from fedloom.worker.trainers.sharded.meeting import answer, invite
from fedloom.worker.trainers.sharded.ranks import Ranks
from fedloom.worker.trainers.sharded.sockets import Follower, Leader

#: A rank waits this many heartbeat timeouts for another that is alive, but frozen or far behind.
_PATIENCE = 20
_LOOPBACK = "127.0.0.1"
_INTERFACE = "GLOO_SOCKET_IFNAME"


@dataclass(frozen=True)
class Place:
    """One rank's place."""

    cluster: ClusterSettings
    rank: int
    count: int
    #: Picks its GPU among the host's.
    gpu: int

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=max(60, _PATIENCE * self.cluster.heartbeat_timeout))

    def take(self, store: dist.Store, interface: str) -> Ranks:
        """gloo would otherwise offer whatever the host's name resolves to, such as 127.0.1.1."""
        confine_nccl_errors()  # this is the process's first group, and rank 0 may have a link over NCCL too
        with with_variables({_INTERFACE: interface} if interface else {}):
            return Ranks(store, self.rank, self.count, claim_device(self.cluster.device, self.gpu), self.timeout)


@dataclass(frozen=True)
class Team:
    """What rank 0 leads."""

    ranks: Ranks
    leader: Leader
    gpu: int


def _check_devices(cluster: ClusterSettings, on_host: int) -> None:
    device = parse_device(cluster.device)
    if device is not None and device.type == "cpu":
        return
    if device is not None and (device.type != "cuda" or device.index is not None):
        raise InputError(f"cluster.parallel gives each rank a device, so not {device}. Use auto, cpu or cuda.")
    if 0 < (gpus := torch.cuda.device_count()) < on_host:
        raise InputError(f"{on_host} ranks need a GPU each, and this host has {gpus}. Start fewer ranks.")


def _serve(
    program: Callable[[], Program], site: Callable[[], SiteSetup], line: Connection, join: Callable[[], Ranks]
) -> NoReturn:
    # A terminal, Slurm and torchrun send these to every process. Rank 0 answers for all.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    logging.getLogger("fedloom").setLevel(logging.ERROR)  # rank 0 gives the same warnings
    follower = Follower(line)
    try:
        follow(program(), join(), follower, site())
    except Exception as error:
        follower.fail(error)


@contextmanager
def _leading(
    place: Place, lines: list[Connection], join: Callable[[], Ranks], ending: Callable[[int], str] | None = None
) -> Iterator[Team]:
    joined: Future[Ranks] = Future()
    leader = Leader(lines, interrupt=lambda: joined.result().abort(), ending=ending)
    with ExitStack() as cleanup:
        try:
            with leader.together():
                ranks = join()
            joined.set_result(ranks)
            cleanup.callback(dist.destroy_process_group)
            cleanup.callback(ranks.abort)
            yield Team(ranks, leader, place.gpu)
        finally:
            leader.close()


@contextmanager
def join_torchrun(program: Program) -> Iterator[Team]:
    """Only rank 0 enters the block. The others follow it, and their processes end with it."""
    cluster, count = program.job.cluster, int(os.environ["WORLD_SIZE"])
    if cluster.ranks not in (None, count):
        raise InputError(f"cluster.ranks is {cluster.ranks}, but torchrun started {count}. Remove cluster.ranks.")
    on_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    _check_devices(cluster, on_host)
    place = Place(cluster, int(os.environ["RANK"]), count, int(os.environ.get("LOCAL_RANK", 0)))
    host, seconds = os.environ["MASTER_ADDR"], place.timeout.total_seconds()
    try:
        store, _, _ = next(dist.rendezvous("env://", timeout=place.timeout))
        met = (
            answer(store, place.rank, seconds) if place.rank else invite(store, host, count, on_host == count, seconds)
        )
    except (dist.DistError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise FedloomError(f"the ranks cannot meet through torchrun's store on {host} ({cause})") from None
    join = partial(place.take, met.store, os.environ.get(_INTERFACE) or interface_with(met.address))
    if place.rank:
        _serve(lambda: program, PlainSite, met.lines[0], join)
    with _leading(place, met.lines, join) as team:
        yield team


def _take_on_loopback(place: Place, port: int, listening: int | None = None) -> Ranks:
    """Neither the store nor gloo has any authentication, so ranks on one host open no port to others."""
    store = dist.TCPStore(_LOOPBACK, port, place.count, not place.rank, place.timeout, master_listen_fd=listening)
    return place.take(store, "lo" if sys.platform == "linux" else "lo0")  # the user's is for the link to the master


def _be_rank(
    leader: Parent, program: Callable[[], Program], site: Callable[[], SiteSetup], place: Place, port: int
) -> None:
    _serve(program, site, leader.connection, lambda: _take_on_loopback(place, port))


@contextmanager
def start_children(
    cluster: ClusterSettings,
    local_index: int,
    program: Callable[[], Program],
    site: Callable[[], SiteSetup] = PlainSite,
) -> Iterator[Team]:
    """This process is rank 0. `program` and `site` must pickle, and give another rank its program and its site."""
    count = cluster.ranks
    if not count and cluster.device != "cpu":
        count = torch.cuda.device_count()
    if not count:
        raise InputError("without GPUs to count, cluster.parallel needs cluster.ranks: the processes of each worker.")
    place = Place(cluster, 0, count, local_index * count)
    _check_devices(cluster, place.count)
    # A fork saves the imports, but neither CUDA nor torch's threads survive one.
    may_fork = sys.platform == "linux" and cluster.device == "cpu" and torch.get_num_threads() == 1
    listening = socket.create_server((_LOOPBACK, 0))
    port = listening.getsockname()[1]
    exits = ExitWatch()
    children: dict[int, Child] = {}

    def ending(rank: int) -> str:
        code = children[rank].wait(timeout=1)
        return "has ended" if code is None else exits.describe(code)

    with ExitStack() as cleanup:
        for rank in range(1, place.count):
            their_place = replace(place, rank=rank, gpu=place.gpu + rank)
            children[rank] = Child(_be_rank, program, site, their_place, port, fork=may_fork, ignore=STOP_SIGNALS)
            cleanup.callback(children[rank].kill)
        # The leader reads these itself, as it reads the sockets of torchrun's ranks.
        lines = [child.connection for child in children.values()]
        with _leading(place, lines, lambda: _take_on_loopback(place, port, listening.detach()), ending) as team:
            yield team
