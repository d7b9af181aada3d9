"""One admitted worker's conversation, on a thread of its own: work out, clients' state both ways, a result back.

A worker is not trusted. What it says is checked here, before any of its tensors is read.
"""

import logging
import math
import time
from dataclasses import dataclass

import torch

from fedloom.aggregation.download import Download
from fedloom.aggregation.pipeline import Pipeline, mismatch
from fedloom.master.admission import reported_error
from fedloom.master.dispatcher import Dispatcher, Orders
from fedloom.master.membership import Worker
from fedloom.master.staging import Staged, Staging
from fedloom.master.store.client_states import ClientStates, opened
from fedloom.master.work import Result, Work
from fedloom.model.tensors import payload
from fedloom.protos import control_pb2 as pb
from fedloom.secure.messages import Answer
from fedloom.system.state_files import RECEIPT
from fedloom.transport.channel import Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import Spec, describe, read_specs, read_totals

MAX_EXAMPLES = 1_000_000_000
#: A client's state may be this many times the broadcast, and a little more for small models.
_STATE_FACTOR, _STATE_EXTRA = 16, 256 << 20
_Report = pb.ClientReport

log = logging.getLogger("fedloom")


@dataclass
class Session:
    worker: Worker
    link: Link
    pipeline: Pipeline
    staging: Staging
    states: ClientStates
    #: The number of the version that the worker holds.
    _version: int = 0

    def serve(self, orders: Orders, dispatcher: Dispatcher) -> None:
        worker = self.worker
        while results := [Result(worker, work) for work in orders.get()]:
            try:
                self._exchange(results)
            except BaseException:
                for result in results:
                    result.release()
                raise
            worker.phase, worker.client, worker.step, worker.loss = "idle", "", 0, None
            dispatcher.deliver(worker, results)
            del results  # an idle worker must not keep an old version alive

    def _exchange(self, results: list[Result]) -> None:
        first, bundle, began = results[0], [result.work for result in results], time.monotonic()
        self.worker.phase, merged = "downloading", len(bundle) > 1 and first.work.opens_span
        self._send_work(bundle, merged)
        self.worker.phase, sent = "training" if first.work.kind == pb.Work.TRAIN else "evaluating", time.monotonic()
        message = self._follow(results)
        self.worker.phase, done = "uploading", time.monotonic()
        if len(message.more) != len(results) - 1:
            raise Faulty("it answered for other clients than it was given")
        parts = (message, *message.more)
        # How many clients each result's upload is the sum of.
        summed = [sum(report.outcome == _Report.DONE for report in part.clients) for part in parts]
        if merged:
            summed, first.merged = [sum(summed), *[0] * len(message.more)], results[1:]
        with self.link.tensors_of(message) as link:
            for result, part, clients in zip(results, parts, summed, strict=True):
                self._receive_result(part, result, clients if result.work.kind == pb.Work.TRAIN else 0, link)
        if merged and any(result.raised for result in results):
            raise Faulty("it skipped a client, which the job does not allow")
        first.seconds = {"download": sent - began, "training": done - sent, "upload": time.monotonic() - done}

    def _send_work(self, bundle: list[Work], merged: bool) -> None:
        first, version = bundle[0], bundle[0].version
        message, *more = (pb.Work(kind=w.kind, round=w.round, clients=w.clients, shard=w.shard) for w in bundle)
        message.more.extend(more)
        message.merge, message.step = merged, first.step
        message.announce = first.stateful or first.losses > 0 or self.pipeline.job.round.timeout is not None
        if new := self._version != version.number and first.kind not in (pb.Work.COUNT, pb.Work.SUM):
            tensors, steps = version.tensors, None
            if download := self.pipeline.stage(Download):
                tensors, steps = download.shorten(tensors, self.worker.holds, version.checksum)
            broadcast = pb.Work.Broadcast(tensors=describe(tensors), steps=steps, checksum=version.checksum)
            message.broadcast.CopyFrom(broadcast)
            rest = self.link.enclose(tensors, message)
        self.worker.channel.send(pb.Message(work=message))
        if new:
            self.link.send(rest)
            self._version, self.worker.holds = version.number, version.checksum
            version.sent.append(payload(tensors))

    def _follow(self, results: list[Result]) -> pb.Result:
        given = {client: result for result in results for client in result.work.clients}
        while not (message := self.worker.channel.receive()).HasField("result"):
            kind = message.WhichOneof("kind")
            if kind == "progress":
                self._note(message.progress, results[0].work)
            elif kind == "failure":
                raise reported_error(message.failure, f"on worker {self.worker.name}, ")
            elif kind not in ("begin", "client_state"):
                raise Faulty(f"it sent '{kind}' in the middle of its work")
            elif getattr(message, kind).client not in given:
                raise Faulty("it spoke of a client that it was not given")
            elif kind == "begin":
                self._send_state(message.begin.client, given[message.begin.client])
            else:
                self._receive_state(message.client_state, given[message.client_state.client])
        return message.result

    def _note(self, progress: pb.Progress, work: Work) -> None:
        worker = self.worker
        worker.client, worker.step, worker.loss = progress.client[:256], progress.step, progress.loss
        every = self.pipeline.job.log.every
        # Under client-level privacy, the line would name a client of the secret sample.
        if every and progress.step % every == 0 and not self.pipeline.private:
            where = f"round {work.round}, worker {worker.name}, client {worker.client!r}"
            log.info("%s: step %d, loss %.4f", where, progress.step, progress.loss)

    def _send_state(self, client: str, result: Result) -> None:
        self.worker.client, self.worker.step, self.worker.loss = client, 0, None
        with opened(self.states.newest(client) if result.work.stateful else None) as (specs, file):
            state = pb.ClientState(client=client, tensors=describe(specs))
            if self._at_site and result.work.kind == pb.Work.TRAIN:
                state.kept.extend(self.states.kept_at_site(client))
            self.worker.channel.send(pb.Message(client_state=state))
            if size := payload(specs):
                self.link.send_file(file, size)
                result.bytes_down += 0 if self._at_site else size

    @property
    def _at_site(self) -> bool:
        """Whether clients' state stays there, so that only receipts travel."""
        return self.pipeline.state_at == "site"

    def _receive_state(self, state: pb.ClientState, result: Result) -> None:
        specs, limit = read_specs(state.tensors), _STATE_FACTOR * payload(result.work.version.tensors) + _STATE_EXTRA
        due = result.work.stateful and result.work.kind == pb.Work.TRAIN and state.client not in result.states
        if not due or payload(specs) > limit or (self._at_site and specs != {RECEIPT: Spec(torch.int64, (2,))}):
            raise Faulty(f"it sent a state for {state.client!r} that was not due, or is over {limit:,} bytes")
        result.states[state.client] = self.states.receive(self.link, specs)
        result.bytes_up += 0 if self._at_site else payload(specs)

    def _receive_result(self, message: pb.Result, result: Result, summed: int, link: Link) -> None:
        if specs := self._check(message, result, summed):
            result.upload = Staged(self.staging, specs, link, result.work.due)
            result.bytes_up += payload(specs)
        result.message, result.totals = message, read_totals(message.totals, link.receive)

    def _check(self, message: pb.Result, result: Result, summed: int) -> dict[str, Spec]:
        """Gives the tensors that will follow."""
        work, reported = result.work, [report.client for report in message.clients]
        training = work.kind == pb.Work.TRAIN
        if work.kind in (pb.Work.TRAIN, pb.Work.COUNT) and reported != list(work.clients):
            raise Faulty("it answered for other clients than it was given")
        if work.kind != pb.Work.TEST and not set(reported) <= set(work.clients):
            raise Faulty("it evaluated a client that it was not given")
        for report in message.clients:
            if work.kind == pb.Work.COUNT and not 0 <= report.examples <= MAX_EXAMPLES:
                raise Faulty(f"it claims {report.examples} examples for {report.client!r}")
            if report.outcome not in _Report.Outcome.values():
                raise Faulty(f"it gave the client {report.client!r:.80} an unknown outcome")
        trained = [report for report in message.clients if training and report.outcome == _Report.DONE]
        for report in trained if work.expects is None else ():
            self._check_weight(report, work)
        if training and not math.isfinite(message.totals.sums.get("loss", 0)):
            raise Faulty("its training loss is not finite")
        specs = read_specs(message.tensors)
        if work.expects is not None:
            try:
                result.answer = Answer.model_validate_json(message.answer or "{}")
            except ValueError:
                raise Faulty("its answer in a secure sum makes no sense") from None
        masked = work.expects if result.answer.uploads else {}
        if problem := mismatch(self.pipeline.wire(work.round, summed) if work.expects is None else masked or {}, specs):
            raise Faulty(f"its update has the wrong size or type: {problem}")
        if training and work.stateful and result.states.keys() != {report.client for report in trained}:
            raise Faulty("the states that it sent are not those of the clients that it trained")
        return specs

    def _check_weight(self, report: pb.ClientReport, work: Work) -> None:
        client, examples = report.client, report.examples
        if not (0 < examples <= MAX_EXAMPLES and 0 <= report.steps <= 1 << 40):
            raise Faulty(f"it claims {examples} examples and {report.steps} steps for {client!r}")
        if (announced := work.site.sizes.get(client, -1)) not in (examples, -1):  # -1: it could not be read
            raise Faulty(f"it claims {examples} examples for {client!r}, which was announced with {announced}")
        if not math.isfinite(report.score / self.pipeline.weighting.temperature):
            raise Faulty(f"it claims a score of {report.score} for {client!r}")
