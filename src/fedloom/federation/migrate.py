"""Bringing a site's or a federation's folder from the first format to the present one, whenever it is opened.

The first format had no checksums. Each file is converted on its own and atomically, so a crash loses nothing, and the
next opening goes on. A file that fits neither format is left as it is, and its reader reports it as damaged.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.federation import folders, policy, runs
from fedloom.federation.offer import Offer, id_of
from fedloom.system.files import write_sealed, writing

Conversion = Callable[[], None]


def migrate_federation(folder: Path) -> None:
    _convert(partial(_federation_conversions, folder), folder / ".lock")


def migrate_site(folder: Path) -> None:
    # `fedloom site serve` holds the site's `.lock` for as long as it runs.
    _convert(partial(_site_conversions, folder), folder / ".migration.lock")


def _convert(find: Callable[[], Iterator[Conversion]], lock: Path) -> None:
    """A folder of the present format is not written to, so reading it needs no right to write."""
    if next(find(), None) is None:
        return
    with folders.locked(lock):
        for conversion in find():  # anew, since another process may have had the lock first
            conversion()


def _read_bytes(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def _read_unsealed(path: Path) -> dict[str, Any] | None:
    """The JSON object in a file that has no checksum. A site may be named `crc`, so the key alone does not tell."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(content, dict) or isinstance(content.get("crc"), int):
        return None
    return content


def _federation_conversions(folder: Path) -> Iterator[Conversion]:
    path = folder / folders.MEMBERS
    members = _read_unsealed(path)
    if members is not None and folders.MEMBERS_KEY not in members:  # the first format has them at the top
        yield partial(write_sealed, path, {folders.MEMBERS_KEY: members}, indent=1)


def _site_conversions(site: Path) -> Iterator[Conversion]:
    for path in site.glob("jobs/*/decision"):
        if _read_bytes(path) in (b"approved", b"refused"):
            yield partial(_seal_decision, path)

    for path in site.glob("jobs/*/breach.json"):
        refusal = _read_unsealed(path)
        if refusal is not None and refusal.keys() <= {"reason", "hold", "under"}:
            yield partial(write_sealed, path, refusal)

    old_runs = [path.parent for path in site.glob("runs/*/name")]
    has_pseudonyms = (site / folders.PSEUDONYMS).exists() or any(site.glob(f"runs/*/{folders.CLIENT_IDS}"))
    if old_runs and not has_pseudonyms:
        yield partial(_record_runs_without_pseudonyms, site, old_runs)
    for run in old_runs:
        if not (run / runs.RECORD).exists():
            yield partial(_record_run, run)

    for path in site.glob("runs/*.examples"):
        yield partial(_seal_digests, path)


def _seal_decision(path: Path) -> None:
    """The first format has the bare word. An approval now names the whole hash of the offer that it is for."""
    verdict = path.read_text()
    offer = _read_bytes(path.with_name("offer.json")) or b""
    if verdict == "approved" and id_of(offer) != path.parent.name:
        with writing(path):
            path.unlink()  # the offer is lost, and the approval must not pass to whatever takes its place
        return
    # With no mark, the approval keeps the name under which the ledger has what it has spent.
    write_sealed(path, {"verdict": verdict, "offer": hashlib.sha256(offer).hexdigest(), "mark": ""})


def _name_of(run: Path) -> str:
    return (run / "name").read_text(errors="replace")


def _record_runs_without_pseudonyms(site: Path, old_runs: list[Path]) -> None:
    """The masters of these runs know the clients' own ids, so the runs keep them. Each is noted with its data sets."""
    with_state = {folder.name for folder in site.glob("state/*/*")}
    data_sets = {}
    for run in old_runs:
        name = _name_of(run)
        job_id = run.name.partition(".")[0]
        offer = _read_bytes(site / "jobs" / job_id / "offer.json") or b""
        has_trained = name in with_state or (run / "metrics.jsonl").exists()
        if has_trained and id_of(offer) == job_id:  # without its offer, the run cannot go on
            with suppress(InputError):
                data_sets[name] = policy.trained_on(Offer.read(offer).job)
    write_sealed(site / folders.PSEUDONYMS, {"earlier_runs": data_sets, "pseudonyms": {}})


def _record_run(run: Path) -> None:
    """The first format has a file for each field. It also promised to keep every run, so these are never deleted."""
    received = (_read_bytes(run / "received") or b"").decode(errors="replace")
    if not re.fullmatch("[0-9a-f]{64}", received):
        received = ""
    runs.write_record(run, _name_of(run), received, permanent=True)


def _seal_digests(path: Path) -> None:
    """The first format has the digests of the examples behind the last statistics as bare bytes."""
    sealed = path.with_name(f"{path.name}.json")
    with writing(sealed):
        if not sealed.exists():
            write_sealed(sealed, {"digests": path.read_bytes().hex()})
        path.unlink()
