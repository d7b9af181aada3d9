"""Who gets past a federation's gate, with a real master and the test as its sites."""

import json
import shutil
import stat
from contextlib import suppress
from datetime import timedelta

import grpc
import pytest

from fedloom.config.job import ClusterSettings
from fedloom.config.run import Tls
from fedloom.errors import FedloomError, InputError
from fedloom.federation import calls, identity
from fedloom.federation.calls import FetchRequest, Poll, Rejected, Software
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.gate import FederationGate
from fedloom.federation.offer import id_of
from fedloom.federation.site import SiteFolder
from fedloom.master.gate import Gate
from fedloom.master.service import Service
from fedloom.protos import control_pb2 as pb
from fedloom.protos.control_pb2_grpc import MasterStub
from fedloom.system import keys
from fedloom.transport.access import HEALTH_CHECK
from fedloom.transport.channel import PROTOCOL, Disconnected, Ending
from fedloom.transport.control import DialedChannel, open_grpc
from support.federation import TABLE, Consortium, audit
from support.jobs import write_job


def test_only_members_get_in_and_each_only_as_itself(consortium, cli, tmp_path):
    federation, address = consortium.federation, consortium.address
    va, removed, expired, lost = (consortium.site(name) for name in ("va", "removed", "expired", "lost"))
    federation.remove("removed")
    federation.remove("lost")
    found = consortium.site("lost", folder="found")  # a new key takes the name
    federation.add(expired.folder / "request.pem", tmp_path / "old", life=timedelta(hours=-1))
    with pytest.raises(InputError, match="expired on"):
        expired.join(tmp_path / "old")
    stranger = Consortium(tmp_path / "other").site("va")
    shutil.copy(va.tls.ca, stranger.tls.ca)
    master = cli.start("master", write_job(tmp_path, TABLE), "--federation", "fed")
    master.until("listening")

    def poll(site, **saying):
        return calls.poll(address, ClusterSettings(tls=site.tls), Poll(**saying))

    def refusal(site, offer, *messages):
        channel = DialedChannel(address, ClusterSettings(tls=site.tls), "")
        with suppress(Disconnected):  # the refusal may come first, and only reading tells the reason
            for message in (pb.Message(hello=pb.Hello(protocol=PROTOCOL, name="va", offer=offer)), *messages):
                channel.send(message)
        with pytest.raises(Disconnected) as end:
            while True:
                channel.receive()
        channel.close()
        return end.value.text if end.value.ending is Ending.REFUSED else None

    job = id_of(poll(va).offer.encode())
    assert poll(found, job=job).offer is None
    for site, reason in ((removed, "has been removed"), (lost, "knows no site lost with"), (expired, "expired on")):
        with pytest.raises(Rejected, match=reason):
            poll(site)
        assert reason in refusal(site, job)
    expired.tls.cert.write_text(json.loads((tmp_path / "old").read_text())["certificate"])
    for site in (stranger, expired):  # neither gets through the handshake
        with pytest.raises(FedloomError, match="no answer"):
            poll(site)
    consortium.invite(expired)
    assert poll(expired).offer

    as_va = pb.Message(client_ids=pb.ClientIds(ids=["va/heart"]))
    assert "does not begin with lost/" in refusal(found, job, as_va)
    assert "another job" in refusal(va, "0" * 32)
    assert "refused worker lost" in master.output
    with pytest.raises(Rejected, match="not its own"):
        list(
            calls.fetch(address, ClusterSettings(tls=found.tls), FetchRequest(job=job, part="state", client="va/heart"))
        )
    with open_grpc(address, ClusterSettings(tls=va.tls)) as channel, pytest.raises(grpc.RpcError, match="status RUN"):
        MasterStub(channel).Status(pb.StatusRequest())

    for protocol, side in ((PROTOCOL - 1, "the site"), (PROTOCOL + 1, "the master")):
        version = Software(protocol=protocol, release="9.9")
        assert calls.mismatch("va", version, poll(va, version=version).version).endswith(f"Upgrade {side}.")
        master.until(f"Upgrade {side}.")

    def reasons():
        return " ".join(line["reason"] for line in audit(tmp_path / "fed", "refused"))

    master.until(lambda: "TLS handshake" in reasons())
    assert all(words in reasons() for words in ("removed has been removed", "knows no site", "expired on", "lost/"))


