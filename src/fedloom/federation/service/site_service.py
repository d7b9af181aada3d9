"""The coordinator's answers to the sites. It knows each call's job by its id, and passes it on to that run's master."""

import hashlib
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from fedloom.federation import calls
from fedloom.federation.calls import FetchRequest, JobPoll, JobReply, Poll, PollReply
from fedloom.federation.coordinator_folder import Federation, why_shut_out
from fedloom.federation.copies import Copies
from fedloom.federation.gate import Caller, FederationGate
from fedloom.federation.offer import id_of
from fedloom.federation.polls import read_poll, reject_a_copy
from fedloom.federation.service.masters import Endpoint, header
from fedloom.federation.service.scheduler import Scheduler, SiteAssignment
from fedloom.protos import control_pb2 as pb
from fedloom.transport.control import NAME_HEADER

_WORKERS = "fedloom.Master"
#: A poll that finds no news is held for so long, which saves an idle site's handshakes. The second is while it works.
_HOLD_SECONDS = 20.0
_WORKING_HOLD_SECONDS = 1.0
_MASTER_SECONDS = 3.0
#: Each may have 1 MiB.
_OFFERS_PER_REPLY = 4
_NO_MASTER = "its run has no master at the moment"


class _Stream(NamedTuple):
    caller: Caller
    endpoint: Endpoint
    #: The worker's name for it.
    name: str
    call: Any


