"""The token, and TLS."""

import shutil
import stat

import grpc
import psutil
import pytest

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.launch.certs import make_certs
from fedloom.master.service import Service
from fedloom.protos import control_pb2 as pb
from fedloom.transport.control import open_grpc
from support.faults import Rig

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
    service = Service("127.0.0.1:0", ClusterSettings(), SECRET)
    service.start(pytest.fail, pytest.fail)
    try:
        with open_grpc(service.address, ClusterSettings()) as channel:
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
    master.wait(0)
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
        Service(listen, ClusterSettings(), "")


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
        Service("127.0.0.1:0", cluster, "")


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
