"""`fedloom federation serve`: the process that owns a federation's port and queue. It imports no torch."""

import logging
import math
import os
import signal
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.federation.coordinator_folder import Federation, everywhere
from fedloom.federation.gate import FederationGate
from fedloom.federation.service.scheduler import Scheduler
from fedloom.federation.service.site_service import SiteService
from fedloom.federation.service.store import Store
from fedloom.federation.service.user_service import UserService
from fedloom.launch.coordinator_metrics import CoordinatorFigures
from fedloom.launch.prometheus import monitoring
from fedloom.master.service import GrpcServer
from fedloom.system import confinement
from fedloom.system.processes import STOP_SIGNALS, handling, share_one_heap

_STEP_SECONDS = 0.5
#: Between two records of when each site was last seen.
_SAVE_SECONDS = 60.0
_DAY = 86400.0

log = logging.getLogger("fedloom")


def _check_confinement(federation: Federation) -> None:
    version = confinement.landlock_version()
    if not federation.settings.confine:
        log.warning("with confine: false, any user's job can read the federation's key and every other run")
    elif version < confinement.OLDEST_VERSION:
        raise InputError(
            f"this system cannot keep a job's code from the federation's key, which needs {confinement.NEEDS}. A "
            "container must also allow Landlock's system calls. If you trust every user with that key, set "
            f"confine: false in {federation.folder / 'federation.yaml'}."
        )
    elif version < confinement.TRUNCATE_VERSION:
        log.warning("before Linux 6.2, a job's code cannot read the federation's files, but it could empty them")


def serve(folder: Path, listen: str | None = None, metrics: str | None = None) -> None:
    federation = Federation(folder)
    _check_confinement(federation)
    os.umask(0o077)
    share_one_heap()  # each site's poll has a thread
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(federation.serving())
        except BlockingIOError:
            raise InputError(f"another `fedloom federation serve` is using {folder}. Stop that one first.") from None
        store = Store(federation.folder)
        cleanup.callback(store.close)
        scheduler = Scheduler(federation, store)
        gate = FederationGate(federation)
        sites = SiteService(federation, gate, scheduler)
        cluster = ClusterSettings(heartbeat_timeout=federation.settings.heartbeat_timeout)
        server = GrpcServer(listen or everywhere(federation.settings.address), cluster, gate)
        cleanup.callback(server.stop)
        cleanup.callback(sites.close)
        if metrics is not None:
            cleanup.enter_context(monitoring(metrics, CoordinatorFigures(scheduler, store)))
        stopping = threading.Event()

        def stop(number: signal.Signals) -> None:
            stopping.set()

        cleanup.enter_context(handling(STOP_SIGNALS, stop))
        cleanup.callback(scheduler.stop)
        scheduler.step()  # or a site would hear that the runs on which it works are gone
        server.serve([*sites.handlers(), UserService(federation, gate, scheduler).handler()])
        log.info("serving the federation on %s", server.address)
        _keep_going(federation, scheduler, sites, store, stopping)
        store.save_sites(scheduler.site_rows())
        log.info("stopping. Each run saves its state, and goes on at the next start.")


def _keep_going(
    federation: Federation, scheduler: Scheduler, sites: SiteService, store: Store, stopping: threading.Event
) -> None:
    save_at = time.monotonic() + _SAVE_SECONDS
    warn_at = -math.inf
    while not stopping.is_set():
        scheduler.due.wait(_STEP_SECONDS)
        scheduler.due.clear()
        scheduler.step()
        sites.cut_off_former_members()
        if time.monotonic() >= save_at:
            save_at = time.monotonic() + _SAVE_SECONDS
            store.save_sites(scheduler.site_rows())
        if time.monotonic() >= warn_at:
            warn_at = time.monotonic() + _DAY
            for warning in federation.expiry_warnings():
                log.warning("%s", warning)
