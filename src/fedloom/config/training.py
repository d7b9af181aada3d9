"""The job's sections that say how the model is trained."""

import math
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from fedloom.config.section import Count, Index, Named, Positive, Section, listed, not_true_or_false
from fedloom.errors import InputError, suggest

#: The values of `compression`, each with its codec.
COMPRESSIONS = {
    "int8": "fedloom.aggregation.transforms.rounding:Int8",
    "int4": "fedloom.aggregation.transforms.rounding:Int4",
    "topk": "fedloom.aggregation.transforms.topk:TopK",
}
#: The values of `server.aggregate`. Each is a module in that folder, which is listed here without importing torch.
REDUCERS = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "aggregation/reducers")])]


class ClientOptimizer(Named):
    name: Annotated[str, BeforeValidator(lambda name: str(name).lower())] = "sgd"
    """A class of `torch.optim`, in any letter case. The other keys are its arguments."""

    @model_validator(mode="after")
    def _settle_arguments(self) -> Self:
        arguments = self.model_extra if self.model_extra is not None else {}
        for key, value in arguments.items():
            if isinstance(value, str):  # a number in quotes, which every other key takes too
                with suppress(ValueError):
                    arguments[key] = int(value) if value.isdigit() else float(value)
        if self.name == "sgd":
            arguments.setdefault("lr", 1.0 if isinstance(self, ServerOptimizer) else 0.01)
        return self


class ServerOptimizer(ClientOptimizer):
    """With SGD at its default rate of 1, the server takes the plain average."""


class RateSchedule(Section):
    """A factor on the learning rate, by round."""

    name: Literal["constant", "step", "exponential", "cosine"] = "constant"
    """How the factor falls after the warm-up."""
    warmup: Index = 0
    """Rounds in which the factor rises in a line to 1."""
    gamma: Positive | None = None
    """For `step` and `exponential`: what the factor is multiplied by, at each step or in each round."""
    every: Count | None = None
    """For `step`: the rounds from one step to the next."""
    rounds: Count | None = None
    """For `cosine`: its length, with the warm-up. By default the job's `rounds` at the first start. You may
    change it when you resume."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The factor's lower limit after the warm-up."""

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
        if self.warmup and round <= self.warmup:
            return round / self.warmup
        done = round - 1 - self.warmup  # the whole rounds since the warm-up
        if self.name == "cosine":
            progress = min(1.0, done / max(1, (self.rounds or 1) - self.warmup))
            return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
        decays = done // (self.every or 1)
        return max(self.floor, (self.gamma or 1.0) ** decays)


class Switch(Section):
    round: Count
    """The first round of the other optimizer."""
    optimizer: ClientOptimizer
    """The other optimizer. It keeps `weight_decay` unless it gives its own."""


