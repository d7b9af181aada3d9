"""Both versions of control groups, as the kernel's manual lays them out. tests/docker meets the real ones."""

import os
import signal

import pytest

from fedloom.system import limits


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(limits, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


V1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/"


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"memberships": "0::/", "cpu.max": "max 100000"}, 64),
        ({"memberships": "0::/", "cpu.max": "250000 100000"}, 2),
        ({"memberships": "0::/", "cpu.max": "10000 100000"}, 1),
        ({"memberships": "0::/", "cpu.max": "9000000 100000"}, 64),
        ({"memberships": "0::/pod/one", "pod/cpu.max": "300000 100000", "pod/one/cpu.max": "max 100000"}, 3),
        ({"memberships": V1, "cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 50000}, 4),
        ({"memberships": V1, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_the_tightest_quota_decides_the_cores(lay_out, files, cores):
    lay_out(files)
    assert limits.usable_cores() == cores


@pytest.mark.parametrize(
    ("files", "events", "limit"),
    [
        ({"memberships": "0::/a/b", "a/memory.max": 2**30, "a/b/memory.max": "max"}, "a/b/memory.events", "1,024"),
        ({"memberships": "0::/a", "a/memory.max": "max"}, "a/memory.events", None),
        ({"memberships": V1, "memory/memory.limit_in_bytes": 2**29}, "memory/memory.oom_control", "512"),
        ({"memberships": V1, "memory/memory.limit_in_bytes": 2**63 - 4096}, "memory/memory.oom_control", None),
    ],
)
def test_each_new_kill_for_memory_explains_one_death(lay_out, files, events, limit):
    lay_out(files | {events: "oom_kill_disable 0\noom_kill 2"})
    watch = limits.ExitWatch()
    assert watch.describe(-signal.SIGKILL) == "was killed by signal 9"
    lay_out({events: "oom_kill_disable 0\noom_kill 3"})
    assert watch.describe(3) == "exited with code 3"
    assert watch.describe(-signal.SIGSEGV) == "was killed by signal 11"
    said = watch.describe(-signal.SIGKILL)
    assert said == "was killed for lack of memory" + (f" (the limit is {limit} MiB)" if limit else "")
    assert watch.describe(-signal.SIGKILL) == "was killed by signal 9"
