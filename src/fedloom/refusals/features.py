"""The features that the table of refusals speaks of. Each has a label for the manual, and a way to find it in a job."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedloom.aggregation.part import Need
from fedloom.algorithm import Algorithm, has_correction, is_sliceable, replaces
from fedloom.algorithms.baselines import Local, Pooled
from fedloom.algorithms.corrected import Corrected
from fedloom.algorithms.feddyn import FedDyn
from fedloom.algorithms.fednova import FedNova
from fedloom.algorithms.kseed.algorithm import FedKSeed
from fedloom.algorithms.personal import Ditto, FedRep
from fedloom.config.components import by_worker
from fedloom.config.job import Job, ServerSettings
from fedloom.dpsgd.accountant import LEAST_DELTA
from fedloom.evaluation.stopping import watches_training, worst_of
from fedloom.model.optimizers import ELEMENTWISE
from fedloom.plan import Plan
from fedloom.secure.messages import MIN_SITES
from fedloom.task import Task, overrides

_STEP_METHODS = ("train", "step", "gradient", "extra_loss")
_WORKER_METHODS = ("load", *_STEP_METHODS, "gradient_correction", "after_corrected_steps", "upload", "uploads")
_MODEL_METHODS = ("message", "choose", "models")


@dataclass(frozen=True)
class Setup:
    """All that is known of a run before there is a model or any data."""

    job: Job
    algorithm: Algorithm
    #: The task's class, or the task itself once it is built.
    task: type[Task] | Task
    plan: Plan
    federated: bool


@dataclass(frozen=True)
class Found:
    """How a job has a feature, for the message: what to call the feature, and a value that belongs to it."""

    name: str
    value: object = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Feature:
    #: As a user writes it, in Markdown.
    label: str
    #: Gives None if the job does not have the feature.
    find: Callable[[Setup], Found | None]
    #: Set if the feature stands for every part with this need. The manual then lists those parts.
    need: Need | None = None


def _when(label: str, test: Callable[[Setup], object]) -> Feature:
    found = Found(label.replace("`", ""))
    return Feature(label, lambda setup: found if test(setup) else None)


def _value_of(job: Job, key: str) -> Any:
    value: Any = job
    for part in key.split("."):
        if value is None:
            return None
        value = getattr(value, part)
    return value


def _given(key: str) -> Feature:
    """A key that is off by default."""
    return _when(f"`{key}`", lambda setup: _value_of(setup.job, key))


def _set_to(key: str, value: object) -> Feature:
    label = f"`{key.removesuffix('.name')}: {value}`"
    return _when(label, lambda setup: _value_of(setup.job, key) == value)


def _part_with(need: Need, label: str) -> Feature:
    def find(setup: Setup) -> Found | None:
        key = setup.plan.needs(need)
        return Found(key) if key else None

    return Feature(label, find, need)


def _algorithm(label: str, kind: type[Algorithm]) -> Feature:
    """A built-in algorithm, or a user's subclass of it."""
    return _when(label, lambda setup: isinstance(setup.algorithm, kind))


def _optimizer(label: str, test: Callable[[str], bool]) -> Feature:
    """The client's optimizer, or the one that it switches to."""

    def find(setup: Setup) -> Found | None:
        for key, optimizer in setup.job.client.optimizers().items():
            if test(optimizer.name):
                return Found(key, optimizer.name)
        return None

    return Feature(label, find)


def _stops_on(label: str, *sections: str) -> Feature:
    prefixes = tuple(f"{section}." for section in sections)
    return _when(label, lambda setup: (setup.job.stop.metric or "").startswith(prefixes))


# What a part needs. A new part that declares its needs is covered by these.

NEEDS_DELTAS = _part_with(Need.DELTAS, "whatever acts on deltas")
NEEDS_SINGLE_DELTAS = _part_with(Need.SINGLE_DELTAS, "whatever needs each client's own delta")
NEEDS_EQUAL_WEIGHTS = _part_with(Need.EQUAL_WEIGHTS, "whatever counts all clients alike")
NEEDS_NO_OTHER_UPLOADS = _part_with(Need.NO_OTHER_UPLOADS, "whatever covers the delta alone")


# The client's training


def _momentum_lasts(setup: Setup) -> bool:
    has_momentum = any(optimizer.options.get("momentum") for optimizer in setup.job.client.optimizers().values())
    return has_momentum and setup.plan.optimizer_state.lasts


