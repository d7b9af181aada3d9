"""Users: who may call what, what a submission holds, its limits, and the audit's chain."""

import hashlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir

import grpc
import pytest
import yaml

from fedloom.config.job import ClusterSettings
from fedloom.config.jobfile import load_job
from fedloom.errors import InputError
from fedloom.federation import calls
from fedloom.federation.audit import Audit
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.gate import FederationGate
from fedloom.federation.project_files import included_files
from fedloom.federation.service import inbox
from fedloom.federation.service.scheduler import Scheduler
from fedloom.federation.service.site_service import SiteService
from fedloom.federation.service.store import Store
from fedloom.federation.service.user_service import UserService
from fedloom.federation.submission import pack
from fedloom.federation.user import Unreachable, UserFolder
from fedloom.launch import coordinator
from fedloom.master.service import GrpcServer
from fedloom.system import confinement
from fedloom.transport.control import open_grpc
from support.federation import TABLE, audit, needs_landlock
from support.jobs import write_job


@pytest.fixture
def ana(consortium):
    """A user of a coordinator that answers, but starts no master."""
    consortium.configure(max_job_mb=1, max_runs=5, max_runs_per_user=3)
    federation = Federation(consortium.federation.folder)
    gate, queue = FederationGate(federation), Scheduler(federation, Store(federation.folder))
    server = GrpcServer(consortium.address, ClusterSettings(), gate)
    server.serve([*SiteService(federation, gate, queue).handlers(), UserService(federation, gate, queue).handler()])
    yield consortium.user("ana")
    server.stop()


def test_a_site_cannot_submit_and_a_user_cannot_train(consortium, ana, tmp_path):
    site, disguised = consortium.site("va"), UserFolder(ana.folder)
    disguised.tls = site.tls
    for call in (lambda: disguised.submit(pack(write_job(tmp_path, TABLE), [])), disguised.runs, disguised.sites):
        with pytest.raises(InputError, match="va is a site, and only a user can submit"):
            call()
    cluster = ClusterSettings(tls=ana.tls)
    with pytest.raises(calls.Rejected, match="ana is a user, and only a site"):
        calls.poll(ana.address, cluster, calls.Poll(process="1"))
    with open_grpc(ana.address, cluster) as channel, pytest.raises(grpc.RpcError, match="ana is a user"):
        next(channel.stream_stream("/fedloom.Master/Join")(iter([b""])))
    assert [(row.name, row.last_seen) for row in ana.sites()] == [("va", None)]

    with pytest.raises(InputError, match="the site va already has this name"):
        consortium.invite(UserFolder.create(tmp_path / "twin", "VA"))
    consortium.federation.remove("ana")
    with pytest.raises(InputError, match="the user ana has been removed"):
        ana.runs()
    assert [line["event"] for line in audit(tmp_path / "fed") if line.get("user") == "ana"] == ["added", "removed"]


def test_the_queue_and_a_jobs_size_have_limits(consortium, ana, tmp_path):
    job, ben = write_job(tmp_path, TABLE), consortium.user("ben")
    (tmp_path / "large.safetensors").write_bytes(bytes(1 << 20))
    large = pack(job, [f"init={tmp_path}/large.safetensors"])
    with pytest.raises(InputError, match="over 1 MiB, which is this federation's max_job_mb"):
        ana.submit(large)
    understated = type("Understated", (type(large),), {"size": 5})(large.runs, large.files)
    with pytest.raises(InputError, match="over 1 MiB"):
        ana.submit(understated)
    with pytest.raises(InputError, match="max_runs_per_user of 3"):
        ana.submit(pack(job, ["seed=1,2,3,4"]))
    with pytest.raises(InputError, match="sites: the federation has no site named 'vaa'"):
        ana.submit(pack(job, ["sites=[vaa]"]))
    assert ana.runs() == [] and not list(tmp_path.glob("fed/submissions/*"))

    assert ana.submit(pack(job, ["seed=1,2,3", "about.title=Heart, again"])) == ["1", "2", "3"]
    with pytest.raises(InputError, match=r"the queue has 3 unfinished runs.*max_runs of 5"):
        ben.submit(pack(job, ["seed=1,2,3"]))
    with pytest.raises(InputError, match="still waiting"):
        ana.fetch("1", tmp_path / "early")
    assert ana.cancel("1").state == "cancelled" and len(ben.submit(pack(job, ["seed=1,2,3"]))) == 3
    assert [(run.id, run.title, run.point) for run in ben.runs(2, before="4")] == [
        ("3", "Heart, again", "seed=3"),
        ("2", "Heart, again", "seed=2"),
    ]
    for id in ("7", "", "../1", "9" * 30):
        with pytest.raises(InputError, match="there is no run"):
            ana.cancel(id)
    with pytest.raises(InputError, match="is no empty folder"):
        ana.fetch("1", tmp_path)


