"""Where secrets and ledgers lie, and how those of stored runs get there."""

import itertools
import os
import pwd
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedloom.errors import InputError
from fedloom.system.state_folder import find_privacy_folder, privacy_folder, site_privacy_folder, state_folder

STORED = {"secret": bytes(range(32)), "ledger": b"\n1 0.5 1.1 " + b"a" * 64}


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLOOM_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


def stored_run(holder):
    holder.mkdir(parents=True)
    for name, content in STORED.items():
        (holder / name).write_bytes(content)
    return holder


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "lock"}


def test_replicas_make_one_private_secret_and_the_run_holds_only_its_id(tmp_path, state):
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(privacy_folder, [tmp_path / "run"] * 4))
    assert files_in(tmp_path / "run") == {"id": folder.name.encode()}
    assert list((state / "privacy").iterdir()) == [folder]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (state, folder, folder / "secret", folder / "ledger")]
    assert modes == [0o700, 0o700, 0o600, 0o600]
    assert privacy_folder(shutil.copytree(tmp_path / "run", tmp_path / "copy")) == folder
    assert privacy_folder(tmp_path / "other") != folder


def test_a_missing_secret_is_named_and_not_made_anew(tmp_path, state):
    folder = privacy_folder(tmp_path / "run")
    shutil.rmtree(state)
    with pytest.raises(InputError, match=f"It should be {folder / 'secret'}. Set FEDLOOM_STATE"):
        privacy_folder(tmp_path / "run")
    (tmp_path / "run" / "id").write_text("../../elsewhere")
    with pytest.raises(InputError, match="run/id is damaged"):
        privacy_folder(tmp_path / "run")
    assert not state.exists()


def test_a_stored_ledger_without_its_secret_stays_where_it_is(tmp_path):
    holder = stored_run(tmp_path / "run")
    (holder / "secret").unlink()
    with pytest.raises(InputError, match="nor 'secret'"):
        privacy_folder(holder)
    assert files_in(holder) == {"ledger": STORED["ledger"]}


def test_a_move_survives_a_crash_at_each_step(tmp_path, monkeypatch):
    class Crash(BaseException):
        pass

    def crashing(function, steps):
        def call(*arguments, **options):
            if next(steps) <= 0:
                raise Crash
            return function(*arguments, **options)

        return call

    for crash_at in itertools.count():
        monkeypatch.setenv("FEDLOOM_STATE", str(tmp_path / f"state{crash_at}"))
        holder, steps = stored_run(tmp_path / f"run{crash_at}"), itertools.count(crash_at, -1)
        with monkeypatch.context() as patch:
            for name in ("fsync", "rename", "replace", "unlink"):
                patch.setattr(os, name, crashing(getattr(os, name), steps))
            try:
                privacy_folder(holder)
                break
            except Crash:
                pass
        assert files_in(privacy_folder(holder)) == STORED
        assert not files_in(holder).keys() & STORED.keys()
    assert crash_at > 10


def test_a_backup_of_a_stored_run_finds_the_ledger_that_has_gone_on(tmp_path):
    assert find_privacy_folder(stored_run(tmp_path / "backup")) == tmp_path / "backup"
    ledger = privacy_folder(stored_run(tmp_path / "run")) / "ledger"
    ledger.write_bytes(STORED["ledger"] + b"more")
    assert (privacy_folder(tmp_path / "backup") / "ledger").read_bytes().endswith(b"more")


def test_only_a_site_folder_apart_from_the_run_keeps_its_own(tmp_path, state):
    assert site_privacy_folder(tmp_path / "site", tmp_path / "run") == tmp_path / "site" / "privacy"
    folder = site_privacy_folder(tmp_path / "run" / "site", tmp_path / "run")
    assert folder.is_relative_to(state)
    assert site_privacy_folder(tmp_path / "run" / "site", tmp_path / "fork") == folder


def test_the_default_is_the_users_state_folder_and_a_user_without_one_is_told_what_to_set(tmp_path, monkeypatch):
    monkeypatch.delenv("FEDLOOM_STATE")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    assert state_folder() == tmp_path / "xdg" / "fedloom"
    (tmp_path / "xdg").touch()
    with pytest.raises(InputError, match=r"cannot keep privacy's secret in .*xdg/fedloom: .* Set FEDLOOM_STATE"):
        privacy_folder(tmp_path / "run")
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(InputError, match=r"no home folder.* Set FEDLOOM_STATE"):
        privacy_folder(tmp_path / "run")
