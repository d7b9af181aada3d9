"""A worker that builds no model, and only gives sums of its data. Its master is an `Inquiry`."""

import json
from collections.abc import Callable
from typing import NoReturn

from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel, Faulty
from fedloom.transport.link import StreamLink
from fedloom.transport.wire import describe
from fedloom.worker.connection import BaseWorker
from fedloom.worker.door import Released

RunWork = Callable[[pb.Work], Released]
_UNKNOWN_SIZE = -1


class WorkerWithoutModel(BaseWorker):
    def __init__(
        self, program: Program, name: str, open_data: Callable[[], RunWork], on_join: Callable[[], None]
    ) -> None:
        """`open_data` is called anew for each connection, and gives what does the work.

        The worker speaks of all its clients together. It announces them as one, so it tells no id and no size.
        """
        super().__init__(program, name)
        self._open_data = open_data
        self._on_join = on_join

    def _serve(self, channel: Channel, welcome: pb.Welcome) -> NoReturn:
        run = self._open_data()
        self._welcome = welcome
        channel.send(pb.Message(client_ids=pb.ClientIds(ids=[f"{self._name}/all"])))
        channel.send(pb.Message(ready=pb.Ready(sizes=[_UNKNOWN_SIZE], task=json.dumps(self._program.task.portable()))))
        admit = channel.expect("admit")
        if admit.transport != "grpc" or admit.start:
            raise Faulty("the master offers a model or another link, which this job does not have")
        link = StreamLink(channel)
        channel.send(pb.Message(started=pb.Started()))
        self._on_join()
        while True:
            result, _, upload = run(channel.expect("work"))
            result.tensors.extend(describe(upload))
            channel.send(pb.Message(result=result))
            link.send(upload)
