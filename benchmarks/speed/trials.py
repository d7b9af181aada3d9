"""The workloads, each as the commands of its contenders."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

from prepare import FASHION, HERE, PINS, python_of

CONTENDERS = HERE / "contenders"
FEDLOOM = Path(sys.executable).with_name("fedloom")
TINY, BIG, HUGE = 1_000, 25_000_000, 540_000_000  # parameters, of 4 bytes each
TRANSPORTS = ("gloo", "grpc")
_TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")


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
    #: False where a second run would say nothing new: a peak of memory, or that it runs at all.
    repeated: bool = True

    @property
    def name(self) -> str:
        return self.variant or self.contender

    @property
    def key(self) -> str:
        return f"{self.workload}/{self.name}"

    @property
    def environment(self) -> str | None:
        return self.contender if self.contender in PINS else None

    def command(self, out: Path) -> list[str | Path]:
        file = CONTENDERS / self.file
        if self.contender == "fedloom":
            return [FEDLOOM, "run", file, f"rounds={self.rounds}", f"out={out}", *self.options]
        launcher = _TORCHRUN if self.contender == "pfl" else ()
        return [python_of(self.environment), *launcher, file, f"--rounds={self.rounds}", f"--out={out}", *self.options]


def _many(device: str) -> list[Trial]:
    options = (f"--data={FASHION}", f"--device={device}")
    scripts = {"loop": "bare_loop.py", "pfl": "pfl_many.py", "flower": "flower_many.py"}
    return [
        Trial("many", "fedloom", "many.yaml", 20, 100, (f"cluster.device={device}",)),
        *(Trial("many", name, script, 20, 100, options) for name, script in scripts.items()),
    ]


def _ballast(
    workload: str, parameters: int, rounds: int, workers: int = 2, cohort: int = 2, clients: int = 0, link: str = "gloo"
) -> Trial:
    options = (
        *(f"task.parameters={parameters}", f"task.clients={clients or cohort}", f"clients_per_round={cohort}"),
        *(f"cluster.workers={workers}", f"cluster.transport={link}", "cluster.device=cpu"),
    )
    return Trial(workload, "fedloom", "ballast.yaml", rounds, cohort, options)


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
    return [replace(trial, variant=name, repeated=False) for name, trial in variants.items()]


def _scale(link: str) -> list[Trial]:
    variants = {
        "10k-clients": _ballast("scale", TINY, 8, cohort=1000, clients=10_000, link=link),
        "1m-clients": _ballast("scale", TINY, 8, cohort=1000, clients=1_000_000, link=link),
        "32-workers": replace(_ballast("scale", TINY, 30, workers=32, cohort=32, link=link), repeated=False),
        "2gib": replace(_ballast("scale", HUGE, 1, workers=1, cohort=1, link=link), repeated=False),
    }
    return [replace(trial, variant=f"{link}-{name}") for name, trial in variants.items()]


def workloads(device: str) -> dict[str, list[Trial]]:
    return {
        "many": _many(device),
        "big": _two_sites("big", BIG, {"fedloom": 12, "gloo": 12, "flower": 5, "nvflare": 5}),
        "latency": _two_sites("latency", TINY, {"fedloom": 300, "flower": 300, "nvflare": 30}),
        "memory": _memory(),
        # Runs of `many` measure the start too. Alone, two rounds are enough.
        "start": [replace(trial, workload="start", rounds=2) for trial in _many(device) if trial.contender != "loop"],
        "scale": [trial for link in TRANSPORTS for trial in _scale(link)],
    }
