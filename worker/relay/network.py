"""The links between workers. One asks another for tensors, and gets them piece by piece.

Each is made like a worker's link to its master: a TLS stream under a token, whose pings tell that the peer is alive,
and beside it a two-rank group with a key of its own. The token is the asked worker's own, and the master passes it on.
"""

import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
import torch
from torch import Tensor

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError
from fedloom.protos import control_pb2 as pb
from fedloom.transport import control
from fedloom.transport.access import Refusals, TokenGate, proof_metadata
from fedloom.transport.addresses import address_towards, interface_addresses, join_address, split_address
from fedloom.transport.channel import Channel, Disconnected, Ending, Faulty, Outbox, read_to_end
from fedloom.transport.connect import open_link
from fedloom.transport.link import Link
from fedloom.transport.token_keys import master_pems, new_token

_CPU = torch.device("cpu")
_MAX_LINKS = 128
_MAX_IDLE_LINKS = 8
#: Behind a firewall that drops packets, gRPC would try for much longer.
_PROBE_SECONDS = 3.0
_PARTING_SECONDS = 1.0

#: Gives the pieces that a peer asks for. What it needs for that ends with the stack.
Serve = Callable[[pb.Fetch, contextlib.ExitStack], Iterator[Tensor]]


class LinkFailed(Exception):
    """A link on the way of some tensors has failed, perhaps between two other workers."""

    def __init__(self, receiver: str, sender: str, cause: str) -> None:
        super().__init__(f"{receiver} {sender} {cause}")
        self.report = pb.Relayed(receiver=receiver, sender=sender, error=cause or "it closed")


class NotOffered(Exception):
    """The peer is sound, but it has moved on from what was asked for."""


class _Connection(NamedTuple):
    peer: pb.Peer
    channel: Channel
    link: Link

    def close(self) -> None:
        self.channel.close()
        self.link.release()


