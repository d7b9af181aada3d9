"""What every section of a job is made of. A key's docstring is its entry in the job reference."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0.1, le=1e6)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, ser_json_inf_nan="constants", use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if value is None:  # a heading whose keys are all commented out
            return {}
        return {"name": value} if isinstance(value, str) and "name" in cls.model_fields else value


class Named(Section):
    """Something chosen by name. Its other keys are its constructor's arguments."""

    model_config = ConfigDict(extra="allow")
    name: str
    """A built-in name, `file.py:Class` or `package.module:Class`."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
