"""One admitted worker's conversation, on a thread of its own: work out, clients' state both ways, a result back.

A worker is not trusted. `result_checks.py` checks what it says before any of its tensors is read.
"""

import logging
import time
from collections.abc import Sequence

import torch

from fedloom.aggregation.work import NO_MODEL, Result, Work
from fedloom.master import result_checks
from fedloom.master.admission import reported_error
from fedloom.master.dispatcher import Batch
from fedloom.master.membership import RemoteWorker
from fedloom.master.relay import transfers
from fedloom.master.relay.planner import Gather
from fedloom.master.sites import Batches, Sites
from fedloom.master.store.client_states import ClientStates
from fedloom.model.tensors import Recycler, payload
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import describe, read_specs, read_totals

log = logging.getLogger("fedloom")


class MasterSession:
    def __init__(self, worker: RemoteWorker, link: Link, plan: Plan, states: ClientStates) -> None:
        self._worker = worker
        self._link = link
        self._plan = plan
        self._states = states
        #: The number of the version that the worker holds.
        self._version = NO_MODEL.number
        #: Whether the states of its present work may travel in bundles.
        self._bundles = False
        self._message_memory = Recycler()

    def serve(self, batches: Batches, sites: Sites) -> None:
        while batch := batches.get():
            if isinstance(batch, Gather):
                self._gather(batch, sites)
            else:
                self._do(batch, sites)
            del batch  # an idle worker must not keep an old version's file alive

    def _gather(self, gather: Gather, sites: Sites) -> None:
        self._worker.phase = "uploading"
        outcome = transfers.receive_sum(self._worker.channel, self._link, gather, self._plan)
        self._worker.become_idle()
        sites.deliver_sum(gather, outcome)

    def _do(self, batch: Batch, sites: Sites) -> None:
        results = [Result(work, self._worker.name) for work in batch.work]
        try:
            self._exchange(batch, results, sites)
        except BaseException:
            for result in results:
                result.release()
            raise
        self._worker.become_idle()
        sites.deliver(self._worker, results)

    def _exchange(self, batch: Batch, results: Sequence[Result], sites: Sites) -> None:
        first = results[0]
        began = time.monotonic()
        self._worker.phase = "downloading"
        first.bytes_down += self._send_work(batch, sites)

        sent = time.monotonic()
        self._worker.phase = "training" if first.work.kind == pb.Work.TRAIN else "evaluating"
        message = self._follow(results)

        done = time.monotonic()
        self._worker.phase = "uploading"
        self._receive_results(message, results, batch)
        first.seconds = {"download": sent - began, "training": done - sent, "upload": time.monotonic() - done}

    def _send_work(self, batch: Batch, sites: Sites) -> int:
        """With its version, unless the worker holds that. Gives the version's bytes that were sent."""
        message, *more = (
            pb.Work(kind=work.kind, round=work.round, clients=work.clients, shard=work.shard, step=work.step)
            for work in batch.work
        )
        message.more.extend(more)
        message.merge = batch.as_sum
        message.hold_as = batch.relay.hold_as
        message.keep.extend(batch.relay.keep)
        message.messages = batch.work[0].messages is not None
        message.announce = batch.work[0].stateful or batch.names_clients or message.messages
        message.batched = message.kind == pb.Work.TRAIN and self._plan.has_chosen_lockstep
        # Not where a client that hangs must be named, or where each client's bytes are audited or masked.
        is_batched = message.kind == pb.Work.TRAIN and (message.batched or self._plan.in_lockstep)
        may_bundle = self._link.encloses and self._plan.reducer.sees_clients and not batch.names_clients
        message.bundles = self._bundles = is_batched and may_bundle and batch.work[0].stateful
        version = batch.work[0].version
        if version is NO_MODEL or version.number == self._version:
            self._worker.channel.send(pb.Message(work=message))
            return 0

        download = batch.relay.download
        open_version = version.open
        if version.open_early and not (download and download.needs_digest):  # a digest is of the whole model
            open_version = version.open_early
        with open_version() as tensors:
            steps = None
            if self._plan.download:
                tensors, steps = self._plan.download.shorten(tensors, self._worker.holds, version.checksum)
            broadcast = pb.Work.Broadcast(tensors=describe(tensors), steps=steps, checksum=version.checksum)
            message.broadcast.CopyFrom(broadcast)
            if download:
                channel = self._worker.channel
                sent = transfers.send_model(
                    channel, self._link, message, version, tensors, download, sites.note_download
                )
            else:
                rest = self._link.enclose(tensors, message)
                self._worker.channel.send(pb.Message(work=message))
                for part in version.parts(dict(rest)):
                    self._link.send(part)
                sent = payload(tensors)
        self._version = version.number
        self._worker.holds = version.checksum
        return sent

    def _follow(self, results: Sequence[Result]) -> pb.Result:
        """Serve the worker while it is at work, until its result comes."""
        given = {client: result for result in results for client in result.work.clients}
        while True:
            message = self._worker.channel.receive()
            kind = message.WhichOneof("kind")
            if kind == "result":
                return message.result
            if kind == "progress":
                self._note_progress(message.progress, results[0].work)
            elif kind == "failure":
                raise reported_error(message.failure, f"on worker {self._worker.name}, ")
            elif kind not in ("begin", "client_state"):
                raise Faulty(f"it sent '{kind}' in the middle of its work")
            elif getattr(message, kind).client not in given:
                raise Faulty("it spoke of a client that it was not given")
            elif kind == "begin":
                self._send_state(message.begin.client, given[message.begin.client])
                self._send_own_message(message.begin.client, given[message.begin.client])
            else:
                self._receive_state(message.client_state, given[message.client_state.client])

    def _note_progress(self, progress: pb.Progress, work: Work) -> None:
        worker = self._worker
        worker.client = progress.client[:256]
        worker.step = progress.step
        worker.loss = progress.loss
        every = self._plan.job.log.every
        # Under client-level privacy, the line would name a client of the secret sample.
        if every and progress.step % every == 0 and not self._plan.private:
            where = f"round {work.round}, worker {worker.name}, client {worker.client!r}"
            log.info("%s: step %d, loss %.4f", where, progress.step, progress.loss)

    def _send_state(self, client: str, result: Result) -> None:
        self._worker.begin(client)
        if self._bundles and self._send_bundle(client, result):
            return
        with self._states.opened(client if result.work.stateful else None) as (specs, file):
            state = pb.ClientState(client=client, tensors=describe(specs))
            if self._plan.state_stays_at_site and result.work.kind == pb.Work.TRAIN:
                state.kept.extend(self._states.kept_at_site(client))
            self._worker.channel.send(pb.Message(client_state=state))
            if size := payload(specs):
                self._link.send_file(file, size)
        if not self._plan.state_stays_at_site:
            result.bytes_down += size

    def _send_own_message(self, client: str, result: Result) -> None:
        if result.work.messages is None:
            return
        tensors = result.work.messages.read(client, self._message_memory)
        self._worker.channel.send(pb.Message(client_state=pb.ClientState(client=client, tensors=describe(tensors))))
        self._link.send(tensors)
        result.bytes_down += payload(tensors)

    def _send_bundle(self, first: str, result: Result) -> bool:
        """The states of this client and the next ones. False, with nothing sent, unless there are several."""
        clients = result.work.clients
        specs, states = self._states.bundle(clients[clients.index(first) :])
        if len(states) < 2:
            return False
        at_site = self._plan.state_stays_at_site
        message, *more = (
            pb.ClientState(client=client, none=state is None, kept=self._states.kept_at_site(client) if at_site else ())
            for client, state in states.items()
        )
        message.tensors.extend(describe(specs))
        message.more.extend(more)
        self._worker.channel.send(pb.Message(client_state=message))
        if data := bytearray().join(filter(None, states.values())):
            self._link.send({"states": torch.frombuffer(data, dtype=torch.uint8)})
        if not at_site:
            result.bytes_down += len(data)
        return True

    def _receive_state(self, state: pb.ClientState, result: Result) -> None:
        specs = read_specs(state.tensors)
        at_site = self._plan.state_stays_at_site
        clients = [state.client, *(other.client for other in state.more)]
        if len(clients) == 1:
            result_checks.check_state(state.client, specs, result, at_site)
            result.states[state.client] = self._states.receive(self._link, specs)
        elif self._bundles:
            result_checks.check_bundle(clients, specs, result, at_site)
            result.states.update(
                zip(clients, self._states.receive_bundle(self._link, specs, len(clients)), strict=True)
            )
        else:
            raise Faulty("it sent a bundle of states, where they must travel one by one")
        if not at_site:
            result.bytes_up += len(clients) * payload(specs)

    def _receive_results(self, message: pb.Result, results: Sequence[Result], batch: Batch) -> None:
        messages = [message, *message.more]
        uploads = result_checks.check_results(self._plan, messages, results, batch.as_sum)
        is_held = bool(batch.relay.hold_as)
        with self._link.tensors_of(message) as link:
            for result, its_message, specs in zip(results, messages, uploads, strict=True):
                if specs and not is_held:
                    result.upload = self._plan.reducer.staging.receive(specs, link, result.work)
                    result.bytes_up += payload(specs)
                result.message = its_message
                result.totals = read_totals(its_message.totals, link.receive)
        if batch.as_sum and not is_held:
            results[0].summed_with = messages[1:]
            for result in results[1:]:
                result.is_summed = True
