"""Letting a worker in: its protocol, its model, its clients, and then its link."""

import ipaddress
import itertools
import json
import logging
import secrets
from collections.abc import Callable, Mapping
from operator import lt
from typing import Any

import torch

from fedloom.errors import FedloomError, InputError
from fedloom.master.membership import Contact, RemoteWorker, Roster
from fedloom.master.store.model import MasterModel
from fedloom.model.tensors import Tensors
from fedloom.plan import LOCKSTEP_GROUP
from fedloom.program import Program, contradictions, differing_keys
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import printable
from fedloom.transport.addresses import is_this_host, split_address
from fedloom.transport.channel import PROTOCOL, Channel, Faulty
from fedloom.transport.connect import choose_transport, gpu_id, open_link
from fedloom.transport.link import Link
from fedloom.transport.wire import MAX_CLIENTS, MAX_ID_LENGTH, describe, probed

_OTHER_CODE = {
    "task": "other code in its task's file",
    "algorithm": "other code in its algorithm's file",
    "analysis": "other code in its analysis's file",
    "model": "other layers in its model",
}

log = logging.getLogger("fedloom")


def reported_error(failure: pb.Failure, prefix: str = "") -> FedloomError:
    return (InputError if failure.bad_input else FedloomError)(prefix + failure.text)


class NoModel:
    """Takes the model's place at a master that only asks for sums of the data."""

    device = torch.device("cpu")
    start_digest = ""
    layers_digest = ""

    @property
    def start(self) -> Tensors:
        return {}

    def verify(self, fingerprint: Mapping[str, str], where: str) -> None:
        if fingerprint:
            raise Faulty("it comes with a model, and this master has none")


