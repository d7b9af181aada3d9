"""Approvals that cover later jobs, expire, and show what has changed; and a policy for each data set."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from typer.testing import CliRunner

from fedloom.errors import InputError
from fedloom.federation import decisions, identity
from fedloom.federation.desk import LEAVING, Desk, is_site
from fedloom.federation.disclosure import describe
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer
from fedloom.launch.cli import app
from support.federation import TABLE, audit, configure, offered, write_table
from support.jobs import PLAIN, TASKS, merged
from support.site_master import Heard, Master

RATE = "client.optimizer.lr"
PRIVATE = {"unit": "example", "clip": 1.0, "epsilon": 2, "delta": 1e-5}


@pytest.fixture
def site(consortium):
    return consortium.site("va")


def state(job):
    return job.status(job.site.settings()).state


def with_rate(site, lr, **changes):
    return offered(site, merged(TABLE, {"client": {"optimizer": {"lr": lr}}}), **changes)


def command(*words):
    result = CliRunner().invoke(app, ["site", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_an_approval_covers_the_allowed_keys_and_no_others(site):
    first = with_rate(site, 0.1, about={"title": "Heart risk"})
    assert "differ from it only in" in command("approve", site.folder, first.id, "--allow", RATE)
    second = with_rate(site, 0.3, about={"title": "Faster"})
    assert state(second) == "approved" and second.row(site.settings()).covered_by == first.id
    others = [
        {"seed": 1},
        {"rounds": 2},
        {"task": {"features": ["age"]}},
        {"client": {"optimizer": {"weight_decay": 1}}},
        {"privacy": PRIVATE},
        {"about": {"purpose": "Another study"}},
        {"requires": ["torch"]},
    ]
    assert [state(with_rate(site, 0.3, **change)) for change in others] == len(others) * ["pending"]
    first.refuse()
    assert state(second) == "pending"


def test_other_code_or_members_are_never_covered(consortium, site, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS.read_text())
    own = merged(PLAIN, {"task": {"name": f"{tmp_path}/tasks.py:Plain"}})
    offered(site, own).approve([RATE, "seed"])
    assert state(offered(site, own, seed=5)) == "approved"
    (tmp_path / "tasks.py").write_text(TASKS.read_text() + "x = 1\n")
    edited = offered(site, own, seed=5)
    assert state(edited) == "pending"
    assert Desk(site.folder).offer(edited.id).difference.files["tasks.py"].endswith("\n+x = 1")

    others = [consortium.site(name) for name in "abc"]
    secure = merged(TABLE, {"server": {"aggregate": "secure"}})
    offered(site, secure, [site, *others[:2]]).approve(["seed"])
    assert state(offered(site, secure, [site, *others[:2]], seed=5)) == "approved"
    assert state(offered(site, secure, [site, *others[1:]], seed=5)) == "pending"


@pytest.mark.parametrize("shape", [{"a": {"b": 2}, "a.b": 1}, {"a.b": 1}, {"a": {"b": 1}, "c": {}}])
def test_no_spelling_of_keys_hides_a_change_from_an_approval(site, shape):
    own = merged(PLAIN, {"task": {"name": f"{TASKS}:Plain"}})
    plain = offered(site, own).offer()

    def with_shape(value):
        settings = merged(plain.settings, {"task": {"shape": value}})
        return SiteJob.receive(site, Offer(settings, plain.files).content)

    with_shape({"a": {"b": 1}}).approve([RATE])
    other = with_shape(shape)
    assert state(other) == "pending" and Desk(site.folder).offer(other.id).difference.keys


def test_an_allowed_key_that_the_job_lacks_is_pointed_out(site):
    said = command("approve", site.folder, with_rate(site, 0.1).id, "--allow", f"{RATE},client.optimizer.rate,seed")
    assert said.count("does not set") == 1 and "does not set client.optimizer.rate" in said


@pytest.mark.parametrize(
    "key",
    [
        "task",
        "task.data",
        "task.features",
        "privacy",
        "privacy.epsilon",
        "server.aggregate",
        "server",
        "client",
        "",
        "client.local",
        "algorithm.name",
        "members",
        "sites",
        "round.min_sites",
        "eval.per_client",
        "client.batch_size",
    ],
)
def test_what_cannot_be_allowed(site, key):
    job = offered(site, TABLE, privacy=PRIVATE)
    with pytest.raises(InputError, match="cannot be allowed"):
        job.approve([RATE, key])
    assert state(job) == "pending"


def test_an_allowed_key_gives_no_more_rounds_and_no_small_steps(site):
    offered(site, TABLE).approve(["rounds", "client.batch_size"])
    changes = [{"rounds": 2}, {"rounds": 4}, {"client": {"batch_size": 10}}, {"client": {"batch_size": 9}}]
    assert [state(offered(site, TABLE, **change)) for change in changes] == 2 * ["approved", "pending"]


def test_covered_jobs_share_the_sums_even_on_one_model(site):
    first = with_rate(site, 0.1, rounds=1)
    first.approve([RATE])
    for number in range(4):  # all under one run's name, which gets 4 sums
        with Master(with_rate(site, 0.1 + number / 10, rounds=1), approve=False) as master:
            master.admit().ask()
    with Master(with_rate(site, 0.9, rounds=1), approve=False) as master, pytest.raises(Heard, match="4 sums"):
        master.admit().ask()


def test_covered_jobs_share_the_epsilon(site):
    first = with_rate(site, 0.1, rounds=1, privacy=PRIVATE)
    first.approve([RATE])
    second = with_rate(site, 0.2, rounds=1, privacy=PRIVATE)
    assert second.openings.spent == first.openings.spent
    with Master(first, approve=False) as master:
        master.admit().ask()
    master = Master(second, approve=False)
    master._welcome.run = "another"
    with master, pytest.raises(Heard, match="for all runs under one approval"):
        master.admit().ask()
    second.record_refusal(master.egress.refusal, site.settings())
    assert state(second) == "pending"
    first.approve([RATE])
    assert state(second) == "approved"


def test_a_refusal_has_a_reason_and_outlasts_a_new_title(site):
    with_rate(site, 0.1).approve([RATE])
    job = with_rate(site, 0.2)
    assert "still covers others" in command("refuse", site.folder, job.id, "--reason", "Too\nfast")
    assert job.status(site.settings()) == ("refused", "the site's operator has refused it: Too fast")
    assert state(with_rate(site, 0.2, about={"title": "New"})) == "pending"


def test_an_approval_expires_for_all_that_it_covers(site, monkeypatch):
    first = with_rate(site, 0.1)
    command("approve", site.folder, first.id, "--allow", f"{RATE},seed", "--expires", "2d")
    second = with_rate(site, 0.2)
    assert (state(first), state(second)) == ("approved", "approved")
    assert audit(site.folder, "approved")[0]["allowed"] == [RATE, "seed"]
    later = identity.now() + timedelta(days=2, seconds=1)
    monkeypatch.setattr(identity, "now", lambda: later)
    assert (state(first), state(second)) == ("pending", "pending")
    assert second.approval == first.approval  # until its process has stopped
    assert "expired on" in first.status(site.settings()).reason
    assert len(Desk(site.folder).offers(state="pending")) == 2
    with pytest.raises(InputError, match="would have expired"):
        first.approve(expires=later - timedelta(hours=1))


def test_ways_to_write_an_expiry():
    assert decisions.parse_expiry("2030-06-30") == datetime(2030, 6, 30, 23, 59, 59).astimezone()
    assert decisions.parse_expiry("2030-06-30T12:00+02:00") == datetime(2030, 6, 30, 10, tzinfo=UTC)
    for text in ("", "soon", "30", "-1d", "9" * 30 + "d", "2030-02-30"):
        with pytest.raises(InputError, match="no expiry"):
            decisions.parse_expiry(text)


def test_the_operator_reads_labels_and_the_difference_as_text(site):
    first = with_rate(site, 0.1)
    first.approve()
    offered(site, TABLE, task={"name": "csv", "data": "site:other"})
    settings = with_rate(site, 0.5).offer().settings
    title = "Risk\x1b[2K\nJob: approved"
    job = SiteJob.receive(site, Offer(settings, {}, title=title, purpose="Protocol 14", submitter="ana").content)
    text = describe(job, site.settings())
    assert "Title: Risk\\x1b[2K\\nJob: approved\nPurpose: Protocol 14\nSubmitted by: ana" in text
    assert f"approved job {first.id}:" in text and f"  {RATE}: 0.1 -> 0.5\n  about.purpose" in text
    listed = command("jobs", site.folder, "--pending").splitlines()
    assert len(listed) == 2 and "by ana" in listed[1] and listed[1].isprintable()
    assert json.loads(command("jobs", site.folder, "--json"))[-1]["title"] == title


def test_the_desk_gives_pages(site):
    desk = Desk(site.folder)
    assert is_site(site.folder) and not is_site(site.folder.parent) and desk.offers() == []
    ids = {with_rate(site, number / 10).id for number in range(1, 5)} | {SiteJob.receive(site, b"[]").id}
    first = desk.offers(3)
    assert {row.id for row in first + desk.offers(3, before=first[-1].id)} == ids
    assert sorted(desk.offer(id).blocked for id in ids) == [*4 * [""], "the offer is malformed"]
    for number in range(5):
        site.audit.note("upload", round=number)
    lines, before = desk.audit(3, events=LEAVING)
    rest, end = desk.audit(3, before, LEAVING)
    assert [line["round"] for line in lines + rest] == [4, 3, 2, 1, 0] and end is None
    assert desk.audit(1000)[0] == audit(site.folder)[::-1]
    assert [(budget.name, budget.spent, budget.limit) for budget in desk.budgets()] == [("heart", 0, None)]


def test_a_data_set_has_a_policy_of_its_own(site):
    write_table(site.folder / "few.csv", 6)
    own = {"path": "few.csv", "policy": {"min_examples": 4, "approve": "builtin"}}
    configure(site, {"heart": "heart.csv", "few": own})
    small = offered(site, TABLE, task={"data": "site:few"})
    assert (state(small), state(offered(site, TABLE))) == ("approved", "pending")
    with Master(small, approve=False) as master:
        assert master.admit().ask()[0].clients[0].examples == 6
    both = offered(site, TABLE, task={"data": ["site:few", "site:heart"]})
    assert state(both) == "pending"
    with Master(both) as master, pytest.raises(Heard, match="fewer than 10"):
        master.admit()


def test_no_other_name_gets_round_a_data_sets_policy(site):
    (site.folder / "all").mkdir()
    write_table(site.folder / "all/genes.csv", 60)
    genes = {"path": "all/genes.csv", "policy": {"max_epsilon": 1}}
    configure(site, {"heart": "heart.csv", "genes": genes, "alias": "all/genes.csv", "all": "all"}, approve="builtin")
    jobs = [offered(site, TABLE, task={"data": f"site:{name}"}) for name in ("heart", "genes", "alias", "all")]
    assert [state(job) for job in jobs] == ["approved", *3 * ["refused"]]
    private = offered(site, TABLE, task={"data": "site:alias"}, rounds=1, privacy=PRIVATE)
    with Master(private) as master, pytest.raises(Heard, match="past its budget of 1 "):
        master.admit().ask()
    assert {budget.name: budget.limit for budget in Desk(site.folder).budgets()}["heart"] is None


def test_a_mistake_in_a_data_sets_policy_is_named(site):
    configure(site, {"heart": {"path": "heart.csv", "policy": {"min_examples": 0}}})
    with pytest.raises(InputError, match=r"data\.heart\.policy\.min_examples: "):
        site.settings()
