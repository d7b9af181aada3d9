"""A worker under secure aggregation. It keeps what its executor gives, and lets it out only under masks."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch

from fedloom.aggregation.mean import Fold, Weight
from fedloom.algorithm import ClientResult
from fedloom.errors import InputError
from fedloom.evaluation.evaluator import TEST_SHARDS
from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import Recycler, Tensors, memory_of
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.secure.figures import Figure, Figures, Misfit, pack
from fedloom.secure.masks import Parts, digest
from fedloom.secure.messages import MASKED, Answer, Terms
from fedloom.secure.party import Encoder, Input, Party
from fedloom.secure.record import Openings, held
from fedloom.secure.totals import EXAMPLES, WEIGHT, figures_of
from fedloom.secure.values import DELTA, SCALE, Values
from fedloom.system.fault_points import fault_point
from fedloom.system.files import write_file
from fedloom.system.keys import key_pem, new_key, read_key
from fedloom.transport.wire import HIDDEN_SIZE, probed
from fedloom.worker.executor import Executor
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.work import MasterProxy, WorkOutput

#: A site trains so many of its clients as one group, unless the job says otherwise.
_GROUP = 32
_Report = pb.ClientReport

log = logging.getLogger("fedloom")


def rehearsing_party(folder: Path) -> Party:
    """Outside a federation, a site makes itself a key for which nobody vouches. Its replicas share it."""
    path, openings = folder / "identity.key", Openings(folder)
    with held(folder):
        if not path.exists():
            write_file(path, [key_pem(new_key())], mode=0o600)
        try:
            key = read_key(path.read_bytes())
        except ValueError:
            raise InputError(f"{path} is damaged. Restore it, or delete it and begin a new run.") from None
    advice = "Choose another seed or, to allow this one sum, delete {record} and its like at the other sites."
    return Party(key, openings, advice)


def data_of(program: Program) -> str:
    """Where the site's data lies. A sum on other data may have other sites."""
    return json.dumps(sorted({str(program.task.options[key]) for key in program.task.path_keys} - {"None"}))


def _bytes_of(tensors: Tensors) -> Parts:
    for name, tensor in sorted(tensors.items()):
        yield f"{name} {tensor.dtype} {list(tensor.shape)}".encode()
        yield memory_of(tensor)


def digest_of(tensors: Tensors) -> bytes:
    return digest(_bytes_of(tensors))


def log_step(client: LocalClient, every: int | None) -> None:
    """For a site that keeps its losses to itself."""
    if every and client.steps % every == 0:
        loss = client.totals().values({}).get("loss", float("nan"))
        log.info("round %d, client %r: step %d, loss %.4f", client.round, client.id, client.steps, loss)


class _Silent:
    """The connection, without the reports of progress that hold a client's loss."""

    def __init__(self, master: MasterProxy, every: int | None) -> None:
        self.begin, self.store, self.tick, self._every = master.begin, master.store, master.tick, every

    def stepped(self, client: LocalClient) -> None:
        self.tick()
        log_step(client, self._every)


