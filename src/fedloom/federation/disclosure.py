"""What `fedloom site show` prints: all that a person needs in order to approve a job."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fedloom import analyses, tasks
from fedloom.config import stored
from fedloom.config.jobfile import flatten
from fedloom.config.protections import Protections, hides_data_from_master
from fedloom.errors import InputError
from fedloom.federation import data_policies, folders, packages, persons, pins, policy
from fedloom.federation.difference import Difference, from_last_approved, lines_of
from fedloom.federation.jobs import OfferRow, SiteJob
from fedloom.federation.offer import Offer
from fedloom.federation.policy import Policy, SiteSettings
from fedloom.federation.shown_settings import without_defaults
from fedloom.federation.site import SiteFolder
from fedloom.privacy.releases import Kind, Subject, declare
from fedloom.secure.messages import MIN_SITES
from fedloom.system.text import printable, some_of

_LEAVING = "What would leave this site"
_UNPROTECTED = "What is not protected"
_MEANINGS = {
    Kind.PLAIN: "A plain release shows the master this site's own values.",
    Kind.MASKED: "A masked release can be opened only in a sum over at least three sites.",
    Kind.NOISY: "A noisy release has the noise of differential privacy, and the site's ledger is charged for it.",
}


class OfferSection(NamedTuple):
    heading: str
    lines: list[str]


class BudgetRow(NamedTuple):
    """What all private jobs have spent of a data set."""

    name: str
    path: str
    spent: float
    limit: float | None
    delta: float
    #: What the ε is for, such as each `example`.
    units: list[str]
    #: The jobs with client-level privacy that it counts.
    jobs_for_clients: frozenset[str] = frozenset()


def headline(job: SiteJob) -> str:
    """What a person must not miss."""
    offer = job.offer()
    protections = Protections.of(offer.job)
    if protections.open_figures:
        return "The updates leave under masks, but the master will see each client's figures (eval.per_client)."
    if offer.job.eval.holdout:
        return "The master will see this site's own figures, and any update, since eval.holdout allows no masks."
    what = "update" if offer.job.rounds else "figures"
    if not offer.has_model:
        what = "statistics"
    noise = ", with noise" if protections.noise_at_site or _has_noise_in_shares(offer) else ""
    if protections.masks:
        sites = offer.fewest_members or MIN_SITES
        return f"An honest master will see this site's {what} only in a sum of {sites} or more sites{noise}."
    return f"The master will see this site's own {what}{noise}, since {job.why_plain}."


def _leaving(offer: Offer, rules: Policy) -> Iterator[str]:
    declarations = declare(offer.job, offer.stats).values()
    for subject, kind, text in declarations:
        yield f"{subject} ({kind}): {text}"
    kinds = {part for one in declarations for part in [*one.kind] or [Kind.PLAIN]}
    yield " ".join(meaning for kind, meaning in _MEANINGS.items() if kind in kinds)
    has_plain_counts = any(one.kind is Kind.PLAIN and one.subject is not Subject.SIZES for one in declarations)
    if has_plain_counts and offer.has_model and rules.min_examples > 1:
        yield f"Counts of under {rules.min_examples} behind a metric are merged or withheld, but the metric is exact."
    if offer.has_model:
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
    if job.analysis:
        yield from _limits_of_analysis(job.analysis.name, protections.masks, minimum)
    elif offer.stats and protections.masks and not protections.noise_at_site:
        yield f"The master sees the counts of all sites together, and an honest one withholds those under {minimum}."
    elif offer.stats and not protections.noise_at_site:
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


def _limits_of_analysis(name: str, masks: bool, minimum: int) -> Iterator[str]:
    yield f"The sums are exact. The site wants {minimum} examples in them, which is no guarantee of privacy."
    if name not in analyses.BUILT_IN:
        return
    if masks:
        yield f"The master sees how many rows of all sites have each value, and an honest one stops below {minimum}."
    else:
        yield f"The site wants {minimum} rows for each category, and for each value of a column that has two."
    yield "Two analyses whose columns have other gaps can differ in one row, which their difference would show."
    if name == "kaplan_meier":
        yield "A count on the grid can be 1, and then tells one person's group, outcome and time, to one analysis.step."
    else:
        yield (
            "The product of two columns can come from one row. The site refuses coefficients at which a few rows "
            "outweigh the rest, but from many sums a master that lies may still work out single rows."
        )


def _limits_of_masks(offer: Offer, rules: Policy) -> Iterator[str]:
    if rules.peers:
        yield f"The other sites of a sum must be among the {len(rules.peers)} of policy.peers."
    else:
        yield "policy.peers is empty, so unless you compare the fingerprints, a master could invent the other sites."
    if not offer.has_model or _has_noise_in_shares(offer):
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


def _has_ledger(site: SiteFolder) -> bool:
    return any(site.folder.glob(f"{policy.LEDGER}*"))


def budgets(site: SiteFolder, settings: SiteSettings, names: list[str]) -> list[BudgetRow]:
    """It reads the ledger once, and changes nothing."""
    found = []
    for name in names:
        limit, delta = data_policies.budget_of(settings, name, site.folder)
        found.append(BudgetRow(name, settings.place(name, site.folder), 0.0, limit, delta, []))
    if not (_has_ledger(site) or any(budget.limit for budget in found)):
        return found
    from fedloom.dpsgd.ledger import DataSource, snapshot  # these import torch
    from fedloom.federation import site_ledger

    ledger = snapshot(site_ledger.ledger_folder(site))
    jobs = frozenset(release.run for release in ledger.releases.values() if release.unit == site_ledger.WHOLE_CLIENTS)
    for at, budget in enumerate(found):
        account = site_ledger.account_of(ledger, DataSource(budget.name, budget.path))
        units = sorted(unit or "example" for unit in account.units)
        spent = site_ledger.spent(account, budget.limit, budget.delta)
        found[at] = budget._replace(spent=spent, units=units, jobs_for_clients=jobs)
    return found


def _spent(job: SiteJob, settings: SiteSettings, names: list[str]) -> Iterator[OfferSection]:
    if not names or not (settings.policy.max_epsilon or _has_ledger(job.site)):
        return
    without_dp_sgd = _ran_without_dp_sgd(job.site)
    by_delta: dict[float, list[str]] = defaultdict(list)
    for budget in budgets(job.site, settings, names):
        rows = by_delta[budget.delta]
        limit = f" of {budget.limit:g}" if budget.limit else ""
        unit = f" for each {' and each '.join(budget.units)}" if budget.units else ""
        rows.append(f"{budget.name}: ε = {budget.spent:.3f}{limit}{unit}")
        if _may_run_out(job, budget):
            rows.append("  The job's ε is more than what is left, so its run may end early, with a worse model.")
        if len(budget.units) > 1:
            rows.append("  This figure holds only if those units are the same.")
        if left_out := [id for id in without_dp_sgd[budget.name] if id not in budget.jobs_for_clients]:
            rows.append(f"  This ε leaves out what these jobs without DP-SGD have told of it: {some_of(left_out)}")
    for delta, rows in by_delta.items():
        noise = "client-level privacy" if settings.policy.has_budget_for_clients else "DP-SGD"
        yield OfferSection(f"Privacy spent so far by all jobs with {noise}, at δ = {delta:g}", rows)


def _may_run_out(job: SiteJob, budget: BudgetRow) -> bool:
    """For a job that is not under way, since that would be part of what is spent itself."""
    offer = job.offer()
    privacy = Protections.of(offer.job).noise_at_site
    if not (privacy and privacy.epsilon and budget.limit) or offer.stats:
        return False
    if budget.name not in policy.trained_on(offer.job):
        return False
    return not job.allowance.recent_runs() and budget.spent + privacy.epsilon > budget.limit


def _ran_without_dp_sgd(site: SiteFolder) -> dict[str, list[str]]:
    """By data set, the jobs that ask for it, and whose uploads the audit has. For speed, none is validated."""
    found = defaultdict(list)
    kinds = defaultdict(set)
    for line in site.audit.lines("upload"):
        kinds[line.get("job", "")].add(line.get("kind"))
    for id, uploaded in kinds.items():
        with suppress(OSError, *folders.DAMAGE):  # its offer is damaged
            settings = json.loads((site.folder / "jobs" / id / "offer.json").read_bytes())["settings"]
            flat = flatten(settings)
            has_dp_sgd = stored.guarantee(flat) and not stored.hides_clients(flat)
            # Noise in shares has an ε for whole clients, and lets nothing out but sums.
            has_no_sum = stored.hides_clients(flat) and stored.is_secure(flat) and "sum" not in uploaded
            if not (has_dp_sgd or has_no_sum):
                for name in set(policy.names_in(settings)):
                    found[name].append(id)
    return found


def passes_over_bad_cells(job: SiteJob, settings: SiteSettings) -> bool:
    """Whether it is a job of built-in code on a table, under masks or noise, that the site's policy allows."""
    if job.status(settings).state == "refused":
        return False
    offer = job.offer()
    return offer.built_in and offer.job.task.name == "csv" and hides_data_from_master(offer.job)


