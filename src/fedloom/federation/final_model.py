"""The end of a run at the coordinator: each site that took part fetches the final model. `handover` is their half."""

import hashlib
import io
import json
import logging
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import grpc

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError
from fedloom.federation import calls
from fedloom.federation.calls import FetchRequest
from fedloom.federation.file_stream import pieces_of
from fedloom.federation.gate import MemberGate
from fedloom.federation.reports import SiteReport, SiteReports
from fedloom.federation.site_report import pooled_figures
from fedloom.master.base import AnyMaster
from fedloom.master.store.model import read_broadcast
from fedloom.model.tensors import safetensors_pieces
from fedloom.site import Site

log = logging.getLogger("fedloom")


class FinalModelService:
    def __init__(self, gate: MemberGate, master: AnyMaster, job: str, reports: SiteReports) -> None:
        self._gate = gate
        self._master = master
        self._job = job
        self._reports = reports

    def handler(self) -> grpc.GenericRpcHandler:
        method: grpc.RpcMethodHandler = grpc.unary_stream_rpc_method_handler(self._fetch)
        return grpc.method_handlers_generic_handler(calls.SERVICE, {calls.FETCH: method})

    def digest_for(self, name: str) -> str:
        """The hash of the final model. Empty while the run goes on, and for a site that took no part."""
        return self._digest if self._entitled_site(name) else ""

    @cached_property
    def _digest(self) -> str:
        with self._result.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    @cached_property
    def _figures(self) -> bytes:
        return pooled_figures(self._master.store.folder.path)

    @property
    def _result(self) -> Path:
        """An analysis's result takes the model's place."""
        run = self._master.store
        return run.folder.analysis if run.job.analysis else run.folder.model

    def _entitled_site(self, name: str) -> Site | None:
        if self._master.summary is None:
            return None
        return next((site for site in self._sites() if site.party == name), None)

    def _sites(self) -> list[Site]:
        return list(self._master.store.roster.sites(math.inf))

    def _fetch(self, content: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        name = self._gate.identify(context).name
        try:
            request = FetchRequest.model_validate_json(content)
        except ValueError:
            self._gate.reject(context, f"the request of the site {name} makes no sense")
        site = self._entitled_site(name)
        is_foreign_state = request.part == "state" and not request.client.startswith(f"{name}/")
        lacks_part = self._master.store.job.analysis and request.part != "model"
        if site is None or request.job != self._job or is_foreign_state or lacks_part:
            self._gate.reject(context, f"the site {name} asks for a result that is not its own")
        for piece in self._pieces(request, site):
            self._reports.note_seen(name)
            yield piece

    def _pieces(self, request: FetchRequest, site: Site) -> Iterator[bytes]:
        run = self._master.store
        if request.part == "clients":
            yield json.dumps(site.ids if run.plan.own_models else []).encode()
            return
        if request.part == "figures":
            yield from pieces_of(io.BytesIO(self._figures))
            return
        if request.part == "broadcast":
            for memory in safetensors_pieces(read_broadcast(run.folder.checkpoints, run.progress.round)):
                yield from pieces_of(io.BytesIO(memory))
            return
        path = self._result if request.part == "model" else run.states.newest(request.client)
        if path:
            with path.open("rb") as file:
                yield from pieces_of(file)

    def wait_until_fetched(self, cluster: ClusterSettings) -> None:
        """After the last round, stay until each site has the model, for as long as the site is heard from."""
        began = time.monotonic()

        def is_coming(name: str) -> bool:
            waited = time.monotonic() - began
            if waited >= cluster.reconnect_timeout:
                return False
            if waited < cluster.heartbeat_timeout:
                return True
            is_able = self._reports.of(name) == SiteReport("approved")
            return is_able and self._reports.seconds_of_silence(name) < cluster.heartbeat_timeout

        with suppress(FedloomError):  # the run has finished, whatever comes now
            while any(map(is_coming, self._lacking())):
                self._master.cancel.wait()
        if names := self._lacking():
            log.warning("%s did not fetch the model. To hand it over, run this command again.", ", ".join(names))

    def _lacking(self) -> list[str]:
        reports = self._reports.of_members()
        names = [site.party for site in self._sites()]
        return [name for name in names if name in reports and reports[name].state not in ("done", "refused")]
