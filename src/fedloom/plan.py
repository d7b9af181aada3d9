"""The plan: which parts a job gets. The engine learns of a job's features here, and not from its keys.

The master and each worker make the same plan from the same job. `refusals/` turns away jobs whose parts do not combine.
"""

import logging
import math
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from fedloom.aggregation.budgets import Budgets, SiteBudgets
from fedloom.aggregation.by_model import FormatByModel, GroupSumByModel, MeanByModel
from fedloom.aggregation.client_privacy import ClientPrivacy
from fedloom.aggregation.download import Download
from fedloom.aggregation.formats import UploadFormat, bytes_of
from fedloom.aggregation.masked_noisy_mean import MaskedNoisyMean
from fedloom.aggregation.noisy_mean import NoisyMean
from fedloom.aggregation.part import Need, Part, Transform, Uploads
from fedloom.aggregation.reducer import GroupSum, Reducer
from fedloom.aggregation.relay_policy import RelayPolicy
from fedloom.aggregation.robust import ClippedMean, RobustRule
from fedloom.aggregation.rules import built_in_rule, load_aggregator
from fedloom.aggregation.transforms.clip import Clip
from fedloom.aggregation.transforms.codec import Codec, ErrorFeedback
from fedloom.aggregation.transforms.discount import Discount
from fedloom.aggregation.tree import Group, subtrees_from
from fedloom.aggregation.work import Request, Work
from fedloom.aggregator import Aggregator
from fedloom.algorithm import Algorithm, Server, replaces, starts_clients_apart
from fedloom.algorithms.optimizer_state import MODES
from fedloom.attacks import attack_of
from fedloom.config import defaults
from fedloom.config.components import Component
from fedloom.config.holdout import Holdout
from fedloom.config.job import Job
from fedloom.config.protections import hides_data_from_master
from fedloom.config.training import COMPRESSIONS
from fedloom.dpsgd import rules as dpsgd
from fedloom.dpsgd.spending import DpSgd
from fedloom.errors import InputError
from fedloom.evaluation.stopping import Monitor
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS, Layout
from fedloom.model.tensors import Recycler

#: The default size of a group under `client.lockstep`.
LOCKSTEP_GROUP = 64
#: Where a group's updates travel side by side, they take at most so many bytes.
_SIDE_BY_SIDE_BYTES = 32 << 20

log = logging.getLogger("fedloom")


