"""`server.aggregate: secure`: the weighted mean, of which the master sees no site's part.

Each site gets one piece of work with all its clients. It adds them up and keeps the sum.
The master then opens two sums over the sites: the first settles a scale at which no integer overflows, and the
second is the deltas at that scale, with the weights and the metrics. An evaluation needs one sum.

`secure_sums.py` opens a sum through lost sites and restarts, and `worker/secure.py` is a site's half.
"""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedloom.aggregation.formats import UploadFormat
from fedloom.aggregation.part import Forking, Need, Uploads
from fedloom.aggregation.reducer import BySite, Reducer, RunAccess
from fedloom.aggregation.secure_sums import SecureSums, answer_in
from fedloom.aggregation.staging import Staging
from fedloom.aggregation.transforms.codec import Codec
from fedloom.aggregation.tree import Group
from fedloom.aggregation.work import Asker, Found, Query, Request, Sum, Work, trained_clients
from fedloom.algorithm import Algorithm, ClientResult, Server, Updates, replaces
from fedloom.config.job import Job
from fedloom.config.protections import Protections
from fedloom.config.training import Aggregate
from fedloom.errors import FedloomError, InputError
from fedloom.evaluation.evaluator import shard
from fedloom.model.seeding import derive
from fedloom.model.tensors import Recycler, Tensors, is_finite
from fedloom.protos import control_pb2 as pb
from fedloom.secure import census
from fedloom.secure.figures import Unmasked
from fedloom.secure.messages import DELTA, MIN_SITES, SCALE, SITES, Slot
from fedloom.secure.record import SPENT
from fedloom.secure.sampling import sample_within
from fedloom.secure.totals import CLIENTS, EXAMPLES, WEIGHT, read_totals
from fedloom.secure.values import Values
from fedloom.system.text import some_of

KEY = "server.aggregate: secure"
_TOO_FEW = "too few sites"
BRING_BACK = "Bring the site back, and the run goes on with nothing lost."
_RETIRE = (
    "If it is gone for good, `fedloom retire RUN CLIENT` goes on without it. If a sum was being opened, the other "
    "sites must first allow a second one, and the master could tell the site's update from the two."
)
SET_MIN_SITES = "To go on past lost sites in later rounds, set round.min_sites and run the job again."

log = logging.getLogger("fedloom")