def test_a_job_of_the_most_files_can_be_fetched(ana, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(inbox, "MAX_FILES", 2)
    packed = pack(write_job(tmp_path, TABLE), [])
    packed.files["a"] = b""
    [id] = ana.submit(packed)
    packed.files["b"] = b""
    with pytest.raises(InputError, match="over 2 files"):
        ana.submit(packed)
    ana.cancel(id)
    (tmp_path / "fed" / "runs" / id).mkdir(parents=True)
    (tmp_path / "fed" / "runs" / id / "log.txt").touch()
    assert "no final result, since run 1 was cancelled" in cli("user", "fetch", ana.folder, id, "run")
    assert sorted(path.name for path in (tmp_path / "run").rglob("*")) == ["a", "job", "job.yaml", "log.txt"]


def test_a_submission_that_a_kill_has_cut_short_is_cleared_away(consortium, tmp_path):
    for name in ("whole", "cut.partial"):
        (tmp_path / "fed" / "submissions" / name).mkdir(parents=True)
    inbox.Inbox(consortium.federation)
    assert [path.name for path in tmp_path.glob("fed/submissions/*")] == ["whole"]


@pytest.mark.parametrize("name", ["../../authority.key", "{folder}/stray", "a//b", "job.yaml/below", "a\0"])
def test_a_file_stays_inside_its_submission(ana, tmp_path, name):
    packed = pack(write_job(tmp_path, TABLE), [])
    packed.files[name.format(folder=tmp_path)] = b"text"
    with pytest.raises(InputError, match=r"cannot name a file|two files have the name"):
        ana.submit(packed)
    assert ana.runs() == [] and not list(tmp_path.glob("fed/submissions/*")) and not (tmp_path / "stray").exists()


def test_a_submission_has_the_code_and_no_data_from_wherever_it_is_sent(tmp_path):
    files = {"lib/task.py": "import parts", "lib/parts.py": "", "lib/unused.py": "", "study/heart.csv": "a,b"}
    for name, text in (files | {"study/configs/a.json": "{}", "study/configs/b.json": "[]"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    task = {"name": "../lib/task.py:Mine", "data": "heart.csv", "first": "configs/a.json"}
    write_job(tmp_path / "study", {"task": task, "rounds": 1, "include": ["configs/*.json"]})
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"job": "study/job.yaml", "grid": {"seed": [1, 2]}}))
    with chdir(tmp_path / "lib"):
        packed = pack(tmp_path / "sweep.yaml", ["task.second=../study/configs/b.json"])
    assert sorted(packed.files) == [
        "lib/parts.py",
        "lib/task.py",
        "study/configs/a.json",
        "study/configs/b.json",
        "study/job.yaml",
    ]
    with packed.unpacked() as folder, chdir(folder):
        found = load_job(packed.runs[1].file, packed.runs[1].overrides)
        assert included_files(found.job) == (
            folder.resolve() / "study",
            {"configs/a.json": "{}", "configs/b.json": "[]"},
        )
        texts = [(found.base(f"task.{key}") / found.job.task.options[key]).read_text() for key in ("first", "second")]
    assert (found.job.seed, found.job.task.name, texts) == (2, "lib/task.py:Mine", ["{}", "[]"])


