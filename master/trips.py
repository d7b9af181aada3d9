"""Buffered rounds' dealings with the dispatcher. Each client's training is a request of its own."""

import logging
from collections.abc import Callable, Collection

from fedloom.errors import FedloomError
from fedloom.master.dispatcher import Dispatcher, Obsolete
from fedloom.master.halt import Halt
from fedloom.master.store.run import Run
from fedloom.master.store.versions import Versions
from fedloom.master.work import Request, Result, Work
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Ending

#: A client, and the round in which it began.
Key = tuple[str, int]

log = logging.getLogger("fedloom")


class Trips:
    def __init__(self, run: Run, dispatcher: Dispatcher, halt: Halt, versions: Versions) -> None:
        self._run, self._dispatcher, self._halt, self._versions = run, dispatcher, halt, versions
        self._open: dict[Key, Request] = {}
        #: These wait in the staging buffers or on disk, as a synchronous round's early results do.
        self._arrived: dict[Key, Result] = {}

    def __len__(self) -> int:
        return len(self._open)

    def hand_out(self, client: str, began: int, timed: bool = False) -> None:
        """Unless it is out already. With `timed`, `round.timeout` counts from now."""
        if (client, began) not in self._open:
            request = self._open[client, began] = self._request(client, began)
            self._dispatcher.post(request, 1, timed)

    def _request(self, client: str, began: int) -> Request:
        pipeline, roster = self._run.pipeline, self._run.roster
        sites = roster.by_site([client], self._run.progress.round + 1)
        work = Work(
            *(pb.Work.TRAIN, began, next(filter(sites.get, sites)), self._versions[began], [client]),
            upload_bytes=pipeline.wire_bytes(began, 1),
            stateful=pipeline.keeps_client_state,
        )
        return Request([work], self._run.job.round.timeout, enough=1, obsolete=roster.leaving, background=True)

    def next_answer(self) -> tuple[str, bool]:
        """Wait for any client. Also gives whether it has answered, as against running out of time."""
        while True:
            self._halt.check()
            if key := next((key for key, request in self._open.items() if not request.answers.empty()), None):
                _, result = self._open[key].answers.get()
                self._dispatcher.withdraw(self._open.pop(key))
                if result:
                    self._arrived[key] = result
                return key[0], result is not None
            if not self._halt.wait() and self._run.roster.leaving():
                raise Obsolete

    def collect(self, client: str, began: int, count: Callable[[Result], bool]) -> None:
        """Call `count` on this client's result. If that refuses it, another worker trains the client again."""
        if result := self._arrived.pop((client, began), None):
            try:
                if count(result):
                    return
            finally:
                result.release()
            log.warning("refused worker %s: its update is not finite", result.worker.name)
            self._dispatcher.dismiss(result.worker, Ending.REFUSED, "its update is not finite")
        self.hand_out(client, began)
        if self._dispatcher.collect(self._open.pop((client, began)), count):
            raise FedloomError(
                f"the client {client!r} has not answered within round.timeout, and its place in round "
                f"{self._run.progress.round + 1} is settled. Bring its site back, raise round.timeout or use "
                "`fedloom retire`, then run the job again to resume."
            )

    def keep_only(self, keys: Collection[Key]) -> None:
        """Take back all the rest."""
        for key in [key for key in self._open if key not in keys]:
            self._dispatcher.withdraw(self._open.pop(key))
        for key in [key for key in self._arrived if key not in keys]:
            self._arrived.pop(key).release()
