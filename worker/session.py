"""An admitted worker's conversation with the master: take work, have the executor do it, and send the result."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch

from fedloom.aggregation.messages import MESSAGE
from fedloom.aggregation.reducer import SubtreeSum
from fedloom.aggregation.staging import Staging
from fedloom.config.protections import hides_data_from_master
from fedloom.evaluation.metrics import Totals
from fedloom.model.devices import peak_memory
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Recycler, Tensors, aligned, device_for, prefixed
from fedloom.privacy.releases import Subject
from fedloom.protos import control_pb2 as pb
from fedloom.system.fault_points import fault_point
from fedloom.task import is_built_in
from fedloom.transport.channel import Channel, Disconnected, Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import describe, joined, pack_totals, read_specs
from fedloom.worker.bundles import StateBundles
from fedloom.worker.door import Released
from fedloom.worker.downloads import rebuilt
from fedloom.worker.errors import withheld
from fedloom.worker.executor import Executor
from fedloom.worker.relay.forwarder import Forwarder
from fedloom.worker.states import SiteStates
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.work import MasterProxy, WorkOutput

_PROGRESS_SECONDS = 1.0

#: Does a piece of work, and gives what the door has released of it.
AnswerWork = Callable[[pb.Work, MasterProxy], Released]

log = logging.getLogger("fedloom")


class WorkerSession:
    """It is also the `MasterProxy` that the executor talks to."""

    def __init__(
        self,
        executor: Executor,
        run: AnswerWork,
        channel: Channel,
        link: Link,
        states: SiteStates | None,
        discreet: bool = False,
        forwarder: Forwarder | None = None,
    ) -> None:
        """`run` is the executor's `answer`, or one that keeps the output for a secure sum.

        Without `states`, the master keeps the clients' state. `discreet` withholds errors and peaks of memory.
        """
        self._executor = executor
        self._door = executor.door
        self._tells_progress = self._door.tells_progress
        self._hides_outcomes = self._door.masks(Subject.UPDATE)
        self._run = run
        self._channel = channel
        self._link = link
        self._states = states
        self._discreet = discreet
        self._forwarder = forwarder
        self._work = pb.Work()
        #: Under masks, by client: the receipt that came with its work, and the one for its new state.
        self._given: dict[str, Tensors] = {}
        self._stored: dict[str, Tensors] = {}
        self._bundles = StateBundles(channel, link, states)
        self._model_memory = Recycler()
        self._message_memory = Recycler()
        self._staging = Staging()
        self._reported_at = time.monotonic()

    def serve(self) -> NoReturn:
        while True:
            self._do(self._channel.expect("work"))

    def _do(self, work: pb.Work) -> None:
        if work.HasField("gather"):
            self._relay.sums.send_to_master(work.gather, self._channel, self._link)
            return
        if self._forwarder:
            self._forwarder.sums.keep_only(work.keep)
        self._work = work
        fault_point("downloading", round=work.round, channel=self._channel)
        if work.HasField("broadcast"):
            self._receive_model(work)
        pieces = [work, *work.more]
        if any(piece.kind not in (pb.Work.SUM, pb.Work.COUNT) for piece in pieces):
            self._check_model_is_whole()
        for piece in work.more:
            piece.announce = work.announce
            piece.batched = work.batched
        self._send(self._do_subtree(pieces) if work.merge else self._do_each(pieces))

    @property
    def _relay(self) -> Forwarder:
        if self._forwarder is None:
            raise Faulty("the master asks this worker to relay, which it has not offered")
        return self._forwarder

    def _check_model_is_whole(self) -> None:
        """A missing part would stay as the last work left it. No hash of the model or key of noise covers that."""
        executor = self._executor
        if not (hides_data_from_master(executor.job) and is_built_in(executor.plan.algorithm.broadcast)):
            return
        sizes = executor.plan.format.layout().sizes
        for role in SEGMENTS:
            if sizes[role] and role not in executor.broadcast:
                raise Faulty(f"the master's model lacks its {role}")

    def _do_each(self, pieces: Sequence[pb.Work]) -> list[Released]:
        outputs: list[Released] = []
        for piece in pieces:
            if outputs:  # an algorithm may give its next client's upload in the same memory
                copies = {name: tensor.clone() for name, tensor in outputs[-1].upload.items()}
                outputs[-1] = outputs[-1]._replace(upload=copies)
            outputs.append(self._run(piece, self))
            self._bundles.send(piece.round)
            self._send_all_receipts(piece)
        return outputs

    def _send_all_receipts(self, work: pb.Work) -> None:
        """Under masks, each client gets a new receipt, in order. One that did not count keeps its old state."""
        given, stored = self._given, self._stored
        self._given, self._stored = {}, {}
        if not (self._hides_outcomes and work.kind == pb.Work.TRAIN and self._executor.plan.keeps_client_state):
            return
        for client in work.clients:
            receipt = stored.get(client, given.get(client, {}))
            if self._states and client not in stored:
                receipt = self._states.write(client, work.round, self._states.read(client, receipt))
            self._send_state(client, receipt)

    def _do_subtree(self, pieces: Sequence[pb.Work]) -> list[Released]:
        """The first output has the sum of all the uploads."""
        plan = self._executor.plan
        round = pieces[0].round
        if not plan.workers_add_up(round) or any(piece.kind != pb.Work.TRAIN for piece in pieces):
            raise Faulty("the master asks for the sum of a subtree, which this job does not have")
        subtree = SubtreeSum(plan.format, round, len(pieces), self._staging)
        outputs = []
        for piece in pieces:
            result, totals, upload = self._run(piece, self)
            self._bundles.send(piece.round)
            subtree.add(result, upload)
            outputs.append(Released(result, totals, {}))
            del upload  # the next group's sum can then have its memory
        outputs[0] = outputs[0]._replace(upload=subtree.encode())
        return outputs

    def _send(self, outputs: Sequence[Released]) -> None:
        tensors: Tensors = {}
        for index, (result, totals, upload) in enumerate(outputs):
            result.tensors.extend(describe(upload))
            result.totals.CopyFrom(pack_totals(totals))
            if upload and self._work.hold_as:
                self._relay.sums.hold(self._work.hold_as, upload)
            else:
                tensors |= prefixed(str(index), upload)
            if totals.stats:
                tensors[f"stats of {index}"] = joined(totals.stats)
            for report in result.clients:
                if report.error and self._discreet:
                    report.error = withheld(report.error)
        message = outputs[0].result
        message.more.extend(output.result for output in outputs[1:])
        if not self._discreet:  # these tell of the longest example
            message.peak_allocated, message.peak_reserved = peak_memory(self._executor.model.device)
        rest = self._link.enclose(tensors, message)
        self._channel.send(pb.Message(result=message))
        fault_point("uploading", link=self._link, tensors=rest)
        self._link.send(rest)

    def _receive_model(self, work: pb.Work) -> None:
        executor = self._executor
        as_steps = work.broadcast.HasField("steps")
        held = executor.broadcast.get("parameters") if as_steps else None
        executor.broadcast = {}  # frees the old model's memory for the new one
        if self._forwarder:
            self._forwarder.models.withdraw()
        if as_steps:
            self._model_memory.clear()  # it has room for a whole model
        is_relayed = bool(work.broadcast.offer_as)
        landing = torch.device("cpu") if is_relayed else executor.device
        tensors = {
            name: self._model_memory.empty(name, spec.shape, spec.dtype, landing)
            for name, spec in read_specs(work.broadcast.tensors).items()
        }
        if is_relayed:
            self._relay.models.receive(work, tensors, self._channel, self._link)
            tensors = {name: tensor.to(device_for(tensor.dtype, executor.device)) for name, tensor in tensors.items()}
        else:
            with self._link.tensors_of(work) as link:
                link.receive(tensors)
        executor.broadcast = rebuilt(executor, held, work.broadcast, tensors) if as_steps else tensors
        for rule in executor.rules:
            rule.receive_model(executor.broadcast)

    # For the executor

    def tick(self) -> None:
        if self._channel.closed:
            raise Disconnected

    def begin(self, client: str) -> Tensors:
        stored = self._fetch_state(client)
        if not self._work.messages:
            return stored
        if not self._executor.plan.sends_messages:
            raise Faulty("the master has a message for each client, which this job's algorithm does not")
        specs = read_specs(self._channel.expect("client_state").tensors)
        message = {
            name: self._message_memory.empty(name, spec.shape, spec.dtype, self._executor.device)
            for name, spec in specs.items()
        }
        self._link.receive(message)
        return stored | prefixed(MESSAGE, message)

    def _fetch_state(self, client: str) -> Tensors:
        device = self._executor.device
        received, kept = self._bundles.fetch(client, device)
        if self._hides_outcomes:
            self._given[client] = received
        if self._states is None:
            return received
        stored = {
            name: tensor.to(device_for(tensor.dtype, device), copy=True)
            for name, tensor in self._states.read(client, received).items()
        }
        if self._work.kind == pb.Work.TRAIN:
            outdated = self._states.outdated(client, self._work.round, kept)
            if self._work.bundles:
                self._bundles.outdated += outdated
            else:
                self._states.drop(outdated)
        return stored

    def store(self, client: str, state: Tensors) -> None:
        if not (self._states or self._hides_outcomes):
            # Under DP-SGD, the state follows from the same steps as the update, which have been paid for.
            output = WorkOutput(pb.Result(), Totals(), state, noisy=bool(self._executor.plan.dp_sgd))
            state = self._door.release(self._work, output, subject=Subject.STATE).upload
        # A site heeds no master that asks for bundles, since its audit and its masks need each state by itself.
        may_bundle = self._work.bundles and self._link.encloses and not self._hides_outcomes
        if may_bundle and self._bundles.add(client, self._work.round, state):
            return
        if self._states:
            state = self._states.write(client, self._work.round, state)  # only the receipt travels, which is random
        if self._hides_outcomes:
            self._stored[client] = state
        else:
            self._send_state(client, state)

    def _send_state(self, client: str, state: Tensors) -> None:
        state = aligned(state)
        self._channel.send(pb.Message(client_state=pb.ClientState(client=client, tensors=describe(state))))
        self._link.send({"state": joined(state)})

    def stepped(self, client: LocalClient) -> None:
        self.tick()
        every = self._executor.job.log.every
        is_logged = every and client.steps % every == 0
        now = time.monotonic()
        if not self._tells_progress:
            if is_logged:
                log.info(
                    "round %d, client %r: step %d, loss %.4f", client.round, client.id, client.steps, _loss(client)
                )
        elif is_logged or now - self._reported_at >= _PROGRESS_SECONDS:
            progress = pb.Progress(client=client.id, step=client.steps, loss=_loss(client))
            self._channel.send(pb.Message(progress=progress))
            self._reported_at = now


def _loss(client: LocalClient) -> float:
    """It waits for the device, so it is not read at every step."""
    return client.totals().values({}).get("loss", float("nan"))
