"""A worker's connection: join the master, serve it, and join again whenever the connection is lost."""

import contextlib
import json
import logging
import os
import random
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import torch

from fedloom.config.protections import hides_data_from_master
from fedloom.errors import FedloomError, InputError, explain
from fedloom.evaluation.metrics import Totals
from fedloom.model.devices import claim_device, platform_of
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.secure.client import SecAggClient
from fedloom.system.processes import call_in_main_thread, interruptible
from fedloom.task import overrides
from fedloom.transport.channel import PROTOCOL, Channel, Disconnected, Ending, Faulty, read_to_end
from fedloom.transport.connect import gpu_id, open_link
from fedloom.transport.wire import allocate, read_specs
from fedloom.worker.data_digest import data_digest
from fedloom.worker.downloads import held_model, offer_own_model
from fedloom.worker.errors import withheld
from fedloom.worker.executor import Executor
from fedloom.worker.job import agreed_job, check_link
from fedloom.worker.parts import open_executor
from fedloom.worker.peers import FirstPeersClient
from fedloom.worker.relay.forwarder import open_forwarder
from fedloom.worker.secure import SecureSite, client_with_own_key, data_of, digest_of
from fedloom.worker.session import WorkerSession
from fedloom.worker.states import SiteStates, home_of_site, site_dir
from fedloom.worker.work import WorkOutput

#: The longest pause between two attempts to connect.
MAX_BACKOFF_SECONDS = 2.0
_IDS_PER_MESSAGE = 20_000

log = logging.getLogger("fedloom")


class Leave(BaseException):
    """Raised by a signal handler to make the worker say goodbye and return."""


class _Overdue(BaseException):
    """Raised in the task's code, when it goes on with work that the master has given up."""


class BaseWorker(ABC):
    """Connects again and again, and tells the master of this worker's errors. `_serve` does all the rest."""

    def __init__(self, program: Program, name: str | None) -> None:
        self._program = program
        self._name = name or f"{socket.gethostname()}:{os.getpid()}"
        #: The last welcome under which this worker could open its job.
        self._welcome: pb.Welcome | None = None
        #: Whether the text of errors must stay here.
        self._discreet = False
        self._advice_without_answer = ""
        self._heard = False
        self._jitter = random.SystemRandom()

    def run(self, connect: Callable[[], tuple[Channel, str]]) -> None:
        """Return when the job has finished. `connect` gives a new channel, and the master's address for messages."""
        limit = self._program.job.cluster.reconnect_timeout
        heard_at = time.monotonic()
        pause = 0.0
        while True:
            self._heard = False
            channel, target = connect()
            try:
                self.attend(channel)
            except Disconnected as end:
                if end.ending is Ending.FINISHED:
                    if end.text:
                        log.warning("the master has let this worker go: %s", end)
                    return
                self._check_may_retry(end, channel, target)
                if self._heard:
                    heard_at = time.monotonic()
                    pause = 0.0
                if time.monotonic() - heard_at > limit:
                    channel.check_setup(end)  # a certificate may have expired meanwhile
                    problem = f"no answer from the master at {target} for {limit:g} s ({end})."
                    raise FedloomError(problem + self._advice_without_answer) from None
                if not pause:  # once for each outage
                    log.info("waiting for the master at %s (%s)", target, end)
            pause = min(MAX_BACKOFF_SECONDS, 0.02 + 1.5 * pause)
            time.sleep(pause * self._jitter.uniform(0.5, 1))

    def _check_may_retry(self, end: Disconnected, channel: Channel, target: str) -> None:
        if end.ending is Ending.REFUSED:
            raise InputError(f"the master at {target} refused this worker: {end}") from None
        if end.ending is Ending.FAILED:
            raise FedloomError(f"the run has failed: {end}") from None
        if self._welcome is None:  # settings that worked once are not to blame
            channel.check_setup(end)

    def attend(self, channel: Channel) -> NoReturn:
        """One connection. Ends with the `Disconnected` that says why, or with this worker's own error."""
        try:
            self._join_and_serve(channel)
        except Disconnected:
            # The link can break before the stream says why. If the link alone broke, nothing more will come.
            raise read_to_end(channel, patience=1.0) from None
        except Faulty as fault:
            raise InputError(str(fault)) from None
        except Leave:
            channel.leave()
            raise
        except Exception as error:
            failure = explain(error, "the worker")
            text = str(failure)[-20_000:].encode(errors="replace").decode()
            bad_input = isinstance(failure, InputError)
            if self._discreet:
                text = withheld(text, bad_input)
            with contextlib.suppress(Disconnected):
                channel.send(pb.Message(failure=pb.Failure(text=text, bad_input=bad_input)))
            # The master may be evaluating the round before, for any length of time.
            end = read_to_end(channel, patience=None)
            if end.ending is Ending.FINISHED:
                raise end from None  # the run has stopped before the round that failed
            raise failure from failure.__cause__
        finally:
            channel.close()

    def _join_and_serve(self, channel: Channel) -> NoReturn:
        channel.send(pb.Message(hello=pb.Hello(protocol=PROTOCOL, name=self._name, pid=os.getpid())))
        welcome = channel.expect("welcome")
        self._heard = True
        self._serve(channel, welcome)

    @abstractmethod
    def _serve(self, channel: Channel, welcome: pb.Welcome) -> NoReturn:
        """Announce this worker's clients and, once it is admitted, do the master's work."""


