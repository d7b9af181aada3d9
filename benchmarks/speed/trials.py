"""The workloads, each as the commands of its contenders."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from prepare import FASHION, HERE, PINS, python_of

CONTENDERS = HERE / "contenders"
FEDLOOM = Path(sys.executable).with_name("fedloom")
TINY, BIG, HUGE = 1_000, 25_000_000, 540_000_000  # parameters, of 4 bytes each
TRANSPORTS = ("gloo", "grpc")
#: The workloads of many clients, each with its batch size, rate and rounds. `contenders/common.py` has the networks.
MANY = {"small": (10, 0.05, 40), "many": (20, 0.05, 10), "wide": (60, 0.01, 3)}


@dataclass(frozen=True)
class Trial:
    workload: str
    contender: str
    #: A job file, or a script.
    file: str
    rounds: int
    cohort: int
    options: tuple[str, ...] = ()
    variant: str = ""
    #: Python's arguments before the script.
    launcher: tuple[str, ...] = ()
    #: False where a second run would say nothing new: a peak of memory, that it runs at all, or that it is far behind.
    repeated: bool = True
    #: The free memory, in bytes, without which it is not started.
    needs: int = 0

    @property
    def name(self) -> str:
        return self.variant or self.contender

    @property
    def key(self) -> str:
        return f"{self.workload}/{self.name}"

    @property
    def environment(self) -> str | None:
        return self.contender if self.contender in PINS else None

    @property
    def lingers(self) -> bool:
        """NVFlare sleeps for seconds after its last round, which is not worth waiting for."""
        return self.contender == "nvflare"

    def command(self, out: Path) -> list[str | Path]:
        file = CONTENDERS / self.file
        if self.contender == "fedloom":
            return [FEDLOOM, "run", file, f"rounds={self.rounds}", f"out={out}", *self.options]
        script = (file, f"--rounds={self.rounds}", f"--out={out}", *self.options)
        return [python_of(self.environment), *self.launcher, *script]


def _gpu_variants(ours: Trial) -> list[Trial]:
    variants = {
        "1-worker": ("cluster.workers=1",),
        "4-workers": ("cluster.workers=4",),
        "graphs-1-worker": ("client.cuda_graphs=true", "cluster.workers=1"),
        "graphs": ("client.cuda_graphs=true",),
        "lockstep-1-worker": ("client.lockstep=true", "cluster.workers=1", "cluster.group_size=100"),
    }
    return [replace(ours, variant=name, options=(*ours.options, *keys)) for name, keys in variants.items()]


def _many(workload: str, gpus: int) -> list[Trial]:
    device, (batch, lr, rounds) = "cuda" if gpus else "cpu", MANY[workload]
    options = (f"--data={FASHION}", f"--device={device}", f"--network={workload}", f"--batch={batch}", f"--lr={lr}")
    # pfl needs a GPU for each of its processes.
    torchrun = ("-m", "torch.distributed.run", f"--nproc-per-node={min(2, gpus or 2)}", "--master-addr=127.0.0.1")
    keys = (f"cluster.device={device}", f"task.network={workload}")
    keys += (f"client.batch_size={batch}", f"client.optimizer.lr={lr}")
    ours = Trial(workload, "fedloom", "many.yaml", rounds, 100, keys)
    trials = [
        ours,
        replace(ours, variant="serial", options=(*keys, "client.lockstep=false")),
        Trial(workload, "pfl", "pfl_many.py", rounds, 100, options, launcher=torchrun),
    ]
    if workload == "small" and not gpus:
        trials.append(replace(ours, variant="compiled", options=(*keys, "client.compile=true")))
        trials.append(Trial(workload, "jax", "jax_many.py", rounds, 100, options))
    if workload != "many":
        return trials
    flower = Trial("many", "flower", "flower_many.py", rounds, 100, options)
    return [
        *trials,
        Trial("many", "loop", "bare_loop.py", rounds, 100, options),
        *(
            _gpu_variants(ours)
            if gpus
            else [flower, replace(flower, file="flower_run.py", variant="flwr-run", repeated=False)]
        ),
    ]


def _ballast(
    workload: str, parameters: int, rounds: int, workers: int = 2, cohort: int = 2, clients: int = 0, link: str = "gloo"
) -> Trial:
    options = (
        *(f"task.parameters={parameters}", f"task.clients={clients or cohort}", f"clients_per_round={cohort}"),
        *(f"cluster.workers={workers}", f"cluster.transport={link}", "cluster.device=cpu"),
    )
    return Trial(workload, "fedloom", "ballast.yaml", rounds, cohort, options)


def _one_by_one(trial: Trial) -> Trial:
    """For a trial of the master's load, which the few groups of lockstep would lighten."""
    return replace(trial, options=(*trial.options, "client.lockstep=false"), repeated=False)


def _two_sites(workload: str, parameters: int, rounds: dict[str, int]) -> list[Trial]:
    scripts = {"gloo": "raw_gloo.py", "flower": "flower_sites.py", "nvflare": "nvflare_sites.py"}
    others = [name for name in scripts if name in rounds]
    return [
        _ballast(workload, parameters, rounds["fedloom"]),
        *(Trial(workload, name, scripts[name], rounds[name], 2, (f"--parameters={parameters}",)) for name in others),
    ]


def _memory() -> list[Trial]:
    variants = {
        "tiny": _ballast("memory", TINY, 10),
        "2-workers-2-clients": _ballast("memory", BIG, 10),
        "8-workers-8-clients": _ballast("memory", BIG, 6, workers=8, cohort=8),
        "8-workers-200-clients": _ballast("memory", BIG, 2, workers=8, cohort=200),
    }
    return [replace(_one_by_one(trial), variant=name) for name, trial in variants.items()]


def _scale(link: str) -> list[Trial]:
    variants = {
        "10k-clients": _ballast("scale", TINY, 6, cohort=1000, clients=10_000, link=link),
        "1m-clients": _ballast("scale", TINY, 6, cohort=1000, clients=1_000_000, link=link),
        "32-workers": _one_by_one(_ballast("scale", TINY, 20, workers=32, cohort=32, link=link)),
        "2gib": replace(_ballast("scale", HUGE, 5, workers=1, cohort=1, link=link), repeated=False, needs=8 * 4 * HUGE),
    }
    return [replace(trial, variant=f"{link}-{name}") for name, trial in variants.items()]


def workloads(gpus: int = 0) -> dict[str, list[Trial]]:
    """With `gpus`, many clients train on them."""
    starting = [trial for trial in _many("many", gpus) if trial.name not in ("loop", "serial", "flwr-run")]
    huge = Trial(
        "scale", "gloo", "raw_gloo.py", 5, 1, (f"--parameters={HUGE}", "--workers=1"), "raw-2gib", repeated=False
    )
    return {
        **{workload: _many(workload, gpus) for workload in MANY},
        "big": _two_sites("big", BIG, {"fedloom": 12, "gloo": 12, "flower": 4, "nvflare": 4}),
        "latency": [
            *_two_sites("latency", TINY, {"fedloom": 300, "flower": 300, "nvflare": 20}),
            Trial("latency", "flower", "flower_run.py", 4, 2, (f"--parameters={TINY}",), "flwr-run", repeated=False),
        ],
        "memory": _memory(),
        # Runs of `many` measure the start too. Alone, two rounds are enough.
        "start": [replace(trial, workload="start", rounds=2) for trial in starting],
        "scale": [trial for link in TRANSPORTS for trial in _scale(link)] + [huge],
    }
