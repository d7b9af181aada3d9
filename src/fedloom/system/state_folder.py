"""The state folder, which keeps noise secrets and their ledgers out of run folders, since people pass those on.

A run's `privacy/id` names its folder there. So a copy of the run, or the run in a new place, has the same ledger.
"""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from fedloom.errors import InputError, UnskippableError
from fedloom.system.files import sync, write_file, writing
from fedloom.system.locks import exclusive_lock

SECRET = "secret"
LEDGER = "ledger"
SECRET_BYTES = 32
_ID = "id"
_ID_DIGITS = 32
_CHOOSE = "Set FEDLOOM_STATE to a folder that is private and that lasts."


def state_folder() -> Path:
    chosen = os.environ.get("FEDLOOM_STATE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    try:
        return platformdirs.user_state_path("fedloom")
    except RuntimeError:
        raise InputError(f"this user has no home folder in which to keep privacy's secrets. {_CHOOSE}") from None


def privacy_folder(holder: Path) -> Path:
    """The folder of the secret and the ledger that `holder`, a run's `privacy/`, names. The first call makes them."""
    with writing(holder):
        holder.mkdir(0o700, parents=True, exist_ok=True)
        with exclusive_lock(holder / "lock"):
            move_out(holder)
            if not (holder / _ID).exists() and not (holder / LEDGER).exists():
                _store(holder, {SECRET: secrets.token_bytes(SECRET_BYTES), LEDGER: b""})
    return find_privacy_folder(holder)


def site_privacy_folder(site: Path, out: Path) -> Path:
    """`privacy_folder` for a worker. A `cluster.site_dir` outside the run keeps the files, since replicas share it."""
    holder = site / "privacy"
    if holder.resolve().is_relative_to(out.resolve()) or (holder / _ID).exists():
        return privacy_folder(holder)
    return holder


def find_privacy_folder(holder: Path) -> Path:
    """`privacy_folder` without moving or making anything. It is `holder` itself if the secret still lies there."""
    if (holder / SECRET).exists():
        return holder
    if not (holder / _ID).exists():
        raise UnskippableError(
            f"{holder} holds neither '{_ID}', which names the run's secret in {state_folder()}, nor '{SECRET}'. "
            "Restore it, or start again with --overwrite."
        )
    folder = _named_by(holder)
    if not os.path.exists(folder / SECRET):
        raise UnskippableError(
            f"the secret that {holder / _ID} names is missing. It should be {folder / SECRET}. Set FEDLOOM_STATE to "
            f"the folder in which the run began, which its hosts must share, or copy privacy/{folder.name}* from "
            "there. Else start again with --overwrite."
        )
    return folder


def move_out(holder: Path) -> None:
    """Move a secret and a ledger that lie in `holder` to the state folder. A crash at any point loses neither."""
    files = {name: (holder / name).read_bytes() for name in (SECRET, LEDGER) if (holder / name).exists()}
    if SECRET in files:
        _store(holder, files)
        (holder / SECRET).unlink()
    elif not (LEDGER in files and _was_moved(holder, files[LEDGER])):
        return
    (holder / LEDGER).unlink(missing_ok=True)
    sync(holder)


def _was_moved(holder: Path, ledger: bytes) -> bool:
    if not (holder / _ID).exists():
        return False
    folder = _named_by(holder)
    return (folder / SECRET).exists() and _id_of((folder / SECRET).read_bytes(), ledger) == folder.name


def _named_by(holder: Path) -> Path:
    name = (holder / _ID).read_text(errors="replace")
    if not re.fullmatch(f"[0-9a-f]{{{_ID_DIGITS}}}", name):
        raise UnskippableError(f"{holder / _ID} is damaged. Restore it, or start again with --overwrite.")
    return state_folder() / "privacy" / name


def _id_of(secret: bytes, ledger: bytes) -> str:
    """A hash of the content, so that a move which is repeated, or made from a backup, finds the up-to-date ledger."""
    return hashlib.sha256(b"id " + secret + ledger).hexdigest()[:_ID_DIGITS]


def _store(holder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files to a new folder in the state folder. `holder` names that folder only once it is whole."""
    state = state_folder()
    folder = state / "privacy" / _id_of(files[SECRET], files.get(LEDGER, b""))
    try:
        state.mkdir(0o700, parents=True, exist_ok=True)
        folder.parent.mkdir(0o700, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
    except OSError as error:
        raise InputError(f"cannot keep privacy's secret in {state}: {error.strerror}. {_CHOOSE}") from None
    try:
        for name, content in files.items():
            write_file(draft / name, [content], 0o600)
        if not folder.exists():
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    sync(folder.parent)
    sync(state)
    write_file(holder / _ID, [folder.name.encode()])
