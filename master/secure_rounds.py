"""Synchronous rounds in which the master sees only sums. Each site gets one piece of work, and keeps what it gives."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from fedloom.aggregation.secure import KEY
from fedloom.algorithm import ClientResult, Server, Updates, replaces
from fedloom.errors import FedloomError, InputError
from fedloom.evaluation.evaluator import Scores
from fedloom.evaluation.history import Line
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.evaluation import SECTIONS, Evaluation
from fedloom.master.halt import Halt
from fedloom.master.rounds import Rounds
from fedloom.master.secure_sums import Gathering
from fedloom.master.store.run import Run
from fedloom.master.store.sites import Site
from fedloom.master.tally import Tally
from fedloom.master.work import Request, Work
from fedloom.model.seeding import derive, sample
from fedloom.model.tensors import is_finite
from fedloom.protos import control_pb2 as pb
from fedloom.secure.figures import Opened
from fedloom.secure.messages import MIN_SITES, Slot
from fedloom.secure.totals import EXAMPLES, WEIGHT, read_totals
from fedloom.secure.values import DELTA, SCALE, Values
from fedloom.system.text import some_of

_TOO_FEW = "too few sites"

log = logging.getLogger("fedloom")


def _need_sites(count: int, round: int) -> None:
    if count >= MIN_SITES:
        return
    cure = f"Let another site join, or keep the model so far with rounds={round - 1}."
    if round <= 1:
        cure = (
            "Workers that hold the same clients are one site. Let another site join or, to rehearse, give each worker "
            "its own data with {worker} in a key of the task."
        )
    raise InputError(f"{KEY} needs at least {MIN_SITES} sites, and the run has {count}. {cure}")


def spanning(chosen: Mapping[Site, Sequence[str]], seed: int) -> dict[Site, Sequence[str]]:
    """A sample of clients that has too few sites gives up clients of its largest site for those of others."""
    found = {site: clients for site, clients in chosen.items() if clients}
    if (count := sum(map(len, found.values()))) < MIN_SITES:
        raise InputError(f"{KEY} needs {MIN_SITES} clients in a sum, and a round has {count}. Raise clients_per_round.")
    while len(found) < MIN_SITES:
        draw, largest = derive(seed, len(found)), max(found, key=lambda site: len(found[site]))
        others = {site.ids[0]: site for site in chosen if site not in found}
        other = others[sample(list(others), 1, derive(draw, "site"))[0]]
        found[largest] = sample(found[largest], len(found[largest]) - 1, draw)
        found[other] = sample(other.ids, 1, draw)
    return {site: found[site] for site in chosen if site in found}


class _Hidden(ClientResult):
    """The master knows that this client counts, and nothing else of it."""

    def __init__(self, id: str) -> None:
        self.id, self.tensors = id, {}

    def __getattribute__(self, name: str) -> Any:
        if name in ("examples", "steps", "metrics", "score", "weight"):
            raise InputError(f"the algorithm reads a client's {name}, which {KEY} hides. Upload it to a mean or a sum.")
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"ClientResult(id={self.id!r})"


class _Total(NamedTuple):
    updates: Updates | None

    def finish(self, server: Server) -> Updates | None:
        return self.updates


class _SecureEvaluation(Evaluation):
    def _shards(self) -> range:
        return range(1)  # a site adds up all of them

    def _groups(self, chosen: Mapping[Site, Sequence[str]], overdue: Mapping[str, int]) -> list[tuple[Site, Any]]:
        if len(chosen) < MIN_SITES and self._round:  # A run that has lost a site can still end, without the figures.
            return [(site, clients) for site, clients in chosen.items() if clients]
        _need_sites(len(chosen), self._round)
        return list(spanning(chosen, derive(self._run.job.seed, "eval")).items())

    def _collect(self, dispatcher: Dispatcher, request: Request) -> list[Work]:
        missing = []
        for kind in dict.fromkeys(work.kind for work in request.work):
            work = [piece for piece in request.work if piece.kind == kind]
            missing += self._sum(dispatcher, Request(work, request.timeout, obsolete=request.obsolete), SECTIONS[kind])
        return missing

    def _sum(self, dispatcher: Dispatcher, request: Request, section: str) -> list[Work]:
        for work in request.work:
            work.expects = {}
        sites = Gathering(self._run, dispatcher, request)
        opened = sites.add_up(lambda: sites.open(section, {}))
        for result in sites.results:
            self._add(result)  # for the clients that have raised
        if opened:
            self._scores[section] = Scores(read_totals(opened)[0])
            return [work for work in sites.missing if work.site.digest not in sites.recalled]
        has_lost_sites = self._round and len(self._run.roster.sites(self._round)) < MIN_SITES
        if sites.members and not (sites.missing or self._unscored[section] or has_lost_sites):
            raise InputError(
                f"{KEY} needs {MIN_SITES} sites in a sum, but only {len(sites.members)} have data for the {section} "
                "figures. Give more of them such data, or set eval.every: 0."
            )
        for work in (work for work in request.work if work.site.digest in sites.members):
            log.warning(
                "round %d has too few sites for the %s figures of %s", work.round, section, some_of(work.owners)
            )
            self._unscored[section] |= dict.fromkeys(work.owners, _TOO_FEW)
        return sites.missing


class SecureRounds(Rounds):
    _evaluation = _SecureEvaluation

    def __init__(self, run: Run, dispatcher: Dispatcher, halt: Halt, on_line: Callable[[Line], None]) -> None:
        if run.job.cluster.workers < MIN_SITES and not run.progress.round:
            raise InputError(
                f"{KEY} needs at least {MIN_SITES} sites, but cluster.workers is {run.job.cluster.workers}. Set it to "
                "the number of sites, and give each its own data."
            )
        super().__init__(run, dispatcher, halt, on_line)
        run.checkpoints.each_round = True

    def _cut(self, round: int, repeats: Counter[str]) -> list[Work]:
        if repeated := [client for client, times in repeats.items() if times > 1]:
            raise InputError(f"with {KEY}, a client counts once, but the algorithm's select() repeats {repeated[0]!r}.")
        chosen = self._run.roster.by_site(sorted(repeats), round)
        _need_sites(len(chosen), round)
        cohorts = spanning(chosen, derive(self._job.seed, "cohort", round))
        if replaces(self._pipeline.algorithm, "select") and cohorts != {
            site: clients for site, clients in chosen.items() if clients
        }:
            raise InputError(f"with {KEY}, the algorithm's select() must choose clients of at least {MIN_SITES} sites.")
        stateful = self._pipeline.keeps_client_state
        return [
            Work(pb.Work.TRAIN, round, site, self.version, clients, stateful=stateful, expects={})
            for site, clients in cohorts.items()
        ]

    def _train_round(self, round: int, request: Request, repeats: Counter[str], lap: object) -> None:
        run, pipeline, tally = self._run, self._pipeline, Tally(self._job, round, self._known_empty)
        values = Values(pipeline.uploads(round), pipeline.algorithm.layout, self.version.tensors)
        sites = Gathering(run, self._dispatcher, request)

        def sums() -> Opened:
            if tally.has_too_few(len(repeats), sites.missing):  # so that nothing is opened for a round that fails
                tally.close(len(repeats), sites.missing)
            scales = values.scales(sites.open(SCALE, values.scale_slots))
            slots = values.slots | dict.fromkeys((EXAMPLES, WEIGHT), Slot(format="whole"))
            return sites.open(DELTA, slots, values.count, scale=scales)

        opened = sites.add_up(sums)
        done, states = [], dict[str, Path]()
        for result in sites.results:
            own = [report.client for report in result.message.clients if report.outcome == pb.ClientReport.DONE]
            counted = [ClientResult(client, 0, 0) for client in own if opened]
            tally.add(result, counted, pipeline)
            done += own
            states |= result.states
        tally.close(len(repeats), sites.missing)
        if opened:
            tally.add_sums(*read_totals(opened), opened.wholes(EXAMPLES)[0])
            updates = self._updates(opened, values, done)
        else:
            self._go_without_a_sum(round, sites, done)
            tally.leave_out(done, _TOO_FEW)
            for path in states.values():
                path.unlink()
            updates, states = None, {}
        del opened
        tally.refuse_futility(self._progress, len(self._server.clients), pipeline.private)
        self._step_and_commit(round, _Total(updates), tally.line(run.metrics, sum(self.version.sent)), states)
        run.checkpoint(self._dispatcher.gone)

    def _updates(self, opened: Opened, values: Values, clients: Sequence[str]) -> Updates:
        tensors = values.decode(opened, opened.wholes(WEIGHT)[0], self._pipeline.aggregator.memory)
        if not all(map(is_finite, tensors.values())):
            raise FedloomError(f"the sum of round {opened.terms.round} is not finite. Lower the learning rate.")
        return Updates([_Hidden(client) for client in clients], tensors)

    def _go_without_a_sum(self, round: int, sites: Gathering, done: Sequence[str]) -> None:
        """Raises, unless a later round may do better."""
        problem = f"round {round} has {len(sites.members)} sites with an update, and {KEY} needs {MIN_SITES}"
        if sites.missing:
            absent = some_of([client for work in sites.missing for client in work.clients])
            self._fail(f"{problem}. Missing: {absent}. Bring them back or raise round.timeout")
        everyone = sum(len(result.work.clients) for result in sites.results) == len(self._server.clients)
        if done and (everyone or (round == self._job.rounds and not self._progress.trained)):
            self._fail(f"{problem}. The log names the clients that were left out. Mend that, or let another site join")
        if done:
            log.warning("%s", problem)

    def _fail(self, text: str) -> NoReturn:
        raise FedloomError(f"{text}, then run the job again to resume.")
