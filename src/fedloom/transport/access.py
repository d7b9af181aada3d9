"""Who may talk to the master: the shared token, and the log of those who were refused."""

import bisect
import hmac
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import grpc

from fedloom.errors import InputError
from fedloom.system.files import read_start
from fedloom.transport.addresses import host_of_peer
from fedloom.transport.token_keys import derive

TOKEN_VARIABLE = "FEDLOOM_TOKEN"
TOKEN_FILE_VARIABLE = "FEDLOOM_TOKEN_FILE"
MAKE_A_TOKEN = f"export {TOKEN_VARIABLE}=$(openssl rand -hex 32)"
_SHORTEST_TOKEN = 16
_LONGEST_FILE = 4096
PROOF_HEADER = "fedloom-proof-bin"
#: This call needs no token, since an orchestrator's probe can send none. It tells no more than an open port does.
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_TICK_SECONDS = 1.0
#: The pause between two log lines with the same reason.
_QUIET_TICKS = 60
#: The time that a handshake and the first call after it may take.
_HANDSHAKE_TICKS = 5
_FAILED_HANDSHAKE = (
    "no call followed the TLS handshake. A certificate is missing, has expired or is not signed by cluster.tls.ca, "
    "unless something only probed the port. A refused worker's own error names the cause."
)

log = logging.getLogger("fedloom")


def token_from_environment() -> str:
    """Empty if none is set."""
    source = TOKEN_VARIABLE
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        file = os.environ.get(TOKEN_FILE_VARIABLE)
        if not file:
            return ""
        source = f"{TOKEN_FILE_VARIABLE} ({file})"
        token = os.fsdecode(read_start(Path(file), _LONGEST_FILE, source)).strip()
    if len(token) < _SHORTEST_TOKEN:
        raise InputError(
            f"the token in {source} has {len(token)} characters, so it could be guessed. It needs at least "
            f"{_SHORTEST_TOKEN}, as from: {MAKE_A_TOKEN}"
        )
    return token


def proof_metadata(token: str, role: Literal["master", "worker"]) -> tuple[tuple[str, bytes], ...]:
    """Shows that this end holds the token. Send it only inside TLS."""
    return ((PROOF_HEADER, derive(token, f"proof of a {role}")),) if token else ()


def is_proven(metadata: Any, token: str, role: Literal["master", "worker"]) -> bool:
    """Whether the other end's metadata shows that it holds the token, if there is one."""
    offered = dict(metadata or ()).get(PROOF_HEADER, b"")
    return all(hmac.compare_digest(offered, proof) for _, proof in proof_metadata(token, role))


def token_problem(has_one: bool) -> str:
    """What to tell a caller that the master does not let in."""
    return f"{'the token is wrong' if has_one else 'it needs a token'}. Set {TOKEN_VARIABLE} to the master's value."


class Refusals:
    """Logs the first refusal for each reason at once, and after that a count each minute.

    gRPC tells a server that a handshake begins, but neither with whom nor how it ends. So a refused certificate shows
    as a handshake that no call follows. Time is counted in ticks, which stand still while the process does.
    """

    def __init__(
        self, failed_handshake: str = _FAILED_HANDSHAKE, on_line: Callable[[str, int, str | None], None] | None = None
    ) -> None:
        """`on_line` is called with the reason, the count and the host of each line that is logged."""
        self._failed_handshake = failed_handshake
        self._on_line = on_line
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._tick = 0
        #: The ticks of the handshakes that no call has followed yet.
        self._handshakes: list[int] = []
        #: By reason: the refusals that no line has counted yet, where the last came from, and the next line's tick.
        self._counts: Counter[str] = Counter()
        self._hosts: dict[str, str] = {}
        self._quiet_until: dict[str, int] = {}

    def start(self) -> None:
        threading.Thread(target=self._keep_time, name="fedloom-refusals", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._advance(_QUIET_TICKS)

    def note_handshake(self) -> None:
        with self._lock:
            self._handshakes.append(self._tick)

    def note_call(self) -> None:
        with self._lock:
            if self._handshakes:
                self._handshakes.pop()

    def note_refusal(self, reason: str, host: str) -> None:
        with self._lock:
            self._counts[reason] += 1
            self._hosts[reason] = host
        self._advance(0)

    def _keep_time(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            self._advance(1)

    def _advance(self, ticks: int) -> None:
        with self._lock:
            self._tick += ticks
            failed = bisect.bisect_right(self._handshakes, self._tick - _HANDSHAKE_TICKS)
            del self._handshakes[:failed]
            if failed:
                self._counts[self._failed_handshake] += failed
            for reason in list(self._counts):
                if self._tick >= self._quiet_until.get(reason, 0):
                    self._quiet_until[reason] = self._tick + _QUIET_TICKS
                    self._log(reason, self._counts.pop(reason), self._hosts.get(reason))

    def _log(self, reason: str, count: int, host: str | None) -> None:
        if count == 1:
            refused = f"a connection from {host}" if host else "a connection"
        else:
            refused = f"{count} connections, the last from {host}" if host else f"{count} connections"
        log.warning("refused %s: %s", refused, reason)
        if self._on_line:
            self._on_line(reason, count, host)


class TokenGate(grpc.ServerInterceptor):
    """Refuses every call that lacks proof of the token, before any of its messages is read."""

    def __init__(self, token: str, refusals: Refusals) -> None:
        self._token = token
        self._refusals = refusals

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        self._refusals.note_call()
        if details.method == HEALTH_CHECK or is_proven(details.invocation_metadata, self._token, "worker"):
            return continuation(details)
        offered = PROOF_HEADER in dict(details.invocation_metadata)

        def refuse(_requests: Any, context: grpc.ServicerContext) -> Any:
            reason = "its token is wrong" if offered else "its token is missing"
            self._refusals.note_refusal(reason, host_of_peer(context.peer()))
            context.abort(grpc.StatusCode.UNAUTHENTICATED, token_problem(offered))

        return grpc.stream_stream_rpc_method_handler(refuse)
