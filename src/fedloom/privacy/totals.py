"""What several runs have spent together: a sweep's, or a run and those that it goes on from or replaces.

Each private run's folder has the accounts of them all, so a total needs no secret and no other folder.
"""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from fedloom.config import yamlfile
from fedloom.config.jobfile import flatten
from fedloom.config.stored import guarantee
from fedloom.dpsgd import accountant
from fedloom.dpsgd.accountant import History, Steps
from fedloom.errors import InputError
from fedloom.evaluation.history import read_history
from fedloom.system.files import read_sealed, write_sealed, writing
from fedloom.system.results import check_history

SPENT = "privacy/spent.json"


@dataclass(frozen=True)
class RunAccount:
    """What one run has spent."""

    unit: str
    epsilon: float
    delta: float
    #: The rounds of a run with client-level privacy, less those of the runs in `includes`.
    history: History = ()
    #: For a fork: by run, the ε of it that is part of this one's.
    includes: dict[str, float] = field(default_factory=dict)


class Total(NamedTuple):
    epsilon: float
    delta: float
    runs: int


@dataclass
class Accounts:
    #: The id of the folder's present run.
    own: str = field(default_factory=lambda: secrets.token_hex(8))
    runs: dict[str, RunAccount] = field(default_factory=dict)

    @classmethod
    def read(cls, run: Path, seen: Collection[Path] = ()) -> Self:
        """The accounts in any folder. There are none unless a private run has been in it."""
        try:
            content = read_sealed(run / SPENT)
        except (FileNotFoundError, NotADirectoryError):
            return cls._from_lines(run, seen)
        except (OSError, ValueError, TypeError):
            raise InputError(
                f"{run / SPENT} is damaged. Restore it, or delete it to count only the runs that are still at hand."
            ) from None
        return cls(content["own"], {id: _account(fields) for id, fields in content["runs"].items()})

    @classmethod
    def _from_lines(cls, run: Path, seen: Collection[Path]) -> Self:
        """For a run that was stored with no accounts. `seen` are the runs that led here, which ends a circle."""
        if run in seen or not (run / "job.yaml").is_file():
            return cls()
        job = yamlfile.read(run / "job.yaml")
        terms = guarantee(flatten(job)) if isinstance(job, dict) else None
        if terms is None:
            return cls()
        unit, delta = terms
        check_history(run)
        lines = [line for line in read_history(run / "metrics.jsonl") if line.get("epsilon")]
        if not lines:
            return cls()
        accounts = cls(hashlib.sha256(f"{job.get('out')} {lines[0]}".encode()).hexdigest()[:16])
        spent = max(line["epsilon"] for line in lines)
        accounts.runs[accounts.own] = RunAccount(unit, spent, delta)
        source = job["fork"]["run"] if job.get("fork") else job.get("init")
        if source:
            accounts.add(cls.read(run_of(Path(source)), [*seen, run]).runs)
        return accounts

    def write(self, run: Path) -> None:
        path = run / SPENT
        with writing(path):
            path.parent.mkdir(0o700, exist_ok=True)
        write_sealed(path, asdict(self))

    def add(self, runs: Mapping[str, RunAccount]) -> None:
        """Of two accounts of one run, the one that has spent more is the newer."""
        for id, account in runs.items():
            if id not in self.runs or account.epsilon >= self.runs[id].epsilon:
                self.runs[id] = account

    def total(self, unit: str) -> Total | None:
        accounts = {id: one for id, one in self.runs.items() if one.unit == unit and one.epsilon}
        if not accounts:
            return None
        epsilon = delta = 0.0
        known = [one for one in accounts.values() if one.history]
        if known:
            delta = max(one.delta for one in known)
            epsilon = accountant.epsilon([steps for one in known for steps in one.history], delta)
        # Where only a run's ε and δ are known, they add up.
        rest = {id: one for id, one in accounts.items() if not one.history}
        for id, account in rest.items():
            counted_by_a_fork = any(fork.includes.get(id, 0) >= account.epsilon for fork in rest.values())
            if not counted_by_a_fork:
                epsilon += account.epsilon
                delta += account.delta
        return Total(epsilon, delta, len(accounts))

    def describe(self) -> list[str]:
        """A sentence for each unit."""
        sentences = []
        for unit in sorted({account.unit for account in self.runs.values()}):
            if total := self.total(unit):
                runs = "one private run has" if total.runs == 1 else f"together, {total.runs} private runs have"
                sentences.append(f"{runs} spent epsilon {total.epsilon:.4g} at delta {total.delta:.3g} for each {unit}")
        return sentences


def _account(fields: dict[str, Any]) -> RunAccount:
    history = tuple(Steps(*steps) for steps in fields.pop("history"))
    return RunAccount(history=history, **fields)


def run_of(model: Path) -> Path:
    """The folder of the run that `init` names, by that folder or by a file in it."""
    return model if model.is_dir() else model.parent


def describe_total(folders: Iterable[Path]) -> list[str]:
    """What these runs and those before them have spent, if it was all on the same data. Each run counts once."""
    accounts = Accounts()
    for folder in folders:
        accounts.add(Accounts.read(folder).runs)
    return accounts.describe()
