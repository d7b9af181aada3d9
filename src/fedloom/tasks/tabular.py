"""Classification or regression on tables, with a file for each site or a column that names the client."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from fedloom.config.components import ParentKeys
from fedloom.datasets.cells import category, spelling
from fedloom.datasets.copies import refuse_copies
from fedloom.datasets.features import Column, Key, Schema
from fedloom.datasets.folders import tables_in, unpacked_name
from fedloom.datasets.mapped import Arrays, parse_once
from fedloom.datasets.partition import Partition
from fedloom.datasets.persons import person_ids, with_person_ids
from fedloom.datasets.reporting import reporting
from fedloom.datasets.subsets import Subsets, consecutive, holdout
from fedloom.datasets.table import OtherTableError, column_key
from fedloom.datasets.text import Encoding
from fedloom.errors import InputError, suggest
from fedloom.task import Metric
from fedloom.tasks.classifier import Classifier
from fedloom.tasks.models import FillGaps, Scale, Standardize, dense

Value = bool | int | float | str
#: Values that count as one category.
_Joined = Annotated[list[Value], Field(min_length=1)]
_CentreAndSpread = Annotated[list[FiniteFloat], Field(min_length=2, max_length=2)]
#: Under DP-SGD, an example's error counts in the figures up to so many times `target_scale`.
_LARGEST_ERROR = 4.0
_LARGEST_SCALE = 1e18
_SUFFIXES = (".csv", ".tsv", ".data")
_OTHERS = (".parquet", ".arrow", ".feather", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

log = logging.getLogger(__name__)


class LabelColumns(NamedTuple):
    """The columns that say whose a row is."""

    client: str | None
    person: str | None


#: Gets the task, its files, and the number of rows up to the end of each. Gives a mask of the rows.
RowChoice = Callable[["Csv", list[Path], LabelColumns, list[int]], np.ndarray]


class _DealtTable(NamedTuple):
    files: list[Path]
    #: The number of rows up to the end of each file.
    ends: np.ndarray
    dataset: TensorDataset
    #: The places of each client's rows.
    rows: Mapping[str, np.ndarray | range]


class _InUnits(nn.Module):
    """Scales the network's output to the target's units."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, output: Tensor) -> Tensor:
        return output.flatten() * self.scale


