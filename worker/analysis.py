"""A worker of a job that has an analysis. It prepares its clients once, and adds up their answers to each question."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fedloom.aggregation.analysis_sums import ANALYSIS, Figures, check_shapes
from fedloom.analysis import MAX_QUESTION_BYTES, MAX_VALUES, Analysis, Sums
from fedloom.config.job import Job
from fedloom.config.protections import Protections
from fedloom.errors import InputError, user_code
from fedloom.evaluation.evaluator import shard
from fedloom.evaluation.metrics import Totals
from fedloom.privacy.releases import declare
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.secure.client import Encoder, Input, SecAggClient
from fedloom.secure.figures import pack
from fedloom.secure.masks import digest
from fedloom.secure.messages import MIN_SITES, Answer, Slot
from fedloom.transport.channel import Channel, Faulty
from fedloom.worker.connection import BaseWorker
from fedloom.worker.data_digest import data_digest
from fedloom.worker.door import Door, Released
from fedloom.worker.job import Workload, agreed_job
from fedloom.worker.peers import FirstPeersClient
from fedloom.worker.secure import answer_step, client_with_own_key, data_of
from fedloom.worker.states import home_of_site, site_dir
from fedloom.worker.without_model import serve_without_model
from fedloom.worker.work import WorkOutput


class Reply(NamedTuple):
    """A site's answer as it leaves openly, and what the site adds to each secure sum in its place."""

    content: bytes
    encoders: Mapping[str, Encoder]
    #: Those of the secure sum that the master cannot name by itself.
    slots: Mapping[str, Slot] = {}
    is_noisy: bool = False


class SumLabels(NamedTuple):
    """How a site's record of secure sums knows a reply. It opens its reply to one question with one set of sites."""

    settings: bytes
    job: bytes
    question: bytes
    content: bytes


class PreparedClients:
    """A worker's clients, as the analysis has prepared them."""

    def __init__(self, analysis: Analysis, own: Program, settings: str = "", index: int = 0, run: str = "") -> None:
        """With no `settings` of a master, those of `own` hold."""
        if not settings:
            own = replace(own, overridden=())
            settings = json.dumps(own.job.plain() | {part.section: part.portable() for part in own.components})
        self.analysis = analysis
        self.workload = Workload(own, settings, index, run, analysis)
        self.by_id = {}
        #: Asking the workload again would copy a client's rows.
        self._sizes: dict[str, int] = {}
        for client in self.workload.ids:
            with user_code(f"the analysis's prepare(), on the client {client!r},"):
                self.by_id[client] = analysis.prepare(self._data_of(client))

    def _data_of(self, client: str) -> Any:
        data = self.workload.data(client)
        self._sizes[client] = len(data)
        if self.analysis.takes_data_sets:
            return [part for part in (data, self.workload.validation_data(client)) if part is not None]
        return self.workload.task._for_analysis(data)

    def count_examples(self) -> int:
        return sum(map(self._examples_of, self.by_id))

    def _examples_of(self, client: str) -> int:
        with user_code("the analysis's examples()"):
            count = self.analysis.examples(self.by_id[client])
        return int(self.used(client).sum()) if count is None else count

    def used(self, client: str) -> np.ndarray:
        """Whether each of the client's examples is in the sums."""
        used = np.ones(self._sizes[client], bool)
        with user_code("the analysis's left_out()"):
            used[self.analysis.left_out(self.by_id[client])] = False
        return used

    def sums(self, clients: Sequence[str], question: Mapping[str, Any]) -> Sums:
        total: Sums = {}
        for client in clients:
            with user_code(f"the analysis's sums(), on the client {client!r},"):
                given = self.analysis.sums(self.by_id[client], **question)
                if not isinstance(given, Mapping):
                    raise InputError("the analysis's sums() must give a mapping of names to numbers or arrays.")
                parts = {str(name): np.asarray(part).astype(np.float64) for name, part in given.items()}
            for name, part in parts.items():
                check_shapes(name, [part, total.get(name, part)])
                with np.errstate(invalid="ignore", over="ignore"):  # the master is told by a NaN
                    total[name] = np.asarray(total[name] + part) if name in total else part
        if sum(part.size for name, part in total.items() if not name.startswith("_")) > MAX_VALUES:
            raise InputError(f"the analysis's sums() gives over {MAX_VALUES:,} numbers. Ask for them in several sums.")
        return total


