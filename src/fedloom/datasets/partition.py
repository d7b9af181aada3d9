"""Cut one data set into clients."""

import logging
import unicodedata
from array import array
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator
from torch.utils.data import Dataset, TensorDataset

from fedloom.datasets.cells import GAPS
from fedloom.datasets.persons import numbered
from fedloom.datasets.subsets import Subsets
from fedloom.errors import InputError, suggest
from fedloom.model.seeding import split_seed

_BY_CLASS = ("dirichlet_by_class", "dirichlet_balanced")
#: A split by class is drawn again, up to so often, until each client has this many examples.
_MOST_DRAWS = 1000
_FEWEST_EXAMPLES = 10
#: The partitions for which each key has a meaning.
_OWN_KEYS = {
    "clients": ("iid", "dirichlet", *_BY_CLASS, "shards", "quantity"),
    "alpha": ("dirichlet", *_BY_CLASS, "quantity"),
    "shards_per_client": ("shards",),
}

log = logging.getLogger(__name__)


class Labels:
    """A name for each of many examples, kept as its code."""

    def __init__(self) -> None:
        self._names: dict[str, int] = {}
        self._codes = array("i")

    def code(self, name: str) -> int:
        return self._names.setdefault(name, len(self._names))

    def add(self, name: str) -> None:
        self._codes.append(self.code(name))

    def extend(self, codes: np.ndarray) -> None:
        self._codes.frombytes(codes.astype(np.int32).tobytes())

    def codes(self) -> np.ndarray:
        """Each example's code, which tells nothing of its name."""
        return np.frombuffer(self._codes, np.int32)

    def arrays(self) -> dict[str, np.ndarray]:
        """The sorted `names`, and each example's place among them."""
        names, places = np.unique(np.array(list(self._names), str), return_inverse=True)
        return {"names": names, "codes": places.astype(np.int32)[self.codes()]}


