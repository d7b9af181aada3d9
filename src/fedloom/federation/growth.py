"""Data whose examples a site cannot tell apart, such as plain text or that of a job's own task. A job on it waits as a
whole, until a person lets a change in that may be of a few examples.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field

from fedloom.config.protections import counts_persons
from fedloom.errors import InputError
from fedloom.federation import intake, policy
from fedloom.federation.egress import EgressFilter
from fedloom.federation.offer import Offer
from fedloom.federation.policy import SiteSettings
from fedloom.system.files import read_sealed
from fedloom.worker.job import Workload


class _JobSizes(BaseModel):
    """Each client's size when the job last ran."""

    sizes: dict[str, int] = Field(default_factory=dict)
    edition: int = 0
    #: The approval under which the job last ran or was held. A person who approves it again lets any change in.
    approval: str = ""


class _DataSetSizes(BaseModel):
    """What all jobs have seen of a data set since its files last changed."""

    files: str = ""
    #: By `_task_of`, the examples of all clients.
    totals: dict[str, int] = Field(default_factory=dict)


_Stored = TypeVar("_Stored", _JobSizes, _DataSetSizes)


def _read(path: Path, kind: type[_Stored]) -> _Stored:
    try:
        return kind.model_validate(read_sealed(path))
    except FileNotFoundError:
        return kind()
    except (ValueError, TypeError):
        raise InputError(f"{path} is damaged. Restore it, or delete it to let all examples in at once.") from None


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def _files_of(place: Path) -> str:
    """A digest of the files' sizes. Their names and times may change in a copy."""
    below = (Path(folder, name) for folder, _, names in os.walk(place) for name in names if not name.startswith("."))
    return _digest(sorted(file.stat().st_size for file in (place, *below) if file.is_file()))


def _task_of(offer: Offer) -> str:
    """Jobs that agree in this count the same examples."""
    return _digest([offer.settings["task"], offer.files, offer.stats, counts_persons(offer.job)])


def check_growth(egress: EgressFilter, settings: SiteSettings, sizes: dict[str, int]) -> int:
    """Hold the job for a person, or record its clients' `sizes`. Gives how often those have changed."""
    job = egress.job
    offer = job.offer()
    minimum = settings.policy.min_examples
    task = _task_of(offer)
    total = sum(sizes.values())
    earlier = _read(job.sizes, _JobSizes)
    changes = [abs(size - earlier.sizes.get(client, size)) for client, size in sizes.items()]
    doubt = ""
    if any(0 < change < minimum for change in changes):
        doubt = f"a client has gained or lost fewer than {minimum} examples since the job last ran"

    data_sets = {}
    for name in policy.trained_on(offer.job):
        path = intake.record_path(job.site.folder, settings, name, "sizes")
        seen = _read(path, _DataSetSizes)
        files = _files_of(Path(settings.place(name, job.site.folder)))
        if seen.files != files:
            if seen.files and minimum > 1 and (task not in seen.totals or 0 < abs(total - seen.totals[task]) < minimum):
                doubt = (
                    doubt or f"{name!r} has changed since a job last read it, perhaps by fewer than {minimum} examples"
                )
            seen = _DataSetSizes(files=files)
        seen.totals[task] = total
        data_sets[path] = seen

    if doubt and earlier.approval in ("", job.approval):
        intake.write_record(job.sizes, earlier.model_copy(update={"approval": job.approval}))
        raise egress.refuse(
            f"policy.min_examples: {doubt}, and the difference would show them. Wait for more, and then approve the "
            "job again.",
            policy.NeedsApproval,
        )
    now = _JobSizes(sizes=earlier.sizes | sizes, edition=earlier.edition + any(changes), approval=job.approval)
    for path, record in {**data_sets, job.sizes: now}.items():
        intake.write_record(path, record)
    return now.edition


def sizes_of(workload: Workload) -> dict[str, int]:
    """By the task's own ids. A client that raises is dealt with when it is asked for."""
    sizes = {}
    for client in workload.ids:
        with suppress(Exception):
            sizes[str(workload.key(client))] = len(workload.data(client))
    return sizes
