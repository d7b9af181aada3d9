"""Reading what a run's master has written. A user's code could have left a link there, so none is followed."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedloom.federation.service.store import RunPaths
from fedloom.federation.user_calls import INPUTS, JOB_FOLDER, Metrics

#: These stay at the coordinator. They hold the clients' states, and the secrets behind a private run's noise.
_KEPT_BACK = ("checkpoints", "privacy", "site")
_MAX_DEPTH = 4
_METRICS_BYTES = 4 << 20


@contextmanager
def _opened(name: str | Path, folder: int | None = None) -> Iterator[int]:
    """Without O_NONBLOCK, opening a named pipe would wait for ever."""
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _files_in(folder: int, prefix: str = "", left_out: tuple[str, ...] = ()) -> Iterator[tuple[str, BinaryIO]]:
    for name in sorted(os.listdir(folder)):
        if name.startswith(".") or name in left_out:
            continue
        with ExitStack() as stack:
            try:
                descriptor = stack.enter_context(_opened(name, folder))
            except OSError:  # a link, or a socket
                continue
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISREG(mode):
                yield prefix + name, stack.enter_context(open(descriptor, "rb", closefd=False))
            elif stat.S_ISDIR(mode) and prefix.count("/") < _MAX_DEPTH:
                yield from _files_in(descriptor, f"{prefix}{name}/")


def files_of(paths: RunPaths) -> Iterator[tuple[str, BinaryIO]]:
    """What a run's submitter may have, by name. Each file is open until the next is asked for."""
    with ExitStack() as stack:
        try:
            out = stack.enter_context(_opened(paths.out))
            os.listdir(out)
        except OSError:  # its master has made no such folder
            pass
        else:
            yield from _files_in(out, left_out=(*_KEPT_BACK, JOB_FOLDER, paths.log.name))
    for path in sorted(paths.job.rglob("*")):  # only the coordinator has written these
        name = path.relative_to(paths.job)
        if path.is_file() and name.parts[0] != INPUTS:
            with path.open("rb") as file:
                yield f"{JOB_FOLDER}/{name}", file
    with suppress(FileNotFoundError), paths.log.open("rb") as log:
        yield paths.log.name, log


def metrics_of(paths: RunPaths, offset: int) -> Metrics:
    try:
        with _opened(paths.out) as out, _opened("metrics.jsonl", out) as file:
            # After a return to a checkpoint, the caller's offset may lie past the end or inside a line.
            if offset and os.pread(file, 1, offset - 1) != b"\n":
                return Metrics()
            content = os.pread(file, _METRICS_BYTES, offset)
    except OSError:
        return Metrics()
    whole_lines = content[: content.rfind(b"\n") + 1]
    return Metrics(text=whole_lines.decode(errors="replace"), offset=offset + len(whole_lines))
