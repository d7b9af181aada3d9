"""The job's schema, and the place to import its sections from. Imports no torch, so a job is read at once."""

import contextlib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from fedloom.config.attack import AttackSettings
from fedloom.config.fork import ForkPoint
from fedloom.config.project import PROJECT_KEYS, About, Patterns, Requirements, SiteNames
from fedloom.config.run import (
    CheckpointSettings,
    ClusterSettings,
    EvalSettings,
    LogSettings,
    RoundSettings,
    StopSettings,
)
from fedloom.config.section import Index, Named, Section
from fedloom.config.timing import Asynchronous, Simulate
from fedloom.config.training import ClientSettings, Compression, Privacy, ServerSettings
from fedloom.errors import InputError, require


def _count_or_fraction(value: Any) -> Any:
    if isinstance(value, str):  # in quotes, as templates and environment variables give it
        with contextlib.suppress(ValueError):
            value = int(value) if value.isdigit() else float(value)
    is_count = type(value) is int and value >= 1
    is_fraction = type(value) is float and 0 < value <= 1
    if is_count or is_fraction:
        return value
    raise ValueError(f"give a whole number of clients, or a fraction above 0 and up to 1.0, not {value!r}")


class Job(Section):
    task: Named
    """The model, its data and its loss. The keys beside `name` are the task's constructor arguments."""
    rounds: Index = 0
    """Rounds to train. 0 writes the initial model. Raising it continues a finished run."""
    analysis: Named | None = None
    """Statistics in the place of `rounds`. The keys beside `name` are its constructor arguments."""
    seed: Index = 0
    """Decides the initial model, the cohorts, the batches and every other random choice."""
    init: Path | None = None
    """A run folder or a safetensors file to start from."""
    fork: ForkPoint | None = None
    """Another run's checkpoint to go on from, with all its state. `RUN@ROUND` is short for its two keys."""
    clients_per_round: Annotated[int | float, BeforeValidator(_count_or_fraction)] = 1.0
    """An integer is a count, and a float a fraction: 1 is one client, and 1.0 is everyone."""
    algorithm: Named = Named(name="fedavg")
    """The federated algorithm. The keys beside `name` are its constructor arguments."""
    client: ClientSettings = ClientSettings()
    """A client's training in a round."""
    server: ServerSettings = ServerSettings()
    """How the master makes the next model from the clients' deltas."""
    privacy: Privacy | None = None
    """Differential privacy, for each client or for each example. Needs the `dp` extra."""
    compression: Compression | None = None
    """Fewer bytes for deltas, and perhaps for the model."""
    asynchronous: Asynchronous | None = None
    """Buffered rounds (FedBuff), which do not wait for the slowest client."""
    simulate: Simulate | None = None
    """Gives each client a speed on a simulated clock, and lets it drop out."""
    attack: AttackSettings | None = None
    """[Bad clients](robustness.md), in simulations alone."""
    eval: EvalSettings = EvalSettings()
    """Evaluation of the global model, on test data and on the clients' validation data."""
    stop: StopSettings = StopSettings()
    """Rules for stopping early, and the metric that picks the best model."""
    round: RoundSettings = RoundSettings()
    """What a round does about clients that are late or fail."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """Saving the run so that it can resume."""
    log: LogSettings = LogSettings()
    """What is reported while the run goes on."""
    cluster: ClusterSettings = ClusterSettings()
    """Processes, devices and connections."""
    out: Path = Path("runs/job")
    """The run folder. By default `runs/NAME`, after the job file's name."""
    about: About = About()
    """What a federation's sites read before they approve the job."""
    sites: SiteNames = ()
    """The members of a federation that get the job. By default all."""
    include: Patterns = ()
    """Further text files that go to the sites with the code, such as `configs/*.json`."""
    requires: Requirements = ()
    """Packages that each site must have, such as `monai>=1.4`. Nothing is installed."""

    @model_validator(mode="after")
    def _trains_or_analyses(self) -> Self:
        if self.analysis and self.rounds:
            raise ValueError("it has 'rounds' or 'analysis', and not both. Remove one.")
        if not self.analysis and "rounds" not in self.model_fields_set:
            raise ValueError("the key 'rounds' is missing. Add it to the job, or add an 'analysis'.")
        return self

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

    @property
    def secure(self) -> bool:
        return bool(self.server.aggregate.name == "secure")

    @property
    def names_own_aggregator(self) -> bool:
        return self.server.aggregate.is_own

    def tests_on_workers(self, sharded: bool = False) -> bool:
        """By default the master tests, unless the model is so large that workers are `sharded`."""
        if self.eval.where == "auto":
            return sharded or self.cluster.parallel is not None
        return self.eval.where == "workers"

    def protects_clients(self) -> bool:
        return self.privacy is not None and self.privacy.unit == "client"

    def protects_examples(self) -> bool:
        return self.privacy is not None and self.privacy.unit != "client"

    def cohort_size(self, roster_size: int) -> int:
        """The clients that train at once."""
        if self.asynchronous and self.asynchronous.concurrency:
            return self.asynchronous.concurrency
        if isinstance(self.clients_per_round, int):
            return self.clients_per_round
        return max(1, round(self.clients_per_round * roster_size))

    def check_cohort(self, clients: int) -> None:
        """Raises if the workers, which hold so many clients, cannot fill a round."""
        if buffering := self.asynchronous:
            for key, count in (("buffer", buffering.buffer), ("concurrency", buffering.concurrency or 0)):
                if count > clients:
                    raise InputError(
                        f"asynchronous.{key} is {count}, but the workers hold {clients} clients. Lower it."
                    )
        cohort = self.cohort_size(clients)
        if cohort > clients:
            raise InputError(
                f"clients_per_round is {cohort}, but the workers hold {clients} clients. "
                "Lower it, or give a fraction such as 0.5."
            )
        minimum = self.round.min_clients or 0
        if minimum > cohort:
            raise InputError(f"round.min_clients is {minimum}, but a round has {cohort} clients. Lower it.")

    def check_delta(self, clients: int) -> None:
        """Raises if the job protects clients, and its δ is too large for so many."""
        if self.privacy and self.protects_clients():
            self.privacy.check_delta(clients)

    def require_extras(self) -> None:
        """Raises unless the optional packages that the job's own keys need are installed."""
        if self.privacy:
            require("dp_accounting", "dp")

    @property
    def depends_on_real_time(self) -> bool:
        """Whether the workers' speed may decide the result."""
        return bool(self.round.timeout or self.asynchronous) and not self.simulate

    @property
    def seconds_file(self) -> Path | None:
        """The table of each client's simulated seconds, if the job names one."""
        return self.simulate.seconds.file if self.simulate else None

    def for_workers(self) -> dict[str, Any]:
        """The job as JSON data, less the master's own files and the keys that each worker takes from its own job."""
        data = self.plain()
        for key in ("out", "init", "fork", *PROJECT_KEYS):
            del data[key]
        for key in WORKER_KEYS:
            del data["cluster"][key]
        del data["log"]["trackers"]  # they may name code to import
        if self.server.aggregate.is_own:  # workers need to know only that there is such a rule
            data["server"]["aggregate"] = {"name": f":{self.server.aggregate.short_name}"}
        data["simulate"] = None  # it may name a file, as a replay does
        if self.asynchronous:
            data["asynchronous"]["replay"] = None
        return data


#: Keys, with all below them, that may change when a run is resumed. Every other key decides the result.
FREE_KEYS = (
    "rounds",
    "out",
    "fork",
    "eval",
    "stop",
    "round",
    "checkpoint",
    "log",
    "client.schedule.rounds",
    "server.schedule.rounds",
    "asynchronous.replay",
    "simulate.seconds.file",
    *PROJECT_KEYS,
    *(f"cluster.{key}" for key in ClusterSettings.model_fields if key not in ("threads", "group_size")),
)

#: Keys that a worker takes from its own job file. The master never sends them.
WORKER_KEYS = (
    "device",
    "parallel",
    "ranks",
    "heartbeat_timeout",
    "reconnect_timeout",
    "tls",
    "proxy",
    "site_dir",
    "encrypt",
    "relay",
)
