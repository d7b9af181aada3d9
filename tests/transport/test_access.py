"""The token, and TLS."""

import contextlib
import shutil
import stat
from datetime import datetime, timedelta

import grpc
import psutil
import pytest

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.launch import certs as issuing
from fedloom.launch.certs import make_certs
from fedloom.master.gate import Gate
from fedloom.master.service import Service
from fedloom.protos import control_pb2 as pb
from fedloom.transport import access, control
from fedloom.transport import tls as tls_files
from fedloom.transport.control import check_tls, open_grpc
from support.faults import Rig
from support.processes import wait_until

SECRET = "correct-horse-battery-staple"


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    for name in ("ours", "theirs"):
        make_certs(folder / name, ["master.example"])
    return folder


def tls(certs, ca=None, cert=None):
    paths = {"ca": ca and f"{ca}/ca.pem", "cert": cert and f"{cert}.pem", "key": cert and f"{cert}.key"}
    return [f"cluster.tls.{key}={certs / path}" for key, path in paths.items() if path]


def test_every_call_needs_the_token():
    service = Service("127.0.0.1:0", ClusterSettings(), Gate(SECRET))
    service.start(pytest.fail, pytest.fail)
    try:
        with open_grpc(service.address, ClusterSettings(), SECRET) as channel:
            methods = pb.DESCRIPTOR.services_by_name["Master"].methods_by_name
            assert {"Join", "Status"} < set(methods)
            for method in methods:
                with pytest.raises(grpc.RpcError) as refusal:
                    channel.unary_unary(f"/fedloom.Master/{method}")(b"", timeout=60)
                assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    finally:
        service.stop()


def test_strangers_are_refused_and_the_token_is_written_nowhere(cli):
    rig = Rig(cli, cluster={"workers": 1})
    master = rig.master(env={"FEDLOOM_TOKEN": SECRET})
    master.until("listening")
    for token, reason in [(None, "it needs a token"), (SECRET[:-1], "the token is wrong")]:
        assert reason in rig.worker(env={"FEDLOOM_TOKEN": token}).wait(2)
        assert reason in cli("status", "--master", rig.address, env={"FEDLOOM_TOKEN": token}, code=2)
    assert "waiting for workers" in cli("status", "--master", rig.address, env={"FEDLOOM_TOKEN": SECRET})
    rig.worker(env={"FEDLOOM_TOKEN": SECRET}).wait(0)
    for reason in ("missing", "wrong"):
        assert f"refused a connection from 127.0.0.1: its token is {reason}" in master.wait(0)
    assert not [path for path in cli.folder.rglob("*") if path.is_file() and SECRET[:-1].encode() in path.read_bytes()]


@pytest.mark.parametrize("token", [None, SECRET])
def test_fedloom_run_is_closed_to_others_and_keeps_its_token_off_command_lines(cli, token):
    rig = Rig(cli, cluster={"transport": "grpc"})
    pause = rig.plan("pause", "posting")
    run = rig.run(env={"FEDLOOM_TOKEN": token})
    run.until(lambda: rig.hits(pause))
    (port,) = {found.laddr.port for found in psutil.Process(run.pid).net_connections() if found.status == "LISTEN"}
    assert "it needs a token" in cli("status", "--master", f"127.0.0.1:{port}", env={"FEDLOOM_TOKEN": None}, code=2)
    assert not any(SECRET in " ".join(process.cmdline()) for process in run.descendants())


@pytest.mark.parametrize("listen", ["0.0.0.0:0", ":0", "[::]:0"])
def test_a_master_beyond_loopback_needs_a_token(listen):
    with pytest.raises(InputError, match="export FEDLOOM_TOKEN="):
        Service(listen, ClusterSettings(), Gate(""))


def test_mutual_tls_lets_in_only_whom_the_ca_has_signed(cli, train, certs):
    rig = Rig(cli, cluster={"workers": 1, "transport": "grpc", "heartbeat_timeout": 30})
    master = rig.master(*tls(certs, "ours", "ours/master"))
    master.until("listening")
    good = tls(certs, "ours", "ours/worker")
    for settings, reason in [
        ([], "it uses TLS"),
        (tls(certs, "ours"), "it asks for a certificate"),
        (tls(certs, "ours", "theirs/worker"), "it asks for a certificate"),
        (tls(certs, "theirs", "ours/worker"), "cluster.tls.ca did not sign it"),
        ([*good, "cluster.tls.server_name=other.example"], "its certificate is for another name"),
    ]:
        assert reason in rig.worker(*settings).wait(2)
    rig.worker(*good, "cluster.tls.server_name=master.example").wait(0)
    assert master.wait(0).count("joined") == 1
    assert "A certificate is missing, has expired or is not signed" in master.output
    rig.assert_undisturbed(train)


def test_tls_without_client_certificates_and_a_worker_that_starts_first(cli, certs):
    rig = Rig(cli, rounds=1, cluster={"workers": 1, "transport": "grpc"})
    worker = rig.worker(*tls(certs, "ours"))
    worker.until("waiting for the master")
    rig.master(*tls(certs, cert="ours/master")).wait(0)
    worker.wait(0)


def test_a_worker_with_tls_never_falls_back_to_plain_text(cli, certs):
    rig = Rig(cli)
    rig.master()
    assert "it does not use TLS" in rig.worker(*tls(certs, "ours")).wait(2)