class Csv(Classifier):
    """With `classes` it classifies; without, it predicts a number."""

    _meaning_keys = ("classes", "features", "categories", "target_scale", "scale")
    #: A federation's site sets it, to keep new rows waiting.
    rows_in_use: RowChoice | None = None

    def __init__(
        self,
        data: Path | list[Path],
        target: str,
        features: list[str] | None = None,
        classes: Annotated[list[Value | list[Value]], Field(min_length=2)] | None = None,
        categories: dict[str, Annotated[list[Value | _Joined], Field(min_length=1)]] | None = None,
        missing: dict[str, list[Value]] | None = None,
        columns: list[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        partition: Partition | None = None,
        validation: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        test: Path | list[Path] | None = None,
        hidden: list[PositiveInt] | None = None,
        standardize: bool = True,
        target_scale: PositiveFloat = 1.0,
        encoding: Encoding | None = None,
        person: str | None = None,
        scale: dict[str, _CentreAndSpread] | None = None,
        **kwargs: ParentKeys,
    ):
        classifier_keys = [key for key, value in kwargs.items() if value]
        if classifier_keys and not classes:
            raise InputError(f"task.{classifier_keys[0]} is for a classifier. Remove it, or set task.classes.")
        if classes and target_scale != 1:
            raise InputError("task.target_scale is for a target that is a number. Remove it, or task.classes.")
        self.data = data
        self.test = test
        self.partition = partition
        self.validation = validation
        self.hidden = hidden or []
        self.standardize = standardize
        self.target_scale = target_scale
        self.group_by = partition.column if partition else None
        if partition and partition.name == "column" and not partition.column:
            raise InputError("task.partition.column must name the column that holds each row's client.")
        self.person_column = column_key(person) if person else None
        not_features = [name for name in (target, self.group_by, person) if name]
        if features is None:
            others = set(map(column_key, not_features))
            features = [name for name in columns or [] if column_key(name) not in others]
        if not features:
            raise InputError("task.features must list the columns that the model reads, so that all sites agree.")
        categories = categories or {}
        missing = missing or {}
        _check_names("task.categories", categories, features)
        _check_names("task.missing", missing, [*features, target])
        self.scale = scale or {}
        _check_scale(self.scale, features, categories)
        if columns:
            _check_names("task.columns", [*features, *not_features], columns)
        if column_key(target) in map(column_key, features):
            raise InputError(f"task.features has the target, '{target}'. Remove it there.")
        if self.person_column in [column_key(name) for name in (*features, target)]:
            raise InputError(f"the model would learn the persons' ids. Remove '{person}' from task.features or target.")
        # Numbers with no public scale come first, for Standardize.
        in_order = sorted(features, key=lambda name: (name in categories, name in self.scale))
        gaps = {name: [category(gap) for gap in values] for name, values in missing.items()}
        inputs = [Column(name, _codes(categories.get(name), name), gaps.get(name, [])) for name in in_order]
        output = Column(target, _codes(classes, target), gaps.get(target, ()), required=True, is_target=True)
        self.schema = Schema(inputs, output, columns, decimal, encoding)
        #: The keys that make the model and read a row for it. They name no file.
        self.description: dict[str, Any] = {
            "target": target,
            "features": features,
            "classes": classes,
            "categories": categories,
            "missing": missing,
            "columns": columns,
            "decimal": decimal,
            "hidden": self.hidden,
            "standardize": standardize,
            "target_scale": target_scale,
        }
        if self.scale:
            self.description["scale"] = self.scale
        self.classes = self.schema.target.width
        super().__init__(**kwargs)

    @property
    def levels(self) -> dict[str, list[str]]:
        """The names of the values of each column that has categories or classes."""
        listed = self.description["categories"] | {self.schema.target.name: self.description["classes"]}
        return {column: [_name_of(value) for value in values] for column, values in listed.items() if values}

    @property
    def makes_its_own_data(self) -> bool:
        """Such a subclass may lay out its data sets in any way."""
        return any(getattr(type(self), name) is not getattr(Csv, name) for name in ("clients", "validation_data"))

    def rows_by_file(self, masks: Mapping[str, np.ndarray]) -> dict[Path, np.ndarray]:
        """Turns a mask of each client's rows, validation data included, into one of each file's rows."""
        table = self._table
        marked = np.zeros(len(table.dataset), bool)
        for client, mask in masks.items():
            marked[table.rows[client]] = mask
        return dict(zip(table.files, np.split(marked, table.ends[:-1]), strict=True))

    def _begin_analysis(self) -> None:
        """An analysis reads all rows in float64, and leaves out by itself those that have no target."""
        self.validation = 0.0
        self.schema = replace(self.schema, exact=True)
        self._allow_gaps_in_target()

    def _allow_gaps_in_target(self) -> None:
        """A class can be a gap only in float64."""
        if self.schema.exact or not self.schema.target.codes:
            self.schema = replace(self.schema, target=replace(self.schema.target, required=False))

    def _for_analysis(self, data: Dataset) -> dict[str, np.ndarray]:
        assert isinstance(data, TensorDataset)
        return self.schema.columns_of(*(tensor.numpy() for tensor in data.tensors))

    def model(self) -> nn.Module:
        inputs = self.schema.features
        first = self._first_layer()
        network = self.network(inputs=sum(column.width for column in inputs), outputs=self.schema.target.width)
        # A Sequential's own layers keep their numbers, by which stored runs and client.local name them.
        layers = [first, *network] if type(network) is nn.Sequential else [first, network]
        if not self.schema.target.codes:
            layers.append(_InUnits(self.target_scale))
        return nn.Sequential(*layers)

    def network(self, inputs: int, outputs: int) -> nn.Module:
        """What follows the scaling of the columns."""
        return nn.Sequential(*dense([inputs, *self.hidden, outputs]))

    def _first_layer(self) -> nn.Module:
        numbers = [column.name for column in self.schema.features if not column.codes]
        public = [self.scale[name] for name in numbers if name in self.scale]
        others = len(numbers) - len(public)
        if not public:
            return Standardize(others) if self.standardize else FillGaps()
        rest = Standardize(others) if self.standardize and others else FillGaps()
        return nn.Sequential(Scale(others, public), rest)

    def clients(self) -> Mapping[str, Dataset]:
        return self._parts[0]

    def validation_data(self, client: str) -> Dataset | None:
        return self._parts[1].get(client)

    def test_data(self) -> Mapping[str, Dataset] | None:
        if not self.test:
            return None
        files = self._files(self.test)
        arrays, dataset = self._read(files, None)
        return Subsets(dataset, consecutive(_client_ids(files), arrays["ends"]))

    def tests_on_trained_persons(self) -> bool:
        """Whether `test` has a person of `data`, as far as its files are at hand and have the persons' column."""
        if not (self.test and self.person_column):
            return False
        schema = replace(self.schema, needs_person=False)
        try:
            with reporting([]):
                trained = self._files(self.data, apart_from=self.test)
                files = [*trained, *self._files(self.test)]
                settings = schema, None, self.person_column
                arrays = parse_once(files, settings, lambda: schema.read(files, None, self.person_column))
        except (InputError, OSError):  # whoever scores the test data reports what is wrong with it
            return False
        end = arrays["ends"][len(trained) - 1]
        return bool(np.isin(arrays["persons"][end:], arrays["persons"][:end]).any())

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        if self.schema.target.codes:
            return super().loss(output, target)
        return nn.functional.mse_loss(output, target) / self.target_scale**2

    def metrics(self) -> Mapping[str, Metric]:
        if self.schema.target.codes:
            return super().metrics()
        return {"mae": lambda output, target, model: nn.functional.l1_loss(output, target)}

    @property
    def _bounds_of_means(self) -> dict[str, float]:
        if self.schema.target.codes:
            return super()._bounds_of_means
        return {"loss": _LARGEST_ERROR**2, "mae": _LARGEST_ERROR * self.target_scale}

    @cached_property
    def _parts(self) -> tuple[Subsets, Subsets]:
        """The clients' training data, and their validation data."""
        return holdout(self._table.dataset, self._table.rows, self.validation)

    @cached_property
    def _table(self) -> _DealtTable:
        files = self._files(self.data, apart_from=self.test)
        arrays, dataset = self._read(files, self.group_by, self.person_column)
        if self.schema.target.required and not self.schema.target.codes:
            size = float(abs(arrays["y"]).mean())
            if size > 100 * self.target_scale:
                log.warning("the target is about %.1g, which trains badly. Set task.target_scale near that.", size)
        rows: Mapping[str, Any]
        if not self.partition:
            rows = consecutive(_client_ids(files), arrays["ends"])
        elif self.group_by:
            rows = self.partition.by_names(arrays["names"], arrays["codes"], person_ids(dataset))
        else:
            rows = self.partition.indices(len(dataset), arrays["y"], person_ids(dataset))
        return _DealtTable(files, arrays["ends"], dataset, rows)

    def _read(self, files: list[Path], group_by: str | None, person: str | None = None) -> tuple[Arrays, TensorDataset]:
        arrays = parse_once(files, (self.schema, group_by, person), lambda: self.schema.read(files, group_by, person))
        if self.rows_in_use:
            used = self.rows_in_use(self, files, LabelColumns(group_by, person), arrays["ends"].tolist())
            arrays = only_rows(used, arrays)
        dataset = TensorDataset(torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"]))
        return arrays, with_person_ids(dataset, arrays["persons"] if person else None)

    def _files(self, given: Path | list[Path], apart_from: Path | list[Path] | None = None) -> list[Path]:
        """A folder's files leave out those that `apart_from` names."""
        files = []
        for path in _paths(given):
            files += tables_in(path, _SUFFIXES, _OTHERS, _paths(apart_from), self._fits) if path.is_dir() else [path]
        if not files:
            suffixes = ", ".join(_SUFFIXES + _OTHERS)
            raise InputError(f"there is no {suffixes} file to read in {given}. Name the files themselves.")
        refuse_copies(files)
        return files

    def _fits(self, file: Path) -> bool:
        try:
            with reporting([]):
                return bool(self.schema.open(file))
        except OtherTableError:
            return False


def only_rows(used: np.ndarray, arrays: Arrays) -> Arrays:
    if used.all():
        return arrays
    by_row = [name for name, array in arrays.items() if len(array) and name not in ("ends", "names")]
    kept = arrays | {name: arrays[name][used] for name in by_row}
    kept["ends"] = np.concatenate([[0], used.cumsum()])[arrays["ends"]]
    return kept


def _check_names(key: str, names: Sequence[str] | Mapping[str, object], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"{key}: '{name}' is not among the task's columns. {suggest(name, known)}")


def _check_scale(scale: Mapping[str, list[float]], features: list[str], categories: Mapping[str, object]) -> None:
    _check_names("task.scale", scale, features)
    for name, (centre, spread) in scale.items():
        if name in categories:
            raise InputError(f"task.scale: '{name}' has categories, and only numbers are scaled. Remove it there.")
        if spread <= 0:
            raise InputError(f"task.scale: the spread of '{name}' must be above 0. Give [centre, spread].")
        if spread < 1 / _LARGEST_SCALE or max(abs(centre), spread) > _LARGEST_SCALE:
            raise InputError(
                f"task.scale: the numbers of '{name}' would overflow in float32. Keep them within {_LARGEST_SCALE:g}, "
                f"and the spread above {1 / _LARGEST_SCALE:g}."
            )


def _codes(values: Sequence[Value | list[Value]] | None, column: str) -> dict[Key, int] | None:
    """Numbers the values. Those in an inner list share a number.

    Texts that would count as one, such as "a" and "A", are told apart by their spelling if they have two numbers.
    """
    alike: dict[Key, list[tuple[Value, int]]] = {}
    for code, entry in enumerate(values or []):
        spellings = entry if isinstance(entry, list) else [entry]
        for value in spellings:
            alike.setdefault(category(value), []).append((value, code))
    codes: dict[Key, int] = {}
    for key, listed in alike.items():
        apart = len({code for _, code in listed}) > 1
        for value, code in listed:
            own_key = spelling(str(value)) if apart else key
            has_no_spelling = apart and not isinstance(value, str)
            if has_no_spelling or codes.setdefault(own_key, code) != code:
                raise InputError(
                    f"the task lists {value!r} twice among the values of '{column}'. "
                    "If they differ in spelling, as 250.1 and 250.10 do, put each in quotes."
                )
    return codes or None


def _name_of(value: Value | list[Value]) -> str:
    return " | ".join(map(str, value)) if isinstance(value, list) else str(value)


def _paths(given: Path | list[Path] | None) -> list[Path]:
    if isinstance(given, list):
        return [Path(path) for path in given]
    return [Path(given)] if given else []


def _client_ids(files: list[Path]) -> list[str]:
    """A file's name without its suffix, and with its folder if that is needed to tell them apart."""
    stems = [Path(unpacked_name(path)).stem for path in files]
    for ids in (stems, [f"{path.parent.name}/{stem}" for path, stem in zip(files, stems, strict=True)]):
        if len(set(ids)) == len(ids):
            return ids
    raise InputError(f"two files would both be the client '{Counter(stems).most_common(1)[0][0]}'. Rename one.")