def _quoted(text: str) -> list[str]:
    """The margin keeps the offer's text from passing for ours."""
    return [f"  | {line.expandtabs()}" for line in lines_of(text)]


def _data(job: SiteJob, settings: SiteSettings) -> Iterator[str]:
    lacking = settings.missing(job.site.folder)
    for name in policy.data_of(job.offer().job):
        note = " (not found)" if name in lacking else ""
        if name in settings.own_policies:
            note += " (it has a policy of its own)"
        yield f"{name}: {settings.data.get(name, '(not in site.yaml)')}{note}"


def sections(job: SiteJob, settings: SiteSettings) -> list[OfferSection]:
    """In plain words, for a sound offer. A line that begins with spaces belongs to the one before."""
    offer = job.offer()
    with suppress(policy.PolicyRefusal):  # the job's status says so
        settings = job.own_settings(settings)
    found = [OfferSection("Data that it asks for", list(_data(job, settings)) or ["none"])]
    if offer.requires:
        lacking = packages.missing(offer.requires)
        rows = [f"{text} (missing)" if text in lacking else text for text in offer.requires]
        found.append(OfferSection("Packages that it needs", rows))
    found += _spent(job, settings, [name for name in policy.data_of(offer.job) if name in settings.data])
    found.append(OfferSection("What an approval pins", pins.describe(job, settings)))
    if rows := list(pins.rows_in_use(job, settings)):
        found.append(OfferSection("Rows, when a job last read them", rows))
    found.append(OfferSection(_LEAVING, list(_leaving(offer, settings.policy))))
    found.append(OfferSection(_UNPROTECTED, list(_limits(offer, settings.policy))))
    return found


