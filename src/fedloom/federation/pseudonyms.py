"""What the master calls a site's clients. A file's name, or a cell, may be a patient's, so a number takes its place.

The numbers are kept in the site's folder. Keyed hashes would need no record, but ids seed the batches and order the
sums, so the model would depend on the sites' keys.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from fedloom import tasks
from fedloom.datasets.folders import files_under
from fedloom.errors import InputError
from fedloom.federation import folders, policy
from fedloom.federation.jobs import SiteJob
from fedloom.system.files import read_sealed, write_file, write_sealed

Split = Literal["clients", "test"]
_WORD = re.compile(r"[^\W\d_]+|\d+")


class Pseudonyms:
    def __init__(self, job: SiteJob, run: str) -> None:
        """`run` is the master's name for the run."""
        self._site = job.site
        self._job = job.offer().job
        self._path = job.site.folder / folders.PSEUDONYMS
        self._stored = self._read()
        # A run that began without pseudonyms keeps its ids. A master may give any run that one's name, so the name
        # counts only for the data that it was used on.
        self._keeps_its_ids = policy.trained_on(self._job) == self._stored["earlier_runs"].get(run)
        self._assigned: dict[Split, dict[str, str]] = {}

    def assign(self, part: Split, ids: Sequence[str]) -> dict[str, str]:
        """The task's sorted `ids`, by what the master calls them. An id keeps its pseudonym when others come and go."""
        if self._keeps_its_ids and policy.ids_are_data(self._job):
            given = {id: str(number) for number, id in enumerate(ids)}
        elif self._keeps_its_ids or not self._data_sets(part):
            given = {id: id for id in ids}
        else:
            given = self._extended(part, ids)
        self._assigned[part] = {f"{self._site.name}/{given[id]}": id for id in ids}
        return self._assigned[part]

    def recorded(self, part: Split) -> dict[str, str]:
        """The ids that the site's folder has a pseudonym for, by what the master calls them."""
        given = {} if self._keeps_its_ids else self._stored["pseudonyms"].get(self._scope(part), {})
        return {f"{self._site.name}/{pseudonym}": id for id, pseudonym in given.items()}

    def explain(self, folder: Path) -> None:
        """Write down, for the site's people, who is who in the run whose folder this is."""
        write_file(folder / folders.CLIENT_IDS, [json.dumps(self._assigned, indent=2).encode()])

    def _read(self) -> dict[str, Any]:
        if not self._path.exists() and not any(self._site.folder.glob(f"runs/*/{folders.CLIENT_IDS}")):
            write_sealed(self._path, {"earlier_runs": {}, "pseudonyms": {}})
        try:
            return read_sealed(self._path)
        except (FileNotFoundError, ValueError, TypeError):
            raise InputError(
                f"{self._path}, which has the clients' pseudonyms, is missing or damaged. Restore it from a backup. "
                "Else move it, runs/ and state/ out of the site's folder, and ask the coordinator for a new run."
            ) from None

    def _data_sets(self, part: Split) -> list[str]:
        if part == "clients":
            return policy.trained_on(self._job)
        return sorted(set(policy.names_in(self._job.task.options)))

    def _scope(self, part: Split) -> str:
        """Jobs with the same scope share their numbers."""
        task = self._job.task
        return json.dumps([part, task.name, self._data_sets(part), task.options.get("partition")], sort_keys=True)

    def _extended(self, part: Split, ids: Sequence[str]) -> dict[str, str]:
        """The stored pseudonyms by id, after each new id has been given one."""
        given = self._stored["pseudonyms"].setdefault(self._scope(part), {})
        new = [id for id in ids if id not in given]
        if not new:
            return given
        taken = set(given.values())
        if taken.isdisjoint(new) and self._are_harmless(part, ids):
            given.update({id: id for id in new})
        else:
            free = (number for number in map(str, itertools.count()) if number not in taken)
            given.update(zip(new, free, strict=False))
        write_sealed(self._path, self._stored)
        return given

    def _are_harmless(self, part: Split, ids: Sequence[str]) -> bool:
        """Whether the ids may leave as they are.

        They may if they only count from 0, or if a job's own code gives them and none has a word from a file's name.
        """
        if policy.ids_are_data(self._job):
            return False
        if set(ids) == set(map(str, range(len(ids)))):
            return True
        if self._job.task.name in tasks.BUILT_IN:
            return False
        settings = self._site.settings()
        own_words = _words(ids)
        for name in self._data_sets(part):
            place = Path(settings.place(name, self._site.folder))
            names = [*place.parts[-2:], *settings.data[name].parts[-2:]]  # a link has a name of its own
            names += [str(file.relative_to(place)) for file in files_under(place)]
            if own_words & _words(names):
                return False
        return True


def _words(texts: Iterable[str]) -> set[str]:
    return {word.lstrip("0") for text in texts for word in _WORD.findall(text.casefold())}


def file_names(job: SiteJob, run: str) -> dict[str, str]:
    """The task's own id for each client that is named after a file or a folder, by what the master calls it."""
    if policy.ids_are_data(job.offer().job):
        return {}
    return Pseudonyms(job, run).recorded("clients")
