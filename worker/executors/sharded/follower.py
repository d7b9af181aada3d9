"""What every rank but the first does: the same calls as rank 0, when it gives the order."""

import json
from contextlib import suppress
from typing import Any, NoReturn

from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Disconnected
from fedloom.worker.executors.serial import carry_out
from fedloom.worker.executors.sharded.executor import OPEN, START, ShardedSite
from fedloom.worker.executors.sharded.ranks import Ranks
from fedloom.worker.executors.sharded.sockets import Follower


def follow(program: Program, ranks: Ranks, follower: Follower) -> NoReturn:
    site: Any = None
    no_master: Any = None
    while True:
        order = follower.orders.get()
        verb, details = order[:1], order[1:]
        if verb == OPEN:
            site = None
            site = ShardedSite(ranks, None, program, *json.loads(details))
        elif verb == START:
            site.start({})
        else:
            work = pb.Work.FromString(details)
            with suppress(Disconnected):  # rank 0 will connect again
                carry_out(site, work, no_master)
