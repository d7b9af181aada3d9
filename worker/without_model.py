"""The session of a worker that builds no model, and only gives sums of its data."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel, Faulty
from fedloom.transport.link import StreamLink
from fedloom.transport.wire import describe, probed
from fedloom.worker.connection import announce_clients
from fedloom.worker.door import Released

RunWork = Callable[[pb.Work], Released]
_UNKNOWN_SIZE = -1


def serve_without_model(
    channel: Channel, ids: Sequence[str], ready: pb.Ready, run: RunWork, on_join: Callable[[], None]
) -> NoReturn:
    """Announce these clients with no sizes and, once the worker is admitted, do the master's work."""
    announce_clients(channel, ids)
    ready.sizes.extend(_UNKNOWN_SIZE for _ in probed(len(ids)))
    channel.send(pb.Message(ready=ready))
    admit = channel.expect("admit")
    if admit.transport != "grpc" or admit.start:
        raise Faulty("the master offers a model or another link, which this job does not have")
    link = StreamLink(channel)
    channel.send(pb.Message(started=pb.Started()))
    on_join()
    while True:
        work = channel.expect("work")
        outputs = [run(piece) for piece in (work, *work.more)]
        for output in outputs:
            output.result.tensors.extend(describe(output.upload))
        result = outputs[0].result
        result.more.extend(output.result for output in outputs[1:])
        channel.send(pb.Message(result=result))
        for output in outputs:
            link.send(output.upload)