class Admission:
    def __init__(
        self,
        program: Program,
        model: MasterModel | NoModel,
        roster: Roster,
        run: str,
        tries_lockstep: Callable[[], bool] = lambda: False,
        invites_to_relay: Callable[[bool], bool] = lambda is_with_master: False,
        launched: bool = False,
    ) -> None:
        """`launched` says that workers were started together with this master."""
        self._invites_to_relay = invites_to_relay
        self._launched = launched
        self._tries_lockstep = tries_lockstep
        self._run = run
        self._cluster = program.job.cluster
        self._model = model
        self._roster = roster
        self._task = program.task.portable()
        self._task_class = program.task.cls
        self._code = program.code_digests()
        components = {component.section: component.portable() for component in program.components}
        self._settings = json.dumps(program.job.for_workers() | components)
        self._sessions = itertools.count(1)
        self._gpu = gpu_id(model.device)
        self._platform = ""
        self._said: set[str] = set()

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)

    def admit(self, worker: RemoteWorker) -> Link:
        """Raises `Faulty` or `FedloomError` for a worker that may not take part."""
        channel = worker.channel
        hello = channel.expect("hello")
        worker.name = printable(hello.name[:80]).replace("\n", " ")
        worker.pid = hello.pid
        if hello.protocol != PROTOCOL:
            raise Faulty(
                f"it speaks protocol {hello.protocol}, the master {PROTOCOL}. Install the same fedloom on both."
            )
        channel.send(
            pb.Message(
                welcome=pb.Welcome(settings=self._settings, start_digest=self._model.start_digest, run=self._run)
            )
        )

        ids, ready = _read_announcement(channel)
        self._model.verify({entry.name: entry.description for entry in ready.fingerprint}, "on the worker")
        warnings = self._compare(worker, ready)
        site = worker.site = self._roster.announce(ids, ready.sizes, channel.party, ready.data_digest)
        channel.on_close(lambda: self._roster.leave(site))

        transport, why = choose_transport(
            self._cluster.transport if channel.peer_host else "grpc", self._gpu, ready.gpu
        )
        if why:
            self._warn_once(f"using gloo in place of nccl, since {why}")
        start = {} if ready.started else self._model.start
        admit = pb.Admit(transport=transport, session=next(self._sessions), start=describe(start), warnings=warnings)
        admit.try_lockstep = self._tries_lockstep()
        if transport != "grpc":
            admit.link_key = secrets.token_bytes(32)
            admit.in_the_clear = not self._cluster.encrypt
        # Nothing is relayed in a federation, whose workers have a party.
        may_relay = bool(channel.peer_host) and not channel.party and self._invites_to_relay(False)
        is_with_master = may_relay and is_this_host(channel.peer_host)
        admit.relay = may_relay and self._invites_to_relay(is_with_master)
        channel.send(pb.Message(admit=admit))
        link = open_link(admit, channel, 0, self._model.device, self._cluster)
        try:
            link.send(start)
            answer = channel.receive()
            if answer.HasField("failure"):
                raise reported_error(answer.failure)
            if not answer.HasField("started"):
                raise Faulty(f"it sent '{answer.WhichOneof('kind')}' where 'started' was due")
            worker.holds = answer.started.holds[:64]
            worker.group_width = min(answer.started.group_width, LOCKSTEP_GROUP)
            if admit.relay and answer.started.HasField("contact"):
                worker.contact = self._contact(answer.started.contact, is_with_master)
        except BaseException:
            link.release()
            raise
        self._roster.admit(site, ready.sharded, ready.validates, ready.tests_own_models)
        return link

    def _contact(self, said: pb.Contact, is_with_master: bool) -> Contact:
        try:
            host = str(ipaddress.ip_address(split_address(said.address)[0]))
        except (InputError, ValueError):
            raise Faulty(f"it says that it listens at {said.address!r:.80}, which is no address") from None
        launched = self._launched and said.launched
        return Contact(said.address, said.token[:128], "" if is_with_master else host, launched, said.trusts_all)

    def _compare(self, worker: RemoteWorker, ready: pb.Ready) -> list[str]:
        """Refuse a worker that contradicts the master. Gives the differences that may be meant, as warnings."""
        try:
            settings = dict(json.loads(ready.task))
            contradicting = _other_task(self._task, settings) or contradictions(self._task_class, self._task, settings)
        except (ValueError, TypeError, RecursionError):
            raise Faulty("its task settings are not JSON") from None
        if contradicting:
            raise InputError(f"its weights would mean something else: {contradicting:.1000}. Use the master's values.")
        differences = differing_keys(self._task, settings)
        warnings = [f"has other task settings than the master: {differences:.500}"] if differences else []
        for part, ours in (self._code | {"model": self._model.layers_digest}).items():
            if ours and ready.code.get(part, ours) != ours:
                warnings.append(f"has {_OTHER_CODE[part]} than the master. Check that both compute the same.")
        for warning in warnings:
            log.warning("worker %s %s", worker.name, warning)
        self._platform = self._platform or ready.platform
        if ready.platform != self._platform:
            self._warn_once(
                f"a worker runs {ready.platform:.100}, and an earlier one {self._platform:.100}: "
                "the model's last bits will depend on which worker trains which client"
            )
        return warnings


def _other_task(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Two built-in tasks may have models of one shape, as mnist and fashion-mnist do. A class may stand for either."""
    master = ours["name"]
    worker = str(theirs.get("name"))
    return "" if ":" in master or ":" in worker else differing_keys({"name": master}, {"name": worker})


def _read_announcement(channel: Channel) -> tuple[list[str], pb.Ready]:
    ids: list[str] = []
    while (message := channel.receive()).HasField("client_ids"):
        ids += message.client_ids.ids
        if len(ids) > MAX_CLIENTS or any(len(client) > MAX_ID_LENGTH for client in message.client_ids.ids):
            raise Faulty(f"it announces over {MAX_CLIENTS:,} clients, or an id of over {MAX_ID_LENGTH} characters")
    if message.HasField("failure"):
        raise reported_error(message.failure)
    if not message.HasField("ready"):
        raise Faulty(f"it sent '{message.WhichOneof('kind')}' where 'ready' was due")
    in_order = all(map(lt, ids, itertools.islice(ids, 1, None)))
    if not (ids and in_order and len(message.ready.sizes) == len(probed(len(ids)))):
        raise Faulty("its list of clients is empty, out of order, or lacks their sizes")
    return ids, message.ready
