"""The job's sections that say where a run goes on, and how it is watched, saved and stopped."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedloom.config.section import Count, Index, Named, Positive, Seconds, Section, listed


class Finetune(Section):
    steps: Count
    """Steps of `client.optimizer` on the client's training data."""
    lr: Positive | None = None
    """Their learning rate. The default is the optimizer's, with no schedule."""


class Generate(Section):
    every: Count | None = None
    """Rounds between generations, a multiple of `eval.every`, which is the default. There is also one before round 1
    and in round `rounds`."""
    examples: Count | None = None
    """Answers only this many test prompts, the same each time. By default all."""
    show: Annotated[int, Field(ge=0, le=100)] = 3
    """How many of the answers are printed, and kept for the report."""


def _names(value: Any) -> list[Any]:
    """YAML reads the id of the client 3 as a number."""
    names = [value] if type(value) is int else listed(value)
    return [str(name) if type(name) is int else name for name in names]


class EvalSettings(Section):
    every: Index = 10
    """Rounds between evaluations. There is also one before round 1 and after the last. 0 turns them off."""
    batch_size: Count = 256
    """Examples in a batch."""
    where: Literal["auto", "master", "workers"] = "auto"
    """Who runs the test data. `auto` is the master, unless workers are sharded."""
    clients: Count | None = None
    """Evaluates only this many clients: a seeded sample, the same in every round."""
    holdout: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_names)] = ()
    """Clients or sites that never train. All their data is scored under `holdout`."""
    per_client: bool = False
    """Records each client's metrics, with their mean and that of the worst tenth."""
    finetune: Finetune | None = None
    """Also scores, under `personal`, a copy of each client's model that has first trained on its data."""
    generate: Generate | None = None
    """For `sft`: the master also answers the test prompts, and records Rouge-L and a few answers. `{}` takes the
    defaults."""


class Chance(Section):
    round: Count
    """The first round in which the rule holds."""
    accuracy: Annotated[float, Field(gt=0, lt=1)]
    """The accuracy that counts as chance."""


class StopSettings(Section):
    metric: str | None = None
    """What to watch, such as `test.accuracy`. By default the first that the run has of `test.accuracy`, `test.loss`,
    `validation.accuracy`, `validation.loss`, `personal.accuracy` and `personal.loss`. `log.NAME` is a value of the
    algorithm's `server.log`. `validation.worst.NAME` is the worst client's value, as it is under `test` and
    `personal`."""
    mode: Literal["min", "max"] | None = None
    """Whether lower or higher is better. By default lower for names such as loss, error and perplexity."""
    target: float | None = None
    """Stops when the metric reaches this value."""
    patience: Count | None = None
    """Stops after this many measurements in a row with no new best."""
    chance: Chance | None = None
    """Stops if accuracy is no better than chance from a given round on."""
    diverged: bool = True
    """Stops when a loss is not finite."""
    last: Count = 5
    """How many of the last measurements the summary's `mean_of_last` averages."""
    keep_best: bool = True
    """Saves the best model so far as `best.safetensors`."""

    @field_validator("metric")
    @classmethod
    def _may_steer(cls, metric: str | None) -> str | None:
        if metric and metric.startswith(("tests.", "holdout.", "personal_test.")):
            raise ValueError(f"{metric:.80} is only reported, and never chooses a model. Name a validation metric")
        return metric


class RoundSettings(Section):
    timeout: Seconds | None = None
    """Seconds after which a round closes without the clients that have not answered. By default it waits."""
    min_clients: Count | None = None
    """The fewest clients that must answer. With fewer, the run checkpoints and fails."""
    min_sites: Annotated[int, Field(ge=3)] | None = None
    """Secure sums go on with this many sites, even if one is lost while a sum is opened. It must be over half of
    the sites."""
    on_error: Literal["stop", "skip"] = "stop"
    """When a client's code raises: `stop` ends the run, and `skip` leaves the client out of the round."""

    @property
    def quorum(self) -> int:
        """The fewest clients with which a round is worth running."""
        return self.min_clients or 1


