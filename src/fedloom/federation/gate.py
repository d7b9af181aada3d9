"""A federation's gate before the master: it knows each site by its certificate, offers the job, and keeps the audit."""

import hashlib
import io
import json
import logging
import math
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO, NoReturn

import grpc
from cryptography import x509

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError, explain
from fedloom.federation import calls, identity
from fedloom.federation.calls import FetchRequest, Poll, PollReply, Software
from fedloom.federation.channels import ChannelWrapper, UploadAudit
from fedloom.federation.coordinator import Federation, refusal
from fedloom.federation.copies import Copies
from fedloom.federation.offer import Offer
from fedloom.master.gate import Gate
from fedloom.master.master import Master
from fedloom.master.store.model import read_broadcast
from fedloom.master.store.sites import Site
from fedloom.model.tensors import safetensors_pieces
from fedloom.protos import control_pb2 as pb
from fedloom.system import keys
from fedloom.system.text import printable
from fedloom.transport.access import Refusals
from fedloom.transport.addresses import host_of_peer, split_address
from fedloom.transport.channel import PIECE_BYTES, Channel, Ending, Faulty

_WATCH_SECONDS, _REMIND_SECONDS, _DAY = 0.5, 60.0, 86400.0
_FAILED_HANDSHAKE = (
    "no call followed the TLS handshake. A certificate is missing, has expired or is of another federation, unless "
    "something only probed the port."
)
_WHY_MISSING = {"absent": "it has not called", "pending": "it has yet to approve the job", "refused": "it refuses"}

log = logging.getLogger("fedloom")


class _SiteChannel(ChannelWrapper):
    """A site's stream. It speaks only for its own clients, and under its certificate's name."""

    def __init__(self, inner: Channel, name: str, fingerprint: str, federation: Federation, job: str) -> None:
        super().__init__(inner)
        self.party, self.fingerprint, self._job = name, fingerprint, job
        self._audit = federation.audit.about(job=job, site=name)
        self._uploads = UploadAudit(self._audit)

    def send(self, message: pb.Message) -> None:
        self._uploads.asked(message)
        super().send(message)

    def receive(self) -> pb.Message:
        message = super().receive()
        if message.HasField("hello"):
            message.hello.name = self.party
            if message.hello.offer != self._job:
                raise Faulty("it comes for another job than the one that is on offer")
        reports = (report for result in (message.result, *message.result.more) for report in result.clients)
        for client in (*message.client_ids.ids, *(report.client for report in reports)):
            if not client.startswith(f"{self.party}/"):
                raise Faulty(f"it speaks for a client whose id does not begin with {self.party}/")
        if message.HasField("started"):
            self._audit.note("joined", fingerprint=self.fingerprint, host=self.peer_host)
        self._uploads.begin(message)
        return message

    def receive_bytes(self) -> bytes | memoryview:
        self._uploads.add(piece := super().receive_bytes())
        return piece

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        refused = ending is Ending.REFUSED and not self.closed
        super().close(ending, text)
        if refused:
            self._audit.note("refused", reason=text[: calls.MAX_REASON])


@dataclass(frozen=True)
class _Heard:
    """What a site said on its last visit."""

    state: str = "absent"
    reason: str = ""


