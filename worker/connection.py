"""A worker's connection: join the master, serve it, and join again whenever the connection is lost."""

import contextlib
import json
import logging
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch

from fedloom.aggregation.pipeline import SpanSum
from fedloom.algorithm import ClientResult
from fedloom.errors import FedloomError, InputError, explain
from fedloom.model.devices import claim_device, peak_memory, platform_of
from fedloom.model.tensors import Recycler, Tensors, aligned, device_for, prefixed
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.secure.party import Party
from fedloom.system.fault_points import fault_point
from fedloom.system.processes import call_in_main_thread, interruptible
from fedloom.task import overrides
from fedloom.transport.channel import PROTOCOL, Channel, Disconnected, Ending, Faulty
from fedloom.transport.connect import gpu_id, open_link
from fedloom.transport.link import Link
from fedloom.transport.wire import allocate, describe, joined, pack_totals, read_specs, receive_joined
from fedloom.worker.compression import held_model, offer_own_model, rebuilt, with_feedback
from fedloom.worker.data_digest import data_digest
from fedloom.worker.errors import hides_data, withheld
from fedloom.worker.executor import Executor
from fedloom.worker.job import agreed_job, check_link
from fedloom.worker.parts import open_executor
from fedloom.worker.secure import SecureWork, data_of, digest_of, rehearsing_party
from fedloom.worker.states import SiteStates, home_of_site, site_dir
from fedloom.worker.trainers.client import LocalClient

#: The longest pause between two attempts to connect.
MAX_BACKOFF_SECONDS = 2.0
_IDS_PER_MESSAGE = 20_000
_PROGRESS_SECONDS = 1.0

log = logging.getLogger("fedloom")


class Leave(BaseException):
    """Raised by a signal handler to make the worker say goodbye and return."""


class _Stuck(BaseException):
    """Raised in the task's code, when it goes on with work that the master has given up."""


