import errno
import fcntl
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fedloom.dpsgd import accountant
from fedloom.dpsgd.account import Account
from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.dpsgd.ledger import DataSource, Ledger, Release, releases_in
from fedloom.errors import InputError
from fedloom.federation.site_ledger import account_of

STEPS, HEART = Steps(0.2, 2.0, 5), DataSource("heart", "/srv/tables/heart.csv")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "site" / "privacy"


def record(ledger, mark, client="a", run="one", split="s", source=HEART):
    with ledger.held():
        ledger.record(Release(mark, "output", "", run, 1, client, STEPS, (source,), split, terms="terms"))


def reopened(folder):
    with (ledger := Ledger(folder)).held():
        return ledger


def test_replicas_make_one_secret_and_lose_no_line(folder):
    def replica(number):
        ledger = Ledger(folder)
        for line in range(10):
            record(ledger, f"{number}-{line}")
        return ledger.key("purpose")

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(replica, range(4)))) == 1
    assert len(reopened(folder).releases) == 40
    assert [(folder / name).stat().st_mode & 0o777 for name in ("secret", "ledger")] == [0o600] * 2


def test_what_counts_against_a_data_set(folder):
    ledger = Ledger(folder)
    record(ledger, "first")
    record(ledger, "first", run="replay")
    record(ledger, "beside", client="b")
    record(ledger, "elsewhere", source=DataSource("lung", "/srv/lung.csv"))
    for same in (
        HEART,
        HEART._replace(name="renamed"),
        HEART._replace(path="/moved"),
        DataSource("all", "/srv/tables"),
    ):
        assert account_of(reopened(folder), same).spent(1e-5) == epsilon([STEPS], 1e-5)
    assert account_of(ledger, DataSource("new", "/srv/new.csv")).spent(1e-5) == 0
    record(ledger, "cut otherwise", client="c", split="t")
    assert account_of(ledger, HEART).spent(1e-5) == pytest.approx(epsilon([STEPS] * 2, 1e-5), rel=1e-6)


@pytest.mark.parametrize(("lost", "marks"), [(0, ["a", "b", "c"]), (1, ["a", "b", "c"]), (30, ["a", "c"])])
def test_a_crash_before_the_anchors_drops_only_a_last_line_that_is_not_whole(folder, lost, marks):
    record(Ledger(folder), "a")
    anchors = {path: path.read_bytes() for path in folder.parent.rglob("*seal")}
    record(Ledger(folder), "b")
    os.truncate(folder / "ledger", (folder / "ledger").stat().st_size - lost)
    for path, content in anchors.items():
        path.write_bytes(content)
    record(Ledger(folder), "c")
    assert list(reopened(folder).releases) == marks


@pytest.mark.parametrize("lost_anchor", ["none", "privacy/seal", "privacy.seal"])
def test_a_ledger_that_is_cut_anywhere_is_refused_and_left_as_it_is(folder, lost_anchor):
    running = Ledger(folder)
    for mark in "abc":
        record(Ledger(folder), mark)
    (folder.parent / lost_anchor).unlink(missing_ok=True)
    path, whole = folder / "ledger", (folder / "ledger").read_bytes()
    for size in (0, 17, whole.index(b"\n") + 1, whole.rindex(b"\n", 0, -1) + 1, len(whole) - 2):
        path.write_bytes(whole[:size])
        for use in (reopened, releases_in, lambda _: record(running, "d")):
            with pytest.raises(InputError, match=f"{path} has lost its last lines"):
                use(folder)
        assert path.read_bytes() == whole[:size]
    path.write_bytes(whole)
    assert list(reopened(folder).releases) == ["a", "b", "c"]


def test_a_folder_that_is_gone_or_comes_from_an_old_backup_is_refused(folder, tmp_path):
    record(Ledger(folder), "a")
    shutil.copytree(folder, tmp_path / "backup")
    record(Ledger(folder), "b")
    shutil.rmtree(folder)
    with pytest.raises(InputError, match=f"{folder / 'ledger'} is missing"):
        reopened(folder)
    shutil.copytree(tmp_path / "backup", folder, dirs_exist_ok=True)
    with pytest.raises(InputError, match="has lost its last lines"):
        reopened(folder)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 3)])
def test_one_anchor_mends_the_other_and_the_loss_of_both_is_refused(folder, damage):
    record(Ledger(folder), "a")
    anchors = list(folder.parent.rglob("*seal"))
    damage(anchors[0])
    reopened(folder)
    assert anchors[0].read_bytes() == anchors[1].read_bytes()
    for anchor in anchors:
        damage(anchor)
    with pytest.raises(InputError, match="seal is missing or damaged"):
        reopened(folder)


def test_a_file_system_without_locks_is_named(folder, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(InputError, match=f"cannot lock {folder}.*file system with locks"):
        Ledger(folder)


def test_a_clients_round_takes_no_more_work_at_a_site_of_more_clients(monkeypatch):
    """Of a data set's second job, in which each client has a size and a noise of its own."""
    made = []
    monkeypatch.setattr(accountant, "_loss", lambda *terms, loss=accountant._loss: made.append(terms) or loss(*terms))
    costs = {f"c{index}": Steps(0.2 + index / 1000, 3 + index / 100, 3) for index in range(12)}
    account = Account()
    for client, steps in costs.items():
        account.charge(f"first {client}", "first", client, steps)
    for client, steps in costs.items():
        too_little = epsilon([steps] * 2, 1e-5) * 0.999
        made.clear()
        assert not account.affords("second", client, steps, too_little, 1e-5)
        assert len(made) <= 2 or client == "c0"
        account.charge(f"second {client}", "second", client, steps)
    assert epsilon([steps] * 2, 1e-5) * 0.999 <= account.spent(1e-5) < epsilon([Steps(0.212, 3, 6)], 1e-5)


@pytest.mark.parametrize("steps", [STEPS, Steps(1.0, 0.8, 1), Steps(0.013, 1.25, 40)])
def test_a_second_job_is_afforded_up_to_the_exact_limit(steps):
    account = Account()
    account.charge("mark", "first", "a", steps)
    both = epsilon([steps] * 2, 1e-5)
    afforded = [account.affords("second", "b", steps, both * share, 1e-5) for share in (0.999, 1.001, 3)]
    assert afforded == [False, True, True]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("ledger", None),
        ("ledger", lambda content: content.replace(b"2.0", b"9.0", 1)),
        ("ledger", lambda content: content.partition(b"\n")[2]),
        ("ledger", lambda content: b"\xff\n" + content),
        ("secret", None),
        ("secret", lambda content: content[:-1]),
        ("secret", lambda content: content[::-1]),
    ],
)
def test_damage_is_never_a_fresh_start(folder, name, change):
    for mark in "ab":
        record(Ledger(folder), mark)
    path = folder / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        reopened(folder)
