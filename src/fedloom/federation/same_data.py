"""Data that a job names twice. One example would then count as several, for `min_examples` and for a budget."""

import logging
from itertools import combinations
from pathlib import Path

from fedloom.config.job import Job
from fedloom.datasets.copies import find_copies, find_shared
from fedloom.federation import policy
from fedloom.federation.egress import EgressFilter
from fedloom.federation.offer import code_sections

#: What these keys of a task name is not trained on, so it may be what another key names.
_NOT_TRAINED_ON = ("test", *policy.MODEL_PLACES)

log = logging.getLogger("fedloom")


def refuse_repeats(job: Job, egress: EgressFilter) -> None:
    """The data sets of one key may share no file.

    Two keys may overlap, as when a table of labels lies among the pictures, but they may not name the same thing.
    """
    site = egress.job.site
    settings = site.settings()
    trained_on = []
    for section in code_sections(job):
        for key, value in getattr(job, section).options.items():
            places = [Path(settings.place(name, site.folder)) for name in policy.names_in(value)]
            shared = find_shared(places) if len(places) > 1 else None
            if shared:
                raise _refusal(egress, f"{section}.{key:.80} names", *shared)
            if section == "task" and key not in _NOT_TRAINED_ON:
                trained_on += [(key, place) for place in places]
    for (first_key, first), (second_key, second) in combinations(trained_on, 2):
        if first_key != second_key and (first == second or find_copies([first, second])):
            raise _refusal(egress, f"task.{first_key:.80} and task.{second_key:.80} name", first, second)


def _refusal(egress: EgressFilter, keys_name: str, first: Path, second: Path) -> policy.PolicyRefusal:
    log.error("the job would read the same data twice, as %s and as %s", first, second)
    return egress.refuse(
        f"data: {keys_name} the same data twice, perhaps through a link, a folder or a copy, so its examples would "
        "count twice. Name it once. The site's site.log has the files."
    )