class Worker:
    def __init__(
        self,
        program: Program,
        index: int = 0,
        local_index: int = 0,
        name: str | None = None,
        open_executor: Callable[[Program, str, int, torch.device, str], Executor] = open_executor,
        on_join: Callable[[], None] = lambda: None,
        party: Party | None = None,
        keeps_errors: bool = False,
    ) -> None:
        """`index` replaces `{worker}` in the task's keys, and `local_index` picks the GPU.

        With `keeps_errors`, the text of errors stays here in a job that hides the data from the master.
        """
        self._keeps_errors, self._discreet = keeps_errors, False
        self._party, self._start_digest = party, b""
        self._program, self._index, self._open_executor, self._on_join = program, index, open_executor, on_join
        self._name = name or f"{socket.gethostname()}:{os.getpid()}"
        self._device = claim_device(program.job.cluster.device, local_index)
        self._executor: Executor | None = None
        self._data_digests: dict[tuple[str, int], list[str]] = {}
        self._welcome: pb.Welcome | None = None
        self._heard = False
        self._jitter = random.SystemRandom()

    def run(self, connect: Callable[[], tuple[Channel, str]]) -> None:
        """Return when the job has finished. `connect` gives a new channel, and the master's address for messages."""
        limit = self._program.job.cluster.reconnect_timeout
        heard_at, pause, said = time.monotonic(), 0.0, False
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
                if end.ending is Ending.REFUSED:
                    raise InputError(f"the master at {target} refused this worker: {end}") from None
                if end.ending is Ending.FAILED:
                    raise FedloomError(f"the run has failed: {end}") from None
                if self._welcome is None:  # settings that worked once are not to blame
                    channel.check_setup(end)
                if self._heard:
                    heard_at, pause, said = time.monotonic(), 0.0, False
                if time.monotonic() - heard_at > limit:
                    channel.check_setup(end)  # a certificate may have expired meanwhile
                    problem = f"no answer from the master at {target} for {limit:g} s ({end})."
                    if self._party is None:  # a federation's site can set neither
                        problem += " Check its address, or raise cluster.reconnect_timeout."
                    raise FedloomError(problem) from None
                if not said:
                    log.info("waiting for the master at %s (%s)", target, end)
                    said = True
            pause = min(MAX_BACKOFF_SECONDS, 0.02 + 1.5 * pause)
            time.sleep(pause * self._jitter.uniform(0.5, 1))

    def attend(self, channel: Channel) -> NoReturn:
        """One connection. Ends with the `Disconnected` that says why, or with this worker's own error."""
        try:
            self._converse(channel)
        except Disconnected:
            # The link can break before the stream says why. If the link alone broke, nothing more will come.
            raise _final_word(channel, patience=1.0) from None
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
            if (end := _final_word(channel, patience=None)).ending is Ending.FINISHED:
                raise end from None  # the run has stopped before the round that failed
            raise failure from failure.__cause__
        finally:
            channel.close()

    def _converse(self, channel: Channel) -> NoReturn:
        channel.send(pb.Message(hello=pb.Hello(protocol=PROTOCOL, name=self._name, pid=os.getpid())))
        welcome = channel.expect("welcome")
        self._heard = True
        if self._executor is None or welcome != self._welcome:
            self._executor = None  # frees the old model first
            self._discreet = False  # a refusal of the settings quotes no data
            self._discreet = self._keeps_errors and hides_data(agreed_job(self._program, welcome.settings))
            self._executor = self._open_executor(
                self._program, welcome.settings, self._index, self._device, welcome.run
            )
            self._welcome = welcome
        executor = self._executor
        states = self._site_states(executor, welcome)
        secure = self._secure_work(executor, welcome) if executor.job.secure else None
        self._announce(executor, channel, secure.hidden_sizes() if secure else executor.workload.sizes)

        admit = channel.expect("admit")
        check_link(self._program, admit)
        for warning in admit.warnings:
            log.warning("this worker %s", warning)
        link = open_link(admit, channel, 1, self._device, executor.job.cluster)
        try:
            if not executor.started:
                start = allocate(read_specs(admit.start))
                link.receive(start)
                self._start_digest = digest_of(start) if secure else b""
                executor.start(start)
                del start
                offer_own_model(executor)
            if secure:
                secure.start(self._start_digest)
            channel.send(pb.Message(started=pb.Started(holds=held_model(executor))))
            log.info("joined as %s on %s, with %d clients", self._name, self._device, len(executor.workload.ids))
            self._on_join()
            with _unsticking(executor, channel):
                Session(executor, channel, link, states, secure, self._discreet).serve()
        except _Stuck:
            log.warning("the round closed while a client was still running here, so the task is loaded again")
            self._executor = None  # it may have been in the middle of anything
            raise Disconnected from None
        except Leave:
            channel.leave()  # before the link breaks, which would look like a crash
            raise
        finally:
            link.release()

    def _site_states(self, executor: Executor, welcome: pb.Welcome) -> SiteStates | None:
        own, pipeline = self._program.job, executor.plan
        if pipeline.state_at == "site":
            folder = site_dir(own, self._index)
            return SiteStates(folder, welcome.run, executor.workload.ids[0], federated=self._party is not None)
        if pipeline.keeps_client_state and own.client.state_at == "site":
            raise InputError("this worker's job has client.state_at: site, but the master's does not. Set it there.")
        if pipeline.keeps_client_state and own.cluster.site_dir and not executor.job.protects_examples():
            log.warning(
                "cluster.site_dir is not used, since the master keeps the state. Set client.state_at: site there"
            )
        return None

    def _secure_work(self, executor: Executor, welcome: pb.Welcome) -> SecureWork:
        home = home_of_site(site_dir(self._program.job, self._index), executor.workload.ids[0])
        return SecureWork(executor, self._party or rehearsing_party(home / "sums"), welcome, data_of(self._program))

    def _announce(self, executor: Executor, channel: Channel, sizes: list[int]) -> None:
        served = executor.workload
        for at in range(0, len(served.ids), _IDS_PER_MESSAGE):
            channel.send(pb.Message(client_ids=pb.ClientIds(ids=served.ids[at : at + _IDS_PER_MESSAGE])))
        ready = pb.Ready(
            fingerprint=[
                pb.Ready.Described(name=name, description=text) for name, text in executor.fingerprint.items()
            ],
            sizes=sizes,
            platform=platform_of(self._device),
            gpu=gpu_id(self._device),
            validates=overrides(served.task, "validation_data"),
            started=executor.started,
            sharded=self._program.job.cluster.parallel is not None,
            task=json.dumps(self._program.task.portable()),
            code=served.code | {"model": executor.layers_digest},
        )
        if channel.peer_host:
            # A worker that joins again must not wait for an example that hangs a second time.
            key = executor.workload.run, executor.job.seed
            if key not in self._data_digests:
                self._data_digests[key] = data_digest(self._program, served, executor.workload.run, self._index)
            ready.data_digest.extend(self._data_digests[key])
        channel.send(pb.Message(ready=ready))


@contextlib.contextmanager
def _unsticking(executor: Executor, channel: Channel) -> Iterator[None]:
    """With `round.timeout`, a client that hangs must not keep its worker from the next round."""
    timeout, serving = executor.job.round.timeout, True

    def give_up() -> None:
        if serving:
            raise _Stuck

    # A sharded worker's ranks could not all stop at the same place.
    if timeout is None or executor.job.cluster.parallel or threading.current_thread() is not threading.main_thread():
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


def _final_word(channel: Channel, patience: float | None) -> Disconnected:
    """Read on to the end of the stream, which says why it ended."""
    timer = threading.Timer(patience or 0, channel.close)
    timer.daemon = True
    if patience is not None:
        timer.start()
    try:
        while True:
            channel.receive()
    except Disconnected as end:
        return end
    finally:
        timer.cancel()