class AnalysisSite:
    """A worker's site outside a federation. It has no policy, and a federation's site overrides all of this."""

    min_examples = 1

    def __init__(self, index: int = 0, keeps_errors: bool = False) -> None:
        """With `keeps_errors`, the master is another party."""
        self.index = index
        self.keeps_errors = keeps_errors

    def prepare(self, own: Program, welcome: pb.Welcome) -> PreparedClients:
        assert own.analysis is not None
        return PreparedClients(own.analysis.build(), own, welcome.settings, self.index, welcome.run)

    def reply(self, clients: PreparedClients, ids: Sequence[str], work: pb.Work) -> Reply:
        """For the clients with these ids."""
        if work.kind != pb.Work.STATS or work.clients or not 0 < work.round <= clients.analysis.max_sums:
            raise Faulty("the master asks for work that the analysis does not have")
        sums = clients.sums(ids, _question_in(work))
        self.check_sums(clients.analysis, work, sums)
        figures = Figures({name: part for name, part in sums.items() if not name.startswith("_")}, self.min_examples)
        masked = figures.for_masks()
        slots = {name: figure.slot for name, figure in masked.items()}
        return Reply(figures.pack().encode(), {ANALYSIS: partial(pack, figures=masked)}, slots)

    def labels(self, settings: str, work: pb.Work, reply: Reply) -> SumLabels:
        agreed = json.loads(settings)
        deciding = [agreed[key] for key in ("seed", "task", "analysis")]
        job = digest([json.dumps(deciding, sort_keys=True).encode()])
        question = json.dumps(_question_in(work), sort_keys=True).encode()
        return SumLabels(digest([settings.encode()]), job, digest([job, question]), reply.content)

    def check_sums(self, analysis: Analysis, work: pb.Work, sums: Sums) -> None:
        """Raise if this answer must not leave."""

    def door(self, job: Job) -> Door:
        return Door(declare(job))

    def announced(self, own: Program, workload: Workload, channel: Channel) -> tuple[list[str], list[str]]:
        """The clients' ids, and the digest by which the master tells replicas from namesakes."""
        return workload.ids, data_digest(own, workload, workload.run, self.index) if channel.peer_host else []

    def maskers(self, own: Program, workload: Workload, channel: Channel) -> list[SecAggClient]:
        """A worker in its master's own process has several, to play so many sites."""
        if channel.peer_host:
            home = home_of_site(site_dir(own.job, self.index), workload.ids[0])
            return [client_with_own_key(home / "sums", FirstPeersClient if self.keeps_errors else SecAggClient)]
        if len(workload.ids) < MIN_SITES:
            raise InputError(f"a secure sum needs {MIN_SITES} clients, and the task has {len(workload.ids)}.")
        self._rehearsal = tempfile.TemporaryDirectory(prefix="fedloom-sums-")  # it hides nothing, so it keeps no record
        return [client_with_own_key(Path(self._rehearsal.name, str(index))) for index in range(MIN_SITES)]


class Answers:
    """It lasts for one connection."""

    def __init__(
        self, own: Program, clients: PreparedClients, site: AnalysisSite, maskers: list[SecAggClient], settings: str
    ) -> None:
        self._clients = clients
        self._site = site
        self._maskers = maskers
        self._door = site.door(clients.workload.job)
        self._data = data_of(own)
        self._settings = settings

    def run(self, work: pb.Work) -> Released:
        shards = max(1, len(self._maskers))
        if work.shard >= shards:
            raise Faulty("the master asks for a part of the site, which gives only its whole sum")
        if work.kind == pb.Work.SUM and self._maskers:
            return answer_step(self._maskers[work.shard], work.step)

        reply = self._site.reply(self._clients, shard(self._clients.workload.ids, work.shard, shards), work)
        output = WorkOutput(pb.Result(figures=reply.content), Totals(), {}, noisy=reply.is_noisy)
        return self._door.release(work, output, partial(self._hold, work, reply) if self._maskers else None)

    def _hold(self, work: pb.Work, reply: Reply, _: WorkOutput) -> pb.Result:
        labels = self._site.labels(self._settings, work, reply)
        held = Input(
            run=self._clients.workload.run,
            round=work.round,
            cohort=(),
            data=self._data,
            model=labels.question,
            settings=labels.settings,
            content=[labels.content],
            encoders=reply.encoders,
            job=labels.job,
        )
        return pb.Result(answer=Answer(member=self._maskers[work.shard].hold(held), slots=dict(reply.slots)).pack())


def _question_in(work: pb.Work) -> dict[str, Any]:
    try:
        question = json.loads(work.step) if len(work.step) <= MAX_QUESTION_BYTES else None
    except (ValueError, RecursionError):
        question = None
    if not isinstance(question, dict):
        raise Faulty("the master's question makes no sense")
    return question


class AnalysisWorker(BaseWorker):
    def __init__(
        self, program: Program, site: AnalysisSite, name: str | None = None, on_join: Callable[[], None] = lambda: None
    ) -> None:
        super().__init__(program, name)
        self._site = site
        self._on_join = on_join
        self._clients: PreparedClients | None = None

    def _serve(self, channel: Channel, welcome: pb.Welcome) -> NoReturn:
        own = self._program
        site = self._site
        if self._clients is None or welcome != self._welcome:
            self._clients = None  # frees the old rows first
            self._clients = self._open(welcome)
            self._welcome = welcome
        workload = self._clients.workload
        maskers = site.maskers(own, workload, channel) if Protections.of(workload.job).masks else []
        if len(maskers) == 1 and not self._clients.count_examples():
            raise InputError("the site has no row that the analysis can use, so it would hide no other in a sum.")
        answers = Answers(own, self._clients, site, maskers, welcome.settings)
        ids, digests = site.announced(own, workload, channel)
        ready = pb.Ready(task=json.dumps(own.task.portable()), code=own.code_digests(), data_digest=digests)
        serve_without_model(channel, ids, ready, answers.run, self._on_join)

    def _open(self, welcome: pb.Welcome) -> PreparedClients:
        own = self._program
        self._discreet = False  # a refusal of the settings quotes no data
        if json.loads(welcome.settings).get("analysis") != (own.analysis and own.analysis.portable()):
            raise InputError("this worker's job has another 'analysis' than the master's. Set the same on both.")
        self._discreet = self._site.keeps_errors and Protections.of(agreed_job(own, welcome.settings)).masks
        return self._site.prepare(own, welcome)
