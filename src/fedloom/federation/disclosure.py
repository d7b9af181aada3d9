"""What `fedloom site show` prints: all that a person needs in order to approve a job."""

from collections.abc import Iterator
from contextlib import suppress

from fedloom import tasks
from fedloom.config.protections import Protections, hides_data_from_master
from fedloom.errors import InputError
from fedloom.federation import persons, pins, policy
from fedloom.federation.jobs import SiteJob, jobs_of
from fedloom.federation.offer import Offer
from fedloom.federation.policy import Policy, SiteSettings
from fedloom.federation.shown_settings import without_defaults
from fedloom.privacy.releases import Kind, Subject, declare
from fedloom.secure.messages import MIN_SITES
from fedloom.system.text import printable, some_of

_MEANINGS = {
    Kind.PLAIN: "A plain release shows the master this site's own values.",
    Kind.MASKED: "A masked release can be opened only in a sum over at least three sites.",
    Kind.NOISY: "A noisy release has the noise of differential privacy, and the site's ledger is charged for it.",
}


def _opening(job: SiteJob, offer: Offer) -> list[str]:
    """What a person must not miss comes first."""
    protections = Protections.of(offer.job)
    if protections.open_figures:
        return ["The updates leave under masks, but the master will see each client's figures (eval.per_client).", ""]
    what = "statistics" if offer.stats else "update"
    noise = ", with noise" if protections.noise_at_site or _has_noise_in_shares(offer) else ""
    if protections.masks:
        sites = offer.fewest_members or MIN_SITES
        return [f"An honest master will see this site's {what} only in a sum of {sites} or more sites{noise}.", ""]
    return [f"The master will see this site's own {what}{noise}, since {job.why_plain}.", ""]


def _leaving(offer: Offer, rules: Policy) -> Iterator[str]:
    declarations = declare(offer.job, offer.stats).values()
    for subject, kind, text in declarations:
        yield f"{subject} ({kind}): {text}"
    kinds = {part for one in declarations for part in [*one.kind] or [Kind.PLAIN]}
    yield " ".join(meaning for kind, meaning in _MEANINGS.items() if kind in kinds)
    has_plain_counts = any(one.kind is Kind.PLAIN and one.subject is not Subject.SIZES for one in declarations)
    if has_plain_counts and not offer.stats and rules.min_examples > 1:
        yield f"Counts of under {rules.min_examples} behind a metric are merged or withheld, but the metric is exact."
    if not offer.stats:
        ids = "a number for each client"
        if offer.job.task.name not in tasks.BUILT_IN:
            ids = "each client's id as the task's code gives it, or a number if that is like a file's name"
        yield f"On joining: {ids}, torch's version and the kind of device."
    if hides_data_from_master(offer.job):
        yield "After an error: a reference to site.log."
    else:
        yield "After an error: its kind, and a reference to site.log."


def _has_noise_in_shares(offer: Offer) -> bool:
    privacy = Protections.of(offer.job).noise_in_shares
    return privacy is not None and not privacy.is_simulated


def _limits(offer: Offer, rules: Policy) -> Iterator[str]:
    job = offer.job
    protections = Protections.of(job)
    minimum = rules.min_examples
    if not offer.built_in:
        yield "The code below could read and send all that this user can read. Approve it only if you trust it."
    if offer.stats and not protections.noise_at_site:
        yield f"Counts of under {minimum} examples are withheld, but a count can follow from the answers to two offers."
    elif _has_noise_in_shares(offer):
        yield "Clients' ids, their number, and how long the site takes have no noise."
        yield "The noise protects whole clients. A person whose rows are in several has less protection."
    elif protections.noise_at_site:
        yield persons.limit_of(job)
        if rules.max_epsilon and offer.built_in:
            yield "Sizes have no noise."
        else:
            yield "Sizes have no noise, and the task's keys can make a size count patients of the master's choice."
    else:
        yield (
            f"The site wants {minimum} examples in each upload and figure. That is no guarantee of privacy: the master "
            "chooses the weights, can ask for any round again, and can so read single examples."
        )
        step = job.client.batch_size * job.client.accumulate
        if step < minimum:
            yield f"And a step has only {step}, so a high rate or weight decay can make one step outweigh the others."
        if job.task.name in ("csv", "image-folder", "sft", "dpo"):
            yield f"New rows wait until there are {minimum}. The difference of two runs shows the sums over those."
        else:
            yield "Except in files of records, the site notices new examples only by sizes, and holds the job for you."
    if protections.masks:
        yield from _limits_of_masks(offer, rules)
    yield "That a job fails or is refused can itself tell of one example."


