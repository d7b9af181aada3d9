"""What an approval pins: a mock master goes past each pin at a real site."""

import json
import time

import pytest
import torch

from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.errors import InputError
from fedloom.federation.disclosure import describe
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer
from fedloom.protos import control_pb2 as pb
from fedloom.secure.messages import Answer, Member, Step, Terms
from fedloom.secure.record import Opening
from fedloom.secure.values import SCALE
from fedloom.system.keys import public_der
from support.federation import TABLE, configure, offered
from support.jobs import merged
from support.site_master import Heard, Master

PLAIN = merged(TABLE, {"task": {"validation": 0.25}})
SECURE = merged(PLAIN, {"server": {"aggregate": "secure"}})
PRIVATE = merged(TABLE, {"task": {"standardize": False}, "privacy": {"unit": "example", "clip": 1, "epsilon": 1}})
PRIVATE["privacy"]["delta"] = 1e-5


@pytest.fixture
def sites(consortium):
    return [consortium.site(name) for name in ("va", "zurich", "cleveland", "budapest", "stranger")]


class Run(Master):
    """One connection of the run that has this name. It does not approve the job."""

    def __init__(self, job, name="run"):
        super().__init__(job, approve=False)
        self._welcome.run = name

    def __enter__(self):
        try:
            return super().__enter__().admit()
        except Heard:
            self.__exit__()
            raise

    def ask_on(self, weight, kind=pb.Work.TRAIN, round=1):
        """Ask for work on the model whose weights all have this value."""
        model = self._worker._executor.model
        model.load({role: torch.full_like(flat, weight) for role, flat in model.weights().items()})
        return self.ask(kind, round)

    def ask_for_key(self, others, min_sites=None):
        """Begin a sum of the site with `others`."""
        own = Answer.model_validate_json(self.ask_on(0)[0].answer).member
        identities = [public_der(site.key().public_key()).hex() for site in others]
        members = [own, *(Member(identity=identity, cohort="0" * 64, tag="0" * 64) for identity in identities)]
        terms = Terms(run=self._welcome.run, round=1, purpose=SCALE, members=members, slots={}, min_sites=min_sites)
        step = Step(attempt="00", terms=terms).pack()
        self._channel.send(pb.Message(work=pb.Work(kind=pb.Work.SUM, round=1, step=step)))
        return Answer.model_validate_json(self.receive().result.answer).key


def approved(site, job, members=(), **changes):
    job = offered(site, job, members, **changes)
    job.approve()
    return job


@pytest.mark.parametrize(
    ("others", "words"),
    [((1, 2), "the sum lacks 'budapest'"), ((1, 2, 4), "not approved"), ((1, 2, 3, 4), "not approved")],
    ids=["fewer", "swapped", "more"],
)
def test_a_sum_has_the_approved_members_and_no_others(sites, others, words):
    with Run(approved(sites[0], SECURE, sites[:4])) as master:
        assert master.ask_for_key(sites[1:4])
        with pytest.raises(Heard, match=words):
            master.ask_for_key([sites[at] for at in others])


def test_min_sites_lets_a_sum_lack_members_but_not_have_strangers(sites):
    with Run(approved(sites[0], SECURE, sites[:4], round={"min_sites": 3})) as master:
        assert master.ask_for_key(sites[1:3], min_sites=3)
        with pytest.raises(Heard, match="not approved"):
            master.ask_for_key([sites[1], sites[4]], min_sites=3)


def test_an_offer_without_members_is_held_to_those_of_its_first_sum(sites):
    job = approved(sites[0], SECURE)
    with Run(job) as master:
        assert master.ask_for_key(sites[1:4])
    with Run(job, "next") as master, pytest.raises(Heard, match="the sum lacks"):
        master.ask_for_key(sites[1:3])


