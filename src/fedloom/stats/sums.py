"""All that leaves a site. Counts add up over sites, and so do the bins, whose grids nest."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

#: Whole numbers beyond this many are ids or amounts, unless the task says that they are classes.
MAX_CLASSES = 1000

# The bounds are beyond what float32 cells can give, and keep the master's arithmetic finite.
_Count = Annotated[int, Field(ge=0, le=10**15)]
_Real = Annotated[float, Field(ge=-1e100, le=1e100)]
_Size = Annotated[float, Field(ge=0, le=1e100)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Counts(_Strict):
    """Examples by a class's or a category's code, or by the lower edge of a bin."""

    shown: list[tuple[_Real, _Count]] = []
    #: The examples in cells that are not shown. Only if it is 0 are those cells known to be empty.
    withheld: _Count = 0


class Moments(_Strict):
    count: Annotated[_Count, Field(gt=0)]
    total: _Real
    #: The sum of squared distances from the mean. Plain squares would cancel in a column of large, close numbers.
    spread: _Size


class ColumnSums(_Strict):
    #: None if it is withheld. The gaps are then among `counts.withheld`.
    gaps: _Count | None
    counts: Counts
    moments: Moments | None = None
    #: The bins' width: a power of two, with the edges at its multiples. 0 if no bin has two values.
    width: _Size = 0


class Sums(_Strict):
    clients: _Count
    examples: _Count
    min_examples: _Count
    #: None if the labels cannot be had without reading every example.
    classes: Counts | None = None
    columns: dict[str, ColumnSums] = {}
