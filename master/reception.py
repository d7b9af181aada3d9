"""Workers' connections. Each has a thread of its own, and nothing that a worker sends can reach further than that."""

import logging
import threading
import time
from collections.abc import Callable

from fedloom.errors import FedloomError, InputError, explain
from fedloom.master.cancel import Cancel
from fedloom.master.membership import RemoteWorker, Retired
from fedloom.master.session import MasterSession
from fedloom.master.sites import Sites
from fedloom.transport.channel import Channel, Disconnected, Ending, Faulty
from fedloom.transport.link import Link

_PARTING_SECONDS = 2.0

log = logging.getLogger("fedloom")


class Reception:
    def __init__(
        self,
        sites: Sites,
        cancel: Cancel,
        admit: Callable[[RemoteWorker], Link],
        open_session: Callable[[RemoteWorker, Link], MasterSession],
        launching: bool,
    ) -> None:
        self._sites = sites
        self._cancel = cancel
        self._admit = admit
        self._open_session = open_session
        #: While workers that were started with this master are first joining. Nobody will mend one that is refused.
        self.launching = launching
        #: How many workers have stayed out because their sites are retired.
        self.retired_workers = 0
        self._threads: set[threading.Thread] = set()

    def accept(self, channel: Channel) -> None:
        worker = RemoteWorker(channel)
        threading.Thread(target=self._serve, args=(worker,), name="fedloom-session", daemon=True).start()

    def say_goodbye(self, ending: Ending, text: str) -> None:
        self._sites.dismiss_all(ending, text)
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in list(self._threads):
            thread.join(max(0, deadline - time.monotonic()))

    def _serve(self, worker: RemoteWorker) -> None:
        sites = self._sites
        link = None
        self._threads.add(threading.current_thread())
        try:
            batches = sites.connect(worker)
            link = self._admit(worker)
            worker.become_idle()
            session = self._open_session(worker, link)
            sites.admit(worker)
            session.serve(batches, sites)
        except Disconnected:
            worker.channel.close()
        except Retired as reason:
            log.warning("worker %s stays out, since its site has been retired", worker.name)
            self.retired_workers += 1
            sites.dismiss(worker, Ending.FINISHED, str(reason))
        except Faulty as fault:
            self._refuse(worker, InputError(str(fault)))
        except Exception as error:
            failure = explain(error, f"serving worker {worker.name}")
            if link is None:
                self._refuse(worker, failure)
            else:
                sites.fail(worker, failure)
        finally:
            if link is not None:
                link.release()
            self._threads.discard(threading.current_thread())

    def _refuse(self, worker: RemoteWorker, error: FedloomError) -> None:
        if not self.launching:
            log.warning("refused worker %s: %.4000s", worker.name, error)
        elif worker.channel.peer_host:
            self._cancel.set(type(error)(f"worker {worker.name} cannot join: {error}"))
        else:
            self._cancel.set(error)
        self._sites.dismiss(worker, Ending.REFUSED, str(error))
