"""One sum of an analysis as it travels, openly or under masks. Both ways add exactly, and so give the same bits."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field

from fedloom.aggregation.work import Result, Unmask
from fedloom.analysis import MAX_QUESTION_BYTES, MAX_VALUES, Sums
from fedloom.errors import FedloomError, InputError
from fedloom.protos import control_pb2 as pb
from fedloom.secure.figures import LEVELS, Figure

#: The purpose of its secure sums, by which a federation's site also counts them.
ANALYSIS = "analysis"
_PREFIX = "sums/"
_MIN_EXAMPLES = "min_examples"


def as_json(value: Any, what: str, **style: Any) -> str:
    """Arrays and tensors become lists."""
    try:
        return json.dumps(value, default=lambda array: array.tolist(), **style)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{what} must hold only numbers, text, lists, arrays and mappings: {error}") from None


def pack_question(question: Mapping[str, Any]) -> str:
    text = as_json(question, "an analysis's question", sort_keys=True)
    if len(text) > MAX_QUESTION_BYTES:
        raise InputError(f"the analysis's question has over {MAX_QUESTION_BYTES >> 20} MiB as JSON. Ask for less.")
    return text


class _Packed(BaseModel):
    """Each array is its shape and its values, with null for one that is not finite."""

    sums: dict[
        str, tuple[list[Annotated[int, Field(ge=0)]], Annotated[list[float | None], Field(max_length=MAX_VALUES)]]
    ]
    min_examples: Annotated[int, Field(ge=1)]


class Figures(NamedTuple):
    """A site's answer, or the sum of all."""

    sums: Sums
    min_examples: int

    def pack(self) -> str:
        sums = {name: (list(array.shape), array.ravel().tolist()) for name, array in sorted(self.sums.items())}
        return _Packed(sums=sums, min_examples=self.min_examples).model_dump_json()

    @classmethod
    def read(cls, content: str | bytes) -> Self:
        """Raises `ValueError` for what `pack` has not made."""
        packed = _Packed.model_validate_json(content)
        sums = {name: np.array(values, np.float64).reshape(shape) for name, (shape, values) in packed.sums.items()}
        return cls(sums, packed.min_examples)

    def for_masks(self) -> dict[str, Figure]:
        figures = {_PREFIX + name: Figure("exact", array) for name, array in self.sums.items()}
        return figures | {_MIN_EXAMPLES: Figure("largest", min(self.min_examples, LEVELS - 1))}

    def is_like(self, other: "Figures") -> bool:
        """Whether the same rows may have given both. Another processor may round otherwise."""
        if self.sums.keys() != other.sums.keys():
            return False
        return all(_is_close(array, other.sums[name]) for name, array in self.sums.items())


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    rounding = 1e-12 * np.abs(np.nan_to_num(one)).max(initial=0)
    return one.shape == other.shape and np.allclose(one, other, rtol=0, atol=rounding, equal_nan=True)


def _exact_sum(values: Sequence[float]) -> float:
    if not all(map(math.isfinite, values)):
        return math.nan
    try:
        return math.fsum(values)
    except OverflowError:
        return math.nan


class AnalysisQuery:
    kind = pb.Work.STATS

    def from_results(self, results: Sequence[Result]) -> Figures:
        parts: dict[str, list[np.ndarray]] = {}
        minimum = 1
        for result in results:
            try:
                figures = Figures.read(result.message.figures)
            except ValueError:
                raise FedloomError(f"the sums of worker {result.worker} make no sense") from None
            minimum = max(minimum, figures.min_examples)
            for name, array in figures.sums.items():
                parts.setdefault(name, []).append(array)
        sums = {}
        for name, arrays in sorted(parts.items()):
            check_shapes(name, arrays)
            by_site = np.reshape(arrays, (len(arrays), arrays[0].size))
            sums[name] = np.reshape([_exact_sum(values) for values in by_site.T.tolist()], arrays[0].shape)
        return Figures(sums, minimum)

    def from_sums(self, unmask: Unmask) -> Figures:
        total = unmask(ANALYSIS, {}, with_metrics=True)
        names = [name for name in total.terms.slots if name.startswith(_PREFIX)]
        [minimum] = total.largest(_MIN_EXAMPLES)
        return Figures({name.removeprefix(_PREFIX): total.floats(name) for name in names}, max(minimum, 1))


def check_shapes(name: str, arrays: Sequence[np.ndarray]) -> None:
    if len({array.shape for array in arrays}) > 1:
        raise InputError(f"the analysis's sums() gave {name!r:.80} in different shapes. Give every client the same.")
