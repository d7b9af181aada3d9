"""A site's way out. Every message of its worker passes here, and only what is listed here goes on."""

import json

from fedloom.federation.channels import ChannelWrapper, UploadAudit
from fedloom.federation.jobs import SiteJob
from fedloom.federation.policy import NeedsApproval, Refusal
from fedloom.federation.site import NO_ROOM
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel, Ending
from fedloom.worker.errors import log_error

#: These hold nothing but clients' ids, the shapes of tensors, or the checksum of a model before its training.
_AS_THEY_ARE = ("client_ids", "started", "begin", "client_state")


class EgressFilter:
    """It lasts from one connection to the next."""

    def __init__(self, job: SiteJob) -> None:
        self.job, self.name = job, job.site.name
        #: The master's name for the run.
        self.run = ""
        self.refusal: Refusal | None = None
        #: What the master has heard of the error that ends this worker.
        self.told = ""

    def refuse(self, text: str, kind: type[Refusal] = Refusal) -> Refusal:
        """The error to raise. The master hears this text, and no other."""
        self.refusal = kind(text)
        return self.refusal

    def redact_error(self, error: str, bad_input: bool = False) -> str:
        """Put an error in the site's log, and give what the master may know of it."""
        if self.refusal:
            verb = "has yet to approve" if isinstance(self.refusal, NeedsApproval) else "refuses"
            return f"the site {self.name} {verb} the job: {self.refusal}"
        kind, reference = log_error(error, bad_input)
        if not self.job.site.note_error(self.job.id, error, kind, reference):
            return f"the site {self.name} {NO_ROOM}"
        return f"{kind} at the site {self.name}. Its site.log has it under the reference {reference}."


class FilteredChannel(ChannelWrapper):
    def __init__(self, inner: Channel, egress: EgressFilter) -> None:
        super().__init__(inner)
        self._egress, self._uploads, self._settings = egress, UploadAudit(egress.job.audit), "{}"

    def receive(self) -> pb.Message:
        message = super().receive()
        self._uploads.asked(message)
        if message.HasField("welcome"):
            self._settings, self._egress.run = message.welcome.settings, message.welcome.run
        return message

    def send(self, message: pb.Message) -> None:
        egress, kind = self._egress, message.WhichOneof("kind")
        if kind == "progress":  # two of these would give the loss of the one batch between them
            return
        if kind == "hello":
            message = pb.Message(hello=pb.Hello(protocol=message.hello.protocol, name=egress.name, offer=egress.job.id))
        elif kind == "ready":
            message.ready.gpu, message.ready.task = "", json.dumps(json.loads(self._settings)["task"])
            del message.ready.data_digest[:]  # it would test guesses at the data, and a site has no replicas
        elif kind == "failure":
            message.failure.text = egress.told = egress.redact_error(message.failure.text, message.failure.bad_input)
        elif kind == "result":
            message.result.peak_allocated = message.result.peak_reserved = 0  # they tell of the longest example
            for report in (report for result in (message.result, *message.result.more) for report in result.clients):
                report.error = report.error and egress.redact_error(report.error)
        elif kind not in _AS_THEY_ARE:
            raise egress.refuse(f"transport: no message of the kind '{kind}' leaves a site")
        self._uploads.begin(message)
        super().send(message)

    def send_bytes(self, memory: memoryview) -> None:
        self._uploads.add(memory)  # first, so that nothing leaves that is not written down
        super().send_bytes(memory)

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        super().close(ending, text)
        self._uploads.break_off()
