"""The queue's rules, on a clock of its own and with masters that do as they are told."""

from types import SimpleNamespace

import pytest

from fedloom.errors import FedloomError, InputError
from fedloom.federation import identity
from fedloom.federation.audit import Audit
from fedloom.federation.calls import JobPoll, Poll
from fedloom.federation.service import presence, scheduler
from fedloom.federation.service.master_link import ProgressReport
from fedloom.federation.service.masters import Endpoint, Exit
from fedloom.federation.service.store import RunTerms, Store, StoredRun
from support.federation import audit


class Rig:
    def __init__(self, consortium, monkeypatch):
        self.consortium, self.now, self.masters, self.away, self.verdicts = consortium, 1000.0, {}, set(), {}
        for module in (scheduler, presence):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(scheduler, "MasterProcess", self._start_master)
        for name in "abc":
            consortium.site(name)
        consortium.user("ana")
        self.terms = {}
        self.start_again()

    def start_again(self):
        self.masters.clear()
        self.queue = scheduler.Scheduler(self.consortium.federation, Store(self.consortium.federation.folder))

    def _start_master(self, federation, run, on_change):
        master = SimpleNamespace(endpoint=None, exit=None, stopping=False, has_loaded=True, since=self.now)
        master.progress = ProgressReport(round=run.round)
        master.stop = lambda: setattr(master, "stopping", True)
        self.masters[run.id] = master
        return master

    def submit(self, sites, job=None, user="ana", **terms):
        run = StoredRun(id="", title="", submitter=user, submitted=identity.now(), submission="", file="")
        self.queue.add([run], "")
        self.terms[run.id] = (job or f"job{run.id}", RunTerms(sites=list(sites) or None, **terms))
        self.settle()
        return run.id

    def settle(self, seconds=0):
        """Masters load and obey, and each site that is there approves, unless `verdicts` says otherwise."""
        self.now += seconds
        for _ in range(6):
            for site in set("abc") - self.away:
                jobs = [given.job for given in self.queue.assignments(site)]
                said = [JobPoll(job=job, **self.verdicts.get((site, job), {"state": "approved"})) for job in jobs]
                self.queue.presence(site).note_poll(Poll(jobs=said))
            self.queue.step()
            for id, master in list(self.masters.items()):
                if master.stopping:
                    self.end(id, Exit(crash="was killed by signal 15"))
                elif master.endpoint is None:
                    master.endpoint = Endpoint(None, "", *self.terms[id])

    def end(self, id, how):
        master = self.masters.pop(id)
        master.exit, master.endpoint = how, None

    def finish(self, id):
        self.end(id, Exit())
        self.settle()

    def train(self, id, round):
        self.masters[id].progress = ProgressReport(round=round, phase="training")
        self.settle()

    def states(self):
        return [row.state for row in reversed(self.queue.rows(100, None))]


@pytest.fixture
def rig(consortium, monkeypatch):
    return Rig(consortium, monkeypatch)


def test_a_run_for_many_sites_holds_its_place_against_smaller_ones(rig):
    first, large, *_ = rig.submit("a"), rig.submit("ab"), rig.submit("b"), rig.submit("c")
    rig.settle(2)  # two masters load at a time
    assert rig.states() == ["running", "waiting", "waiting", "running"]
    assert rig.queue.run(large).waiting_for == {"a": "it is busy with other runs"}
    rig.finish(first)
    assert rig.states() == ["finished", "running", "waiting", "running"]


def test_runs_that_wait_have_no_master_and_hold_nobody_up(rig):
    rig.verdicts = {("a", "held"): {"state": "pending"}, ("b", "held"): {"state": "refused", "reason": "no\x1b"}}
    held = [rig.submit("", job="held") for _ in range(5)]
    assert len(rig.masters) == 2
    for _ in held:
        rig.settle(11)
    other = rig.submit("")
    assert list(rig.masters) == [other] and rig.states() == [*5 * ["waiting"], "running"]
    reasons = {"a": "it has yet to approve the job", "b": "it refuses the job: no\\x1b"}
    assert [rig.queue.run(id).waiting_for for id in held] == 5 * [reasons]
    rig.away = {"a", "c"}
    rig.settle(11)
    assert rig.queue.run(held[0]).doing == f"it waits for a, c (it is not connected); b ({reasons['b']})"


def test_nobody_waits_behind_the_loading_of_anothers_jobs(rig):
    rig.verdicts = {("a", "held"): {"state": "pending"}}
    for name in ("ben", "cy", "di"):
        rig.consortium.user(name)
    for user in ("ana", "ana", "ana", "ben", "ben", "cy", "di"):
        rig.submit("a", job="held", user=user)
    assert list(rig.masters) == ["1", "2", "4", "6"]


