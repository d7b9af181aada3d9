"""A site's half of `server.aggregate: secure`. It keeps what its executor gives, and lets it out only under masks."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch

from fedloom.aggregation.reducers.secure import SecureMean
from fedloom.aggregation.sums import RunningMean, Weight
from fedloom.aggregation.work import trained_clients
from fedloom.errors import InputError
from fedloom.evaluation.evaluator import TEST_SHARDS
from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import Recycler, Tensors, memory_of
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.secure.client import Encoder, Input, SecAggClient
from fedloom.secure.figures import Figure, Figures, pack
from fedloom.secure.masks import Parts, digest
from fedloom.secure.messages import MASKED, Answer
from fedloom.secure.record import Openings, held
from fedloom.secure.tallies import Tallies
from fedloom.secure.totals import EXAMPLES, WEIGHT, figures_of
from fedloom.secure.values import DELTA, Values
from fedloom.system.fault_points import fault_point
from fedloom.system.files import write_file
from fedloom.system.keys import key_pem, new_key, read_key
from fedloom.transport.wire import HIDDEN_SIZE, probed
from fedloom.worker.executor import Executor
from fedloom.worker.site_feedback import SiteFeedback
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.work import MasterProxy, WorkOutput

#: A site trains so many of its clients as one group, unless the job says otherwise.
_GROUP = 32

log = logging.getLogger("fedloom")


def client_with_own_key(folder: Path) -> SecAggClient:
    """Outside a federation, a site makes itself a key for which nobody vouches. Its replicas share it."""
    path = folder / "identity.key"
    with held(folder):
        if not path.exists():
            write_file(path, [key_pem(new_key())], mode=0o600)
        try:
            key = read_key(path.read_bytes())
        except ValueError:
            raise InputError(f"{path} is damaged. Restore it, or delete it and begin a new run.") from None
    advice = "Choose another seed or, to allow this one sum, delete {record} and its like at the other sites."
    return SecAggClient(key, Openings(folder), advice)


def data_of(program: Program) -> str:
    """Where the site's data lies. A sum on other data may have other sites."""
    return json.dumps(sorted({str(program.task.options[key]) for key in program.task.path_keys} - {"None"}))


def _bytes_of(tensors: Tensors) -> Parts:
    for name, tensor in sorted(tensors.items()):
        yield f"{name} {tensor.dtype} {list(tensor.shape)}".encode()
        yield memory_of(tensor)


def digest_of(tensors: Tensors) -> bytes:
    return digest(_bytes_of(tensors))


def answer_step(client: SecAggClient, step: bytes) -> WorkOutput:
    """Do work of the kind `SUM`."""
    answer, words = client.answer(step)
    upload = {} if words is None else {MASKED: torch.from_numpy(words.view(np.int32))}
    return WorkOutput(pb.Result(answer=answer.pack()), Totals(), upload)


def log_step(client: LocalClient, every: int | None) -> None:
    """For a site that keeps its losses to itself."""
    if every and client.steps % every == 0:
        loss = client.totals().values({}).get("loss", float("nan"))
        log.info("round %d, client %r: step %d, loss %.4f", client.round, client.id, client.steps, loss)


class _WithoutProgress:
    """The master, without the reports of progress that hold a client's loss."""

    def __init__(self, master: MasterProxy, every: int | None) -> None:
        self.begin = master.begin
        self.store = master.store
        self.tick = master.tick
        self._every = every

    def stepped(self, client: LocalClient) -> None:
        self.tick()
        log_step(client, self._every)


@dataclass
class _SiteSum:
    """What all of a site's clients have given for one piece of work."""

    #: All that the master hears in the open: which of the clients count.
    result: pb.Result = field(default_factory=pb.Result)
    totals: Totals = field(default_factory=Totals)
    counts: Counter[str] = field(default_factory=Counter)
    examples: int = 0
    weight: Weight = field(default_factory=Weight)
    tensors: Tensors = field(default_factory=dict)


