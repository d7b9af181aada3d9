"""`fedloom run --check` for an analysis: read and prepare the first worker's clients, and give its first sum."""

import json
from collections.abc import Iterator
from typing import Any

from fedloom.aggregation.analysis_sums import pack_question
from fedloom.analysis import Sums
from fedloom.errors import user_code
from fedloom.master.store.analysis import no_layout
from fedloom.plan import Plan
from fedloom.program import Program
from fedloom.system.text import counted, some_of
from fedloom.worker.analysis import PreparedClients


class _Asked(BaseException):
    """Ends the analysis's `run`, which must not catch it."""


class _FirstQuestion:
    min_examples = 1
    text = ""

    def sum(self, **question: Any) -> Sums:
        self.text = pack_question(question)
        raise _Asked


def check_analysis(program: Program) -> Iterator[str]:
    """It goes no further, since one worker's rows alone may well have no estimate."""
    job = program.job
    assert job.analysis is not None and program.analysis is not None
    yield f"job:       {job.task.name.rpartition(':')[2]} with the analysis {job.analysis.name.rpartition(':')[2]}"
    Plan(job, program.algorithm.build(), no_layout).reducer.check_new_run()
    clients = PreparedClients(program.analysis.build(), program)
    workload = clients.workload
    yield f"clients:   {len(workload.ids):,}: {some_of(workload.ids)}"
    first = _FirstQuestion()
    try:
        with user_code("the analysis's run()"):
            clients.analysis.run(first)
    except _Asked:
        sums = clients.sums(workload.ids, json.loads(first.text))
        yield f"one sum:   {counted(sum(part.size for part in sums.values()), 'number')}: {some_of(list(sums))}"
    yield f"a run:     at most {counted(clients.analysis.max_sums, 'sum')}"
