"""One run on simulated time: a master that may restart, and workers to which anything may happen."""

import heapq
import itertools
import math
import random
import shutil
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch

from fedloom.aggregation.reducer import RunAccess
from fedloom.aggregation.work import Request, Sum, Version, Work
from fedloom.errors import FedloomError
from fedloom.master.cancel import Cancel
from fedloom.master.schedules.synchronous import SynchronousSchedule
from fedloom.master.sites import RoundAbandoned, Sites
from fedloom.protos import control_pb2 as pb
from fedloom.secure.messages import Answer, Step
from fedloom.site import Site
from simulation.parties import RUN, Connection
from simulation.scenario import TIME_LIMIT, VALUES

#: A run that takes more steps will never end.
_MAX_STEPS = 20_000


class Killed(BaseException):
    """The master's process ends here."""


class Round(NamedTuple):
    """A round that has counted. It may count again if its checkpoint is lost."""

    number: int
    model: torch.Tensor
    request: Request
    total: Sum
    #: None if no client counts.
    delta: torch.Tensor | None
    clients_with_state: set[str]
    #: The clients that count, which the master of a secure sum cannot name.
    counted: list[str]


@dataclass(eq=False)
class Replica:
    """A host that keeps starting a worker for its site."""

    site: Site
    name: str
    seconds_per_piece: float
    #: The clients that raise here alone.
    raising: set[str]
    connection: Connection | None = None
    orders: object = None
    #: The batch that it is at work on.
    batch: object = None


class SimulatedCancel(Cancel):
    """`Sites` does all its waiting here, so this is where the world moves on."""

    def __init__(self, wait):
        super().__init__()
        self._wait = wait

    def wait(self, seconds=math.inf):
        self.check()
        return self._wait(seconds)


