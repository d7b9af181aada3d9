"""Stopping a run, and what a resume makes of a folder that has come to harm."""

import json
import os
import shutil
import signal

import pytest

import fedloom
from fedloom.errors import FedloomError, InputError
from support.faults import STATEFUL, Rig
from support.jobs import PLAIN, bits, lines, merged, results, write_job
from support.processes import is_running

JOB = merged(STATEFUL, {"cluster": {"workers": 0}, "eval": {"every": 1}})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run of four rounds, and one of five."""
    folder = tmp_path_factory.mktemp("runs")
    return [fedloom.run(JOB | {"rounds": rounds, "out": folder / str(rounds)}).out for rounds in (4, 5)]


@pytest.fixture
def stored(runs, tmp_path):
    return shutil.copytree(runs[0], tmp_path / "stored")


def resume(folder, **changes):
    return fedloom.run(merged(JOB | {"rounds": 5, "out": folder}, changes))


def kept(folder):
    return sorted(path.name for path in (folder / "checkpoints").glob("*round-*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    "name, workers, whole_group",
    [("SIGTERM", 2, True), ("SIGINT", 2, True), ("SIGUSR1", 2, False), ("SIGTERM", 0, False)],
)
def test_a_signal_checkpoints_and_exits_75(cli, train, name, workers, whole_group):
    rig = Rig(cli, checkpoint={"every": 100}, cluster={"workers": workers})
    pause = rig.plan("pause", "posting", round=3)
    run = rig.run()
    run.until(lambda: rig.hits(pause))
    family = run.descendants()
    (os.killpg if whole_group else os.kill)(run.pid, getattr(signal, name))
    rig.release(pause)
    said = run.wait(75)
    assert f"stopped by {name}" in said and "Traceback" not in said
    assert kept(rig.out) == ["round-000002"] and not any(map(is_running, family))
    assert "after round 2" in rig.run().wait(0)
    rig.assert_undisturbed(train)


def test_only_the_last_few_checkpoints_are_kept_with_the_states_that_they_need(stored, caplog):
    resume(stored, rounds=9, checkpoint={"keep": 2})
    assert kept(stored) == ["round-000008", "round-000009"]
    assert max(len(list(home.iterdir())) for home in (stored / "checkpoints" / "clients").glob("*/*")) == 4
    finished = bits(stored)
    shutil.rmtree(stored / "checkpoints" / "round-000009")
    resume(stored, rounds=9)
    assert "after round 8" in caplog.text and bits(stored) == finished


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, os.unlink])
@pytest.mark.parametrize("file", ["round-000004/state.safetensors", "round-000004/manifest.json", "clients/*/*/4-*"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(runs, stored, caplog, file, damage):
    damage(next((stored / "checkpoints").glob(file)))
    resume(stored)
    assert "the checkpoint of round 4 is damaged" in caplog.text and "after round 3" in caplog.text
    assert (bits(stored), results(stored)) == (bits(runs[1]), results(runs[1]))


@pytest.mark.parametrize("files", ["round-*/state.safetensors", "roster.json", "sites/*", "start.safetensors"])
def test_a_run_that_cannot_resume_never_starts_again_by_itself(stored, files):
    for path in (stored / "checkpoints").glob(files):
        truncate(path)
    before = kept(stored), lines(stored), bits(stored)
    with pytest.raises(InputError, match=r"damaged.*--overwrite"):
        resume(stored)
    assert (kept(stored), lines(stored), bits(stored)) == before


def test_a_folder_with_checkpoints_of_its_own_loses_nothing(tmp_path):
    theirs = [tmp_path / "checkpoints" / "round-10.pt", tmp_path / "metrics.jsonl"]
    theirs[0].parent.mkdir()
    for path in theirs:
        path.write_text("theirs")
    with pytest.raises(InputError, match=r"holds metrics\.jsonl but no run to resume"):
        resume(tmp_path)
    assert theirs[1].read_text() == "theirs"
    fedloom.run(JOB | {"rounds": 0, "out": tmp_path}, overwrite=True)
    assert theirs[0].read_text() == "theirs"


def test_a_checkpoint_of_a_later_version_is_refused(stored):
    manifest = stored / "checkpoints" / "round-000004" / "manifest.json"
    manifest.write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="has format 3"):
        resume(stored)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"client": {"batch_size": 5}}, "client.batch_size was 4 and is now 5"),
        ({"task": {"hidden": 8}}, "task.hidden was 16 and is now 8"),
        ({"cluster": {"threads": 2}}, "cluster.threads was 1 and is now 2"),
        ({"rounds": 3}, "has done 4"),
    ],
)
def test_a_change_that_decides_the_result_is_refused_by_name(stored, changes, message):
    with pytest.raises(InputError, match=message):
        resume(stored, **changes)
    assert len(lines(stored)) == 5


def test_a_full_disk_is_a_clear_error_that_leaves_the_last_checkpoint(cli, train):
    rig = Rig(cli, rounds=6)
    pause = rig.plan("pause", "recording", round=3)
    run = rig.run("checkpoint.keep=1")
    run.until(lambda: rig.hits(pause) and kept(rig.out) == ["round-000002"])
    rig.plan("fill the disk", "saving")
    rig.release(pause)
    said = run.wait(1)
    assert "No space left on device" in said and "Traceback" not in said
    assert kept(rig.out) == ["round-000002"]
    assert "after round 2" in rig.run().wait(0)
    rig.assert_undisturbed(train)


def test_training_goes_on_while_a_checkpoint_is_written(cli):
    rig = Rig(cli, checkpoint={"every": None})
    pause = rig.plan("pause", "checkpointing")
    run = rig.run()
    run.until(lambda: len(lines(rig.out)) == 5)
    assert rig.hits(pause) and not any(name.startswith("round") for name in kept(rig.out))
    rig.release(pause)
    run.wait(0)


def test_a_second_master_is_refused(cli, train):
    rig = Rig(cli)
    pause = rig.plan("pause", "posting", round=2)
    first = rig.run()
    first.until(lambda: rig.hits(pause))
    assert "another master is running" in rig.run("--overwrite").wait(2)
    rig.release(pause)
    first.wait(0)
    rig.assert_undisturbed(train)


def test_an_old_state_that_is_damaged_stops_the_run_when_it_is_read(stored):
    homes = (stored / "checkpoints" / "clients").glob("*/*")
    flip_a_bit(next(max(home.iterdir()) for home in homes if not list(home.glob("4-*"))))
    with pytest.raises(FedloomError, match=r"the state of the client 'c\d+', is damaged"):
        resume(stored, rounds=10)


def test_one_client_a_round_is_not_all_of_them(train):
    run = train(PLAIN, clients_per_round=1)
    with pytest.raises(InputError, match=r"clients_per_round was 1 and is now 1\.0"):
        train(PLAIN, clients_per_round=1.0, out=run.out)


def test_damage_to_the_format_number_is_damage(stored, caplog):
    manifest = stored / "checkpoints" / "round-000004" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 3'))
    resume(stored)
    assert "round 4 is damaged" in caplog.text


@pytest.mark.parametrize("count", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_a_launchers_restart_does_not_overwrite_again(cli, tmp_path, count):
    cli("run", write_job(tmp_path, PLAIN))
    assert "resuming" in cli("run", "job.yaml", "--overwrite", env={count: "1"})
    assert "resuming" not in cli("run", "job.yaml", "--overwrite", env={count: "0"})
