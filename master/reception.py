"""A thread for each worker, from its first message to its last. Nothing that it sends can reach further."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from fedloom.algorithms.recipe import Recipe
from fedloom.errors import FedloomError, InputError, explain
from fedloom.master.admission import Admission
from fedloom.master.client_states import ClientStates
from fedloom.master.pool import Member, Pool
from fedloom.master.session import Session
from fedloom.master.staging import Staging
from fedloom.transport.channel import Channel, Disconnected, Ending, Faulty

_PARTING_SECONDS = 2.0

log = logging.getLogger("fedloom")


@dataclass
class Reception:
    admission: Admission
    pool: Pool
    recipe: Recipe
    staging: Staging
    states: ClientStates
    #: Whether the launcher started the workers, so that nobody will mend one that is refused.
    launched: bool
    #: Told the process id of each worker that is lost, or too late for a round.
    on_lost: Callable[[int], None] = lambda pid: None
    #: Once training has begun, even a launched worker that cannot join no longer ends the run.
    begun: bool = False
    _threads: set[threading.Thread] = field(default_factory=set)

    def accept(self, channel: Channel) -> None:
        thread = threading.Thread(target=self._attend, args=(Member(channel),), name="fedloom-session", daemon=True)
        thread.start()

    def _attend(self, member: Member) -> None:
        link = None
        self._threads.add(threading.current_thread())
        try:
            self.pool.connect(member)
            link = self.admission.admit(member)
            self.pool.admit(member)
            assert member.site is not None
            log.log(logging.DEBUG if self.launched and not self.begun else logging.INFO,
                    "worker %s joined with %d clients", member.name, len(member.site.ids))  # fmt: skip
            Session(member, link, self.pool, self.recipe, self.staging, self.states).serve()
        except Disconnected:
            member.channel.close()
        except Faulty as fault:
            self._refuse(member, InputError(str(fault)))
        except Exception as error:
            failure = explain(error, f"serving worker {member.name}")
            if link is None:
                self._refuse(member, failure)
            elif not member.excused:  # work that was taken back cannot fail the run
                self.pool.abort(failure)
        finally:
            if member.late or (member.channel.closed and not member.excused):
                self.on_lost(member.pid)
            if link is not None:
                link.release()
            self._threads.discard(threading.current_thread())

    def _refuse(self, member: Member, error: FedloomError) -> None:
        if self.launched and not self.begun:
            apart = member.channel.peer_host
            self.pool.abort(type(error)(f"worker {member.name} cannot join: {error}") if apart else error)
        else:
            log.warning("refused worker %s: %.4000s", member.name, error)
        member.dismiss(Ending.REFUSED, str(error))

    def close(self, ending: Ending, text: str) -> None:
        self.pool.close(ending, text)
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in list(self._threads):
            thread.join(max(0, deadline - time.monotonic()))
