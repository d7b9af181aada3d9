"""A worker with both ends of its session, joined by queues. Only its training is made up."""

import math
from collections import deque
from functools import cache
from types import SimpleNamespace

import torch

from fedloom.aggregation.reducer import GroupSum
from fedloom.algorithm import ClientResult
from fedloom.errors import InputError
from fedloom.evaluation.metrics import Totals
from fedloom.master.membership import RemoteWorker
from fedloom.master.session import MasterSession
from fedloom.master.store.client_states import ClientStates
from fedloom.model.tensors import Recycler
from fedloom.privacy.releases import declare
from fedloom.protos import control_pb2 as pb
from fedloom.secure.client import SecAggClient
from fedloom.secure.messages import Answer, Step
from fedloom.secure.record import Openings
from fedloom.system.keys import new_key
from fedloom.transport.channel import Channel, Disconnected, Ending
from fedloom.transport.link import StreamLink
from fedloom.worker.door import Door
from fedloom.worker.secure import SecureSite
from fedloom.worker.session import WorkerSession
from fedloom.worker.work import WorkOutput

RUN = "simulated"
_CPU = torch.device("cpu")


class QueueChannel(Channel):
    """One end of a stream. With nothing to read, it calls `let_other_end_run` and does not wait."""

    def __init__(self, inbox, outbox, let_other_end_run=lambda: None):
        super().__init__()
        self.inbox = inbox
        self._outbox = outbox
        self._let_other_end_run = let_other_end_run

    def send(self, message):
        self._outbox.append(message)

    def receive(self):
        if not self.inbox:
            self._let_other_end_run()
        if not self.inbox:
            raise Disconnected
        return self.inbox.popleft()

    def close(self, ending=Ending.LOST, text=""):
        self._mark_closed()


class Executor:
    """Looks each client's delta up in the scenario, and adds up a group as the real one does."""

    def __init__(self, scenario, plan):
        self._scenario = scenario
        self.plan = plan
        self.job = plan.job
        self.device = _CPU
        self.model = SimpleNamespace(device=_CPU)
        self.workload = SimpleNamespace(ids=[], metrics={})
        self.fingerprint = {}
        self.rules = []
        self.door = Door(declare(plan.job))
        self.broadcast = {}
        self.empty = scenario.empty
        self.raising = scenario.broken
        #: Whether its deltas are not finite.
        self.poisons = False

    def answer(self, work, master):
        return self.door.release(work, self.run(work, master))

    def run(self, work, master):
        if work.kind == pb.Work.VALIDATION:
            return WorkOutput(pb.Result(), Totals(sum(self._scenario.examples[client] for client in work.clients)), {})
        result = pb.Result()
        group = GroupSum(self.plan.format, work.round, len(work.clients), Recycler())
        examples = 0
        for client in work.clients:
            if client in self.empty:
                result.clients.add(client=client, outcome=pb.ClientReport.EMPTY)
                continue
            if client in self.raising:
                result.clients.add(client=client, outcome=pb.ClientReport.RAISED, error="it raises")
                continue
            size = self._scenario.examples[client]
            delta = self._scenario.delta(client, work.round, self.broadcast["parameters"])
            if self.poisons:
                delta[0] = math.nan
            group.add(ClientResult(client, size, 1), {"parameters": delta}, {})
            result.clients.add(client=client, examples=size, steps=1)
            examples += size
            if self.plan.keeps_client_state:
                master.store(client, {"round": torch.tensor([work.round])})
        return WorkOutput(result, Totals(examples), group.encode())


@cache
def key_of(digest):
    return new_key()


class Connection:
    """One worker, from its joining to its loss. All that it knows of an earlier one is in its site's folder."""

    def __init__(self, scenario, site, name, master_plan, worker_plan, folder, on_answer=lambda *_: None):
        """`on_answer` is told the site, the step and the answer, for each step of a secure sum."""
        to_master = deque()
        to_worker = deque()
        self.channel = QueueChannel(to_master, to_worker, self._let_worker_run)
        self.remote = RemoteWorker(self.channel, name, site=site, phase="idle")
        states = ClientStates(folder / "clients", folder / "scratch")
        self._master = MasterSession(self.remote, StreamLink(self.channel), master_plan, states)

        self.executor = Executor(scenario, worker_plan)
        run = self.executor.answer
        if scenario.secure:
            client = SecAggClient(key_of(site.digest), Openings(folder / site.digest), advice="")
            self._secure_site = SecureSite(self.executor, [client], pb.Welcome(run=RUN), data="")
            self._secure_site.start(b"")
            self._on_answer = on_answer
            run = self._run_securely
        own_end = QueueChannel(to_worker, to_master)
        self._worker = WorkerSession(self.executor, run, own_end, StreamLink(own_end), states=None, discreet=True)
        self._share_that_arrives = 1.0

    def exchange(self, batch, share_that_arrives=1.0):
        """Have the batch done. Gives its results, or None if the stream breaks after that share of the answer."""
        self._share_that_arrives = share_that_arrives
        delivered = []
        orders = SimpleNamespace(get=iter([batch, None]).__next__)
        sites = SimpleNamespace(
            deliver=lambda worker, results: delivered.extend(results),
            deliver_sum=lambda gather, outcome: delivered.append(outcome),
            note_download=lambda download, outcome: self.on_download(download, outcome),
        )
        try:
            self._master.serve(orders, sites)
        except Disconnected:
            return None
        return delivered

    def _let_worker_run(self):
        try:
            self._worker.serve()
        except Disconnected:  # it has done all that it was sent
            self._lose_the_rest()

    def _lose_the_rest(self):
        answer = self.channel.inbox
        for _ in range(len(answer) - int(len(answer) * self._share_that_arrives)):
            answer.pop()

    def _run_securely(self, work, master):
        try:
            output = self._secure_site.run(work, master)
        except InputError as refusal:
            raise AssertionError(f"{self.remote.name} has had to refuse the master: {refusal}") from None
        if work.step:
            answer = Answer.model_validate_json(output.result.answer)
            self._on_answer(self.remote.site, Step.model_validate_json(work.step), answer)
        return output
