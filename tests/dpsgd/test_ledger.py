from concurrent.futures import ThreadPoolExecutor

import pytest

from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.dpsgd.ledger import Ledger, Release, Source
from fedloom.errors import InputError

STEPS, HEART = Steps(0.2, 2.0, 5), Source("heart", "/srv/tables/heart.csv")


def record(ledger, mark, client="a", run="one", split="s", source=HEART):
    with ledger.held():
        ledger.record(Release(mark, "output", "", run, 1, client, STEPS, (source,), split))


def reopened(folder):
    with (ledger := Ledger(folder)).held():
        return ledger


def test_replicas_make_one_secret_and_lose_no_line(tmp_path):
    def replica(number):
        ledger = Ledger(tmp_path)
        for line in range(10):
            record(ledger, f"{number}-{line}")
        return ledger.key("purpose")

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(replica, range(4)))) == 1
    assert len(reopened(tmp_path).releases) == 40
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("secret", "ledger")] == [0o600] * 2


def test_what_counts_against_a_data_set(tmp_path):
    ledger = Ledger(tmp_path)
    record(ledger, "first")
    record(ledger, "first", run="replay")
    record(ledger, "beside", client="b")
    record(ledger, "elsewhere", source=Source("lung", "/srv/lung.csv"))
    for same in (HEART, HEART._replace(name="renamed"), HEART._replace(path="/moved"), Source("all", "/srv/tables")):
        assert reopened(tmp_path).spent(same, 1e-5) == epsilon([STEPS], 1e-5)
    assert ledger.spent(Source("new", "/srv/new.csv"), 1e-5) == 0
    record(ledger, "cut otherwise", client="c", split="t")
    assert ledger.spent(HEART, 1e-5) == pytest.approx(epsilon([STEPS] * 2, 1e-5), rel=1e-6)


@pytest.mark.parametrize(("lost", "marks"), [(1, ["a", "b", "c"]), (30, ["a", "c"])])
def test_only_a_last_line_that_is_not_whole_is_dropped(tmp_path, lost, marks):
    for mark in "ab":
        record(Ledger(tmp_path), mark)
    (tmp_path / "ledger").write_bytes((tmp_path / "ledger").read_bytes()[:-lost])
    record(Ledger(tmp_path), "c")
    assert list(reopened(tmp_path).releases) == marks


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
def test_damage_is_never_a_fresh_start(tmp_path, name, change):
    for mark in "ab":
        record(Ledger(tmp_path), mark)
    path = tmp_path / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match="missing or damaged"):
        reopened(tmp_path)
