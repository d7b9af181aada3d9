"""What compression asks of a worker beyond its sums: clients' residuals, and models that come as steps."""

import logging
from collections.abc import Callable

from torch import Tensor

from fedloom.aggregation.compression import RESIDUAL, Codec
from fedloom.aggregation.download import Download, checksum
from fedloom.model.tensors import Tensors
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Disconnected, Faulty
from fedloom.worker.executor import Executor
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.work import MasterProxy, WorkOutput

CarryOut = Callable[[pb.Work, MasterProxy], WorkOutput]

log = logging.getLogger("fedloom")


class _Feedback:
    """Stands between an executor and the master for one client, and keeps the residual in that client's state."""

    def __init__(self, master: MasterProxy, codec: Codec) -> None:
        self._master, self._codec = master, codec
        self._state: tuple[str, Tensors] | None = None

    def begin(self, client: str) -> Tensors:
        stored = self._master.begin(client)
        self._codec.residual = stored.pop(RESIDUAL, None)
        return stored

    def store(self, client: str, state: Tensors) -> None:
        self._state = client, state  # its new residual is known only once its delta has been packed

    def stepped(self, client: LocalClient) -> None:
        self._master.stepped(client)

    def tick(self) -> None:
        self._master.tick()

    def finish(self) -> None:
        if self._state and self._codec.residual is not None:
            self._master.store(self._state[0], self._state[1] | {RESIDUAL: self._codec.residual})


def with_feedback(executor: Executor, carry_out: CarryOut) -> CarryOut:
    """`carry_out`, with error feedback if the job asks for it."""
    codec = executor.plan.stage(Codec)  # type: ignore[type-abstract]
    if codec is None or not codec.settings.error_feedback:
        return carry_out

    def carry_out_with_feedback(work: pb.Work, master: MasterProxy) -> WorkOutput:
        if work.kind != pb.Work.TRAIN:
            return carry_out(work, master)
        if len(work.clients) != 1:
            raise Faulty("the master has sent a group of several clients, and error feedback needs groups of one")
        try:
            outcome = carry_out(work, feedback := _Feedback(master, codec))
            feedback.finish()
            return outcome
        finally:
            codec.residual = None

    return carry_out_with_feedback


def offer_own_model(executor: Executor) -> None:
    """The model that a worker has built is often the job's first, which then need not cross the link."""
    if executor.plan.stage(Download) and not executor.job.cluster.parallel:
        executor.broadcast = {"parameters": executor.model.weights()["parameters"]}


def held_model(executor: Executor) -> str:
    """The checksum of the parameters from which the master may send steps."""
    held = executor.broadcast.get("parameters")
    return checksum(held) if held is not None and executor.plan.stage(Download) else ""


def rebuilt(executor: Executor, held: Tensor | None, broadcast: pb.Work.Broadcast, tensors: Tensors) -> Tensors:
    """The broadcast that these steps stand for."""
    if (download := executor.plan.stage(Download)) is None or held is None:
        raise Faulty("the master has sent steps from a model that this worker does not hold")
    message = download.rebuild(held, tensors, broadcast.steps)
    if message is None or checksum(message["parameters"]) != broadcast.checksum:
        log.warning("the master's steps do not lead to its model here, so this worker joins again to get it whole")
        raise Disconnected
    return message