class Partition(BaseModel):
    """A rule that gives every example to exactly one client, and every client at least one example.

    - `iid`: equal sizes, at random.
    - `dirichlet`: equal sizes; a client's mix of labels is drawn from Dir(alpha).
    - `dirichlet_by_class`: each class is shared out among the clients by Dir(alpha), so their sizes differ.
    - `dirichlet_balanced`: the same, but a client that has reached the mean size gets no further class.
    - `shards`: examples are sorted by label and cut into shards; a client gets `shards_per_client`.
    - `quantity`: sizes are drawn from Dir(alpha); labels are at random.
    - `column`: a client for each distinct label, named after it.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Literal["iid", "dirichlet", "dirichlet_by_class", "dirichlet_balanced", "shards", "quantity", "column"] = (
        "iid"
    )
    clients: PositiveInt = 10
    alpha: float = Field(default=0.5, ge=1e-12, le=1e12)
    shards_per_client: PositiveInt = 2
    #: In a task that reads records or a table: the column that the labels come from.
    column: str | None = None
    #: By default the job's, or the one that the program has given to `torch.manual_seed`.
    seed: NonNegativeInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        for key, names in _OWN_KEYS.items():
            if self.name not in names and getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"'{key}' has no meaning for '{self.name}'. Set name: {' or '.join(names)}")
        return self

    @property
    def needs_labels(self) -> bool:
        return self.name in ("dirichlet", *_BY_CLASS, "shards", "column")

    def split(self, dataset: Dataset, labels: Any = None, persons: Any = None) -> Mapping[str, Dataset]:
        """Each client's part of `dataset`, made on demand. A `TensorDataset` gives `TensorDataset`s.

        `labels` has a number or a string for each example. By default they are `dataset.targets`,
        or else the second item of each example. Of examples that are dicts, they are the item `column`, or `label`.

        With `persons`, an id for each example, whole persons are dealt out, each by the label of their first example.
        """
        size = len(dataset)  # type: ignore[arg-type]
        if labels is None and size and (self.column or self.needs_labels) and _has_dicts(dataset):
            labels = _column_of(dataset, size, self.column)
        if labels is None and self.column:
            raise InputError(f"partition.column is '{self.column}', but this data has no columns. Remove the key.")
        if labels is None and self.needs_labels:
            labels = _labels_of(dataset, size)
        return Subsets(dataset, self.indices(size, labels, persons))

    def by_names(self, names: np.ndarray, codes: np.ndarray, persons: Any = None) -> dict[str, np.ndarray]:
        """As `indices`, with the labels given as the arrays that `Labels` makes."""
        parts = self.indices(len(codes), codes, persons)
        if self.name == "column":
            parts = {str(names[int(code)]): rows for code, rows in parts.items()}
            _warn_of_names(list(parts))
        return parts

    def indices(self, size: int, labels: Any = None, persons: Any = None) -> dict[str, np.ndarray]:
        """Each client's rows, in rising order, among `size` examples."""
        if persons is None or not size:
            return self._deal(size, labels, "examples")
        owners, firsts = numbered(_classes(persons, size, "person")[1])
        first_labels = None
        if self.needs_labels:
            names, classes = _classes(labels, size)
            first_labels = np.array(names)[classes[firsts]]
            if self.name == "column" and (moved := np.count_nonzero(classes != classes[firsts][owners])):
                log.warning("%d examples go to the client of their person's first one, and not to their own.", moved)
        parts = self._deal(len(firsts), first_labels, "persons")
        homes = np.empty(len(firsts), np.int64)
        for place, own in enumerate(parts.values()):
            homes[own] = place
        return dict(zip(parts, _rows_by_class(homes[owners]), strict=True))

    def _deal(self, size: int, labels: Any, units: str) -> dict[str, np.ndarray]:
        if self.needs_labels:
            names, classes = _classes(labels, size)
        if self.name == "column":
            _warn_of_names(names)
            return dict(zip(names, _rows_by_class(classes), strict=True)) if size else {}
        pieces = self.clients * (self.shards_per_client if self.name == "shards" else 1)
        if pieces > size:
            what = "shards" if self.name == "shards" else "clients"
            raise InputError(f"{size} {units} cannot fill {pieces} {what}. Lower partition.clients.")

        random = np.random.default_rng(split_seed() if self.seed is None else self.seed)
        order = random.permutation(size)
        if self.name == "iid":
            parts = np.array_split(order, self.clients)
        elif self.name == "quantity":
            shares = _softmax(_log_gamma(random, self.alpha, self.clients))
            sizes = 1 + random.multinomial(size - self.clients, shares)
            parts = np.split(order, sizes.cumsum()[:-1])
        elif self.name == "shards":
            shards = np.array_split(np.concatenate(_rows_by_class(classes, order)), pieces)
            shards_of_clients = random.permutation(pieces).reshape(self.clients, -1)
            parts = [np.concatenate([shards[shard] for shard in own]) for own in shards_of_clients]
        elif self.name in _BY_CLASS:
            pools = _rows_by_class(classes, order)
            counts = _counts_by_class([len(pool) for pool in pools], self, random)
            owners = np.concatenate([np.repeat(np.arange(self.clients), of_class) for of_class in counts])
            rows = np.concatenate(pools)
            parts = [rows[places] for places in _rows_by_class(owners)]
        else:
            parts = _dirichlet(_rows_by_class(classes, order), self.clients, self.alpha, random)
        return {str(client): np.sort(rows) for client, rows in enumerate(parts)}


IID = Partition()


def _dirichlet(pools: list[np.ndarray], clients: int, alpha: float, random: np.random.Generator) -> list[np.ndarray]:
    """Clients draw without replacement. When a class runs out, a client goes on with its other ones."""
    left = np.array([len(pool) for pool in pools])
    quota, larger = divmod(int(left.sum()), clients)
    parts = []
    for client in range(clients):
        log_shares = _log_gamma(random, alpha, len(pools))
        taken = np.zeros_like(left)
        size = quota + 1 if client < larger else quota
        while missing := size - taken.sum():
            (available,) = np.nonzero(taken < left)
            taken[available] += random.multinomial(missing, _softmax(log_shares[available]))
            taken = np.minimum(taken, left)
        left -= taken
        parts.append(np.concatenate([pools[c][left[c] : left[c] + taken[c]] for c in np.flatnonzero(taken)]))
    # The last clients got what was left over, which their ids should not tell.
    return [parts[client] for client in random.permutation(clients)]


