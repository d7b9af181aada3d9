"""What a seed says about a job: its sites, its clients' updates, and how much trouble it will meet."""

import random
from functools import cache

import torch
from torch import nn

import fedloom
from fedloom.config.job import Job
from fedloom.model.layout import Layout
from fedloom.plan import Plan
from fedloom.site import Site

VALUES = 5
#: No request that is left alone takes so long.
TIME_LIMIT = 1000.0


@cache
def _layout():
    return Layout(nn.Linear(VALUES - 1, 1))


class _Algorithm(fedloom.Algorithm):
    def __init__(self, cohorts, keeps_client_state):
        self._cohorts = cohorts
        self.keeps_client_state = keeps_client_state

    def uploads(self):
        return {"parameters": fedloom.Upload(VALUES)}

    def select(self, server, count):
        return self._cohorts[server.round]


class Scenario:
    def __init__(self, seed, death=None):
        """With `death`, the only fault is that one site of four dies at that moment of a sum, and never returns."""
        self.death = death
        draw = random.Random(f"scenario {seed}")
        self.reducer = draw.choice(["mean", "mean", "mean", "median", "secure", "secure"])
        if death:
            self.reducer = "secure"
        self.secure = self.reducer == "secure"
        self.rounds = draw.choice([1, 1, 2])
        self.time_limit = TIME_LIMIT if draw.random() < (0.6 if self.secure else 0.3) else None
        self.skips = draw.random() < 0.25
        self.stateful = draw.random() < 0.2
        self.validates = draw.random() < 0.25
        #: The master's memory for uploads. It sets their allowance too, and what does not fit waits on disk.
        self.staging_bytes = draw.choice([0, 16 * VALUES, 1 << 20])
        self.faults = 0 if death else draw.randint(1, 8)
        self.min_sites = 3 if self.secure and (death or seed % 2) else None
        self.validates |= bool(death)
        #: Whether a round may go on without a site.
        self.leaves_out = bool(self.time_limit or self.min_sites)
        self.job = Job(
            task="any",
            rounds=self.rounds,
            server={"aggregate": self.reducer},
            round={
                "timeout": self.time_limit,
                "on_error": "skip" if self.skips else "stop",
                "min_sites": self.min_sites,
            },
            client={"state_at": "master", "lockstep": draw.random() < 0.3},
            cluster={"workers": 3, "group_size": draw.choice([None, 1, 1, 2, 3])},
        )

        site_count = draw.choice([3, 4, 4, 5]) if self.secure else draw.randint(1, 3)
        if death:
            site_count = 4
        most_clients = 2 if self.secure else draw.choice([3, 12, 40]) // site_count
        self._draw_clients(draw, site_count, 1, most_clients)

    def _draw_clients(self, draw, site_count, fewest_clients, most_clients):
        self.sites = []
        self.examples = {}
        for number in range(site_count):
            ids = [f"{number}-{at:02}" for at in range(draw.randint(fewest_clients, most_clients))]
            self.sites.append(Site(f"site {number}", ids, {}))
            self.examples |= {client: draw.randint(1, 99) for client in ids}
        self._directions = {client: torch.tensor([draw.gauss(0, 1) for _ in range(VALUES)]) for client in self.examples}
        self.cohorts = {round: self._draw_cohort(draw) for round in range(1, self.rounds + 1)}

        # A site's first client is always sound, so that every site has something to add.
        others = [client for site in self.sites for client in site.ids[1:]]
        self.empty = {client for client in others if draw.random() < 0.1}
        #: The clients that raise on any worker.
        self.broken = {client for client in others if self.skips and draw.random() < 0.2}

    def _draw_cohort(self, draw):
        cohort = [site.ids[0] for site in self.sites]
        cohort += [client for site in self.sites for client in site.ids[1:] if draw.random() < 0.9]
        if not self.secure and draw.random() < 0.2:
            cohort.append(draw.choice(cohort))
        return cohort

    def plan(self, stateful=True):
        return Plan(self.job, _Algorithm(self.cohorts, self.stateful and stateful), _layout)

    def delta(self, client, round, model):
        """It depends on the round and on the model, so that a stale update shows."""
        return torch.add(model, self._directions[client], alpha=round)
