"""What a table of results shows: a sweep file's `table`, and the options of `fedloom report`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from fedloom.config.section import Section, input_error, listed

Names = Annotated[tuple[str, ...], BeforeValidator(listed)]
Unit = Literal["%", "B", "kB", "MB", "GB", "TB"]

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
    pivot: Names = ()
    """Keys whose values become columns."""
    names: dict[str, Annotated[str, Field(min_length=1, max_length=200)]] = Field(default={})
    """What to print in the place of a key, a value, a `key=value` or a metric."""
    units: dict[str, Unit] = Field(default={})
    """By a column's title or metric, its unit."""
    bold: bool = True
    """Whether each column's best figure is bold."""
    digits: Annotated[int, Field(ge=0, le=17)] | None = None
    """Decimal places. The default is 3, and 1 for rounds, seconds and figures with a unit."""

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

    def overridden(self, asked: Mapping[str, Any]) -> "TableSettings":
        """Names and units are added to those that it has, and anything else is replaced."""
        own = self.model_dump()
        return table_settings(own | dict(asked) | {key: own[key] | asked.get(key, {}) for key in ("names", "units")})


def table_settings(given: Any) -> TableSettings:
    try:
        return TableSettings.model_validate(given)
    except ValidationError as error:
        raise input_error(error, TableSettings, "table") from None