class CheckpointSettings(Section):
    every: Count | None = None
    """Rounds between checkpoints. By default they go by time, so that they cost under 5%."""
    keep: Count = 3
    """How many checkpoints are kept."""


class LogSettings(Section):
    every: Count | None = None
    """Prints a client's loss after every so many of its steps."""
    trackers: Annotated[tuple[Named, ...], BeforeValidator(listed)] = ()
    """Where else the metrics go: `tensorboard`, `wandb`, `mlflow`, `comet`, or your own as `file.py:Class`. One, or a
    list."""


class Tls(Section):
    ca: Path | None = None
    """The authority that signed the other side's certificate. Given to the master, it makes workers show one."""
    cert: Path | None = None
    """This side's certificate, as a PEM file."""
    key: Path | None = None
    """The certificate's private key, as a PEM file with no password."""
    server_name: str | None = None
    """On a worker: the name in the master's certificate, if that is not the host it connects to."""

    @model_validator(mode="after")
    def _cert_comes_with_key(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise ValueError("give cert and key together")
        return self


class ClusterSettings(Section):
    workers: Annotated[int, Field(ge=0, le=1000)] = 2
    """The workers that `fedloom run` starts, or that `fedloom master` waits for. With 0, `fedloom run` trains in its
    own process. A federation waits for every member by default."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """Torch's threads in each process. The result's last bits depend on it."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one, and a host's workers take its GPUs in
    turn."""
    transport: Literal["gloo", "nccl", "rpc", "grpc"] = "gloo"
    """What carries tensors: `gloo`, or `grpc` across firewalls. `nccl` between GPUs and `rpc` for
    `torch.distributed.rpc` are not encrypted, so each worker's own job must name them too. A model of up to 64 KiB
    travels inside the control messages."""
    encrypt: bool = True
    """`false` leaves `gloo`'s tensors between hosts in the clear, for a fast and trusted network. The master and each
    worker must both say so."""
    relay: bool | Literal["auto"] = "auto"
    """Whether workers [pass the model on and add up](machines.md#many-workers). `auto` does so between hosts. `true`
    does so always, and in every worker's own job it lets deltas pass through other sites."""
    group_size: Count | None = None
    """The most clients that are trained as one batch. In lockstep the default is up to 64. The result's last bits
    depend on it."""
    loader_workers: Index = 0
    """Processes that load batches for each worker."""
    parallel: Literal["fsdp", "tensor"] | None = None
    """Shards a worker's model over its ranks, with FSDP2 or tensor parallelism."""
    ranks: Count | None = None
    """With `parallel`: the processes that make up each worker."""
    site_dir: Path | None = None
    """With `client.state_at: site`, the folder in which a worker keeps its clients' state. Replicas must share it. The
    default is `site` in the worker's own `out`."""
    heartbeat_timeout: Seconds = 30.0
    """Seconds after which a frozen or cut-off peer counts as lost."""
    reconnect_timeout: Seconds = 600.0
    """Seconds for which a worker tries to reach the master before it exits."""
    tls: Tls | None = None
    """Your own certificates for the control stream, in place of those that follow from the token."""
    proxy: str | None = None
    """On a worker: an HTTP proxy on the way to the master, as `HOST:PORT`."""

    @property
    def one_process_per_worker(self) -> bool:
        return self.parallel is None

    def gpus_per_worker(self, gpus: int) -> int:
        """The GPUs that a worker wants, if it is offered so many. Without `ranks`, a sharded one takes them all."""
        if self.one_process_per_worker:
            return 1
        return self.ranks or gpus

    def ranks_per_worker(self, gpus: int) -> int:
        return max(1, self.gpus_per_worker(gpus))

    def cores_per_worker(self, gpus: int) -> int:
        return self.ranks_per_worker(gpus) * (self.threads + self.loader_workers)

    @property
    def device_for_whole_model(self) -> str:
        """Where one process can hold the model. One that is to be sharded may not fit on a GPU."""
        return self.device if self.one_process_per_worker else "cpu"
