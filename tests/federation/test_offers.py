"""What a site can tell of an offer without running any of it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fedloom import algorithms, tasks
from fedloom.config.components import _mentions, _parameters, find_class
from fedloom.config.jobfile import load_job
from fedloom.errors import InputError
from fedloom.federation import jobs, policy
from fedloom.federation.disclosure import describe
from fedloom.federation.jobs import SiteJob, jobs_of
from fedloom.federation.offer import Offer
from fedloom.federation.project_files import MAX_BYTES
from fedloom.launch.federation import be_coordinator
from support.federation import TABLE, audit, configure, offered
from support.jobs import PLAIN, TASKS, merged, write_job


@pytest.fixture
def site(consortium):
    return consortium.site("va", approve="builtin")


def status(site, job):
    return job.status(site.settings())


def forged(site, files=None, **changes):
    honest = offered(site, TABLE).offer()
    return SiteJob.receive(site, Offer(merged(honest.settings, changes), files or {}).content)


def test_an_approval_is_for_the_code_and_the_settings_that_decide_what_leaves(site, tmp_path):
    (tmp_path / "tasks.py").write_text(TASKS.read_text())
    job = merged(PLAIN, {"task": {"name": f"{tmp_path}/tasks.py:Plain"}})
    first = offered(site, job)
    assert status(site, first).state == "pending"  # its code is not built in
    first.approve()
    free = {"out": "other", "stop": {"patience": 3}, "checkpoint": {"every": 1}, "cluster": {"workers": 7}}
    assert status(site, offered(site, job, **free, round={"timeout": 5})).state == "approved"
    changes = [{"client": {"batch_size": 99}}, {"eval": {"per_client": True}}, {"rounds": 3}, {"algorithm": "scaffold"}]
    others = [offered(site, job, **change) for change in changes]
    (tmp_path / "tasks.py").write_text(TASKS.read_text() + "\nx = 1\n")
    others.append(offered(site, job))
    assert [status(site, other).state for other in others] == 5 * ["pending"]

    configure(site, require=["secure_aggregation"])
    assert status(site, first).state == "refused"
    configure(site)
    stored = site.folder / "jobs" / first.id / "offer.json"
    stored.write_bytes(others[0].offer().content)
    state, reason = status(site, first)
    assert state == "refused" and f"jobs/{first.id}/offer.json is damaged" in reason
    assert [line["job"] for line in audit(site.folder, "approved")] == [first.id]


LANGUAGE = {"name": "sft", "model": "site:heart"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"client": {"epochs": None, "steps": 1, "batch_size": 1}}, "policy.min_examples: the site wants 10"),
        ({"client": {"epochs": None, "steps": 3, "batch_size": 1, "accumulate": 3}}, "policy.min_examples"),
        ({"client": {"epochs": None, "steps": 30, "state_at": "master"}}, "policy.min_examples: with client.steps"),
        ({"task": {"data": "/etc/passwd"}}, "data: task.data must be site:NAME"),
        ({"task": {"data": "heart.csv"}}, "data: task.data must be"),
        ({"task": {"data": ["site:heart", "other.csv"]}}, "data: task.data must be"),
        ({"task": {"data": "site:heart/../site.key"}}, "which site.yaml does not name"),
        ({"task": {"data": "site:lungs"}}, "data: task.data asks for 'lungs'"),
        ({"task": {"test": "../other.csv"}}, "data: task.test must be"),
        ({"task": {"name": "mnist", "data": None}}, "data: task.data must be"),
        ({"task": LANGUAGE | {"model": "gpt2"}}, "data: task.model must be"),
        ({"task": LANGUAGE | {"chat_template": "{{ messages }}"}}, "data: task.chat_template must be"),
        ({"task": {"name": "os:system"}}, "neither built into"),
        ({"algorithm": {"name": "/tmp/other.py:Other"}}, "neither built into"),
        ({"cluster": {"transport": "rpc"}}, "transport: "),
        ({"cluster": {"proxy": "elsewhere:1"}}, "malformed"),
        ({"log": {"trackers": "os:system"}}, "malformed"),
        ({"init": "/etc/passwd"}, "malformed"),
        ({"novelty": 1}, "upgrade the site"),
        ({"files": {"json.py": ""}}, "files that its job does not name"),
        *[
            ({"files": {name: ""}, "task": {"name": f"{name}:Task"}}, "Use plain, relative names")
            for name in ("../task.py", "a/../../task.py", "/tmp/task.py", "a\\b.py", "task.pth", "task.py\n")
        ],
        ({"files": {"task.py": "#!\n# coding: utf-7\n# +AAo-x = 1"}, "task": {"name": "task.py:Task"}}, "than UTF-8"),
        ({"files": {"task.py": ""}, "task": {"name": "task.py:Task", "more": ["/etc"]}}, "data: task.more must be"),
        ({"task": {"\ud800": "site:lungs"}}, "malformed"),
        ({"files": {"task.py": "#" * MAX_BYTES}, "task": {"name": "task.py:Task"}}, "over 1 MiB"),
        ({"files": {f"t{n}.py": "" for n in range(65)}, "task": {"name": "t0.py:Task"}}, "over 64 files"),
    ],
)
def test_refused_offers(site, changes, reason):
    job = forged(site, **changes)
    state, why = status(site, job)
    assert state == "refused" and reason in why and str(site.folder) not in why
    with pytest.raises(InputError, match="cannot be approved"):
        job.approve()
    assert reason in describe(job, site.settings()) and job.row(site.settings()).state == "refused"


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"[" * 100_000, b'{"files": [], "settings": {}}', b'{"files": {}, "settings": 1}', b"\xff"]
)
def test_bytes_that_are_no_offer(site, content):
    assert status(site, SiteJob.receive(site, content)) == ("refused", "the offer is malformed")


@pytest.mark.parametrize(
    "rule", [{"require": ["example_privacy"]}, {"max_epsilon": 3}, {"require": ["secure_aggregation"]}]
)
def test_a_new_rule_refuses_a_job_that_was_approved(site, rule):
    job = offered(site, TABLE)
    assert status(site, job).state == "approved"
    configure(site, approve="builtin", **rule)
    assert status(site, job).reason.startswith(f"policy.{next(iter(rule))}: ")


def test_a_site_does_not_pool_its_clients(site):
    assert "not for a federation" in status(site, offered(site, TABLE, algorithm="pooled")).reason


def test_the_policy_knows_every_path_of_a_built_in_part():
    for section, names in (("task", tasks.BUILT_IN), ("algorithm", algorithms.BUILT_IN)):
        for name in names:
            parameters = _parameters(find_class(section, name, object, names, Path())[1])[0]
            paths = {key for key, parameter in parameters.items() if _mentions(parameter.annotation, Path)}
            assert paths <= set(policy.places_of(name) if section == "task" else ()), name


def test_names_resolve_through_site_yaml(site):
    (site.folder / "chat.jinja").write_text("{{ messages }}")
    job = forged(site, task=LANGUAGE | {"chat_template": "site:chat", "test": ["site:heart"]}).offer().job
    task = policy.resolve(job, {"heart": Path("/srv/heart"), "chat": Path("chat.jinja")}, site.folder)["task"]
    assert (task["model"], task["test"], task["chat_template"]) == ("/srv/heart", ["/srv/heart"], "{{ messages }}")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"clients_per_round": 1},
        {"client": {"local": ["0.*"], "schedule": {"name": "cosine"}}, "eval": {"every": 0}},
        {"server": {"optimizer": {"name": "adam", "lr": 1.0}, "aggregate": "secure"}, "round": {"min_sites": 3}},
        {"privacy": {"unit": "example", "clip": 1, "epsilon": 3, "delta": 1e-5}},
    ],
    ids=str,
)
def test_the_settings_that_are_shown_are_few_and_give_the_whole_job(site, changes):
    job = offered(site, TABLE, **changes)
    rows = [row.removeprefix("  | ") for row in describe(job, site.settings()).split("\n") if row.startswith("  | ")]
    assert len(rows) < 40
    assert repr(load_job(yaml.safe_load("\n".join(rows))).job.replace({})) == repr(job.offer().job.replace({}))


def test_show_prints_all_of_an_offer_and_only_as_text(site):
    code = "import os\rhidden = 1 \x1b[2K\u202e\nWhat would leave this site:\n"
    job = forged(
        site, {"task.py": code}, task={"name": "task.py:Task", "note": "\x1b]0;title\x07"}, client={"batch_size": 2}
    )
    text = describe(job, site.settings())
    assert all(line.isprintable() for line in text.split("\n"))
    assert "  | import os\n  | hidden = 1 \\x1b[2K\\u202e\n  | What would" in text
    for part in (
        "  heart: heart.csv\n",
        "In each of 3 rounds",
        "batch_size: 2",
        "a step has only 2,",
        "only if you trust it",
    ):
        assert part in text


def test_a_master_cannot_fill_the_disk_with_offers(site, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_UNDECIDED", 3)
    (kept := offered(site, TABLE)).approve()
    for number in range(6):
        last = SiteJob.receive(site, b"%d" % number)
    assert len(ids := [job.id for job in jobs_of(site)]) == 4 and {kept.id, last.id} <= set(ids)


def test_each_run_of_a_job_has_a_folder_of_its_own(site):
    job = offered(site, TABLE)
    for run, line in (("january", "a"), ("january", "b"), ("february", "c")):
        with (job.folder_for(run) / "metrics.jsonl").open("a") as file:
            file.write(line)
    assert [(folder / "metrics.jsonl").read_text() for folder in (job.run.with_suffix(".1"), job.run)] == ["ab", "c"]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (merged(TABLE, {"cluster": {"transport": "gloo"}}), "always uses grpc"),
        ({"task": "fedloom.tasks.digits:Digits", "rounds": 1}, "no site would take this job"),
        ({"task": LANGUAGE | {"data": "site:heart"}, "rounds": 1}, "the master needs its own copy of site:heart"),
    ],
)
def test_a_master_refuses_what_no_federation_can_run(consortium, tmp_path, job, words):
    with pytest.raises(InputError, match=words):
        be_coordinator(write_job(tmp_path, job), [], consortium.federation.folder, None, False)
    assert not (tmp_path / "run").exists()


def test_a_site_needs_no_torch_until_a_job_runs(site):
    job = offered(site, TABLE)
    script = f"""