class ClientSettings(Section):
    optimizer: ClientOptimizer = ClientOptimizer()
    """The local optimizer. For `sgd`, `lr` is 0.01 by default."""
    schedule: RateSchedule = RateSchedule()
    """A factor on the local learning rate, by round."""
    epochs: Count | None = None
    """Passes over a client's data in a round. The default is 1, unless `steps` is given."""
    min_epochs: Count | None = None
    """Gives each client its own number of epochs, drawn once, from this up to `epochs`."""
    steps: Count | None = None
    """Local steps in a round, in place of `epochs`. A client goes on through its data where it last stopped."""
    batch_size: Count = 32
    """Examples in a batch. For a worker of several ranks, in all of them together."""
    accumulate: Count = 1
    """Batches whose gradients make one step."""
    clip: Positive | None = None
    """A bound on the gradient's norm in each local step."""
    state: Literal["reset", "keep", "average"] = "reset"
    """The optimizer's state between rounds: `reset` drops it, `keep` gives each client its own back, and `average`
    starts all from the last cohort's mean."""
    local: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """Patterns of `state_dict` names, such as `head.*`. Each client keeps these tensors, which are not averaged."""
    state_at: Literal["site", "master"] | None = None
    """Where clients' state is kept. The default is `site` when clients have models of their own, under secure
    aggregation or error feedback, and in a federation. Otherwise it is `master`."""
    switch: Switch | None = None
    """Another optimizer from a given round on. Stored optimizer state is dropped then."""
    autocast: Literal["bf16", "fp16"] | None = None
    """Runs the forward pass in 16 bits. Weights keep their dtype."""
    tf32: bool = False
    """Lets matrix products and convolutions on a GPU use TensorFloat-32."""
    deterministic: bool = True
    """Asks torch for deterministic kernels. Without them, a GPU's bits may differ from run to run."""
    compile: bool = False
    """Trains the model through `torch.compile`. The result's last bits depend on it."""
    cuda_graphs: bool = False
    """On a GPU, records a step's forward and backward passes once and replays them, which suits small models. The
    passes must do the same for every batch of one shape."""
    lockstep: bool | Literal["auto"] = "auto"
    """Up to 64 clients take each step together, as one batched pass. `auto` does so where that is faster and changes
    only the last bits. `true` insists, and may change random numbers too."""

    @model_validator(mode="after")
    def _epochs_or_steps(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        if not self.steps and not self.epochs:
            self.__dict__["epochs"] = 1
        if self.min_epochs and self.min_epochs > (self.epochs or 0):
            raise ValueError(f"min_epochs is {self.min_epochs}, so give epochs of at least that, and no steps")
        return self

    def has_switched(self, round: int) -> bool:
        return self.switch is not None and round >= self.switch.round

    def optimizer_at(self, round: int) -> ClientOptimizer:
        if self.switch is None or not self.has_switched(round):
            return self.optimizer
        kept = {key: value for key, value in self.optimizer.options.items() if key == "weight_decay"}
        return ClientOptimizer(**(kept | self.switch.optimizer.model_dump()))

    def optimizers(self) -> dict[str, ClientOptimizer]:
        """Every optimizer that the job uses, by its key."""
        optimizers = {"client.optimizer": self.optimizer}
        if self.switch:
            optimizers["client.switch.optimizer"] = self.optimizer_at(self.switch.round)
        return optimizers


class Weighting(Section):
    name: Literal["examples", "uniform", "softmax"]
    """By its number of examples, all alike, or by exp(metric / temperature)."""
    metric: str | None = None
    """For `softmax`: the task's metric, measured on the client's validation data after its training."""
    mode: Literal["min", "max"] | None = None
    """For `softmax`: whether a lower or a higher metric is better. By default its name decides, as for `stop.mode`."""
    temperature: Positive = 1.0
    """For `softmax`: the lower, the more the best clients count."""

    @model_validator(mode="after")
    def _softmax_has_a_metric(self) -> Self:
        if (self.name == "softmax") != (self.metric is not None):
            raise ValueError("softmax weighting needs a metric, and the others take none")
        if self.name != "softmax" and self.mode:
            raise ValueError("only softmax weighting takes a mode")
        return self


def krum_cohort(bad_clients: int, keep: int) -> int:
    """The smallest cohort for which Krum is defined."""
    return max(2 * bad_clients + 3, bad_clients + keep)


class Aggregate(Section):
    model_config = ConfigDict(extra="allow")  # for the keys of a user's own rule

    name: Annotated[str, Field(examples=REDUCERS, json_schema_extra={"pattern": f"^({'|'.join(REDUCERS)})$|:"})] = (
        "mean"
    )
    """`median` and `trimmed_mean` work coordinate by coordinate, and `krum` and `geometric_median` on whole deltas.
    All four count every client alike. `secure` is the mean, of which the master sees no site's part."""
    fraction: Annotated[float, Field(ge=0, lt=0.5)] | None = None
    """For `trimmed_mean`: the share of clients dropped at each end, 0.1 by default."""
    bad_clients: Index | None = None
    """For `krum`, which needs it: how many bad clients a round must withstand."""
    keep: Count | None = None
    """For `krum`: how many of the best deltas are averaged, 1 by default. More is known as multi-Krum."""

    @field_validator("fraction", "bad_clients", "keep", mode="wrap")
    @classmethod
    def _own_rule_checks_its_keys(cls, value: Any, check: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """A user's rule may mean something else by these names."""
        return value if ":" in info.data.get("name", "") else check(value)

    @field_serializer("fraction", "bad_clients", "keep")
    def _as_given(self, value: Any) -> Any:
        return value

    @property
    def is_own(self) -> bool:
        """Whether it names a `fedloom.Aggregator` of the user's."""
        return ":" in self.name

    @property
    def short_name(self) -> str:
        return self.name.rpartition(":")[2]

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of the rule's constructor."""
        given = {key: getattr(self, key) for key in ("fraction", "bad_clients", "keep")}
        return {key: value for key, value in given.items() if value is not None} | (self.model_extra or {})

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.is_own:
            return self
        if self.name not in REDUCERS:
            hint = suggest(self.name, REDUCERS)
            raise ValueError(f"unknown rule {self.name!r:.80}. {hint} Your own is named as file.py:Class.")
        for key in self.model_extra or ():
            raise ValueError(f"unknown key {key!r:.80}. {suggest(key, type(self).model_fields)}")
        return self

    @model_validator(mode="after")
    def _fraction_is_for_trimming(self) -> Self:
        if self.name != "trimmed_mean" and not self.is_own and self.fraction is not None:
            raise ValueError("only trimmed_mean takes a fraction")
        if self.name == "trimmed_mean" and self.fraction is None:
            self.__dict__["fraction"] = 0.1
        return self

    @model_validator(mode="after")
    def _counts_are_for_krum(self) -> Self:
        if self.name != "krum" and not self.is_own and (self.bad_clients is not None or self.keep is not None):
            raise ValueError("only krum takes bad_clients and keep")
        if self.name == "krum":
            if self.bad_clients is None:
                raise ValueError("krum needs the number of bad clients to withstand: {name: krum, bad_clients: 1}")
            self.__dict__["keep"] = self.keep or 1
        return self

    @property
    def fewest_clients(self) -> int:
        """The smallest cohort for which the rule is defined."""
        return krum_cohort(self.bad_clients or 0, self.keep or 1) if self.name == "krum" else 1


class ServerSettings(Section):
    optimizer: ServerOptimizer = ServerOptimizer()
    """Steps with the clients' mean delta as its gradient. May also be `fedadam`, `fedyogi` or `fedadagrad`. For `sgd`,
    `lr` is 1 by default, which is plain averaging."""
    schedule: RateSchedule = RateSchedule()
    """A factor on the server's learning rate, by round."""
    weighting: Weighting | None = None
    """How much each client counts. The default is `uniform` with `server.clip` and for `scaffold`, and else `examples`
    unless the algorithm has its own."""
    aggregate: Aggregate = Aggregate()
    """How the clients' deltas become one."""
    clip: Positive | None = None
    """A bound on the norm of each client's delta, which the master enforces. It bounds changes of buffers too."""


class Compression(Section):
    name: Literal[*COMPRESSIONS]  # type: ignore[valid-type]
    """`int8` and `int4` send each value in so many bits, with a scale for each block. `topk` sends the largest values
    alone."""
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """For `topk`: the share of the values that is sent, 0.01 by default."""
    error_feedback: bool = False
    """Each client keeps what compression has lost of its delta, and adds it to its next one."""
    download: bool = False
    """The server's steps are compressed too, and workers receive those in the place of the model."""

    @model_validator(mode="after")
    def _fraction_is_for_topk(self) -> Self:
        if self.name != "topk" and self.fraction is not None:
            raise ValueError("only topk takes a fraction")
        if self.name == "topk" and self.fraction is None:
            self.__dict__["fraction"] = 0.01
        return self


class AdaptiveClip(Section):
    name: Literal["adaptive"]
    """For the unit `client`: the bound follows a quantile of the deltas' norms, at no further cost in ε."""
    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of the deltas that should be within the bound."""
    start: Annotated[float, Field(ge=1e-12, le=1e12)] = 0.1
    """The bound in round 1."""


def _number_or_adaptive(value: Any) -> Any:
    """Tries only the form that was meant, so that an error speaks of that form."""
    if isinstance(value, dict | AdaptiveClip) or value == "adaptive":
        return AdaptiveClip.model_validate(value)
    if isinstance(value, str) and value.isalpha():
        raise ValueError(f"give a number above 0, or adaptive, not {value!r:.80}")
    return TypeAdapter(Annotated[Positive, Field(allow_inf_nan=False)]).validate_python(value)


class Privacy(Section):
    unit: Literal["client", "example", "person"] = "client"
    """What is protected: all of a `client`'s data, by noise on the sum of deltas; or each `example`, or all examples
    of a `person`, by DP-SGD at the site."""
    clip: Annotated[Positive | AdaptiveClip, BeforeValidator(_number_or_adaptive)]
    """The bound on the norm of each client's delta, or of each example's or person's gradient."""
    delta: Annotated[float, Field(gt=0, lt=1)]
    """The δ of the (ε, δ) guarantee. It must be below 1 over the number of clients, or of a site's examples."""
    noise: Positive | None = None
    """The deviation of the noise on the sum of those, in units of `clip`. Give this, `epsilon`, or both."""
    epsilon: Positive | None = None
    """The run's budget: it stops before it would spend more. Without `noise`, the noise is derived from it.
    Where sites add the noise, it holds over all runs of a site's folder or approval."""
    rounds: Count | None = None
    """The rounds that derived noise must last for. By default the job's `rounds` at the first start."""
    seed: Index | None = None
    """For the unit `client`: makes the run a simulation, whose noise and cohorts repeat. It protects nobody."""
    cohort: Count | None = None
    """With `seed`: the mean gets as little noise as it would in a cohort of this size."""

    _numbers = field_validator("clip", "noise", "epsilon", "rounds", "seed", "cohort", mode="before")(not_true_or_false)

    @model_validator(mode="after")
    def _keys_fit_the_unit(self) -> Self:
        if self.unit != "client" and isinstance(self.clip, AdaptiveClip):
            raise ValueError("an adaptive clip follows clients' deltas, so it is for the unit client. Give a number")
        if self.unit != "client" and self.is_simulated:
            raise ValueError("seed is for the unit client, since a site's noise must follow from its secret. Remove it")
        if self.cohort and not self.is_simulated:
            raise ValueError("cohort takes noise away, so it is for simulations alone. Give seed too, or remove cohort")
        return self

    @property
    def is_simulated(self) -> bool:
        return self.seed is not None

    @property
    def bound(self) -> float:
        """The bound on the norm, or the one that an adaptive clip starts from."""
        return self.clip.start if isinstance(self.clip, AdaptiveClip) else self.clip

    @model_validator(mode="after")
    def _noise_or_epsilon(self) -> Self:
        if self.noise is None and self.epsilon is None:
            raise ValueError("give noise, or the epsilon to derive it from")
        return self

    def check_delta(self, clients: int) -> None:
        if self.delta * clients >= 1:
            raise InputError(
                f"privacy.delta is {self.delta:g}, which with {clients:,} clients would allow all of some client's "
                f"data to be published. Set it well below 1/{clients:,}, such as {min(1e-5, 0.1 / clients):.0e}."
            )
