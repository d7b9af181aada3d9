"""A worker's life: join the master, serve it, and join again whenever the connection is lost."""

import contextlib
import json
import logging
import os
import random
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

import safetensors.torch
import torch

from fedloom.errors import FedloomError, InputError, explain
from fedloom.model.devices import claim_device, peak_memory, platform_of
from fedloom.model.tensors import Tensors, memory_of, safetensors_pieces
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.task import overrides
from fedloom.transport.channel import PROTOCOL, Channel, Disconnected, Ending, Faulty
from fedloom.transport.connect import gpu_id, open_link
from fedloom.transport.link import Link
from fedloom.transport.wire import Spec, allocate, describe, read_specs
from fedloom.worker.executors.client import LocalClient
from fedloom.worker.executors.serial import carry_out
from fedloom.worker.job import Site

#: The longest pause between two attempts to connect.
MAX_BACKOFF_SECONDS = 2.0
_IDS_PER_MESSAGE = 20_000

log = logging.getLogger("fedloom")


class Leave(BaseException):
    """Raised by a signal handler to make the worker say goodbye and return."""


class Worker:
    def __init__(self, program: Program, index: int = 0, local_index: int = 0, name: str | None = None) -> None:
        """`index` replaces `{worker}` in the task's keys, and `local_index` picks the GPU."""
        self._program, self._index = program, index
        self._name = name or f"{socket.gethostname()}:{os.getpid()}"
        self._device = claim_device(program.job.cluster.device, local_index)
        self._site: Site | None = None
        self._welcome: pb.Welcome | None = None
        self._heard = False
        self._jitter = random.SystemRandom()
        self.open_site: Callable[[Program, str, int, torch.device], Site] = Site
        #: Called each time the master lets it in.
        self.on_join: Callable[[], None] = lambda: None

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
                    raise FedloomError(
                        f"no answer from the master at {target} for {limit:g} s ({end}). "
                        "Check its address and cluster.tls, or raise cluster.reconnect_timeout."
                    ) from None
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
            with contextlib.suppress(Disconnected):
                channel.send(pb.Message(failure=pb.Failure(text=text, bad_input=isinstance(failure, InputError))))
            # The master may be evaluating the round before, for any length of time.
            if (end := _final_word(channel, patience=threading.TIMEOUT_MAX)).ending is Ending.FINISHED:
                raise end from None  # the run has stopped before the round that failed
            raise failure from failure.__cause__
        finally:
            channel.close()

    def _converse(self, channel: Channel) -> NoReturn:
        channel.send(pb.Message(hello=pb.Hello(protocol=PROTOCOL, name=self._name, pid=os.getpid())))
        welcome = channel.expect("welcome")
        self._heard = True
        if self._site is None or welcome != self._welcome:
            self._site = None  # frees the old model first
            self._site, self._welcome = (
                self.open_site(self._program, welcome.settings, self._index, self._device),
                welcome,
            )
        site = self._site
        self._announce(site, channel)

        admit = channel.expect("admit")
        link = open_link(admit, channel, 1, self._device, site.job.cluster)
        try:
            if not site.started:
                start = allocate(read_specs(admit.start))
                link.receive(start)
                site.start(start)
                del start
            channel.send(pb.Message(started=pb.Started()))
            log.info("joined as %s on %s, with %d clients", self._name, self._device, len(site.ids))
            self.on_join()
            Session(site, channel, link).serve()
        except Leave:
            channel.leave()  # before the link breaks, which would look like a crash
            raise
        finally:
            link.release()

    def _announce(self, site: Site, channel: Channel) -> None:
        for at in range(0, len(site.ids), _IDS_PER_MESSAGE):
            channel.send(pb.Message(client_ids=pb.ClientIds(ids=site.ids[at : at + _IDS_PER_MESSAGE])))
        ready = pb.Ready(
            fingerprint=[pb.Ready.Described(name=name, description=text) for name, text in site.fingerprint.items()],
            sizes=site.sizes,
            platform=platform_of(self._device),
            gpu=gpu_id(self._device),
            validates=overrides(site.task, "validation_data"),
            started=site.started,
            sharded=self._program.job.cluster.parallel is not None,
            task=json.dumps(self._program.task.portable()),
        )
        channel.send(pb.Message(ready=ready))


def _final_word(channel: Channel, patience: float) -> Disconnected:
    """Read on to the end of the stream, which says why it ended."""
    timer = threading.Timer(patience, channel.close)
    timer.daemon = True
    timer.start()
    try:
        while True:
            channel.receive()
    except Disconnected as end:
        return end
    finally:
        timer.cancel()


_PROGRESS_SECONDS = 1.0


class Session:
    def __init__(self, site: Site, channel: Channel, link: Link) -> None:
        self._site, self._channel, self._link = site, channel, link
        self._reported_at = time.monotonic()
        site.tick = self._raise_if_closed

    def serve(self) -> NoReturn:
        while True:
            self._do(self._channel.expect("work"))

    def _do(self, work: pb.Work) -> None:
        if work.HasField("broadcast"):
            self._receive_broadcast(read_specs(work.broadcast.tensors))
        pieces, results = (work, *work.more), []
        uploads: Tensors = {}
        for index, piece in enumerate(pieces):
            result, tensors = carry_out(self._site, piece, self)
            result.tensors.extend(describe(tensors))
            results.append(result)
            last = index == len(pieces) - 1  # the next group's sum would write over any other
            uploads |= {f"{index}/{name}": tensor if last else tensor.clone() for name, tensor in tensors.items()}
        result = results[0]
        result.more.extend(results[1:])
        result.peak_allocated, result.peak_reserved = peak_memory(self._site.model.device)
        self._channel.send(pb.Message(result=result))
        self._link.send(uploads)

    def _receive_broadcast(self, specs: dict[str, Spec]) -> None:
        # Taken from the site first: a transfer that is abandoned may still write to them.
        old, self._site.message = self._site.message, {}
        message = {}
        for name, spec in specs.items():
            tensor = old.pop(name, None)
            if tensor is None or Spec(tensor.dtype, tuple(tensor.shape)) != spec:
                tensor = torch.empty(spec.shape, dtype=spec.dtype, device=self._site.inbox)
            message[name] = tensor
        self._link.receive(message)
        self._site.message = message

    def _raise_if_closed(self) -> None:
        if self._channel.closed:
            raise Disconnected

    def begin(self, client: str) -> Tensors:
        self._channel.send(pb.Message(begin=pb.Begin(client=client)))
        if not (size := self._channel.expect("client_state").size):
            return {}
        file = torch.empty(size, dtype=torch.uint8)
        self._link.receive({"state": file})
        state = safetensors.torch.load(bytes(memory_of(file)))
        return {name: tensor.to(self._site.inbox, copy=True) for name, tensor in state.items()}

    def store(self, client: str, state: Tensors) -> None:
        file = bytearray().join(safetensors_pieces(state))
        self._channel.send(pb.Message(client_state=pb.ClientState(client=client, size=len(file))))
        self._link.send({"state": torch.frombuffer(file, dtype=torch.uint8)})

    def stepped(self, client: LocalClient) -> None:
        self._raise_if_closed()
        every, now = self._site.job.log.every, time.monotonic()
        # Reading the loss waits for the device, so it is not done at every step.
        if (every and client.steps % every == 0) or now - self._reported_at >= _PROGRESS_SECONDS:
            loss = client.totals().values({}).get("loss", float("nan"))
            self._channel.send(pb.Message(progress=pb.Progress(client=client.id, step=client.steps, loss=loss)))
            self._reported_at = now
