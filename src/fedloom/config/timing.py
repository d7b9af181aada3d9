"""The job's sections that say when a client's delta arrives, and whether a round waits for it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedloom.config.section import Count, Index, Section

MAX_SECONDS = 1e9


class Asynchronous(Section):
    buffer: Count = 10
    """The clients that must answer before the server steps."""
    concurrency: Count | None = None
    """The clients that train at any time. The default is `clients_per_round`."""
    staleness: Annotated[float, Field(ge=0)] = 0.5
    """A delta that is τ rounds old is scaled by (1 + τ) to the power of minus this."""
    max_staleness: Index | None = None
    """Gives up on a client once its delta would be more rounds old than this. By default no delta is too old."""
    replay: Path | None = None
    """A run folder whose order of arrivals this run repeats."""


class Speeds(Section):
    name: Literal["lognormal", "csv"] = "lognormal"
    """`lognormal` draws each client's seconds for a step from the seed. `csv` reads measured seconds."""
    sigma: Annotated[float, Field(ge=0, le=10)] | None = None
    """For `lognormal`: the deviation of the logarithm, 1 by default. With 0, all clients are equally fast."""
    median: Annotated[float, Field(gt=0, le=MAX_SECONDS)] | None = None
    """For `lognormal`: the median client's seconds for a step, 1 by default."""
    file: Path | None = None
    """For `csv`: a table with the columns `client` and `seconds`, the time that each client's whole training takes."""

    @model_validator(mode="after")
    def _keys_fit_the_name(self) -> Self:
        if (self.name == "csv") != (self.file is not None):
            raise ValueError("csv needs a file, and lognormal takes none")
        for key in ("sigma", "median"):
            if self.name == "csv" and getattr(self, key) is not None:
                raise ValueError(f"only lognormal takes a {key}")
            if self.name == "lognormal" and getattr(self, key) is None:
                self.__dict__[key] = 1.0
        return self


def _file_or_speeds(value: Any) -> Any:
    return {"name": "csv", "file": value} if str(value).lower().endswith(".csv") else value


class Simulate(Section):
    seconds: Annotated[Speeds, BeforeValidator(_file_or_speeds)] = Speeds()
    """How long each client takes. A name that ends in `.csv` is short for `{name: csv, file: NAME}`."""
    dropout: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    """The chance that a client drops out part of the way through its training, each time that it is sampled."""
