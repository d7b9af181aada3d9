"""`fedloom status`: asking a master. Imports no torch."""

import json
from pathlib import Path
from typing import Any

import grpc

from fedloom.config.job import ClusterSettings
from fedloom.config.jobfile import load_job
from fedloom.errors import FedloomError, InputError
from fedloom.protos import control_pb2 as pb
from fedloom.protos.control_pb2_grpc import MasterStub
from fedloom.transport import control
from fedloom.transport.access import proof_metadata, token_from_environment

_TIMEOUT_SECONDS = 10


def ask_master(address: str, job: Path | None) -> dict[str, Any]:
    """`job` gives the settings to connect with."""
    cluster = load_job(job).job.cluster if job else ClusterSettings()
    token = token_from_environment()
    with control.open_grpc(address, cluster, token) as channel:
        try:
            metadata = proof_metadata(token, "worker")
            return json.loads(MasterStub(channel).Status(pb.StatusRequest(), _TIMEOUT_SECONDS, metadata).json)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                raise InputError(f"the master at {address} refused: {error.details()}") from None
            control.check_tls(address, cluster, token)
            raise FedloomError(f"no answer from a master at {address} ({error.details()})") from None
