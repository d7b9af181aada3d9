"""Data that comes divided by user: LEAF's JSON (Caldas et al. 2018), and TensorFlow Federated's HDF5 files."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from fedloom.datasets.copies import refuse_copies
from fedloom.datasets.folders import data_files, subfolder
from fedloom.datasets.mapped import Arrays
from fedloom.datasets.records import DataRecord, read_records
from fedloom.datasets.subsets import Subsets, consecutive
from fedloom.errors import InputError, require

MAX_ID = 256


class UserData(NamedTuple):
    """Some or all of one user's examples, as a file has them."""

    user: str
    x: Any
    y: Any
    where: str


def stack_users(parts: Iterable[UserData], encode: Callable[[Any, Any], tuple[np.ndarray, np.ndarray]]) -> Arrays:
    """All examples, ordered by user. `encode` makes arrays of x and y, or says why not in a `ValueError`."""
    by_user: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
    shape = None
    for part in parts:
        try:
            if len(part.user) > MAX_ID:
                raise ValueError(f"an id may have at most {MAX_ID} characters")
            if len(part.x) != len(part.y):
                raise ValueError(f"'x' has {len(part.x)} examples and 'y' has {len(part.y)}")
            own = by_user[part.user]
            if len(part.y):
                x, y = encode(part.x, part.y)
                shape = shape or x.shape[1:]
                if x.shape[1:] != shape:
                    raise ValueError(f"its examples have shape {x.shape[1:]}, and earlier ones {shape}")
                own.append((x, y))
        except ValueError as error:
            raise InputError(f"{part.where}, user {part.user[:MAX_ID]!r}: {error}.") from None
    users = sorted(by_user)
    pieces = [piece for user in users for piece in by_user[user]] or [(np.empty(0), np.empty(0))]
    return {
        "users": np.array(users, dtype=str),
        "ends": np.cumsum([sum(len(y) for _, y in by_user[user]) for user in users], dtype=np.int64),
        "x": np.concatenate([x for x, _ in pieces]),
        "y": np.concatenate([y for _, y in pieces]),
    }


def user_datasets(arrays: Arrays, limit: int | None, *, keep_empty: bool) -> Mapping[str, Dataset]:
    """A view of the arrays for each of the first `limit` users."""
    rows = consecutive(arrays["users"][:limit].tolist(), arrays["ends"])
    everyone = TensorDataset(torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"]))
    return Subsets(everyone, {user: span for user, span in rows.items() if span or keep_empty})


def leaf_files(data: Path, part: str) -> list[Path]:
    """The files of "train" or "test". A site that has `train/` need not have `test/`."""
    folder = subfolder(data, part)
    files = data_files(folder, [".json"]) if folder else []
    if files or (part == "test" and subfolder(data, "train")):
        return files
    raise InputError(f"{data / part} has no .json(.gz) files. Set task.data to the folder that holds train/ and test/.")


def read_leaf(files: Sequence[Path]) -> Iterator[UserData]:
    """The users in LEAF's files. The field `num_samples` is often wrong, so it is not read."""
    refuse_copies(files)
    for path in files:
        for record in read_records(path):
            yield from _users(record)


def _users(record: DataRecord) -> Iterator[UserData]:
    users = record.fields.get("user_data")
    listed = record.fields.get("users")
    if not isinstance(users, dict):
        raise InputError(f"{record.where}: this is not LEAF data, since it has no 'user_data' object.")
    known = {normalize("NFC", user) for user in users}
    if not isinstance(listed, list):
        listed = []
    for user in listed:
        if normalize("NFC", str(user)) not in known:
            raise InputError(f"{record.where}: user {user!r} is in 'users' but has no entry in 'user_data'.")
    for user, data in users.items():
        if not isinstance(data, dict) or not all(isinstance(data.get(key), list) for key in "xy"):
            raise InputError(f"{record.where}, user {user!r}: its entry needs the lists 'x' and 'y'.")
        yield UserData(user, data["x"], data["y"], record.where)


def tff_files(data: Path, only_digits: bool) -> list[Path]:
    """The HDF5 files. If both of the published editions are there, those of the one asked for."""
    files = data_files(data, [".h5", ".hdf5"])
    return [path for path in files if ("digitsonly" in path.name) == only_digits] or files


def read_tff(files: Sequence[Path]) -> Iterator[UserData]:
    h5py = require("h5py", "hdf5")
    refuse_copies(files)
    for path in files:
        try:
            with h5py.File(path, "r") as file:
                for writer, group in file["examples"].items():
                    yield UserData(writer, group["pixels"][:], group["label"][:], str(path))
        except OSError as error:
            raise InputError(f"{path} is cut off, or is not HDF5: {error}") from None
        except (KeyError, AttributeError, TypeError, ValueError):
            raise InputError(f"{path} is not FEMNIST: it needs examples/WRITER/pixels and label.") from None