def test_no_change_is_stored_that_the_audit_lacks(rig, monkeypatch):
    def fail(*arguments, **fields):
        raise FedloomError("the disk is full")

    id = rig.submit("a")
    with monkeypatch.context() as patch:
        patch.setattr(Audit, "note", fail)
        for change in (lambda: rig.submit("b"), lambda: rig.queue.cancel(id)):
            with pytest.raises(FedloomError, match="the disk is full"):
                change()
    rig.start_again()
    assert rig.states() == ["running"]
    with monkeypatch.context() as patch, pytest.raises(FedloomError, match="the disk is full"):
        patch.setattr(Store, "save", fail)
        rig.submit("b")
    rig.start_again()
    rig.submit("b")
    assert [line["run"] for line in audit(rig.consortium.federation.folder, "submitted")] == ["1", "3", "4"]


def test_a_queue_from_a_backup_gives_no_run_the_folder_of_another(rig):
    rig.submit("a")
    for name in ("1", "12", "notes"):
        (rig.consortium.federation.folder / "runs" / name).mkdir(parents=True)
    rig.start_again()
    assert [rig.submit("b"), rig.submit("c")] == ["13", "14"]


def test_a_run_makes_way_while_a_site_is_away_unless_it_can_do_without(rig):
    needy, _ = rig.submit("ab"), rig.submit("a")
    rig.train(needy, 3)
    rig.away = {"b"}
    rig.settle(11)
    assert rig.states() == ["running", "waiting"] and rig.queue.run(needy).waiting_for == {"b": "it is not connected"}
    rig.settle(31)
    assert rig.states() == ["waiting", "running"]
    rig.away = set()
    rig.finish("2")
    assert rig.states() == ["running", "finished"] and rig.queue.run(needy).round == 3
    rig.finish(needy)

    rig.train(rig.submit("ab", to_go_on=1), 1)
    rig.away = {"b"}
    for _ in range(3):
        rig.settle(31)
    assert rig.states()[-1] == "running"


def test_a_site_that_takes_its_approval_back_is_free_for_other_runs(rig):
    rig.train(rig.submit("ab", to_go_on=1), 1)
    rig.submit("b")
    assert rig.states() == ["running", "waiting"]
    rig.verdicts = {("b", "job1"): {"state": "refused"}}
    rig.settle(31)
    assert rig.states() == ["running", "running"]
    assert [(given.job, given.is_due) for given in rig.queue.assignments("b")] == [("job1", False), ("job2", True)]


def test_a_master_that_never_loads_its_job_does_not_block_the_queue(rig):
    rig.verdicts = {("a", "job1"): {"state": "pending"}}
    rig.masters[rig.submit("a")].has_loaded = False
    rig.settle(1801)
    assert rig.states() == ["failed"] and not rig.masters


def test_a_sites_failure_ends_only_a_run_that_has_done_nothing(rig):
    new, advanced = rig.submit("a"), rig.submit("b")
    rig.train(advanced, 5)
    rig.verdicts = {key: {"state": "approved", "reason": "it crashes"} for key in (("a", "job1"), ("b", "job2"))}
    rig.settle()
    rig.settle(31)
    assert rig.states() == ["failed", "waiting"]
    assert rig.queue.run(new).error == "the site a cannot run the job: it crashes"
    rig.settle(301)
    assert rig.states() == ["failed", "running"]


def test_a_master_that_dies_is_started_again_until_it_does_so_three_times_in_one_round(rig):
    id = rig.submit("a")
    for round in (1, 2, 3, 3, 3):
        assert rig.states() == ["running"]
        rig.train(id, round)
        rig.end(id, Exit(crash="was killed for lack of memory"))
        rig.settle()
    assert rig.states() == ["failed"] and "lack of memory, 3 times in a row" in rig.queue.run(id).error


def test_a_restart_keeps_each_runs_sites(rig):
    rig.verdicts = {("a", "job1"): {"state": "pending"}}
    rig.submit("a"), rig.submit("a")
    rig.verdicts = {}
    rig.start_again()
    rig.queue.step()
    assert [(given.job, given.is_due) for given in rig.queue.assignments("a")] == [("job2", True), ("job1", False)]
    rig.settle()
    assert rig.states() == ["waiting", "running"]


def test_other_members_mean_a_new_offer_and_a_removed_users_runs_end(rig):
    rig.verdicts = {("a", "job1"): {"state": "pending"}}
    id = rig.submit("abc")
    rig.settle(11)
    assert not rig.masters
    rig.terms[id] = ("anew", RunTerms())
    rig.consortium.federation.remove("c")
    rig.settle()
    assert (rig.queue.run(id).job, rig.states(), rig.queue.assignments("c")) == ("anew", ["running"], [])
    rig.consortium.federation.remove("ana")
    rig.settle()
    assert rig.states() == ["cancelled"] and not rig.masters
    with pytest.raises(InputError, match="has ended already: it is cancelled"):
        rig.queue.cancel(id)
