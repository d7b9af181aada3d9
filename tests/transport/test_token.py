"""The keys that follow from the token, and what a server without it gets from a worker."""

import contextlib
import hashlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.launch.certs import make_certs
from fedloom.master.gate import Gate
from fedloom.master.service import Service
from fedloom.protos import control_pb2 as pb
from fedloom.transport import control, token_keys
from fedloom.transport.access import token_from_environment
from fedloom.transport.channel import Disconnected, Faulty
from fedloom.transport.control import DialedChannel

SECRET = "correct-horse-battery-staple"
HELLO = pb.Message(hello=pb.Hello(name="a hospital"))
WELCOME = pb.Message(welcome=pb.Welcome(run="a run"))


def test_a_token_that_a_person_may_have_chosen_passes_through_scrypt():
    for token in (SECRET, "a" * 64):
        slow = hashlib.scrypt(token.encode(), salt=b"fedloom token", n=2**15, r=8, p=3, dklen=28, maxmem=64 << 20)
        assert token_keys.strengthened(token) == f"fedloom-{slow.hex()}"


def test_a_token_that_fedloom_has_made_or_strengthened_needs_no_slow_hash(monkeypatch):
    strong = token_keys.strengthened(SECRET)
    monkeypatch.setattr(token_keys, "Scrypt", None)
    assert token_keys.derive(strong, "a key") == token_keys.derive(SECRET, "a key")
    assert token_keys.derive(token_keys.new_token(), "a key") != token_keys.derive(token_keys.new_token(), "a key")


def test_a_short_token_is_refused_from_the_variable_and_from_a_file(monkeypatch, tmp_path):
    file = tmp_path / "token"
    monkeypatch.setenv("FEDLOOM_TOKEN_FILE", str(file))
    monkeypatch.setenv("FEDLOOM_TOKEN", "v" * 16)
    assert token_from_environment() == "v" * 16
    monkeypatch.setenv("FEDLOOM_TOKEN", "v" * 15 + "  ")
    with pytest.raises(InputError, match=r"FEDLOOM_TOKEN has 15 characters.*openssl rand"):
        token_from_environment()
    monkeypatch.delenv("FEDLOOM_TOKEN")
    with pytest.raises(InputError, match="cannot read FEDLOOM_TOKEN_FILE"):
        token_from_environment()
    file.write_text("\n")
    with pytest.raises(InputError, match="has 0 characters"):
        token_from_environment()
    file.write_text(SECRET + "\n")
    assert token_from_environment() == SECRET


@contextlib.contextmanager
def impostor(credentials):
    """A server that welcomes anyone. Gives its address, and the metadata and frames that it has got."""
    heard = []

    def join(requests, context):
        heard.extend(value for _, value in context.invocation_metadata())
        heard.append(next(requests))
        yield WELCOME.SerializeToString()

    server = grpc.server(ThreadPoolExecutor(2))
    calls = {"Join": grpc.stream_stream_rpc_method_handler(join)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("fedloom.Master", calls)])
    port = (
        server.add_secure_port("127.0.0.1:0", credentials) if credentials else server.add_insecure_port("127.0.0.1:0")
    )
    server.start()
    try:
        yield f"127.0.0.1:{port}", heard
    finally:
        server.stop(0).wait()


def greet(address, token=SECRET, **cluster):
    """As a worker begins."""
    channel = DialedChannel(address, ClusterSettings(**cluster), token)
    try:
        with contextlib.suppress(Disconnected):
            channel.send(HELLO)
        return channel.receive()
    except Disconnected as failure:
        channel.check_setup(failure)
        raise
    finally:
        channel.close()


@pytest.fixture
def certs(tmp_path):
    make_certs(tmp_path, [])
    return {"ca": tmp_path / "ca.pem", "cert": tmp_path / "master.pem", "key": tmp_path / "master.key"}


def showing(certs):
    return grpc.ssl_server_credentials([(certs["key"].read_bytes(), certs["cert"].read_bytes())])


@pytest.mark.parametrize(
    ("kind", "cause"), [("plain", "it has no token"), ("own TLS", "it uses TLS"), ("other token", "the token is wrong")]
)
def test_a_server_that_has_the_masters_port_gets_no_call(certs, kind, cause):
    other = grpc.ssl_server_credentials([token_keys.master_pems(token_keys.new_token())])
    with impostor({"plain": None, "own TLS": showing(certs), "other token": other}[kind]) as (address, heard):
        with pytest.raises(InputError, match=cause):
            greet(address)
        assert heard == []


def test_a_bare_socket_gets_neither_the_token_nor_its_proof():
    heard = []

    def listen():
        with contextlib.suppress(OSError):
            while True:
                with server.accept()[0] as connection:
                    heard.append(connection.recv(1 << 16))

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=listen, daemon=True).start()
        with pytest.raises(Disconnected):
            greet(f"127.0.0.1:{server.getsockname()[1]}")
        server.shutdown(socket.SHUT_RDWR)
    assert heard and all(data.startswith(b"\x16\x03") for data in heard)  # the first record of a TLS handshake
    for secret in (SECRET.encode(), token_keys.derive(SECRET, "proof of a worker")):
        assert secret not in b"".join(heard)


def test_with_certificates_of_ones_own_the_master_must_hold_the_token_too(certs):
    with impostor(showing(certs)) as (address, heard), pytest.raises(Faulty, match="lacks this worker's token"):
        greet(address, tls=certs)
    assert heard and SECRET not in repr(heard)

    service = Service("127.0.0.1:0", ClusterSettings(tls=certs), Gate(SECRET))
    service.start(lambda channel: channel.send(WELCOME), dict)
    try:
        assert greet(service.address, tls=certs) == WELCOME
        with pytest.raises(Disconnected, match="the token is wrong"):
            greet(service.address, token_keys.new_token(), tls=certs)
    finally:
        service.stop()


def test_a_worker_with_certificates_is_told_that_the_master_has_none(certs):
    with impostor(grpc.ssl_server_credentials([token_keys.master_pems(SECRET)])) as (address, heard):
        with pytest.raises(InputError, match=r"Remove cluster\.tls here"):
            greet(address, tls=certs)
        assert heard == []


def test_a_worker_without_a_token_dials_only_its_own_host(monkeypatch):
    with impostor(None) as (address, _):
        assert greet(address, token="") == WELCOME
        monkeypatch.setattr(control, "is_loopback", lambda host: False)
        with pytest.raises(InputError, match="it needs a token"):
            greet(address, token="")