class Plan:
    def __init__(self, job: Job, algorithm: Algorithm, layout: Callable[[], Layout]) -> None:
        """Binds the algorithm to the job. `layout` is called only once something needs the model."""
        reducer = reducer_class(job)
        algorithm.job = job
        algorithm.sees_only_sums = not reducer.sees_clients
        algorithm._layout = layout
        self.job = job
        self.algorithm = algorithm
        self._layout = layout

        # The schedule: buffered if there are settings for that, and on a simulated clock if there are for that.
        self.buffering = job.asynchronous
        self.simulation = job.simulate
        self.time_limit = job.round.timeout
        #: The fewest sites that may finish a secure sum. With None, each site of a sum must help to open it.
        self.min_sites = job.round.min_sites
        self.skips_errors = job.round.on_error == "skip"

        # How clients are trained.
        #: Whether the job insists on lockstep, and whether it leaves that to the run.
        self.in_lockstep = job.client.lockstep is True
        self.chooses_lockstep = job.client.lockstep == "auto"
        #: On the master, the run's choice: the most clients in a batched group, or 1 for plain training.
        self.chosen_width: int | None = None
        self.optimizer_state = MODES[job.client.state](job.client, layout)
        #: A worker that shards its model has no room for a second copy, to check the user's code or to offer it.
        self.has_room_for_second_model = job.cluster.parallel is None
        self.dp_sgd = _dp_sgd(job, hides_sizes=not reducer.sees_clients)
        self.budgets = SiteBudgets() if self.dp_sgd else Budgets()

        #: Whether the algorithm has tensors for each client alone, and whether it has several global models.
        self.sends_messages = bool(replaces(algorithm, "message"))
        self.has_several_models = bool(replaces(algorithm, "models"))

        # An update's way to the algorithm.
        #: In a study of robustness, the job's attack.
        self.adversary = attack_of(job)
        forger = self.adversary.forger if self.adversary else None
        codec = _codec(job)
        self.transforms = _transforms(job, codec if reducer.sees_clients else None)
        self.download = Download(codec) if codec and codec.settings.download else None
        self.weighting = defaults.weighting(job, algorithm.weighting)
        needs = [reducer.needs, *(transform.needs for transform in self.transforms)]
        single_updates = forger is not None or any(Need.SINGLE_DELTAS in need for need in needs)
        self.format = UploadFormat(self._declare_uploads, layout, self.transforms, self.weighting, single_updates)
        if self.has_several_models and reducer is Reducer:  # any other is refused
            self.format = FormatByModel(self.format, algorithm.models)
            reducer = MeanByModel
        self.reducer = _reducer(reducer, job, self.format)
        self.reducer.forger = forger
        if codec and not reducer.sees_clients:
            self.reducer.compress_with(codec)
        self.relay = RelayPolicy(job, has_time_limit=self.time_limit is not None)
        self.parts: list[Part] = [self.reducer, *self.transforms]
        self.parts += [part for part in (self.download, self.adversary) if part]
        #: Whether nobody may learn who was sampled, and clients' metrics and sizes must have no effect on the model.
        self.private = bool(self.needs(Need.NO_OTHER_UPLOADS))
        #: The guarantee that the run keeps an account of, whichever part gives it. A simulation gives none.
        self.guarantee = None if job.privacy and job.privacy.is_simulated else job.privacy

        # Clients' own models and state.
        #: False if each client keeps some tensors to itself, so that the global model's figures would mean nothing.
        self.global_model_is_whole = not job.client.local
        self.own_models = has_own_models(job, algorithm)
        #: Whether a client stores the batch at which it goes on. That would show who was in a secret sample.
        self.keeps_position = bool(job.client.steps) and not self.private
        self.keeps_client_state = bool(
            algorithm.keeps_client_state
            or self.optimizer_state.is_stored_for_client
            or self.keeps_position
            or not self.global_model_is_whole
            or self.dp_sgd  # each client keeps its place in the site's ledger
            or self.needs(Need.CLIENT_STATE)
        )
        #: If so, only receipts for clients' state reach the master.
        self.state_stays_at_site = defaults.state_at(job, self.own_models) == "site"
        #: Whether workers keep state, keys or ledgers that must outlast them.
        self.needs_site_folder = hides_data_from_master(job) or (self.keeps_client_state and self.state_stays_at_site)

        # Evaluation.
        self.fine_tunes = job.eval.finetune is not None
        #: Whether making a client's own model may run the model on the client's data.
        self.own_models_need_data = self.fine_tunes or bool(replaces(algorithm, "choose"))
        #: Whether each client is evaluated with a model of its own, which may be fine-tuned for that alone.
        self.personal = self.own_models or self.fine_tunes
        #: The sections of a metrics line that the job has a model for. The task may lack the data for some.
        self.scored_sections = ["test", "validation"] if self.global_model_is_whole else []
        if self.personal:
            self.scored_sections.append("personal")
        if self.private and not reducer.sees_clients and job.tests_on_workers():  # no noise would cover a site's test
            self.scored_sections = []
        self.holdout = Holdout(job)
        #: Whether clients' own models are scored on their own test data too. No privacy would cover those figures.
        self.tests_own_models = bool(
            self.personal and job.eval.every and job.eval.where != "master" and not (self.private or self.dp_sgd)
        )
        #: Whether a line has each client's metrics, beside those of all together.
        self.records_each_client = job.eval.per_client

    def needs(self, need: Need) -> str | None:
        """The key of the first part that has this need."""
        return next((part.key for part in self.parts if need in part.needs), None)

    def server(self, model: Callable[[], FlatModel], sizes: Callable[[int], Mapping[str, int]]) -> Server:
        """What the algorithm's methods get on the master. `sizes` counts the examples of a round's clients."""
        return Server(self.job, model, self._layout, sizes, hides_sizes=not self.reducer.sees_clients)

    def request(self, work: Sequence[Work], enough_clients: int = 0) -> Request:
        """For the work of one sum, under the job's rules for sites that are late or lost."""
        return Request(work, self.time_limit, enough_clients, self.reducer.min_sites, patience=self.reducer.patience)

    def monitor(self) -> Monitor:
        """The rules under `stop`, watching the figures that may steer this job."""
        return Monitor(self.job, self.private, self.global_model_is_whole)

    def check_place_of_state(self, own: Job) -> None:
        """On a worker, whose `own` job may expect clients' state to stay there."""
        if self.state_stays_at_site or not self.keeps_client_state:
            return
        if own.client.state_at == "site":
            raise InputError("this worker's job has client.state_at: site, but the master's does not. Set it there.")
        if own.cluster.site_dir and not self.dp_sgd:
            log.warning(
                "cluster.site_dir is not used, since the master keeps the state. Set client.state_at: site there"
            )

    def _declare_uploads(self, round: int) -> Uploads:
        return self.algorithm.uploads() | self.optimizer_state.uploads(round)

    def uploads(self, round: int) -> Uploads:
        """What each client gives in a round."""
        return self.format.uploads(round)

    def group_sum(self, round: int, clients: int, memory: Recycler) -> GroupSum:
        """On a worker, what adds up a group of so many clients."""
        kind = GroupSumByModel if self.has_several_models else GroupSum
        return kind(self.format, round, clients, memory)

    @property
    def batch_size(self) -> int | None:
        """The most clients that a worker takes as one batch. None leaves it to the size of the cohort."""
        return self.job.cluster.group_size or (LOCKSTEP_GROUP if self.in_lockstep else None)

    def why_not_lockstep(self) -> str | None:
        """Why a run that has the choice trains plainly, whatever its workers would find."""
        if self.time_limit is not None:
            return "under round.timeout a slow client would cost its whole batch"
        if self.buffering:
            return "in buffered rounds few clients train on one version"
        if self.job.cluster.loader_workers:
            return "cluster.loader_workers loads for one client at a time"
        return None

    @property
    def has_chosen_lockstep(self) -> bool:
        return (self.chosen_width or 1) > 1

    @property
    def awaits_trials(self) -> bool:
        """Whether the choice is still open, and depends on what the workers find."""
        return self.chooses_lockstep and self.chosen_width is None and not self.why_not_lockstep()

    def choose_width(self, found: Iterable[int]) -> None:
        """Unless the run has chosen. `found` has each worker's width, or 0 if its site has too few clients to care."""
        if not self.chooses_lockstep or self.chosen_width is not None:
            return
        if self.why_not_lockstep():
            self.chosen_width = 1
        elif self.reducer.sees_clients:
            self.chosen_width = min(filter(None, found), default=1)
        else:
            self.chosen_width = LOCKSTEP_GROUP  # each site forms its own groups, and tells nothing of its trial

    def group_size(self, round: int, cohort: int = 0) -> int | None:
        """The most clients in one piece of training, in a round of so many clients."""
        size = self.batch_size
        if size is None and self.has_chosen_lockstep:
            size = _for_even_count(cohort, self.chosen_width or 1)
        if not self.format.single_updates:
            return size
        if not (self.in_lockstep or self.has_chosen_lockstep):
            return 1  # a larger group would gain nothing
        side_by_side = _SIDE_BY_SIDE_BYTES // max(1, bytes_of(self.uploads(round)))
        return max(1, min(size or 1, side_by_side))

    def workers_add_up(self, round: int) -> bool:
        """Whether a worker may upload a subtree's sum. A time limit or a skipped client must cost one group alone."""
        may_lose_groups = self.time_limit is not None or self.skips_errors
        return self.reducer.sees_clients and self.format.is_summable(round) and not may_lose_groups

    def subtrees(self, round: int, groups: Sequence[Group], apart: Collection[str] = ()) -> list[list[int]]:
        """For each group, the sizes of the subtrees that may begin with it. Under compression, few are worth it."""
        possible = subtrees_from(groups, apart)
        if not (any(possible) and self.workers_add_up(round)):
            return [[] for _ in groups]
        as_one_sum = bytes_of(self.uploads(round))

        def halves_bytes(subtree: Sequence[Group]) -> bool:
            return 2 * as_one_sum <= sum(self.format.wire_bytes(round, len(group.clients)) for group in subtree)

        return [[len(one) for one in subtrees if halves_bytes(one)] for subtrees in possible]

    def check_model(self, model: Callable[[], FlatModel]) -> None:
        """The rules that need the model, which is built only if one does."""
        if not self.global_model_is_whole and not model().parameters and not replaces(self.algorithm, "uploads"):
            raise InputError(
                "client.local leaves no parameter to share. To train each client alone, use algorithm: local."
            )
        if self.dp_sgd:
            dpsgd.check_layers(model().module)
        if key := self.needs(Need.NO_OTHER_UPLOADS):
            for name in sorted(self.algorithm.uploads().keys() - set(SEGMENTS)):
                raise InputError(f"{key} covers the delta alone, but this algorithm also sends '{name}'. Drop one.")
        for part in self.parts:
            if Need.DELTAS in part.needs:
                part.check_uploads(self.algorithm.uploads())
            part.check_model(model)