ACCUMULATE = _when("`client.accumulate`", lambda setup: setup.job.client.accumulate > 1)
UNEQUAL_EPOCHS = _given("client.min_epochs")
AUTOCAST = _given("client.autocast")
FP16 = _set_to("client.autocast", "fp16")
COMPILE = _given("client.compile")
CUDA_GRAPHS = _given("client.cuda_graphs")
LOCKSTEP = _when("`client.lockstep: true`", lambda setup: setup.plan.in_lockstep)
LOCAL_TENSORS = _given("client.local")
AVERAGED_STATE = _set_to("client.state", "average")
LASTING_STATE = _when("`client.state` other than `reset`", lambda setup: setup.job.client.state != "reset")
STATE_AT_MASTER = _set_to("client.state_at", "master")
LBFGS = _optimizer("`lbfgs`", lambda name: name == "lbfgs")
SPARSE_ADAM = _optimizer("`sparseadam`", lambda name: name == "sparseadam")
NOT_ELEMENTWISE = _optimizer("optimizers that are not elementwise", lambda name: name not in ELEMENTWISE)
LASTING_MOMENTUM = _when("momentum that outlasts a round", _momentum_lasts)
AVERAGED_SWITCH = _when(
    "`client.switch` under `client.state: average`",
    lambda setup: setup.job.client.switch and setup.job.client.state == "average",
)


# Aggregation and privacy


def _weighting(setup: Setup) -> str | None:
    """The job's own choice, if it makes one."""
    weighting = setup.job.server.weighting
    return weighting.name if weighting else None


def _too_few_for_krum(setup: Setup) -> Found | None:
    job = setup.job
    if job.asynchronous:
        key = "asynchronous.buffer"
        cohort = job.asynchronous.buffer
    elif isinstance(job.clients_per_round, int) and not replaces(setup.algorithm, "select"):
        key = "clients_per_round"
        cohort = job.clients_per_round
    else:
        return None
    return Found(key, cohort) if cohort < job.server.aggregate.fewest_clients else None


def _is_topk_for_uploads(setup: Setup) -> bool:
    compression = setup.job.compression
    return bool(compression and compression.name == "topk" and (compression.error_feedback or not compression.download))


def _too_few_for_a_secure_sum(setup: Setup) -> Found | None:
    for key in ("clients_per_round", "eval.clients", "asynchronous.concurrency"):
        count = _value_of(setup.job, key)
        if isinstance(count, int) and count < MIN_SITES:
            return Found(key, count)
    return None


PRIVACY = _given("privacy")
CLIENT_PRIVACY = _when("client-level `privacy`", lambda setup: setup.job.protects_clients())
DP_SGD = Feature(
    "`privacy.unit: example` or `person`",
    lambda setup: Found(f"privacy.unit: {_value_of(setup.job, 'privacy.unit')}") if setup.plan.dp_sgd else None,
)
NOISE_AT_MASTER = _when(
    "client-level `privacy` without secure sums", lambda setup: setup.job.protects_clients() and not setup.job.secure
)
NOISE_IN_SHARES = _when(
    "client-level `privacy` with secure sums", lambda setup: setup.job.protects_clients() and setup.job.secure
)
CLIENT_STATE = _when("state that clients keep", lambda setup: setup.plan.keeps_client_state)
ERROR_FEEDBACK = _given("compression.error_feedback")
UPLOAD_COMPRESSION = _when(
    "`compression` without `download`", lambda setup: setup.job.compression and not setup.job.compression.download
)
TINY_DELTA = _when(
    f"`privacy.delta` below {LEAST_DELTA:g}",
    lambda setup: setup.job.privacy and setup.job.privacy.delta < LEAST_DELTA,
)
SECURE = _set_to("server.aggregate.name", "secure")
KRUM = _set_to("server.aggregate.name", "krum")
NOT_THE_MEAN = _when("`server.aggregate`", lambda setup: setup.job.server.aggregate.name != "mean")
OWN_AGGREGATOR = _when("your own `server.aggregate`", lambda setup: setup.job.server.aggregate.is_own)
ATTACK = _given("attack")
ATTACK_ON_DELTAS = _when("an `attack` on deltas", lambda setup: setup.plan.adversary and setup.plan.adversary.needs)
ALIE = _set_to("attack.name", "alie")
SERVER_CLIP = _given("server.clip")
SERVER_SETTINGS = _when("`server`", lambda setup: setup.job.server != ServerSettings())
SOFTMAX = _set_to("server.weighting.name", "softmax")
UNEQUAL_WEIGHTS = _when("unequal `server.weighting`", lambda setup: _weighting(setup) not in (None, "uniform"))
COMPRESSION = _given("compression")
TOPK_UPLOADS = _when("`compression: topk` without `download`, or with `error_feedback`", _is_topk_for_uploads)
TOO_FEW_FOR_KRUM = Feature("too small a cohort", _too_few_for_krum)
TOO_FEW_FOR_A_SECURE_SUM = Feature(f"under {MIN_SITES} clients in a sum", _too_few_for_a_secure_sum)


