"""All that a worker has for the relay, for as long as one connection to its master lasts."""

import contextlib
import logging
from collections.abc import Iterator

from torch import Tensor

from fedloom.aggregation.relay_policy import RelayPolicy
from fedloom.config.job import Job
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel
from fedloom.worker.relay.models import ModelRelay
from fedloom.worker.relay.network import PeerNetwork
from fedloom.worker.relay.sums import SumRelay

log = logging.getLogger("fedloom")


class Forwarder:
    def __init__(self, network: PeerNetwork) -> None:
        self.models = ModelRelay(network)
        self.sums = SumRelay(network)
        network.start(self._serve)

    def _serve(self, fetch: pb.Fetch, stack: contextlib.ExitStack) -> Iterator[Tensor]:
        return self.sums.serve(fetch, stack) if fetch.HasField("sum") else self.models.serve(fetch)


def open_forwarder(
    own: Job, admit: pb.Admit, channel: Channel, launched: bool, started: pb.Started, cleanup: contextlib.ExitStack
) -> Forwarder | None:
    """None unless both the master and the worker's `own` job want it. What the master must know goes into `started`."""
    policy = RelayPolicy(own)
    if not (admit.relay and policy.opens_port):
        return None
    try:
        network = PeerNetwork(admit, channel.peer_host, own.cluster)
    except (OSError, RuntimeError) as error:
        log.warning("this worker cannot listen for other workers, so it uses the master alone: %s", error)
        return None
    forwarder = Forwarder(network)
    cleanup.callback(network.close)
    cleanup.callback(forwarder.models.withdraw)
    channel.on_close(network.interrupt)
    started.contact.CopyFrom(
        pb.Contact(address=network.address, token=network.token, launched=launched, trusts_all=policy.insists)
    )
    return forwarder
