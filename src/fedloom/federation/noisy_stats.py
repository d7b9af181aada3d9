"""`fedloom stats` of a job with example-level privacy: the site's sums get noise, and its ledger pays for them."""

import json

import torch

from fedloom.config.protections import Protections
from fedloom.dpsgd import accountant, rules
from fedloom.dpsgd.accountant import Steps
from fedloom.dpsgd.filter import ALIKE_SHARE
from fedloom.dpsgd.ledger import Release
from fedloom.dpsgd.spending import DpSgd
from fedloom.federation.budget import SiteBudget
from fedloom.federation.egress import EgressFilter
from fedloom.federation.policy import SiteSettings
from fedloom.model.noise import digest, pieces_of
from fedloom.program import Program
from fedloom.stats.noisy import noisy_sum_up
from fedloom.stats.rows import Outline, Rows
from fedloom.stats.sums import Sums
from fedloom.worker.payment import Overdrawn, pay_for

#: The statistics are of all examples, so in the ledger they are the one client of a split of their own.
_STATISTICS = "statistics"


def paid_sums(
    own: Program, egress: EgressFilter, settings: SiteSettings, rows: Rows, clients: int, outline: Outline
) -> Sums:
    """Raises the site's refusal if a budget does not allow them. The same question of the same data is free."""
    protections = Protections.of(own.job)
    privacy = protections.noise_at_site
    assert privacy is not None
    deltas = {"privacy.delta": privacy.delta}
    if settings.policy.max_epsilon:
        deltas["policy.delta"] = settings.policy.delta
    for name, delta in deltas.items():
        if reason := rules.loose_delta(name, delta, [rows.examples], hidden=protections.masks):
            raise egress.refuse(reason)

    noise = privacy.noise or accountant.noise_for(privacy.epsilon or 0, 1.0, 1, ALIKE_SHARE * privacy.delta)
    budget = SiteBudget(own, lambda: _STATISTICS, DpSgd(own.job, privacy, protections.masks), egress, settings)
    parts = {"labels": rows.labels, "cells": rows.cells}
    exact = {name: torch.tensor(part) for name, part in parts.items() if part is not None}
    request = json.dumps(
        [own.task.portable(), own.job.seed, privacy.unit, clients, rows.examples, digest(pieces_of(exact))],
        sort_keys=True,
    )
    run = budget.ledger.key("run", request).hex()[:16]
    wanted = Release("", "", "", run, 0, _STATISTICS, Steps(1.0, noise, 1), terms=run)
    try:
        _, key = pay_for(budget, wanted, request, measure=dict)  # the request has the rows themselves
    except Overdrawn as error:
        raise budget.refusal(error.reason) from None
    scale = own.task.options.get("scale") if outline.columns else None
    return noisy_sum_up(rows, clients, outline, scale or {}, noise, key)
