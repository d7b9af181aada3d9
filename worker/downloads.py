"""A worker's side of `compression.download`: the model comes as steps from the one that the worker holds."""

import logging

from torch import Tensor

from fedloom.aggregation.download import checksum
from fedloom.model.tensors import Tensors
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Disconnected, Faulty
from fedloom.worker.executor import Executor

log = logging.getLogger("fedloom")


def offer_own_model(executor: Executor) -> None:
    """The model that a worker has built is often the job's first, which then need not cross the link."""
    if executor.plan.download and executor.plan.has_room_for_second_model:
        executor.broadcast = {"parameters": executor.model.weights()["parameters"]}


def held_model(executor: Executor) -> str:
    """The checksum of the parameters from which the master may send steps."""
    held = executor.broadcast.get("parameters")
    return checksum(held) if held is not None and executor.plan.download else ""


def rebuilt(executor: Executor, held: Tensor | None, broadcast: pb.Work.Broadcast, tensors: Tensors) -> Tensors:
    """The broadcast that these steps stand for."""
    download = executor.plan.download
    if download is None or held is None:
        raise Faulty("the master has sent steps from a model that this worker does not hold")
    model = download.rebuild(held, tensors, broadcast.steps)
    if model is None or checksum(model["parameters"]) != broadcast.checksum:
        log.warning("the master's steps do not lead to its model here, so this worker joins again to get it whole")
        raise Disconnected
    return model
