import logging
import os
import pty
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from fedloom.config.jobfile import load_job
from fedloom.report import progress, wording
from fedloom.report.reporter import Reporter
from support.jobs import PLAIN, write_job
from support.processes import wait_until

STATUS = {
    "phase": "training",
    "round": 2,
    "rounds": 12,
    "workers": [{"name": "[red]a", "phase": "training", "client": "\x1b[2J[b]", "step": 7, "loss": 0.25}],
    "waiting_for": ["north"],
}


def drain(descriptor, data):
    with suppress(OSError):
        while block := os.read(descriptor, 4096):
            data += block
    os.close(descriptor)


def on_a_terminal(monkeypatch, out, kind, workers, awaited=b""):
    shown = bytearray()
    for name, value in {"TERM": kind, "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    screen, device = pty.openpty()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(drain, screen, shown)
        with open(device, "w") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            reporter = Reporter(load_job(PLAIN, {"cluster.workers": workers, "out": out}).job)
            with reporter.follow(lambda: STATUS):
                reporter.show({"round": 1, "seconds": 10, "test": {"accuracy": 0.5}})
                reporter.show({"round": 2, "seconds": 20, "train": {"loss": 1.5}})
                wait_until(lambda: awaited in shown, "a frame")
    return shown.decode()


def test_a_terminal_shows_rounds_time_left_metrics_and_workers(monkeypatch, tmp_path):
    raw = on_a_terminal(monkeypatch, tmp_path, "xterm", workers=2, awaited=b"2 min 30 s left")
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", raw)
    for part in ("round 2/12", "2 min 30 s left", "train loss 1.5", "test accuracy 0.5", "waiting for 'north'"):
        assert part in text
    assert r"worker [red]a: training '\x1b[2J[b]', step 7, loss 0.25" in text
    assert "\x1b[2J" not in raw
    assert text.endswith("test accuracy 0.5\r\n")  # an ended run shows no worker at work
    assert "\x1b[?25h" in raw  # the cursor is back


@pytest.mark.parametrize(("kind", "workers"), [("dumb", 2), ("xterm", 0)])
def test_a_dumb_terminal_and_a_debugger_get_plain_lines(monkeypatch, tmp_path, caplog, kind, workers):
    caplog.set_level(logging.INFO, "fedloom")
    assert "\x1b" not in on_a_terminal(monkeypatch, tmp_path, kind, workers)
    assert caplog.messages[0] == "round 1/12: test accuracy 0.5 | 1 min 40 s left"


def test_a_log_gets_plain_lines_and_a_summary(cli, tmp_path):
    said = cli("run", write_job(tmp_path, PLAIN), "log.every=3", "client.batch_size=2", "cluster.workers=1")
    assert "\x1b" not in said and "\r" not in said
    assert re.search(r"^round 2/2: train loss [\d.]+, accuracy [\d.]+ \| test loss", said, re.MULTILINE)
    assert re.findall(r"'c03'.*step (\d+)", said) == ["3", "6", "3", "6"]
    assert "The run finished after 2 rounds. Its best test.accuracy is" in said
    assert said.endswith(f"Results are in {tmp_path / 'run'}\n")


def test_plain_lines_are_neither_too_many_nor_too_few(monkeypatch, caplog):
    class Clock:
        now = 0
        monotonic = classmethod(lambda cls: cls.now)

    caplog.set_level(logging.INFO, "fedloom")
    monkeypatch.setattr(progress, "time", Clock)
    plain = progress.PlainLines(lambda: STATUS | {"seconds_left": None})
    for Clock.now in range(1, 13):
        plain.show({"round": Clock.now, "test" if Clock.now == 3 else "train": {"loss": 1}})
        plain.break_silence()
    assert [int(re.search(r"\d+", line)[0]) for line in caplog.messages] == [1, 3, 8, 12]
    for Clock.now in range(13, 140):
        plain.break_silence()
    assert ["step 7, loss 0.25" in line for line in caplog.messages[4:]] == [True, True]


def test_sizes_and_durations():
    assert [wording.byte_size(size) for size in (0, 999, 1500, 2.5e9)] == ["0 B", "999 B", "1.5 kB", "2.5 GB"]
    spans = [wording.duration(seconds) for seconds in (0.26, 42, 59.7, 3599.6, 90_000)]
    assert spans == ["0.3 s", "42 s", "1 min 0 s", "1 h 0 min", "25 h 0 min"]