def test_check_rehearses_what_would_be_sent_and_submits_nothing(consortium, cli, tmp_path):
    user = consortium.user("ana")
    (tmp_path / "task.py").write_text("open('left-out.json')")
    (tmp_path / "left-out.json").write_text("{}")
    job = write_job(tmp_path, {"task": "task.py:Mine", "rounds": 1})
    assert "left-out.json does not exist" in cli("user", "submit", user.folder, job, "--check", code=2)
    with pytest.raises(Unreachable, match="Is `fedloom federation serve` running"):
        user.runs()


def test_without_landlock_the_coordinator_does_not_start(consortium, monkeypatch):
    monkeypatch.setattr(confinement, "landlock_version", lambda: 0)
    with pytest.raises(InputError, match=r"cannot keep a job's code from the federation's key.*confine: false"):
        coordinator.serve(consortium.federation.folder)


@needs_landlock
def test_the_oldest_landlock_keeps_a_file_secret_but_not_whole(consortium, tmp_path, monkeypatch, caplog):
    (tmp_path / "key").write_text("secret")
    program = f"""
import os
from fedloom.system import confinement
confinement.landlock_version = lambda: {confinement.OLDEST_VERSION}
confinement.confine([], [])
try:
    open("key")
except PermissionError:
    os.truncate("key", 3)
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)
    assert (tmp_path / "key").read_text() == "sec"
    monkeypatch.setattr(confinement, "landlock_version", lambda: confinement.OLDEST_VERSION)
    coordinator._check_confinement(consortium.federation)
    assert "it could empty them" in caplog.text


def test_a_readable_folder_above_the_federations_is_split_up(tmp_path):
    for name in ("opt/fed/runs", "opt/python", "lib"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "shortcut").symlink_to(tmp_path / "opt" / "fed")
    allowed = confinement.without([tmp_path, tmp_path / "shortcut" / "runs"], tmp_path / "opt" / "fed")
    assert sorted(allowed) == [tmp_path / "lib", tmp_path / "opt" / "python"]


def test_neither_the_coordinator_nor_a_user_imports_torch():
    modules = "fedloom.launch.coordinator, fedloom.launch.following, fedloom.report.page, fedloom.report.stats"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True)


@needs_landlock
def test_a_master_has_no_thread_before_it_is_confined():
    check = "import os, sys, fedloom.federation.service.entry; sys.exit(len(os.listdir('/proc/self/task')) - 1)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_the_audits_chain_shows_any_change(cli, tmp_path):
    path, log = tmp_path / "audit.jsonl", Audit(tmp_path)
    path.write_text('{"event": "of an earlier release"}\n' * 2)
    log.note("long", text="x" * 10_000)
    with path.open("a") as file:
        file.write('{"event": "cut sh')
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: log.note("added", number=number), range(8)))
    earlier = log.verify().head
    log.note("last")
    whole = path.read_bytes().splitlines(keepends=True)
    assert json.loads(whole[-1])["previous"] == hashlib.sha256(whole[-2]).hexdigest() == earlier
    assert f"13 lines is whole. Its last hash is {hashlib.sha256(whole[-1]).hexdigest()}" in cli(
        "federation", "audit", tmp_path, "--since", earlier
    )
    for index, line in enumerate(whole[:-1]):
        for instead in ([], [line.replace(b"event", b"Event")], [line, line]):
            path.write_bytes(b"".join([*whole[:index], *instead, *whole[index + 1 :]]))
            with pytest.raises(InputError, match="has been changed"):
                log.verify()
    path.write_bytes(b"".join(whole).replace(b"\n", b"\r\n"))
    with pytest.raises(InputError, match="has no chain"):
        log.verify()
    path.write_bytes(b"".join(whole[:-2]))
    with pytest.raises(InputError, match="cut short or written anew"):
        log.verify(earlier)
