"""A user's folder, and all that its key lets one do at the coordinator. It imports no torch."""

import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
from pydantic import BaseModel, ValidationError

from fedloom.config import yamlfile
from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError, InputError
from fedloom.federation import user_calls as calls
from fedloom.federation.file_stream import receive_files
from fedloom.federation.offer import map_texts
from fedloom.federation.party import PartyFolder
from fedloom.federation.submission import PackedJob
from fedloom.federation.user_calls import RunRequest, RunRow, RunsRequest, SiteRow
from fedloom.system.files import write_file, writing
from fedloom.transport.control import open_grpc

Answer = TypeVar("Answer", bound=BaseModel)
_TIMEOUT_SECONDS = 30
_REPORT = "report.html"


class Unreachable(FedloomError):
    """The coordinator does not answer, as while it starts again."""


class UserFolder(PartyFolder):
    role = "user"

    @classmethod
    def create(cls, folder: Path, name: str) -> Self:
        return cls._create(folder, name, {})

    def submit(self, job: PackedJob) -> list[str]:
        """Queue all of its runs or none, and give their ids."""
        with self._method("stream_unary", calls.SUBMIT) as method, job.stream() as files:
            first = calls.Submission(runs=job.runs, size=job.size).model_dump_json().encode()
            return calls.Submitted.model_validate_json(method(itertools.chain([first], files))).ids

    def runs(self, limit: int = 50, before: str | None = None) -> list[RunRow]:
        """Everyone's runs, the newest first. With `before`, those that are older than the run with that id."""
        return self._ask(calls.RUNS, RunsRequest(limit=min(limit, calls.MAX_ROWS), before=before), calls.RunRows).runs

    def all_runs(self) -> Iterator[RunRow]:
        before = None
        while page := self.runs(calls.MAX_ROWS, before):
            yield from page
            before = page[-1].id

    def run(self, id: str) -> RunRow:
        return self._ask(calls.RUNS, RunsRequest(id=id), calls.RunRows).runs[0]

    def sites(self) -> list[SiteRow]:
        return self._ask(calls.SITES, RunsRequest(), calls.SiteRows).sites

    def metrics(self, id: str, offset: int = 0) -> tuple[list[dict[str, Any]], int]:
        """The next lines of one's own run, and the offset to ask with next time.

        If that is below `offset`, the run has gone back to a checkpoint, and the caller must start again from 0.
        """
        answer = self._ask(calls.METRICS, RunRequest(id=id, offset=offset), calls.Metrics)
        lines = []
        for text in answer.text.splitlines():
            with suppress(ValueError, TypeError, RecursionError):
                lines.append(dict(json.loads(text)))
        return lines, answer.offset

    def cancel(self, id: str) -> RunRow:
        return self._ask(calls.CANCEL, RunRequest(id=id), RunRow)

    def fetch(self, id: str, folder: Path) -> None:
        """Copy one's own run into a new or empty folder: its results, its job and its log, but no checkpoint."""
        folder = folder.absolute()
        if folder.exists() and not (folder.is_dir() and next(folder.iterdir(), None) is None):
            raise InputError(f"{folder} exists, and is no empty folder. Choose another.")
        with self._method("unary_stream", calls.FETCH) as method:
            messages = method(RunRequest(id=id).model_dump_json().encode())
            results = calls.Results.model_validate_json(next(messages, b""))
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                # A transfer that breaks off leaves the folder empty.
                with tempfile.TemporaryDirectory(prefix=".fetching-", dir=folder) as partial:
                    receive_files(messages, Path(partial))
                    for path in Path(partial).iterdir():
                        path.rename(folder / path.name)
        _settle(folder, results)

    def _ask(self, name: str, request: BaseModel, kind: type[Answer]) -> Answer:
        with self._method("unary_unary", name) as method:
            return kind.model_validate_json(method(request.model_dump_json().encode(), timeout=_TIMEOUT_SECONDS))

    @contextmanager
    def _method(self, shape: str, name: str) -> Iterator[Any]:
        address = self.address
        try:
            with open_grpc(address, ClusterSettings(tls=self.tls)) as channel:
                yield getattr(channel, shape)(f"/{calls.SERVICE}/{name}")
        except grpc.RpcError as error:
            raise self._explain(error.code(), error.details() or "") from None
        except ValidationError:
            raise FedloomError(f"the answer of the coordinator at {address} makes no sense") from None

    def _explain(self, code: grpc.StatusCode, details: str) -> FedloomError:
        if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAUTHENTICATED):
            return InputError(details)
        if code is grpc.StatusCode.FAILED_PRECONDITION:
            return FedloomError(details)
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return FedloomError(f"{self.address} has a single master, and no `fedloom federation serve`")
        problem = f"no answer from the coordinator at {self.address} ({details:.300})."
        return Unreachable(f"{problem} {self.expiry_warning() or 'Is `fedloom federation serve` running there?'}")


def _settle(run: Path, results: calls.Results) -> None:
    """Have a fetched run name its own copy of the job's files, and give it a report."""
    from fedloom.report.page import write_report
    from fedloom.report.stats import write_stats

    if (run / calls.STATS_FILE).is_file():
        write_stats(json.loads((run / calls.STATS_FILE).read_bytes()), run / _REPORT)
    job = run / "job.yaml"
    if not job.is_file():  # it ended before its master had opened it
        return

    def here(text: str) -> str:
        if text.startswith(f"{results.job_folder}/"):
            return f"{run / calls.JOB_FOLDER}{text.removeprefix(results.job_folder)}"
        return results.names.get(text, text)

    write_file(job, [yamlfile.dump(map_texts(here, yamlfile.read(job))).encode()])
    metrics = run / "metrics.jsonl"
    if metrics.is_file() and metrics.stat().st_size and not (run / _REPORT).exists():
        write_report([run], run / _REPORT)