def _counts_by_class(sizes: list[int], rule: Partition, random: np.random.Generator) -> np.ndarray:
    """How many examples of each class each client gets (Yurochkin et al. 2019)."""
    mean = sum(sizes) / rule.clients
    fewest = max(1, min(_FEWEST_EXAMPLES, int(mean / 2)))
    # With many clients and classes a draw is slow, and would rarely do better than the one before.
    draws = max(10, min(_MOST_DRAWS, 20_000_000 // (rule.clients * len(sizes))))
    for _ in range(draws):
        counts = np.zeros((len(sizes), rule.clients), np.int64)
        totals = np.zeros(rule.clients, np.int64)
        for label, size in enumerate(sizes):
            logs = _log_gamma(random, rule.alpha, rule.clients)
            if rule.name == "dirichlet_balanced":
                logs[totals >= mean] = -np.inf
            shares = _softmax(logs).cumsum()
            counts[label] = np.diff((shares / shares[-1] * size).astype(np.int64), prepend=0)
            totals += counts[label]
        if totals.min() >= fewest:
            return counts
    raise InputError(
        f"in {draws} draws of {rule.name}, some client always got under {fewest} examples. Raise partition.alpha, "
        "lower partition.clients, or use dirichlet, whose clients have equal sizes."
    )


def _log_gamma(random: np.random.Generator, alpha: float, size: int) -> np.ndarray:
    """Logs of Gamma(alpha) draws, as Gamma(alpha + 1)·U^(1/alpha). The draws themselves underflow."""
    return np.log(random.gamma(alpha + 1, size=size)) - random.exponential(size=size) / alpha


def _softmax(logs: np.ndarray) -> np.ndarray:
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()


def _warn_of_names(clients: list[str]) -> None:
    if gap := next((name for name in clients if name.casefold() in GAPS), None):
        log.warning("the examples whose client is %r make one client. If that marks a gap, fill it in.", gap)
    first_spellings: dict[str, str] = {}
    twins = []
    for name in dict.fromkeys(clients):
        key = "".join(unicodedata.normalize("NFKC", name).casefold().split())
        first = first_spellings.setdefault(key, name)
        if first != name:
            twins.append((first, name))
    if twins:
        more = f", as do {len(twins) - 1:,} more" if len(twins) > 1 else ""
        log.warning(
            "the clients %r and %r differ only in case or spaces%s. Spell them alike to make one.", *twins[0], more
        )


def _rows_by_class(classes: np.ndarray, order: np.ndarray | None = None) -> list[np.ndarray]:
    """The rows of each class: in rising order, or as `order` has them."""
    by_class = np.argsort(classes, kind="stable") if order is None else order[np.argsort(classes[order], kind="stable")]
    return np.split(by_class, np.bincount(classes).cumsum()[:-1])


def _classes(labels: Any, size: int, what: str = "label") -> tuple[list[str], np.ndarray]:
    """The distinct labels, and each example's index among them."""
    values = np.asarray(labels.cpu() if isinstance(labels, torch.Tensor) else labels)
    if values.shape not in ((size,), (size, 1)):
        raise InputError(
            f"this partition needs one {what} for each of {size} examples, and got shape {values.shape}. "
            f"Pass {what}s= with a number or a string for each."
        )
    values = values.astype(str) if values.dtype == object else values
    names = np.unique(values)  # `return_inverse` would take several times the memory.
    return [str(name) for name in names], np.searchsorted(names, values.reshape(size))


def _has_dicts(dataset: Any) -> bool:
    """Whether the examples are dicts. To fetch one may draw random numbers, so that is the last resort."""
    if type(dataset) is TensorDataset or hasattr(dataset, "targets"):
        return False
    return isinstance(dataset[0], Mapping)


def _column_of(dataset: Any, size: int, column: str | None) -> Any:
    names = list(dataset[0])
    name = column or ("labels" if "labels" in names else "label")
    if name not in names:
        advice = f"Pass labels=, or set partition.column. {suggest(name, names)}"
        raise InputError(f"the examples have no '{name}' to be grouped by. {advice}")
    if hasattr(dataset, "select_columns"):  # With only this column, a Hugging Face data set decodes no picture.
        return dataset.with_format(None).select_columns(name)[:][name]
    return [_plain_label(dataset[row][name]) for row in range(size)]


def _plain_label(label: Any) -> Any:
    return label.tolist() if isinstance(label, torch.Tensor) else label


def _labels_of(dataset: Dataset, size: int) -> Any:
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        return dataset.tensors[1]
    if hasattr(dataset, "targets") and getattr(dataset, "target_transform", None) is None:
        return dataset.targets
    labels = []
    for row in range(size):
        example = dataset[row]
        if not isinstance(example, tuple | list) or len(example) < 2:
            raise InputError("the examples are not (input, label) pairs. Pass labels= to the partition.")
        labels.append(_plain_label(example[1]))
    return labels