@contextlib.contextmanager
def serving(token="", **files):
    service = Service("127.0.0.1:0", ClusterSettings(tls=files or None), Gate(token))
    service.start(pytest.fail, dict)
    try:
        yield service.address
    finally:
        service.stop()


def files_of(folder, role):
    return {"ca": folder / "ca.pem", "cert": folder / f"{role}.pem", "key": folder / f"{role}.key"}


def ask(address, token="", **files):
    """It trusts a master with this token, but shows no proof of it."""
    with open_grpc(address, ClusterSettings(tls=files or None), token) as channel, contextlib.suppress(grpc.RpcError):
        return channel.unary_unary("/fedloom.Master/Status")(b"", timeout=60)


def test_a_flood_of_refusals_is_counted_in_two_lines(caplog):
    with serving(SECRET) as address:
        for _ in range(50):
            ask(address, SECRET)
        assert caplog.messages == ["refused a connection from 127.0.0.1: its token is missing"]
    assert caplog.messages[1:] == ["refused 49 connections, the last from 127.0.0.1: its token is missing"]


def test_refused_certificates_are_logged_while_the_master_runs_and_accepted_ones_are_not(certs, caplog, monkeypatch):
    good = files_of(certs / "ours", "worker")
    with serving(**files_of(certs / "ours", "master")) as address:
        assert all(ask(address, **good) for _ in range(3))
    assert not caplog.messages
    monkeypatch.setattr(access, "_TICK_SECONDS", 0.01)
    with serving(**files_of(certs / "ours", "master")) as address:
        assert not ask(address, **files_of(certs / "theirs", "worker") | {"ca": good["ca"]})
        wait_until(lambda: "is not signed by cluster.tls.ca" in caplog.text)


@pytest.fixture
def expired(tmp_path, monkeypatch):
    """Certificates that ended a month ago."""

    class LastYear(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(days=395)

    with monkeypatch.context() as patch:
        patch.setattr(issuing, "datetime", LastYear)
        make_certs(tmp_path, ["master.example"])
    return tmp_path


def test_an_expired_certificate_is_called_expired(certs, expired, monkeypatch):
    with pytest.raises(InputError, match=r"no worker could connect: .*master.pem, expired on 20\d\d-"):
        Service("127.0.0.1:0", ClusterSettings(tls=files_of(expired, "master")), Gate(""))
    worker = files_of(expired, "worker") | {"ca": certs / "ours/ca.pem"}
    master = files_of(certs / "ours", "master")
    with serving(**master | {"ca": expired / "ca.pem"}) as address, pytest.raises(InputError, match="pem, expired on"):
        check_tls(address, ClusterSettings(tls=worker))
    with serving(**master | {"ca": None}) as address:  # this master never sees it
        check_tls(address, ClusterSettings(tls=worker))
        with pytest.raises(InputError, match="it uses TLS"):
            check_tls(address, ClusterSettings())
    monkeypatch.setattr(tls_files, "_out_of_date", lambda tls: None)  # a master that started in time
    with serving(**files_of(expired, "master")) as address, pytest.raises(InputError, match="has expired"):
        check_tls(address, ClusterSettings(tls=files_of(expired, "worker")))


def test_grpc_has_the_last_word_on_a_certificate(certs, monkeypatch):
    monkeypatch.setattr(control, "probe", lambda *_: "a doubt")
    with serving(**files_of(certs / "ours", "master")) as address:
        check_tls(address, ClusterSettings(tls=files_of(certs / "ours", "worker")))
        with pytest.raises(InputError, match="a doubt"):
            check_tls(address, ClusterSettings(tls=files_of(certs / "theirs", "worker")))


@pytest.mark.parametrize(
    "files, message",
    [
        ({"ca": "ours/ca.pem"}, "needs cert and key"),
        ({"cert": "ours/master.pem", "key": "absent.key"}, r"cluster.tls.key: cannot read"),
        ({"cert": "ours/master.pem", "key": "theirs/master.key"}, "belongs to the cert"),
        ({"cert": "ours/master.key", "key": "ours/master.pem"}, "needs PEM files"),
    ],
)
def test_bad_tls_files_are_named(certs, files, message):
    cluster = ClusterSettings(tls={key: certs / path for key, path in files.items()})
    with pytest.raises(InputError, match=message):
        Service("127.0.0.1:0", cluster, Gate(""))


def test_certs_keeps_keys_private_and_overwrites_nothing(cli, tmp_path):
    assert "10.0.0.7" in cli("certs", "made", "--host", "10.0.0.7")
    made = shutil.copytree(tmp_path / "made", tmp_path / "copy")
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in made.glob("*.key")} == {
        "master.key": 0o600,
        "worker.key": 0o600,
    }
    assert "exists" in cli("certs", "made", code=2)
    assert (tmp_path / "made" / "ca.pem").read_bytes() == (made / "ca.pem").read_bytes()


@pytest.mark.parametrize("host", ["master:5000", "", "bücher.example", "a b"])
def test_certs_refuses_what_is_no_host(tmp_path, host):
    with pytest.raises(InputError, match="no ASCII host name"):
        make_certs(tmp_path / "made", [host])
    assert not (tmp_path / "made").exists()
