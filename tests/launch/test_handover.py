"""The token of a torchrun, whose store anyone can read."""

import json
import os
import stat
import threading
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from fedloom.errors import InputError
from fedloom.launch import handover, ranks
from fedloom.launch.torchrun import TorchrunWorld
from fedloom.transport.token_keys import new_token
from support.jobs import PLAIN, write_job
from support.processes import wait_until

TOKEN = new_token()


@pytest.fixture
def store():
    return TCPStore("127.0.0.1", 0, is_master=True)


def variables(store, rank, nodes):
    place = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2 // nodes, "MASTER_PORT": store.port}
    fixed = {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    return fixed | {key: str(value) for key, value in place.items()}


@pytest.fixture
def world(store, monkeypatch):
    monkeypatch.setattr("fedloom.launch.torchrun._stores", {})
    monkeypatch.delenv("FEDLOOM_TOKEN", raising=False)

    def make(rank, nodes):
        for key, value in variables(store, rank, nodes).items():
            monkeypatch.setenv(key, value)
        return TorchrunWorld()

    return make


def contents(store):
    return b" ".join(store.get(key) for key in store.list_keys())


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_ranks_join_and_nothing_in_the_store_lets_a_reader_in(cli, store, tmp_path, nodes):
    job = write_job(tmp_path, PLAIN)
    master = cli.start("run", job, env=variables(store, 0, nodes))
    master.until("listening on")
    note = json.loads(store.get("fedloom/master"))
    asking = ("status", "--master", f"127.0.0.1:{note['port']}")
    assert "the token is wrong" in cli(*asking, env={"FEDLOOM_TOKEN": note["token"]}, code=2)
    cli("run", job, env=variables(store, 1, nodes))
    master.wait()
    assert b"fedloom-" not in contents(store) and not Path(note["token"]).exists()


def test_on_one_host_the_token_is_in_a_file_that_only_its_user_can_read(world, store, tmp_path, monkeypatch):
    master, worker = world(0, nodes=1), world(1, nodes=1)
    with master.offer_token(TOKEN, lambda: True) as offer:
        assert stat.S_IMODE(os.stat(offer).st_mode) == 0o600
        assert worker.fetch_token(offer) == TOKEN and store.list_keys() == []
        known = tmp_path / "job.yaml"
        known.write_text("what a stranger knows")
        (tmp_path / "fedloom-token-link").symlink_to(known)
        assert worker.fetch_token(str(known)) is None
        assert worker.fetch_token(str(tmp_path / "fedloom-token-link")) is None
        with monkeypatch.context() as patch:
            patch.setattr(handover.os, "getuid", lambda: os.geteuid() + 1)
            assert worker.fetch_token(offer) is None
    assert worker.fetch_token(offer) is None


def test_across_hosts_the_master_answers_only_while_a_worker_is_missing(world, store, monkeypatch):
    monkeypatch.setattr(handover, "_POLL_SECONDS", 0.001)
    master, worker, stranger = world(0, nodes=2), world(1, nodes=2), world(1, nodes=2)
    missing, looks = threading.Event(), []

    def is_wanted():
        looks.append(missing.is_set())
        return looks[-1]

    missing.set()
    store.set("fedloom/request-1", "no key")
    with master.offer_token(TOKEN, is_wanted) as offer:
        assert wait_until(lambda: worker.fetch_token(offer)) == TOKEN
        assert TOKEN.encode() not in contents(store) and TOKEN.encode().hex().encode() not in contents(store)
        missing.clear()
        wait_until(lambda: not looks[-1])
        assert stranger.fetch_token(offer) is None
        seen = len(looks)
        wait_until(lambda: len(looks) > seen + 2)
        assert stranger.fetch_token(offer) is None
    later = new_token()
    with master.offer_token(later, lambda: True) as offer:  # as after the master's restart
        assert wait_until(lambda: worker.fetch_token(offer)) == later


def test_a_note_cannot_take_a_ranks_token_away(world, store, monkeypatch):
    worker = world(1, nodes=1)
    store.set("fedloom/master", json.dumps({"hosts": ["127.0.0.1"], "port": 1, "token": ""}))
    with pytest.raises(InputError, match="Set it on every node, or on none"):
        ranks._locate(worker, 60)
    monkeypatch.setenv("FEDLOOM_TOKEN", TOKEN)
    with worker.offer_token(new_token(), lambda: True) as offer:
        store.set("fedloom/master", json.dumps({"hosts": ["127.0.0.1"], "port": 1, "token": offer}))
        assert ranks._locate(worker, 60) == ("127.0.0.1:1", TOKEN)


def test_a_ranks_error_is_not_left_in_the_store(cli, store, tmp_path):
    said = cli("run", write_job(tmp_path, PLAIN), "cluster.device=cuda:99", env=variables(store, 1, 1), code=2)
    assert "cuda:99" in said
    assert b"cannot start" in contents(store) and b"cuda:99" not in contents(store)