class World:
    def __init__(self, scenario, seed, folder):
        self._scenario = scenario
        self._folder = folder
        self._draw = draw = random.Random(f"world {seed}")
        self._faults_left = scenario.faults
        #: A secure sum has many steps. With rarer faults, some are left for its last ones.
        self._fault_rate = draw.choice([0.3, 0.6, 1]) if scenario.secure else 1
        self._worker_plan = scenario.plan()
        self._now = 0.0
        self._events = []
        self._numbers = itertools.count()
        self._steps = 0

        # What the checks read.
        self.trace = []
        self.seen = Counter()
        self.rounds = []
        #: Each validation's round, request and sum.
        self.validations = []
        #: By round and purpose: each set of sites with which some site has given out a seed.
        self.opened = defaultdict(set)
        self.raised = set(scenario.broken)
        self.staging = None
        #: The site that is lost for good, and those that have met any fault or have had to pass in a sum.
        self.dead = None
        self._troubled = set()
        self._idle_waits = 0

        # The newest checkpoint on disk and the one that is being written: the rounds that are done, and the model.
        self._checkpoint = (0, torch.zeros(VALUES))
        self._next_checkpoint = self._checkpoint
        self._must_abandon = False
        #: By attempt at a secure sum, its terms and its survivors; and the purpose and the name of the latest step.
        self._terms = {}
        self._survivors = {}
        self._secure_step = ""

        self._replicas = []
        for site in scenario.sites:
            for number in range(self._count_replicas()):
                # A site whose input changes is right to refuse a secure sum, so there errors are the clients' own.
                is_flaky = scenario.skips and not scenario.secure and draw.random() < 0.3
                raising = {client for client in site.ids if is_flaky and draw.random() < 0.8}
                self.raised |= raising
                seconds = draw.choice([0.01, 0.1, 1, 5]) * draw.uniform(0.5, 1)
                self._replicas.append(Replica(site, f"{site.digest}/{number}", seconds, raising))

    def _count_replicas(self):
        return self._draw.choice([1, 1, 2, 3])

    # Time

    def _after(self, seconds, event):
        heapq.heappush(self._events, (self._now + seconds, next(self._numbers), event))

    def _run_next_event(self, until):
        """Gives whether there was one by then. If not, the clock goes on to that time."""
        self._steps += 1
        assert self._steps < _MAX_STEPS, "the run does not end"
        for replica in self._replicas:
            self._take_order(replica)
        if not self._events or self._events[0][0] > until:
            assert until < math.inf, "the run hangs: the master waits, and nobody is at work"
            self._now = until
            return False
        self._now, _, event = heapq.heappop(self._events)
        event()
        return True

    def _pass_time(self, seconds):
        until = self._now + seconds
        while self._run_next_event(until):
            pass

    def _wait(self, seconds):
        self._maybe_kill_master(0.01)
        if self._strikes(0.01, "round withdrawn"):
            self._must_abandon = True
            return False
        if self.dead:
            self._check_wait_for_the_dead(seconds)
        return self._run_next_event(self._now + max(seconds, 1e-6))

    def _check_wait_for_the_dead(self, seconds):
        """The master may need that site only if the faults have left too few others. Then it does come back."""
        for replica in self._replicas:
            self._take_order(replica)
        self._idle_waits = 0 if self._events or self.dead is None else self._idle_waits + 1
        if not self._idle_waits or (seconds < math.inf and self._idle_waits < 5):
            return
        assert len(self._scenario.sites) - len(self._troubled) < self._scenario.min_sites, "it waits for a dead site"
        self._note("waits for a site since too few are left")
        dead, self.dead = self.dead, None
        for replica in self._replicas:
            if replica.site is dead:
                self._after(1, partial(self._join, replica))

    def _note(self, kind, who="master"):
        self.seen[kind] += 1
        self.trace.append(f"{self._now:10.3f} {who}: {kind}")

    def _strikes(self, chance, fault, who="master"):
        """Whether this fault happens now. They run out, so that every run can end."""
        if not self._faults_left or self._draw.random() >= chance * self._fault_rate:
            return False
        self._faults_left -= 1
        self._note(fault, who)
        self._troubled |= {replica.site for replica in self._replicas if replica.name == who}
        return True

    def _dies(self, replica, moment):
        """Whether the replica's whole site is lost for good now."""
        scenario = self._scenario
        has_one_to_spare = scenario.min_sites and len(scenario.sites) > scenario.min_sites
        if not has_one_to_spare or any(kind.startswith("site dies") for kind in self.seen):
            return False
        if scenario.death == moment and replica.site is scenario.sites[1]:
            self._note(f"site dies {moment}", replica.name)
        elif not self._strikes(0.02, f"site dies {moment}", replica.name):
            return False
        self.dead = replica.site
        self._troubled.add(replica.site)
        for other in self._replicas:
            if other.site is replica.site and other.connection:
                other.connection.channel.close()
        return True

    # Workers

    def _join(self, replica):
        if replica.site is self.dead or replica.connection:
            return
        connection = self._connect(replica)
        connection.executor.raising = self._scenario.broken | replica.raising
        replica.connection = connection
        replica.orders = self._sites.connect(connection.remote)
        connection.channel.on_close(partial(self._come_back_later, replica))
        self._note("joins", replica.name)
        self._sites.admit(connection.remote)

    def _connect(self, replica):
        return Connection(
            self._scenario, replica.site, replica.name, self._plan, self._worker_plan, self._folder, self._note_answer
        )

    def _come_back_later(self, replica):
        replica.connection = None
        replica.batch = None
        self._after(self._draw.choice([0.1, 3, 3 * TIME_LIMIT]) * self._draw.random(), partial(self._join, replica))

    def _note_answer(self, site, step, answer):
        if answer == Answer():
            self._troubled.add(site)
        if answer.seed or answer.shares:
            terms = self._terms[step.attempt]
            places = self._survivors.get(step.attempt, range(len(terms.members)))
            self.opened[terms.round, terms.purpose].add(frozenset(terms.members[place].identity for place in places))

    def _take_order(self, replica):
        connection = replica.connection
        if connection is None or replica.orders.empty():
            return
        assert replica.batch is None, f"{replica.name} gets work while it has some"
        replica.batch = replica.orders.get()
        self._begin(replica, connection, replica.batch)

    def _begin(self, replica, connection, batch):
        first = batch.work[0]
        assert all(work.site is replica.site for work in batch.work), f"{replica.name} gets another site's work"
        connection.remote.phase = "training"
        if batch.names_clients and first.clients:
            connection.remote.begin(self._draw.choice(first.clients))
        what = "results"
        if first.step:
            what = self._secure_step = self._name_step(first)
            self._note(f"asked for {self._secure_step}", replica.name)
        elif len(batch.work) > 1:
            self._note("gets a subtree" if batch.as_sum else "gets a batch", replica.name)
        else:
            self._note("gets one piece", replica.name)

        seconds = replica.seconds_per_piece * len(batch.work) * self._draw.uniform(0.5, 1)
        if self._strikes(0.03, "worker slow", replica.name):
            seconds += 2 * TIME_LIMIT
        self._after(seconds, partial(self._finish, replica, connection, seconds, what))
        if self._strikes(0.03, "worker lost at any time", replica.name):
            self._after(3 * seconds * self._draw.random(), partial(self._lose, connection))

    def _name_step(self, work):
        step = Step.model_validate_json(work.step)
        if step.terms:
            self._terms[step.attempt] = step.terms
        if step.survivors:
            assert self._survivors.setdefault(step.attempt, step.survivors) == step.survivors, "it tells two lists"
        return f"{self._terms[step.attempt].purpose} {step.asks}"

    def _lose(self, connection):
        connection.channel.left = self._draw.random() < 0.2
        connection.channel.close()

    def _finish(self, replica, connection, seconds, what):
        if connection.channel.closed:
            return
        batch = replica.batch
        if self._dies(replica, f"before it sends {what}"):
            return
        if self._strikes(0.03, f"worker lost while it sends {what}", replica.name):
            connection.exchange(batch, share_that_arrives=self._draw.random())
            connection.channel.close()
            return
        # In a secure sum nobody can tell whose update it is, so it ends the run.
        may_poison = batch.work[0].kind == pb.Work.TRAIN and not self._scenario.secure
        connection.executor.poisons = may_poison and self._strikes(0.04, "update not finite", replica.name)
        results = connection.exchange(batch)
        results[0].seconds = {"download": 0.0, "training": seconds, "upload": 0.0}
        if any(result.raised for result in results):
            self._note("worker raises" if replica.raising else "client raises", replica.name)
        if any(result.upload and not result.upload.in_memory for result in results):
            self._note("upload waits on disk", replica.name)
        replica.batch = None
        # The session's thread may stall between reading the results and handing them over.
        stall = 2 * TIME_LIMIT if self._strikes(0.02, "session stalls", replica.name) else 0.001
        self._after(stall, partial(self._deliver, self._sites, replica, connection, results, what))

    def _deliver(self, sites, replica, connection, results, what):
        if sites is self._sites:
            self._note(
                "delivers after being taken back" if connection.channel.closed else "delivers", results[0].worker
            )
            sites.deliver(connection.remote, results)
            self._dies(replica, f"after it sends {what}")

    # The master

    def run(self):
        """Start the master until it has done all rounds. The workers then finish what they still hold."""
        while True:
            self._start_master()
            try:
                self._run_rounds()
                break
            except Killed:
                pass
            except FedloomError as error:
                self._check_is_due(error)
                self._note("stops with an error that is due")
            self._end_master()
        self._faults_left = 0
        self._pass_time(100 * TIME_LIMIT)

    def at_fault_point(self, name, **surroundings):
        """Sessions run beside the loop, so events come between its waits too."""
        if name == "after a step":
            self._maybe_kill_master(0.1)
        elif name in ("summing", "posting") and self._draw.random() < 0.2:
            self._pass_time(self._draw.random())

    def _maybe_kill_master(self, chance):
        where = f" at {self._secure_step}" if self._secure_step else ""
        if self._strikes(chance, f"master killed{where}"):
            raise Killed

    def _check_is_due(self, error):
        """A run may stop for lack of answers, or for work that keeps losing its worker. It is then run again."""
        lacks_answers = "round.min_clients" in str(error) or "sites with an update" in str(error)
        losses = sum(times for kind, times in self.seen.items() if kind.startswith("worker lost"))
        is_due = (lacks_answers and self._scenario.time_limit) or ("killed its worker" in str(error) and losses >= 4)
        assert is_due, f"the run fails: {error}"

    def _start_master(self):
        scenario = self._scenario
        scratch = self._folder / "scratch"
        scratch.mkdir()
        self._plan = scenario.plan()
        access = RunAccess(
            RUN,
            self._folder,
            scratch,
            self._checkpoint[0],
            {},
            check_folder=partial(self._maybe_kill_master, 0.03),
            checkpointed_rounds=lambda: [self._checkpoint[0]],
            wait_for_checkpoint=self._write_checkpoint,
        )
        self._plan.reducer.open(access)
        self.staging = self._plan.reducer.staging
        self._sites = Sites(SimulatedCancel(self._wait), clock=lambda: self._now)
        self._sites.relay_under(self._plan)
        self._sites.must_abandon = lambda: self._must_abandon
        self._server = SimpleNamespace(clients=list(scenario.examples), round=0, state={})
        roster = SimpleNamespace(by_site=self._by_site)
        run = SimpleNamespace(plan=self._plan, job=scenario.job, server=self._server, roster=roster)
        self._schedule = SynchronousSchedule(run, self._sites)
        for replica in self._replicas:
            absence = 2 * TIME_LIMIT if self._strikes(0.1, "worker joins late", replica.name) else 0
            self._after(absence + self._draw.random(), partial(self._join, replica))
        self._pass_time(self._draw.choice([0, 1]))

    def _by_site(self, clients, round):
        return {site: [client for client in clients if client in site.ids] for site in self._scenario.sites}

    def _end_master(self):
        """All is lost but the disks. A worker may still do the work that had reached it, such as giving out a seed."""
        for replica in self._replicas:
            if replica.batch and self._draw.random() < 0.5:
                replica.connection.exchange(replica.batch, share_that_arrives=0)
            replica.connection = None
            replica.batch = None
        self._events.clear()
        if self._next_checkpoint is not self._checkpoint:
            self._note("checkpoint lost")
        self._next_checkpoint = self._checkpoint
        shutil.rmtree(self._folder / "scratch")

    def _write_checkpoint(self):
        self._checkpoint = self._next_checkpoint

    def _run_rounds(self):
        done, model = self._checkpoint
        while done < self._scenario.rounds:
            self._secure_step = ""
            self._must_abandon = False
            try:
                delta = self._run_round(done + 1, model)
            except RoundAbandoned:
                self._note("round starts again")
                continue
            finally:
                self._schedule.withdraw()
            done += 1
            model = model if delta is None else model - delta / 2
            self._write_checkpoint()  # one is written at a time
            self._next_checkpoint = (done, model)
            self._after(self._draw.choice([0.01, 100]), self._write_checkpoint)
            self._maybe_kill_master(0.1)

    def _run_round(self, number, model):
        """The steps of `Loop`."""
        version = Version(partial(nullcontext, {"parameters": model}))
        if self._scenario.validates:
            self._validate(number - 1, version)
        self._server.round = number
        self._schedule.start(number, version)
        other = self._other_request(number, version)
        try:
            self._pass_time(self._draw.choice([0, 0, 2, 50]))  # the master tests the last round's model
            [request] = self._schedule.settle()
            total = self._plan.reducer.collect(number, [request], self._sites)
        finally:
            self._sites.withdraw(other)
        self._schedule.check(total)
        if total.shortfall and total.missing:
            raise FedloomError(total.shortfall)
        updates = self._plan.reducer.updates(total, self._server)
        delta = updates["parameters"].clone() if updates else None
        counted = [client.id for client in total.clients]
        if self._scenario.secure and not total.shortfall:
            asked = [client for result in total.results for client in result.work.clients]
            counted = [client for client in asked if client not in self._scenario.empty | self._scenario.broken]
        self.rounds.append(Round(number, model, request, total, delta, set(total.states), counted))
        for path in total.states.values():
            path.unlink()  # the commit would move it
        self._note("round counts without late work" if total.missing else "round counts")
        if total.shortfall:
            self._note("round falls short between its two sums")
        return delta

    def _validate(self, round, version):
        reducer = self._plan.reducer
        groups = reducer.cut({site: site.ids for site in self._scenario.sites}, 4, {})
        work = [Work(pb.Work.VALIDATION, round, group.site, version, group.clients) for group in groups]
        request = self._plan.request(work, 1)
        self.validations.append((round, request, reducer.collect_figures(request, self._sites)))
        self._note("validation counts")

    def _other_request(self, round, version):
        """Perhaps start work that nobody will collect, as a buffered schedule does."""
        if self._scenario.secure or not self._strikes(0.2, "request withdrawn"):
            return Request([])
        stateful = self._plan.keeps_client_state
        sites = self._scenario.sites
        work = [Work(pb.Work.TRAIN, round + 10, site, version, site.ids[:1], stateful=stateful) for site in sites]
        request = Request(work, background=self._draw.random() < 0.5)
        self._sites.start(request)
        return request
