"""The coordinator's answers to the users. Each sees the whole queue, and the inside of their own runs alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc
from pydantic import BaseModel

from fedloom.errors import FedloomError, InputError
from fedloom.federation import identity
from fedloom.federation import user_calls as calls
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.file_stream import messages_of
from fedloom.federation.gate import FederationGate
from fedloom.federation.service import results
from fedloom.federation.service.inbox import Inbox
from fedloom.federation.service.scheduler import Scheduler
from fedloom.federation.service.store import RunPaths, StoredRun
from fedloom.federation.user_calls import RunRequest, RunRow, RunsRequest

Request = TypeVar("Request", bound=BaseModel)
_MAX_DETAILS = 1500  # characters; a status must fit gRPC's 8 KB of metadata


def _read(kind: type[Request], content: bytes) -> Request:
    try:
        return kind.model_validate_json(content)
    except ValueError:
        raise InputError("the request makes no sense. Use the coordinator's release of fedloom.") from None


def _as_seen_by(user: str, row: RunRow) -> RunRow:
    """An error may quote the job's code."""
    return row if row.submitter == user else row.model_copy(update={"error": ""})


class UserService:
    def __init__(self, federation: Federation, gate: FederationGate, scheduler: Scheduler) -> None:
        self._federation = federation
        self._gate = gate
        self._scheduler = scheduler
        self._inbox = Inbox(federation)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Any] = {
            calls.SUBMIT: grpc.stream_unary_rpc_method_handler(self._submit),
            calls.RUNS: self._unary(RunsRequest, self._runs),
            calls.SITES: self._unary(RunsRequest, self._sites),
            calls.METRICS: self._unary(RunRequest, self._metrics),
            calls.CANCEL: self._unary(RunRequest, self._cancel),
            calls.FETCH: grpc.unary_stream_rpc_method_handler(self._fetch),
        }
        return grpc.method_handlers_generic_handler(calls.SERVICE, methods)

    @contextmanager
    def _serving(self, context: grpc.ServicerContext) -> Iterator[str]:
        """Gives the user's name. The user hears an error of the block."""
        user = self._gate.identify_user(context)
        try:
            yield user
        except FedloomError as error:
            is_theirs = isinstance(error, InputError)
            code = grpc.StatusCode.INVALID_ARGUMENT if is_theirs else grpc.StatusCode.FAILED_PRECONDITION
            context.abort(code, str(error)[:_MAX_DETAILS].encode("ascii", "backslashreplace").decode())

    def _unary(self, kind: type[Request], answer: Callable[[str, Request], BaseModel]) -> Any:
        def handle(content: bytes, context: grpc.ServicerContext) -> bytes:
            with self._serving(context) as user:
                return answer(user, _read(kind, content)).model_dump_json().encode()

        return grpc.unary_unary_rpc_method_handler(handle)

    def _own_run(self, user: str, id: str, verb: str) -> StoredRun:
        run = self._scheduler.run(id)
        if run.submitter != user:
            reason = f"run {run.id} was submitted by {run.submitter}, and nobody else can {verb} it"
            self._federation.audit.note("refused", run=run.id, user=user, reason=reason)
            raise InputError(reason)
        return run

    def _submit(self, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        with self._serving(context) as user:
            submission = _read(calls.Submission, next(messages, b""))
            self._federation.only({site for run in submission.runs for site in run.named_sites})  # raises for a typo
            self._scheduler.check_room(user, len(submission.runs))
            with self._inbox.receiving(submission, messages) as received:
                shared: dict[str, Any] = {"submitter": user, "submitted": identity.now(), "submission": received.name}
                runs = [StoredRun(id="", **dict(run), **shared) for run in submission.runs]
                self._scheduler.add(runs, received.sha256)
            return calls.Submitted(ids=[run.id for run in runs]).model_dump_json().encode()

    def _runs(self, user: str, request: RunsRequest) -> calls.RunRows:
        if request.id is None:
            # A page has the end of each error, where a traceback names its cause.
            rows = self._scheduler.rows(request.limit, request.before)
            rows = [row.model_copy(update={"error": row.error[-_MAX_DETAILS:]}) for row in rows]
        else:
            rows = [self._scheduler.run(request.id).row()]
        return calls.RunRows(runs=[_as_seen_by(user, row) for row in rows])

    def _sites(self, user: str, request: RunsRequest) -> calls.SiteRows:
        return calls.SiteRows(sites=self._scheduler.site_rows())

    def _metrics(self, user: str, request: RunRequest) -> calls.Metrics:
        run = self._own_run(user, request.id, "follow")
        return results.metrics_of(RunPaths(self._federation.folder, run), request.offset)

    def _cancel(self, user: str, request: RunRequest) -> RunRow:
        run = self._own_run(user, request.id, "cancel")
        self._scheduler.cancel(run.id)
        return self._scheduler.run(run.id).row()

    def _fetch(self, content: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        with self._serving(context) as user:
            run = self._own_run(user, _read(RunRequest, content).id, "fetch")
            paths = RunPaths(self._federation.folder, run)
            if not run.has_ended:
                raise InputError(f"run {run.id} is still {run.state}. Fetch it when it has ended.")
            self._scheduler.await_master(run.id)
            if not paths.folder.is_dir():
                raise InputError(f"the coordinator has no files of run {run.id}. It never began, or they were deleted.")
            self._federation.audit.note("fetched", run=run.id, user=user)
            names = self._federation.site_names()
            yield calls.Results(job_folder=str(paths.job.resolve()), names=names).model_dump_json().encode()
            for name, file in results.files_of(paths):
                yield from messages_of(name, file)
