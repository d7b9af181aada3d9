"""`fedloom status`: asking a master. Imports no torch."""

import json
from typing import Any

import grpc

from fedloom.errors import FedloomError, InputError
from fedloom.job import ClusterSettings
from fedloom.protos import control_pb2 as pb
from fedloom.protos.control_pb2_grpc import MasterStub
from fedloom.report.progress import metrics_text, workers_text
from fedloom.transport import control
from fedloom.transport.access import token_from_environment, token_metadata

_TIMEOUT_SECONDS = 10


def ask_master(address: str, cluster: ClusterSettings) -> dict[str, Any]:
    with control.open_grpc(address, cluster) as channel:
        try:
            metadata = token_metadata(token_from_environment())
            return json.loads(MasterStub(channel).Status(pb.StatusRequest(), _TIMEOUT_SECONDS, metadata).json)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise InputError(f"the master at {address} refused: {error.details()}") from None
            raise FedloomError(f"no answer from a master at {address} ({error.details()})") from None


def status_text(status: dict[str, Any]) -> str:
    rows = [f"{status['phase']}: {status['round']} of {status['rounds']} rounds done", metrics_text(status["metrics"])]
    return "\n".join(filter(None, [*rows, *workers_text(status)]))
