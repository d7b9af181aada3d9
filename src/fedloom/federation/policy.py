"""A site's rules, and what can be told of an offer without running it.

The rest is enforced on the data, while the job runs. There, `min_examples` means this:

- The site refuses the job if a client's training or validation data is smaller, or the test data is. No data is fine.
- If a round's steps would meet too few different examples at the end of a pass, they start a batch later.
- If a round meets too few values of a numeric column of the `csv` task, the site trains with gaps in their place.
  Without secure aggregation, a category or a number that too few rows have becomes the commonest one.
- New rows of a table wait until there are enough of them (`intake.py`).
- The site scores its test data as a whole, and sends no progress within a round.
- Without secure aggregation, small counts are merged before they leave.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from fedloom import tasks
from fedloom.config.components import SITE
from fedloom.config.job import ClientSettings, Job
from fedloom.config.protections import Protections
from fedloom.config.section import Count, Positive, Section, listed, not_true_or_false
from fedloom.dpsgd.accountant import LEAST_DELTA
from fedloom.errors import InputError, UnskippableError
from fedloom.federation import free_questions, persons
from fedloom.federation.offer import CODE, children_of, code_sections, map_texts

#: The keys in which a built-in task names something to read.
_PLACES = ("data", "test")
#: The further ones of a language task.
MODEL_PLACES = ("model", "tokenizer", "chat_template")
#: In a site's folder: the secret of DP-SGD, and the ledger of what each data set has spent.
LEDGER = "privacy"


class PolicyRefusal(UnskippableError):
    """A job breaks the rule that the message begins with. The master hears it, so it has no data and no path."""


#: In the error that a master gets for a `NeedsApproval`. A coordinator then lets the run wait.
HELD = "has yet to approve the job: "


class NeedsApproval(PolicyRefusal):
    """The policy does not approve this job by itself, but a person may."""


def _fingerprint(text: str) -> str:
    digits = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch("[0-9a-f]{64}", digits):
        raise ValueError(f"{text!r:.80} is no fingerprint. Give all 64 digits, as `fedloom site init` prints them")
    return f"sha256:{digits}"


class Policy(Section):
    approve: Literal["each", "builtin"] = "each"
    min_examples: Count = 10
    monthly_runs: Count = 5
    daily_jobs: Count = 20
    require: Annotated[tuple[Literal["secure_aggregation", "example_privacy"], ...], BeforeValidator(listed)] = ()
    max_epsilon: Positive | None = None
    delta: Annotated[float, Field(ge=LEAST_DELTA, lt=1)] = 1e-5
    #: What `max_epsilon` is for: each example or person, or each whole client.
    unit: Literal["example", "client"] = "example"
    person: Annotated[str, Field(min_length=1)] | None = None
    peers: Annotated[tuple[Annotated[str, AfterValidator(_fingerprint)], ...], BeforeValidator(listed)] = ()

    _numbers = field_validator("min_examples", "monthly_runs", "daily_jobs", "max_epsilon", mode="before")(
        not_true_or_false
    )

    @model_validator(mode="after")
    def _peers_require_masks(self) -> Self:
        """A list of peers implies secure aggregation, or a master could get round it by a job without masks."""
        if self.peers and "secure_aggregation" not in self.require:
            object.__setattr__(self, "require", (*self.require, "secure_aggregation"))  # the section is frozen
        return self

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if self.unit == "client" and (self.person or "example_privacy" in self.require):
            raise ValueError("unit: client takes no job with example-level privacy, which another key demands")
        return self

    @property
    def has_budget_for_clients(self) -> bool:
        return bool(self.max_epsilon) and self.unit == "client"

    @property
    def privacy_key(self) -> str:
        """The key by which the site demands noise, if it does."""
        if self.max_epsilon:
            return "policy.max_epsilon"
        if self.person:
            return "policy.person"
        return "policy.require" if "example_privacy" in self.require else ""


def _with_paths(names: Any) -> Any:
    """Each data set in its long form, with `path` and perhaps `policy`."""
    names = names or {}
    if isinstance(names, dict):
        names = {name: entry if isinstance(entry, dict) else {"path": entry} for name, entry in names.items()}
    paths = [entry.get("path") for entry in names.values()] if isinstance(names, dict) else [None]
    # An empty path would name the site's own folder, with its key.
    if not all(path and isinstance(path, str | Path) for path in paths):
        raise ValueError("give each data set a name and one path, as in data: {heart: /srv/heart.csv}")
    return names


def _named_paths(names: Any) -> Any:
    return {name: entry["path"] for name, entry in _with_paths(names).items()}


def _command(words: Any) -> Any:
    return shlex.split(words) if isinstance(words, str) else listed(words)


class DataSet(Section):
    path: Path
    #: The keys that it gives take the place of the site's.
    policy: Policy | None = None


class SiteSettings(Section):
    data: Annotated[dict[str, Path], BeforeValidator(_named_paths)] = Field(default_factory=dict)
    policy: Policy = Policy()
    runs_at_once: Annotated[int, Field(ge=1, le=64), BeforeValidator(not_true_or_false)] = 1
    #: A program and its arguments, which hears of each new offer.
    on_offer: Annotated[tuple[str, ...], BeforeValidator(_command)] = ()
    #: The same key `data`, with the policies.
    entries: Annotated[dict[str, DataSet], BeforeValidator(_with_paths)] = Field(default={}, validation_alias="data")
    _general_policy: Policy | None = None

    @property
    def general_policy(self) -> Policy:
        """The site's, even where `policy` is one job's."""
        return self._general_policy or self.policy

    @cached_property
    def own_policies(self) -> dict[str, Policy]:
        """Of the data sets that have one."""
        general = self.general_policy.model_dump(exclude_unset=True)
        own = {
            name: entry.policy.model_dump(exclude_unset=True) for name, entry in self.entries.items() if entry.policy
        }
        return {name: Policy(**general | keys) for name, keys in own.items()}

    def with_policy(self, rules: Policy) -> Self:
        narrowed = self.model_copy(update={"policy": rules})
        narrowed._general_policy = self.general_policy
        return narrowed

    def digest(self) -> str:
        """Of the data and the policies."""
        general = self.with_policy(self.general_policy)
        newer = {"policy": {"unit"}} if general.policy.unit == "example" else None  # stored digests lack it
        text = general.model_dump_json(include={"data", "policy"}, exclude=newer)
        text += "".join(name + rules.model_dump_json() for name, rules in self.own_policies.items())
        return hashlib.sha256(text.encode()).hexdigest()

    def place(self, name: str, folder: Path) -> str:
        return os.path.realpath(folder / os.path.expanduser(self.data[name]))

    def missing(self, folder: Path) -> list[str]:
        """The data sets that this user cannot find."""
        return [name for name, path in self.data.items() if not os.path.exists(folder / os.path.expanduser(path))]


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for child in children_of(value):
        yield from texts_in(child)


def names_in(value: Any) -> list[str]:
    """The data sets that a value asks for, as `site:NAME`."""
    return [text.removeprefix(SITE) for text in texts_in(value) if text.startswith(SITE)]


def data_of(job: Job) -> list[str]:
    """All the data sets that a job asks for."""
    return sorted(set(names_in([getattr(job, section).options for section in code_sections(job)])))


def is_named(value: Any) -> bool:
    """Whether a value is `site:NAME`, or a list or a mapping of those."""
    if isinstance(value, list | dict):
        return bool(value) and all(map(is_named, children_of(value)))
    return isinstance(value, str) and value.startswith(SITE)


def unnamed(key: str) -> PolicyRefusal:
    """The refusal of a key that gives a path of its own."""
    return PolicyRefusal(
        f"data: {key} must be site:NAME, with a name from site.yaml. A job can read nothing else here."
    )


def trained_on(job: Job) -> list[str]:
    """The data sets that pay for a job's training."""
    others = set(places_of(job.task.name)) - {"data"}
    options = [value for key, value in job.task.options.items() if key not in others]
    return sorted(set(names_in([options, job.algorithm.options])))


