"""One admitted worker's conversation: work out, clients' state both ways, and a result back."""

import logging
from dataclasses import dataclass, field

from fedloom.algorithms.recipe import Recipe
from fedloom.master.admission import reported_error
from fedloom.master.client_states import ClientStates, tensor_bytes
from fedloom.master.pool import Member, Pool
from fedloom.master.results import check_result
from fedloom.master.staging import Staged, Staging
from fedloom.master.work import Assignment, Delivery
from fedloom.model.tensors import payload
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import describe, read_totals

#: A client's state may be this many times the broadcast, and a little more for small models.
_STATE_FACTOR, _STATE_EXTRA = 16, 256 << 20
#: Limits of a bundle of work: what a lost worker costs, and what a worker holds until it uploads.
_BUNDLE_SECONDS, _BUNDLE_BYTES = 0.5, 4 << 20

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
    #: By kind of work: how long one piece took, the last time.
    _seconds: dict[int, float] = field(default_factory=dict)

    def serve(self) -> None:
        while assignments := self.pool.take(self.member, self._bundle_limit):
            deliveries = [Delivery(assignment) for assignment in assignments]
            try:
                self._exchange(deliveries)
            except BaseException:
                for delivery in deliveries:
                    delivery.release()
                raise
            self.pool.deliver(self.member, deliveries)
            del assignments, deliveries  # an idle worker must not keep an old broadcast alive

    def _bundle_limit(self, assignment: Assignment) -> int:
        """Short pieces of work share their messages. Each still has its own sum, so no bit changes."""
        # At a timeout, one slow client would take the finished groups of its bundle with it.
        if assignment.kind not in self._seconds or self._keeps_state(assignment) or self.recipe.job.round.timeout:
            return 1
        trained = len(assignment.clients) if assignment.kind == pb.Work.TRAIN else 0
        size = self.recipe.wire_bytes(assignment.round, trained)
        return int(min(_BUNDLE_SECONDS / max(self._seconds[assignment.kind], 1e-6), _BUNDLE_BYTES / max(size, 1)))

    def _exchange(self, deliveries: list[Delivery]) -> None:
        first, clock = deliveries[0], deliveries[0].clock
        self._send_work([delivery.assignment for delivery in deliveries])
        clock.lap("download")
        result = self._follow(first)
        self.member.phase = "uploading"
        clock.lap("training")
        if len(result.more) != len(deliveries) - 1:
            raise Faulty("it answered for other clients than it was given")
        for delivery, part in zip(deliveries, (result, *result.more), strict=True):
            self._receive_result(part, delivery)
        clock.lap("upload")
        self._seconds[first.assignment.kind] = clock.laps["training"] / len(deliveries)

    def _send_work(self, assignments: list[Assignment]) -> None:
        first, broadcast = assignments[0], assignments[0].broadcast
        work, *more = (pb.Work(kind=a.kind, round=a.round, clients=a.clients, shard=a.shard) for a in assignments)
        work.more.extend(more)
        work.announce = first.suspect or self._keeps_state(first)
        if self._held == broadcast.number:
            self.member.channel.send(pb.Message(work=work))
        else:
            work.broadcast.CopyFrom(pb.Work.Broadcast(tensors=describe(broadcast.tensors)))
            self.member.channel.send(pb.Message(work=work))
            self.link.send(broadcast.tensors)
            self._held = broadcast.number
            broadcast.sent.append(payload(broadcast.tensors))
        self.member.phase = "training" if first.kind == pb.Work.TRAIN else "evaluating"

    def _follow(self, delivery: Delivery) -> pb.Result:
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
        return message.result

    def _note(self, progress: pb.Progress, assignment: Assignment) -> None:
        member = self.member
        member.client, member.step, member.loss = progress.client[:256], progress.step, progress.loss
        if (every := self.recipe.job.log.every) and progress.step % every == 0:
            where = f"round {assignment.round}, worker {member.name}, client {member.client!r}"
            log.info("%s: step %d, loss %.4f", where, progress.step, progress.loss)

    def _keeps_state(self, assignment: Assignment) -> bool:
        return assignment.kind == pb.Work.TRAIN and self.recipe.keeps_client_state

    def _send_state(self, client: str, delivery: Delivery) -> None:
        self.member.client, self.member.step, self.member.loss = client, 0, None
        path = self.states.newest(client) if self._keeps_state(delivery.assignment) else None
        size = path.stat().st_size if path else 0
        self.member.channel.send(pb.Message(client_state=pb.ClientState(client=client, size=size)))
        if path:
            with path.open("rb") as file:
                self.link.send_file(file, size)
            delivery.bytes_down += tensor_bytes(path)

    def _receive_state(self, state: pb.ClientState, delivery: Delivery) -> None:
        limit = _STATE_FACTOR * payload(delivery.assignment.broadcast.tensors) + _STATE_EXTRA
        if not self._keeps_state(delivery.assignment) or state.client in delivery.states or not 0 < state.size <= limit:
            raise Faulty(f"it sent a state for {state.client!r} that was not due, or is over {limit:,} bytes")
        path = delivery.states[state.client] = self.states.receive(self.link, state.size)
        delivery.bytes_up += tensor_bytes(path)

    def _receive_result(self, result: pb.Result, delivery: Delivery) -> None:
        specs = check_result(result, delivery.assignment, self.recipe)
        done = {report.client for report in result.clients if report.outcome == pb.ClientReport.DONE}
        if self._keeps_state(delivery.assignment) and delivery.states.keys() != done:
            raise Faulty("the states that it sent are not those of the clients that it trained")
        delivery.result, delivery.totals = result, read_totals(result.totals)
        if specs:
            delivery.upload = Staged(self.staging, specs, self.link, delivery.assignment.due)
            delivery.bytes_up += sum(spec.nbytes for spec in specs.values())
