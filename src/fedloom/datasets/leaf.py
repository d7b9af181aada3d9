"""LEAF's JSON (Caldas et al. 2018): `train/` and `test/` folders of files with `user_data`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from unicodedata import normalize

from fedloom.datasets.folders import data_files, subfolder
from fedloom.datasets.records import Record, read_records
from fedloom.datasets.users import UserData
from fedloom.errors import InputError


def leaf_files(data: Path, part: str) -> list[Path]:
    """The files of "train" or "test". A site that has `train/` need not have `test/`."""
    folder = subfolder(data, part)
    files = data_files(folder, [".json"]) if folder else []
    if files or (part == "test" and subfolder(data, "train")):
        return files
    raise InputError(f"{data / part} has no .json(.gz) files. Set task.data to the folder that holds train/ and test/.")


def read_leaf(files: Iterable[Path]) -> Iterator[UserData]:
    """`num_samples` is often wrong, so it is not read."""
    for path in files:
        for record in read_records(path):
            yield from _users(record)


def _users(record: Record) -> Iterator[UserData]:
    users, listed = record.fields.get("user_data"), record.fields.get("users")
    if not isinstance(users, dict):
        raise InputError(f"{record.where}: this is not LEAF data, since it has no 'user_data' object.")
    known = {normalize("NFC", user) for user in users}
    for user in listed if isinstance(listed, list) else []:
        if normalize("NFC", str(user)) not in known:
            raise InputError(f"{record.where}: user {user!r} is in 'users' but has no entry in 'user_data'.")
    for user, data in users.items():
        if not isinstance(data, dict) or not all(isinstance(data.get(key), list) for key in "xy"):
            raise InputError(f"{record.where}, user {user!r}: its entry needs the lists 'x' and 'y'.")
        yield UserData(user, data["x"], data["y"], record.where)