def test_other_members_need_a_person_even_where_built_in_jobs_pass(sites):
    site = sites[0]
    configure(site, approve="builtin")
    first = offered(site, SECURE, sites[:4])
    with Run(first):
        pass
    assert offered(site, SECURE, sites[:4], seed=1).status(site.settings()).state == "approved"
    for job, words in (
        (offered(site, SECURE, sites[:3]), "not those of the site's last secure job"),
        (offered(site, SECURE, sites), "not those of the site's last secure job"),
        (offered(site, SECURE, sites[:4], eval={"per_client": True}), "figures"),
        (offered(site, SECURE), "does not name the members"),
        (offered(site, SECURE, sites[:4], round={"min_sites": 3}), "the master chooses which members"),
    ):
        state, reason = job.status(site.settings())
        assert job.id != first.id and state == "pending" and words in reason
    assert offered(site, SECURE, sites[1:]).status(site.settings()).state == "refused"

    configure(site, peers=[other.fingerprint for other in sites[1:3]])
    with pytest.raises(InputError, match="member budapest has the unknown fingerprint"):
        first.approve()


@pytest.mark.parametrize(
    "members",
    [["a"], {"a": 1}, {"a\nMembers:": "sha256:" + "0" * 64}, dict.fromkeys("abc", "sha256:" + "0" * 64)],
    ids=["list", "number", "name", "one key"],
)
def test_an_offer_with_unsound_members_is_refused(sites, members):
    content = json.loads(offered(sites[0], SECURE).offer().content) | {"members": members}
    with pytest.raises(InputError, match=r"malformed|each once"):
        Offer.read(json.dumps(content, sort_keys=True).encode())


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
@pytest.mark.parametrize(("kind", "limit"), [(pb.Work.TRAIN, 6), (pb.Work.VALIDATION, 5)], ids=["updates", "figures"])
def test_a_run_gets_so_many_sums_over_all_restarts_and_repeats_are_free(sites, secure, kind, limit):
    job = approved(sites[0], SECURE, sites[:3]) if secure else approved(sites[0], PLAIN)
    for models in (range(3), range(limit)):  # the site is started again, and the master repeats its rounds
        with Run(SiteJob(sites[0], job.id)) as master:
            for model in models:
                master.ask_on(model, kind)
    with Run(job) as master, pytest.raises(Heard, match=f"has yet to approve the job: .* a run {limit} sums"):
        master.ask_on(limit, kind)
    job.approve()
    with Run(job) as master:
        master.ask_on(limit, kind)


def test_a_month_has_so_many_runs(sites, monkeypatch):
    configure(sites[0], monthly_runs=2)
    job = approved(sites[0], PLAIN)
    with Run(job, "idle"):
        pass
    for model, name in enumerate(("first", "second", "first")):
        with Run(job, name) as master:
            master.ask_on(model)
    with Run(job, "third") as master, pytest.raises(Heard, match="it allows 2 runs in 30 days"):
        master.ask_on(0)
    assert "at most 2 in 30 days, of which 2 are used" in describe(job, sites[0].settings())

    next_month = time.time() + 31 * 86400
    monkeypatch.setattr(time, "time", lambda: next_month)
    with Run(job, "third") as master:
        master.ask_on(0)


def test_a_count_that_a_crash_has_cut_short_goes_on(sites):
    configure(sites[0], monthly_runs=1)
    job = approved(sites[0], PLAIN)
    with Run(job) as master:
        master.ask_on(0)
    with (sites[0].folder / "jobs" / job.id / "sums.jsonl").open("a") as count:
        count.write('{"run": "')
    with Run(job, "second") as master, pytest.raises(Heard, match="1 runs in 30 days"):
        master.ask_on(0)


def test_a_site_lets_only_the_others_inputs_change_in_a_sum_that_it_has_opened(sites):
    openings = offered(sites[0], SECURE, sites[:3]).openings

    def objection(own, other, form="scale"):
        tags = dict(zip((site.fingerprint for site in sites), (own, other, "same"), strict=False))
        return openings.objection("delta", "model", Opening(tags, form), record=True)

    assert objection("january", "january") is objection("january", "february") is None
    assert "another input" in objection("crafted", "february")
    assert "other figures, scales or bins" in objection("january", "february", "finer")
    feigned = [objection("january", f"feigned {number}", f"scale {number}") for number in range(4)]
    assert [reason is None for reason in feigned] == [True, True, True, False]