# Rounds


def _cohort_below_min_clients(setup: Setup) -> bool:
    cohort = setup.job.clients_per_round
    return isinstance(cohort, int) and cohort < (setup.job.round.min_clients or 0)


def _needs_several_clients(setup: Setup) -> Found | None:
    for key in ("asynchronous.buffer", "asynchronous.concurrency", "round.min_clients"):
        if (_value_of(setup.job, key) or 0) > 1:
            return Found(key)
    return Found("server.aggregate") if setup.job.server.aggregate.fewest_clients > 1 else None


BUFFERED = _given("asynchronous")
STALENESS = _given("asynchronous.staleness")
SEVERAL_CLIENTS = Feature("rounds that need several clients", _needs_several_clients)
REPLAY = _given("asynchronous.replay")
SIMULATE = _given("simulate")
DROPOUT = _given("simulate.dropout")
TIMEOUT = _given("round.timeout")
MIN_CLIENTS = _given("round.min_clients")
THRESHOLD = _given("round.min_sites")
OPEN_SUMS = _when("sums that are not secure", lambda setup: not setup.job.secure)
SKIP_ON_ERROR = _set_to("round.on_error", "skip")
SMALLER_COHORT = _when("a smaller `clients_per_round`", _cohort_below_min_clients)


# Evaluation and stopping


def _stop_needs_evaluations(setup: Setup) -> bool:
    stop = setup.job.stop
    if stop.chance:
        return True
    watches_a_metric = stop.target is not None or stop.patience is not None
    return watches_a_metric and not watches_training(setup.job)


def _generates_between_evaluations(setup: Setup) -> bool:
    settings = setup.job.eval
    if not (settings.every and settings.generate and settings.generate.every):
        return False
    return settings.generate.every % settings.every != 0


def _private_with_local_tensors(setup: Setup) -> bool:
    return setup.plan.private and not setup.plan.global_model_is_whole


def _watches_an_evaluation(setup: Setup) -> bool:
    names_one = setup.job.stop.metric is not None and not watches_training(setup.job)
    return names_one or _stop_needs_evaluations(setup)


NO_EVALUATION = _set_to("eval.every", 0)
PER_CLIENT = _when("`eval.per_client`", lambda setup: setup.plan.records_each_client)
NOT_PER_CLIENT = _when("`eval.per_client: false`", lambda setup: not setup.plan.records_each_client)
FINETUNE = _given("eval.finetune")
GENERATE = _given("eval.generate")
HOLDOUT = _given("eval.holdout")
NAMED_TESTS_ON_WORKERS = _when(
    "`test_sets()` on workers", lambda setup: overrides(setup.task, "test_sets") and setup.job.tests_on_workers()
)
BETWEEN_EVALUATIONS = _when("rounds between evaluations", _generates_between_evaluations)
TESTS_ON_WORKERS = _when("tests on workers", lambda setup: setup.job.tests_on_workers())
STOP_RULES = _when("stopping on an evaluation", _stop_needs_evaluations)
STOP_ON_WORST = _when("stopping on the worst client", lambda setup: worst_of(setup.job.stop.metric))
STOP_ON_TRAINING = _stops_on("stopping on `train.*`", "train")
STOP_ON_CLIENTS = _stops_on("stopping on clients' metrics", "train", "validation", "personal")
STOP_ON_OWN_MODELS = _stops_on("stopping on `personal.*`", "personal")
NO_OWN_MODELS = _when("jobs without personal models", lambda setup: not setup.plan.personal)
NOTHING_SCORED = _when("client-level `privacy` with `client.local`", _private_with_local_tensors)
WATCHED_EVALUATION = _when("watching an evaluation", _watches_an_evaluation)
STOP_ON_GLOBAL_MODEL = _stops_on("stopping on `test.*` or `validation.*`", "test", "validation")


# Analyses


def _samples_clients(setup: Setup) -> bool:
    cohort = setup.job.clients_per_round
    return isinstance(cohort, int) or cohort < 1


ANALYSIS = _given("analysis")
SAMPLED_CLIENTS = _when("`clients_per_round`", _samples_clients)
OTHER_AGGREGATE = _when(
    "a robust `server.aggregate`", lambda setup: setup.job.server.aggregate.name not in ("mean", "secure")
)
OTHER_ALGORITHM = _when("`algorithm`", lambda setup: setup.job.algorithm.name != "fedavg")
INIT = _given("init")
FORK = _given("fork")


# The cluster


def _unencrypted_tensors(setup: Setup) -> Found | None:
    cluster = setup.job.cluster
    if cluster.transport in ("nccl", "rpc"):
        return Found(f"cluster.transport: {cluster.transport}")
    if cluster.transport == "gloo" and not cluster.encrypt:
        return Found("cluster.encrypt: false")
    return None


