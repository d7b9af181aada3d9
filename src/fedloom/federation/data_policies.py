"""The policy that holds for a job whose data sets have policies of their own: the strictest of them, key by key."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fedloom.config.job import Job
from fedloom.federation import policy
from fedloom.federation.policy import Policy, PolicyRefusal, SiteSettings


def for_job(settings: SiteSettings, job: Job, folder: Path) -> SiteSettings:
    """The settings, with the job's policy in the place of the site's."""
    if not settings.own_policies:
        return settings
    of_models = _names_of_models(job) - settings.own_policies.keys()  # a pretrained model is nobody's data
    names = [name for name in policy.data_of(job) if name in settings.data and name not in of_models]
    return settings.with_policy(_strictest(_policies(settings, names, folder) or [settings.general_policy]))


def budget_of(settings: SiteSettings, name: str, folder: Path) -> tuple[float | None, float]:
    """The limit on a data set's ε, and its δ."""
    return _tightest_budget(_policies(settings, [name], folder) if name in settings.data else [settings.policy])


def _names_of_models(job: Job) -> set[str]:
    keys = set(policy.MODEL_PLACES).intersection(policy.places_of(job.task.name))
    models = policy.names_in([job.task.options.get(key) for key in keys])
    others = [value for key, value in job.task.options.items() if key not in keys]
    return set(models).difference(
        policy.names_in([others, job.algorithm.options, job.analysis and job.analysis.options])
    )


def _policies(settings: SiteSettings, names: Iterable[str], folder: Path) -> list[Policy]:
    """A data set's own policy also holds under another name for it, or for a folder around it or a file in it."""
    own = settings.own_policies
    found = []
    for name in names:
        found.append(own.get(name, settings.general_policy))
        place = Path(settings.place(name, folder))
        for other, rules in own.items():
            theirs = Path(settings.place(other, folder))
            if place.is_relative_to(theirs) or theirs.is_relative_to(place):
                found.append(rules)
    return found


def _tightest_budget(policies: Sequence[Policy]) -> tuple[float | None, float]:
    limited = [rules for rules in policies if rules.max_epsilon]
    limit = min((rules.max_epsilon for rules in limited if rules.max_epsilon), default=None)
    return limit, min(rules.delta for rules in limited or policies)


def _strictest(policies: Sequence[Policy]) -> Policy:
    persons = {rules.person for rules in policies if rules.person}
    lists_of_peers = [set(rules.peers) for rules in policies if rules.peers]
    peers = set.intersection(*lists_of_peers) if lists_of_peers else set()
    units = {rules.unit if rules.has_budget_for_clients else "example" for rules in policies if rules.privacy_key}
    conflicts = {"person": len(persons) > 1, "peers": lists_of_peers and not peers, "unit": len(units) > 1}
    for key, conflicts_on_it in conflicts.items():
        if conflicts_on_it:
            raise PolicyRefusal(f"policy.{key}: the job's data sets disagree on it, so no job can use them together")
    limit, delta = _tightest_budget(policies)
    return Policy(
        approve="each" if any(rules.approve == "each" for rules in policies) else "builtin",
        min_examples=max(rules.min_examples for rules in policies),
        monthly_runs=min(rules.monthly_runs for rules in policies),
        daily_jobs=min(rules.daily_jobs for rules in policies),
        require=tuple(sorted({demand for rules in policies for demand in rules.require})),
        max_epsilon=limit,
        delta=delta,
        unit="client" if "client" in units else "example",
        person=min(persons, default=None),
        peers=tuple(sorted(peers)),
    )
