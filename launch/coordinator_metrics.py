"""`fedloom federation serve --metrics`: the queue and the sites. No figure has a job's text or a run's results."""

import time
from collections.abc import Callable, Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from fedloom.federation.service.scheduler import Scheduler
from fedloom.federation.service.store import Store
from fedloom.federation.user_calls import RunState, SiteRow
from fedloom.launch.prometheus import Monitored

#: The scheduler takes a step about twice a second.
_STALE_SECONDS = 60.0
_OF_A_SITE: dict[str, tuple[str, Callable[[SiteRow], float]]] = {
    "online": ("1 while the site is connected.", lambda site: site.online),
    "runs": ("The runs that the site works on.", lambda site: site.busy),
    "last_seen_timestamp_seconds": (
        "When the site last called, or 0.",
        lambda site: site.last_seen.timestamp() if site.last_seen else 0,
    ),
}


class CoordinatorFigures(Monitored):
    def __init__(self, scheduler: Scheduler, store: Store) -> None:
        self._scheduler = scheduler
        self._store = store

    def trouble(self) -> str:
        return "the queue does not move" if time.monotonic() - self._scheduler.stepped_at > _STALE_SECONDS else ""

    def collect(self) -> Iterator[Metric]:
        counts = self._store.counts()
        runs = GaugeMetricFamily("fedloom_runs", "The runs that have been submitted.", labels=["state"])
        for state in get_args(RunState):
            runs.add_metric([state], counts.get(state, 0))
        yield runs
        sites = self._scheduler.site_rows()
        for name, (about, value_of) in _OF_A_SITE.items():
            gauge = GaugeMetricFamily(f"fedloom_site_{name}", about, labels=["site"])
            for site in sites:
                gauge.add_metric([site.name], value_of(site))
            yield gauge