def _withhold_errors(result: pb.Result) -> None:
    for part in (result, *result.more):
        for report in part.clients:
            if report.error:
                report.error = withheld(report.error)


class Session:
    """An admitted worker's conversation with the master: take work, have the executor do it, send the result."""

    def __init__(
        self,
        executor: Executor,
        channel: Channel,
        link: Link,
        states: SiteStates | None,
        secure: SecureWork | None = None,
        discreet: bool = False,
    ) -> None:
        """Without `states`, the master keeps the clients' state. `discreet` withholds errors and peaks of memory."""
        self._discreet = discreet
        self._executor, self._channel, self._link, self._states = executor, channel, link, states
        self._work, self._carry_out = pb.Work(), with_feedback(executor, (secure or executor).run)
        self._memory, self._reported_at = Recycler(), time.monotonic()
        self._span_memory = Recycler()

    def serve(self) -> NoReturn:
        while True:
            self._do(self._channel.expect("work"))

    def _do(self, work: pb.Work) -> None:
        executor, self._work = self._executor, work
        fault_point("downloading", round=work.round, channel=self._channel)
        if work.HasField("broadcast"):
            self._receive_model(work)
        pieces, results = (work, *work.more), []
        uploads: Tensors = {}
        span = SpanSum(executor.plan, work.round, self._span_memory) if work.merge else None
        for index, piece in enumerate(pieces):
            piece.announce = work.announce
            result, totals, upload = self._carry_out(piece, self)
            if span is not None:
                trained = (report for report in result.clients if report.outcome == pb.ClientReport.DONE)
                span.add((ClientResult(r.client, r.examples, r.steps, score=r.score) for r in trained), upload)
                upload = {}  # the next group's sum can then have its memory
            result.tensors.extend(describe(upload))
            result.totals.CopyFrom(pack_totals(totals))
            results.append(result)
            last = index == len(pieces) - 1  # an algorithm may give its next client's upload in the same memory
            uploads |= {f"{index}/{name}": tensor if last else tensor.clone() for name, tensor in upload.items()}
            if totals.stats:
                uploads[f"stats of {index}"] = joined(totals.stats)
        result = results[0]
        if span is not None:
            result.tensors.extend(describe(span.tensors))
            uploads = prefixed("0", span.tensors) | uploads
        result.more.extend(results[1:])
        if self._discreet:
            _withhold_errors(result)
        else:  # these tell of the longest example
            result.peak_allocated, result.peak_reserved = peak_memory(executor.model.device)
        rest = self._link.enclose(uploads, result)
        self._channel.send(pb.Message(result=result))
        fault_point("uploading", link=self._link, tensors=rest)
        self._link.send(rest)

    def _receive_model(self, work: pb.Work) -> None:
        executor, as_steps = self._executor, work.broadcast.HasField("steps")
        held = executor.broadcast.get("parameters") if as_steps else None
        executor.broadcast, specs = {}, read_specs(work.broadcast.tensors)  # frees the old one's memory for the new
        if as_steps:
            self._memory.clear()  # it has room for a whole model
        message = {name: self._memory.empty(name, s.shape, s.dtype, executor.device) for name, s in specs.items()}
        with self._link.tensors_of(work) as link:
            link.receive(message)
        executor.broadcast = rebuilt(executor, held, work.broadcast, message) if as_steps else message

    def tick(self) -> None:
        if self._channel.closed:
            raise Disconnected

    def begin(self, client: str) -> Tensors:
        self._channel.send(pb.Message(begin=pb.Begin(client=client)))
        answer, device = self._channel.expect("client_state"), self._executor.device
        stored = receive_joined(read_specs(answer.tensors), self._link.receive, device)
        if self._states is None:
            return stored
        stored = {
            name: tensor.to(device_for(tensor.dtype, device), copy=True)
            for name, tensor in self._states.read(client, stored).items()
        }
        if self._work.kind == pb.Work.TRAIN:
            self._states.prune(client, self._work.round, answer.kept)
        return stored

    def store(self, client: str, state: Tensors) -> None:
        state = aligned(self._states.write(client, self._work.round, state) if self._states else state)
        self._channel.send(pb.Message(client_state=pb.ClientState(client=client, tensors=describe(state))))
        self._link.send({"state": joined(state)})

    def stepped(self, client: LocalClient) -> None:
        self.tick()
        every, now = self._executor.job.log.every, time.monotonic()
        # Reading the loss waits for the device, so it is not done at every step.
        if (every and client.steps % every == 0) or now - self._reported_at >= _PROGRESS_SECONDS:
            loss = client.totals().values({}).get("loss", float("nan"))
            self._channel.send(pb.Message(progress=pb.Progress(client=client.id, step=client.steps, loss=loss)))
            self._reported_at = now
