"""Schedules in which up to 256 workers relay. Both halves of the relay are real, and only their links are made up."""

import random
import threading
from collections import Counter
from functools import partial

import pytest

from fedloom.config.job import Job
from fedloom.master.membership import Contact
from fedloom.master.relay.planner import Gather
from fedloom.master.relay.routes import BrokenLink
from fedloom.transport import pieces
from fedloom.worker.relay import models
from fedloom.worker.relay.forwarder import Forwarder
from fedloom.worker.relay.network import LinkFailed
from simulation.checks import run_checked
from simulation.parties import Connection
from simulation.scenario import Scenario
from simulation.world import World

#: The numbers of sites, and of each site's workers.
_SHAPES = [(1, 3), (1, 5), (1, 12), (3, 4), (2, 7), (6, 1), (13, 1), (4, 8)]
_LARGE_SHAPES = [(1, 256), (256, 1), (8, 32), (5, 20)]


def simulate_relay(seed, **fixed):
    """Gives the world after its run. `fixed` replaces what the seed says about the `RelayScenario`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_SMALLEST_BYTES", 8)
        patch.setattr(models, "_EARLY_SECONDS", 0)
        return run_checked(RelayScenario(seed, **fixed), RelayWorld, seed, "--relay --seed")


class RelayScenario(Scenario):
    def __init__(self, seed, shape=None, per_host=None, trust=None, calm=False):
        """If it is `calm`, nothing fails, and each worker has one client."""
        super().__init__(seed)
        draw = random.Random(f"relay {seed}")
        site_count, self.replicas = shape or draw.choice(_LARGE_SHAPES if seed % 25 == 24 else _SHAPES)
        self.per_host = per_host or draw.choice([1, 1, 2, 4])
        #: Why deltas may pass between sites, if they may. With "nearly", one worker's job does not say `true`.
        self.trust = trust or draw.choice(["launch", "everyone", "nearly", "site"])
        self.calm = calm
        self.reducer = "mean" if calm or draw.random() < 0.9 else "median"
        self.secure = self.leaves_out = self.skips = False
        self.time_limit = self.min_sites = None
        self.faults = 0 if calm else draw.randint(1, 8)
        self.validates &= not calm
        self.job = Job(
            task="any",
            rounds=self.rounds,
            server={"aggregate": self.reducer},
            client={"state_at": "master", "lockstep": False},
            cluster={"workers": 3, "group_size": 1 if calm else draw.choice([1, 1, 2]), "relay": True},
        )
        clients = self.replicas * (1 if calm or site_count * self.replicas > 32 else draw.choice([1, 1, 3, 6]))
        self._draw_clients(draw, site_count, clients, clients)
        if calm:
            self.cohorts = {round: list(self.examples) for round in self.cohorts}
            self.empty = set()


class RelayConnection(Connection):
    """A worker may have to wait for the master in the middle of its work, so it has a thread. The two take turns."""

    def __init__(self, *arguments, network):
        super().__init__(*arguments)
        self._worker._forwarder = Forwarder(network)
        self._worker._channel._let_other_end_run = self._let_master_run
        self._turns = {"master": threading.Semaphore(0), "worker": threading.Semaphore(0)}
        self._error = None
        #: The model that it has been told to fetch, until it has done so.
        self.pending = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def _work(self):
        self._turns["worker"].acquire()
        try:
            self._worker.serve()
        except Exception as error:
            self._error = error
        self._turns["master"].release()

    def _let_master_run(self):
        self._turns["master"].release()
        self._turns["worker"].acquire()

    def _let_worker_run(self):
        if self._worker._channel.inbox:
            self._turns["worker"].release()
            self._turns["master"].acquire()
        if self._error:
            raise AssertionError(f"{self.remote.name} has failed: {self._error}") from self._error
        self._lose_the_rest()

    def end(self):
        self._worker._channel.inbox.clear()
        self._turns["worker"].release(2)  # it may never have had a turn
        self._thread.join()


class Network:
    """Stands in for `PeerNetwork`."""

    def __init__(self, address, carry):
        self.address = address
        self._carry = carry

    def start(self, serve):
        self.serve = serve

    def fetch(self, peer, request, sizes, stack):
        return self._carry(self.address, peer.address, request, stack)


class RelayWorld(World):
    def __init__(self, scenario, seed, folder):
        super().__init__(scenario, seed, folder)
        self._fault_rate = min(1, 8 / len(self._replicas))  # or they would all strike the first workers
        #: By address.
        self._listening = {}
        self._networks = {}
        self._postponed = {}
        self._trained_by = {}
        self._walled = set()
        self._slow = set()
        self._has_been_away = False
        #: By kind, direction and host: the transfers that have crossed its link. The master's host is None.
        self.crossings = Counter()

    def _count_replicas(self):
        return self._scenario.replicas

    def run(self):
        try:
            super().run()
        finally:
            for connection in self._listening.values():
                connection.end()

    def _end_master(self):
        """Outside secure sums, nothing that a worker still does outlasts its master."""
        self._postponed.clear()
        for replica in self._replicas:
            replica.batch = None
        super()._end_master()

    def _start_master(self):
        super()._start_master()
        if self._scenario.calm or self._draw.random() < 0.7:
            self._pass_time(1)  # all have joined, as before a real run's first round
            self._has_been_away = self._replicas[1].connection is None

    def _connect(self, replica):
        scenario = self._scenario
        number = self._replicas.index(replica)
        host = f"host{number // scenario.per_host:03}"
        address = f"{host}:{len(self._listening)}"
        network = self._networks[address] = Network(address, self._carry)
        parts = scenario, replica.site, replica.name, self._plan, self._worker_plan, self._folder
        connection = self._listening[address] = RelayConnection(*parts, network=network)
        trusts_all = scenario.trust == "everyone" or (scenario.trust == "nearly" and number != 1)
        connection.remote.contact = Contact(address, "", host, scenario.trust == "launch", trusts_all)
        connection.on_download = partial(self._note_download, self._sites)
        if self._strikes(0.02, "worker behind a firewall", replica.name):
            self._walled.add(address)
        elif self._strikes(0.02, "worker on a slow link", replica.name):
            self._slow.add(address)
        return connection

    # The links

    def _carry(self, receiver_address, sender_address, request, stack):
        receiver = self._listening[receiver_address].remote
        sender = self._listening[sender_address].remote
        what = "sum" if request.HasField("sum") else "model"
        failure = LinkFailed(receiver_address, sender_address, "it is simulated")
        is_stranger = sender.site is not receiver.site and not self._may_cross_sites()
        assert what == "model" or not is_stranger, "a delta passes through another site"
        if sender.channel.closed or self._walled & {receiver_address, sender_address}:
            raise failure
        if sender.contact.host != receiver.contact.host:
            self.crossings.update([(what, "out", sender.contact.host), (what, "in", receiver.contact.host)])
        self.seen[f"{what} relayed"] += 1
        chance = 0.05 if what == "sum" else 0.01  # sums come late, when few faults are left
        for piece in self._networks[sender_address].serve(request, stack):
            if self._strikes(chance, f"link cut under a {what}", receiver.name):
                raise failure
            if self._strikes(chance, f"worker lost while it relays a {what}", sender.name):
                sender.channel.close()
                raise failure
            is_spoilt = is_stranger and self._strikes(0.05, "model changed on its way", sender.name)
            yield piece + 64 if is_spoilt else piece.clone()

    def _may_cross_sites(self):
        """Under "nearly", they may in a plan that was made while the wary worker was away."""
        trust = self._scenario.trust
        return trust in ("launch", "everyone") or (trust == "nearly" and self._has_been_away)

    def _note_download(self, sites, download, outcome):
        if download.source is None:
            self.crossings["model", "out", None] += 1
        if not isinstance(outcome, BrokenLink):
            outcome = 100.0 if download.worker.contact.address in self._slow else 1.0
        sites.note_download(download, outcome)

    # Workers

    def _take_order(self, replica):
        if replica is self._replicas[1] and replica.connection is None and self._sites.workers:
            self._has_been_away = True
        super()._take_order(replica)
        if replica in self._postponed and self._has_its_source(replica.batch):
            self._after(0, self._postponed.pop(replica))

    def _has_its_source(self, batch):
        """A worker takes the model and trains in one event here, so it must wait until its source has done both."""
        source = batch and batch.relay.download and batch.relay.download.source
        if not source or source.worker.channel.closed:
            return True
        return self._listening[source.worker.contact.address].pending is not source

    def _begin(self, replica, connection, batch):
        if isinstance(batch, Gather):
            self._note("gets a gather", replica.name)
            self._after(self._draw.random(), partial(self._gather, self._sites, replica, connection, batch))
            return
        for work in batch.work:
            earlier = self._trained_by.get(work)
            is_lost = earlier is None or earlier.channel.closed or self.seen["update not finite"]
            assert is_lost, "a group trains again, though its worker has its sum"
            self._trained_by[work] = connection
        connection.pending = batch.relay.download
        self._postponed.pop(replica, None)
        super()._begin(replica, connection, batch)

    def _finish(self, replica, connection, seconds, what):
        if not connection.channel.closed and not self._has_its_source(replica.batch):
            self._postponed[replica] = partial(self._finish, replica, connection, seconds, what)
            return
        super()._finish(replica, connection, seconds, what)
        connection.pending = None

    def _gather(self, sites, replica, connection, gather):
        if connection.channel.closed:
            return
        if self._strikes(0.3, "worker lost while it uploads a gathered sum", replica.name):
            connection.exchange(gather, share_that_arrives=self._draw.random())
            connection.channel.close()
            return
        [outcome] = connection.exchange(gather)
        replica.batch = None
        if isinstance(outcome, BrokenLink):
            self._note("gather fails", replica.name)
        else:
            self.crossings.update([("sum", "in", None), ("sum", "out", connection.remote.contact.host)])
        self._after(0.001, partial(sites.deliver_sum, gather, outcome))