class SecureMean(Reducer):
    key = KEY
    needs = Need.DELTAS
    sees_clients = False
    min_sites = MIN_SITES
    # The sites open a sum on one model only once, and some of them may be gone by the time of a resume.
    checkpoints_each_round = True
    _codec: Codec | None = None
    #: Whether each site adds what its rounding has lost to a later sum.
    feeds_back = False

    def __init__(self, job: Job, format: UploadFormat, rule: Aggregate, bound: float | None) -> None:
        super().__init__(job, format, rule, bound)
        #: Whether the sites share their secrets, so that any `min_sites` of them can finish a sum.
        self._with_shares = job.round.min_sites is not None
        self.choices_while_waiting = [BRING_BACK, _RETIRE]
        if job.round.min_sites:
            self.min_sites = job.round.min_sites
            self.patience = job.cluster.heartbeat_timeout
        else:
            self.choices_while_waiting.append(SET_MIN_SITES)

    def compress_with(self, codec: Codec) -> None:
        self._codec = codec
        self.feeds_back = codec.settings.error_feedback
        if self.feeds_back:
            self.needs |= Need.CLIENT_STATE

    def check_uploads(self, uploads: Uploads) -> None:
        for name, upload in uploads.items():
            if upload.reduce not in ("mean", "sum") and (name, upload.reduce) != ("counters", "max"):
                raise InputError(
                    f"with {KEY}, the master sees only sums, but the algorithm declares its upload '{name}' with "
                    f"reduce='{upload.reduce}'. Use 'mean' or 'sum', or drop secure aggregation."
                )

    def check_new_run(self) -> None:
        workers = self.job.cluster.workers
        if 0 < workers < self.min_sites:
            raise InputError(
                f"{KEY} needs at least {self.min_sites} sites, but cluster.workers is {workers}. Set it to the number "
                "of sites and give each its own data, or set it to 0 to rehearse in one process."
            )

    def open(self, run: RunAccess) -> None:
        super().open(run)
        # An upload is added whole, so one that had waited on disk would take this memory too.
        self.staging = Staging(run.scratch, room=MIN_SITES)
        self._memory = Recycler()
        self._tensors: Tensors = {}
        #: Of the sum in progress, once it is open.
        self._census: census.Census | None = None
        #: With the worker in the master's own process, that one plays three sites.
        self._rehearses = self.job.cluster.workers == 0
        self._has_told_of_growth = False
        if self._codec and not self._codec.bits:
            log.info("with %s, only downloads are compressed, and uploads take 32 bits a value", KEY)

    def copy_into_fork(self, fork: Forking) -> list[Path]:
        """Each site's key, by which the roster knows it, and its record of the secure sums that it has opened."""
        copied = []
        for theirs, own in fork.site_folders.items():
            for folder in theirs.glob("*/sums*"):  # a rehearsal has one for each site that it plays
                target = own / folder.relative_to(theirs)
                # The fork's own ledger has what was spent up to its round.
                shutil.copytree(folder, target, ignore=shutil.ignore_patterns(f"{SPENT}-*"), dirs_exist_ok=True)
                copied += [*target.rglob("*"), target, target.parent]
        return copied

    def release_memory(self) -> None:
        super().release_memory()
        self._memory.clear()

    def values(self, round: int, broadcast: Tensors) -> Values:
        """What a round's sum holds. The sites call this too, on a reducer that they never open."""
        bits = self._codec.bits if self._codec else None
        return Values(self.format.uploads(round), self.format.layout(), broadcast, bits or 32)

    # Who is asked

    def amend_cohort(self, chosen: BySite, round: int, algorithm: Algorithm) -> BySite:
        if not replaces(algorithm, "select"):
            return self._within_sites(chosen, round, derive(self.job.seed, "cohort", round))
        found = {site: clients for site, clients in chosen.items() if clients}
        if self._rehearses:
            self._check_rehearsal(found)
            return found
        self._check_site_count(len(chosen), round)
        if len(found) < self.min_sites:
            raise InputError(
                f"with {KEY}, the algorithm's select() must choose clients of at least {self.min_sites} sites."
            )
        return found

    def amend_evaluated(self, chosen: BySite, round: int) -> BySite:
        if round and len(chosen) < self.min_sites:  # a run that has lost a site can still end, without the figures
            return chosen
        return self._within_sites(chosen, round, derive(self.job.seed, "eval"))

    def _within_sites(self, chosen: BySite, round: int, seed: int) -> BySite:
        """Draw a sample of this size anew, so that every sum has all sites."""
        asked = _client_count(chosen)
        if self._rehearses and asked >= self.min_sites:
            return chosen
        found = sample_within([site for site in chosen if site.ids], max(asked, self.min_sites), seed)
        if self._rehearses:
            self._check_rehearsal(found)
        else:
            self._check_site_count(len(found), round)
        if _client_count(found) > asked and not self._has_told_of_growth:
            self._has_told_of_growth = True
            message = "with %s, every site is in each sample, so a sample of %d clients grows to %d"
            log.warning(message, KEY, asked, _client_count(found))
        return found

    def cut(self, chosen: BySite, group_size: int | None, apart: Mapping[str, int]) -> list[Group]:
        """One piece for each site, since a site adds up all that it gives."""
        parts = self.test_shards()
        groups = [
            Group(site, shard(clients, part, len(parts)), part) for site, clients in chosen.items() for part in parts
        ]
        return [group for group in groups if group.clients]

    def test_shards(self) -> range:
        return range(self.min_sites if self._rehearses else 1)

    # Asking the sites for a sum

    def expected_upload(self, work: Work, message: pb.Result, clients: int) -> Uploads:
        return work.step_uploads if answer_in(message).uploads else {}

    def collect(self, round: int, requests: Sequence[Request], sites: Asker) -> Sum:
        # In buffered rounds, each site has a request of its own, and perhaps an older version.
        request = replace(requests[0], work=[work for request in requests for work in request.work])
        self._tensors = {}
        if not request.work:  # all its clients have dropped out
            return Sum()
        if any(work.repeats > 1 for work in request.work):
            raise InputError(f"with {KEY}, a client counts once, but the algorithm's select() repeats one.")
        self._census = None
        sums = self._sums(round, request, sites)
        with max(request.work, key=lambda work: work.round).version.open() as model:
            values = self.values(round, model)
            unmasked = sums.run(lambda: self._unmask_deltas(sums, values), started=requests)
            total = self._total(sums)
            asked = [client.id for result in total.results for client in trained_clients(result.message)]
            if unmasked is None:
                count = min(self._census.sites, len(sums.members)) if self._census else len(sums.members)
                total.shortfall = f"round {round} has {count} sites with an update, and {KEY} needs {self.min_sites}"
                if count or not total.census.uncounted[census.NOT_FINITE]:  # else it is a matter for `stop.diverged`
                    total.left_out = dict.fromkeys(asked, _TOO_FEW)
                # No delta was opened, so the next round can begin on the same model, with the sites that it has.
                if sums.fell_short_midway or (request.background and self._with_shares):
                    total.left_out |= {client: "no answer" for work in total.missing for client in work.clients}
                    total.missing = []
                total.drop_states()
                return total
            [weight] = unmasked.wholes(WEIGHT)
            self._tensors = values.decode(unmasked, weight, self._memory)
        if not all(map(is_finite, self._tensors.values())):
            raise FedloomError(f"the sum of round {round} is not finite. Lower the learning rate.")
        total.add_figures(*read_totals(unmasked))
        [counted] = unmasked.wholes(CLIENTS)
        if counted < len(asked):  # the master knows how many count, and not which
            asked = [""] * counted
        total.clients = [_HiddenClient(client) for client in asked]
        [total.examples] = unmasked.wholes(EXAMPLES)
        return total

    def _sums(self, round: int, request: Request, sites: Asker) -> SecureSums:
        return SecureSums(self.run, round, request, sites, self.min_sites, self._with_shares)

    def _total(self, sums: SecureSums) -> Sum:
        total = sums.total()
        total.census = self._census or census.Census()
        return total

    def _unmask_deltas(self, sums: SecureSums, values: Values) -> Unmasked | None:
        self._census = None
        if not sums.total().has_quorum(self.job.round.min_clients):
            return None  # so that nothing is opened for a round that fails
        first = sums.unmask(SCALE, values.scale_slots | census.SLOTS)
        self._census = census.Census.read(first)
        if self._census.sites < MIN_SITES or not self._total(sums).has_quorum(self.job.round.min_clients):
            return None
        settled = values.settled_by(first)
        slots = values.slots | dict.fromkeys((CLIENTS, EXAMPLES, WEIGHT), Slot(format="whole"))
        return sums.unmask(
            DELTA, slots, values.words(settled), settled, with_metrics=True, at_least=_sites_needed(first)
        )

    def updates(self, total: Sum, server: Server) -> Updates | None:
        tensors = self._tensors
        self._tensors = {}
        return Updates(total.clients, tensors) if total.clients else None

    def ask(self, query: Query[Found], request: Request, sites: Asker) -> Found | None:
        sums = SecureSums(self.run, request.work[0].round, request, sites, self.min_sites, with_shares=False)
        return sums.run(lambda: query.from_sums(sums.unmask))

    def collect_figures(self, request: Request, sites: Asker) -> Sum:
        round = request.work[0].round
        kind = request.work[0].kind
        if Protections.of(self.job).open_figures and kind != pb.Work.COUNT:
            return super().collect_figures(request, sites)
        section = pb.Work.Kind.Name(kind).lower()
        self._census = None
        sums = self._sums(round, request, sites)
        unmasked = sums.run(lambda: self._unmask_figures(sums, section))
        total = self._total(sums)
        if unmasked is not None:
            total.add_figures(*read_totals(unmasked))
            return total
        with_data = [result.work for result in total.results if answer_in(result.message).slots]
        has_lost_sites = round > 0 and len(request.work) < self.min_sites
        has_errors = total.census.uncounted[census.RAISED]
        is_needed = kind != pb.Work.PERSONAL_TEST  # no key of the job has asked for that one
        if is_needed and 0 < len(with_data) < MIN_SITES and not (total.missing or has_errors or has_lost_sites):
            raise InputError(
                f"{KEY} needs {MIN_SITES} sites in a sum, but only {len(with_data)} have data for the {section} "
                "figures. Give more of them such data, or set eval.per_client: true to let the figures leave with no "
                "mask, or set eval.every: 0."
            )
        for work in with_data:
            log.warning("round %d has too few sites for the %s figures of %s", round, section, some_of(work.owners))
            total.left_out |= dict.fromkeys(work.owners, _TOO_FEW)
        return total

    def _unmask_figures(self, sums: SecureSums, section: str) -> Unmasked | None:
        """None if the figures would be those of too few sites, to which the others add zeros."""
        self._census = None
        slots = [answer_in(result.message).slots for result in sums.total().results]
        if not all(slots) and sum(map(bool, slots)) < MIN_SITES:
            return None
        if section == "tests" and len({frozenset(own) for own in slots if own}) > 1:
            raise InputError(
                f"with {KEY}, all sites that have test_sets() need data under the same names, or a sum would be that "
                "of fewer sites. Give them the same names, or set eval.per_client: true to use no masks."
            )
        needed = MIN_SITES + sum(not own for own in slots)
        if any(census.CENSUS in own for own in slots):  # the job skips clients that raise
            first = sums.unmask(census.before(section), census.SLOTS)
            self._census = census.Census.read(first)
            if self._census.sites < MIN_SITES:
                return None
            needed = _sites_needed(first)
        return sums.unmask(section, {}, with_metrics=True, at_least=needed)

    def _check_rehearsal(self, chosen: BySite) -> None:
        if (count := _client_count(chosen)) < self.min_sites:
            raise InputError(f"{KEY} needs {self.min_sites} clients in a sum, and a round has {count}. Add clients.")

    def _check_site_count(self, count: int, round: int) -> None:
        if self._with_shares and 2 * self.min_sites <= count:
            raise InputError(
                f"round.min_sites is {self.min_sites}, but it must be over half of the run's {count} sites, or the "
                f"master could tell two halves different things. Set it to {count // 2 + 1} or more."
            )
        if count >= self.min_sites:
            return
        cure = f"Let another site join, or keep the model so far with rounds={round - 1}."
        if round <= 1:
            cure = (
                "Workers that hold the same clients are one site. Let another site join. To rehearse, set "
                "cluster.workers to 0, or give each worker its own data with {worker} in a key of the task."
            )
        raise InputError(f"{KEY} needs at least {self.min_sites} sites, and the run has {count}. {cure}")


def _sites_needed(with_census: Unmasked) -> int:
    """How many of its sites the next sum must keep. Those that add only zeros hide nobody, and may be any of them."""
    [sites] = with_census.wholes(SITES)
    return MIN_SITES + sites - census.Census.read(with_census).sites


def _client_count(chosen: BySite) -> int:
    return sum(map(len, chosen.values()))


def _hidden(name: str) -> Any:
    def refuse(client: object) -> None:
        raise InputError(f"the algorithm reads a client's {name}, which {KEY} hides. Upload it to a mean or a sum.")

    return property(refuse)


class _HiddenClient(ClientResult):
    """The master knows that this client counts, and nothing else of it. If any other does not count, it has no id."""

    examples = _hidden("examples")
    steps = _hidden("steps")
    metrics = _hidden("metrics")
    score = _hidden("score")
    weight = _hidden("weight")

    def __init__(self, id: str) -> None:
        self.id = id
        self.tensors = {}

    def __repr__(self) -> str:
        return f"ClientResult(id={self.id!r})"


REDUCER = SecureMean
