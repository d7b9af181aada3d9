"""A site's half of `server.aggregate: secure`. It keeps what its executor gives, and lets it out only under masks."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import torch

from fedloom.aggregation.masked_noisy_mean import MaskedNoisyMean
from fedloom.aggregation.reducers.secure import SecureMean
from fedloom.aggregation.sums import RunningMean, Weight
from fedloom.aggregation.work import IN_SHARDS, trained_clients
from fedloom.algorithm import replaces
from fedloom.config.job import Job
from fedloom.config.jobfile import flatten
from fedloom.errors import InputError
from fedloom.evaluation.evaluator import TEST_SHARDS
from fedloom.evaluation.metrics import Totals
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Recycler, Tensors, memory_of
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.secure import census
from fedloom.secure.client import Encoder, Input, SecAggClient
from fedloom.secure.figures import Figure, Figures, Misfit, pack
from fedloom.secure.masks import Parts, digest
from fedloom.secure.messages import DELTA, MASKED, Answer
from fedloom.secure.record import Openings, held
from fedloom.secure.tallies import Tallies
from fedloom.secure.totals import CLIENTS, EXAMPLES, WEIGHT, figures_of
from fedloom.secure.values import Values
from fedloom.system.fault_points import fault_point
from fedloom.system.files import write_file
from fedloom.system.keys import key_pem, new_key, read_key
from fedloom.transport.wire import HIDDEN_SIZE, probed
from fedloom.worker.door import Released
from fedloom.worker.executor import Executor
from fedloom.worker.noisy_sum import NoisySum
from fedloom.worker.site_discount import discount_in, discounted
from fedloom.worker.site_feedback import SiteFeedback
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.work import MasterProxy, WorkOutput

#: A site trains so many of its clients as one group, unless the job says otherwise.
_GROUP = 32
_REASONS = {
    pb.ClientReport.NOT_FINITE: census.NOT_FINITE,
    pb.ClientReport.RAISED: census.RAISED,
    pb.ClientReport.EMPTY: census.EMPTY,
}
#: The keys of a job that decide what a site makes of its data, down to the last bit.
_DECIDING = ("seed", "algorithm", "client", "privacy", "server.weighting", "cluster.threads", "cluster.group_size")
_DECIDING_FIGURES = (*_DECIDING, "eval.batch_size", "eval.finetune")

log = logging.getLogger("fedloom")


def client_with_own_key(folder: Path, kind: type[SecAggClient] = SecAggClient) -> SecAggClient:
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
    return kind(key, Openings(folder), advice)


def data_of(program: Program) -> str:
    """Where the site's data lies. A sum on other data may have other sites."""
    places = (place for key in program.task.path_keys for place in _places(program.task.options[key]))
    return json.dumps(sorted(set(places)))


def _places(value: object) -> list[str]:
    """One path and a list of it are the same data."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [place for item in value for place in _places(item)]
    return [] if value is None else [str(value)]


def _bytes_of(tensors: Tensors) -> Parts:
    for name, tensor in sorted(tensors.items()):
        yield f"{name} {tensor.dtype} {list(tensor.shape)}".encode()
        yield memory_of(tensor)


def digest_of(tensors: Tensors) -> bytes:
    return digest(_bytes_of(tensors))


def answer_step(client: SecAggClient, step: bytes) -> Released:
    """Do work of the kind `SUM`. The client holds only what the door has given it, and lets that out under masks."""
    answer, words = client.answer(step)
    upload = {} if words is None else {MASKED: torch.from_numpy(words.view(np.int32))}
    return Released(pb.Result(answer=answer.pack()), Totals(), upload)


@dataclass
class _SiteSum:
    """What all of a site's clients have given for one piece of work."""

    #: Its clients' reports, and the privacy that they have spent.
    result: pb.Result = field(default_factory=pb.Result)
    totals: Totals = field(default_factory=Totals)
    examples: int = 0
    weight: Weight = field(default_factory=Weight)
    tensors: Tensors = field(default_factory=dict)
    #: A hash of what has decided it beside the job, the model and the work.
    circumstances: bytes = b""


