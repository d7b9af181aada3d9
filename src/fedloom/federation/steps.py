"""`min_examples` counts an upload's examples, but some settings make an upload of one small step alone.

Nobody reads a job under `approve: builtin`. So if a step is small, only the settings that are listed here pass.
"""

import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

from fedloom import algorithms
from fedloom.config.job import ClientSettings, Job

#: The algorithms that add up their steps, with the keys of their pull towards the global model.
PULLS = {"ditto": ["mu"], "fedavg": [], "feddyn": ["alpha"], "fednova": [], "fedprox": ["mu"], "scaffold": []}
#: torch's defaults, for the arguments that decide how fast a step fades.
OPTIMIZERS: dict[str, dict[str, float]] = {
    "sgd": {"lr": 0.001, "weight_decay": 0, "momentum": 0},
    "adam": {"lr": 0.001, "weight_decay": 0},
    "adamw": {"lr": 0.001, "weight_decay": 0.01},
}
#: The limits of each argument. Any other must be left out or off.
_RANGES = {"lr": (0, 1), "weight_decay": (0, 1), "momentum": (0, 0.99), "eps": (0, 1e-3)}
_BETAS, _PULL = ((0.8, 0.95), (0.95, 1)), (0, 100)
_SWITCHES = ("nesterov", "amsgrad", "decoupled_weight_decay", "foreach", "fused")


def doubt(job: Job, minimum: int, examples: int | None = None) -> str:
    """Why a person must read this job, if one must. The master hears it.

    `examples` are one client's. Without them, it tells only what holds for any client.
    """
    client = job.client
    step = client.batch_size * client.accumulate
    if examples == 0 or ((examples or 0) % step or step) >= minimum:  # the last step of a pass is the smallest
        return ""
    steps = client.steps or (client.epochs or 1) * -(-(examples or 1) // step)
    if cause := next(_unlisted(job, steps), ""):
        return (
            f"policy.min_examples: a step can have fewer than {minimum} examples, and {cause} could single it out. "
            "A person at the site must approve this job."
        )
    return ""


def _unlisted(job: Job, steps: int) -> Iterator[str]:
    client, algorithm = job.client, job.algorithm
    if client.state_at != "site":
        yield "client.state_at"
    if algorithm.name == "local":  # it uploads nothing
        return
    if algorithm.name not in PULLS:
        yield f"the algorithm {algorithm.name:.80}"
        return
    pulls = {key: _default(algorithm.name, key) for key in PULLS[algorithm.name] if key not in algorithm.options}
    pulls |= algorithm.options
    if odd := [key for key, value in pulls.items() if key not in PULLS[algorithm.name] or not _within(value, *_PULL)]:
        yield f"algorithm.{odd[0]:.80}"
        return
    if client.state != "reset":  # an optimizer's state is mostly of the last steps
        yield "client.state"
    if (client.schedule.gamma or 1) > 1:
        yield "client.schedule.gamma"
    if client.autocast == "fp16":  # it skips the steps that overflow
        yield "client.autocast"
    yield from _unlisted_optimizers(client, algorithm.name, pulls, steps)


def _default(algorithm: str, key: str) -> Any:
    """This imports torch, which `fedloom site serve` is otherwise spared. A real master's offer has every key."""
    return inspect.signature(pkgutil.resolve_name(algorithms.BUILT_IN[algorithm])).parameters[key].default


def _unlisted_optimizers(client: ClientSettings, algorithm: str, pulls: dict[str, float], steps: int) -> Iterator[str]:
    for place, optimizer in client.optimizers().items():
        if optimizer.name not in OPTIMIZERS:
            yield f"{place}.name"
        elif odd := [key for key, value in optimizer.options.items() if not _ordinary(key, value)]:
            yield f"{place}.{odd[0]:.80}"
        else:
            given = OPTIMIZERS[optimizer.name] | optimizer.options
            decay, momentum = given["weight_decay"], given.get("momentum", 0)
            # Only under plain SGD is the variate the same sum of steps as the delta. Two sums can be solved for one.
            if algorithm == "scaffold" and (optimizer.name != "sgd" or decay or momentum):
                yield f"scaffold's variate, unless {place} is plain sgd,"
            # Each step takes this share off the earlier ones. Within the limit, the first keeps a third or more.
            fading = given["lr"] * (decay + sum(pulls.values())) / (1 - momentum)
            if fading and steps > 1 / fading:
                strengths = " and ".join([*(["weight_decay"] if decay else []), *(f"algorithm.{key}" for key in pulls)])
                yield f"{place}.lr with {strengths}, over a round's steps,"


def _ordinary(key: str, value: Any) -> bool:
    if key in _RANGES:
        return _within(value, *_RANGES[key])
    if key == "betas":
        pair = isinstance(value, list) and len(value) == len(_BETAS)
        return pair and all(_within(beta, *limits) for beta, limits in zip(value, _BETAS, strict=True))
    return key in _SWITCHES or not value


def _within(value: Any, low: float, high: float) -> bool:
    return isinstance(value, int | float) and low <= value <= high