FEDERATION = _when("a federation", lambda setup: setup.federated)
SHARDED = _given("cluster.parallel")
LOADER_WORKERS = _given("cluster.loader_workers")
TLS = _given("cluster.tls")
RELAY = _when("`cluster.relay: true`", lambda setup: setup.job.cluster.relay is True)
NOT_GRPC = _when("transports other than `grpc`", lambda setup: setup.job.cluster.transport != "grpc")
UNENCRYPTED_TENSORS = Feature("`nccl`, `rpc`, `cluster.encrypt: false`", _unencrypted_tensors)


# The task


def _quantizes(setup: Setup) -> bool:
    task = setup.job.task
    return task.name in ("text", "sft", "dpo") and bool(task.options.get("quantize"))


OWN_LOOP = _when("`train_client()`", lambda setup: overrides(setup.task, "train_client"))
OWN_SAMPLER = _when("`make_sampler()`", lambda setup: overrides(setup.task, "make_sampler"))
QUANTIZE = _when("`task.quantize`", _quantizes)
NO_PROMPTS = _when("tasks other than `sft`", lambda setup: not hasattr(setup.task, "answer_tests"))
DATA_BY_WORKER = _when("`{worker}`", lambda setup: by_worker(setup.job))


# The algorithm


def _needs_plain_mean(setup: Setup) -> Found | None:
    reason = setup.algorithm.needs_plain_mean
    return Found(type(setup.algorithm).__name__, reason) if reason else None


def _acts_on_steps(setup: Setup) -> Found | None:
    algorithm = setup.algorithm
    if replaces(algorithm, *_STEP_METHODS) or has_correction(algorithm) or algorithm.needs_steps:
        return Found(type(algorithm).__name__)
    return None


def _own_method(label: str, *methods: str) -> Feature:
    def find(setup: Setup) -> Found | None:
        method = replaces(setup.algorithm, *methods)
        return Found(type(setup.algorithm).__name__, method) if method else None

    return Feature(label, find)


def _users_worker_method(setup: Setup) -> Found | None:
    for method in _WORKER_METHODS:
        if not is_sliceable(getattr(setup.algorithm, method)):
            return Found(type(setup.algorithm).__name__, method)
    return None


def _corrected_by_examples(setup: Setup) -> bool:
    weighting = _weighting(setup) or setup.algorithm.weighting
    return isinstance(setup.algorithm, Corrected) and weighting == "examples"


CORRECTED = _algorithm("`scaffold`, `feddyn`", Corrected)
DITTO = _algorithm("`ditto`", Ditto)
FEDDYN = _algorithm("`feddyn`", FedDyn)
FEDKSEED = _algorithm("`fedkseed`", FedKSeed)
FEDNOVA = _algorithm("`fednova`", FedNova)
FEDREP = _algorithm("`fedrep`", FedRep)
LOCAL_BASELINE = _algorithm("`algorithm: local`", Local)
POOLED_BASELINE = _algorithm("`pooled`", Pooled)
CORRECTED_BY_EXAMPLES = _when("`scaffold` or `feddyn` weighted by `examples`", _corrected_by_examples)
#: The baseline `local` sets the key to every tensor by itself.
SOME_LOCAL_TENSORS = _when("`client.local`", lambda setup: setup.job.client.local != ("*",))
SENDS_NO_WEIGHTS = _when("`fedkseed`", lambda setup: not setup.algorithm.sends_weights)
NEEDS_PLAIN_MEAN = Feature("`scaffold`, `feddyn`, `fednova`", _needs_plain_mean)
PERSONALIZES = _when("`ditto`", lambda setup: replaces(setup.algorithm, "personalize"))
OWN_SELECT = _when("`select()`", lambda setup: replaces(setup.algorithm, "select"))
EXTRA_LOSS = _when("`extra_loss()`", lambda setup: replaces(setup.algorithm, "extra_loss"))
ACTS_ON_STEPS = Feature("algorithms that act on local steps", _acts_on_steps)
UNBATCHABLE_STEPS = _own_method("`ditto`, `fedrep`, `fedkseed`, your algorithm's own steps", *_STEP_METHODS)
OWN_MESSAGES = _own_method("`message()`", "message")
SEVERAL_MODELS = _own_method("`ifca`, `models()`", "models")
MODEL_BY_CLIENT = _own_method("`ifca`, `message()`, `choose()`, `models()`", *_MODEL_METHODS)
USERS_WORKER_METHOD = Feature("your algorithm's methods on workers, unless `@fedloom.sliceable`", _users_worker_method)
