"""One admitted worker's conversation: work out, clients' state both ways, and a result back."""

import logging
from dataclasses import dataclass

from fedloom.algorithms.recipe import Recipe
from fedloom.master.admission import reported_error
from fedloom.master.client_states import ClientStates, tensor_bytes
from fedloom.master.pool import Member, Pool
from fedloom.master.results import check_result
from fedloom.master.staging import Staged, Staging
from fedloom.master.work import Assignment, Delivery
from fedloom.protos import control_pb2 as pb
from fedloom.tensors import payload
from fedloom.transport.channel import Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import describe, read_totals

#: A client's state may be this many times the broadcast, and a little more for small models.
_STATE_FACTOR, _STATE_EXTRA = 16, 256 << 20

log = logging.getLogger("fedloom")


@dataclass
class Session:
    member: Member
    link: Link
    pool: Pool
    recipe: Recipe
    staging: Staging
    states: ClientStates
    _held: int = 0

    def serve(self) -> None:
        while assignment := self.pool.take(self.member):
            delivery = Delivery(assignment)
            try:
                self._send_work(assignment)
                delivery.clock.lap("download")
                self._follow(delivery)
                delivery.clock.lap("upload")
            except BaseException:
                delivery.release()
                raise
            self.pool.deliver(self.member, delivery)
            del assignment, delivery  # an idle worker must not keep an old broadcast alive

    def _send_work(self, assignment: Assignment) -> None:
        training, broadcast = assignment.kind == pb.Work.TRAIN, assignment.broadcast
        work = pb.Work(kind=assignment.kind, round=assignment.round, clients=assignment.clients, shard=assignment.shard)
        work.announce = assignment.suspect or (training and self.recipe.keeps_client_state)
        if self._held == broadcast.number:
            self.member.channel.send(pb.Message(work=work))
        else:
            work.broadcast.CopyFrom(pb.Work.Broadcast(tensors=describe(broadcast.tensors)))
            self.member.channel.send(pb.Message(work=work))
            self.link.send(broadcast.tensors)
            self._held = broadcast.number
            broadcast.sent.append(payload(broadcast.tensors))
        self.member.phase = "training" if training else "evaluating"

    def _follow(self, delivery: Delivery) -> None:
        given = set(delivery.assignment.clients)
        while not (message := self.member.channel.receive()).HasField("result"):
            kind = message.WhichOneof("kind")
            if kind == "progress":
                self._note(message.progress, delivery.assignment)
            elif kind == "failure":
                raise reported_error(message.failure, f"on worker {self.member.name}, ")
            elif kind not in ("begin", "client_state"):
                raise Faulty(f"it sent '{kind}' in the middle of its work")
            elif getattr(message, kind).client not in given:
                raise Faulty("it spoke of a client that it was not given")
            elif kind == "begin":
                self._send_state(message.begin.client, delivery)
            else:
                self._receive_state(message.client_state, delivery)
        self._receive_result(message.result, delivery)

    def _note(self, progress: pb.Progress, assignment: Assignment) -> None:
        member = self.member
        member.client, member.step, member.loss = progress.client[:256], progress.step, progress.loss
        if (every := self.recipe.job.log.every) and progress.step % every == 0:
            where = f"round {assignment.round}, worker {member.name}, client {member.client!r}"
            log.info("%s: step %d, loss %.4f", where, progress.step, progress.loss)

    def _keeps_state(self, delivery: Delivery) -> bool:
        return delivery.assignment.kind == pb.Work.TRAIN and self.recipe.keeps_client_state

    def _send_state(self, client: str, delivery: Delivery) -> None:
        self.member.client, self.member.step, self.member.loss = client, 0, None
        path = self.states.newest(client) if self._keeps_state(delivery) else None
        size = path.stat().st_size if path else 0
        self.member.channel.send(pb.Message(client_state=pb.ClientState(client=client, size=size)))
        if path:
            with path.open("rb") as file:
                self.link.send_file(file, size)
            delivery.bytes_down += tensor_bytes(path)

    def _receive_state(self, state: pb.ClientState, delivery: Delivery) -> None:
        limit = _STATE_FACTOR * payload(delivery.assignment.broadcast.tensors) + _STATE_EXTRA
        if not self._keeps_state(delivery) or state.client in delivery.states or not 0 < state.size <= limit:
            raise Faulty(f"it sent a state for {state.client!r} that was not due, or is over {limit:,} bytes")
        path = delivery.states[state.client] = self.states.receive(self.link, state.size)
        delivery.bytes_up += tensor_bytes(path)

    def _receive_result(self, result: pb.Result, delivery: Delivery) -> None:
        self.member.phase = "uploading"
        delivery.clock.lap("training")
        specs = check_result(result, delivery.assignment, self.recipe)
        done = {report.client for report in result.clients if report.outcome == pb.ClientReport.DONE}
        if self._keeps_state(delivery) and delivery.states.keys() != done:
            raise Faulty("the states that it sent are not those of the clients that it trained")
        delivery.result, delivery.totals = result, read_totals(result.totals)
        if specs:
            delivery.upload = Staged(self.staging, specs, self.link, delivery.assignment.due)
            delivery.bytes_up += sum(spec.nbytes for spec in specs.values())
