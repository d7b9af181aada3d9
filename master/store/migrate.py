"""Brings what earlier releases stored in a run folder to today's shape. Imports no torch.

Each file is upgraded in memory as it is read, so a command that only reads a run changes nothing, and works on a
read-only folder. The new shape reaches the disk with the run's next checkpoint. Only `complete_run` writes. It deletes
nothing, and may be repeated after a crash at any point.

Format 1 lacks the state of the rules under `stop`, `checkpoints/best`, and the checksums of the roster and of
`metrics.jsonl`. Format 2 has gained fields over time, so each step here looks at the content and not at the number.

Lines of `metrics.jsonl` are never upgraded, so their readers take every field as optional. A privacy secret that lies
in a run folder is moved by `system/state_folder.py`, since workers do that for their own folders too.
"""

import json
import logging
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.config.job import Job
from fedloom.evaluation import history
from fedloom.evaluation.history import Line
from fedloom.master.store.best import BestModel
from fedloom.master.store.progress import Progress
from fedloom.plan import Plan
from fedloom.system.files import read_sealed, writing
from fedloom.system.state_files import versions

#: The checkpoint format that is written, and all that are read.
FORMAT = 2
FORMATS = (1, 2)

#: Keys that decide a result and that some stored jobs lack, with the value that held for those jobs.
#: Add a line when you add such a key. Add one too, with the old value, before you change the default of any other.
_EARLIER_DEFAULTS: dict[str, Any] = {
    "asynchronous": None,
    "simulate": None,
    "client.local": [],
    "client.compile": False,
    "client.cuda_graphs": False,
    "client.lockstep": False,
    "compression.download": False,
    "compression.error_feedback": False,
    "privacy.unit": "client",
    "privacy.seed": None,
    "privacy.cohort": None,
}
#: The words by which format 1 knew a metric for which lower is better.
_LOWER_IS_BETTER = {"loss", "error", "mse", "mae", "rmse", "perplexity", "wer", "cer"}
_PRIVACY_SEAL = "state/privacy-seal"

log = logging.getLogger("fedloom")


def progress(stored: Mapping[str, Any]) -> Progress:
    """A manifest's `progress`."""
    fields = dict(stored)
    # This flag once said that the run began after `uniform` had become the default under `server.clip`.
    if fields.pop("clip_weighs_alike", False):
        server = fields["job"]["server"]
        if server["clip"] and not server["weighting"]:
            fields["defaults"] = {"server.weighting": _weighting("uniform")}
    return Progress(**fields)


