"""What `fedloom site show` prints: all that a person needs in order to approve a job."""

from collections.abc import Iterator

from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.federation import policy
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer
from fedloom.federation.policy import Policy, SiteSettings
from fedloom.system.text import printable

#: What a built-in algorithm uploads, where that is not the plain delta.
_UPLOADS = {
    "fedkseed": "a number for each random direction, from the losses of the batches that tried it",
    "local": "nothing of the model",
    "scaffold": "the change that training made to the model, and the change of the client's control variate",
}


def _leaving(offer: Offer, rules: Policy) -> Iterator[str]:
    minimum = rules.min_examples
    yield from _of_masks(offer, rules)
    yield from _of_stats() if offer.stats else _of_training(offer)
    if not offer.stats:
        yield "The master can ask for any round again, as it must after a crash. The audit records each upload."
    yield "After an error: its kind, and a reference to site.log."
    yield f"No {'figure' if offer.stats else 'upload or metric'} comes from fewer than {minimum} examples."
    if not offer.stats and (step := offer.job.client.batch_size * offer.job.client.accumulate) < minimum:
        yield f"But a step has only {step}, and a high rate or weight decay can make one step outweigh the others."
    if not offer.built_in:
        yield "The code below could read and send all that this user can read. Approve it only if you trust it."


def _of_masks(offer: Offer, rules: Policy) -> Iterator[str]:
    if not offer.job.secure:
        yield "The master sees all of the following for this site alone, since the job has no secure aggregation."
        return
    yield "Every figure below leaves under masks, so that the master sees only its sum over at least three sites."
    if rules.peers:
        yield f"The other sites must be among the {len(rules.peers)} of policy.peers."
    else:
        yield "But policy.peers is empty, so a master could invent the other sites and see this one's figures."


def _of_stats() -> Iterator[str]:
    yield "Statistics of all clients together, each time the master asks. Nothing is trained."
    yield "The numbers of clients and of examples, the examples in each class, and policy.min_examples."
    yield "For each column that a table's task reads: its gaps, and its categories' counts or mean, deviation and bins."


def _of_training(offer: Offer) -> Iterator[str]:
    job, client = offer.job, offer.job.client
    ids = "a number for each client" if policy.ids_are_data(job) else "each client's id, such as its file's name"
    sizes = "which clients are empty" if job.secure else "clients' numbers of examples"
    yield f"On joining: {ids}, {sizes}, torch's version and the kind of device."
    work = f"client.steps: {client.steps}" if client.steps else f"client.epochs: {client.epochs}"
    upload = _UPLOADS.get(job.algorithm.name, "the change that training made to the model")
    upload = "whatever the algorithm's code uploads" if ":" in job.algorithm.name else upload
    yield f"In each of {job.rounds} rounds: {upload} ({work}, in batches of {client.batch_size})."
    if (privacy := job.privacy) and job.protects_examples():
        terms = [
            f"{key} {value:g}" for key in ("clip", "noise", "epsilon", "delta") if (value := getattr(privacy, key))
        ]
        yield f"Each step has the noise of DP-SGD, which protects single examples ({', '.join(terms)})."
        yield "With it: each client's number of examples and of steps, and the privacy that it has spent."
    else:
        yield "With it: each client's number of examples and of steps, and the metrics of its training."
    if job.task.name == "csv" and job.task.options.get("standardize", True) and job.algorithm.name != "local":
        yield "Each numeric column's count, sum and sum of squares, unless too few of its cells are filled."
    if client.local:
        yield f"The tensors that match {', '.join(client.local)} are not part of it."
    if client.state == "average":
        yield "The optimizer's state."
    if client.state_at != "site":
        yield "Each client's stored state, with any tensors of its own, since client.state_at is not site."
    if job.server.weighting and job.server.weighting.metric:
        yield f"Each client's {job.server.weighting.metric} on its validation data."
    if job.eval.every:
        yield f"Every {job.eval.every} rounds: {_figures(job)}, with the counts behind them and a confusion matrix."


def _figures(job: Job) -> str:
    data = "validation and test data" if job.tests_on_workers() else "validation data"
    return f"metrics on the task's {data}, if it has any{', for each client' if job.eval.per_client else ''}"


def _spent(job: SiteJob, settings: SiteSettings, names: list[str]) -> list[str]:
    folder, rules = job.site.folder, settings.policy
    if not (names and (rules.max_epsilon or any(folder.glob(f"{policy.LEDGER}*")))):
        return []
    from fedloom.federation import budget  # it imports torch

    spent = budget.spent(job.site, settings, names)
    limit = f" of {rules.max_epsilon:g}" if rules.max_epsilon else ""
    heading = f"Privacy spent so far by all jobs with DP-SGD, at δ = {rules.delta:g}:"
    return ["", heading, *(f"  {name}: ε = {epsilon:.3f}{limit}" for name, epsilon in spent.items())]


def _quoted(text: str) -> list[str]:
    """The margin keeps the offer's text from passing for ours. Python also ends a line at a carriage return."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    return [f"  | {line.expandtabs()}" for line in lines]


def describe(job: SiteJob, settings: SiteSettings) -> str:
    state, reason = job.standing(settings)
    rows = [f"Job {job.id}: {state}", *([f"Reason: {reason}"] if reason else [])]
    try:
        offer = job.offer()
    except InputError:
        return _plain(rows)
    rows += ["", "Data that it asks for:"]
    names = sorted(set(policy.names_in([offer.job.task.options, offer.job.algorithm.options])))
    places = settings.data | {name: f"{settings.data[name]} (not found)" for name in settings.missing(job.site.folder)}
    rows += [f"  {name}: {places.get(name, '(not in site.yaml)')}" for name in names] or ["  none"]
    rows += _spent(job, settings, [name for name in names if name in settings.data])
    rows += [
        "",
        "What would leave this site:",
        *(f"  - {row}" for row in _leaving(offer, settings.policy)),
    ]
    rows += ["", "Settings:", *_quoted(yamlfile.dump(offer.settings))]
    for name, text in offer.files.items():
        rows += ["", f"Code, {name}:", *_quoted(text)]
    return _plain(rows + ([] if offer.files else ["", "Code: none. The task and the algorithm are built in."]))


def _plain(rows: list[str]) -> str:
    return "\n".join(printable(row).replace("\n", "\\n") for row in rows)
