"""The run that a point's folder holds already: whether it has finished, and whether it belongs beside new ones."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fedloom.config.code import edited_files
from fedloom.errors import InputError
from fedloom.launch.sweep.data import noted_data
from fedloom.master.store.checkpoints import Checkpoints
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.settling import settle_resume
from fedloom.model.build import MODEL_FILE
from fedloom.program import Program
from fedloom.report.run import RunReader
from fedloom.system.results import check_history, check_result

#: The keys under `eval` that decide what a finished run's figures are of.
_MEASURING = ("every", "clients", "finetune", "where")

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class EarlierRun:
    finished: bool
    #: What has changed since it ran. A single run may go on after that, but its figures compare with no new run's.
    edits: list[str]


def _results_are_whole(folder: Path) -> bool:
    """Results that are not whole are written anew by a resume."""
    try:
        check_result(folder / MODEL_FILE)
        return bool(RunReader(folder).summary)
    except InputError:
        return False


def _check_lines(folder: Path) -> None:
    """Check metrics.jsonl now. The tables would find any damage only after the other points have trained."""
    try:
        check_history(folder)
    except InputError as error:
        raise InputError(f"{error} Or delete {folder}, so that the point runs anew.") from None


def find_earlier_run(program: Program, checksums: dict[str, int], data: dict[str, int]) -> EarlierRun | None:
    """None if the point starts afresh. Raises if its folder holds a run that it cannot resume."""
    folder = program.job.out
    checkpoints = folder / "checkpoints"
    stored = Checkpoints(checkpoints, ClientStates(checkpoints / "clients", checkpoints), program.job.checkpoint).find()
    ended = (folder / "summary.json").exists() and (folder / MODEL_FILE).exists()
    if stored is None or not (ended or (stored.round and stored.trained)):
        return None
    settled = settle_resume(program, program.algorithm.build(), stored, checksums)
    job = settled.job
    found = list(settled.changes)
    if job.rounds < stored.round:
        found.append(f"it has done {stored.round} rounds, and rounds is now {job.rounds}")
    if found:
        raise InputError(
            f"cannot resume its run: {'; '.join(found)}. Undo that, choose another 'out', or pass --overwrite."
        )
    before = stored.job
    now = job.plain()
    finished = ended and all(before[key] == now[key] for key in ("rounds", "stop", "log"))
    finished = finished and _results_are_whole(folder)
    _check_lines(folder)
    edits = edited_files(stored.files, checksums) + edited_files(noted_data(folder), data)
    if finished:
        edits += [f"eval.{key}" for key in _MEASURING if before["eval"][key] != now["eval"][key]]
        if before["eval"] != now["eval"]:
            log.warning("%s has finished, so its figures are those of the earlier 'eval'", folder.name)
    return EarlierRun(finished, edits)


def refuse_mixing(outdated: Mapping[str, list[str]], trains: bool) -> None:
    """`outdated` has the edits since each point ran. If no point is to train, the tables are only old."""
    if not outdated:
        return
    point, edits = next(iter(outdated.items()))
    change = f"{' and '.join(edits)} changed after the point {point} ran"
    if trains:
        raise InputError(
            f"{change}, so the tables would mix results from before and after. "
            "Undo that, choose another 'out', or run all points anew with --overwrite."
        )
    log.warning("%s, so its figures are those from before", change)