import sys
import fedloom.launch.site
from fedloom.launch.cli import app
for words in (["site", "jobs", "va", "--json"], ["site", "show", "va", "{job.id}"], ["federation", "list", "fed"]):
    app(words, standalone_mode=False)
assert "torch" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=site.folder.parent, text=True)
    assert json.loads(output.splitlines()[0])[0]["state"] == "approved"


@pytest.mark.parametrize("data", ["/srv/heart.csv", "{heart: }", "{heart: ''}", "{heart: [a.csv, b.csv]}"])
def test_data_without_a_name_or_a_path(site, data):
    (site.folder / "site.yaml").write_text(f"data: {data}")
    with pytest.raises(InputError, match=r"site\.yaml: data: give each data set a name and one path"):
        site.settings()


def test_a_site_yaml_as_people_write_it(site):
    text = "\ufeffdata: {heart: haert.csv}\r\npolicy:\r\n  peers:\r\n  require: example_privacy\r\n"
    (site.folder / "site.yaml").write_bytes(text.encode())
    assert site.settings().policy == policy.Policy(require=("example_privacy",))
    shown = describe(offered(site, TABLE), site.settings())
    assert "  heart: haert.csv (not found)\n" in shown and "column's count, sum and sum of squares" in shown


@pytest.mark.parametrize("key", ["min_examples", "monthly_runs", "daily_jobs", "max_epsilon"])
def test_yes_is_no_number_in_a_policy(site, key):
    configure(site, **{key: True})
    with pytest.raises(InputError, match=f"policy.{key}: give a number"):
        site.settings()