def _limits_of_masks(offer: Offer, rules: Policy) -> Iterator[str]:
    if rules.peers:
        yield f"The other sites of a sum must be among the {len(rules.peers)} of policy.peers."
    else:
        yield "policy.peers is empty, so unless you compare the fingerprints, a master could invent the other sites."
    if offer.stats or _has_noise_in_shares(offer):
        return
    yield "The master learns the order of magnitude of the largest change to each tensor, and what one site alone adds."
    ways = "choose weights at which the other sites add nothing or some clients diverge"
    if offer.fewest_members < len(offer.members):
        ways += ", or subtract sums with and without this site"
    if Protections.of(offer.job).noise_at_site:
        yield f"A master that lies can {ways}, and so read this site's update. It still has all of its noise."
    else:
        yield (
            f"A master that lies can {ways}, and so read this site's update or single examples. Only noise is a "
            "guarantee against that."
        )


def _spent(job: SiteJob, settings: SiteSettings, names: list[str]) -> list[str]:
    rules = settings.policy
    has_ledger = any(job.site.folder.glob(f"{policy.LEDGER}*"))
    if not names or not (rules.max_epsilon or has_ledger):
        return []
    from fedloom.federation import budget  # it imports torch

    spent = budget.spent(job.site, settings, names)
    limit = f" of {rules.max_epsilon:g}" if rules.max_epsilon else ""
    heading = f"Privacy spent so far by all jobs with DP-SGD, at δ = {rules.delta:g}:"
    rows = ["", heading]
    for name, epsilon in spent.items():
        units = sorted(unit or "example" for unit in budget.units(job.site, settings, name))
        unit = f" for each {' and each '.join(units)}" if units else ""
        rows.append(f"  {name}: ε = {epsilon:.3f}{limit}{unit}")
        if _may_run_out(job, settings, name, epsilon):
            rows.append("    The job's ε is more than what is left, so its run may end early, with a worse model.")
        if len(units) > 1:
            rows.append("    This figure holds only if those units are the same.")
        if left_out := _ran_without_dp_sgd(job, name):
            rows.append(f"    This ε leaves out what these jobs without DP-SGD have told of it: {some_of(left_out)}")
    return rows


def _may_run_out(job: SiteJob, settings: SiteSettings, name: str, spent: float) -> bool:
    """For a job that is not under way, since that would be part of `spent` itself."""
    offer = job.offer()
    privacy = Protections.of(offer.job).noise_at_site
    most = settings.policy.max_epsilon
    if not (privacy and privacy.epsilon and most) or offer.stats or name not in policy.trained_on(offer.job):
        return False
    return not job.allowance.recent_runs() and spent + privacy.epsilon > most


def _ran_without_dp_sgd(job: SiteJob, name: str) -> list[str]:
    """The jobs that ask for this data set, and whose uploads the audit has."""
    ran = {line.get("job") for line in job.site.audit.lines("upload")}
    found = []
    for other in jobs_of(job.site):
        with suppress(InputError):  # its offer is damaged
            offer = other.offer()
            is_in_account = Protections.of(offer.job).noise_at_site  # noise in shares has an ε for whole clients
            if other.id in ran and name in policy.data_of(offer.job) and not is_in_account:
                found.append(other.id)
    return found


def passes_over_bad_cells(job: SiteJob, settings: SiteSettings) -> bool:
    """Whether it is a job of built-in code on a table, under masks or noise, that the site's policy allows."""
    if job.status(settings).state == "refused":
        return False
    offer = job.offer()
    return offer.built_in and offer.job.task.name == "csv" and hides_data_from_master(offer.job)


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
    rows = [*_opening(job, offer), *rows]
    rows += ["", "Data that it asks for:"]
    names = policy.data_of(offer.job)
    places = settings.data | {name: f"{settings.data[name]} (not found)" for name in settings.missing(job.site.folder)}
    rows += [f"  {name}: {places.get(name, '(not in site.yaml)')}" for name in names] or ["  none"]
    rows += _spent(job, settings, [name for name in names if name in settings.data])
    rows += pins.describe(job, settings)
    rows += ["", "What would leave this site:", *(f"  - {row}" for row in _leaving(offer, settings.policy))]
    rows += ["", "What is not protected:", *(f"  - {row}" for row in _limits(offer, settings.policy))]
    rows += ["", "Settings, apart from those that have their default:", *_quoted(without_defaults(offer))]
    for name, text in offer.files.items():
        rows += ["", f"Code, {name}:", *_quoted(text)]
    if not offer.files:
        rows += ["", "Code: none. The task and the algorithm are built in."]
    return _plain(rows)


def _plain(rows: list[str]) -> str:
    return "\n".join(printable(row).replace("\n", "\\n") for row in rows)