class SecureWork:
    """It lasts for one connection, so an attempt that a crash has interrupted is never taken up again."""

    def __init__(self, executor: Executor, party: Party, welcome: pb.Welcome, data: str) -> None:
        self._executor, self._party, self._welcome, self._memory = executor, party, welcome, Recycler()
        self._data = data
        #: The hash of what never changes in the model, and of the newest version with it.
        self._base, self._model = b"", b""

    def hidden_sizes(self) -> list[int]:
        """The master can still tell replicas from namesakes, and an empty client from one that is not."""
        served = self._executor.workload
        named = zip((served.ids[at] for at in probed(len(served.ids))), served.sizes, strict=True)
        tags = ((size, self._party.tag(client.encode(), str(size).encode())) for client, size in named)
        return [HIDDEN_SIZE + int.from_bytes(tag[:5]) if size > 0 else size for size, tag in tags]

    def start(self, tensors_digest: bytes) -> None:
        """With the hash of the tensors that the executor has started from."""
        self._base = digest([tensors_digest, json.dumps(self._executor.fingerprint).encode()])

    def run(self, work: pb.Work, master: MasterProxy) -> WorkOutput:
        if work.HasField("broadcast"):
            self._model = b""
        if work.kind == pb.Work.SUM:
            answer, words = self._party.answer(work.step)
            fault_point("answering a step", step=work.step, clients=self._executor.workload.ids)
            upload = {} if words is None else {MASKED: torch.from_numpy(words.view(np.int32))}
            return WorkOutput(pb.Result(answer=answer.pack()), Totals(), upload)
        self._party.forget()
        self._check_clients(work)
        return WorkOutput(self._work(work, _Silent(master, self._executor.job.log.every)), Totals(), {})

    def _check_clients(self, work: pb.Work) -> None:
        """Before the work is cut into groups. A client that counted many times would outweigh the other sites.

        Another order, or clients that the work does not use, would pass the same input off as a new one.
        """
        in_order = all(first < second for first, second in pairwise(work.clients))
        if not in_order or (work.kind == pb.Work.TEST and work.clients):
            raise self._party.refusal("the master must name the clients of a sum in their order, and each once")

    def _parts(self, work: pb.Work) -> Iterator[pb.Work]:
        part = partial(pb.Work, kind=work.kind, round=work.round, announce=work.announce)
        if work.kind == pb.Work.TEST:
            return (part(shard=shard) for shard in range(TEST_SHARDS))
        size = self._executor.plan.group_size or _GROUP
        return (part(clients=work.clients[at : at + size]) for at in range(0, len(work.clients), size))

    def _work(self, work: pb.Work, master: MasterProxy) -> pb.Result:
        """Add up the site's clients. The result says only which of them count."""
        executor, training = self._executor, work.kind == pb.Work.TRAIN
        told, totals, counts, examples, weight = pb.Result(), Totals(), Counter[str](), 0, Weight()
        parts, tensors = list(self._parts(work)), Tensors()
        fold = Fold(executor.plan.uploads(work.round), self._memory) if training and len(parts) > 1 else None
        for part in parts:
            result, own, tensors = executor.run(part, master)
            totals.add(own)
            counts.update(result.counts)
            told.epsilon = max(told.epsilon, result.epsilon)
            told.budget_spent |= result.budget_spent
            for report in result.clients:
                present = min(report.examples, 1) if work.kind == pb.Work.COUNT else 0
                told.clients.add(client=report.client, outcome=report.outcome, error=report.error, examples=present)
            done = [ClientResult(r.client, r.examples, r.steps) for r in result.clients if r.outcome == _Report.DONE]
            group = executor.plan.group_weight(done if training else ())
            examples, weight = examples + sum(client.examples for client in done), weight + group
            if fold and tensors:
                fold.add(tensors, group)
        figures, tensors = figures_of(totals, counts), fold.tensors if fold else tensors
        slots = {name: figure.slot for name, figure in figures.items()}
        if weight.size:
            figures |= {EXAMPLES: Figure("whole", examples), WEIGHT: Figure("whole", int(weight.size))}
            encoders = self._encoders(work.round, figures, tensors, int(weight.size))
        elif totals.count:
            encoders = {pb.Work.Kind.Name(work.kind).lower(): partial(pack, figures=figures)}
        else:
            return told
        told.answer = Answer(member=self._party.hold(self._input(work, figures, tensors, encoders)), slots=slots).pack()
        return told

    def _encoders(self, round: int, figures: Figures, tensors: Tensors, weight: int) -> dict[str, Encoder]:
        executor = self._executor
        values = Values(executor.plan.uploads(round), executor.model.layout, executor.broadcast)
        bounds = values.bounds(tensors, weight)

        def delta(terms: Terms) -> np.ndarray:
            if any(terms.slots.get(name) != slot for name, slot in values.slots.items()):
                raise Misfit("the master's terms are not for this model")
            words = pack(terms, {**figures, **values.figures(tensors, weight)}, values.count)
            values.encode(terms, tensors, weight, bounds, words)
            return words

        return {SCALE: partial(pack, figures={SCALE: Figure("exact", bounds)}), DELTA: delta}

    def _input(self, work: pb.Work, figures: Figures, tensors: Tensors, encoders: dict[str, Encoder]) -> Input:
        executor, welcome = self._executor, self._welcome
        self._model = self._model or digest([self._base, digest_of(executor.broadcast)])
        numbers: Sequence[object] = [(name, np.ravel(one.values).tolist()) for name, one in sorted(figures.items())]
        content = chain([json.dumps(numbers).encode()], _bytes_of(tensors))
        settings = digest([welcome.settings.encode()])
        return Input(welcome.run, work.round, work.clients, self._data, self._model, settings, content, encoders)
