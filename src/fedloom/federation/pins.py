"""What an approval pins, in words for `fedloom site show`."""

from collections.abc import Iterator

from fedloom.config.protections import Protections
from fedloom.errors import InputError
from fedloom.federation import intake, members, policy
from fedloom.federation.allowance import ANALYSIS, MONTH_DAYS, TRAINING, rounds_pinned, sums_allowed
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer
from fedloom.federation.policy import Policy, SiteSettings


def describe(job: SiteJob, settings: SiteSettings) -> list[str]:
    offer = job.offer()
    runs = settings.policy.monthly_runs
    return [
        *_members(job, offer, settings.policy),
        f"Privacy: {_epsilon(offer, settings.policy)}",
        f"Sums: {_sums(offer)}",
        f"Runs: at most {runs} in {MONTH_DAYS} days, of which {job.allowance.recent_runs()} are used.",
        "It also holds for the same job under another title or submitter, within these same limits.",
    ]


def _members(job: SiteJob, offer: Offer, rules: Policy) -> Iterator[str]:
    if not Protections.of(offer.job).masks:
        yield "Members: none, since the job has no secure sums."
        return
    if not offer.members:
        yield "Members: those of the job's first sum, whoever they are, since the offer names none."
        return
    count = len(offer.members)
    fewest = offer.fewest_members
    if fewest >= count:
        yield f"Members: every sum has exactly these {count} sites."
    else:
        yield f"Members: every sum has at least {fewest} of these {count} sites, which the master may choose."
    known = members.accepted(job.site).members
    for name, fingerprint in offer.members.items():
        if fingerprint == job.site.fingerprint:
            note = "this site"
        elif fingerprint in rules.peers:
            note = "in policy.peers"
        elif known.get(name) == fingerprint:
            note = "as before"
        else:
            note = "new: compare the fingerprint with that site"
        yield f"  {name:<12} {fingerprint}  ({note})"
    if gone := sorted(known.keys() - offer.members.keys()):
        yield f"  The site's last secure job also had {', '.join(gone)}."


def _epsilon(offer: Offer, rules: Policy) -> str:
    protections = Protections.of(offer.job)
    privacy = protections.noise_at_site or protections.noise_in_shares
    if privacy is None or privacy.is_simulated:
        return f"no ε, since {'the job is a simulation' if privacy else 'the site adds no noise'}."
    if privacy.epsilon:
        spent = f"ε = {privacy.epsilon:g} on each {privacy.unit}"
        return f"all runs together spend at most {spent}, at δ = {privacy.delta:g}."
    if rules.max_epsilon:
        return f"the job sets no privacy.epsilon, so it may spend all of policy.max_epsilon, {rules.max_epsilon:g}."
    if offer.stats or not protections.noise_at_site:
        return "the job sets no privacy.epsilon, so only the runs below limit its ε."
    rounds = rounds_pinned(offer.job, rules.monthly_runs)
    text = f"the job sets no privacy.epsilon, so all runs together spend what {rounds} rounds cost the smallest client."
    from fedloom.dpsgd.spending import DpSgd  # it imports torch

    dp_sgd = DpSgd(offer.job, privacy, hides_sizes=False)
    try:
        costs = [f"{dp_sgd.epsilon_of_training(size, rounds):.3g} for a size of {size:,}" for size in (100, 1000)]
    except InputError as lack:  # of the accountant
        return f"{text} Its ε is not known: {lack}"
    return f"{text} That is ε = {', and '.join(costs)}, at δ = {privacy.delta:g}."


def _sums(offer: Offer) -> str:
    if offer.stats:
        return "one answer in a run. Giving the same answer again is no new run."
    if offer.job.analysis:
        return f"a run may ask at most {sums_allowed(offer.job, ANALYSIS)} different questions."
    text = f"a run may ask for updates on at most {sums_allowed(offer.job, TRAINING)} models"
    if evaluations := sums_allowed(offer.job, "validation"):
        text += f", and for each kind of figures on at most {evaluations}"
    return f"{text}."


def rows_in_use(job: SiteJob, settings: SiteSettings) -> Iterator[str]:
    for name in policy.data_of(job.offer().job):
        if name not in settings.data:
            continue
        for kind in intake.KINDS:
            try:
                record = intake.read_record(intake.record_path(job.site.folder, settings, name, kind))
            except InputError as damage:
                yield f"{name}: {damage}"
                continue
            if record:
                yield f"{name}{kind and f' ({kind})'}: {record.describe(settings.policy.min_examples)}."
