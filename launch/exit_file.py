"""`--exit-file`: the master's exit code, for workers that were not connected when it ended.

Over the network, a master that has ended looks like one that is about to start again.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedloom.errors import FedloomError, InputError, StoppedError
from fedloom.system.files import write_file

_CODES = {b"0\n": 0, b"1\n": FedloomError.exit_code, b"2\n": InputError.exit_code}


def read_exit(path: Path) -> int | None:
    """None while the master runs, or may come back."""
    try:
        with path.open("rb") as file:
            content = file.read(16)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"--exit-file: cannot read {path}: {error.strerror}") from None
    if content not in _CODES:
        raise InputError(f"--exit-file: {path} holds something other than an exit code. Name a new file.")
    return _CODES[content]


@contextmanager
def recording_exit(path: Path | None) -> Iterator[None]:
    """Write the exit code of the master in the block. One that is stopped or killed leaves none: its run will go on."""
    if path is None:
        yield
        return
    read_exit(path)  # refuses a file of another kind, which would be lost
    try:
        path.unlink(missing_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()  # better to fail now than after the training
    except OSError as error:
        raise InputError(f"--exit-file: cannot write {path}: {error.strerror}") from None
    try:
        yield
    except StoppedError:
        raise
    except Exception as error:
        code = error.exit_code if isinstance(error, FedloomError) else FedloomError.exit_code
        write_file(path, [b"%d\n" % code])
        raise
    write_file(path, [b"0\n"])
