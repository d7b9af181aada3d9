import contextlib
import multiprocessing
import os
import pwd
import shutil
import socket
import tempfile
import time

import numpy as np
import pytest

from fedloom.datasets import mapped


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads a file through the cache, and notes each real parse in another."""
    monkeypatch.setenv("FEDLOOM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "source").write_bytes(b"\1" * mapped.MIN_BYTES)

    def parse():
        with open(tmp_path / "parses", "a") as file:
            file.write("x")
        return {"x": np.fromfile(tmp_path / "source", np.uint8), "none": np.array([], dtype=str)}

    return lambda settings=None: mapped.parse_once([tmp_path / "source"], settings, parse)["x"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_parse_once_and_map_one_file(tmp_path, read):
    processes = [multiprocessing.get_context("fork").Process(target=read) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert isinstance(read(), np.memmap)
    assert (tmp_path / "parses").read_text() == "x"


def test_a_change_in_memory_does_not_reach_the_cache(read):
    read()[0] = 9
    assert read()[0] == 1


def test_other_settings_and_an_edited_source_are_parsed_again(tmp_path, read):
    read()
    (tmp_path / "source").write_bytes(b"\2" * (mapped.MIN_BYTES + 1))
    assert read()[0] == 2
    assert len(list(tmp_path.rglob("x.npy"))) == 1
    read("other")
    assert (tmp_path / "parses").read_text() == "xxx"


def test_a_damaged_or_unusable_cache_is_survived(tmp_path, read, caplog):
    read()
    (file,) = tmp_path.rglob("x.npy")
    file.write_bytes(file.read_bytes()[:200])
    assert read().sum() == mapped.MIN_BYTES
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert read().sum() == mapped.MIN_BYTES
    assert "FEDLOOM_CACHE" in caplog.text


@pytest.mark.parametrize("pattern", ["x.npy", "none.npy", "notes.npy", "checksums.json", "*.claim"])
@pytest.mark.parametrize("place", [0, 20, -1, None], ids=["first", "early", "last", "emptied"])
def test_no_changed_byte_of_the_cache_reaches_the_data(tmp_path, read, caplog, pattern, place):
    read()
    (file,) = tmp_path.rglob(pattern)
    content, before = bytearray(file.read_bytes()), file.stat()
    if place is not None:
        content[place] ^= 0x40
    file.write_bytes(b"" if place is None else content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (read() == 1).all() and isinstance(read(), np.memmap)
    if pattern != "*.claim":
        assert (tmp_path / "parses").read_text() == "xx"
        assert str(file.parent) in caplog.text and "damaged" in caplog.text


@pytest.mark.parametrize("home", ["none", "unwritable"])
def test_a_user_who_cannot_write_at_home_gets_a_private_cache(tmp_path, read, monkeypatch, caplog, home):
    monkeypatch.delenv("FEDLOOM_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "source"))  # Not even root can make a folder in a file.
    if home == "none":
        monkeypatch.delenv("HOME")
        monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = tmp_path / f"fedloom-cache-{os.getuid()}"
    assert read().filename.is_relative_to(folder) and folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert not isinstance(read(), np.memmap) and "is not private" in caplog.text


@pytest.fixture
def read_on(read, tmp_path, monkeypatch):
    """Reads as a host does whose own copy, at the same path as the others', is filled with `byte`."""

    def read_on(host, byte, settings=None):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        (tmp_path / "source").write_bytes(bytes([byte]) * mapped.MIN_BYTES)
        os.utime(tmp_path / "source", ns=(0, time.time_ns()))  # the file system's own clock is coarse
        return read(settings)

    return read_on


def saved(tmp_path):
    """The byte that each entry is filled with."""
    return sorted(int(np.load(path)[0]) for path in tmp_path.rglob("x.npy"))


def let_claims_lapse(tmp_path):
    for path in (tmp_path / "cache").rglob("*"):
        os.utime(path, (0, time.time() - mapped.CLAIM_SECONDS - 60))


def test_hosts_with_equal_copies_share_one_entry(tmp_path, read_on):
    assert len({read_on(host, 1).filename for host in "abca"}) == 1
    assert (tmp_path / "parses").read_text() == "x"


def test_a_host_leaves_the_entries_of_others_alone_even_without_their_locks(tmp_path, read_on):
    for host, byte, left in [("a", 1, [1]), ("b", 2, [1, 2]), ("b", 3, [1, 3]), ("b", 1, [1]), ("a", 4, [1, 4])]:
        assert read_on(host, byte)[0] == byte
        assert saved(tmp_path) == left


def test_an_entry_stays_while_a_view_of_it_is_mapped(tmp_path, read_on):
    view = np.asarray(read_on("a", 1))[5:]
    read_on("a", 2)
    let_claims_lapse(tmp_path)
    read_on("b", 3)
    assert saved(tmp_path) == [1, 3]
    del view
    read_on("b", 3)
    assert saved(tmp_path) == [3]


def test_what_nobody_has_read_for_long_makes_room_for_new_data(tmp_path, read_on):
    read_on("a", 1, "abandoned")
    read_on("a", 2, "read again")
    let_claims_lapse(tmp_path)
    read_on("a", 2, "read again")
    read_on("a", 3, "new")
    assert saved(tmp_path) == [2, 3]


def test_unchanged_sources_are_not_read_again(read, monkeypatch):
    read()
    monkeypatch.delattr(mapped, "_content")
    assert read()[0] == 1


def test_a_source_that_changes_while_it_is_parsed_is_not_saved(tmp_path, read):
    def parse():
        (tmp_path / "source").write_bytes(b"\2" * (mapped.MIN_BYTES + 1))
        return {"x": np.fromfile(tmp_path / "source", np.uint8)}

    assert mapped.parse_once([tmp_path / "source"], None, parse)["x"][0] == 2
    assert saved(tmp_path) == []


def test_two_hosts_that_parse_at_once_end_with_one_file(tmp_path, read_on, monkeypatch):
    monkeypatch.setattr(mapped, "exclusive_lock", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(socket, "gethostname", lambda: "slow")
    quick = []

    def parse():
        monkeypatch.setattr(socket, "gethostname", lambda: "quick")
        quick.append(mapped.parse_once([tmp_path / "source"], None, lambda: {"x": np.ones(3)})["x"])
        quick.append(os.stat(quick[0].filename))
        return {"x": np.ones(3)}

    slow = mapped.parse_once([tmp_path / "source"], None, parse)["x"]
    now = os.stat(slow.filename)
    assert (now.st_ino, now.st_mtime_ns) == (quick[1].st_ino, quick[1].st_mtime_ns)
    assert saved(tmp_path) == [1]
