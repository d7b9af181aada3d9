"""A private run's account, kept up to date beside those of the runs that came before it."""

import logging
from dataclasses import replace
from pathlib import Path

from fedloom.aggregation.client_account import SecretAccount
from fedloom.aggregation.noisy_mean import NoisyMean
from fedloom.aggregation.reducer import Reducer
from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.config.jobfile import flatten
from fedloom.config.stored import is_simulation
from fedloom.config.training import Privacy
from fedloom.evaluation.history import read_history
from fedloom.plan import Plan
from fedloom.privacy.totals import Accounts, RunAccount, run_of

log = logging.getLogger("fedloom")


class Spent:
    def __init__(self, job: Job, settings: Privacy, reducer: Reducer, resumes: bool) -> None:
        """Reads what the run goes on from, and changes nothing."""
        self._job = job
        self._reducer = reducer
        self._own = RunAccount(settings.unit, 0.0, settings.delta)
        self._before = Accounts()
        if resumes:
            self._accounts = Accounts.read(job.out)
            self._own = self._accounts.runs.get(self._accounts.own, self._own)
        elif job.fork:
            self._before = Accounts.read(job.fork.run)
            self._inherit(job)
        elif job.init:
            source = run_of(job.init)
            self._before = Accounts.read(source)
            if _was_simulated(source):
                log.warning("the run in %s was a simulation, so no epsilon covers the data that it trained on", source)
            elif (source / "checkpoints" / "model.json").exists() and self._before.own not in self._before.runs:
                log.warning("the run in %s had no privacy, so no epsilon covers the data that it trained on", source)

    def _inherit(self, job: Job) -> None:
        assert job.fork is not None
        first = self._before.runs.get(self._before.own)
        if first:
            lines = read_history(job.fork.run / "metrics.jsonl")
            spent = max((line.get("epsilon") or 0 for line in lines if line["round"] <= job.fork.round), default=0)
            self._own = replace(self._own, includes={self._before.own: spent})

    def begin(self) -> None:
        """For a new run, once its folder has been cleared."""
        accounts = self._accounts = Accounts.read(self._job.out)
        last_attempt = accounts.runs.get(accounts.own)
        if last_attempt and last_attempt.unit != self._own.unit:
            accounts = self._accounts = Accounts(runs=accounts.runs)
        accounts.add(self._before.runs)
        for sentence in accounts.describe():
            log.info("before this run, %s", sentence)
        accounts.add({accounts.own: self._own})
        accounts.write(self._job.out)

    def note(self, epsilon: float) -> None:
        self._own = replace(self._own, epsilon=epsilon)
        if isinstance(self._reducer, NoisyMean) and isinstance(self._reducer.account, SecretAccount):
            inherited = self._job.fork.round if self._job.fork and self._own.includes else 0
            self._own = replace(self._own, history=self._reducer.account.ledger.history(after=inherited))
        self._accounts.add({self._accounts.own: self._own})
        self._accounts.write(self._job.out)

    def figures(self) -> dict[str, float]:
        """What stands beside the run's own ε. It is empty if no other run has spent any."""
        accounts = self._accounts
        unit = self._own.unit
        others = [one for id, one in accounts.runs.items() if id != accounts.own and one.unit == unit and one.epsilon]
        total = accounts.total(unit) if others else None
        return {"epsilon_total": total.epsilon, "delta_total": total.delta} if total else {}


def _was_simulated(run: Path) -> bool:
    job = yamlfile.read(run / "job.yaml") if (run / "checkpoints").is_dir() and (run / "job.yaml").is_file() else None
    return isinstance(job, dict) and is_simulation(flatten(job))


def open_spent(plan: Plan, resumes: bool) -> Spent | None:
    """None for a job without privacy."""
    job = plan.job
    settings = plan.guarantee
    if settings is None:
        return None
    if settings.rounds and settings.noise:
        log.warning("privacy.rounds has no effect, since privacy.noise is given")
    elif settings.rounds and job.rounds > settings.rounds:
        message = "the noise is derived for privacy.rounds=%d, so the budget may end the run before round %d"
        log.warning(message, settings.rounds, job.rounds)
    return Spent(job, settings, plan.reducer, resumes)
