"""A site's and a federation's folders: who can read them, damage, a full disk, and the fingerprints at their start."""

import os
import pty
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from fedloom.errors import InputError
from fedloom.federation import jobs
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob, jobs_of
from fedloom.federation.policy import PolicyRefusal
from fedloom.federation.site import NO_ROOM, SiteFolder
from fedloom.launch import site as serving
from fedloom.launch import site_job
from support.federation import TABLE, offered
from support.jobs import write_job


@pytest.fixture
def site(consortium):
    return consortium.site("va", approve="builtin")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def damaged(path):
    """Leaves the file cut short or with a bit changed, in turn, and whole at the end."""
    whole = path.read_bytes()
    places = range(0, len(whole) - 1, max(1, len(whole) // 40))
    flipped = (whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :] for at in places for bit in (1, 128))
    for content in (*(whole[:at] for at in places), *flipped):
        path.write_bytes(content)
        yield
    path.write_bytes(whole)


# Who can read them


def test_a_folder_that_exists_becomes_private(tmp_path):
    for name in ("site", "fed"):
        (tmp_path / name).mkdir(0o755)
    SiteFolder.create(tmp_path / "site", "va")
    Federation.create(tmp_path / "fed", "head:1")
    assert mode(tmp_path / "site") == mode(tmp_path / "fed") == 0o700


def test_serving_closes_an_open_folder_and_keeps_new_files_private(site, cli, tmp_path):
    site.folder.chmod(0o755)
    site.log.touch(0o644)
    server = cli.start("site", "serve", "va")
    server.until("serving as")
    assert (mode(site.folder), mode(site.log)) == (0o700, 0o600)
    site.log.rename(site.folder / "site.log.1")
    server.signal(signal.SIGTERM)
    server.wait(0)
    assert mode(site.log) == 0o600


# Damage


@pytest.mark.parametrize("name", ["site.key", "request.pem", "certificate.pem", "authority.pem"])
def test_a_sites_damaged_identity_is_named(site, name):
    def identity():
        opened = SiteFolder(site.folder)
        return opened.name, opened.key().private_numbers(), opened.certificate.tbs_certificate_bytes

    whole = identity()
    for _ in damaged(site.folder / name):
        try:
            assert identity() == whole  # such as a bit of the padding
        except InputError as error:
            assert f"{site.folder / name} is damaged" in str(error)


@pytest.mark.parametrize("name", ["authority.key", "authority.pem", "sites.json"])
def test_a_federations_damaged_file_is_named(consortium, site, name):
    consortium.site("zurich")
    consortium.federation.remove("zurich")
    folder = consortium.federation.folder

    def content():
        opened = Federation(folder)
        return opened.authority.fingerprint, opened.certificate, opened.members()

    whole = content()
    for _ in damaged(folder / name):
        try:
            assert content() == whole
        except InputError as error:
            assert f"{folder / name} is damaged" in str(error)


@pytest.mark.parametrize("name", ["address", "certificate.pem"])
def test_joining_again_mends_what_the_invitation_brought(site, tmp_path, name):
    path = site.folder / name
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match=f"{path} is damaged.*`fedloom site join`"):
        serving._SiteServer(site, [])
    site.join(tmp_path / "invite")
    serving._SiteServer(site, [])


@pytest.mark.parametrize("name", ["decision", "breach.json"])
def test_a_damaged_refusal_does_not_let_a_job_run(site, name):
    job, settings = offered(site, TABLE), site.settings()
    if name == "decision":
        job.refuse()
    else:
        job.record_refusal(PolicyRefusal("policy.min_examples: too few"), settings)
    path = site.folder / "jobs" / job.id / name
    for _ in damaged(path):
        assert job.status(settings).state == "refused"
    path.write_text("")
    assert f"jobs/{job.id}/{name} is damaged" in job.status(settings).reason
    job.approve()
    assert job.status(settings).state == "approved"


def test_a_damaged_offer_is_fetched_anew_under_its_approval(consortium):
    site = consortium.site("va")
    job = offered(site, TABLE)
    job.approve()
    approval = job.approval
    (site.folder / "jobs" / job.id / "offer.json").write_text("{")
    assert "offer.json is damaged" in job.status(site.settings()).reason
    assert offered(site, TABLE).status(site.settings()).state == "approved" and job.approval == approval
    job.approve()
    assert job.approval != approval


# Two offers with one id