class SiteService:
    def __init__(self, federation: Federation, gate: FederationGate, scheduler: Scheduler) -> None:
        self._federation = federation
        self._gate = gate
        self._scheduler = scheduler
        self._copies = Copies()
        self._lock = threading.Lock()
        self._streams: list[_Stream] = []
        self._closing = False

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        of_workers: dict[str, Any] = {
            "Join": grpc.stream_stream_rpc_method_handler(self._join),
            "Lane": grpc.stream_stream_rpc_method_handler(self._add_lane),
            "Leave": grpc.unary_unary_rpc_method_handler(self._leave),
        }
        of_sites: dict[str, Any] = {
            calls.POLL: grpc.unary_unary_rpc_method_handler(self._poll),
            calls.FETCH: grpc.unary_stream_rpc_method_handler(self._fetch),
        }
        return [
            grpc.method_handlers_generic_handler(_WORKERS, of_workers),
            grpc.method_handlers_generic_handler(calls.SERVICE, of_sites),
        ]

    def close(self) -> None:
        """Answer the polls that are being held."""
        with self._scheduler.changed:
            self._closing = True
            self._scheduler.changed.notify_all()

    def cut_off_former_members(self) -> None:
        """A master does so too, but it runs a user's code."""
        with self._lock:
            streams = self._streams.copy()
        members = self._federation.members() if streams else {}
        for stream in streams:
            if why_shut_out(members, *stream.caller):
                stream.call.cancel()

    # Polls

    def _poll(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        caller = self._gate.identify(context)
        poll = read_poll(request, caller.name, self._gate, context)
        if not poll.process:  # from a job's own process, which asks for its result
            endpoint = self._scheduler.endpoint_for(caller.name, poll.job)
            answer = _ask_master(endpoint, caller, poll, context) if endpoint else None
            if answer is None:
                context.abort(grpc.StatusCode.UNAVAILABLE, _NO_MASTER)
            return answer.model_dump_json().encode()
        reject_a_copy(self._copies, caller.name, poll.process, False, self._gate, context)
        scheduler = self._scheduler
        presence = scheduler.presence(caller.name)
        with scheduler.changed:
            if presence.note_poll(poll):
                scheduler.due.set()
            number = presence.polls
            known = self._news(caller.name)
        reply = self._reply(caller, poll, *known, context)
        if reply.digest == poll.digest and not any(job.offer for job in reply.jobs or ()):
            news = self._hold(caller.name, poll.process, number, known, context)
            if news != known and presence.polls == number:  # or a master would hear what the site has since taken back
                reply = self._reply(caller, poll, *news, context)
        return reply.model_dump_json().encode()

    def _news(self, site: str) -> tuple[list[SiteAssignment], bool]:
        return self._scheduler.assignments(site), site in self._scheduler.loading_for

    def _hold(
        self,
        site: str,
        process: str,
        number: int,
        known: tuple[list[SiteAssignment], bool],
        context: grpc.ServicerContext,
    ) -> tuple[list[SiteAssignment], bool]:
        """Wait until there is news for the site, or it has polled again or hung up."""
        presence = self._scheduler.presence(site)
        is_working = any(given.is_due for given in known[0])
        deadline = time.monotonic() + (_WORKING_HOLD_SECONDS if is_working else _HOLD_SECONDS)
        with self._scheduler.changed:
            while self._news(site) == known and time.monotonic() < deadline:
                if self._closing or presence.polls != number or not context.is_active():
                    break
                presence.note_seen()
                self._copies.judge(site, process, working=True)
                self._scheduler.changed.wait(_WORKING_HOLD_SECONDS)
            return self._news(site)

    def _reply(
        self,
        caller: Caller,
        poll: Poll,
        given: Sequence[SiteAssignment],
        is_loading: bool,
        context: grpc.ServicerContext,
    ) -> PollReply:
        said = {job.job: job for job in poll.jobs or ()}
        jobs = [_job_reply(assignment, caller, said.get(assignment.job), context) for assignment in given]
        reply = PollReply(jobs=jobs, is_loading=is_loading)
        reply.digest = hashlib.sha256(reply.model_dump_json().encode()).hexdigest()
        lacking = [(job, assignment) for job, assignment in zip(jobs, given, strict=True) if job.job not in said]
        if poll.jobs is not None and not poll.trouble:
            for job, assignment in lacking[:_OFFERS_PER_REPLY]:
                with suppress(FileNotFoundError):
                    content = assignment.offer.read_bytes()
                    if id_of(content) == job.job:  # or else its master has just made another
                        job.offer = content.decode()
        return reply

    # Streams

    def _join(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        caller = self._gate.identify(context)
        rest = _until_lost(frames)
        first = next(rest, b"")
        try:
            job = pb.Message.FromString(first).hello.offer
        except DecodeError:
            self._gate.reject(context, f"the worker of the site {caller.name} makes no sense")
        endpoint = self._endpoint(caller, job, context)
        call = endpoint.pass_on("stream_stream", f"/{_WORKERS}/Join", itertools.chain([first], rest), caller, context)
        return self._forward(_Stream(caller, endpoint, header(context, NAME_HEADER), call), context)

    def _add_lane(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        """A further connection for one of the caller's own streams."""
        caller = self._gate.identify(context)
        name = header(context, NAME_HEADER)
        with self._lock:
            endpoint = next((one.endpoint for one in self._streams if (one.caller, one.name) == (caller, name)), None)
        if not name or endpoint is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, _NO_MASTER)
        call = endpoint.pass_on("stream_stream", f"/{_WORKERS}/Lane", _until_lost(frames), caller, context)
        return self._forward(_Stream(caller, endpoint, "", call), context)

    def _fetch(self, request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        caller = self._gate.identify(context)
        try:
            job = FetchRequest.model_validate_json(request).job
        except ValueError:
            self._gate.reject(context, f"the request of the site {caller.name} makes no sense")
        endpoint = self._endpoint(caller, job, context)
        call = endpoint.pass_on("unary_stream", f"/{calls.SERVICE}/{calls.FETCH}", request, caller, context)
        return self._forward(_Stream(caller, endpoint, "", call), context)

    def _endpoint(self, caller: Caller, job: str, context: grpc.ServicerContext) -> Endpoint:
        endpoint = self._scheduler.endpoint_for(caller.name, job)
        if endpoint is None:
            context.abort(grpc.StatusCode.UNAVAILABLE, _NO_MASTER)
        return endpoint

    def _forward(self, stream: _Stream, context: grpc.ServicerContext) -> Iterator[bytes]:
        """The site gets what the master sends, and then the status with which the master has ended the call."""

        def forget() -> None:
            stream.call.cancel()
            with self._lock:
                self._streams.remove(stream)

        with self._lock:
            self._streams.append(stream)
        if not context.add_callback(forget):
            forget()

        def responses() -> Iterator[bytes]:
            yield from _until_lost(stream.call)
            context.set_code(stream.call.code())
            context.set_details(stream.call.details() or "")

        return responses()

    def _leave(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        caller = self._gate.identify(context)
        with self._lock:
            own = [stream for stream in self._streams if stream.caller == caller]
        with suppress(DecodeError, grpc.RpcError):
            for stream in own:
                if stream.name == pb.Leaving.FromString(request).stream:
                    method = f"/{_WORKERS}/Leave"
                    stream.endpoint.pass_on("unary_unary", method, request, caller, context, _MASTER_SECONDS)
        return request


def _until_lost(frames: Iterator[bytes]) -> Iterator[bytes]:
    with suppress(grpc.RpcError):
        yield from frames


def _ask_master(endpoint: Endpoint, caller: Caller, poll: Poll, context: grpc.ServicerContext) -> PollReply | None:
    """None if it does not answer in time. Only the coordinator hands out offers."""
    method = f"/{calls.SERVICE}/{calls.POLL}"
    try:
        answer = endpoint.pass_on(
            "unary_unary", method, poll.model_dump_json().encode(), caller, context, _MASTER_SECONDS
        )
        reply = PollReply.model_validate_json(answer)
    except (grpc.RpcError, ValueError):
        return None
    return PollReply(start=reply.start, model=reply.model, run=reply.run)


def _job_reply(given: SiteAssignment, caller: Caller, said: JobPoll | None, context: grpc.ServicerContext) -> JobReply:
    reply = JobReply(job=given.job, is_due=given.is_due, why_plain=given.why_plain[: calls.MAX_REASON])
    if given.endpoint and said and (answer := _ask_master(given.endpoint, caller, Poll(**dict(said)), context)):
        reply.start = answer.start
        reply.model = answer.model
        reply.run = answer.run
    return reply
