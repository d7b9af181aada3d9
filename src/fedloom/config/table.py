"""What a table of results shows: a sweep file's `table`, and the options of `fedloom report`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from fedloom.config.section import Section, input_error, listed

Names = Annotated[tuple[str, ...], BeforeValidator(listed)]

_TARGET = re.compile(r"([^<>=]*[^<>= ]) *([<>]?)= *([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?)")


class Target(NamedTuple):
    metric: str
    #: "min", "max", or None if the metric's name decides.
    mode: str | None
    value: float


def _titled(metrics: Any) -> Any:
    """A metric that is given without a title is its own title."""
    return metrics if isinstance(metrics, Mapping) else {str(name): name for name in listed(metrics)}


class TableSettings(Section):
    metrics: Annotated[dict[str, Annotated[Names, Field(min_length=1)]], BeforeValidator(_titled)] = Field(default={})
    """By title, each column's metric, or several of which a run gives the first that it has."""
    select: str | None = None
    """The metric that picks each method's best setting, or `none`."""
    tune: Names | None = None
    """The keys in which the settings of one method differ."""
    target: Annotated[str, Field(max_length=300)] | None = None
    """Adds the rounds and bytes until a metric first reaches a value."""
    against: str | None = None
    """A method whose value under the same seed is taken from each, in a second set of columns."""
    digits: Annotated[int, Field(ge=0, le=17)] = 3

    @field_validator("target")
    @classmethod
    def _names_a_metric_and_a_value(cls, text: str | None) -> str | None:
        if text is not None and not _TARGET.fullmatch(text):
            raise ValueError(f"write a metric and a number, as in test.accuracy=0.9 or test.loss<=0.3, not {text!r}")
        return text

    @property
    def goal(self) -> Target | None:
        found = _TARGET.fullmatch(self.target or "")
        if not found:
            return None
        metric, sign, value = found.groups()
        mode = {"<": "min", ">": "max"}.get(sign)
        return Target(metric, mode, float(value))


def table_settings(given: Any) -> TableSettings:
    try:
        return TableSettings.model_validate(given)
    except ValidationError as error:
        raise input_error(error, TableSettings, "table") from None