class SecureSite:
    """It lasts for one connection, so an attempt that a crash has interrupted is never taken up again."""

    def __init__(self, executor: Executor, clients: Sequence[SecAggClient], welcome: pb.Welcome, data: str) -> None:
        """A site has one of `clients`. A worker in its master's own process has several, to play so many sites."""
        self._executor = executor
        self._clients = clients
        self._welcome = welcome
        self._data = data
        self._memory = Recycler()
        #: The hash of what never changes in the model, and of that together with the newest version.
        self._base = b""
        self._model = b""

    def hidden_sizes(self) -> list[int]:
        """The master can still tell replicas from namesakes, and an empty client from one that is not."""
        workload = self._executor.workload
        sizes = []
        for at, size in zip(probed(len(workload.ids)), workload.sizes, strict=True):
            tag = self._clients[0].tag(workload.ids[at].encode(), str(size).encode())
            sizes.append(HIDDEN_SIZE + int.from_bytes(tag[:5]) if size > 0 else size)
        return sizes

    def start(self, tensors_digest: bytes) -> None:
        """With the hash of the tensors that the executor has started from."""
        self._base = digest([tensors_digest, json.dumps(self._executor.fingerprint).encode()])

    def run(self, work: pb.Work, master: MasterProxy) -> WorkOutput:
        if work.HasField("broadcast"):
            self._model = b""
        if work.shard >= len(self._clients):
            raise self._clients[0].refusal("the master asks for a part of the site, which gives only its whole sum")
        client = self._clients[work.shard]
        if work.kind == pb.Work.SUM:
            output = answer_step(client, work.step)
            fault_point("answering a step", step=work.step, clients=self._executor.workload.ids)
            return output

        client.forget()
        # A client that counted many times would outweigh the other sites. And another order, or clients that the work
        # does not use, would pass the same input off as a new one.
        in_order = all(first < second for first, second in pairwise(work.clients))
        if not in_order or (work.kind == pb.Work.TEST and work.clients):
            raise client.refusal("the master must name the clients of a sum in their order, and each once")
        master = _WithoutProgress(master, self._executor.job.log.every)
        feedback = self._feedback(work, master)
        total = self._add_up(work, feedback or master)
        self._hold(client, work, total, feedback)
        return WorkOutput(total.result, Totals(), {})

    def _pieces(self, work: pb.Work, one_by_one: bool) -> list[pb.Work]:
        piece = partial(pb.Work, kind=work.kind, round=work.round, announce=work.announce)
        if work.kind == pb.Work.TEST:
            return [piece(shard=shard) for shard in range(TEST_SHARDS)]
        size = 1 if one_by_one else self._executor.plan.batch_size or _GROUP
        return [piece(clients=work.clients[at : at + size]) for at in range(0, len(work.clients), size)]

    def _add_up(self, work: pb.Work, master: MasterProxy) -> _SiteSum:
        format = self._executor.plan.format
        total = _SiteSum()
        uploads = format.uploads(work.round) if work.kind == pb.Work.TRAIN else {}
        tallies = Tallies(uploads, format.layout(), self._executor.broadcast)
        pieces = self._pieces(work, one_by_one=bool(tallies))
        # The executor may give its next upload in the same memory. A site's only one can stay there.
        needs_no_copy = len(pieces) == 1 and len(self._clients) == 1
        mean = RunningMean(uploads, self._memory) if work.kind == pb.Work.TRAIN else None
        for piece in pieces:
            result, totals, upload = self._executor.run(piece, master)
            total.totals.add(totals)
            total.counts.update(result.counts)
            _copy_open_part(result, total.result, work.kind)
            if mean is None:
                continue
            clients = trained_clients(result)
            weight = format.group_weight(clients)
            total.examples += sum(client.examples for client in clients)
            total.weight += weight
            if clients and not needs_no_copy:
                mean.add(upload, weight)
                tallies.add(upload)
                tallies.write(mean.tensors)
            total.tensors = upload if needs_no_copy else mean.tensors
        return total

    def _hold(self, client: SecAggClient, work: pb.Work, total: _SiteSum, feedback: SiteFeedback | None) -> None:
        """If the site has anything to add, keep it ready for the master's steps, and say so in the result."""
        figures = figures_of(total.totals, total.counts)
        metric_slots = {name: figure.slot for name, figure in figures.items()}
        if weight := int(total.weight.size):
            figures |= {EXAMPLES: Figure("whole", total.examples), WEIGHT: Figure("whole", weight)}
            if feedback:
                total.tensors = feedback.finish(work.round, total.tensors, weight)
            encoders = self._values(work.round).encoders(figures, total.tensors, weight, self._memory)
            if feedback:
                encoders[DELTA] = feedback.noting_scale(encoders[DELTA])
        elif total.totals.count:
            encoders = {pb.Work.Kind.Name(work.kind).lower(): partial(pack, figures=figures)}
        else:
            return
        member = client.hold(self._input(work, figures, total.tensors, encoders))
        total.result.answer = Answer(member=member, slots=metric_slots).pack()

    @property
    def _reducer(self) -> SecureMean:
        reducer = self._executor.plan.reducer
        assert isinstance(reducer, SecureMean)
        return reducer

    def _values(self, round: int) -> Values:
        return self._reducer.values(round, self._executor.broadcast)

    def _feedback(self, work: pb.Work, master: MasterProxy) -> SiteFeedback | None:
        if work.kind != pb.Work.TRAIN or not self._reducer.feeds_back:
            return None
        name = digest([self._model_digest(), *(part.encode() for part in (self._welcome.run, *work.clients))])
        return SiteFeedback(
            master, self._values, self._clients[0].folder / "scales", work.round.to_bytes(4) + name[:12]
        )

    def _model_digest(self) -> bytes:
        self._model = self._model or digest([self._base, digest_of(self._executor.broadcast)])
        return self._model

    def _input(self, work: pb.Work, figures: Figures, tensors: Tensors, encoders: dict[str, Encoder]) -> Input:
        model = self._model_digest()
        numbers = [(name, np.ravel(figure.values).tolist()) for name, figure in sorted(figures.items())]
        content = chain([json.dumps(numbers).encode()], _bytes_of(tensors))
        settings = digest([self._welcome.settings.encode()])
        return Input(self._welcome.run, work.round, work.clients, self._data, model, settings, content, encoders)


def _copy_open_part(result: pb.Result, told: pb.Result, kind: int) -> None:
    """Each client's outcome, whether it has any examples if that was asked, and the privacy that was spent."""
    told.epsilon = max(told.epsilon, result.epsilon)
    told.budget_spent |= result.budget_spent
    for report in result.clients:
        has_examples = min(report.examples, 1) if kind == pb.Work.COUNT else 0
        told.clients.add(client=report.client, outcome=report.outcome, error=report.error, examples=has_examples)
