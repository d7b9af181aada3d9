"""Following a user's runs to their end, for the commands that wait for them."""

import json
import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError
from fedloom.federation.submission import PackedJob, pack_one
from fedloom.federation.user import Unreachable, UserFolder
from fedloom.federation.user_calls import STATS_FILE, RunRow

_FOLLOW_SECONDS = 0.5

log = logging.getLogger("fedloom")


def _follow(user: UserFolder, id: str) -> RunRow:
    """Log each change until the run has ended, also through a restart of the coordinator."""
    said = ""
    while True:
        try:
            run = user.run(id)
        except Unreachable:
            news = f"waiting for the coordinator at {user.address}"
        else:
            if run.has_ended:
                return run
            news = f"run {id} is {run.state}: {run.doing}".removesuffix(": ")
        if news != said:
            log.info("%s", news)
            said = news
        time.sleep(_FOLLOW_SECONDS)


def wait_for(user: UserFolder, ids: Sequence[str]) -> None:
    """Raises, once all have ended, unless each has finished."""
    problems = []
    for id in ids:
        run = _follow(user, id)
        if run.state == "finished":
            log.info("%s", run.outcome)
        else:
            problems.append(run.outcome)
    if problems:
        raise FedloomError("\n".join(problems))


def submit_and_fetch(user: UserFolder, job: PackedJob, out: Path) -> None:
    """For a command whose job goes through the queue, and which needs its result."""
    [id] = user.submit(job)
    log.info("submitted as run %s, which stays in the queue if this command is stopped", id)
    wait_for(user, [id])
    user.fetch(id, out)


def submitted_stats(user: UserFolder, job: Path, overrides: Sequence[str]) -> Any:
    with tempfile.TemporaryDirectory(prefix="fedloom-stats-") as folder:
        submit_and_fetch(user, pack_one(job, overrides, stats=True), Path(folder))
        return json.loads(Path(folder, STATS_FILE).read_bytes())
