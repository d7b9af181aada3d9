"""Evaluating the global model: on test data, here or on the workers, and at the sites on validation data."""

import logging
from collections.abc import Mapping
from typing import Any

from fedloom.config.job import Job
from fedloom.evaluation.evaluator import TEST_SHARDS, Scores, chosen_clients
from fedloom.evaluation.history import Line
from fedloom.evaluation.metrics import spread
from fedloom.master.collecting import Collector
from fedloom.master.groups import cut
from fedloom.master.pool import Member
from fedloom.master.roster import Roster
from fedloom.master.work import Assignment, Broadcast, Delivery
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of

log = logging.getLogger("fedloom")
_SECTIONS = {pb.Work.TEST: "test", pb.Work.VALIDATION: "validation"}


def evaluate_on_workers(
    job: Job, collector: Collector, roster: Roster, round: int, broadcast: Broadcast, test: bool, validate: bool
) -> dict[str, Scores]:
    """Every site scores its own test data, so sites that hold the same give the same means."""
    entered = max(round, 1)
    work = []
    if test:
        shards = [(site, index) for index in range(TEST_SHARDS) for site in roster.sites(entered)]
        work += [Assignment(pb.Work.TEST, round, site, broadcast, shard=index) for site, index in shards]
    if validate:
        groups = cut(roster.by_site(chosen_clients(job, roster.clients(entered)), entered))
        work += [Assignment(pb.Work.VALIDATION, round, site, broadcast, clients) for site, clients in groups]
    scores: dict[str, Scores] = {}

    def count(_member: Member, delivery: Delivery) -> bool:
        by_client = {}
        for report in delivery.result.clients:
            if report.outcome == pb.ClientReport.RAISED:
                log.warning("round %d does not validate the client %r: %.4000s", round, report.client, report.error)
            else:
                by_client[report.client] = dict(sorted(report.metrics.items()))
        scores.setdefault(_SECTIONS[delivery.assignment.kind], Scores()).add(Scores(delivery.totals, by_client))
        return True

    if missing := collector.collect(collector.batch(work), count):
        absent = sorted({client for part in missing for client in part.owners})
        log.warning("round %d was evaluated without the site or sites of %s", round, some_of(absent))
    return scores


def add_scores(line: Line, scores: Mapping[str, Scores], metrics: Mapping[str, Any]) -> None:
    for section, found in sorted(scores.items()):
        if values := found.totals.values(metrics):
            line[section] = values
        if found.by_client:
            line.setdefault("per_client", {})[section] = found.by_client
            line.setdefault("spread", {})[section] = spread(found.by_client)
