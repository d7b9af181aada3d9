"""What every section of a job is made of, and how a mistake in one is explained.

A key's docstring is its entry in the job reference.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedloom.errors import InputError, suggest

Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0.1, le=1e6)]


def listed(value: Any) -> Any:
    """Lets one value stand for a list of one."""
    if isinstance(value, list | tuple):
        return value
    return [value] if value else []


def not_true_or_false(value: Any) -> Any:
    """For numbers that protect somebody. YAML reads `off` as false, which would pass for 0."""
    if isinstance(value, bool):
        raise ValueError("give a number, since the key is no switch. To do without it, leave the key out")
    return value


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants", use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if value is None:  # a heading whose keys are all commented out
            return {}
        if isinstance(value, str) and "name" in cls.model_fields:  # `algorithm: scaffold`
            return {"name": value}
        return value


class Named(Section):
    """Something chosen by name. Its other keys are its constructor's arguments."""

    model_config = ConfigDict(extra="allow")
    name: str
    """A built-in name, `file.py:Class` or `package.module:Class`."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and not get_args(annotation) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _fields(annotation: Any) -> dict[str, Any]:
    return {key: field.annotation for model in _models_in(annotation) for key, field in model.model_fields.items()}


def _unknown_key_hint(annotation: Any, location: Sequence[str]) -> str:
    *parents, key = location
    for parent in parents:
        annotation = _fields(annotation).get(parent, annotation)
    fields = _fields(annotation)
    # A lost indent is likelier than a misspelling that happens to be another section's key.
    homes = [f"'{section}.{key}'" for section, inner in fields.items() if key in _fields(inner)]
    if key == "lr" and "optimizer" in fields:  # it is an argument, and no field
        homes = [f"'{'.'.join(parents)}.optimizer.lr'"]
    return f"Did you mean {' or '.join(homes)}?" if homes else suggest(key, fields)


def input_error(error: ValidationError, annotation: Any, prefix: str = "") -> InputError:
    """The most telling of the errors from validating against `annotation`, found under the key `prefix`."""
    # An unknown key comes first, since a misspelt key also shows as a missing one.
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    location = [f"{part!s:.80}" for part in first["loc"] if "[" not in str(part)]
    key = ".".join(filter(None, [prefix, *location])) or "the job"
    if first["type"] == "extra_forbidden":
        return InputError(f"unknown key '{key}'. {_unknown_key_hint(annotation, location)}")
    if first["type"] == "missing":
        return InputError(f"the key '{key}' is missing. Add it.")
    if first["type"] == "value_error":
        return InputError(f"{key}: {first['msg'].removeprefix('Value error, '):.1000}")
    wanted = first["msg"]
    hint = ""
    if first["type"] == "model_type":
        wanted = "should hold keys and values"
        if f"{key}s" in _fields(annotation):  # `round: 5` for `rounds: 5`
            hint = f". Did you mean '{key}s'?"
    if first["type"] == "string_type" and isinstance(first["input"], bool):
        hint = ". YAML reads yes, no, on and off as true or false, so put such a word in quotes"
    if first["type"] in ("list_type", "tuple_type"):
        hint = f". Write a list in square brackets, as in [{str(first['input']).strip('()'):.80}]"
    return InputError(f"{key}: {wanted.removeprefix('Input ')}, not {first['input']!r:.80}{hint}")
