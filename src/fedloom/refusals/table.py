"""Every combination of features that fedloom refuses. `.ci/combinations` writes the manual's table from this one.

A key's own range is checked in `config/`, and an algorithm's optimizer and options in its `check()`. What needs the
model or the uploads is refused by the part that gets them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fedloom.model.optimizers import ELEMENTWISE
from fedloom.refusals import features as f
from fedloom.secure.messages import MIN_SITES


@dataclass(frozen=True)
class Refusal:
    """A feature, and the others that it cannot work with.

    `reason` and `fix` are the message. They may hold `{feature}` and `{other}`, each a `Found`, the `{job}`, and the
    name of its `{algorithm}`.
    """

    feature: f.Feature
    others: Sequence[f.Feature]
    reason: str
    fix: str = "Drop one."
    #: The message's words before `reason`, if the reason must also be able to stand without them.
    opening: str = ""


_OPTIMIZER_STATE = [
    Refusal(
        f.LBFGS,
        [f.LASTING_STATE],
        "{feature}: lbfgs's history does not outlast a new global model.",
        "Use client.state: reset.",
    ),
    Refusal(
        f.SPARSE_ADAM,
        [f.AVERAGED_STATE],
        "{feature}: sparseadam's state cannot be averaged.",
        "Use client.state: keep or reset.",
    ),
]

_FEDERATION = [
    Refusal(
        f.FEDERATION,
        [f.NOT_GRPC],
        "a federation always uses grpc.",
        "Remove cluster.transport: {job.cluster.transport}.",
    ),
    Refusal(f.FEDERATION, [f.TLS], "a federation brings its own certificates.", "Remove {other}."),
    Refusal(f.FEDERATION, [f.RELAY], "in a federation, sites talk to the master alone.", "Remove cluster.relay."),
    Refusal(f.FEDERATION, [f.ATTACK], "attack is for simulations, and a federation's sites are real.", "Remove it."),
    Refusal(
        f.FEDERATION,
        [f.OWN_AGGREGATOR],
        "a federation runs only the built-in rules of server.aggregate.",
        "Name one, or combine the uploads in your algorithm's update().",
    ),
]

_CONNECTIONS = [
    Refusal(
        f.TLS,
        [f.UNENCRYPTED_TENSORS],
        "cluster.tls is set, but with {other} tensors would travel in the clear.",
        "Remove one of them.",
    ),
]

# Whatever else a client releases follows from its noisy gradients, and so is covered.
_DP_SGD = [
    Refusal(
        f.DP_SGD,
        [f.SENDS_NO_WEIGHTS],
        "with {feature}, the noise goes on gradients, and {algorithm} takes none.",
        "Use fedavg.",
    ),
    Refusal(
        f.DP_SGD,
        [f.DITTO],
        "with {feature}, ditto's second model would double the cost in privacy.",
        "Use client.local for personal models.",
    ),
    Refusal(
        f.DP_SGD, [f.UNEQUAL_EPOCHS], "with {feature}, the noise is derived for one number of epochs, not {other}."
    ),
    Refusal(f.DP_SGD, [f.TINY_DELTA], "with {feature}, the accountant cannot resolve a {other}.", "Raise it."),
    Refusal(
        f.DP_SGD,
        [f.LBFGS, f.SPARSE_ADAM],
        "with {feature}, a step has one dense gradient and no loss, so {other} cannot be {other.value}.",
        "Use sgd or adam.",
    ),
    Refusal(
        f.DP_SGD,
        [f.COMPILE, f.CUDA_GRAPHS],
        "with {feature}, batches vary in size, and each example has a pass of its own.",
        "Remove {other}.",
    ),
    Refusal(
        f.DP_SGD,
        [f.FP16],
        "with {feature}, one example must not set the loss scale of all, as under {other}.",
        "Use bf16.",
    ),
    Refusal(
        f.DP_SGD,
        [f.BUFFERED],
        "with {feature}, a run ends when a budget does, and buffered rounds have clients under way by then.",
        "Remove {other}.",
    ),
    Refusal(
        f.DP_SGD,
        [f.SHARDED],
        "with {feature}, an example's whole gradient must be on one device.",
        "Remove {other}.",
    ),
    Refusal(
        f.DP_SGD,
        [f.SOFTMAX],
        "with {feature}, no noise would cover the scores of a softmax server.weighting.",
        "Use examples or uniform.",
    ),
    Refusal(
        f.DP_SGD,
        [f.FINETUNE],
        "with {feature}, eval.finetune would report on a model that has trained without noise.",
        "Remove it.",
    ),
    Refusal(
        f.DP_SGD,
        [f.SKIP_ON_ERROR],
        "with {feature}, one example that raises must not decide whether its client counts.",
        "Remove {other}.",
    ),
    Refusal(
        f.DP_SGD,
        [f.STOP_ON_TRAINING],
        "with {feature}, there are no training metrics for stop.metric to watch.",
        "Name a test or validation metric.",
    ),
    Refusal(
        f.DP_SGD,
        [f.OWN_LOOP],
        "with {feature}, fedloom must take each step itself.",
        "Remove the task's {other}.",
    ),
    Refusal(
        f.DP_SGD,
        [f.OWN_SAMPLER],
        "with {feature}, batches are secret Poisson samples.",
        "Remove the task's {other}.",
    ),
]

_NEEDS_OF_PARTS = [
    Refusal(f.NEEDS_DELTAS, [f.SENDS_NO_WEIGHTS], "{feature} acts on deltas, and {algorithm} sends none."),
    Refusal(
        f.NEEDS_SINGLE_DELTAS,
        [f.AVERAGED_STATE],
        "{other} would pass optimizer state around {feature}.",
        "Use keep or reset.",
    ),
    Refusal(
        f.NEEDS_SINGLE_DELTAS,
        [f.NEEDS_PLAIN_MEAN],
        "{other.value}.",
        "Use fedavg or fedprox, or remove {feature}.",
    ),
    Refusal(
        f.NEEDS_EQUAL_WEIGHTS,
        [f.UNEQUAL_WEIGHTS],
        "with {feature}, every client counts the same.",
        "Remove server.weighting.",
    ),
    Refusal(
        f.NEEDS_NO_OTHER_UPLOADS,
        [f.STOP_ON_CLIENTS],
        "stop.metric: {feature} does not cover clients' metrics.",
        "Stop on a test metric.",
    ),
]

_PERSONAL_MODELS = [
    Refusal(
        f.SENDS_NO_WEIGHTS,
        [f.LOCAL_TENSORS, f.FINETUNE],
        "{other} changes weights that {algorithm} rebuilds by itself.",
    ),
    Refusal(
        f.LOCAL_TENSORS,
        [f.AVERAGED_STATE],
        "{other} has no mean for the tensors of client.local.",
        "Use keep or reset.",
    ),
    Refusal(
        f.LOCAL_TENSORS,
        [f.STOP_ON_GLOBAL_MODEL],
        "stop.metric: with client.local, only clients' own models are scored.",
        "Use personal.accuracy.",
    ),
    Refusal(
        f.LOCAL_TENSORS,
        [f.DITTO],
        "with ditto, each client has a whole model of its own already.",
        "Remove client.local.",
    ),
    Refusal(
        f.STOP_ON_OWN_MODELS,
        [f.NO_OWN_MODELS],
        "stop.metric: {job.stop.metric} scores clients' own models, and this job has none.",
        "Name a test or validation metric, or set client.local or eval.finetune.",
    ),
    Refusal(
        f.NOTHING_SCORED,
        [f.WATCHED_EVALUATION],
        "under client-level privacy only the global model's test figures may steer a run, and with client.local that "
        "model is not scored.",
        "Remove the rules under 'stop'.",
    ),
]

_MODEL_BY_CLIENT = [
    Refusal(
        f.MODEL_BY_CLIENT,
        [f.FEDERATION, f.DP_SGD, f.SHARDED],
        "{other} needs all clients to start from one model, and {feature} has a {feature.value}() of its own.",
    ),
    Refusal(
        f.OWN_MESSAGES,
        [f.SECURE],
        "with {other}, all sites must get the same, or {feature}'s message() could single one of them out.",
    ),
    Refusal(
        f.OWN_MESSAGES,
        [f.BUFFERED],
        "asynchronous keeps the versions that clients train on, but not what {feature}'s message() gave them.",
    ),
    Refusal(
        f.SEVERAL_MODELS,
        [f.SECURE, f.NEEDS_SINGLE_DELTAS, f.AVERAGED_STATE],
        "{other} is for one global model, and {feature} has several.",
    ),
    Refusal(f.FEDREP, [f.DP_SGD], "with {other}, fedrep's passes for the head would not be paid for."),
    Refusal(f.FEDREP, [f.CUDA_GRAPHS], "{other} would replay the head's steps for fedrep's body.", "Remove the key."),
]

_CLIENT_PRIVACY = [
    Refusal(f.NOISE_AT_MASTER, [f.NOT_THE_MEAN], "privacy's noise is measured for a sum, not for server.aggregate."),
    Refusal(f.CLIENT_PRIVACY, [f.SERVER_CLIP], "privacy.clip already bounds each delta.", "Remove {other}."),
    Refusal(
        f.CLIENT_PRIVACY,
        [f.OWN_SELECT],
        "under client-level privacy fedloom must draw the cohort, but this algorithm's select() chooses it.",
    ),
    Refusal(
        f.NOISE_AT_MASTER,
        [f.MIN_CLIENTS],
        "with privacy, a cohort's size is random and secret.",
        "Remove {other}.",
    ),
    Refusal(
        f.NOISE_AT_MASTER,
        [f.TIMEOUT],
        "round.timeout voids privacy, since one slow client can push others out of the sum.",
        "Remove it. To go on without a site that is gone, use `fedloom retire`.",
    ),
    Refusal(
        f.NOISE_IN_SHARES,
        [f.UPLOAD_COMPRESSION, f.ERROR_FEEDBACK],
        "with {feature}, the noise needs 32 bits a value, so {other} has nothing to act on.",
        "Drop one, or compress the downloads alone: compression: {{name: int8, download: true}}.",
    ),
    Refusal(
        f.NOISE_IN_SHARES,
        [f.CLIENT_STATE],
        "with {feature}, a receipt for a client's state would show that it has data.",
        "Use client.state: reset, no client.local, and an algorithm that keeps no state.",
    ),
    Refusal(
        f.NOISE_IN_SHARES,
        [f.SIMULATE, f.PER_CLIENT, f.MIN_CLIENTS],
        "with {feature}, a site gives nothing but its noisy sum, and {other} needs figures of its clients.",
    ),
]

_ONLY_SUMS = "with {feature}, the master sees only sums, but {other} "
_SECURE_SUMS = [
    Refusal(f.SECURE, [f.SERVER_CLIP], _ONLY_SUMS + "has the master clip each client's delta."),
    Refusal(
        f.SECURE,
        [f.TOPK_UPLOADS],
        _ONLY_SUMS + "sends codes that do not add up.",
        "Use int8 or int4, or compress the downloads alone: compression: {{name: topk, download: true}}.",
    ),
    Refusal(
        f.THRESHOLD,
        [f.OPEN_SUMS],
        "round.min_sites is for secure sums alone.",
        "Set server.aggregate: secure, or use round.timeout and round.min_clients instead.",
    ),
    Refusal(f.SECURE, [f.SOFTMAX], _ONLY_SUMS + "compares single clients' scores."),
    Refusal(f.SECURE, [f.STATE_AT_MASTER], _ONLY_SUMS + "shows each client's state."),
    Refusal(f.SECURE, [f.AVERAGED_STATE], _ONLY_SUMS + "needs a finer range for second moments than 32 bits give."),
    Refusal(
        f.SECURE,
        [f.CORRECTED_BY_EXAMPLES],
        "server.weighting: {algorithm} would need all clients' sizes, which {feature} hides.",
        "Use uniform.",
    ),
    Refusal(
        f.SECURE,
        [f.TOO_FEW_FOR_A_SECURE_SUM],
        "{other} is {other.value}, but {feature} needs clients of " + f"{MIN_SITES} sites in a sum.",
        "Raise it.",
    ),
]

_ROUNDS = [
    Refusal(
        f.KRUM,
        [f.TOO_FEW_FOR_KRUM],
        "{feature} with bad_clients: {job.server.aggregate.bad_clients} and keep: {job.server.aggregate.keep} needs a "
        "cohort of {job.server.aggregate.fewest_clients}, and has {other.value}.",
        "Raise {other}, or lower those keys. A run that has begun can do so in a fork.",
    ),
    Refusal(
        f.BUFFERED,
        [f.CLIENT_PRIVACY],
        "asynchronous cannot work with {other}, whose guarantee needs a cohort that no client's speed can change.",
    ),
    Refusal(
        f.BUFFERED,
        [f.CORRECTED],
        "asynchronous cannot work with {algorithm}, whose corrections hold only if a round's clients begin on one "
        "model and count in full.",
    ),
    Refusal(
        f.BUFFERED,
        [f.OWN_SELECT],
        "asynchronous cannot work with the select() of {algorithm}, since there is no cohort to choose.",
    ),
    Refusal(
        f.BUFFERED,
        [f.MIN_CLIENTS],
        "asynchronous cannot work with {other}, since a round always waits for asynchronous.buffer clients.",
    ),
    Refusal(
        f.BUFFERED,
        [f.AVERAGED_SWITCH],
        "asynchronous cannot work with {other}, since a round could get two optimizers' states.",
    ),
    Refusal(
        f.REPLAY,
        [f.SIMULATE],
        "asynchronous.replay and simulate would both decide the order of arrivals.",
        "Drop one: a simulated run repeats without a replay.",
    ),
    Refusal(
        f.MIN_CLIENTS,
        [f.DROPOUT],
        "simulate.dropout cannot work with round.min_clients, since a round that lost too many clients would lose "
        "them again at each resume.",
    ),
    Refusal(
        f.MIN_CLIENTS,
        [f.SMALLER_COHORT],
        "round.min_clients is {job.round.min_clients}, but a round has {job.clients_per_round} clients.",
        "Lower it.",
    ),
]

_ATTACKS = [
    Refusal(
        f.ALIE,
        [f.SECURE, f.CLIENT_PRIVACY, f.SEVERAL_MODELS],
        "attack: alie reads all honest deltas of one model, which {other} rules out.",
        "Use another attack.",
    ),
    Refusal(
        f.ATTACK_ON_DELTAS,
        [f.LOCAL_BASELINE, f.POOLED_BASELINE],
        "attack: {job.attack.name} acts on each client's delta, and with {algorithm} clients send none.",
        "Remove attack from this baseline, or use label_flip.",
    ),
]

_ALGORITHMS = [
    Refusal(
        f.CORRECTED,
        [f.SOFTMAX],
        "server.weighting: {algorithm}'s correction cancels weights that change from round to round.",
        "Use examples or uniform, or use fedavg.",
    ),
    Refusal(
        f.FEDDYN,
        [f.COMPRESSION],
        "feddyn's master must add up the very deltas that its clients do.",
        "Remove compression.",
    ),
    Refusal(
        f.FEDNOVA,
        [f.LASTING_MOMENTUM],
        "fednova's correction assumes that momentum starts at zero.",
        "Use client.state: reset.",
    ),
    Refusal(f.FEDKSEED, [f.LASTING_STATE], "client.state: fedkseed has no optimizer state to keep.", "Remove the key."),
    Refusal(f.FEDKSEED, [f.COMPILE, f.CUDA_GRAPHS], "fedkseed's probes cannot use {other}.", "Remove it."),
    Refusal(
        f.LOCAL_BASELINE,
        [f.SOME_LOCAL_TENSORS],
        "with the algorithm local, each client keeps every tensor.",
        "Remove client.local.",
    ),
    Refusal(
        f.LOCAL_BASELINE,
        [f.SERVER_SETTINGS, f.PRIVACY, f.COMPRESSION],
        "with the algorithm local, nothing is uploaded.",
        "Remove server, privacy and compression.",
    ),
    Refusal(
        f.LOCAL_BASELINE,
        [f.STALENESS],
        "with the algorithm local, there is no delta to discount.",
        "Set asynchronous.staleness to 0.",
    ),
    Refusal(f.POOLED_BASELINE, [f.SEVERAL_CLIENTS], "pooled has one client, and {other} asks for more.", "Remove it."),
    Refusal(
        f.POOLED_BASELINE,
        [f.DATA_BY_WORKER],
        "pooled needs all the data in one place, but the task has {other}.",
        "Name all its files.",
    ),
]

_CUDA_GRAPHS = [
    Refusal(
        f.CUDA_GRAPHS,
        [f.ACCUMULATE, f.FP16],
        "client.cuda_graphs replays one unscaled batch, so it excludes {other}.",
    ),
    Refusal(
        f.CUDA_GRAPHS,
        [f.EXTRA_LOSS],
        "client.cuda_graphs would replay the first client's extra_loss() for all.",
        "Remove the key.",
    ),
]

_OWN_LOOP = [
    Refusal(
        f.OWN_LOOP,
        [f.ACTS_ON_STEPS],
        "{other} acts on each local step, and the task's train_client() takes those steps itself.",
        "Use the default algorithm, or remove train_client().",
    ),
    Refusal(
        f.OWN_LOOP,
        [f.AUTOCAST, f.ACCUMULATE, f.COMPILE, f.CUDA_GRAPHS, f.SHARDED],
        "{other} cannot reach into the task's train_client().",
        "Do it in that loop, and remove the key.",
    ),
]

_EVALUATION = [
    Refusal(
        f.HOLDOUT,
        [f.SECURE],
        "with eval.holdout, secure sums with and without a site could be subtracted.",
        "Use server.aggregate: mean, under which updates and figures are open.",
    ),
    Refusal(f.HOLDOUT, [f.PRIVACY], "privacy does not cover the figures of eval.holdout."),
    Refusal(f.HOLDOUT, [f.LOCAL_TENSORS], "eval.holdout: with client.local, the global model is not whole."),
    Refusal(f.HOLDOUT, [f.NO_EVALUATION], "eval.holdout needs evaluations, and eval.every is 0.", "Raise it."),
    Refusal(
        f.DP_SGD,
        [f.NAMED_TESTS_ON_WORKERS],
        "with {feature}, a site has no budget for figures on the task's test_sets().",
        "Give the master that data, and set eval.where: master.",
    ),
    Refusal(
        f.FINETUNE,
        [f.NO_EVALUATION],
        "eval.finetune needs evaluations, and eval.every is 0.",
        "Raise it, or remove the key.",
    ),
    Refusal(
        f.GENERATE,
        [f.NO_PROMPTS],
        "eval.generate is for the task sft, whose prompts have answers to compare with.",
        "Remove it.",
    ),
    Refusal(
        f.GENERATE,
        [f.NO_EVALUATION, f.BETWEEN_EVALUATIONS],
        "eval.generate is part of an evaluation.",
        "Set eval.every, now {job.eval.every}, above 0, and eval.generate.every to a multiple of it.",
    ),
    Refusal(f.GENERATE, [f.LOCAL_TENSORS], "eval.generate: with client.local, the global model is not whole."),
    Refusal(
        f.GENERATE,
        [f.TESTS_ON_WORKERS],
        "eval.generate runs on the master, since answers would carry a site's test data out.",
        "Give the master test data and set eval.where: master, or remove the key.",
    ),
    Refusal(
        f.STOP_ON_WORST,
        [f.NOT_PER_CLIENT, f.NO_EVALUATION],
        "stop.metric: {job.stop.metric} needs each client's evaluation.",
        "Set eval.per_client: true, with eval.every above 0.",
    ),
    Refusal(
        f.STOP_RULES,
        [f.NO_EVALUATION],
        "the rules under 'stop' need evaluations, and eval.every is 0.",
        "Raise it, or remove them.",
    ),
]


def _cannot_batch(others: Sequence[f.Feature], reason: str) -> Refusal:
    opening = "client.lockstep cannot batch this job, since "
    return Refusal(f.LOCKSTEP, others, reason, "Change that, or remove the key.", opening)


_LOCKSTEP = [
    _cannot_batch([f.OWN_LOOP], "the task's train_client() takes its own steps."),
    _cannot_batch(
        [f.UNBATCHABLE_STEPS, f.MODEL_BY_CLIENT],
        "the algorithm {other} has a {other.value}() of its own, which takes one client at a time.",
    ),
    _cannot_batch([f.LBFGS, f.SPARSE_ADAM], "{other} is {other.value}, which does not step on one dense gradient."),
    _cannot_batch(
        [f.DP_SGD, f.ACCUMULATE, f.FP16, f.CUDA_GRAPHS, f.LOADER_WORKERS, f.SHARDED],
        "{other} works on one client at a time.",
    ),
]

_SHARDED = [
    Refusal(
        f.SHARDED,
        [f.SENDS_NO_WEIGHTS],
        "cluster.parallel: {algorithm} makes the whole model on each worker's device.",
    ),
    Refusal(
        f.SHARDED,
        [f.LOCAL_TENSORS, f.FINETUNE, f.PERSONALIZES],
        "cluster.parallel does not work with personal models.",
        "Give each worker a whole model.",
    ),
    Refusal(
        f.SHARDED,
        [f.USERS_WORKER_METHOD],
        "cluster.parallel: {other} has its own {other.value}(), which expects whole tensors where a rank holds slices.",
        "If it is elementwise, mark it with @fedloom.sliceable. Else use a built-in algorithm.",
    ),
    Refusal(
        f.SHARDED,
        [f.NOT_ELEMENTWISE],
        "{other}: with cluster.parallel, a rank steps on slices of dense tensors, which {other.value} cannot.",
        f"Choose from: {', '.join(ELEMENTWISE)}.",
    ),
    Refusal(
        f.SHARDED, [f.QUANTIZE], "cluster.parallel cannot shard weights in 4 bits.", "Remove it, or task.quantize."
    ),
    Refusal(f.SHARDED, [f.COMPILE, f.CUDA_GRAPHS], "cluster.parallel does not work with {other}."),
    Refusal(
        f.SHARDED,
        [f.SKIP_ON_ERROR],
        "cluster.parallel: an error in one rank leaves the others waiting, so the worker cannot skip the client.",
        "Remove round.on_error.",
    ),
]

_ANALYSES = [
    Refusal(
        f.ANALYSIS,
        [f.PRIVACY],
        "an analysis gives exact sums, so {other} would protect nobody.",
        "Remove it. server.aggregate: secure hides each site's sums.",
    ),
    Refusal(
        f.ANALYSIS,
        [f.SAMPLED_CLIENTS, f.TIMEOUT, f.THRESHOLD, f.SKIP_ON_ERROR, f.BUFFERED, f.SIMULATE],
        "each sum of an analysis needs the same rows, and with {other} it could lack some.",
        "Remove that key.",
    ),
    Refusal(
        f.ANALYSIS,
        [
            f.OTHER_ALGORITHM,
            f.OTHER_AGGREGATE,
            f.SERVER_CLIP,
            f.COMPRESSION,
            f.SHARDED,
            f.INIT,
            f.FORK,
            f.HOLDOUT,
            f.ATTACK,
        ],
        "an analysis trains no model, so it has no use for {other}.",
        "Remove that key.",
    ),
]

#: A job gets the message of the first row that fits it.
TABLE = [
    *_ANALYSES,
    *_OPTIMIZER_STATE,
    *_FEDERATION,
    *_CONNECTIONS,
    *_DP_SGD,
    *_NEEDS_OF_PARTS,
    *_PERSONAL_MODELS,
    *_MODEL_BY_CLIENT,
    *_CLIENT_PRIVACY,
    *_SECURE_SUMS,
    *_ROUNDS,
    *_ATTACKS,
    *_ALGORITHMS,
    *_CUDA_GRAPHS,
    *_OWN_LOOP,
    *_EVALUATION,
    *_LOCKSTEP,
    *_SHARDED,
]
