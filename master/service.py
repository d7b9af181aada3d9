"""The gRPC server of a master, or of a federation's coordinator."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.master.gate import Gate
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import strict
from fedloom.transport import control
from fedloom.transport.addresses import join_address, split_address
from fedloom.transport.channel import Channel, Ending

_MAX_CALLS = 2048
#: Lanes only make streams faster, so they must leave room for every worker.
_MAX_LANES = 512


class GrpcServer:
    """Takes its port when it is made, and answers once it is told what to serve."""

    def __init__(self, address: str, cluster: ClusterSettings, gate: Gate) -> None:
        host, port = split_address(address)
        self._gate = gate
        gate.check_address(address)
        self._threads = ThreadPoolExecutor(_MAX_CALLS, "fedloom-grpc")
        self._server = grpc.server(
            self._threads,
            interceptors=[gate.interceptor()],
            # By default gRPC would share a port that is in use, and take half of its connections.
            options=[*control.options(cluster), ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        target = join_address(host, port)
        try:
            if credentials := gate.credentials(cluster):
                self.port = self._server.add_secure_port(target, credentials)
            else:
                self.port = self._server.add_insecure_port(target)
        except RuntimeError:
            raise InputError(
                f"cannot listen on {address}: the port is in use, or the address is not this host's. Choose another."
            ) from None
        self.address = join_address(host, self.port)
        self._started = False

    def serve(self, handlers: Sequence[grpc.GenericRpcHandler]) -> None:
        self._server.add_generic_rpc_handlers(handlers)
        self._started = True
        self._gate.refusals.start()
        self._server.start()

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        if not self._started:
            self._server.start()  # gRPC frees the port of a running server alone
        self._server.stop(grace=1).wait()
        self._gate.refusals.stop()
        self._threads.shutdown(wait=False)


class Service(GrpcServer):
    """The server of one master."""

    def __init__(self, address: str, cluster: ClusterSettings, gate: Gate) -> None:
        super().__init__(address, cluster, gate)
        self._cluster = cluster
        self._streams: set[control.ServedChannel] = set()
        self._lanes: set[control.ServedChannel] = set()

    def start(
        self,
        accept: Callable[[Channel], None],
        status: Callable[[], dict[str, Any]],
        more_calls: Sequence[grpc.GenericRpcHandler] = (),
    ) -> None:
        self._accept = accept
        self._status = status
        unary = grpc.unary_unary_rpc_method_handler
        calls: dict[str, Any] = {
            "Join": grpc.stream_stream_rpc_method_handler(self._join),  # its channel parses the messages
            "Lane": grpc.stream_stream_rpc_method_handler(self._add_lane),
            "Leave": unary(self._leave, pb.Leaving.FromString, pb.Leaving.SerializeToString),
            "Status": unary(self._report, pb.StatusRequest.FromString, pb.StatusReply.SerializeToString),
        }
        self.serve([grpc.method_handlers_generic_handler("fedloom.Master", calls), *more_calls])

    def _join(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._gate.check(context, "Join")
        channel = control.ServedChannel(requests, context, self._cluster, lambda: len(self._streams))
        self._streams.add(channel)
        channel.on_close(lambda: self._streams.discard(channel))
        self._accept(self._gate.authenticate(channel, context))
        return channel.responses()

    def _add_lane(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._gate.check(context, "Join")
        lane = control.ServedChannel(requests, context, self._cluster, lambda: len(self._lanes), is_lane=True)
        if len(self._lanes) < _MAX_LANES and any(stream.add_lane(lane) for stream in self._streams.copy()):
            self._lanes.add(lane)
            lane.on_close(lambda: self._lanes.discard(lane))
        else:
            lane.close(Ending.REFUSED, "the master has no such stream, or no room for more connections")
        return lane.responses()

    def _leave(self, request: pb.Leaving, context: grpc.ServicerContext) -> pb.Leaving:
        self._gate.check(context, "Leave")
        for channel in self._streams.copy():
            if channel.name == request.stream:
                channel.left = True
                channel.close()
        return request

    def _report(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.StatusReply:
        self._gate.check(context, "Status")
        return pb.StatusReply(json=json.dumps(strict(self._status())))
