"""Whose each example is. A built-in task's data set has `person_ids`, with a number for each of its examples."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Subset

from fedloom.datasets.cells import GAPS
from fedloom.errors import InputError

Data = TypeVar("Data")

_WHOLE_NUMBER = re.compile(r"0*(\d+?)(\.0*)?")


def person_id(value: object) -> str:
    """The form in which ids are compared, so that 007, 7 and 7.0 are one person. Raises `ValueError` for a gap.

    To take two persons for one costs a little accuracy. To take one for two would void that person's guarantee.
    """
    text = "" if value is None else unicodedata.normalize("NFKC", str(value)).strip().casefold()
    if text in GAPS:
        raise ValueError("the person is missing. Fill it in, or remove the row")
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def person_field(name: str | None, content: Collection[str]) -> str | None:
    """`task.person` of a task that reads records. `content` names the fields that its model learns from."""
    field = name and name.strip().lower()
    if field in content:
        raise InputError(f"task.person: the model learns from the field '{field}'. Keep the ids in another one.")
    return field or None


def person_in(fields: Mapping[str, Any], field: str, where: str) -> str:
    try:
        return person_id(fields.get(field))
    except ValueError:
        raise InputError(f"{where}: this record has no '{field}', which task.person names. Fill it in.") from None


def person_ids(dataset: Any) -> np.ndarray | None:
    if type(dataset) is Subset:
        ids = person_ids(dataset.dataset)
        return None if ids is None else ids[dataset.indices]
    return getattr(dataset, "person_ids", None)


def with_person_ids(dataset: Data, ids: np.ndarray | None) -> Data:
    if ids is not None:
        vars(dataset)["person_ids"] = ids
    return dataset


def numbered(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's person, and each person's first row. Persons are numbered as they appear, so no id's value counts."""
    _, firsts, owners = np.unique(ids, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return np.argsort(order)[owners], firsts[order]
