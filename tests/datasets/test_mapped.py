import multiprocessing
import shutil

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
    (saved,) = tmp_path.rglob("x.npy")
    saved.write_bytes(saved.read_bytes()[:200])
    assert read().sum() == mapped.MIN_BYTES
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert read().sum() == mapped.MIN_BYTES
    assert "FEDLOOM_CACHE" in caplog.text
