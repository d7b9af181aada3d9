"""Leaving clients out must not end in a model that nobody trained."""

import logging

from fedloom.aggregation.work import Sum
from fedloom.errors import FedloomError
from fedloom.master.store.run import Run
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of

#: After so many rounds in which nobody counts, and in which so many clients raise, an error is no one client's.
_IDLE_ROUNDS = 3
_FAILING_CLIENTS = 10

log = logging.getLogger("fedloom")


def check_progress(round: int, total: Sum, run: Run) -> None:
    """Raises if no client counts in this round, and no later one is likely to do better. Else it keeps count."""
    progress = run.progress
    if total.clients:
        progress.trained = True
        progress.idle_rounds = 0
        progress.failing = []
        return
    if total.shortfall:
        _check_shortfall(round, total, run)

    reports = [report for result in total.results for report in result.message.clients]
    raised = {report.client: report.error for report in reports if report.outcome == pb.ClientReport.RAISED}
    failing = sorted({*progress.failing, *raised})[:_FAILING_CLIENTS]
    many_fail = len(failing) >= min(len(run.server.clients), _FAILING_CLIENTS)
    all_keep_failing = many_fail and progress.idle_rounds + 1 >= _IDLE_ROUNDS
    if not progress.trained:
        is_futile = all_keep_failing or round == run.job.rounds
    else:  # with privacy, clients' errors must not choose the round at which a run that has trained ends
        is_futile = all_keep_failing and not run.plan.private

    # Updates that are not finite are a matter for `stop.diverged`.
    causes = raised
    all_are_empty = all(report.outcome == pb.ClientReport.EMPTY for report in reports)
    if all_are_empty and not total.missing:
        causes = {report.client: "it has no examples" for report in reports}
    if is_futile and (causes or failing):
        client, reason = next(iter(causes.items())) if causes else (failing[0], "it raised an error")
        since = f"since round {round - progress.idle_rounds}" if progress.trained else "in any round"
        progress.futile = not progress.trained
        raise FedloomError(
            f"no client has counted {since}. Mend the cause, and run the job again. "
            f"By round {round}, it had left out the client {client!r}: {reason}"
        )
    progress.idle_rounds += 1
    progress.failing = failing


def _check_shortfall(round: int, total: Sum, run: Run) -> None:
    """For a round whose clients the reducer could not add up."""
    resume = "then run the job again to resume."
    if total.missing:
        absent = some_of([client for work in total.missing for client in work.clients])
        raise FedloomError(f"{total.shortfall}. Missing: {absent}. Bring them back or raise round.timeout, {resume}")
    if not total.left_out:
        return
    had_every_client = sum(len(result.work.clients) for result in total.results) == len(run.server.clients)
    if had_every_client or (round == run.job.rounds and not run.progress.trained):
        raise FedloomError(
            f"{total.shortfall}. The sites' logs name the clients that were left out. Mend that, or let another site "
            f"join, {resume}"
        )
    log.warning("%s", total.shortfall)
