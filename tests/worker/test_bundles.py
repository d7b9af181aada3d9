"""Small states that travel together, and a stack's deltas as rows, against the same one by one."""

import math
from collections import Counter

import pytest
import torch
from safetensors.torch import save

import fedloom
from fedloom.master.session import MasterSession
from fedloom.master.store import client_states
from fedloom.master.store.best import BestModel
from fedloom.plan import Plan
from fedloom.system import state_journal
from fedloom.worker import bundles
from fedloom.worker.states import SiteStates
from support.faults import TROUBLED, Rig
from support.jobs import PLAIN, bits, merged, results, weights

JOB = merged(PLAIN, {"task": {"sizes": [8] * 22 + [0, 5]}, "client": {"batch_size": 4}, "eval": {"every": 0}})
#: In later rounds, a group has clients with a state and clients without.
SOME = JOB | {"clients_per_round": 16, "rounds": 4}
STATEFUL = {
    "scaffold": {"algorithm": "scaffold"},
    "at_site": {"client": {"local": "2.*", "steps": 3}},
    "adam": {"client": {"optimizer": "adam", "state": "keep"}},
}


def one_by_one(monkeypatch):
    monkeypatch.setattr(MasterSession, "_send_bundle", lambda *_: False)
    monkeypatch.setattr(bundles.StateBundles, "add", lambda *_: False)


@pytest.mark.parametrize("name", STATEFUL)
def test_bundles_change_no_bit_and_no_count_of_bytes(train, monkeypatch, name):
    job = merged(SOME, STATEFUL[name])
    sizes = []
    receive = bundles.StateBundles._receive

    def noting(self, entries, *others):
        sizes.append(len(entries))
        return receive(self, entries, *others)

    monkeypatch.setattr(bundles.StateBundles, "_receive", noting)
    bundled, half = train(job), train(job, rounds=2)
    assert set(sizes) == {8}
    one_by_one(monkeypatch)
    single = train(job)
    assert bits(bundled.out) == bits(single.out) == bits(train(job, out=half.out).out)
    assert results(bundled.out) == results(single.out)


def test_a_bundle_that_is_full_leaves_early(train, monkeypatch):
    job = merged(SOME, STATEFUL["scaffold"])
    whole = train(job)
    for module in ("worker.bundles", "master.store.client_states", "master.result_checks"):
        monkeypatch.setattr(f"fedloom.{module}.BUNDLE_BYTES", 1000)
    assert bits(train(job).out) == bits(whole.out)


def test_bundles_cross_a_link(train):
    job = merged(SOME, {"algorithm": "scaffold"})
    assert bits(train(job, cluster={"workers": 2}).out) == bits(train(job).out)


def test_a_site_drops_the_files_that_no_checkpoint_needs(train):
    out = train(merged(JOB, STATEFUL["at_site"]), rounds=5, checkpoint={"every": 100}).out
    rounds = Counter(path.name.partition("-")[0] for path in (out / "site").rglob("*.safetensors"))
    assert rounds["5"] == rounds["4"] == 23
    assert not rounds["2"]


