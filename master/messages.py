"""Asking the algorithm for each client's own message."""

from collections.abc import Sequence
from dataclasses import replace

from fedloom.aggregation.messages import Messages
from fedloom.aggregation.work import Work
from fedloom.algorithm import message_for
from fedloom.master.store.run import Run


def with_messages(run: Run, work: Sequence[Work]) -> list[Work]:
    """The work, all on the newest version, with its clients' messages if the algorithm has any."""
    if not (run.plan.sends_messages and work):
        return list(work)
    with work[0].version.open() as broadcast:
        messages = Messages(broadcast, run.folder.scratch)
    for piece in work:
        for client in piece.clients:
            messages.add(client, message_for(run.plan.algorithm, run.server, client))
    return [replace(piece, messages=messages) for piece in work]