def _for_even_count(cohort: int, widest: int) -> int:
    """The size that cuts a cohort into the fewest pairs of groups, so that two workers end together."""
    groups = 2 * max(1, math.ceil(cohort / (2 * widest)))
    return max(1, math.ceil(cohort / groups))


def has_own_models(job: Job, algorithm: Algorithm) -> bool:
    """Whether each client has a model of its own."""
    return bool(job.client.local or replaces(algorithm, "personalize") or starts_clients_apart(algorithm))


def reducer_class(job: Job) -> type[Reducer]:
    """It tells what the master sees and how many sites a sum needs, even before the algorithm is loaded."""
    name = job.server.aggregate.name
    if job.protects_clients():
        return MaskedNoisyMean if job.secure else NoisyMean
    if job.server.clip and name == "mean":
        return ClippedMean
    if job.server.aggregate.is_own:
        return RobustRule
    rule = built_in_rule(name)
    return rule if issubclass(rule, Reducer) else RobustRule


def own_aggregator(job: Job, folder: Path) -> Component[Aggregator] | None:
    """The user's own rule, imported and with its keys checked. Their relative paths start in `folder`."""
    return load_aggregator(job.server.aggregate, folder) if job.server.aggregate.is_own else None


def _dp_sgd(job: Job, hides_sizes: bool) -> DpSgd | None:
    if job.privacy and job.protects_examples():
        return DpSgd(job, job.privacy, hides_sizes)
    return None


def _reducer(kind: type[Reducer], job: Job, format: UploadFormat) -> Reducer:
    if job.privacy and issubclass(kind, ClientPrivacy):
        return kind(job, format, job.privacy)
    return kind(job, format, job.server.aggregate, job.server.clip)


def _codec(job: Job) -> Codec | None:
    if job.compression is None:
        return None
    codec: Codec = pkgutil.resolve_name(COMPRESSIONS[job.compression.name])(job)
    return codec


def _transforms(job: Job, codec: Codec | None) -> list[Transform]:
    """In the order of their workers' halves."""
    transforms: list[Transform] = []
    if job.asynchronous and job.asynchronous.staleness:
        transforms.append(Discount(job, job.asynchronous.staleness))
    if job.server.clip:
        transforms.append(Clip(job, job.server.clip))
    if codec:
        transforms.append(ErrorFeedback(codec) if codec.settings.error_feedback else codec)
    return transforms