class PeerNetwork:
    """It listens from the start, and lasts as long as the worker's connection to its master."""

    def __init__(self, admit: pb.Admit, master_host: str, cluster: ClusterSettings) -> None:
        """Links are in the clear only if the one to the master is. They use gloo, unless that one uses grpc."""
        self._terms = pb.Admit(
            transport="grpc" if admit.transport == "grpc" else "gloo", in_the_clear=admit.in_the_clear
        )
        self._cluster = cluster.model_copy(update={"tls": None, "proxy": None})
        self.token = new_token()
        self._lock = threading.Lock()
        self._is_closed = False
        self._idle: list[_Connection] = []
        #: By thread: what ends its waits. The first never blocks.
        self._running: dict[threading.Thread, list[Callable[[], object]]] = {}

        self._calls = ThreadPoolExecutor(_MAX_LINKS, "fedloom-peer")
        self._server = grpc.server(
            self._calls,
            interceptors=[TokenGate(self.token, Refusals())],
            options=[*control.options(cluster), ("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=_MAX_LINKS,
        )
        calls: dict[str, Any] = {"Join": grpc.stream_stream_rpc_method_handler(self._accept)}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("fedloom.Master", calls)])
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        host = interface_addresses().get(interface) or address_towards(master_host)
        credentials = grpc.ssl_server_credentials([master_pems(self.token)])
        self.address = join_address(host, self._server.add_secure_port(join_address(host, 0), credentials))

    def start(self, serve: Serve) -> None:
        self._serve = serve
        self._server.start()

    def interrupt(self) -> None:
        """From any thread, and without waiting: end all waits for peers, now and later."""
        with self._lock:
            self._is_closed = True
            wakers = [endings[0] for endings in self._running.values()]
        for wake in wakers:
            wake()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            running = {thread: list(endings) for thread, endings in self._running.items()}
            idle = self._idle
            self._idle = []
        stopped = self._server.stop(grace=None)
        for endings in running.values():
            for end in endings:
                end()
        for connection in idle:
            connection.close()
        for thread in running:  # a thread still inside torch when Python exits aborts the process
            thread.join(_PARTING_SECONDS)
        stopped.wait(_PARTING_SECONDS)
        self._calls.shutdown(wait=False)

    def _spawn(self, run: Callable[[], None], endings: list[Callable[[], object]]) -> None:
        def run_and_forget() -> None:
            try:
                run()
            finally:
                with self._lock:
                    del self._running[thread]

        thread = threading.Thread(target=run_and_forget, name="fedloom-relay", daemon=True)
        with self._lock:
            if self._is_closed:
                raise Disconnected
            self._running[thread] = endings
            thread.start()

    # Being asked

    def _accept(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        context.send_initial_metadata(proof_metadata(self.token, "master"))
        channel = control.ServedChannel(requests, context, self._cluster, lambda: 1)
        try:
            self._spawn(lambda: self._attend(channel), [channel.close])
        except Disconnected:
            channel.close()
        return channel.responses()

    def _attend(self, channel: Channel) -> None:
        with contextlib.suppress(Disconnected, Faulty), contextlib.ExitStack() as cleanup:
            cleanup.callback(channel.close)
            admit = pb.Admit(link_key=secrets.token_bytes(32))
            channel.send(pb.Message(admit=admit))
            admit.MergeFrom(self._terms)
            link = open_link(admit, channel, 0, _CPU, self._cluster)
            cleanup.callback(link.release)
            while True:
                fetch = channel.expect("fetch")
                with contextlib.ExitStack() as inputs:
                    link.send_pieces(_with_last_words(self._serve(fetch, inputs), channel))

    # Asking

    def fetch(
        self, peer: pb.Peer, request: pb.Fetch, sizes: Iterable[int], stack: contextlib.ExitStack
    ) -> Iterator[Tensor]:
        """It begins at once, stays a few pieces ahead of the caller, and ends with the stack.

        The pieces are the caller's own. Iterating raises `LinkFailed` or `NotOffered` if they do not all come.
        """
        arrivals = Outbox[Tensor]()
        endings: list[Callable[[], object]] = [arrivals.shut]
        outcome: list[Exception | None] = []

        def receive() -> None:
            try:
                self._receive(peer, request, sizes, arrivals, endings)
                outcome.append(None)
            except (LinkFailed, NotOffered) as error:
                outcome.append(error)
            finally:
                arrivals.shut()

        def end() -> None:
            for ending in list(endings):
                ending()

        def pieces() -> Iterator[Tensor]:
            yield from arrivals
            error = outcome[0] if outcome else LinkFailed(self.address, peer.address, "it was given up")
            if error:
                raise error

        self._spawn(receive, endings)
        stack.callback(end)
        return pieces()

    def _receive(
        self,
        peer: pb.Peer,
        request: pb.Fetch,
        sizes: Iterable[int],
        arrivals: Outbox[Tensor],
        endings: list[Callable[[], object]],
    ) -> None:
        try:
            connection = self._take_idle(peer) or self._dial(peer)
        except (Disconnected, Faulty, FedloomError, OSError) as error:
            raise LinkFailed(self.address, peer.address, str(error)) from None
        endings.append(connection.channel.close)
        try:
            connection.channel.send(pb.Message(fetch=request))
            connection.link.receive_pieces((torch.empty(size, dtype=torch.uint8) for size in sizes), arrivals.put)
        except (Disconnected, Faulty) as error:
            try:
                raise self._explain(connection, error) from None
            finally:
                connection.close()
        endings.remove(connection.channel.close)
        self._keep_idle(connection)

    def _explain(self, connection: _Connection, error: Exception) -> Exception:
        end = error if isinstance(error, Disconnected) and error.ending is not Ending.LOST else None
        with contextlib.suppress(Faulty):
            end = end or read_to_end(connection.channel, _PARTING_SECONDS)  # the link can break before the stream
        if end and end.ending is Ending.FINISHED:
            return NotOffered()
        if end and end.ending is Ending.FAILED and end.text.count(" ") >= 2:
            return LinkFailed(*end.text.split(" ", 2))
        return LinkFailed(self.address, connection.peer.address, str(error))

    def _dial(self, peer: pb.Peer) -> _Connection:
        socket.create_connection(split_address(peer.address), _PROBE_SECONDS).close()
        channel = control.DialedChannel(peer.address, self._cluster, peer.token)
        try:
            admit = pb.Admit(link_key=channel.expect("admit").link_key)
            admit.MergeFrom(self._terms)
            return _Connection(peer, channel, open_link(admit, channel, 1, _CPU, self._cluster))
        except BaseException:
            channel.close()
            raise

    def _take_idle(self, peer: pb.Peer) -> _Connection | None:
        with self._lock:
            found = next((one for one in self._idle if one.peer == peer and not one.channel.closed), None)
            if found:
                self._idle.remove(found)
            return found

    def _keep_idle(self, connection: _Connection) -> None:
        with self._lock:
            connections = [*self._idle, connection]
            usable = [one for one in connections if not (one.channel.closed or self._is_closed)]
            self._idle = usable[-_MAX_IDLE_LINKS:]
            spare = [one for one in connections if one not in self._idle]
        for one in spare:
            one.close()


def _with_last_words(pieces: Iterator[Tensor], channel: Channel) -> Iterator[Tensor]:
    """If the pieces break off, the stream's final status tells the peer why."""
    try:
        yield from pieces
        return
    except NotOffered:
        channel.close(Ending.FINISHED)
    except LinkFailed as failure:
        channel.close(Ending.FAILED, str(failure))
    raise Disconnected