class _StatesNoted:
    """It stands for the master, and takes a hash of each stored state that the master has a client start from."""

    def __init__(self, master: MasterProxy, client: SecAggClient) -> None:
        self._master = master
        self._client = client
        self.hashes: dict[str, str] = {}

    def begin(self, client: str) -> Tensors:
        stored = self._master.begin(client)
        if stored:
            self.hashes[client] = self._client.tag_of_content(_bytes_of(stored)).hex()
        return stored

    def store(self, client: str, state: Tensors) -> None:
        self._master.store(client, state)

    def stepped(self, client: LocalClient) -> None:
        self._master.stepped(client)

    def tick(self) -> None:
        self._master.tick()


class SecureSite:
    """It lasts for one connection, so an attempt that a crash has interrupted is never taken up again."""

    def __init__(self, executor: Executor, clients: Sequence[SecAggClient], welcome: pb.Welcome, data: str) -> None:
        """A site has one of `clients`. A worker in its master's own process has several, to play so many sites."""
        self._executor = executor
        self._clients = clients
        self._welcome = welcome
        self._data = data
        self._memory = Recycler()
        self._training_name = _name_of(executor.job, welcome, _DECIDING)
        self._figures_name = _name_of(executor.job, welcome, _DECIDING_FIGURES)
        #: The hash of what never changes in the model, and of that together with the newest version.
        self._base = b""
        self._model = b""

    def hidden_sizes(self) -> list[int]:
        """What the site announces in the place of sizes. It tells only whether two workers have the same key."""
        ids = self._executor.workload.ids
        return [HIDDEN_SIZE + int.from_bytes(self._clients[0].tag(ids[at].encode())[:5]) for at in probed(len(ids))]

    def start(self, tensors_digest: bytes) -> None:
        """With the hash of the tensors that the executor has started from."""
        self._base = digest([tensors_digest, json.dumps(self._executor.fingerprint).encode()])

    def run(self, work: pb.Work, master: MasterProxy) -> Released:
        if work.HasField("broadcast"):
            self._model = b""
        if work.shard >= len(self._clients):
            raise self._clients[0].refusal("the master asks for a part of the site, which gives only its whole sum")
        client = self._clients[work.shard]
        if work.kind == pb.Work.SUM:
            answer = answer_step(client, work.step)
            fault_point("answering a step", step=work.step, clients=self._executor.workload.ids)
            return answer

        client.forget(keep_buffered=work.kind != pb.Work.TRAIN)
        # A client that counted many times would outweigh the other sites. And another order, or clients that the work
        # does not use, would pass the same input off as a new one.
        in_order = all(first < second for first, second in pairwise(work.clients))
        if not in_order or (work.kind in IN_SHARDS and work.clients):
            raise client.refusal("the master must name the clients of a sum in their order, and each once")
        if work.kind != pb.Work.COUNT:
            _check_broadcast(self._executor, client)
        if isinstance(self._reducer, MaskedNoisyMean):
            return self._release_noisy_sum(client, self._reducer, work, master)
        states = _StatesNoted(master, client)
        feedback = self._feedback(work, states)
        total = self._add_up(work, feedback or states)
        width = self._executor.trainer.group_width if work.batched else 0
        circumstances = [states.hashes, feedback.notes_used if feedback else [], width]
        total.circumstances = digest([json.dumps(circumstances, sort_keys=True).encode()])
        if feedback and total.weight.size:
            total.tensors = feedback.finish(work.round, total.tensors, int(total.weight.size))
        output = WorkOutput(total.result, total.totals, total.tensors)
        return self._executor.door.release(work, output, mask=partial(self._hold, client, work, total, feedback))

    def _release_noisy_sum(
        self, client: SecAggClient, reducer: MaskedNoisyMean, work: pb.Work, master: MasterProxy
    ) -> Released:
        try:
            total = NoisySum(reducer, work, client.ledger_folder, client.budget)
        except Misfit as misfit:
            raise client.refusal(str(misfit)) from None
        told = pb.Result(clients=[pb.ClientReport(client=id) for id in work.clients])
        if not total.is_affordable():
            told.budget_spent = True
            return Released(told, Totals(), {})
        total.train(self._executor, master)

        def hold(_: WorkOutput) -> pb.Result:
            # No hash of the sum goes into the site's tag or its record, where a change of it would show without noise.
            member = client.hold(self._input(work, {}, {}, {DELTA: total.encode}))
            told.answer = Answer(member=member).pack()
            return told

        return self._executor.door.release(work, WorkOutput(pb.Result(), Totals(), {}, noisy=True), mask=hold)

    def _pieces(self, work: pb.Work, one_by_one: bool) -> list[pb.Work]:
        piece = partial(pb.Work, kind=work.kind, round=work.round, announce=work.announce, batched=work.batched)
        if work.kind in IN_SHARDS:
            return [piece(shard=shard) for shard in range(TEST_SHARDS)]
        size = 1 if one_by_one else self._executor.plan.batch_size or _GROUP
        return [piece(clients=work.clients[at : at + size]) for at in range(0, len(work.clients), size)]

    def _add_up(self, work: pb.Work, master: MasterProxy) -> _SiteSum:
        format = self._executor.plan.format
        total = _SiteSum()
        uploads = format.uploads(work.round) if work.kind == pb.Work.TRAIN else {}
        tallies = Tallies(uploads, format.layout(), self._executor.broadcast)
        pieces = self._pieces(work, one_by_one=bool(tallies))
        # The executor may give its next upload in the same memory. A site's only one can stay there, unless it
        # has to wait for its round.
        needs_no_copy = len(pieces) == 1 and len(self._clients) == 1 and not self._executor.plan.buffering
        mean = RunningMean(uploads, self._memory) if work.kind == pb.Work.TRAIN else None
        for piece in pieces:
            result, totals, upload, _ = self._executor.run(piece, master)
            total.totals.add(totals)
            total.result.clients.extend(result.clients)
            for name, count in result.counts.items():
                total.result.counts[name] += count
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

    def _hold(
        self, client: SecAggClient, work: pb.Work, total: _SiteSum, feedback: SiteFeedback | None, output: WorkOutput
    ) -> pb.Result:
        """Keep the output ready for the master's steps. The result is the same whatever the site has to add."""
        told = pb.Result()
        if work.kind in (pb.Work.TRAIN, pb.Work.COUNT):
            told.clients.extend(pb.ClientReport(client=id) for id in work.clients)
        if not work.clients and work.kind not in IN_SHARDS:  # it would pass for a site that hides the others
            return told
        totals = _nonempty(output.result) if work.kind == pb.Work.COUNT else output.totals
        figures = self._figures(work, totals, output.result)
        slots = {name: figure.slot for name, figure in figures.items()}
        counted = _census(work, output.result, has_any=bool(total.weight.size or totals.count)).figures()
        if work.kind == pb.Work.TRAIN:
            weight = int(total.weight.size)
            counts = {CLIENTS: len(trained_clients(output.result)), EXAMPLES: total.examples, WEIGHT: weight}
            figures |= {name: Figure("whole", count) for name, count in counts.items()}
            make = partial(self._values(work.round).encoders, figures, weight=weight, memory=self._memory)
            encoders = make(output.upload, census=counted)
            discount = partial(discount_in, self._executor.plan, work.round)
            if self._executor.plan.buffering:
                encoders[DELTA] = discounted(make, output.upload, discount)
            if feedback:
                encoders[DELTA] = feedback.noting_scale(encoders[DELTA], discount)
            told.epsilon = self._coarse_epsilon(work.round, output.result.epsilon)
        else:
            if output.result.epsilon:  # what held-out data has spent on figures with noise
                told.epsilon = self._coarse_epsilon(max(work.round, 1), output.result.epsilon)
            section = pb.Work.Kind.Name(work.kind).lower()
            encoders = {section: partial(pack, figures=figures), census.before(section): partial(pack, figures=counted)}
            if figures and self._executor.plan.skips_errors and work.kind != pb.Work.COUNT:
                slots |= census.SLOTS  # so the master knows that it must open the census first
        held = self._input(work, {**figures, **counted}, output.upload, encoders)
        member = client.hold(replace(held, circumstances=total.circumstances))
        told.answer = Answer(member=member, slots=slots).pack()
        return told

    def _figures(self, work: pb.Work, totals: Totals, result: pb.Result) -> dict[str, Figure]:
        """The master hears their names. So a site whose clients have all failed has zeros under the usual ones."""
        executor = self._executor
        has_failed = any(report.outcome == pb.ClientReport.RAISED for report in result.clients)
        if work.kind == pb.Work.TRAIN:
            has_metrics = not executor.plan.dp_sgd
        elif work.kind == pb.Work.COUNT:
            has_metrics = False
        elif totals.count or has_failed:
            has_metrics = True
        else:  # the site has no such data
            return {}
        padded = Totals.of_nothing(executor.workload.metrics) if has_metrics else Totals()
        padded.add(totals)
        return dict(sorted(figures_of(padded, result.counts).items()))

    def _coarse_epsilon(self, round: int, spent: float) -> float:
        dp_sgd = self._executor.plan.dp_sgd
        return dp_sgd.coarse_epsilon(round, self._executor.workload.sizes, spent) if dp_sgd else 0.0

    @property
    def _reducer(self) -> SecureMean:
        reducer = self._executor.plan.reducer
        assert isinstance(reducer, SecureMean)
        return reducer

    def _values(self, round: int) -> Values:
        broadcast = self._executor.broadcast
        if self._executor.plan.buffering:  # a newer version may take its memory while the update waits
            broadcast = {name: broadcast[name].clone() for name in broadcast.keys() & {"buffers", "counters"}}
        return self._reducer.values(round, broadcast)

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

    def _name_of_work(self, work: pb.Work) -> bytes:
        """A round decides a client's batches. An evaluation has the same result in any round."""
        if work.kind == pb.Work.TRAIN:
            return digest([self._training_name, str(work.round).encode()])
        return digest([self._figures_name, pb.Work.Kind.Name(work.kind).encode()])

    def _input(self, work: pb.Work, figures: Figures, tensors: Tensors, encoders: dict[str, Encoder]) -> Input:
        run = self._welcome.run
        if work.kind == pb.Work.COUNT:  # it comes with no model, and the sites may hold different ones
            model = digest([self._base, run.encode(), str(work.round).encode()])
        else:
            model = self._model_digest()
        numbers = [(name, np.ravel(figure.values).tolist()) for name, figure in sorted(figures.items())]
        content = chain([json.dumps(numbers).encode()], _bytes_of(tensors))
        settings = digest([self._welcome.settings.encode()])
        plan = self._executor.plan
        return Input(
            run,
            work.round,
            work.clients,
            self._data,
            model,
            settings,
            content,
            encoders,
            job=self._name_of_work(work),
            min_sites=plan.min_sites,
            is_buffered=bool(plan.buffering) and work.kind == pb.Work.TRAIN,
        )


