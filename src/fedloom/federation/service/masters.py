"""One run's master, as the coordinator sees it: a child process that it does not trust."""

import json
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError, explain
from fedloom.federation.audit import Audit
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.gate import Caller
from fedloom.federation.offer import MAX_BYTES, id_of
from fedloom.federation.service import master_link as link
from fedloom.federation.service.entry import Places, enter
from fedloom.federation.service.store import RunPaths, RunTerms, StoredRun
from fedloom.system.child import Child
from fedloom.system.files import write_file, writing
from fedloom.system.limits import ExitWatch
from fedloom.transport.access import proof_metadata
from fedloom.transport.addresses import host_of_peer
from fedloom.transport.control import LANE_HEADER, NAME_HEADER, open_grpc

#: A master that is told to stop has so long for its checkpoint.
_GRACE_SECONDS = 60.0
_POLL_SECONDS = 0.1
#: The events of the audit that a master may write. The coordinator itself hears which sites have approved.
_EVENTS = ("started", "joined", "entered", "absent", "upload", "model", "refused", "error")
_RESERVED_FIELDS = ("time", "event", "previous", "run", "user", "by")
_MAX_AUDIT_BYTES = 16 << 10


@dataclass(frozen=True)
class Endpoint:
    """Where a master listens, and what it offers there."""

    channel: grpc.Channel
    token: str
    job: str
    terms: RunTerms

    def pass_on(
        self,
        shape: str,
        method: str,
        request: bytes | Iterator[bytes],
        caller: Caller,
        context: grpc.ServicerContext,
        timeout: float | None = None,
    ) -> Any:
        """Make a site's call to the master. `shape` is such as `unary_stream`."""
        headers = {
            link.SITE_HEADER: caller.name,
            link.FINGERPRINT_HEADER: caller.fingerprint,
            link.HOST_HEADER: host_of_peer(context.peer()),
            NAME_HEADER: header(context, NAME_HEADER),
            LANE_HEADER: header(context, LANE_HEADER),
        }
        metadata = (*proof_metadata(self.token, "worker"), *headers.items())
        return getattr(self.channel, shape)(method)(request, timeout=timeout, metadata=metadata)


def header(context: grpc.ServicerContext, key: str) -> str:
    return str(dict(context.invocation_metadata()).get(key, ""))


@dataclass(frozen=True)
class Exit:
    #: What the master has reported, or the coordinator has found wrong with it.
    error: FedloomError | None = None
    #: How it has died, if it has given no error.
    crash: str = ""


class MasterProcess:
    """A thread starts the process and answers it. Other threads read the attributes, and may call `stop`."""

    def __init__(self, federation: Federation, run: StoredRun, on_change: Callable[[], None]) -> None:
        self.endpoint: Endpoint | None = None
        self.progress = link.ProgressReport(round=run.round, rounds=run.rounds)
        self.exit: Exit | None = None
        self.stopping = False
        self.has_loaded = False
        #: When it started, or else when it began to listen.
        self.since = time.monotonic()
        self._federation = federation
        self._run = run
        self._paths = RunPaths(federation.folder, run)
        self._audit: Audit = federation.audit.about(run=run.id, user=run.submitter, by="its master")
        self._token = secrets.token_hex(32)
        self._on_change = on_change
        self._thread = threading.Thread(target=self._keep, name=f"fedloom-run-{run.id}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Have it save and exit. This does not wait."""
        self.stopping = True

    def join(self) -> None:
        self._thread.join()

    def _keep(self) -> None:
        try:
            ending = self._serve()
        except Exception as error:
            ending = Exit(explain(error, "keeping the run's master"))
        self._listen_at(None)
        self.exit = ending
        self._on_change()

    def _start(self) -> Child:
        paths = self._paths
        folder = self._federation.folder
        with writing(paths.work):
            paths.work.mkdir(parents=True, exist_ok=True)
        data = self._federation.own_data()
        settings = self._federation.settings.model_copy(update={"data": data})
        places = Places(folder, paths.job, list(data.values()), paths.work, paths.log)
        arguments = (folder, settings.model_dump_json(), self._run.model_dump_json(), self._token)
        return Child(enter, places, settings.confine, "fedloom.launch.served_master:main", *arguments, isolated=True)

    def _serve(self) -> Exit:
        exits = ExitWatch()
        with self._start() as child:
            kill_at = None
            while (code := child.poll()) is None:
                if self.stopping and kill_at is None:
                    child.send_signal(signal.SIGTERM)
                    kill_at = time.monotonic() + _GRACE_SECONDS
                if kill_at is not None and time.monotonic() > kill_at:
                    child.kill()
                if request := child.receive(_POLL_SECONDS):
                    child.send(self._answer(request))
        return Exit(child.error, exits.describe(code) if code and not child.error else "")

    def _answer(self, content: bytes) -> bytes:
        try:
            request = link.REQUEST.validate_json(content)
        except ValueError:
            raise FedloomError("the run's master has sent what the coordinator cannot read") from None
        match request:
            case link.AskForMembers():
                return link.MEMBERS.dump_json(self._federation.members())
            case link.AuditLine() if request.event in _EVENTS and len(content) <= _MAX_AUDIT_BYTES:
                fields = {key: value for key, value in request.fields.items() if key not in _RESERVED_FIELDS}
                self._audit.note(request.event, **fields)
            case link.ProgressReport():
                self.progress = request
            case link.Listening():
                self._take_offer(request)
        return b"{}"

    def _take_offer(self, request: link.Listening) -> None:
        content = request.offer.encode()
        if len(content) > MAX_BYTES or _submitter_in(content) != self._run.submitter:
            raise FedloomError("the run's master has made an offer that is too large, or not in its submitter's name")
        write_file(self._paths.offer, [content])
        cluster = ClusterSettings(heartbeat_timeout=self._federation.settings.heartbeat_timeout)
        channel = open_grpc(f"127.0.0.1:{request.port}", cluster, self._token)
        self.has_loaded = True
        self.since = time.monotonic()
        self._listen_at(Endpoint(channel, self._token, id_of(content), request.terms))
        self._on_change()

    def _listen_at(self, endpoint: Endpoint | None) -> None:
        earlier = self.endpoint
        self.endpoint = endpoint
        if earlier:
            # Later, so that the sites still get the last words of their streams.
            closing = threading.Timer(_GRACE_SECONDS, earlier.channel.close)
            closing.daemon = True
            closing.start()


def _submitter_in(offer: bytes) -> Any:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return json.loads(offer)["submitter"]
    return None