def _heading(row: OfferRow) -> Iterator[str]:
    yield f"Job {row.id}: {row.state}"
    facts = {
        "Reason": row.reason,
        "Title": row.title,
        "Purpose": row.purpose,
        "Submitted by": row.submitter and f"{row.submitter}, as the coordinator says",
        "Covered by the approval of": row.covered_by,
        "Later jobs may differ in": ", ".join(row.allowed),
        "The approval expires": row.expires and f"{row.expires.astimezone():%F %R %Z}",
    }
    yield from (f"{name}: {fact}" for name, fact in facts.items() if fact)


def _changes(difference: Difference) -> Iterator[str]:
    yield f"Difference from the approved job {difference.base}:"
    yield from (f"  {key}: {before} -> {after}" for key, before, after in difference.keys)
    for name, lines in difference.files.items():
        yield from (f"  {name}:", *_quoted(lines))
    if not difference.files:
        yield "  The code is the same."


def describe(job: SiteJob, settings: SiteSettings) -> str:
    rows = list(_heading(job.row(settings)))
    try:
        offer = job.offer()
    except InputError:
        return _plain(rows)
    rows = [headline(job), "", *rows]
    if difference := from_last_approved(job):
        rows += ["", *_changes(difference)]
    for heading, lines in sections(job, settings):
        margin = "  - " if heading in (_LEAVING, _UNPROTECTED) else "  "
        rows += ["", f"{heading}:", *(margin + line for line in lines)]
    rows += ["", "Settings, apart from those that have their default:", *_quoted(without_defaults(offer))]
    for name, text in offer.files.items():
        rows += ["", f"{'Code' if name.endswith('.py') else 'File'}, {name}:", *_quoted(text)]
    if not offer.files:
        rows += ["", f"Code: none. The task and the {'analysis' if offer.job.analysis else 'algorithm'} are built in."]
    return _plain(rows)


def _plain(rows: list[str]) -> str:
    return "\n".join(printable(row).replace("\n", "\\n") for row in rows)