def tensors(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's tensors. The seal of client-level privacy has gained a third value, the count of releases."""
    seal = stored.get(_PRIVACY_SEAL)
    if seal is not None and len(seal) == 2:
        return stored | {_PRIVACY_SEAL: seal.new_tensor([*seal.tolist(), 0])}
    return stored


def read_model_record(path: Path) -> dict[str, Any]:
    """`model.json`, which once had no checksum. Raises ValueError if it has changed."""
    record = dict(json.loads(path.read_bytes()))
    return read_sealed(path) if "crc" in record else record


def read_roster(path: Path, changes: int) -> dict[str, Any]:
    """`roster.json`, which a checkpoint has seen change `changes` times. Raises ValueError if it has changed."""
    record = json.loads(path.read_bytes())
    if changes or "crc" in record:
        return _without_hashes_of_sizes(read_sealed(path))
    # Format 1 has the sites alone. It has no checksum, so this is the only sign of damage.
    if not any(site["since"] == 1 for site in record.values()):
        raise ValueError("no site has been there since round 1")
    return _without_hashes_of_sizes({"sites": record, "changes": 0, "retired": []})


def _without_hashes_of_sizes(roster: dict[str, Any]) -> dict[str, Any]:
    """Under secure aggregation, sites once announced a keyed hash of each size. Now such a size counts as unknown."""
    for site in roster["sites"].values():
        if any(size >> 40 == 1 for size in site["sizes"].values()):
            site["sizes"] = dict.fromkeys(site["sizes"], -1)
    return roster


def retirement_under_masks(requests: Path, site: str) -> Path | None:
    """The file by which an earlier release has retired this site. Its name follows from those hashes."""
    return next(requests.glob(f"{site}-{'?' * 8}"), None)


def complete_job(stored: Progress, own_models: bool, algorithm_weighting: str) -> None:
    """Give a stored job the keys that it lacks, and its `defaults` the values that held when it was stored."""
    for key, value in _EARLIER_DEFAULTS.items():
        section_name, _, name = key.rpartition(".")
        section = stored.job.get(section_name) if section_name else stored.job
        if section is not None and section.setdefault(name, value) == value:
            stored.defaults.setdefault(key, value)
    job = Job.model_validate(stored.job)
    stored.job = job.plain()

    if job.client.state_at is None:  # error feedback had no say in it
        stored.defaults.setdefault("client.state_at", "site" if own_models or job.secure else "master")
    if job.server.weighting is None:  # nor had server.clip in this
        # A robust rule ignores weights, and refuses a job that names any but uniform ones.
        ignored = job.server.clip and job.server.aggregate.name != "mean"
        stored.defaults.setdefault("server.weighting", _weighting("uniform" if ignored else algorithm_weighting))


def _weighting(name: str) -> dict[str, Any]:
    return {"name": name, "metric": None, "mode": None, "temperature": 1.0}


def complete_run(stored: Progress, plan: Plan, best: BestModel) -> None:
    """Before a resume: work out what the checkpoint lacks from the run's other files."""
    job = plan.job
    weighting = stored.defaults.get("server.weighting")
    if job.server.clip and weighting and weighting["name"] != "uniform":
        log.warning("this run goes on weighing clients by the examples that they claim. A fork of it would not")
    if stored.history_crc is not None:
        return

    metrics = job.out / "metrics.jsonl"
    lines = [line for line in history.read_history(metrics) if line["round"] <= stored.last_recorded]
    rounds = [line["round"] for line in lines if line["round"]]
    monitor = plan.monitor()
    if rounds != list(range(1, stored.last_recorded + 1)):
        if job.stop.patience or best.shown.exists():
            raise history.needed_by_rules(metrics)
        history.warn_of_damage(metrics, stored.last_recorded)
    for line in lines:
        monitor.watch(line)
    stored.monitor = monitor.snapshot()
    stored.history_crc = history.checksum(lines)
    with suppress(OSError, ValueError, TypeError):
        stored.client_sizes = dict(json.loads((job.out / "clients.json").read_bytes()))
    chosen = _best_round_in_format_1(lines, monitor.metric or "", job.stop.mode)
    stored.best = _adopt_best(best, stored.last_recorded, chosen, monitor.best_round)


def _best_round_in_format_1(lines: Iterable[Line], metric: str, mode: str | None) -> int | None:
    """Format 1 compared all evaluations, and knew fewer names for which lower is better."""
    section, _, name = metric.partition(".")
    if mode is None:
        words = set(name.lower().replace(".", "_").split("_"))
        mode = "min" if words & _LOWER_IS_BETTER else "max"
    sign = 1 if mode == "min" else -1
    ranked = []
    for line in lines:
        value = line.get(section, {}).get(name)
        if value is not None:
            ranked.append((sign * value, line["round"]))
    return min(ranked)[1] if ranked else None


def _adopt_best(best: BestModel, last: int, chosen: int | None, best_round: int | None) -> str | None:
    """Take in format 1's one best model, of the round `chosen`, or set it aside if today's rules choose another.

    Gives the name of its file in `checkpoints/best`.
    """
    kept = versions(best.folder)
    # After an attempt that ended before its first checkpoint, `best.safetensors` may be a later round's.
    adopted = [path for round, path in kept if round <= last]
    if adopted:
        original = adopted[0]
    elif not kept and best.shown.exists():
        original = best.shown
    else:
        return None

    if best_round is not None and best_round != chosen:
        former = best.shown.with_name("former-best.safetensors")
        with writing(former):
            original.rename(former)
        message = "the best round is %s, so the earlier choice is now %s. It has no successor yet"
        log.warning(message, best_round, former)
        return None
    if adopted:
        return original.name
    round = best_round or 0
    return best.save(round, lambda path: shutil.copyfile(original, path), [round])
