"""`fedloom site serve --metrics`: how the site is doing. No figure has a job's text, or comes from the data."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from fedloom.federation.jobs import State
from fedloom.federation.site import SiteFolder
from fedloom.launch.prometheus import Monitored

#: The serving loop reports about once a second. Stopping jobs holds it up for some seconds each.
_STALE_SECONDS = 120.0


class SiteFigures(Monitored):
    """A site is healthy while it could run a job. An absent coordinator is no fault of the site's."""

    def __init__(self, site: SiteFolder) -> None:
        self._site = site
        self._states: Counter[State] = Counter()
        self._running = 0
        self._has_failure = False
        self._reported_at = time.monotonic()
        self._heard_at = 0.0

    def note_answer(self) -> None:
        self._heard_at = time.time()

    def report(self, states: Iterable[State], running: int, has_failure: bool) -> None:
        """`states` are those of the jobs on offer, and `running` counts their processes."""
        self._states = Counter(states)
        self._running = running
        self._has_failure = has_failure
        self._reported_at = time.monotonic()

    def trouble(self) -> str:
        if time.monotonic() - self._reported_at > _STALE_SECONDS:
            return "the site does not respond"
        return "the site can run no job. Its log tells why." if self._has_failure else ""

    def collect(self) -> Iterator[Metric]:
        offers = GaugeMetricFamily("fedloom_site_offers", "The jobs that are on offer.", labels=["state"])
        for state in get_args(State):
            offers.add_metric([state], self._states[state])
        yield offers
        yield GaugeMetricFamily("fedloom_site_running", "The jobs that have a process.", self._running)
        yield GaugeMetricFamily("fedloom_site_healthy", "1 while the site could run a job.", not self.trouble())
        yield GaugeMetricFamily(
            "fedloom_site_last_answer_timestamp_seconds", "When the coordinator last answered, or 0.", self._heard_at
        )
        expires = self._site.certificate.not_valid_after_utc.timestamp()
        yield GaugeMetricFamily(
            "fedloom_site_certificate_expiry_timestamp_seconds", "When it must be renewed.", expires
        )