class Worker(BaseWorker):
    """A worker that trains and evaluates a model."""

    def __init__(
        self,
        program: Program,
        index: int = 0,
        local_index: int = 0,
        name: str | None = None,
        open_executor: Callable[[Program, str, int, torch.device, str], Executor] = open_executor,
        on_join: Callable[[], None] = lambda: None,
        site_client: SecAggClient | None = None,
        keeps_errors: bool = False,
        launched: bool = False,
    ) -> None:
        """`index` replaces `{worker}` in the task's keys, and `local_index` picks the GPU.

        `launched` says that it was started together with the master, whose other workers may then add up its deltas.
        In a federation, `site_client` signs for the site in secure sums. With `keeps_errors`, the master is another
        party: in a job that hides the data from it, the text of errors stays here, and the first peers are remembered.
        """
        super().__init__(program, name)
        if site_client is None:  # a federation's site can set neither
            self._advice_without_answer = " Check its address, or raise cluster.reconnect_timeout."
        self._index = index
        self._open_executor = open_executor
        self._on_join = on_join
        self._site_client = site_client
        self._keeps_errors = keeps_errors
        self._launched = launched
        self._start_digest = b""
        self._has_tried_lockstep = False
        self._device = claim_device(program.job.cluster.device, local_index)
        self._executor: Executor | None = None
        self._data_digests: dict[tuple[str, int], list[str]] = {}

    def _serve(self, channel: Channel, welcome: pb.Welcome) -> NoReturn:
        if self._executor is None or welcome != self._welcome:
            self._executor = None  # frees the old model first
            self._discreet = False  # a refusal of the settings quotes no data
            self._discreet = self._keeps_errors and hides_data_from_master(agreed_job(self._program, welcome.settings))
            self._executor = self._open_executor(
                self._program, welcome.settings, self._index, self._device, welcome.run
            )
            self._welcome = welcome
        executor = self._executor
        states = self._site_states(executor, welcome)
        secure = self._secure_site(executor, welcome, channel)
        self._announce(executor, channel, secure.hidden_sizes() if secure else _released_sizes(executor))

        admit = channel.expect("admit")
        check_link(self._program, admit)
        for warning in admit.warnings:
            log.warning("this worker %s", warning)
        if admit.try_lockstep and executor.started and not self._has_tried_lockstep:
            self._executor = None  # the run has begun anew, and its trial needs the starting model
            raise Disconnected
        if admit.relay and self._site_client:
            raise Faulty("the master asks this site to relay, which nobody does in a federation")
        link = open_link(admit, channel, 1, self._device, executor.job.cluster)
        relay = contextlib.ExitStack()
        try:
            if not executor.started:
                start = allocate(read_specs(admit.start))
                link.receive(start)
                self._start_digest = digest_of(start) if secure else b""
                executor.start(start)
                del start
                self._has_tried_lockstep = admit.try_lockstep
                if admit.try_lockstep:
                    executor.trainer.try_lockstep()
                offer_own_model(executor)
            if secure:
                secure.start(self._start_digest)
            width = 0 if secure else executor.trainer.group_width
            started = pb.Started(holds=held_model(executor), group_width=width)
            forwarder = open_forwarder(self._program.job, admit, channel, self._launched, started, relay)
            channel.send(pb.Message(started=started))
            log.info("joined as %s on %s, with %d clients", self._name, self._device, len(executor.workload.ids))
            self._on_join()
            with _interrupting_hangs(executor, channel):
                run = secure.run if secure else executor.answer
                WorkerSession(executor, run, channel, link, states, self._discreet, forwarder).serve()
        except _Overdue:
            log.warning("the round closed while a client was still running here, so the task is loaded again")
            self._executor = None  # it may have been in the middle of anything
            raise Disconnected from None
        except Leave:
            channel.leave()  # before the link breaks, which would look like a crash
            raise
        finally:
            relay.close()
            link.release()
            if states:
                states.close()

    def _site_states(self, executor: Executor, welcome: pb.Welcome) -> SiteStates | None:
        own = self._program.job
        plan = executor.plan
        if plan.state_stays_at_site:
            folder = site_dir(own, self._index)
            return SiteStates(folder, welcome.run, executor.workload.ids[0], federated=self._site_client is not None)
        plan.check_place_of_state(own)
        return None

    def _secure_site(self, executor: Executor, welcome: pb.Welcome, channel: Channel) -> SecureSite | None:
        """None unless the master may see only sums over several sites."""
        if executor.plan.reducer.sees_clients:
            return None
        home = home_of_site(site_dir(self._program.job, self._index), executor.workload.ids[0])
        if self._site_client:
            clients = [self._site_client]
        elif channel.peer_host:
            clients = [client_with_own_key(home / "sums", FirstPeersClient if self._keeps_errors else SecAggClient)]
        else:  # only for a master in this very process, from which nothing could be hidden anyway
            clients = [client_with_own_key(home / f"sums-{index}") for index in range(executor.plan.reducer.min_sites)]
        return SecureSite(executor, clients, welcome, data_of(self._program))

    def _announce(self, executor: Executor, channel: Channel, sizes: list[int]) -> None:
        workload = executor.workload
        announce_clients(channel, workload.ids)
        ready = pb.Ready(
            fingerprint=[
                pb.Ready.Described(name=name, description=text) for name, text in executor.fingerprint.items()
            ],
            sizes=sizes,
            platform=platform_of(self._device),
            gpu=gpu_id(self._device),
            validates=overrides(workload.task, "validation_data"),
            tests_own_models=executor.plan.tests_own_models and workload.has_own_test_data,
            started=executor.started,
            sharded=executor.trainer.sharding is not None,
            task=json.dumps(self._program.task.portable()),
            code=workload.code | {"model": executor.layers_digest},
        )
        if channel.peer_host:
            # A worker that joins again must not wait for an example that hangs a second time.
            key = executor.workload.run, executor.job.seed
            if key not in self._data_digests:
                self._data_digests[key] = data_digest(self._program, workload, executor.workload.run, self._index)
            ready.data_digest.extend(self._data_digests[key])
        channel.send(pb.Message(ready=ready))


