"""Masters and workers that find each other across hosts, interfaces, firewalls and proxies."""

import base64
import contextlib
import os
import select
import socket
import socketserver
import threading

import pytest

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.launch.certs import make_certs
from fedloom.master.gate import Gate
from fedloom.master.service import Service
from fedloom.transport.addresses import first_reachable, interface_addresses, split_address
from fedloom.transport.connect import choose_transport
from fedloom.transport.control import check_tls, open_grpc
from support.jobs import PLAIN, bits, lines, write_job
from support.pages import ROOT
from support.processes import free_address

TOKEN = {"FEDLOOM_TOKEN": "a secret for the lab"}
#: On eth0, only the masters' own ports are open.
FIREWALL = """table ip wall {
    chain in { type filter hook input priority 0; iifname eth0 tcp dport != { 5000, 5001 } drop; }
}"""


def test_femnist_on_three_hosts_ends_as_it_does_on_one(lab, cli, real_data, tmp_path):
    job, data, run = ROOT / "examples" / "femnist.yaml", f"task.data={real_data / 'femnist'}", tmp_path / "run"
    common = (job, data, "cluster.device=cpu")
    local = cli.start("run", *common, "out=local")
    master = cli.start("master", *common, "out=run", "--listen", "0.0.0.0:5000", prefix=lab.on("node1"), env=TOKEN)
    for host in ("node2", "node3"):
        cli.start("worker", *common, "out=run", "--master", "node1:5000", prefix=lab.on(host, hide=[run]), env=TOKEN)
    for process, folder in ((local, tmp_path / "local"), (master, run)):
        for done in range(0, 100, 10):  # step by step, since a busy machine is not a hang
            process.until(lambda folder=folder, done=done: len(lines(folder)) > done)
        process.wait()
    assert bits(run) == bits(tmp_path / "local")
    assert lines(run)[-1]["round"] == 100 and lines(run)[-1]["test"]["accuracy"] >= 0.90


def test_links_take_the_right_interface_or_say_why_they_cannot(lab, cli, train, tmp_path):
    job, fast = write_job(tmp_path, PLAIN, cluster={"workers": 2, "heartbeat_timeout": 5}), "10.88.0.254"

    def start(host, *arguments, **variables):
        return cli.start(arguments[0], job, *arguments[1:], prefix=lab.on(host), env=TOKEN | variables)

    chosen = start("head", "master", "--listen", ":5001", "out=chosen", "cluster.workers=1", GLOO_SOCKET_IFNAME="fast")
    master = start("head", "master", "--listen", ":5000")
    master.until("listening on")
    lab.hosts("run", "node1", "ip", "link", "add", "fast", "type", "veth", "peer", "name", "fast", "netns", master.pid)
    for host, address in (("head", fast), ("node1", "10.88.0.1")):
        lab.hosts("run", host, "sh", "-c", f"ip address add {address}/24 dev fast && ip link set fast up")
    lab.hosts("run", "head", "nft", FIREWALL)

    walled = start("node2", "worker", "--master", "head:5000")
    start("node1", "worker", "--master", "head:5001", GLOO_SOCKET_IFNAME="fast")
    start("node1", "worker", "--master", f"{fast}:5000")
    complaint = "between the master at 10.77.0.254 and the worker at 10.77.0.2 could not open"
    assert complaint in walled.wait(2) and "Set cluster.transport: grpc" in walled.output
    start("head", "worker", "--master", "localhost:5000")  # gRPC takes its IPv6 address
    assert complaint in master.wait()
    chosen.wait()
    assert bits(tmp_path / "run") == bits(tmp_path / "chosen") == bits(train(PLAIN).out)


@pytest.fixture
def proxy():
    """An HTTP proxy for one target on loopback. It lists the requests that it got."""

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            server.requests.append(self.rfile.readline().decode())
            while header := self.rfile.readline().strip():
                server.headers.append(header.decode())
            with socket.create_connection(split_address(server.target)) as far, contextlib.suppress(ConnectionError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                ends = {self.connection: far, far: self.connection}
                while data := (ready := select.select(ends, [], [])[0][0]).recv(1 << 16):
                    ends[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads, server.requests, server.target = True, [], free_address()
        server.headers = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("asked", [False, True])
def test_a_proxy_is_used_when_the_job_asks_whatever_the_environment_says(cli, proxy, tmp_path, asked):
    address = f"127.0.0.1:{proxy.server_address[1]}"
    variables = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), f"http://{address}")
    variables["no_proxy"] = "127.0.0.1" if asked else None
    job = write_job(tmp_path, PLAIN, cluster={"workers": 1, "transport": "grpc", "proxy": address if asked else None})
    master = cli.start("master", job, "--listen", proxy.target, env=variables)
    master.until("listening on")
    cli("worker", job, "--master", proxy.target, env=variables)
    master.wait()
    assert {request.split()[1] for request in proxy.requests} == ({proxy.target} if asked else set())


