"""Predict the next character of Shakespeare's plays, with a client for each role (Caldas et al. 2018)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.data import Dataset

from fedloom.config.components import ParentKeys
from fedloom.datasets.mapped import parse_once
from fedloom.datasets.users import leaf_files, read_leaf, stack_users, user_datasets
from fedloom.tasks.splits import SplitClassifier

#: The 95 printable ASCII characters, from the space on, and one code for all others.
VOCABULARY = 96


class Shakespeare(SplitClassifier):
    """`data` holds LEAF's `train/` and `test/`."""

    classes = VOCABULARY

    def __init__(
        self,
        data: Path,
        max_clients: PositiveInt | None = None,
        hidden: PositiveInt = 256,
        layers: PositiveInt = 2,
        **kwargs: ParentKeys,
    ):
        super().__init__(**kwargs)
        self.data = Path(data)
        self.max_clients = max_clients
        self.hidden = hidden
        self.layers = layers

    def model(self) -> nn.Module:
        return self.network(classes=VOCABULARY)

    def network(self, classes: int) -> nn.Module:
        return CharLstm(self.hidden, self.layers)

    def all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        return self._roles("train")

    def default_test_data(self) -> Mapping[str, Dataset] | None:
        return self._roles("test") or None

    def _roles(self, part: str) -> Mapping[str, Dataset]:
        files = leaf_files(self.data, part)
        arrays = parse_once(files, "shakespeare", lambda: stack_users(read_leaf(files), _encode))
        return user_datasets(arrays, self.max_clients, keep_empty=part == "train")


class CharLstm(nn.Module):
    def __init__(self, hidden: int, layers: int):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.lstm = nn.LSTM(8, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, VOCABULARY)

    def forward(self, codes: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(codes.long()))
        return self.head(states[:, -1])


def _encode(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    x = _composed(x)
    y = _composed(y)
    for number, (text, following) in enumerate(zip(x, y, strict=True), 1):
        if not isinstance(text, str) or not text or len(text) != len(x[0]):
            raise ValueError(f"example {number} of 'x' must be a text, not empty and as long as the first")
        if not isinstance(following, str) or len(following) != 1:
            raise ValueError(f"example {number} of 'y' must be one character, and is {following!r:.40}")
    return _codes(x).reshape(len(x), -1), _codes(y).astype(np.int64)


def _composed(texts: list[Any]) -> list[Any]:
    """A letter with its accent is one character, and a no-break space is a space."""
    return [normalize("NFC", text).replace("\xa0", " ") if isinstance(text, str) else text for text in texts]


def _codes(texts: list[str]) -> np.ndarray:
    points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    return np.minimum(points - 32, VOCABULARY - 1).astype(np.uint8)  # Unsigned: control codes wrap around.
