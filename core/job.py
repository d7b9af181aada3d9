"""The job's schema. Imports no torch, so commands that only read a job start at once."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0.1, le=1e6)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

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

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ClientOptimizer(Named):
    name: Annotated[str, BeforeValidator(lambda name: str(name).lower())] = "sgd"

    @model_validator(mode="after")
    def _default_rate(self) -> Self:
        if self.name == "sgd" and self.model_extra is not None:
            self.model_extra.setdefault("lr", 1.0 if isinstance(self, ServerOptimizer) else 0.01)
        return self


class ServerOptimizer(ClientOptimizer):
    """With SGD at its default rate of 1, the server takes the plain average."""


class Schedule(Section):
    """A factor on the learning rate, by round."""

    name: Literal["constant", "step", "exponential", "cosine"] = "constant"
    warmup: Index = 0
    gamma: Positive | None = None
    every: Count | None = None
    rounds: Count | None = None
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="after")
    def _keys_fit_the_name(self) -> Self:
        needed = {"step": {"gamma", "every"}, "exponential": {"gamma"}}.get(self.name, set())
        allowed = needed | ({"rounds"} if self.name == "cosine" else set())
        given = {key for key in ("gamma", "every", "rounds") if getattr(self, key) is not None}
        if needed - given:
            raise ValueError(f"a {self.name} schedule needs {' and '.join(sorted(needed - given))}")
        if given - allowed:
            raise ValueError(f"a {self.name} schedule takes no {' or '.join(sorted(given - allowed))}")
        return self

    def factor(self, round: int) -> float:
        if round <= self.warmup:
            return round / self.warmup
        done = round - 1 - self.warmup
        if self.name == "cosine":
            progress = min(1.0, done / max(1, (self.rounds or 1) - self.warmup))
            return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
        return max(self.floor, (self.gamma or 1.0) ** (done // (self.every or 1)))


class Switch(Section):
    round: Count
    optimizer: ClientOptimizer


class ClientSettings(Section):
    optimizer: ClientOptimizer = ClientOptimizer()
    schedule: Schedule = Schedule()
    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Count = 32
    accumulate: Count = 1
    clip: Positive | None = None
    state: Literal["reset", "keep", "average"] = "reset"
    switch: Switch | None = None
    autocast: Literal["bf16", "fp16"] | None = None
    tf32: bool = False
    deterministic: bool = True

    @model_validator(mode="after")
    def _epochs_or_steps(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        if not self.steps and not self.epochs:
            self.__dict__["epochs"] = 1
        return self

    def optimizer_at(self, round: int) -> ClientOptimizer:
        if self.switch is None or round < self.switch.round:
            return self.optimizer
        kept = {key: value for key, value in self.optimizer.options.items() if key == "weight_decay"}
        return ClientOptimizer(**(kept | self.switch.optimizer.model_dump()))

    def optimizers(self) -> dict[str, ClientOptimizer]:
        """Every optimizer that the job uses, by its key."""
        later = {"client.switch.optimizer": self.optimizer_at(self.switch.round)} if self.switch else {}
        return {"client.optimizer": self.optimizer, **later}


class Weighting(Section):
    name: Literal["examples", "uniform", "softmax"]
    metric: str | None = None
    temperature: Positive = 1.0

    @model_validator(mode="after")
    def _softmax_has_a_metric(self) -> Self:
        if (self.name == "softmax") != (self.metric is not None):
            raise ValueError("softmax weighting needs a metric, and the others take none")
        return self


class Aggregate(Section):
    name: Literal["mean", "median", "trimmed_mean"] = "mean"
    fraction: Annotated[float, Field(ge=0, lt=0.5)] | None = None

    @model_validator(mode="after")
    def _fraction_is_for_trimming(self) -> Self:
        if self.name != "trimmed_mean" and self.fraction is not None:
            raise ValueError("only trimmed_mean takes a fraction")
        if self.name == "trimmed_mean" and self.fraction is None:
            self.__dict__["fraction"] = 0.1
        return self


class ServerSettings(Section):
    optimizer: ServerOptimizer = ServerOptimizer()
    schedule: Schedule = Schedule()
    weighting: Weighting | None = None
    aggregate: Aggregate = Aggregate()
    clip: Positive | None = None


class Privacy(Section):
    clip: Positive
    delta: Annotated[float, Field(gt=0, lt=1)]
    noise: Positive | None = None
    epsilon: Positive | None = None
    rounds: Count | None = None

    @model_validator(mode="after")
    def _noise_or_epsilon(self) -> Self:
        if self.noise is None and self.epsilon is None:
            raise ValueError("give noise, or the epsilon to derive it from")
        return self


class EvalSettings(Section):
    every: Index = 10
    batch_size: Count = 256
    where: Literal["auto", "master", "workers"] = "auto"
    clients: Count | None = None
    per_client: bool = False


class Chance(Section):
    round: Count
    accuracy: Annotated[float, Field(gt=0, lt=1)]


class StopSettings(Section):
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    target: float | None = None
    patience: Count | None = None
    chance: Chance | None = None
    diverged: bool = True
    last: Count = 5
    keep_best: bool = True


class RoundSettings(Section):
    timeout: Seconds | None = None
    min_clients: Count | None = None
    on_error: Literal["stop", "skip"] = "stop"


class CheckpointSettings(Section):
    every: Count | None = None
    keep: Count = 3


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value] if value else []


class LogSettings(Section):
    every: Count | None = None
    trackers: Annotated[tuple[Named, ...], BeforeValidator(_listed)] = ()


class Tls(Section):
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    server_name: str | None = None

    @model_validator(mode="after")
    def _cert_comes_with_key(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("give cert and key together")
        return self


class ClusterSettings(Section):
    workers: Annotated[int, Field(ge=0, le=1000)] = 2
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    device: str = "auto"
    transport: Literal["gloo", "nccl", "rpc", "grpc"] = "gloo"
    group_size: Count | None = None
    loader_workers: Index = 0
    parallel: Literal["fsdp", "tensor"] | None = None
    ranks: Count | None = None
    heartbeat_timeout: Seconds = 30.0
    reconnect_timeout: Seconds = 600.0
    tls: Tls | None = None
    proxy: str | None = None


def _count_or_fraction(value: Any) -> Any:
    if (type(value) is int and value >= 1) or (type(value) is float and 0 < value <= 1):
        return value
    raise ValueError(f"give a whole number of clients, or a fraction above 0 and up to 1.0, not {value!r}")


class Job(Section):
    task: Named
    rounds: Index
    seed: Index = 0
    init: Path | None = None
    clients_per_round: Annotated[int | float, BeforeValidator(_count_or_fraction)] = 1.0
    algorithm: Named = Named(name="fedavg")
    client: ClientSettings = ClientSettings()
    server: ServerSettings = ServerSettings()
    privacy: Privacy | None = None
    compression: Literal["int8"] | None = None
    eval: EvalSettings = EvalSettings()
    stop: StopSettings = StopSettings()
    round: RoundSettings = RoundSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: LogSettings = LogSettings()
    cluster: ClusterSettings = ClusterSettings()
    out: Path = Path("runs/job")

    def plain(self) -> dict[str, Any]:
        """The job as JSON data."""
        return self.model_dump(mode="json")

    def replace(self, changes: dict[str, Any]) -> "Job":
        """A copy with other values under these dotted keys."""
        data = self.plain()
        for key, value in changes.items():
            *parents, last = key.split(".")
            section = data
            for parent in parents:
                section = section[parent]
            section[last] = value
        return Job.model_validate(data)

    def tests_on_workers(self, sharded: bool = False) -> bool:
        """By default the master tests, unless the model is so large that workers are `sharded`."""
        return self.eval.where == "workers" or (self.eval.where == "auto" and bool(sharded or self.cluster.parallel))

    def cohort_size(self, roster_size: int) -> int:
        if isinstance(self.clients_per_round, int):
            return self.clients_per_round
        return max(1, round(self.clients_per_round * roster_size))


#: Keys, with all below them, that may change when a run is resumed. Every other key decides the result.
FREE_KEYS = (
    *("rounds", "out", "eval", "stop", "round", "checkpoint", "log"),
    *(f"cluster.{key}" for key in ClusterSettings.model_fields if key not in ("threads", "group_size")),
)

#: Keys that a worker takes from its own job file. The master never sends them.
WORKER_KEYS = ("device", "parallel", "ranks", "heartbeat_timeout", "reconnect_timeout", "tls", "proxy")