def answers(address, tls):
    with open_grpc(address, ClusterSettings(tls=tls)) as channel:
        try:
            return channel.unary_unary(HEALTH_CHECK)(b"", timeout=30) is not None
        except grpc.RpcError:
            return False


def test_a_site_cannot_pose_as_the_master(tmp_path):
    federation = Federation.create(tmp_path / "fed", "localhost:1")
    site = SiteFolder.create(tmp_path / "site", "localhost")
    federation.add(site.folder / "request.pem", tmp_path / "invite")
    site.join(tmp_path / "invite")
    for gate, tls, trusted in ((Gate(""), site.tls, False), (FederationGate(federation), None, True)):
        service = Service("127.0.0.1:0", ClusterSettings(tls=tls), gate)
        service.start(lambda _: None, dict)
        try:
            assert answers(service.address, Tls(**dict(site.tls) | {"server_name": "localhost"})) == trusted
        finally:
            service.stop()


def test_a_master_renews_its_own_certificate(consortium, monkeypatch):
    site, then = consortium.site("va"), identity.now() - 2 * identity.MASTER_LIFE
    monkeypatch.setattr(identity, "now", lambda: then)
    service = Service(consortium.address, ClusterSettings(), FederationGate(consortium.federation))
    service.start(lambda _: None, dict)
    try:
        assert not answers(service.address, site.tls)
        monkeypatch.undo()
        assert answers(service.address, site.tls)
    finally:
        service.stop()


def test_keys_stay_home_and_both_sides_print_the_same_fingerprints(cli, tmp_path):
    made = cli("federation", "init", "fed", "--address", "head:50051") + cli("site", "init", "va", "--name", "va")
    added = cli("federation", "add", "fed", "va/request.pem", "--out", "va.invite")
    joined, listed = cli("site", "join", "va", "va.invite"), cli("federation", "list", "fed")
    first, *others = ({word for word in text.split() if "sha256:" in word} for text in (made, added, joined, listed))
    assert len(first) == 2 and others == 3 * [first]
    keys = [path for path in tmp_path.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert {path.name: stat.S_IMODE(path.stat().st_mode) for path in keys} == {
        "authority.key": 0o600,
        "site.key": 0o600,
    }


def test_mistakes_with_requests_and_invitations(consortium, tmp_path):
    federation, va, invite = consortium.federation, consortium.site("va"), tmp_path / "invite"
    twin, other = SiteFolder.create(tmp_path / "twin", "VA"), Consortium(tmp_path / "other")
    other.federation.add(va.folder / "request.pem", tmp_path / "foreign")
    (tmp_path / "changed.pem").write_bytes(identity.make_request("../va", keys.new_key()))
    (twin.folder / "site.yaml").write_text("policy: {min_example: 3}")
    before = va.tls.cert.read_bytes(), federation.members()
    mistakes = {
        "already has this name": lambda: federation.add(twin.folder / "request.pem", invite),
        "not a site's request": lambda: federation.add(va.tls.cert, invite),
        "cannot name a site": lambda: federation.add(tmp_path / "changed.pem", invite),
        "is no invitation. Choose": lambda: federation.add(va.folder / "request.pem", va.tls.key),
        "Did you mean 'va'": lambda: federation.remove("vaa"),
        "for another site or key": lambda: twin.join(invite),
        "is no invitation": lambda: va.join(va.tls.cert),
        "another federation": lambda: va.join(tmp_path / "foreign"),
        "has joined no federation": lambda: twin.address,
        "Did you mean 'min_examples'": twin.settings,
        "exists, and may be in use": lambda: SiteFolder.create(va.folder, "va"),
        "no site could dial": lambda: Federation.create(tmp_path / "new", "0.0.0.0:5000"),
        "not a federation's folder": lambda: Federation(va.folder),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(InputError, match=words):
            mistake()
    assert (va.tls.cert.read_bytes(), federation.members()) == before