def announce_clients(channel: Channel, ids: Sequence[str]) -> None:
    for at in range(0, len(ids), _IDS_PER_MESSAGE):
        channel.send(pb.Message(client_ids=pb.ClientIds(ids=ids[at : at + _IDS_PER_MESSAGE])))


def _released_sizes(executor: Executor) -> list[int]:
    """Those of the few clients whose sizes a worker announces."""
    sizes = pb.Result(clients=[pb.ClientReport(examples=size) for size in executor.workload.sizes])
    released = executor.door.release(pb.Work(kind=pb.Work.COUNT), WorkOutput(sizes, Totals(), {}))
    return [report.examples for report in released.result.clients]


@contextlib.contextmanager
def _interrupting_hangs(executor: Executor, channel: Channel) -> Iterator[None]:
    """With `round.timeout`, a client that hangs must not keep its worker from the next round."""
    timeout = executor.plan.time_limit
    serving = True

    def give_up() -> None:
        if serving:
            raise _Overdue

    # A sharded worker's ranks could not all stop at the same place.
    if timeout is None or executor.trainer.sharding or threading.current_thread() is not threading.main_thread():
        yield
        return
    timer = threading.Timer(min(timeout / 10, executor.job.cluster.heartbeat_timeout), call_in_main_thread, [give_up])
    timer.daemon = True
    with interruptible():
        channel.on_close(timer.start)
        try:
            yield
        finally:
            serving = False
            timer.cancel()