@pytest.fixture
def colliding(consortium, monkeypatch):
    """A site at which every offer has the same id, and two offers."""
    site = consortium.site("va")
    harmless, other = (offered(site, TABLE, rounds=rounds).offer().content for rounds in (1, 2))
    shutil.rmtree(site.folder / "jobs")
    real = jobs.id_of
    monkeypatch.setattr(jobs, "id_of", lambda content: "0" * 32 if content in (harmless, other) else real(content))
    return site, SiteJob.receive(site, harmless), other


def test_an_offer_is_never_overwritten(colliding):
    site, job, other = colliding
    for decide in (lambda: None, job.approve):
        decide()
        with pytest.raises(PolicyRefusal, match="other content under the id"):
            SiteJob.receive(site, other)
        assert job.offer().job.rounds == 1


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_text("{")], ids=["deleted", "damaged"])
def test_an_approval_is_for_the_whole_content(colliding, lose):
    site, job, other = colliding
    job.approve()
    lose(site.folder / "jobs" / job.id / "offer.json")
    state, reason = SiteJob.receive(site, other).status(site.settings())
    assert state == "refused" and "given for other content" in reason


def test_an_offer_that_was_read_cannot_be_pushed_out_and_replaced(consortium, cli, monkeypatch):
    site = consortium.site("va")
    job = offered(site, TABLE)
    cli("site", "show", "va", job.id)
    monkeypatch.setattr(jobs, "MAX_UNDECIDED", 2)
    for number in range(4):
        SiteJob.receive(site, b"%d" % number)
    assert job.id in [kept.id for kept in jobs_of(site)]


# A full disk


def test_a_site_with_a_full_disk_says_so_and_goes_on_when_there_is_room(consortium, cli, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        site = consortium.site("va", folder="disk/va")
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
        server = cli.start("site", "serve", site.folder)
        master = cli.start("master", write_job(tmp_path, TABLE), "--federation", "fed")
        master.until(f"the site va cannot run the job: it {NO_ROOM}")
        (disk / "filler").unlink()
        master.until("the site va has yet to approve")
        assert "Make room" in server.output and "Traceback" not in server.output
    finally:
        cli.close()
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_write_that_fails_in_a_job_is_told_as_the_cause(site):
    job = offered(site, TABLE)
    assert NO_ROOM in EgressFilter(job).redact_error(f"cannot write {site.folder}/state/x: Disk quota exceeded.")
    (site.folder / "audit.jsonl").unlink()
    (site.folder / "audit.jsonl").symlink_to("/dev/full")
    site_job._note_failure(EgressFilter(job), site.settings(), InputError("a cell"))
    assert job.status(site.settings()).reason == f"the site va {NO_ROOM}"


# Fingerprints


def at_a_terminal(folder, answer, *arguments):
    ours, theirs = pty.openpty()
    try:
        os.write(ours, answer)
        command = [sys.executable, "-m", "fedloom", *arguments]
        return subprocess.run(command, cwd=folder, stdin=theirs, capture_output=True, text=True, timeout=120)
    finally:
        os.close(ours)
        os.close(theirs)


ADD, JOIN = ("federation", "add", "fed", "va/request.pem", "--out", "invite"), ("site", "join", "va", "invite")


def steps(consortium):
    """Each command, with the fingerprint that it asks about and the file that it writes."""
    site = SiteFolder.create(consortium.folder / "va", "va")
    yield ADD, site.fingerprint, consortium.folder / "invite"
    yield JOIN, consortium.federation.authority.fingerprint, site.tls.ca


def test_a_terminal_is_asked_to_confirm_a_new_fingerprint(consortium, tmp_path):
    for command, fingerprint, written in steps(consortium):
        declined = at_a_terminal(tmp_path, b"\n", *command)
        assert declined.returncode == 2 and fingerprint in declined.stderr and not written.exists()
        assert at_a_terminal(tmp_path, b"y\n", *command).returncode == 0 and written.exists()
    assert at_a_terminal(tmp_path, b"n\n", *ADD).returncode == 0  # a renewal has the key that was confirmed


def test_a_script_gives_the_fingerprint(consortium, cli):
    for command, fingerprint, written in steps(consortium):
        for wrong in ("", fingerprint[:-1], "sha256:" + "0" * 64):
            assert "nothing has changed" in cli(*command, "--fingerprint", wrong, code=2)
        assert not written.exists()
        cli(*command, "--fingerprint", fingerprint.removeprefix("sha256:").upper())
        assert written.exists()
