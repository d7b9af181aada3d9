"""What `fedloom site show` prints: all that a person needs in order to approve a job."""

from collections.abc import Iterator

from fedloom import tasks
from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.config.protections import Protections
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
    if Protections.of(offer.job).masks:
        yield "The figures below leave under masks, which cancel in a sum over at least three sites."
    else:
        yield "The master sees all of the following for this site alone, since the job has no secure aggregation."
    if offer.stats:
        yield from _of_stats()
    else:
        yield from _of_training(offer, rules)
    yield "After an error: its kind, and a reference to site.log."


def _limits(offer: Offer, rules: Policy) -> Iterator[str]:
    job = offer.job
    protections = Protections.of(job)
    minimum = rules.min_examples
    if not offer.built_in:
        yield "The code below could read and send all that this user can read. Approve it only if you trust it."
    if offer.stats:
        yield f"Counts of under {minimum} examples are withheld, but the answers to two offers can be subtracted."
    elif protections.noise_at_site:
        yield "Sizes have no noise, and the task's keys can make a size count patients of the master's choice."
        if not rules.privacy_key:
            yield "Figures on validation and test data have no noise."
    else:
        yield (
            f"The site wants {minimum} examples in each upload and figure. That is no guarantee of privacy: the master "
            "chooses the weights, can ask for any round again, and can so read single examples."
        )
        step = job.client.batch_size * job.client.accumulate
        if step < minimum:
            yield f"And a step has only {step}, so a high rate or weight decay can make one step outweigh the others."
        yield "If the job runs again after a few examples were added, the difference can show them exactly."
    if protections.masks:
        yield from _limits_of_masks(offer, rules)
    yield "That a job fails or is refused can itself tell of one example."


def _limits_of_masks(offer: Offer, rules: Policy) -> Iterator[str]:
    if rules.peers:
        yield f"The other sites of a sum must be among the {len(rules.peers)} of policy.peers."
    else:
        yield "policy.peers is empty, so a master could invent the other sites and see this one's figures."
    yield "Despite the masks, any master can often work out the sites' sizes from the sums."
    if offer.stats:
        yield "A master that lies can get one site's histograms, or subtract sums over different sites."
        return
    yield "A tensor of one or two values can show one site's update, and which clients diverged leaves with no mask."
    yield "A master that lies can subtract sums over different sites, or read single examples from what diverges."


def _of_stats() -> Iterator[str]:
    yield "Statistics of all clients together, each time the master asks. Nothing is trained."
    yield "The numbers of clients and of examples, the examples in each class, and policy.min_examples."
    yield "For each column that a table's task reads: its gaps, and its categories' counts or mean, deviation and bins."


def _of_training(offer: Offer, rules: Policy) -> Iterator[str]:
    job = offer.job
    client = job.client
    protections = Protections.of(job)
    ids = "a number for each client"
    if job.task.name not in tasks.BUILT_IN:
        ids = "each client's id as the task's code gives it, or a number if that is like a file's name"
    sizes = "which clients are empty" if protections.masks else "clients' numbers of examples"
    yield f"On joining: {ids}, {sizes}, torch's version and the kind of device."
    work = f"client.steps: {client.steps}" if client.steps else f"client.epochs: {client.epochs}"
    upload = _UPLOADS.get(job.algorithm.name, "the change that training made to the model")
    if ":" in job.algorithm.name:
        upload = "whatever the algorithm's code uploads"
    yield f"In each of {job.rounds} rounds: {upload} ({work}, in batches of {client.batch_size})."
    privacy = protections.noise_at_site
    if privacy:
        values = {key: getattr(privacy, key) for key in ("clip", "noise", "epsilon", "delta")}
        terms = [f"{key} {value:g}" for key, value in values.items() if value]
        yield f"Each step has the noise of DP-SGD ({', '.join(terms)})."
        if privacy.epsilon:
            yield f"All runs under one approval together spend at most ε = {privacy.epsilon:g} on each client."
        elif not rules.max_epsilon:
            yield "The master can run the job any number of times, and nothing limits the ε that all runs spend."
        yield "With it: each client's number of examples and of steps, and the privacy that it has spent."
    else:
        yield "With it: each client's number of examples and of steps, and the metrics of its training."
    if job.task.name == "csv" and job.task.options.get("standardize", True) and job.algorithm.name != "local":
        yield "Each numeric column's count, sum and sum of squares, unless too few of its cells are filled."
    if protections.kept_tensors:
        yield f"The tensors that match {', '.join(protections.kept_tensors)} are not part of it."
    if client.state == "average":
        yield "The optimizer's state."
    if not protections.keeps_state:
        yield "Each client's stored state, with any tensors of its own, since client.state_at is not site."
    if job.server.weighting and job.server.weighting.metric:
        yield f"Each client's {job.server.weighting.metric} on its validation data."
    if job.eval.every:
        yield f"Every {job.eval.every} rounds: {_figures(job)}, with the counts behind them and a confusion matrix."
    if not protections.masks and rules.min_examples > 1:
        yield f"Counts of under {rules.min_examples} behind a metric are merged or withheld, but the metric is exact."


def _figures(job: Job) -> str:
    data = "validation and test data" if job.tests_on_workers() else "validation data"
    whose = ", for each client" if job.eval.per_client else ""
    return f"metrics on the task's {data}, if it has any{whose}"


def _spent(job: SiteJob, settings: SiteSettings, names: list[str]) -> list[str]:
    rules = settings.policy
    has_ledger = any(job.site.folder.glob(f"{policy.LEDGER}*"))
    if not names or not (rules.max_epsilon or has_ledger):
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
    state, reason = job.status(settings)
    rows = [f"Job {job.id}: {state}"]
    if reason:
        rows.append(f"Reason: {reason}")
    try:
        offer = job.offer()
    except InputError:
        return _plain(rows)
    rows += ["", "Data that it asks for:"]
    names = policy.data_of(offer.job)
    places = settings.data | {name: f"{settings.data[name]} (not found)" for name in settings.missing(job.site.folder)}
    rows += [f"  {name}: {places.get(name, '(not in site.yaml)')}" for name in names] or ["  none"]
    rows += _spent(job, settings, [name for name in names if name in settings.data])
    rows += ["", "What would leave this site:", *(f"  - {row}" for row in _leaving(offer, settings.policy))]
    rows += ["", "What is not protected:", *(f"  - {row}" for row in _limits(offer, settings.policy))]
    rows += ["", "Settings:", *_quoted(yamlfile.dump(offer.settings))]
    for name, text in offer.files.items():
        rows += ["", f"Code, {name}:", *_quoted(text)]
    if not offer.files:
        rows += ["", "Code: none. The task and the algorithm are built in."]
    return _plain(rows)


def _plain(rows: list[str]) -> str:
    return "\n".join(printable(row).replace("\n", "\\n") for row in rows)
