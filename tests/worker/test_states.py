"""Clients' state at the site."""

import contextlib
import shutil
import socket
import threading

import pytest
import torch
from safetensors.torch import load_file

import fedloom
from fedloom.launch.evaluate import evaluate
from fedloom.launch.export import export
from support.faults import Rig
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, write_job
from support.processes import free_address

PERSONAL = merged(FRAGILE, {"task": {"clients": 6}, "clients_per_round": 4, "rounds": 6, "checkpoint": {"every": 2}})
METHODS = {
    "fedper": {"client": {"local": "5.*", "state": "keep"}},
    "fedbn": {"client": {"local": "1.*", "steps": 2}, "eval": {"finetune": {"steps": 1}}},
    "ditto": {"algorithm": "ditto"},
    "feddyn": {"algorithm": "feddyn", "client": {"state_at": "site"}},
}


@pytest.mark.parametrize("method", METHODS)
def test_any_kill_of_either_side_changes_no_bit(cli, train, method):
    rig = Rig(cli, merged(PERSONAL, METHODS[method]), cluster={"workers": 3, "group_size": 2})
    rig.plan("SIGKILL", "training", round=1)
    rig.plan("SIGKILL", "uploading", round=2)
    rig.plan("SIGKILL", "evaluating", round=2)
    rig.plan("SIGKILL", "committing", round=4)
    rig.plan("SIGKILL", "summing", round=6)
    for code in (-9, -9, 0):
        rig.run().wait(code)
    assert len(rig.hits()) == (4 if method == "fedbn" else 5)  # its upload is one piece, with no middle
    rig.assert_undisturbed(train)


