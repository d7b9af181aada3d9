"""Taking in the files of a submission, whole or not at all."""

import hashlib
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fedloom.errors import InputError
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.file_stream import receive_files
from fedloom.federation.service.store import submissions_in
from fedloom.federation.user_calls import Submission
from fedloom.system.files import sync, writing

MAX_FILES = 1000
#: Ends the name of a folder whose files are still arriving.
_PARTIAL = ".partial"


class Received(NamedTuple):
    #: Of its folder.
    name: str
    sha256: str


class Inbox:
    """Only the process that serves the federation may have one, since it clears away what a killed one has left."""

    def __init__(self, federation: Federation) -> None:
        self._folder = submissions_in(federation.folder)
        self._max_mb = federation.settings.max_job_mb
        for left in self._folder.glob(f"*{_PARTIAL}"):
            shutil.rmtree(left, ignore_errors=True)

    @contextmanager
    def receiving(self, submission: Submission, messages: Iterator[bytes]) -> Iterator[Received]:
        """The files are on the disk in the block, and are deleted if it raises."""
        self._check_size(submission.size)
        folder = self._folder / secrets.token_hex(8)
        partial = folder.with_suffix(_PARTIAL)
        try:
            sha256 = self._receive(messages, partial)
            _check_whole(submission, partial)
            with writing(folder):
                for path in (*partial.rglob("*"), partial):
                    sync(path)
                partial.rename(folder)
                sync(self._folder)
            yield Received(folder.name, sha256)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _check_size(self, size: int) -> None:
        if size > self._max_mb << 20:
            raise InputError(f"the job's files have over {self._max_mb:,} MiB, which is this federation's max_job_mb")

    def _check_limits(self, files: int, size: int) -> None:
        self._check_size(size)
        if files > MAX_FILES:
            raise InputError(f"the job has over {MAX_FILES:,} files. Send fewer.")

    def _receive(self, messages: Iterator[bytes], folder: Path) -> str:
        digest = hashlib.sha256()

        def hashed() -> Iterator[bytes]:
            for message in messages:
                digest.update(message)
                yield message

        receive_files(hashed(), folder, self._check_limits)
        return digest.hexdigest()


def _check_whole(submission: Submission, folder: Path) -> None:
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    if sum(sizes.values()) != submission.size:
        raise InputError("the job's files did not arrive whole, or changed meanwhile. Submit it again.")
    if not all(run.file in sizes for run in submission.runs):
        raise InputError("the job's file is not among those that were sent")