def _partition(job: Job) -> Any:
    partition = job.task.options.get("partition")
    return partition.get("name") if isinstance(partition, dict) else partition


def ids_are_data(job: Job) -> bool:
    """Whether a built-in task reads its clients' ids from inside the data. They are then replaced by numbers."""
    by_column = _partition(job) == "column"
    return job.task.name in tasks.BUILT_IN and (by_column or job.task.name in ("femnist", "shakespeare"))


def places_of(task: str) -> tuple[str, ...]:
    """The keys in which a task names something to read, as far as is known without importing it."""
    if task not in tasks.BUILT_IN:
        return ()
    if tasks.BUILT_IN[task].startswith("fedloom.tasks.llm."):
        return _PLACES + MODEL_PLACES
    return _PLACES


def check(job: Job, settings: SiteSettings, stats: bool = False) -> None:
    """Raises `PolicyRefusal` if the job's settings break one of the site's rules."""
    policy = settings.policy
    protections = Protections.of(job)
    if "secure_aggregation" in policy.require and not protections.masks:
        key = "policy.peers" if policy.peers else "policy.require"
        raise PolicyRefusal(f"{key}: the site wants secure aggregation. Set server.aggregate: secure.")
    if job.cluster.transport != "grpc":
        raise PolicyRefusal("transport: a site uses only cluster.transport: grpc")
    if job.algorithm.name == "pooled":  # it would also hide which clients an upload comes from
        raise PolicyRefusal(
            "algorithm: pooled needs all the data in one place, so it is not for a federation. Use fedavg."
        )
    _check_places(job, settings)
    _check_privacy(job, protections, policy)
    shares = protections.noise_in_shares
    if shares and not (shares.epsilon or shares.is_simulated or stats):
        raise PolicyRefusal("approval: it must pin what all runs of a private job spend. Set privacy.epsilon.")
    _check_steps(job.client, protections, policy)