def test_a_damaged_state_in_a_bundle_is_named(train):
    job = merged(JOB, STATEFUL["at_site"])
    out = train(job).out
    for path in (out / "site").rglob("2-*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(fedloom.InputError, match="after round 2 is damaged"):
        train(job, out=out, rounds=3)


def state_files(out):
    return {path.relative_to(out): path.read_bytes() for path in out.glob("checkpoints/clients/*/*/*")}


@pytest.mark.parametrize("room", [0, 15_000])
def test_a_master_with_no_room_to_hold_states_stores_the_same_files(train, monkeypatch, room):
    job = merged(SOME, STATEFUL["scaffold"]) | {"rounds": 6, "checkpoint": {"every": 3}}
    held = train(job)
    monkeypatch.setattr(client_states, "_HELD_BYTES", room)
    written = train(job)
    assert bits(held.out) == bits(written.out)
    assert state_files(held.out) == state_files(written.out) != {}


def test_a_held_state_is_written_only_for_a_checkpoint(train, monkeypatch):
    paths = []
    write = client_states.write_small
    monkeypatch.setattr(client_states, "write_small", lambda path, **rest: (paths.append(path), write(path, **rest)))
    train(JOB, algorithm="scaffold", rounds=5, checkpoint={"every": 3})
    assert Counter(path.rpartition("/")[2].partition("-")[0] for path in paths) == {"3": 23, "5": 23}


def test_the_journals_make_up_for_files_that_a_crash_of_the_host_has_lost(train, monkeypatch):
    job = merged(SOME, STATEFUL["at_site"])
    with monkeypatch.context() as crash:
        crash.setattr(SiteStates, "close", lambda _: None)
        out = train(job, rounds=2).out
    for index, path in enumerate(list((out / "site").rglob("*.safetensors"))):
        if index % 2:
            path.unlink()
        else:
            path.write_bytes(b"")
    (home,) = {path.parent for path in (out / "site").rglob("*.journal")}
    (home / "2-cut.journal").write_bytes(next(home.glob("2-*.journal")).read_bytes()[:-1])
    whole = bits(train(job).out)
    assert bits(train(job, fork=f"{out}@2").out) == whole
    assert bits(train(job, out=out).out) == whole
    assert [path.name for path in home.glob("*.journal")] == ["2-cut.journal"]


def test_kills_change_no_bit_while_states_are_held_and_in_journals(cli, train):
    job = merged(SOME, STATEFUL["at_site"]) | {"rounds": 6, "checkpoint": {"every": 3}}
    rig = Rig(cli, job, troubled=False, cluster={"workers": 2})
    task = f"task.name={TROUBLED}Plain"
    rig.plan("SIGKILL", "downloading", round=2)
    rig.plan("SIGKILL", "committing", round=5)
    rig.run(task).wait(-9)
    assert not list(rig.out.glob("checkpoints/clients/*/*/4-*"))
    rig.run(task).wait()
    assert len(rig.hits()) == 2
    rig.assert_undisturbed(train)


def test_the_states_of_the_best_round_are_on_disk_before_its_model(train, monkeypatch):
    found = []
    save_best = BestModel.save

    def noting(self, round, *rest):
        found.append(len(list(self.folder.parent.glob(f"clients/*/*/{round}-*"))))
        return save_best(self, round, *rest)

    monkeypatch.setattr(BestModel, "save", noting)
    train(merged(JOB, STATEFUL["at_site"]), rounds=3, stop={"metric": "train.loss"}, checkpoint={"every": 100})
    assert set(found) == {23}


def test_a_journal_goes_only_once_the_files_that_remain_are_flushed(tmp_path, monkeypatch):
    flushed = set()
    monkeypatch.setattr(state_journal, "sync", lambda path: flushed.add(str(path)))
    site = SiteStates(tmp_path, "run")
    content = save({"x": torch.ones(1)})
    site.write_several(1, {"once": content, "always": content})
    (first,) = tmp_path.rglob("*.journal")
    for round in range(2, state_journal.ROUNDS + 2):
        assert first.exists()
        site.drop(site.outdated("always", round, kept=()))
        site.write_several(round, {"always": content})
    (remaining,) = tmp_path.rglob("1-*.safetensors")
    assert not first.exists()
    assert {path for path in flushed if path.endswith(".safetensors")} == {str(remaining)}
    assert str(remaining.parent) in flushed
    assert len(list(tmp_path.rglob("*.journal"))) == state_journal.ROUNDS


def test_a_journal_that_a_crash_cut_short_goes_once_no_replica_can_be_writing_it(tmp_path):
    contents = {"a": save({"x": torch.ones(1)})}
    SiteStates(tmp_path, "run").write_several(1, contents)
    (journal,) = tmp_path.rglob("*.journal")
    journal.write_bytes(journal.read_bytes()[:-1])
    for round, stays in ((state_journal.ROUNDS, True), (state_journal.ROUNDS + 1, False)):
        SiteStates(tmp_path, "run").write_several(round, contents)
        assert journal.exists() == stays


def test_a_journal_restores_nothing_outside_its_folder(tmp_path):
    site = SiteStates(tmp_path, "run")
    content = save({"x": torch.ones(1)})
    site.write_several(1, {"a": content})
    (path,) = tmp_path.rglob("*.safetensors")
    stray = {f"../{path.name}": torch.frombuffer(bytearray(content), dtype=torch.uint8)}
    (path.parents[2] / "1-stray.journal").write_bytes(save(stray))
    SiteStates(tmp_path, "run").write_several(2, {"a": content})
    assert list(tmp_path.rglob(path.name)) == [path]


LIES = {
    "not finite": lambda client, state: (client, {name: tensor * math.nan for name, tensor in state.items()}),
    "not due": lambda client, state: (client if client < "c03" else f"stranger {client}", state),
    "no safetensors file": lambda client, state: (client, {"__metadata__": torch.zeros(1)}),
}


@pytest.mark.parametrize("said", LIES)
def test_the_master_checks_a_bundle(train, monkeypatch, caplog, said):
    add = bundles.StateBundles.add

    def lying(self, client, round, state):
        client, state = LIES[said](client, state)
        return add(self, client, round, state)

    monkeypatch.setattr(bundles.StateBundles, "add", lying)
    with pytest.raises(fedloom.FedloomError) as error:
        train(JOB, algorithm="scaffold")
    assert said in str(error.value) + caplog.text


@pytest.mark.parametrize("name", ["int8", "int4", {"name": "topk", "fraction": 0.3}])
def test_rows_are_rounded_as_each_would_be_alone(name):
    job = fedloom.config.job.Job(task="x", rounds=1, compression=name)
    (codec,) = Plan(job, fedloom.Algorithm(), None).transforms
    deltas = torch.randn(3, 701, generator=torch.Generator().manual_seed(0))
    deltas[1, :256] = 0
    alone = [codec.unpack(codec.pack(row, codec.seed_of(4, id)), 701) for row, id in zip(deltas, "abc", strict=True)]
    assert torch.equal(codec.round_trips(deltas, 4, "abc"), torch.stack(alone))


@pytest.mark.parametrize("changes", [{"compression": "int8"}, {"server": {"clip": 0.05}}])
def test_rows_give_the_plain_result(train, changes):
    job = merged(JOB, changes | {"rounds": 1})
    plain = train(job, client={"lockstep": False})
    torch.testing.assert_close(weights(train(job).out), weights(plain.out), atol=1e-4, rtol=0)
