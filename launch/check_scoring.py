"""The part of `fedloom run --check` that scores the starting model, as round 0 of a run would."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from fedloom.aggregation.messages import MESSAGE
from fedloom.aggregation.work import OWN_MODELS
from fedloom.config.job import Job
from fedloom.errors import user_code
from fedloom.evaluation.evaluator import TEST_SHARDS, chosen_clients
from fedloom.evaluation.further_tests import split_sets
from fedloom.evaluation.history import Line
from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import Tensors, payload, prefixed
from fedloom.protos import control_pb2 as pb
from fedloom.report.wording import number
from fedloom.task import overrides
from fedloom.worker.executor import POSITION, Executor
from fedloom.worker.trainers.client import LocalClient

#: For each kind of score. A check must stay short, whatever the size of the data.
SECONDS = 10.0
_MAX_CLIENTS = 1000


class _OutOfTime(BaseException):
    """Ends a long evaluation. An `Exception` would be taken for a client's error."""


class NoMaster:
    """Takes the place of a worker's connection to its master.

    It notes how much state a client keeps, and ends a long evaluation after at least one batch.
    """

    def __init__(self, job: Job, messages: Callable[[str], Tensors]) -> None:
        """`messages` gives the algorithm's message for a client."""
        self._messages = messages
        # The check trains by steps, so its client keeps a position in the data. A run by epochs would not.
        self._unkept = () if job.client.steps else (POSITION,)
        self.state_bytes = 0
        self._deadline = math.inf

    def begin(self, client: str) -> Tensors:
        return prefixed(MESSAGE, self._messages(client))

    def store(self, client: str, state: Tensors) -> None:
        self.state_bytes = payload({name: tensor for name, tensor in state.items() if name not in self._unkept})

    def stepped(self, client: LocalClient) -> None:
        pass

    def tick(self) -> None:
        now = time.monotonic()
        if now >= self._deadline:
            raise _OutOfTime
        self._deadline = min(self._deadline, now + SECONDS)


def _work_by_section(executor: Executor) -> dict[str, list[pb.Work]]:
    job = executor.job
    sections = executor.plan.scored_sections
    work = {}
    if "test" in sections and executor.evaluator.test_data is not None:
        work["test"] = [pb.Work(kind=pb.Work.TEST, shard=shard) for shard in range(TEST_SHARDS)]
    if "test" in sections and executor.evaluator.test_sets:
        work["tests"] = [pb.Work(kind=pb.Work.TESTS, shard=shard) for shard in range(TEST_SHARDS)]
    holdout = executor.plan.holdout
    if held_out := holdout.among(executor.workload.ids)[:_MAX_CLIENTS]:
        work["holdout"] = [pb.Work(kind=pb.Work.HOLDOUT, clients=[client]) for client in held_out]
    clients = chosen_clients(job, holdout.others(executor.workload.ids))[:_MAX_CLIENTS]
    if executor.plan.tests_own_models and executor.workload.has_own_test_data:
        work["personal_test"] = [pb.Work(kind=pb.Work.PERSONAL_TEST, clients=[client]) for client in clients]
    if overrides(executor.workload.task, "validation_data") and not executor.plan.private:
        if "validation" in sections:
            work["validation"] = [pb.Work(kind=pb.Work.VALIDATION, clients=[client]) for client in clients]
        if "personal" in sections:
            work["personal"] = [pb.Work(kind=pb.Work.PERSONAL, clients=[client]) for client in clients]
    return work


def check_scoring(executor: Executor, messages: Callable[[str], Tensors]) -> Iterator[str]:
    """A line to print for each kind of score that the job has."""
    job = executor.job
    line: Line = {"round": 0}
    has_every_section = True
    for section, work in _work_by_section(executor).items():
        master = NoMaster(job, messages)
        totals = Totals()
        done = 0
        by_client: dict[str, dict[str, float]] = {}
        with suppress(_OutOfTime):
            for part in work:
                part.announce = executor.plan.sends_messages and part.kind in OWN_MODELS
                outcome = executor.run(part, master)
                totals.add(outcome.totals)
                by_client |= {report.client: dict(report.metrics) for report in outcome.result.clients}
                done += 1
        with user_code("computing the task's metrics"):
            values = totals.values(executor.workload.metrics)
        if values:
            line[section] = values
        if by_client:
            line.setdefault("per_client", {})[section] = by_client
        if done < len(work) and not values:
            has_every_section = False
        if done < len(work):
            yield f"scores:    no error in the first {SECONDS:g} s of '{section}', and the rest was not tried"
        elif section == "tests":
            yield f"scores:    no error in the test sets {', '.join(split_sets(totals))}"
        elif values:
            yield f"scores:    {section} loss {number(values.get('loss', math.nan))} before training"
    if has_every_section:  # or stop.metric might name a figure that there was no time for
        executor.plan.monitor().watch(line)