def check_for_any_site(job: Job, stats: bool = False) -> None:
    """Raises `PolicyRefusal` if even a site that names the job's data, and asks for nothing else, would refuse it."""
    check(job, SiteSettings(data={name: Path(name) for name in data_of(job)}, policy=Policy(min_examples=1)), stats)


def _check_steps(client: ClientSettings, protections: Protections, policy: Policy) -> None:
    if not client.steps:
        return
    most = client.steps * client.batch_size * client.accumulate
    if most < policy.min_examples:
        raise PolicyRefusal(
            f"policy.min_examples: the site wants {policy.min_examples} examples in each upload, and client.steps, "
            f"batch_size and accumulate give {most}"
        )
    if not protections.keeps_state and policy.min_examples > 1:
        raise PolicyRefusal(
            "policy.min_examples: with client.steps and its state elsewhere, the master could choose where two "
            "uploads start, and so have them differ by one batch. Set client.state_at: site."
        )


def _check_privacy(job: Job, protections: Protections, policy: Policy) -> None:
    """What depends on the data or on the ledger is checked while the job runs."""
    key = policy.privacy_key
    if not key:
        return
    if job.analysis:
        raise PolicyRefusal(f"{key}: the site wants example-level privacy, and an analysis gives exact sums.")
    if policy.person and (reason := persons.why_refused(job, policy.person)):
        raise PolicyRefusal(f"policy.person: {reason}")
    if policy.has_budget_for_clients:
        if not protections.noise_in_shares or protections.noise_in_shares.is_simulated:
            raise PolicyRefusal(
                f"{key}: the site's budget is for whole clients. Set privacy.unit: client and server.aggregate: "
                "secure, and no privacy.seed."
            )
    elif not protections.noise_at_site:
        raise PolicyRefusal(f"{key}: the site wants example-level privacy. Set privacy.unit: example.")
    is_limited = policy.max_epsilon and job.task.name in tasks.BUILT_IN
    if is_limited and (reason := free_questions.why_refused(job.task.name, job.task.options)):
        raise PolicyRefusal(f"policy.max_epsilon: {reason}")
    if is_limited and (reason := persons.why_sizes_would_tell(job)):
        raise PolicyRefusal(f"policy.max_epsilon: {reason}")


def _check_places(job: Job, settings: SiteSettings) -> None:
    for section in code_sections(job):
        part = getattr(job, section)
        places = places_of(part.name) if section == "task" else ()
        for key, value in part.options.items():
            # Only importing a job's own code tells which of its keys are paths, so those are checked again then.
            texts = () if part.name in CODE[section] else texts_in(value)
            like_a_path = any(text.startswith(("/", "~/", "./", "../")) and text != "/" for text in texts)
            # Without `data`, a built-in task would download some.
            needs_a_name = key in places and (value is not None or key == "data")
            if like_a_path or (needs_a_name and not is_named(value)):
                raise unnamed(f"{section}.{key:.80}")
            for name in names_in(value):
                if name not in settings.data:
                    raise PolicyRefusal(
                        f"data: {section}.{key:.80} asks for {name!r:.80}, which site.yaml does not name"
                    )


def resolve(job: Job, data: Mapping[str, Path], folder: Path) -> dict[str, dict[str, Any]]:
    """The sections with code, with a path for each `site:NAME` that `data` has. Relative ones start in `folder`."""

    def located(value: str) -> str:
        path = data.get(value.removeprefix(SITE)) if is_named(value) else None
        if path is None:
            return value
        return str(folder / os.path.expanduser(path))

    parts = {}
    for section in code_sections(job):
        part = getattr(job, section)
        parts[section] = {"name": part.name} | map_texts(located, part.options)
    task = parts["task"]
    asked = job.task.options.get("chat_template")
    if "chat_template" in places_of(job.task.name) and isinstance(asked, str) and task["chat_template"] != asked:
        try:  # this key takes the template itself
            task["chat_template"] = Path(task["chat_template"]).read_text()
        except (OSError, ValueError) as error:
            raise InputError(f"task.chat_template: {asked} cannot be read as a template: {error}") from None
    return parts
