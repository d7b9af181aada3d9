"""The life of a rank other than 0: it does what rank 0 orders."""

import json
from contextlib import suppress
from typing import Any, NoReturn

from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Disconnected
from fedloom.worker.parts import SiteSetup, open_executor
from fedloom.worker.trainers.sharded.orders import OPEN, START, Orders
from fedloom.worker.trainers.sharded.ranks import Ranks
from fedloom.worker.trainers.sharded.sockets import Follower


def follow(program: Program, ranks: Ranks, follower: Follower, site: SiteSetup | None = None) -> NoReturn:
    executor: Any = None
    no_master: Any = None  # only rank 0 calls the master
    while True:
        order = follower.orders.get()
        verb = order[:1]
        details = order[1:]
        if verb == OPEN:
            executor = None  # frees the old model first
            settings, index, run = json.loads(details)
            executor = open_executor(program, settings, index, ranks.device, run, site, Orders(ranks))
        elif verb == START:
            executor.start({})
        else:
            with suppress(Disconnected):  # rank 0 will connect again
                executor.run(pb.Work.FromString(details), no_master)
