"""Data that comes divided by user, as in LEAF and TensorFlow Federated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from fedloom.datasets.mapped import Arrays
from fedloom.datasets.subsets import Subsets, consecutive
from fedloom.errors import InputError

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
