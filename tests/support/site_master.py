"""A site's worker in this process, and the test as its master."""

import json
import threading
from contextlib import suppress

from fedloom.errors import FedloomError
from fedloom.federation.egress import EgressFilter, FilteredChannel
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import stats_offer
from fedloom.launch import site_job
from fedloom.launch.site import own_cluster
from fedloom.launch.site_job import load_approved, site_worker
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Disconnected, Ending, MemoryChannel
from fedloom.transport.link import StreamLink
from fedloom.transport.wire import allocate, describe, read_specs, read_totals
from fedloom.worker.analysis import Answers
from support.federation import TABLE
from support.jobs import merged


class Heard(Exception):
    """The site has sent a failure."""


class Master:
    def __init__(self, job, welcome=None, approve=True):
        if approve:
            job.approve()
        self.egress, settings = EgressFilter(job), job.site.settings()
        program = load_approved(self.egress, settings, own_cluster(job.site, ["cluster.device=cpu"]))
        sent = program.job.plain() | {"task": program.task.portable(), "algorithm": program.algorithm.portable()}
        self._welcome = pb.Welcome(settings=json.dumps(merged(sent, welcome or {})), run="run")
        self._worker, self.said, self._receipt = site_worker(self.egress, program, settings), [], {}

    def __enter__(self):
        self._channel, theirs = MemoryChannel.pair()
        self._link = StreamLink(self._channel)

        def attend():
            with suppress(Disconnected, FedloomError):
                self._worker.attend(FilteredChannel(theirs, self.egress))

        self._thread = threading.Thread(target=attend)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._channel.close(Ending.REFUSED)
        self._thread.join()

    def receive(self):
        self.said.append(message := self._channel.receive())
        if message.HasField("failure"):
            raise Heard(message.failure.text)
        return message

    def admit(self, transport="grpc"):
        self.receive()
        self._channel.send(pb.Message(welcome=self._welcome))
        self.ids, _ = list(self.receive().client_ids.ids), self.receive()
        self._channel.send(pb.Message(admit=pb.Admit(transport=transport)))
        self.receive()
        return self

    def ask(self, kind=pb.Work.TRAIN, round=1, clients=None, shard=0, craft=None, orders=b""):
        """Gives the result, its upload and its totals. The client's state goes on from one request to the next."""
        weights = {role: flat.clone() for role, flat in self._worker._executor.model.weights().items()}
        if craft:
            craft(weights)
        clients = ([] if kind == pb.Work.TEST else self.ids) if clients is None else clients
        work = pb.Work(kind=kind, round=round, clients=clients, shard=shard, announce=True, step=orders)
        work.broadcast.tensors.extend(describe(weights))
        self._channel.send(pb.Message(work=work))
        self._link.send(weights)
        return self._follow()

    def step(self, step):
        """One step of a secure sum."""
        self._channel.send(pb.Message(work=pb.Work(kind=pb.Work.SUM, step=step.pack())))
        return self._follow()

    def _follow(self):
        while not (message := self.receive()).HasField("result"):
            if message.HasField("begin"):
                self._channel.send(pb.Message(client_state=pb.ClientState(tensors=describe(self._receipt))))
                self._link.send(self._receipt)
            elif message.HasField("client_state"):
                self._receipt = allocate(read_specs(message.client_state.tensors))
                self._link.receive(self._receipt)
        self._link.receive(upload := allocate(read_specs(message.result.tensors)))
        return message.result, upload, read_totals(message.result.totals, self._link.receive)


def answers_of(worker):
    """What the worker of a site's statistics does a master's work with."""
    clients = worker._open(pb.Welcome(settings="{}"))
    return Answers(worker._program, clients, worker._site, [], "{}")


def statistics(site, monkeypatch, task=TABLE["task"], privacy=None):
    """The sums that the site gives for `fedloom stats`."""
    job = SiteJob.receive(site, stats_offer(task, 0, privacy=privacy).content)
    job.approve()
    answers = []

    def ask(worker, *_):
        answers.append(answers_of(worker).run(pb.Work(kind=pb.Work.STATS)).result.figures)

    monkeypatch.setattr(site_job, "_serve_master", ask)
    site_job._work(EgressFilter(job), site.settings(), own_cluster(site, []))
    return json.loads(answers[0])