@contextlib.contextmanager
def wiretap(target):
    """An address that leads to `target`, and a list of all that has passed in each direction."""
    streams = []

    def copy(source, sink):
        streams.append(seen := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                seen += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                one = server.accept()[0]
                other = socket.create_connection(("127.0.0.1", int(target.rpartition(":")[2])))
                for pair in ((one, other), (other, one)):
                    threading.Thread(target=copy, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}", streams
        server.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("state_at", ["site", "master"])
def test_no_byte_of_a_local_tensor_reaches_the_master(cli, tmp_path, state_at):
    """With state at the master, the same search must find them."""
    job = write_job(tmp_path, merged(PERSONAL, {"client": {"local": "5.*", "state": "keep", "state_at": state_at}}))
    master = cli.start("master", job, "--listen", address := free_address(), "cluster={workers: 1, transport: grpc}")
    master.until("listening")
    with wiretap(address) as (tapped, streams):
        cli("worker", job, "--master", tapped, "cluster.site_dir=hospital")
        master.wait(0)
    home = tmp_path / "hospital" if state_at == "site" else tmp_path / "run" / "checkpoints" / "clients"
    states = [load_file(path) for path in home.rglob("*.safetensors")]
    secrets = {
        state[name].numpy().tobytes()[:12]
        for state in states
        for name in state
        if "5.weight" in name and state[name].ndim
    }
    files = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert len(secrets) > 20
    for haystack in (streams, files):
        assert any(secret in hay for secret in secrets for hay in haystack) == (state_at == "master")


def test_kept_state_costs_no_bytes_and_bounded_disk(train):
    job = merged(
        PLAIN, {"rounds": 20, "client": {"optimizer": {"name": "adam"}}, "checkpoint": {"every": 1, "keep": 2}}
    )
    plain, site, master = (
        train(job, client=keys) for keys in ({}, *({"state": "keep", "state_at": at} for at in ("site", "master")))
    )
    moved = [[(line["bytes_up"], line["bytes_down"]) for line in run.history] for run in (plain, site, master)]
    assert moved[0] == moved[1] != moved[2] and bits(site.out) == bits(master.out) != bits(plain.out)
    assert [len(list(home.iterdir())) for home in site.out.glob("site/*/*/*/*")] == [5] * 4
    fedloom.run(
        merged(job, {"rounds": 1, "out": site.out, "client": {"state": "keep", "state_at": "site"}}), overwrite=True
    )
    assert len(list(site.out.glob("site/**/*.safetensors"))) == 4


@pytest.mark.parametrize("harm", ["missing", "damaged"])
def test_a_lost_or_damaged_folder_is_never_a_fresh_start(train, tmp_path, harm):
    job = merged(
        PLAIN, {"client": {"local": "2.*"}, "cluster": {"site_dir": tmp_path / "site"}, "round": {"on_error": "skip"}}
    )
    out = train(job).out
    backup = shutil.copytree(tmp_path / "site", tmp_path / "backup")
    for path in (tmp_path / "site").rglob("2-*"):
        path.unlink() if harm == "missing" else path.write_bytes(path.read_bytes()[:-1] + b"x")
    message = f"the state of the client 'c00' after round 2 is {harm}.*cluster.site_dir.*--overwrite"
    with pytest.raises(fedloom.InputError, match=message):
        export(out, tmp_path / "none", False, "c00")
    export(out, tmp_path / "own", False, "c00", backup)
    with pytest.raises(fedloom.InputError, match=message):
        train(job, rounds=3, out=out)
    assert bits(train(job, rounds=3, out=out, cluster={"site_dir": backup}).out) == bits(train(job, rounds=3).out)


def test_a_damaged_receipt_of_an_old_round_costs_no_bit_and_no_file(train):
    job = merged(PLAIN, {"client": {"local": "2.*"}, "checkpoint": {"every": 2, "keep": 3}})
    out = train(job, rounds=4).out
    receipt = min(out.glob("checkpoints/clients/*/*/2-*"))
    receipt.write_bytes(receipt.read_bytes()[:-9])
    [state] = out.glob(f"site/*/*/*/{receipt.parent.name}/2-*")
    assert bits(train(job, rounds=5, out=out).out) == bits(train(job, rounds=5).out)
    assert state.exists()


def test_corrections_start_again_when_a_site_takes_its_state_away(cli):
    silos = {"task": {"clients": 2, "first": "{worker}"}, "clients_per_round": 1.0, "client": {"state_at": "site"}}
    rig = Rig(cli, **silos, rounds=2)
    rig.run().wait(0)
    cli("retire", rig.out, "c03")
    rig.run("rounds=4").wait(0)
    assert [line["clients"] for line in lines(rig.out)] == [0, 4, 4, 2, 2]
    stored = [load_file(path)["algorithm/variate"] for path in rig.out.glob("site/**/4-*")]
    total = load_file(rig.out / "checkpoints" / "round-000004" / "state.safetensors")["state/variates"]
    torch.testing.assert_close(total, sum(stored))


def test_a_new_run_in_the_place_of_a_moved_one_leaves_its_state_alone(train, tmp_path):
    job = merged(
        PLAIN, {"client": {"local": "2.*"}, "cluster": {"site_dir": tmp_path / "site"}, "out": tmp_path / "run"}
    )
    moved = train(job).out.rename(tmp_path / "moved")
    train(job, seed=1, rounds=4)
    export(moved, tmp_path / "own", False, "c00")
    assert len(list((tmp_path / "site").glob("*/*"))) == 2


def test_the_best_model_of_a_killed_run_has_its_own_rounds_local_tensors(cli, caplog):
    job = merged(PERSONAL, METHODS["fedper"])
    changes = {"eval": {"every": 1}, "checkpoint": {"every": 3}, "stop": {"metric": "round_number", "mode": "max"}}
    rig = Rig(cli, job, **changes, cluster={"workers": 0})
    rig.plan("SIGKILL", "posting", round=6)
    rig.run(f"algorithm={__file__}:Numbering").wait(-9)
    copy = shutil.copy(rig.out / "best.safetensors", rig.out / "copy.safetensors")
    scored = evaluate(copy, [f"task.name={job['task']['name']}"])
    assert scored["personal"] == pytest.approx(lines(rig.out)[5]["personal"]) and "these figures" not in caplog.text
    evaluate(copy, [f"task.name={job['task']['name']}", "task.clients=2"])
    assert "for the 2 clients that the task has here ('c00', 'c01'), but the run had 6" in caplog.text


class Numbering(fedloom.Algorithm):
    def update(self, server, updates):
        super().update(server, updates)
        server.log["round_number"] = server.round


def test_a_worker_refuses_to_send_what_its_own_job_keeps(cli, tmp_path):
    job, address = write_job(tmp_path, PLAIN, algorithm="scaffold", cluster={"workers": 1}), free_address()
    master = cli.start("master", job, "--listen", address)
    for client, words in (
        ({"local": "2.*"}, "would have it uploaded"),
        ({"state_at": "site"}, "the master's does not"),
    ):
        assert words in cli(
            "worker", write_job(tmp_path, PLAIN, "own.yaml", client=client), "--master", address, code=2
        )
    assert "cluster.site_dir is not used" in cli("worker", job, "--master", address, "cluster.site_dir=here")
    master.wait(0)