def test_a_refused_certificate_is_named_behind_a_proxy(proxy, tmp_path, monkeypatch):
    monkeypatch.delenv("no_grpc_proxy", raising=False)
    make_certs(tmp_path, [])
    files = {"ca": tmp_path / "ca.pem", "cert": tmp_path / "master.pem", "key": tmp_path / "master.key"}
    service = Service(proxy.target, ClusterSettings(tls=files), Gate(""))
    service.start(pytest.fail, dict)
    cluster = ClusterSettings(tls={"ca": files["ca"]}, proxy=f"me:secret@127.0.0.1:{proxy.server_address[1]}")
    try:
        with pytest.raises(InputError, match="it asks for a certificate"):
            check_tls(proxy.target, cluster)
    finally:
        service.stop()
    assert len(proxy.requests) >= 2 and "no_grpc_proxy" not in os.environ


def test_a_proxys_password_may_come_from_a_file(proxy, tmp_path, monkeypatch):
    (tmp_path / "password").write_text("a:b/c#d%41 e\n")
    monkeypatch.setenv("FEDLOOM_PROXY_PASSWORD_FILE", str(tmp_path / "password"))
    cluster = ClusterSettings(proxy=f"me@127.0.0.1:{proxy.server_address[1]}")
    service = Service(proxy.target, ClusterSettings(), Gate(""))
    service.start(pytest.fail, dict)
    try:
        with open_grpc(proxy.target, cluster) as channel:
            channel.unary_unary("/fedloom.Master/Status")(b"", timeout=60)
        check_tls(proxy.target, cluster)
    finally:
        service.stop()
    proofs = [header.split()[-1] for header in proxy.headers if header.startswith("Proxy-Authorization")]
    assert len(proofs) >= 2 and {base64.b64decode(proof) for proof in proofs} == {b"me:a:b/c#d%41 e"}
    monkeypatch.setenv("FEDLOOM_PROXY_PASSWORD", "p@ss")
    with pytest.raises(InputError, match="has an @"):
        open_grpc(proxy.target, cluster)


@pytest.mark.parametrize("text", ["https://127.0.0.1:1", "socks5://127.0.0.1:1", "127.0.0.1:port", "http://"])
def test_a_proxy_that_grpc_would_pass_over_is_refused(text):
    with pytest.raises(InputError, match="must be a plain HTTP proxy"):
        open_grpc("127.0.0.1:1", ClusterSettings(proxy=text))


def test_names_are_resolved_by_the_system(cli):
    """The C library takes 127.1 for 127.0.0.1, and c-ares does not."""
    service = Service("127.0.0.1:0", ClusterSettings(), Gate(""))
    service.start(pytest.fail, lambda: {"asked": True})
    try:
        arguments = ("status", "--json", "--master", f"127.1:{service.port}")
        assert "asked" in cli(*arguments, cold=True, env={"GRPC_DNS_RESOLVER": None})
    finally:
        service.stop()


def test_of_a_masters_addresses_the_first_that_answers_is_taken():
    with socket.create_server(("127.0.0.2", 0)) as server:
        port = server.getsockname()[1]
        assert first_reachable(["127.0.0.3", "127.0.0.2"], port) == f"127.0.0.2:{port}"
    assert first_reachable(["127.0.0.3", "127.0.0.2"], port) == f"127.0.0.3:{port}"
    assert interface_addresses()["lo"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("master", "worker", "chosen"),
    [
        ("a", "b", ("nccl", "")),
        ("a", "a", ("gloo", "a worker shares the master's GPU")),
        ("a", "", ("gloo", "a worker has no GPU")),
        ("", "b", ("gloo", "the master has no GPU")),
    ],
)
def test_nccl_needs_two_different_gpus(master, worker, chosen):
    assert choose_transport("nccl", master, worker) == chosen


def test_the_fallback_from_nccl_is_said_once(cli, tmp_path):
    output = cli("run", write_job(tmp_path, PLAIN, cluster={"workers": 2, "transport": "nccl"}))
    assert output.count("using gloo in place of nccl, since the master has no GPU") == 1
