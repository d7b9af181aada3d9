"""A site's egress filter. Every message of its worker passes here, and only what is listed here goes on.

What a result holds has passed the door (`worker/door.py`). This takes out what tells of the host or quotes an error.
"""

import json
from functools import cached_property

from fedloom.config.protections import hides_data_from_master
from fedloom.errors import InputError
from fedloom.federation.channels import ChannelWrapper, client_reports
from fedloom.federation.jobs import SiteJob
from fedloom.federation.policy import HELD, NeedsApproval, PolicyRefusal
from fedloom.federation.site import NO_ROOM
from fedloom.federation.uploads import UploadAudit
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel, Ending
from fedloom.worker.errors import log_error

#: These hold nothing but clients' ids, the shapes of tensors, or the checksum of a model before its training. Where
#: the master sees the site's own update, `started` also says how many clients its trial would batch.
_UNFILTERED = ("client_ids", "started", "begin", "client_state")


class EgressFilter:
    """Decides what the master hears of a job's errors. It lasts from one connection to the next."""

    def __init__(self, job: SiteJob) -> None:
        self.job = job
        self.name = job.site.name
        #: The master's name for the run.
        self.run = ""
        #: Changes whenever other rows come into use. It never leaves the site.
        self.data_edition = ""
        self.refusal: PolicyRefusal | None = None
        #: What the master has heard of the error that ends this worker.
        self.told = ""

    @cached_property
    def hides_data(self) -> bool:
        """Under masks or noise, not even the kind of an error leaves, since it can follow from one example."""
        try:
            return hides_data_from_master(self.job.offer().job)
        except InputError:  # the offer is damaged, so no data has been read
            return False

    def refuse(self, text: str, kind: type[PolicyRefusal] = PolicyRefusal) -> PolicyRefusal:
        """Gives the error to raise. The master hears this text, and no other."""
        self.refusal = kind(text)
        return self.refusal

    def redact_error(self, error: str, bad_input: bool = False) -> str:
        """Put an error in the site's log, and give what the master may know of it: its kind, and a reference."""
        if isinstance(self.refusal, NeedsApproval):
            return f"the site {self.name} {HELD}{self.refusal}"
        if self.refusal:
            return f"the site {self.name} refuses the job: {self.refusal}"
        kind, reference = log_error(error, bad_input)
        if not self.job.site.note_error(self.job.id, error, kind, reference):
            return f"the site {self.name} {NO_ROOM}"
        if self.hides_data:
            kind = "an error"
        return f"{kind} at the site {self.name}. Its site.log has it under the reference {reference}."


class FilteredChannel(ChannelWrapper):
    def __init__(self, inner: Channel, egress: EgressFilter) -> None:
        super().__init__(inner)
        self._egress = egress
        self._uploads = UploadAudit(egress.job.audit)
        #: The job as the master has sent it.
        self._settings = "{}"

    def receive(self) -> pb.Message:
        message = super().receive()
        self._uploads.note_from_master(message)
        if message.HasField("welcome"):
            self._settings = message.welcome.settings
            self._egress.run = message.welcome.run
        return message

    def send(self, message: pb.Message) -> None:
        egress = self._egress
        kind = message.WhichOneof("kind")
        if kind == "progress":  # two of these would give the loss of the one batch between them
            return
        if kind == "hello":
            hello = pb.Hello(protocol=message.hello.protocol, name=egress.name, offer=egress.job.id)
            message = pb.Message(hello=hello)
        elif kind == "ready":
            self._filter_ready(message.ready)
        elif kind == "failure":
            egress.told = egress.redact_error(message.failure.text, message.failure.bad_input)
            message.failure.text = egress.told
            if egress.hides_data and not egress.refusal:
                message.failure.bad_input = False
        elif kind == "result":
            self._filter_result(message)
        elif kind not in _UNFILTERED:
            raise egress.refuse(f"transport: no message of the kind '{kind}' leaves a site")
        self._uploads.note_from_site(message)
        super().send(message)

    def _filter_ready(self, ready: pb.Ready) -> None:
        ready.gpu = ""
        ready.sharded = False  # it would move the test data's scoring, which the offer has settled
        ready.task = json.dumps(json.loads(self._settings)["task"])  # the site's own has its paths
        del ready.data_digest[:]  # it would test guesses at the data, and a site has no replicas

    def _filter_result(self, message: pb.Message) -> None:
        # The peaks of memory would tell of the longest example.
        message.result.peak_allocated = 0
        message.result.peak_reserved = 0
        for report in client_reports(message):
            if report.error:
                report.error = self._egress.redact_error(report.error)

    def send_bytes(self, memory: memoryview) -> None:
        self._uploads.note_bytes(memory)  # first, so that nothing leaves that is not written down
        super().send_bytes(memory)

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        super().close(ending, text)
        self._uploads.note_end_of_stream()
