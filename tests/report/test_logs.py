import logging
import os
import sys
import time
from datetime import datetime, timedelta

import pytest
from rich.console import Console
from rich.file_proxy import FileProxy

from fedloom.report.logs import show_messages
from support.processes import unstamped

log = logging.getLogger("fedloom.test")


def test_a_message_to_a_file_begins_with_the_local_time(cli):
    before = time.time()
    process = cli.start("run", "absent.yaml", env={"TZ": "IST-5:30"}, cold=True)
    process.wait(2)
    stamp, message = process.raw_output.split(" ", 1)
    moment = datetime.fromisoformat(stamp)
    assert before <= moment.timestamp() <= time.time() and moment.utcoffset() == timedelta(hours=5.5)
    assert message.startswith("error: cannot read the job file") and message == process.output


def test_a_result_has_no_stamp(cli):
    process = cli.start("init", "project")
    assert process.wait() == process.raw_output != ""


@pytest.mark.parametrize("live", [False, True])
def test_a_terminal_gets_no_stamp(monkeypatch, live):
    show_messages()
    screen, device = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", FileProxy(Console(file=terminal), terminal) if live else terminal)
        log.warning("careful")
        assert shown.readline() == b"warning: careful\r\n"


def test_a_library_that_sets_up_logging_does_not_double_the_messages(capsys, monkeypatch, tmp_path):
    show_messages()
    file = logging.FileHandler(tmp_path / "own.log")
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(), file])
    log.warning("ours")
    logging.getLogger("library").warning("theirs")
    file.close()
    assert unstamped(capsys.readouterr().err) == "warning: ours\ntheirs\n"
    assert (tmp_path / "own.log").read_text() == "ours\ntheirs\n"