def test_all_runs_together_spend_the_approved_epsilon(sites):
    job = approved(sites[0], PRIVATE, rounds=1, eval={"every": 0})
    with Run(job) as master:
        master.ask_on(0)
    with Run(job, "second") as master, pytest.raises(Heard, match="is 1 for all runs under one approval"):
        master.ask_on(1)


def test_a_job_with_noise_alone_has_an_epsilon_pinned_too(consortium, monkeypatch):
    site = consortium.site("hundred", 100, monthly_runs=1)
    job = approved(site, PRIVATE, rounds=1, eval={"every": 0}, privacy={"epsilon": None, "noise": 2})
    pinned = epsilon([Steps(16 / 100, 2.0, 4 * 7)], 1e-5)
    assert f"what 4 rounds cost the smallest client. That is ε = {pinned:.3g} for a" in describe(job, site.settings())
    for model in range(4):
        with Run(job) as master:
            spent = master.ask_on(model)[0].epsilon
    assert spent == pinned

    next_month = time.time() + 31 * 86400
    monkeypatch.setattr(time, "time", lambda: next_month)
    with Run(job, "next") as master, pytest.raises(Heard, match=r"yet to approve the job: approval: it pins an ε for"):
        master.ask_on(5)
    job.approve()
    with Run(job, "next") as master:
        master.ask_on(5)


def test_noise_in_shares_needs_an_epsilon_to_pin(sites):
    job = offered(sites[0], SECURE, sites[:3], privacy={"clip": 1, "noise": 1, "delta": 1e-5})
    state, reason = job.status(sites[0].settings())
    assert state == "refused" and "Set privacy.epsilon" in reason


def test_the_operator_of_a_plain_job_first_reads_why_it_is_plain(sites):
    job = offered(sites[0], PLAIN)
    job.note_why_plain("the job sets server.aggregate\nJob: approved")
    assert describe(job, sites[0].settings()).splitlines()[0] == (
        "The master will see this site's own update, since the job has no secure sums "
        '(the coordinator says: "the job sets server.aggregate\\nJob: approved").'
    )


def test_the_operator_of_a_secure_job_first_reads_what_the_master_sees_and_then_what_a_liar_does(sites):
    def shown(job, **changes):
        job = offered(sites[0], job, sites[:4], server={"aggregate": "secure"}, **changes)
        return describe(job, sites[0].settings())

    begins = "An honest master will see this site's update only in a sum of"
    secure, fewer, private = shown(SECURE), shown(SECURE, round={"min_sites": 3}), shown(PRIVATE)
    assert secure.startswith(f"{begins} 4 or more sites.") and "with and without this site" not in secure
    assert fewer.startswith(f"{begins} 3 or more sites.") and "with and without this site" in fewer
    assert private.startswith(f"{begins} 4 or more sites, with noise.")
    assert "update or single examples" in secure and "update or single examples" not in private


def test_the_operator_reads_each_pin_with_the_sites_names(sites):
    site = sites[0]
    approved(site, SECURE, sites[:4])
    job = offered(site, PRIVATE, [*sites[:3], sites[4]], server={"aggregate": "secure"}, rounds=20)
    shown = [" ".join(row.split()) for row in describe(job, site.settings()).splitlines()]
    start = shown.index("What an approval pins:")
    assert shown[start + 1 : start + 10] == [
        "Members: every sum has exactly these 4 sites.",
        f"cleveland {sites[2].fingerprint} (as before)",
        f"stranger {sites[4].fingerprint} (new: compare the fingerprint with that site)",
        f"va {site.fingerprint} (this site)",
        f"zurich {sites[1].fingerprint} (as before)",
        "The site's last secure job also had budapest.",
        "Privacy: all runs together spend at most ε = 1 on each example, at δ = 1e-05.",
        "Sums: a run may ask for updates on at most 25 models, and for each kind of figures on at most 7.",
        "Runs: at most 5 in 30 days, of which 0 are used.",
    ]