def _nonempty(result: pb.Result) -> Totals:
    return Totals(sum(report.examples > 0 for report in result.clients))


def _census(work: pb.Work, result: pb.Result, has_any: bool) -> census.Census:
    """Only the site's own log names the clients that do not count."""
    found = census.Census(sites=int(has_any), out_of_budget=int(result.budget_spent))
    for report in result.clients:
        if report.outcome in _REASONS:
            found.uncounted[_REASONS[report.outcome]] += 1
        if report.outcome in (pb.ClientReport.RAISED, pb.ClientReport.NOT_FINITE):
            why = report.error or "its update is not finite"
            log.warning("round %d leaves out the client %r: %s", work.round, report.client, why)
    return found


def _check_broadcast(executor: Executor, client: SecAggClient) -> None:
    """A tensor that nothing reads would pass the same model off as another."""
    unknown = executor.broadcast.keys() - set(SEGMENTS)
    if unknown and not replaces(executor.plan.algorithm, "broadcast"):
        raise client.refusal(f"the master's model has the tensor {min(unknown)!r:.80}, which the job does not use")


def _name_of(job: Job, welcome: pb.Welcome, keys: Sequence[str]) -> bytes:
    """A hash of the task, and of the settings under these keys. It has no paths, so that replicas agree on it.

    Another sample or another compression must not pass for another job, or the sites would open a sum on it again.
    """
    prefixes = tuple(f"{key}." for key in keys)
    deciding = {key: value for key, value in flatten(job.plain()).items() if f"{key}.".startswith(prefixes)}
    deciding["task"] = json.loads(welcome.settings or "{}").get("task")
    return digest([json.dumps(deciding, sort_keys=True).encode()])