class FederationGate(Gate):
    _master: Master
    _offer: Offer

    def __init__(self, federation: Federation) -> None:
        super().__init__("")
        self._federation, self._members, self._start = federation, federation.members(), secrets.token_hex(8)
        self.refusals = Refusals(_FAILED_HANDSHAKE, self._audit_refusal)
        self._lock, self._channels = threading.Lock(), dict[str, _SiteChannel]()
        self._heard: dict[str, _Heard] = {}
        self._seen_at: dict[str, float] = {}
        self._entered: set[Site] = set()
        self._renew_at, self._warn_at = identity.now(), -math.inf
        self._copies = Copies()
        #: The sites that `remind` last named, and when.
        self._reminded: Sequence[str] = ()
        self._reminded_at = -math.inf

    # For the service

    def check_address(self, address: str) -> None:
        """Any will do, since each caller needs a certificate."""

    def credentials(self, cluster: ClusterSettings) -> grpc.ServerCredentials:
        def on_handshake() -> Any:
            self.refusals.note_handshake()
            return self._certify() if identity.now() >= self._renew_at else None

        return grpc.dynamic_ssl_server_credentials(self._certify(), on_handshake, require_client_authentication=True)

    def _certify(self) -> grpc.ServerCertificateConfiguration:
        """The master's own key is never stored, and it signs itself a new one long before the old one expires."""
        federation, key = self._federation, keys.new_key()
        certificate = federation.authority.for_master(split_address(federation.settings.address)[0], key.public_key())
        self._renew_at = identity.now() + identity.MASTER_LIFE / 2
        pair = (keys.key_pem(key), identity.pem(certificate))
        return grpc.ssl_server_certificate_configuration([pair], federation.certificate)

    def services(self) -> list[grpc.GenericRpcHandler]:
        handlers: dict[str, grpc.RpcMethodHandler] = {
            "Visit": grpc.unary_unary_rpc_method_handler(self._visit),
            "Fetch": grpc.unary_stream_rpc_method_handler(self._fetch),
        }
        return [grpc.method_handlers_generic_handler(calls.SERVICE, handlers)]

    def check(self, context: grpc.ServicerContext, call: str) -> None:
        self._caller(context)
        if call == "Status":  # it tells of the other sites
            context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "in a federation, only `fedloom status RUN` shows the status"
            )

    def screen(self, channel: Channel, context: grpc.ServicerContext) -> Channel:
        name, fingerprint = self._caller(context)
        screened = _SiteChannel(channel, name, fingerprint, self._federation, self._offer.id)
        with self._lock:  # a site counts once, and its old stream may be dead without a sign
            if earlier := self._channels.get(name):
                earlier.close(Ending.LOST, "the site has connected again")
            self._channels[name] = screened
        return screened

    def _caller(self, context: grpc.ServicerContext) -> tuple[str, str]:
        """The name and the fingerprint of the member that calls."""
        shown: Any = context.auth_context()["x509_pem_cert"]  # a list, whatever the stubs say
        certificate = x509.load_pem_x509_certificate(shown[0])
        name, fingerprint = identity.name_of(certificate), keys.fingerprint(certificate.public_key())
        if reason := refusal(self._federation.members(), name, fingerprint):
            self._turn_away(context, reason)
        self._seen_at[name] = time.monotonic()
        return name, fingerprint

    def _turn_away(self, context: grpc.ServicerContext, reason: str) -> NoReturn:
        self.refusals.note_refusal(reason, host_of_peer(context.peer()))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    def _audit_refusal(self, reason: str, count: int, host: str | None) -> None:
        with suppress(FedloomError):  # the log has it, and the next upload ends the run
            self._federation.audit.note("refused", reason=reason, connections=count, host=host)

    # A site's calls

    def _visit(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        name, _ = self._caller(context)
        try:
            poll = Poll.model_validate_json(request)
        except ValueError:
            self._turn_away(context, f"the visit of the site {name} makes no sense")
        if poll.process:  # a job's own process visits too, with none
            self._refuse_a_copy(name, poll.process, context)
        model, run = self._result(name)
        if problem := calls.mismatch(name, poll.version, Software()):
            self._hear(name, _Heard("refused", problem))
        elif poll.trouble:
            self._hear(name, _Heard("unable", poll.trouble))
        elif poll.job == self._offer.id:
            self._note_visit(name, poll, model)
        offer = None if poll.job == self._offer.id else self._offer.content.decode()
        return PollReply(start=self._start, offer=offer, model=model, run=run).model_dump_json().encode()

    def _refuse_a_copy(self, name: str, process: str, context: grpc.ServicerContext) -> None:
        channel = self._channels.get(name)
        verdict = self._copies.judge(name, process, working=channel is not None and not channel.closed)
        if verdict == "undecided":
            context.abort(grpc.StatusCode.UNAVAILABLE, f"it is checking that the site {name} is served only once")
        if verdict == "copy":
            self._turn_away(
                context,
                f"the site {name} is served twice, as from a copy of its folder. The one that came first goes on. "
                "Stop the `fedloom site serve` that is not wanted.",
            )

    def _result(self, name: str) -> tuple[str, str]:
        """The hash of the final model, once there is one for this site, and the run's name."""
        ready = self._master.summary is not None and self._site_of(name)
        return self._model_digest if ready else "", self._master.store.progress.name

    def _note_visit(self, name: str, poll: Poll, result: str) -> None:
        state = "approved" if poll.state == "done" else poll.state  # it may have an earlier run's model
        # What it says before it has heard of this master may be from before it lost its copy.
        done = result and poll.model == result and poll.start == self._start
        self._hear(name, _Heard("done") if done else _Heard(state, poll.reason))

    def _hear(self, name: str, heard: _Heard) -> None:
        with self._lock:
            before, self._heard[name] = self._heard.get(name, _Heard()), heard
        if heard == before or (heard.state == before.state and not heard.reason):
            return
        audit = self._federation.audit.about(job=self._offer.id, site=name)
        if heard.state == "approved" != before.state:
            log.info("the site %s has approved the job", name)
            audit.note("approved")
        if heard.state == "pending":
            why = f": {_one_line(heard.reason)}" if heard.reason else ""
            log.info("the site %s has yet to approve the job %s%s", name, self._offer.id, why)
            if why:
                audit.note("held", reason=heard.reason)
            else:
                audit.note("offered")
        elif heard.state == "done":
            audit.note("model", sha256=self._model_digest)
        elif heard.reason or heard.state == "refused":
            verb = "refuses" if heard.state == "refused" else "cannot run"
            log.warning("the site %s %s the job: %s", name, verb, _one_line(heard.reason))
            audit.note("refused" if heard.state == "refused" else "error", reason=heard.reason)

    @cached_property
    def _model_digest(self) -> str:
        with self._master.store.folder.model.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _fetch(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        (name, _), run = self._caller(context), self._master.store
        try:
            wish = FetchRequest.model_validate_json(request)
        except ValueError:
            self._turn_away(context, f"the wish of the site {name} makes no sense")
        site = self._site_of(name) if wish.job == self._offer.id and self._master.summary is not None else None
        if site is None or (wish.part == "state" and not wish.client.startswith(f"{name}/")):
            self._turn_away(context, f"the site {name} asks for a result that is not its own")
        if wish.part == "clients":
            yield json.dumps(site.ids if run.pipeline.own_models else []).encode()
        elif wish.part == "broadcast":
            for memory in safetensors_pieces(read_broadcast(run.folder.checkpoints, run.progress.round)):
                yield from self._in_pieces(name, io.BytesIO(memory))
        elif path := run.folder.model if wish.part == "model" else run.states.newest(wish.client):
            with path.open("rb") as file:
                yield from self._in_pieces(name, file)

    def _in_pieces(self, name: str, file: BinaryIO) -> Iterator[bytes]:
        while piece := file.read(PIECE_BYTES // 16):  # so that pings get through on a slow link
            self._seen_at[name] = time.monotonic()
            yield piece

    # For the master

    @contextmanager
    def attending(self, master: Master, offer: Offer) -> Iterator[None]:
        """Offer the job, and keep the run in step with the list of sites."""
        self._master, self._offer, ended = master, offer, threading.Event()
        self._entered = set(master.store.roster.sites(math.inf))

        def watch() -> None:
            try:
                while not ended.wait(_WATCH_SECONDS):
                    self._keep_step()
                self._note_entries()
            except Exception as error:
                master.halt.set(explain(error, "watching the federation"))

        self._federation.audit.note("started", job=offer.id, run=str(master.store.folder.path))
        self._keep_step()
        watcher = threading.Thread(target=watch, name="fedloom-federation", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()

    def _site_of(self, name: str) -> Site | None:
        return next((site for site in self._master.store.roster.sites(math.inf) if site.party == name), None)

    def _keep_step(self) -> None:
        members = self._members = self._federation.members()
        for name, channel in self._channels.copy().items():
            if not channel.closed and (reason := refusal(members, name, channel.fingerprint)):
                log.warning("%s", reason)
                channel.left = True
                channel.close(Ending.REFUSED, reason)
        self._note_entries()
        roster = self._master.store.roster
        removed = [site for site in roster.sites(math.inf) if site.party not in members or members[site.party].removed]
        roster.files.bar(removed, but={name for name, member in members.items() if not member.removed})
        if time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + _DAY
            for name, member in members.items():
                if not member.removed and (warning := identity.expiry_warning(name, member.expires)):
                    log.warning("%s", warning)

    def _note_entries(self) -> None:
        for site in self._master.store.roster.sites(math.inf):
            if site not in self._entered:
                self._entered.add(site)
                audit = self._federation.audit.about(job=self._offer.id, site=site.party)
                audit.note("entered", round=site.since, clients=len(site.ids))

    def hand_over(self, cluster: ClusterSettings) -> None:
        """After the last round, stay until each site has the model, for as long as the site is heard from."""
        began = time.monotonic()

        def lacking() -> list[str]:
            names = (site.party for site in self._master.store.roster.sites(math.inf))
            states = self._states()
            return [name for name in names if name in states and states[name].state not in ("done", "refused")]

        def coming(name: str) -> bool:
            now, able = time.monotonic(), self._heard.get(name) == _Heard("approved")
            since = max(began, self._seen_at[name]) if able else began
            return now - since < cluster.heartbeat_timeout and now - began < cluster.reconnect_timeout

        with suppress(FedloomError):  # the run has finished, whatever comes now
            while any(map(coming, lacking())):
                self._master.halt.wait()
        if names := lacking():
            log.warning("%s did not fetch the model. To hand it over, run this command again.", ", ".join(names))

    def why_missing(self, name: str) -> str:
        """Of a member that has not joined."""
        heard, member = self._heard.get(name, _Heard()), self._members.get(name)
        if member is not None and member.state == "expired":
            return "its certificate has expired"
        return _one_line(heard.reason) or _WHY_MISSING.get(heard.state, "it has approved the job, but not joined")

    def remind(self, missing: Sequence[str], advice: str = "") -> None:
        """Say for whom the command waits: when that changes, and then once a minute."""
        if missing != self._reminded or time.monotonic() - self._reminded_at >= _REMIND_SECONDS:
            self._reminded, self._reminded_at = missing, time.monotonic()
            listed = "; ".join(f"{name} ({self.why_missing(name):.200})" for name in missing)
            log.info("waiting for %s.%s", listed, advice)

    def _states(self) -> dict[str, _Heard]:
        return {name: self._heard.get(name, _Heard()) for name, member in self._members.items() if not member.removed}

    def status(self) -> dict[str, object]:
        states = self._states()
        return {
            "job": self._offer.id,
            "sites": {name: {"state": one.state, "reason": _one_line(one.reason)} for name, one in states.items()},
            "yet_to_approve": [name for name, one in states.items() if one.state in ("absent", "pending")],
        }


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")
