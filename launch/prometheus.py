"""`--metrics`: figures for Prometheus at /metrics, and a process's health at /healthz, over plain HTTP."""

import logging
import socket
import socketserver
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedloom.errors import InputError
from fedloom.evaluation.history import SECTIONS, Line
from fedloom.report.run import numbers_in
from fedloom.transport.addresses import join_address, split_address

_REQUEST_SECONDS = 10
#: The single numbers of a metrics line that become gauges: by key, the gauge's name and help.
_GAUGES = {
    "seconds": ("fedloom_last_round_seconds", "The wall time of the last round."),
    "epsilon": ("fedloom_epsilon", "The privacy budget that the run has spent."),
}
_SUMMED = ("seconds", "bytes_up", "bytes_down")

log = logging.getLogger("fedloom")


class Monitored(Collector):
    """What a master, a coordinator or a site tells of itself."""

    def trouble(self) -> str:
        """What /healthz answers if the process is not well. Anyone who reaches the port can read it."""
        return ""


M = TypeVar("M", bound=Monitored)


class MasterFigures(Monitored):
    """The figures come from the metrics lines, so none is shown that privacy has kept out of those.

    Counters start at 0 in each process, which Prometheus expects. Gauges go on from a resumed run's lines.
    """

    def __init__(self) -> None:
        self._status: Callable[[], Mapping[str, Any]] | None = None
        self._lock = threading.Lock()
        self._latest: dict[str, Any] = {}
        self._totals: Counter[str] = Counter()

    def trouble(self) -> str:
        return "loading" if self._status is None else ""

    def follow(self, status: Callable[[], Mapping[str, Any]], earlier: Iterable[Line]) -> None:
        for line in earlier:
            self._keep(line)
        self._status = status

    def show(self, line: Line) -> None:
        with self._lock:
            self._keep(line)
            self._totals.update({key: line.get(key, 0) for key in _SUMMED})

    def _keep(self, line: Line) -> None:
        self._latest.update({key: line[key] for key in (*SECTIONS, *_GAUGES) if key in line})

    def collect(self) -> Iterator[Metric]:
        if self._status is None:
            return
        status = self._status()
        with self._lock:
            latest = dict(self._latest)
            totals = self._totals.copy()
        yield GaugeMetricFamily("fedloom_round", "The rounds that are done.", status["round"])
        yield GaugeMetricFamily("fedloom_rounds", "The rounds that the job asks for.", status["rounds"])
        yield GaugeMetricFamily("fedloom_workers", "The workers that have joined and are live.", len(status["workers"]))
        yield CounterMetricFamily("fedloom_seconds", "The wall time of this master's rounds.", totals["seconds"])
        moved = CounterMetricFamily("fedloom_bytes", "The tensors' bytes in those rounds.", labels=["direction"])
        for direction in ("up", "down"):
            moved.add_metric([direction], totals[f"bytes_{direction}"])
        yield moved
        for key, (name, about) in _GAUGES.items():
            if latest.get(key) is not None:
                yield GaugeMetricFamily(name, about, latest[key])
        metrics = GaugeMetricFamily("fedloom_metric", "Each metric's last value.", labels=["section", "name"])
        for section in SECTIONS:
            for name, value in numbers_in(latest.get(section)).items():
                metrics.add_metric([section, name], value)
        yield metrics


class _MetricsRequest(MetricsHandler):
    timeout = _REQUEST_SECONDS
    server: "_MetricsServer"

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if path == "/metrics":
            super().do_GET()
        elif path != "/healthz":
            self._answer(HTTPStatus.NOT_FOUND, "ask for /metrics or /healthz")
        elif trouble := self.server.figures.trouble():
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, trouble)
        else:
            self._answer(HTTPStatus.OK, "ok")

    def _answer(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())


class _MetricsServer(socketserver.ThreadingTCPServer):
    """`HTTPServer` would look its host's name up, which takes long on a network without DNS."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, figures: Monitored) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.figures = figures
        registry = CollectorRegistry()
        registry.register(self.figures)
        ProcessCollector(registry=registry)
        super().__init__((host, port), _MetricsRequest.factory(registry))

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a request to --metrics failed", exc_info=True)  # a probe may hang up at any time


def serving(address: str) -> AbstractContextManager[MasterFigures]:
    """For a master."""
    return monitoring(address, MasterFigures())


@contextmanager
def monitoring(address: str, figures: M) -> Iterator[M]:
    host, port = split_address(address)
    try:
        server = _MetricsServer(host, port, figures)
    except (OSError, TypeError) as error:  # the second: a host that cannot be a name
        raise InputError(f"--metrics: cannot listen on {address} ({error}). Choose another address or port.") from None
    with server:
        threading.Thread(target=server.serve_forever, name="fedloom-metrics", daemon=True).start()
        log.info("serving http://%s/metrics", join_address(host, server.server_address[1]))
        try:
            yield figures
        finally:
            server.shutdown()
