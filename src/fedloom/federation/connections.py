"""The streams of the sites' workers at the coordinator: one for each site, with all that it sends in the audit."""

import logging
import threading
from collections.abc import Mapping

from fedloom.federation.audit import Audit
from fedloom.federation.calls import MAX_REASON
from fedloom.federation.channels import ChannelWrapper
from fedloom.federation.coordinator_folder import MemberRecord, why_shut_out
from fedloom.federation.gate import AuthenticatedChannel
from fedloom.federation.uploads import UploadAudit
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel, Ending, Faulty

log = logging.getLogger("fedloom")


class _AuditedChannel(ChannelWrapper):
    def __init__(self, inner: AuthenticatedChannel, job: str, audit: Audit) -> None:
        super().__init__(inner)
        self.party = inner.party
        self.fingerprint = inner.fingerprint
        self._job = job
        self._audit = audit.about(job=job, site=inner.party)
        self._uploads = UploadAudit(self._audit)

    def send(self, message: pb.Message) -> None:
        self._uploads.note_from_master(message)
        super().send(message)

    def receive(self) -> pb.Message:
        message = super().receive()
        if message.HasField("hello") and message.hello.offer != self._job:
            raise Faulty("it comes for another job than the one that is on offer")
        if message.HasField("started"):
            self._audit.note("joined", fingerprint=self.fingerprint, host=self.peer_host)
        self._uploads.note_from_site(message)
        return message

    def receive_bytes(self) -> bytes | memoryview:
        piece = super().receive_bytes()
        self._uploads.note_bytes(piece)
        return piece

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        was_open = not self.closed
        super().close(ending, text)
        if was_open and ending is Ending.REFUSED:
            self._audit.note("refused", reason=text[:MAX_REASON])


class Connections:
    def __init__(self, job: str, audit: Audit) -> None:
        self._job = job
        self._audit = audit
        self._lock = threading.Lock()
        self._by_site: dict[str, _AuditedChannel] = {}

    def add(self, channel: Channel) -> Channel:
        """Take a stream that has passed the gate, and give it as the master is to use it."""
        assert isinstance(channel, AuthenticatedChannel)
        audited = _AuditedChannel(channel, self._job, self._audit)
        with self._lock:  # a site counts once, and its old stream may be dead without a sign
            if earlier := self._by_site.get(channel.party):
                earlier.close(Ending.LOST, "the site has connected again")
            self._by_site[channel.party] = audited
        return audited

    def is_open(self, site: str) -> bool:
        channel = self._by_site.get(site)
        return channel is not None and not channel.closed

    def close_former_members(self, members: Mapping[str, MemberRecord]) -> None:
        """Close the streams of sites that have been removed, or whose certificates have expired."""
        for site, channel in self._by_site.copy().items():
            reason = why_shut_out(members, site, channel.fingerprint)
            if reason and not channel.closed:
                log.warning("%s", reason)
                channel.left = True  # so that it does not count as a crash of the client that it was training
                channel.close(Ending.REFUSED, reason)
